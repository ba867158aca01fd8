//! Moves data between a ghost's streams and the proxy.
//!
//! For each stream of the guest's, such as standard input or a TCP connection, the ghost holds a Unix socket or a pipe.
//! A thread for each direction, a *pump*, copies between the worker's end of that and the proxy. The guest may send
//! only as much as the worker has asked for, and the stream's [`Kind`] decides how far that reads ahead: input that the
//! ghost never reads may belong to the guest's next program.

use std::io::Result;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use louver_protocol::line::lock;
use louver_protocol::wire::{CHUNK, FromHost, Handle, Status, WINDOW};
use louver_sys::errno;
use rustix::net::{Shutdown, shutdown};

use super::{End, Guest, State, spawn};
use crate::conversation::Flow;

/// How soon, at first and at last, a pump looks whether a ghost has read all that was peeked for it.
const FIRST_LOOK: Duration = Duration::from_micros(100);
const LAST_LOOK: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A write's error waits for the close, as on NFS. A read's error ends the launch, or it would pass for the end.
    File,
    /// It is read only when the ghost asks, so that what is typed ahead stays in the guest.
    Terminal,
    /// Standard input that is a pipe or a socket. The proxy takes out of it only what the ghost has read.
    Peeked,
    /// A pipe that was opened by name. The proxy takes no more out of it than each read asks for.
    Measured,
    Other,
}

impl Kind {
    pub fn of(status: &Status) -> Self {
        match status.is(libc::S_IFREG) {
            true => Self::File,
            false if status.is_terminal => Self::Terminal,
            false => Self::Other,
        }
    }
}

pub struct Stream {
    pub kind: Kind,
    pub end: Arc<End>,
    /// None in the queue is the stream's end.
    pub inbox: Option<Sender<Option<Vec<u8>>>>,
    is_flowing: bool,
    /// The most that the ghost's next read takes.
    asked: u32,
    /// That read came before the pump had counted the bytes of the last one, so the pump must ask for it.
    is_owed: bool,
    delivered: u64,
    /// Its pump may hold bytes that are neither in the stand-in nor counted as sent.
    is_reading: bool,
}

impl State {
    fn flow(&self, handle: Handle) -> Option<&Flow> {
        self.conversation.flows.get(&handle)
    }
}

impl Guest {
    /// From now on the handle lasts for as long as the ghost holds the other end.
    pub fn attach(
        self: &Arc<Self>,
        handle: Handle,
        end: impl Into<End>,
        kind: Kind,
        reads: bool,
        writes: bool,
    ) -> Result<()> {
        let (end, (inbox, queue)) = (Arc::new(end.into()), mpsc::channel());
        for (_, unused) in [(reads, Shutdown::Write), (writes, Shutdown::Read)]
            .into_iter()
            .filter(|(is_used, _)| !is_used)
        {
            end.shut(unused)?;
        }
        let stream = Stream {
            kind,
            end: end.clone(),
            inbox: reads.then_some(inbox),
            is_flowing: false,
            asked: CHUNK as u32,
            is_owed: false,
            delivered: 0,
            is_reading: false,
        };
        self.wait_until(|_| true)?.streams.insert(handle, stream);
        if reads {
            let (guest, end) = (self.clone(), end.clone());
            spawn(move || {
                let _ = guest.pump_in(handle, &end, queue);
                guest.change(handle, |stream| stream.inbox = None);
            })?;
        }
        let guest = self.clone();
        spawn(move || _ = guest.pump_out(handle, &end, writes))
    }

    fn change(&self, handle: Handle, change: impl FnOnce(&mut Stream)) {
        lock(&self.state).streams.get_mut(&handle).map(change);
        self.changed.notify_all();
    }

    fn pump_in(&self, handle: Handle, end: &End, queue: Receiver<Option<Vec<u8>>>) -> Result<()> {
        let mut patience = Duration::MAX;
        loop {
            let bytes = match queue.recv_timeout(patience) {
                Ok(Some(bytes)) => {
                    patience = FIRST_LOOK;
                    bytes
                }
                Err(RecvTimeoutError::Timeout) => {
                    patience = LAST_LOOK.min(2 * patience);
                    Vec::new()
                }
                _ => break,
            };
            let mut rest = &bytes[..];
            while !rest.is_empty() {
                let count = end.write(rest)?;
                self.change(handle, |stream| stream.delivered += count as u64);
                rest = &rest[count..];
            }
            // The worker may not hear of the read that takes the last of it.
            if !(matches!(self.kind(handle), Some(Kind::Peeked | Kind::Measured))
                && end.has_unread())
            {
                patience = Duration::MAX;
            }
            self.top_up(handle, |_| false);
        }
        end.shut(Shutdown::Write)
    }

    fn pump_out(&self, handle: Handle, end: &End, writes: bool) -> Result<()> {
        let mut buffer = vec![0; if writes { CHUNK } else { 0 }];
        let set_reading = |state: &mut State, is| {
            if let Some(stream) = state.streams.get_mut(&handle) {
                stream.is_reading = is;
            }
        };
        let is_at_most = |state: &mut State, most| {
            state
                .flow(handle)
                .is_none_or(|it| it.sent - it.taken <= most)
        };
        while !buffer.is_empty() {
            let is_open = end.await_output()?;
            let mut state =
                self.wait_until(|state| is_at_most(state, u64::from(WINDOW) - CHUNK as u64))?;
            if !is_open {
                drop(state);
                self.close(handle);
                return Ok(());
            }
            set_reading(&mut state, true);
            drop(state);
            let read = end.read(&mut buffer);
            let (mut state, count) = (lock(&self.state), read.unwrap_or(0));
            set_reading(&mut state, false);
            if let Some(flow) = state.conversation.flows.get_mut(&handle) {
                flow.sent += count as u64;
            }
            drop(state);
            self.changed.notify_all();
            match read {
                Ok(1..) => self
                    .line
                    .send_with(&FromHost::Data(handle), &buffer[..count])?,
                Err(rustix::io::Errno::AGAIN | rustix::io::Errno::INTR) => {}
                _ => buffer = Vec::new(),
            }
        }
        if writes {
            self.tell(FromHost::End(handle));
        }
        end.await_close();
        drop(self.wait_until(|state| is_at_most(state, 0))?);
        // Standard input's counts are needed at the end.
        if handle > 0 {
            self.close(handle);
        }
        Ok(())
    }

