//! Reads a library's C headers for `louver lib manifest`. It runs `castxml` on them, and finds functions and their
//! types in the XML that this writes. `attributes` has what that leaves out.

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use roxmltree::{Document, Node};

use crate::error::{Doing, refuse};
use crate::{Result, locate};

#[derive(Clone, Copy)]
pub struct Type<'a> {
    /// Behind all typedefs and qualifiers.
    pub node: Node<'a, 'a>,
    pub is_const: bool,
    /// The innermost typedef.
    alias: Option<&'a str>,
}

pub struct Parameter<'a> {
    pub name: String,
    pub ty: Type<'a>,
    /// If it is declared as an array of so many.
    pub count: Option<u64>,
}

pub fn is_variadic(function: Node) -> bool {
    function
        .children()
        .any(|node| node.has_tag_name("Ellipsis"))
}

pub struct Declarations<'a> {
    by_id: HashMap<&'a str, Node<'a, 'a>>,
    functions: HashMap<&'a str, Node<'a, 'a>>,
}

pub struct Headers {
    pub files: Vec<PathBuf>,
    /// For the compiler.
    pub options: Vec<String>,
}

impl Headers {
    /// Headers that are another library's would otherwise pass for agreeing with it.
    pub fn check_declares(&self, is_any_declared: bool) -> Result<()> {
        if !is_any_declared && !self.files.is_empty() {
            refuse!("{:?} declare none of the library's functions", self.files);
        }
        Ok(())
    }

    fn compile(&self, how: &[&str]) -> Result<String> {
        let mut castxml = Command::new("castxml");
        castxml
            .args(how)
            .args(["-x", "c", "-o", "-"])
            .args(&self.options);
        for header in &self.files {
            let path = locate::open(header).and_then(|_| header.canonicalize());
            castxml
                .arg("-include")
                .arg(path.doing(format_args!("read {header:?}"))?);
        }
        let output = castxml.arg("/dev/null").stderr(Stdio::inherit()).output();
        let output = output.doing("run castxml, which Debian's package of that name has")?;
        if !output.status.success() {
            refuse!("castxml cannot compile the headers; give what they need with -I and -D");
        }
        Ok(String::from_utf8_lossy(&output.stdout).into())
    }

    pub(super) fn xml(&self) -> Result<String> {
        match self.files.is_empty() {
            true => Ok("<CastXML/>".into()),
            false => self.compile(&["--castxml-output=1", "-w"]),
        }
    }

    /// Their text as a recent GCC would see it, which is the compiler that headers give attributes to.
    pub(super) fn preprocessed(&self) -> Result<String> {
        match self.files.is_empty() {
            true => Ok(String::new()),
            false => self.compile(&[
                "-E",
                "-P",
                "-w",
                "-fgnuc-version=12",
                "-D__has_attribute(name)=1",
            ]),
        }
    }
}

pub fn parse(xml: &str) -> Result<Document<'_>> {
    Document::parse(xml).or_else(|error| refuse!("castxml's output is not XML: {error}"))
}

impl<'a> Declarations<'a> {
    pub fn new(document: &'a Document<'a>) -> Self {
        let all = || document.root_element().children();
        let by = |key| move |node: Node<'a, 'a>| Some((node.attribute(key)?, node));
        Self {
            by_id: all().filter_map(by("id")).collect(),
            functions: all()
                .filter(|node| node.has_tag_name("Function"))
                .filter_map(by("name"))
                .collect(),
        }
    }

    pub fn function(&self, name: &str) -> Option<Node<'a, 'a>> {
        self.functions.get(name).copied()
    }

    pub fn functions(&self) -> impl Iterator<Item = Node<'a, 'a>> {
        self.functions.values().copied()
    }

    /// What a pointer points to.
    pub fn target(&self, ty: Type<'a>) -> Option<Type<'a>> {
        (ty.tag() == "PointerType").then(|| self.type_of(ty.node, "type"))?
    }

    /// Those of a function, or of a pointer's target that is one.
    pub fn parameters(&self, function: Node<'a, 'a>) -> Option<Vec<Parameter<'a>>> {
        let nodes = function
            .children()
            .filter(|node| node.has_tag_name("Argument"));
        let parameter = |(node, number): (Node<'a, 'a>, usize)| {
            let array = self
                .type_of(node, "original_type")
                .filter(|it| it.tag() == "ArrayType");
            Some(Parameter {
                name: node
                    .attribute("name")
                    .map_or(format!("argument{number}"), str::to_owned),
                ty: self.type_of(node, "type")?,
                count: array.and_then(|it| it.figure("max")).map(|last| last + 1),
            })
        };
        nodes.zip(1..).map(parameter).collect()
    }

    /// The type that an attribute of the node refers to.
    pub fn type_of(&self, node: Node<'a, 'a>, attribute: &str) -> Option<Type<'a>> {
        let mut ty = Type {
            node: *self.by_id.get(node.attribute(attribute)?)?,
            is_const: false,
            alias: None,
        };
        while matches!(ty.tag(), "Typedef" | "CvQualifiedType" | "ElaboratedType") {
            ty.is_const |= ty.node.has_attribute("const");
            ty.alias = ty.node.attribute("name").or(ty.alias);
            ty.node = *self.by_id.get(ty.node.attribute("type")?)?;
        }
        Some(ty)
    }

    pub fn fields(&self, ty: Type<'a>) -> impl Iterator<Item = Node<'a, 'a>> {
        let members = ty.node.attribute("members").unwrap_or_default().split(' ');
        (members.filter_map(|id| self.by_id.get(id).copied()))
            .filter(|node| node.has_tag_name("Field"))
    }
}

impl<'a> Type<'a> {
    pub fn tag(self) -> &'a str {
        self.node.tag_name().name()
    }

    pub fn name(self) -> &'a str {
        (self
            .node
            .attribute("name")
            .filter(|name| !name.is_empty())
            .or(self.alias))
        .unwrap_or("unnamed")
    }

    pub fn figure(self, attribute: &str) -> Option<u64> {
        self.node.attribute(attribute)?.parse().ok()
    }

    /// In bytes. None for `void` and for a struct whose members are hidden.
    pub fn size(self) -> Option<u64> {
        self.figure("size")
            .filter(|bits| *bits > 0)
            .map(|bits| bits / 8)
    }

    pub fn is_whole(self) -> bool {
        self.number().is_some_and(|it| !it.starts_with('f'))
    }

    pub fn is_bytes(self) -> bool {
        self.is("void") || self.is("char") || self.is("unsigned char")
    }

    pub fn is(self, fundamental: &str) -> bool {
        self.tag() == "FundamentalType" && self.name() == fundamental
    }

    /// As a manifest calls it.
    pub fn number(self) -> Option<String> {
        let bits = self
            .node
            .attribute("size")
            .filter(|bits| ["8", "16", "32", "64"].contains(bits))?;
        let class = match (self.tag(), self.name()) {
            ("Enumeration", _) => 'i',
            ("FundamentalType", "float" | "double") => 'f',
            ("FundamentalType", name) if name.contains("unsigned") || name == "_Bool" => 'u',
            ("FundamentalType", name) if name.contains("int") || name.contains("char") => 'i',
            _ => return None,
        };
        Some(format!("{class}{bits}"))
    }
}
