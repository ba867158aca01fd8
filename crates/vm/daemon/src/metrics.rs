//! Renders a snapshot of the host and of each VM in Prometheus' text format. `service` takes a new snapshot for each
//! request, and `http` serves the page.

use louver_vm::status::{CAUSES, State};
use louver_vm::trial::Trial;
use prometheus::core::Collector;
use prometheus::{CounterVec, GaugeVec, Opts, Registry, Result, TextEncoder};

use crate::ledger::{Ledger, mode_name, state_name};
use crate::matches::Unmatched;
use crate::policy::Level;

const WHO: [&str; 4] = ["name", "uuid", "pid", "policy"];

pub struct Snapshot {
    pub host_is_ready: bool,
    pub trial: Option<Trial>,
    /// Why the self-test could not run.
    pub hindrance: Option<String>,
    pub is_arming: bool,
    pub is_open_to_meltdown: bool,
    pub has_enhanced_ibrs: bool,
    pub is_stood_down: bool,
    pub policy_is_valid: bool,
    pub unmatched: Vec<Unmatched>,
    pub vms: Vec<Ledger>,
}

struct Page(Registry);

impl Page {
    fn add<T: Collector + Clone + 'static>(&self, family: T) -> Result<T> {
        self.0.register(Box::new(family.clone()))?;
        Ok(family)
    }

    fn gauge(&self, name: &str, help: &str, labels: &[&str]) -> Result<GaugeVec> {
        self.add(GaugeVec::new(Opts::new(name, help), labels)?)
    }

    fn counter(&self, name: &str, help: &str, labels: &[&str]) -> Result<CounterVec> {
        self.add(CounterVec::new(Opts::new(name, help), labels)?)
    }

    fn flag(&self, name: &str, help: &str, value: bool) -> Result<()> {
        let gauge = self.gauge(name, help, &[])?;
        gauge.with_label_values::<&str>(&[]).set(value.into());
        Ok(())
    }

    fn add_trial(&self, trial: Option<&Trial>, hindrance: Option<&str>) -> Result<()> {
        let help = "The result of this host's self-test, and why it has not passed, as labels.";
        let info = self.gauge("louver_host_self_test_info", help, &["result", "reason"])?;
        let labels = match trial.map(|trial| trial.problem.as_deref()) {
            None => ["not_run", hindrance.unwrap_or_default()],
            Some(None) => ["passed", ""],
            Some(Some(problem)) => ["failed", problem],
        };
        info.with_label_values(&labels).set(1.0);
        Ok(())
    }

    fn add_unmatched(&self, unmatched: &[Unmatched]) -> Result<()> {
        let help = "How many of the policy's rules no running VM gets.";
        let total = self.gauge("louver_policy_unmatched_rules", help, &[])?;
        (total.with_label_values::<&str>(&[])).set(unmatched.len() as f64);
        let help = "A rule that no running VM gets, as labels.";
        let each = self.gauge(
            "louver_policy_rule_unmatched",
            help,
            &["rule", "line", "policy"],
        )?;
        for rule in unmatched {
            let labels = [&rule.rule, &rule.line.to_string(), rule.protection];
            each.with_label_values(&labels).set(1.0);
        }
        Ok(())
    }

    fn add_totals(&self, vms: &[Ledger]) -> Result<()> {
        let help = "VMs that are not known to be isolated.";
        let unprotected = self.gauge("louver_unprotected_vms", help, &["policy"])?;
        for level in Level::ALL {
            let those = (vms.iter()).filter(|vm| vm.level == level && !vm.is_isolated());
            let count = those.count() as f64;
            unprotected
                .with_label_values(&[level.into_str()])
                .set(count);
        }
        Ok(())
    }

    fn add_vms(&self, vms: &[Ledger]) -> Result<()> {
        let help = "The VM's state and mode, as labels.";
        let info = self.gauge(
            "louver_vm_info",
            help,
            &[&WHO[..], &["state", "mode"]].concat(),
        )?;
        let help =
            "Whether the guest's kernel is isolated, by Louver or by its own KPTI, or need not be.";
        let isolated = self.gauge("louver_vm_isolated", help, &WHO)?;
        let help = "Whether the guest has spent its budget of exits.";
        let over_budget = self.gauge("louver_vm_over_budget", help, &WHO)?;
        let help = "Whether the guest is held, since it requires protection and cannot have it.";
        let held = self.gauge("louver_vm_held", help, &WHO)?;
        let help = "Whether protection is off, but comes on at any sign of another kernel.";
        let standby = self.gauge("louver_vm_standby", help, &WHO)?;
        let help = "Time for which the guest was not known to be isolated.";
        let lapses = self.counter("louver_vm_unprotected_seconds_total", help, &WHO)?;
        let help = "The guest's verdict for a flaw that this processor has, as labels.";
        let flaws = self.gauge(
            "louver_vm_flaw_info",
            help,
            &[&WHO[..], &["flaw", "verdict"]].concat(),
        )?;
        let help = "VM exits that Louver has caused.";
        let exits = self.counter(
            "louver_vm_exits_total",
            help,
            &[&WHO[..], &["cause"]].concat(),
        )?;

        for vm in vms {
            let pid = vm.pid.to_string();
            let who = [&vm.name, &vm.uuid, &pid, vm.level.into_str()];
            let standing = [state_name(vm.standing), mode_name(vm.standing)];
            info.with_label_values(&[&who[..], &standing].concat())
                .set(1.0);
            isolated
                .with_label_values(&who)
                .set(vm.is_isolated().into());
            over_budget
                .with_label_values(&who)
                .set(vm.over_budget.into());
            let is_held = vm.state() == Some(State::Held);
            held.with_label_values(&who).set(is_held.into());
            standby.with_label_values(&who).set(vm.is_on_standby.into());
            (lapses.with_label_values(&who)).inc_by(vm.unprotected_time.as_secs_f64());
            for (flaw, verdict) in &vm.verdicts {
                let labels = [&who[..], &[flaw, verdict.into_str()]].concat();
                flaws.with_label_values(&labels).set(1.0);
            }
            for (cause, count) in CAUSES.into_iter().zip(vm.exits) {
                let labels = [&who[..], &[cause]].concat();
                exits.with_label_values(&labels).inc_by(count as f64);
            }
        }
        Ok(())
    }
}

