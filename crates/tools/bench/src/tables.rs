//! Lays the results of the `louver vm` benchmarks out as tables, for the terminal and for the page. The reports on
//! libraries and ghosts use its [`Table`] too.

use std::collections::BTreeSet;
use std::fmt;

use crate::compare::Comparison;
use crate::model::mean;
use crate::paper;
use crate::records::{Crossings, Records};
use crate::results::{Reckoning, Results};
use crate::targets::{Bound, Target, added};

const VARIANTS: [&str; 10] = [
    "kpti",
    "louver",
    "roots",
    "cr3",
    "cr3-targets",
    "l3",
    "trap",
    "verw",
    "bhb",
    "fence",
];

pub struct Table {
    pub title: String,
    /// The first is the heading.
    pub rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new(
        title: impl Into<String>,
        heading: &[&str],
        rows: impl IntoIterator<Item = Vec<String>>,
    ) -> Self {
        let heading = heading.iter().map(|cell| cell.to_string()).collect();
        Self {
            title: title.into(),
            rows: [heading].into_iter().chain(rows).collect(),
        }
    }
}

impl fmt::Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let width = |column: usize| {
            self.rows
                .iter()
                .map(|row| row[column].len())
                .max()
                .unwrap_or(0)
        };
        writeln!(out, "{}", self.title)?;
        for row in &self.rows {
            write!(out, "  {:1$}", row[0], width(0))?;
            for (column, cell) in row.iter().enumerate().skip(1) {
                write!(out, "  {cell:>0$}", width(column))?;
            }
            writeln!(out)?;
        }
        Ok(())
    }
}

pub fn row(first: impl Into<String>, others: impl IntoIterator<Item = String>) -> Vec<String> {
    [first.into()].into_iter().chain(others).collect()
}

pub fn number(value: Option<f64>, decimals: usize) -> String {
    value.map_or("-".to_owned(), |value| format!("{value:.decimals$}"))
}

fn percent(share: Option<f64>) -> String {
    number(share.map(|share| 100.0 * share), 2)
}

fn target_row(target: &Target) -> Vec<String> {
    let bound = match target.bound {
        Bound::AtMost(most) => format!("at most {most}"),
        Bound::AtLeast(least) => format!("at least {least}"),
    };
    let verdict = match target.met {
        Some(true) => "met",
        Some(false) => "MISSED",
        None => "not measured",
    };
    let decimals = if target.value.is_some_and(|value| value.fract() == 0.0) {
        0
    } else {
        2
    };
    row(
        &target.what,
        [
            target.label.into_str().to_owned(),
            bound,
            number(target.value, decimals),
            verdict.to_owned(),
        ],
    )
}

fn means(results: &Results) -> Table {
    let one = |reckoning: &Reckoning| {
        let costs = reckoning.costs;
        let mut cells = vec![
            number(costs.map(|costs| costs.instruction), 2),
            number(costs.map(|costs| costs.vmfunc), 0),
            number(costs.map(|costs| costs.cr3_write), 0),
            percent(reckoning.error_on_applications),
            percent(reckoning.error_on_operations),
        ];
        for pcid in [false, true] {
            let mean = reckoning.server_means.iter().find(|mean| mean.pcid == pcid);
            cells.extend([
                percent(mean.map(|mean| mean.kpti)),
                percent(mean.map(|mean| mean.louver)),
            ]);
        }
        row(
            format!("{} ({})", reckoning.name, reckoning.label.into_str()),
            cells,
        )
    };
    Table::new(
        "Costs in cycles, the error against the paper's KPTI in points, and the mean server overhead in %",
        &[
            "",
            "Instruction",
            "VMFUNC",
            "CR3",
            "Error, apps",
            "Error, ops",
            "KPTI",
            "Louver",
            "KPTI, PCID",
            "Louver, PCID",
        ],
        results.reckonings.iter().map(one),
    )
}

fn crossings(records: &Records) -> Table {
    let kinds: [fn(&Crossings) -> f64; 4] = [
        |one| one.syscall,
        |one| one.interrupt,
        |one| one.user_fault,
        |one| one.kernel_fault,
    ];
    let most = |system, kind| added(records, system, kind).into_iter().reduce(f64::max);
    let one = |system| row(system, kinds.map(|kind| number(most(system, kind), 0)));
    Table::new(
        "The most instructions added to a crossing, in any guest (counted)",
        &["", "System call", "Interrupt", "User fault", "Kernel fault"],
        VARIANTS.map(one).into_iter().filter(|row| row[1] != "-"),
    )
}

