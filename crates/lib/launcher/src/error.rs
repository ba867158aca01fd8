//! The errors of the `louver lib` commands, each worded for the operator, with `Doing` and `refuse!` to make them.
//! Paths and names are quoted, since anyone may have chosen them.

use std::io;
use std::path::PathBuf;

use louver_elf::Flaw;
use louver_manifest::Mistake;

use crate::Backend;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {0}: {1}")]
    System(String, io::Error),
    #[error("{0:?}: {1}")]
    Manifest(PathBuf, Mistake),
    #[error("{0:?}: {1}")]
    Elf(PathBuf, Flaw),
    #[error("{0}")]
    Refused(String),
    #[error("the {0} back end is not available: {1}")]
    Unsupported(Backend, String),
}

impl Error {
    pub fn is_unsupported(&self) -> bool {
        matches!(self, Self::Unsupported(..))
    }
}

pub(crate) trait Doing<T> {
    fn doing(self, what: impl ToString) -> Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for std::result::Result<T, E> {
    fn doing(self, what: impl ToString) -> Result<T> {
        self.map_err(|error| Error::System(what.to_string(), error.into()))
    }
}

macro_rules! refuse {
    ($($format:tt)*) => {
        return Err($crate::Error::Refused(format!($($format)*)))
    };
}
pub(crate) use refuse;
