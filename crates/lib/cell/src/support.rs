//! Whether this machine's KVM can run a *cell*, the VM without a kernel in which `pagetable` and `vmfunc` run the
//! program. The launcher opens /dev/kvm here, so the program's user need not be able to.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::Path;

use louver_monitor::Backend;
use louver_sys::setting;

/// As kernel/louver/uapi.h has it.
pub const VIEWS_CAPABILITY: u32 = 0x4c56_5201;
const KVM_GET_API_VERSION: u64 = 0xae00;
const KVM_CHECK_EXTENSION: u64 = 0xae03;

fn ask_kvm(kvm: &File, request: u64, argument: u32) -> i32 {
    // SAFETY: the request must not take its argument for a pointer. The two that this file makes, KVM_GET_API_VERSION
    // and KVM_CHECK_EXTENSION, take a number and touch no memory.
    unsafe { libc::ioctl(kvm.as_raw_fd(), request, u64::from(argument)) }
}

/// KVM would not see the monitor's changes to page tables that it shadowed.
fn has_nested_paging() -> bool {
    ["kvm_intel/parameters/ept", "kvm_amd/parameters/npt"]
        .iter()
        .any(|setting| {
            fs::read(Path::new("/sys/module").join(setting))
                .is_ok_and(|it| it == b"Y\n" || it == b"1\n")
        })
}

/// Or else why there can be no cell.
pub fn open_kvm(backend: Backend) -> Result<File, String> {
    if !Path::new("/dev/kvm").exists() {
        return Err("there is no /dev/kvm; load kvm_intel or kvm_amd".into());
    }
    if !has_nested_paging() {
        return Err(
            "/dev/kvm cannot run a cell, which needs VT-x with EPT or AMD-V with NPT".into(),
        );
    }
    if setting("/proc/sys/fs/suid_dumpable") == 1 {
        return Err("fs.suid_dumpable is 1, so the program could open its own memory".into());
    }
    let kvm = File::options().read(true).write(true).open("/dev/kvm");
    let kvm = kvm.map_err(|error| format!("cannot open /dev/kvm: {error}"))?;
    match backend {
        _ if ask_kvm(&kvm, KVM_GET_API_VERSION, 0) != 12 => {
            Err("/dev/kvm does not answer as KVM".into())
        }
        Backend::Vmfunc if ask_kvm(&kvm, KVM_CHECK_EXTENSION, VIEWS_CAPABILITY) <= 0 => {
            Err("it needs Louver's KVM modules, on a processor with VMFUNC".into())
        }
        _ => Ok(kvm),
    }
}
