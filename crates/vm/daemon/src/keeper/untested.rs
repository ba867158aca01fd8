//! What a VM's keeper does on a host that has not passed its self-test, and at the moment that it has. `trials` runs the
//! test.

use std::io;
use std::time::Instant;

use louver_ioctl::{Control, abi};
use louver_vm::status::State;

use super::Keeper;
use crate::course::Course;
use crate::intent;
use crate::reader::{Finding, Question};

const UNTRIED: &str = "this host has yet to pass its self-test";

impl Keeper {
    /// Looks at the guest and does not protect it, since the host has not passed its self-test. A required guest is held,
    /// unless its own KPTI will do, or it was protected already, so that a pause would gain nothing.
    pub(super) fn await_self_test(
        &mut self,
        control: &Control,
        seen: &abi::Status,
    ) -> io::Result<Finding> {
        let was_protected = self.has_protected || !self.is_newcomer;
        if !self.is_required() && !was_protected && seen.protected != 0 {
            // It was created armed, for the sake of other guests.
            control.unprotect()?;
        }
        let mut finding = self.ask_twice(&Question::Check)?;
        let may_run = match finding.state {
            State::GuestKpti => self.course.rule.trust_guest_kpti,
            State::Protected => was_protected,
            State::NotAffected if self.verdict.is_none() => {
                was_protected
                    && !self.duty.needs_views
                    && u32::from(seen.forced) == self.duty.forced
            }
            _ => false,
        };
        if self.is_required() && !may_run && finding.state != State::Held {
            // The module drops this if another kernel has begun, which it then holds itself.
            self.attend(control, &control.status()?, abi::ATTEND_UNTESTED)?;
            finding = self.ask_twice(&Question::Check)?;
        }
        if !finding.state.is_safe() {
            finding.reason = Some(self.verdict.map_or(UNTRIED, |_| intent::FAILED).to_owned());
        }
        finding.restraint = None;
        Ok(finding)
    }

    /// Ends a hold that was for the self-test. The guest is protected first, so that no failure lets it run without. If
    /// it cannot be, the step that follows holds it again, and no vCPU runs in between.
    pub(super) fn release_and_step(
        &mut self,
        control: &Control,
        status: &abi::Status,
    ) -> io::Result<()> {
        self.force(control, status)?;
        if self.is_required() {
            self.protect(control, status)?;
        }
        self.course = Course::new(
            self.course.rule.clone(),
            self.course.exemption,
            Instant::now(),
        );
        control.while_held(abi::MAX_HOLD_MS, || {
            control.attend(abi::Attend {
                required: 0,
                answered: self.answered.unwrap_or(0),
                action: abi::ATTEND_NOTHING,
                kernel_changes: status.kernel_changes,
            })?;
            self.take_step(control, &control.status()?)
        })?
    }
}
