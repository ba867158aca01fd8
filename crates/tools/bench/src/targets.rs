//! The project's targets for the speed and the footprint of `louver vm`. Each is judged by its worst measurement, and
//! one that has none is reported as not measured, never as met.

use serde::Serialize;

use crate::paper;
use crate::records::{Crossings, Footprint, Records};
use crate::results::{Label, Reckoning};

const MIB: f64 = 1024.0 * 1024.0;

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Bound {
    AtMost(f64),
    AtLeast(f64),
}

#[derive(Debug, Serialize)]
pub struct Target {
    pub what: String,
    pub label: Label,
    pub bound: Bound,
    /// Both are null if it was not measured.
    pub value: Option<f64>,
    pub met: Option<bool>,
}

fn target(
    what: impl Into<String>,
    label: Label,
    bound: Bound,
    values: impl IntoIterator<Item = f64>,
) -> Target {
    let value = values.into_iter().reduce(match bound {
        Bound::AtMost(_) => f64::max,
        Bound::AtLeast(_) => f64::min,
    });
    Target {
        what: what.into(),
        label,
        bound,
        value,
        met: value.map(|value| match bound {
            Bound::AtMost(most) => value <= most,
            Bound::AtLeast(least) => value >= least,
        }),
    }
}

fn at_most(what: &str, most: f64, values: impl IntoIterator<Item = f64>) -> Target {
    target(what, Label::Counted, Bound::AtMost(most), values)
}

/// What `system` adds to the plain guest, for each guest that has both.
pub fn added(records: &Records, system: &str, kind: impl Fn(&Crossings) -> f64) -> Vec<f64> {
    let of = |system| {
        records
            .crossings
            .iter()
            .filter(move |one| one.system == system)
    };
    let difference = |ours: &Crossings| {
        let guest = (&ours.processor, &ours.kernel, ours.pcid);
        let plain =
            of("plain").find(|plain| (&plain.processor, &plain.kernel, plain.pcid) == guest)?;
        Some(kind(ours) - kind(plain))
    };
    of(system).filter_map(difference).collect()
}

fn crossings(records: &Records) -> [Target; 4] {
    let in_table3 = |name: &str| paper::EXITS.iter().any(|(workload, _)| *workload == name);
    let rounds = records.rounds.iter();
    let ours = rounds.filter(|round| round.system == "louver" && in_table3(&round.case.workload));
    let from_user = [
        added(records, "louver", |one| one.interrupt),
        added(records, "louver", |one| one.user_fault),
    ];
    [
        at_most(
            "Exits of ours once warm, on the workloads of Table 3",
            0.0,
            ours.map(|round| round.our_exits as f64),
        ),
        at_most(
            "Instructions added to a null system call",
            16.0,
            added(records, "louver", |one| one.syscall),
        ),
        at_most(
            "Instructions added to an interrupt or fault from user mode",
            40.0,
            from_user.concat(),
        ),
        at_most(
            "Instructions added to a fault from kernel mode",
            4.0,
            added(records, "louver", |one| one.kernel_fault),
        ),
    ]
}

fn footprint(records: &Records, timed: bool) -> [Target; 4] {
    let all = || records.footprints.iter();
    // Several vCPUs take turns on the lab's processors, which their guest cannot tell from a pause.
    let alone = || all().filter(|one| one.vcpus == 1.0);
    let pause = |what: &str, ticks: fn(&Footprint) -> f64| {
        if timed {
            let milliseconds = alone().map(|one| ticks(one) / one.ticks_per_microsecond / 1000.0);
            target(
                format!("{what}, in ms"),
                Label::Timed,
                Bound::AtMost(3.1),
                milliseconds,
            )
        } else {
            let what = format!("{what}, in millions of instructions");
            at_most(&what, 3.0, alone().map(|one| ticks(one) / 1e6))
        }
    };
    let share = |one: &Footprint| {
        100.0 * (one.gained_bytes - one.vcpus * MIB / 4.0).max(0.0) / (one.mib * MIB)
    };
    let large = all().filter(|one| one.mib == 4096.0 && one.stock_huge_pages > 0.0);
    [
        pause("Longest pause to protect", |one| one.longest_pause),
        pause("All its pauses together", |one| one.all_pauses),
        at_most(
            "Host memory beyond 256 KiB a vCPU, in % of guest RAM",
            1.0,
            all().map(share),
        ),
        target(
            "Huge pages of a 4 GiB guest, in % of stock KVM's",
            Label::Counted,
            Bound::AtLeast(95.0),
            large.map(|one| 100.0 * one.huge_pages / one.stock_huge_pages),
        ),
    ]
}

fn exit_path(records: &Records) -> Target {
    let of = |vm| records.exit_paths.iter().find(|path| path.vm == vm);
    let both = of("unprotected").zip(of("stock"));
    at_most(
        "Exit path of an unprotected VM, in % beyond stock KVM's",
        1.0,
        both.map(|(ours, stock)| 100.0 * (ours.instructions / stock.instructions - 1.0)),
    )
}

fn against_kpti(reckoning: &Reckoning) -> [Target; 3] {
    let Reckoning { name, label, .. } = reckoning;
    let ratio = |pcid, word| {
        let means = reckoning
            .server_means
            .iter()
            .filter(|mean| mean.pcid == pcid);
        target(
            format!("{name}: mean server overhead, as a share of KPTI's {word} PCID"),
            *label,
            Bound::AtMost(0.45),
            means.map(|mean| mean.ratio),
        )
    };
    // Without the main part, a few workloads would pass for all.
    let has_main = reckoning.server_means.iter().any(|mean| mean.pcid);
    let with_pcid = reckoning
        .comparisons
        .iter()
        .filter(|one| has_main && one.case.pcid);
    let losses = with_pcid
        .filter_map(|one| Some(u8::from(one.overhead("louver")? >= one.overhead("kpti")?)));
    [
        ratio(false, "without"),
        ratio(true, "with"),
        target(
            format!("{name}: workloads on which KPTI with PCID is no dearer"),
            *label,
            Bound::AtMost(0.0),
            losses.map(f64::from).reduce(|sum, loss| sum + loss),
        ),
    ]
}

pub fn targets(records: &Records, reckonings: &[Reckoning], timed: bool) -> Vec<Target> {
    let mut targets = Vec::from(crossings(records));
    targets.extend(footprint(records, timed));
    targets.push(exit_path(records));
    targets.extend(reckonings.iter().flat_map(against_kpti));
    targets
}
