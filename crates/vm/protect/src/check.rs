//! `louver check`'s report for `louver vm`: whether this machine can protect VMs, and what to know before it does.

use serde::Serialize;

use crate::host::{
    DEAR_CROSSINGS, FASTER_WITHOUT_GATES, Features, Lack, NO_VMFUNC, cpuinfo, field, is_arming,
    is_nested, open, starts_with,
};
use crate::mitigate::Mitigation;
use crate::trial::{self, Trial};
use crate::{Error, Result, flaws};

#[derive(Debug, Serialize)]
pub struct Check {
    pub processor: String,
    /// The host kernel's own verdict on its processor.
    pub meltdown: String,
    pub vm: VmSupport,
}

#[derive(Debug, Serialize)]
pub struct VmSupport {
    pub supported: bool,
    pub gates: bool,
    /// The mitigations that this processor can have with no views.
    pub forceable: Vec<Mitigation>,
    /// Whether new VMs start with protection on.
    pub arming: bool,
    /// The mitigations that are forced on each new VM from its start.
    pub forced_at_start: Vec<Mitigation>,
    /// What is missing, and how to get it.
    pub problem: Option<String>,
    /// None if the self-test has not run on this processor, microcode and build of the modules.
    pub self_test: Option<SelfTest>,
    /// Whether this host is itself a VM.
    pub nested: bool,
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct SelfTest {
    pub passed: bool,
    pub date: String,
}

impl VmSupport {
    fn lacking(lack: &Lack) -> Self {
        Self {
            supported: false,
            gates: false,
            forceable: Vec::new(),
            arming: is_arming(),
            forced_at_start: Mitigation::forced_by(starts_with().forced),
            problem: Some(lack.to_string()),
            self_test: None,
            nested: is_nested(&cpuinfo()),
            warnings: Vec::new(),
        }
    }

    fn of(host: Features) -> Self {
        let mut support = match host.failure() {
            Some(failure) => Self::lacking(&failure),
            None => Self {
                supported: true,
                gates: host.gates,
                forceable: (Mitigation::ALL.into_iter())
                    .filter(|one| !one.needs_views() && one.is_available(host.processor))
                    .collect(),
                arming: is_arming(),
                forced_at_start: Mitigation::forced_by(starts_with().forced),
                problem: match host.gates {
                    false => Some(format!("only trap mode works: {NO_VMFUNC}")),
                    true => {
                        (host.is_faster_without_gates()).then(|| FASTER_WITHOUT_GATES.to_owned())
                    }
                },
                self_test: None,
                nested: host.is_nested,
                warnings: (host.is_nested.then(|| DEAR_CROSSINGS.to_owned()))
                    .into_iter()
                    .chain(trial::hindrance())
                    .collect(),
            },
        };
        support.self_test =
            (host.trial).map(|Trial { passed, date, .. }| SelfTest { passed, date });
        support
    }
}

/// Fails only if the answer cannot be had, as without privilege.
pub fn check() -> Result<Check> {
    let vm = match open() {
        Ok((_, host)) => VmSupport::of(host),
        Err(Error::Host(lack)) => VmSupport::lacking(&lack),
        Err(error) => return Err(error),
    };
    Ok(Check {
        processor: field(&cpuinfo(), "model name")
            .unwrap_or("unknown")
            .to_owned(),
        meltdown: flaws::host_says(flaws::MELTDOWN_FILE).unwrap_or_else(|| "unknown".into()),
        vm,
    })
}
