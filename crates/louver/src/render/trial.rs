//! The text of `louver vm self-test`: a table of the checks in each setting, and one of what a crossing costs.

use std::cmp::Reverse;
use std::io::{Result, Write};

use louver_vm::status::Mode;
use louver_vm::trial::{Checked, Costs, Timings, Trial};

use super::Render;

/// Each value once, in the order of their first use.
fn distinct<'a, T: PartialEq>(checks: &'a [Checked], of: impl Fn(&'a Checked) -> T) -> Vec<T> {
    let mut values = Vec::new();
    for value in checks.iter().map(of) {
        if !values.contains(&value) {
            values.push(value);
        }
    }
    values
}

fn row(out: &mut impl Write, title: &str, cells: impl Iterator<Item = String>) -> Result<()> {
    let cells: String = cells.map(|cell| format!("{cell:18}")).collect();
    writeln!(out, "{title:16}{}", cells.trim_end())
}

fn render_checks(out: &mut impl Write, checks: &[Checked]) -> Result<()> {
    let settings = distinct(checks, |it| it.setting);
    let titles = settings.iter().map(|setting| {
        let suffix = if setting.mitigated { ", mitigated" } else { "" };
        match setting.mode {
            Mode::None => "no views".to_owned(),
            mode => format!("{}{suffix}", mode.into_str()),
        }
    });
    row(out, "Check", titles)?;
    // The setting that has got furthest gives the order of the rows.
    let mut by_length = checks.to_vec();
    by_length.sort_by_key(|it| {
        Reverse(
            checks
                .iter()
                .filter(|other| other.setting == it.setting)
                .count(),
        )
    });
    for name in distinct(&by_length, |it| &it.check) {
        let cells = settings.iter().map(|setting| {
            let found = (checks.iter()).find(|it| it.check == *name && it.setting == *setting);
            found
                .map_or("-", |it| it.problem.as_ref().map_or("ok", |_| "FAILED"))
                .to_owned()
        });
        row(out, name, cells)?;
    }
    Ok(())
}

impl Render for Timings {
    fn render(&self, out: &mut impl Write) -> Result<()> {
        let kpti = if self.pcid { "KPTI with PCID" } else { "KPTI" };
        writeln!(out)?;
        row(
            out,
            "TSC ticks",
            ["plain", kpti, "gates", "trap"]
                .map(str::to_owned)
                .into_iter(),
        )?;
        for (title, costs) in [
            ("system call", self.system_call),
            ("interrupt", self.interrupt),
        ] {
            let Costs {
                plain,
                kpti,
                gates,
                trap,
            } = costs;
            let cells = [Some(plain), Some(kpti), gates, Some(trap)].into_iter();
            row(
                out,
                title,
                cells.map(|ticks| ticks.map_or("-".to_owned(), |it| it.to_string())),
            )?;
        }
        writeln!(out, "The TSC runs at {} MHz.", self.tsc_khz / 1000)
    }
}

impl Render for Trial {
    fn render(&self, out: &mut impl Write) -> Result<()> {
        let known = |text: &Option<String>| text.clone().unwrap_or("unknown".into());
        let (processor, microcode) = (
            known(&self.platform.processor),
            known(&self.platform.microcode),
        );
        let place = if self.platform.nested {
            ", in a VM"
        } else {
            ""
        };
        writeln!(
            out,
            "{processor}, microcode {microcode}, Linux {}{place}\n",
            self.host_kernel
        )?;
        render_checks(out, &self.checks)?;
        self.timings.map_or(Ok(()), |timings| timings.render(out))?;
        writeln!(out)?;
        let mut problems = distinct(&self.checks, |it| &it.problem);
        problems.retain(|problem| problem.is_some());
        if problems.is_empty() {
            problems.push(&self.problem);
        }
        for problem in problems.into_iter().flatten() {
            writeln!(out, "FAILED: {problem}")?;
        }
        match self.passed {
            true => writeln!(out, "This host has passed."),
            false => writeln!(
                out,
                "This host has failed, so Louver protects no guest here. docs/vm/self-test.md says what to do."
            ),
        }
    }
}
