//! Tests of the policy file: what it accepts and refuses, and which rule each VM gets.

use super::*;

const UUID: &str = "0123abcd-0000-4000-8000-00000000beef";
const SAMPLE: &str = r#"version = 1
metrics = "[::1]:80"

[default]
protection = "preferred"
exit_budget = 7

[[vm]]
name = "web"
protection = "off"

[[vm]]
uuid = "0123ABCD-0000-4000-8000-00000000BEEF"
protection = "required"
mitigate = "none"
"#;

fn sample() -> Policy {
    Policy::parse(SAMPLE.as_bytes()).unwrap()
}

#[test]
fn a_uuid_comes_before_a_name_and_that_before_the_default() {
    let level = |name, uuid| sample().rule_for(name, uuid, None).level;
    assert_eq!(level(Some("web"), Some(UUID)), Level::Required);
    assert_eq!(level(Some("web"), None), Level::Off);
    assert_eq!(level(Some(UUID), None), Level::Preferred);
    assert_eq!(level(None, None), Level::Preferred);
    let host = Processor {
        bits: 0,
        is_open_to_meltdown: true,
    };
    assert!(sample().requires(host, false).views && !Policy::default().requires(host, false).any());
}

#[test]
fn an_exact_name_comes_before_the_first_pattern_that_fits() {
    let sections = ["ERP-*", "*-db[0-9]", "ERP-legacy", "a[b", "x[,]y"]
        .map(|name| format!("[[vm]]\nname = '{name}'\nprotection = 'off'\n"));
    let text = format!(
        "version = 1\n[default]\nprotection = 'off'\n{}",
        sections.concat()
    );
    let policy = Policy::parse(text.as_bytes()).unwrap();
    for (name, line) in [
        ("ERP-new", Some(4)),
        ("ERP-a/b", Some(4)),
        ("ERP-db1", Some(4)),
        ("web-db1", Some(7)),
        ("*-db[0-9]", Some(7)),
        ("ERP-legacy", Some(10)),
        ("a[b", Some(13)),
        ("x,y", Some(16)),
        ("erp-legacy", None),
        ("web-db10", None),
    ] {
        let found = policy.entry_for(Some(name), None);
        assert_eq!(found.map(|entry| entry.line), line, "{name}");
    }
}

#[test]
fn new_vms_start_with_all_that_any_rule_requires() {
    use louver_ioctl::abi::*;

    let text = "version = 1\n[default]\nprotection = 'required'\n\
                [[vm]]\nname = 'a'\nprotection = 'required'\nmitigate = 'ssbd'\n\
                [[vm]]\nname = 'b'\nprotection = 'off'\nmitigate = 'verw,stibp'\n";
    let policy = Policy::parse(text.as_bytes()).unwrap();
    let host = |bits| Processor {
        bits,
        is_open_to_meltdown: false,
    };
    let intel = host(HOST_SPECTRE_V2 | HOST_HAS_IBRS | HOST_HAS_SSBD | HOST_HAS_STIBP);
    let forced = FORCE_IBRS | FORCE_SSBD;
    assert_eq!(
        policy.requires(intel, false),
        Needs {
            views: false,
            forced
        }
    );
    let forced = forced | FORCE_STIBP;
    assert_eq!(
        policy.requires(intel, true),
        Needs {
            views: true,
            forced
        }
    );
    assert!(!policy.requires(host(0), false).any());
    assert!(!policy.rule_for(Some("b"), None, None).needs(intel).any());
}

#[test]
fn a_rule_takes_what_it_omits_from_the_default() {
    let rule = sample().rule_for(None, Some(UUID), None);
    assert_eq!((rule.exit_budget, rule.mitigate), (7, Choice::Only(vec![])));
}

#[test]
fn metadata_strengthens_and_never_weakens() {
    let level = |name, wish| sample().rule_for(Some(name), None, Some(wish)).level;
    assert_eq!(level("db", Level::Off), Level::Preferred);
    assert_eq!(level("db", Level::Required), Level::Required);
    assert_eq!(level("web", Level::Preferred), Level::Preferred);
}

#[test]
fn a_file_from_windows_means_the_same() {
    let saved = format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n"));
    assert_eq!(Policy::parse(saved.as_bytes()).unwrap(), sample());
}

#[test]
fn the_shipped_policy_is_the_built_in_one() {
    let shipped = include_bytes!("../../../../../packaging/policy.toml");
    assert_eq!(Policy::parse(shipped).unwrap(), Policy::default());
}

#[test]
fn a_mistake_is_found_at_its_line() {
    for (right, wrong, line, says) in [
        ("version = 1", "version = 2\nnovelty = 1", 1, "version 1"),
        ("version = 1", "", 1, "`version`"),
        ("[::1]:80", "localhost", 2, "address"),
        ("exit_budget = 7", "exit_budgit = 7", 6, "`exit_budgit`"),
        ("exit_budget = 7", "exit_budget = -1", 6, "-1"),
        ("exit_budget = 7", "budget_seconds = 0", 6, "1 to 3600"),
        ("exit_budget = 7", "name = \"all\"", 4, "every VM"),
        ("\"off\"", "\"never\"", 10, "`required`"),
        ("\"off\"", "off", 10, "quote"),
        ("protection = \"off\"", "", 8, "`protection`"),
        ("name = \"web\"", "", 8, "either"),
        ("name = \"web\"", &format!("uuid = '{UUID}'"), 12, "earlier"),
        ("web", "web ", 9, "ends with a space"),
        ("web", "web\u{a0}", 9, "U+00A0"),
        ("web", "w\u{200b}eb", 9, "U+200B"),
        ("web", "\u{202a}web", 9, "U+202A"),
        ("web", "web\u{3164}", 9, "U+3164"),
        ("web", "web\u{e0001}", 9, "U+E0001"),
        ("web", "", 9, "1 to 1024 bytes"),
        ("web", &"w".repeat(1025), 9, "1 to 1024 bytes"),
        ("BEEF", "BEE", 13, "8-4-4-4-12"),
        ("\"none\"", "\"mds\"", 15, "verw"),
    ] {
        for prefix in ["", "\u{feff}"] {
            let text = prefix.to_owned() + &SAMPLE.replace(right, wrong);
            let Mistake {
                line: found,
                problem,
            } = Policy::parse(text.as_bytes()).unwrap_err();
            assert!(
                found == line && problem.contains(says),
                "{found}: {problem}"
            );
        }
    }
}

#[test]
fn what_is_no_policy_is_refused() {
    for (bytes, says) in [
        (&b"\xff\xfev\0"[..], "UTF-8"),
        (b"version = 1\n[vm]\nname = 'web'", "double brackets"),
        (&vec![b'#'; MAX_BYTES + 1], "1 MiB"),
        (&[b"a=".as_slice(), &[b'['; 100_000]].concat(), ""),
    ] {
        assert!(Policy::parse(bytes).unwrap_err().problem.contains(says));
    }
}
