//! The daemon's record of one VM: its state, its exits, and the time for which it has been unprotected.
//!
//! Each change goes to the journal, and so does each *lapse*, an interval in which the guest was not isolated. The
//! kernel module's events give a lapse's exact times. A lapse stays in doubt until the guest is known to need
//! protection, since one that runs its own KPTI was never exposed. The VM's `keeper` writes the ledger, and `metrics`
//! reads copies of it.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use humantime::format_rfc3339_millis;
use louver_discover::VmProcess;
use louver_ioctl::abi;
use louver_service::journal::{Field, Priority, log};
use louver_vm::status::{Mode, State};

use crate::policy::Level;
use crate::reader::Verdicts;

/// A VM's owner chooses its name and UUID.
const MAX_LABEL: usize = 256;
const MAX_UNSETTLED: usize = 64;

/// None if the guest could not be examined.
pub type Standing = Option<(State, Option<Mode>)>;

#[derive(Clone, Debug)]
pub struct Ledger {
    pub pid: i32,
    pub name: String,
    pub uuid: String,
    pub level: Level,
    pub standing: Standing,
    pub verdicts: Verdicts,
    pub over_budget: bool,
    pub is_on_standby: bool,
    pub exits: [u64; abi::EXIT_CAUSES],
    pub unprotected_time: Duration,
    reason: Option<String>,
    /// The latest time at which the guest is known to have been isolated, or else its start.
    safe_until: SystemTime,
    is_in_lapse: bool,
    /// Protection is off, but nothing has shown yet that the guest needs any. It may have its own KPTI.
    is_lapse_in_doubt: bool,
    /// The start and length of each such time that has ended.
    unsettled: Vec<(SystemTime, Duration)>,
    past_lapses: Duration,
    last_tally: Duration,
    /// The number of the module's first event that has not been absorbed.
    next_event: Option<u32>,
}

pub fn state_name(standing: Standing) -> &'static str {
    standing.map_or("unknown", |(state, _)| state.into_str())
}

pub fn mode_name(standing: Standing) -> &'static str {
    standing
        .and_then(|(_, mode)| mode)
        .map_or("", |it| it.into_str())
}

fn label(text: Option<&str>) -> String {
    text.unwrap_or_default().chars().take(MAX_LABEL).collect()
}

impl Ledger {
    pub fn new(process: &VmProcess, level: Level, safe_until: SystemTime) -> Self {
        Self {
            pid: process.pid,
            name: label(process.name.as_deref()),
            uuid: label(process.uuid.as_deref()),
            level,
            standing: None,
            verdicts: Verdicts::new(),
            over_budget: false,
            is_on_standby: false,
            exits: Default::default(),
            unprotected_time: Duration::ZERO,
            reason: None,
            safe_until,
            is_in_lapse: false,
            is_lapse_in_doubt: false,
            unsettled: Vec::new(),
            past_lapses: Duration::ZERO,
            last_tally: Duration::ZERO,
            next_event: None,
        }
    }

    pub fn state(&self) -> Option<State> {
        self.standing.map(|(state, _)| state)
    }

    pub fn is_isolated(&self) -> bool {
        self.state().is_some_and(State::is_safe)
    }

    /// Until the first look, nothing is claimed either way.
    pub fn is_known(&self) -> bool {
        self.standing.is_some() || self.reason.is_some()
    }

    fn lapse_until(&self, time: SystemTime) -> Duration {
        let lapse = time.duration_since(self.safe_until).ok();
        lapse.filter(|_| self.is_in_lapse).unwrap_or_default()
    }

    /// Brings `unprotected_time` up to date. That never falls, though a lapse may turn out to have ended earlier, or
    /// the clock be set back.
    pub fn tally(&mut self, now: SystemTime) {
        let present = Some(self.lapse_until(now)).filter(|_| !self.is_lapse_in_doubt);
        let total = self.past_lapses + present.unwrap_or_default();
        self.unprotected_time += total.saturating_sub(self.last_tally);
        self.last_tally = total;
    }

