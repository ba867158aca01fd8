//! Turns a VM's protection on and off, for `louver vm` and for the daemon.
//!
//! [`protect()`] examines the guest (`admit`), and plans its gates. It then turns on trap mode, in which each change
//! between user mode and the kernel is a VM exit, and from there the guest is isolated. Last it offers the plan, which
//! only makes the guest faster. Bits of IA32_SPEC_CTRL are forced once nothing can be refused any more. Each ioctl here
//! leaves the VM either unprotected or isolated, so this process may die between any two.

use std::io;

use louver_ioctl::{Device, abi};

use crate::admit::{Admitted, admit, admit_without_views, refused_plan};
pub use crate::admit::{Leave, Options};
use crate::discover;
use crate::memory::Ram;
use crate::status::{Mode, Status, Tracking, status, status_knowing};
use crate::survey::{HOLD_MS, await_process, is_on_borrowed_root};
use crate::{Error, Obstacle, Result, Vm, host};
use louver_discover::VmProcess;

/// Offers a plan to the module, which refuses any while the plan's vCPU is on a borrowed root.
/// The inner error says why the plan is refused for good.
pub(crate) fn offer<T>(
    vm: &Vm,
    plan: &abi::Plan,
    request: impl Fn(&abi::Plan) -> io::Result<T>,
) -> Result<std::result::Result<T, String>> {
    let first_refusal = match request(plan) {
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => error,
        answer => return Ok(answer.map_err(refused_plan)),
    };
    let answer = await_process(vm, HOLD_MS, || {
        let vcpu = vm.control.vcpu(plan.vcpu)?;
        Ok((!is_on_borrowed_root(&Ram::new(&vm.control), &vcpu)?).then(|| request(plan)))
    })?;
    Ok(answer.unwrap_or(Err(first_refusal)).map_err(refused_plan))
}

fn turn_on(vm: &Vm, tracking: Tracking, mitigations: u32) -> Result<()> {
    vm.control
        .protect(tracking.number(), mitigations)?
        .map_err(|refusal| {
            Obstacle::of(refusal.vcpu, refusal.condition)
                .unwrap_or(Obstacle::Unknown(refusal.vcpu))
                .into()
        })
}

fn isolate(vm: &Vm, guest: &Admitted) -> Result<()> {
    let (vetted, mitigations) = (guest.vet(vm)?, guest.selection.at_crossings());
    turn_on(vm, guest.tracking(vetted.as_ref()), mitigations)?;
    // From here on the module itself gives up the reference for another kernel.
    match vetted {
        Some(vetted) if !vetted.is_still_there(vm)? => turn_on(vm, Tracking::Roots, mitigations),
        _ => Ok(()),
    }
}

pub fn protect(vm: &Vm, options: &Options) -> Result<Status> {
    let mode = options.mode;
    if mode == Some(Mode::None) {
        let selection = admit_without_views(vm, &options.mitigate)?;
        vm.control.force_alone(selection.forced())?;
        return status_knowing(vm, selection);
    }
    let guest = admit(vm, options)?;
    let report = || {
        if options.leave == Leave::UnprotectedKpti {
            vm.control.force(guest.selection.forced())?;
        }
        status_knowing(vm, guest.selection)
    };
    if let Some((state, reason)) = guest.left {
        return Ok(Status {
            state,
            reason: Some(reason.to_owned()),
            ..report()?
        });
    }
    if mode == Some(Mode::Trap) {
        isolate(vm, &guest)?;
        vm.control.remove_gates()?;
        return report();
    }

    let before = vm.control.status()?;
    let planned = guest.plan(vm);
    if mode == Some(Mode::Gates) {
        let planned = planned
            .as_ref()
            .map_err(|reason| Error::NoGates(reason.clone()))?;
        offer(vm, &planned.plan, |plan| vm.control.try_plan(plan))?.map_err(Error::NoGates)?;
    }
    isolate(vm, &guest)?;
    let placed = match planned {
        Ok(planned) => offer(vm, &planned.plan, |plan| vm.control.set_plan(plan))?,
        Err(reason) => Err(reason),
    };

    match (placed, mode) {
        (Ok(()), _) => report(),
        (Err(reason), None) => {
            let mut status = report()?;
            status.reason.get_or_insert(reason);
            Ok(status)
        }
        (Err(reason), Some(_)) => {
            if before.protected == 0 {
                vm.control.force_alone(before.forced.into())?;
            }
            Err(Error::NoGates(reason))
        }
    }
}

pub fn unprotect(vm: &Vm) -> Result<Status> {
    vm.control.unprotect()?;
    status(vm)
}

/// This asks nothing of the modules' version, since they may be older than the package that is leaving.
fn unprotect_each_of(process: &VmProcess) -> Result<()> {
    for vm_fd in &process.vm_fds {
        let bound = Device::open().and_then(|device| device.bind(process.pid, *vm_fd));
        match bound.and_then(|control| control.unprotect()) {
            // The modules are the stock ones.
            Err(error) if error.kind() == io::ErrorKind::NotFound && !host::has_module() => {}
            // The process has closed its VM, or ended.
            Err(_) if !matches!(louver_discover::examine(process.pid), Ok(Some(_))) => {}
            result => result?,
        }
    }
    Ok(())
}

/// Ends the protection, forced bits, standby and hold of every VM on the host. One that fails stops no other.
pub fn unprotect_all() -> Result<Vec<(VmProcess, Result<()>)>> {
    let each = discover::holders()?.into_iter().map(|process| {
        let result = unprotect_each_of(&process);
        (process, result)
    });
    Ok(each.collect())
}
