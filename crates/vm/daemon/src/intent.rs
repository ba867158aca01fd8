//! What the running daemon means to do about a VM, for commands that it may undo.

use louver_discover::VmProcess;
use louver_vm::host;

use crate::policy::{Level, Policy, Rule};
use crate::stand_down::is_stood_down;
use crate::{store, wishes};

/// A VM's rule, with its own wish, as it counts on this host now.
pub(crate) fn rule_for(policy: &Policy, process: &VmProcess) -> Rule {
    let (name, uuid) = (process.name.as_deref(), process.uuid.as_deref());
    policy.rule_for(name, uuid, uuid.and_then(wishes::wish))
}

/// Why the daemon keeps Louver off a VM with this rule, if it does.
pub(crate) fn exemption(rule: &Rule) -> Option<&'static str> {
    if rule.level == Level::Off {
        Some("its policy is off")
    } else if !rule.wants_protection(host::is_open_to_meltdown()) {
        Some("this processor is not open to Meltdown")
    } else {
        is_stood_down().then_some("the host has been stood down")
    }
}

pub struct Intent {
    /// The `protection` of the VM's rule.
    pub policy: &'static str,
    pub protects: bool,
}

/// None while no daemon runs.
pub fn intent(process: &VmProcess) -> Option<Intent> {
    let rule = rule_for(&store::in_force()?, process);
    Some(Intent {
        policy: rule.level.name(),
        protects: exemption(&rule).is_none(),
    })
}
