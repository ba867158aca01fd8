//! Why a check of the self-test has not passed. Only what the guest has done wrong counts against the host, since that
//! verdict is kept. Anything else, such as a lack of memory, says nothing of the host, and is tried again.

use std::io;

pub type Outcome<T> = Result<T, Stop>;

#[derive(Debug)]
pub enum Stop {
    Failed(String),
    Unable(String),
}

/// Returns from the function with [`Stop::Failed`].
macro_rules! failed {
    ($($message:tt)*) => {
        return Err($crate::stop::Stop::Failed(format!($($message)*)))
    };
}
pub(crate) use failed;

impl From<kvm_ioctls::Error> for Stop {
    fn from(error: kvm_ioctls::Error) -> Self {
        Self::Unable(format!("KVM has refused: {error}"))
    }
}

impl From<louver_vm::Error> for Stop {
    fn from(error: louver_vm::Error) -> Self {
        match error {
            // This guest has no obstacle, so the module has misread it.
            louver_vm::Error::Guest(_) => Self::Failed(error.to_string()),
            _ => Self::Unable(error.to_string()),
        }
    }
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        louver_vm::Error::from(error).into()
    }
}
