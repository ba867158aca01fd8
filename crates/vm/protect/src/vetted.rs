//! Recognises the kernels for which `protect` chooses the `reference` tracker. That tracker trusts that no process's
//! root page table has a kernel entry which Linux's reference table lacks, and only a kernel's source can show this.
//!
//! In Debian's source of each series below, top-level kernel entries are made in four ways. Most go into `init_mm`,
//! the reference, and from there to the other roots. EFI, kexec, hibernation, tboot and the real-mode trampoline have
//! roots of their own, on which no process runs. Xen's are for paravirtual guests. The LDT area is a process's own, but
//! is mapped only with KPTI on. Another vendor's patches could add a fifth, so only Debian's own builds count.

use louver_ioctl::abi;
use louver_x86::paging::{AddressSpace, PAGE_SIZE};

use crate::release::{Banner, MAX_PAGES_READ, banners, frames_of, image_pages};
use crate::{Result, Vm};

const SERIES: [&str; 4] = ["5.10.", "6.1.", "6.12.", "7.2."];

/// The banner of such a kernel, and where it was found.
pub struct Vetted {
    banner: Banner,
    frame: u64,
    entry: u64,
}

fn is_vetted(banner: &Banner) -> bool {
    banner.is_debians && SERIES.iter().any(|it| banner.release.starts_with(it))
}

impl Vetted {
    /// Reads all of the image's constants. An old kernel frees their padding and leaves it mapped, so a process could
    /// plant a banner there, but cannot remove the true one.
    pub fn find(vm: &Vm, space: &AddressSpace, vcpu: &abi::VcpuState) -> Result<Option<Self>> {
        let mut pages = image_pages(space, vcpu)?;
        pages.retain(|page| !page.rights.writable && !page.rights.executable);
        if pages.iter().map(|page| page.size).sum::<u64>() > MAX_PAGES_READ as u64 * PAGE_SIZE {
            return Ok(None);
        }
        let mut vetted = None;
        for found in banners(vm, pages.iter().flat_map(frames_of)) {
            let (frame, banner) = found?;
            if !is_vetted(&banner) {
                return Ok(None);
            }
            vetted = Some(Self {
                banner,
                frame,
                entry: vcpu.own_entry,
            });
        }
        Ok(vetted)
    }

    /// False if another kernel has taken this one's place.
    pub fn is_still_there(&self, vm: &Vm) -> Result<bool> {
        let frames = [self.frame.saturating_sub(PAGE_SIZE), self.frame];
        let found: Vec<_> = banners(vm, frames.into_iter()).collect::<Result<_>>()?;
        // The banner alone may be left in memory that the next kernel has yet to use.
        let has_entry = vm.vcpus()?.iter().any(|it| it.own_entry == self.entry);
        Ok(has_entry && found.iter().any(|(_, banner)| *banner == self.banner))
    }
}

#[test]
fn takes_only_debians_builds_of_a_known_series() {
    let vetted = |release: &str, is_debians| {
        is_vetted(&Banner {
            release: release.into(),
            is_debians,
        })
    };
    assert!(vetted("6.1.0-40-amd64", true));
    assert!(vetted("6.12.57+deb13-amd64", true));
    assert!(!vetted("6.1.0-40-amd64", false));
    assert!(!vetted("6.10.3-amd64", true));
    assert!(!vetted("3.16.0-4-amd64", true));
}
