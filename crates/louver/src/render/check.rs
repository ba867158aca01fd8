//! The text of `louver check`: what this machine can do for each product, or whether an installed kernel will boot with
//! Louver's modules.

use std::io::{Result, Write};

use louver_lib::Availability;
use louver_vm::check::Check;
use louver_vm::kernels::KernelCheck;
use louver_vm::mitigate::Mitigation;
use serde::Serialize;

use super::Render;

#[derive(Serialize)]
pub struct WholeCheck {
    #[serde(flatten)]
    pub host: Check,
    pub lib: Vec<Availability>,
    pub ghost: louver_ghost::Check,
}

impl Render for WholeCheck {
    fn render(&self, out: &mut impl Write) -> Result<()> {
        self.host.render(out)?;
        self.lib.iter().try_for_each(|each| match &each.problem {
            None => writeln!(out, "louver lib {} is ready", each.backend),
            Some(problem) => writeln!(out, "louver lib {} is unavailable: {problem}", each.backend),
        })?;
        self.ghost.render(out)
    }
}

impl Render for Check {
    fn render(&self, out: &mut impl Write) -> Result<()> {
        writeln!(out, "processor  {}", self.processor)?;
        writeln!(out, "Meltdown   {} (the host's own kernel)", self.meltdown)?;
        match (&self.vm.problem, self.vm.supported) {
            (None, _) => writeln!(out, "louver vm  ready, with gates"),
            (Some(problem), true) => writeln!(out, "louver vm  ready, but {problem}"),
            (Some(problem), false) => writeln!(out, "louver vm  unavailable: {problem}"),
        }?;
        match &self.vm.forceable[..] {
            _ if !self.vm.supported => {}
            [] => writeln!(
                out,
                "forceable  none of the processor's defences against Spectre"
            )?,
            names => writeln!(
                out,
                "forceable  {}, by `louver vm protect --mode none`",
                Mitigation::list(names)
            )?,
        }
        for warning in &self.vm.warnings {
            writeln!(out, "warning    {warning}")?;
        }
        match &self.vm.self_test {
            Some(test) if test.passed => writeln!(out, "self-test  passed on {}", test.date)?,
            None if self.vm.supported => writeln!(
                out,
                "self-test  not run: `louver vm self-test` tries this host before any guest of yours has to"
            )?,
            _ => {}
        }
        if self.vm.arming {
            writeln!(out, "arming     on: new VMs start with protection")?;
        }
        if !self.vm.forced_at_start.is_empty() {
            writeln!(
                out,
                "forcing    new VMs start with {}",
                Mitigation::list(&self.vm.forced_at_start)
            )?;
        }
        Ok(())
    }
}

impl Render for KernelCheck {
    fn render(&self, out: &mut impl Write) -> Result<()> {
        match &self.problem {
            None => writeln!(out, "{}: boots with Louver's modules", self.kernel),
            Some(problem) => writeln!(out, "{}: {problem}", self.kernel),
        }
    }
}
