//! The whole report of `louver vm audit`, in a form that can be handed to an auditor.
//!
//! To the memory that `audit` has found reachable, it adds the date, the versions of the host and the guest, and a
//! verdict for each flaw of the processor (`flaws`).

use std::fs;
use std::time::SystemTime;

use serde::Serialize;

use crate::audit::{Audit, audit};
use crate::flaws::{self, Cve, Findings, Verdict};
use crate::mitigate::Mitigation;
use crate::status::{Mode, State, status};
use crate::{Result, Vm, host, kernels, release};

#[derive(Debug, Serialize)]
pub struct Origin {
    pub date: String,
    pub louver: &'static str,
    /// The GNU build id of the loaded kvm_intel.
    pub module_build: Option<String>,
    pub host_name: String,
    pub host_kernel: String,
    pub processor: Option<String>,
    pub microcode: Option<String>,
    /// As in `/sys/devices/system/cpu/smt/control`.
    pub smt: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct Evidence {
    pub format: u32,
    #[serde(flatten)]
    pub origin: Origin,
    /// The guest's own word, for Linux.
    pub guest_kernel: Option<String>,
    pub state: State,
    pub mode: Option<Mode>,
    pub since: Option<String>,
    /// The `protection` that the daemon gives this VM, if one runs.
    pub policy: Option<&'static str>,
    /// The later mitigations that are in force, on which the verdicts rest.
    pub applied: Vec<Mitigation>,
    pub cves: Vec<Cve>,
    /// Those that are neither mitigated nor absent from this processor.
    pub remaining: Vec<String>,
    #[serde(flatten)]
    pub audit: Audit,
}

fn read_line(path: &str) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

impl Origin {
    pub fn now() -> Self {
        let cpuinfo = host::cpuinfo();
        let field = |name| host::field(&cpuinfo, name).map(str::to_owned);
        Self {
            date: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            louver: env!("CARGO_PKG_VERSION"),
            module_build: host::build_id("kvm_intel"),
            host_name: rustix::system::uname().nodename().to_string_lossy().into(),
            host_kernel: kernels::running(),
            processor: field("model name"),
            microcode: field("microcode"),
            smt: read_line("/sys/devices/system/cpu/smt/control"),
        }
    }
}

pub fn evidence(vm: &Vm, policy: Option<&'static str>) -> Result<Evidence> {
    let mut audit = audit(vm)?;
    let status = status(vm)?;
    // Protection may have been turned off between the two.
    let isolated_by = match status.state {
        _ if !audit.isolated => None,
        State::Protected | State::Armed => flaws::isolator(status.state),
        _ => flaws::isolator(State::GuestKpti).filter(|_| audit.guest_kpti),
    };
    audit.isolated = isolated_by.is_some();
    let state = match status.state {
        // The walk sees more than a status does.
        State::Protected | State::GuestKpti if audit.exposed_bytes != 0 => State::Exposed,
        state => state,
    };

    let findings = Findings {
        isolated_by,
        mitigations: status.mitigations,
    };
    let cves = flaws::judge_cves(&vm.host.flaws, &findings);
    let remains = |cve: &&Cve| !matches!(cve.verdict, Verdict::NotAffected | Verdict::Mitigated);
    Ok(Evidence {
        format: 1,
        origin: Origin::now(),
        guest_kernel: release::guest_kernel(vm)?,
        state,
        mode: status.mode,
        since: status.since,
        policy,
        applied: (findings.mitigations.iter())
            .filter(|it| it.applied)
            .map(|it| it.name)
            .collect(),
        remaining: cves
            .iter()
            .filter(remains)
            .map(|cve| cve.id.clone())
            .collect(),
        cves,
        audit,
    })
}

impl Evidence {
    /// Whether Meltdown gets none of the guest's processes anything.
    pub fn is_safe(&self) -> bool {
        self.audit.isolated || !host::is_open_to_meltdown()
    }
}
