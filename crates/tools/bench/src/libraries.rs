//! The report on the benchmarks of `louver lib`. It gives each back end's cost from the records of `bench/libraries`,
//! beside the figures of "Hodor: Intra-Process Isolation for High-Throughput Data Plane Libraries" ("the paper").

use anyhow::Result;
use plotters::style::RGBColor;

use crate::model::TABLES;
use crate::page::{HEAD, html};
use crate::plot::{Group, bars};
use crate::run::{Run, Runs};
use crate::tables::{Table, number, row};

const BACK_ENDS: [&str; 4] = ["pku", "vmfunc", "pagetable", "process"];
/// Cycles. The first is as the benchmarks of `louver vm` fit it, and the second is from the paper's Table 1.
const INSTRUCTION: f64 = 0.55;
const WRPKRU: f64 = 26.0;

/// Each with the paper's loss of throughput under PKU, VMFUNC and page tables, where it gives one.
const WORKLOADS: [(&str, &str, Option<[f64; 3]>); 13] = [
    (
        "ycsb_lmdb",
        "YCSB, LMDB's three calls",
        Some([0.0985, 0.27, 0.44]),
    ),
    (
        "ycsb",
        "YCSB, one call of integers",
        Some([0.0985, 0.27, 0.44]),
    ),
    ("tpcc", "TPC-C mix", Some([0.015, 0.136, 0.03])),
    (
        "forward_1_1",
        "DPDK 1 x 1 thread",
        Some([0.07, 0.25, f64::NAN]),
    ),
    ("forward_8_1", "DPDK 8 x 1 thread", None),
    ("forward_32_1", "DPDK 32 x 1 thread", None),
    ("forward_1_2", "DPDK 1 x 2 threads", None),
    ("forward_8_2", "DPDK 8 x 2 threads", None),
    ("forward_32_2", "DPDK 32 x 2 threads", None),
    ("forward_1_4", "DPDK 1 x 4 threads", None),
    ("forward_8_4", "DPDK 8 x 4 threads", None),
    ("forward_32_4", "DPDK 32 x 4 threads", None),
    ("redis", "Redis on lwIP", Some([0.0278, 0.05, 0.12])),
];

const REAL_WORK: [(&str, &str); 6] = [
    ("get", "mdb_get"),
    ("rows", "Python: 20,000 SQLite inserts and fetches"),
    ("commits", "Python: 500 SQLite commits"),
    ("sign", "SoftHSM: a signature by P-256"),
    ("sign_by_server", "The same through p11-kit's server"),
    ("sm3", "libcrypto: SM3 of 16 MiB"),
];

/// The paper's Table 1: a title, our record and the share of it that is one operation, and its cycles.
const OPERATIONS: [(&str, &str, &str, f64, &str); 7] = [
    (
        "CR3 write, with half of its gate",
        "call",
        "pagetable",
        0.5,
        "186",
    ),
    ("VMFUNC", "vmfunc", "vmfunc", 1.0, "109"),
    ("WRPKRU", "wrpkru", "unprotected", 1.0, "26"),
    (
        "Null system call",
        "system_call",
        "unprotected",
        1.0,
        "96; 433 with KPTI",
    ),
    (
        "Null system call from a cell",
        "system_call",
        "pagetable",
        1.0,
        "1,694",
    ),
    (
        "Context switch in user space",
        "context_switch",
        "unprotected",
        1.0,
        "748",
    ),
    (
        "Process switch by semaphore",
        "semaphore",
        "unprotected",
        1.0,
        "4,426",
    ),
];

pub struct Libraries(pub Runs);

impl Run {
    /// Of the TSC if it is timed, and else modelled.
    fn cycles(&self, workload: &str, back_end: &str) -> Option<f64> {
        let costs = TABLES[1].costs;
        let prices = [
            ("instructions", INSTRUCTION),
            ("wrpkrus", WRPKRU),
            ("vmfuncs", costs.vmfunc),
            ("cr3_writes", costs.cr3_write),
            ("exits", costs.exit),
        ];
        let terms =
            prices.map(|(name, price)| Some(self.figure(workload, back_end, name)? * price));
        (self.figure(workload, back_end, "cycles")).or_else(|| terms.into_iter().sum())
    }

    fn slowdown(&self, workload: &str, back_end: &str) -> Option<f64> {
        Some(self.figure(workload, back_end, "ns")? / self.figure(workload, "unprotected", "ns")?)
    }

    fn loss(&self, workload: &str, back_end: &str) -> Option<f64> {
        Some(1.0 - self.cycles(workload, "unprotected")? / self.cycles(workload, back_end)?)
    }
}

fn percent(share: Option<f64>) -> String {
    share
        .filter(|it| !it.is_nan())
        .map_or(String::new(), |it| format!("{:.1}%", 100.0 * it))
}

