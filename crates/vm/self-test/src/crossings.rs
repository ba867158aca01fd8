//! Each kind of *crossing* between the guest's process and its kernel. A protected guest must see the same registers on
//! both sides as it did before, and its kernel must be out of reach straight after each return.

use crate::guest::{Label, RETURNED};
use crate::layout::ROOTS;
use crate::machine::Vcpu;
use crate::mailbox::Record;
use crate::probe::{Reach, secret, take_probe};
use crate::stop::{Outcome, failed};

pub struct Crossing {
    pub name: &'static str,
    pub routine: Label,
    /// The root that the process changes to, if this crossing changes it.
    root: u64,
    /// Whether gates serve it, so that it causes no VM exit.
    pub has_gates: bool,
    /// What the guest has logged without protection.
    plain_log: Vec<Record>,
}

const KINDS: [(&str, Label, u64, bool); 15] = [
    ("SYSCALL and SYSRET", Label::SyscallSysretq, 0, true),
    ("SYSCALL and IRET", Label::SyscallIretq, 0, true),
    ("SYSENTER and SYSRET", Label::SysenterSysretl, 0, true),
    ("SYSENTER and SYSEXIT", Label::SysenterSysexit, 0, true),
    ("INT", Label::Int, 0, true),
    ("INT from 32-bit code", Label::IntIn32Bits, 0, true),
    ("a device's vector", Label::DeviceVector, 0, true),
    ("INT 6", Label::UndefinedVector, 0, true),
    ("#DE", Label::Divide, 0, true),
    ("#PF", Label::PageFault, 0, true),
    ("#UD", Label::Undefined, 0, false),
    ("#GP", Label::Privileged, 0, false),
    ("#DB", Label::SingleStep, 0, false),
    ("a change of root", Label::OtherRoot, ROOTS[1], false),
    ("a change back", Label::OtherRoot, ROOTS[0], false),
];

/// Makes each crossing in a guest that is not protected yet, and keeps its log.
pub fn learn(vcpu: &mut Vcpu) -> Outcome<Vec<Crossing>> {
    let learn_one = |(name, routine, root, has_gates)| {
        let mut plain_log = vcpu.run(routine, [secret(), root, 0])?;
        take_probe(&mut plain_log, Reach::Exposed, "the kernel's data")?;
        if plain_log.last().is_none_or(|last| last.kind != RETURNED) {
            failed!("{name} does not work even without protection: {plain_log:x?}");
        }
        Ok(Crossing {
            name,
            routine,
            root,
            has_gates,
            plain_log,
        })
    };
    KINDS.into_iter().map(learn_one).collect()
}

impl Crossing {
    pub fn arguments(&self) -> [u64; 3] {
        [secret(), self.root, 0]
    }

    pub fn judge(&self, mut log: Vec<Record>, expected: Reach) -> Outcome<()> {
        let Self {
            name, plain_log, ..
        } = self;
        take_probe(&mut log, expected, &format!("the kernel after {name}"))?;
        if log != *plain_log {
            failed!("across {name}, the guest has seen {log:x?} in place of {plain_log:x?}");
        }
        Ok(())
    }

    pub fn check(&self, vcpu: &mut Vcpu, expected: Reach) -> Outcome<()> {
        self.judge(vcpu.run(self.routine, self.arguments())?, expected)
    }
}

pub fn check_each(vcpu: &mut Vcpu, crossings: &[Crossing], expected: Reach) -> Outcome<()> {
    (crossings.iter()).try_for_each(|crossing| crossing.check(vcpu, expected))
}
