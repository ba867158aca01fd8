//! The cost model, which estimates cycles from what the emulator has counted, since an emulator's own time means
//! nothing.
//!
//! Each instruction, VMFUNC, CR3 write, TLB miss and VM exit is given a price from a table of [`Costs`].
//! `docs/vm/bench.md` has the formula and its sources.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::records::Round;

/// What a string instruction moves in the time of one ordinary instruction.
const STRING_BYTES: f64 = 32.0;

/// In cycles.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Costs {
    pub instruction: f64,
    pub vmfunc: f64,
    pub cr3_write: f64,
    pub tlb_refill: f64,
    pub tlb_walk: f64,
    pub exit: f64,
}

pub struct Published {
    pub name: &'static str,
    pub costs: Costs,
    /// What that paper measured KPTI to add to a null system call.
    pub kpti_syscall: f64,
}

const fn published(
    name: &'static str,
    vmfunc: f64,
    cr3_write: f64,
    kpti_syscall: f64,
) -> Published {
    let costs = Costs {
        // As a whole run fits it. It stands only where the parts to fit to have not run.
        instruction: 0.55,
        vmfunc,
        cr3_write,
        tlb_refill: 7.0,
        tlb_walk: 120.0,
        exit: 1694.0,
    };
    Published {
        name,
        costs,
        kpti_syscall,
    }
}

pub const TABLES: [Published; 2] = [
    published("EPTI", 160.0, 300.0, 432.0),
    published("Hodor", 109.0, 186.0, 337.0),
];

/// The parts of one operation's cost, by name.
pub type Profile = BTreeMap<&'static str, f64>;

fn terms(round: &Round, costs: Option<&Costs>) -> Vec<(&'static str, f64)> {
    let Some((counts, costs)) = round.counts.zip(costs) else {
        return Vec::from_iter(round.nanoseconds.map(|time| ("nanoseconds", time)));
    };
    let work =
        |instructions: f64, bytes: f64| (instructions + bytes / STRING_BYTES) * costs.instruction;
    vec![
        (
            "guest_instructions",
            work(counts.instructions.guest, counts.string_bytes.guest),
        ),
        (
            "host_instructions",
            work(counts.instructions.host, counts.string_bytes.host),
        ),
        ("vmfuncs", counts.vmfuncs.total() * costs.vmfunc),
        ("cr3_writes", counts.cr3_writes.total() * costs.cr3_write),
        (
            "tlb_misses",
            counts.tlb_refills.total() * costs.tlb_refill
                + counts.tlb_walks.total() * costs.tlb_walk,
        ),
        ("exits", counts.exits.total() * costs.exit),
    ]
}

/// The mean over the rounds: in cycles with `costs`, and without them in nanoseconds.
pub fn profile(rounds: &[&Round], costs: Option<&Costs>) -> Profile {
    let mut profile = Profile::new();
    for round in rounds {
        for (name, cost) in terms(round, costs) {
            *profile.entry(name).or_default() +=
                cost / (round.operations as f64 * rounds.len() as f64);
        }
    }
    profile
}

pub fn cost(rounds: &[&Round], costs: Option<&Costs>) -> f64 {
    profile(rounds, costs).values().sum()
}

pub fn mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let values = Vec::from_iter(values);
    (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
}
