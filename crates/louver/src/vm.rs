//! Runs the commands of `louver vm`, by calling `louver_vm`, and chooses each one's exit status.
//!
//! The commands act on a VM directly, and not through the daemon. A running daemon goes on enforcing its policy, so
//! they warn when it will undo what they have done.

use std::time::Duration;

use louver_daemon::intent::intent;
use louver_daemon::stand_down::{is_stood_down, stand_down};
use louver_vm::evidence::{self, Evidence};
use louver_vm::mitigate::Choice;
use louver_vm::protect::{self, Options};
use louver_vm::status::{self, Mode, State, Status};
use louver_vm::{Result, Vm, forecast, host, report, summary};

use crate::cli::vm::VmCommand;
use crate::each_vm;
use crate::verdict::{Verdict, good_if, show, supported_if};

const ARMING: &str = "note: new VMs start with protection on, since the module's `arm` is set";
const WILL_PROTECT: &str = "the daemon will undo this within seconds; set this VM to `off` in \
                            the policy, or run `louver vm stand-down` for the whole host";
const WILL_UNPROTECT: &str =
    "the daemon will undo this within seconds; `louver daemon --check` shows this VM's rule";
const STOOD_DOWN: &str = "the host has been stood down, so a running daemon keeps protection off; `systemctl reload-or-restart louver` brings the policy back";
const WILL_PLAN: &str = "the daemon will go back to the mode and the mitigations of its policy";

fn judged(status: Status) -> (Status, Verdict) {
    let verdict = match status.state {
        State::Held => Verdict::Unsupported,
        state => good_if(state.is_safe()),
    };
    (status, verdict)
}

fn protect(vm: &Vm, options: &Options) -> Result<(Status, Verdict)> {
    let mut status = protect::protect(vm, options)?;
    let has_views = status.mode != Some(Mode::None);
    let warning = intent(&vm.process).and_then(|daemon| match daemon.gives_views {
        false if is_stood_down() => Some(STOOD_DOWN),
        false if has_views || !daemon.forces_bits => Some(WILL_UNPROTECT),
        true if matches!(options.mode, Some(Mode::Trap | Mode::None)) => Some(WILL_PLAN),
        _ => (options.mitigate != Choice::Unstated).then_some(WILL_PLAN),
    });
    status
        .warnings
        .extend(warning.filter(|_| status.mode.is_some()));
    Ok(match options.mode {
        // No isolation was asked for.
        Some(Mode::None) => (status, Verdict::Good),
        _ => judged(status),
    })
}

fn unprotect(vm: &Vm) -> Result<(Status, Verdict)> {
    let mut status = protect::unprotect(vm)?;
    let will_be_undone =
        intent(&vm.process).is_some_and(|daemon| daemon.gives_views || daemon.forces_bits);
    status
        .warnings
        .extend(will_be_undone.then_some(WILL_PROTECT));
    // The daemon may have been quicker than the report.
    let verdict = good_if(status.mode.is_none() || will_be_undone);
    Ok((status, verdict))
}

fn audit(vm: &Vm, for_auditor: bool) -> Result<(Evidence, Verdict)> {
    let mut evidence = evidence::evidence(vm, intent(&vm.process).map(|daemon| daemon.policy))?;
    if for_auditor {
        evidence.audit.reachable = None;
    }
    let verdict = good_if(evidence.is_safe());
    Ok((evidence, verdict))
}

pub fn run(command: VmCommand, json: bool) -> louver_daemon::Result<Verdict> {
    let is_a_look = matches!(
        command,
        VmCommand::List | VmCommand::Status(_) | VmCommand::Audit { .. }
    );
    if is_a_look && !json && is_stood_down() {
        eprintln!("note: {STOOD_DOWN}");
    }
    Ok(match command {
        VmCommand::List => {
            let verdict = show(&summary::list()?, json, Verdict::Good);
            if host::is_arming() && !json {
                eprintln!("{ARMING}");
            }
            verdict
        }
        VmCommand::Protect {
            targets,
            mode,
            tracking,
            mitigate,
            dry_run,
            sample,
        } => {
            let options = Options {
                mode: mode.map(Into::into),
                tracking: tracking.into(),
                mitigate: mitigate.unwrap_or_default(),
                ..Default::default()
            };
            if dry_run {
                each_vm::run_unopened(&targets, json, |process| {
                    let sampling = Duration::from_secs(sample);
                    let forecast = forecast::forecast(process, &options, sampling)?;
                    let verdict = supported_if(forecast.refusal.is_none());
                    Ok((forecast, verdict))
                })?
            } else {
                each_vm::run(&targets, json, |vm| protect(vm, &options))?
            }
        }
        VmCommand::Unprotect(targets) => each_vm::run(&targets, json, unprotect)?,
        VmCommand::StandDown => {
            let host = stand_down()?;
            show(
                &host,
                json,
                good_if(host.vms.iter().all(|vm| vm.error.is_none())),
            )
        }
        VmCommand::Status(targets) => {
            each_vm::run(&targets, json, |vm| status::status(vm).map(judged))?
        }
        VmCommand::Audit {
            targets,
            for_auditor,
        } => each_vm::run(&targets, json, |vm| audit(vm, for_auditor))?,
        VmCommand::SelfTest => {
            let trial = louver_self_test::run()?;
            show(&trial, json, supported_if(trial.passed))
        }
        VmCommand::Report(target) => {
            let bundle = report::report(&Vm::find(&target.vm)?)?;
            show(&bundle, json, Verdict::Good)
        }
    })
}
