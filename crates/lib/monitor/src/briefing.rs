//! What the launcher tells a *monitor*, which supervises the program, of the libraries that it must keep apart. Each
//! library gets a *domain*, a part of the program's address space that the program cannot reach. A briefing travels as
//! JSON, and in a cell it is handed on at each exec.

use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;

use louver_crossing::Address;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    Pku,
    Process,
    Vmfunc,
    Pagetable,
}

#[derive(Serialize, Deserialize)]
pub struct Briefing {
    pub backend: Backend,
    /// A domain's number is its library's place here.
    pub libraries: Vec<Resident>,
    pub counts_calls: bool,
    /// The path of `louver-cell`.
    pub cell: PathBuf,
}

/// The library that lives in one domain.
#[derive(Serialize, Deserialize)]
pub struct Resident {
    pub name: String,
    /// Where the monitor gets a broker for it.
    pub address: Address,
    pub sees_caller: bool,
    /// The arguments and the environment of the domain's own loader.
    pub command_line: [Vec<OsString>; 2],
}

impl fmt::Display for Backend {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        // A formatter is a serializer, which writes the variant's name as the JSON has it.
        self.serialize(out)
    }
}

impl Backend {
    pub fn is_cell(self) -> bool {
        matches!(self, Self::Vmfunc | Self::Pagetable)
    }
}
