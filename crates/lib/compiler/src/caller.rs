//! Compiles the program's side of each call: a function with the library's own signature, which writes the message,
//! crosses, and reads the reply. The stub's export jumps to it in place of the general path.
//!
//! It needs the thread's `Line` to be free, and the caller's zone, locale and variables to be as the general path has
//! last told the library on that line. Otherwise it puts the registers back, and jumps to the general path.

use std::cell::Cell;
use std::io;
use std::mem::offset_of;

use dynasmrt::DynamicLabel;
use dynasmrt::x64::Rq::{self, *};
use louver_crossing::Permits;
use louver_crossing::keys::{self, gate, outcome};
use louver_manifest::{Manifest, Member, Place as Passed, Type, Venue};
use louver_marshal::copy::notes::Note;
use louver_marshal::memory::At;

use crate::emitter::{ARGUMENTS, Call, Emitter, Operand, Place};
use crate::survey::{self, Entry};

/// The library keeps these as the ABI says, but a gate clears them when it crashes or calls back.
pub(super) const SAVED: [Rq; 5] = [RBX, R12, R13, R14, R15];
/// Beside a gate's outcomes: the usual reply is malformed, or no copy of a loan can be held.
pub const UNREADABLE: u64 = 5;

/// What compiled code knows of a thread's channel to one library.
#[repr(C)]
pub struct Line {
    /// Where the channel has a message.
    pub message: Cell<*mut u8>,
    /// What `Locale::changes` was when the library was last told the locale, or more than 32 bits if it must be told
    /// anew.
    pub locale_changes: Cell<u64>,
    /// What the thread's `free` word holds while the line is free: the offset of its slot, or 1 for another process.
    pub slot: Cell<u32>,
}

/// Where libc shows that the locale has changed.
#[derive(Clone, Copy)]
pub struct Locale {
    /// It counts the calls of `setlocale`.
    pub changes: *const u32,
    /// The `thread_offset` of a thread's locale, and what that holds unless the thread has one of its own.
    pub current: i32,
    pub global: u64,
}

/// The outcome of a crossing to another process, and the library's errno.
#[repr(C)]
pub struct Crossed(pub u64, pub u64);

