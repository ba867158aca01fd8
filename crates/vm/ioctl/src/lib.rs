//! Safe wrappers for the ioctls of `/dev/louver`, the control device of Louver's KVM modules.
//!
//! A [`Device`] is opened, and then bound to one VM, which makes it a [`Control`]. Binding needs privilege, but the
//! bound descriptor can be passed to a process that has none. Read this file first, and `abi` for the structures. The
//! one `unsafe` block here is all the unsafe code of `louver vm`.

pub mod abi;

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use zerocopy::FromZeros;

use abi::Request;

pub const DEVICE: &str = "/dev/louver";

/// The control device, not yet bound to a VM.
pub struct Device(File);

impl Device {
    pub fn open() -> io::Result<Self> {
        File::options()
            .read(true)
            .write(true)
            .open(DEVICE)
            .map(Self)
    }

    pub fn info(&self) -> io::Result<abi::Info> {
        self.ask(|_| ())
    }

    /// Binds to the VM that the process `pid` holds as its descriptor `vm_fd`.
    pub fn bind(self, pid: i32, vm_fd: RawFd) -> io::Result<Control> {
        let pid = Pid::from_raw(pid).ok_or(io::ErrorKind::InvalidInput)?;
        let process = pidfd_open(pid, PidfdFlags::empty())?;
        let vm = pidfd_getfd(process, vm_fd, PidfdGetfdFlags::empty())?;
        self.ask(|bind: &mut abi::Bind| bind.vm_fd = vm.as_raw_fd())?;
        Ok(Control(self))
    }

    fn ask<T: Request>(&self, fill: impl FnOnce(&mut T)) -> io::Result<T> {
        let mut request = T::new_zeroed();
        fill(&mut request);
        self.ioctl(T::NUMBER, request.as_mut_bytes())?;
        Ok(request)
    }

    #[allow(unsafe_code)]
    fn ioctl(&self, number: u32, argument: &mut [u8]) -> io::Result<()> {
        assert_eq!((number >> 16) as usize & 0x3fff, argument.len());
        // SAFETY: the module copies in and out only as many bytes as `number` encodes, and the assertion above shows
        // that `argument`, which is borrowed mutably, has exactly that many. No request holds a pointer, so the module
        // reaches no other memory of ours.
        let result = unsafe { libc::ioctl(self.0.as_raw_fd(), number as _, argument.as_mut_ptr()) };
        if result < 0 {
            Err(io::Error::last_os_error())
        } else {
            Ok(())
        }
    }
}

/// The module answers ENXIO for an address with nothing at it, or after it.
fn unless_absent<T>(answer: io::Result<T>) -> io::Result<Option<T>> {
    match answer {
        Err(error) if error.raw_os_error() == Some(libc::ENXIO) => Ok(None),
        answer => answer.map(Some),
    }
}

/// The control device, bound to one VM.
pub struct Control(Device);

/// A binding can pass to a process that could not open the device itself.
impl From<Control> for OwnedFd {
    fn from(control: Control) -> Self {
        control.0.0.into()
    }
}

impl From<OwnedFd> for Control {
    fn from(bound: OwnedFd) -> Self {
        Self(Device(bound.into()))
    }
}

impl AsFd for Control {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_fd()
    }
}

/// The vCPU that kept a VM from being protected, and its `abi::VCPU_*` condition.
#[derive(Debug)]
pub struct Refusal {
    pub vcpu: u32,
    pub condition: u32,
}

impl Control {
    /// `tracker` is one of `abi::TRACK_*`, and `mitigations` any of `abi::MITIGATE_*`.
    pub fn protect(&self, tracker: u32, mitigations: u32) -> io::Result<Result<(), Refusal>> {
        let mut request = abi::Protect::new_zeroed();
        request.tracker = tracker;
        request.mitigations = mitigations;
        match self.0.ioctl(
            abi::Protect::NUMBER,
            zerocopy::IntoBytes::as_mut_bytes(&mut request),
        ) {
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Ok(Err(Refusal {
                vcpu: request.vcpu,
                condition: request.condition,
            })),
            result => result.map(Ok),
        }
    }

    pub fn unprotect(&self) -> io::Result<()> {
        self.0.ioctl(abi::UNPROTECT, &mut [])
    }

    /// Replaces the `abi::FORCE_*` bits that are forced, and leaves any views as they are.
    pub fn force(&self, bits: u32) -> io::Result<()> {
        self.0
            .ask(|force: &mut abi::Force| force.bits = bits)
            .map(drop)
    }

    /// The same, but all else that [`Self::unprotect`] would end is ended.
    pub fn force_alone(&self, bits: u32) -> io::Result<()> {
        let fill = |force: &mut abi::Force| (force.bits, force.drops_views) = (bits, 1);
        self.0.ask(fill).map(drop)
    }

    /// Fails with `StaleNetworkFileHandle` unless `kernel_changes` is still the status's.
    pub fn stand_by(&self, kernel_changes: u32) -> io::Result<()> {
        let fill = |standby: &mut abi::Standby| standby.kernel_changes = kernel_changes;
        self.0.ask(fill).map(drop)
    }