    /// A flowing stream gets a whole window, and any other one read if `is_wanted`.
    fn top_up(&self, handle: Handle, is_wanted: impl FnOnce(&mut Stream) -> bool) {
        let mut guard = lock(&self.state);
        let state = &mut *guard;
        let (Some(stream), Some(flow)) = (
            state.streams.get_mut(&handle),
            state.conversation.flows.get_mut(&handle),
        ) else {
            return;
        };
        let queued = (flow.received - stream.delivered) as u32;
        let is_wanted = is_wanted(stream) | std::mem::take(&mut stream.is_owed);
        stream.is_owed = is_wanted && queued > 0 && !stream.end.has_unread();
        if matches!(stream.kind, Kind::Peeked | Kind::Measured) {
            let is_due =
                (is_wanted || stream.is_flowing) && queued == 0 && !stream.end.has_unread();
            // An answer has at least a byte, so a whole chunk of credit is a question that is still open.
            if is_due && stream.inbox.is_some() && !flow.has_ended && flow.credit < CHUNK as u32 {
                flow.credit = CHUNK as u32;
                let question = match stream.kind {
                    Kind::Peeked => FromHost::Peek(handle),
                    _ => FromHost::Take(
                        handle,
                        if stream.is_flowing {
                            CHUNK as u32
                        } else {
                            stream.asked
                        },
                    ),
                };
                drop(guard);
                self.tell(question);
            }
            return;
        }
        let goal = match stream.is_flowing {
            true => WINDOW - queued,
            false if is_wanted && queued == 0 && !stream.end.has_unread() => CHUNK as u32,
            false => 0,
        };
        let more = goal.saturating_sub(flow.credit);
        // Small steps would cost a message each.
        if more > 0 && stream.inbox.is_some() && !flow.has_ended && flow.credit < WINDOW / 2 {
            flow.credit += more;
            drop(guard);
            self.tell(FromHost::Want(handle, more));
        }
    }

    /// The ghost is about to read so much of it, or to wait for it.
    pub fn demand(&self, handle: Handle, count: usize) {
        self.top_up(handle, |stream| {
            stream.is_flowing |= !matches!(stream.kind, Kind::Terminal | Kind::Measured);
            stream.asked = count.min(CHUNK) as u32;
            count > 0
        });
    }

    /// Lets a stream be read ahead from now on, since the worker will not hear of the ghost's reads.
    pub fn let_flow(&self, handle: Handle) {
        self.top_up(handle, |stream| {
            std::mem::replace(&mut stream.is_flowing, true)
        });
    }

    /// Waits until the guest has written all that the ghost has so far.
    pub fn drain(&self, handle: Handle) -> Result<()> {
        let state =
            self.wait_until(|state| state.streams.get(&handle).is_none_or(|it| !it.is_reading))?;
        let (Some(stream), Some(flow)) = (state.streams.get(&handle), state.flow(handle)) else {
            return Ok(());
        };
        let (goal, kind) = (flow.sent + stream.end.bytes_to_read()?, stream.kind);
        drop(state);
        let state =
            self.wait_until(|state| state.flow(handle).is_none_or(|it| it.taken >= goal))?;
        let error = state.flow(handle).and_then(|it| it.write_error);
        error
            .filter(|_| kind == Kind::File)
            .map_or(Ok(()), |number| Err(errno(number)))
    }

    pub fn kind(&self, handle: Handle) -> Option<Kind> {
        lock(&self.state)
            .streams
            .get(&handle)
            .map(|stream| stream.kind)
    }

    /// Each is drained, even after an error.
    pub fn drain_all(&self, is_chosen: fn(Kind) -> bool) -> Result<()> {
        let handles = Vec::from_iter(
            lock(&self.state)
                .streams
                .iter()
                .filter(|(_, it)| is_chosen(it.kind))
                .map(|(handle, _)| *handle),
        );
        Vec::from_iter(handles.into_iter().map(|handle| self.drain(handle)))
            .into_iter()
            .collect()
    }

    /// How much of standard input the ghost has read. It takes the ghost's end, which nobody else reads any more.
    pub fn consumed(&self, input: UnixStream) -> u64 {
        let _ = shutdown(&input, Shutdown::Read);
        let is_counted = |state: &mut State| {
            (state.streams.get(&0)).is_none_or(|it| {
                it.inbox.is_none() || it.delivered == state.conversation.flows[&0].received
            })
        };
        let delivered = self.wait_until(is_counted).map_or(0, |state| {
            state.streams.get(&0).map_or(0, |it| it.delivered)
        });
        // Once `input` is closed, the stand-in looks as if all of it had been read, and nothing more may be asked for.
        self.change(0, |stream| stream.inbox = None);
        delivered.saturating_sub(rustix::io::ioctl_fionread(&input).unwrap_or(0))
    }
}
