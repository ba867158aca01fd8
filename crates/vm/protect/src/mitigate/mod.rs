//! Chooses the mitigations beyond Meltdown that Louver runs at each crossing between a guest's user mode and its
//! kernel: VERW, the sequence that clears the branch history, and a fence.
//!
//! By default a guest gets those that the processor needs and that it lacks itself (`own`). The need is judged from the
//! host's view of the processor, never from the guest's CPUID. This module also reports how far each mitigation covers
//! its flaws. The kernel module runs them.

mod own;
#[cfg(test)]
mod tests;

use std::str::FromStr;

use louver_ioctl::abi;
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

pub(crate) use own::guests_own;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum Mitigation {
    /// Clears the processor's buffers on the way to user mode.
    Verw,
    /// Clears the branch history on the way to the kernel.
    Bhb,
    /// Ends speculation on the way to the kernel.
    Fence,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Choice {
    /// What the processor needs and the guest lacks. A guest with its own KPTI is left alone.
    #[default]
    Unstated,
    /// The same, but for such a guest too.
    Auto,
    Only(Vec<Mitigation>),
}

impl FromStr for Choice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let all = Mitigation::ALL;
        let one = |name: &str| {
            (all.into_iter().find(|it| it.into_str() == name.trim()))
                .ok_or("give any of verw, bhb and fence, with commas between, or else none or auto")
        };
        match text.to_ascii_lowercase().trim() {
            "none" => Ok(Self::Only(Vec::new())),
            "auto" => Ok(Self::Auto),
            list => {
                let named: Vec<_> = list.split(',').map(one).collect::<Result<_, _>>()?;
                Ok(Self::Only(
                    all.into_iter().filter(|it| named.contains(it)).collect(),
                ))
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cover {
    Full,
    Partial,
    None,
}

/// A mitigation that is applied, or that the processor needs.
#[derive(Debug, Serialize)]
pub struct Report {
    pub name: Mitigation,
    pub applied: bool,
    /// The flaws of this processor that it is for.
    pub against: Vec<&'static str>,
    /// How far Louver covers those.
    pub cover: Cover,
    /// Why the cover is not full.
    pub note: Option<&'static str>,
}

struct Flaw {
    name: &'static str,
    remedy: Mitigation,
    open: u32,
    stopped: u32,
}

const fn flaw(name: &'static str, remedy: Mitigation, open: u32, stopped: u32) -> Flaw {
    Flaw {
        name,
        remedy,
        open,
        stopped,
    }
}

const FLAWS: [Flaw; 4] = [
    flaw("MDS", Mitigation::Verw, abi::HOST_MDS, abi::HOST_STOPS_MDS),
    flaw("TAA", Mitigation::Verw, abi::HOST_TAA, abi::HOST_STOPS_TAA),
    flaw(
        "RFDS",
        Mitigation::Verw,
        abi::HOST_RFDS,
        abi::HOST_STOPS_RFDS,
    ),
    flaw("BHI", Mitigation::Bhb, abi::HOST_BHI, abi::HOST_STOPS_BHI),
];

impl Mitigation {
    pub const ALL: [Self; 3] = [Self::Verw, Self::Bhb, Self::Fence];

    fn bit(self) -> u32 {
        match self {
            Self::Verw => abi::MITIGATE_VERW,
            Self::Bhb => abi::MITIGATE_BHB,
            Self::Fence => abi::MITIGATE_FENCE,
        }
    }

    fn flaws(self, host: u32) -> impl Iterator<Item = &'static Flaw> {
        FLAWS
            .iter()
            .filter(move |flaw| flaw.remedy == self && host & flaw.open != 0)
    }

    fn helps(self, host: u32) -> bool {
        self.flaws(host).any(|flaw| host & flaw.stopped != 0)
    }

    fn cover(self, host: u32, selection: Selection) -> (Cover, &'static str) {
        let applied = selection.applied & self.bit() != 0;
        let is_own = selection.guest.own & self.bit() != 0;
        let stops_all = self.flaws(host).all(|flaw| host & flaw.stopped != 0);
        match self {
            Self::Fence => (
                Cover::None,
                "Intel's guidance names no flaw that it stops alone",
            ),
            _ if self.flaws(host).next().is_none() => {
                (Cover::None, "this processor does not need it")
            }
            Self::Verw if !self.helps(host) => (
                Cover::None,
                "VERW clears nothing with this microcode; update the host's",
            ),
            Self::Bhb if !self.helps(host) => (
                Cover::None,
                "this processor keeps more history than the sequence clears; the guest must set BHI_DIS_S",
            ),
            _ if !applied && is_own => (Cover::None, "the guest has its own"),
            Self::Bhb if selection.guest.lacks_ibrs => (
                Cover::None,
                "the guest does not use IBRS, without which the sequence stops nothing",
            ),
            _ if !applied => (
                Cover::None,
                "unless the guest has its own, add it with `--mitigate`",
            ),
            _ if selection.guest.is_exposed => (Cover::None, "the guest is exposed"),
            Self::Bhb => (Cover::Partial, "a process can skip a gate by VMFUNC"),
            _ if !stops_all => (
                Cover::Partial,
                "this microcode stops only some of them; update the host's",
            ),
            // RFDS does not cross between threads.
            _ if host & abi::HOST_SMT != 0 && host & (abi::HOST_MDS | abi::HOST_TAA) != 0 => (
                Cover::Partial,
                "SMT is on or unknown, so a sibling thread may still read the buffers",
            ),
            _ => (Cover::Full, ""),
        }
    }
}

fn bits(mitigations: impl IntoIterator<Item = Mitigation>) -> u32 {
    let each = mitigations.into_iter().map(Mitigation::bit);
    each.fold(0, |all, bit| all | bit)
}

/// The `abi::MITIGATE_*` bits that would do some good on a host with these `abi::HOST_*` bits.
pub(crate) fn needed(host: u32) -> u32 {
    bits(Mitigation::ALL.into_iter().filter(|one| one.helps(host)))
}

/// What is known of a guest.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Guest {
    /// The `abi::MITIGATE_*` bits of what it has itself.
    pub own: u32,
    pub lacks_ibrs: bool,
    /// A vCPU without views crosses unseen.
    pub is_exposed: bool,
}

pub(crate) fn lacks_ibrs(vcpu: &abi::VcpuState) -> bool {
    const IBRS: u64 = 1;
    vcpu.spec_ctrl & IBRS == 0
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Selection {
    /// As `abi::MITIGATE_*` bits.
    pub applied: u32,
    pub guest: Guest,
}

impl Selection {
    pub fn of(choice: &Choice, host: u32, guest: Guest) -> Self {
        let useless = if guest.lacks_ibrs {
            abi::MITIGATE_BHB
        } else {
            0
        };
        let applied = match choice {
            Choice::Unstated | Choice::Auto => needed(host) & !guest.own & !useless,
            Choice::Only(mitigations) => bits(mitigations.iter().copied()),
        };
        Self { applied, guest }
    }

    pub fn report(self, host: u32) -> Vec<Report> {
        let report = |name: Mitigation| {
            let applied = self.applied & name.bit() != 0;
            let (cover, note) = name.cover(host, self);
            Report {
                name,
                applied,
                against: name.flaws(host).map(|flaw| flaw.name).collect(),
                cover,
                note: (cover != Cover::Full).then_some(note),
            }
        };
        let all = Mitigation::ALL.into_iter().map(report);
        all.filter(|report| report.applied || !report.against.is_empty())
            .collect()
    }
}
