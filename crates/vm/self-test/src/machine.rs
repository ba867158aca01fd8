//! A small VMM for the self-test's guest. It makes the VM, starts each vCPU in 64-bit mode, and runs one routine of the
//! guest's process at a time.
//!
//! A vCPU's registers are set only once, since to Louver's module a new RIP is a sign of another kernel.

use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::SeqCst;

use kvm_bindings::{
    CpuId, KVM_MAX_CPUID_ENTRIES, KVM_MP_STATE_RUNNABLE, Msrs, kvm_debug_exit_arch, kvm_dtable,
    kvm_mp_state, kvm_msi, kvm_msr_entry, kvm_regs, kvm_segment, kvm_sregs,
    kvm_userspace_memory_region,
};
use kvm_ioctls::{Kvm, VcpuExit, VcpuFd, VmFd};
use louver_vm::Vm;
use louver_x86::paging::PAGE_SIZE;
use rustix::io::Errno;

use crate::guest::{DEVICE_VECTOR, Label, PANIC_PORT, YIELD_PORT};
use crate::layout::{self, KERNEL_CS, Own, ROOTS, Ram, USER32_CS, mailbox_address};
use crate::mailbox::{Mailbox, Record};
use crate::stop::{Outcome, Stop, failed};

/// Protection, paging, write protection, and the bits that VT-x insists on.
const CR0: u64 = 0x8001_0033;
const CR4_PAE: u64 = 1 << 5;
const CR4_PCID: u64 = 1 << 17;
const CR4_SMEP: u64 = 1 << 20;
/// SYSCALL, long mode and NX.
const EFER: u64 = 0xd01;
const X2APIC_MODE: u64 = 1 << 10;

const SYSENTER_CS: u32 = 0x174;
const SYSENTER_ESP: u32 = 0x175;
const SYSENTER_EIP: u32 = 0x176;
const STAR: u32 = 0xc000_0081;
const LSTAR: u32 = 0xc000_0082;
const SYSCALL_MASK: u32 = 0xc000_0084;

/// The data of an MSI.
#[derive(Clone, Copy)]
pub enum Signal {
    Interrupt = DEVICE_VECTOR as isize,
    Nmi = 0x400,
}

pub struct Vcpu {
    pub file: VcpuFd,
    pub mailbox: &'static Mailbox,
    number: usize,
}

pub struct Machine {
    pub vm: Vm,
    pub file: VmFd,
    pub ram: &'static Ram,
    pub first: Vcpu,
    pub second: Vcpu,
}

/// Interrupts the first vCPU, as a device would.
pub fn send(vm: &VmFd, signal: Signal) -> Outcome<()> {
    vm.signal_msi(kvm_msi {
        address_lo: 0xfee0_0000,
        data: signal as u32,
        ..Default::default()
    })?;
    Ok(())
}

fn segment(selector: u16, kind: u8) -> kvm_segment {
    let is_code = selector == KERNEL_CS;
    kvm_segment {
        selector,
        type_: kind,
        limit: u32::MAX,
        present: 1,
        dpl: selector as u8 & 3,
        db: (!is_code).into(),
        l: is_code.into(),
        s: 1,
        g: 1,
        ..Default::default()
    }
}

fn system_registers(reset: kvm_sregs, vcpu: usize, cr4: u64) -> kvm_sregs {
    const CODE: u8 = 11;
    const DATA: u8 = 3;
    const BUSY_TSS: u8 = 11;
    let table = |base| kvm_dtable {
        base,
        limit: PAGE_SIZE as u16 - 1,
        ..Default::default()
    };
    let unusable = kvm_segment {
        unusable: 1,
        ..Default::default()
    };
    kvm_sregs {
        cs: segment(KERNEL_CS, CODE),
        ss: segment(KERNEL_CS + 8, DATA),
        ds: unusable,
        es: unusable,
        fs: unusable,
        // A return to user mode would clear a segment of ring 0, and on some processors its base too.
        gs: kvm_segment {
            base: Own::Data.address(vcpu),
            ..segment(USER32_CS + 8, DATA)
        },
        ldt: unusable,
        tr: kvm_segment {
            selector: layout::TSS_SELECTOR,
            base: Own::Tss.address(vcpu),
            limit: layout::TSS_LIMIT,
            type_: BUSY_TSS,
            present: 1,
            ..Default::default()
        },
        gdt: table(Own::Gdt.address(vcpu)),
        idt: table(layout::IDT_BASE),
        cr0: CR0,
        cr3: ROOTS[0],
        cr4,
        efer: EFER,
        apic_base: reset.apic_base | X2APIC_MODE,
        ..reset
    }
}

