//! `louver vm audit`: lists the supervisor memory that a guest's user mode can translate, which is what Meltdown can
//! read.
//!
//! It does not take the kernel module's word that the guest is isolated. With the guest paused, it walks each vCPU's
//! page tables through the EPT that user mode really has (the *user view*), and names the [`Content`] of each
//! supervisor page that it finds.

use std::collections::BTreeMap;

use louver_discover::VmProcess;
use louver_ioctl::abi;
use louver_x86::paging::{AddressSpace, Mapping, PAE_LEVELS, PAGE_SIZE, WalkError};
use serde::{Serialize, Serializer};

use crate::family::Family;
use crate::memory::{Ram, UserView, address_space};
use crate::survey::{await_process, is_on_borrowed_root};
use crate::vm::runs_kernel;
use crate::{Error, Obstacle, Result, Vm, kpti, shared_code};

/// Enough for a process with 512 GiB in small pages.
pub(crate) const MAX_TABLES: usize = 1 << 18;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Content {
    /// Guest memory that user mode has no business with: an exposure.
    Kernel,
    /// A process's page that the kernel view may run, and so the process too: an exposure.
    SharedCode,
    Gdt,
    Ldt,
    /// Gates, a scratch page, and cleaned copies of the IDT and TSS.
    Louver,
    /// What the guest's own KPTI keeps mapped.
    Kpti,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Region {
    pub content: Content,
    pub writable: bool,
    pub executable: bool,
    #[serde(serialize_with = "as_hex")]
    pub start: u64,
    pub size: u64,
}

/// JSON numbers lose the low bits of a kernel address in most readers.
pub(crate) fn as_hex<S: Serializer>(
    address: &u64,
    serializer: S,
) -> std::result::Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{address:#018x}"))
}

#[derive(Debug, Serialize)]
pub struct Audit {
    #[serde(flatten)]
    pub process: VmProcess,
    pub isolated: bool,
    pub guest_kpti: bool,
    /// Zero on a processor that is not open to Meltdown, whatever is reachable.
    pub exposed_bytes: u64,
    /// The sum of the regions of each content. It says nothing of where they lie.
    pub reachable_bytes: BTreeMap<Content, u64>,
    /// What any vCPU can reach, by address. That gives the guest's KASLR away, so an auditor gets none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reachable: Option<Vec<Region>>,
}

impl Audit {
    fn of(vm: &Vm, reachable: Vec<Region>, guest_kpti: bool) -> Self {
        let mut reachable_bytes = BTreeMap::new();
        for region in &reachable {
            *reachable_bytes.entry(region.content).or_default() += region.size;
        }
        let exposures = [Content::Kernel, Content::SharedCode];
        let exposed: u64 = exposures
            .iter()
            .filter_map(|it| reachable_bytes.get(it))
            .sum();
        Self {
            process: vm.process.clone(),
            isolated: exposed == 0,
            guest_kpti,
            exposed_bytes: if vm.host.processor.is_open_to_meltdown {
                exposed
            } else {
                0
            },
            reachable_bytes,
            reachable: Some(reachable),
        }
    }
}

fn covers(range: abi::Range, page: u64) -> bool {
    let offset = range.base % PAGE_SIZE;
    range.size != 0 && page.wrapping_sub(range.base - offset) < range.size + offset
}

pub(crate) fn region(page: &Mapping, content: Content) -> Region {
    Region {
        content,
        writable: page.rights.writable,
        executable: page.rights.executable,
        start: page.start,
        size: page.size,
    }
}

/// The parts of a mapping that the user view's EPT backs.
fn look_behind(vm: &Vm, vcpu: &abi::VcpuState, page: &Mapping) -> Result<Vec<Region>> {
    let count = (page.size / PAGE_SIZE) as usize;
    let kinds = vm.control.page_kinds(vcpu.vcpu, page.physical, count)?;
    let pieces = kinds.into_iter().enumerate().filter_map(|(index, kind)| {
        let start = page.start + index as u64 * PAGE_SIZE;
        let content = match kind {
            abi::PAGE_ABSENT => return None,
            abi::PAGE_OURS | abi::PAGE_ZERO => Content::Louver,
            _ if covers(vcpu.gdt, start) => Content::Gdt,
            _ if covers(vcpu.ldt, start) => Content::Ldt,
            _ => Content::Kernel,
        };
        Some(Region {
            start,
            size: PAGE_SIZE,
            ..region(page, content)
        })
    });
    Ok(merge(pieces.collect()))
}

/// Joins regions of one sort that touch or overlap, and orders them by address.
fn merge(mut regions: Vec<Region>) -> Vec<Region> {
    regions.sort();
    regions.dedup_by(|next, kept| {
        let sort = |region: &Region| (region.content, region.writable, region.executable);
        let joins = sort(next) == sort(kept) && next.start - kept.start <= kept.size;
        if joins {
            kept.size = kept.size.max(next.start - kept.start + next.size);
        }
        joins
    });
    regions.sort_by_key(|region| region.start);
    regions
}

fn runs_kpti(ram: &Ram, vcpu: &abi::VcpuState) -> Result<bool> {
    if vcpu.levels > PAE_LEVELS {
        let user_root = AddressSpace::new(ram, kpti::user_root(vcpu.root.cr3), vcpu.levels)?;
        return Ok(kpti::switches_root(&user_root, vcpu)?);
    }
    if vcpu.has_views == 0
        && kpti::switches_root(&address_space(ram, &vcpu.root, vcpu.levels)?, vcpu)?
    {
        return Err(Error::Unauditable(Obstacle::PaeKpti));
    }
    Ok(false)
}

pub(crate) fn walk_failure(error: WalkError) -> Error {
    match error {
        WalkError::TooManyTables(_) => Error::TooLarge(MAX_TABLES),
        WalkError::Io(error) => error.into(),
    }
}

/// Returns what the vCPU can reach, and whether it runs KPTI.
fn audit_vcpu(vm: &Vm, ram: &Ram, vcpu: &abi::VcpuState) -> Result<(Vec<Region>, bool)> {
    match Obstacle::of(vcpu.vcpu, vcpu.condition) {
        None | Some(Obstacle::LowKernel(_) | Obstacle::Untracked(_) | Obstacle::NoRoom) => {}
        Some(Obstacle::Nested(_)) if vcpu.levels > PAE_LEVELS => {}
        Some(obstacle) => return Err(Error::Unauditable(obstacle)),
    }

    let own_kpti = runs_kpti(ram, vcpu)?;
    let view = UserView {
        control: &vm.control,
        vcpu: vcpu.vcpu,
    };
    let mut root = vcpu.user_root;
    // With views, each root is hidden as it is loaded, so only the present one tells.
    let relies_on_kpti = own_kpti && vcpu.has_views == 0;
    if relies_on_kpti {
        root.cr3 = kpti::user_root(root.cr3);
    }
    let pages = address_space(&view, &root, vcpu.levels)?
        .supervisor_pages(MAX_TABLES)
        .map_err(walk_failure)?;

    let mut regions = Vec::new();
    let kpti_keeps = kpti::keeps(&pages);
    for page in &pages {
        if relies_on_kpti && kpti_keeps(page) {
            regions.push(region(page, Content::Kpti));
        } else if vcpu.has_views == 0 {
            regions.push(region(page, Content::Kernel));
        } else {
            regions.extend(look_behind(vm, vcpu, page)?);
        }
    }
    Ok((merge(regions), own_kpti))
}

#[derive(Default)]
struct Walked {
    family: Option<Family>,
    reachable: Vec<Region>,
    guest_kpti: bool,
}

/// Walks each vCPU that is on a root which a process could use. None if each is elsewhere for now.
fn walk_held(vm: &Vm) -> Result<Option<Walked>> {
    let (all, code, mut walked) = (vm.vcpus()?, vm.control.code_frames()?, None);
    if all.iter().all(|vcpu| vcpu.condition == abi::VCPU_OFFLINE) {
        return Err(Error::Unauditable(Obstacle::Booting));
    }
    for vcpu in all.into_iter().filter(runs_kernel) {
        let ram = Ram::new(&vm.control);
        if is_on_borrowed_root(&ram, &vcpu)? {
            continue;
        }
        let (regions, own_kpti) = audit_vcpu(vm, &ram, &vcpu)?;
        let space = address_space(&ram, &vcpu.root, vcpu.levels)?;
        let shared = shared_code::in_space(&space, vcpu.kernel_base, &code)?;
        let so_far: Walked = walked.unwrap_or_default();
        walked = Some(Walked {
            family: so_far.family.or(Family::of(&ram, &vcpu)?),
            reachable: merge([so_far.reachable, regions, shared].concat()),
            guest_kpti: so_far.guest_kpti || own_kpti,
        });
    }
    Ok(walked)
}

/// Pauses the guest while it looks, since a running one frees page tables under the walk.
pub fn audit(vm: &Vm) -> Result<Audit> {
    let walked = await_process(vm, abi::MAX_HOLD_MS, || walk_held(vm))
        .and_then(|walked| walked.ok_or(Error::Unauditable(Obstacle::NoProcess)));
    match walked {
        Ok(walked) => {
            let shared = (walked.family)
                .map_or(Ok(Vec::new()), |family| shared_code::in_family(vm, &family))?;
            let reachable = merge([walked.reachable, shared].concat());
            Ok(Audit::of(vm, reachable, walked.guest_kpti))
        }
        // It has no process yet, and its first will be isolated.
        Err(Error::Unauditable(Obstacle::Booting)) if vm.control.status()?.protected != 0 => {
            Ok(Audit::of(vm, Vec::new(), false))
        }
        // The verdict on Meltdown does not rest on the walk.
        Err(Error::Unauditable(_)) if !vm.host.processor.is_open_to_meltdown => Ok(Audit {
            isolated: false,
            ..Audit::of(vm, Vec::new(), false)
        }),
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pages(content: Content, first: u64, count: u64) -> Region {
        let (start, size) = (first * PAGE_SIZE, count * PAGE_SIZE);
        Region {
            content,
            writable: true,
            executable: false,
            start,
            size,
        }
    }

    #[test]
    fn merges_only_like_neighbours() {
        use Content::{Gdt, Kernel};
        let last = u64::MAX / PAGE_SIZE;
        let merged = merge(vec![
            pages(Kernel, 3, 2),
            pages(Kernel, 1, 2),
            pages(Kernel, 2, 1),
            pages(Gdt, 5, 1),
            pages(Kernel, last, 1),
            pages(Kernel, last - 1, 1),
        ]);
        assert_eq!(
            merged,
            [
                pages(Kernel, 1, 4),
                pages(Gdt, 5, 1),
                pages(Kernel, last - 1, 2)
            ]
        );
    }

    #[test]
    fn a_table_covers_each_page_that_it_touches() {
        let table = abi::Range {
            base: 0x1ff8,
            size: 16,
        };
        let covered = [0, 0x1000, 0x2000, 0x3000].map(|page| covers(table, page));
        assert_eq!(covered, [false, true, true, false]);
        assert!(!covers(
            abi::Range {
                base: 0x1008,
                size: 0
            },
            0x1000
        ));
    }
}
