//! One of a cell's vCPUs: its initial state, and the run from one stop to the next. Whenever the rest of the monitor
//! sees it, it has halted in the *stub*, the cell's code in ring 0, which has saved ring 3's registers in a `Frame`. If
//! KVM_RUN returns early, for a signal or for want of memory, an interrupt is injected to bring it to that halt.
#![allow(unsafe_code)]

use std::io::{self, Result};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::{Duration, Instant};

use kvm_bindings::*;
use kvm_ioctls::{VcpuExit, VcpuFd};
use louver_sys::PAGE;
use louver_sys::memory::exposed;
use zerocopy::IntoBytes;

use crate::interrupts::{Alarm, Control};
use crate::stub::{self, Frame, KERNEL, vector};
use crate::tables::{self, Pool};

/// Protected mode, paging, write protection, and the FPU's usual bits.
const CR0: u64 = 0x8001_0033;
/// PAE, SSE and its exceptions, FSGSBASE and XSAVE.
const CR4: u64 = 0x5_0620;
const CR4_PCIDE: u64 = 1 << 17;
/// SYSCALL, long mode and no-execute.
const EFER: u64 = 0xd01;
const KEEPS_TLB: u64 = 1 << 63;
/// What ring 3 may set. It always runs with interrupts on, and with no right to ports.
const USER_FLAGS: u64 = 0x25_0dd5;
const INTERRUPTS_ON: u64 = 0x202;
const MSR_STAR: u32 = 0xc000_0081;
const MSR_LSTAR: u32 = 0xc000_0082;
const MSR_SYSCALL_MASK: u32 = 0xc000_0084;
const MSR_KERNEL_GS_BASE: u32 = 0xc000_0102;
const KVM_INTERRUPT: u64 = 0x4004_ae86;
const KVM_ENABLE_CAP: u64 = 0x4068_aea3;
const KVM_SET_DEVICE_ATTR: u64 = 0x4018_aee1;
const PATIENCE_WITH_KVM: Duration = Duration::from_secs(10);
/// Of the stub's own memory. The program's is given up at once.
const MAX_FAILED_FAULTS: u32 = 1000;

#[derive(Clone, Copy)]
pub struct Abilities {
    pub has_vmfunc: bool,
    pub has_pcid: bool,
    /// XCR0.
    pub register_sets: u64,
}

/// The vector registers, as XSAVE lays them out.
#[derive(Clone)]
pub struct Extended(pub Vec<u8>);

pub struct Vcpu {
    file: VcpuFd,
    pool: Pool,
    area: u64,
    pub abilities: Abilities,
    /// None if it is not known.
    view: Option<u64>,
    deadline: Option<Instant>,
}

impl Abilities {
    /// What a gate's switch loads.
    pub fn cr3(self, view: usize) -> u64 {
        tables::root_in_cell(view)
            | if self.has_pcid {
                KEEPS_TLB | view as u64
            } else {
                0
            }
    }

    pub fn extended_size(self) -> usize {
        if self.register_sets > 7 { 2688 } else { 832 }
    }
}

impl Extended {
    pub const SETS_OFFSET: usize = 512;

    /// As a new program has them.
    pub fn cleared() -> Self {
        Self(vec![0; Self::SETS_OFFSET + 8])
    }
}

