//! A manifest's TOML as it is written, with the place of each name. `inherit` adds what it `extends`, and `resolve`
//! turns it into a `Manifest`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use louver_config::Format;
pub use louver_config::Mistake;
use serde::Deserialize;
use toml::Spanned;

use crate::*;

pub const MAX_BYTES: usize = 1 << 20;
pub const FORMAT: Format = Format {
    name: "a manifest",
    version: 1,
    max_bytes: MAX_BYTES,
};

pub type Name = Spanned<String>;

/// Its entries are in the order of the text.
#[derive(Deserialize)]
#[serde(from = "BTreeMap<Name, T>")]
pub struct Section<T>(pub Vec<(Name, T)>);

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, or a list of strings")]
pub enum Texts {
    One(String),
    Many(Vec<String>),
    Number(i64),
}

#[derive(Deserialize)]
#[serde(untagged, deny_unknown_fields)]
#[serde(expecting = "expected a string, or `signature` and `may_call` or `hostile_may_call`")]
pub enum CallbackText {
    Free(Texts),
    Limited {
        signature: Texts,
        may_call: Vec<String>,
    },
    LimitedIfHostile {
        signature: Texts,
        hostile_may_call: Vec<String>,
    },
}

#[derive(Deserialize)]
#[serde(untagged, deny_unknown_fields)]
#[serde(expecting = "expected \"constant\", or `type` and `read_by` or `written_by`")]
pub enum VariableText {
    Constant(String),
    Shared {
        r#type: String,
        #[serde(default)]
        read_by: Vec<String>,
        #[serde(default)]
        written_by: Vec<String>,
    },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FindText {
    pub call: Spanned<Vec<Entry>>,
    #[serde(default)]
    pub word: Option<u8>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Document {
    #[serde(rename = "version")]
    _version: u32,
    pub name: Name,
    pub extends: Option<Name>,
    pub library: Option<String>,
    pub level: Option<Level>,
    pub sees: Option<Sees>,
    pub data: Option<Vec<PathBuf>>,
    pub reads: Option<Vec<PathBuf>>,
    pub environment: Option<BTreeSet<Name>>,
    #[serde(default)]
    pub optional: Vec<Name>,
    #[serde(default)]
    pub public: Vec<String>,
    pub setup: Option<Spanned<Vec<Vec<Entry>>>>,
    pub init: Option<String>,
    pub refusal: Option<i64>,
    pub serial: Option<bool>,
    pub prefers_process: Option<bool>,
    pub allocator: Option<Allocator>,
    #[serde(default)]
    pub only_read: Vec<Name>,
    #[serde(default)]
    pub handles: Section<Kind>,
    #[serde(default)]
    pub objects: Section<String>,
    #[serde(default)]
    pub structs: Section<Texts>,
    #[serde(default)]
    pub callbacks: Section<CallbackText>,
    #[serde(default)]
    pub tables: Section<Vec<Entry>>,
    #[serde(default)]
    pub finds: Section<FindText>,
    #[serde(default)]
    pub variables: Section<VariableText>,
    pub functions: Option<Section<Texts>>,
}

impl<T> Default for Section<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> From<BTreeMap<Name, T>> for Section<T> {
    fn from(map: BTreeMap<Name, T>) -> Self {
        let mut entries = Vec::from_iter(map);
        entries.sort_by_key(|(name, _)| name.span().start);
        Self(entries)
    }
}

impl Manifest {
    pub fn parse(bytes: &[u8]) -> Result<Self, Mistake> {
        FORMAT.read(bytes, |document: Document| document.inherit()?.resolve())
    }
}
