//! Makes a manifest's signature from a function's C declaration, its attributes, and the calls of it that were watched.
//! Where those do not settle something it guesses, and returns the question with the signature, as a *doubt*.

use louver_crossing::watching::{Argument, Call, Seen, Shape};
use roxmltree::Node;

use super::attributes::Said;
use super::headers::{Parameter, Type, is_variadic};
use super::lengths::{self, Extents, has_word};
use super::types::{Result, Types, UNKNOWN};

/// What is known of a function beside its types.
#[derive(Clone, Copy, Default)]
pub struct Evidence<'e> {
    pub said: &'e [Said],
    pub calls: &'e [Call],
}

struct Guesser<'g, 'a> {
    types: &'g mut Types<'a>,
    name: &'a str,
    parameters: &'g [Parameter<'a>],
    evidence: Evidence<'g>,
    is_callback: bool,
    /// The parameters that have been taken for a length, which cannot then be null.
    lengths: Vec<usize>,
    doubts: Vec<String>,
}

/// A function's signature, and the doubts about it.
pub fn function<'a>(
    types: &mut Types<'a>,
    node: Node<'a, 'a>,
    evidence: Evidence,
) -> Result<(String, Vec<String>)> {
    if is_variadic(node) {
        return Err("it is variadic, so list the arguments of each form that callers use, or make it `local`".into());
    }
    let parameters = types.declarations.parameters(node).ok_or(UNKNOWN)?;
    let result = types.declarations.type_of(node, "returns").ok_or(UNKNOWN)?;
    let mut guesser = Guesser {
        types,
        name: node.attribute("name").unwrap_or_default(),
        parameters: &parameters,
        evidence,
        is_callback: node.has_tag_name("FunctionType"),
        lengths: Vec::new(),
        doubts: Vec::new(),
    };
    let mut arguments = Vec::new();
    for (index, Parameter { name, .. }) in parameters.iter().enumerate() {
        let ty = guesser
            .argument(index)
            .map_err(|why| format!("`{name}`: {why}"))?;
        arguments.push(format!("{name}: {ty}"));
    }
    let result = match result.is("void") {
        true => String::new(),
        false => format!(" -> {}", guesser.result(result)?),
    };
    Ok((
        format!("({}){result}", arguments.join(", ")),
        guesser.doubts,
    ))
}

/// How the watcher is to take a function's words, if it has nothing else.
pub fn shape<'a>(types: &Types<'a>, node: Node<'a, 'a>) -> Option<Shape> {
    let declarations = types.declarations;
    let argument = |Parameter { ty, .. }| {
        Some(match declarations.target(ty) {
            None => Argument::Number(ty.size().filter(|_| ty.is_whole())? as u8),
            Some(_) if types.is_handle(ty) => Argument::Handle,
            Some(target) if types.is_handle(target) => Argument::NewHandle,
            Some(target) if target.is("char") && target.is_const => Argument::Text,
            Some(target) if target.is_bytes() => Argument::Bytes,
            Some(target) if target.number().is_some() => Argument::Numbers(target.size()? as u8),
            Some(_) => Argument::Other,
        })
    };
    let (result, parameters) = (
        declarations.type_of(node, "returns")?,
        declarations.parameters(node)?,
    );
    let is_word = result.is("void") || result.is_whole() || result.tag() == "PointerType";
    (is_word && !is_variadic(node) && parameters.len() <= 64).then_some(Shape {
        arguments: parameters
            .into_iter()
            .map(argument)
            .collect::<Option<_>>()?,
        returns_handle: types.is_handle(result),
    })
}

impl<'g, 'a> Guesser<'g, 'a> {
    fn doubt(&mut self, index: Option<usize>, question: &str) {
        let name = index.map_or("the result", |it| &self.parameters[it].name);
        let whose = if self.is_callback {
            "a callback's "
        } else {
            ""
        };
        self.doubts.push(format!("{whose}{name}: {question}"));
    }

    fn seen(&self, index: usize) -> impl Iterator<Item = &'g Seen> + Clone + use<'g> {
        self.evidence
            .calls
            .iter()
            .map(move |call| &call.arguments[index])
    }

    fn said(&self, index: usize) -> Said {
        self.evidence.said.get(index).copied().unwrap_or_default()
    }