impl Libraries {
    fn runs(&self) -> impl Iterator<Item = (&'static str, &Run)> {
        [("modelled", &self.0.counted), ("timed", &self.0.timed)]
            .into_iter()
            .filter(|(_, run)| !run.is_empty())
    }

    fn operations(&self) -> Table {
        let rows = OPERATIONS.map(|(title, workload, back_end, share, paper)| {
            let instructions = self.0.counted.figure(workload, back_end, "instructions");
            let ours = [instructions, self.0.timed.cycles(workload, back_end)]
                .map(|it| number(it.map(|it| it * share), 0));
            row(title, ours.into_iter().chain([paper.into()]))
        });
        Table::new(
            "Basic operations",
            &[
                "",
                "Instructions, counted",
                "Cycles, timed",
                "The paper's cycles",
            ],
            rows,
        )
    }

    fn transitions(&self) -> Table {
        let calls = ["call", "message", "get"]
            .into_iter()
            .flat_map(|how| BACK_ENDS.map(|back_end| (how, back_end)));
        let all = [
            ("call", "unprotected"),
            ("get", "unprotected"),
            ("stack_switch", "unprotected"),
            ("pipe", "unprotected"),
        ]
        .into_iter()
        .chain(calls);
        let rows = all.map(|(how, back_end)| {
            let counts = ["instructions", "wrpkrus", "vmfuncs", "cr3_writes", "exits"]
                .map(|name| self.0.counted.figure(how, back_end, name));
            let costs = [
                self.0.counted.cycles(how, back_end),
                self.0.timed.figure(how, back_end, "ns"),
            ];
            row(
                format!("{how}, {back_end}"),
                counts.into_iter().chain(costs).map(|it| number(it, 0)),
            )
        });
        let heading = [
            "",
            "Instructions",
            "WRPKRU",
            "VMFUNC",
            "CR3",
            "Exits",
            "Cycles, modelled",
            "ns, timed",
        ];
        Table::new("A round trip, counted", &heading, rows)
    }

    fn footprint(&self) -> Table {
        let figures = [
            (
                "A start with one call, timed, in ms",
                &self.0.timed,
                "start",
                "ns",
                1e-6,
            ),
            (
                "The same, counted, in millions of instructions",
                &self.0.counted,
                "start",
                "instructions",
                1e-6,
            ),
            (
                "An idle second, timed, in microseconds",
                &self.0.timed,
                "idle",
                "microseconds",
                1.0,
            ),
            (
                "Resident memory here, counted, in KiB",
                &self.0.timed,
                "memory",
                "kib",
                1.0,
            ),
            ("The same in the lab", &self.0.counted, "memory", "kib", 1.0),
            (
                "Threads that call at once, counted",
                &self.0.counted,
                "threads",
                "threads",
                1.0,
            ),
        ];
        let columns = [&["", "unprotected"], &BACK_ENDS[..]].concat();
        let rows = figures.map(|(title, run, workload, name, scale)| {
            row(
                title,
                columns[1..]
                    .iter()
                    .map(|it| number(run.figure(workload, it, name).map(|it| it * scale), 1)),
            )
        });
        Table::new("Footprint", &columns, rows)
    }

    /// How many times as long as unprotected each kind of real work takes.
    fn slowdowns(&self) -> Table {
        let rows = REAL_WORK.map(|(workload, title)| {
            let own = number(
                self.0
                    .timed
                    .figure(workload, "unprotected", "ns")
                    .map(|it| it / 1e3),
                2,
            );
            row(
                title,
                [own]
                    .into_iter()
                    .chain(BACK_ENDS.map(|it| number(self.0.timed.slowdown(workload, it), 2))),
            )
        });
        Table::new(
            "Real work, timed",
            &[&["", "Microseconds unprotected"], &BACK_ENDS[..]].concat(),
            rows,
        )
    }

