//! Reads a library's C headers for `louver lib manifest`. It runs `castxml` on them, and finds functions and their
//! types in the XML that this writes.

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

pub struct Declarations<'a> {
    by_id: HashMap<&'a str, Node<'a, 'a>>,
    functions: HashMap<&'a str, Node<'a, 'a>>,
}

pub fn describe(headers: &[PathBuf], compiler_options: &[String]) -> Result<String> {
    if headers.is_empty() {
        return Ok("<CastXML/>".into());
    }
    let mut castxml = Command::new("castxml");
    castxml
        .args(["--castxml-output=1", "-x", "c", "-o", "-"])
        .args(compiler_options);
    for header in headers {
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
