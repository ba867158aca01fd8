//! Whether this machine can protect VMs, and if not, what it lacks and how to get that.
//!
//! `louver check` prints the answer, and each command that opens a VM gets `/dev/louver` through the same checks. This
//! module also reads and sets the kernel module's `arm` parameter, with which new VMs start protected.

use std::fs;
use std::io;
use std::path::Path;

use louver_ioctl::{Device, abi};
use serde::Serialize;

use crate::kernels::{self, Misfit};
use crate::{Error, Result, flaws};

/// Why this machine cannot protect VMs.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Lack {
    #[error(
        "this processor offers no Intel VT-x with EPT; turn VT-x on in the firmware, or use an Intel host (AMD processors are not open to Meltdown)"
    )]
    Vmx,
    #[error("this processor has no EPT; move the guest to a Haswell or later host")]
    Ept,
    #[error("kvm_intel is not loaded; run `modprobe kvm_intel`")]
    Module,
    #[error(
        "the loaded KVM modules are the stock ones, without Louver; stop or migrate the VMs, and load Louver's (docs/install.md)"
    )]
    StockModules,
    #[error(transparent)]
    Kernel(Misfit),
    #[error(
        "Louver's modules are loaded, but /dev/louver is missing; mount devtmpfs, or pass the device to this container"
    )]
    DeviceNode,
    #[error("the modules speak version {0} of Louver's interface, and this louver {ours}; install both from one release, and reload the modules (docs/install.md)", ours = abi::API_VERSION)]
    Version(u32),
    #[error("KVM runs without EPT; reload kvm_intel with ept=1")]
    EptOff,
    #[error("KVM runs without its TDP MMU; reload kvm with tdp_mmu=1")]
    TdpMmu,
    #[error(
        "KVM lacks unrestricted guests or descriptor-table exits; use a Haswell or later host, with unrestricted_guest=1"
    )]
    VmxControls,
    #[error(
        "KVM runs under Hyper-V, without virtual NMIs or the monitor trap flag, or with allow_smaller_maxphyaddr; reload kvm_intel with its defaults, on bare metal"
    )]
    UnusualVmx,
}

const NEEDS: [(u32, Lack); 5] = [
    (abi::HOST_EPT, Lack::EptOff),
    (abi::HOST_TDP_MMU, Lack::TdpMmu),
    (abi::HOST_UNRESTRICTED_GUEST, Lack::VmxControls),
    (abi::HOST_DESCRIPTOR_EXITS, Lack::VmxControls),
    (abi::HOST_PLAIN_VMX, Lack::UnusualVmx),
];
const GATES_NEED: u32 = abi::HOST_VMFUNC | abi::HOST_EXECUTE_ONLY;

const ARM_PARAMETER: &str = "/sys/module/kvm_intel/parameters/arm";

pub(crate) const NO_VMFUNC: &str =
    "this processor cannot switch EPTs by VMFUNC, as Haswell and later can";

/// A field of the first processor in `/proc/cpuinfo`.
pub(crate) fn field<'a>(cpuinfo: &'a str, name: &str) -> Option<&'a str> {
    let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
    fields
        .find(|(key, _)| key.trim() == name)
        .map(|(_, value)| value.trim())
}

fn processor_lack(cpuinfo: &str) -> Option<Lack> {
    let has = |flag| field(cpuinfo, "flags").is_some_and(|all| all.split(' ').any(|f| f == flag));
    if !has("vmx") {
        Some(Lack::Vmx)
    } else {
        (!has("ept")).then_some(Lack::Ept)
    }
}

pub(crate) fn cpuinfo() -> String {
    fs::read_to_string("/proc/cpuinfo").unwrap_or_default()
}

/// Whether the loaded KVM is Louver's.
pub fn has_module() -> bool {
    Path::new("/sys/class/misc/louver").exists()
}

