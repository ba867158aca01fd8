//! [`Vm`], the handle that the rest of this crate works on: a VM's process, with `/dev/louver` bound to that VM.
//!
//! Opening one needs root. The daemon's sandboxed reader instead *adopts* a binding that the daemon has made for it.

use std::os::fd::RawFd;
use std::time::SystemTime;

use louver_discover::VmProcess;
use louver_ioctl::{Control, abi};
use zerocopy::FromZeros;

use crate::{Error, Result, discover, host};

pub struct Vm {
    pub process: VmProcess,
    /// Not known for an adopted VM, whose holder can open no file.
    pub(crate) started: Option<SystemTime>,
    pub(crate) control: Control,
    pub(crate) host: host::Features,
}

impl Vm {
    pub fn find(wanted: &str) -> Result<Self> {
        Self::open(discover::find(wanted)?)
    }

    pub fn open(process: VmProcess) -> Result<Self> {
        let (device, host) = host::open()?;
        let [vm_fd] = process.vm_fds[..] else {
            return Err(Error::SeveralVms(process.pid));
        };
        let control = device.bind(process.pid, vm_fd)?;
        Ok(Self {
            started: louver_discover::start_time(process.pid),
            process,
            control,
            host,
        })
    }

    /// The self-test's own VM, which this process holds as `vm_fd`. No earlier verdict keeps it from being protected.
    pub fn on_trial(vm_fd: RawFd) -> Result<Self> {
        let mut vm = Self::open(VmProcess {
            pid: std::process::id().cast_signed(),
            vm_fds: vec![vm_fd],
            ..VmProcess::default()
        })?;
        vm.host.trial = None;
        Ok(vm)
    }

    /// From a binding that a privileged process has passed on.
    pub fn adopt(process: VmProcess, control: Control) -> Result<Self> {
        let host = host::Features::of(control.info()?);
        Ok(Self {
            started: None,
            process,
            control,
            host,
        })
    }

    pub fn control(&self) -> &Control {
        &self.control
    }

    pub fn into_control(self) -> Control {
        self.control
    }

    /// Whether the module finds Linux's reference table, and has no reason to doubt it.
    pub(crate) fn has_reference(&self, vcpu: &abi::VcpuState) -> Result<bool> {
        let no_gates = abi::Plan {
            vcpu: vcpu.vcpu,
            ..FromZeros::new_zeroed()
        };
        Ok(self.control.try_plan(&no_gates)?.has_reference != 0)
    }

    pub(crate) fn vcpus(&self) -> Result<Vec<abi::VcpuState>> {
        let each = (0..self.control.status()?.vcpus).map(|index| self.control.vcpu(index));
        Ok(each.collect::<std::io::Result<_>>()?)
    }

    /// The vCPUs that run a kernel.
    pub(crate) fn online_vcpus(&self) -> Result<Vec<abi::VcpuState>> {
        Ok(self.vcpus()?.into_iter().filter(runs_kernel).collect())
    }
}

pub(crate) fn runs_kernel(vcpu: &abi::VcpuState) -> bool {
    !matches!(vcpu.condition, abi::VCPU_OFFLINE | abi::VCPU_IN_SMM)
}
