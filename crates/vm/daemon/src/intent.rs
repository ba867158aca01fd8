//! Works out whether the daemon wants a VM protected, from the policy, the VM's libvirt metadata and the host's state.
//!
//! The daemon goes by this itself. `louver vm protect` and `unprotect` ask too, from their own process, to warn that a
//! running daemon will undo what they have done.

use louver_discover::VmProcess;
use louver_vm::flaws::NO_MELTDOWN;
use louver_vm::host::Processor;
use louver_vm::trial;

use crate::policy::{Level, Policy, Rule};
use crate::stand_down::is_stood_down;
use crate::{store, wishes};

pub(crate) const FAILED: &str = "this host has failed its self-test, and `louver check` says why";

/// A VM's rule, with its own wish, as it counts on this host now.
pub(crate) fn rule_for(policy: &Policy, process: &VmProcess) -> Rule {
    let (name, uuid) = (process.name.as_deref(), process.uuid.as_deref());
    policy.rule_for(name, uuid, uuid.and_then(wishes::wish))
}

/// What the daemon does about a VM with some rule, on this host as it is now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Duty {
    /// Why the VM is to have no views, if it is not.
    pub exemption: Option<&'static str>,
    /// Whether its rule can call for views. Without, a required guest has no exemption only until the host has passed.
    pub needs_views: bool,
    /// As `abi::FORCE_*` bits.
    pub forced: u32,
}

/// `verdict` is that of the self-test.
pub(crate) fn duty(rule: &Rule, verdict: Option<bool>) -> Duty {
    let (needs, is_required) = (rule.needs(Processor::now()), rule.level == Level::Required);
    let kept_off = if rule.level == Level::Off {
        Some("its policy is off")
    } else if !needs.any() {
        Some(NO_MELTDOWN)
    } else if is_stood_down() {
        Some("the host has been stood down")
    } else {
        (verdict == Some(false) && !is_required).then_some(FAILED)
    };
    let awaits_self_test = is_required && verdict != Some(true);
    Duty {
        exemption: kept_off.or((!needs.views && !awaits_self_test).then_some(NO_MELTDOWN)),
        needs_views: needs.views,
        forced: kept_off.map_or(needs.forced, |_| 0),
    }
}

pub struct Intent {
    /// The `protection` of the VM's rule.
    pub policy: &'static str,
    pub gives_views: bool,
    pub forces_bits: bool,
}

/// What the daemon means to do about this VM, or None while no daemon runs.
pub fn intent(process: &VmProcess) -> Option<Intent> {
    let rule = rule_for(&store::in_force()?, process);
    let duty = duty(&rule, trial::verdict());
    Some(Intent {
        policy: rule.level.into_str(),
        gives_views: duty.exemption.is_none(),
        forces_bits: duty.forced != 0,
    })
}
