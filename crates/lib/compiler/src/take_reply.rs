//! The caller's code that reads the usual reply, whose layout `give_reply` has. The library is not trusted, so each
//! length is checked against the caller's own before a byte is written.

use dynasmrt::x64::Rq::*;
use louver_manifest::{Action, Amount, Count, Life, Loan, Reference, Type};

use crate::caller::Compiler;
use crate::emitter::{Call, Copied, Emitter, Operand, Place, Scope};
use crate::give_reply::may_lend_from_parent;
use crate::survey::{handles, is_exclusive};

impl Compiler {
    /// It leaves a result that is a number in the message, and returns where.
    pub(super) fn take_reply(&mut self, call: &mut Call) -> Place {
        self.take_release(call);
        for copied in call.copied.clone() {
            let (Some(element), absent) = (&copied.buffer.returned, self.out.label()) else {
                continue;
            };
            self.out.blame(Some((call.entry.function, copied.argument)));
            if copied.buffer.may_be_null() {
                self.out.jump_if_zero(copied.pointer, 8, absent);
            }
            if matches!(copied.buffer.count, Count::One) {
                let base = if matches!(element, Type::Number(_)) {
                    R8
                } else {
                    call.take_base()
                };
                self.out.load_word(base, copied.pointer);
                self.take_change(call, element, Place(base, 0), call.arguments);
                call.depth = 0;
            } else {
                self.out.take_changed_range(call, copied);
            }
            emit!(self.out; =>absent);
        }
        self.out.blame(None);
        match &call.entry.signature.result {
            Some(Type::Number(number)) => return self.out.next(number.size),
            Some(ty) => self.take(call, ty, call.result, call.arguments),
            None => {}
        }
        call.result
    }

    fn take_release(&mut self, call: &Call) {
        let Some((member, handle)) = handles(call.entry.signature).find(|(_, it)| is_exclusive(it))
        else {
            return;
        };
        let (flag, done) = (self.out.next(1), self.out.label());
        self.out.jump_if_zero(flag, 1, done);
        self.out
            .load_word(RSI, call.arguments.base.plus(member.offset));
        self.out.load(
            RDX,
            Operand::Number(matches!(handle.action, Action::Frees { .. }).into()),
        );
        self.help(self.helpers.release);
        emit!(self.out; =>done);
    }

    fn take_change(&mut self, call: &Call, ty: &'static Type, at: Place, scope: Scope) {
        match ty {
            Type::Struct(definition) => {
                let scope = Scope::of(definition, at);
                scope
                    .members()
                    .for_each(|(member, at)| self.take_change(call, &member.ty, at, scope));
            }
            Type::Reference(Reference::Callback { .. }) => {}
            _ => {
                let (flag, is_same) = (self.out.next(1), self.out.label());
                self.out.jump_if_zero(flag, 1, is_same);
                self.take(call, ty, at, scope);
                emit!(self.out; =>is_same);
            }
        }
    }

    fn take(&mut self, call: &Call, ty: &'static Type, at: Place, scope: Scope) {
        match ty {
            Type::Struct(definition) => {
                let scope = Scope::of(definition, at);
                scope
                    .members()
                    .for_each(|(member, at)| self.take(call, &member.ty, at, scope));
            }
            Type::Reference(Reference::Loan(loan)) => {
                self.take_loan(call, loan, scope);
                self.out.store(at, RAX, 8);
            }
            Type::Within(index) => {
                let (copied, from, outside) = (
                    call.copied_argument(*index),
                    self.out.next(8),
                    self.out.label(),
                );
                emit!(self.out; xor eax, eax);
                self.out.jump_if_zero(copied.pointer, 8, outside);
                self.out.load_size(copied);
                emit!(self.out
                    ; mov rcx, [rbx + from.1]
                    ; cmp rcx, rdx
                    ; ja =>outside
                    ; mov rax, [rbp + copied.pointer.1]
                    ; add rax, rcx
                    ; =>outside
                );
                self.out.store(at, RAX, 8);
            }
            _ => {
                let from = self.out.next(ty.size());
                self.out.copy(at, from, ty.size());
            }
        }
    }

    /// Leaves the address of the caller's copy in RAX.
    fn take_loan(&mut self, call: &Call, loan: &Loan, scope: Scope) {
        let (done, length, share, otherwise) = (
            self.out.label(),
            self.out.next(8),
            call.entry.share,
            call.otherwise,
        );
        let unusual = self
            .out
            .cold(move |this| emit!(this; xor eax, eax; inc rcx; jz =>done; jmp =>otherwise));
        emit!(self.out; mov rcx, [rbx + length.1]; cmp rcx, share; ja =>unusual);
        if let Some(amount) = loan
            .length
            .as_ref()
            .filter(|it| !matches!(it, Amount::Call(..)))
        {
            self.out.amount(amount, scope);
            emit!(self.out; cmp rcx, rdx; jne =>otherwise);
        }
        let signature = call.entry.signature;
        let lender = match handles(signature).next() {
            Some(_) if may_lend_from_parent(self.manifest, signature) => {
                Operand::Word(self.out.next(8))
            }
            Some((member, _)) => Operand::Word(call.arguments.base.plus(member.offset)),
            None => Operand::Number(0),
        };
        self.out.load(RSI, lender);
        let bytes = self.out.next(0);
        emit!(self.out; lea rdx, [rbx + bytes.1]; add rbx, rcx);
        if loan.life == Life::Latest {
            self.out
                .load(R8, Operand::Number(call.entry.function as i32));
        }
        self.help(match loan.life {
            Life::Lent => self.helpers.hold_lent,
            Life::Latest => self.helpers.hold_latest,
            _ => self.helpers.hold_kept,
        });
        emit!(self.out; test rax, rax; jz =>otherwise; =>done);
    }
}

impl Emitter {
    fn take_changed_range(&mut self, call: &Call, copied: Copied) {
        let (offset, length, otherwise) = (self.next(8), self.next(8), call.otherwise);
        self.load_size(copied);
        emit!(self
            ; mov rdi, [rbx + offset.1]
            ; sub rdx, rdi
            ; jb =>otherwise
            ; mov rax, [rbx + length.1]
            ; cmp rax, rdx
            ; ja =>otherwise
            ; mov rdx, rax
            ; add rdi, [rbp + copied.pointer.1]
            ; lea rsi, [rbx + length.1 + 8]
            ; add rbx, rdx
        );
        self.copy_bytes();
    }
}
