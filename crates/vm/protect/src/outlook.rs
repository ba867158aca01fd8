//! Judges from outside whether a guest of stock KVM could be protected, so that an operator knows before emptying the
//! host to load Louver's modules.
//!
//! Stock KVM shows a guest's registers to its own VMM alone. But its tracepoint of VM exits has the reason for each and
//! the guest's RIP, and those tell where the kernel lies, and whether it runs VMs.

use std::ffi::CString;
use std::{fs, io};

use louver_sys::perf::Event;
use serde::Serialize;

use crate::sample::Tally;

const TRACEPOINT: [&str; 2] = [
    "/sys/kernel/tracing/events/kvm/kvm_exit/id",
    "/sys/kernel/debug/tracing/events/kvm/kvm_exit/id",
];
/// HLT, an access to a control register, RDMSR and WRMSR, which no process can cause.
const BY_KERNEL: &str =
    "(exit_reason == 12 || exit_reason == 28 || exit_reason == 31 || exit_reason == 32)";
/// VMLAUNCH and VMRESUME.
const STARTS_A_VM: &str = "exit_reason == 20 || exit_reason == 24";

/// What only Louver's modules can tell.
pub const BLIND_SPOTS: [&str; 3] = [
    "whether it runs its own KPTI, and so needs nothing; in Linux, /sys/devices/system/cpu/vulnerabilities/meltdown says",
    "whether it keeps supervisor pages among user addresses, for which it would be refused",
    "whether gates fit its kernel, or it would get trap mode",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Chance {
    Likely,
    Unlikely,
    Unknown,
}

#[derive(Debug, Serialize)]
pub struct Outlook {
    pub qualifies: Chance,
    pub why: &'static str,
}

/// Counts of the exits that start a VM, and of those from a 64-bit, a 32-bit and a low kernel.
pub struct Watch([Tally; 4]);

fn judge([nested, wide, narrow, low]: [u64; 4]) -> Outlook {
    let (qualifies, why) = if nested > 0 {
        (Chance::Unlikely, "it runs VMs of its own")
    } else if wide > 0 {
        (Chance::Likely, "it runs a 64-bit kernel in the upper half")
    } else if narrow > 0 {
        (
            Chance::Likely,
            "it runs a 32-bit kernel in the upper half, or is still in its firmware",
        )
    } else if low > 0 {
        (
            Chance::Unlikely,
            "it runs only in the lower half, so it has a kernel there, or is still in its firmware",
        )
    } else {
        (
            Chance::Unknown,
            "its kernel has not been seen to run; try again while it does",
        )
    };
    Outlook { qualifies, why }
}

impl Watch {
    pub fn start(pid: i32) -> io::Result<Self> {
        let id =
            fs::read_to_string(TRACEPOINT[0]).or_else(|_| fs::read_to_string(TRACEPOINT[1]))?;
        let id = id.trim().parse().map_err(io::Error::other)?;
        let count = |filter: &str| Tally::start(pid, Event::Tracepoint(id, &CString::new(filter)?));
        Ok(Self([
            count(STARTS_A_VM)?,
            count("guest_rip >= 0xff00000000000000")?,
            count(&format!(
                "{BY_KERNEL} && guest_rip >= 0x80000000 && guest_rip <= 0xffffffff"
            ))?,
            count(BY_KERNEL)?,
        ]))
    }

    pub fn finish(self) -> io::Result<Outlook> {
        let mut counts = [0; 4];
        for (count, tally) in counts.iter_mut().zip(&self.0) {
            *count = tally.total()?.count;
        }
        Ok(judge(counts))
    }
}
