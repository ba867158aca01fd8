//! Guesses a manifest's signature from a function's C declaration, for `louver lib manifest`. It collects the handles,
//! structs and callbacks that the signatures need, and with each signature returns its *doubts*: the guesses that the
//! manifest's author must check.

use roxmltree::Node;

use super::MARK;
use super::headers::{Declarations, Type};

type Result<T> = std::result::Result<T, String>;

const UNKNOWN: &str = "castxml does not describe its type";
use louver_manifest::MAX_OF_A_SORT;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Argument,
    Result,
    /// What the library passes to a callback.
    Passed,
}

/// Names, each with its definition.
#[derive(Default)]
struct Section(Vec<(String, String)>);

pub struct Guesser<'a> {
    declarations: &'a Declarations<'a>,
    handles: Section,
    structs: Section,
    callbacks: Section,
    doubts: Vec<String>,
}

impl Section {
    fn add(&mut self, name: &str, definition: String) -> Result<String> {
        match self.0.iter().find(|(known, _)| known == name) {
            Some((_, known)) if *known != definition => {
                return Err(format!("two types are named {name}"));
            }
            None if self.0.len() == MAX_OF_A_SORT => {
                return Err("the manifest has no room for its types".into());
            }
            None => self.0.push((name.into(), definition)),
            Some(_) => {}
        }
        Ok(name.into())
    }

    fn text(&self, title: &str) -> String {
        let lines = self
            .0
            .iter()
            .map(|(name, text)| format!("{name} = \"{text}\"\n"));
        lines.fold(format!("\n[{title}]\n"), |all, line| all + &line)
    }
}

fn has_word(name: &str, words: &[&str]) -> bool {
    words.iter().any(|word| name.to_lowercase().contains(word))
}

impl<'a> Guesser<'a> {
    pub fn new(declarations: &'a Declarations<'a>) -> Self {
        Self {
            declarations,
            handles: Section::default(),
            structs: Section::default(),
            callbacks: Section::default(),
            doubts: Vec::new(),
        }
    }

    pub fn sections(&self) -> String {
        let advice = format!("{MARK} Name its `close`, for a caller that ends without freeing it.");
        let handles = self
            .handles
            .0
            .iter()
            .map(|(name, _)| format!("\n[handles.{name}]\n{advice}\n"));
        handles.collect::<String>()
            + &self.structs.text("structs")
            + &self.callbacks.text("callbacks")
    }

    /// A function's signature, and the doubts about it.
    pub fn function(&mut self, function: Node<'a, 'a>) -> Result<(String, Vec<String>)> {
        self.doubts.clear();
        let signature = self.signature(function, Role::Argument)?;
        Ok((signature, std::mem::take(&mut self.doubts)))
    }

