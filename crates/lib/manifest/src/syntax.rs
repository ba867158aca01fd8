//! Parses one signature or struct of a manifest, such as `(db: db, key: in u8[size], size: u64) -> status`, by
//! recursive descent. docs/lib/manifests.md lists the types. `resolve` calls it with the names that are declared so
//! far, and `flow` then checks that each type may stand where it does.

mod amounts;
mod references;

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use crate::tokens::{Result, Tokens};
use crate::types::*;

const MAX_MEMBERS: usize = 64;
const MAX_NESTING: usize = 8;
const MAX_STRUCT: usize = 1 << 16;
const MAX_REASON: usize = 400;
const KEYWORDS: [&str; 19] = [
    "in", "out", "inout", "str", "path", "lent", "kept", "latest", "given", "new", "frees",
    "changes", "shares", "within", "scratch", "then", "retained", "marks", "unmarked",
];

/// What a manifest has declared.
#[derive(Default)]
pub struct Names<'a> {
    pub types: HashMap<&'a str, Type>,
    pub functions: HashMap<&'a str, usize>,
    /// The kinds of handle that have stood after `borrowed`.
    pub borrowed: RefCell<HashSet<usize>>,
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

/// `word` is `str`, `str16`, `path`, `path16` or `tag`.
fn string(word: &str, start: Option<Start>) -> Type {
    let character = if word.ends_with("16") { "u16" } else { "u8" };
    Type::Buffer(Box::new(Buffer {
        sent: number_named(character).map(Type::Number),
        returned: None,
        count: Count::Terminated,
        is_nullable: false,
        is_path: word.starts_with("path"),
        is_retained: false,
        is_tag: word == "tag",
        start,
        is_needed: false,
        stream: None,
        alias: None,
    }))
}

/// Marks each member that gives the length of a loan among the members, or of the result.
fn mark_loan_lengths(members: &mut [(String, Type)], result: Option<&Type>, is_struct: bool) {
    let types = members.iter().map(|(_, ty)| ty).chain(result);
    let lengths = Vec::from_iter(
        types
            .filter_map(|ty| ty.loan_length().or_else(|| ty.outer_length()))
            .flat_map(Amount::members),
    );
    for index in lengths {
        let length = match &mut members[index].1 {
            Type::Buffer(buffer) => {
                buffer.is_needed = buffer.is_nullable && buffer.sent.is_none();
                buffer.returned.as_mut()
            }
            ty => is_struct.then_some(ty),
        };
        if let Some(Type::Number(number)) = length {
            number.measures_loan = true;
        }
    }
}

