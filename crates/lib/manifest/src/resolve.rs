//! Turns a manifest's TOML into a `Manifest`. It declares the names of the handles, objects, callbacks, tables and
//! structs, has `syntax` parse each signature and `flow` check it, and checks the keys that depend on one another. Each
//! mistake is reported with its place in the text.

use std::sync::Arc;

use louver_config::{Fault, require};
use toml::Spanned;

use crate::document::{CallbackText, Document, FindText, Name, Section, Texts, VariableText};
use crate::flow::{check_object, check_signature, check_struct};
use crate::syntax::{Names, Parser, is_reserved};
use crate::tokens::is_name;
use crate::*;

/// The most kinds of handle, structs, callbacks and so on, and variants of one name. An index of each fits in a byte.
pub const MAX_OF_A_SORT: usize = 255;
const MAX_FUNCTIONS: usize = 8192;
const MAX_SETUP_ARGUMENTS: usize = 12;
const MAX_PATTERNS: usize = 16;

type Result<T, E = Fault> = std::result::Result<T, E>;

fn about(name: &Name) -> impl Fn(String) -> Fault {
    move |problem| {
        Fault(
            name.span().start,
            format!("`{}`: {problem}", name.get_ref()),
        )
    }
}

impl<T> Section<T> {
    fn check(&self, limit: usize) -> Result<()> {
        for (index, (name, _)) in self.0.iter().enumerate() {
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
        Ok(())
    }

    fn each<U>(&self, mut work: impl FnMut(&str, &T) -> Result<U, String>) -> Result<Vec<U>> {
        let entries = self.0.iter();
        entries
            .map(|(name, entry)| work(name.get_ref(), entry).map_err(about(name)))
            .collect()
    }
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

    /// Those with these names, in order. A name that ends in `*` stands for all that start so.
    fn functions<'n>(
        &self,
        names: impl IntoIterator<Item = &'n String>,
    ) -> Result<Vec<usize>, String> {
        let (mut found, mut patterns) = (Vec::new(), 0);
        for name in names {
            let Some(start) = name.strip_suffix('*') else {
                found.push(self.function(name)?);
                continue;
            };
            let (before, all) = (found.len(), self.functions.iter());
            found.extend(all.filter(|it| it.0.starts_with(start)).map(|it| *it.1));
            patterns += 1;
            if found.len() == before || patterns > MAX_PATTERNS {
                return Err(format!(
                    "{name:?} fits nothing in [functions], or {MAX_PATTERNS} patterns come before it"
                ));
            }
        }
        found.sort_unstable();
        found.dedup();
        Ok(found)
    }

    fn listed(&self, names: &[Name]) -> Result<Vec<usize>> {
        let Some(first) = names.first() else {
            return Ok(Vec::new());
        };
        let functions = self.functions(names.iter().map(Spanned::get_ref));
        functions.map_err(|problem| Fault(first.span().start, problem))
    }

    fn declare(&mut self, name: &'a Name, ty: Type) -> Result<()> {
        if is_reserved(name.get_ref()) || self.types.insert(name.get_ref(), ty).is_some() {
            return Err(about(name)("that name is taken".into()));
        }
        Ok(())
    }

