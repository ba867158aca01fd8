//! The structures and numbers of `/dev/louver`'s ioctls, copied from `kernel/louver/uapi.h`, which explains each field.
//! `tests/header.rs` has the C compiler check that the two agree. No structure holds a pointer.

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const API_VERSION: u32 = 7;

pub const WINDOW: u64 = 0xfee0_1000;
pub const CODE_PAGES: u64 = 11;
pub const PAE_BASE: u64 = 0xc000_0000;

pub const HOST_EPT: u32 = 1 << 0;
pub const HOST_TDP_MMU: u32 = 1 << 1;
pub const HOST_UNRESTRICTED_GUEST: u32 = 1 << 2;
pub const HOST_DESCRIPTOR_EXITS: u32 = 1 << 3;
pub const HOST_PLAIN_VMX: u32 = 1 << 4;
pub const HOST_VMFUNC: u32 = 1 << 5;
pub const HOST_EXECUTE_ONLY: u32 = 1 << 6;
pub const HOST_MBEC: u32 = 1 << 7;
pub const HOST_MDS: u32 = 1 << 8;
pub const HOST_TAA: u32 = 1 << 9;
pub const HOST_RFDS: u32 = 1 << 10;
pub const HOST_BHI: u32 = 1 << 11;
pub const HOST_STOPS_MDS: u32 = 1 << 12;
pub const HOST_STOPS_TAA: u32 = 1 << 13;
pub const HOST_STOPS_RFDS: u32 = 1 << 14;
pub const HOST_STOPS_BHI: u32 = 1 << 15;
pub const HOST_SMT: u32 = 1 << 16;
pub const HOST_L3_TRACKER: u32 = 1 << 17;
pub const HOST_SPECTRE_V2: u32 = 1 << 18;
pub const HOST_RRSBA: u32 = 1 << 19;
pub const HOST_SSB: u32 = 1 << 20;
pub const HOST_HAS_IBRS: u32 = 1 << 21;
pub const HOST_HAS_STIBP: u32 = 1 << 22;
pub const HOST_HAS_SSBD: u32 = 1 << 23;
pub const HOST_HAS_RRSBA_DIS: u32 = 1 << 24;
pub const HOST_HAS_BHI_DIS: u32 = 1 << 25;

pub const VCPU_SUPPORTED: u32 = 0;
pub const VCPU_OFFLINE: u32 = 1;
pub const VCPU_NESTED: u32 = 3;
pub const VCPU_LOW_KERNEL: u32 = 4;
pub const VCPU_UNTRACKED: u32 = 5;
pub const VCPU_CELL: u32 = 6;
pub const VCPU_NO_ROOM: u32 = 7;
pub const VCPU_IN_SMM: u32 = 8;

pub const VECTORS: usize = 256;
pub const MAX_EXITS: usize = 16;
pub const MAX_STEPS: usize = 16;

pub const EXIT_ENTRY: usize = 0;
pub const EXIT_RETURN: usize = 1;
pub const EXIT_EXECUTE: usize = 2;
pub const EXIT_WRITE: usize = 3;
pub const EXIT_READ: usize = 4;
pub const EXIT_ROOT: usize = 5;
pub const EXIT_DESCRIPTOR: usize = 6;
pub const EXIT_VMFUNC: usize = 7;
pub const EXIT_MSR: usize = 8;
pub const EXIT_CAUSES: usize = 16;

pub const TRACK_REFERENCE: u32 = 1;
pub const TRACK_CR3: u32 = 2;
pub const TRACK_TARGETS: u32 = 3;
pub const TRACK_ROOTS: u32 = 4;
pub const TRACK_L3: u32 = 5;

pub const MITIGATE_VERW: u32 = 1 << 0;
pub const MITIGATE_BHB: u32 = 1 << 1;
pub const MITIGATE_FENCE: u32 = 1 << 2;

pub const FORCE_IBRS: u32 = 1 << 0;
pub const FORCE_STIBP: u32 = 1 << 1;
pub const FORCE_SSBD: u32 = 1 << 2;
pub const FORCE_RRSBA_DIS: u32 = 1 << 6;
pub const FORCE_BHI_DIS: u32 = 1 << 10;

pub const PAGE_ABSENT: u8 = 0;
pub const PAGE_GUEST: u8 = 1;
pub const PAGE_OURS: u8 = 2;
pub const PAGE_ZERO: u8 = 3;
pub const MAX_PAGES: usize = 512;

pub const READ_RAM: u32 = 0;
pub const READ_USER_VIEW: u32 = 1;

pub const MAX_HOLD_MS: u32 = 30000;

pub const ATTEND_NOTHING: u32 = 0;
pub const ATTEND_ENFORCE: u32 = 1;
pub const ATTEND_HOLD: u32 = 2;
pub const ATTEND_UNTESTED: u32 = 3;

pub const HELD_UNTESTED: u32 = 2;

pub const MAX_ROOTS: usize = 256;

