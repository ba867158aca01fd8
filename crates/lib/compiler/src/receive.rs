//! The callee's code that reads a call's arguments from the channel, and checks them as `Copier::receive_call` does.
//!
//! The caller is hostile, and may write to the channel meanwhile. So each byte is read once, into a register or a copy
//! on the stack, and only that is checked and used. A buffer's length comes from the copy of the arguments that the
//! library gets.

use dynasmrt::DynamicLabel;
use dynasmrt::x64::Rq::*;
use louver_manifest::{Amount, Buffer, Count, Life, Loan, Number, Record, Reference, Struct, Type};
use louver_marshal::copy::{BLANK, NARROWEST_BLANK};

use crate::callee::Compiler;
use crate::emitter::{Call, Copied, Emitter, Operand, Place, Scope};
use crate::survey::is_raw;

/// A call starts with half of the thread's 8 MiB left.
const MAX_STACK: i32 = 1 << 20;
/// A run of so many bytes has room in the frame, and is copied without a call.
const SHORT_RUN: i32 = 32;

/// Whether some bytes of it belong to no member.
fn has_padding(ty: &Type) -> bool {
    let is_padded = |record: &Record| {
        record.members.iter().map(|it| it.ty.size()).sum::<usize>() < record.size
            || record.members.iter().any(|it| has_padding(&it.ty))
    };
    matches!(ty, Type::Struct(definition) if definition.variants.iter().any(is_padded))
}

impl Emitter {
    fn receive_bytes(&mut self, at: Place, size: usize) {
        let from = self.next(size);
        self.copy(at, from, size);
    }

    /// Fills one element of an `out` buffer, and each of its `copies`. A pointer or a loan's length that the caller has
    /// is only a blank here.
    fn receive_old(&mut self, ty: &Type, at: Place, copies: &[Place]) {
        match ty {
            Type::Struct(definition) => {
                for member in &definition.variants[0].members {
                    let copies = Vec::from_iter(copies.iter().map(|it| it.plus(member.offset)));
                    self.receive_old(&member.ty, at.plus(member.offset), &copies);
                }
                return;
            }
            Type::Array(..) => {
                self.receive_bytes(at, ty.size());
                return copies
                    .iter()
                    .for_each(|copy| self.copy(*copy, at, ty.size()));
            }
            Type::Number(number) if !number.measures_loan => {
                let from = self.next(number.size);
                self.load_number(RAX, from, number);
            }
            _ => {
                let (flag, blank) = (self.next(1), self.constant(u64::from_le_bytes(BLANK)));
                emit!(self; xor eax, eax; cmp [rbx + flag.1], al);
                match ty.size() {
                    NARROWEST_BLANK.. => emit!(self; cmovne rax, [=>blank]),
                    _ => emit!(self; setne al),
                }
            }
        }
        copies
            .iter()
            .chain([&at])
            .for_each(|to| self.store(*to, RAX, ty.size()));
    }

    /// Takes RDX bytes of the stack, with a NUL after them, and points RDI there.
    fn take_stack(&mut self) {
        emit!(self; sub rsp, rdx; dec rsp; and rsp, -16; mov BYTE [rsp + rdx], 0; mov rdi, rsp);
    }

    /// Copies a run of RDX bytes that has been measured, and stores the copy's address at `pointer`.
    fn receive_run(&mut self, pointer: Place, is_in_loop: bool) {
        let from = self.next(0).1;
        let onto_stack = move |this: &mut Self| {
            this.take_stack();
            this.store(pointer, RDI, 8);
            emit!(this; lea rsi, [rbx + from]; add rbx, rdx);
            this.copy_bytes();
        };
        if is_in_loop {
            return onto_stack(self);
        }
        let (done, room) = (self.label(), self.allocate(SHORT_RUN as usize + 1).1);
        let long = self.cold(move |this| {
            onto_stack(this);
            emit!(this; jmp =>done);
        });
        emit!(self
            ; cmp edx, SHORT_RUN
            ; ja =>long
            ; movups xmm0, [rbx + from]
            ; movups xmm1, [rbx + from + 16]
            ; lea rax, [rbp + room]
            ; movaps [rax], xmm0
            ; movaps [rax + 16], xmm1
            ; mov BYTE [rax + rdx], 0
            ; add rbx, rdx
        );
        self.store(pointer, RAX, 8);
        emit!(self; =>done);
    }

    /// Makes a second copy of the RDX bytes that the word `pointer` leads to, against which the library's changes show.
    fn keep_baseline(&mut self, pointer: Place) -> Operand {
        let before = self.allocate(8);
        self.take_stack();
        self.store(before, RDI, 8);
        self.load_word(RSI, pointer);
        self.copy_bytes();
        Operand::Word(before)
    }

    /// Puts a buffer's size in RDX.
    pub fn load_size(&mut self, copied: Copied) {
        let size = copied.buffer.element_size() as i32;
        self.load(RDX, copied.count);
        if size != 1 {
            emit!(self; imul edx, edx, size);
        }
    }
}