    /// `?`, or nothing. A pointer that was never null while it was watched is refused if it is, which harms no library.
    fn nullness(&mut self, index: usize) -> &'static str {
        let was_null = self.seen(index).any(|it| it.is_null);
        let is_nullable = match self.said(index).is_nullable {
            _ if self.lengths.contains(&index) => false,
            Some(is_nullable) => is_nullable || was_null,
            None if !self.evidence.calls.is_empty() => was_null,
            None => {
                self.doubt(Some(index), "may it be null?");
                true
            }
        };
        if is_nullable { "?" } else { "" }
    }

    /// `known` has, for each handle that it was seen to give, whether the caller had that already.
    fn given_handle(&mut self, index: Option<usize>, kind: &str, known: Vec<bool>) -> String {
        let parent = self
            .parameters
            .iter()
            .find(|it| self.types.is_handle(it.ty));
        if !known.is_empty() && !known.contains(&false) {
            return kind.into();
        }
        if known.is_empty() {
            self.doubt(index, "is it new, or one that the caller has?");
        }
        if let Some(parent) = parent {
            self.doubt(
                index,
                &format!("does it point to `{0}`, and so need `of {0}`?", parent.name),
            );
        }
        format!(
            "{} {kind}",
            if known.contains(&true) { "own" } else { "new" }
        )
    }

    fn result(&mut self, ty: Type<'a>) -> Result<String> {
        let Some(target) = self.types.declarations.target(ty) else {
            return self.types.value(ty);
        };
        if let Some(kind) = self.types.handle(ty) {
            let known = self
                .evidence
                .calls
                .iter()
                .filter_map(|it| it.is_result_known);
            return Ok(self.given_handle(None, &kind, known.collect()));
        }
        if target.is("void") {
            self.doubt(None, "is it only handed back, and never followed?");
            return Ok("opaque".into());
        }
        match target.is_const {
            true if target.is("char") => Ok("kept str".into()),
            true if target.tag() == "Struct" && !self.types.has_pointer(target) => {
                Ok(format!("kept {}", self.types.value(target)?))
            }
            false if target.is("char") => {
                self.doubt(
                    None,
                    "does the caller free it by `free`? If not, it is `kept`",
                );
                Ok("given str".into())
            }
            _ => Err("say how long its result is, and who frees it".into()),
        }
    }

    fn handle(&mut self, index: usize, kind: &str) -> String {
        let used = self.seen(index).filter(|it| !it.is_null);
        let (count, freed) = (used.clone().count(), used.filter(|it| it.is_freed).count());
        let is_named_so = has_word(
            self.name,
            &["free", "close", "destroy", "delete", "release"],
        ) && index == 0;
        let frees = freed > 0 || (is_named_so && self.parameters.len() == 1);
        if !self.is_callback && (count == 0 || (frees || is_named_so) && freed < count) {
            self.doubt(Some(index), "does the call free it?");
        }
        if frees && self.parameters.len() == 1 {
            self.types.note_close(kind, self.name);
        }
        format!(
            "{}{kind}{}",
            if frees { "frees " } else { "" },
            self.nullness(index)
        )
    }

    fn callback(&mut self, index: usize, target: Type<'a>) -> Result<String> {
        let (signature, doubts) = function(self.types, target.node, Evidence::default())?;
        let all = &mut self.types.callbacks;
        let place = all.0.iter().position(|(_, known)| *known == signature);
        let name = all.add(
            &format!("callback{}", place.unwrap_or(all.0.len()) + 1),
            signature,
        )?;
        self.doubts.extend(doubts);
        self.doubt(
            Some(index),
            "what may it call, in the middle of the library's work?",
        );
        Ok(name + self.nullness(index))
    }

    /// In brackets, or nothing for one element. None if nothing tells.
    fn length(&mut self, index: usize, target: Type<'a>) -> Option<String> {
        let (all, size) = (self.parameters, target.size().unwrap_or(1));
        let named = |index: usize| Some(format!("[{}]", all[index].name));
        if let Some(length) = self.said(index).access.and_then(|it| it.length) {
            return named(length);
        }
        if let Some(count) = all[index].count {
            return Some(format!("[{count}]"));
        }
        let extents = Extents::new(self.evidence.calls, all, index, size);
        let neighbour = lengths::beside(self.types.declarations, all, index).filter(|it| {
            extents.are_within(it.index)
                && (all[it.index].ty.is_whole() || self.seen(it.index).all(|it| !it.is_null))
        });
        let is_many = target.is_bytes() || target.is_const || extents.most() > Some(1);
        let fit = extents.fit().filter(|it| it.0 != "1" || target.is_bytes());
        match (neighbour.filter(|_| is_many), fit) {
            (Some(it), _) if it.is_plain => named(it.index),
            (_, Some((length, true))) => Some(format!("[{length}]")),
            (Some(it), _) => {
                self.doubt(Some(index), "is that its length?");
                named(it.index)
            }
            (None, Some((length, false))) => {
                self.doubt(
                    Some(index),
                    "is its length always that, whatever the other arguments are?",
                );
                Some(format!("[{length}]"))
            }
            (None, None) if target.is_bytes() => None,
            (None, None) => {
                if extents.most() != Some(1)
                    && target.tag() != "Struct"
                    && self.said(index).access.is_none()
                {
                    self.doubt(Some(index), "is it one, or an array?");
                }
                Some(String::new())
            }
        }
    }

    /// A `const char *` is a string, unless it has a length or was seen to be read past its NUL.
    fn text(&mut self, index: usize) -> Option<String> {
        let has_length = self
            .said(index)
            .access
            .is_some_and(|it| it.length.is_some())
            || lengths::beside(self.types.declarations, self.parameters, index)
                .is_some_and(|it| it.is_plain)
            || self
                .seen(index)
                .any(|it| it.extent > it.number && it.number.is_some());
        let neighbour = lengths::beside(self.types.declarations, self.parameters, index);
        if !has_length && neighbour.is_some() && !self.seen(index).any(|it| it.extent.is_some()) {
            self.doubt(
                Some(index),
                "does it end at a NUL, or is the next argument its length?",
            );
        }
        let count = self.parameters[index].count;
        let mut extents = self.seen(index).filter_map(|it| it.extent).peekable();
        if count.is_some() && extents.peek().is_none() {
            self.doubt(Some(index), "does it end at a NUL, or fill its array?");
        }
        let has_length = has_length || (count.is_some() && extents.max() == count);
        let is_path = self.seen(index).any(|it| it.is_path)
            || has_word(&self.parameters[index].name, &["path", "file"]);
        let was_null = self.seen(index).all(|it| it.is_null);
        if was_null && !(is_path || has_length || self.is_callback) {
            self.doubt(Some(index), "is it a file's name, and so a `path`?");
        }
        let word = if is_path && !self.is_callback {
            "path"
        } else {
            "str"
        };
        (!has_length).then(|| format!("{word}{}", self.nullness(index)))
    }

    fn stream(&mut self, index: usize, target: Type<'a>) -> Result<String> {
        let (name, is_new) = (self.types.value(target)?, has_word(self.name, &["init"]));
        let kind = self
            .types
            .handles
            .add(&format!("{name}_state"), String::new())?;
        self.doubt(
            Some(index),
            "does the call follow this stream's pointers, and does it start it?",
        );
        Ok(format!(
            "inout {name} as {}{kind}",
            if is_new { "new " } else { "" }
        ))
    }

    fn argument(&mut self, index: usize) -> Result<String> {
        let ty = self.parameters[index].ty;
        let Some(target) = self.types.declarations.target(ty) else {
            let names = [self.name, &self.parameters[index].name];
            if names
                .iter()
                .any(|it| has_word(it, &["fd", "fildes", "descriptor"]))
            {
                self.doubt(
                    Some(index),
                    "is it a descriptor, which the library would not have?",
                );
            }
            return self.types.value(ty);
        };
        if let Some(kind) = self.types.handle(ty) {
            return Ok(self.handle(index, &kind));
        }
        if let Some(kind) = self.types.handle(target) {
            let known = self.seen(index).filter_map(|it| it.is_known).collect();
            return Ok(format!(
                "out ({}){}",
                self.given_handle(Some(index), &kind, known),
                self.nullness(index)
            ));
        }
        if target.tag() == "FunctionType" {
            return self.callback(index, target);
        }
        if (self.types.declarations.target(target)).is_some_and(|it| it.is("char") && !it.is_const)
            && !self.is_callback
        {
            self.doubt(
                Some(index),
                "does it get a string that the caller frees by `free`?",
            );
            return Ok(format!("out (given str){}", self.nullness(index)));
        }
        if self.types.is_stream(target) {
            return self.stream(index, target);
        }
        if let Some(text) = (target.is("char") && target.is_const)
            .then(|| self.text(index))
            .flatten()
        {
            return Ok(text);
        }
        let Some(length) = self.length(index, target) else {
            if !self.evidence.calls.is_empty() && self.seen(index).all(|it| it.is_null) {
                return Ok("opaque = 0".into());
            }
            self.doubt(Some(index), "is it only handed back, and never followed?");
            return target
                .is("void")
                .then(|| "opaque".into())
                .ok_or_else(|| "say how long it is".into());
        };
        if self.types.has_pointer(target) {
            self.doubt(
                Some(index),
                "does the library only read what this struct points to?",
            );
        }
        let element = if target.is_bytes() {
            "u8".into()
        } else {
            self.types.value(target)?
        };
        let usual = if target.is_const { "in" } else { "inout" };
        let direction = self.said(index).access.map_or(usual, |it| it.direction);
        // One that has a length may be null while that is 0.
        let null = match self
            .parameters
            .iter()
            .position(|it| length == format!("[{}]", it.name))
        {
            Some(count) => {
                self.lengths.push(count);
                let mut calls = self.seen(index).zip(self.seen(count));
                if calls.any(|(it, count)| it.is_null && count.number != Some(0)) {
                    "?"
                } else {
                    ""
                }
            }
            None => self.nullness(index),
        };
        Ok(format!("{direction} {element}{length}{null}"))
    }
}
