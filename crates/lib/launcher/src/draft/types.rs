//! The handles, structs and callbacks of a draft, as `guess` comes to need them.

use std::collections::HashSet;

use louver_manifest::MAX_OF_A_SORT;
use roxmltree::Node;

use super::MARK;
use super::headers::{Declarations, Type};
use super::lengths::has_word;

pub type Result<T> = std::result::Result<T, String>;

pub const UNKNOWN: &str = "castxml does not describe its type";

/// Names, each with its definition.
#[derive(Default)]
pub struct Section(pub Vec<(String, String)>);

pub struct Types<'a> {
    pub declarations: &'a Declarations<'a>,
    /// The structs to which some function returns a pointer that is not `const`.
    returned: HashSet<&'a str>,
    /// Each with its `close`, if that is known.
    pub handles: Section,
    structs: Section,
    pub callbacks: Section,
}

impl Section {
    pub fn add(&mut self, name: &str, definition: String) -> Result<String> {
        match self.0.iter().find(|(known, _)| known == name) {
            Some((_, known)) if *known != definition && !definition.is_empty() => {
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
        let title = (!self.0.is_empty()).then(|| format!("\n[{title}]\n"));
        title.into_iter().chain(lines).collect()
    }
}

impl<'a> Types<'a> {
    pub fn new(declarations: &'a Declarations<'a>) -> Self {
        let result = |function| declarations.target(declarations.type_of(function, "returns")?);
        let results = declarations.functions().filter_map(result);
        Self {
            declarations,
            returned: (results
                .filter(|it| it.tag() == "Struct" && !it.is_const)
                .map(Type::name))
            .collect(),
            handles: Section::default(),
            structs: Section::default(),
            callbacks: Section::default(),
        }
    }

    pub fn text(&self) -> String {
        let handles = self.handles.0.iter().map(|(name, close)| match &close[..] {
            "" => format!("\n[handles.{name}]\n{MARK} Name its `close`, for a caller that ends without freeing it.\n"),
            _ => format!("\n[handles.{name}]\nclose = \"{close}\"\n"),
        });
        handles.collect::<String>()
            + &self.structs.text("structs")
            + &self.callbacks.text("callbacks")
    }

    pub fn note_close(&mut self, kind: &str, function: &str) {
        if let Some((_, close)) = self
            .handles
            .0
            .iter_mut()
            .find(|it| it.0 == kind && it.1.is_empty())
        {
            *close = function.into();
        }
    }

    /// Whether it points to a struct that the library makes, or whose members the headers keep to themselves.
    pub fn is_handle(&self, ty: Type<'a>) -> bool {
        let target = self
            .declarations
            .target(ty)
            .filter(|it| it.tag() == "Struct");
        target.is_some_and(|it| {
            it.node.has_attribute("incomplete") || self.returned.contains(it.name())
        })
    }

    pub fn handle(&mut self, ty: Type<'a>) -> Option<String> {
        let target = self
            .declarations
            .target(ty)
            .filter(|_| self.is_handle(ty))?;
        self.handles.add(target.name(), String::new()).ok()
    }

    fn fields(&self, ty: Type<'a>) -> Result<Vec<(&'a str, Type<'a>)>> {
        let field = |node: Node<'a, 'a>| {
            let inner = self.declarations.type_of(node, "type").ok_or(UNKNOWN)?;
            match node.has_attribute("bits") || ty.figure("align") < inner.figure("align") {
                true => Err(format!("struct {} is packed", ty.name())),
                false => Ok((node.attribute("name").unwrap_or_default(), inner)),
            }
        };
        self.declarations.fields(ty).map(field).collect()
    }

    /// Whether it is a struct of the caller's in which the library keeps one pointer of its own, as zlib's is.
    pub fn is_stream(&self, ty: Type<'a>) -> bool {
        let fields = self.fields(ty).unwrap_or_default();
        ty.tag() == "Struct" && fields.iter().filter(|it| self.is_handle(it.1)).count() == 1
    }

    /// The length of a member that points to bytes: one that stands beside it, and is named as a length.
    fn length_in(fields: &[(&'a str, Type<'a>)], pointer: usize) -> Option<&'a str> {
        let near = [pointer + 1, pointer.wrapping_sub(1)]
            .into_iter()
            .filter_map(|it| fields.get(it));
        let mut lengths =
            near.filter(|it| it.1.is_whole() && has_word(it.0, &["len", "size", "count", "avail"]));
        lengths.next().map(|it| it.0)
    }

    fn member(
        &mut self,
        owner: Type<'a>,
        fields: &[(&'a str, Type<'a>)],
        index: usize,
    ) -> Option<String> {
        let (name, ty) = fields[index];
        if let ("ArrayType", Some(last)) = (ty.tag(), ty.figure("max")) {
            return Some(format!(
                "{}[{}]",
                self.declarations.type_of(ty.node, "type")?.number()?,
                last + 1
            ));
        }
        let Some(target) = self.declarations.target(ty) else {
            return self.value(ty).ok();
        };
        let is_stream = self.is_stream(owner);
        Some(
            match Self::length_in(fields, index).filter(|_| target.is_bytes()) {
                Some(length) if has_word(name, &["out"]) => format!("out u8[{length}]?"),
                Some(length) => format!("in u8[{length}]{}", if is_stream { "?" } else { "" }),
                None if !is_stream => return None,
                None if self.is_handle(ty) => "state".into(),
                None if target.is("char") => "kept str".into(),
                None => "private".into(),
            },
        )
    }

    /// Whether a struct has a pointer, of which its declaration does not say enough.
    pub fn has_pointer(&self, ty: Type<'a>) -> bool {
        let is_or_has =
            |it: &(&str, Type<'a>)| it.1.tag() == "PointerType" || self.has_pointer(it.1);
        ty.tag() == "Struct" && self.fields(ty).unwrap_or_default().iter().any(is_or_has)
    }

    /// A number or a struct.
    pub fn value(&mut self, ty: Type<'a>) -> Result<String> {
        if ty.tag() != "Struct" {
            let problem = || match ty.tag() {
                "PointerType" => {
                    "it holds a pointer to a pointer, so say what that leads to, and who frees it"
                        .into()
                }
                _ => format!("no type of a manifest's is like its `{}`", ty.name()),
            };
            return ty.number().ok_or_else(problem);
        }
        let (fields, mut members) = (self.fields(ty)?, Vec::new());
        for (index, (name, _)) in fields.iter().enumerate() {
            let guess = self.member(ty, &fields, index);
            let guess = guess
                .ok_or_else(|| format!("describe `{name}` of struct {} in [structs]", ty.name()))?;
            members.push(format!("{name}: {guess}"));
        }
        self.structs
            .add(ty.name(), format!("{{ {} }}", members.join(", ")))
    }
}
