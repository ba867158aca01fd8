//! The seccomp filter that the launcher installs before it runs the program. Of x86-64's calls it refuses none itself,
//! and only chooses those that stop for the monitor. From the region that holds the protected libraries, that is all
//! but `HARMLESS`. From elsewhere, it is those that `program` lists, those that make code or come near the region,
//! and waits whose timeouts the monitor must keep.

use std::io;

use libc::*;
use louver_crossing::keys::REGION;
use louver_sys::bpf::{self, *};
use louver_sys::trace::resumer::stop_timed_waits;

use crate::program;
use louver_monitor::kernel::HARMLESS;

const START: u32 = (REGION.start >> 32) as u32;
const END: u32 = (REGION.end >> 32) as u32;

/// Traps if the range of the first two arguments could come near the region.
fn check_range() -> Code {
    let near = when(BPF_JGE, START - 2, unless(BPF_JGT, END, trap()));
    [
        load(high(1)),
        unless(BPF_JEQ, 0, trap()),
        load(high(0)),
        near,
        allow(),
    ]
    .concat()
}

fn build() -> Code {
    let in_domain = [load(NUMBER), for_each(HARMLESS, allow()), trap()].concat();
    let executable = [
        load(low(2)),
        when(BPF_JSET, PROT_EXEC as u32, trap()),
        check_range(),
    ]
    .concat();
    let devices = program::MAPPING_DEVICES.map(|kind| i64::from(kind) << 8);
    let ioctl = [
        load(low(1)),
        one(BPF_ALU | BPF_AND, 0xff00, 0, 0),
        for_each(devices, trap()),
        allow(),
    ]
    .concat();
    let option = [
        load(low(2)),
        when(BPF_JEQ, SO_ZEROCOPY as u32, trap()),
        allow(),
    ]
    .concat();
    [
        only_x86_64(),
        load(IP_HIGH),
        when(BPF_JGE, START, unless(BPF_JGE, END, in_domain)),
        load(NUMBER),
        when(BPF_JGT, program::LAST_KNOWN as u32, trap()),
        for_each([SYS_mmap, SYS_mprotect], executable),
        for_each(program::ON_RANGES, check_range()),
        for_each([SYS_ioctl], ioctl),
        stop_timed_waits(),
        for_each([SYS_setsockopt], option),
        for_each(
            program::EXAMINED
                .into_iter()
                .chain(program::ABSENT)
                .chain(program::FORBIDDEN),
            trap(),
        ),
        allow(),
    ]
    .concat()
}

#[allow(unsafe_code)]
pub fn install() -> io::Result<()> {
    // SAFETY: `personality` takes a number and touches no memory. The inner call only asks for the current value.
    if unsafe { personality(personality(0xffff_ffff) as c_ulong & !(READ_IMPLIES_EXEC as c_ulong)) }
        < 0
    {
        return Err(io::Error::last_os_error());
    }
    bpf::install(&build())
}
