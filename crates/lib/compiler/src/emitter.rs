//! Writes the instructions that both halves of a compiled call are made of.
//!
//! RBP is a function's frame, and RBX its *cursor* in the channel. The cursor moves only past runs, whose length
//! varies: the offset of all else is known here, as `pending`. R13 to R15 hold the addresses of nested buffers. All the
//! other registers that a call may change are scratch.
//!
//! No address stands in the code. Each is a constant on a page that is not executable, so that the code is the same in
//! every process, and cannot come to hold the bytes of a WRPKRU by chance.

use std::collections::BTreeMap;
use std::io;

use dynasmrt::x64::Rq::{self, *};
use dynasmrt::x64::X64Relocation;
use dynasmrt::{AssemblyOffset, DynamicLabel, DynasmApi, VecAssembler};
use louver_manifest::{Amount, Buffer, Count, Formula, Member, Number, Record, Struct, Type};
use louver_marshal::copy::notes::Site;
use louver_sys::PAGE;
use louver_sys::mapping::Mapping;
use rustix::mm::{MprotectFlags, mprotect};

use crate::survey::Entry;

pub const ARGUMENTS: [Rq; 6] = [RDI, RSI, RDX, RCX, R8, R9];
pub const BASES: [Rq; 3] = [R13, R14, R15];
const MAX_INLINE_COPY: usize = 64;

/// Memory at an offset from a register.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Place(pub Rq, pub i32);

impl Place {
    pub fn plus(self, offset: usize) -> Self {
        Self(self.0, self.1 + offset as i32)
    }
}

#[derive(Clone, Copy)]
pub enum Operand {
    Number(i32),
    Word(Place),
    Address(Place),
}

/// A struct, or the arguments of a call, in memory.
#[derive(Clone, Copy)]
pub struct Scope {
    pub record: &'static Record,
    pub base: Place,
}

impl Scope {
    /// Of a struct that comes back, which has only one variant.
    pub fn of(definition: &'static Struct, base: Place) -> Self {
        Self {
            record: &definition.variants[0],
            base,
        }
    }

    pub fn member(self, index: usize) -> (&'static Member, Place) {
        let member = &self.record.members[index];
        (member, self.base.plus(member.offset))
    }

    pub fn members(self) -> impl Iterator<Item = (&'static Member, Place)> {
        self.record
            .order
            .iter()
            .map(move |index| self.member(*index))
    }
}

/// A buffer that has gone to the callee.
#[derive(Clone, Copy)]
pub struct Copied {
    pub argument: &'static Member,
    pub buffer: &'static Buffer,
    /// The word that points to it.
    pub pointer: Place,
    pub count: Operand,
    /// On the callee's side: the buffer, and a copy of it as the call began. Otherwise both are 0.
    pub now: Operand,
    pub before: Operand,
}

pub struct Loop {
    base: Rq,
    next: DynamicLabel,
    done: DynamicLabel,
    pending: i32,
}

type Cold = Box<dyn FnOnce(&mut Emitter)>;