    pub fn log(&self, priority: Priority, event: &str, more: &[Field]) {
        let who: [Field; 4] = [
            ("vm", &self.name),
            ("uuid", &self.uuid),
            ("pid", &self.pid),
            ("policy", &self.level.into_str()),
        ];
        log(priority, event, &[&who, more].concat());
    }

    fn severity(&self) -> Priority {
        match self.level {
            Level::Required => Priority::Error,
            Level::Preferred => Priority::Warning,
            Level::Off => Priority::Info,
        }
    }

    fn report_lapse(&mut self, from: SystemTime, length: Duration) {
        let [from, to] = [from, from + length].map(|time| format_rfc3339_millis(time).to_string());
        let seconds = format!("{:.3}", length.as_secs_f64());
        let fields: [Field; 3] = [("from", &from), ("to", &to), ("seconds", &seconds)];
        self.log(self.severity(), "unprotected_interval", &fields);
        self.past_lapses += length;
    }

    pub fn end_lapse(&mut self, time: SystemTime) {
        let (from, length) = (self.safe_until, self.lapse_until(time));
        if self.is_in_lapse && self.is_lapse_in_doubt && self.unsettled.len() < MAX_UNSETTLED {
            self.unsettled.push((from, length));
        } else if self.is_in_lapse {
            self.report_lapse(from, length);
        }
        (self.is_in_lapse, self.is_lapse_in_doubt, self.safe_until) = (false, false, time);
    }

    /// The guest has turned out to need protection, so each time without it was a lapse.
    pub fn confirm_lapses(&mut self) {
        self.is_lapse_in_doubt = false;
        for (from, length) in std::mem::take(&mut self.unsettled) {
            self.report_lapse(from, length);
        }
    }

    /// The guest has turned out to need nothing.
    fn dismiss_lapses(&mut self, time: SystemTime) {
        self.end_lapse(time);
        self.unsettled.clear();
    }

    /// The module's latest events give exact times, and the intervals that fell between two looks.
    pub fn absorb(&mut self, events: &[abi::Event]) {
        let next = *self.next_event.get_or_insert_with(|| {
            let first = events.first();
            self.is_in_lapse =
                first.is_none_or(|it| it.number == 0 && it.kind != abi::EVENT_CREATED);
            self.is_lapse_in_doubt = self.is_in_lapse;
            0
        });
        for event in events.iter().filter(|event| event.number >= next) {
            let time = UNIX_EPOCH + Duration::from_nanos(event.time);
            match event.kind {
                abi::EVENT_PROTECTED | abi::EVENT_HELD => self.end_lapse(time),
                abi::EVENT_STANDING_BY => self.dismiss_lapses(time),
                abi::EVENT_UNPROTECTED if !self.is_in_lapse => {
                    (self.is_in_lapse, self.is_lapse_in_doubt) = (true, true);
                    self.safe_until = time;
                }
                abi::EVENT_KERNEL_ENDED => {
                    // What the next kernel has says nothing of this one, which ran processes.
                    self.confirm_lapses();
                    if std::mem::take(&mut self.is_on_standby) {
                        let reason = "another kernel may be starting, so protection is on";
                        self.log(Priority::Info, "standby_ended", &[("reason", &reason)]);
                    }
                }
                _ => {}
            }
            self.next_event = Some(event.number.saturating_add(1));
        }
    }

