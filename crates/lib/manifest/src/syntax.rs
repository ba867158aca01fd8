//! Parses one signature or struct of a manifest, such as `(db: db, key: in u8[size], size: u64) -> status`, by
//! recursive descent. docs/lib/manifests.md lists the types. `document` calls it with the names that are declared so
//! far, and `flow` then checks that each type may stand where it does.

use std::collections::HashMap;

use crate::tokens::{Result, Tokens, is_name};
use crate::types::*;

const MAX_MEMBERS: usize = 64;
const MAX_NESTING: usize = 8;
const MAX_STRUCT: usize = 1 << 16;
const KEYWORDS: [&str; 19] = [
    "in", "out", "inout", "str", "path", "lent", "kept", "latest", "given", "new", "frees",
    "changes", "shares", "within", "scratch", "then", "retained", "marks", "unmarked",
];

/// What a manifest has declared.
#[derive(Default)]
pub struct Names<'a> {
    pub types: HashMap<&'a str, Type>,
    pub functions: HashMap<&'a str, usize>,
}

pub struct Parser<'a> {
    tokens: Tokens<'a>,
    names: &'a Names<'a>,
    labels: Vec<&'a str>,
    nesting: usize,
}

fn number_named(name: &str) -> Option<Number> {
    let (class, size) = match name {
        "i8" | "u8" => (&name[..1], 1),
        "i16" | "u16" => (&name[..1], 2),
        "i32" | "u32" | "f32" => (&name[..1], 4),
        "i64" | "u64" | "f64" => (&name[..1], 8),
        "opaque" | "exposed" => ("u", 8),
        "status" => ("i", 8),
        _ => return None,
    };
    Some(Number {
        size,
        is_signed: class == "i",
        is_float: class == "f",
        is_status: name == "status",
        is_exposed: name == "exposed",
        ..Number::default()
    })
}

pub fn is_reserved(name: &str) -> bool {
    KEYWORDS.contains(&name) || number_named(name).is_some()
}

fn string(is_path: bool) -> Type {
    Type::Buffer(Box::new(Buffer {
        sent: number_named("u8").map(Type::Number),
        returned: None,
        count: Count::Terminated,
        is_nullable: false,
        is_path,
        is_retained: false,
        stream: None,
    }))
}

/// Marks each member that gives the length of a loan among the members, or of the result.
fn mark_loan_lengths(members: &mut [(String, Type)], result: Option<&Type>, is_struct: bool) {
    let types = members.iter().map(|(_, ty)| ty).chain(result);
    let lengths = Vec::from_iter(types.filter_map(|ty| match ty.loan_length()? {
        Amount::Member(index) => Some(*index),
        _ => None,
    }));
    for index in lengths {
        let length = match &mut members[index].1 {
            Type::Buffer(buffer) => buffer.returned.as_mut(),
            ty => is_struct.then_some(ty),
        };
        if let Some(Type::Number(number)) = length {
            number.measures_loan = true;
        }
    }
}

impl<'a> Parser<'a> {
    pub fn new(text: &'a str, names: &'a Names<'a>) -> Self {
        let tokens = Tokens::new(text);
        Self {
            tokens,
            names,
            labels: tokens.labels(),
            nesting: 0,
        }
    }

    pub fn signature(mut self) -> Result<Signature> {
        let mut arguments = self.members("(", ")")?;
        let has_result = self.tokens.accept("->");
        let result = has_result.then(|| self.ty()).transpose()?;
        self.tokens.expect("")?;
        mark_loan_lengths(&mut arguments, result.as_ref(), false);
        Signature::new(Record::new(arguments, 8), result)
    }

    pub fn record(mut self) -> Result<Record> {
        let mut members = self.members("{", "}")?;
        mark_loan_lengths(&mut members, None, true);
        let record = Record::new(members, 1);
        self.tokens.expect("")?;
        match record.size {
            1..=MAX_STRUCT => Ok(record),
            _ => Err("a struct has 1 byte to 64 KiB".into()),
        }
    }

