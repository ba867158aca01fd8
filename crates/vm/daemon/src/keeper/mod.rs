//! A *keeper* is the daemon's thread for one VM. Each VM has its own, so that one which stalls delays no other.
//!
//! Each second it reads the kernel module's counters, asks `course` what to do, does that, and records the outcome in
//! the VM's `ledger`. It is also the VM's *attendant*: the module *calls* it when a new guest kernel is about to run
//! its first process, and the keeper answers once it has acted. A keeper runs as root, so it never parses the guest's
//! memory, and leaves that to a sandboxed `reader`.

mod forcing;
mod untested;

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};
use std::{io, thread};

use louver_discover::VmProcess;
use louver_ioctl::{Control, abi};
use louver_service::journal::Priority;
use louver_vm::status::{Mode, State};
use louver_vm::{Vm, flaws, trial};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::course::{Counters, Course, Step};
use crate::fleet::{Fleet, Kept};
use crate::intent::Duty;
use crate::ledger::Ledger;
use crate::policy::Level;
use crate::reader::{Finding, Question, Reader, Restraint, verdicts};
use crate::{intent, locks};

const TICK: Duration = Duration::from_secs(1);
/// The least time between two answers to a VM's calls, which its kernel can repeat at will.
const RESPITE: Duration = Duration::from_millis(50);

struct Keeper {
    fleet: Arc<Fleet>,
    process: VmProcess,
    pidfd: OwnedFd,
    /// The VM has started under this daemon, so its kernel may not have run a process yet.
    is_newcomer: bool,
    course: Course,
    duty: Duty,
    has_new_rule: bool,
    has_protected: bool,
    /// The status's `kernel_changes` and `calls` when the guest was last given views under this rule.
    protected_kernel: Option<(u32, u32)>,
    /// Whether the host has passed its self-test. None if that has not run.
    verdict: Option<bool>,
    /// The VM's calls that have been answered. None until the keeper is its attendant.
    answered: Option<u32>,
    ledger: Ledger,
    reader: Option<Reader>,
}

fn counters(status: &abi::Status) -> Counters {
    Counters {
        at: Instant::now(),
        protected: status.protected != 0,
        has_gates: status.exit_gates > 0,
        mitigations: status.mitigations,
        forced: status.forced,
        sets_forced: status.sets_forced != 0,
        calls: status.calls,
        kernel_changes: status.kernel_changes,
        vcpus: status.vcpus,
        trapped: status.exits[abi::EXIT_ENTRY] + status.exits[abi::EXIT_RETURN],
        exits: status.exits.iter().sum(),
    }
}

/// Waits for any of `files` to become readable, and returns whether the first has.
fn wait(files: &[&dyn AsFd], time: Duration) -> bool {
    let mut files: Vec<_> = (files.iter())
        .map(|file| PollFd::from_borrowed_fd(file.as_fd(), PollFlags::IN))
        .collect();
    poll(&mut files, Timespec::try_from(time).ok().as_ref()).is_ok()
        && !files[0].revents().is_empty()
}

impl Keeper {
    fn has_ended_within(&self, time: Duration) -> bool {
        wait(&[&self.pidfd], time)
    }

    fn ask(&mut self, question: &Question) -> io::Result<Finding> {
        let reader = match self.reader.take() {
            Some(reader) => reader,
            None => Reader::start(Vm::open(self.process.clone()).map_err(io::Error::other)?)?,
        };
        let answer = (reader.ask(question))
            .map_err(|error| io::Error::other(format!("its reader failed: {error}")))?;
        self.reader = Some(reader);
        answer.map_err(io::Error::other)
    }

    /// A reader that has died since the last question says nothing about the guest.
    fn ask_twice(&mut self, question: &Question) -> io::Result<Finding> {
        self.ask(question).or_else(|_| self.ask(question))
    }

    fn is_required(&self) -> bool {
        self.course.rule.level == Level::Required && self.course.exemption.is_none()
    }

    fn attend(&mut self, control: &Control, seen: &abi::Status, action: u32) -> io::Result<()> {
        control.attend(abi::Attend {
            required: self.is_required().into(),
            answered: *self.answered.get_or_insert(0),
            action,
            kernel_changes: seen.kernel_changes,
        })
    }

