//! The arguments of `louver ghost`, which `crate::ghost` acts on. The doc comments here are the text of `--help`.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{ArgGroup, Args, Subcommand, value_parser};

#[derive(Subcommand)]
pub enum GhostCommand {
    /// In a guest: run an enrolled program as a ghost, and exit as it does
    Run {
        /// Do not say what is protected
        #[arg(long)]
        quiet: bool,
        /// The daemon's Unix socket [default: $LOUVER_GHOST_SOCKET, or else the host over vsock]
        #[arg(long, value_name = "PATH")]
        socket: Option<PathBuf>,
        /// The program, and its arguments
        #[arg(last = true, required = true, value_name = "PROGRAM")]
        command: Vec<OsString>,
    },
    /// In a guest: listen for an agent that is a ghost, until killed
    Serve {
        /// Do not say what is protected
        #[arg(long)]
        quiet: bool,
        /// The daemon's Unix socket [default: $LOUVER_GHOST_SOCKET, or else the host over vsock]
        #[arg(long, value_name = "PATH")]
        socket: Option<PathBuf>,
        /// Where its clients connect [default: systemd's socket]
        #[arg(long, value_name = "PATH")]
        listen: Option<PathBuf>,
        /// The agent
        #[arg(last = true, required = true, value_name = "AGENT")]
        command: Vec<OsString>,
    },
    /// In a guest: have systemd start an agent's ghost on demand
    Install {
        /// gpg-agent, p11-kit or ssh-agent
        agent: String,
        /// The daemon's Unix socket [default: $LOUVER_GHOST_SOCKET, or else the host over vsock]
        #[arg(long, value_name = "PATH")]
        socket: Option<PathBuf>,
        /// Under the system's systemd, and not the user's
        #[arg(long)]
        system: bool,
        /// A group that may connect too
        #[arg(long, value_name = "NAME")]
        group: Option<String>,
    },
    /// Let a VM run a manifest's programs, as they are now
    Enroll {
        /// The VM's UUID, or its QEMU -name or libvirt domain
        vm: String,
        /// bzip2, cc, gpg, gpg-agent, p11-kit, ssh, ssh-agent, or a manifest's file
        manifest: PathBuf,
        /// The root to take the programs from
        #[arg(long, value_name = "DIRECTORY", default_value = "/")]
        from: PathBuf,
        /// Take them from these packages instead, which must include their libraries'
        #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with = "from")]
        deb: Vec<PathBuf>,
        /// For all of this VM's ghosts together [default: as before, or 4096]
        #[arg(long, value_name = "MIB", value_parser = value_parser!(u64).range(1..=1 << 20))]
        quota: Option<u64>,
    },
    /// Stop a VM from running a group's programs, and keep their sealed files
    Withdraw {
        /// As it was enrolled
        vm: String,
        /// The manifest's name
        group: String,
    },
    /// Run a program here, unshielded, and draft a manifest from what it does
    Learn {
        /// The directory to seal, as a path from the home
        #[arg(long, value_name = "DIRECTORY")]
        sealed: Option<PathBuf>,
        /// The program, and its arguments
        #[arg(last = true, required = true, value_name = "PROGRAM")]
        command: Vec<OsString>,
    },
    /// List what is enrolled and sealed
    List,
    /// Put files into a sealed directory, or restore it
    #[command(group = ArgGroup::new("what").required(true).multiple(true))]
    Import {
        #[command(flatten)]
        owner: Owner,
        /// Add this directory's files
        #[arg(long, value_name = "DIRECTORY", group = "what", conflicts_with_all = ["backup", "sealed", "resend"])]
        from: Option<PathBuf>,
        /// Replace it by a backup, from this host or another
        #[arg(long, value_name = "FILE", group = "what")]
        backup: Option<PathBuf>,
        /// Replace it by a guest's sealed file, opened with the backup's key if there is one
        #[arg(long, value_name = "FILE", group = "what")]
        sealed: Option<PathBuf>,
        /// Give the guest the host's copy at the next launch, whatever it has
        #[arg(long, group = "what", conflicts_with_all = ["backup", "sealed"])]
        resend: bool,
    },
    /// Take a sealed directory's files out, or back it up
    #[command(group = ArgGroup::new("what").required(true))]
    Export {
        #[command(flatten)]
        owner: Owner,
        /// A new directory for the plain files
        #[arg(long, value_name = "DIRECTORY", group = "what")]
        to: Option<PathBuf>,
        /// A new file, which holds the key too
        #[arg(long, value_name = "FILE", group = "what")]
        backup: Option<PathBuf>,
    },
    /// List a sealed directory's files, or change one
    #[command(group = ArgGroup::new("change"))]
    Files {
        #[command(flatten)]
        owner: Owner,
        /// Make this file from standard input
        #[arg(long, value_name = "NAME", group = "change")]
        add: Option<PathBuf>,
        /// The same for one that is there
        #[arg(long, value_name = "NAME", group = "change")]
        replace: Option<PathBuf>,
        /// Remove this file
        #[arg(long, value_name = "NAME", group = "change")]
        remove: Option<PathBuf>,
    },
    /// Run an enrolled program in a sealed directory, with any arguments, and exit as it does
    Upkeep {
        #[command(flatten)]
        owner: Owner,
        /// The program, and its arguments
        #[arg(last = true, required = true, value_name = "PROGRAM")]
        command: Vec<OsString>,
    },
    /// Show or set how often a group's secrets may be used, and who must approve
    Limit {
        /// As it was enrolled
        vm: String,
        /// The manifest's name
        group: String,
        /// The most uses in a minute
        #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(..=1_000_000))]
        rate: Option<u32>,
        /// Allow any number
        #[arg(long, conflicts_with = "rate")]
        no_rate: bool,
        /// A program of the host's that approves a use by exiting with 0
        #[arg(long, value_name = "PATH")]
        approver: Option<PathBuf>,
        /// Ask none
        #[arg(long, conflicts_with = "approver")]
        no_approver: bool,
        /// How long a use waits for it [default: as before, or 30]
        #[arg(long, value_name = "SECONDS", value_parser = value_parser!(u32).range(1..=600))]
        timeout: Option<u32>,
    },
    /// Serve guests' ghosts, until killed
    Daemon {
        /// Serve this VM at a Unix socket, and none over vsock
        #[arg(long, value_name = "VM=PATH", value_parser = named_socket)]
        socket: Vec<(String, PathBuf)>,
        /// Keep this many ways of the last-level cache for ghosts and their workers
        #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(4..=32))]
        cache_ways: Option<u32>,
        /// Whole cores for the ghosts' classes, one each, such as 2-3,6-7
        #[arg(long, value_name = "LIST", requires = "cache_ways")]
        cores: Option<String>,
        /// Bound each VM's workers by a cgroup, under the daemon's own, which must be delegated to it
        #[arg(long)]
        cgroups: bool,
        /// Only give back the ways that a dead daemon has kept
        #[arg(long, conflicts_with_all = ["socket", "cache_ways"])]
        clean_up: bool,
        #[command(flatten)]
        resctrl: Resctrl,
    },
    /// Measure whether this processor's cache classes keep programs apart
    SelfTest(Resctrl),
    /// For the daemon, which is at the other end of standard input
    #[command(hide = true)]
    Worker,
}

#[derive(Args)]
pub struct Resctrl {
    /// Where resctrl is mounted
    #[arg(long, value_name = "DIRECTORY", default_value = "/sys/fs/resctrl")]
    pub resctrl: PathBuf,
}

#[derive(Args)]
pub struct Owner {
    /// As it was enrolled
    pub vm: String,
    /// The manifest's name
    pub group: String,
    /// The user's number in the guest
    #[arg(long)]
    pub uid: u32,
}

fn named_socket(text: &str) -> Result<(String, PathBuf), &'static str> {
    let (vm, path) = text
        .split_once('=')
        .ok_or("give a VM, an equals sign and a path")?;
    Ok((vm.into(), path.into()))
}
