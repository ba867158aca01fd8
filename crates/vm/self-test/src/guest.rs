//! The code of the self-test's guest, which is assembled from `guest.s` into this program's constants, and the numbers
//! that both sides agree on. The host never runs that code.

use std::arch::global_asm;
use std::mem::offset_of;

use crate::layout::{CODE_SIZE, KERNEL_CODE, USER_CODE};
use crate::mailbox::{Mailbox, Record};

pub const YIELD_PORT: u16 = 0xf0;
pub const PANIC_PORT: u16 = 0xf1;

pub const DEVICE_VECTOR: u8 = 0x30;
pub const SOFTWARE_VECTOR: u8 = 0x80;
pub const TIMED_VECTOR: u8 = 0x81;

/// The kinds of a log's record that are no vector.
pub const SYSCALL: u64 = 256;
pub const SYSENTER: u64 = 257;
pub const RETURNED: u64 = 258;

// SAFETY: this only defines read-only data.
global_asm!(
    include_str!("guest.s"),
    KERNEL = const KERNEL_CODE.cast_signed(),
    USER = const USER_CODE,
    YIELD_PORT = const YIELD_PORT,
    PANIC_PORT = const PANIC_PORT,
    DEVICE_VECTOR = const DEVICE_VECTOR,
    SOFTWARE_VECTOR = const SOFTWARE_VECTOR,
    TIMED_VECTOR = const TIMED_VECTOR,
    SYSCALL = const SYSCALL,
    SYSENTER = const SYSENTER,
    RETURNED = const RETURNED,
    RECORD_WORDS = const size_of::<Record>() / 8,
    ROUTINE = const offset_of!(Mailbox, routine),
    ARGUMENTS = const offset_of!(Mailbox, arguments),
    RESULT = const offset_of!(Mailbox, result),
    IS_WAITING = const offset_of!(Mailbox, is_waiting),
    NMIS = const offset_of!(Mailbox, nmis),
    INTERRUPTS = const offset_of!(Mailbox, interrupts),
    STRAY = const offset_of!(Mailbox, stray),
    LOG_END = const offset_of!(Mailbox, log_end),
    options(att_syntax),
);

unsafe extern "C" {
    // SAFETY: guest.s pads its read-only section to `CODE_SIZE` bytes from this label.
    #[link_name = "louver_guest_start"]
    pub safe static CODE: [u8; CODE_SIZE];
}

/// Defines [`Label`], with a variant for each of these labels of `guest.s`.
macro_rules! labels {
    ($($variant:ident = $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Label {
            $($variant,)*
        }

        impl Label {
            /// From the start of [`CODE`].
            pub fn offset(self) -> u64 {
                let address = match self {
                    $(Self::$variant => {
                        unsafe extern "C" {
                            #[link_name = concat!("louver_guest_", $name)]
                            static LABEL: u8;
                        }
                        &raw const LABEL
                    })*
                };
                (address.addr() - CODE.as_ptr().addr()) as u64
            }
        }
    };
}

labels! {
    Boot = "boot",
    SyscallEntry = "syscall_entry",
    SysenterEntry = "sysenter_entry",
    DivideEntry = "divide_entry",
    DebugEntry = "debug_entry",
    NmiEntry = "nmi_entry",
    UndefinedEntry = "undefined_entry",
    ProtectionEntry = "protection_entry",
    PageFaultEntry = "page_fault_entry",
    DeviceEntry = "device_entry",
    SoftwareEntry = "software_entry",
    TimedEntry = "timed_entry",

    Store = "store",
    Load = "load",
    CopyPage = "copy_page",
    TrackBranches = "track_branches",
    UseSpecCtrl = "use_spec_ctrl",
    Shared = "shared",

    InKernel = "in_kernel",
    Probe = "probe",
    WaitAndProbe = "wait_and_probe",
    VmfuncAndProbe = "vmfunc_and_probe",
    TimeSyscalls = "time_syscalls",
    TimeInterrupts = "time_interrupts",

    SyscallSysretq = "syscall_sysretq",
    SyscallIretq = "syscall_iretq",
    SysenterSysretl = "sysenter_sysretl",
    SysenterSysexit = "sysenter_sysexit",
    Int = "int",
    IntIn32Bits = "int_in_32_bits",
    Divide = "divide",
    Undefined = "undefined",
    UndefinedVector = "undefined_vector",
    Privileged = "privileged",
    PageFault = "page_fault",
    SingleStep = "single_step",
    DeviceVector = "device_vector",
    OtherRoot = "other_root",
}

impl Label {
    pub fn in_kernel(self) -> u64 {
        KERNEL_CODE + self.offset()
    }

    pub fn in_process(self) -> u64 {
        USER_CODE + self.offset()
    }
}
