//! Gives the status, the audit and the metrics a verdict for each flaw of the processor, by CVE.
//!
//! The flaws are those that the host's kernel lists in `/sys/devices/system/cpu/vulnerabilities`. Each is judged by
//! what the host says there, and by what is in force for this guest. One that Louver does nothing about, or has never
//! heard of, is reported as not covered rather than left out.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use crate::mitigate::{Cover, Report};
use crate::status::State;

/// Why a guest is given no views on such a host.
pub const NO_MELTDOWN: &str = "this processor is not open to Meltdown";
const DIRECTORY: &str = "/sys/devices/system/cpu/vulnerabilities";
pub(crate) const MELTDOWN_FILE: &str = "meltdown";
pub(crate) const NOT_AFFECTED: &str = "Not affected";
const MELTDOWN: &str = "Meltdown";

struct Flaw {
    name: &'static str,
    file: &'static str,
    ids: &'static [&'static str],
    /// How the file starts when the host has closed the flaw for its guests too.
    closed_by_host: &'static [&'static str],
}

const fn flaw(
    name: &'static str,
    file: &'static str,
    ids: &'static [&'static str],
    closed_by_host: &'static [&'static str],
) -> Flaw {
    Flaw {
        name,
        file,
        ids,
        closed_by_host,
    }
}

const UNKNOWN: Flaw = flaw("an unknown flaw", "", &[], &[]);
const TSX_OFF: &str = "Mitigation: TSX disabled";
const MICROCODE: &str = "Mitigation: Microcode";

