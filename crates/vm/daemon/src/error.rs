//! The errors of the daemon, of libvirt's hook and of their commands. Each message is one line for the operator, with
//! the cause and the remedy.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}, line {line}: {problem}; docs/vm/daemon.md has the format", file.display())]
    Policy {
        file: PathBuf,
        line: usize,
        problem: String,
    },
    #[error("cannot use {}: {error}; check its path and permissions", file.display())]
    File { file: PathBuf, error: io::Error },
    #[error("another daemon is running; stop it first, or send it SIGHUP to read its policy again")]
    Running,
    #[error("cannot serve metrics on {0}: {1}; change `metrics` in the policy")]
    Listen(SocketAddr, io::Error),
    #[error("the domain's XML {0}; docs/vm/daemon.md shows Louver's metadata")]
    Domain(String),
    #[error("this guest's protection is required, and {0}")]
    Required(louver_vm::Error),
    #[error(
        "this guest's protection is required, and only root can have new VMs armed; start louver.service"
    )]
    NotArming,
    #[error(
        "the daemon cannot see a session domain's metadata; give it a rule in the policy, or use qemu:///system"
    )]
    SessionWish,
    #[error(transparent)]
    Vm(#[from] louver_vm::Error),
    #[error(transparent)]
    SelfTest(#[from] louver_self_test::Error),
    #[error("cannot {0}: {1}")]
    System(&'static str, io::Error),
}

impl Error {
    pub fn is_unsupported(&self) -> bool {
        match self {
            Self::Required(error)
            | Self::Vm(error)
            | Self::SelfTest(louver_self_test::Error::Vm(error)) => error.is_unsupported(),
            _ => false,
        }
    }

    pub(crate) fn at(file: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Self {
        let file = file.into();
        |error| Self::File { file, error }
    }

    pub(crate) fn trying<E: Into<io::Error>>(what: &'static str) -> impl FnOnce(E) -> Self {
        move |error| Self::System(what, error.into())
    }
}
