//! The report on the benchmarks of `louver ghost`. It sets the records of `bench/ghosts` against those of the same
//! programs unshielded, beside the figures of "Shielding Software From Privileged Side-Channel Attacks" ("the paper").

use crate::page::{HEAD, html};
use crate::run::Runs;
use crate::tables::{Table, number, row};

/// Cycles. The first is as the benchmarks of `louver vm` fit it, and the second is our assumption.
const INSTRUCTION: f64 = 0.55;
const MISS: f64 = 200.0;
const PLAIN: &str = "unshielded";

/// A workload, its title, and the paper's time against its unshielded one, with all defences.
type Line = (&'static str, &'static str, Option<f64>);

const TIMED: [Line; 10] = [
    ("random_access", "RandomAccess, 8 MiB", Some(2.11)),
    ("bzip2_32768", "bzip2, 32 MiB", Some(1.05)),
    ("cc_3000", "gcc -O3", Some(1.05)),
    ("gpg_1", "gpg --sign, 1 KiB", Some(2.93)),
    ("gpg_64", "gpg --sign, 64 KiB", Some(2.73)),
    ("gpg_2048", "gpg --sign, 2 MiB", Some(1.34)),
    ("gpg_32768", "gpg --sign, 32 MiB", Some(1.06)),
    ("ssh_1", "ssh, 1 KiB", Some(1.33)),
    ("ssh_32768", "ssh, 32 MiB", Some(1.33)),
    ("ssh_524288", "ssh, 512 MiB", Some(1.33)),
];
const COUNTED: [Line; 7] = [
    ("random_access", "RandomAccess, 8 MiB", Some(2.11)),
    ("bzip2_1024", "bzip2, 1 MiB", Some(1.05)),
    (
        "warm_24",
        "gcc -O3, a small source, in a running worker",
        Some(1.05),
    ),
    (
        "cc_12",
        "gcc -O3, a smaller one, in a new worker",
        Some(1.05),
    ),
    ("gpg_1", "gpg --sign, 1 KiB", Some(2.93)),
    ("gpg_256", "gpg --sign, 256 KiB", Some(2.20)),
    ("ssh_4096", "ssh, 4 MiB", Some(1.33)),
];
const LARGER_SOURCE: Line = (
    "cc_250",
    "gcc -O3, a larger one, in a new worker",
    Some(1.05),
);
/// The paper's Tables 3 and 4 and Figure 4, where the ratios are those of the optimised Virtual Ghost.
const OPERATIONS: [Line; 18] = [
    ("null_syscall", "Null system call", Some(2.6)),
    ("open_close", "open and close, of a guest's file", Some(1.8)),
    ("map", "mmap", Some(3.4)),
    ("new_page", "A new page, mapped and touched", Some(1.0)),
    ("fork_exit", "fork and exit", Some(2.0)),
    ("fork_exec", "fork and exec", Some(1.9)),
    ("install_handler", "Installing a handler", Some(2.1)),
    ("deliver_signal", "Delivering a signal", Some(0.8)),
    ("read", "read", Some(2.3)),
    ("write", "write", Some(2.5)),
    ("stat", "stat, of a guest's file", Some(1.8)),
    ("select", "select", Some(1.6)),
    ("lock", "fcntl lock", Some(1.6)),
    (
        "pipe_turn",
        "A pipe's round trip, with two context switches",
        Some(1.5),
    ),
    ("pipe_block", "64 KiB through a pipe", Some(1.2)),
    (
        "file_0",
        "Creating and deleting a guest's file, empty",
        None,
    ),
    ("file_1k", "The same, of 1 KiB", None),
    ("file_10k", "The same, of 10 KiB", None),
];
/// The paper's Table 9.
const WAYS: [(&str, &str, f64); 6] = [
    ("2", "ways_2", 1.64),
    ("4", "ways_4", 1.30),
    ("6", "ways_6", 1.14),
    ("8", "ways_8", 1.08),
    ("10", "ways_10", 1.05),
    ("12", "all", 1.03),
];

