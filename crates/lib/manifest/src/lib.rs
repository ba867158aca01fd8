//! Parses and checks a *manifest*: the TOML file that says what a protected library's caller may ask of it.
//! docs/lib/manifests.md has the format.
//!
//! The launcher parses it to plan a launch, and then each side of a call parses the same text for itself. What a
//! manifest says of its library is trusted. But `louver_marshal` follows pointers by it, so this crate refuses any that
//! could not be copied soundly.
//!
//! Read this file and `types` for what a parsed manifest holds. `document` reads the TOML, `inherit` adds what it
//! extends, and `resolve` gives each signature to `syntax`, which uses `tokens`.
//! `abi` then places the arguments in registers, and `flow` checks the result.

mod abi;
mod document;
mod flow;
mod inherit;
mod resolve;
mod syntax;
#[cfg(test)]
mod tests;
mod tokens;
mod types;

use std::path::PathBuf;

use serde::Deserialize;

pub use abi::{MAX_WORDS, Place};
pub use document::{MAX_BYTES, Mistake};
pub use inherit::SHIPPED;
pub use resolve::MAX_OF_A_SORT;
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
    /// How the names of the library's public functions start. If there are none, all its exports are public.
    pub public: Vec<String>,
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
    /// The start of each kind of *object*: a block of the caller's that the library takes for its own.
    pub objects: Vec<Record>,
    pub callbacks: Vec<Callback>,
    pub tables: Vec<Vec<Entry>>,
    pub finds: Vec<Find>,
    pub variables: Vec<Variable>,
    pub functions: Vec<Function>,
    /// Whether any signature has bytes that are `reserved`.
    pub reserves: bool,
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
    /// Some function returns one as `borrowed`.
    #[serde(skip)]
    pub is_borrowed: bool,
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
    /// As `Close`, unless the parent is marked. Then it has none, and can only be freed or moved.
    Sleep,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "expected a whole number or a string")]
pub enum Entry {
    Number(i64),
    Text(String),
}

/// How to get one of the library's tables, for the functions that it does not export.
#[derive(Debug)]
pub struct Find {
    pub table: usize,
    /// A function and its arguments, of which one is the place for an address.
    pub call: Vec<Entry>,
    /// That address is of a struct, which has the table's in this word.
    pub word: Option<u8>,
}

/// One that the library exports. The program has a copy of its own.
#[derive(Debug)]
pub struct Variable {
    pub name: String,
    pub is_constant: bool,
    /// None for a constant, and for a pointer to a string.
    pub number: Option<Number>,
    /// The functions whose calls take the program's value along, and those whose calls bring the library's back.
    pub read_by: Vec<usize>,
    pub written_by: Vec<usize>,
}

#[derive(Debug)]
pub struct Callback {
    pub name: String,
    /// A call takes the first that allows its arguments.
    pub signatures: Vec<Signature>,
    may_call: Option<Vec<usize>>,
    limits_only_hostile: bool,
}

#[derive(Debug)]
pub struct Function {
    pub name: String,
    pub body: Body,
    /// Some versions of the library lack it.
    pub is_optional: bool,
    /// What is `reserved` outlasts its calls.
    pub only_reads: bool,
}

#[derive(Debug)]
pub enum Body {
    /// A call takes the first signature that allows its arguments.
    Signatures(Vec<Signature>),
    /// The caller's own `malloc`.
    Malloc,
    Free,
}

impl Entry {
    pub fn is_place(&self) -> bool {
        matches!(self, Self::Text(text) if text == "?")
    }

    pub fn text(&self) -> Option<&String> {
        match self {
            Self::Text(text) => Some(text),
            Self::Number(_) => None,
        }
    }
}

impl Callback {
    /// The only functions that it may call, if it is limited.
    pub fn may_call(&self, is_caller_trusted: bool) -> Option<&[usize]> {
        (self.may_call.as_deref()).filter(|_| !(is_caller_trusted && self.limits_only_hostile))
    }
}

impl Function {
    pub fn signatures(&self) -> &[Signature] {
        match &self.body {
            Body::Signatures(all) => all,
            Body::Malloc | Body::Free => &[],
        }
    }

    pub fn runs_locally(&self) -> bool {
        (self.signatures().iter()).any(|it| matches!(it.venue, Venue::Local | Venue::Mirrored))
    }
}

impl Manifest {
    pub fn exposes_blocks(&self) -> bool {
        self.allocator.as_ref().is_some_and(|it| it.exposed)
    }

    pub fn function(&self, name: &str) -> Option<usize> {
        self.functions.iter().position(|each| each.name == name)
    }

    pub fn is_public(&self, name: &str) -> bool {
        self.public.is_empty() || self.public.iter().any(|start| name.starts_with(start))
    }

    /// Whether a call of the function carries any of the library's variables.
    pub fn has_variables(&self, function: usize) -> bool {
        (self.variables.iter())
            .any(|it| it.read_by.contains(&function) || it.written_by.contains(&function))
    }

    /// Whether the call returns a new handle that `takes_parent`.
    pub fn makes_taker(&self, signature: &Signature) -> bool {
        let outputs = signature
            .arguments
            .members
            .iter()
            .filter_map(|it| match &it.ty {
                Type::Buffer(buffer) => buffer.returned.as_ref(),
                _ => None,
            });
        outputs.chain(&signature.result).any(|ty| {
            matches!(ty, Type::Reference(Reference::Handle(Handle { kinds, action: Action::Makes { .. }, .. })) if self.kinds[kinds[0]].takes_parent)
        })
    }

    /// The functions that the library may have only in a table.
    pub fn findable(&self) -> impl Iterator<Item = &String> {
        (self.finds.iter().flat_map(|find| &self.tables[find.table])).filter_map(Entry::text)
    }

    /// Every function that the library must export.
    pub fn symbols(&self) -> Vec<&str> {
        let setup = self.kinds.iter().flat_map(|kind| &kind.setup);
        let setup = (setup.chain(&self.setup)).filter_map(|call| call.first()?.text());
        let findable = Vec::from_iter(self.findable());
        let functions = self.functions.iter().filter(|it| !it.is_optional);
        (functions
            .map(|it| &it.name)
            .filter(|it| !findable.contains(it)))
        .chain(&self.init)
        .chain(self.allocator.iter().flat_map(|a| [&a.allocate, &a.free]))
        .chain(self.kinds.iter().flat_map(|kind| &kind.close))
        .chain(setup)
        .map(String::as_str)
        .collect()
    }
}