fn set_entry_registers(file: &VcpuFd, vcpu: usize) -> Outcome<()> {
    const TRAP_INTERRUPT_AND_DIRECTION: u64 = 0x700;
    let entries = [
        (
            STAR,
            u64::from(USER32_CS) << 48 | u64::from(KERNEL_CS) << 32,
        ),
        (LSTAR, Label::SyscallEntry.in_kernel()),
        (SYSCALL_MASK, TRAP_INTERRUPT_AND_DIRECTION),
        (SYSENTER_CS, KERNEL_CS.into()),
        (SYSENTER_ESP, Own::Stack.end(vcpu)),
        (SYSENTER_EIP, Label::SysenterEntry.in_kernel()),
    ]
    .map(|(index, data)| kvm_msr_entry {
        index,
        data,
        reserved: 0,
    });
    let msrs = Msrs::from_entries(&entries).expect("KVM takes up to 256");
    if file.set_msrs(&msrs)? < entries.len() {
        return Err(Stop::Unable("KVM has refused a system-call MSR".into()));
    }
    Ok(())
}

impl Vcpu {
    fn start(vm: &VmFd, ram: &'static Ram, number: usize, features: &Features) -> Outcome<Self> {
        let file = vm.create_vcpu(number as u64)?;
        file.set_cpuid2(&features.cpuid)?;
        file.set_sregs(&system_registers(file.get_sregs()?, number, features.cr4()))?;
        set_entry_registers(&file, number)?;
        file.set_regs(&kvm_regs {
            rip: Label::Boot.in_kernel(),
            rsp: Own::Stack.end(number),
            r15: mailbox_address(number),
            rflags: 2,
            ..Default::default()
        })?;
        file.set_mp_state(kvm_mp_state {
            mp_state: KVM_MP_STATE_RUNNABLE,
        })?;
        let mut vcpu = Self {
            file,
            mailbox: &ram.mailboxes[number],
            number,
        };
        // It boots, and yields before it reads any routine.
        vcpu.run(Label::Probe, [0; 3])?;
        Ok(vcpu)
    }

    fn log(&self) -> Vec<Record> {
        self.mailbox.records(mailbox_address(self.number))
    }

    /// Enters the guest once. Returns the breakpoint that it has met, or None if it has yielded.
    fn enter(&mut self) -> Outcome<Option<kvm_debug_exit_arch>> {
        let ending = loop {
            match self.file.run() {
                Ok(VcpuExit::IoOut(YIELD_PORT, _)) => return Ok(None),
                Ok(VcpuExit::Debug(breakpoint)) => return Ok(Some(breakpoint)),
                Ok(VcpuExit::IoOut(PANIC_PORT, _)) => {
                    break "an exception in its kernel".to_owned();
                }
                Ok(exit) => break format!("KVM's exit {exit:x?}"),
                Err(error) => match Errno::from_raw_os_error(error.errno()) {
                    Errno::INTR | Errno::AGAIN => {}
                    Errno::NOMEM => return Err(error.into()),
                    _ => break format!("an error of KVM_RUN: {error}"),
                },
            }
        };
        let (rip, log) = (self.file.get_regs()?.rip, self.log());
        let last = log.last().map(|it| (it.kind, it.error_code, it.rip));
        failed!("the guest has crashed at {rip:#x}, by {ending}; its last entry was {last:x?}")
    }

