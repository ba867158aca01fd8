//! Both halves of a call that takes and gives only plain numbers, to a library in its caller's address space. Nothing
//! needs copying or checking, so the numbers stay in their registers through the gate.

use dynasmrt::x64::Rq::{self, *};
use louver_crossing::keys::{self, gate};
use louver_manifest::{Number, Place as Passed, Type};

use crate::emitter::Emitter;
use crate::survey::Entry;
use crate::{callee, caller};

impl Entry<'_> {
    /// The argument registers that a gate needs for itself, each with the vector register that stands in for it.
    fn stand_ins(&self) -> impl Iterator<Item = (Rq, u8)> {
        let all = [(Passed::Integer(2), RDX, 14), (Passed::Integer(3), RCX, 15)].into_iter();
        all.filter(|it| self.signature.argument_places.contains(&it.0))
            .map(|(_, register, other)| (register, other))
    }

    fn result(&self) -> Option<&Number> {
        match &self.signature.result {
            Some(Type::Number(number)) => Some(number),
            _ => None,
        }
    }
}

impl Emitter {
    fn take_stand_ins(&mut self, entry: &Entry) {
        entry
            .stand_ins()
            .for_each(|(register, other)| emit!(self; movq Rq(register), Rx(other)));
    }

    /// Returns the result that is in RSI.
    fn return_number(&mut self, entry: &Entry) {
        match entry.result() {
            Some(number) if number.is_float => emit!(self; movq xmm0, rsi),
            Some(_) => emit!(self; mov rax, rsi),
            None => {}
        }
        emit!(self; ret);
    }
}

impl callee::Compiler<'_> {
    pub(super) fn server_in_registers(&mut self, entry: &Entry) {
        let errno = crate::errno_offset();
        self.count_call();
        self.out.take_stand_ins(entry);
        // A variadic function takes an upper bound of its floats in AL.
        if entry.signature.argument_places.contains(&Passed::Float(0)) {
            emit!(self.out; mov eax, 8);
        }
        emit!(self.out; fs mov DWORD [DWORD errno], 0);
        self.out.call(self.setting.functions[entry.function] as _);
        // No bit of a register may leave that is not part of the result.
        match entry.result().map(|it| (it.is_float, it.size)) {
            Some((true, 4)) => emit!(self.out; movd esi, xmm0),
            Some((true, _)) => emit!(self.out; movq rsi, xmm0),
            Some((false, 4)) => emit!(self.out; mov esi, eax),
            Some((false, _)) => emit!(self.out; mov rsi, rax),
            None => emit!(self.out; xor esi, esi),
        }
        emit!(self.out; fs mov r10d, [DWORD errno]; ret);
        self.out.end_function();
    }
}

impl caller::Compiler {
    pub(super) fn function_in_registers(&mut self, entry: &'static Entry<'static>, general: u64) {
        let (free, general) = (self.setting.free, self.out.constant(general));
        let saved = [&[RBP][..], &caller::SAVED].concat();
        // Such a call may come to use the channel, which a signal handler must then leave alone.
        let takes_line = !self.manifest.callbacks.is_empty() || self.setting.permits.has_neighbours;
        let [unusual, declined, done] = [(); 3].map(|()| self.out.label());
        entry
            .stand_ins()
            .for_each(|(register, other)| emit!(self.out; movq Rx(other), Rq(register)));
        saved
            .iter()
            .for_each(|&register| emit!(self.out; push Rq(register)));
        // Without a line the offset is 0, at which the gate finds no free slot.
        emit!(self.out; fs mov r10d, [DWORD free]; mov r11d, 8 * entry.number as i32);
        if takes_line {
            emit!(self.out; fs mov DWORD [DWORD free], 0);
        }
        self.call_gate(gate::CALL);
        emit!(self.out; jnz =>unusual; =>done);
        if takes_line {
            emit!(self.out; fs mov [DWORD free], r9d);
        }
        emit!(self.out; add rsp, 8 * saved.len() as i32);
        self.out.return_number(entry);

        emit!(self.out; =>unusual);
        self.call_gate(gate::NOTIFY);
        self.branch_on_outcome(done, declined);
        emit!(self.out; push rax; mov rdx, r11);
        self.out.load_pointer(RSI, entry);
        self.help(self.helpers.finish_in_registers);
        emit!(self.out; mov rsi, rax; pop rax);
        saved
            .iter()
            .rev()
            .for_each(|&register| emit!(self.out; pop Rq(register)));
        self.out.return_number(entry);

        emit!(self.out; =>declined);
        if takes_line {
            emit!(self.out; and r10d, keys::slot_offset(keys::MAX_SLOTS - 1) as i32; fs mov [DWORD free], r10d);
        }
        saved
            .iter()
            .rev()
            .for_each(|&register| emit!(self.out; pop Rq(register)));
        self.out.take_stand_ins(entry);
        emit!(self.out; jmp QWORD [=>general]);
        self.out.end_function();
    }
}
