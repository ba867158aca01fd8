//! The state that the daemon's threads share, under one mutex: the policy, and the latest record of each VM.
//!
//! The main thread writes the policy. Each VM's thread (its *keeper*) reads its rule from that, and publishes a copy of
//! its ledger, which the threads that serve metrics read.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use louver_discover::VmProcess;

use crate::intent;
use crate::ledger::Ledger;
use crate::matches::Unmatched;
use crate::policy::{Policy, Rule};

pub struct Kept {
    pub process: VmProcess,
    /// None until its keeper has had a look.
    pub ledger: Option<Ledger>,
}

pub struct Known {
    pub policy: Policy,
    /// Whether that is what the operator's file says.
    pub policy_is_valid: bool,
    pub unmatched: Vec<Unmatched>,
    /// By process id. A VM has an entry for as long as it has a keeper.
    pub vms: BTreeMap<i32, Kept>,
}

pub struct Fleet {
    pub started: SystemTime,
    known: Mutex<Known>,
}

impl Fleet {
    pub fn new(policy: Policy, policy_is_valid: bool) -> Self {
        Self {
            started: SystemTime::now(),
            known: Mutex::new(Known {
                policy,
                policy_is_valid,
                unmatched: Vec::new(),
                vms: BTreeMap::new(),
            }),
        }
    }

    /// The lock is never held over a call into a VM. Each change is one assignment, so a panic spoils none.
    pub fn lock(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn rule_for(&self, process: &VmProcess) -> Rule {
        intent::rule_for(&self.lock().policy, process)
    }
}
