//! Chooses a guest's mitigations for the flaws that came after Meltdown. They are of two kinds. VERW, the sequence that
//! clears the branch history, and a fence run at each *crossing* between user mode and the kernel, so they need views.
//! The others are bits of IA32_SPEC_CTRL, which the kernel module *forces*, with or without views.
//!
//! By default a guest gets those that the processor needs, but none at its crossings that it has itself (`own`). The
//! need is judged from the host's view of the processor, never from the guest's CPUID. `cover` reports how far each
//! mitigation goes.

mod cover;
mod own;
#[cfg(test)]
mod tests;

use std::ops::BitOr;
use std::str::FromStr;

use louver_ioctl::abi;
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use crate::host::Processor;

pub use cover::{Cover, Report};
pub(crate) use own::guests_own;

/// A set of mitigations has the `abi::MITIGATE_*` bits, and so far above them the `abi::FORCE_*` bits.
const FORCED_SHIFT: u32 = 16;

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
    /// Enhanced IBRS: a process cannot choose the targets of the kernel's indirect branches.
    Ibrs,
    /// BHI_DIS_S: nor can it choose among them by its branch history.
    Bhi,
    /// RRSBA_DIS_S: the kernel's returns do not fall back on that predictor.
    Rrsba,
    /// No load passes an earlier store.
    Ssbd,
    /// A sibling thread does not steer indirect branches.
    Stibp,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Choice {
    /// What the processor needs and the guest lacks, if that is cheap. So a guest with its own KPTI gets no views, and
    /// without Meltdown none gets `bhb`.
    #[default]
    Unstated,
    /// The same, without those two exceptions.
    Auto,
    /// What `Unstated` gives, and these too.
    Also(Vec<Mitigation>),
    Only(Vec<Mitigation>),
}

impl FromStr for Choice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.to_ascii_lowercase();
        let mut words = Vec::from_iter(text.split(',').map(str::trim));
        match words[..] {
            ["none"] => return Ok(Self::Only(Vec::new())),
            ["auto"] => return Ok(Self::Auto),
            _ => {}
        }
        let has_defaults = words.extract_if(.., |word| *word == "default").count() != 0;
        let names = Mitigation::ALL.map(|one| one.into_str());
        if let Some(word) = words.iter().find(|word| !names.contains(word)) {
            return Err(format!(
                "{word:?} cannot be in this list; give any of default, {}, with commas between, or else none or auto",
                names.join(", ")
            ));
        }
        let named = (Mitigation::ALL.into_iter()).filter(|one| words.contains(&one.into_str()));
        Ok(match has_defaults {
            true if words.is_empty() => Self::Unstated,
            true => Self::Also(named.collect()),
            false => Self::Only(named.collect()),
        })
    }
}

/// What a choice takes on a processor, whatever the guest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Needs {
    /// Some guests need views. Others have all that those would give.
    pub views: bool,
    /// As `abi::FORCE_*` bits.
    pub forced: u32,
}

impl Needs {
    pub fn any(self) -> bool {
        self != Self::default()
    }
}

impl BitOr for Needs {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self {
            views: self.views || other.views,
            forced: self.forced | other.forced,
        }
    }
}

impl Choice {
    pub fn named(&self) -> &[Mitigation] {
        match self {
            Self::Also(named) | Self::Only(named) => named,
            Self::Unstated | Self::Auto => &[],
        }
    }

    /// Those that it names, and that this processor cannot have.
    pub fn unavailable(&self, host: Processor) -> Vec<Mitigation> {
        let named = self.named().iter().copied();
        named.filter(|one| !one.is_available(host)).collect()
    }

    pub fn needs(&self, host: Processor) -> Needs {
        let selection = Selection::of(self, host, Guest::default());
        Needs {
            views: host.is_open_to_meltdown || selection.at_crossings() != 0,
            forced: selection.forced(),
        }
    }
}

struct Flaw {
    name: &'static str,
    remedy: Mitigation,
    /// The `abi::HOST_*` bits of a processor that has the flaw, and of one on which the remedy works.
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

#[rustfmt::skip]
const FLAWS: [Flaw; 8] = [
    flaw("MDS", Mitigation::Verw, abi::HOST_MDS, abi::HOST_STOPS_MDS),
    flaw("TAA", Mitigation::Verw, abi::HOST_TAA, abi::HOST_STOPS_TAA),
    flaw("RFDS", Mitigation::Verw, abi::HOST_RFDS, abi::HOST_STOPS_RFDS),
    flaw("BHI", Mitigation::Bhb, abi::HOST_BHI, abi::HOST_STOPS_BHI),
    flaw("Spectre v2", Mitigation::Ibrs, abi::HOST_SPECTRE_V2, abi::HOST_HAS_IBRS),
    flaw("BHI", Mitigation::Bhi, abi::HOST_BHI, abi::HOST_HAS_BHI_DIS),
    flaw("RRSBA", Mitigation::Rrsba, abi::HOST_RRSBA, abi::HOST_HAS_RRSBA_DIS),
    flaw("SSB", Mitigation::Ssbd, abi::HOST_SSB, abi::HOST_HAS_SSBD),
];

impl Mitigation {
    #[rustfmt::skip]
    pub const ALL: [Self; 8] = [
        Self::Verw, Self::Bhb, Self::Fence, Self::Ibrs, Self::Bhi, Self::Rrsba, Self::Ssbd, Self::Stibp,
    ];

