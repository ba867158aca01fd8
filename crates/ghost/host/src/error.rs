//! The crate's error type. Every failure ends up as a sentence, for an operator or for a guest's user, so an error is
//! only text. `Unsupported` means that the host lacks something, and has an exit status of its own.

use std::fmt::Display;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Unsupported(String),
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn is_unsupported(&self) -> bool {
        matches!(self, Self::Unsupported(_))
    }
}

pub trait Doing<T> {
    fn doing(self, what: impl Display) -> Result<T>;
}

impl<T, E: Display> Doing<T> for std::result::Result<T, E> {
    fn doing(self, what: impl Display) -> Result<T> {
        self.map_err(|error| Error::Refused(format!("cannot {what}: {error}")))
    }
}

macro_rules! refuse {
    ($($words:tt)*) => {
        return Err($crate::Error::Refused(format!($($words)*)))
    };
}
pub(crate) use refuse;
