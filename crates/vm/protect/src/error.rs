//! The errors of `louver vm`, and the [`Obstacle`]s: states of a guest in which Louver cannot isolate it. Each message
//! is one line for the operator, with the cause and the remedy.

use std::io;

use louver_ioctl::abi;
use rustix::io::Errno;

use crate::host::Lack;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no running VM has the name or UUID {0:?}; `louver vm list` shows them")]
    NoSuchVm(String),
    #[error("no process has the id {0}, and no VM that name; `louver vm list` shows the VMs")]
    NoSuchProcess(i32),
    #[error("process {0} is not a KVM virtual machine; `louver vm list` shows those that are")]
    NotAVm(i32),
    #[error(
        "{name:?} is ambiguous: it fits the VMs of processes {pids:?}; name one by its process id or UUID"
    )]
    Ambiguous { name: String, pids: Vec<i32> },
    #[error(
        "process {0} holds several VMs, which Louver cannot tell apart; give each its own process"
    )]
    SeveralVms(i32),
    #[error(
        "permission denied: controlling VMs needs CAP_SYS_ADMIN and CAP_SYS_PTRACE; run louver as root"
    )]
    Privilege,
    #[error(transparent)]
    Host(#[from] Lack),
    #[error("cannot isolate this guest: {0}")]
    Guest(#[from] Obstacle),
    #[error("cannot audit this guest: {0}")]
    Unauditable(Obstacle),
    #[error("cannot place gates: {0}; `--mode trap` isolates the guest without them, slowly")]
    NoGates(String),
    #[error(
        "the l3 tracker can miss a kernel page table, so only the benchmark's modules have it; use the default tracker"
    )]
    NoL3Tracker,
    #[error("{0} runs at each crossing, which needs views; leave it or `--mode none` out")]
    NeedsViews(&'static str),
    #[error(
        "`--mode none` would force no bit, since `--mitigate` has none that this processor has; `louver check` lists those, if there are any, and `unprotect` turns all off"
    )]
    NothingToForce,
    #[error(
        "it is a TDX guest, whose memory no hypervisor can reach; use the guest's own defences"
    )]
    Tdx,
    #[error("the VM has ended; `louver vm list` shows those that run")]
    Gone,
    #[error("the VM did not answer in time; try again once the host is less busy")]
    Unresponsive,
    #[error(
        "the guest has more than {0} page tables in use, too many to audit; try again when it runs a smaller process"
    )]
    TooLarge(usize),
    #[error("the kernel refused: {0}; see the host's kernel log")]
    Io(io::Error),
}

impl Error {
    /// Whether the machine or the guest is the cause, so that trying again will not help.
    pub fn is_unsupported(&self) -> bool {
        matches!(
            self,
            Self::Host(_)
                | Self::Guest(_)
                | Self::Unauditable(_)
                | Self::NoGates(_)
                | Self::NoL3Tracker
                | Self::NeedsViews(_)
                | Self::NothingToForce
                | Self::Tdx
        )
    }

    /// Whether a VM that cannot be opened for this reason is sure to be unprotected.
    pub fn means_unprotected(&self) -> bool {
        match self {
            // Louver's modules are loaded, so the state is unknown.
            Self::Host(Lack::Version(_) | Lack::DeviceNode) => false,
            Self::Host(_) | Self::SeveralVms(_) | Self::Tdx => true,
            _ => false,
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match Errno::from_io_error(&error) {
            Some(Errno::SRCH) => Self::Gone,
            Some(Errno::MEDIUMTYPE) => Self::Tdx,
            _ if error.kind() == io::ErrorKind::PermissionDenied => Self::Privilege,
            _ if error.kind() == io::ErrorKind::TimedOut => Self::Unresponsive,
            _ => Self::Io(error),
        }
    }
}

/// A state of the guest in which Louver does not isolate it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Obstacle {
    #[error("its kernel has not booted yet; try again once it has")]
    Booting,
    #[error(
        "it stays in its firmware, or on tables of its kernel's own; try again while it runs a process"
    )]
    NoProcess,
    #[error(
        "it has memory between 0xfee01000 and 0xfef00000, which a PC keeps for interrupts and Louver needs; move that memory"
    )]
    NoRoom,
    #[error(
        "vCPU {0} runs VMs of its own; stop them, or turn on the guest's own KPTI, or do without isolation by `--mode none`"
    )]
    Nested(u32),
    #[error(
        "vCPU {0} runs a kernel outside the upper half of the address space; use the guest's own Meltdown patch"
    )]
    LowKernel(u32),
    #[error(
        "vCPU {0} has a kernel page table that the l3 tracker missed; protect it again with the default tracker"
    )]
    Untracked(u32),
    #[error("it is a cell of `louver lib`, with views of its own and no kernel to protect")]
    Cell,
    #[error(
        "its kernel maps supervisor memory at {0:#x}, among user addresses; use the guest's own Meltdown patch"
    )]
    LowSupervisorPage(u64),
    #[error(
        "it runs a 32-bit KPTI of its own, whose tables Louver does not know; see the guest's own report"
    )]
    PaeKpti,
    #[error(
        "vCPU {0} is in a state that this louver does not know; install the one that matches the modules"
    )]
    Unknown(u32),
}

impl Obstacle {
    /// The obstacle, if any, that an `abi::VCPU_*` condition is.
    pub(crate) fn of(vcpu: u32, condition: u32) -> Option<Self> {
        Some(match condition {
            abi::VCPU_SUPPORTED | abi::VCPU_OFFLINE | abi::VCPU_IN_SMM => return None,
            abi::VCPU_NO_ROOM => Self::NoRoom,
            abi::VCPU_NESTED => Self::Nested(vcpu),
            abi::VCPU_LOW_KERNEL => Self::LowKernel(vcpu),
            abi::VCPU_UNTRACKED => Self::Untracked(vcpu),
            abi::VCPU_CELL => Self::Cell,
            _ => Self::Unknown(vcpu),
        })
    }
}
