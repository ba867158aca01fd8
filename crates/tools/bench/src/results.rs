//! Gathers all that a run of the `louver vm` benchmarks has found into [`Results`], which is written as `results.json`,
//! and from which the tables and the page are made. A [`Label`] says whether a figure is counted, modelled or timed.

use anyhow::Result;
use serde::Serialize;
use strum::IntoStaticStr;

use crate::calibrate::{error, fit, with_measured_kpti};
use crate::compare::{Comparison, ServerMean, compare, server_mean};
use crate::forecasts::{Foretold, foretold};
use crate::model::{Costs, TABLES};
use crate::paper::{Beside, beside};
use crate::records::Records;
use crate::targets::{Target, targets};

const FORMAT: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum Label {
    Counted,
    Modelled,
    Timed,
}

/// The comparisons under one table of costs, or by the clock.
#[derive(Debug, Serialize)]
pub struct Reckoning {
    pub name: String,
    pub label: Label,
    pub costs: Option<Costs>,
    /// How far its overheads for KPTI lie from the paper's.
    pub error_on_applications: Option<f64>,
    pub error_on_operations: Option<f64>,
    pub server_means: Vec<ServerMean>,
    pub paper: Vec<Beside>,
    pub forecasts: Vec<Foretold>,
    pub comparisons: Vec<Comparison>,
}

impl Reckoning {
    fn new(records: &Records, name: String, costs: Option<Costs>) -> Self {
        let comparisons = compare(records, costs.as_ref());
        let paper = beside(&comparisons);
        let means = [false, true].map(|pcid| server_mean(&comparisons, "main", pcid));
        Self {
            name,
            label: costs.map_or(Label::Timed, |_| Label::Modelled),
            costs,
            error_on_applications: error(&paper, true),
            error_on_operations: error(&paper, false),
            server_means: means.into_iter().flatten().collect(),
            paper,
            forecasts: foretold(records, &comparisons, costs.as_ref()),
            comparisons,
        }
    }
}

fn modelled(records: &Records) -> Vec<Reckoning> {
    let as_published = TABLES.map(|table| (table.name.to_owned(), fit(records, table.costs, Some)));
    let as_measured = TABLES.map(|table| {
        let complete = |costs| with_measured_kpti(records, costs, table.kpti_syscall);
        (
            format!("{}, measured KPTI", table.name),
            fit(records, table.costs, complete),
        )
    });
    let all = as_published.into_iter().chain(as_measured);
    all.filter(|(_, costs)| costs.is_some())
        .map(|(name, costs)| Reckoning::new(records, name, costs))
        .collect()
}

#[derive(Debug, Serialize)]
pub struct Results<'a> {
    pub format: u32,
    pub timed: bool,
    pub targets: Vec<Target>,
    pub reckonings: Vec<Reckoning>,
    pub records: &'a Records,
}

impl<'a> Results<'a> {
    pub fn of(records: &'a Records) -> Result<Self> {
        let timed = records.are_timed()?;
        let reckonings = if timed {
            vec![Reckoning::new(records, "This host".to_owned(), None)]
        } else {
            modelled(records)
        };
        Ok(Self {
            format: FORMAT,
            timed,
            targets: targets(records, &reckonings, timed),
            reckonings,
            records,
        })
    }
}