pub const EVENT_CREATED: u32 = 0;
pub const EVENT_PROTECTED: u32 = 1;
pub const EVENT_UNPROTECTED: u32 = 2;
pub const EVENT_STANDING_BY: u32 = 3;
pub const EVENT_GATES_PLACED: u32 = 4;
pub const EVENT_GATES_LIFTED: u32 = 5;
pub const EVENT_KERNEL_ENDED: u32 = 6;
pub const EVENT_REFERENCE_LOST: u32 = 7;
pub const EVENT_HELD: u32 = 8;
pub const EVENT_RELEASED: u32 = 9;
pub const EVENT_RETURN_UNFIT: u32 = 10;
pub const EVENT_FORCED_CHANGED: u32 = 11;
pub const MAX_EVENTS: usize = 64;
pub const MAX_TRAPS: usize = 128;

/// The argument of an ioctl. Its size is part of the request's number.
pub trait Request: FromBytes + IntoBytes {
    const NUMBER: u32;
}

const IN: u32 = 1 << 30;
const OUT: u32 = 1 << 31;

pub(crate) const fn number(direction: u32, index: u32, size: usize) -> u32 {
    direction | (size as u32) << 16 | 0xae << 8 | index
}

pub const UNPROTECT: u32 = number(0, 0xf3, 0);

macro_rules! structures {
    ($($name:ident $(($direction:expr, $index:expr))? { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub struct $name {
            $(pub $field: $type),*
        }

        $(impl Request for $name {
            const NUMBER: u32 = number($direction, $index, size_of::<Self>());
        })?
    )*};
}

structures! {
    Info (OUT, 0xf0) { version: u32, host: u32 }
    Bind (IN, 0xf1) { vm_fd: i32, reserved: u32 }
    Protect (IN | OUT, 0xf2) { tracker: u32, mitigations: u32, vcpu: u32, condition: u32 }
    Force (IN, 0xed) { bits: u32, drops_views: u32 }
    ExitPath { count: u32, reserved: u32, steps: [u64; MAX_STEPS] }
    Plan (IN, 0xf4) {
        base: u64,
        syscall: u64,
        sysenter: u64,
        handlers: [u64; VECTORS],
        exit_count: u32,
        vcpu: u32,
        exits: [ExitPath; MAX_EXITS],
    }
    Trial (IN | OUT, 0xfa) {
        plan: Plan,
        has_reference: u32,
        syscall_gate: u32,
        sysenter_gate: u32,
        reserved: u32,
        event_gates: [u8; VECTORS],
    }
    Status (OUT, 0xf5) {
        vcpus: u32,
        protected: u32,
        tracker: u32,
        hidden_tables: u32,
        executable_frames: u32,
        exit_gates: u32,
        mitigations: u32,
        standing_by: u32,
        kernel_changes: u32,
        required: u32,
        held: u32,
        ran_process: u32,
        calls: u32,
        forced: u16,
        sets_forced: u16,
        since: u64,
        exits: [u64; EXIT_CAUSES],
    }
    Range { base: u64, size: u64 }
    RootRegisters { cr3: u64, pdptes: [u64; 4] }
    VcpuState (IN | OUT, 0xf6) {
        vcpu: u32,
        condition: u32,
        levels: u32,
        has_views: u32,
        copies_root: u32,
        syscall_gates: u32,
        sysenter_gates: u32,
        event_gates: u32,
        uses_pebs: u32,
        has_cet: u32,
        has_smep: u32,
        forced_seen: u32,
        own_entry: u64,
        kernel_base: u64,
        root: RootRegisters,
        user_root: RootRegisters,
        lstar: u64,
        sysenter: u64,
        spec_ctrl: u64,
        idt: Range,
        gdt: Range,
        ldt: Range,
        tss: Range,
    }
    Pages (IN | OUT, 0xf7) { vcpu: u32, count: u32, gpa: u64, kinds: [u8; MAX_PAGES] }
    Read (IN | OUT, 0xf8) { vcpu: u32, source: u32, gpa: u64, data: [u8; 4096] }
    Hold (IN, 0xf9) { milliseconds: u32, reserved: u32 }
    Standby (IN, 0xfb) { kernel_changes: u32, reserved: u32 }
    Event { time: u64, kind: u32, number: u32 }
    Events (OUT, 0xfc) { count: u32, reserved: u32, events: [Event; MAX_EVENTS] }
    Trap { rip: u64, cause: u32, reserved: u32 }
    Traps (IN | OUT, 0xfd) { vcpu: u32, count: u32, traps: [Trap; MAX_TRAPS] }
    Placed (OUT, 0xfe) { plan: Plan, exit_gates: [u8; MAX_EXITS] }
    Attend (IN, 0xff) { required: u32, answered: u32, action: u32, kernel_changes: u32 }
    Code (IN | OUT, 0xef) { gpa: u64, frames: [u64; 8] }
    Roots (IN | OUT, 0xee) { gpa: u64, entry: u64, count: u32, levels: u16, slot: u16, roots: [u64; MAX_ROOTS] }
}