    fn bit(self) -> u32 {
        match self {
            Self::Verw => abi::MITIGATE_VERW,
            Self::Bhb => abi::MITIGATE_BHB,
            Self::Fence => abi::MITIGATE_FENCE,
            Self::Ibrs => abi::FORCE_IBRS << FORCED_SHIFT,
            Self::Bhi => abi::FORCE_BHI_DIS << FORCED_SHIFT,
            Self::Rrsba => abi::FORCE_RRSBA_DIS << FORCED_SHIFT,
            Self::Ssbd => abi::FORCE_SSBD << FORCED_SHIFT,
            Self::Stibp => abi::FORCE_STIBP << FORCED_SHIFT,
        }
    }

    /// Those that these `abi::FORCE_*` bits are.
    pub fn forced_by(bits: u32) -> Vec<Self> {
        let all = Self::ALL.into_iter();
        all.filter(|one| one.bit() >> FORCED_SHIFT & bits != 0)
            .collect()
    }

    /// As `--mitigate` takes them.
    pub fn list(mitigations: &[Self]) -> String {
        Vec::from_iter(mitigations.iter().map(|one| one.into_str())).join(",")
    }

    pub fn needs_views(self) -> bool {
        self.bit() >> FORCED_SHIFT == 0
    }

    /// Whether it can be applied at all, even on request.
    pub fn is_available(self, host: Processor) -> bool {
        match self {
            Self::Verw | Self::Fence => true,
            // Without Meltdown it would be the only reason for views, so it must be of use.
            Self::Bhb => host.is_open_to_meltdown || host.has(abi::HOST_STOPS_BHI),
            Self::Ibrs => host.has(abi::HOST_HAS_IBRS),
            Self::Bhi => host.has(abi::HOST_HAS_BHI_DIS),
            Self::Rrsba => host.has(abi::HOST_HAS_RRSBA_DIS),
            Self::Ssbd => host.has(abi::HOST_HAS_SSBD),
            Self::Stibp => host.has(abi::HOST_HAS_STIBP),
        }
    }

    fn flaws(self, host: Processor) -> impl Iterator<Item = &'static Flaw> {
        (FLAWS.iter()).filter(move |flaw| flaw.remedy == self && host.has(flaw.open))
    }

    pub(crate) fn helps(self, host: Processor) -> bool {
        self.flaws(host).any(|flaw| host.has(flaw.stopped))
    }
}

fn bits(mitigations: impl IntoIterator<Item = Mitigation>) -> u32 {
    let each = mitigations.into_iter().map(Mitigation::bit);
    each.fold(0, |all, bit| all | bit)
}

fn bits_where(test: impl Fn(Mitigation) -> bool) -> u32 {
    bits(Mitigation::ALL.into_iter().filter(|one| test(*one)))
}

/// What is known of a guest.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Guest {
    /// The `abi::MITIGATE_*` bits of what it has itself.
    pub own: u32,
    /// It runs a kernel, and that does not set IBRS itself.
    pub lacks_ibrs: bool,
    pub has_smep: bool,
    pub runs_vms: bool,
    /// Its kernel sets the forced bits at each system call, so the module leaves them to it.
    pub sets_forced: bool,
    /// A vCPU without views crosses unseen.
    pub is_exposed: bool,
    pub is_on_failed_host: bool,
}

impl Guest {
    /// `vcpus` are those that run a kernel.
    pub fn of(vcpus: &[abi::VcpuState], status: &abi::Status, own: u32) -> Self {
        let all = |test: fn(&abi::VcpuState) -> bool| !vcpus.is_empty() && vcpus.iter().all(test);
        let sets_forced = status.sets_forced != 0;
        Self {
            own,
            lacks_ibrs: !sets_forced
                && all(|vcpu| vcpu.spec_ctrl & u64::from(abi::FORCE_IBRS) == 0),
            has_smep: all(|vcpu| vcpu.has_smep != 0),
            runs_vms: vcpus.iter().any(|vcpu| vcpu.condition == abi::VCPU_NESTED),
            sets_forced,
            ..Self::default()
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Selection {
    applied: u32,
    /// Those that a list has named, and that this processor cannot have.
    unavailable: u32,
    pub guest: Guest,
}

impl Selection {
    pub fn of(choice: &Choice, host: Processor, guest: Guest) -> Self {
        let has_ibrs = Mitigation::Ibrs.helps(host) || !guest.lacks_ibrs;
        let may_have_bhb = has_ibrs && (host.is_open_to_meltdown || *choice == Choice::Auto);
        let is_default = |one: Mitigation| match one {
            Mitigation::Ssbd => false,
            Mitigation::Bhb => may_have_bhb && one.helps(host),
            _ => one.helps(host),
        };
        let defaults = match choice {
            Choice::Only(_) => 0,
            _ => bits_where(is_default) & !guest.own,
        };
        let wanted = defaults | bits(choice.named().iter().copied());
        let available = bits_where(|one| one.is_available(host));
        let mut applied = wanted & available;
        // The sequence stops nothing without IBRS.
        if applied & Mitigation::Bhb.bit() != 0 {
            applied |= Mitigation::Ibrs.bit() & available;
        }
        Self {
            applied,
            unavailable: wanted & !available,
            guest,
        }
    }

    /// What the module has in force instead.
    pub fn as_in(self, status: &abi::Status, guest: Guest) -> Self {
        Self {
            applied: status.mitigations | u32::from(status.forced) << FORCED_SHIFT,
            guest,
            ..self
        }
    }

    pub fn without_views(self) -> Self {
        Self {
            applied: self.forced() << FORCED_SHIFT,
            ..self
        }
    }

    /// As `abi::MITIGATE_*` bits.
    pub fn at_crossings(self) -> u32 {
        self.applied % (1 << FORCED_SHIFT)
    }

    /// As `abi::FORCE_*` bits.
    pub fn forced(self) -> u32 {
        self.applied >> FORCED_SHIFT
    }

    pub fn has(self, one: Mitigation) -> bool {
        self.applied & one.bit() != 0
    }
}
