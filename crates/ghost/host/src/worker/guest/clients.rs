//! The guest's clients of a ghost that listens. Each is a stream of the proxy's, which the worker itself reads and writes,
//! so that it can check each request before the ghost gets it.

use std::io::{BufRead, Cursor, Read, Result, Write};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex};

use louver_protocol::line::lock;
use louver_protocol::wire::{CHUNK, FromHost, Handle};

use super::Guest;

/// Where a client's bytes arrive. They are kept together, so that many small messages take no more room than their credit.
/// Dropping it ends the client's requests.
pub struct Inbox {
    queue: Arc<Mutex<Vec<u8>>>,
    bell: SyncSender<()>,
}

impl Inbox {
    pub fn deliver(&self, bytes: &[u8]) {
        lock(&self.queue).extend(bytes);
        let _ = self.bell.try_send(());
    }
}

pub struct Requests<'a> {
    guest: &'a Guest,
    handle: Handle,
    queue: Arc<Mutex<Vec<u8>>>,
    bell: Receiver<()>,
    latest: Cursor<Vec<u8>>,
    /// How much has been taken from the queue since the guest last got credit.
    spent: u32,
}

/// Dropping it closes the client's connection.
pub struct Replies<'a> {
    guest: &'a Guest,
    handle: Handle,
}

impl Guest {
    /// Waits for the next client.
    pub fn accept(&self) -> Result<(Requests<'_>, Replies<'_>)> {
        let (handle, (ring, bell)) = (self.open()?, mpsc::sync_channel(1));
        let queue = Arc::<Mutex<_>>::default();
        let mut state = self.wait_until(|_| true)?;
        state.conversation.accepting = Some(handle);
        state.clients.insert(
            handle,
            Inbox {
                queue: queue.clone(),
                bell: ring,
            },
        );
        drop(state);
        self.tell(FromHost::Accept(handle));
        drop(self.wait_until(|state| state.conversation.accepting.is_none())?);
        let requests = Requests {
            guest: self,
            handle,
            queue,
            bell,
            latest: Cursor::default(),
            spent: 0,
        };
        Ok((
            requests,
            Replies {
                guest: self,
                handle,
            },
        ))
    }

    /// Waits until fewer than so many clients are connected.
    pub fn await_room(&self, most: usize) -> Result<()> {
        self.wait_until(|state| state.conversation.flows.len() < most)
            .map(drop)
    }
}

impl BufRead for Requests<'_> {
    fn fill_buf(&mut self) -> Result<&[u8]> {
        while self.latest.fill_buf()?.is_empty() && self.bell.recv().is_ok() {
            self.latest = Cursor::new(std::mem::take(&mut lock(&self.queue)));
            self.spent += self.latest.get_ref().len() as u32;
            if self.spent as usize >= CHUNK {
                let more = std::mem::take(&mut self.spent);
                lock(&self.guest.state)
                    .conversation
                    .flows
                    .entry(self.handle)
                    .and_modify(|it| it.credit += more);
                self.guest.tell(FromHost::Want(self.handle, more));
            }
        }
        self.latest.fill_buf()
    }

    fn consume(&mut self, count: usize) {
        self.latest.consume(count);
    }
}

impl Read for Requests<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        self.fill_buf()?;
        self.latest.read(buffer)
    }
}

impl Write for Replies<'_> {
    fn write(&mut self, bytes: &[u8]) -> Result<usize> {
        let (bytes, handle) = (&bytes[..bytes.len().min(CHUNK)], self.handle);
        let mut state = self.guest.wait_until(|state| {
            (state.conversation.flows.get(&handle))
                .is_none_or(|it| it.sent - it.taken <= CHUNK as u64)
        })?;
        state
            .conversation
            .flows
            .entry(handle)
            .and_modify(|it| it.sent += bytes.len() as u64);
        drop(state);
        self.guest
            .line
            .send_with(&FromHost::Data(handle), bytes)
            .map(|()| bytes.len())
    }

    fn flush(&mut self) -> Result<()> {
        Ok(())
    }
}

impl Drop for Replies<'_> {
    fn drop(&mut self) {
        self.guest.close(self.handle);
    }
}
