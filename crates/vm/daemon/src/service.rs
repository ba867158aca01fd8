//! The daemon's main thread. It loads the policy, and again at SIGHUP, and starts a thread (`keeper`) for each VM that
//! appears.
//!
//! It also keeps the kernel module's `arm` and `force` parameters set while any VM may require protection, so that such
//! a VM has it from its creation, before the daemon has seen it.

use std::collections::HashSet;
use std::convert::Infallible;
use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Receiver;
use std::time::Duration;
use std::{io, thread};

use louver_service::journal::{Field, Priority, log};
use louver_vm::host::{self, Processor};
use louver_vm::mitigate::{Mitigation, Needs};
use louver_vm::trial::{Trial, hindrance};
use sd_notify::NotifyState;

use crate::arrivals::Arrivals;
use crate::fleet::Fleet;
use crate::metrics::{self, Snapshot};
use crate::stand_down::{self, is_stood_down};
use crate::store::{Loaded, Source};
use crate::{Error, Result, http, keeper, locks, matches, trials, wishes};

fn complain(event: &str, error: &dyn std::error::Error) {
    log(Priority::Error, event, &[("reason", &error.to_string())]);
}

/// A policy that cannot be saved is in force all the same.
fn take_policy(source: &Source, loaded: &Loaded) {
    if let Err(error) = source.accept(loaded).and(loaded.publish()) {
        complain("policy_not_saved", &error);
    }
}

fn serve_metrics(address: SocketAddr, fleet: Arc<Fleet>) -> Result<()> {
    let page = move || {
        let (trial, hindrance, is_arming) = (Trial::kept(), hindrance(), host::is_arming());
        let host_is_ready = trial.is_some() && host::ready().is_ok();
        let (processor, is_stood_down) = (Processor::now(), is_stood_down());
        let snapshot = {
            let known = fleet.lock();
            Snapshot {
                host_is_ready,
                trial,
                hindrance,
                is_arming,
                is_open_to_meltdown: processor.is_open_to_meltdown,
                has_enhanced_ibrs: Mitigation::Ibrs.is_available(processor),
                is_stood_down,
                policy_is_valid: known.policy_is_valid,
                unmatched: known.unmatched.clone(),
                vms: known
                    .vms
                    .values()
                    .filter_map(|vm| vm.ledger.clone())
                    .collect(),
            }
        };
        metrics::render(&snapshot).expect("the names and labels are ours, and valid")
    };
    TcpListener::bind(address)
        .and_then(|listener| http::serve(&listener, page))
        .map_err(|error| Error::Listen(address, error))
}

/// Has new VMs start with all that any may require, and with no more if `may_disarm`. Stock
/// modules have no such switches, and each VM's keeper says so.
fn settle_arming(fleet: &Fleet, may_disarm: bool) -> Result<()> {
    let _lock = locks::lock_arming()?;
    let (processor, any_wish) = (Processor::now(), wishes::any_wish_requires());
    let required = match is_stood_down() {
        true => Needs::default(),
        false => fleet.lock().policy.requires(processor, any_wish),
    };
    let _ = match may_disarm {
        true => host::start_with(required),
        false => host::start_with_at_least(required),
    };
    Ok(())
}

/// Logs each rule that no VM gets and has not been logged, and each that one has come to get.
fn note_unmatched(fleet: &Fleet) {
    let (before, now) = {
        let mut known = fleet.lock();
        let vms: Vec<_> = known.vms.values().map(|vm| vm.process.clone()).collect();
        let now = matches::unmatched(&known.policy, &vms);
        (std::mem::replace(&mut known.unmatched, now.clone()), now)
    };
    let told: HashSet<_> = before.iter().map(|it| (&it.rule, &it.reason)).collect();
    for it in now
        .iter()
        .filter(|it| !told.contains(&(&it.rule, &it.reason)))
    {
        let fields: [Field; 4] = [
            ("rule", &it.rule),
            ("line", &it.line),
            ("policy", &it.protection),
            ("reason", &it.reason),
        ];
        log(Priority::Warning, "rule_unmatched", &fields);
    }
    let still: HashSet<_> = now.iter().map(|it| &it.rule).collect();
    for it in before.iter().filter(|it| !still.contains(&it.rule)) {
        log(
            Priority::Info,
            "rule_matched",
            &[("rule", &it.rule), ("line", &it.line)],
        );
    }
}

