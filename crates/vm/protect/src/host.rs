//! Whether this machine can protect VMs, and if not, what it lacks and how to get that.
//!
//! `check` reports the answer, and each command that opens a VM gets `/dev/louver` through the same checks. This
//! module also reads and sets the kernel module's parameters: `arm`, with which new VMs start protected, `force`,
//! with which they start with bits of IA32_SPEC_CTRL forced, and `untested`, with which they wait for the self-test.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use louver_ioctl::{Device, abi};

use crate::kernels::{self, Misfit};
use crate::mitigate::Needs;
use crate::trial::{self, Trial};
use crate::{Error, Result, flaws};

/// Why this machine cannot protect VMs.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Lack {
    #[error(
        "this processor offers no Intel VT-x with EPT; turn VT-x on in the firmware, or nested virtualisation for a VM, or use an Intel host (AMD processors are not open to Meltdown)"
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
    #[error(
        "the kernel has refused Louver's modules, so the stock ones are loaded; under Secure Boot, sign them and enrol their key (docs/install.md), or else see the kernel's log"
    )]
    Refused,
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
    #[error(
        "this host has failed its self-test: {0}; `louver vm self-test` runs it again, and docs/vm/self-test.md says what else to do"
    )]
    SelfTest(String),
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
const FORCE_PARAMETER: &str = "/sys/module/kvm_intel/parameters/force";
const FEATURES_PARAMETER: &str = "/sys/module/kvm_intel/parameters/host_features";
const UNTESTED_PARAMETER: &str = "/sys/module/kvm_intel/parameters/untested";
/// `packaging/load-stock` leaves this.
const REFUSAL_MARK: &str = "/run/louver/modules-refused";

pub(crate) const NO_VMFUNC: &str =
    "this processor cannot switch EPTs by VMFUNC, as Haswell and later can";

pub(crate) const DEAR_CROSSINGS: &str = "this host is itself a VM, so each system call and interrupt of a protected guest costs VM exits, even with gates";
pub(crate) const FASTER_WITHOUT_GATES: &str =
    "the self-test has found trap mode faster on this host, which is itself a VM";

/// A field of the first processor in `/proc/cpuinfo`.
pub(crate) fn field<'a>(cpuinfo: &'a str, name: &str) -> Option<&'a str> {
    let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
    fields
        .find(|(key, _)| key.trim() == name)
        .map(|(_, value)| value.trim())
}

fn has_flag(cpuinfo: &str, flag: &str) -> bool {
    field(cpuinfo, "flags").is_some_and(|all| all.split(' ').any(|it| it == flag))
}

/// Whether this host is itself a VM.
pub(crate) fn is_nested(cpuinfo: &str) -> bool {
    has_flag(cpuinfo, "hypervisor")
}

fn processor_lack(cpuinfo: &str) -> Option<Lack> {
    let has = |flag| has_flag(cpuinfo, flag);
    if !has("vmx") {
        Some(Lack::Vmx)
    } else {
        (!has("ept")).then_some(Lack::Ept)
    }
}

/// The first processor's part of `/proc/cpuinfo`. The whole is slow to make on a large host.
pub(crate) fn cpuinfo() -> String {
    let lines = File::open("/proc/cpuinfo").map(|file| BufReader::new(file).lines());
    let lines = lines.into_iter().flatten().map_while(io::Result::ok);
    Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\n")
}

/// The GNU build id of a loaded module.
pub(crate) fn build_id(module: &str) -> Option<String> {
    const NOTE_HEADER: usize = 16;
    let note = fs::read(format!("/sys/module/{module}/notes/.note.gnu.build-id")).ok()?;
    let id = note.get(NOTE_HEADER..)?;
    Some(id.iter().map(|byte| format!("{byte:02x}")).collect())
}

/// Whether the loaded KVM is Louver's.
pub fn has_module() -> bool {
    Path::new("/sys/class/misc/louver").exists()
}

fn why_no_device() -> Lack {
    processor_lack(&cpuinfo()).unwrap_or(if has_module() {
        Lack::DeviceNode
    } else if !Path::new("/sys/module/kvm_intel").exists() {
        Lack::Module
    } else if Path::new(REFUSAL_MARK).exists() {
        Lack::Refused
    } else {
        kernels::misfit(&kernels::running()).map_or(Lack::StockModules, Lack::Kernel)
    })
}

fn read_number(parameter: &str) -> Option<u32> {
    fs::read_to_string(parameter).ok()?.trim().parse().ok()
}

/// The flaws and the defences of the host's processor.
#[derive(Clone, Copy, Debug)]
pub struct Processor {
    /// As `abi::HOST_*` bits.
    pub bits: u32,
    pub is_open_to_meltdown: bool,
}

