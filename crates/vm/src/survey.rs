//! Looks for whatever would keep a guest from being isolated.

use std::thread::sleep;
use std::time::Duration;

use louver_control::abi;
use louver_x86::paging::{ADDRESS, USER, WalkError};

use crate::memory::{Ram, address_space};
use crate::{Obstacle, Result, Vm};

const HOLD_MS: u32 = 5000;
/// A kernel with low pages shows them in its first tables. `audit` looks at all.
const MAX_LOW_TABLES: usize = 64;
const TRIES: usize = 3;

pub struct Survey<'a> {
    /// Those that run a kernel. While the guest boots there are none.
    pub vcpus: Vec<abi::VcpuState>,
    pub obstacle: Option<Obstacle>,
    /// Keeps the first vCPU's root as it was, in case its process ends.
    pub ram: Ram<'a>,
}

/// The module hides the upper half. A copy of the root also lacks its supervisor entries.
fn low_supervisor_page(ram: &Ram, vcpu: &abi::VcpuState) -> Result<Option<Obstacle>> {
    let is_copied = |entry| entry & USER != 0 && (entry ^ vcpu.root.cr3) & ADDRESS != 0;
    let user_half = address_space(ram, &vcpu.root, vcpu.levels)?.below(vcpu.kernel_base, |entry| {
        vcpu.copies_root == 0 || is_copied(entry)
    });
    match user_half.supervisor_pages(MAX_LOW_TABLES) {
        Ok(found) | Err(WalkError::TooManyTables(found)) => Ok(found
            .first()
            .map(|page| Obstacle::LowSupervisorPage(page.start))),
        Err(WalkError::Io(error)) => Err(error.into()),
    }
}

/// Does not pause the guest, so it can see obstacles that are not there.
pub fn glance(vm: &Vm) -> Result<Survey<'_>> {
    let vcpus = vm.online_vcpus()?;
    let ram = Ram::new(&vm.control);
    let mut obstacle = vcpus
        .iter()
        .find_map(|vcpu| Obstacle::of(vcpu.vcpu, vcpu.condition));
    if let (None, Some(vcpu)) = (&obstacle, vcpus.first()) {
        obstacle = low_supervisor_page(&ram, vcpu)?;
    }
    Ok(Survey {
        vcpus,
        obstacle,
        ram,
    })
}

/// Pauses the guest briefly. An obstacle must last: a guest passes through
/// some as it calls firmware, starts a vCPU or patches its text.
pub fn survey(vm: &Vm) -> Result<Survey<'_>> {
    let mut tries = 1;
    loop {
        let survey = vm.control.while_held(HOLD_MS, || glance(vm))??;
        if (survey.obstacle.is_none() && !survey.vcpus.is_empty()) || tries == TRIES {
            return Ok(survey);
        }
        tries += 1;
        sleep(Duration::from_millis(20));
    }
}
