//! Renders the results of the `louver vm` benchmarks as one page of HTML, with its plots inline, so that it needs no
//! other file. The reports on libraries and ghosts reuse its header and its tables.

use std::collections::BTreeMap;

use anyhow::Result;
use plotters::style::RGBColor;

use crate::plot::{Group, bars};
use crate::results::{Reckoning, Results};
use crate::tables::{Table, details, summary};

pub const HEAD: &str = "<!doctype html><html lang=en><meta charset=utf-8><title>Louver's benchmarks</title>\
    <style>body{font:15px sans-serif;margin:2em}table{border-collapse:collapse;margin:1em 0}\
    caption{font-weight:bold;text-align:left}td,th{padding:2px 10px;text-align:right}\
    td:first-child{text-align:left}tr:nth-child(even){background:#f2f2f2}svg{vertical-align:top}</style>\
    <h1>Louver's benchmarks</h1>";
const EMULATED: &str = "<p>Nothing here has run on real hardware. Counts come from Bochs, and \
    overheads from a model of them, which docs/vm/bench.md explains. The paper's figures are timed.";

const PALE_ORANGE: RGBColor = RGBColor(253, 190, 133);
const ORANGE: RGBColor = RGBColor(217, 95, 2);
const PALE_BLUE: RGBColor = RGBColor(158, 202, 225);
const BLUE: RGBColor = RGBColor(33, 102, 172);

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}

pub fn html(table: &Table) -> String {
    let row = |(index, cells): (usize, &Vec<String>)| {
        let tag = if index == 0 { "<th>" } else { "<td>" };
        cells
            .iter()
            .fold("\n<tr>".to_owned(), |row, cell| row + tag + &escape(cell))
    };
    let rows: String = table.rows.iter().enumerate().map(row).collect();
    format!(
        "<table><caption>{}</caption>{rows}</table>\n",
        escape(&table.title)
    )
}

fn beside_paper(reckoning: &Reckoning, applications: bool) -> Vec<Group> {
    let figures = reckoning
        .paper
        .iter()
        .filter(|one| one.is_application == applications);
    figures
        .map(|one| {
            let shares = vec![
                Some(one.paper_kpti),
                Some(one.kpti),
                Some(one.paper_epti),
                one.louver,
            ];
            (one.name.to_owned(), shares)
        })
        .collect()
}

fn by_workload(reckoning: &Reckoning) -> Vec<Group> {
    let mut groups = BTreeMap::new();
    for comparison in reckoning
        .comparisons
        .iter()
        .filter(|one| one.case.family() != "lmbench" && one.overhead("kpti").is_some())
    {
        let shares = groups
            .entry(comparison.case.title())
            .or_insert_with(|| vec![None; 4]);
        let place = usize::from(comparison.case.pcid);
        shares[place] = comparison.overhead("kpti");
        shares[place + 2] = comparison.overhead("louver");
    }
    groups.into_iter().collect()
}

fn plots(reckoning: &Reckoning) -> Result<String> {
    let colours = [PALE_ORANGE, ORANGE, PALE_BLUE, BLUE];
    let with_paper = ["KPTI, the paper", "KPTI, here", "EPTI, the paper", "Louver"];
    let with_pcid = ["KPTI", "KPTI, PCID", "Louver", "Louver, PCID"];
    let all = [
        ("Applications", with_paper, beside_paper(reckoning, true)),
        (
            "The operations of Table 2",
            with_paper,
            beside_paper(reckoning, false),
        ),
        ("Each workload", with_pcid, by_workload(reckoning)),
    ];
    let drawn = all.iter().filter(|(_, _, groups)| !groups.is_empty());
    drawn
        .map(|(title, names, groups)| {
            let series = Vec::from_iter(names.iter().copied().zip(colours));
            bars(
                &format!("{title} ({})", reckoning.label.into_str()),
                &series,
                groups,
            )
        })
        .collect()
}

pub fn page(results: &Results) -> Result<String> {
    let mut page = HEAD.to_owned();
    if !results.timed {
        page += EMULATED;
    }
    page.extend(summary(results).iter().map(html));
    for reckoning in &results.reckonings {
        page += &format!(
            "<h2>{}</h2>\n{}",
            escape(&reckoning.name),
            plots(reckoning)?
        );
        page += "<details><summary>Each figure, and its profile</summary>";
        page.extend(details(reckoning).iter().map(html));
        page += "</details>\n";
    }
    Ok(page)
}