    /// Runs a routine of the process, and returns what has been logged on the way.
    pub fn run(&mut self, routine: Label, arguments: [u64; 3]) -> Outcome<Vec<Record>> {
        self.debug(routine, arguments, &mut |_, breakpoint| {
            failed!(
                "KVM has reported a breakpoint that nobody set, at {:#x}",
                breakpoint.pc
            )
        })
    }

    /// The same under a debugger, which `on_breakpoint` is.
    pub fn debug(
        &mut self,
        routine: Label,
        arguments: [u64; 3],
        on_breakpoint: &mut impl FnMut(&VcpuFd, kvm_debug_exit_arch) -> Outcome<()>,
    ) -> Outcome<Vec<Record>> {
        self.mailbox.routine.store(routine.in_process(), SeqCst);
        for (place, argument) in self.mailbox.arguments.iter().zip(arguments) {
            place.store(argument, SeqCst);
        }
        self.mailbox.start_log(mailbox_address(self.number));
        while let Some(breakpoint) = self.enter()? {
            on_breakpoint(&self.file, breakpoint)?;
        }
        let mut log = self.log();
        // That is the system call by which it has yielded.
        log.pop();
        Ok(log)
    }

    pub fn result(&self) -> u64 {
        self.mailbox.result.load(SeqCst)
    }

    /// Runs the kernel's routine at `address`, and returns its RAX.
    pub fn in_kernel(&mut self, address: u64, [rdi, rsi]: [u64; 2]) -> Outcome<u64> {
        self.run(Label::InKernel, [rdi, rsi, address])?;
        Ok(self.result())
    }
}

/// What KVM lets a guest have.
pub struct Features {
    cpuid: CpuId,
    pub pcid: bool,
    smep: bool,
    /// CET's tracking of indirect branches.
    pub ibt: bool,
}

fn open_kvm() -> Outcome<Kvm> {
    Kvm::new().map_err(|error| Stop::Unable(format!("/dev/kvm: {error}")))
}

impl Features {
    pub fn offered() -> Outcome<Self> {
        let cpuid = open_kvm()?.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?;
        let leaf = |function| {
            let mut leaves = cpuid.as_slice().iter().copied();
            (leaves.find(|leaf| leaf.function == function && leaf.index == 0)).unwrap_or_default()
        };
        Ok(Self {
            pcid: leaf(1).ecx & 1 << 17 != 0,
            smep: leaf(7).ebx & 1 << 7 != 0,
            ibt: leaf(7).edx & 1 << 20 != 0,
            cpuid,
        })
    }

    fn cr4(&self) -> u64 {
        CR4_PAE | if self.pcid { CR4_PCID } else { 0 } | if self.smep { CR4_SMEP } else { 0 }
    }
}

impl Machine {
    /// An unprotected VM, whose processes both wait for a routine.
    pub fn boot(features: &Features) -> Outcome<Self> {
        let file = open_kvm()?.create_vm()?;
        let vm = Vm::on_trial(file.as_raw_fd())?;
        // The module may be arming each new VM.
        vm.control().unprotect()?;

        let ram: &'static Ram = Box::leak(layout::new_ram());
        let region = kvm_userspace_memory_region {
            memory_size: size_of::<Ram>() as u64,
            userspace_addr: std::ptr::from_ref(ram).expose_provenance() as u64,
            ..Default::default()
        };
        #[allow(unsafe_code)]
        // SAFETY: the guest may write this memory at any time, for as long as the VM lasts. It is never freed, and all
        // that Rust reads of it is atomics.
        unsafe { file.set_user_memory_region(region) }?;
        file.create_irq_chip()?;

        Ok(Self {
            first: Vcpu::start(&file, ram, 0, features)?,
            second: Vcpu::start(&file, ram, 1, features)?,
            vm,
            file,
            ram,
        })
    }
}
