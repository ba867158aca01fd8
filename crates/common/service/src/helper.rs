//! A *helper* is this very program, started again under a hidden command, to do work that its parent must outlive. Its
//! standard output is a socket to the parent.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;
use std::{io, thread};

/// The parent's handle. Dropping it ends the helper.
pub struct Helper {
    /// None only while it is dropped.
    child: Option<Child>,
    pub socket: UnixStream,
}

impl Helper {
    /// Each read or write of the socket gives up after `patience`.
    pub fn start(
        command: &str,
        input: Stdio,
        errors: Stdio,
        patience: Duration,
    ) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(patience))?;
        socket.set_write_timeout(Some(patience))?;
        // By this name it is our own version, even after an upgrade.
        let child = Command::new("/proc/self/exe")
            .arg0("louver")
            .arg(command)
            .env_clear()
            .stdin(input)
            .stdout(OwnedFd::from(theirs))
            .stderr(errors)
            .spawn()?;
        Ok(Self {
            child: Some(child),
            socket,
        })
    }

    pub fn wait(&mut self) -> io::Result<ExitStatus> {
        self.child.as_mut().expect("it is not dropped").wait()
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill();
            // It may be stuck in the kernel, as for a page that a VM's owner withholds.
            let _ = thread::Builder::new().spawn(move || child.wait());
        }
    }
}