fn reload(source: &Source, fleet: &Fleet, metrics: Option<SocketAddr>) -> Result<()> {
    let loaded = source.load_edited();
    fleet.lock().policy_is_valid = loaded.is_ok();
    let loaded = loaded?;
    take_policy(source, &loaded);
    if loaded.policy.metrics != metrics {
        let reason = "a change of `metrics` takes effect at the daemon's next start";
        log(Priority::Warning, "restart_needed", &[("reason", &reason)]);
    }
    {
        let mut known = fleet.lock();
        known.policy = loaded.policy;
        known.unmatched.clear();
    }
    stand_down::resume()?;
    log(Priority::Info, "policy_read", &[]);
    settle_arming(fleet, true)
}

/// A restart must not leave guests unattended because of an edit that was never in force.
fn first_fleet(source: &Source) -> Result<Fleet> {
    let accepted = source.last_accepted();
    // With nothing to fall back on, a rule that is a slip is better logged than refused.
    let loaded = match accepted {
        Some(_) => source.load_edited(),
        None => source.load(),
    };
    let (loaded, is_valid) = match (loaded, accepted) {
        (Ok(loaded), _) => (loaded, true),
        (Err(error), Some(accepted)) => {
            complain("policy_refused", &error);
            (accepted, false)
        }
        (Err(error), None) => return Err(error),
    };
    take_policy(source, &loaded);
    Ok(Fleet::new(loaded.policy, is_valid))
}

/// libvirt starts its guests once the daemon is ready, so that waits for the self-test, within systemd's patience.
fn report_ready(self_test: Receiver<()>) -> io::Result<()> {
    let report = move || {
        let _ = self_test.recv_timeout(Duration::from_secs(60));
        sd_notify::notify(false, &[NotifyState::Ready])
    };
    thread::Builder::new().spawn(report).map(drop)
}

pub fn run(file: Option<&Path>) -> Result<Infallible> {
    let _only = locks::be_the_only_daemon()?;
    let hung_up = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register(libc::SIGHUP, hung_up.clone())
        .map_err(Error::trying("handle SIGHUP"))?;
    louver_service::allow_many_files();

    let source = Source::new(file);
    let fleet = Arc::new(first_fleet(&source)?);
    let mut arrivals = Arrivals::new().map_err(Error::trying("listen for new VMs"))?;
    let metrics = fleet.lock().policy.metrics;
    // Any user can take the port first, which must not keep guests unprotected.
    if let Some(Err(error)) = metrics.map(|address| serve_metrics(address, fleet.clone())) {
        complain("no_metrics", &error);
    }
    stand_down::resume()?;
    settle_arming(&fleet, true)?;
    log(
        Priority::Info,
        "started",
        &[("version", &env!("CARGO_PKG_VERSION"))],
    );
    trials::start()
        .and_then(report_ready)
        .map_err(Error::trying("start a thread"))?;

    // The VMs that the unmatched rules were last worked out for.
    let mut matched_for = None;
    loop {
        for process in arrivals.next()? {
            // The next scan tries again.
            let _ = keeper::start(&fleet, process);
        }
        if hung_up.swap(false, Ordering::Relaxed) {
            matched_for = None;
            if let Err(error) = reload(&source, &fleet, metrics) {
                complain("policy_refused", &error);
            }
        }
        let pids = Some(Vec::from_iter(fleet.lock().vms.keys().copied()));
        if pids != matched_for {
            matched_for = pids;
            note_unmatched(&fleet);
        }
        // The modules may have been loaded anew. If this fails, the next round tries again.
        let _ = settle_arming(&fleet, false);
    }
}