impl Processor {
    /// Any user may ask. Without Louver's modules only enhanced IBRS is known, which is enough to tell that a guest
    /// would gain by them.
    pub fn now() -> Self {
        let without_modules = || {
            let cpuinfo = cpuinfo();
            match has_flag(&cpuinfo, "vmx") && has_flag(&cpuinfo, "ibrs_enhanced") {
                true => abi::HOST_SPECTRE_V2 | abi::HOST_HAS_IBRS,
                false => 0,
            }
        };
        Self {
            bits: read_number(FEATURES_PARAMETER).unwrap_or_else(without_modules),
            is_open_to_meltdown: is_open_to_meltdown(),
        }
    }

    /// Whether it has any of these `abi::HOST_*` bits.
    pub fn has(self, bits: u32) -> bool {
        self.bits & bits != 0
    }
}

/// What a machine may have beyond what protection needs.
pub(crate) struct Features {
    pub gates: bool,
    pub mbec: bool,
    pub processor: Processor,
    /// These are read now, since the daemon's reader can open no file later.
    pub flaws: flaws::Files,
    pub is_nested: bool,
    /// Its self-test, if that has run.
    pub trial: Option<Trial>,
}

impl Features {
    pub fn of(info: abi::Info) -> Self {
        Self {
            gates: info.host & GATES_NEED == GATES_NEED,
            mbec: info.host & abi::HOST_MBEC != 0,
            processor: Processor {
                bits: info.host,
                is_open_to_meltdown: is_open_to_meltdown(),
            },
            flaws: flaws::Files::read(),
            is_nested: is_nested(&cpuinfo()),
            trial: Trial::kept(),
        }
    }

    /// A host that has failed its self-test cannot protect, though its VMs can still be examined and unprotected.
    pub fn failure(&self) -> Option<Lack> {
        let failed = self.trial.as_ref().filter(|trial| !trial.passed)?;
        Some(Lack::SelfTest(failed.problem.clone().unwrap_or_default()))
    }

    /// Only another hypervisor can make VMFUNC so dear, so elsewhere a timing that says so is a fluke.
    pub fn is_faster_without_gates(&self) -> bool {
        let timings = self.trial.as_ref().and_then(|trial| trial.timings);
        self.is_nested && timings.is_some_and(|timings| timings.favour_trap_mode())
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

/// Fails unless the processor and the modules could protect VMs, whatever the self-test has found. Returns whether
/// they could have gates.
pub fn has_all_it_needs() -> Result<bool> {
    Ok(open()?.1.gates)
}

/// Whether this machine can protect VMs now, as far as is known.
pub fn ready() -> Result<()> {
    open()?.1.failure().map_or(Ok(()), |lack| Err(lack.into()))
}

/// The host kernel's own verdict on its processor. Without one, the processor counts as open.
pub fn is_open_to_meltdown() -> bool {
    flaws::host_says(flaws::MELTDOWN_FILE).as_deref() != Some(flaws::NOT_AFFECTED)
}

/// Whether the module creates each VM with protection on. Any user may ask.
pub fn is_arming() -> bool {
    fs::read(ARM_PARAMETER).is_ok_and(|value| value.starts_with(b"Y"))
}

/// What the module creates each VM with. Any user may ask.
pub fn starts_with() -> Needs {
    Needs {
        views: is_arming(),
        forced: read_number(FORCE_PARAMETER).unwrap_or(0),
    }
}

/// Has the module hold each required guest from its start, unless this host has passed its self-test.
pub(crate) fn pass_on_verdict() -> io::Result<()> {
    // In this order, and only for a change, so that a pass which was read just before a failure does not undo that.
    let was_untested = fs::read(UNTESTED_PARAMETER)?.starts_with(b"Y");
    match (was_untested, trial::verdict() != Some(true)) {
        (false, true) => fs::write(UNTESTED_PARAMETER, "Y"),
        (true, false) => fs::write(UNTESTED_PARAMETER, "N"),
        _ => Ok(()),
    }
}

fn set_arming(on: bool) -> io::Result<()> {
    // The verdict goes first, but its failure is no reason to leave new VMs unarmed.
    let passed_on = if on { pass_on_verdict() } else { Ok(()) };
    fs::write(ARM_PARAMETER, if on { "Y" } else { "N" }).and(passed_on)
}

/// Has the module create each VM with just these.
pub fn start_with(needs: Needs) -> io::Result<()> {
    let forced = match starts_with().forced {
        bits if bits == needs.forced => Ok(()),
        _ => fs::write(FORCE_PARAMETER, needs.forced.to_string()),
    };
    set_arming(needs.views).and(forced)
}

/// The same, but keeps whatever it creates them with already.
pub fn start_with_at_least(needs: Needs) -> io::Result<()> {
    match needs.any() {
        true => start_with(starts_with() | needs),
        false => Ok(()),
    }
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
