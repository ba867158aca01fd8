//! The text of `louver vm list`, of a VM's status, which `protect` and `unprotect` print too, and of
//! `protect --dry-run`.

use std::io::{Result, Write};

use louver_discover::VmProcess;
use louver_vm::flaws::{Judged, Verdict};
use louver_vm::forecast::{Forecast, Uncovered};
use louver_vm::mitigate::{Cover, Report};
use louver_vm::outlook::{Chance, Outlook};
use louver_vm::status::{Mode, State, Status};
use louver_vm::summary::Summary;

use super::{Render, printable};

pub fn title(process: &VmProcess) -> String {
    match &process.name {
        Some(name) => format!("{} (pid {})", printable(Some(name)), process.pid),
        None => format!("pid {}", process.pid),
    }
}

fn state_word(state: State) -> &'static str {
    match state {
        State::GuestKpti => "left to its own KPTI",
        State::NotAffected => "not affected by Meltdown",
        _ => state.into_str(),
    }
}

fn render_notes(out: &mut impl Write, reason: Option<&str>, warnings: &[&str]) -> Result<()> {
    if let Some(reason) = reason {
        writeln!(out, "  note      {reason}")?;
    }
    warnings
        .iter()
        .try_for_each(|warning| writeln!(out, "  warning   {warning}"))
}

impl Render for Report {
    fn render(&self, out: &mut impl Write) -> Result<()> {
        let name = self.name.into_str();
        write!(
            out,
            "  {name:9} {}",
            if self.applied { "on" } else { "off" }
        )?;
        if !self.against.is_empty() {
            let cover = match self.cover {
                Cover::Full => "full",
                Cover::Partial => "partial",
                Cover::None => "no",
            };
            write!(out, ", {cover} cover for {}", self.against.join(", "))?;
        }
        match self.note {
            Some(note) => writeln!(out, ": {note}"),
            None => writeln!(out),
        }
    }
}

fn render_mitigations(out: &mut impl Write, reports: &[Report]) -> Result<()> {
    reports.iter().try_for_each(|report| report.render(out))
}

fn render_flaws(out: &mut impl Write, flaws: &[Judged]) -> Result<()> {
    for (title, verdict) in [
        ("mitigated", Verdict::Mitigated),
        ("partly", Verdict::Partial),
        ("exposed", Verdict::Exposed),
        ("uncovered", Verdict::NotCovered),
    ] {
        let those = flaws.iter().filter(|it| it.verdict == verdict);
        let names = Vec::from_iter(those.map(|it| it.flaw.as_str()));
        if !names.is_empty() {
            writeln!(out, "  {title:9} {}", names.join(", "))?;
        }
    }
    Ok(())
}

fn mode_word(mode: Option<Mode>) -> &'static str {
    mode.map_or("-", |it| it.into_str())
}

impl Render for Vec<Summary> {
    fn render(&self, out: &mut impl Write) -> Result<()> {
        writeln!(
            out,
            "PID      VCPUS  STATE         MODE     {:36}  NAME",
            "UUID"
        )?;
        for Summary {
            process,
            state,
            mode,
            standby,
        } in self
        {
            writeln!(
                out,
                "{:<7}  {:<5}  {:12}  {:7}  {:36}  {}",
                process.pid,
                process.vcpus,
                state.map_or("unknown", |it| it.into_str()),
                if *standby {
                    "standby"
                } else {
                    mode_word(*mode)
                },
                printable(process.uuid.as_deref()),
                printable(process.name.as_deref()),
            )?;
        }
        Ok(())
    }
}

impl Render for Status {
    fn render(&self, out: &mut impl Write) -> Result<()> {
        let Self { gates, exits, .. } = self;
        writeln!(out, "{}: {}", title(&self.process), state_word(self.state))?;
        render_notes(out, self.reason.as_deref(), &self.warnings)?;
        if self.mode.is_some() {
            writeln!(out, "  mode      {}", mode_word(self.mode))?;
        }
        if self.mode == Some(Mode::Gates) {
            let syscall = if gates.syscall { "SYSCALL, " } else { "" };
            let sysenter = if gates.sysenter { "SYSENTER, " } else { "" };
            writeln!(
                out,
                "  gates     {syscall}{sysenter}{} vectors, {} returns",
                gates.vectors, gates.returns
            )?;
        }
        if let Some(tracking) = self.tracking.filter(|_| self.mode.is_some()) {
            let (name, count) = (tracking.into_str(), self.hidden_tables);
            writeln!(out, "  tracking  {name}, {count} kernel page tables hidden")?;
        }
        render_mitigations(out, &self.mitigations)?;
        render_flaws(out, &self.flaws)?;
        if self.mode.is_none() {
            return Ok(());
        }
        writeln!(
            out,
            "  exits     {} (entry {}, return {}, execute {}, write {}, read {}, cr3 {}, \
             descriptor {}, vmfunc {}, msr {})",
            exits.total,
            exits.entry,
            exits.r#return,
            exits.execute,
            exits.write,
            exits.read,
            exits.cr3,
            exits.descriptor,
            exits.vmfunc,
            exits.msr,
        )
    }
}

impl Render for Uncovered {
    fn render(&self, out: &mut impl Write) -> Result<()> {
        let named = [(self.syscall, "SYSCALL"), (self.sysenter, "SYSENTER")];
        for (_, name) in named.iter().filter(|(traps, _)| *traps) {
            writeln!(out, "  no gate   {name}")?;
        }
        for run in self.vectors.chunk_by(|a, b| a + 1 == *b) {
            match run {
                [first, .., last] => writeln!(out, "  no gate   vectors {first} to {last}")?,
                _ => writeln!(out, "  no gate   vector {}", run[0])?,
            }
        }
        self.returns.iter().try_for_each(|end| {
            writeln!(
                out,
                "  no gate   {} at {:#018x}",
                end.instruction, end.address
            )
        })
    }
}

impl Render for Forecast {
    fn render(&self, out: &mut impl Write) -> Result<()> {
        let state = self.would_be.map_or("refused", state_word);
        writeln!(out, "{}: would be {state}", title(&self.process))?;
        render_notes(
            out,
            self.refusal
                .as_ref()
                .or(self.reason.as_ref())
                .map(String::as_str),
            &self.warnings,
        )?;
        if self.mode.is_some() {
            writeln!(out, "  mode      {}", mode_word(self.mode))?;
        }
        if let Some(tracking) = self.tracking {
            writeln!(out, "  tracking  {}", tracking.into_str())?;
        }
        if let Some(Outlook { qualifies, why }) = &self.outlook {
            let verdict = match qualifies {
                Chance::Likely => "it would probably qualify",
                Chance::Unlikely => "it would probably be refused",
                Chance::Unknown => "it may or may not qualify",
            };
            writeln!(out, "  outlook   with Louver's modules {verdict}: {why}")?;
        }
        if let Some(cost) = &self.cost {
            writeln!(out, "  cost      {cost}")?;
        }
        for unknown in &self.unknown {
            writeln!(out, "  unknown   {unknown}")?;
        }
        render_mitigations(out, &self.mitigations)?;
        self.uncovered
            .as_ref()
            .map_or(Ok(()), |uncovered| uncovered.render(out))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_text() {
        assert_eq!(
            printable(Some("a\n\x1b[2J\u{202e}é's")),
            "a\\n\\u{1b}[2J\\u{202e}é's"
        );
    }
}