pub fn render(snapshot: &Snapshot) -> Result<String> {
    let page = Page(Registry::new());
    let help = "Whether this host can protect VMs.";
    page.flag("louver_host_ready", help, snapshot.host_is_ready)?;
    let help = "Whether the policy file was right when it was last read.";
    page.flag("louver_policy_valid", help, snapshot.policy_is_valid)?;
    let help = "Whether new VMs start with protection on.";
    page.flag("louver_host_arming", help, snapshot.is_arming)?;
    let help = "Whether the host's kernel says that its processor is open to Meltdown.";
    page.flag(
        "louver_host_open_to_meltdown",
        help,
        snapshot.is_open_to_meltdown,
    )?;
    let help = "Whether this Intel processor has enhanced IBRS, which Louver forces on guests.";
    page.flag(
        "louver_host_enhanced_ibrs",
        help,
        snapshot.has_enhanced_ibrs,
    )?;
    let help = "Whether `louver vm stand-down` has suspended the policy.";
    page.flag("louver_host_stood_down", help, snapshot.is_stood_down)?;
    page.add_trial(snapshot.trial.as_ref(), snapshot.hindrance.as_deref())?;
    page.add_unmatched(&snapshot.unmatched)?;
    page.add_totals(&snapshot.vms)?;
    page.add_vms(&snapshot.vms)?;
    TextEncoder::new().encode_to_string(&page.0.gather())
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use louver_discover::VmProcess;

    use super::*;

    #[test]
    fn counts_what_is_not_isolated_and_keeps_names_as_text() {
        let name = Some("a\"} 1\nlouver_host_ready 1\\".into());
        let mut process = VmProcess {
            name,
            ..VmProcess::default()
        };
        let vms = [Some(State::Armed), Some(State::Exposed), None].map(|state| {
            process.pid += 1;
            let mut vm = Ledger::new(&process, Level::Required, SystemTime::now());
            vm.record(state.map(|state| (state, None)), None);
            vm
        });
        let snapshot = Snapshot {
            host_is_ready: false,
            trial: Some(Trial::of_crashed_host()),
            hindrance: None,
            is_arming: false,
            is_open_to_meltdown: true,
            has_enhanced_ibrs: false,
            is_stood_down: false,
            policy_is_valid: true,
            unmatched: Vec::new(),
            vms: vms.into(),
        };
        let page = render(&snapshot).unwrap();
        let has = |wanted: &str| page.lines().any(|line| line == wanted);

        assert!(
            has("louver_unprotected_vms{policy=\"required\"} 2"),
            "{page}"
        );
        assert!(has(
            r#"louver_host_self_test_info{reason="the host has gone down each time that it ran",result="failed"} 1"#
        ));
        assert!(has("louver_host_ready 0") && !has("louver_host_ready 1"));
        assert!(has(
            r#"louver_vm_isolated{name="a\"} 1\nlouver_host_ready 1\\",pid="1",policy="required",uuid=""} 1"#
        ));
    }
}