    fn protect(&mut self, control: &Control, before: &abi::Status) -> io::Result<Option<Finding>> {
        let kernel = Some((before.kernel_changes, before.calls));
        let mut finding = self.ask_twice(&Question::Protect {
            mitigate: self.course.rule.mitigate.clone(),
            trust_guest_kpti: self.course.rule.trust_guest_kpti,
            is_known_unpatched: self.protected_kernel == kernel,
        })?;
        if finding.was_refused {
            return Ok(Some(finding));
        }
        self.has_protected = true;
        self.protected_kernel = kernel.filter(|_| finding.state == State::Protected);
        self.course.planned_mitigations = Some(control.status()?.mitigations);
        let is_left = match finding.state {
            State::GuestKpti => self.course.rule.trust_guest_kpti,
            state => state == State::NotAffected && !louver_vm::host::is_open_to_meltdown(),
        };
        if is_left && before.standing_by == 0 {
            match control.stand_by(before.kernel_changes) {
                // The reader has seen a kernel that may be gone. The next one will call.
                Err(error) if error.kind() == io::ErrorKind::StaleNetworkFileHandle => {
                    return Ok(None);
                }
                result => result?,
            }
            // The verdicts were for mitigations that have gone with the views.
            if before.mitigations != 0 {
                finding.verdicts = self.ask_twice(&Question::Check)?.verdicts;
            }
        } else if finding.state == State::Protected
            && before.standing_by != 0
            // Under a new rule, it may have been protected in spite of its KPTI.
            && !self.has_new_rule
            && control.status()?.kernel_changes == before.kernel_changes
        {
            self.note(State::Unprotected, Some("it has turned its own KPTI off"));
        }
        Ok(Some(finding))
    }

    /// Keeps a required guest's processes from running unprotected, and returns what it then is.
    fn restrain(
        &mut self,
        control: &Control,
        seen: &abi::Status,
        mut finding: Finding,
    ) -> io::Result<Finding> {
        // With protection on, a reason to hold the guest may show that did not before.
        for (restraint, action) in [
            (Restraint::Enforce, abi::ATTEND_ENFORCE),
            (Restraint::Hold, abi::ATTEND_HOLD),
        ] {
            if self.is_required() && finding.restraint == Some(restraint) {
                self.attend(control, seen, action)?;
                let refusal = finding.reason.filter(|_| finding.was_refused);
                finding = self.ask_twice(&Question::Check)?;
                finding.reason = finding.reason.or(refusal);
            }
        }
        Ok(finding)
    }

    fn note(&mut self, state: State, reason: Option<&str>) {
        self.ledger.verdicts = verdicts(flaws::judge_untouched(state));
        self.ledger
            .record(Some((state, None)), reason.map(str::to_owned));
    }

    /// A guest that Louver is kept off may still isolate itself.
    fn note_left_alone(&mut self, reason: &str) {
        let has_own_kpti = State::untouched() == State::Unprotected
            && (self.ask(&Question::Check)).is_ok_and(|found| found.state == State::GuestKpti);
        self.reader = None;
        if has_own_kpti {
            self.note(State::GuestKpti, None);
        } else {
            self.note(State::untouched(), Some(reason));
        }
    }

    fn record(&mut self, control: &Control, finding: Finding) -> io::Result<()> {
        let status = control.status()?;
        self.ledger.absorb(&control.events()?);
        self.ledger.is_on_standby = status.standing_by != 0;
        // Until its first process, a booting kernel has not patched its own KPTI in.
        let may_have_kpti = self.is_newcomer && status.ran_process == 0;
        if finding.state == State::Held || (finding.state == State::Protected && !may_have_kpti) {
            self.ledger.confirm_lapses();
        }
        let mode = match finding.state {
            State::Protected => finding.mode,
            State::Held => None,
            _ => Mode::of(&status).filter(|&mode| mode == Mode::None),
        };
        self.ledger.verdicts = finding.verdicts;
        let reason = match finding.state {
            // Theirs tell a user of the command what to type.
            State::Armed | State::GuestKpti => None,
            // A refusal gives the same reason in other words.
            State::Held if self.ledger.state() == Some(State::Held) && !self.has_new_rule => None,
            _ => finding.reason,
        };
        self.ledger.record(Some((finding.state, mode)), reason);
        Ok(())
    }

    fn take_step(&mut self, control: &Control, status: &abi::Status) -> io::Result<()> {
        // First, since a VM that was created armed counts as required until it is told.
        if self.answered.is_none() || (status.required != 0) != self.is_required() {
            self.attend(control, status, abi::ATTEND_NOTHING)?;
        }
        let status = &self.force(control, status)?;
        let step = self.course.next(counters(status));
        self.ledger.exits = status.exits;
        self.ledger.set_over_budget(self.course.is_over_budget());

        let is_off = status.protected == 0 && status.standing_by == 0 && status.held == 0;
        if matches!(step, Step::LeaveUnprotected(..)) && !is_off {
            control.force_alone(status.forced.into())?;
        }
        self.ledger.absorb(&control.events()?);
        self.ledger.is_on_standby = status.standing_by != 0 && self.course.exemption.is_none();
        if let Step::LeaveUnprotected(reason, is_check_due) = step {
            if is_check_due && status.forced != 0 {
                let finding = self.ask_twice(&Question::Check)?;
                self.record(control, finding)?;
            } else if is_check_due {
                self.note_left_alone(reason);
            }
            if self.ledger.state() != Some(State::untouched()) {
                self.course.look_again_later(Instant::now());
            }
        } else if is_off && self.ledger.state() == Some(State::Protected) {
            self.note(
                State::untouched(),
                Some("protection was turned off by hand"),
            );
        }

        let finding = match step {
            Step::Protect | Step::Check if self.verdict != Some(true) => {
                Some(self.await_self_test(control, status)?)
            }
            Step::Protect => self.protect(control, status)?,
            Step::Check => Some(self.ask_twice(&Question::Check)?),
            _ => None,
        };
        let Some(finding) = finding else {
            return Ok(());
        };
        let finding = self.restrain(control, status, finding)?;
        self.record(control, finding)
    }