    fn declare_all<T>(&mut self, all: &'a Section<T>, each: fn(usize) -> Reference) -> Result<()> {
        all.check(MAX_OF_A_SORT)?;
        (all.0.iter().enumerate())
            .try_for_each(|(index, (name, _))| self.declare(name, Type::Reference(each(index))))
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
    if kind.if_parent_ends == Orphan::Sleep && kind.close.is_none() {
        return Err("to outlive its parent, it needs `close`".into());
    }
    check_setup(&kind.setup)
}

fn check_table(table: &[Entry], names: &Names) -> Result<(), String> {
    table.iter().try_for_each(|entry| match entry {
        Entry::Text(name) => names.function(name).map(drop),
        Entry::Number(_) => Ok(()),
    })
}

fn find(name: &str, text: &FindText, names: &Names) -> Result<Find, String> {
    let Some(Type::Reference(Reference::Table(only))) = names.types.get(name) else {
        return Err("it is not in [tables]".into());
    };
    let call = text.call.get_ref().clone();
    check_setup(std::slice::from_ref(&call))?;
    if call.iter().filter(|it| it.is_place()).count() != 1 {
        return Err(
            "one argument of its `call` is \"?\", where the library puts the table's address"
                .into(),
        );
    }
    Ok(Find {
        table: only[0],
        call,
        word: text.word,
    })
}

fn variable(name: &str, text: &VariableText, names: &Names) -> Result<Variable, String> {
    let (ty, read_by, written_by) = match text {
        VariableText::Constant(word) if word == "constant" => (None, Vec::new(), Vec::new()),
        VariableText::Constant(_) => return Err("it is \"constant\", or has a `type`".into()),
        VariableText::Shared {
            r#type,
            read_by,
            written_by,
        } => (
            Some(Parser::new(r#type, names).lone_type()?),
            names.functions(read_by)?,
            names.functions(written_by)?,
        ),
    };
    let number = match &ty {
        Some(Type::Number(it))
            if it.forced.is_none() && it.cleared == 0 && it.secrecy.is_none() =>
        {
            Some(it.clone())
        }
        Some(Type::Buffer(it))
            if matches!(it.count, Count::Terminated)
                && it.element_size() == 1
                && written_by.is_empty() =>
        {
            None
        }
        None => None,
        Some(_) => {
            return Err("a variable is a number, or a `str` that only the caller writes".into());
        }
    };
    Ok(Variable {
        name: name.into(),
        is_constant: ty.is_none(),
        number,
        read_by,
        written_by,
    })
}

impl Document {
    fn signature(&self, text: &str, is_callback: bool, names: &Names) -> Result<Signature, String> {
        let signature = Parser::signature(text, names)?;
        check_signature(&signature, is_callback)?;
        let needs_refusal = matches!(signature.venue, Venue::Refused { value: None, .. });
        if (signature.returns_status() || needs_refusal) && self.refusal.is_none() {
            let word = if needs_refusal { "refused" } else { "status" };
            return Err(format!("`{word}` needs a `refusal`"));
        }
        if signature.exposes_result() && !self.exposes() {
            return Err("`exposed` needs an `allocator` that is".into());
        }
        if signature.reserves()
            && self.level == Some(Level::HostileCaller)
            && signature.doubt.is_none()
        {
            return Err("a signature that has `reserved` bytes is `trusting`".into());
        }
        Ok(signature)
    }

    fn exposes(&self) -> bool {
        self.allocator.as_ref().is_some_and(|it| it.exposed)
    }

    fn body(&self, texts: &Texts, names: &Names) -> Result<Body, String> {
        Ok(Body::Signatures(match texts {
            Texts::Number(value) => vec![self.signature(&format!("() = {value}"), false, names)?],
            Texts::One(word) if word == "malloc" => return Ok(Body::Malloc),
            Texts::One(word) if word == "free" => return Ok(Body::Free),
            _ => texts.parse(|text| self.signature(text, false, names))?,
        }))
    }

    fn callback(&self, name: &str, text: &CallbackText, names: &Names) -> Result<Callback, String> {
        let (texts, may_call) = match text {
            CallbackText::Free(signature) => (signature, None),
            CallbackText::Limited {
                signature,
                may_call,
            }
            | CallbackText::LimitedIfHostile {
                signature,
                hostile_may_call: may_call,
            } => (signature, Some(may_call)),
        };
        Ok(Callback {
            name: name.into(),
            signatures: texts.parse(|text| self.signature(text, true, names))?,
            may_call: may_call.map(|all| names.functions(all)).transpose()?,
            limits_only_hostile: matches!(text, CallbackText::LimitedIfHostile { .. }),
        })
    }

    fn check_keys(&self) -> Result<Level> {
        let at = self.name.span().start;
        let is_plain = is_name(&self.name.get_ref().replace('-', "_"));
        require(is_plain, at, "a name has letters, digits, - and _")?;
        let level = self.level.ok_or(Fault(0, "missing field `level`".into()))?;
        require(self.functions.is_some(), 0, "missing field `functions`")?;
        let may_expose = self.sees == Some(Sees::Caller) && level == Level::StrayAccesses;
        let problem = "an `exposed` allocator needs `sees = \"caller\"`, and `stray-accesses`";
        require(may_expose || !self.exposes(), at, problem)?;
        if let Some(setup) = &self.setup {
            check_setup(setup.get_ref()).map_err(|problem| Fault(setup.span().start, problem))?;
        }
        for name in self.environment.iter().flatten() {
            require(
                is_name(name.get_ref()),
                name.span().start,
                "this is not a variable's name",
            )?;
        }
        self.structs.check(MAX_OF_A_SORT)?;
        self.variables.check(MAX_OF_A_SORT)?;
        self.handles.each(|_, kind| check_kind(kind))?;
        Ok(level)
    }

    fn names<'a>(&'a self, functions: &'a Section<Texts>) -> Result<Names<'a>> {
        let mut names = Names::default();
        functions.check(MAX_FUNCTIONS)?;
        (names.functions).extend(functions.0.iter().map(|it| &it.0.get_ref()[..]).zip(0..));
        names.declare_all(&self.handles, |kind| Reference::Handle(Handle::of(kind)))?;
        names.declare_all(&self.objects, |kind| Reference::Object {
            kind,
            action: Action::Uses,
        })?;
        names.declare_all(&self.callbacks, |index| Reference::Callback {
            index,
            is_nullable: false,
        })?;
        names.declare_all(&self.tables, |index| Reference::Table(vec![index]))?;
        for (name, texts) in &self.structs.0 {
            let definition =
                (texts.parse(|text| Parser::new(text, &names).record())).and_then(check_struct);
            let definition = Arc::new(definition.map_err(about(name))?);
            names.declare(name, Type::Struct(definition))?;
        }
        Ok(names)
    }

    pub fn resolve(mut self) -> Result<Manifest> {
        let level = self.check_keys()?;
        let texts = self.functions.take().unwrap_or_default();
        let names = self.names(&texts)?;
        self.tables.each(|_, table| check_table(table, &names))?;
        let mut kind = 0..;
        let objects = self.objects.each(|_, text| {
            let (record, _) = Parser::new(text, &names).record()?;
            check_object(&record, kind.next().unwrap_or(0)).map(|()| record)
        })?;
        let callbacks = self
            .callbacks
            .each(|name, text| self.callback(name, text, &names))?;
        let (optional, only_read) = (
            names.listed(&self.optional)?,
            names.listed(&self.only_read)?,
        );
        let functions = texts.each(|name, texts| {
            let is_among = |all: &[usize]| all.binary_search(&names.functions[name]).is_ok();
            let function = Function {
                name: name.into(),
                body: self.body(texts, &names)?,
                is_optional: is_among(&optional),
                only_reads: is_among(&only_read),
            };
            function.check_disposers(&callbacks).map(|()| function)
        })?;
        let finds = self.finds.each(|name, text| find(name, text, &names))?;
        let variables = self
            .variables
            .each(|name, text| variable(name, text, &names))?;
        let borrowed = names.borrowed.into_inner();
        let named = |(index, (name, kind)): (usize, (Name, Kind))| Kind {
            name: name.into_inner(),
            is_borrowed: borrowed.contains(&index),
            ..kind
        };
        Ok(Manifest {
            reserves: functions
                .iter()
                .flat_map(Function::signatures)
                .any(Signature::reserves),
            name: self.name.into_inner(),
            library: self.library,
            level,
            sees: self.sees.unwrap_or_default(),
            data: self.data.unwrap_or_default(),
            reads: self.reads.unwrap_or_default(),
            environment: (self.environment)
                .map(|all| all.into_iter().map(Spanned::into_inner).collect()),
            public: self.public,
            setup: self.setup.map(Spanned::into_inner).unwrap_or_default(),
            init: self.init,
            refusal: self.refusal.unwrap_or_default(),
            serial: self.serial.unwrap_or_default(),
            prefers_process: self.prefers_process.unwrap_or_default(),
            allocator: self.allocator,
            kinds: self.handles.0.into_iter().enumerate().map(named).collect(),
            tables: self.tables.0.into_iter().map(|it| it.1).collect(),
            objects,
            callbacks,
            finds,
            variables,
            functions,
        })
    }
}

impl Function {
    /// The domain calls such a callback itself, with the caller's pointer.
    fn check_disposers(&self, callbacks: &[Callback]) -> Result<(), String> {
        let takes_a_word = |it: &Signature| {
            matches!(&it.arguments.members[..], [only] if matches!(&only.ty, Type::Number(it) if it.size == 8))
                && it.result.is_none()
        };
        for member in self
            .signatures()
            .iter()
            .flat_map(|it| &it.arguments.members)
        {
            if let Type::Reference(Reference::Disposer { callback, .. }) = member.ty
                && !callbacks[callback].signatures.iter().all(takes_a_word)
            {
                return Err(format!(
                    "`{}`: its callback must be `(data: opaque)`",
                    member.name
                ));
            }
        }
        Ok(())
    }
}