pub struct Ghosts(pub Runs);

impl Ghosts {
    /// `ns`, `instructions`, or else modelled cycles.
    fn cost(&self, workload: &str, system: &str, kind: &str) -> Option<f64> {
        let counted = |name| self.0.counted.figure(workload, system, name);
        match kind {
            "ns" => self.0.timed.figure(workload, system, kind),
            "instructions" => counted(kind),
            _ => Some(INSTRUCTION * counted("instructions")? + MISS * counted("misses")?),
        }
    }

    fn ratio(&self, workload: &str, system: &str, kind: &str) -> String {
        number(
            self.cost(workload, system, kind)
                .zip(self.cost(workload, PLAIN, kind))
                .map(|(ours, plain)| ours / plain),
            2,
        )
    }

    /// The unshielded cost is given in a unit, and each system's as a ratio to it.
    fn compare(
        &self,
        title: &str,
        lines: &[Line],
        kind: &str,
        (unit, size): (&str, f64),
        systems: &[(&str, &str)],
    ) -> Table {
        let rows = lines.iter().map(|(workload, title, paper)| {
            let plain = number(self.cost(workload, PLAIN, kind).map(|it| it / size), 2);
            let ratios = systems
                .iter()
                .map(|(system, _)| self.ratio(workload, system, kind));
            row(
                *title,
                [plain].into_iter().chain(ratios).chain([number(*paper, 2)]),
            )
        });
        let heading = ["", unit]
            .into_iter()
            .chain(systems.iter().map(|(_, title)| *title))
            .chain(["The paper"]);
        Table::new(title, &Vec::from_iter(heading), rows)
    }

    pub fn tables(&self) -> Vec<Table> {
        let systems = [
            ("bare", "Neither"),
            ("pages", "Allocation"),
            ("cache", "Cache"),
            ("all", "Both"),
        ];
        let mut tables = Vec::new();
        if !self.0.timed.is_empty() {
            tables.push(self.compare(
                "Programs, timed",
                &TIMED,
                "ns",
                ("Unshielded, ms", 1e6),
                &systems[..2],
            ));
            tables.push(self.compare(
                "Operations, timed",
                &OPERATIONS,
                "ns",
                ("Unshielded, us", 1e3),
                &systems[..2],
            ));
        }
        if !self.0.counted.is_empty() {
            tables.push(self.compare(
                "Instructions, counted",
                &[&COUNTED[..], &[LARGER_SOURCE]].concat(),
                "instructions",
                ("Unshielded, millions", 1e6),
                &systems,
            ));
            tables.push(self.compare(
                "Cycles, modelled",
                &COUNTED,
                "cycles",
                ("Unshielded, millions", 1e6),
                &systems,
            ));
            let ways = WAYS.map(|(ways, system, paper)| {
                row(
                    format!("{ways} ways"),
                    [
                        self.ratio("warm_24", system, "cycles"),
                        number(Some(paper), 2),
                    ],
                )
            });
            let pair = row(
                "Two in one class",
                [
                    self.ratio("pair_12", "all", "cycles"),
                    number(Some(1.06), 2),
                ],
            );
            tables.push(Table::new(
                "The compiler's cycles, modelled",
                &["", "Louver", "The paper"],
                ways.into_iter().chain([pair]),
            ));
            let others = [
                ("null_syscall", "Null system call", None),
                COUNTED[0],
                COUNTED[1],
                COUNTED[2],
            ];
            let rows = others.map(|(workload, title, _)| {
                row(
                    title,
                    ["instructions", "cycles"].map(|kind| self.ratio(workload, "bystander", kind)),
                )
            });
            tables.push(Table::new(
                "What is no ghost, left with 2 of 16 ways",
                &["", "Instructions, counted", "Cycles, modelled"],
                rows,
            ));
        }
        tables
    }

    pub fn page(&self) -> String {
        HEAD.to_owned() + &String::from_iter(self.tables().iter().map(html))
    }
}
