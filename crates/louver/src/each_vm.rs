//! Runs a command of `louver vm` on one VM, on several or on all, and prints the reports. With several, the exit status
//! is that of the worst outcome.

use std::io::{self, Write};

use louver_discover::VmProcess;
use louver_vm::{Error, Result, Vm, discover};
use serde::Serialize;

use crate::cli::vm::Targets;
use crate::render::{Render, title};
use crate::verdict::{Verdict, fail, show};

/// In the JSON for several VMs, each has an element, so that none is missing without a word.
#[derive(Serialize)]
#[serde(untagged)]
enum Outcome<R> {
    Done(R),
    Failed {
        #[serde(flatten)]
        process: VmProcess,
        error: String,
    },
}

impl<R: Render> Render for Vec<Outcome<R>> {
    fn render(&self, out: &mut impl Write) -> io::Result<()> {
        self.iter().try_for_each(|outcome| match outcome {
            Outcome::Done(report) => report.render(out),
            Outcome::Failed { .. } => Ok(()),
        })
    }
}

pub fn run<R: Render + Serialize>(
    targets: &Targets,
    json: bool,
    act: impl Fn(&Vm) -> Result<(R, Verdict)>,
) -> Result<Verdict> {
    run_unopened(targets, json, |process| act(&Vm::open(process)?))
}

/// A name that fits no VM fails the command before it acts. After that, one VM's failure stops no other.
pub fn run_unopened<R: Render + Serialize>(
    targets: &Targets,
    json: bool,
    act: impl Fn(VmProcess) -> Result<(R, Verdict)>,
) -> Result<Verdict> {
    let processes = match &targets.vms[..] {
        [] => discover::all()?,
        [only] => {
            let (report, verdict) = act(discover::find(only)?)?;
            return Ok(show(&report, json, verdict));
        }
        several => discover::find_each(several)?,
    };

    if processes.is_empty() && !json {
        eprintln!("note: no VM is running");
    }

    let (mut outcomes, mut worst) = (Vec::new(), Verdict::Good);
    for process in processes {
        let (outcome, verdict) = match act(process.clone()) {
            Ok((report, verdict)) => (Outcome::Done(report), verdict),
            Err(Error::Gone) if targets.all => continue,
            Err(error) => {
                let verdict = fail(
                    &format!("{}: {error}", title(&process)),
                    error.is_unsupported(),
                );
                let error = error.to_string();
                (Outcome::Failed { process, error }, verdict)
            }
        };
        outcomes.push(outcome);
        worst = worst.or_worse(verdict);
    }
    Ok(show(&outcomes, json, worst))
}
