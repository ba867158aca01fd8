//! The cell's KVM VM: its CPUID, its memory slots and its vCPUs. The program's memory is the monitor's own process's,
//! but the VM has too few physical addresses for all of that, so each GiB gets a memory slot when it is first touched.
//! What ring 3 may reach of it is decided by the page tables, which `space` fills.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::io::{self, Result};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use kvm_bindings::{CpuId, KVM_MAX_CPUID_ENTRIES, kvm_enable_cap, kvm_userspace_memory_region};
use kvm_ioctls::{Kvm, VmFd};
use louver_cell::support::VIEWS_CAPABILITY;
use louver_monitor::Backend;
use louver_sys::{PAGE, errno};

use crate::descriptors::Descriptors;
use crate::stub::MAX_VCPUS;
use crate::tables::{self, FIRST_ROOT, GIB, Pool};
use crate::vcpu::{Abilities, Vcpu};
use crate::vdso::{self, Vdso};

pub const VDSO_PLACE: u64 = GIB;
/// x87, SSE, AVX and AVX-512, which are what a gate clears.
const REGISTER_SETS: u32 = 0xe7;

pub struct Machine {
    kvm: Kvm,
    vm: VmFd,
    cpuid: CpuId,
    pool: Pool,
    views: usize,
    pub abilities: Abilities,
    pub vdso: Option<Vdso>,
    /// Where each of the host's GiBs is in the cell.
    places: HashMap<u64, u64>,
    end: u64,
    vcpus: Vec<RawFd>,
    pub idle: Vec<Vcpu>,
}

/// Moves /dev/kvm to a descriptor that the program cannot name, and that survives an exec.
pub fn keep_kvm(file: OwnedFd, descriptors: &Descriptors) -> Result<(Kvm, RawFd)> {
    let number = descriptors.keep(&file)?;
    // SAFETY: the descriptor must be open, and `Kvm` its only owner. `keep` has just made it, as a copy of /dev/kvm's.
    // The number that is returned too serves only to hand it on at an exec.
    unsafe {
        rustix::io::fcntl_setfd(BorrowedFd::borrow_raw(number), rustix::io::FdFlags::empty())?;
        Ok((Kvm::from_raw_fd(number), number))
    }
}

fn new_vm(kvm: &Kvm, descriptors: &Descriptors) -> Result<VmFd> {
    let vm = loop {
        match kvm.create_vm() {
            Err(error) if error.errno() == libc::EINTR => {}
            made => break made?,
        }
    };
    // SAFETY: the descriptor must be a VM's, with no other owner. `keep` has just made it, as a copy of `vm`'s.
    Ok(unsafe { kvm.create_vmfd_from_rawfd(descriptors.keep(&vm)?) }?)
}

/// Hides what has state that the monitor does not save: protection keys, AMX, MPX, CET and APX.
fn restrict(cpuid: &mut CpuId) {
    for leaf in cpuid.as_mut_slice() {
        match (leaf.function, leaf.index) {
            (7, 0) => {
                leaf.ebx &= !(1 << 14);
                leaf.ecx &= !(1 << 3 | 1 << 4 | 1 << 7);
                leaf.edx &= !(1 << 20 | 1 << 22 | 1 << 24 | 1 << 25);
            }
            (7, 1) => leaf.edx &= !(1 << 21),
            (0xd, 0) => (leaf.eax, leaf.edx) = (leaf.eax & REGISTER_SETS, 0),
            _ => {}
        }
    }
}

impl Machine {
    pub fn new(
        kvm: Kvm,
        backend: Backend,
        pool: Pool,
        views: usize,
        descriptors: &Descriptors,
    ) -> Result<Self> {
        let mut cpuid = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?;
        restrict(&mut cpuid);
        let leaf = |function| {
            let found =
                (cpuid.as_slice().iter()).find(|it| (it.function, it.index) == (function, 0));
            found.copied().unwrap_or_default()
        };
        let abilities = Abilities {
            has_vmfunc: backend == Backend::Vmfunc,
            has_pcid: backend != Backend::Vmfunc && leaf(1).ecx & 1 << 17 != 0,
            register_sets: leaf(0xd).eax.into(),
        };
        if abilities.register_sets & 7 != 7 || leaf(7).ebx & 1 == 0 {
            return Err(io::Error::other("it offers no AVX, or no FSGSBASE"));
        }
        let machine = Self {
            vm: new_vm(&kvm, descriptors)?,
            // An EPT's first top entry spans no more, and each view copies only that.
            end: 1 << (leaf(0x8000_0008).eax & 0xff).clamp(36, 39),
            kvm,
            cpuid,
            pool,
            views,
            abilities,
            vdso: vdso::find(),
            places: HashMap::new(),
            vcpus: Vec::new(),
            idle: Vec::new(),
        };
        machine.add_all_memory().map(|()| machine)
    }

