//! The Unix socket by which a program reaches a library's helper process. Under the `process` back end the runtime asks
//! on it for a channel (shared memory for calls) for each thread, and gets a descriptor in answer. Under the others,
//! the monitor connects to it to reach the library's broker.
//!
//! The socket is abstract, so any process can connect to it, or take its name first. The helper therefore asks for a
//! password, and the caller checks which user is listening.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use louver_sys::passing;
use rustix::io::retry_on_intr;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct Address {
    /// The name of an abstract socket, which any process can reach.
    pub name: String,
    /// What a caller must send first. It is in the library's stub, which only the processes of this launch can see.
    pub password: [u8; 16],
    pub owner: u32,
}

fn socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC,
        None,
    )?)
}

pub fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(net::socketpair(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC,
        None,
    )?)
}

impl Address {
    fn socket_address(&self) -> io::Result<SocketAddrUnix> {
        Ok(SocketAddrUnix::new_abstract_name(self.name.as_bytes())?)
    }

    pub fn listen(&self) -> io::Result<OwnedFd> {
        let listener = socket()?;
        net::bind(&listener, &self.socket_address()?)?;
        net::listen(&listener, 1024)?;
        Ok(listener)
    }

    pub fn connect(&self) -> io::Result<OwnedFd> {
        let (socket, address) = (socket()?, self.socket_address()?);
        retry_on_intr(|| net::connect(&socket, &address))?;
        if net::sockopt::socket_peercred(&socket)?.uid.as_raw() != self.owner {
            return Err(io::Error::other("another user has taken its socket"));
        }
        send(&socket, &self.password, None)?;
        Ok(socket)
    }

    pub fn admits(&self, caller: &OwnedFd) -> bool {
        use net::sockopt::{Timeout, set_socket_timeout};

        let patience = std::time::Duration::from_secs(60);
        set_socket_timeout(caller, Timeout::Recv, Some(patience)).is_ok()
            && receive(caller).is_ok_and(|(said, _)| said == self.password)
            && set_socket_timeout(caller, Timeout::Recv, None).is_ok()
    }
}

pub fn send(socket: impl AsFd, bytes: &[u8], file: Option<BorrowedFd>) -> io::Result<()> {
    passing::send(socket, bytes, file.as_slice())
}

pub fn receive(socket: impl AsFd) -> io::Result<(Vec<u8>, Option<OwnedFd>)> {
    let mut bytes = [0; 256];
    match passing::receive(socket, &mut bytes)? {
        (0, _) => Err(io::Error::other("its process has ended")),
        (size, files) => Ok((bytes[..size].to_vec(), files.into_iter().next())),
    }
}

/// Answers a request with a descriptor, or else with the reason why there is none.
pub fn answer(socket: impl AsFd, file: io::Result<OwnedFd>) -> io::Result<()> {
    match file {
        Ok(file) => send(socket, b"+", Some(file.as_fd())),
        Err(error) => send(socket, error.to_string().as_bytes(), None),
    }
}

pub fn take_answer(socket: impl AsFd) -> io::Result<OwnedFd> {
    match receive(socket)? {
        (_, Some(file)) => Ok(file),
        (said, None) if said == b"+" => Err(rustix::io::Errno::MFILE.into()),
        (said, None) => Err(io::Error::other(String::from_utf8_lossy(&said))),
    }
}
