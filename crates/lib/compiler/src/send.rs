//! The caller's code that writes a call's arguments to the channel, byte for byte as `Copier::send_call` does. It
//! checks only what it must to stay within the channel, since the callee checks the rest.

use dynasmrt::x64::Rq::*;
use louver_manifest::{Buffer, Count, Life, Loan, Reference, Struct, Type};

use crate::caller::Compiler;
use crate::emitter::{Call, Emitter, Operand, Place, Scope};
use crate::survey::is_raw;

/// The notes of an array must stay within a page, or they could step over the guard of a thread's stack.
const MAX_STACK: i32 = 4000;

/// Whether sending this calls no function, which would change the scratch registers.
fn is_callless(ty: &Type) -> bool {
    match ty {
        Type::Number(_) | Type::Array(..) => Emitter::is_copied_inline(ty.size()),
        Type::Struct(definition) => {
            (definition.variants.iter().flat_map(|it| &it.members)).all(|it| is_callless(&it.ty))
        }
        _ => false,
    }
}

/// Whether a scratch register can hold a buffer's address until all of its element is sent.
fn is_brief(buffer: &Buffer) -> bool {
    match (&buffer.sent, &buffer.returned) {
        (Some(Type::Struct(definition)), _) => definition.variants.iter().all(|record| {
            let mut members = record
                .order
                .iter()
                .rev()
                .map(|index| &record.members[*index].ty);
            let last = members.next();
            let is_counted = |ty: &Type| match ty {
                Type::Buffer(buffer) => is_raw(buffer) && matches!(buffer.count, Count::Of(_)),
                _ => false,
            };
            last.is_none_or(|ty| is_callless(ty) || is_counted(ty)) && members.all(is_callless)
        }),
        (Some(element), _) => is_callless(element),
        (None, returned) => returned
            .iter()
            .all(|it| Emitter::is_copied_inline(it.size())),
    }
}

impl Emitter {
    /// Sends what the caller has in one element of an `out` buffer. Of a pointer or a loan's length, it sends only
    /// whether that is zero.
    fn send_old(&mut self, ty: &Type, at: Place) {
        match ty {
            Type::Struct(definition) => {
                (definition.variants[0].members.iter())
                    .for_each(|member| self.send_old(&member.ty, at.plus(member.offset)));
            }
            Type::Number(number) if !number.measures_loan => self.send_bytes(at, ty.size()),
            Type::Array(..) => self.send_bytes(at, ty.size()),
            _ => {
                self.compare_with_zero(at, ty.size());
                let flag = self.next(1);
                self.store_difference(flag);
            }
        }
    }

    fn send_bytes(&mut self, at: Place, size: usize) {
        let to = self.next(size);
        self.copy(to, at, size);
    }

    /// Sends the RDX bytes at RSI. A key of a word or two needs no call.
    fn send_run(&mut self) {
        let (done, to) = (self.label(), self.next(0).1);
        let long = self.cold(move |this| {
            emit!(this; lea rdi, [rbx + to]; add rbx, rdx);
            this.copy_bytes();
            emit!(this; jmp =>done);
        });
        emit!(self
            ; lea eax, [rdx - 8]
            ; cmp eax, 8
            ; ja =>long
            ; mov rcx, [rsi]
            ; mov rax, [rsi + rax]
            ; mov [rbx + to], rcx
            ; add rbx, rdx
            ; mov [rbx + to - 8], rax
            ; =>done
        );
    }

    /// Puts the length of the string at RSI in RDX.
    pub fn measure_string(&mut self) {
        let string = self.allocate(8);
        emit!(self; mov [rbp + string.1], rsi; mov rdi, rsi);
        self.call(libc::strlen as _);
        emit!(self; mov rdx, rax; mov rsi, [rbp + string.1]);
    }
}

impl Compiler {
    pub(super) fn send_arguments(&mut self, call: &mut Call) {
        for (member, at) in call.arguments.members() {
            call.argument = Some(member);
            self.out.blame(Some((call.entry.function, member)));
            self.send(call, &member.ty, at, call.arguments);
        }
        self.out.blame(None);
    }

