//! Parses the input of the report on `louver vm`: what the scripts in `bench/host` print, one JSON record a line.
//!
//! Most records are a [`Round`], one run of a workload. The others give the cost of single crossings between user mode
//! and the kernel, of the exit path, and of protection in memory and pauses.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Count {
    pub host: f64,
    pub guest: f64,
}

impl Count {
    pub fn total(self) -> f64 {
        self.host + self.guest
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Counts {
    pub instructions: Count,
    pub exits: Count,
    pub vmfuncs: Count,
    pub cr3_writes: Count,
    pub string_bytes: Count,
    pub tlb_refills: Count,
    pub tlb_walks: Count,
}

/// All that two runs must share if they are to be compared.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct Case {
    /// The first word of its name in `bench/run`.
    pub part: String,
    pub processor: String,
    pub vms: u32,
    pub kernel: String,
    pub workload: String,
    pub pcid: bool,
}

impl Case {
    pub fn is_main(&self) -> bool {
        self.part == "main"
    }

    pub fn family(&self) -> &str {
        self.workload.split('-').next().unwrap_or_default()
    }

    pub fn title(&self) -> String {
        let Self { part, workload, .. } = self;
        match part.as_str() {
            "main" => workload.clone(),
            "kernel" => format!("{workload} on {}", self.kernel),
            "vms" => format!("{workload} in {} VMs", self.vms),
            _ => format!("{workload} ({part})"),
        }
    }
}

/// One run of a workload, with counts in the lab and a time on a real host.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Round {
    #[serde(flatten)]
    pub case: Case,
    pub system: String,
    pub operations: u64,
    pub our_exits: u64,
    pub counts: Option<Counts>,
    pub nanoseconds: Option<f64>,
}

/// The instructions of each kind of crossing.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Crossings {
    pub processor: String,
    pub kernel: String,
    pub pcid: bool,
    pub system: String,
    pub syscall: f64,
    pub interrupt: f64,
    pub user_fault: f64,
    pub kernel_fault: f64,
}

/// The pauses are in ticks of the TSC, which in the lab are instructions.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Footprint {
    pub processor: String,
    pub mib: f64,
    pub vcpus: f64,
    pub pages: String,
    pub longest_pause: f64,
    pub all_pauses: f64,
    pub ticks_per_microsecond: f64,
    pub gained_bytes: f64,
    /// The part of that which is KVM's tables for the two views.
    pub ept_bytes: f64,
    pub stock_huge_pages: f64,
    /// At least so many, in each view.
    pub huge_pages: f64,
}

/// What the dry run has said of one round of the plain guest. Each pair is for gates, and for trap mode.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Forecast {
    pub workload: String,
    pub round_trips: f64,
    pub cycles: [f64; 2],
    pub losses: [f64; 2],
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ExitPath {
    pub vm: String,
    pub instructions: f64,
}

#[derive(Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
enum Record {
    Round(Round),
    Crossings(Crossings),
    Footprint(Footprint),
    Forecast(Forecast),
    ExitPath(ExitPath),
}

#[derive(Debug, Default, Serialize)]
pub struct Records {
    pub rounds: Vec<Round>,
    pub crossings: Vec<Crossings>,
    pub footprints: Vec<Footprint>,
    pub forecasts: Vec<Forecast>,
    pub exit_paths: Vec<ExitPath>,
}

/// The rounds of one case, by system.
pub type Systems<'a> = BTreeMap<&'a str, Vec<&'a Round>>;

impl Records {
    fn add(&mut self, line: &str) -> Result<()> {
        match serde_json::from_str(line)? {
            Record::Round(round) => {
                ensure!(round.operations > 0, "it has no operations");
                ensure!(
                    round.counts.is_some() != round.nanoseconds.is_some(),
                    "it must have either counts or a time"
                );
                self.rounds.push(round);
            }
            Record::Crossings(crossings) => self.crossings.push(crossings),
            Record::Footprint(footprint) => self.footprints.push(footprint),
            Record::Forecast(forecast) => self.forecasts.push(forecast),
            Record::ExitPath(path) => self.exit_paths.push(path),
        }
        Ok(())
    }

    pub fn read(&mut self, text: &str) -> Result<()> {
        (1..)
            .zip(text.lines())
            .try_for_each(|(number, line)| self.add(line).with_context(|| format!("line {number}")))
    }

    /// Whether they come from a real host.
    pub fn are_timed(&self) -> Result<bool> {
        let rounds = self.rounds.iter().map(|round| &round.case.processor);
        let footprints = self.footprints.iter().map(|one| &one.processor);
        let (real, emulated): (Vec<_>, Vec<_>) =
            rounds.chain(footprints).partition(|name| *name == "this");
        ensure!(
            real.is_empty() || emulated.is_empty(),
            "the records come from both the lab and a real host; run all parts again"
        );
        let timed = !real.is_empty();
        ensure!(
            self.rounds
                .iter()
                .all(|round| round.nanoseconds.is_some() == timed),
            "a round from the lab lacks the tracer's counts"
        );
        Ok(timed)
    }

    pub fn by_case(&self) -> BTreeMap<&Case, Systems<'_>> {
        let mut cases = BTreeMap::<_, Systems>::new();
        for round in &self.rounds {
            let systems = cases.entry(&round.case).or_default();
            systems.entry(&round.system).or_default().push(round);
        }
        cases
    }
}
