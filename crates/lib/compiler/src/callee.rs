//! Compiles the library's side of each call: a *server*, which reads the message, claims the handles, calls the real
//! function and writes the reply.
//!
//! A gate calls a server with the stack aligned to 16 bytes, and so does `Servers::serve`. It keeps the registers that
//! the ABI says, and leaves in RSI one of the gate's outcomes: `DONE` with the usual reply, `DECLINED`, or `SUSPENDED`
//! with a message of the general path. R10 has errno if it is done, and is otherwise not 0.

use std::cell::Cell;
use std::io;
use std::mem::offset_of;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use dynasmrt::x64::Rq::{self, *};
use louver_crossing::Permits;
use louver_crossing::keys::outcome;
use louver_manifest::{Amount, Manifest, Place as Passed, Type};
use louver_marshal::board::Board;
use louver_marshal::copy::notes::Note;
use louver_marshal::memory::At;

use crate::claims::Claims;
use crate::emitter::{ARGUMENTS, BASES, Call, Emitter, Operand, Place};
use crate::survey::{self, Entry, MAX_HANDLES};

/// What a server knows of its thread. It must lie in static TLS.
#[repr(C)]
pub struct Desk {
    /// Where the thread's channel has a message.
    pub message: Cell<*mut u8>,
    /// For a guest: where the usual reply ends.
    pub end: Cell<usize>,
    /// The thread's `Turn::of_compiled`.
    pub id: Cell<u64>,
    /// How many calls are under way on the thread. Only that thread writes it.
    pub depth: AtomicU32,
    /// The next reply must be the general path's, which has more to say or has used the channel.
    pub has_news: Cell<bool>,
    /// The library's environment may no longer be the one that this thread's caller has last told of.
    pub is_stale: AtomicBool,
    /// No gate keeps a fork from a server of another process's thread, which sets this before it starts one.
    pub is_entering: AtomicBool,
}

/// What a server has done, for the general path to write its reply. It fills in only what its signature has.
#[repr(C)]
pub struct Held {
    /// The token of each of `survey::handles`, or 0. The arguments have their addresses by now.
    pub tokens: [u64; MAX_HANDLES],
    pub errno: i32,
    /// Not 0 if the loans of the handle that the call has changed or freed have ended.
    pub has_ended_loans: u8,
}

