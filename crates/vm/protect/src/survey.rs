//! Examines a guest's vCPUs and page tables for an [`Obstacle`]: anything that would keep it from being isolated, such
//! as supervisor memory among user addresses. `admit` and `status` rest on this.
//!
//! Only a process's root page table shows what user mode can reach. But a vCPU may for a moment be in SMM, or on a
//! *borrowed* root, which its kernel uses to call firmware or to patch its text. So [`survey`] pauses the guest and
//! looks, again and again, until it finds a vCPU on a process's root. [`glance`] looks once, and does not pause the
//! guest.

use std::thread::sleep;
use std::time::Duration;

use louver_ioctl::abi;
use louver_x86::paging::{ADDRESS, AddressSpace, Mapping, USER, WalkError};

use crate::family::Family;
use crate::memory::{Ram, address_space};
use crate::vm::runs_kernel;
use crate::{Obstacle, Result, Vm, kpti};

pub const HOLD_MS: u32 = 5000;
/// A kernel with low pages shows them in its first tables. `audit` looks at all.
const MAX_LOW_TABLES: usize = 64;
/// Firmware's mappings take a few dozen.
const MAX_BORROWED_TABLES: usize = 512;
/// A guest passes through some obstacles as it boots, or starts a vCPU.
const TRIES: usize = 3;
const PAUSE: Duration = Duration::from_millis(20);
/// A process that reads UEFI variables keeps its vCPU in the firmware nearly all the time.
const TRIES_FOR_A_PROCESS: usize = 500;

pub struct Survey<'a> {
    /// Those that run a kernel, with the best one to examine first. While the guest boots there are none.
    pub vcpus: Vec<abi::VcpuState>,
    pub obstacle: Option<Obstacle>,
    /// Each vCPU that could tell something is in SMM, or on a borrowed root.
    pub is_in_passing: bool,
    /// Keeps the first vCPU's root as it was, in case its process ends.
    pub ram: Ram<'a>,
}

impl Survey<'_> {
    pub fn has_own_kpti(&self) -> Result<bool> {
        let Some(vcpu) = self.vcpus.first().filter(|vcpu| vcpu.levels != 0) else {
            return Ok(false);
        };
        let space = address_space(&self.ram, &vcpu.root, vcpu.levels)?;
        Ok(kpti::switches_root(&space, vcpu)?)
    }
}

fn first_supervisor_page(space: &AddressSpace) -> Result<Option<Mapping>> {
    match space.supervisor_pages(MAX_LOW_TABLES) {
        Ok(found) | Err(WalkError::TooManyTables(found)) => Ok(found.first().copied()),
        Err(WalkError::Io(error)) => Err(error.into()),
    }
}

/// Whether the kernel has borrowed a root of its own, as Linux does to call firmware or to
/// patch its text. Such a root has low supervisor pages, but no page that a process could run.
pub fn is_on_borrowed_root(ram: &Ram, vcpu: &abi::VcpuState) -> Result<bool> {
    if vcpu.levels == 0 || vcpu.condition == abi::VCPU_LOW_KERNEL {
        return Ok(false);
    }
    let lower_half = address_space(ram, &vcpu.root, vcpu.levels)?.below(vcpu.kernel_base, |_| true);
    if first_supervisor_page(&lower_half)?.is_none() {
        return Ok(false);
    }
    match lower_half.pages(MAX_BORROWED_TABLES, |page| page.rights.user) {
        Ok(user_pages) => Ok(user_pages.is_empty()),
        // A process could put its pages behind any number of empty tables.
        Err(WalkError::TooManyTables(_)) => Ok(false),
        Err(WalkError::Io(error)) => Err(error.into()),
    }
}

