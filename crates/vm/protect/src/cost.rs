//! Foretells what each mode would cost a running guest: the rate of its *round trips* from user mode to its kernel and
//! back, times what the mode adds to one.

use std::fmt::{self, Display};
use std::time::Duration;
use std::{fs, io};

use louver_sys::perf::Event;
use serde::Serialize;

use crate::host;
use crate::sample::{Tally, Total, time_polled};
use crate::status::Mode;
use crate::trial::{Timings, Trial};

/// BR_INST_RETIRED.FAR_BRANCH of Intel's large cores. In user mode that is each system call, interrupt and fault.
const FAR_BRANCHES: u64 = 0x40c4;
const COUNTERS_NAME: &str = "/sys/bus/event_source/devices/cpu/caps/pmu_name";

/// The cycles that a round trip gains on a host with no self-test, by the model of docs/vm/bench.md: two VMFUNCs and
/// the gates' instructions, or two VM exits and theirs.
const PUBLISHED_GATES: f64 = 2.0 * 160.0 + 14.0 * 0.55;
const PUBLISHED_TRAP: f64 = 2.0 * (1694.0 + 1709.0 * 0.55);
/// Two EPTs share the TLB, which a loop of bare round trips does not show. This is the benchmark's mean for one.
const TLB_MISSES: f64 = 65.0;

const NO_COUNTERS: &str =
    "the cost, since this host has no performance counter for a guest's system calls";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Basis {
    SelfTest,
    Published,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Price {
    /// What a round trip gains.
    pub cycles: f64,
    /// The share of the guest's throughput that it would lose, from 0 to 1.
    pub loss: f64,
}

#[derive(Debug, Serialize)]
pub struct Cost {
    pub round_trips: u64,
    /// The processor time in which it has made them.
    pub busy_seconds: f64,
    /// That time holds KVM's polling in halts, which could not be read. Each loss is then the least that it can be.
    pub includes_polling: bool,
    pub basis: Basis,
    /// None for a guest that cannot have gates.
    pub gates: Option<Price>,
    pub trap: Price,
}

struct Tariff {
    basis: Basis,
    hertz: f64,
    gates: Option<f64>,
    trap: f64,
}

impl Tariff {
    fn timed(timings: Timings) -> Self {
        let costs = timings.system_call;
        let added = |ticks: u64| ticks.saturating_sub(costs.plain) as f64 + TLB_MISSES;
        Self {
            basis: Basis::SelfTest,
            hertz: f64::from(timings.tsc_khz) * 1e3,
            gates: costs.gates.map(added),
            trap: added(costs.trap),
        }
    }

    fn of_this_host() -> Option<Self> {
        if let Some(timings) = Trial::kept().and_then(|trial| trial.timings) {
            return Some(Self::timed(timings));
        }
        let cpuinfo = host::cpuinfo();
        // Under another hypervisor, both cost many times more.
        if host::is_nested(&cpuinfo) {
            return None;
        }
        Some(Self {
            basis: Basis::Published,
            // This is twice the nominal rate, where "cpu MHz" is that of a core which may be idle.
            hertz: host::field(&cpuinfo, "bogomips")?.parse::<f64>().ok()? / 2.0 * 1e6,
            gates: Some(PUBLISHED_GATES + TLB_MISSES),
            trap: PUBLISHED_TRAP + TLB_MISSES,
        })
    }

    /// The guest's time holds the cost of its `present` mode already.
    fn apply(&self, seen: Total, present: Option<Mode>) -> Cost {
        let trips = seen.count as f64;
        let paid = match present {
            Some(Mode::Gates) => self.gates.unwrap_or(0.0),
            Some(Mode::Trap) => self.trap,
            None | Some(Mode::None) => 0.0,
        };
        let plain = (seen.busy.as_secs_f64() * self.hertz - trips * paid).max(1.0);
        let price = |cycles: f64| Price {
            cycles,
            loss: trips * cycles / (plain + trips * cycles),
        };
        Cost {
            round_trips: seen.count,
            busy_seconds: seen.busy.as_secs_f64(),
            includes_polling: false,
            basis: self.basis,
            gates: self.gates.map(price),
            trap: price(self.trap),
        }
    }
}

/// A count of round trips that is under way.
pub struct Meter {
    tariff: Tariff,
    tally: Tally,
    pid: i32,
    polled: Option<Duration>,
}

impl Meter {
    /// The error says what cannot be told, and why.
    pub fn start(pid: i32) -> Result<Self, String> {
        let name = fs::read_to_string(COUNTERS_NAME).map_err(|_| NO_COUNTERS)?;
        // Atoms and Xeon Phis give that number to another event.
        if name.contains("mont") || name.contains("knights") {
            return Err(NO_COUNTERS.into());
        }
        Ok(Self {
            tariff: Tariff::of_this_host()
                .ok_or("the cost, until this host has passed `louver vm self-test`")?,
            tally: Tally::start(pid, Event::InGuestsUserMode(FAR_BRANCHES)).map_err(uncounted)?,
            pid,
            polled: time_polled(pid),
        })
    }

    pub fn finish(self, present: Option<Mode>) -> Result<Cost, String> {
        let polled =
            (time_polled(self.pid).zip(self.polled)).map(|(now, then)| now.saturating_sub(then));
        let mut seen = self.tally.total().map_err(uncounted)?;
        seen.busy = seen.busy.saturating_sub(polled.unwrap_or_default());
        if seen.count == 0 || seen.busy == Duration::ZERO {
            return Err(
                "the cost, since no process of the guest's has run meanwhile; try again while it works".into(),
            );
        }
        Ok(Cost {
            includes_polling: polled.is_none(),
            ..self.tariff.apply(seen, present)
        })
    }
}

fn uncounted(error: io::Error) -> String {
    format!("the cost, since the guest's system calls cannot be counted: {error}")
}

impl Display for Price {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match 100.0 * self.loss {
            ..1.0 => write!(out, "under 1%"),
            percent => write!(out, "about {percent:.0}%"),
        }
    }
}

impl Display for Cost {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let rate = self.round_trips as f64 / self.busy_seconds;
        write!(
            out,
            "at {rate:.0} entries to its kernel in a busy second, it would lose "
        )?;
        if let Some(gates) = self.gates {
            write!(out, "{gates} with gates, and ")?;
        }
        let basis = match self.basis {
            Basis::SelfTest => "this host's self-test",
            Basis::Published => "published costs",
        };
        write!(out, "{} in trap mode, modelled from {basis}", self.trap)?;
        if self.includes_polling {
            write!(
                out,
                "; more if it idles, since debugfs does not show how long KVM polls for it"
            )?;
        }
        Ok(())
    }
}

#[test]
fn a_protected_guest_gets_the_forecast_that_it_would_unprotected() {
    let tariff = Tariff {
        basis: Basis::SelfTest,
        hertz: 1e9,
        gates: Some(250.0),
        trap: 3000.0,
    };
    for (present, milliseconds) in [
        (None, 1000),
        (Some(Mode::Gates), 1250),
        (Some(Mode::Trap), 4000),
    ] {
        let seen = Total {
            count: 1_000_000,
            busy: Duration::from_millis(milliseconds),
        };
        let said = tariff.apply(seen, present).to_string();
        assert!(
            said.contains("about 20% with gates, and about 75% in trap mode"),
            "{said}"
        );
    }
}
