//! `louver vm status`: a VM's state, mode, gates and counts of exits.
//!
//! The kernel module's flags alone do not give the [`State`]. A guest with protection on may be in a condition that it
//! does not cover, and one with protection off may run its own KPTI. So this also looks at the guest (`survey`), and
//! pauses it only where a look at a running one could mislead.

use std::time::{Duration, UNIX_EPOCH};

use louver_discover::VmProcess;
use louver_ioctl::abi;
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use crate::flaws::{Judged, judge_flaws};
use crate::mitigate::{Guest, Report, Selection};
use crate::survey::{HOLD_MS, Survey, glance, survey};
use crate::{Obstacle, Result, Vm, host};

const STANDING_BY: &str = "it is on standby: protection comes on at any sign of another kernel";
const NO_VIEWS: &str = "one of its processes would have run without isolation";
pub(crate) const OPEN_TO_MELTDOWN: &str = "without views it stays open to Meltdown";
const UNTRIED: &str = "it waits for this host to pass its self-test";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum State {
    Protected,
    Unprotected,
    /// Protection is on, and waits for a kernel to boot.
    Armed,
    /// Protection is off, and the guest runs its own KPTI.
    GuestKpti,
    /// The guest is not isolated, and need not be: this processor is not open to Meltdown.
    NotAffected,
    /// The guest requires protection and cannot have it, so its processes do not run.
    Held,
    /// Protection is on, but the guest is in a state that it does not cover.
    Exposed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum Mode {
    Gates,
    Trap,
    /// No views, but forced bits of IA32_SPEC_CTRL.
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case", const_into_str)]
pub enum Tracking {
    Reference,
    Roots,
    Cr3,
    Cr3Targets,
    L3,
}

impl State {
    /// Whether the guest can run, and Meltdown gets none of its processes anything.
    pub fn is_safe(self) -> bool {
        !matches!(self, Self::Unprotected | Self::Exposed | Self::Held)
    }

    /// That of a VM which Louver neither protects nor can examine.
    pub fn untouched() -> Self {
        if crate::host::is_open_to_meltdown() {
            Self::Unprotected
        } else {
            Self::NotAffected
        }
    }
}

impl Tracking {
    pub(crate) fn number(self) -> u32 {
        match self {
            Self::Reference => abi::TRACK_REFERENCE,
            Self::Roots => abi::TRACK_ROOTS,
            Self::Cr3 => abi::TRACK_CR3,
            Self::Cr3Targets => abi::TRACK_TARGETS,
            Self::L3 => abi::TRACK_L3,
        }
    }

    fn of(number: u32) -> Option<Self> {
        let all = [
            Self::Reference,
            Self::Roots,
            Self::Cr3,
            Self::Cr3Targets,
            Self::L3,
        ];
        all.into_iter().find(|tracking| tracking.number() == number)
    }
}

/// The entry gates are those that every running vCPU has.
#[derive(Debug, Default, Serialize)]
pub struct Gates {
    pub syscall: bool,
    pub sysenter: bool,
    pub vectors: u32,
    pub returns: u32,
}

/// VM exits that Louver has caused over the VM's life.
#[derive(Debug, Serialize)]
pub struct Exits {
    pub total: u64,
    pub entry: u64,
    pub r#return: u64,
    pub execute: u64,
    pub write: u64,
    pub read: u64,
    pub cr3: u64,
    pub descriptor: u64,
    pub vmfunc: u64,
    pub msr: u64,
}

#[derive(Debug, Serialize)]
pub struct Status {
    #[serde(flatten)]
    pub process: VmProcess,
    pub state: State,
    pub mode: Option<Mode>,
    /// Protection is off, but comes on at any sign of another kernel.
    pub standby: bool,
    /// When protection, standby, a hold or the forced bits last changed, or else when the VM started.
    pub since: Option<String>,
    /// Why the VM is exposed or held, or has no gates.
    pub reason: Option<String>,
    #[serde(skip)]
    pub obstacle: Option<Obstacle>,
    pub warnings: Vec<&'static str>,
    pub tracking: Option<Tracking>,
    pub mbec: bool,
    pub gates: Gates,
    pub mitigations: Vec<Report>,
    pub flaws: Vec<Judged>,
    pub hidden_tables: u32,
    pub executable_pages: u32,
    pub exits: Exits,
}

/// The names of the `abi::EXIT_*` causes, in their order.
pub const CAUSES: [&str; 9] = [
    "entry",
    "return",
    "execute",
    "write",
    "read",
    "cr3",
    "descriptor",
    "vmfunc",
    "msr",
];

fn exits(counts: &[u64; abi::EXIT_CAUSES]) -> Exits {
    Exits {
        total: counts.iter().sum(),
        entry: counts[abi::EXIT_ENTRY],
        r#return: counts[abi::EXIT_RETURN],
        execute: counts[abi::EXIT_EXECUTE],
        write: counts[abi::EXIT_WRITE],
        read: counts[abi::EXIT_READ],
        cr3: counts[abi::EXIT_ROOT],
        descriptor: counts[abi::EXIT_DESCRIPTOR],
        vmfunc: counts[abi::EXIT_VMFUNC],
        msr: counts[abi::EXIT_MSR],
    }
}

/// What an operator should know before relying on the protection.
pub(crate) fn warnings(
    vm: &Vm,
    vcpus: &[abi::VcpuState],
    has_reference: bool,
    tracking: Option<Tracking>,
    mitigations: &[Report],
) -> Vec<&'static str> {
    let mut warnings = Vec::new();
    let needs_views = |it: &Report| it.applied && it.name.needs_views();
    if !vm.host.processor.is_open_to_meltdown && !mitigations.iter().any(needs_views) {
        warnings.push("this processor is not open to Meltdown, so isolation only slows the guest; `--mode none` gives the same mitigations without it");
    }
    if vm.host.is_nested {
        warnings.push(host::DEAR_CROSSINGS);
    }
    if vcpus.iter().any(|vcpu| vcpu.uses_pebs != 0) {
        warnings.push("it has turned PEBS on, which gives no samples while it is protected");
    }
    if vcpus.iter().any(|vcpu| vcpu.has_cet != 0) {
        warnings.push("it has turned CET on, and such a guest is untested");
    }
    if vcpus.iter().any(|vcpu| vcpu.levels != 4) {
        warnings.push("of 32-bit and five-level kernels, all but Linux and GNU Mach are untested");
    } else if vcpus.first().is_some_and(|vcpu| vcpu.copies_root != 0) {
        warnings.push(
            "its root page table is like those of Windows and the BSDs, and these are untested",
        );
    } else if !vcpus.is_empty() && !has_reference {
        warnings.push("its kernel is not recognised as Linux, and such a guest is untested");
    }
    if tracking == Some(Tracking::L3) {
        warnings.push("the l3 tracker is for comparison only: it can miss a new kernel page table");
    }
    warnings
}

/// A guest is paused only if a glance could mislead.
fn look<'a>(vm: &'a Vm, raw: &abi::Status) -> Result<Survey<'a>> {
    let is_off = raw.protected == 0 && raw.held == 0;
    if is_off && !vm.host.processor.is_open_to_meltdown {
        // The state then rests on nothing in the guest's memory.
        return glance(vm);
    } else if is_off {
        // Its own KPTI shows on any root, but only while no process's end can free that.
        let seen = vm.control.while_held(HOLD_MS, || glance(vm))??;
        if !seen.is_in_passing || !seen.vcpus.is_empty() {
            return Ok(seen);
        }
    } else {
        let seen = glance(vm)?;
        if seen.obstacle.is_none() && !seen.is_in_passing {
            return Ok(seen);
        }
    }
    survey(vm)
}

