//! The text of `louver daemon --check`, which says what rule each VM gets, and of `louver vm stand-down`.

use std::io::{Result, Write};

use louver_daemon::check::PolicyCheck;
use louver_daemon::stand_down::StoodDown;
use louver_vm::mitigate::Mitigation;

use super::{Render, printable, title};

impl Render for PolicyCheck {
    fn render(&self, out: &mut impl Write) -> Result<()> {
        if self.is_built_in {
            writeln!(
                out,
                "There is no /etc/louver/policy.toml, so every VM is preferred."
            )?;
        } else {
            writeln!(out, "The policy is valid.")?;
        }
        if self.stood_down {
            writeln!(
                out,
                "The host has been stood down, so no rule holds until the daemon is reloaded or started."
            )?;
        }
        let Some(vms) = &self.vms else {
            return writeln!(out, "Only root can see which rule each running VM gets.");
        };
        for vm in vms {
            let wish = if vm.by_metadata {
                "by its metadata, over "
            } else {
                ""
            };
            let rule = match vm.line {
                Some(line) => format!("line {line}, {}", printable(Some(&vm.rule))),
                None => "[default]".to_owned(),
            };
            writeln!(
                out,
                "{}: {} ({wish}{rule})",
                title(&vm.process),
                vm.protection
            )?;
            if !vm.unavailable.is_empty() {
                writeln!(
                    out,
                    "  warning: it goes without {}, which this processor cannot have",
                    Mitigation::list(&vm.unavailable)
                )?;
            }
        }
        for it in &self.unmatched {
            let [rule, reason] = [&it.rule, &it.reason].map(|text| printable(Some(text)));
            writeln!(out, "unmatched: line {}, {rule}: {reason}", it.line)?;
        }
        if !self.open_to_meltdown {
            writeln!(
                out,
                "This processor is not open to Meltdown, so a VM gets only later mitigations, and views only if those need them."
            )?;
        }
        Ok(())
    }
}

impl Render for StoodDown {
    fn render(&self, out: &mut impl Write) -> Result<()> {
        for vm in &self.vms {
            match &vm.error {
                None => writeln!(out, "{}: as on stock KVM", title(&vm.process))?,
                Some(error) => writeln!(out, "{}: unchanged: {error}", title(&vm.process))?,
            }
        }
        let command = if self.daemon_running {
            "reload"
        } else {
            "start"
        };
        writeln!(
            out,
            "New VMs start unprotected, even required ones. `systemctl {command} louver` brings the policy back."
        )
    }
}
