//! Decides what the daemon does next about one VM: to protect it, to check it, to leave it unprotected, or to wait.
//!
//! The VM's thread (`keeper`) passes in the kernel module's counters about once a second, and carries out the [`Step`]
//! that it gets. Planning gates pauses the guest, so a guest that goes on trapping gets new plans at growing intervals.
//! This module does no I/O and reads no clock, so tests can drive it.

#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use crate::policy::Rule;

const FIRST_DELAY: Duration = Duration::from_secs(1);
/// The longest time between plans for a guest that goes on trapping. Each plan pauses it a little.
const LONGEST_DELAY: Duration = Duration::from_secs(60);
const CHECK_INTERVAL: Duration = Duration::from_secs(10);
/// How often to look for KPTI in each kernel of a guest that is left alone. Each look pauses the guest, and by the last
/// its KPTI is in place.
const LOOKS_FOR_KPTI: u32 = 6;
/// With gates, a few crossings trap by design.
const TRAPS_A_SECOND: f64 = 100.0;

#[derive(Clone, Copy, Debug)]
pub struct Counters {
    pub at: Instant,
    pub protected: bool,
    pub has_gates: bool,
    /// As `abi::MITIGATE_*` bits. A `protect` by hand can weaken them, with the gates still in place.
    pub mitigations: u32,
    /// As `abi::FORCE_*` bits.
    pub forced: u16,
    /// Whether the module leaves those to the guest's kernel.
    pub sets_forced: bool,
    /// How often the VM has called for the daemon, as each new kernel does at its first process.
    pub calls: u32,
    pub kernel_changes: u32,
    pub vcpus: u32,
    /// Crossings that had no gate.
    pub trapped: u64,
    pub exits: u64,
}

impl Counters {
    fn outdates_verdicts_of(&self, before: &Self) -> bool {
        (self.forced, self.sets_forced) != (before.forced, before.sets_forced)
            || (self.forced != 0 && self.kernel_changes != before.kernel_changes)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Without views: with the reason, and whether it is time to look at the guest. It may have none already.
    LeaveUnprotected(&'static str, bool),
    Protect,
    Check,
    Wait,
}

/// What is remembered between the steps for one VM. It lasts for as long as the VM's rule and exemption do.
pub struct Course {
    pub rule: Rule,
    /// Why the VM is to have no views, if it is not. No counter ever has that effect,
    /// since a guest's processes can drive each of them.
    pub exemption: Option<&'static str>,
    /// As the last plan left them.
    pub planned_mitigations: Option<u32>,
    last: Option<Counters>,
    over_since: Option<Instant>,
    next_plan: Instant,
    delay: Duration,
    next_check: Instant,
    looks_left: u32,
}

impl Course {
    pub fn new(rule: Rule, exemption: Option<&'static str>, now: Instant) -> Self {
        Self {
            rule,
            exemption,
            planned_mitigations: None,
            last: None,
            over_since: None,
            next_plan: now,
            delay: FIRST_DELAY,
            next_check: now,
            looks_left: LOOKS_FOR_KPTI,
        }
    }

    pub fn is_over_budget(&self) -> bool {
        let period = self.over_since.zip(self.last);
        period.is_some_and(|(since, last)| last.at - since >= self.rule.budget_period)
    }

    fn count_exits(&mut self, before: &Counters, now: &Counters) {
        let allowed = f64::from(self.rule.exit_budget) * f64::from(now.vcpus);
        let seconds = (now.at - before.at).as_secs_f64();
        let is_over = allowed > 0.0 && (now.exits - before.exits) as f64 > allowed * seconds;
        self.over_since = is_over.then(|| self.over_since.unwrap_or(before.at));
    }

    fn needs_plan(&mut self, before: &Counters, now: &Counters) -> bool {
        let has_drifted =
            (self.planned_mitigations).is_some_and(|planned| planned != now.mitigations);
        let has_called = before.calls != now.calls;
        let has_changed = has_called
            || before.protected != now.protected
            || (before.has_gates && !now.has_gates)
            || (has_drifted && before.mitigations != now.mitigations);
        if has_changed || now.at >= self.next_plan + LONGEST_DELAY {
            (self.next_plan, self.delay) = (now.at, FIRST_DELAY);
        }
        let tolerated = if now.has_gates { TRAPS_A_SECOND } else { 0.0 };
        let seconds = (now.at - before.at).as_secs_f64();
        let traps = (now.trapped - before.trapped) as f64 > tolerated * seconds;
        !now.protected || has_called || has_drifted || traps || self.is_over_budget()
    }

    fn is_look_due(&mut self, before: Option<Counters>, now: &Counters) -> bool {
        let has_new_kernel =
            before.is_some_and(|before| before.kernel_changes != now.kernel_changes);
        // The verdicts for forced bits rest on the guest's SMEP, which it can change at any time.
        if now.protected || has_new_kernel || now.forced != 0 {
            self.looks_left = LOOKS_FOR_KPTI;
        }
        let is_due = self.looks_left > 0 && (now.at >= self.next_check || now.protected);
        if is_due {
            self.looks_left -= 1;
            self.next_check = now.at + CHECK_INTERVAL;
        }
        is_due
    }

    /// For a guest that is left alone, but on record as isolated or unknown. It could turn its KPTI off.
    pub fn look_again_later(&mut self, now: Instant) {
        if self.looks_left == 0 {
            (self.looks_left, self.next_check) = (1, now + LONGEST_DELAY);
        }
    }

    pub fn next(&mut self, now: Counters) -> Step {
        let before = self.last.replace(now);
        if before.is_some_and(|before| now.outdates_verdicts_of(&before)) {
            (self.next_check, self.looks_left) = (now.at, LOOKS_FOR_KPTI);
        }
        if let Some(before) = &before {
            self.count_exits(before, &now);
        }
        if let Some(reason) = self.exemption {
            return Step::LeaveUnprotected(reason, self.is_look_due(before, &now));
        }

        let needs_plan = before.is_none_or(|before| self.needs_plan(&before, &now));
        if needs_plan && now.at >= self.next_plan {
            self.next_plan = now.at + self.delay;
            self.next_check = now.at + CHECK_INTERVAL;
            let longest = if now.protected {
                LONGEST_DELAY
            } else {
                CHECK_INTERVAL
            };
            self.delay = longest.min(self.delay * 2);
            Step::Protect
        } else if (now.protected || now.forced != 0) && now.at >= self.next_check {
            self.next_check = now.at + CHECK_INTERVAL;
            Step::Check
        } else {
            Step::Wait
        }
    }
}