fn state_of(vm: &Vm, raw: &abi::Status, seen: &Survey) -> Result<State> {
    let is_on = raw.protected != 0;
    let is_sound = is_on && vm.host.failure().is_none();
    let has_views = seen.vcpus.iter().all(|vcpu| vcpu.has_views != 0);
    // The module lets such a kernel run on, but holds the guest at its next process.
    let awaits_hold = matches!(
        seen.obstacle,
        Some(Obstacle::LowKernel(_) | Obstacle::NoRoom)
    ) && !has_views;

    Ok(
        if raw.held != 0 || (is_on && raw.required != 0 && awaits_hold) {
            State::Held
        } else if is_sound && seen.vcpus.is_empty() {
            State::Armed
        } else if is_sound && has_views && seen.obstacle.is_none() {
            State::Protected
        } else if !vm.host.processor.is_open_to_meltdown {
            State::NotAffected
        } else if is_on {
            State::Exposed
        } else if seen.has_own_kpti()? {
            State::GuestKpti
        } else {
            State::Unprotected
        },
    )
}

fn since(vm: &Vm, raw: &abi::Status) -> Option<String> {
    let time = match raw.since {
        0 => vm.started?,
        nanoseconds => UNIX_EPOCH + Duration::from_nanos(nanoseconds),
    };
    Some(humantime::format_rfc3339_seconds(time).to_string())
}