    fn add_memory(&self, place: u64, size: u64, host: u64) -> Result<()> {
        let region = kvm_userspace_memory_region {
            slot: (place / GIB) as u32,
            flags: 0,
            guest_phys_addr: place,
            memory_size: size,
            userspace_addr: host,
        };
        // SAFETY: the guest can reach this memory, so Rust must assume nothing of it. It is part of the pool, which is
        // all atomics, or the vDSO, or a GiB below all that is the monitor's. Each slot has a GiB of the cell to
        // itself.
        Ok(unsafe { self.vm.set_user_memory_region(region) }?)
    }

    fn add_all_memory(&self) -> Result<()> {
        self.add_memory(0, GIB, self.pool.host_address(0))?;
        if let Some(Vdso { range, .. }) = &self.vdso {
            self.add_memory(VDSO_PLACE, range.end - range.start, range.start)?;
        }
        for view in 0..self.views {
            let root = self.pool.host_address(tables::root(view));
            self.add_memory(tables::root_in_cell(view), PAGE, root)?;
        }
        (self.places.iter()).try_for_each(|(host, place)| self.add_memory(*place, GIB, *host))
    }

    /// The physical address in the cell of a host address. Adds a memory slot for its GiB if there is none.
    pub fn place_of(&mut self, address: u64) -> Result<u64> {
        let (host, first) = (address / GIB * GIB, tables::root_in_cell(self.views));
        if !self.places.contains_key(&host) {
            let place = first + self.places.len() as u64 * GIB;
            if place >= self.end {
                let most = (self.end - first) / GIB;
                return Err(io::Error::other(format!(
                    "it has touched more than {most} different GiBs of addresses"
                )));
            }
            self.add_memory(place, GIB, host)?;
            self.places.insert(host, place);
        }
        Ok(self.places[&host] + address % GIB)
    }

    fn add_vcpu(&mut self, descriptors: &Descriptors) -> Result<()> {
        let index = self.vcpus.len() as u64;
        if index >= MAX_VCPUS.min(self.kvm.get_max_vcpus() as u64) {
            return Err(errno(libc::EAGAIN));
        }
        let made = self.vm.create_vcpu(index)?;
        // KVM has spent that number, whatever follows.
        self.vcpus.push(-1);
        let number = descriptors.keep(&made)?;
        self.vcpus[index as usize] = number;
        // SAFETY: the descriptor must be a vCPU's, with no other owner. `keep` has just made it, as a copy of `made`'s.
        // `renew` closes it through `self.vcpus` only once this owner is forgotten.
        let file = unsafe { self.vm.create_vcpu_from_rawfd(number) }?;
        file.set_cpuid2(&self.cpuid)?;
        crate::vcpu::use_hosts_tsc(&file)?;
        if self.abilities.has_vmfunc {
            crate::vcpu::enable(
                &file,
                &kvm_enable_cap {
                    cap: VIEWS_CAPABILITY,
                    args: [FIRST_ROOT, self.views as u64, 0, 0],
                    ..Default::default()
                },
            )?;
        }
        self.idle
            .push(Vcpu::new(file, index, self.pool, self.abilities)?);
        Ok(())
    }

    /// The caller must have the descriptors to itself. That is dear, so more are made at a time as there are more.
    pub fn add_vcpus(&mut self, descriptors: &Descriptors) -> Result<()> {
        self.add_vcpu(descriptors)?;
        let _ = (0..self.vcpus.len() / 8).try_for_each(|_| self.add_vcpu(descriptors));
        Ok(())
    }

    /// For the child of a fork, since a VM serves only the process that has made it. No `Vcpu` of the old
    /// one may be used or dropped.
    pub fn renew(&mut self, descriptors: &Descriptors) -> Result<()> {
        self.idle.drain(..).for_each(std::mem::forget);
        (self.vcpus.drain(..)).for_each(|number| descriptors.close(number));
        let old = std::mem::replace(&mut self.vm, new_vm(&self.kvm, descriptors)?);
        descriptors.close(old.as_raw_fd());
        std::mem::forget(old);
        self.add_all_memory()
    }
}