fn why_no_device() -> Lack {
    processor_lack(&cpuinfo()).unwrap_or(if has_module() {
        Lack::DeviceNode
    } else if Path::new("/sys/module/kvm_intel").exists() {
        kernels::misfit(&kernels::running()).map_or(Lack::StockModules, Lack::Kernel)
    } else {
        Lack::Module
    })
}

/// What a machine may have beyond what protection needs.
pub(crate) struct Features {
    pub gates: bool,
    pub mbec: bool,
    pub is_open_to_meltdown: bool,
    /// All its `abi::HOST_*` bits.
    pub bits: u32,
}

impl Features {
    pub fn of(info: abi::Info) -> Self {
        Self {
            gates: info.host & GATES_NEED == GATES_NEED,
            mbec: info.host & abi::HOST_MBEC != 0,
            is_open_to_meltdown: is_open_to_meltdown(),
            bits: info.host,
        }
    }
}

/// The control device of a machine that can protect VMs.
pub(crate) fn open() -> Result<(Device, Features)> {
    let device = Device::open().map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => Error::Host(why_no_device()),
        _ => error.into(),
    })?;
    let info = device.info()?;
    if info.version != abi::API_VERSION {
        return Err(Lack::Version(info.version).into());
    }
    if let Some((_, lack)) = NEEDS
        .into_iter()
        .find(|(feature, _)| info.host & feature == 0)
    {
        return Err(processor_lack(&cpuinfo()).unwrap_or(lack).into());
    }
    Ok((device, Features::of(info)))
}

/// Whether this machine can protect VMs now.
pub fn ready() -> Result<()> {
    open().map(drop)
}

/// The host kernel's own verdict on its processor. Without one, the processor counts as open.
pub fn is_open_to_meltdown() -> bool {
    flaws::host_says(flaws::MELTDOWN_FILE).as_deref() != Some(flaws::NOT_AFFECTED)
}

/// Whether the module creates each VM with protection on. Any user may ask.
pub fn is_arming() -> bool {
    fs::read(ARM_PARAMETER).is_ok_and(|value| value.starts_with(b"Y"))
}

pub fn set_arming(on: bool) -> io::Result<()> {
    fs::write(ARM_PARAMETER, if on { "Y" } else { "N" })
}

#[derive(Debug, Serialize)]
pub struct Check {
    pub processor: String,
    /// The host kernel's own verdict on its processor.
    pub meltdown: String,
    pub vm: VmSupport,
}

#[derive(Debug, Serialize)]
pub struct VmSupport {
    pub supported: bool,
    pub gates: bool,
    /// Whether new VMs start with protection on.
    pub arming: bool,
    /// What is missing, and how to get it.
    pub problem: Option<String>,
}

/// Fails only if the answer cannot be had, as without privilege.
pub fn check() -> Result<Check> {
    let vm = match open() {
        Ok((_, Features { gates, .. })) => VmSupport {
            supported: true,
            gates,
            arming: is_arming(),
            problem: (!gates).then(|| format!("only trap mode works: {NO_VMFUNC}")),
        },
        Err(Error::Host(lack)) => VmSupport {
            supported: false,
            gates: false,
            arming: is_arming(),
            problem: Some(lack.to_string()),
        },
        Err(error) => return Err(error),
    };
    Ok(Check {
        processor: field(&cpuinfo(), "model name")
            .unwrap_or("unknown")
            .to_owned(),
        meltdown: flaws::host_says(flaws::MELTDOWN_FILE).unwrap_or_else(|| "unknown".into()),
        vm,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_what_the_processor_lacks() {
        assert_eq!(processor_lack("flags\t\t: fpu svm npt\n"), Some(Lack::Vmx));
        assert_eq!(
            processor_lack("flags\t\t: fpu vmx ept_ad\nvmx flags\t: vnmi"),
            Some(Lack::Ept)
        );
        assert_eq!(processor_lack("flags\t\t: fpu vmx ept\n"), None);
    }
}
