//! The worker's end of the Unix socket or pipe that a ghost holds in place of one of the guest's streams. It gives the
//! threads in `streams` one interface to both.

use std::io::Result;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use louver_protocol::wire::WINDOW;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::io::retry_on_intr;
use rustix::net::{RecvFlags, SendFlags, Shutdown, recv, send, shutdown};
use rustix::pipe::{PipeFlags, pipe_with};

pub struct End {
    file: OwnedFd,
    /// Only a pipe has one. It has no shutdown, so this tells its pump to let go of it.
    bell: Option<OwnedFd>,
}

impl From<UnixStream> for End {
    fn from(socket: UnixStream) -> Self {
        let _ = rustix::net::sockopt::set_socket_send_buffer_size(&socket, WINDOW as usize);
        Self {
            file: socket.into(),
            bell: None,
        }
    }
}

impl End {
    /// Makes a pipe, and also returns the end that the ghost writes. A socket would send no SIGPIPE to a writer that
    /// already waits.
    pub fn pipe() -> Result<(Self, OwnedFd)> {
        let (file, theirs) = pipe_with(PipeFlags::CLOEXEC)?;
        let bell = Some(eventfd(0, EventfdFlags::CLOEXEC)?);
        Ok((Self { file, bell }, theirs))
    }

    pub fn shut(&self, how: Shutdown) -> Result<()> {
        match &self.bell {
            None => shutdown(&self.file, how)?,
            Some(_) if how == Shutdown::Write => {}
            Some(bell) => _ = rustix::io::write(bell, &1u64.to_ne_bytes())?,
        }
        Ok(())
    }

    pub fn write(&self, bytes: &[u8]) -> Result<usize> {
        Ok(send(&self.file, bytes, SendFlags::NOSIGNAL)?)
    }

    /// Returns false for a pipe that has been shut.
    pub fn await_output(&self) -> Result<bool> {
        let files = [&self.file].into_iter().chain(&self.bell);
        let mut watched = Vec::from_iter(files.map(|it| PollFd::new(it, PollFlags::IN)));
        retry_on_intr(|| poll(&mut watched, None))?;
        Ok(watched.get(1).is_none_or(|bell| bell.revents().is_empty()))
    }

    /// After `await_output` it does not block, since a pipe has no other reader.
    pub fn read(&self, buffer: &mut [u8]) -> rustix::io::Result<usize> {
        match self.bell {
            Some(_) => rustix::io::read(&self.file, buffer),
            None => recv(&self.file, buffer, RecvFlags::DONTWAIT).map(|(count, _)| count),
        }
    }

    pub fn await_close(&self) {
        while poll(&mut [PollFd::new(&self.file, PollFlags::empty())], None).is_err() {}
    }

    pub fn bytes_to_read(&self) -> Result<u64> {
        Ok(rustix::io::ioctl_fionread(&self.file)?)
    }

    /// Whether the ghost's end holds something that it has not read.
    #[allow(unsafe_code)]
    pub fn has_unread(&self) -> bool {
        let mut count: libc::c_int = 0;
        // SAFETY: TIOCOUTQ writes at most one `int`, and `count` is one. On a pipe it fails, and writes nothing.
        unsafe { libc::ioctl(self.file.as_raw_fd(), libc::TIOCOUTQ, &mut count) };
        count > 0
    }
}
