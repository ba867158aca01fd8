//! Tests of the report on `louver vm`, on made-up records: the cost model, its fit, and the judging of targets.

use serde_json::{Value, json};

use crate::model::{TABLES, cost};
use crate::page::page;
use crate::records::Records;
use crate::results::{Label, Results};

fn round(workload: &str, system: &str, pcid: bool) -> Value {
    json!({
        "kind": "round", "part": "main", "processor": "skylake", "kernel": "6.1", "vms": 1, "pcid": pcid,
        "workload": workload, "system": system, "operations": 10, "our_exits": 0,
    })
}

/// Of the guest, for ten operations.
fn counted(mut round: Value, given: &[(&str, u64)]) -> Value {
    let all = "instructions exits vmfuncs cr3_writes string_bytes tlb_refills tlb_walks".split(' ');
    for (name, count) in all.map(|name| (name, 0)).chain(given.iter().copied()) {
        round["counts"][name] = json!({ "host": 0, "guest": 10 * count });
    }
    round
}

fn timed(workload: &str, system: &str, nanoseconds: u64) -> Value {
    let mut round = round(workload, system, true);
    round["processor"] = "this".into();
    round["nanoseconds"] = nanoseconds.into();
    round
}

fn records(lines: impl IntoIterator<Item = Value>) -> Records {
    let mut records = Records::default();
    for line in lines {
        records.read(&line.to_string()).unwrap();
    }
    records
}

/// KPTI adds 600 cycles under the first table.
fn trio(workload: &str, pcid: bool, instructions: u64, vmfuncs: u64) -> [Value; 3] {
    [
        ("plain", "exits", 0),
        ("kpti", "cr3_writes", 2),
        ("louver", "vmfuncs", vmfuncs),
    ]
    .map(|(system, name, count)| {
        counted(
            round(workload, system, pcid),
            &[("instructions", instructions), (name, count)],
        )
    })
}

fn verdict(results: &Results, what: &str) -> Option<bool> {
    results
        .targets
        .iter()
        .find(|target| target.what.contains(what))
        .unwrap()
        .met
}

#[test]
fn each_count_has_its_cost() {
    let counts = [
        ("instructions", 1),
        ("string_bytes", 64),
        ("vmfuncs", 1),
        ("cr3_writes", 1),
        ("tlb_refills", 1),
        ("tlb_walks", 1),
        ("exits", 1),
    ];
    let records = records([counted(round("redis", "plain", true), &counts)]);
    let cycles = TABLES.map(|table| cost(&[&records.rounds[0]], Some(&table.costs)));
    assert_eq!(cycles, [2282.65, 2117.65]);
}

#[test]
fn the_fit_follows_kpti_and_never_louver() {
    // The paper's 12% for Redis is 600 cycles in 5,000.
    for vmfuncs in [2, 50] {
        let records = records(trio("redis-set-1", true, 2200, vmfuncs));
        let reckoning = &Results::of(&records).unwrap().reckonings[0];
        assert_eq!(reckoning.costs.unwrap().instruction, 2.0);
        assert!(reckoning.error_on_applications.unwrap() < 1e-9);
    }
}

#[test]
fn measured_kpti_sets_the_cost_of_a_cr3_write() {
    let records = records(trio("lmbench-null-syscall", true, 100, 2));
    let reckonings = Results::of(&records).unwrap().reckonings;
    let writes = reckonings.iter().map(|one| one.costs.unwrap().cr3_write);
    assert_eq!(Vec::from_iter(writes), [300.0, 186.0, 216.0, 168.5]);
}

#[test]
fn a_target_is_met_missed_or_not_measured() {
    let servers = ["fsmark", "redis", "pgbench", "ycsb", "apache", "nginx"];
    for (vmfuncs, ratio, every_workload) in [(1, true, true), (2, false, true), (4, false, false)] {
        let records = records(
            servers
                .into_iter()
                .flat_map(|name| trio(name, true, 10_000, vmfuncs)),
        );
        let results = Results::of(&records).unwrap();
        assert_eq!(verdict(&results, "KPTI's with PCID"), Some(ratio));
        assert_eq!(verdict(&results, "no dearer"), Some(every_workload));
        assert_eq!(verdict(&results, "KPTI's without PCID"), None);
        assert_eq!(verdict(&results, "null system call"), None);
    }
}

#[test]
fn a_real_host_gives_timed_figures_and_no_model() {
    let records = records([timed("<b>", "plain", 900), timed("<b>", "kpti", 1000)]);
    let results = Results::of(&records).unwrap();
    let [reckoning] = &results.reckonings[..] else {
        panic!("one reckoning was expected");
    };
    assert_eq!(reckoning.label, Label::Timed);
    assert!((reckoning.comparisons[0].overhead("kpti").unwrap() - 0.1).abs() < 1e-9);
    let page = page(&results).unwrap();
    assert!(page.contains("<svg") && page.contains("&lt;b>"));
    assert!(!page.contains("<b>") && !page.contains("modelled"));
}

#[test]
fn the_emulators_time_is_never_a_result() {
    let mut emulated = timed("redis", "plain", 900);
    emulated["processor"] = "skylake".into();
    assert!(Results::of(&records([emulated])).is_err());
    let [counted, ..] = trio("redis", true, 1, 1);
    assert!(Results::of(&records([counted, timed("redis", "kpti", 1)])).is_err());
}

#[test]
fn a_broken_record_is_named() {
    let text = format!(
        "{}\n{}",
        timed("redis", "plain", 1),
        round("redis", "kpti", true)
    );
    let error = Records::default().read(&text).unwrap_err();
    assert_eq!(
        format!("{error:#}"),
        "line 2: it must have either counts or a time"
    );
}
