//! The callee's code that writes the usual reply, which `take_reply` reads. It says what `Copier::send_reply` would, in
//! a layout that needs less arithmetic: a part that is absent leaves its bytes unused.
//!
//! | Part | Bytes |
//! |---|---|
//! | For a call that changes or frees a handle | Whether its loans have ended |
//! | For an array | The offset and the length of what has changed, and those bytes |
//! | For each member of any other buffer | Whether it has changed, and its value |
//! | A loan's value | Its length, or -1 for null. Its lender, unless that is the call's first handle. Its bytes. |

use std::mem::offset_of;

use dynasmrt::DynamicLabel;
use dynasmrt::x64::Rq::*;
use louver_manifest::{
    Action, Amount, Body, Count, Handle, Loan, Manifest, Reference, Signature, Type,
};
use louver_marshal::board::Latch;
use louver_marshal::copy::{BLANK, changed_range};

use crate::callee::Compiler;
use crate::claims::{Claims, HAS_LOANS};
use crate::emitter::{ARGUMENTS, Call, Copied, Operand, Place, Scope};
use crate::survey::handles;

/// Whether what a call lends may last as long as an ancestor of its first handle.
pub fn may_lend_from_parent(manifest: &Manifest, signature: &Signature) -> bool {
    handles(signature)
        .take(1)
        .flat_map(|(_, handle)| &handle.kinds)
        .any(|kind| manifest.kinds[*kind].lends_from_parent)
}

/// Writes the offset, the length and the bytes of what has changed in an array, and returns that length.
///
/// # Safety
/// `before` and `now` must have `size` bytes each, and `to` room for two words more than that.
unsafe extern "C" fn write_changes(
    to: *mut u8,
    now: *const u8,
    size: usize,
    before: *const u8,
    element_size: usize,
) -> usize {
    // SAFETY: this function's contract says that the bytes are there, and the range lies within `size`.
    unsafe {
        let [before, now] = [before, now].map(|it| std::slice::from_raw_parts(it, size));
        let range = changed_range(before, now, element_size);
        to.cast::<[usize; 2]>()
            .write_unaligned([range.start, range.len()]);
        to.add(16)
            .copy_from_nonoverlapping(now[range.clone()].as_ptr(), range.len());
        range.len()
    }
}