/// `refused`, then perhaps `with VALUE`, and then perhaps a colon and the reason.
fn refused(text: &str) -> Result<Venue> {
    let (start, reason) = text.split_once(':').unwrap_or((text, ""));
    let mut tokens = Tokens::new(start);
    tokens.expect("refused")?;
    let value = tokens.accept("with").then(|| tokens.number()).transpose()?;
    tokens.expect("")?;
    if reason.len() > MAX_REASON {
        return Err(format!("a reason has at most {MAX_REASON} bytes"));
    }
    Ok(Venue::Refused {
        reason: Vec::from_iter(reason.split_whitespace()).join(" "),
        value,
    })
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

    /// A callback's, or one variant of a function's.
    pub fn signature(text: &'a str, names: &'a Names<'a>) -> Result<Signature> {
        // A reason is free text, and its colon would pass for a member's.
        let refusal = (text.match_indices("refused"))
            .find(|(at, _)| {
                text[..*at]
                    .trim_end()
                    .chars()
                    .last()
                    .is_none_or(|it| it == ')')
            })
            .map(|(at, _)| text.split_at(at));
        let mut parser = Self::new(refusal.map_or(text, |it| it.0), names);
        let doubts = [("trusting", Doubt::Trusting), ("guessed", Doubt::Guessed)];
        let doubt = doubts.into_iter().find(|it| parser.tokens.accept(it.0));
        let venues = [("local", Venue::Local), ("mirrored", Venue::Mirrored)];
        let venue = venues.into_iter().find(|it| parser.tokens.accept(it.0));
        let mut venue = venue.map_or(Venue::Domain, |it| it.1);
        if let Some((_, rest)) = refusal {
            venue = refused(rest)?;
        }
        let mut arguments = match (&venue, parser.tokens.peek()) {
            (Venue::Local | Venue::Refused { .. }, "") => Vec::new(),
            _ => parser.members("(", ")")?,
        };
        if venue == Venue::Domain && parser.tokens.accept("=") {
            venue = Venue::Constant(parser.tokens.number()?);
        }
        let has_result =
            matches!(venue, Venue::Domain | Venue::Mirrored) && parser.tokens.accept("->");
        let result = has_result.then(|| parser.ty()).transpose()?;
        parser.tokens.expect("")?;
        mark_loan_lengths(&mut arguments, result.as_ref(), false);
        Ok(Signature {
            venue,
            doubt: doubt.map(|it| it.1),
            ..Signature::new(Record::new(arguments, 8), result)?
        })
    }

    /// Also returns whether it ends in `...`, and so is as long as its struct's longest variant.
    pub fn record(mut self) -> Result<(Record, bool)> {
        let mut members = self.members("{", "}")?;
        mark_loan_lengths(&mut members, None, true);
        let record = Record::new(members, 1);
        let is_short = self.tokens.accept("...");
        self.tokens.expect("")?;
        match record.size {
            1..=MAX_STRUCT => Ok((record, is_short)),
            _ => Err("a struct has 1 byte to 64 KiB".into()),
        }
    }

    pub fn lone_type(mut self) -> Result<Type> {
        let ty = self.ty()?;
        self.tokens.expect("").map(|()| ty)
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
        match self.names.types.get(word) {
            Some(Type::Reference(Reference::Handle(_))) => return self.handle(Action::Uses),
            Some(Type::Reference(Reference::Callback { .. })) => return self.callback(),
            Some(Type::Reference(Reference::Table(_))) => return self.tables(),
            // Only `KEYWORDS` are reserved, so a manifest's own type comes before any other word.
            Some(_) => return self.element(),
            None => {}
        }
        let start = self.tokens;
        match self.tokens.next() {
            "private" | "state" => Ok(Type::Number(Number {
                size: 8,
                secrecy: Some(match word {
                    "state" => Secrecy::State,
                    _ => Secrecy::Private,
                }),
                ..Number::default()
            })),
            "const" => match self.unqualified()? {
                Type::Number(number) => Ok(Type::Number(Number {
                    is_const: true,
                    ..number
                })),
                _ => Err("only a number is `const`".into()),
            },
            "path" | "path16" | "str16" | "tag" => Ok(string(word, None)),
            "in" | "out" | "inout" | "retained" => self.buffer(word),
            "lent" => self.loan(Life::Lent),
            "kept" => self.loan(Life::Kept),
            "latest" => self.loan(Life::Latest),
            "given" => self.loan(Life::Given),
            "reserved" => self.loan(Life::Reserved),
            "shares" => self.handle(Action::Shares),
            "changes" => self.handle(Action::Changes),
            "marks" => self.handle(Action::Marks),
            "unmarked" => self.handle(Action::ChangesUnmarked),
            "frees" => self.handle(Action::Frees { only_if_ok: false }),
            "new" | "own" => self.new_handle(word == "own"),
            "borrowed" => self.handle(Action::Borrows),
            "next" => self.handle(Action::Follows(0)),
            "holds" => self.handle(Action::Holds),
            "releases" => self.handle(Action::Releases),
            "stuns" => self.handle(Action::Stuns(0)),
            "moves" => self.handle(Action::Moves(0)),
            "within" => Ok(Type::Within(self.member()?)),
            "scratch" => Ok(Type::Reference(Reference::Scratch(self.bracketed()?))),
            "output" => Ok(Type::Reference(Reference::Output)),
            "then" => Err(format!("expected a type, not `{word}`")),
            _ => {
                self.tokens = start;
                self.element()
            }
        }
    }

    /// A type that takes no brackets of its own.
    /// Any `like` or `unlike` after a `str`, with its words.
    fn start(&mut self) -> Option<Start> {
        let is_excluded = self.tokens.peek() == "unlike";
        (self.tokens.accept("like") || self.tokens.accept("unlike")).then(|| {
            let mut next_word = || {
                let is_word = self
                    .tokens
                    .peek()
                    .starts_with(|c: char| c.is_ascii_alphanumeric());
                is_word.then(|| self.tokens.next().to_owned())
            };
            Start {
                words: std::iter::from_fn(&mut next_word).collect(),
                is_excluded,
            }
        })
    }

    fn element(&mut self) -> Result<Type> {
        if self.tokens.accept("(") {
            let ty = self.ty()?;
            return self.tokens.expect(")").map(|()| ty);
        }
        let name = self
            .tokens
            .name()
            .or_else(|_| self.tokens.wanted("a type"))?;
        let known = (name == "str").then(|| string(name, self.start()));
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
        if self.tokens.accept("without") {
            number.cleared = self.tokens.number()?;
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
        let stream = self
            .tokens
            .accept("as")
            .then(|| self.stream())
            .transpose()?;
        let alias = self.tokens.accept("for").then(|| self.kind()).transpose()?;
        Ok(Type::Buffer(Box::new(Buffer {
            stream,
            alias: alias.map(|kind| Reference::Handle(Handle::of(kind))),
            is_tag: false,
            start: None,
            is_needed: false,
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
            wakes: false,
        };
        Ok(Stream { handle, is_new })
    }
}
