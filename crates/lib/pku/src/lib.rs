//! The pku back end's monitor: a process that traces the program, and decides each system call
//! that could undo a protection key. docs/pku.md has the design.

mod boot;
mod code;
mod crossings;
mod faults;
mod filter;
mod heap;
mod library;
mod monitor;
mod program;
mod signals;
mod space;

use std::fs;

use louver_linux::cpuid;
use rustix::process::{PTracer, set_ptracer};

use crate::Result;
use crate::error::Doing;
use crate::helper::Line;
use crate::machine::{enabled_state, setting};
use crate::plan::Plan;

pub use monitor::attend;

/// A `syscall` instruction, which the filter always traps.
const GADGET: u64 = louver_calls::keys::REGION.start;
const LEAST_KERNEL: (u32, u32) = (6, 12);

pub(crate) fn lack() -> Option<&'static str> {
    const OSPKE: u32 = 1 << 4;
    const HWCAP2_FSGSBASE: u64 = 1 << 1;
    const APX_STATE: u64 = 1 << 19;
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let mut numbers = release
        .split(|c: char| !c.is_ascii_digit())
        .map(|part| part.parse().unwrap_or(0));
    let has_bases = rustix::param::linux_hwcap().1 as u64 & HWCAP2_FSGSBASE != 0;
    Some(
        if cpuid(7, 0).ecx & OSPKE == 0 || !has_bases || !is_x86_feature_detected!("avx") {
            "this processor or kernel has no protection keys"
        } else if enabled_state() & APX_STATE != 0 {
            "its gates do not clear this processor's APX registers"
        } else if (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) < LEAST_KERNEL {
            "it needs Linux 6.12"
        } else if setting("/proc/sys/kernel/yama/ptrace_scope")
            > 1 + u32::from(rustix::process::geteuid().is_root())
        {
            "kernel.yama.ptrace_scope keeps its monitor from tracing the program"
        } else if setting("/proc/sys/fs/suid_dumpable") == 1 {
            "fs.suid_dumpable is 1, so the program could open its own memory"
        } else {
            return None;
        },
    )
}

/// Meltdown-PK reads across protection keys wherever Meltdown works.
pub(crate) fn is_leaky() -> bool {
    fs::read_to_string("/sys/devices/system/cpu/vulnerabilities/meltdown")
        .is_ok_and(|it| !it.starts_with("Not affected"))
}

pub(crate) fn start_monitor(plan: &Plan) -> Result<Line> {
    Line::start(&["monitor"], &(plan, std::process::id()), |_| {}).doing("start the monitor")
}

/// Puts this process, and all that it becomes or starts, under the monitor.
pub(crate) fn submit(mut monitor: Line) -> Result<()> {
    // It fails where there is no Yama to tell.
    let _ = set_ptracer(PTracer::Any);
    monitor.say(&Ok(()));
    monitor.hear("the monitor")?;
    let _ = set_ptracer(PTracer::None);
    filter::install().doing("install a seccomp filter")
}
