//! Parses and checks a *manifest*: the TOML file that says what a protected library's caller may ask of it.
//! docs/lib/manifests.md has the format.
//!
//! The launcher parses it to plan a launch, and then each side of a call parses the same text for itself. What a
//! manifest says of its library is trusted. But `louver_marshal` follows pointers by it, so this crate refuses any that
//! could not be copied soundly.
//!
//! Read this file and `types` for what a parsed manifest holds. `document` reads the TOML, and gives each signature to
//! `syntax`, which uses `tokens`. `abi` then places the arguments in registers, and `flow` checks the result.

mod abi;
mod document;
mod flow;
mod syntax;
#[cfg(test)]
mod tests;
mod tokens;
mod types;

use std::path::PathBuf;

use serde::Deserialize;

pub use abi::{MAX_WORDS, Place};
pub use document::{MAX_BYTES, MAX_OF_A_SORT, Mistake};
pub use types::*;

#[derive(Debug)]
pub struct Manifest {
    pub name: String,
    /// A soname or a path. A library's own manifest needs none.
    pub library: Option<String>,
    pub level: Level,
    pub sees: Sees,
    pub data: Vec<PathBuf>,
    pub reads: Vec<PathBuf>,
    /// The variables that the library reads, sorted. It has the launcher's values of them. If the manifest lacks this
    /// key, the launcher looks for their names in the library's file.
    pub environment: Option<Vec<String>>,
    /// Each is a function and its arguments, to call before `init`.
    pub setup: Vec<Vec<Entry>>,
    pub init: Option<String>,
    /// What a function that returns a `status` gives when its call is refused.
    pub refusal: i64,
    pub serial: bool,
    /// Its calls are few beside its system calls on files, which cost less in a process of its own.
    pub prefers_process: bool,
    pub allocator: Option<Allocator>,
    pub kinds: Vec<Kind>,
    pub callbacks: Vec<Callback>,
    pub tables: Vec<Vec<Entry>>,
    pub functions: Vec<Function>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Level {
    StrayAccesses,
    HostileCaller,
}

/// How much of its caller's memory the library can reach.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Sees {
    #[default]
    Buffers,
    Caller,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Allocator {
    pub allocate: String,
    pub free: String,
    /// Whether the caller uses its blocks in place.
    #[serde(default)]
    pub exposed: bool,
}

/// A kind of *handle*: an object of the library's, for which the caller gets a token in place of its address.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Kind {
    #[serde(skip)]
    pub name: String,
    pub close: Option<String>,
    pub if_parent_ends: Orphan,
    pub concurrent: bool,
    pub lends_from_parent: bool,
    pub dies_on_fork: bool,
    pub takes_parent: bool,
    /// A call that frees a parent of its own kind frees it too, as with nested transactions.
    pub nests: bool,
    /// Each is a function, and the arguments that follow a new handle.
    pub setup: Vec<Vec<Entry>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Orphan {
    #[default]
    Refuse,
    Close,
    Stay,
}

#[derive(Debug, Deserialize)]
#[serde(untagged, expecting = "expected a whole number or a string")]
pub enum Entry {
    Number(i64),
    Text(String),
}

#[derive(Debug)]
pub struct Callback {
    pub name: String,
    pub signature: Signature,
    /// The only functions that it may call, if it is limited.
    pub may_call: Option<Vec<usize>>,
}

#[derive(Debug)]
pub struct Function {
    pub name: String,
    pub body: Body,
    /// Some versions of the library lack it.
    pub is_optional: bool,
}

#[derive(Debug)]
pub enum Body {
    /// A call takes the first signature that allows its arguments.
    Signatures(Vec<Signature>),
    /// It returns the refusal, and never reaches the library.
    Refused,
    /// It returns this, and never reaches the library.
    Constant(i64),
    /// The caller's own `malloc`.
    Malloc,
    Free,
}

impl Manifest {
    pub fn exposes_blocks(&self) -> bool {
        self.allocator.as_ref().is_some_and(|it| it.exposed)
    }

    pub fn function(&self, name: &str) -> Option<usize> {
        self.functions.iter().position(|each| each.name == name)
    }

    /// Every function that the library must have.
    pub fn symbols(&self) -> Vec<&str> {
        let setup = self.kinds.iter().flat_map(|kind| &kind.setup);
        let setup = setup
            .chain(&self.setup)
            .filter_map(|call| match call.first() {
                Some(Entry::Text(name)) => Some(name),
                _ => None,
            });
        (self
            .functions
            .iter()
            .filter(|it| !it.is_optional)
            .map(|it| &it.name))
        .chain(&self.init)
        .chain(self.allocator.iter().flat_map(|a| [&a.allocate, &a.free]))
        .chain(self.kinds.iter().flat_map(|kind| &kind.close))
        .chain(setup)
        .map(String::as_str)
        .collect()
    }
}
