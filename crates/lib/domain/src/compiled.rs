//! What the code from `louver_compiler` leaves to the instance: all that needs its lock or its heap, and the rest of
//! any call that is not the usual one. Each of these runs on the worker that serves the call.

use std::sync::atomic::Ordering::SeqCst;

use louver_compiler::callee::{self, Held};
use louver_compiler::survey::{self, Entry, MAX_PATH_PART};
use louver_manifest::Action;
use louver_marshal::board::index_of;
use louver_marshal::copy::Copier;
use louver_marshal::copy::notes::Note;
use louver_marshal::frame::Values;
use louver_marshal::handles::{Release, Use};
use louver_marshal::memory::At;
use louver_marshal::wire::{Reader, Result};

use crate::instance::Instance;
use crate::references::LibrarySide;
use crate::worker::{self, DESK, WORKER, Worker};
use crate::{call, callback, stdio};

fn fail(problem: String) {
    WORKER.with(|worker| worker.failure.set(Some(problem)));
    worker::note_news();
}

/// Keeps the reply that `write` makes, or its problem as a refusal, for `send_reply`.
fn answer(write: impl FnOnce(&Worker, &mut Vec<u8>) -> Result<()>) {
    WORKER.with(|worker| {
        let mut reply = Vec::with_capacity(256);
        call::refuse_if_failed(write(worker, &mut reply), &mut reply);
        worker.reply.set(reply);
    });
}

impl callee::Instance for Instance {
    extern "C" fn enter_directory(&'static self, message: At) -> u64 {
        let part = message.bytes(MAX_PATH_PART).to_vec();
        let mut from = Reader(&part);
        call::enter_directory(&mut from)
            .map_or(0, |()| message.plus(part.len() - from.0.len()).address())
    }

    extern "C" fn thunk_of(&'static self, kind: usize, number: u64) -> u64 {
        callback::address(self, kind, number).unwrap_or(0)
    }

    extern "C" fn retain(&'static self, bytes: At, size: usize) -> u64 {
        self.retain(bytes.bytes(size)).unwrap_or(0)
    }

    extern "C" fn flush(&'static self) {
        if stdio::may_hold_output() {
            WORKER.with(stdio::flush).unwrap_or_else(fail);
        }
    }

    extern "C" fn add(&'static self, address: u64, kind: usize, parent: u64) -> u64 {
        self.add_handle(kind, address, parent)
            .unwrap_or_else(|problem| {
                fail(problem);
                0
            })
    }

    extern "C" fn token_at(&'static self, address: u64, kind: usize) -> u64 {
        self.lock().handles.token_at(kind, address).unwrap_or(0)
    }

    extern "C" fn remove(&'static self, token: u64) {
        self.lock().handles.remove(index_of(token));
    }

    extern "C" fn wake(&'static self) {
        self.notify(&self.lock());
    }

    extern "C" fn reply(
        &'static self,
        entry: &'static Entry<'static>,
        arguments: At,
        notes: Option<&'static Note<'static>>,
        result: At,
        held: &Held,
    ) {
        answer(|worker, reply| {
            let mut call = Copier::for_call(
                LibrarySide::new(self, worker, false),
                entry.signature,
                arguments,
            );
            call.take_notes(notes);
            for (index, (member, ty)) in survey::handles(entry.signature).enumerate() {
                let used = Use {
                    token: held.tokens[index],
                    ty,
                };
                if used.is_exclusive() && held.has_ended_loans != 0 {
                    let is_final = matches!(ty.action, Action::Frees { .. });
                    worker.releases.borrow_mut().push(Release {
                        token: used.token,
                        is_final,
                    });
                }
                if used.token != 0 {
                    call.side
                        .note_use(used, arguments.plus(member.offset).word());
                }
            }
            let before = worker.failure.take().map_or(Ok(()), Err);
            call::write_reply(
                &mut call,
                entry.signature,
                (result, held.errno),
                before,
                reply,
            )
        });
    }

    /// The worker finds out by itself if its caller has gone.
    extern "C" fn send_reply(&'static self) {
        let _ = WORKER.with(|worker| worker.send(self, &worker.reply.take()));
    }

    extern "C" fn serve(
        &'static self,
        entry: &'static Entry<'static>,
        arguments: At,
        notes: Option<&'static Note<'static>>,
    ) {
        // The general path may wait for a fork, which must not wait for it in turn.
        DESK.with(|desk| desk.is_entering.store(false, SeqCst));
        answer(|worker, reply| {
            let (signature, values) = (entry.signature, Values::new(entry.signature));
            values
                .arguments()
                .base
                .write(arguments.bytes(signature.arguments.size));
            let mut call = Copier::for_call(
                LibrarySide::new(self, worker, false),
                signature,
                values.arguments().base,
            );
            call.take_notes(notes);
            call.side.take_over(values.arguments())?;
            call::run(
                self,
                worker,
                (entry.function, Default::default()),
                &values,
                call,
                reply,
            )
        });
        self.send_reply();
    }
}
