//! Works out each system's overhead. A *system* is what protects the guest, such as KPTI or one of Louver's modes, and
//! it is set against the plain, unprotected guest in the same *case*: the same workload, processor and other settings.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::model::{Costs, Profile, cost, mean, profile};
use crate::records::{Case, Records, Round};

const SERVERS: [&str; 6] = ["fsmark", "redis", "pgbench", "ycsb", "apache", "nginx"];

#[derive(Debug, Serialize)]
pub struct Outcome {
    /// Of one operation.
    pub cost: f64,
    /// The share of the plain guest's throughput that is lost, as the paper reckons it.
    pub overhead: f64,
    /// Between its dearest round and its cheapest, as a share of the cost. One round has none.
    pub spread: Option<f64>,
    /// What it adds to the plain guest's cost.
    pub added: Profile,
}

#[derive(Debug, Serialize)]
pub struct Comparison {
    #[serde(flatten)]
    pub case: Case,
    pub systems: BTreeMap<String, Outcome>,
}

impl Comparison {
    pub fn overhead(&self, system: &str) -> Option<f64> {
        Some(self.systems.get(system)?.overhead)
    }
}

fn outcome(rounds: &[&Round], plain: &[&Round], costs: Option<&Costs>) -> Outcome {
    let (own, baseline) = (cost(rounds, costs), profile(plain, costs));
    let each = || rounds.iter().map(|round| cost(&[round], costs));
    let added = profile(rounds, costs).into_iter();
    Outcome {
        cost: own,
        overhead: 1.0 - cost(plain, costs) / own,
        spread: (rounds.len() > 1)
            .then(|| (each().fold(0.0, f64::max) - each().fold(f64::INFINITY, f64::min)) / own),
        added: added
            .map(|(name, part)| (name, part - baseline[name]))
            .collect(),
    }
}

/// A case without a plain guest is left out.
pub fn compare(records: &Records, costs: Option<&Costs>) -> Vec<Comparison> {
    let cases = records.by_case().into_iter();
    cases
        .filter_map(|(case, systems)| {
            let plain = systems.get("plain")?;
            let judge = |(name, rounds): (&&str, &Vec<&Round>)| {
                (name.to_string(), outcome(rounds, plain, costs))
            };
            Some(Comparison {
                case: case.clone(),
                systems: systems.iter().map(judge).collect(),
            })
        })
        .collect()
}

pub fn mean_overhead(
    all: &[Comparison],
    system: &str,
    wanted: impl Fn(&Case) -> bool,
) -> Option<f64> {
    let chosen = all.iter().filter(|comparison| wanted(&comparison.case));
    mean(chosen.filter_map(|comparison| comparison.overhead(system)))
}

/// Each of the paper's six server applications counts once.
#[derive(Debug, Serialize)]
pub struct ServerMean {
    pub pcid: bool,
    pub kpti: f64,
    pub louver: f64,
    pub ratio: f64,
}

pub fn server_mean(all: &[Comparison], part: &str, pcid: bool) -> Option<ServerMean> {
    let of = |system| {
        let families = SERVERS.map(|family| {
            mean_overhead(all, system, |case| {
                case.part == part && case.pcid == pcid && case.family() == family
            })
        });
        mean(families.into_iter().collect::<Option<Vec<_>>>()?)
    };
    let (kpti, louver) = (of("kpti")?, of("louver")?);
    Some(ServerMean {
        pcid,
        kpti,
        louver,
        ratio: louver / kpti,
    })
}
