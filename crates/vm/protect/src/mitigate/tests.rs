//! Tests of which mitigations a guest gets, of the cover that is reported for them, and of recognising a guest's own.

use louver_ioctl::abi::*;
use louver_x86::testing::TestMemory;
use zerocopy::FromZeros;

use super::*;

const MDS: u32 = HOST_MDS | HOST_STOPS_MDS;
const BHI: u32 = HOST_BHI | HOST_STOPS_BHI;

fn covers(choice: Choice, host: u32, own: u32) -> Vec<(Mitigation, bool, Cover)> {
    covers_for(
        choice,
        host,
        Guest {
            own,
            ..Guest::default()
        },
    )
}

fn covers_for(choice: Choice, host: u32, guest: Guest) -> Vec<(Mitigation, bool, Cover)> {
    covers_on(choice, with_meltdown(host), guest)
}

fn with_meltdown(bits: u32) -> Processor {
    Processor {
        bits,
        is_open_to_meltdown: true,
    }
}

fn without_meltdown(bits: u32) -> Processor {
    Processor {
        bits,
        is_open_to_meltdown: false,
    }
}

fn covers_on(choice: Choice, host: Processor, guest: Guest) -> Vec<(Mitigation, bool, Cover)> {
    let reports = Selection::of(&choice, host, guest).report(host);
    let brief = |report: &Report| (report.name, report.applied, report.cover);
    reports.iter().map(brief).collect()
}

fn verw_cover(host: u32) -> Cover {
    covers(Choice::Only(vec![Mitigation::Verw]), host, 0)[0].2
}

#[test]
fn applies_what_the_processor_needs_and_the_guest_lacks() {
    assert_eq!(covers(Choice::Unstated, HOST_STOPS_MDS, 0), []);
    assert_eq!(
        covers(Choice::Unstated, MDS | BHI, MITIGATE_BHB),
        [
            (Mitigation::Verw, true, Cover::Full),
            (Mitigation::Bhb, false, Cover::None)
        ]
    );
}

#[test]
fn names_a_flaw_that_it_cannot_stop_but_adds_nothing_for_it() {
    assert_eq!(
        covers(Choice::Auto, HOST_MDS | HOST_BHI, 0),
        [
            (Mitigation::Verw, false, Cover::None),
            (Mitigation::Bhi, false, Cover::None)
        ]
    );
}

#[test]
fn a_list_is_applied_whatever_the_processor_and_the_guest() {
    let list = Choice::Only(vec![Mitigation::Fence, Mitigation::Bhb]);
    assert_eq!(
        covers(list, MDS, MITIGATE_BHB),
        [
            (Mitigation::Verw, false, Cover::None),
            (Mitigation::Bhb, true, Cover::None),
            (Mitigation::Fence, true, Cover::None)
        ]
    );
}

#[test]
fn claims_full_cover_only_with_the_microcode_and_without_a_sibling() {
    let rfds = HOST_RFDS | HOST_STOPS_RFDS;
    assert_eq!(verw_cover(MDS), Cover::Full);
    assert_eq!(verw_cover(HOST_MDS), Cover::None);
    assert_eq!(verw_cover(MDS | HOST_TAA), Cover::Partial);
    assert_eq!(verw_cover(MDS | HOST_SMT), Cover::Partial);
    assert_eq!(verw_cover(rfds | HOST_SMT), Cover::Full);
    assert_eq!(covers(Choice::Auto, BHI, 0)[0].2, Cover::Partial);
}

#[test]
fn claims_nothing_for_a_guest_that_is_exposed_or_lacks_ibrs() {
    let exposed = Guest {
        is_exposed: true,
        ..Guest::default()
    };
    assert_eq!(
        covers_for(Choice::Auto, MDS, exposed),
        [(Mitigation::Verw, true, Cover::None)]
    );

    let unpatched = Guest {
        lacks_ibrs: true,
        ..Guest::default()
    };
    let asked = Choice::Only(vec![Mitigation::Bhb]);
    assert_eq!(
        covers_for(Choice::Auto, BHI, unpatched),
        [(Mitigation::Bhb, false, Cover::None)]
    );
    assert_eq!(
        covers_for(asked, BHI, unpatched),
        [(Mitigation::Bhb, true, Cover::None)]
    );
}

const EIBRS: u32 = HOST_SPECTRE_V2 | HOST_HAS_IBRS | HOST_SSB | HOST_HAS_SSBD | HOST_HAS_STIBP;
const ICE_LAKE: u32 = EIBRS | BHI;
const SAPPHIRE: u32 = EIBRS | HOST_BHI | HOST_HAS_BHI_DIS | HOST_RRSBA | HOST_HAS_RRSBA_DIS;