    /// A guest that could not be examined keeps whatever protection it had.
    pub fn record(&mut self, standing: Standing, reason: Option<String>) {
        let is_news = standing != self.standing || (reason.is_some() && reason != self.reason);
        self.standing = standing;
        match self.state() {
            Some(State::GuestKpti | State::NotAffected) => self.dismiss_lapses(SystemTime::now()),
            Some(State::Protected | State::Armed | State::Held) => {
                self.end_lapse(SystemTime::now())
            }
            Some(State::Unprotected | State::Exposed) => {
                self.confirm_lapses();
                self.is_in_lapse = true;
            }
            None => self.verdicts.clear(),
        }
        if !is_news {
            return;
        }

        self.reason = reason;
        let (mode, reason) = (mode_name(standing), self.reason.as_deref().unwrap_or(""));
        let since = format_rfc3339_millis(self.safe_until).to_string();
        let (priority, detail): (_, Field) = if self.is_isolated() {
            (Priority::Info, ("mode", &mode))
        } else {
            (self.severity(), ("since", &since))
        };
        let fields = [detail, ("reason", &reason)];
        self.log(priority, state_name(standing), &fields);
    }

    pub fn set_over_budget(&mut self, over: bool) {
        match (self.over_budget, over) {
            (false, true) => self.log(self.severity(), "over_budget", &[]),
            (true, false) => self.log(Priority::Info, "within_budget", &[]),
            _ => {}
        }
        self.over_budget = over;
    }
}

#[cfg(test)]
mod tests {
    use abi::{
        EVENT_CREATED, EVENT_GATES_PLACED, EVENT_KERNEL_ENDED, EVENT_PROTECTED, EVENT_STANDING_BY,
        EVENT_UNPROTECTED,
    };

    use super::*;

    /// For a VM that started at second 0, with these events from the number `first` on.
    fn seconds_unprotected(first: u32, history: &[(u32, u64)]) -> u64 {
        let event = |(number, &(kind, second)): (u32, &(u32, u64))| abi::Event {
            time: second * 1_000_000_000,
            kind,
            number,
        };
        let events: Vec<_> = (first..).zip(history).map(event).collect();
        let mut ledger = Ledger::new(&VmProcess::default(), Level::Off, UNIX_EPOCH);
        ledger.absorb(&events);
        ledger.absorb(&events);
        ledger.record(None, Some("no answer".into()));
        ledger.confirm_lapses();
        ledger.tally(SystemTime::now());
        ledger.unprotected_time.as_secs()
    }

    #[test]
    fn the_total_never_falls() {
        let at = |second| UNIX_EPOCH + Duration::from_secs(second);
        let mut ledger = Ledger::new(&VmProcess::default(), Level::Off, at(0));
        ledger.absorb(&[]);
        ledger.confirm_lapses();
        ledger.tally(at(9));
        ledger.end_lapse(at(8));
        ledger.tally(at(10));
        assert_eq!(ledger.unprotected_time.as_secs(), 9);
        ledger.is_in_lapse = true;
        ledger.tally(at(9));
        assert_eq!(ledger.unprotected_time.as_secs(), 10);
    }

    #[test]
    fn a_guest_with_its_own_kpti_has_had_no_lapse() {
        let (armed, left) = ((EVENT_PROTECTED, 5), (EVENT_STANDING_BY, 9));
        assert_eq!(seconds_unprotected(0, &[left]), 0);
        assert_eq!(seconds_unprotected(0, &[armed, left]), 0);
        let by_hand = [left, (EVENT_UNPROTECTED, 10), (EVENT_STANDING_BY, 12)];
        assert_eq!(seconds_unprotected(0, &by_hand), 0);
        let patched_later = [armed, (EVENT_KERNEL_ENDED, 7), left];
        assert_eq!(seconds_unprotected(0, &patched_later), 5);
    }

    #[test]
    fn counts_each_interval_once_and_invents_none() {
        let between_looks = [
            (EVENT_CREATED, 1),
            (EVENT_UNPROTECTED, 10),
            (EVENT_PROTECTED, 13),
        ];
        assert_eq!(seconds_unprotected(0, &between_looks), 3);
        assert_eq!(seconds_unprotected(0, &[(EVENT_CREATED, 1)]), 0);
        assert_eq!(seconds_unprotected(0, &[(EVENT_PROTECTED, 5)]), 5);
        assert_eq!(seconds_unprotected(70, &[(EVENT_GATES_PLACED, 900)]), 0);
    }
}
