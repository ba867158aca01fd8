//! Turns protection on and off. Each ioctl here leaves the VM either
//! unprotected or isolated, so this process may die between any two.

use std::thread::sleep;
use std::time::Duration;

use louver_control::abi;
use louver_x86::paging::{AddressSpace, ROOT_LEVEL, USER_SLOTS, WalkError};

use crate::memory::Ram;
use crate::status::{Mode, Status, status};
use crate::vm::first_obstacle;
use crate::{Error, Obstacle, Result, Vm, host, kpti, planner};

const HOLD_MS: u32 = 5000;
/// A kernel with low pages shows them in its first tables. `audit` looks at all.
const MAX_LOW_TABLES: usize = 64;
const TRIES: usize = 3;

/// Checks the guest while it is held, and returns its first vCPU.
fn survey_held(vm: &Vm, ram: &Ram) -> Result<abi::VcpuState> {
    let vcpus = vm.online_vcpus()?;
    if let Some(obstacle) = first_obstacle(&vcpus) {
        return Err(obstacle.into());
    }
    let vcpu = *vcpus.first().ok_or(Obstacle::NotLongMode(0))?;

    let space = AddressSpace::new(ram, vcpu.cr3);
    // This also keeps the root for the planner, in case its process ends.
    space.table(0, ROOT_LEVEL)?;
    if kpti::switches_root(&space, vcpu.lstar)? {
        return Err(Obstacle::OwnKpti.into());
    }
    match space
        .supervisor_pages(USER_SLOTS, MAX_LOW_TABLES)
        .as_deref()
    {
        Ok([page, ..]) => Err(Obstacle::LowSupervisorPage(page.start).into()),
        Ok([]) | Err(WalkError::TooManyTables(_)) => Ok(vcpu),
        Err(WalkError::Io(error)) => Err(std::io::Error::from(error.kind()).into()),
    }
}

fn survey(vm: &Vm) -> Result<(abi::VcpuState, Ram<'_>)> {
    let mut tries = 1;
    loop {
        let ram = Ram::new(&vm.control);
        match vm.control.while_held(HOLD_MS, || survey_held(vm, &ram))? {
            // A guest passes through these as it calls firmware, or patches its text.
            Err(Error::Guest(Obstacle::Smm(_) | Obstacle::LowSupervisorPage(_)))
                if tries < TRIES =>
            {
                tries += 1;
                sleep(Duration::from_millis(20));
            }
            result => return result.map(|vcpu| (vcpu, ram)),
        }
    }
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
    let (vcpu, ram) = survey(vm)?;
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