    /// From then on this binding polls as readable while the VM has calls that are not answered.
    pub fn attend(&self, attend: abi::Attend) -> io::Result<()> {
        self.0.ask(|request| *request = attend).map(drop)
    }

    pub fn info(&self) -> io::Result<abi::Info> {
        self.0.info()
    }

    pub fn events(&self) -> io::Result<Vec<abi::Event>> {
        let latest: abi::Events = self.0.ask(|_| ())?;
        Ok(latest.events[..latest.count as usize].to_vec())
    }

    pub fn traps(&self, vcpu: u32) -> io::Result<Vec<abi::Trap>> {
        let latest = self.0.ask(|traps: &mut abi::Traps| traps.vcpu = vcpu)?;
        Ok(latest.traps[..latest.count as usize].to_vec())
    }

    pub fn placed(&self) -> io::Result<abi::Placed> {
        self.0.ask(|_| ())
    }

    pub fn set_plan(&self, plan: &abi::Plan) -> io::Result<()> {
        self.0.ask(|request| *request = *plan).map(drop)
    }

    pub fn try_plan(&self, plan: &abi::Plan) -> io::Result<abi::Trial> {
        self.0.ask(|trial: &mut abi::Trial| trial.plan = *plan)
    }

    pub fn remove_gates(&self) -> io::Result<()> {
        self.set_plan(&abi::Plan::new_zeroed())
    }

    pub fn status(&self) -> io::Result<abi::Status> {
        self.0.ask(|_| ())
    }

    pub fn vcpu(&self, index: u32) -> io::Result<abi::VcpuState> {
        self.0.ask(|state: &mut abi::VcpuState| state.vcpu = index)
    }

    /// The `abi::PAGE_*` kinds of `count` pages from `gpa`, as user mode on `vcpu` finds them.
    pub fn page_kinds(&self, vcpu: u32, gpa: u64, count: usize) -> io::Result<Vec<u8>> {
        let mut kinds = Vec::with_capacity(count);
        while kinds.len() < count {
            let batch = abi::MAX_PAGES.min(count - kinds.len());
            let pages = self.0.ask(|pages: &mut abi::Pages| {
                pages.vcpu = vcpu;
                pages.count = batch as u32;
                pages.gpa = gpa + 4096 * kinds.len() as u64;
            })?;
            kinds.extend_from_slice(&pages.kinds[..batch]);
        }
        Ok(kinds)
    }

    pub fn read_ram(&self, gpa: u64) -> io::Result<Option<[u8; 4096]>> {
        self.read(abi::READ_RAM, 0, gpa)
    }

    pub fn read_user_view(&self, vcpu: u32, gpa: u64) -> io::Result<Option<[u8; 4096]>> {
        self.read(abi::READ_USER_VIEW, vcpu, gpa)
    }

    fn read(&self, source: u32, vcpu: u32, gpa: u64) -> io::Result<Option<[u8; 4096]>> {
        let fill = |read: &mut abi::Read| (read.source, read.vcpu, read.gpa) = (source, vcpu, gpa);
        Ok(unless_absent(self.0.ask(fill))?.map(|read| read.data))
    }

    /// The guest-physical addresses of the pages that the kernel view may run.
    pub fn code_frames(&self) -> io::Result<BTreeSet<u64>> {
        let (mut frames, mut next) = (BTreeSet::new(), 0);
        while let Some(code) = unless_absent(self.0.ask(|code: &mut abi::Code| code.gpa = next))? {
            let is_code = |index: &u64| code.frames[*index as usize / 64] >> (index % 64) & 1 != 0;
            frames.extend(
                (0..512)
                    .filter(is_code)
                    .map(|index| code.gpa + index * 4096),
            );
            next = code.gpa + 512 * 4096;
        }
        Ok(frames)
    }

    /// Some of the pages from `gpa` on that have `entry` at `slot`, as roots with so many `levels` do,
    /// and where to go on. None at the end of the guest's memory.
    pub fn find_roots(
        &self,
        gpa: u64,
        levels: u32,
        (slot, entry): (usize, u64),
    ) -> io::Result<Option<(Vec<u64>, u64)>> {
        let fill = |search: &mut abi::Roots| {
            (search.gpa, search.entry) = (gpa, entry);
            (search.levels, search.slot) = (levels as u16, slot as u16);
        };
        let found = unless_absent(self.0.ask(fill))?;
        Ok(found.map(|found| (found.roots[..found.count as usize].to_vec(), found.gpa)))
    }

    /// For `louver-fuzz` alone: any request of the device's type, well formed or not.
    #[cfg(feature = "internals")]
    #[doc(hidden)]
    pub fn raw(&self, direction: u32, index: u8, argument: &mut [u8]) -> io::Result<()> {
        let number = abi::number(direction << 30, index.into(), argument.len());
        self.0.ioctl(number, argument)
    }

    /// Runs `work` while no vCPU does. Fails with `TimedOut` if the guest ran on too soon.
    pub fn while_held<T>(&self, milliseconds: u32, work: impl FnOnce() -> T) -> io::Result<T> {
        self.0
            .ask(|hold: &mut abi::Hold| hold.milliseconds = milliseconds)?;
        let result = work();
        self.0.ask(|_: &mut abi::Hold| ())?;
        Ok(result)
    }
}