impl Compiler<'_> {
    pub(super) fn give_reply(
        &mut self,
        call: &Call,
        claims: &Claims,
        has_ended_loans: Option<Place>,
    ) {
        if let Some(from) = has_ended_loans {
            let to = self.out.next(1);
            self.out.copy(to, from, 1);
        }
        for copied in &call.copied {
            let (Some(element), absent) = (&copied.buffer.returned, self.out.label()) else {
                continue;
            };
            if copied.buffer.may_be_null() {
                self.out.jump_if_zero(copied.pointer, 8, absent);
            }
            match (&copied.buffer.count, copied.now, copied.before) {
                (Count::One, Operand::Address(now), Operand::Address(before)) => {
                    self.give_change(call, claims, element, (now, before), call.arguments);
                }
                _ => self.give_changed_range(*copied),
            }
            emit!(self.out; =>absent);
        }
        if let Some(ty) = &call.entry.signature.result {
            self.give(call, claims, ty, call.result, call.arguments);
        }
    }

    fn give_changed_range(&mut self, copied: Copied) {
        let to = self.out.next(16);
        self.out.load(RDI, Operand::Address(to));
        self.out.load(RSI, copied.now);
        self.out.load_size(copied);
        self.out.load(RCX, copied.before);
        self.out
            .load(R8, Operand::Number(copied.buffer.element_size() as i32));
        self.out.call(write_changes as _);
        emit!(self.out; add rbx, rax);
    }

    fn give_change(
        &mut self,
        call: &Call,
        claims: &Claims,
        ty: &'static Type,
        (now, before): (Place, Place),
        scope: Scope,
    ) {
        match ty {
            Type::Struct(definition) => {
                let scope = Scope::of(definition, now);
                for (member, at) in scope.members() {
                    self.give_change(
                        call,
                        claims,
                        &member.ty,
                        (at, before.plus(member.offset)),
                        scope,
                    );
                }
            }
            Type::Reference(Reference::Callback { .. }) => {}
            Type::Number(number) => {
                let (flag, value) = (self.out.next(1), self.out.next(number.size));
                self.out.load_number(RAX, now, number);
                self.out.store(value, RAX, number.size);
                if number.size == 8 {
                    emit!(self.out; cmp rax, [rbp + before.1]);
                } else {
                    self.out.load_number(RCX, before, number);
                    emit!(self.out; cmp rax, rcx);
                }
                self.out.store_difference(flag);
            }
            Type::Array(..) => {
                let (flag, value) = (self.out.next(1), self.out.next(ty.size()));
                emit!(self.out; lea rdi, [rbp + now.1]; lea rsi, [rbp + before.1]; mov edx, ty.size() as i32);
                self.out.call(libc::memcmp as _);
                emit!(self.out; test eax, eax; setne [rbx + flag.1]);
                self.out.copy(value, now, ty.size());
            }
            _ => {
                let (flag, done, blank) = (
                    self.out.next(1),
                    self.out.label(),
                    self.out.constant(u64::from_le_bytes(BLANK)),
                );
                let is_same = self
                    .out
                    .cold(move |this| emit!(this; mov BYTE [rbx + flag.1], 0; jmp =>done));
                emit!(self.out
                    ; mov rsi, [rbp + now.1]
                    ; cmp rsi, [rbp + before.1]
                    ; je =>is_same
                    ; cmp rsi, [=>blank]
                    ; je =>is_same
                    ; mov BYTE [rbx + flag.1], 1
                );
                self.give_pointer(call, claims, ty, scope);
                emit!(self.out; =>done);
            }
        }
    }

    fn give(&mut self, call: &Call, claims: &Claims, ty: &'static Type, at: Place, scope: Scope) {
        match ty {
            Type::Struct(definition) => {
                let scope = Scope::of(definition, at);
                scope
                    .members()
                    .for_each(|(member, at)| self.give(call, claims, &member.ty, at, scope));
            }
            Type::Number(_) | Type::Array(..) => {
                let to = self.out.next(ty.size());
                self.out.copy(to, at, ty.size());
            }
            _ => {
                self.out.load_word(RSI, at);
                self.give_pointer(call, claims, ty, scope);
            }
        }
    }

    /// The pointer is in RSI. No address of the library's may reach the channel.
    fn give_pointer(&mut self, call: &Call, claims: &Claims, ty: &'static Type, scope: Scope) {
        match ty {
            Type::Reference(Reference::Loan(loan)) => self.give_loan(call, claims, loan, scope),
            Type::Reference(Reference::Handle(handle)) => {
                self.give_handle(call, claims, handle, scope)
            }
            Type::Within(index) => {
                let (to, outside) = (self.out.next(8), self.out.label());
                let copied = call.copied_argument(*index);
                self.out.store_number(to, -1, 8);
                self.out.jump_if_zero(copied.pointer, 8, outside);
                self.out.load_size(copied);
                emit!(self.out; sub rsi, [rbp + copied.pointer.1]; cmp rsi, rdx; ja =>outside);
                emit!(self.out; mov [rbx + to.1], rsi; =>outside);
            }
            _ => unreachable!("the survey leaves such a reply to the general path"),
        }
    }

    fn give_handle(&mut self, call: &Call, claims: &Claims, handle: &Handle, scope: Scope) {
        let (done, to, otherwise) = (self.out.label(), self.out.next(8), call.otherwise);
        let kind = louver_marshal::board::kind_of_new(handle);
        emit!(self.out; xor eax, eax; test rsi, rsi; jz =>done; mov edx, kind as i32);
        if let Action::Makes { parents, .. } = &handle.action {
            emit!(self.out; xor ecx, ecx);
            for parent in parents.iter().rev().map(|index| scope.member(*index).1) {
                for claimed in claims.handles.iter().filter(|it| it.argument == parent) {
                    self.out.compare_with_zero(claimed.token, 8);
                    emit!(self.out; cmovne rcx, [rbp + claimed.token.1]);
                }
            }
            self.help(self.helpers.add);
            emit!(self.out; test rax, rax; jz =>otherwise);
        } else {
            self.help(self.helpers.token_at);
        }
        emit!(self.out; =>done; mov [rbx + to.1], rax);
    }

    /// Calls the library's function that gives a loan's length, and puts that in RDX.
    pub(super) fn measure_by_call(
        &mut self,
        function: usize,
        arguments: &[usize],
        scope: Scope,
        otherwise: DynamicLabel,
    ) {
        let address = self.setting.functions[function];
        let result = match &self.setting.manifest.functions[function].body {
            Body::Signatures(all) if address != 0 => all[0].result.as_ref(),
            _ => None,
        };
        let Some(Type::Number(number)) = result else {
            return emit!(self.out; jmp =>otherwise);
        };
        for (register, index) in ARGUMENTS.into_iter().zip(arguments) {
            self.out.load_word(register, scope.member(*index).1);
        }
        let length = self.out.allocate(8);
        emit!(self.out; xor eax, eax);
        self.out.call(address as _);
        self.out.store(length, RAX, 8);
        self.out.load_number(RDX, length, number);
    }

    fn give_loan(&mut self, call: &Call, claims: &Claims, loan: &Loan, scope: Scope) {
        let (done, length) = (self.out.label(), self.out.next(8));
        let null = self
            .out
            .cold(move |this| emit!(this; mov QWORD [rbx + length.1], -1; jmp =>done));
        emit!(self.out; test rsi, rsi; jz =>null);
        match &loan.length {
            None => self.out.measure_string(),
            Some(Amount::Call(function, arguments)) => {
                let bytes = self.out.allocate(8);
                self.out.store(bytes, RSI, 8);
                self.measure_by_call(*function, arguments, scope, call.otherwise);
                self.out.load_word(RSI, bytes);
            }
            Some(amount) => self.out.amount(amount, scope),
        }
        self.out.measure_run(call, 1, Some(length));
        if let Some(first) = claims.handles.first() {
            let lender = may_lend_from_parent(self.setting.manifest, call.entry.signature)
                .then(|| self.out.next(8));
            let no_lender = self.out.label();
            if first.ty.is_nullable {
                lender.inspect(|lender| self.out.store_number(*lender, 0, 8));
                self.out.jump_if_zero(first.token, 8, no_lender);
            }
            self.out.load_word(RCX, first.latch);
            if let Some(lender) = lender {
                self.out
                    .copy(lender, Place(RCX, offset_of!(Latch, lender) as i32), 8);
                self.find_latch();
            }
            emit!(self.out; mov BYTE [rcx + HAS_LOANS], 1; =>no_lender);
        }
        let to = self.out.next(0);
        emit!(self.out; lea rdi, [rbx + to.1]; add rbx, rdx);
        self.out.copy_bytes();
        emit!(self.out; =>done);
    }
}
