//! The published figures that the benchmarks of `louver vm` are set beside, each with the workloads of ours that stand
//! for it. They are from section 6 of "EPTI: Efficient Defence against Meltdown Attack for Unpatched VMs".

use serde::Serialize;

use crate::compare::{Comparison, mean_overhead};
use crate::records::Case;

/// One of the paper's results, and which of our cases stand for it. Those have PCID: the paper's
/// KPTI adds too little to a null system call to have flushed the TLB.
struct Figure {
    name: &'static str,
    /// A workload, or a family of them.
    ours: &'static str,
    part: &'static str,
    kpti: f64,
    epti: f64,
}

const fn overheads(name: &'static str, ours: &'static str, kpti: f64, epti: f64) -> Figure {
    Figure {
        name,
        ours,
        part: "main",
        kpti: kpti / 100.0,
        epti: epti / 100.0,
    }
}

/// From the microseconds of Table 2.
const fn times(ours: &'static str, linux: f64, kpti: f64, epti: f64) -> Figure {
    overheads(
        ours,
        ours,
        100.0 * (1.0 - linux / kpti),
        100.0 * (1.0 - linux / epti),
    )
}

const FIGURES: [Figure; 16] = [
    times("lmbench-null-syscall", 0.04, 0.16, 0.12),
    times("lmbench-null-io", 0.07, 0.2, 0.16),
    times("lmbench-open-close", 0.70, 0.93, 0.83),
    times("lmbench-signal", 0.68, 0.81, 0.76),
    times("lmbench-fork", 72.9, 79.0, 75.0),
    times("lmbench-exec", 212.0, 243.0, 221.0),
    times("lmbench-context-switch", 6.07, 7.37, 6.39),
    overheads("CPU-bound", "cpu", 0.0, 0.0),
    overheads("fs_mark, one thread", "fsmark-1", 6.5, 1.1),
    overheads("Redis", "redis", 12.0, 6.0),
    overheads("pgbench, most readers", "pgbench-ro-16", 12.0, 4.0),
    overheads("YCSB", "ycsb", 7.0, 2.0),
    overheads("Apache", "apache", 16.5, 10.0),
    overheads("nginx, at worst", "nginx-1", 18.0, 12.0),
    Figure {
        part: "vms",
        ..overheads("nginx in several VMs", "nginx", 16.0, 9.0)
    },
    overheads("Apache, four clients", "apache-4", 17.0, 10.0),
];

/// Table 3: the exits of EPTI-No, EPTI-CR3 and EPTI-CR3+L3, in runs far longer than ours.
pub const EXITS: [(&str, [u64; 3]); 5] = [
    ("redis-set-1", [540, 464, 0]),
    ("redis-set-8", [385, 315, 0]),
    ("apache-4", [45_406, 225, 0]),
    ("apache-32", [40_149, 623, 0]),
    ("build-j8", [609_659, 551_023, 0]),
];

/// Overheads, the paper's beside ours.
#[derive(Debug, Serialize)]
pub struct Beside {
    pub name: &'static str,
    /// The model is fitted to the applications, so the others test it.
    pub is_application: bool,
    pub paper_kpti: f64,
    pub kpti: f64,
    pub paper_epti: f64,
    pub louver: Option<f64>,
}

pub fn beside(all: &[Comparison]) -> Vec<Beside> {
    let one = |figure: &Figure| {
        let stands_for = |case: &Case| {
            case.pcid
                && case.part == figure.part
                && [&case.workload, case.family()].contains(&figure.ours)
        };
        Some(Beside {
            name: figure.name,
            is_application: !figure.ours.starts_with("lmbench"),
            paper_kpti: figure.kpti,
            kpti: mean_overhead(all, "kpti", stands_for)?,
            paper_epti: figure.epti,
            louver: mean_overhead(all, "louver", stands_for),
        })
    };
    FIGURES.iter().filter_map(one).collect()
}
