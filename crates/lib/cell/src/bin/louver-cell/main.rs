//! The monitor of a *cell*: a VM with no kernel, in whose ring 3 a Linux program runs. Each protected library has a
//! *domain* there, a range of addresses that only its own *view*, or page table, maps. docs/lib/cells.md has the
//! design.
//!
//! The monitor shares a process with the program. Each address in the cell is the same address here, and each of the
//! program's threads is a thread of the monitor's with a vCPU. The program is hostile, so no system call of its may
//! name the monitor's memory or descriptors, or a domain's.
//!
//! Read `thread` first, for the loop, and then:
//!
//! - The VM: `stub`, `vcpu`, `machine`, `tables` and `space`.
//! - The program's start: `image` and `vdso`.
//! - Its system calls: `program`, `shapes`, `nested`, `descriptors`, `mappings`, `clones` and `ends`.
//! - Signals: `interrupts`, `signals`, `frames` and `blocked`.
//! - Libraries: `domains` and `crossings`.
#![no_main]

mod blocked;
mod clones;
mod crossings;
mod descriptors;
mod domains;
mod ends;
mod frames;
mod image;
mod interrupts;
mod machine;
mod mappings;
mod nested;
mod program;
mod shapes;
mod signals;
mod space;
mod stub;
mod tables;
mod thread;
mod vcpu;
mod vdso;

use std::io::{self, Result};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use louver_cell::handover::Handover;
use louver_crossing::say;
use louver_monitor::Briefing;
use louver_sys::lock;

use descriptors::Descriptors;
use interrupts::Control;
use louver_monitor::life::Life;
use space::Space;
use thread::Thread;

/// Locks are taken in the order of the fields.
pub struct Cell {
    briefing: Briefing,
    executable: PathBuf,
    kvm: i32,
    descriptors: Descriptors,
    domains: Vec<Life>,
    space: Mutex<Space>,
    threads: Mutex<Vec<Arc<Control>>>,
}

/// A failure comes with the launcher's exit status for it.
fn start() -> std::result::Result<Thread, (i32, String)> {
    let failed = |error| (1, format!("cannot start the program in a cell: {error}"));
    let (handover, file, kvm) = Handover::accept().map_err(failed)?;
    let (briefing, descriptors) = (handover.briefing, Descriptors::new());
    let backend = briefing.backend;
    let unfit = |error: io::Error| {
        (
            3,
            format!("the {backend} back end is not available: KVM cannot run a cell: {error}"),
        )
    };

    let (kvm, number) = machine::keep_kvm(kvm, &descriptors).map_err(unfit)?;
    let mut space = Space::new(kvm, &briefing, &descriptors).map_err(unfit)?;
    let mut vcpu = space.new_vcpu(&descriptors).map_err(unfit)?;
    let (control, actions, mask) = signals::take_over(&mut vcpu).map_err(failed)?;
    if handover.is_first {
        vcpu.try_out(&control).map_err(unfit)?;
    }

    let executable = image::path_of(&file).map_err(failed)?;
    let lists = [std::env::args_os().collect(), handover.environment];
    let frame = image::start_program(&mut space, file, &handover.path, lists).map_err(failed)?;
    let cell = Box::leak(Box::new(Cell {
        executable,
        kvm: number,
        descriptors,
        domains: briefing.libraries.iter().map(|_| Life::default()).collect(),
        space: Mutex::new(space),
        threads: Mutex::new(vec![control.clone()]),
        briefing,
    }));
    Ok(Thread::new(cell, control, vcpu, frame, actions, mask))
}

#[allow(unsafe_code)]
fn exit_thread() -> Result<()> {
    // SAFETY: SYS_exit ends this thread alone, and runs no destructors. The other threads borrow nothing from its
    // stack, since the `Cell` that they share is leaked on the heap.
    unsafe { libc::syscall(libc::SYS_exit, 0) };
    Err(io::Error::last_os_error())
}

/// Rust's own start-up would change the signals that the program inherits.
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
extern "C" fn main() -> i32 {
    // A thread that unwound would leave the others with half of a change.
    std::panic::set_hook(Box::new(|panic| {
        ends::abandon(io::Error::other(panic.to_string().replace('\n', " ")))
    }));
    match start() {
        Ok(thread) => {
            thread.live();
            exit_thread().is_err().into()
        }
        Err((status, problem)) => {
            say(format_args!("{problem}"));
            status
        }
    }
}
