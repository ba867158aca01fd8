//! The arguments of `louver lib`, which `crate::libraries` acts on. The doc comments here are the text of `--help`.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, Subcommand, ValueEnum};
use louver_lib::Backend;

#[derive(Subcommand)]
pub enum LibCommand {
    /// Run a program with its libraries protected, and exit as it does
    Run(Launch),
    /// List the WRPKRU, XRSTOR and VMFUNC bytes in executable code
    Scan {
        /// ELF files, or trees of them
        #[arg(required = true)]
        paths: Vec<PathBuf>,
    },
    /// Draft a manifest, and mark what you must decide
    Manifest {
        /// A path or a soname. With --check, a manifest as --protect takes it
        library: String,
        /// A C header that declares its functions
        #[arg(long = "header", value_name = "FILE")]
        headers: Vec<PathBuf>,
        /// Where the headers' own includes are
        #[arg(short = 'I', value_name = "DIRECTORY")]
        includes: Vec<String>,
        /// A macro that the headers need
        #[arg(short = 'D', value_name = "NAME[=VALUE]")]
        defines: Vec<String>,
        /// Compare a manifest with the installed library and its headers instead
        #[arg(long, conflicts_with = "watch")]
        check: bool,
        /// Run a program with the library, unprotected, and learn from its calls
        #[arg(long, requires = "command", requires = "headers")]
        watch: bool,
        /// That program, and its arguments
        #[arg(last = true, requires = "watch", value_name = "PROGRAM")]
        command: Vec<OsString>,
    },
    /// For the launcher, which is at the other end of standard input
    #[command(hide = true)]
    Domain { name: String },
    /// The same
    #[command(hide = true)]
    Monitor,
}

#[derive(Args)]
pub struct Launch {
    /// lmdb, pkcs11, sodium, sqlite, sqlite-compat or zlib, perhaps with =LIBRARY; a manifest's file; or a library that holds its own
    #[arg(long, value_name = "MANIFEST", required = true)]
    pub protect: Vec<PathBuf>,
    /// Insist on one back end [default: the best that there is]
    #[arg(long)]
    pub backend: Option<BackendChoice>,
    /// A directory that only the library can reach
    #[arg(long, value_name = "[NAME=]DIRECTORY")]
    pub data: Vec<OsString>,
    /// A directory that the libraries and the program can all change
    #[arg(long, value_name = "DIRECTORY")]
    pub share: Vec<PathBuf>,
    /// For root: whom the program runs as
    #[arg(long)]
    pub user: Option<String>,
    /// For root: whom the libraries run as [default: the program's user]
    #[arg(long, value_name = "USER")]
    pub library_user: Option<String>,
    /// For root: one that the program keeps, such as net_bind_service
    #[arg(long = "capability", value_name = "NAME")]
    pub capabilities: Vec<String>,
    /// Do not say how each library is protected
    #[arg(long)]
    pub quiet: bool,
    /// Say at the end how many calls each library has served
    #[arg(long)]
    pub stats: bool,
    /// The program, and its arguments
    #[arg(last = true, required = true, value_name = "PROGRAM")]
    pub command: Vec<OsString>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum BackendChoice {
    /// Protection keys, in the program's own process
    Pku,
    /// A process for each library
    Process,
    /// A view for each library, in a VM without a kernel. It needs Louver's KVM modules
    Vmfunc,
    /// A page table for each library, in such a VM on any KVM
    Pagetable,
}

impl From<BackendChoice> for Backend {
    fn from(choice: BackendChoice) -> Self {
        match choice {
            BackendChoice::Pku => Self::Pku,
            BackendChoice::Process => Self::Process,
            BackendChoice::Vmfunc => Self::Vmfunc,
            BackendChoice::Pagetable => Self::Pagetable,
        }
    }
}