pub fn status(vm: &Vm) -> Result<Status> {
    status_knowing(vm, Selection::default())
}

impl Mode {
    pub fn of(raw: &abi::Status) -> Option<Self> {
        match raw.protected {
            0 => (raw.forced != 0).then_some(Self::None),
            _ if raw.exit_gates > 0 => Some(Self::Gates),
            _ => Some(Self::Trap),
        }
    }
}

/// `chosen` is from a `protect`, which knows what was asked for, and what the guest has itself.
pub(crate) fn status_knowing(vm: &Vm, chosen: Selection) -> Result<Status> {
    let seen = look(vm, &vm.control.status()?)?;
    // The look has had each vCPU catch up, as with a state that was loaded while it was paused.
    let raw = vm.control.status()?;
    let state = state_of(vm, &raw, &seen)?;
    let is_on = raw.protected != 0;
    let obstacle = seen.obstacle.filter(|_| is_on || state == State::Held);
    let guest = Guest {
        is_exposed: is_on && !matches!(state, State::Protected | State::Armed),
        is_on_failed_host: vm.host.failure().is_some(),
        ..Guest::of(&seen.vcpus, &raw, chosen.guest.own)
    };
    let mitigations = chosen.as_in(&raw, guest).report(vm.host.processor);
    let vcpus = if is_on { seen.vcpus } else { Vec::new() };
    let tracking = Tracking::of(raw.tracker);
    let has_reference = tracking == Some(Tracking::Reference)
        || vcpus
            .first()
            .map_or(Ok(false), |vcpu| vm.has_reference(vcpu))?;

    Ok(Status {
        process: vm.process.clone(),
        state,
        mode: Mode::of(&raw).filter(|_| state != State::Held),
        standby: raw.standing_by != 0,
        since: since(vm, &raw),
        reason: match (&obstacle, vm.host.failure()) {
            (Some(obstacle), _) => Some(obstacle.to_string()),
            (None, Some(failure)) if !state.is_safe() => Some(failure.to_string()),
            _ if raw.held == abi::HELD_UNTESTED => Some(UNTRIED.to_owned()),
            _ if state == State::Held => Some(NO_VIEWS.to_owned()),
            _ => (raw.standing_by != 0).then(|| STANDING_BY.to_owned()),
        },
        warnings: match state {
            State::Protected | State::Armed | State::Exposed => {
                warnings(vm, &vcpus, has_reference, tracking, &mitigations)
            }
            State::Unprotected if raw.forced != 0 => vec![OPEN_TO_MELTDOWN],
            _ => Vec::new(),
        },
        obstacle,
        tracking,
        mbec: is_on && vm.host.mbec,
        gates: Gates {
            syscall: vcpus.iter().map(|vcpu| vcpu.syscall_gates).min() == Some(1),
            sysenter: vcpus.iter().map(|vcpu| vcpu.sysenter_gates).min() == Some(1),
            vectors: vcpus.iter().map(|vcpu| vcpu.event_gates).min().unwrap_or(0),
            returns: raw.exit_gates,
        },
        flaws: judge_flaws(&vm.host.flaws, state, &mitigations),
        mitigations,
        hidden_tables: raw.hidden_tables,
        executable_pages: raw.executable_frames,
        exits: exits(&raw.exits),
    })
}