    fn type_of(&self, node: Node<'a, 'a>, attribute: &str) -> Result<Type<'a>> {
        self.declarations
            .type_of(node, attribute)
            .ok_or_else(|| UNKNOWN.into())
    }

    fn signature(&mut self, function: Node<'a, 'a>, role: Role) -> Result<String> {
        if function
            .children()
            .any(|node| node.has_tag_name("Ellipsis"))
        {
            return Err(
                "it is variadic, so list the arguments of each form that callers use".into(),
            );
        }
        let declared = function
            .children()
            .filter(|node| node.has_tag_name("Argument"))
            .zip(1..);
        let declared = declared.map(|(node, number)| {
            let name = node
                .attribute("name")
                .map_or(format!("argument{number}"), str::to_owned);
            Ok((name, self.type_of(node, "type")?))
        });
        let declared = declared.collect::<Result<Vec<_>>>()?;
        let frees = has_word(
            function.attribute("name").unwrap_or_default(),
            &["free", "close", "destroy"],
        );
        let mut arguments = Vec::new();
        for (index, (name, ty)) in declared.iter().enumerate() {
            let length = declared.get(index + 1).filter(|(name, ty)| {
                let is_whole = ty.number().is_some_and(|number| !number.starts_with('f'));
                is_whole && (name == "n" || has_word(name, &["len", "size", "count", "bytes"]))
            });
            let guess = self.guess(
                name,
                *ty,
                role,
                length.map(|(name, _)| &name[..]),
                frees && declared.len() == 1,
            );
            arguments.push(format!(
                "{name}: {}",
                guess.map_err(|why| format!("`{name}`: {why}"))?
            ));
        }
        let result = match self.type_of(function, "returns")? {
            ty if ty.is("void") => String::new(),
            ty => format!(
                " -> {}",
                self.guess("the result", ty, Role::Result, None, false)?
            ),
        };
        Ok(format!("({}){result}", arguments.join(", ")))
    }

    /// A number, or a struct of nothing else.
    fn value(&mut self, ty: Type<'a>) -> Result<String> {
        if ty.tag() != "Struct" {
            return ty.number().ok_or_else(|| {
                format!(
                    "Louver cannot guess how to copy a {} ({})",
                    ty.tag(),
                    ty.name()
                )
            });
        }
        let (mut members, declarations) = (Vec::new(), self.declarations);
        for field in declarations.fields(ty) {
            let (name, inner) = (
                field.attribute("name").unwrap_or_default(),
                self.type_of(field, "type")?,
            );
            let bits = |node: Node, key| {
                node.attribute(key)
                    .and_then(|text| text.parse::<u64>().ok())
            };
            if field.has_attribute("bits") || bits(ty.node, "align") < bits(inner.node, "align") {
                return Err(format!("struct {} is packed", ty.name()));
            }
            let guess = match (inner.tag(), bits(inner.node, "max")) {
                ("ArrayType", Some(last)) => (self.type_of(inner.node, "type")?.number())
                    .map(|it| format!("{it}[{}]", last + 1)),
                _ => self.value(inner).ok(),
            };
            let guess = guess
                .ok_or_else(|| format!("describe `{name}` of struct {} in [structs]", ty.name()))?;
            members.push(format!("{name}: {guess}"));
        }
        self.structs
            .add(ty.name(), format!("{{ {} }}", members.join(", ")))
    }

    /// The kind of handle, if it points to a struct whose members the headers keep to themselves.
    fn handle(&mut self, ty: Type<'a>) -> Option<String> {
        let target = self
            .type_of(ty.node, "type")
            .ok()
            .filter(|_| ty.tag() == "PointerType")?;
        let is_handle = target.tag() == "Struct" && target.node.has_attribute("incomplete");
        is_handle.then(|| self.handles.add(target.name(), String::new()).ok())?
    }

    fn guess(
        &mut self,
        name: &str,
        ty: Type<'a>,
        role: Role,
        length: Option<&str>,
        frees: bool,
    ) -> Result<String> {
        if ty.tag() != "PointerType" {
            return self.value(ty);
        }
        let target = self.type_of(ty.node, "type")?;
        let direction = if target.is_const { "in" } else { "inout" };
        let is_bytes = target.is("void") || target.is("char") || target.is("unsigned char");
        let (guess, doubt) = match (self.handle(ty), role, length) {
            (Some(kind), Role::Result, _) => (
                format!("new {kind}"),
                "is it new, or one that the caller has?",
            ),
            (Some(kind), Role::Argument, _) if frees => {
                (format!("frees {kind}"), "does the call free it?")
            }
            (Some(kind), ..) => (kind, "may it be null, and does the call change or free it?"),
            (_, Role::Result, _) if target.is("char") && target.is_const => {
                ("kept str".into(), "how long does it last?")
            }
            (_, _, Some(length)) if is_bytes => {
                (format!("{direction} u8[{length}]"), "is that its length?")
            }
            _ if target.is("void") => (
                "opaque".into(),
                "is it only handed back, and never followed?",
            ),
            (_, Role::Result, _) => {
                return Err("say how long its result is, and who frees it".into());
            }
            _ if target.is("char") && target.is_const => {
                ("str".into(), "may it be null, and is it a `path`?")
            }
            _ if is_bytes => return Err("say how long it is".into()),
            (_, Role::Argument, _) if target.tag() == "FunctionType" => {
                let signature = self.signature(target.node, Role::Passed)?;
                let known = self
                    .callbacks
                    .0
                    .iter()
                    .position(|(_, known)| *known == signature);
                let name = format!("callback{}", known.unwrap_or(self.callbacks.0.len()) + 1);
                (self.callbacks.add(&name, signature)?, "may it be null?")
            }
            _ => match (self.handle(target), length) {
                (Some(kind), _) => (
                    format!("out (new {kind})"),
                    "is it new, and does it need its parent?",
                ),
                (_, Some(length)) => (
                    format!("{direction} {}[{length}]", self.value(target)?),
                    "is that its length?",
                ),
                _ => (
                    format!("{direction} {}", self.value(target)?),
                    "is it one, and may it be null?",
                ),
            },
        };
        let whose = if role == Role::Passed {
            "a callback's "
        } else {
            ""
        };
        self.doubts.push(format!("{whose}{name}: {doubt}"));
        Ok(guess)
    }
}
