//! `louver ghost serve`: the proxy of a ghost that listens, such as ssh-agent. It holds the socket in the guest, and hands
//! each client to the host, which checks all that the client asks.
//!
//! The socket outlasts the ghost. When that has gone, as after a restart of the host's daemon, the next client starts a new
//! one. If that fails, the client's connection is closed, so that it does not wait for ever.

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::io::{self, PipeWriter, Result};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use louver_protocol::line::Line;
use louver_protocol::wire::{CLIENTS_CREDIT, Ending, FromGuest, Handle};
use rustix::event::{PollFd, PollFlags, poll};

use crate::session::{Plan, or_failed, status_of};
use crate::streams::{Pace, Streams};

/// The first descriptor that systemd passes.
const SYSTEMDS: i32 = 3;

pub enum Door {
    Open(Arc<UnixListener>),
    /// The launch only shows that the ghost starts, and ends when it is ready.
    Closed,
}

/// The thread that accepts one ghost's clients. Dropping this ends it, and leaves later clients to the next ghost.
pub struct Doorman(Option<(Sender<Handle>, PipeWriter, JoinHandle<Result<()>>)>);

impl Door {
    pub fn attend(&self, line: &Arc<Line>, streams: &Arc<Streams>) -> Result<Option<Doorman>> {
        let Self::Open(listener) = self else {
            return Ok(None);
        };
        let (listener, line, streams) = (listener.clone(), line.clone(), streams.clone());
        let ((sender, handles), (ended, end)) = (mpsc::channel(), io::pipe()?);
        let thread = thread::Builder::new().spawn(move || {
            for handle in handles {
                let client = loop {
                    let mut both = [
                        PollFd::new(&listener, PollFlags::IN),
                        PollFd::new(&ended, PollFlags::IN),
                    ];
                    if poll(&mut both, None).is_ok() && !both[1].revents().is_empty() {
                        return Ok(());
                    }
                    match listener.accept() {
                        Ok((client, _)) => break client,
                        // Such as a lack of descriptors, which passes.
                        Err(_) => thread::sleep(Duration::from_millis(10)),
                    }
                };
                streams.hold(handle, client);
                line.send(&FromGuest::Accepted(handle))?;
                // The host may have closed it already.
                let _ = streams.want(handle, Pace::Window, CLIENTS_CREDIT);
            }
            Ok(())
        })?;
        Ok(Some(Doorman(Some((sender, end, thread)))))
    }
}

impl Doorman {
    pub fn expect(&self, handle: Handle) {
        self.0
            .iter()
            .for_each(|(sender, ..)| _ = sender.send(handle));
    }
}

impl Drop for Doorman {
    fn drop(&mut self) {
        if let Some((sender, end, thread)) = self.0.take() {
            drop((sender, end));
            let _ = thread.join();
        }
    }
}

/// Only the user can connect.
fn listen_at(path: &Path) -> Result<UnixListener> {
    if path
        .symlink_metadata()
        .is_ok_and(|it| it.file_type().is_socket())
        && UnixStream::connect(path).is_err()
    {
        fs::remove_file(path)?;
    }
    let socket = socket2::Socket::new(socket2::Domain::UNIX, socket2::Type::STREAM, None)?;
    socket.bind(&socket2::SockAddr::unix(path)?)?;
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    socket.listen(libc::SOMAXCONN).map(|()| socket.into())
}

fn keep_serving(mut plan: Plan, path: Option<&Path>) -> Result<Ending> {
    let is_activated =
        std::env::var("LISTEN_PID").is_ok_and(|it| it == std::process::id().to_string());
    let listener = Arc::new(
        match (
            path,
            plan.inherited.remove(&SYSTEMDS).filter(|_| is_activated),
        ) {
            (Some(path), _) => listen_at(path)
                .map_err(|error| io::Error::other(format!("cannot listen at {path:?}: {error}")))?,
            (None, Some(socket)) => socket.into(),
            (None, None) => {
                return Err(io::Error::other(
                    "give --listen, or have systemd pass a socket",
                ));
            }
        },
    );
    listener.set_nonblocking(true)?;
    plan.door = Some(Door::Open(listener.clone()));
    loop {
        plan.launch();
        if !std::mem::take(&mut plan.has_listened) {
            while listener.accept().is_ok() {}
        }
        while poll(&mut [PollFd::new(&listener, PollFlags::IN)], None).is_err() {}
    }
}

/// Serves until it is killed, at `path` or else on systemd's socket. It returns only if it has neither.
pub fn serve(
    socket: Option<PathBuf>,
    is_quiet: bool,
    path: Option<&Path>,
    command: Vec<OsString>,
) -> u8 {
    status_of(or_failed(keep_serving(
        Plan::new(socket, is_quiet, command),
        path,
    )))
}
