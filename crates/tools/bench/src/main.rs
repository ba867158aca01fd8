//! `louver-bench`: turns the records that the benchmarks print into JSON, a page of HTML and a summary.
//!
//! It measures nothing itself. Records from a real host have times. Those from the lab's emulator have only counts of
//! instructions, exits and the like, from which a model estimates cycles. docs/vm/bench.md explains the method.
//!
//! For `bench/run`, the benchmarks of `louver vm`, read `records`, `model`, `compare`, `calibrate`, `targets` and
//! `results`, and then `tables` and `page` for the output. `libraries` and `ghosts` each do the whole job for
//! `bench/libraries` and `bench/ghosts`, on records that `run` parses.

mod calibrate;
mod compare;
mod forecasts;
mod ghosts;
mod libraries;
mod model;
mod page;
mod paper;
mod plot;
mod records;
mod results;
mod run;
mod tables;
mod targets;
#[cfg(test)]
mod tests;

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};

use libraries::Libraries;
use records::Records;
use results::Results;
use run::Runs;
use tables::Table;

/// The name and text of each file, and the summary.
type Report = ([(&'static str, String); 2], Vec<Table>);

fn read_all(files: &[PathBuf], mut read: impl FnMut(&str) -> Result<()>) -> Result<()> {
    files.iter().try_for_each(|file| {
        fs::read_to_string(file)
            .map_err(Into::into)
            .and_then(|text| read(&text))
            .with_context(|| format!("cannot read {}", file.display()))
    })
}

fn report_vms(files: &[PathBuf]) -> Result<Report> {
    let mut records = Records::default();
    read_all(files, |text| records.read(text))?;
    let results = Results::of(&records)?;
    let outputs = [
        ("results.json", serde_json::to_string_pretty(&results)?),
        ("index.html", page::page(&results)?),
    ];
    Ok((outputs, tables::summary(&results)))
}

fn report_libraries(files: &[PathBuf]) -> Result<Report> {
    let mut libraries = Libraries(Runs::new());
    read_all(files, |text| libraries.0.read(text))?;
    let outputs = [
        (
            "libraries.json",
            serde_json::to_string_pretty(&libraries.0)?,
        ),
        ("libraries.html", libraries.page()?),
    ];
    Ok((outputs, libraries.tables()))
}

fn report_ghosts(files: &[PathBuf]) -> Result<Report> {
    let mut ghosts = ghosts::Ghosts(Runs::new());
    read_all(files, |text| ghosts.0.read(text))?;
    let outputs = [
        ("ghosts.json", serde_json::to_string_pretty(&ghosts.0)?),
        ("ghosts.html", ghosts.page()),
    ];
    Ok((outputs, ghosts.tables()))
}

fn main() -> Result<()> {
    let arguments: Vec<PathBuf> = std::env::args_os().skip(1).map(Into::into).collect();
    let (directory, (outputs, summary)) = match &arguments[..] {
        [flag, directory, files @ ..] if flag.as_os_str() == "--libraries" => {
            (directory, report_libraries(files)?)
        }
        [flag, directory, files @ ..] if flag.as_os_str() == "--ghosts" => {
            (directory, report_ghosts(files)?)
        }
        [directory, files @ ..] => (directory, report_vms(files)?),
        [] => bail!("usage: louver-bench [--libraries | --ghosts] DIRECTORY RECORDS..."),
    };
    for table in summary {
        println!("{table}");
    }
    for (name, text) in outputs {
        let path = directory.join(name);
        fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
        println!("Wrote {}", path.display());
    }
    Ok(())
}