fn exits(records: &Records) -> Table {
    let one = |(workload, papers): (&str, [u64; 3])| {
        let trackers =
            ["roots", "cr3", "cr3-targets", "l3", "trap"].map(|system| ("trackers", system));
        let columns = [("main", "louver"), ("haswell", "louver")]
            .into_iter()
            .chain(trackers);
        let ours = columns.map(|(part, system)| {
            let rounds = records.rounds.iter().filter(|round| {
                let case = &round.case;
                round.system == system
                    && case.pcid
                    && case.part == part
                    && case.workload == workload
            });
            number(mean(rounds.map(|round| round.our_exits as f64)), 1)
        });
        row(workload, ours.chain(papers.map(|count| count.to_string())))
    };
    Table::new(
        "Exits of ours in a round, by tracker (counted), beside Table 3 of the paper, whose runs were longer",
        &[
            "",
            "reference",
            "without MBEC",
            "roots",
            "cr3",
            "cr3-targets",
            "l3",
            "trap mode",
            "EPTI-No",
            "EPTI-CR3",
            "EPTI-CR3+L3",
        ],
        paper::EXITS.map(one),
    )
}

fn footprints(results: &Results) -> Table {
    let rows = results.records.footprints.iter().map(|one| {
        let cells = [
            number(Some(one.longest_pause / 1e6), 2),
            number(Some(one.all_pauses / 1e6), 2),
            number(Some(one.gained_bytes / 1024.0), 0),
            format!("{} of {}", one.huge_pages, one.stock_huge_pages),
        ];
        row(
            format!(
                "{}, {} MiB on {} pages, {} vCPU",
                one.processor, one.mib, one.pages, one.vcpus
            ),
            cells,
        )
    });
    let unit = if results.timed {
        "ticks of the TSC (timed)"
    } else {
        "instructions (counted)"
    };
    Table::new(
        format!("Protecting a running guest, with pauses in millions of {unit}"),
        &[
            "",
            "Longest pause",
            "All pauses",
            "KiB gained",
            "Huge pages",
        ],
        rows,
    )
}

fn exit_paths(records: &Records) -> Table {
    let paths = records.exit_paths.iter();
    Table::new(
        "An exit that KVM answers at once (counted)",
        &["VM", "Instructions"],
        paths.map(|path| row(&path.vm, [number(Some(path.instructions), 0)])),
    )
}

fn titled(reckoning: &Reckoning, what: &str) -> String {
    format!(
        "{what} ({}: {})",
        reckoning.label.into_str(),
        reckoning.name
    )
}

fn pcid_title(comparison: &Comparison) -> String {
    let pcid = if comparison.case.pcid { ", PCID" } else { "" };
    format!("{}{pcid}", comparison.case.title())
}

fn overheads(reckoning: &Reckoning) -> Table {
    let one = |comparison: &Comparison| {
        let spread = comparison
            .systems
            .values()
            .filter_map(|outcome| outcome.spread);
        let cells = VARIANTS.map(|system| percent(comparison.overhead(system)));
        row(
            pcid_title(comparison),
            cells.into_iter().chain([percent(spread.reduce(f64::max))]),
        )
    };
    Table::new(
        titled(
            reckoning,
            "Throughput lost, and the widest spread between rounds, in %",
        ),
        &[&[""], &VARIANTS[..], &["spread"]].concat(),
        reckoning.comparisons.iter().map(one),
    )
}

fn profiles(reckoning: &Reckoning) -> Table {
    let outcomes = reckoning
        .comparisons
        .iter()
        .flat_map(|one| one.systems.values());
    let terms: BTreeSet<&str> = outcomes
        .flat_map(|outcome| outcome.added.keys().copied())
        .collect();
    let one = |comparison: &Comparison, system: &str| {
        let (added, plain) = (
            &comparison.systems.get(system)?.added,
            comparison.systems["plain"].cost,
        );
        let cells = terms.iter().map(|term| percent(Some(added[term] / plain)));
        Some(row(format!("{}: {system}", pcid_title(comparison)), cells))
    };
    let rows = reckoning.comparisons.iter();
    Table::new(
        titled(
            reckoning,
            "Profile: what each term adds, in % of the plain guest's cost",
        ),
        &Vec::from_iter([""].into_iter().chain(terms.iter().copied())),
        rows.flat_map(|comparison| ["kpti", "louver"].map(|system| one(comparison, system)))
            .flatten(),
    )
}

fn with_rows(tables: impl IntoIterator<Item = Table>) -> Vec<Table> {
    tables
        .into_iter()
        .filter(|table| table.rows.len() > 1)
        .collect()
}

pub fn summary(results: &Results) -> Vec<Table> {
    let targets = results.targets.iter().map(target_row);
    with_rows([
        Table::new("Targets", &["", "Kind", "Target", "Worst", ""], targets),
        means(results),
        crossings(results.records),
        exits(results.records),
        footprints(results),
        exit_paths(results.records),
    ])
}

pub fn details(reckoning: &Reckoning) -> Vec<Table> {
    with_rows([overheads(reckoning), profiles(reckoning)])
}
