//! The self-test's check of forced bits of IA32_SPEC_CTRL.
//!
//! The guest cannot tell whether they are set, since it reads back its own value. But KVM reads the processor's at each
//! VM exit, and the module reports which bits were there every time.

use kvm_bindings::{Msrs, kvm_msr_entry};
use louver_ioctl::abi;

use crate::guest::Label;
use crate::machine::{Machine, Vcpu};
use crate::stop::{Outcome, Stop, failed};

/// The value that a migration would carry.
fn saved_value(vcpu: &Vcpu) -> Outcome<u64> {
    let entry = kvm_msr_entry {
        index: 0x48,
        ..Default::default()
    };
    let mut msrs = Msrs::from_entries(&[entry]).expect("KVM takes up to 256");
    match vcpu.file.get_msrs(&mut msrs)? {
        0 => Err(Stop::Unable("KVM has refused IA32_SPEC_CTRL".into())),
        _ => Ok(msrs.as_slice()[0].data),
    }
}

/// `forced` has the `abi::FORCE_*` bits that the guest was given.
pub fn check(machine: &mut Machine, forced: u32) -> Outcome<()> {
    // After the first write that is not zero, KVM would leave the register to the guest.
    for value in [0, abi::FORCE_IBRS.into(), 0, forced.into(), 0] {
        let read = (machine.first).in_kernel(Label::UseSpecCtrl.in_kernel(), [value, 0])?;
        let saved = saved_value(&machine.first)?;
        if [read, saved] != [value; 2] {
            failed!(
                "the guest has written {value:#x} to IA32_SPEC_CTRL and read {read:#x}, and its VMM {saved:#x}"
            );
        }
    }
    // This vCPU has never used the register, like those of an unpatched guest.
    machine.second.run(Label::Probe, [0; 3])?;

    for vcpu in 0..2 {
        let seen = machine.vm.control().vcpu(vcpu)?.forced_seen;
        if seen != forced {
            failed!("of the forced bits {forced:#x}, the processor has kept only {seen:#x}");
        }
    }
    Ok(())
}