    fn send(&mut self, call: &mut Call, ty: &'static Type, at: Place, scope: Scope) {
        match ty {
            Type::Struct(definition) => self.send_struct(call, definition, at),
            Type::Buffer(buffer) => self.send_buffer(call, buffer, at, scope),
            Type::Reference(Reference::Loan(loan)) if loan.life == Life::Given => {
                self.send_gift(call, loan, at, scope)
            }
            // A stream's member that only the library fills.
            Type::Reference(Reference::Loan(_)) => self.out.send_old(ty, at),
            Type::Reference(Reference::Callback { index, .. }) => {
                self.out.load_word(RDX, at);
                self.out.load(RSI, Operand::Number(*index as i32));
                self.help(self.helpers.number_of);
                let to = self.out.next(8);
                self.out.store(to, RAX, 8);
            }
            _ => self.out.send_bytes(at, ty.size()),
        }
    }

    fn send_struct(&mut self, call: &mut Call, definition: &'static Struct, base: Place) {
        let (done, pending, count) = (
            self.out.label(),
            self.out.pending,
            definition.variants.len(),
        );
        for (index, record) in definition.variants.iter().enumerate() {
            let (scope, next, is_last) =
                (Scope { record, base }, self.out.label(), index + 1 == count);
            if !is_last {
                self.out.check_members(scope, next);
            }
            if count > 1 {
                let to = self.out.next(1);
                self.out.store_number(to, index as i8, 1);
            }
            scope
                .members()
                .for_each(|(member, at)| self.send(call, &member.ty, at, scope));
            if count > 1 {
                self.out.rejoin(pending);
            }
            if !is_last {
                emit!(self.out; jmp =>done; =>next);
            }
        }
        emit!(self.out; =>done);
    }

    fn send_gift(&mut self, call: &Call, loan: &Loan, at: Place, scope: Scope) {
        let (done, flag) = (self.out.label(), self.out.next(1));
        let pending = self.out.pending;
        self.out.load_word(RSI, at);
        emit!(self.out; test rsi, rsi; setne [rbx + flag.1]; jz =>done);
        match &loan.length {
            Some(amount) => self.out.amount(amount, scope),
            None => self.out.measure_string(),
        }
        let length = self.out.next(8);
        self.out.measure_run(call, 1, Some(length));
        self.out.send_run();
        self.out.rejoin(pending);
        emit!(self.out; =>done);
    }

    fn send_element(&mut self, call: &mut Call, buffer: &'static Buffer, at: Place, scope: Scope) {
        match (&buffer.sent, &buffer.returned) {
            (Some(element), _) => self.send(call, element, at, scope),
            (None, returned) => returned
                .iter()
                .for_each(|element| self.out.send_old(element, at)),
        }
    }

    fn send_buffer(
        &mut self,
        call: &mut Call,
        buffer: &'static Buffer,
        pointer: Place,
        scope: Scope,
    ) {
        let (depth, done, otherwise) = (call.depth, self.out.label(), call.otherwise);
        let base = match buffer.count {
            Count::One if call.entry.is_whole && is_brief(buffer) => R8,
            Count::One => call.take_base(),
            _ if is_raw(buffer) => RSI,
            _ => call.take_base(),
        };
        self.out.load_word(base, pointer);
        emit!(self.out; test Rq(base), Rq(base));
        if buffer.may_be_null() {
            let flag = self.out.next(1);
            emit!(self.out; setne [rbx + flag.1]; jz =>done);
        } else {
            emit!(self.out; jz =>otherwise);
        }
        let pending = self.out.pending;
        let count = call.needs_count(buffer).then(|| self.out.allocate(8));
        match &buffer.count {
            Count::One => self.send_element(call, buffer, Place(base, 0), scope),
            Count::Terminated => {
                self.out.measure_string();
                self.out.measure_run(call, 1, count);
                let length = self.out.next(8);
                self.out.store(length, RDX, 8);
                self.out.send_run();
            }
            Count::Of(amount) => {
                self.out.amount(amount, scope);
                self.out.measure_run(call, buffer.element_size(), count);
                if is_raw(buffer) {
                    self.out.send_run();
                } else {
                    let each = self.out.start_loop(call, base, MAX_STACK);
                    self.send_element(call, buffer, Place(base, 0), scope);
                    self.out.end_loop(each, buffer.element_size());
                }
            }
        }
        self.out.record(call, call.copied(buffer, pointer, count));
        if buffer.may_be_null() {
            self.out.rejoin(pending);
        }
        emit!(self.out; =>done);
        call.depth = depth;
    }
}