/// The module hides the upper half. A copy of the root also lacks its supervisor entries.
fn low_supervisor_page(ram: &Ram, vcpu: &abi::VcpuState) -> Result<Option<Obstacle>> {
    let is_copied = |entry| entry & USER != 0 && (entry ^ vcpu.root.cr3) & ADDRESS != 0;
    let user_half = address_space(ram, &vcpu.root, vcpu.levels)?.below(vcpu.kernel_base, |entry| {
        vcpu.copies_root == 0 || is_copied(entry)
    });
    let page = first_supervisor_page(&user_half)?;
    Ok(page.map(|page| Obstacle::LowSupervisorPage(page.start)))
}

/// Does not pause the guest, so it can see obstacles that are not there.
pub fn glance(vm: &Vm) -> Result<Survey<'_>> {
    let all = vm.vcpus()?;
    let mut vcpus: Vec<_> = all.iter().copied().filter(runs_kernel).collect();
    let ram = Ram::new(&vm.control);
    let mut obstacle = vcpus
        .iter()
        .find_map(|vcpu| Obstacle::of(vcpu.vcpu, vcpu.condition));

    let mut telling = None;
    for (index, vcpu) in vcpus.iter().enumerate() {
        if !is_on_borrowed_root(&ram, vcpu)? {
            telling = Some(index);
            break;
        }
    }
    if let Some(index) = telling {
        vcpus.swap(0, index);
        // A low kernel that has views runs its processes, so what they can reach counts.
        if obstacle.is_none() || vcpus[0].has_views != 0 {
            obstacle = low_supervisor_page(&ram, &vcpus[0])?.or(obstacle);
        }
    }
    Ok(Survey {
        is_in_passing: telling.is_none()
            && all.iter().any(|vcpu| vcpu.condition != abi::VCPU_OFFLINE),
        vcpus,
        obstacle,
        ram,
    })
}

/// Repeats `look`, with the guest paused for each, until it finds the guest on a process's root.
pub fn await_process<T>(
    vm: &Vm,
    hold_ms: u32,
    mut look: impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    for tries in 0..TRIES_FOR_A_PROCESS {
        if let Some(found) = vm.control.while_held(hold_ms, &mut look)?? {
            return Ok(Some(found));
        }
        // Uneven, so that the looks do not keep in step with a loop of the guest's.
        sleep(Duration::from_micros(1000 + tries as u64 % 7 * 500));
    }
    Ok(None)
}

/// The survey of a guest that stays on a borrowed root, being paused or idle. Its processes' roots are examined
/// instead.
fn survey_while_idle(vm: &Vm) -> Result<Survey<'_>> {
    let mut survey = vm.control.while_held(HOLD_MS, || glance(vm))??;
    let Some(vcpu) = survey.vcpus.first().filter(|vcpu| vcpu.levels != 0) else {
        return Ok(survey);
    };
    if let Some(family) = Family::of(&survey.ram, vcpu)? {
        let examine = |root| {
            let ram = Ram::new(&vm.control);
            match family.member(&ram, root)? {
                Some(member) if !is_on_borrowed_root(&ram, &member)? => {
                    low_supervisor_page(&ram, &member)
                }
                _ => Ok(None),
            }
        };
        family.search(vm, |root| {
            // The guest runs meanwhile, and may have freed a table halfway through the walk.
            if survey.obstacle.is_none() && examine(root)?.is_some() {
                survey.obstacle = vm.control.while_held(HOLD_MS, || examine(root))??;
            }
            Ok(())
        })?;
    }
    Ok(survey)
}

/// Pauses the guest briefly, and again if what it finds may not last.
pub fn survey(vm: &Vm) -> Result<Survey<'_>> {
    let mut tries = 1;
    loop {
        let look = || Ok(Some(glance(vm)?).filter(|seen| !seen.is_in_passing));
        let Some(survey) = await_process(vm, HOLD_MS, look)? else {
            return survey_while_idle(vm);
        };
        if (survey.obstacle.is_none() && !survey.vcpus.is_empty()) || tries == TRIES {
            return Ok(survey);
        }
        tries += 1;
        sleep(PAUSE);
    }
}
