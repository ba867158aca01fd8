//! A [`Line`] carries messages over a stream socket: between a proxy and the host, or the daemon and a worker.
//!
//! A frame is two little-endian lengths of 32 bits, then a payload of plain bytes, then a message in postcard. The peer
//! may be hostile, so both lengths are checked against [`Limits`] before anything is allocated.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, Read, Result, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::net::sockopt::{Timeout, set_socket_timeout};
use serde::Serialize;
use serde::de::DeserializeOwned;

#[derive(Clone, Copy)]
pub struct Limits {
    pub message: usize,
    pub payload: usize,
}

/// Any thread may send, and one receives. It reads no further than a frame, so it can change hands.
pub struct Line {
    socket: File,
    sending: Mutex<()>,
    limits: Limits,
}

/// Locks a mutex even if it is poisoned. A panic in one launch's thread must not spread to the others.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn malformed(problem: impl ToString) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, problem.to_string())
}

pub fn read_frame<M: DeserializeOwned>(
    mut from: impl Read,
    limits: Limits,
) -> Result<(M, Vec<u8>)> {
    let mut lengths = [[0; 4]; 2];
    from.read_exact(lengths.as_flattened_mut())?;
    let [payload, message] = lengths.map(|each| u32::from_le_bytes(each) as usize);
    if payload > limits.payload || message > limits.message {
        return Err(malformed("a message is too large"));
    }
    let mut bytes = vec![0; payload + message];
    from.read_exact(&mut bytes)?;
    let (message, rest) = postcard::take_from_bytes(&bytes[payload..]).map_err(malformed)?;
    if !rest.is_empty() {
        return Err(malformed("a message has bytes left over"));
    }
    bytes.truncate(payload);
    Ok((message, bytes))
}

pub fn write_frame(mut to: impl Write, message: &impl Serialize, payload: &[u8]) -> Result<()> {
    let message = postcard::to_stdvec(message).map_err(malformed)?;
    let lengths = [payload.len(), message.len()].map(|each| (each as u32).to_le_bytes());
    let mut parts = &mut [lengths.as_flattened(), payload, &message].map(IoSlice::new)[..];
    while !parts.is_empty() {
        match to.write_vectored(parts) {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            written => IoSlice::advance_slices(&mut parts, written?),
        }
    }
    Ok(())
}

impl Line {
    pub fn new(socket: impl Into<OwnedFd>, limits: Limits) -> Self {
        Self {
            socket: socket.into().into(),
            sending: Mutex::new(()),
            limits,
        }
    }

    pub fn send(&self, message: &impl Serialize) -> Result<()> {
        self.send_with(message, &[])
    }

    pub fn send_with(&self, message: &impl Serialize, payload: &[u8]) -> Result<()> {
        let _turn = lock(&self.sending);
        write_frame(&self.socket, message, payload)
    }

    pub fn receive<M: DeserializeOwned>(&self) -> Result<(M, Vec<u8>)> {
        read_frame(&self.socket, self.limits)
    }

    /// Limits how long each read and each write of the socket may wait. `None` lifts the limit.
    pub fn set_patience(&self, patience: Option<Duration>) -> Result<()> {
        set_socket_timeout(self, Timeout::Recv, patience)?;
        Ok(set_socket_timeout(self, Timeout::Send, patience)?)
    }

    /// Wakes every thread that waits on it, at both ends.
    pub fn hang_up(&self) {
        let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Both);
    }
}

impl Read for &Line {
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        (&self.socket).read(buffer)
    }
}

impl AsFd for Line {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