/// What a server leaves to the instance of the library. An address or a token that is returned is 0 after a failure.
pub trait Instance: 'static {
    /// Takes on the caller's directory and umask, from at most `MAX_PATH_PART` bytes at `message`. Returns their end.
    extern "C" fn enter_directory(&'static self, message: At) -> u64;
    extern "C" fn thunk_of(&'static self, kind: usize, number: u64) -> u64;
    extern "C" fn retain(&'static self, bytes: At, size: usize) -> u64;
    /// Writes out the library's streams, and sets `has_news` if the caller must hear of that.
    extern "C" fn flush(&'static self);
    /// Makes a handle. A failure is kept for `reply`.
    extern "C" fn add(&'static self, address: u64, kind: usize, parent: u64) -> u64;
    extern "C" fn token_at(&'static self, address: u64, kind: usize) -> u64;
    /// Ends a handle that the library has freed.
    extern "C" fn remove(&'static self, token: u64);
    /// Wakes the threads that wait for a turn.
    extern "C" fn wake(&'static self);
    /// Makes the general path's reply to a call that the library has returned from.
    extern "C" fn reply(
        &'static self,
        entry: &'static Entry<'static>,
        arguments: At,
        notes: Option<&'static Note<'static>>,
        result: At,
        held: &Held,
    );
    /// Sends that, once the call has let go of its handles. Whoever hears of it may free them at once.
    extern "C" fn send_reply(&'static self);
    /// Goes on by the general path with arguments that have been copied, in which a handle is still its token.
    extern "C" fn serve(
        &'static self,
        entry: &'static Entry<'static>,
        arguments: At,
        notes: Option<&'static Note<'static>>,
    );
}

pub(super) struct Helpers {
    enter_directory: *const (),
    pub thunk_of: *const (),
    pub retain: *const (),
    flush: *const (),
    pub add: *const (),
    pub token_at: *const (),
    pub remove: *const (),
    pub wake: *const (),
    reply: *const (),
    send_reply: *const (),
    serve: *const (),
}

pub struct Setting<'a> {
    pub manifest: &'static Manifest,
    /// The address of each of the manifest's functions, or 0.
    pub functions: &'a [u64],
    pub permits: Permits,
    pub board: &'static Board,
    pub calls: &'static AtomicU64,
    /// The `thread_offset` of each thread's `Desk`.
    pub desk: i32,
    /// The servers are for calls from other libraries.
    pub is_for_guests: bool,
}

pub(super) struct Compiler<'a> {
    pub out: Emitter,
    pub setting: Setting<'a>,
    pub instance: *const (),
    pub helpers: Helpers,
}

/// The table of servers. Its length is a power of two, and each place that no entry has declines.
#[derive(Clone, Copy, Default)]
pub struct Servers(pub &'static [u64]);

impl Compiler<'_> {
    pub(super) fn desk(&self, offset: usize) -> i32 {
        self.setting.desk + offset as i32
    }

    pub(super) fn help(&mut self, helper: *const ()) {
        self.out.load_pointer(RDI, self.instance);
        self.out.call(helper);
    }

    pub(super) fn count_call(&mut self) {
        if self.setting.permits.counts_calls {
            self.out.load_pointer(RAX, self.setting.calls);
            emit!(self.out; lock inc QWORD [rax]);
        }
    }

    fn rewind(&mut self) {
        let message = self.desk(offset_of!(Desk, message));
        emit!(self.out; fs mov rbx, [DWORD message]);
        self.out.pending = 0;
    }

    fn leave(&mut self, saved: &[Rq]) {
        for (register, index) in saved.iter().zip(1..) {
            self.out.load_word(*register, Place(RBP, -8 * index));
        }
        emit!(self.out; leave; ret);
    }

    fn call_library(&mut self, call: &Call) {
        let (signature, errno) = (call.entry.signature, crate::errno_offset());
        let words = || {
            signature
                .argument_places
                .iter()
                .zip((0..).map(|index| call.arguments.base.plus(8 * index)))
        };
        // What the library leaves unwritten of a result in memory must not be old stack.
        if let (None, Some(result)) = (&signature.result_places, &signature.result) {
            self.out.clear(call.result, result.size());
        }
        let on_stack =
            Vec::from_iter(words().filter(|(place, _)| matches!(place, Passed::Stack(_))));
        if on_stack.len() % 2 == 1 {
            emit!(self.out; push 0);
        }
        on_stack
            .into_iter()
            .rev()
            .for_each(|(_, word)| emit!(self.out; push QWORD [rbp + word.1]));
        let mut floats = 0;
        for (place, word) in words() {
            match *place {
                Passed::Integer(index) => self.out.load_word(ARGUMENTS[index], word),
                Passed::Float(index) => {
                    emit!(self.out; movq Rx(index as u8), QWORD [rbp + word.1]);
                    floats += 1;
                }
                Passed::Stack(_) => {}
            }
        }
        if signature.result_places.is_none() {
            self.out.load(RDI, Operand::Address(call.result));
        }
        // A variadic function takes the number of its floats in AL.
        if floats > 0 {
            emit!(self.out; mov eax, floats);
        }
        emit!(self.out; fs mov DWORD [DWORD errno], 0);
        self.out
            .call(self.setting.functions[call.entry.function] as _);
        for (index, place) in signature.result_places.iter().flatten().enumerate() {
            let word = call.result.plus(8 * index);
            match *place {
                Passed::Float(index) => emit!(self.out; movq QWORD [rbp + word.1], Rx(index as u8)),
                Passed::Integer(index) | Passed::Stack(index) => {
                    self.out.store(word, [RAX, RDX][index], 8)
                }
            }
        }
    }

    /// Passes a call to one of the two helpers that take its entry, its arguments and its notes.
    fn hand_over(&mut self, call: &Call, helper: *const ()) {
        self.out.load_pointer(RSI, call.entry);
        self.out.load(RDX, Operand::Address(call.arguments.base));
        self.out.load_word(RCX, call.notes);
        self.help(helper);
    }

    /// All of a call whose arguments have been copied, up to its usual reply.
    fn run(&mut self, call: &mut Call, claims: &Claims) {
        self.count_call();
        // Such a function may convert the value, and so free the bytes that the call has returned. When it is called
        // again afterwards, it has no cause to.
        if let Some(Amount::Call(function, arguments)) = call
            .entry
            .signature
            .result
            .as_ref()
            .and_then(Type::early_measure)
        {
            let done = self.out.label();
            self.measure_by_call(*function, arguments, call.arguments, done);
            emit!(self.out; =>done);
        }
        self.call_library(call);
        let (errno, saved_errno) = (
            crate::errno_offset(),
            claims.held.plus(offset_of!(Held, errno)),
        );
        emit!(self.out; fs mov eax, [DWORD errno]; mov [rbp + saved_errno.1], eax);
        if !self.setting.permits.is_self_contained {
            self.help(self.helpers.flush);
        }
        let has_ended_loans = self.settle(call, claims);
        let (has_news, otherwise) = (self.desk(offset_of!(Desk, has_news)), call.otherwise);
        emit!(self.out; fs cmp BYTE [DWORD has_news], 0; jne =>otherwise);
        self.rewind();
        self.give_reply(call, claims, has_ended_loans);
        if self.setting.is_for_guests {
            let (end, cursor) = (self.desk(offset_of!(Desk, end)), self.out.next(0));
            emit!(self.out; lea rax, [rbx + cursor.1]; fs mov [DWORD end], rax);
        }
    }

    fn server(&mut self, entry: &'static Entry<'static>) {
        let saved = [
            &[RBX][..],
            if entry.loop_room.is_some() {
                &BASES
            } else {
                &[]
            },
        ]
        .concat();
        self.out.start_frame(&saved);
        let decline = self.out.label();
        let mut call = self.out.start_call(entry, decline);
        if !self.setting.permits.is_self_contained {
            let is_stale = self.desk(offset_of!(Desk, is_stale));
            emit!(self.out; fs cmp BYTE [DWORD is_stale], 0; jne =>decline);
        }
        self.rewind();
        if entry.signature.has_path {
            emit!(self.out; mov rsi, rbx);
            self.help(self.helpers.enter_directory);
            emit!(self.out; mov rbx, rax; test rax, rax; jz =>decline);
        }
        self.out.start_message(&call);
        self.receive_arguments(&mut call);
        if entry.is_whole {
            let claims = self.claim(&call);
            call.otherwise = self.out.label();
            self.run(&mut call, &claims);
            self.let_go(&claims, false);
            emit!(self.out; mov r10d, [rbp + claims.held.1 + offset_of!(Held, errno) as i32]; xor esi, esi);
            self.leave(&saved);

            let otherwise = call.otherwise;
            emit!(self.out; =>otherwise);
            self.out.push_notes(&call);
            self.out.load(R8, Operand::Address(call.result));
            self.out.load(R9, Operand::Address(claims.held));
            self.hand_over(&call, self.helpers.reply);
            // No cursor is 0, so that tells this way in from a claim that is undone.
            emit!(self.out; xor ebx, ebx);
            self.let_go(&claims, true);
            emit!(self.out; test rbx, rbx; jnz =>decline);
            self.help(self.helpers.send_reply);
        } else {
            self.hand_over(&call, self.helpers.serve);
        }
        emit!(self.out; mov esi, outcome::SUSPENDED as i32; mov r10d, esi);
        self.leave(&saved);
        emit!(self.out; =>decline; mov esi, outcome::DECLINED as i32; mov r10d, esi);
        self.leave(&saved);
        self.out.end_function();
    }
}

impl Servers {
    /// # Safety
    /// The setting must be true: its manifest of its functions, and its `desk` of each thread that is to run a server.
    pub unsafe fn compile<I: Instance>(instance: &'static I, setting: Setting) -> io::Result<Self> {
        let entries = survey::entries(setting.manifest, setting.permits).leak();
        let helpers = Helpers {
            enter_directory: I::enter_directory as _,
            thunk_of: I::thunk_of as _,
            retain: I::retain as _,
            flush: I::flush as _,
            add: I::add as _,
            token_at: I::token_at as _,
            remove: I::remove as _,
            wake: I::wake as _,
            reply: I::reply as _,
            send_reply: I::send_reply as _,
            serve: I::serve as _,
        };
        let mut compiler = Compiler {
            out: Emitter::new(8),
            setting,
            instance: std::ptr::from_ref(instance).cast(),
            helpers,
        };
        emit!(compiler.out; mov esi, outcome::DECLINED as i32; mov r10d, esi; ret);
        compiler.out.end_function();
        let mut offsets = vec![0; (entries.len() + 1).next_power_of_two()];
        for entry in entries.iter() {
            if compiler.setting.functions[entry.function] != 0 {
                offsets[entry.number] = compiler.out.offset() as u64;
                if entry.is_in_registers {
                    compiler.server_in_registers(entry)
                } else {
                    compiler.server(entry)
                }
            }
        }
        let start = compiler.out.install()?;
        Ok(Self(
            Vec::from_iter(offsets.into_iter().map(|offset| start + offset)).leak(),
        ))
    }

    /// Runs a server as a gate would. Returns its outcome and errno.
    ///
    /// # Safety
    /// The thread's `Desk` must be filled in, with a channel's `ROOM` at `message`. No entry may be in registers.
    pub unsafe fn serve(self, number: u32) -> (u32, i32) {
        let Some(server) = self.0.get(number as usize) else {
            return (outcome::DECLINED as u32, 0);
        };
        let (outcome, errno);
        // SAFETY: a server needs only what this function's contract says, and the alignment that the push gives it. It
        // keeps the registers that a C function does.
        unsafe {
            std::arch::asm!("push rax", "call rax", "pop rax", in("rax") *server,
                lateout("esi") outcome, lateout("r10d") errno, clobber_abi("C"));
        }
        (outcome, errno)
    }
}
