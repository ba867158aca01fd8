//! Reads a manifest's TOML into a `Manifest`. It declares the names of the handles, callbacks, tables and structs, has
//! `syntax` parse each signature and `flow` check it, and checks the keys that depend on one another. Each mistake is
//! reported with its place in the text.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

pub use louver_config::Mistake;
use louver_config::{Fault, Format, require};
use serde::Deserialize;
use toml::Spanned;

use crate::flow::{check_signature, check_struct};
use crate::syntax::{Names, Parser, is_reserved};
use crate::tokens::is_name;
use crate::*;

pub const MAX_BYTES: usize = 1 << 20;
const FORMAT: Format = Format {
    name: "a manifest",
    version: 1,
    max_bytes: MAX_BYTES,
};
/// The most kinds of handle, structs, callbacks and tables, and variants of one name. An index of each fits in a byte.
pub const MAX_OF_A_SORT: usize = 255;
const MAX_FUNCTIONS: usize = 8192;
const MAX_SETUP_ARGUMENTS: usize = 12;

type Result<T, E = Fault> = std::result::Result<T, E>;
type Section<T> = BTreeMap<Spanned<String>, T>;

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, or a list of strings")]
enum Texts {
    One(String),
    Many(Vec<String>),
    Number(i64),
}

#[derive(Deserialize)]
#[serde(untagged, deny_unknown_fields)]
#[serde(expecting = "expected a string, or `signature` and `may_call`")]
enum CallbackText {
    Free(String),
    Limited {
        signature: String,
        may_call: Vec<String>,
    },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    #[serde(rename = "version")]
    _version: u32,
    name: Spanned<String>,
    library: Option<String>,
    level: Level,
    #[serde(default)]
    sees: Sees,
    #[serde(default)]
    data: Vec<PathBuf>,
    #[serde(default)]
    reads: Vec<PathBuf>,
    environment: Option<BTreeSet<Spanned<String>>>,
    #[serde(default)]
    optional: Vec<Spanned<String>>,
    setup: Option<Spanned<Vec<Vec<Entry>>>>,
    init: Option<String>,
    refusal: Option<i64>,
    #[serde(default)]
    serial: bool,
    #[serde(default)]
    prefers_process: bool,
    allocator: Option<Allocator>,
    #[serde(default)]
    handles: Section<Kind>,
    #[serde(default)]
    structs: Section<Texts>,
    #[serde(default)]
    callbacks: Section<CallbackText>,
    #[serde(default)]
    tables: Section<Vec<Entry>>,
    functions: Section<Texts>,
}

fn about(name: &Spanned<String>) -> impl Fn(String) -> Fault {
    move |problem| {
        Fault(
            name.span().start,
            format!("`{}`: {problem}", name.get_ref()),
        )
    }
}

fn in_order<T>(section: Section<T>, limit: usize) -> Result<(Vec<Spanned<String>>, Vec<T>)> {
    let mut entries = Vec::from_iter(section);
    entries.sort_by_key(|(name, _)| name.span().start);
    for (index, (name, _)) in entries.iter().enumerate() {
        require(
            is_name(name.get_ref()),
            name.span().start,
            "this is not a name of C's",
        )?;
        if index >= limit {
            return Err(about(name)(format!(
                "there may be at most {limit} of these"
            )));
        }
    }
    Ok(entries.into_iter().unzip())
}

impl Texts {
    fn parse<T>(&self, each: impl Fn(&str) -> Result<T, String>) -> Result<Vec<T>, String> {
        match self {
            Self::One(text) => Ok(vec![each(text)?]),
            Self::Many(texts) if (1..=MAX_OF_A_SORT).contains(&texts.len()) => {
                texts.iter().map(|text| each(text)).collect()
            }
            Self::Number(_) => Err("only a function can be a number".into()),
            Self::Many(_) => Err(format!("a list has 1 to {MAX_OF_A_SORT} variants")),
        }
    }
}

impl<'a> Names<'a> {
    fn function(&self, name: &str) -> Result<usize, String> {
        let index = self.functions.get(name).copied();
        index.ok_or_else(|| format!("{name:?} is not in [functions]"))
    }

    fn declare(&mut self, name: &'a Spanned<String>, ty: Type) -> Result<()> {
        if is_reserved(name.get_ref()) || self.types.insert(name.get_ref(), ty).is_some() {
            return Err(about(name)("that name is taken".into()));
        }
        Ok(())
    }

    fn declare_all(
        &mut self,
        all: &'a [Spanned<String>],
        each: fn(usize) -> Reference,
    ) -> Result<()> {
        (all.iter().enumerate())
            .try_for_each(|(index, name)| self.declare(name, Type::Reference(each(index))))
    }
}

fn check_setup(calls: &[Vec<Entry>]) -> Result<(), String> {
    let is_call = |call: &Vec<Entry>| match &call[..] {
        [Entry::Text(_), arguments @ ..] => arguments.len() <= MAX_SETUP_ARGUMENTS,
        _ => false,
    };
    calls.iter().all(is_call).then_some(()).ok_or_else(|| {
        format!("each `setup` is a function, and at most {MAX_SETUP_ARGUMENTS} arguments")
    })
}

fn check_kind(kind: &Kind) -> Result<(), String> {
    if kind.if_parent_ends == Orphan::Close && kind.close.is_none() {
        return Err("to be closed with its parent, it needs `close`".into());
    }
    check_setup(&kind.setup)
}

fn check_table(table: &[Entry], names: &Names) -> Result<(), String> {
    table.iter().try_for_each(|entry| match entry {
        Entry::Text(name) => names.function(name).map(drop),
        Entry::Number(_) => Ok(()),
    })
}

