//! Tells whether the guest's process has a translation for a kernel address, which is all that Meltdown needs.
//!
//! The process reads the address and faults. The processor's error code then says whether the page was present. So this
//! rests on none of Louver's code, and no byte is ever leaked.

use crate::guest::Label;
use crate::layout::{DIRECT_MAP, MODULE, Own};
use crate::machine::Vcpu;
use crate::mailbox::Record;
use crate::stop::{Outcome, failed};

const PAGE_FAULT: u64 = 14;

/// The error codes of a process's read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    Hidden = 0x4,
    Exposed = 0x5,
}

/// What the process probes after each crossing.
pub fn secret() -> u64 {
    Own::Data.address(0)
}

/// Takes the fault of a probe off the end of `log`, and checks it. `what` says what has been probed, or when.
pub fn take_probe(log: &mut Vec<Record>, expected: Reach, what: &str) -> Outcome<()> {
    let Some(fault) = log.pop().filter(|last| last.kind == PAGE_FAULT) else {
        failed!("a process's read has raised no page fault, for {what}")
    };
    match fault.error_code {
        code if code == expected as u64 => Ok(()),
        code if code == Reach::Exposed as u64 => failed!("a process can reach {what}"),
        code => failed!(
            "a process's read has faulted with {code:#x}, and not {:#x}, for {what}",
            expected as u64
        ),
    }
}

/// Probes each kind of the kernel's memory.
pub fn probe_all(vcpu: &mut Vcpu, expected: Reach) -> Outcome<()> {
    for (what, address) in [
        ("the kernel's code", Label::Boot.in_kernel()),
        ("the kernel's data", secret()),
        ("the kernel's stack", Own::Stack.address(0)),
        ("a module", MODULE),
        ("the direct map", DIRECT_MAP),
    ] {
        take_probe(
            &mut vcpu.run(Label::Probe, [address, 0, 0])?,
            expected,
            what,
        )?;
    }
    Ok(())
}