/// What compiled code leaves to the runtime's record of a stub. An address that is returned is 0 after a failure. None
/// of these may change errno, but for the two that finish a call.
pub trait Stub: 'static {
    /// Whether the variables are as the library was last told on that line.
    extern "C" fn has_same_variables(line: *const Line) -> bool;
    /// Writes the caller's directory and umask, in at most `MAX_PATH_PART` bytes. Returns their end.
    extern "C" fn tell_directory(&'static self, message: At) -> u64;
    extern "C" fn number_of(&'static self, kind: usize, callback: u64) -> u64;
    /// Has the message on this thread's line served, in another process or from another domain.
    extern "C" fn cross(&'static self, entry: u32, end: usize) -> Crossed;
    extern "C" fn release(&'static self, token: u64, is_final: bool);
    extern "C" fn hold_lent(&'static self, lender: u64, bytes: At, size: usize) -> u64;
    extern "C" fn hold_kept(&'static self, lender: u64, bytes: At, size: usize) -> u64;
    extern "C" fn hold_latest(
        &'static self,
        lender: u64,
        bytes: At,
        size: usize,
        function: usize,
    ) -> u64;
    /// Ends a call that has not had the usual reply, as the general path would. It frees the line, and stores the
    /// result.
    extern "C" fn finish(
        &'static self,
        entry: &'static Entry<'static>,
        outcome: u64,
        arguments: At,
        notes: Option<&'static Note<'static>>,
        result: At,
    );
    /// The same for a call in registers. Returns the result.
    extern "C" fn finish_in_registers(
        &'static self,
        entry: &'static Entry<'static>,
        outcome: u64,
    ) -> u64;
}

pub(super) struct Helpers {
    has_same_variables: *const (),
    tell_directory: *const (),
    pub number_of: *const (),
    cross: *const (),
    pub release: *const (),
    pub hold_lent: *const (),
    pub hold_kept: *const (),
    pub hold_latest: *const (),
    finish: *const (),
    pub finish_in_registers: *const (),
}

#[derive(Clone, Copy)]
pub struct Setting {
    pub permits: Permits,
    /// The library's domain, unless it is in another process or the caller is in a domain too, and whether that has a
    /// protection key.
    pub domain: Option<usize>,
    pub has_keys: bool,
    /// Two `thread_offset`s. `free` is a 32-bit word that is 0 unless the thread has a line that no call is using.
    /// `lines` then points to memory that has the `Line` at `line_offset`.
    pub free: i32,
    pub lines: i32,
    pub line_offset: i32,
    pub locale: Locale,
}

pub(super) struct Compiler {
    pub out: Emitter,
    pub manifest: &'static Manifest,
    pub setting: Setting,
    stub: *const (),
    pub helpers: Helpers,
}

pub struct Callers {
    /// The index in the manifest of each function that is compiled, and the address of its code.
    pub functions: Vec<(usize, u64)>,
    start: u64,
    blames: Vec<(usize, Option<(usize, &'static Member)>)>,
}

impl Compiler {
    pub(super) fn help(&mut self, helper: *const ()) {
        self.out.load_pointer(RDI, self.stub);
        self.out.call(helper);
    }

    pub(super) fn call_gate(&mut self, entry: u64) {
        let domain = self.setting.domain.expect("only a domain has a gate");
        self.out
            .call((keys::slice(domain) + keys::GATE + entry) as _);
    }

    /// A field of the line, once R12 points to the thread's lines.
    fn line(&self, offset: usize) -> Place {
        Place(R12, self.setting.line_offset + offset as i32)
    }

    fn free_line(&mut self) {
        let (free, slot) = (self.setting.free, self.line(offset_of!(Line, slot)));
        emit!(self.out; mov ecx, [r12 + slot.1]; fs mov [DWORD free], ecx);
    }

    fn rewind(&mut self) {
        self.out
            .load_word(RBX, self.line(offset_of!(Line, message)));
        self.out.pending = 0;
    }

    fn restore(&mut self, count: usize) {
        for (register, index) in SAVED[..count].iter().zip(1..) {
            self.out.load_word(*register, Place(RBP, -8 * index));
        }
    }

    /// Puts the arguments in the frame. Returns where each register is that any of the function's signatures uses,
    /// since the general path may take one that is not compiled.
    fn save_arguments(&mut self, call: &Call) -> Vec<(Passed, Place)> {
        let own = call.entry.signature.argument_places.iter().copied();
        let mut saved =
            Vec::from_iter(own.zip((0..).map(|index| call.arguments.base.plus(8 * index))));
        for signature in self.manifest.functions[call.entry.function].signatures() {
            let hidden = signature
                .result_places
                .is_none()
                .then_some(Passed::Integer(0));
            // A manifest need not list the arguments of one that is local.
            let unlisted = ((0..ARGUMENTS.len())
                .map(Passed::Integer)
                .chain((0..8).map(Passed::Float)))
            .filter(|_| signature.venue == Venue::Local);
            for place in signature
                .argument_places
                .iter()
                .copied()
                .chain(hidden)
                .chain(unlisted)
            {
                if !matches!(place, Passed::Stack(_))
                    && saved.iter().all(|(other, _)| *other != place)
                {
                    saved.push((place, self.out.allocate(8)));
                }
            }
        }
        for (place, word) in &saved {
            match *place {
                Passed::Integer(index) => self.out.store(*word, ARGUMENTS[index], 8),
                Passed::Float(index) => emit!(self.out; movq QWORD [rbp + word.1], Rx(index as u8)),
                Passed::Stack(index) => self.out.copy(*word, Place(RBP, 16).plus(8 * index), 8),
            }
        }
        saved
    }

    fn check_surroundings(&mut self, otherwise: DynamicLabel) {
        let Setting {
            has_keys,
            locale,
            permits,
            ..
        } = self.setting;
        // A signal handler starts without the rights to the channel.
        if has_keys {
            emit!(self.out; xor ecx, ecx; rdpkru; cmp eax, keys::PROGRAM_RIGHTS as i32; jne =>otherwise);
        }
        let (told, current) = (self.line(offset_of!(Line, locale_changes)), locale.current);
        self.out.load_pointer(RAX, locale.changes);
        emit!(self.out; mov eax, [rax]; cmp rax, [r12 + told.1]; jne =>otherwise);
        self.out.load_constant(RAX, locale.global);
        emit!(self.out; fs cmp rax, [DWORD current]; jne =>otherwise);
        if !permits.is_self_contained {
            self.out.load(RDI, Operand::Address(self.line(0)));
            self.out.call(self.helpers.has_same_variables);
            emit!(self.out; test al, al; jz =>otherwise);
        }
    }

    /// Lets the library serve the message, and jumps to `unusual` unless it is done and has set no errno.
    fn cross(&mut self, call: &Call, unusual: DynamicLabel) {
        if self.setting.domain.is_none() {
            let end = self.out.next(0);
            emit!(self.out; mov esi, call.entry.number as i32; lea rdx, [rbx + end.1]);
            self.help(self.helpers.cross);
            return emit!(self.out; mov r11, rax; mov r10, rdx; or eax, edx; jnz =>unusual);
        }
        // Notes leave no fixed distance from RSP by which to find the frame again.
        if !call.entry.is_whole {
            emit!(self.out; push rbp; push rbp);
        }
        let slot = self.line(offset_of!(Line, slot));
        emit!(self.out; mov r10d, [r12 + slot.1]; mov r11d, 8 * call.entry.number as i32);
        self.call_gate(gate::CALL);
        emit!(self.out; jnz =>unusual);
    }

    /// The code at `cross`'s `unusual`, which leaves the outcome in R11.
    fn sort_outcome(&mut self, call: &Call, done: DynamicLabel, declined: DynamicLabel) {
        if self.setting.domain.is_some() {
            self.call_gate(gate::NOTIFY);
            emit!(self.out; test r11, r11; cmovz r11, rsi);
            if call.entry.is_whole {
                self.out.find_frame();
            } else {
                emit!(self.out; mov rbp, [rsp]);
            }
        }
        self.branch_on_outcome(done, declined);
    }

    /// Goes on only if R11 is an outcome that the general path must see to. A call that is done gets its errno.
    pub(super) fn branch_on_outcome(&mut self, done: DynamicLabel, declined: DynamicLabel) {
        let (errno, other) = (crate::errno_offset(), self.out.label());
        emit!(self.out
            ; cmp r11, outcome::DECLINED as i32
            ; je =>declined
            ; cmp r11, outcome::BUSY as i32
            ; je =>declined
            ; test r11, r11
            ; jnz =>other
            ; test r10d, r10d
            ; jz =>done
            ; fs mov [DWORD errno], r10d
            ; jmp =>done
            ; =>other
        );
    }

    /// Puts the result, which is at `from`, where the ABI returns it.
    fn load_result(&mut self, call: &Call, from: Place, saved: &[(Passed, Place)]) {
        let signature = call.entry.signature;
        match (&signature.result, &signature.result_places) {
            (Some(Type::Number(number)), _) => {
                self.out.load_number(RAX, from, number);
                if number.is_float {
                    emit!(self.out; movq xmm0, rax);
                }
            }
            (Some(ty), None) => {
                let (_, address) = *saved
                    .iter()
                    .find(|it| it.0 == Passed::Integer(0))
                    .expect("it was saved");
                self.out.load_word(RBX, address);
                self.out.copy(Place(RBX, 0), from, ty.size());
                emit!(self.out; mov rax, rbx);
            }
            (_, places) => {
                for (index, place) in places.iter().flatten().enumerate() {
                    let word = from.plus(8 * index);
                    match *place {
                        Passed::Float(index) => {
                            emit!(self.out; movq Rx(index as u8), QWORD [rbp + word.1])
                        }
                        Passed::Integer(index) | Passed::Stack(index) => {
                            self.out.load_word([RAX, RDX][index], word)
                        }
                    }
                }
            }
        }
    }

    /// One signature, from its arguments in the frame to the function's return, or to `declined`.
    fn variant(&mut self, call: &mut Call, saved: &[(Passed, Place)]) {
        let (declined, free) = (call.otherwise, self.setting.free);
        // A signal handler that calls from here on gets another channel.
        emit!(self.out; fs mov DWORD [DWORD free], 0);
        self.check_surroundings(declined);
        self.rewind();
        if call.entry.signature.has_path {
            emit!(self.out; mov rsi, rbx);
            self.help(self.helpers.tell_directory);
            emit!(self.out; mov rbx, rax; test rax, rax; jz =>declined);
        }
        self.out.start_message(call);
        self.send_arguments(call);

        let [unusual, done, unreadable, finish] = [(); 4].map(|()| self.out.label());
        self.cross(call, unusual);
        emit!(self.out; =>done);
        if call.entry.is_whole {
            call.otherwise = unreadable;
            self.rewind();
            let result = self.take_reply(call);
            self.load_result(call, result, saved);
            self.free_line();
            self.restore(2 + call.deepest);
            emit!(self.out; leave; ret);
        }
        emit!(self.out; =>unreadable; mov r11d, UNREADABLE as i32; jmp =>finish; =>unusual);
        self.sort_outcome(call, done, declined);
        emit!(self.out; =>finish);
        self.out.push_notes(call);
        self.out.load_pointer(RSI, call.entry);
        emit!(self.out; mov rdx, r11);
        self.out.load(RCX, Operand::Address(call.arguments.base));
        self.out.load_word(R8, call.notes);
        self.out.load(R9, Operand::Address(call.result));
        self.help(self.helpers.finish);
        self.load_result(call, call.result, saved);
        self.restore(SAVED.len());
        emit!(self.out; leave; ret);
    }

    fn function(&mut self, variants: &'static [Entry<'static>], general: u64) {
        let (Setting { free, lines, .. }, general) = (self.setting, self.out.constant(general));
        let no_line = self
            .out
            .cold(move |this| emit!(this; jmp QWORD [=>general]));
        emit!(self.out; fs cmp DWORD [DWORD free], 0; je =>no_line);
        self.out.start_frame(&SAVED);
        emit!(self.out; fs mov r12, [DWORD lines]);
        let used = self.out.used;
        for (index, entry) in variants.iter().enumerate() {
            let (declined, next) = (self.out.label(), self.out.label());
            self.out.used = used;
            let mut call = self.out.start_call(entry, declined);
            let saved = self.save_arguments(&call);
            if index + 1 < variants.len() {
                self.out.check_members(call.arguments, next);
            }
            self.variant(&mut call, &saved);

            emit!(self.out; =>declined; fs mov r12, [DWORD lines]);
            self.free_line();
            for (place, word) in saved {
                match place {
                    Passed::Integer(index) => self.out.load_word(ARGUMENTS[index], word),
                    Passed::Float(index) => {
                        emit!(self.out; movq Rx(index as u8), QWORD [rbp + word.1])
                    }
                    Passed::Stack(_) => {}
                }
            }
            self.restore(SAVED.len());
            emit!(self.out; leave; jmp QWORD [=>general]; =>next);
        }
        self.out.end_function();
    }
}

impl Callers {
    /// `general` gives the address at which a function of the manifest's takes the general path, if it has an export.
    ///
    /// # Safety
    /// The setting and those addresses must be true, for each thread that is to run the code.
    pub unsafe fn compile<S: Stub>(
        stub: &'static S,
        manifest: &'static Manifest,
        setting: Setting,
        general: impl Fn(usize) -> Option<u64>,
    ) -> io::Result<Self> {
        let helpers = Helpers {
            has_same_variables: S::has_same_variables as _,
            tell_directory: S::tell_directory as _,
            number_of: S::number_of as _,
            cross: S::cross as _,
            release: S::release as _,
            hold_lent: S::hold_lent as _,
            hold_kept: S::hold_kept as _,
            hold_latest: S::hold_latest as _,
            finish: S::finish as _,
            finish_in_registers: S::finish_in_registers as _,
        };
        let mut compiler = Compiler {
            out: Emitter::new(0),
            manifest,
            setting,
            stub: std::ptr::from_ref(stub).cast(),
            helpers,
        };
        let mut functions = Vec::new();
        for variants in survey::entries(manifest, setting.permits)
            .leak()
            .chunk_by(|a, b| a.function == b.function)
        {
            let (first, offset) = (&variants[0], compiler.out.offset());
            match general(first.function) {
                Some(general) if first.is_in_registers => {
                    compiler.function_in_registers(first, general)
                }
                Some(general) => compiler.function(variants, general),
                None => continue,
            }
            functions.push((first.function, offset as u64));
        }
        let mut blames = std::mem::take(&mut compiler.out.blames);
        blames.dedup_by(|next, last| next.1.is_none() && last.1.is_none());
        let start = compiler.out.install()?;
        functions
            .iter_mut()
            .for_each(|(_, address)| *address += start);
        Ok(Self {
            functions,
            start,
            blames,
        })
    }

    /// The function, and the argument whose pointers the instruction at that address follows, if it is such a one.
    pub fn blame(&self, address: u64) -> Option<(usize, &'static Member)> {
        let offset = address.checked_sub(self.start)? as usize;
        self.blames[..self.blames.partition_point(|(start, _)| *start <= offset)]
            .last()?
            .1
    }
}
