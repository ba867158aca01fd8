//! The command line of `louver`, as clap's types, with a module for each product's subcommands.
//!
//! The doc comments on these types are the text of `--help`. `louver-manuals` compiles this module too, for the manual
//! pages and completions, so it must use nothing else of this crate.

pub mod ghost;
pub mod libraries;
pub mod vm;

use std::path::PathBuf;

use clap::{Parser, Subcommand};

use ghost::GhostCommand;
use libraries::LibCommand;
use vm::VmCommand;

/// Adds isolation to software that cannot be changed.
#[derive(Parser)]
#[command(
    name = "louver",
    version,
    after_help = "Exit status: 0 success or isolated, 1 exposed or failed, 2 wrong usage, \
                  3 this machine or guest is unsupported."
)]
pub struct Cli {
    /// Report as JSON
    #[arg(long, global = true)]
    pub json: bool,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Say what this machine can do, and how to get the rest
    Check {
        /// Say instead whether this installed kernel would boot with Louver's modules
        #[arg(long, value_name = "RELEASE", value_parser = kernel_release)]
        kernel: Option<String>,
    },
    /// Keep a running guest's kernel memory from its processes (Meltdown)
    #[command(subcommand)]
    Vm(VmCommand),
    /// Keep a shared library's data from the program that calls it
    #[command(subcommand)]
    Lib(LibCommand),
    /// Keep a guest program's memory and secrets from its kernel
    Ghost {
        /// Where the host keeps enrolments and sealed files
        #[arg(
            long,
            global = true,
            value_name = "DIRECTORY",
            default_value = "/var/lib/louver-ghost"
        )]
        store: PathBuf,
        #[command(subcommand)]
        command: GhostCommand,
    },
    /// Keep each VM as a policy says, until killed; SIGHUP reads the policy again
    Daemon {
        /// The policy [default: /etc/louver/policy.toml, if there is one]
        #[arg(long, value_name = "FILE")]
        policy: Option<PathBuf>,
        /// Only check the policy, and say which rule each running VM gets
        #[arg(long)]
        check: bool,
    },
    /// For libvirt, which passes a domain's XML on standard input
    #[command(hide = true)]
    LibvirtHook { operation: String },
    /// For the daemon, which passes a VM on standard input
    #[command(hide = true)]
    Reader,
    /// For the self-test, which reads its standard output
    #[command(hide = true, name = louver_discover::SELF_TEST)]
    SelfTestGuests,
}

fn kernel_release(text: &str) -> Result<String, &'static str> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "+-._~".contains(c);
    if text.len() <= 64
        && text.starts_with(|c: char| c.is_ascii_digit())
        && text.chars().all(is_plain)
    {
        Ok(text.to_owned())
    } else {
        Err("give a release as `uname -r` prints it; `ls /lib/modules` lists them")
    }
}
