//! `louver lib manifest --check`: compares a manifest with the installed library's exports and with its headers, so that
//! an upgrade which adds or changes a function shows before a program meets it. A header does not say how a pointer is
//! used, so this compares only what it does say: how many arguments there are, and how large each thing is.

use std::collections::HashSet;
use std::path::Path;

use louver_elf::Elf;
use louver_manifest::{Amount, Buffer, Count, Doubt, Manifest, Reference, Signature, Type};
use roxmltree::Node;
use serde::Serialize;

use super::headers::{self, Declarations, Headers, is_variadic};
use crate::{Error, Result, exports, locate, stub};

#[derive(Serialize)]
pub struct Comparison {
    pub library: String,
    /// How many the manifest has, how many of those a header declares, and how many are `guessed`.
    pub functions: usize,
    pub compared: usize,
    pub guessed: usize,
    pub differences: Vec<Difference>,
}

#[derive(Serialize)]
pub struct Difference {
    pub name: String,
    pub problem: String,
}

struct Comparer<'a> {
    manifest: &'a Manifest,
    declarations: &'a Declarations<'a>,
}

impl<'a> Comparer<'a> {
    /// The library must not find less than its header says at a pointer, nor elements of another size.
    fn buffer(&self, buffer: &Buffer, target: headers::Type<'a>) -> Option<String> {
        let (theirs, ours) = (target.size()?, buffer.element_size() as u64);
        let fits = match buffer.count {
            Count::One
                if matches!(
                    buffer.sent.iter().chain(&buffer.returned).next(),
                    Some(Type::Struct(_))
                ) =>
            {
                ours >= theirs
            }
            Count::Of(Amount::Fixed(count)) => ours.saturating_mul(count.cast_unsigned()) >= theirs,
            Count::Of(_) if ours == 1 => target.tag() == "Struct" || theirs == 1,
            _ => ours == theirs || (ours == 2 && target.is("void")),
        };
        (!fits).then(|| format!("it points to {theirs} bytes, and in the manifest to {ours}"))
    }

    fn ty(&self, ours: &Type, theirs: headers::Type<'a>) -> Option<String> {
        let (size, target) = (theirs.size().unwrap_or(0), self.declarations.target(theirs));
        let is_float = theirs.number().is_some() && !theirs.is_whole();
        let fits = match (ours, target) {
            (Type::Number(number), _) if number.is_status => theirs.is_whole(),
            (Type::Reference(Reference::Output), _) => theirs.is_whole(),
            (Type::Number(number), _) => number.is_float == is_float && size == number.size as u64,
            (Type::Struct(_), _) => theirs.tag() == "Struct" && size == ours.size() as u64,
            (Type::Buffer(buffer), Some(target)) => return self.buffer(buffer, target),
            (Type::Reference(Reference::Callback { index, .. }), Some(target))
                if target.tag() == "FunctionType" =>
            {
                let mut variants = self.manifest.callbacks[*index].signatures.iter();
                // `void (*)(void)` stands for any function.
                let is_any = target.node.children().all(|it| !it.is_element());
                return variants
                    .find_map(|it| self.signature(it, target.node, true))
                    .filter(|_| !is_any);
            }
            (_, target) => target.is_some(),
        };
        let kind = match target {
            Some(_) => "a pointer".into(),
            None => theirs
                .number()
                .unwrap_or_else(|| format!("a {} of {size} bytes", theirs.tag().to_lowercase())),
        };
        (!fits).then(|| format!("the header has {kind}"))
    }

    fn signature(
        &self,
        ours: &Signature,
        function: Node<'a, 'a>,
        is_callback: bool,
    ) -> Option<String> {
        let (members, theirs) = (
            &ours.arguments.members,
            self.declarations.parameters(function)?,
        );
        // A callback need not look at the last arguments that it is passed.
        let may_be_fewer = !ours.crosses() || is_callback;
        if (members.len() < theirs.len() && !may_be_fewer)
            || (members.len() > theirs.len() && !is_variadic(function))
        {
            return Some(format!(
                "the header has {} arguments, and the manifest {}",
                theirs.len(),
                members.len()
            ));
        }
        let mut arguments = members.iter().zip(&theirs);
        let argument = arguments.find_map(|(ours, theirs)| {
            Some(format!(
                "`{}`: {}",
                ours.name,
                self.ty(&ours.ty, theirs.ty)?
            ))
        });
        let result = self
            .declarations
            .type_of(function, "returns")
            .filter(|_| ours.crosses())?;
        argument.or_else(|| match (&ours.result, result.is("void")) {
            (None, true) => None,
            (Some(ty), false) => Some(format!("its result: {}", self.ty(ty, result)?)),
            (_, is_void) => Some(format!(
                "the header has {} result",
                if is_void { "no" } else { "a" }
            )),
        })
    }
}

pub fn check(source: &Path, headers: &Headers) -> Result<Comparison> {
    let locate::Found {
        manifest,
        library: path,
        ..
    } = locate::manifest(source)?;
    let file = locate::read(&path)?;
    let library = (Elf::parse(&file).and_then(|elf| elf.library()))
        .map_err(|flaw| Error::Elf(path.clone(), flaw))?;
    let mut differences = Vec::new();
    let mut add = |name: &str, problem: String| {
        differences.push(Difference {
            name: name.into(),
            problem,
        })
    };

    for name in exports::missing(&manifest, &library) {
        add(name, "the library lacks it".into());
    }
    let declared = HashSet::<&str>::from_iter(manifest.functions.iter().map(|it| &it.name[..]));
    for name in library
        .functions
        .iter()
        .filter(|it| !it.is_superseded)
        .map(stub::export_name)
    {
        if !declared.contains(&name[..]) && manifest.is_public(&name) {
            add(&name, "the manifest lacks it".into());
        }
    }
    for variable in &manifest.variables {
        if let Err(problem) = exports::variable(variable, &library, &file) {
            add(&variable.name, format!("the library {problem}"));
        }
    }
    let xml = headers.xml()?;
    let document = headers::parse(&xml)?;
    let comparer = Comparer {
        manifest: &manifest,
        declarations: &Declarations::new(&document),
    };
    let mut compared = 0;
    for function in &manifest.functions {
        if let Some(node) = comparer.declarations.function(&function.name) {
            compared += 1;
            let mut problems = function
                .signatures()
                .iter()
                .filter_map(|it| comparer.signature(it, node, false));
            problems
                .next()
                .into_iter()
                .for_each(|problem| add(&function.name, problem));
        }
    }
    headers.check_declares(compared > 0)?;
    differences.sort_by(|a, b| a.name.cmp(&b.name));
    let is_guessed = |it: &Signature| it.doubt == Some(Doubt::Guessed);
    Ok(Comparison {
        library: path.to_string_lossy().into(),
        functions: manifest.functions.len(),
        compared,
        guessed: manifest
            .functions
            .iter()
            .filter(|it| it.signatures().iter().any(is_guessed))
            .count(),
        differences,
    })
}
