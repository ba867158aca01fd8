//! The pku back end's *monitor*: a process that traces the program, and decides each system call that could undo a
//! protection key. Each library lives in a *domain*, memory of the program's process that has a key of its own. The
//! program is not trusted. The launcher calls `start_monitor` and then `submit`, and the monitor's process runs
//! `attend`. docs/lib/pku.md has the design.
//!
//! Read `space` and `monitor` first, for the state and the loop. `filter` picks the calls that stop, `program` and
//! `library` decide them, and `boot` and `heap` lay memory out. `code` and `faults` keep code from changing its own
//! rights, with `installed` to save copying it, and `patches`, `strays` and `readers` to let it run at full speed.
//! `signals`, `crossings` and `blocked` deal with calls that are interrupted.

mod blocked;
mod boot;
mod code;
mod crossings;
mod faults;
mod filter;
mod heap;
mod installed;
mod library;
mod monitor;
mod patches;
mod program;
mod readers;
mod signals;
mod space;
mod strays;

use std::fs;

use louver_monitor::Briefing;
use louver_monitor::helper::Line;
use louver_sys::{cpuid, setting};
use rustix::process::{PTracer, set_ptracer};

pub use monitor::attend;

/// A `syscall` instruction, which the filter always traps.
const GADGET: u64 = louver_crossing::keys::REGION.start;
const LEAST_KERNEL: (u32, u32) = (6, 12);

/// XCR0: the registers that the kernel lets programs use.
#[allow(unsafe_code)]
fn enabled_state() -> u64 {
    if is_x86_feature_detected!("xsave") {
        // SAFETY: XGETBV needs XSAVE, enabled by the kernel, which the test above has found. XCR0 then always exists.
        unsafe { std::arch::x86_64::_xgetbv(0) }
    } else {
        0
    }
}

/// For `map_err`: says what has failed.
fn cannot<E: std::fmt::Display>(what: &str) -> impl FnOnce(E) -> String {
    move |error| format!("cannot {what}: {error}")
}

/// Why this machine cannot have the back end, if it cannot.
pub fn lack() -> Option<&'static str> {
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
pub fn is_leaky() -> bool {
    fs::read_to_string("/sys/devices/system/cpu/vulnerabilities/meltdown")
        .is_ok_and(|it| !it.starts_with("Not affected"))
}

pub fn start_monitor(briefing: &Briefing) -> Result<Line, String> {
    Line::start(&["monitor"], &(briefing, std::process::id()), |_| {})
        .map_err(cannot("start the monitor"))
}

/// Puts this process, and all that it becomes or starts, under the monitor.
pub fn submit(mut monitor: Line) -> Result<(), String> {
    // It fails where there is no Yama to tell.
    let _ = set_ptracer(PTracer::Any);
    monitor.agree();
    monitor.hear("the monitor")?;
    let _ = set_ptracer(PTracer::None);
    filter::install().map_err(cannot("install a seccomp filter"))
}