    fn members(&mut self, open: &str, close: &str) -> Result<Vec<(String, Type)>> {
        if self.labels.len() > MAX_MEMBERS {
            return Err(format!("it may have at most {MAX_MEMBERS} members"));
        }
        let mut members = Vec::new();
        self.tokens.expect(open)?;
        while !self.tokens.accept(close) {
            let name = self.tokens.name()?;
            self.tokens.expect(":")?;
            if self.labels[..members.len()].contains(&name) {
                return Err(format!("`{name}` is there twice"));
            }
            let ty = self
                .ty()
                .map_err(|problem| format!("`{name}`: {problem}"))?;
            members.push((name.to_owned(), ty));
            if self.tokens.peek() != close && !self.tokens.accept(",") {
                return self.tokens.wanted(&format!("`,` or `{close}`"));
            }
        }
        Ok(members)
    }

    fn ty(&mut self) -> Result<Type> {
        self.nesting += 1;
        if self.nesting > MAX_NESTING {
            return Err(format!("types nest at most {MAX_NESTING} deep"));
        }
        let mut ty = self.unqualified()?;
        self.nesting -= 1;
        if self.tokens.accept("?") {
            *match &mut ty {
                Type::Buffer(buffer) => &mut buffer.is_nullable,
                Type::Reference(
                    Reference::Handle(Handle { is_nullable, .. })
                    | Reference::Callback { is_nullable, .. },
                ) => is_nullable,
                _ => return Err("only a buffer, a handle or a callback takes `?`; what a library lends or gives may be null anyway".into()),
            } = true;
        }
        Ok(ty)
    }

    fn unqualified(&mut self) -> Result<Type> {
        let word = self.tokens.peek();
        if let Some(number) = number_named(word) {
            self.tokens.next();
            return self.number(number);
        }
        if self.handle_kind(word).is_some() {
            return self.handle(Action::Uses);
        }
        // These two are not reserved, so a manifest's own type of that name comes first.
        if matches!(word, "private" | "state") && !self.names.types.contains_key(word) {
            let is_state = self.tokens.next() == "state";
            return Ok(Type::Number(Number {
                size: 8,
                secrecy: Some(if is_state {
                    Secrecy::State
                } else {
                    Secrecy::Private
                }),
                ..Number::default()
            }));
        }
        if word == "str" || !KEYWORDS.contains(&word) {
            return self.element();
        }
        match self.tokens.next() {
            "path" => Ok(string(true)),
            "in" | "out" | "inout" | "retained" => self.buffer(word),
            "lent" => self.loan(Life::Lent),
            "kept" => self.loan(Life::Kept),
            "latest" => self.loan(Life::Latest),
            "given" => self.loan(Life::Given),
            "shares" => self.handle(Action::Shares),
            "changes" => self.handle(Action::Changes),
            "marks" => self.handle(Action::Marks),
            "unmarked" => self.handle(Action::ChangesUnmarked),
            "frees" => self.handle(Action::Frees { only_if_ok: false }),
            "new" => self.handle(Action::Makes { parents: vec![] }),
            "within" => Ok(Type::Within(self.member()?)),
            "scratch" => Ok(Type::Reference(Reference::Scratch(self.bracketed()?))),
            _ => Err(format!("expected a type, not `{word}`")),
        }
    }

    /// A type that takes no brackets of its own.
    fn element(&mut self) -> Result<Type> {
        if self.tokens.accept("(") {
            let ty = self.ty()?;
            return self.tokens.expect(")").map(|()| ty);
        }
        let name = self
            .tokens
            .name()
            .or_else(|_| self.tokens.wanted("a type"))?;
        let known = (name == "str").then(|| string(false));
        let known = known.or_else(|| number_named(name).map(Type::Number));
        match known.or_else(|| self.names.types.get(name).cloned()) {
            Some(ty) => Ok(ty),
            None if is_reserved(name) => Err(format!("put `{name} ...` in parentheses here")),
            None => Err(format!(
                "`{name}` is not a type that is declared so far; numbers are `i8` to `u64`, `f32` and `f64`"
            )),
        }
    }

    fn number(&mut self, mut number: Number) -> Result<Type> {
        if self.tokens.peek() == "[" {
            return match self.bracketed()? {
                Amount::Fixed(count @ 1..=65536) => Ok(Type::Array(number, count as usize)),
                _ => Err(
                    "an array in place has 1 to 65536 elements; a pointer takes `in` or `out`"
                        .into(),
                ),
            };
        }
        let mut separator = "=";
        while self.tokens.accept(separator) {
            let first = self.tokens.number()?;
            let is_range = self.tokens.accept("..");
            let last = if is_range {
                self.tokens.number()?
            } else {
                first
            };
            number.values.push(first..=last);
            separator = "|";
        }
        if self.tokens.accept("&") {
            number.mask = Some(self.tokens.number()?);
        }
        if self.tokens.accept(":=") {
            number.forced = Some(self.amount()?);
        }
        if number.is_float && !number.is_free() {
            return Err("only a whole number can be limited".into());
        }
        Ok(Type::Number(number))
    }

