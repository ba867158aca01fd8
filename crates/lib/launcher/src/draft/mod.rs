//! `louver lib manifest`: drafts a manifest from a library's exports and its C headers, or with `check` compares one.
//! `headers` and `attributes` read the declarations, and `watch` a program's calls. `guess` turns those into signatures,
//! with `lengths` and `types`, and this file puts the text together.
//!
//! A signature that they do not settle is `guessed`, which the second level refuses, and each open question is marked
//! `DECIDE`. The draft always parses, since a line that does not is turned into a comment.

mod attributes;
mod check;
mod guess;
mod headers;
mod lengths;
mod types;
mod watch;

use std::ffi::OsString;
use std::fmt::Write;
use std::path::Path;

use louver_manifest::Manifest;

use crate::error::refuse;
use crate::{Result, locate, quoted};
pub use check::{Comparison, check};
use guess::Evidence;
use headers::Declarations;
pub use headers::Headers;
use types::Types;

const MARK: &str = "# DECIDE";

fn short_name(file: &Path) -> String {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let stem = name.strip_prefix("lib").unwrap_or(&name).chars();
    let stem: String = stem
        .take_while(|c| c.is_ascii_alphanumeric() || *c == '_')
        .take(64)
        .collect();
    if stem.starts_with(char::is_alphabetic) {
        stem
    } else {
        format!("lib{stem}")
    }
}

/// Turns each line that the parser will not take into a comment, with the reason.
fn settle(mut lines: Vec<String>) -> Result<String> {
    loop {
        let text = lines.join("\n") + "\n";
        let Err(mistake) = Manifest::parse(text.as_bytes()) else {
            return Ok(text);
        };
        match lines.get_mut(mistake.line - 1) {
            Some(line)
                if line.contains(" = ")
                    && !line.starts_with('#')
                    && text.len() < louver_manifest::MAX_BYTES =>
            {
                *line = format!("{MARK} {line} ({})", mistake.problem);
            }
            _ => refuse!(
                "the draft would not be a manifest: {}; give fewer headers",
                mistake.problem
            ),
        }
    }
}

/// The constants that the library exports. Any other variable needs its author.
fn variables(library: &louver_elf::Library) -> String {
    let lines = (library.variables.iter().filter(|it| !it.export.is_superseded)).map(|it| {
        let name = it.export.name.escape_default();
        match it.is_constant {
            true => format!("{name} = \"constant\"\n"),
            false => format!("{MARK} {name} is left out: if programs use it, give its type, and the calls that read or write it\n"),
        }
    });
    let title = (!library.variables.is_empty()).then(|| "\n[variables]\n".to_owned());
    title.into_iter().chain(lines).collect()
}

/// `command` is a program to watch, or empty.
pub fn draft(name: &str, headers: &Headers, command: &[OsString]) -> Result<String> {
    let found = Path::new(name).canonicalize().ok();
    let is_file = found.is_some();
    let file = found.map_or_else(|| locate::library(name, Path::new("")), Ok)?;
    let mut library = locate::read_library(&file)?;
    library.functions.retain(|each| !each.is_superseded);
    library.functions.sort_by(|a, b| a.name.cmp(&b.name));
    library.functions.dedup_by(|a, b| a.name == b.name);

    let xml = headers.xml()?;
    let document = headers::parse(&xml)?;
    let declarations = Declarations::new(&document);
    headers.check_declares(
        library
            .functions
            .iter()
            .any(|it| declarations.function(&it.name).is_some()),
    )?;
    let said = attributes::read(&headers.preprocessed()?, |it| {
        declarations.function(it).is_some()
    });
    let (mut types, mut functions) = (Types::new(&declarations), String::new());
    let shape = |name: &str| guess::shape(&types, declarations.function(name)?);
    let calls = command
        .split_first()
        .map(|command| watch::run(&file, &library, shape, command));
    let calls = calls.transpose()?.unwrap_or_default();
    for name in library
        .functions
        .iter()
        .map(|each| each.name.escape_default().to_string())
    {
        let evidence = Evidence {
            said: said.get(&name).map_or(&[], Vec::as_slice),
            calls: calls.get(&name).map_or(&[], Vec::as_slice),
        };
        let declared = declarations
            .function(&name)
            .ok_or_else(|| "no header declares it".into());
        let _ = match declared.and_then(|function| guess::function(&mut types, function, evidence))
        {
            Ok((signature, doubts)) if doubts.is_empty() => {
                writeln!(functions, "{name} = \"{signature}\"")
            }
            Ok((signature, doubts)) => {
                doubts
                    .iter()
                    .for_each(|doubt| _ = writeln!(functions, "{MARK} {doubt}"));
                writeln!(functions, "{name} = \"guessed {signature}\"")
            }
            Err(why) => writeln!(functions, "{MARK} {name} is left out: {why}"),
        };
    }
    let text = format!(
        "# A draft. Answer each question below, mend its line, and then take the word `guessed` out of that.\n\
         version = 1\nname = \"{}\"\nlibrary = {}\n\
         {MARK} Make it \"hostile-caller\" only when no arguments that it allows can harm the library.\n\
         level = \"stray-accesses\"\n\
         {MARK} Take this out if threads may be in the library together.\nserial = true\n\
         {}{}\n[functions]\n{functions}",
        short_name(&file),
        quoted(&if is_file {
            file.to_string_lossy()
        } else {
            name.into()
        }),
        variables(&library),
        types.text(),
    );
    settle(text.lines().map(str::to_owned).collect())
}