pub struct Emitter {
    pub code: VecAssembler<X64Relocation>,
    constants: BTreeMap<u64, DynamicLabel>,
    cold: Vec<Cold>,
    /// From each offset of the code on: the function and the argument whose pointers it follows, if any.
    pub blames: Vec<(usize, Option<(usize, &'static Member)>)>,
    /// The bytes of the frame that are in use, and the most that have been.
    pub used: i32,
    most_used: i32,
    /// The end of each instruction that needs the frame's size once that is known, and the sign to give it.
    frame_sizes: Vec<(usize, i32)>,
    /// RBP's distance from a multiple of 16.
    bias: i32,
    pub pending: i32,
}

/// What the code for one signature keeps track of.
pub struct Call {
    pub entry: &'static Entry<'static>,
    pub arguments: Scope,
    pub result: Place,
    /// Where to go when a check fails.
    pub otherwise: DynamicLabel,
    pub argument: Option<&'static Member>,
    /// The buffers among the arguments themselves.
    pub copied: Vec<Copied>,
    /// The word that points to the last `Note`.
    pub notes: Place,
    /// The address past which no element of an array may start.
    pub loop_end: Place,
    /// How many of `BASES` are in use, and the most that have been.
    pub depth: usize,
    pub deepest: usize,
}

impl Call {
    /// A buffer on the caller's side, of the argument at hand.
    pub fn copied(&self, buffer: &'static Buffer, pointer: Place, count: Option<Place>) -> Copied {
        Copied {
            argument: self.argument.expect("a buffer is part of an argument"),
            buffer,
            pointer,
            count: count.map_or(Operand::Number(1), Operand::Word),
            now: Operand::Number(0),
            before: Operand::Number(0),
        }
    }

    /// The buffer of the argument with this index.
    pub fn copied_argument(&self, index: usize) -> Copied {
        let pointer = self.arguments.member(index).1;
        *self
            .copied
            .iter()
            .find(|it| it.pointer == pointer)
            .expect("`within` names a buffer")
    }

    pub fn take_base(&mut self) -> Rq {
        self.depth += 1;
        self.deepest = self.deepest.max(self.depth);
        BASES[self.depth - 1]
    }

    /// Whether a buffer gets its note at once, since the general path writes every reply.
    pub fn needs_note(&self, buffer: &Buffer) -> bool {
        !self.entry.is_whole && (buffer.returned.is_some() || self.entry.signature.returns_pointers)
    }

    /// Whether the reply needs to know how many elements a buffer has.
    pub fn needs_count(&self, buffer: &Buffer) -> bool {
        !matches!(buffer.count, Count::One)
            && (buffer.returned.is_some()
                || buffer.is_retained
                || self.entry.has_within
                || self.needs_note(buffer))
    }
}

impl Emitter {
    pub fn new(bias: i32) -> Self {
        Self {
            code: VecAssembler::new(0),
            constants: BTreeMap::new(),
            cold: Vec::new(),
            blames: Vec::new(),
            used: 0,
            most_used: 0,
            frame_sizes: Vec::new(),
            bias,
            pending: 0,
        }
    }

    pub fn offset(&self) -> usize {
        self.code.offset().0
    }

    pub fn label(&mut self) -> DynamicLabel {
        self.code.new_dynamic_label()
    }

    pub fn constant(&mut self, value: u64) -> DynamicLabel {
        *self
            .constants
            .entry(value)
            .or_insert_with(|| self.code.new_dynamic_label())
    }

    pub fn load_constant(&mut self, to: Rq, value: u64) {
        let constant = self.constant(value);
        emit!(self; mov Rq(to), [=>constant]);
    }

    pub fn load_pointer<T>(&mut self, to: Rq, pointer: *const T) {
        self.load_constant(to, pointer.expose_provenance() as u64);
    }

    pub fn call(&mut self, function: *const ()) {
        let constant = self.constant(function.expose_provenance() as u64);
        emit!(self; call QWORD [=>constant]);
    }

    pub fn blame(&mut self, argument: Option<(usize, &'static Member)>) {
        self.blames.push((self.offset(), argument));
    }

    /// Returns the label of code that is seldom run, which `write` emits after the function's end.
    pub fn cold(&mut self, write: impl FnOnce(&mut Self) + 'static) -> DynamicLabel {
        let (start, blamed) = (self.label(), self.blames.last().and_then(|it| it.1));
        self.cold.push(Box::new(move |this| {
            this.blame(blamed);
            emit!(this; =>start);
            write(this);
        }));
        start
    }

    /// Starts a function that saves these registers below RBP.
    pub fn start_frame(&mut self, saved: &[Rq]) {
        emit!(self; push rbp; mov rbp, rsp);
        saved
            .iter()
            .for_each(|&register| emit!(self; push Rq(register)));
        self.used = 8 * saved.len() as i32;
        self.most_used = self.used;
        emit!(self; lea rsp, [DWORD rbp - 1]);
        self.frame_sizes.push((self.offset(), -1));
    }

    /// Sets RBP anew, where RSP is as `start_frame` has left it.
    pub fn find_frame(&mut self) {
        emit!(self; lea rbp, [DWORD rsp + 1]);
        self.frame_sizes.push((self.offset(), 1));
    }

    pub fn end_function(&mut self) {
        while let Some(write) = self.cold.pop() {
            write(self);
        }
        // It keeps RSP aligned for calls.
        let size = (self.most_used - self.bias + 15) / 16 * 16 + self.bias;
        for (end, sign) in self.frame_sizes.drain(..) {
            let mut code = self.code.alter();
            code.goto(AssemblyOffset(end - size_of::<i32>()));
            code.push_i32(sign * size);
        }
        self.blame(None);
        emit!(self; .align 16, 0xcc);
    }

    /// Room in the frame, aligned as `malloc`'s is if it is more than a word.
    pub fn allocate(&mut self, size: usize) -> Place {
        self.used += size.next_multiple_of(8) as i32;
        if size > 8 && self.used % 16 != self.bias {
            self.used += 8;
        }
        self.most_used = self.most_used.max(self.used);
        Place(RBP, -self.used)
    }

    pub fn start_call(&mut self, entry: &'static Entry<'static>, otherwise: DynamicLabel) -> Call {
        let (record, result) = (&entry.signature.arguments, entry.signature.result.as_ref());
        self.pending = 0;
        Call {
            entry,
            arguments: Scope {
                record,
                base: self.allocate(record.size),
            },
            result: self.allocate(result.map_or(8, Type::size)),
            otherwise,
            argument: None,
            copied: Vec::new(),
            notes: self.allocate(8),
            loop_end: self.allocate(8),
            depth: 0,
            deepest: 0,
        }
    }

    /// With the cursor at the start of a call's message.
    pub fn start_message(&mut self, call: &Call) {
        if !call.entry.is_whole {
            self.store_number(call.notes, 0, 8);
        }
        if let Some(room) = call.entry.loop_room {
            emit!(self; lea rax, [rbx + room]);
            self.store(call.loop_end, RAX, 8);
        }
    }

    /// The next bytes of the message.
    pub fn next(&mut self, size: usize) -> Place {
        self.pending += size as i32;
        Place(RBX, self.pending - size as i32)
    }

    /// Moves the cursor so that `pending` is as it was on another path to the same label.
    pub fn rejoin(&mut self, pending: i32) {
        if self.pending != pending {
            let distance = self.pending - pending;
            emit!(self; lea rbx, [rbx + distance]);
        }
        self.pending = pending;
    }

    pub fn load(&mut self, to: Rq, operand: Operand) {
        match operand {
            Operand::Number(value) => emit!(self; mov Rd(to), value),
            Operand::Word(Place(base, offset)) => emit!(self; mov Rq(to), [Rq(base) + offset]),
            Operand::Address(Place(base, offset)) => emit!(self; lea Rq(to), [Rq(base) + offset]),
        }
    }

    pub fn load_word(&mut self, to: Rq, from: Place) {
        self.load(to, Operand::Word(from));
    }

    pub fn load_sized(&mut self, to: Rq, Place(base, offset): Place, size: usize, is_signed: bool) {
        match (size, is_signed) {
            (1, false) => emit!(self; movzx Rd(to), BYTE [Rq(base) + offset]),
            (1, true) => emit!(self; movsx Rq(to), BYTE [Rq(base) + offset]),
            (2, false) => emit!(self; movzx Rd(to), WORD [Rq(base) + offset]),
            (2, true) => emit!(self; movsx Rq(to), WORD [Rq(base) + offset]),
            (4, false) => emit!(self; mov Rd(to), [Rq(base) + offset]),
            (4, true) => emit!(self; movsxd Rq(to), DWORD [Rq(base) + offset]),
            _ => emit!(self; mov Rq(to), [Rq(base) + offset]),
        }
    }

    pub fn load_number(&mut self, to: Rq, from: Place, number: &Number) {
        self.load_sized(to, from, number.size, number.is_signed);
    }

    pub fn store(&mut self, Place(base, offset): Place, from: Rq, size: usize) {
        match size {
            1 => emit!(self; mov [Rq(base) + offset], Rb(from)),
            2 => emit!(self; mov [Rq(base) + offset], Rw(from)),
            4 => emit!(self; mov [Rq(base) + offset], Rd(from)),
            _ => emit!(self; mov [Rq(base) + offset], Rq(from)),
        }
    }

    pub fn store_number(&mut self, Place(base, offset): Place, value: i8, size: usize) {
        match size {
            1 => emit!(self; mov BYTE [Rq(base) + offset], value),
            2 => emit!(self; mov WORD [Rq(base) + offset], value.into()),
            4 => emit!(self; mov DWORD [Rq(base) + offset], value.into()),
            _ => emit!(self; mov QWORD [Rq(base) + offset], value.into()),
        }
    }

    pub fn compare_with_zero(&mut self, Place(base, offset): Place, size: usize) {
        match size {
            1 => emit!(self; cmp BYTE [Rq(base) + offset], 0),
            2 => emit!(self; cmp WORD [Rq(base) + offset], 0),
            4 => emit!(self; cmp DWORD [Rq(base) + offset], 0),
            _ => emit!(self; cmp QWORD [Rq(base) + offset], 0),
        }
    }

    pub fn jump_if_zero(&mut self, at: Place, size: usize, target: DynamicLabel) {
        self.compare_with_zero(at, size);
        emit!(self; je =>target);
    }

    pub fn jump_unless_zero(&mut self, at: Place, size: usize, target: DynamicLabel) {
        self.compare_with_zero(at, size);
        emit!(self; jne =>target);
    }

    /// Stores whether the last comparison has found a difference.
    pub fn store_difference(&mut self, Place(base, offset): Place) {
        emit!(self; setne BYTE [Rq(base) + offset]);
    }

    pub fn is_copied_inline(size: usize) -> bool {
        size <= MAX_INLINE_COPY
    }

    /// The offsets and sizes of the moves that cover so many bytes, each byte once.
    fn pieces(size: usize) -> impl Iterator<Item = (usize, usize)> {
        let piece = move |offset: usize| {
            (offset < size).then(|| (offset, 1 << (size - offset).min(8).ilog2()))
        };
        std::iter::successors(piece(0), move |(offset, length)| piece(offset + length))
    }

    pub fn copy(&mut self, to: Place, from: Place, size: usize) {
        if !Self::is_copied_inline(size) {
            self.load(RDI, Operand::Address(to));
            self.load(RSI, Operand::Address(from));
            self.load(RDX, Operand::Number(size as i32));
            return self.copy_bytes();
        }
        for (offset, length) in Self::pieces(size) {
            self.load_sized(RAX, from.plus(offset), length, false);
            self.store(to.plus(offset), RAX, length);
        }
    }

    /// RDX bytes, from RSI to RDI.
    pub fn copy_bytes(&mut self) {
        self.call(libc::memcpy as _);
    }

    pub fn clear(&mut self, at: Place, size: usize) {
        Self::pieces(size)
            .for_each(|(offset, length)| self.store_number(at.plus(offset), 0, length));
    }

    /// Jumps unless the manifest allows the number in RAX. It changes only R10.
    pub fn check(&mut self, number: &Number, otherwise: DynamicLabel) {
        if let Some(mask) = number.mask {
            let others = self.constant(!mask.cast_unsigned());
            emit!(self; test [=>others], rax; jnz =>otherwise);
        }
        if number.values.is_empty() {
            return;
        }
        let allowed = self.label();
        for range in number.values.iter().filter(|it| !it.is_empty()) {
            let start = self.constant(range.start().cast_unsigned());
            let span = self.constant(range.end().abs_diff(*range.start()));
            emit!(self; mov r10, rax; sub r10, [=>start]; cmp r10, [=>span]; jbe =>allowed);
        }
        emit!(self; jmp =>otherwise; =>allowed);
    }

    /// Jumps unless the manifest allows each number of the record.
    pub fn check_members(&mut self, scope: Scope, otherwise: DynamicLabel) {
        for (member, at) in scope.members() {
            if let Type::Number(number) = &member.ty
                && (number.mask.is_some() || !number.values.is_empty())
            {
                self.load_number(RAX, at, number);
                self.check(number, otherwise);
            }
        }
    }

    /// Puts a length in RDX. The manifest's parser sees to it that a pointer to one is never null.
    pub fn amount(&mut self, amount: &Amount, scope: Scope) {
        let (member, at) = match amount {
            Amount::Fixed(value) => return self.load_constant(RDX, value.cast_unsigned()),
            Amount::Member(index) => scope.member(*index),
            Amount::Formula(formula) => return self.formula(formula, scope),
            Amount::Call(..) => unreachable!("only a loan in a reply has such a length"),
        };
        let (ty, at) = match &member.ty {
            Type::Buffer(buffer) => {
                self.load_word(RDX, at);
                (
                    buffer.sent.as_ref().or(buffer.returned.as_ref()),
                    Place(RDX, 0),
                )
            }
            ty => (Some(ty), at),
        };
        let Some(Type::Number(number)) = ty else {
            unreachable!("a length is a number")
        };
        self.load_number(RDX, at, number);
    }

    /// Leaves a negative number if it has no value, and changes no other register.
    fn formula(&mut self, formula: &Formula, scope: Scope) {
        let (none, done) = (self.label(), self.label());
        self.amount(&Amount::Member(formula.member), scope);
        emit!(self; test rdx, rdx; js =>done; add rdx, formula.plus; js =>done);
        if let Some(times) = &formula.times {
            emit!(self; push rdx);
            self.amount(times, scope);
            emit!(self; test rdx, rdx; js >negative; imul rdx, [rsp]; jo >negative);
            emit!(self; lea rsp, [rsp + 8]; jmp >multiplied; negative:; pop rdx; jmp =>none; multiplied:);
        }
        if formula.over > 1 {
            emit!(self
                ; push rax
                ; push rcx
                ; mov rax, rdx
                ; xor edx, edx
                ; mov ecx, formula.over.into()
                ; div rcx
                ; test rdx, rdx
                ; mov rdx, rax
                ; pop rcx
                ; pop rax
                ; jnz =>none
            );
        }
        emit!(self; jmp =>done; =>none; mov rdx, -1; =>done);
    }

    /// Jumps unless RDX elements fit in a run, and turns RDX into their size. Their number goes to `count`.
    pub fn measure_run(&mut self, call: &Call, element_size: usize, count: Option<Place>) {
        let (most, size, otherwise) = (
            call.entry.share / element_size.max(1) as i32,
            element_size as i32,
            call.otherwise,
        );
        emit!(self; cmp rdx, most; ja =>otherwise);
        count.inspect(|count| self.store(*count, RDX, 8));
        if size != 1 {
            emit!(self; imul edx, edx, size);
        }
    }

    /// Starts a loop over the RDX bytes at `base`, which fails once the function has taken `stack` bytes of the stack.
    pub fn start_loop(&mut self, call: &Call, base: Rq, stack: i32) -> Loop {
        let (next, done, end) = (self.label(), self.label(), self.allocate(8));
        let (loop_end, otherwise) = (call.loop_end.1, call.otherwise);
        emit!(self
            ; add rdx, Rq(base)
            ; mov [rbp + end.1], rdx
            ; =>next
            ; cmp Rq(base), [rbp + end.1]
            ; je =>done
            ; cmp rbx, [rbp + loop_end]
            ; ja =>otherwise
            ; lea rax, [rsp + stack]
            ; cmp rax, rbp
            ; jb =>otherwise
        );
        Loop {
            base,
            next,
            done,
            pending: self.pending,
        }
    }

    pub fn end_loop(
        &mut self,
        Loop {
            base,
            next,
            done,
            pending,
        }: Loop,
        element_size: usize,
    ) {
        self.rejoin(pending);
        emit!(self; add Rq(base), element_size as i32; jmp =>next; =>done);
    }

    /// Keeps what the reply needs to know of a buffer that has just been copied.
    pub fn record(&mut self, call: &mut Call, copied: Copied) {
        if call.needs_note(copied.buffer) {
            self.push_note(call.notes, copied);
        }
        if matches!(&copied.argument.ty, Type::Buffer(own) if std::ptr::eq(&**own, copied.buffer)) {
            call.copied.push(copied);
        }
    }

    /// Adds a `Note` of a buffer that is not null to the call's chain.
    pub fn push_note(&mut self, notes: Place, copied: Copied) {
        let Copied {
            argument,
            buffer,
            pointer,
            count,
            before,
            ..
        } = copied;
        let site = Box::leak(Box::new(Site { argument, buffer }));
        emit!(self; push rax);
        for operand in [before, count, Operand::Word(pointer)] {
            self.load(RAX, operand);
            emit!(self; push rax);
        }
        self.load_pointer(RAX, site);
        emit!(self; push rax; push QWORD [rbp + notes.1]; mov [rbp + notes.1], rsp);
    }

    /// Makes the chain of notes for a call that has left that until now.
    pub fn push_notes(&mut self, call: &Call) {
        if !call.entry.is_whole {
            return;
        }
        self.store_number(call.notes, 0, 8);
        for copied in call.copied.iter().filter(|it| it.buffer.returned.is_some()) {
            let absent = self.label();
            self.jump_if_zero(copied.pointer, 8, absent);
            self.push_note(call.notes, *copied);
            emit!(self; =>absent);
        }
    }

    /// Maps the code for good, and returns its address. No page is ever both writable and executable.
    pub fn install(mut self) -> io::Result<u64> {
        emit!(self; .align PAGE as usize, 0xcc);
        let code_size = self.offset();
        for (value, label) in std::mem::take(&mut self.constants) {
            emit!(self; =>label; .u64 value);
        }
        let bytes = self.code.finalize().map_err(io::Error::other)?;
        let mapping = std::mem::ManuallyDrop::new(Mapping::of_memory(bytes.len().max(1))?);
        // SAFETY: the mapping is new, has room for the bytes, and is never unmapped. Nothing writes to it afterwards.
        unsafe {
            mapping.start().copy_from(bytes.as_ptr(), bytes.len());
            mprotect(mapping.start().cast(), mapping.size(), MprotectFlags::READ)?;
            mprotect(
                mapping.start().cast(),
                code_size,
                MprotectFlags::READ | MprotectFlags::EXEC,
            )?;
        }
        Ok(mapping.start().expose_provenance() as u64)
    }
}