    fn targets(&self) -> Table {
        let Runs { counted, timed, .. } = &self.0;
        let added = |run: &Run, workload, back_end, name| {
            Some(
                run.figure(workload, back_end, name)?
                    - run.figure(workload, "unprotected", name)?,
            )
        };
        let of_pipe = || {
            Some(
                timed.figure("call", "process", "ns")?
                    / timed.figure("pipe", "unprotected", "ns")?,
            )
        };
        let instructions =
            |workload, back_end| added(counted, workload, back_end, "user").map(f64::round);
        let all = [
            (
                "pku: instructions that a call of numbers adds, counted",
                instructions("call", "pku"),
                90.0,
            ),
            ("vmfunc: the same", instructions("call", "vmfunc"), 90.0),
            (
                "pku: instructions that mdb_get adds, counted",
                instructions("get", "pku"),
                300.0,
            ),
            (
                "pku: YCSB's loss, modelled",
                counted.loss("ycsb_lmdb", "pku"),
                0.35,
            ),
            (
                "pku: Redis's loss, modelled",
                counted.loss("redis", "pku"),
                0.12,
            ),
            (
                "pku: mdb_get's slowdown, timed",
                timed.slowdown("get", "pku"),
                1.5,
            ),
            (
                "pku: that of Python's rows",
                timed.slowdown("rows", "pku"),
                2.0,
            ),
            (
                "pku: that of its commits",
                timed.slowdown("commits", "pku"),
                2.0,
            ),
            (
                "pku: that of code with stray bytes",
                timed.slowdown("sm3", "pku"),
                1.05,
            ),
            (
                "process: that of Python's rows",
                timed.slowdown("rows", "process"),
                4.0,
            ),
            ("process: a round trip over a pipe's, timed", of_pipe(), 0.1),
            (
                "process: the same with every core busy",
                timed.slowdown("busy_call", "process"),
                1.5,
            ),
            (
                "process: ms more to start, timed",
                added(timed, "start", "process", "ns").map(|it| it / 1e6),
                20.0,
            ),
            (
                "process: KiB more, counted",
                added(timed, "memory", "process", "kib"),
                2048.0,
            ),
            (
                "pku: the same, in the lab",
                added(counted, "memory", "pku", "kib"),
                2048.0,
            ),
            (
                "vmfunc: the same",
                added(counted, "memory", "vmfunc", "kib"),
                2048.0,
            ),
            (
                "pagetable: the same",
                added(counted, "memory", "pagetable", "kib"),
                2048.0,
            ),
        ];
        let rows = all.map(|(title, result, most)| {
            let verdict = result.map_or("not run", |it| if it <= most { "met" } else { "missed" });
            row(title, [number(result, 2), most.to_string(), verdict.into()])
        });
        Table::new("Targets", &["", "Result", "At most", ""], rows)
    }

    pub fn tables(&self) -> Vec<Table> {
        let losses = self.runs().map(|(kind, run)| {
            let rows = WORKLOADS.map(|(workload, title, paper)| {
                let ours = BACK_ENDS.map(|back_end| percent(run.loss(workload, back_end)));
                let theirs = [0, 1, 2].map(|index| percent(paper.map(|it| it[index])));
                row(
                    title,
                    [number(run.cycles(workload, "unprotected"), 0)]
                        .into_iter()
                        .chain(ours)
                        .chain(theirs),
                )
            });
            let heading = [
                &["", "Cycles unprotected"],
                &BACK_ENDS[..],
                &["The paper's PKU", "VMFUNC", "page tables"],
            ]
            .concat();
            Table::new(format!("Throughput lost, {kind}"), &heading, rows)
        });
        [
            self.operations(),
            self.transitions(),
            self.footprint(),
            self.slowdowns(),
        ]
        .into_iter()
        .chain(losses)
        .chain([self.targets()])
        .collect()
    }

    pub fn page(&self) -> Result<String> {
        let series = [
            ("pku, the paper", RGBColor(158, 202, 225)),
            ("pku", RGBColor(33, 102, 172)),
            ("vmfunc, the paper", RGBColor(161, 217, 155)),
            ("vmfunc", RGBColor(35, 139, 69)),
            ("pagetable, the paper", RGBColor(253, 190, 133)),
            ("pagetable", RGBColor(217, 95, 2)),
            ("process", RGBColor(99, 99, 99)),
        ];
        let mut page = format!(
            "{HEAD}<p>Counts come from Bochs with one processor, so they show no gain from threads. docs/figures.md has the model. The paper's figures are timed."
        );
        page.extend(self.tables().iter().map(html));
        for (kind, run) in self.runs() {
            let groups = WORKLOADS.map(|(workload, title, paper)| -> Group {
                let pairs = (0..3).flat_map(|index| {
                    [
                        paper.map(|it| it[index]).filter(|it| !it.is_nan()),
                        run.loss(workload, BACK_ENDS[index]),
                    ]
                });
                (
                    title.into(),
                    pairs.chain([run.loss(workload, "process")]).collect(),
                )
            });
            page += &bars(&format!("Protected libraries ({kind})"), &series, &groups)?;
        }
        Ok(page)
    }
}

#[test]
fn loss_follows_from_the_counts() {
    let mut libraries = Libraries(Runs::new());
    let text = "record ycsb unprotected instructions=1000 wrpkrus=0 vmfuncs=0 cr3_writes=0 exits=0\n\
        record ycsb vmfunc instructions=1100 wrpkrus=0 vmfuncs=2 cr3_writes=0 exits=0\n";
    libraries.0.read(text).unwrap();
    let loss = libraries.0.counted.loss("ycsb", "vmfunc").unwrap();
    assert!((loss - 273.0 / 823.0).abs() < 1e-9);
    assert_eq!(libraries.0.counted.loss("ycsb", "pku"), None);
    assert!(libraries.page().unwrap().contains("33.2%"));
    assert!(
        libraries
            .0
            .read("record ycsb pku instructions=many")
            .is_err()
    );
}