    /// Any call that came before the step is answered, even if the step fails.
    fn step_and_answer(&mut self, control: &Control) -> io::Result<()> {
        let status = control.status()?;
        let stepped = if self.verdict == Some(true) && status.held == abi::HELD_UNTESTED {
            self.release_and_step(control, &status)
        } else {
            self.take_step(control, &status)
        };
        if self.answered.replace(status.calls) != Some(status.calls) {
            self.attend(control, &status, abi::ATTEND_NOTHING)?;
        }
        stepped
    }

    fn tick(&mut self, control: &mut Option<Control>) -> louver_vm::Result<()> {
        // Without it a stand-down may have to wait a tick, which is no reason to stop protecting.
        let _turn = locks::take_turn();
        let rule = self.fleet.rule_for(&self.process);
        let verdict = trial::verdict();
        let duty = intent::duty(&rule, verdict);
        self.has_new_rule =
            std::mem::replace(&mut self.duty, duty) != duty || rule != self.course.rule;
        if std::mem::replace(&mut self.verdict, verdict) != verdict {
            // A reader knows only the verdict from before its sandbox.
            (self.reader, self.has_new_rule) = (None, true);
        }
        if self.has_new_rule {
            self.ledger.level = rule.level;
            self.protected_kernel = None;
            self.course = Course::new(rule, duty.exemption, Instant::now());
            self.log_unavailable();
        }
        let control = match control {
            Some(control) => control,
            None => control.insert(Vm::open(self.process.clone())?.into_control()),
        };
        if let Err(error) = self.step_and_answer(control) {
            // A VM stops answering a little before its process ends.
            if !self.has_ended_within(TICK) {
                self.ledger.record(None, Some(error.to_string()));
            }
        }
        Ok(())
    }

    /// Waits for the next tick, or for a call. Returns whether the VM is still there.
    fn rest(&self, control: Option<&Control>) -> bool {
        let has_ended = match control {
            Some(control) => {
                self.has_ended_within(RESPITE) || wait(&[&self.pidfd, control], TICK - RESPITE)
            }
            None => self.has_ended_within(TICK),
        };
        !has_ended
    }

    fn run(mut self) {
        let mut control = None;
        self.log_unavailable();
        loop {
            match self.tick(&mut control) {
                Err(error) if !self.has_ended_within(Duration::ZERO) => {
                    if error.means_unprotected() {
                        self.note(State::untouched(), Some(&error.to_string()));
                    } else {
                        self.ledger.record(None, Some(error.to_string()));
                    }
                }
                _ => {}
            }
            self.ledger.tally(SystemTime::now());
            if let Some(kept) = self.fleet.lock().vms.get_mut(&self.process.pid) {
                kept.ledger = self.ledger.is_known().then(|| self.ledger.clone());
            }
            if !self.rest(control.as_ref()) {
                break;
            }
        }
        self.ledger.end_lapse(SystemTime::now());
        self.ledger.log(Priority::Info, "ended", &[]);
    }
}

/// Also after a panic, so that the next scan starts another keeper.
impl Drop for Keeper {
    fn drop(&mut self) {
        self.fleet.lock().vms.remove(&self.process.pid);
    }
}

/// Starts a keeper for this VM, unless it has one already.
pub fn start(fleet: &Arc<Fleet>, process: VmProcess) -> io::Result<()> {
    if fleet.lock().vms.contains_key(&process.pid) {
        return Ok(());
    }
    let pid = Pid::from_raw(process.pid).ok_or(io::ErrorKind::InvalidInput)?;
    let pidfd = pidfd_open(pid, PidfdFlags::empty())?;
    let rule = fleet.rule_for(&process);
    let started = louver_discover::start_time(process.pid).unwrap_or_else(SystemTime::now);
    let kept = Kept {
        process: process.clone(),
        ledger: None,
    };
    fleet.lock().vms.insert(process.pid, kept);
    let verdict = trial::verdict();
    let duty = intent::duty(&rule, verdict);
    let keeper = Keeper {
        fleet: fleet.clone(),
        pidfd,
        is_newcomer: started >= fleet.started,
        ledger: Ledger::new(&process, rule.level, started),
        course: Course::new(rule, duty.exemption, Instant::now()),
        duty,
        process,
        has_new_rule: false,
        has_protected: false,
        protected_kernel: None,
        verdict,
        answered: None,
        reader: None,
    };
    thread::Builder::new().spawn(|| keeper.run()).map(drop)
}