    fn buffer(&mut self, direction: &str) -> Result<Type> {
        let element = self.element()?;
        let count = match self.tokens.peek() {
            "[" => Count::Of(self.bracketed()?),
            _ => Count::One,
        };
        let mut returned = direction.ends_with("out").then(|| element.clone());
        if direction == "in" && self.tokens.accept("then") {
            let after = self.element()?;
            if after.size() != element.size() {
                return Err("the types around `then` differ in size".into());
            }
            returned = Some(after);
        }
        let stream = self.tokens.accept("as").then(|| self.stream());
        Ok(Type::Buffer(Box::new(Buffer {
            stream: stream.transpose()?,
            sent: (direction != "out").then_some(element),
            returned,
            count,
            is_nullable: false,
            is_path: false,
            is_retained: direction == "retained",
        })))
    }

    fn stream(&mut self) -> Result<Stream> {
        let is_new = self.tokens.accept("new");
        let handle = Handle {
            kinds: vec![self.kind()?],
            action: Action::Changes,
            is_nullable: true,
        };
        Ok(Stream { handle, is_new })
    }

    fn loan(&mut self, life: Life) -> Result<Type> {
        let length = match self.tokens.peek() {
            "str" | "u8" => (self.tokens.next() == "u8").then(|| self.bracketed()),
            _ => return self.tokens.wanted("`str` or `u8[LENGTH]`"),
        };
        let length = length.transpose()?;
        Ok(Type::Reference(Reference::Loan(Loan { life, length })))
    }

    fn handle_kind(&self, name: &str) -> Option<usize> {
        match self.names.types.get(name)? {
            Type::Reference(Reference::Handle(handle)) => Some(handle.kinds[0]),
            _ => None,
        }
    }

    fn kind(&mut self) -> Result<usize> {
        let name = self.tokens.name()?;
        (self.handle_kind(name)).ok_or_else(|| format!("there is no [handles.{name}]"))
    }

    fn alternatives(&mut self, each: impl Fn(&mut Self) -> Result<usize>) -> Result<Vec<usize>> {
        let mut all = vec![each(self)?];
        while self.tokens.accept("|") {
            all.push(each(self)?);
        }
        Ok(all)
    }

    fn handle(&mut self, mut action: Action) -> Result<Type> {
        let kinds = self.alternatives(Self::kind)?;
        match &mut action {
            Action::Makes { parents } if self.tokens.accept("of") => {
                *parents = self.alternatives(Self::member)?;
            }
            Action::Frees { only_if_ok } if self.tokens.accept("if") => {
                self.tokens.expect("ok")?;
                *only_if_ok = true;
            }
            _ => {}
        }
        Ok(Type::Reference(Reference::Handle(Handle {
            kinds,
            action,
            is_nullable: false,
        })))
    }

    fn member(&mut self) -> Result<usize> {
        let name = self.tokens.name()?;
        let index = self.labels.iter().position(|label| *label == name);
        index.ok_or_else(|| format!("nothing beside it is named `{name}`"))
    }

    fn bracketed(&mut self) -> Result<Amount> {
        self.tokens.expect("[")?;
        let amount = self.amount()?;
        self.tokens.expect("]").map(|()| amount)
    }

    fn amount(&mut self) -> Result<Amount> {
        let mut ahead = self.tokens;
        let name = ahead.next();
        if !is_name(name) {
            return self.tokens.number().map(Amount::Fixed);
        }
        if !ahead.accept("(") {
            return self.member().map(Amount::Member);
        }
        self.tokens = ahead;
        let function = self.names.functions.get(name);
        let function = *function.ok_or_else(|| format!("`{name}` is not in [functions]"))?;
        let mut arguments = vec![self.member()?];
        while arguments.len() < 6 && self.tokens.accept(",") {
            arguments.push(self.member()?);
        }
        self.tokens.expect(")")?;
        Ok(Amount::Call(function, arguments))
    }
}
