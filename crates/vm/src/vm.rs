//! A VM that has been found and opened.

use louver_control::{Control, abi};

use crate::discover::{self, VmProcess};
use crate::{Error, Result, host};

pub struct Vm {
    pub process: VmProcess,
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
            process,
            control,
            host,
        })
    }

    /// The vCPUs that run a kernel.
    pub(crate) fn online_vcpus(&self) -> Result<Vec<abi::VcpuState>> {
        let mut vcpus = Vec::new();
        for index in 0..self.control.status()?.vcpus {
            let state = self.control.vcpu(index)?;
            if state.condition != abi::VCPU_OFFLINE {
                vcpus.push(state);
            }
        }
        Ok(vcpus)
    }
}
