//! The worker's connection to one launch's proxy, through which it reaches the guest's files, sockets and terminal.
//!
//! Requests go out one at a time, and each waits for its reply. A listening thread has `conversation` check every
//! message, since the guest is hostile, and then passes on replies, stream data and signals. If the proxy lies or goes
//! away, the ghost is killed. `streams` moves the data of streams, and `clients` that of an agent's clients.

mod clients;
mod end;
mod streams;

use std::collections::HashMap;
use std::io::{ErrorKind, Result};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;

use louver_protocol::line::{Line, lock};
use louver_protocol::wire::*;
use louver_sys::errno;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::Shutdown;

pub use clients::{Replies, Requests};
pub use end::End;
pub use streams::Kind;

use super::spawn::signal_group;
use crate::conversation::{Conversation, Heard};
use streams::Stream;

const HEARTBEAT: Timespec = Timespec {
    tv_sec: 10,
    tv_nsec: 0,
};

#[derive(Default)]
struct State {
    conversation: Conversation,
    streams: HashMap<Handle, Stream>,
    /// Where each client's requests go.
    clients: HashMap<Handle, clients::Inbox>,
    reply: Option<(Reply, Vec<u8>)>,
    /// The ghost's process group, while its first process lives.
    group: Option<i32>,
    /// The first error in writing any file but a standard stream, whose errors the proxy reports.
    write_error: Option<Errno>,
    failure: Option<String>,
}

pub struct Guest {
    line: Line,
    state: Mutex<State>,
    changed: Condvar,
    asking: Mutex<()>,
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Result<()> {
    thread::Builder::new()
        .stack_size(128 << 10)
        .spawn(work)
        .map(drop)
}

impl State {
    fn kill_group(&self) {
        if let Some(group) = self.group {
            signal_group(group, libc::SIGKILL);
        }
    }
}

impl Guest {
    pub fn greet(socket: OwnedFd) -> Result<Arc<Self>> {
        let guest = Arc::new(Self {
            line: Line::new(socket, LIMITS),
            state: Mutex::default(),
            changed: Condvar::new(),
            asking: Mutex::default(),
        });
        for _standard in 0..3 {
            guest.open()?;
        }
        let listener = guest.clone();
        spawn(move || listener.fail(listener.listen()))?;
        Ok(guest)
    }

    /// Receives the proxy's messages until that fails, and returns why. It never waits for the ghost, so the proxy can
    /// always write.
    fn listen(&self) -> String {
        loop {
            if poll(
                &mut [PollFd::new(&self.line, PollFlags::IN)],
                Some(&HEARTBEAT),
            ) == Ok(0)
            {
                self.tell(FromHost::Ping);
                continue;
            }
            let outcome = match self.line.receive() {
                Ok((message, payload)) => self.hear(message, payload),
                Err(error) if error.kind() == ErrorKind::InvalidData => {
                    Err(format!("the guest has lied: {error}"))
                }
                Err(_) => Err("the proxy has gone".into()),
            };
            if let Err(reason) = outcome {
                return reason;
            }
        }
    }

    fn hear(&self, message: FromGuest, payload: Vec<u8>) -> std::result::Result<(), String> {
        let state = &mut *lock(&self.state);
        let heard = state
            .conversation
            .hear(message, &payload)
            .map_err(|lie| format!("the guest has lied: {lie}"))?;
        let kind = |handle| state.streams.get(&handle).map(|it| it.kind);
        let deliver = |handle, bytes| {
            _ = state
                .streams
                .get(&handle)
                .and_then(|it| it.inbox.as_ref()?.send(bytes).ok())
        };
        match heard {
            Heard::Reply(reply) => state.reply = Some((reply, payload)),
            Heard::Data(handle) if state.clients.contains_key(&handle) => {
                state.clients[&handle].deliver(&payload);
                return Ok(());
            }
            Heard::End(handle, _) if kind(handle).is_none() => _ = state.clients.remove(&handle),
            Heard::Data(handle) => {
                deliver(handle, Some(payload));
                return Ok(());
            }
            Heard::End(handle, Some(error)) if kind(handle) == Some(Kind::File) => {
                return Err(format!("the guest cannot read a file: {}", errno(error)));
            }
            Heard::End(handle, _) => deliver(handle, None),
            Heard::Taken(handle)
                if kind(handle) != Some(Kind::File)
                    && state.conversation.flows[&handle].write_error.is_some() =>
            {
                let error = state.conversation.flows[&handle].write_error;
                // EPIPE would not tell the program that a device has had no room for what it wrote before.
                state.write_error = state.write_error.or(error.filter(|it| {
                    handle > 2 && matches!(*it, libc::ENOSPC | libc::EDQUOT | libc::EFBIG)
                }));
                // The ghost's next write gets EPIPE. No program stops because its errors have no room.
                let is_fatal = handle != 2 || error == Some(libc::EPIPE);
                if is_fatal && let Some(stream) = state.streams.get(&handle) {
                    let _ = stream.end.shut(Shutdown::Read);
                }
            }
            Heard::Signal(libc::SIGWINCH) if state.group.is_none() => {}
            Heard::Signal(signal) => signal_group(
                state
                    .group
                    .ok_or("a signal has ended the wait for the guest")?,
                signal,
            ),
            Heard::Taken(handle @ 3..) => {
                state.write_error = state
                    .write_error
                    .or(state.conversation.flows[&handle].write_error)
            }
            Heard::Taken(_) | Heard::Late | Heard::Accepted => {}
        }
        self.changed.notify_all();
        Ok(())
    }

