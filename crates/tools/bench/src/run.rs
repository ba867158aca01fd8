//! Parses the output of `bench/libraries` and `bench/ghosts`: lines of the form `record WORKLOAD SYSTEM NAME=VALUE...`.
//! Other lines are passed over.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::Serialize;

type Figures = BTreeMap<String, f64>;

/// By workload, and then by system.
#[derive(Default, Serialize)]
pub struct Run(BTreeMap<String, BTreeMap<String, Figures>>);

impl Run {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn figure(&self, workload: &str, back_end: &str, name: &str) -> Option<f64> {
        self.0.get(workload)?.get(back_end)?.get(name).copied()
    }

    pub fn read(&mut self, text: &str) -> Result<()> {
        for line in text.lines() {
            let words = Vec::from_iter(line.split_whitespace());
            let ["record", workload, system, figures @ ..] = &words[..] else {
                continue;
            };
            let figures = figures.iter().map(|word| {
                let (name, value) = word.split_once('=')?;
                Some((name.to_owned(), value.parse().ok()?))
            });
            let figures = figures
                .collect::<Option<_>>()
                .with_context(|| format!("{line:?} is not a record"))?;
            (self.0.entry(workload.to_string()).or_default()).insert(system.to_string(), figures);
        }
        Ok(())
    }
}

/// The records of one benchmark: those timed on a real machine, and those counted in the lab.
#[derive(Serialize)]
pub struct Runs {
    format: u32,
    pub timed: Run,
    pub counted: Run,
}

impl Runs {
    pub fn new() -> Self {
        Self {
            format: 1,
            timed: Run::default(),
            counted: Run::default(),
        }
    }

    pub fn read(&mut self, text: &str) -> Result<()> {
        if text.contains(" instructions=") {
            self.counted.read(text)
        } else {
            self.timed.read(text)
        }
    }
}
