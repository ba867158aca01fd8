//! Forces a VM exit, and then an NMI, at each instruction of the *gates*, the stubs that change the guest's EPT.
//!
//! The module must take the vCPU out of the gate first, so that neither the VMM nor the guest sees a gate's address or
//! a borrowed register. A host interrupt would meet few of these instructions by chance, so this uses the VMM's hardware
//! breakpoints, four at a time.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic};
use kvm_bindings::{
    KVM_GUESTDBG_ENABLE, KVM_GUESTDBG_USE_HW_BP, kvm_debug_exit_arch, kvm_guest_debug,
};
use kvm_ioctls::VcpuFd;
use louver_ioctl::{Control, abi};
use louver_x86::paging::{PAGE_SIZE, span};

use crate::crossings::Crossing;
use crate::guest::Label;
use crate::machine::{Machine, Vcpu};
use crate::probe::Reach;
use crate::stop::{Outcome, Stop, failed};

const REGISTERS: usize = 4;
const MAX_PASSES: usize = 100;

struct Debugger {
    /// The guest's addresses for the gates and their data.
    area: Range<u64>,
    armed: [Option<u64>; REGISTERS],
    met: BTreeSet<u64>,
}

/// The instructions of the gates, as the guest's processor finds them.
fn read_gates(control: &Control, base: u64) -> Outcome<Vec<Instruction>> {
    let mut code = Vec::new();
    for page in 0..abi::CODE_PAGES {
        let page = control.read_user_view(0, abi::WINDOW + page * PAGE_SIZE)?;
        code.extend(page.ok_or(Stop::Unable("its guest has lost its gates".into()))?);
    }
    let start = base + abi::WINDOW % span(2);
    let mut decoder = Decoder::with_ip(64, &code, start, DecoderOptions::NONE);
    let mut instructions = Vec::new();
    // Most of these pages are INT3, between the gates.
    while let Some(gap) = code[decoder.position()..].iter().position(|it| *it != 0xcc) {
        let position = decoder.position() + gap;
        decoder.set_position(position).expect("it is in the code");
        decoder.set_ip(start + position as u64);
        instructions.push(decoder.decode());
    }
    Ok(instructions)
}

impl Debugger {
    fn arm(&self, vcpu: &VcpuFd) -> Outcome<()> {
        let mut request = kvm_guest_debug::default();
        for (register, address) in self.armed.iter().enumerate() {
            if let Some(address) = address {
                request.control = KVM_GUESTDBG_ENABLE | KVM_GUESTDBG_USE_HW_BP;
                request.arch.debugreg[register] = *address;
                request.arch.debugreg[7] |= 2 << (2 * register);
            }
        }
        Ok(vcpu.set_guest_debug(&request)?)
    }

    fn on_breakpoint(&mut self, vcpu: &VcpuFd, exit: kvm_debug_exit_arch) -> Outcome<()> {
        if self.area.contains(&exit.pc) {
            failed!("a VM exit has left the vCPU in a gate, at {:#x}", exit.pc);
        }
        for (register, address) in self.armed.iter_mut().enumerate() {
            self.met
                .extend(address.take_if(|_| exit.dr6 >> register & 1 != 0));
        }
        self.arm(vcpu)?;
        Ok(vcpu.nmi()?)
    }

    fn pass_each_gate(&mut self, vcpu: &mut Vcpu, crossings: &[Crossing]) -> Outcome<()> {
        self.arm(&vcpu.file)?;
        let mut run = |routine, arguments| {
            vcpu.debug(routine, arguments, &mut |file, exit| {
                self.on_breakpoint(file, exit)
            })
        };
        for crossing in crossings.iter().filter(|crossing| crossing.has_gates) {
            crossing.judge(run(crossing.routine, crossing.arguments())?, Reach::Hidden)?;
        }
        run(Label::TimeSyscalls, [1, 0, 0])?;
        run(Label::TimeInterrupts, [1, 0, 0]).map(drop)
    }
}

pub fn interrupt_each_instruction(machine: &mut Machine, crossings: &[Crossing]) -> Outcome<()> {
    let (control, vcpu) = (machine.vm.control(), &mut machine.first);
    let base = control.placed()?.plan.base;
    let mut debugger = Debugger {
        area: base..base + span(2),
        armed: [None; REGISTERS],
        met: BTreeSet::new(),
    };
    // A return's gate changes at its first use.
    debugger.pass_each_gate(vcpu, crossings)?;
    let gates = read_gates(control, base)?;
    let nmis_before = vcpu.mailbox.nmis.load(SeqCst);

    // The vCPU skips the rest of a gate that it is taken out of, so those of one round lie far apart.
    let rounds = gates.len().div_ceil(REGISTERS);
    for round in 0..rounds {
        let address = |register| gates.get(round + register * rounds).map(Instruction::ip);
        debugger.armed = std::array::from_fn(address);
        debugger.pass_each_gate(vcpu, crossings)?;
    }
    // An interrupt of the host's may have taken the vCPU out of a gate just before its breakpoint.
    let switches = gates.iter().filter(|it| it.mnemonic() == Mnemonic::Vmfunc);
    let vital = Vec::from_iter(switches.flat_map(|it| [it.ip(), it.next_ip()]));
    for address in &vital {
        let mut passes = 0;
        while !debugger.met.contains(address) {
            if passes == MAX_PASSES {
                failed!("no exit has come beside the VMFUNC at {address:#x}");
            }
            debugger.armed = [Some(*address), None, None, None];
            debugger.pass_each_gate(vcpu, crossings)?;
            passes += 1;
        }
    }
    if vital.is_empty() || vcpu.mailbox.nmis.load(SeqCst) == nmis_before {
        failed!("no NMI has come in a gate");
    }
    debugger.armed = [None; REGISTERS];
    debugger.arm(&vcpu.file)
}
