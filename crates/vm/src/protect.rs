//! Turns protection on and off. Each ioctl here leaves the VM either
//! unprotected or isolated, so this process may die between any two.

use louver_control::abi;
use louver_x86::paging::AddressSpace;

use crate::memory::Ram;
use crate::status::{Mode, Status, status};
use crate::survey::{Survey, survey};
use crate::{Error, Obstacle, Result, Vm, host, kpti, planner};

/// Returns the first vCPU of a guest that can be isolated and needs to be.
fn admit(vm: &Vm) -> Result<(abi::VcpuState, Ram<'_>)> {
    let Survey {
        vcpus,
        obstacle,
        ram,
    } = survey(vm)?;
    if let Some(obstacle) = obstacle {
        return Err(obstacle.into());
    }
    let vcpu = *vcpus.first().ok_or(Obstacle::NotLongMode(0))?;
    if kpti::switches_root(&AddressSpace::new(&ram, vcpu.cr3), vcpu.lstar)? {
        return Err(Obstacle::OwnKpti.into());
    }
    Ok((vcpu, ram))
}

fn plan(vm: &Vm, vcpu: &abi::VcpuState, ram: &Ram) -> std::result::Result<abi::Plan, String> {
    if !vm.host_has_gates {
        return Err(host::NO_VMFUNC.to_owned());
    }
    planner::plan(&AddressSpace::new(ram, vcpu.cr3), vcpu.lstar, vcpu.idt)
        .map_err(|error| error.to_string())
}

fn isolate(vm: &Vm) -> Result<()> {
    vm.control.protect()?.map_err(|refusal| {
        Obstacle::of(refusal.vcpu, refusal.condition)
            .unwrap_or(Obstacle::Unknown(refusal.vcpu))
            .into()
    })
}

/// Without a `mode`, a guest that cannot have gates gets trap mode, and the reason.
pub fn protect(vm: &Vm, mode: Option<Mode>) -> Result<Status> {
    let (vcpu, ram) = admit(vm)?;
    if mode == Some(Mode::Trap) {
        isolate(vm)?;
        vm.control.remove_gates()?;
        return status(vm);
    }

    let plan = plan(vm, &vcpu, &ram);
    if let (Some(Mode::Gates), Err(reason)) = (mode, &plan) {
        return Err(Error::NoGates(reason.clone()));
    }
    let was_protected = vm.control.status()?.protected != 0;
    isolate(vm)?;
    let placed = plan.and_then(|plan| {
        vm.control
            .set_plan(&plan)
            .map_err(|error| format!("the module refused the plan: {error}"))
    });

    match (placed, mode) {
        (Ok(()), _) => status(vm),
        (Err(reason), None) => {
            let mut status = status(vm)?;
            status.reason.get_or_insert(reason);
            Ok(status)
        }
        (Err(reason), Some(_)) => {
            if !was_protected {
                vm.control.unprotect()?;
            }
            Err(Error::NoGates(reason))
        }
    }
}

pub fn unprotect(vm: &Vm) -> Result<Status> {
    vm.control.unprotect()?;
    status(vm)
}