#[test]
fn forces_what_the_processor_needs_and_has_and_takes_views_only_for_a_reason() {
    let all = FORCE_IBRS | FORCE_BHI_DIS | FORCE_RRSBA_DIS;
    for (host, list, views, forced) in [
        (ICE_LAKE, "", false, FORCE_IBRS),
        (ICE_LAKE | MDS, "", true, FORCE_IBRS),
        (ICE_LAKE, "auto", true, FORCE_IBRS),
        (ICE_LAKE, "bhb", true, FORCE_IBRS),
        (ICE_LAKE, "bhi,rrsba,ssbd", false, FORCE_SSBD),
        (ICE_LAKE, "none", false, 0),
        (SAPPHIRE, "", false, all),
        (SAPPHIRE, "auto", false, all),
        (SAPPHIRE, "default", false, all),
        (SAPPHIRE, "ssbd, default", false, all | FORCE_SSBD),
        (ICE_LAKE, "default,bhb", true, FORCE_IBRS),
        (SAPPHIRE & !HOST_BHI & !HOST_RRSBA, "", false, FORCE_IBRS),
        (SAPPHIRE, "bhb", false, 0),
        (SAPPHIRE, "stibp", false, FORCE_STIBP),
        (HOST_SPECTRE_V2, "ibrs", false, 0),
    ] {
        let choice: Choice = list.parse().unwrap_or_default();
        let needs = choice.needs(without_meltdown(host));
        assert_eq!(needs, Needs { views, forced }, "{host:#x}, {list}");
        assert!(choice.needs(with_meltdown(host)).views);
    }
}

#[test]
fn claims_for_forced_bits_only_what_is_in_force() {
    let unpatched = Guest {
        lacks_ibrs: true,
        ..Guest::default()
    };
    let with_smep = Guest {
        has_smep: true,
        ..unpatched
    };
    let patched = Guest {
        lacks_ibrs: false,
        ..with_smep
    };
    for (list, guest, name, expected) in [
        ("auto", with_smep, Mitigation::Ibrs, (true, Cover::Full)),
        ("auto", unpatched, Mitigation::Ibrs, (true, Cover::Partial)),
        ("auto", unpatched, Mitigation::Bhi, (true, Cover::Full)),
        ("auto", unpatched, Mitigation::Ssbd, (false, Cover::None)),
        ("ssbd", unpatched, Mitigation::Ssbd, (true, Cover::Full)),
        ("bhi", unpatched, Mitigation::Bhi, (true, Cover::None)),
        ("bhi", patched, Mitigation::Bhi, (true, Cover::Partial)),
        ("bhb", patched, Mitigation::Bhb, (false, Cover::None)),
        (
            "auto",
            Guest {
                sets_forced: true,
                ..patched
            },
            Mitigation::Ibrs,
            (false, Cover::None),
        ),
        (
            "auto",
            Guest {
                is_on_failed_host: true,
                ..patched
            },
            Mitigation::Ibrs,
            (true, Cover::None),
        ),
    ] {
        let covers = covers_on(list.parse().unwrap(), without_meltdown(SAPPHIRE), guest);
        assert!(
            covers.contains(&(name, expected.0, expected.1)),
            "{list}, {guest:?}: {covers:?}"
        );
    }
}

const VERW: &[u8] = &[0x0f, 0x00, 0x2d, 0x40, 0, 0, 0];
const SYSRETQ: &[u8] = &[0x48, 0x0f, 0x07];

fn own(code: &[&[u8]]) -> u32 {
    const TEXT: u64 = 0xffff_ffff_8100_0000;
    let mut memory = TestMemory::default();
    memory.map(TEXT, 2, 0x20_0000, 0);
    memory.write(0x20_0000, &code.concat());
    let vcpu = VcpuState {
        lstar: TEXT,
        levels: 4,
        ..FromZeros::new_zeroed()
    };
    guests_own(&memory.space(), &vcpu).unwrap()
}

#[test]
fn counts_only_a_verw_that_runs_and_has_an_operand_in_memory() {
    let (jump_over, on_register): (&[u8], &[u8]) = (&[0xeb, 7], &[0x0f, 0x00, 0xe8]);
    assert_eq!(own(&[VERW, SYSRETQ]), MITIGATE_VERW);
    assert_eq!(own(&[jump_over, VERW, SYSRETQ]), 0);
    assert_eq!(own(&[on_register, SYSRETQ]), 0);
    assert_eq!(own(&[VERW, &[0x90; 20], SYSRETQ]), 0);
    assert_eq!(own(&[&[0xeb, 0xfe]]), 0);
}

#[test]
fn tells_the_bhb_sequence_from_other_nested_calls() {
    let call = |distance| [0xe8, distance, 0, 0, 0];
    let ret: &[u8] = &[0xc3];
    for (distance, expected) in [(-8_i8, MITIGATE_BHB), (0, 0)] {
        let branch = [0x75, distance as u8];
        let code = [
            &call(3),
            SYSRETQ,
            &call(1),
            ret,
            &call(1),
            ret,
            &branch,
            ret,
        ];
        assert_eq!(own(&code), expected);
    }
}

#[test]
fn reads_a_list() {
    let both = Choice::Only(vec![Mitigation::Verw, Mitigation::Bhb]);
    assert_eq!("bhb, VERW".parse(), Ok(both));
    assert_eq!("none".parse(), Ok(Choice::Only(Vec::new())));
    for wrong in ["", "verw,", "none,verw", "auto,ssbd", "default,", "mds"] {
        assert!(wrong.parse::<Choice>().is_err(), "{wrong}");
    }
}