impl Document {
    fn resolve(self) -> Result<Manifest> {
        let is_plain = is_name(&self.name.get_ref().replace('-', "_"));
        require(
            is_plain,
            self.name.span().start,
            "a name has letters, digits, - and _",
        )?;
        let (kind_names, mut kinds) = in_order(self.handles, MAX_OF_A_SORT)?;
        let (struct_names, structs) = in_order(self.structs, MAX_OF_A_SORT)?;
        let (callback_names, callbacks) = in_order(self.callbacks, MAX_OF_A_SORT)?;
        let (table_names, tables) = in_order(self.tables, MAX_OF_A_SORT)?;
        let (function_names, functions) = in_order(self.functions, MAX_FUNCTIONS)?;
        let has_allocator = self.allocator.is_some();
        let exposes = self.allocator.as_ref().is_some_and(|it| it.exposed);
        let may_expose = self.sees == Sees::Caller && self.level == Level::StrayAccesses;
        require(
            may_expose || !exposes,
            self.name.span().start,
            "an `exposed` allocator needs `sees = \"caller\"`, and `stray-accesses`",
        )?;

        if let Some(setup) = &self.setup {
            check_setup(setup.get_ref()).map_err(|problem| Fault(setup.span().start, problem))?;
        }

        let mut names = Names::default();
        (names.functions).extend(
            function_names
                .iter()
                .map(|name| &name.get_ref()[..])
                .zip(0..),
        );
        names.declare_all(&kind_names, |kind| {
            Reference::Handle(Handle {
                kinds: vec![kind],
                action: Action::Uses,
                is_nullable: false,
            })
        })?;
        names.declare_all(&callback_names, |index| Reference::Callback {
            index,
            is_nullable: false,
        })?;
        names.declare_all(&table_names, Reference::Table)?;

        for name in self.environment.iter().flatten() {
            require(
                is_name(name.get_ref()),
                name.span().start,
                "this is not a variable's name",
            )?;
        }
        let optional =
            (self.optional.iter()).map(|name| names.function(name.get_ref()).map_err(about(name)));
        let optional = optional.collect::<Result<HashSet<_>>>()?;
        for (name, kind) in kind_names.iter().zip(&mut kinds) {
            kind.name.clone_from(name.get_ref());
            check_kind(kind).map_err(about(name))?;
        }
        for (name, table) in table_names.iter().zip(&tables) {
            check_table(table, &names).map_err(about(name))?;
        }
        for (name, texts) in struct_names.iter().zip(structs) {
            let definition = (texts.parse(|text| Parser::new(text, &names).record()))
                .and_then(|variants| check_struct(variants, has_allocator));
            let definition = Arc::new(definition.map_err(about(name))?);
            names.declare(name, Type::Struct(definition))?;
        }

        let signature = |text: &str, is_callback| {
            let signature = Parser::new(text, &names).signature()?;
            check_signature(&signature, is_callback, has_allocator)?;
            if signature.returns_status() && self.refusal.is_none() {
                return Err("`status` needs a `refusal`".to_owned());
            }
            if signature.exposes_result() && !exposes {
                return Err("`exposed` needs an `allocator` that is".to_owned());
            }
            Ok(signature)
        };
        let body = |texts: &Texts| match texts {
            Texts::One(word) if word == "refused" && self.refusal.is_none() => {
                Err("`refused` needs a `refusal`".to_owned())
            }
            Texts::One(word) if word == "refused" => Ok(Body::Refused),
            Texts::Number(value) => Ok(Body::Constant(*value)),
            Texts::One(word) if word == "malloc" => Ok(Body::Malloc),
            Texts::One(word) if word == "free" => Ok(Body::Free),
            _ => (texts.parse(|text| signature(text, false))).map(Body::Signatures),
        };
        let callbacks = callback_names.iter().zip(&callbacks).map(|(name, text)| {
            let (text, may_call) = match text {
                CallbackText::Free(signature) => (signature, None),
                CallbackText::Limited {
                    signature,
                    may_call,
                } => (signature, Some(may_call)),
            };
            let may_call = may_call.map(|all| all.iter().map(|it| names.function(it)).collect());
            Ok(Callback {
                name: name.get_ref().clone(),
                signature: signature(text, true).map_err(about(name))?,
                may_call: may_call.transpose().map_err(about(name))?,
            })
        });
        let functions = function_names.iter().zip(&functions).map(|(name, texts)| {
            Ok(Function {
                name: name.get_ref().clone(),
                body: body(texts).map_err(about(name))?,
                is_optional: optional.contains(&names.functions[&name.get_ref()[..]]),
            })
        });
        Ok(Manifest {
            callbacks: callbacks.collect::<Result<_>>()?,
            functions: functions.collect::<Result<_>>()?,
            name: self.name.into_inner(),
            library: self.library,
            level: self.level,
            sees: self.sees,
            data: self.data,
            reads: self.reads,
            environment: self
                .environment
                .map(|all| all.into_iter().map(Spanned::into_inner).collect()),
            setup: self.setup.map(Spanned::into_inner).unwrap_or_default(),
            init: self.init,
            refusal: self.refusal.unwrap_or_default(),
            serial: self.serial,
            prefers_process: self.prefers_process,
            allocator: self.allocator,
            kinds,
            tables,
        })
    }
}

impl Manifest {
    pub fn parse(bytes: &[u8]) -> Result<Self, Mistake> {
        FORMAT.read(bytes, Document::resolve)
    }
}
