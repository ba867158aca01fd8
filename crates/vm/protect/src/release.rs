//! Finds the release of a Linux guest's kernel for the audit's report, by searching the kernel's image for its "Linux
//! version" banner. The guest could write anything there, so no decision rests on it.

use louver_ioctl::abi;
use louver_x86::paging::{AddressSpace, Mapping, PAE_LEVELS, PAGE_SIZE, span};
use memchr::memmem;

use crate::memory::address_space;
use crate::survey::survey;
use crate::{Result, Vm, kpti};

const BANNER: &[u8] = b"Linux version ";
const MAX_RELEASE: usize = 64;
/// Where a 64-bit kernel maps its image, whatever KASLR has chosen.
const IMAGE: u64 = 0xffff_ffff_8000_0000;
const IMAGE_SPAN: u64 = 1 << 30;
const MAX_PAGES_READ: usize = 16384;

fn release_in(bytes: &[u8]) -> Option<String> {
    memmem::find_iter(bytes, BANNER).find_map(|start| {
        let rest = &bytes[start + BANNER.len()..];
        let length = rest
            .iter()
            .take(MAX_RELEASE + 1)
            .position(|it| *it == b' ')?;
        let release = str::from_utf8(&rest[..length]).ok()?;
        let is_plain = release.starts_with(|c: char| c.is_ascii_digit())
            && release.chars().all(|c| c.is_ascii_graphic());
        is_plain.then(|| release.to_owned())
    })
}

/// The supervisor pages that may hold the image, with the likeliest for its constants first.
fn image_pages(space: &AddressSpace, vcpu: &abi::VcpuState) -> Result<Vec<Mapping>> {
    let is_pae = vcpu.levels == PAE_LEVELS;
    let start = if is_pae { vcpu.kernel_base } else { IMAGE };
    let mut pages = Vec::new();
    for huge in (start..start + IMAGE_SPAN).step_by(span(2) as usize) {
        let step = space.table(huge, 1)?.map_or(span(2), |_| PAGE_SIZE);
        for address in (huge..huge + span(2)).step_by(step as usize) {
            pages.extend(space.translate(address)?);
        }
    }
    // A 32-bit image lies in the direct map, where a process could plant a banner.
    pages.retain(|page| !(page.rights.user || (is_pae && page.rights.writable)));
    pages.sort_by_key(|page| (page.rights.writable, page.rights.executable));
    Ok(pages)
}

/// None for a kernel that has not booted, or is not Linux. This is the guest's own word.
pub fn guest_kernel(vm: &Vm) -> Result<Option<String>> {
    let seen = survey(vm)?;
    let Some(mut vcpu) = seen.vcpus.first().copied().filter(|vcpu| vcpu.levels != 0) else {
        return Ok(None);
    };
    if seen.has_own_kpti()? {
        vcpu.root.cr3 = kpti::kernel_root(vcpu.root.cr3);
    }

    let pages = image_pages(&address_space(&seen.ram, &vcpu.root, vcpu.levels)?, &vcpu)?;
    let frames = (pages.iter())
        .flat_map(|page| (page.physical..page.physical + page.size).step_by(PAGE_SIZE as usize));
    let mut bytes = Vec::new();
    for frame in frames.take(MAX_PAGES_READ) {
        // The banner may lie across two pages.
        bytes.drain(..bytes.len().saturating_sub(BANNER.len() + MAX_RELEASE));
        bytes.extend_from_slice(
            &vm.control
                .read_ram(frame)?
                .unwrap_or([0; PAGE_SIZE as usize]),
        );
        if let Some(release) = release_in(&bytes) {
            return Ok(Some(release));
        }
    }
    Ok(None)
}

#[test]
fn only_a_whole_and_plain_banner_counts() {
    let found = |text: &str| release_in(text.as_bytes());
    let banners = "Linux version %s (\0Linux version 2.6.32-754.el6 (builder";
    assert_eq!(found(banners).as_deref(), Some("2.6.32-754.el6"));
    assert_eq!(found("Linux version 6.1.0-4"), None);
    assert_eq!(found("Linux version 6\x1b[2J (x"), None);
    assert_eq!(found(&format!("Linux version {} ", "6".repeat(65))), None);
}
