//! Fits the cost model's free parameters, so that its estimates for a guest with KPTI match what the papers measured
//! for KPTI. Louver's own runs play no part, so the fit cannot flatter them.

use crate::compare::compare;
use crate::model::{Costs, cost, mean};
use crate::paper::{Beside, beside};
use crate::records::Records;

/// The root mean square of the model's misses, over the paper's applications or its operations.
pub fn error(figures: &[Beside], applications: bool) -> Option<f64> {
    let chosen = figures
        .iter()
        .filter(|figure| figure.is_application == applications);
    mean(chosen.map(|figure| (figure.kpti - figure.paper_kpti).powi(2))).map(f64::sqrt)
}

/// Chooses the cost of an instruction, from a tenth of a cycle to four. `complete` may derive
/// other costs from it. With nothing to fit to, it stays as it is.
pub fn fit(
    records: &Records,
    published: Costs,
    complete: impl Fn(Costs) -> Option<Costs>,
) -> Option<Costs> {
    let candidates = (2..=80).filter_map(|twentieths| {
        let costs = complete(Costs {
            instruction: f64::from(twentieths) / 20.0,
            ..published
        })?;
        Some((
            error(&beside(&compare(records, Some(&costs))), true)?,
            costs,
        ))
    });
    let best = candidates.min_by(|a, b| a.0.total_cmp(&b.0));
    best.map(|(_, costs)| costs).or_else(|| complete(published))
}

/// Two CR3 writes, as published, cost more than the same papers measured for all of KPTI. This
/// makes them so cheap that KPTI with PCID adds `cycles` to a null system call.
pub fn with_measured_kpti(records: &Records, costs: Costs, cycles: f64) -> Option<Costs> {
    let cases = records.by_case();
    let (_, systems) = cases
        .iter()
        .find(|(case, _)| case.is_main() && case.pcid && case.workload == "lmbench-null-syscall")?;
    let (kpti, plain) = (systems.get("kpti")?, systems.get("plain")?);
    let added = |cr3_write| {
        let costs = Costs { cr3_write, ..costs };
        cost(kpti, Some(&costs)) - cost(plain, Some(&costs))
    };
    Some(Costs {
        cr3_write: (cycles - added(0.0)) / (added(1.0) - added(0.0)),
        ..costs
    })
}
