//! Sets what `protect --dry-run` has foretold for each server beside what that server has then lost.

use serde::Serialize;

use crate::compare::Comparison;
use crate::model::Costs;
use crate::records::{Forecast, Records};

#[derive(Debug, Serialize)]
pub struct Foretold {
    pub workload: String,
    pub system: &'static str,
    pub forecast: f64,
    pub loss: f64,
}

impl Foretold {
    /// As a share of the loss.
    pub fn error(&self) -> f64 {
        (self.forecast / self.loss - 1.0).abs()
    }
}

/// In the lab the host's clock counts instructions. So with `costs`, the plain guest's modelled cycles take its place.
pub fn foretold(records: &Records, all: &[Comparison], costs: Option<&Costs>) -> Vec<Foretold> {
    let judge = |said: &Forecast, mode: usize, system: &'static str| {
        let comparison = (all.iter())
            .find(|it| it.case.part == "forecast" && it.case.workload == said.workload)?;
        let round = (records.rounds.iter()).find(|it| it.case == comparison.case)?;
        let plain = comparison.systems.get("plain")?.cost * round.operations as f64;
        let added = said.round_trips * said.cycles[mode];
        Some(Foretold {
            workload: said.workload.clone(),
            system,
            forecast: costs.map_or(said.losses[mode], |_| added / (plain + added)),
            loss: comparison.overhead(system)?,
        })
    };
    let each = records.forecasts.iter();
    each.flat_map(|said| [judge(said, 0, "louver"), judge(said, 1, "trap")])
        .flatten()
        .collect()
}