/// The last two are attacks by a guest on its host, which only the host can stop.
#[rustfmt::skip]
const FLAWS: [Flaw; 19] = [
    flaw(MELTDOWN, MELTDOWN_FILE, &["CVE-2017-5754"], &[]),
    flaw("MDS", "mds", &["CVE-2018-12126", "CVE-2018-12127", "CVE-2018-12130", "CVE-2019-11091"], &[]),
    flaw("TAA", "tsx_async_abort", &["CVE-2019-11135"], &[TSX_OFF]),
    flaw("RFDS", "reg_file_data_sampling", &["CVE-2023-28746"], &[]),
    flaw("BHI", "spectre_v2", &["CVE-2022-0001"], &[]),
    flaw("Spectre v1", "spectre_v1", &["CVE-2017-5753"], &[]),
    flaw("Spectre v2", "spectre_v2", &["CVE-2017-5715"], &[]),
    flaw("L1TF", "l1tf", &["CVE-2018-3620"], &[]),
    flaw("SSB", "spec_store_bypass", &["CVE-2018-3639"], &[]),
    flaw("SRBDS", "srbds", &["CVE-2020-0543"], &[MICROCODE, TSX_OFF]),
    flaw("MMIO stale data", "mmio_stale_data", &["CVE-2022-21123", "CVE-2022-21125", "CVE-2022-21166"], &[]),
    flaw("Retbleed", "retbleed", &["CVE-2022-29900", "CVE-2022-29901"], &[]),
    flaw("GDS", "gather_data_sampling", &["CVE-2022-40982"], &[MICROCODE]),
    flaw("SRSO", "spec_rstack_overflow", &["CVE-2023-20569"], &[]),
    flaw("ITS", "indirect_target_selection", &["CVE-2024-28956"], &[]),
    flaw("TSA", "tsa", &["CVE-2024-36350", "CVE-2024-36357"], &[]),
    flaw("GhostWrite", "ghostwrite", &["CVE-2024-44067"], &[]),
    flaw("iTLB multihit", "itlb_multihit", &["CVE-2018-12207"], &["KVM: Mitigation: Split huge pages"]),
    flaw("VMScape", "vmscape", &["CVE-2025-40300"], &["Mitigation: IBPB"]),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum Verdict {
    NotAffected,
    Mitigated,
    Partial,
    Exposed,
    /// Louver does nothing about it, and cannot tell whether the guest does.
    NotCovered,
}

#[derive(Debug, Serialize)]
pub struct Cve {
    /// For a file with no CVE that we know, its name.
    pub id: String,
    pub flaw: String,
    pub verdict: Verdict,
    pub note: Option<&'static str>,
    pub file: String,
    pub host_says: Option<String>,
}

/// One flaw's verdict, which holds for all its CVEs.
#[derive(Debug, Serialize)]
pub struct Judged {
    pub flaw: String,
    pub verdict: Verdict,
    pub note: Option<&'static str>,
}

/// What the host says in each file, or None if that could not be read.
pub(crate) struct Files(BTreeMap<String, Option<String>>);

/// What is known of the guest.
pub(crate) struct Findings {
    /// What keeps its kernel from its processes, if anything does.
    pub isolated_by: Option<&'static str>,
    pub mitigations: Vec<Report>,
}

/// The host kernel's own verdict in one of its files.
pub(crate) fn host_says(file: &str) -> Option<String> {
    let text = fs::read_to_string(Path::new(DIRECTORY).join(file)).ok()?;
    Some(text.trim().to_owned())
}

fn judge(flaw: &Flaw, host_says: &str, guest: &Findings) -> (Verdict, Option<&'static str>) {
    if host_says == NOT_AFFECTED || host_says.contains(&format!("{}: {NOT_AFFECTED}", flaw.name)) {
        return (Verdict::NotAffected, None);
    }
    if (flaw.closed_by_host.iter()).any(|start| host_says.starts_with(start)) {
        return (Verdict::Mitigated, Some("by the host"));
    }
    if flaw.name == MELTDOWN {
        return match guest.isolated_by {
            Some(note) => (Verdict::Mitigated, Some(note)),
            None => (Verdict::Exposed, None),
        };
    }
    let remedies = (guest.mitigations.iter()).filter(|report| report.against.contains(&flaw.name));
    match remedies.min_by_key(|report| report.cover) {
        Some(best) if best.cover == Cover::Full => {
            (Verdict::Mitigated, best.note.or(Some("by Louver")))
        }
        Some(best) if best.cover == Cover::Partial => (Verdict::Partial, best.note),
        best => (Verdict::NotCovered, best.and_then(|report| report.note)),
    }
}

pub(crate) fn judge_cves(Files(files): &Files, guest: &Findings) -> Vec<Cve> {
    let cve = |id: &str, name: &str, file: &str, flaw: &Flaw| {
        let host_says = files.get(file).cloned().flatten();
        let (verdict, note) = judge(flaw, host_says.as_deref().unwrap_or_default(), guest);
        Cve {
            id: id.into(),
            flaw: name.into(),
            verdict,
            note,
            file: file.into(),
            host_says,
        }
    };
    // Without the directory nothing is known, so each flaw remains.
    let is_judged =
        |flaw: &&Flaw| files.is_empty() || files.contains_key(flaw.file) || flaw.name == MELTDOWN;
    let known = (FLAWS.iter().filter(is_judged)).flat_map(|flaw| {
        flaw.ids
            .iter()
            .map(|id| cve(id, flaw.name, flaw.file, flaw))
    });
    let others = (files.keys())
        .filter(|file| FLAWS.iter().all(|flaw| flaw.file != *file))
        .map(|file| cve(file, file, file, &UNKNOWN));
    known.chain(others).collect()
}

/// The verdicts for a guest in this state. Unlike an audit's, that for Meltdown rests on no walk.
pub(crate) fn judge_flaws(files: &Files, state: State, mitigations: &[Report]) -> Vec<Judged> {
    let guest = Findings {
        isolated_by: match state {
            State::Held => Some("by Louver, which holds the guest"),
            state => isolator(state),
        },
        mitigations: mitigations.to_vec(),
    };
    let mut cves = judge_cves(files, &guest);
    cves.dedup_by(|next, kept| next.flaw == kept.flaw);
    let judged = cves.into_iter().map(|cve| Judged {
        flaw: cve.flaw,
        verdict: cve.verdict,
        note: cve.note,
    });
    judged.collect()
}

/// The same for a guest to which Louver applies nothing.
pub fn judge_untouched(state: State) -> Vec<Judged> {
    judge_flaws(&Files::read(), state, &[])
}

/// What keeps the kernel of a guest in this state from its processes.
pub(crate) fn isolator(state: State) -> Option<&'static str> {
    match state {
        State::Protected => Some("by Louver"),
        State::Armed => Some("by Louver, from the guest's first process on"),
        State::GuestKpti => Some("by the guest's own KPTI"),
        _ => None,
    }
}

