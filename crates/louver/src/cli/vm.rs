//! The arguments of `louver vm`, which `crate::vm` acts on. The doc comments here are the text of `--help`.

use clap::{Args, Subcommand, ValueEnum};
use louver_discover::MAX_NAME;
use louver_vm::mitigate::Choice;
use louver_vm::status::{Mode, Tracking};

#[derive(Subcommand)]
pub enum VmCommand {
    /// List the VMs on this machine
    List,
    /// Isolate a guest's kernel, now or as soon as it boots, and turn on the processor's later defences
    Protect {
        #[command(flatten)]
        targets: Targets,
        /// Insist on one mode [default: gates where they fit, else trap]
        #[arg(long)]
        mode: Option<ModeChoice>,
        /// How to learn of new kernel page tables
        #[arg(long, default_value = "auto")]
        tracking: TrackingChoice,
        /// Later mitigations: any of default, ibrs, bhi, rrsba, ssbd, stibp, verw, bhb and fence, with
        /// commas between, or none, or auto [default: what this processor needs and this guest lacks]
        #[arg(long, value_name = "LIST", value_parser = str::parse::<Choice>)]
        mitigate: Option<Choice>,
        /// Report what would happen and what it would cost, and change nothing; stock KVM will do
        #[arg(long)]
        dry_run: bool,
        /// For how long a dry run watches each guest, up to 600
        #[arg(long, value_name = "SECONDS", default_value_t = 3, requires = "dry_run", value_parser = clap::value_parser!(u64).range(..=600))]
        sample: u64,
    },
    /// Return a guest to stock KVM's behaviour
    Unprotect(Targets),
    /// Return the whole host to stock KVM's behaviour, until the daemon is next started or reloaded
    StandDown,
    /// Show a VM's state, mode, gates and exits
    Status(Targets),
    /// List the supervisor memory that user mode can reach, and give a verdict for each flaw
    Audit {
        #[command(flatten)]
        targets: Targets,
        /// Give the form to hand over, which has none of the guest's addresses
        #[arg(long)]
        for_auditor: bool,
    },
    /// Gather what a bug report needs, with none of the guest's memory
    Report(Target),
    /// Try isolation on this processor with a throw-away guest, and time it
    ///
    /// It needs root and Louver's modules. Exit status: 0 passed, 3 failed or unsupported, 1 could not run.
    SelfTest,
}

#[derive(Args)]
pub struct Target {
    /// A process id, UUID, QEMU -name or libvirt domain
    #[arg(value_parser = vm_name)]
    pub vm: String,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct Targets {
    /// Each a process id, UUID, QEMU -name or libvirt domain
    #[arg(value_name = "VM", value_parser = vm_name)]
    pub vms: Vec<String>,
    /// Every VM on this machine
    #[arg(long)]
    pub all: bool,
}

fn vm_name(text: &str) -> Result<String, String> {
    if (1..=MAX_NAME).contains(&text.len()) {
        Ok(text.to_owned())
    } else {
        Err(format!("a VM's name has 1 to {MAX_NAME} bytes"))
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum ModeChoice {
    /// Change view by VMFUNC, with no VM exit
    Gates,
    /// Change view by a VM exit at each crossing; slow
    Trap,
    /// No views, and so no isolation; only force bits of IA32_SPEC_CTRL, as for ibrs
    None,
}

impl From<ModeChoice> for Mode {
    fn from(choice: ModeChoice) -> Self {
        match choice {
            ModeChoice::Gates => Self::Gates,
            ModeChoice::Trap => Self::Trap,
            ModeChoice::None => Self::None,
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum TrackingChoice {
    /// reference for a kernel that is known to suit it, and roots for any other
    #[value(alias = "default")]
    Auto,
    /// Watch the table that Linux copies each root from, and trust that no root has more
    Reference,
    /// Check each root at its first use, whatever the guest's kernel is
    Roots,
    /// Exit at each change of address space
    Cr3,
    /// The same, but not among a vCPU's last four
    Cr3Targets,
    /// The paper's rule, which only the benchmark's modules have
    #[value(hide = true)]
    L3,
}

impl From<TrackingChoice> for Option<Tracking> {
    fn from(choice: TrackingChoice) -> Self {
        match choice {
            TrackingChoice::Auto => None,
            TrackingChoice::Reference => Some(Tracking::Reference),
            TrackingChoice::Roots => Some(Tracking::Roots),
            TrackingChoice::Cr3 => Some(Tracking::Cr3),
            TrackingChoice::Cr3Targets => Some(Tracking::Cr3Targets),
            TrackingChoice::L3 => Some(Tracking::L3),
        }
    }
}
