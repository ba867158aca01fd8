//! Reports how far each of a guest's later mitigations covers the flaws that it is for, and what stays open.
//! `crate::flaws` turns that into each flaw's verdict.

use louver_ioctl::abi;
use serde::Serialize;

use super::{Mitigation, Selection};
use crate::host::Processor;

const NOT_NEEDED: &str = "this processor does not need it";

/// From the best down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cover {
    Full,
    Partial,
    None,
}

/// A mitigation that is applied or was asked for, or that the processor needs.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    pub name: Mitigation,
    pub applied: bool,
    /// The flaws of this processor that it is for.
    pub against: Vec<&'static str>,
    /// How far Louver covers those.
    pub cover: Cover,
    /// Why the cover is not full, or what stays open all the same.
    pub note: Option<&'static str>,
}

impl Selection {
    fn has_ibrs(self) -> bool {
        self.has(Mitigation::Ibrs) || !self.guest.lacks_ibrs
    }

    /// For a mitigation that runs at crossings.
    fn cover_at_crossings(self, one: Mitigation, host: Processor) -> (Cover, &'static str) {
        let stops_all = one.flaws(host).all(|flaw| host.has(flaw.stopped));
        let none = |note| (Cover::None, note);
        match one {
            Mitigation::Fence => none("Intel's guidance names no flaw that it stops alone"),
            _ if one.flaws(host).next().is_none() => none(NOT_NEEDED),
            Mitigation::Verw if !one.helps(host) => {
                none("VERW clears nothing with this microcode; update the host's")
            }
            Mitigation::Bhb if !one.helps(host) => {
                none("this processor keeps more history than the sequence clears, and needs `bhi`")
            }
            _ if !self.has(one) && self.guest.own & one.bit() != 0 => none("the guest has its own"),
            Mitigation::Bhb if !self.has_ibrs() && !Mitigation::Ibrs.helps(host) => {
                none("the guest does not use IBRS, without which the sequence stops nothing")
            }
            _ if !self.has(one) => {
                none("unless the guest has its own, add it to `default` in `--mitigate`")
            }
            _ if self.guest.is_exposed => none("the guest is exposed"),
            Mitigation::Bhb => (Cover::Partial, "a process can skip a gate by VMFUNC"),
            _ if !stops_all => (
                Cover::Partial,
                "this microcode stops only some of them; update the host's",
            ),
            // RFDS does not cross between threads.
            _ if host.has(abi::HOST_SMT) && host.has(abi::HOST_MDS | abi::HOST_TAA) => (
                Cover::Partial,
                "SMT is on or unknown, so a sibling thread may still read the buffers",
            ),
            _ => (Cover::Full, ""),
        }
    }

    /// For a bit of IA32_SPEC_CTRL.
    fn cover_by_force(self, one: Mitigation, host: Processor) -> (Cover, &'static str) {
        let none = |note| (Cover::None, note);
        match one {
            Mitigation::Ibrs if !one.is_available(host) => {
                none("this processor has no enhanced IBRS")
            }
            _ if !one.is_available(host) => {
                none("this processor, with this microcode, lacks that bit")
            }
            Mitigation::Ssbd if !self.has(one) => {
                none("it slows the guest, so it takes `--mitigate default,ssbd`")
            }
            _ if !self.has(one) => {
                none("unless the guest has its own, force it with `protect --mode none`")
            }
            _ if self.guest.sets_forced => none(
                "the guest's kernel sets it at each system call, and is left to, since forcing would cost two VM exits for each",
            ),
            _ if self.guest.is_on_failed_host => none("this host has failed its self-test"),
            Mitigation::Stibp => {
                none("it parts only sibling threads, and no verdict rests on that")
            }
            _ if one.flaws(host).next().is_none() => none(NOT_NEEDED),
            Mitigation::Ibrs if !self.guest.has_smep => (
                Cover::Partial,
                "the guest runs without SMEP, so a process can still steer its kernel's returns; and nothing here keeps one process from another",
            ),
            // KVM puts a barrier between the two only if the guest's CPUID has IBRS.
            Mitigation::Ibrs if self.guest.runs_vms => (
                Cover::Partial,
                "IBRS does not keep the guest's kernel from the kernels of its own VMs; and nothing here keeps one process from another",
            ),
            Mitigation::Ibrs => (
                Cover::Full,
                "Louver guards the kernel, and nothing here keeps one process from another",
            ),
            Mitigation::Bhi | Mitigation::Rrsba if !self.has_ibrs() => {
                none("without `ibrs`, a process steers the kernel's branches directly")
            }
            Mitigation::Bhi | Mitigation::Rrsba if !self.has(Mitigation::Ibrs) => (
                Cover::Partial,
                "it rests on the guest's own IBRS; add `ibrs`",
            ),
            Mitigation::Bhi => (
                Cover::Full,
                "Louver stops a process's history, but not one made in the kernel, as by a seccomp filter",
            ),
            _ => (Cover::Full, ""),
        }
    }

    /// Of the two remedies for BHI, only that which this processor should have is listed unasked.
    fn lists(self, one: Mitigation, host: Processor) -> bool {
        let has_long_history = !host.has(abi::HOST_STOPS_BHI);
        let is_needed = match one {
            Mitigation::Bhb if has_long_history => false,
            Mitigation::Bhi if !has_long_history => false,
            _ => one.flaws(host).next().is_some(),
        };
        is_needed || (self.applied | self.unavailable) & one.bit() != 0
    }

    pub fn report(self, host: Processor) -> Vec<Report> {
        let report = |name: Mitigation| {
            let (cover, note) = match name.needs_views() {
                true => self.cover_at_crossings(name, host),
                false => self.cover_by_force(name, host),
            };
            Report {
                name,
                applied: self.has(name) && (name.needs_views() || !self.guest.sets_forced),
                against: name.flaws(host).map(|flaw| flaw.name).collect(),
                cover,
                note: Some(note).filter(|note| !note.is_empty()),
            }
        };
        let listed = Mitigation::ALL
            .into_iter()
            .filter(|one| self.lists(*one, host));
        listed.map(report).collect()
    }
}