impl Files {
    pub fn read() -> Self {
        let files = fs::read_dir(DIRECTORY).into_iter().flatten().flatten();
        let each = files.map(|file| {
            let name = file.file_name().to_string_lossy().into_owned();
            let says = host_says(&name);
            (name, says)
        });
        Self(each.collect())
    }
}

#[cfg(test)]
mod tests {
    use super::Verdict::*;
    use super::*;
    use crate::mitigate::Mitigation;

    fn guest(isolated: bool, cover: Cover) -> Findings {
        let verw = Report {
            name: Mitigation::Verw,
            applied: cover != Cover::None,
            against: vec!["MDS"],
            cover,
            note: None,
        };
        Findings {
            isolated_by: isolated.then_some("by Louver"),
            mitigations: vec![verw],
        }
    }

    #[test]
    fn claims_only_what_is_covered() {
        let spectre = "Mitigation: Retpolines; PBRSB-eIBRS: Not affected; BHI: Not affected";
        for (name, host_says, isolated, cover, expected) in [
            (MELTDOWN, "Mitigation: PTI", true, Cover::None, Mitigated),
            (MELTDOWN, "Mitigation: PTI", false, Cover::Full, Exposed),
            (MELTDOWN, "", false, Cover::None, Exposed),
            (MELTDOWN, "Not affected", false, Cover::None, NotAffected),
            ("MDS", "Vulnerable", true, Cover::Full, Mitigated),
            ("MDS", "Vulnerable", true, Cover::Partial, Partial),
            ("MDS", "Mitigation: Clear", true, Cover::None, NotCovered),
            ("TAA", "Vulnerable", true, Cover::Full, NotCovered),
            ("TAA", TSX_OFF, false, Cover::None, Mitigated),
            (
                "TAA",
                "Mitigation: Clear CPU buffers",
                true,
                Cover::None,
                NotCovered,
            ),
            (
                "GDS",
                "Mitigation: Microcode (locked)",
                false,
                Cover::None,
                Mitigated,
            ),
            (
                "GDS",
                "Mitigation: AVX disabled, no microcode",
                true,
                Cover::None,
                NotCovered,
            ),
            (
                "iTLB multihit",
                "KVM: Vulnerable",
                true,
                Cover::None,
                NotCovered,
            ),
            ("BHI", spectre, true, Cover::None, NotAffected),
            ("Spectre v2", spectre, true, Cover::Full, NotCovered),
        ] {
            let flaw = FLAWS.iter().find(|flaw| flaw.name == name).unwrap();
            let (verdict, _) = judge(flaw, host_says, &guest(isolated, cover));
            assert_eq!(verdict, expected, "{name}, {host_says}");
        }
    }

    #[test]
    fn a_file_that_is_new_or_unreadable_gets_a_verdict_too() {
        let files = [
            ("srbds", None),
            ("novel", Some("Mitigation: Something")),
            ("absent", Some(NOT_AFFECTED)),
        ];
        let files = files.map(|(name, says)| (name.to_owned(), says.map(str::to_owned)));
        let cves = judge_cves(&Files(files.into()), &guest(true, Cover::Full));
        let verdicts: Vec<_> = cves.iter().map(|cve| (&*cve.id, cve.verdict)).collect();
        let expected = [
            ("CVE-2017-5754", Mitigated),
            ("CVE-2020-0543", NotCovered),
            ("absent", NotAffected),
            ("novel", NotCovered),
        ];
        assert_eq!(verdicts, expected);
    }
}
