//! Finds the `[[vm]]` sections of a policy that no running VM gets, and says why.
//!
//! A misspelt name fails silently: its VM falls to `[default]`, which may be weaker. So the daemon logs such sections,
//! and `--check` lists them. A *slip*, a name that is all but sure to be a mistake, has an edited policy refused.

use std::collections::HashSet;

use louver_config::Mistake;
use louver_discover::VmProcess;
use serde::Serialize;

use crate::policy::{Entry, Policy};

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Unmatched {
    pub line: usize,
    pub rule: String,
    pub protection: &'static str,
    pub reason: String,
}

fn fits(entry: &Entry, vm: &VmProcess) -> bool {
    (entry.selector.fit(vm.name.as_deref(), vm.uuid.as_deref())).is_some()
}

fn why_unmatched(entry: &Entry, vms: &[VmProcess]) -> String {
    let mut names = vms.iter().filter_map(|vm| vm.name.as_deref());
    if vms.iter().any(|vm| fits(entry, vm)) {
        "each VM that it fits gets another rule".into()
    } else if let Some(name) = names.find(|name| entry.selector.fits_but_for_case(name)) {
        format!("it fits no running VM, but differs only in case from {name}")
    } else {
        entry
            .selector
            .slip()
            .unwrap_or("it fits no running VM")
            .into()
    }
}

pub fn unmatched(policy: &Policy, vms: &[VmProcess]) -> Vec<Unmatched> {
    let used: HashSet<_> = (vms.iter())
        .filter_map(|vm| policy.entry_for(vm.name.as_deref(), vm.uuid.as_deref()))
        .map(|entry| entry.selector.to_string())
        .collect();
    let unused =
        (policy.entries.iter()).filter(|entry| !used.contains(&entry.selector.to_string()));
    unused
        .map(|entry| Unmatched {
            line: entry.line,
            rule: entry.selector.to_string(),
            protection: entry.rule.level.into_str(),
            reason: why_unmatched(entry, vms),
        })
        .collect()
}

/// Refuses a name that is a slip, unless a running VM is called so. A name that is in the
/// `accepted` policy is never refused: that would take the whole policy out of force.
pub fn refuse_slips(
    policy: &Policy,
    accepted: Option<&Policy>,
    vms: &[VmProcess],
) -> Result<(), Mistake> {
    let earlier = accepted.into_iter().flat_map(|policy| &policy.entries);
    let earlier: HashSet<_> = earlier.map(|entry| entry.selector.to_string()).collect();
    for entry in &policy.entries {
        if let Some(problem) = entry.selector.slip()
            && !earlier.contains(&entry.selector.to_string())
            && !vms.iter().any(|vm| fits(entry, vm))
        {
            return Err(Mistake {
                line: entry.line,
                problem: problem.into(),
            });
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const UUID: &str = "0123abcd-0000-4000-8000-00000000beef";

    fn policy(names: &[&str]) -> Policy {
        let section = |name| format!("[[vm]]\nname = '{name}'\nprotection = 'required'\n");
        let sections: String = names.iter().map(section).collect();
        let text = format!("version = 1\n[default]\nprotection = 'off'\n{sections}");
        Policy::parse(text.as_bytes()).unwrap()
    }

    fn vm(name: &str) -> VmProcess {
        VmProcess {
            name: Some(name.into()),
            ..VmProcess::default()
        }
    }

    #[test]
    fn says_why_no_vm_gets_a_rule() {
        let rules = policy(&["ERP-*", "erp-legacy", "*-legacy", "mail", "web, db"]);
        let found = unmatched(&rules, &[vm("ERP-legacy")]);
        let expected = [
            (7, "only in case from ERP-legacy"),
            (10, "another rule"),
            (13, "no running VM"),
            (16, "no list"),
        ];
        assert_eq!(found.len(), expected.len());
        for (found, (line, reason)) in found.iter().zip(expected) {
            assert!(
                found.line == line && found.reason.contains(reason),
                "{found:?}"
            );
        }
    }

    #[test]
    fn a_slip_is_refused_unless_it_fits_a_vm_or_is_in_force_already() {
        for (name, says) in [
            ("web, db", "no list"),
            ("a,b*", "no list"),
            (UUID, "`uuid`"),
            ("web[1", "no pattern"),
            ("a**", "no pattern"),
        ] {
            let rules = policy(&["mail", name]);
            let refusal = refuse_slips(&rules, Some(&policy(&["mail"])), &[vm("web")]).unwrap_err();
            assert!(
                refusal.line == 7 && refusal.problem.contains(says),
                "{refusal}"
            );
            assert!(refuse_slips(&rules, None, &[vm(name)]).is_ok());
            assert!(refuse_slips(&rules, Some(&rules), &[]).is_ok());
        }
        let escaped = format!("[0]{}", &UUID[1..]);
        assert!(refuse_slips(&policy(&["web[,] db", &escaped]), None, &[]).is_ok());
    }
}
