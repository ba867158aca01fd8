//! `louver daemon --check`: whether a policy file is valid, and which rule it would give each running VM. This runs in
//! the operator's command, needs no daemon, and changes nothing.

use std::path::Path;

use louver_discover::VmProcess;
use louver_vm::host::Processor;
use louver_vm::mitigate::Mitigation;
use louver_vm::{discover, host};
use serde::Serialize;

pub use crate::matches::Unmatched;
use crate::stand_down::is_stood_down;
use crate::store::Source;
use crate::{Result, intent, matches};

#[derive(Debug, Serialize)]
pub struct Assignment {
    #[serde(flatten)]
    pub process: VmProcess,
    pub protection: &'static str,
    /// `default`, or the section's `name=TEXT` or `uuid=TEXT`.
    pub rule: String,
    pub line: Option<usize>,
    /// Whether its libvirt metadata asks for more than that rule gives.
    pub by_metadata: bool,
    /// The mitigations that the rule names, and that this processor cannot have.
    pub unavailable: Vec<Mitigation>,
}

#[derive(Debug, Serialize)]
pub struct PolicyCheck {
    /// The host has no policy file, and has never had one.
    pub is_built_in: bool,
    pub stood_down: bool,
    /// None without the privilege to see them.
    pub vms: Option<Vec<Assignment>>,
    pub unmatched: Vec<Unmatched>,
    pub open_to_meltdown: bool,
}

pub fn check_policy(file: Option<&Path>) -> Result<PolicyCheck> {
    let loaded = Source::new(file).load_edited()?;
    let (is_built_in, policy) = (loaded.is_built_in(), loaded.policy);
    let vms = discover::all().ok();
    let assign = |process: VmProcess| {
        let (name, uuid) = (process.name.as_deref(), process.uuid.as_deref());
        let (entry, rule) = (
            policy.entry_for(name, uuid),
            intent::rule_for(&policy, &process),
        );
        Assignment {
            protection: rule.level.into_str(),
            rule: entry.map_or("default".into(), |entry| entry.selector.to_string()),
            line: entry.map(|entry| entry.line),
            unavailable: rule.unavailable(Processor::now()),
            by_metadata: rule.level != policy.rule_for(name, uuid, None).level,
            process,
        }
    };
    Ok(PolicyCheck {
        is_built_in,
        stood_down: is_stood_down(),
        unmatched: vms
            .as_ref()
            .map_or(Vec::new(), |vms| matches::unmatched(&policy, vms)),
        vms: vms.map(|vms| vms.into_iter().map(assign).collect()),
        open_to_meltdown: host::is_open_to_meltdown(),
    })
}
