//! Works out whether the daemon wants a VM protected, from the policy, the VM's libvirt metadata and the host's state.
//!
//! The daemon goes by this itself. `louver vm protect` and `unprotect` ask too, from their own process, to warn that a
//! running daemon will undo what they have done.

use louver_discover::VmProcess;
use louver_vm::{host, trial};

use crate::policy::{Level, Policy, Rule};
use crate::stand_down::is_stood_down;
use crate::{store, wishes};

pub(crate) const FAILED: &str = "this host has failed its self-test, and `louver check` says why";

/// A VM's rule, with its own wish, as it counts on this host now.
pub(crate) fn rule_for(policy: &Policy, process: &VmProcess) -> Rule {
    let (name, uuid) = (process.name.as_deref(), process.uuid.as_deref());
    policy.rule_for(name, uuid, uuid.and_then(wishes::wish))
}

/// Why the daemon keeps Louver off a VM with this rule, if it does. `verdict` is that of the self-test.
pub(crate) fn exemption(rule: &Rule, verdict: Option<bool>) -> Option<&'static str> {
    if rule.level == Level::Off {
        Some("its policy is off")
    } else if !rule.wants_protection(host::is_open_to_meltdown()) {
        Some("this processor is not open to Meltdown")
    } else if is_stood_down() {
        Some("the host has been stood down")
    } else {
        (verdict == Some(false) && rule.level != Level::Required).then_some(FAILED)
    }
}

pub struct Intent {
    /// The `protection` of the VM's rule.
    pub policy: &'static str,
    pub protects: bool,
}

/// What the daemon means to do about this VM, or None while no daemon runs.
pub fn intent(process: &VmProcess) -> Option<Intent> {
    let rule = rule_for(&store::in_force()?, process);
    Some(Intent {
        policy: rule.level.into_str(),
        protects: exemption(&rule, trial::verdict()).is_none(),
    })
}
