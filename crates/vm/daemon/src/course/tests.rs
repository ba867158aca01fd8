//! Tests of the daemon's decisions about one VM, on made-up counters and times.

use super::*;
use crate::policy::{Level, Policy};

const OFF: &str = "off";

struct Guest {
    course: Course,
    counters: Counters,
}

impl Guest {
    /// Protected with gates, and past the first step.
    fn under(level: Level) -> Self {
        let rule = Rule {
            level,
            exit_budget: 1000,
            ..Policy::default().rule_for(None, None, None)
        };
        let counters = Counters {
            at: Instant::now(),
            protected: true,
            has_gates: true,
            mitigations: 1,
            forced: 0,
            sets_forced: false,
            calls: 0,
            kernel_changes: 0,
            vcpus: 2,
            trapped: 0,
            exits: 0,
        };
        let mut course = Course::new(rule, (level == Level::Off).then_some(OFF), counters.at);
        let first = course.next(counters);
        assert_eq!(first == Step::Protect, level != Level::Off);
        Self { course, counters }
    }

    /// The seconds, from 1, in which the step was `wanted`.
    fn run(&mut self, seconds: u32, traps_a_second: u64, wanted: Step) -> Vec<u32> {
        let steps = (1..=seconds).filter(|_| {
            self.counters.at += Duration::from_secs(1);
            self.counters.trapped += traps_a_second;
            self.counters.exits += traps_a_second;
            self.course.next(self.counters) == wanted
        });
        steps.collect()
    }
}

#[test]
fn a_quiet_guest_is_only_checked() {
    assert_eq!(
        Guest::under(Level::Required).run(300, 5, Step::Protect),
        [0; 0]
    );
    assert_eq!(
        Guest::under(Level::Required).run(30, 5, Step::Check),
        [10, 20, 30]
    );
}

#[test]
fn a_guest_that_goes_on_trapping_is_planned_ever_more_seldom() {
    let plans = Guest::under(Level::Required).run(200, 500, Step::Protect);
    assert_eq!(plans, [1, 3, 7, 15, 31, 63, 123, 183]);
}

#[test]
fn a_reboot_is_planned_at_its_first_crossing() {
    let mut guest = Guest::under(Level::Preferred);
    guest.run(70, 500, Step::Protect);
    guest.counters.has_gates = false;
    assert_eq!(guest.run(5, 0, Step::Protect), [0; 0]);
    assert_eq!(guest.run(1, 1, Step::Protect), [1]);
}

#[test]
fn an_unprotected_guest_is_tried_at_once_and_then_every_ten_seconds() {
    let mut guest = Guest::under(Level::Preferred);
    guest.counters.protected = false;
    assert_eq!(guest.run(40, 0, Step::Protect), [1, 2, 4, 8, 16, 26, 36]);
}

#[test]
fn a_guest_over_its_budget_is_planned_again_and_never_freed() {
    for level in [Level::Preferred, Level::Required] {
        let mut guest = Guest::under(level);
        // Exits that are no crossings, as a process's SIDT makes them.
        let mut spend = |exits: u64| {
            guest.counters.at += Duration::from_secs(1);
            guest.counters.exits += exits;
            let step = guest.course.next(guest.counters);
            assert!(!matches!(step, Step::LeaveUnprotected(..)));
            (step == Step::Protect, guest.course.is_over_budget())
        };
        assert!((0..100).all(|_| spend(2000) == (false, false)));
        assert!((0..29).all(|_| spend(2001) == (false, false)));
        assert_eq!(spend(2001), (true, true));
        assert!((0..1000).all(|_| spend(1_000_000).1));
        assert_eq!(spend(0), (false, false));
    }
}

#[test]
fn a_call_is_answered_at_once() {
    let mut guest = Guest::under(Level::Preferred);
    guest.run(70, 500, Step::Protect);
    guest.counters.calls += 1;
    assert_eq!(guest.run(30, 0, Step::Protect), [1]);
}

#[test]
fn weaker_mitigations_are_undone_at_once() {
    let mut guest = Guest::under(Level::Required);
    guest.course.planned_mitigations = Some(1);
    guest.run(70, 500, Step::Protect);
    guest.counters.mitigations = 0;
    assert_eq!(guest.run(1, 0, Step::Protect), [1]);
    guest.counters.mitigations = 1;
    assert_eq!(guest.run(100, 0, Step::Protect), [0; 0]);
}

#[test]
fn off_is_off() {
    let mut guest = Guest::under(Level::Off);
    guest.counters.protected = false;
    let steps = [0; 12].map(|_| {
        guest.counters.at += Duration::from_secs(1);
        guest.course.next(guest.counters)
    });
    let looks = std::array::from_fn(|second| Step::LeaveUnprotected(OFF, second % 10 == 9));
    assert_eq!(steps, looks);
}

#[test]
fn a_guest_that_is_left_alone_is_paused_only_while_its_kernel_is_new() {
    let mut guest = Guest::under(Level::Off);
    let look = Step::LeaveUnprotected(OFF, true);
    guest.counters.protected = false;
    assert_eq!(guest.run(1000, 0, look), [10, 20, 30, 40, 50]);
    guest.counters.kernel_changes += 1;
    assert_eq!(guest.run(1000, 0, look), [1, 11, 21, 31, 41, 51]);
}

#[test]
fn a_guest_on_record_as_isolated_is_looked_at_each_minute() {
    let mut guest = Guest::under(Level::Off);
    let look = Step::LeaveUnprotected(OFF, true);
    guest.counters.protected = false;
    guest.run(1000, 0, look);
    guest.course.look_again_later(guest.counters.at);
    assert_eq!(guest.run(1000, 0, look), [60]);
}

#[test]
fn a_guest_with_only_forced_bits_is_looked_at_for_good_and_at_each_change() {
    let (mut guest, look) = (Guest::under(Level::Off), Step::LeaveUnprotected(OFF, true));
    (guest.counters.protected, guest.counters.forced) = (false, 1);
    assert_eq!(guest.run(105, 0, look).len(), 11);
    guest.counters.sets_forced = true;
    assert_eq!(guest.run(3, 0, look), [1]);
    guest.counters.kernel_changes += 1;
    assert_eq!(guest.run(3, 0, look), [1]);
}

#[test]
fn a_guest_with_only_forced_bits_can_spend_its_budget() {
    let mut guest = Guest::under(Level::Off);
    (guest.counters.protected, guest.counters.forced) = (false, 1);
    guest.run(40, 1000, Step::Wait);
    assert!(!guest.course.is_over_budget());
    guest.run(40, 5000, Step::Wait);
    assert!(guest.course.is_over_budget());
}
