//! The `louver` command.

mod cli;
mod render;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;
use louver_vm::status::{self, State};
use louver_vm::{Result, Vm, audit, host, protect};
use serde::Serialize;

use cli::{Cli, Command, VmCommand};
use render::Render;

/// The exit statuses. Clap exits with 2 for wrong usage.
#[derive(Clone, Copy)]
enum Verdict {
    Good = 0,
    ExposedOrFailed = 1,
    Unsupported = 3,
}

fn good_if(good: bool) -> Verdict {
    if good {
        Verdict::Good
    } else {
        Verdict::ExposedOrFailed
    }
}

fn show(report: &(impl Render + Serialize), json: bool, verdict: Verdict) -> Verdict {
    let mut out = io::stdout().lock();
    let written = if json {
        serde_json::to_writer_pretty(&mut out, report)
            .map_err(io::Error::from)
            .and_then(|()| writeln!(out))
    } else {
        report.render(&mut out)
    };
    match written {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            eprintln!("louver: cannot write the report: {error}");
            Verdict::ExposedOrFailed
        }
        _ => verdict,
    }
}

fn run_vm(command: VmCommand, json: bool) -> Result<Verdict> {
    let show_state =
        |status: status::Status, wanted| show(&status, json, good_if(status.state == wanted));
    Ok(match command {
        VmCommand::List => show(&status::list()?, json, Verdict::Good),
        VmCommand::Protect { target, mode } => show_state(
            protect::protect(&Vm::find(&target.vm)?, mode.map(Into::into))?,
            State::Protected,
        ),
        VmCommand::Unprotect(target) => show_state(
            protect::unprotect(&Vm::find(&target.vm)?)?,
            State::Unprotected,
        ),
        VmCommand::Status(target) => {
            show_state(status::status(&Vm::find(&target.vm)?)?, State::Protected)
        }
        VmCommand::Audit(target) => {
            let audit = audit::audit(&Vm::find(&target.vm)?)?;
            show(&audit, json, good_if(audit.isolated))
        }
    })
}

fn run(cli: Cli) -> Result<Verdict> {
    match cli.command {
        Command::Check => {
            let check = host::check()?;
            let verdict = if check.vm.supported {
                Verdict::Good
            } else {
                Verdict::Unsupported
            };
            Ok(show(&check, cli.json, verdict))
        }
        Command::Vm(command) => run_vm(command, cli.json),
    }
}

fn main() -> ExitCode {
    let verdict = run(Cli::parse()).unwrap_or_else(|error| {
        eprintln!("louver: {error}");
        if error.is_unsupported() {
            Verdict::Unsupported
        } else {
            Verdict::ExposedOrFailed
        }
    });
    ExitCode::from(verdict as u8)
}
