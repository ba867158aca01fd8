//! The `louver` command: one program for `louver vm`, `louver lib`, `louver ghost` and `louver daemon`.
//!
//! This crate only parses arguments, calls each product's crate, and prints the result. The daemons and the launcher
//! also start this same program for their helper processes, by hidden subcommands.
//!
//! Read `cli` for the arguments, then `vm`, `libraries` and `ghost`, which run the commands. `verdict` ends each with
//! an exit status, and `render` words its report.

mod cli;
mod each_vm;
mod ghost;
mod libraries;
mod render;
mod verdict;
mod vm;

use std::io;
use std::process::ExitCode;

use clap::Parser;
use louver_daemon::check::check_policy;
use louver_daemon::{libvirt, reader};
use louver_vm::kernels;

use cli::libraries::LibCommand;
use cli::{Cli, Command};
use render::WholeCheck;
use verdict::{Verdict, fail, show, supported_if};

fn run(Cli { json, command }: Cli) -> louver_daemon::Result<Verdict> {
    match command {
        Command::Check { kernel: None } => {
            let check = WholeCheck {
                host: louver_vm::check::check()?,
                lib: louver_lib::availability(),
                ghost: louver_ghost::check(),
            };
            return Ok(show(&check, json, supported_if(check.host.vm.supported)));
        }
        Command::Check {
            kernel: Some(release),
        } => {
            let check = kernels::check(&release);
            return Ok(show(&check, json, supported_if(check.supported)));
        }
        Command::Vm(command) => return vm::run(command, json),
        Command::Lib(command) => {
            return Ok(libraries::run(command, json)
                .unwrap_or_else(|error| fail(&error, error.is_unsupported())));
        }
        Command::Ghost { store, command } => {
            return Ok(ghost::run(&store, command, json)
                .unwrap_or_else(|error| fail(&error, error.is_unsupported())));
        }
        Command::Daemon { policy, check } if check => {
            return Ok(show(&check_policy(policy.as_deref())?, json, Verdict::Good));
        }
        Command::Daemon { policy, .. } => match louver_daemon::run(policy.as_deref())? {},
        Command::LibvirtHook { operation } => libvirt::hook(&operation, io::stdin())?,
        Command::Reader => reader::serve()?,
        Command::SelfTestGuests => {
            louver_self_test::serve().map_err(louver_self_test::Error::from)?
        }
    }
    Ok(Verdict::Good)
}

/// A library's helper keeps all the memory that it has touched, and the whole parser would be much of that.
fn parse() -> Cli {
    match &Vec::from_iter(std::env::args_os().skip(1))[..] {
        [lib, domain, name] if lib == "lib" && domain == "domain" => Cli {
            json: false,
            command: Command::Lib(LibCommand::Domain {
                name: name.to_string_lossy().into(),
            }),
        },
        _ => Cli::parse(),
    }
}

fn main() -> ExitCode {
    let verdict = run(parse()).unwrap_or_else(|error| fail(&error, error.is_unsupported()));
    ExitCode::from(verdict as u8)
}