impl Compiler<'_> {
    pub(super) fn receive_arguments(&mut self, call: &mut Call) {
        for (member, at) in call.arguments.members() {
            call.argument = Some(member);
            if has_padding(&member.ty) {
                self.out.clear(at, member.ty.size());
            }
            match &member.ty {
                // Some compilers rely on a narrow number filling its register.
                Type::Number(number) => self.receive_number(call, number, (at, 8), call.arguments),
                ty => self.receive(call, ty, at, call.arguments),
            }
        }
    }

    fn receive_number(
        &mut self,
        call: &Call,
        number: &Number,
        (at, size): (Place, usize),
        scope: Scope,
    ) {
        let from = self.out.next(number.size);
        self.out.load_number(RAX, from, number);
        self.out.check(number, call.otherwise);
        if number.cleared != 0 {
            self.out.load_constant(RDX, !number.cleared.cast_unsigned());
            emit!(self.out; and rax, rdx);
        }
        if let Some(forced) = &number.forced {
            self.out.amount(forced, scope);
            self.out.store(at, RDX, number.size);
            self.out.load_number(RAX, at, number);
        }
        self.out.store(at, RAX, size);
    }

    fn receive(&mut self, call: &mut Call, ty: &'static Type, at: Place, scope: Scope) {
        match ty {
            Type::Number(number) => self.receive_number(call, number, (at, number.size), scope),
            Type::Struct(definition) => self.receive_struct(call, definition, at),
            Type::Buffer(buffer) => self.receive_buffer(call, buffer, at, scope),
            Type::Reference(Reference::Loan(loan)) if loan.life == Life::Given => {
                self.receive_gift(call, loan, at, scope)
            }
            // A stream's member that only the library fills.
            Type::Reference(Reference::Loan(_)) => self.out.receive_old(ty, at, &[]),
            Type::Reference(Reference::Callback { index, is_nullable }) => {
                let (done, otherwise, from) = (self.out.label(), call.otherwise, self.out.next(8));
                let if_null = if *is_nullable { done } else { otherwise };
                emit!(self.out; mov rax, [rbx + from.1]; test rax, rax; jz =>if_null);
                emit!(self.out; mov rdx, rax; mov esi, *index as i32);
                self.help(self.helpers.thunk_of);
                emit!(self.out; test rax, rax; jz =>otherwise; =>done);
                self.out.store(at, RAX, 8);
            }
            // An array, or the token of a handle, which is checked as it is claimed.
            _ => self.out.receive_bytes(at, ty.size()),
        }
    }

    fn receive_struct(&mut self, call: &mut Call, definition: &'static Struct, base: Place) {
        let mut receive_members = |this: &mut Self, record| {
            let scope = Scope { record, base };
            scope
                .members()
                .for_each(|(member, at)| this.receive(call, &member.ty, at, scope));
            call.otherwise
        };
        if let [only] = &definition.variants[..] {
            receive_members(self, only);
            return;
        }
        let (done, pending, choice) = (self.out.label(), self.out.pending, self.out.next(1));
        self.out.load_sized(RAX, choice, 1, false);
        for (index, record) in definition.variants.iter().enumerate() {
            let next = self.out.label();
            self.out.pending = pending + 1;
            emit!(self.out; cmp eax, index as i32; jne =>next);
            let otherwise = receive_members(self, record);
            self.out.rejoin(pending);
            emit!(self.out; jmp =>done; =>next);
            if index + 1 == definition.variants.len() {
                emit!(self.out; jmp =>otherwise; =>done);
            }
        }
    }

    /// If the next flag says that the pointer is null: checks that it may be, stores it, and jumps to `done`.
    fn receive_null(&mut self, call: &Call, pointer: Place, nullity: Nullity, done: DynamicLabel) {
        let (flag, otherwise) = (self.out.next(1), call.otherwise);
        let null = self.out.cold(move |this| {
            match nullity {
                Nullity::Always => {}
                Nullity::Never => emit!(this; jmp =>otherwise),
                Nullity::Empty(amount, scope) => {
                    this.amount(amount, scope);
                    emit!(this; test rdx, rdx; jnz =>otherwise);
                }
            }
            this.store_number(pointer, 0, 8);
            emit!(this; jmp =>done);
        });
        self.out.jump_if_zero(flag, 1, null);
    }

    /// The general path moves the copy into a block of the library's allocator.
    fn receive_gift(&mut self, call: &Call, loan: &'static Loan, pointer: Place, scope: Scope) {
        let (done, otherwise) = (self.out.label(), call.otherwise);
        let nullity = loan
            .length
            .as_ref()
            .map_or(Nullity::Never, |it| Nullity::Empty(it, scope));
        self.receive_null(call, pointer, nullity, done);
        let (pending, length) = (self.out.pending, self.out.next(8));
        match &loan.length {
            Some(amount) => {
                self.out.amount(amount, scope);
                emit!(self.out; cmp rdx, [rbx + length.1]; jne =>otherwise);
            }
            None => self.out.load_word(RDX, length),
        }
        self.out.measure_run(call, 1, None);
        self.out.receive_run(pointer, false);
        self.out.rejoin(pending);
        emit!(self.out; =>done);
    }

    fn receive_element(
        &mut self,
        call: &mut Call,
        buffer: &'static Buffer,
        at: Place,
        scope: Scope,
    ) {
        match (&buffer.sent, &buffer.returned) {
            (Some(element), _) => self.receive(call, element, at, scope),
            (None, returned) => returned
                .iter()
                .for_each(|element| self.out.receive_old(element, at, &[])),
        }
    }

    /// One element, outside any array, has its room in the frame.
    fn receive_into_frame(&mut self, call: &mut Call, copied: &mut Copied, scope: Scope) {
        let (buffer, size) = (copied.buffer, copied.buffer.element_size());
        let element = buffer.sent.as_ref().or(buffer.returned.as_ref());
        let at = self.out.allocate((size + 1).max(16));
        self.out.clear(at.plus(size), 1);
        if element.is_some_and(has_padding) {
            self.out.clear(at, size);
        }
        self.out.load(RAX, Operand::Address(at));
        self.out.store(copied.pointer, RAX, 8);
        let before = buffer.returned.as_ref().map(|_| self.out.allocate(size));
        match (&buffer.sent, &buffer.returned) {
            (None, Some(element)) => self.out.receive_old(element, at, before.as_slice()),
            _ => {
                self.receive_element(call, buffer, at, scope);
                before.inspect(|before| self.out.copy(*before, at, size));
            }
        }
        (copied.now, copied.before) = (
            Operand::Address(at),
            before.map_or(copied.before, Operand::Address),
        );
    }

    /// Elements that are not raw bytes, of which there are RDX bytes.
    fn receive_onto_stack(&mut self, call: &mut Call, copied: Copied, scope: Scope) {
        let base = call.take_base();
        let size = self.out.allocate(8);
        self.out.take_stack();
        self.out.store(copied.pointer, RDI, 8);
        emit!(self.out; mov Rq(base), rdi; mov [rbp + size.1], rdx; xor esi, esi);
        self.out.call(libc::memset as _);
        self.out.load_word(RDX, size);
        let each = self.out.start_loop(call, base, MAX_STACK);
        self.receive_element(call, copied.buffer, Place(base, 0), scope);
        self.out.end_loop(each, copied.buffer.element_size());
        call.depth -= 1;
    }

    fn receive_buffer(
        &mut self,
        call: &mut Call,
        buffer: &'static Buffer,
        pointer: Place,
        scope: Scope,
    ) {
        let (done, otherwise, is_in_loop) = (self.out.label(), call.otherwise, call.depth > 0);
        if buffer.may_be_null() {
            let nullity = match &buffer.count {
                Count::Of(amount) if !buffer.is_nullable => Nullity::Empty(amount, scope),
                _ => Nullity::Always,
            };
            self.receive_null(call, pointer, nullity, done);
        }
        let (pending, count) = (
            self.out.pending,
            call.needs_count(buffer).then(|| self.out.allocate(8)),
        );
        let mut copied = Copied {
            now: Operand::Word(pointer),
            ..call.copied(buffer, pointer, count)
        };
        if matches!(buffer.count, Count::One) && !is_in_loop {
            self.receive_into_frame(call, &mut copied, scope);
        } else {
            match &buffer.count {
                Count::One => self.out.load(RDX, Operand::Number(1)),
                Count::Of(amount) => self.out.amount(amount, scope),
                Count::Terminated => {
                    let length = self.out.next(8);
                    self.out.load_word(RDX, length);
                }
            }
            self.out.measure_run(call, buffer.element_size(), count);
            if is_raw(buffer) && !matches!(buffer.count, Count::One) {
                self.out.receive_run(pointer, is_in_loop);
            } else {
                self.receive_onto_stack(call, copied, scope);
            }
            if buffer.returned.is_some() {
                self.out.load_size(copied);
                copied.before = self.out.keep_baseline(pointer);
            }
        }
        self.out.record(call, copied);
        if buffer.is_retained {
            self.out.load_size(copied);
            self.out.load_word(RSI, pointer);
            self.help(self.helpers.retain);
            emit!(self.out; test rax, rax; jz =>otherwise);
            self.out.store(pointer, RAX, 8);
        }
        if buffer.may_be_null() {
            self.out.rejoin(pending);
        }
        emit!(self.out; =>done);
    }
}

/// When a pointer may be null.
#[derive(Clone, Copy)]
enum Nullity {
    Always,
    Never,
    Empty(&'static Amount, Scope),
}