    /// The ghost is killed before any stream ends, so that it cannot take a part for the whole.
    pub fn fail(&self, reason: String) {
        let mut state = lock(&self.state);
        if state.failure.is_none() {
            state.kill_group();
            state
                .streams
                .drain()
                .for_each(|(_, stream)| _ = stream.end.shut(Shutdown::Both));
            state.clients.clear();
            state.failure = Some(reason);
            self.changed.notify_all();
        }
    }

    pub fn write_error(&self) -> Option<Errno> {
        lock(&self.state).write_error
    }

    pub fn failure(&self) -> Option<String> {
        lock(&self.state).failure.clone()
    }

    /// A proxy that does not read must not hold the worker, so the last words are lost if they have no room.
    pub fn part(&self, last: FromHost) {
        self.fail("the launch is over".into());
        let _ = rustix::net::sockopt::set_socket_timeout(
            &self.line,
            rustix::net::sockopt::Timeout::Send,
            Some(std::time::Duration::from_secs(5)),
        );
        self.tell(last);
        self.hang_up();
    }

    pub fn hang_up(&self) {
        self.line.hang_up();
    }

    pub fn set_group(&self, group: Option<i32>) {
        let mut state = lock(&self.state);
        state.group = group;
        if state.failure.is_some() {
            state.kill_group();
        }
    }

    /// Sends a message that has no answer. An error is ignored here, since the listening thread meets it too.
    pub fn tell(&self, message: FromHost) {
        let _ = self.line.send(&message);
    }

    fn wait_until(
        &self,
        mut is_done: impl FnMut(&mut State) -> bool,
    ) -> Result<MutexGuard<'_, State>> {
        let waited = self.changed.wait_while(lock(&self.state), |state| {
            state.failure.is_none() && !is_done(state)
        });
        Some(waited.unwrap_or_else(PoisonError::into_inner))
            .filter(|state| state.failure.is_none())
            .ok_or(errno(libc::EIO))
    }

    pub fn ask_with(&self, request: Request, payload: &[u8]) -> Result<(Reply, Vec<u8>)> {
        let _turn = lock(&self.asking);
        self.wait_until(|_| true)?.conversation.awaited = Some(request.clone());
        self.line
            .send_with(&FromHost::Request(request), payload)
            .or(Err(errno(libc::EIO)))?;
        match self.wait_until(|state| state.reply.is_some())?.reply.take() {
            Some((Reply::Failed(number), _)) => Err(errno(number)),
            answer => answer.ok_or(errno(libc::EIO)),
        }
    }

    pub fn ask(&self, request: Request) -> Result<Vec<u8>> {
        self.ask_with(request, &[]).map(|(_, payload)| payload)
    }

    pub fn ask_status(&self, request: Request) -> Result<Status> {
        match self.ask_with(request, &[])? {
            (Reply::Status(status), _) => Ok(status),
            _ => Err(errno(libc::EIO)),
        }
    }

    pub fn open(&self) -> Result<Handle> {
        lock(&self.state)
            .conversation
            .open()
            .ok_or(errno(libc::EMFILE))
    }

    pub fn open_file(&self, path: Bytes, flags: i32, mode: u32) -> Result<(Handle, Status)> {
        let handle = self.open()?;
        let opened = self.ask_status(Request::Open {
            handle,
            path,
            flags: flags as u32,
            mode,
        });
        Ok((handle, opened.inspect_err(|_| self.forget(handle))?))
    }

    /// The status of the guest's file at `path`. `follows` says whether a link at the path's end is followed.
    pub fn status_at(&self, path: Bytes, follows: bool) -> Result<Status> {
        self.ask_status(Request::Status(Target::Path { path, follows }))
    }

    pub fn read(&self, handle: Handle, offset: u64, count: u32) -> Result<Vec<u8>> {
        self.ask(Request::Read {
            handle,
            offset,
            count,
        })
    }

    pub fn set_option(&self, handle: Handle, (level, name): (i32, i32), value: i32) -> Result<()> {
        let request = Request::SetOption {
            handle,
            level,
            name,
            value,
        };
        self.ask(request).map(drop)
    }

    pub fn write(&self, handle: Handle, start: u64, bytes: &[u8]) -> Result<()> {
        let mut chunks = (start..)
            .step_by(LIMITS.payload)
            .zip(bytes.chunks(LIMITS.payload));
        chunks.try_for_each(|(offset, chunk)| {
            self.ask_with(Request::Write { handle, offset }, chunk)
                .map(drop)
        })
    }

    /// Drops the worker's state for a handle without telling the guest, as for one that the guest has not opened.
    pub fn forget(&self, handle: Handle) {
        let mut state = lock(&self.state);
        state.conversation.flows.remove(&handle);
        state.streams.remove(&handle);
        state.clients.remove(&handle);
        self.changed.notify_all();
    }

    pub fn close(&self, handle: Handle) {
        self.forget(handle);
        self.tell(FromHost::Close(handle));
    }
}
