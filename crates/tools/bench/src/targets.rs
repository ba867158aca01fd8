//! The project's targets for the speed and the footprint of `louver vm`. Each is judged by its worst measurement, and
//! one that has none is reported as not measured, never as met.

use serde::Serialize;

use crate::compare::server_mean;
use crate::forecasts::Foretold;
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
            .filter(move |one| one.system == system && one.kernel != "pae")
    };
    let difference = |ours: &Crossings| {
        let guest = (&ours.processor, &ours.kernel, ours.pcid);
        let plain =
            of("plain").find(|plain| (&plain.processor, &plain.kernel, plain.pcid) == guest)?;
        Some(kind(ours) - kind(plain))
    };
    of(system).filter_map(difference).collect()
}

fn crossings(records: &Records) -> [Target; 5] {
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
            "The same under the roots tracker",
            26.0,
            added(records, "roots", |one| one.syscall),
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
    let alone = || all().filter(|one| one.vcpus <= 2.0);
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

/// How the pauses and the host's own memory grow from a guest with 2 vCPUs and 256 MiB.
fn growth(records: &Records) -> [Target; 4] {
    let shape = |vcpus, mib| {
        let mut all = records.footprints.iter();
        all.find(|one| (one.vcpus, one.mib) == (vcpus, mib) && one.pages == "huge")
    };
    let of = |what: &str, most, larger: Option<&Footprint>, figure: fn(&Footprint) -> f64| {
        let both = larger.zip(shape(2.0, 256.0));
        at_most(
            &format!("{what}, as a multiple of that with 2 vCPUs and 256 MiB"),
            most,
            both.map(|(larger, small)| figure(larger) / figure(small)),
        )
    };
    type Measure = fn(&Footprint) -> f64;
    let (pauses, own): (Measure, Measure) =
        (|it| it.all_pauses, |it| it.gained_bytes - it.ept_bytes);
    [
        of("Pauses with 16 vCPUs", 8.0, shape(16.0, 256.0), pauses),
        of(
            "Memory beyond the EPTs with 16 vCPUs",
            8.0,
            shape(16.0, 256.0),
            own,
        ),
        // The host's own interrupts, and the guest's own layout, differ by that much between runs.
        of("Pauses with 8 GiB", 1.25, shape(2.0, 8192.0), pauses),
        of(
            "Memory beyond the EPTs with 8 GiB",
            1.25,
            shape(2.0, 8192.0),
            own,
        ),
    ]
}

fn other_guests(reckoning: &Reckoning) -> [Target; 2] {
    let Reckoning {
        name,
        label,
        comparisons,
        ..
    } = reckoning;
    let gaps = comparisons
        .iter()
        .filter(|one| matches!(one.case.family(), "redis" | "apache"))
        .filter_map(|one| Some(100.0 * (one.overhead("roots")? - one.overhead("louver")?)));
    [
        target(
            format!("{name}: mean server overhead with PAE, as a share of its KPTI's"),
            *label,
            Bound::AtMost(0.2),
            server_mean(comparisons, "pae", false).map(|mean| mean.ratio),
        ),
        target(
            format!("{name}: points that Redis and Apache lose under roots, beyond reference"),
            *label,
            Bound::AtMost(1.0),
            gaps,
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
    targets.extend(growth(records));
    targets.extend(reckonings.iter().flat_map(against_kpti));
    targets.extend(reckonings.iter().flat_map(other_guests));
    // The dry run's published costs are those of the first table.
    targets.extend(reckonings.first().map(|reckoning| {
        target(
            "The forecast's error, as a share of the loss",
            reckoning.label,
            Bound::AtMost(0.2),
            reckoning.forecasts.iter().map(Foretold::error),
        )
    }));
    targets
}