fn ioctl<T>(file: &VcpuFd, request: u64, argument: &T) -> Result<()> {
    // SAFETY: the request must read no more than a `T`, and write nothing. That holds of this file's three:
    // KVM_INTERRUPT, KVM_ENABLE_CAP, and KVM_SET_DEVICE_ATTR, which also reads the constant that its `addr` points to.
    match unsafe { libc::ioctl(file.as_raw_fd(), request, argument) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

pub fn enable(file: &VcpuFd, capability: &kvm_enable_cap) -> Result<()> {
    ioctl(file, KVM_ENABLE_CAP, capability).map_err(|error| match error.raw_os_error() {
        Some(libc::EBUSY) => {
            io::Error::other("this host gives each new VM the views of `louver vm`")
        }
        _ => error,
    })
}

pub fn use_hosts_tsc(file: &VcpuFd) -> Result<()> {
    let offset = kvm_device_attr {
        group: KVM_VCPU_TSC_CTRL,
        attr: KVM_VCPU_TSC_OFFSET.into(),
        addr: exposed(&0u64),
        flags: 0,
    };
    ioctl(file, KVM_SET_DEVICE_ATTR, &offset)
}

/// Returns how many of them KVM has set.
fn set_msrs<const N: usize>(file: &VcpuFd, registers: [(u32, u64); N]) -> Result<usize> {
    let entries = registers.map(|(index, data)| kvm_msr_entry {
        index,
        data,
        reserved: 0,
    });
    Ok(file.set_msrs(&Msrs::from_entries(&entries).map_err(io::Error::other)?)?)
}

fn segment(selector: u16, kind: u8) -> kvm_segment {
    let is_code = selector == stub::KERNEL_CODE;
    kvm_segment {
        selector,
        type_: kind,
        limit: u32::MAX,
        present: 1,
        s: 1,
        g: 1,
        l: is_code.into(),
        db: (!is_code).into(),
        ..Default::default()
    }
}

impl Vcpu {
    pub fn new(mut file: VcpuFd, index: u64, pool: Pool, abilities: Abilities) -> Result<Self> {
        let area = stub::AREAS + index * stub::AREA_SIZE;
        stub::install_tss(pool, area);
        let selectors = (stub::USER_CODE - 16) << 48 | u64::from(stub::KERNEL_CODE) << 32;
        let registers = [
            (MSR_STAR, selectors),
            (MSR_LSTAR, KERNEL + stub::SYSCALL_ENTRY),
            (MSR_SYSCALL_MASK, 0x25_7fd5),
            (MSR_KERNEL_GS_BASE, KERNEL + area),
        ];
        if set_msrs(&file, registers)? != registers.len() {
            return Err(io::Error::other("it has no SYSCALL"));
        }
        let mut sets = kvm_xcrs {
            nr_xcrs: 1,
            ..Default::default()
        };
        sets.xcrs[0].value = abilities.register_sets;
        file.set_xcrs(&sets)?;
        // SAFETY: these three pages are the vCPU's `kvm_run` mapping, which the child of a fork will lack. That child
        // forgets its parent's vCPUs without using them. If it had the mapping, that would keep the parent's VM alive.
        unsafe {
            libc::madvise(
                std::ptr::from_mut(file.get_kvm_run()).cast(),
                3 * PAGE as usize,
                libc::MADV_DONTFORK,
            )
        };
        let mut vcpu = Self {
            file,
            pool,
            area,
            abilities,
            view: None,
            deadline: None,
        };
        vcpu.reset().map(|()| vcpu)
    }

    /// Puts the vCPU where it would be after a halt in the stub, wherever it is now.
    pub fn reset(&mut self) -> Result<()> {
        let table = |offset, size: u64| kvm_dtable {
            base: KERNEL + offset,
            limit: size as u16 - 1,
            padding: [0; 3],
        };
        let unusable = kvm_segment {
            unusable: 1,
            ..Default::default()
        };
        self.file.set_sregs(&kvm_sregs {
            cs: segment(stub::KERNEL_CODE, 0xb),
            ss: segment(stub::KERNEL_DATA, 0x3),
            tr: kvm_segment {
                base: KERNEL + self.area,
                limit: stub::TSS_SIZE - 1,
                type_: 0xb,
                present: 1,
                ..Default::default()
            },
            ds: unusable,
            es: unusable,
            fs: unusable,
            gs: unusable,
            ldt: unusable,
            gdt: table(stub::GDT, size_of_val(&stub::SEGMENTS) as u64),
            idt: table(stub::IDT, 16 * vector::COUNT),
            cr0: CR0,
            cr3: tables::root_in_cell(0),
            cr4: CR4
                | if self.abilities.has_pcid {
                    CR4_PCIDE
                } else {
                    0
                },
            efer: EFER,
            ..Default::default()
        })?;
        self.file.set_regs(&kvm_regs {
            rip: KERNEL + stub::RESUME,
            rsp: KERNEL + self.area + stub::FRAME,
            rflags: 2,
            ..Default::default()
        })?;
        // It may have been stopped between the two SWAPGS.
        set_msrs(&self.file, [(MSR_KERNEL_GS_BASE, KERNEL + self.area)])?;
        self.view = None;
        Ok(self.file.set_vcpu_events(&kvm_vcpu_events::default())?)
    }

    /// KVM's `immediate_exit`. A signal's handler sets it, so that no entry follows.
    pub fn exit_flag(&mut self) -> &'static AtomicU8 {
        // SAFETY: the byte must stay mapped while the reference is used, and our code must use it only atomically,
        // which it does. A vCPU whose thread ends goes to the idle list, and is dropped only when the process is about
        // to end. The child of a fork takes a new flag before it unblocks signals.
        unsafe {
            &*std::ptr::with_exposed_provenance(exposed(
                &raw mut self.file.get_kvm_run().immediate_exit,
            ) as usize)
        }
    }

    fn run_to_halt(&mut self) -> Result<()> {
        let (mut wanted, mut failures) = (None, 0);
        loop {
            self.file.get_kvm_run().request_interrupt_window = wanted.is_some().into();
            let problem = match self.file.run() {
                Ok(VcpuExit::Hlt) => return Ok(()),
                Ok(VcpuExit::IrqWindowOpen) => {
                    let vector = wanted.take().unwrap_or(vector::ATTENTION);
                    ioctl(&self.file, KVM_INTERRUPT, &(vector as u32))?;
                    continue;
                }
                Ok(VcpuExit::MemoryFault { .. }) => libc::EFAULT,
                Ok(exit) => {
                    return Err(io::Error::other(format!(
                        "its vCPU has stopped with {exit:?}"
                    )));
                }
                Err(error) => error.errno(),
            };
            failures += u32::from(problem == libc::EFAULT);
            wanted = Some(match problem {
                _ if self.deadline.is_some_and(|it| it <= Instant::now()) => {
                    return Err(io::ErrorKind::TimedOut.into());
                }
                libc::EFAULT if failures < MAX_FAILED_FAULTS => vector::NO_MEMORY,
                libc::EINTR => vector::ATTENTION,
                _ => {
                    return Err(io::Error::other(format!(
                        "KVM_RUN has failed: {}",
                        io::Error::from_raw_os_error(problem)
                    )));
                }
            });
            self.exit_flag().store(0, Ordering::SeqCst);
        }
    }

    /// Goes to ring 3 with this frame, and replaces it with the next.
    pub fn run(&mut self, frame: &mut Frame) -> Result<()> {
        frame.switch = match frame.view {
            view if Some(view) == self.view => 0,
            view if self.abilities.has_vmfunc => view + 1,
            view => self.abilities.cr3(view as usize),
        };
        (frame.cs, frame.ss) = (stub::USER_CODE, stub::USER_DATA);
        frame.flags = frame.flags & USER_FLAGS | INTERRUPTS_ON;
        let (place, mut words): (_, [u64; 27]) =
            (self.area + stub::FRAME, zerocopy::transmute!(*frame));
        self.pool.store(place, &words);
        self.run_to_halt()?;
        (words.iter_mut().zip((place..).step_by(8)))
            .for_each(|(word, at)| *word = self.pool.load(at));
        *frame = zerocopy::transmute!(words);
        self.view = Some(frame.view);
        match frame.cs {
            stub::USER_CODE => Ok(()),
            _ => Err(io::Error::other(
                "it has asked for an address that is not canonical",
            )),
        }
    }

    /// A jump to 0 takes ring 3, paging and a fault. Some KVMs accept all and then run nothing.
    pub fn try_out(&mut self, control: &Control) -> Result<()> {
        self.deadline = Some(Instant::now() + PATIENCE_WITH_KVM);
        let _alarm = Alarm::new(control, PATIENCE_WITH_KVM)?;
        let mut frame = Frame {
            vector: vector::ATTENTION,
            ..Frame::default()
        };
        while frame.vector == vector::ATTENTION {
            self.run(&mut frame)?;
        }
        self.deadline = None;
        match (frame.vector, frame.rip) {
            (vector::PAGE_FAULT, 0) => Ok(()),
            _ => Err(io::Error::other("a test of ring 3 has gone wrong")),
        }
    }

    pub fn extended(&self) -> Result<Extended> {
        let area = self.file.get_xsave()?;
        Ok(Extended(
            area.region.as_bytes()[..self.abilities.extended_size()].into(),
        ))
    }

    /// Sets the vector registers. The bytes may be the program's, and KVM checks them.
    pub fn set_extended(&self, extended: &Extended) -> Result<()> {
        let mut area = kvm_xsave::default();
        area.region.as_mut_bytes()[..extended.0.len()].copy_from_slice(&extended.0);
        area.region[Extended::SETS_OFFSET / 4] &= self.abilities.register_sets as u32;
        // SAFETY: KVM must read no more than a `kvm_xsave`. It reads more only if the process has asked for AMX for its
        // guests, which neither the monitor does nor the program can.
        Ok(unsafe { self.file.set_xsave(&area) }?)
    }
}
