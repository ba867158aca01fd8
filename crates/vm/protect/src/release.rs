//! Finds the "Linux version" banner in the image of a guest's kernel, for the audit's report and for `vetted`. It is
//! the kernel's own word.

use louver_ioctl::abi;
use louver_x86::paging::{AddressSpace, Mapping, PAGE_SIZE, span};
use memchr::memmem;

use crate::memory::address_space;
use crate::survey::survey;
use crate::{Result, Vm, kpti};

const BANNER: &[u8] = b"Linux version ";
const DEBIAN: &[u8] = b" (debian-kernel@lists.debian.org)";
const MAX_RELEASE: usize = 64;
/// Where a 64-bit kernel maps its image, whatever KASLR has chosen.
const IMAGE: u64 = 0xffff_ffff_8000_0000;
const IMAGE_SPAN: u64 = 1 << 30;
pub const MAX_PAGES_READ: usize = 16384;

/// What follows "Linux version".
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Banner {
    pub release: String,
    pub is_debians: bool,
}

fn banners_in(bytes: &[u8]) -> impl Iterator<Item = Banner> {
    memmem::find_iter(bytes, BANNER).filter_map(|start| {
        let rest = &bytes[start + BANNER.len()..];
        let length = rest
            .iter()
            .take(MAX_RELEASE + 1)
            .position(|it| *it == b' ')?;
        let release = str::from_utf8(&rest[..length]).ok()?;
        let is_plain = release.starts_with(|c: char| c.is_ascii_digit())
            && release.chars().all(|c| c.is_ascii_graphic());
        let builder = rest.get(length..length + DEBIAN.len())?;
        is_plain.then(|| Banner {
            release: release.to_owned(),
            is_debians: builder == DEBIAN,
        })
    })
}

/// Each banner in `frames`, with the frame in which it ends.
pub fn banners(
    vm: &Vm,
    frames: impl Iterator<Item = u64>,
) -> impl Iterator<Item = Result<(u64, Banner)>> {
    let mut bytes = Vec::new();
    frames.flat_map(move |frame| {
        // A banner may lie across two pages.
        let longest = BANNER.len() + MAX_RELEASE + DEBIAN.len();
        bytes.drain(..bytes.len().saturating_sub(longest));
        match vm.control.read_ram(frame) {
            Ok(page) => bytes.extend_from_slice(&page.unwrap_or([0; PAGE_SIZE as usize])),
            Err(error) => return vec![Err(error.into())],
        }
        banners_in(&bytes).map(|it| Ok((frame, it))).collect()
    })
}

pub fn frames_of(page: &Mapping) -> impl Iterator<Item = u64> + use<> {
    (page.physical..page.physical + page.size).step_by(PAGE_SIZE as usize)
}

/// The supervisor pages that may hold the image, with the likeliest for its constants first.
pub fn image_pages(space: &AddressSpace, vcpu: &abi::VcpuState) -> Result<Vec<Mapping>> {
    let is_32_bit = space.bits() == 32;
    let start = if is_32_bit { vcpu.kernel_base } else { IMAGE };
    let mut pages = Vec::new();
    for huge in (start..start + IMAGE_SPAN).step_by(span(2) as usize) {
        let step = space.table(huge, 1)?.map_or(span(2), |_| PAGE_SIZE);
        for address in (huge..huge + span(2)).step_by(step as usize) {
            pages.extend(space.translate(address)?);
        }
    }
    // A 32-bit image lies in the direct map, where a process could plant a banner.
    pages.retain(|page| !(page.rights.user || (is_32_bit && page.rights.writable)));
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
    let frames = pages.iter().flat_map(frames_of).take(MAX_PAGES_READ);
    let first = banners(vm, frames).next().transpose()?;
    Ok(first.map(|(_, banner)| banner.release))
}

#[test]
fn only_a_whole_and_plain_banner_counts() {
    let found = |text: &str| {
        let first = banners_in(format!("{text}{}", "\0".repeat(40)).as_bytes()).next();
        first.map(|it| (it.release, it.is_debians))
    };
    let banners = "Linux version %s (\0Linux version 2.6.32-754.el6 (builder";
    assert_eq!(found(banners), Some(("2.6.32-754.el6".into(), false)));
    let debians = "Linux version 6.1.0-4-amd64 (debian-kernel@lists.debian.org) (gcc";
    assert_eq!(found(debians), Some(("6.1.0-4-amd64".into(), true)));
    assert_eq!(found("Linux version 6.1.0-4"), None);
    assert_eq!(found("Linux version 6\x1b[2J (x"), None);
    assert_eq!(found(&format!("Linux version {} ", "6".repeat(65))), None);
}
