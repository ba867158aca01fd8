//! `louver lib manifest`: drafts a manifest from a library's exports and its C headers. `headers` reads the
//! declarations, `guess` turns each into a signature, and this file puts the text together.
//!
//! C does not say how a pointer is used, so each guess, and each function that is left out, is marked `DECIDE` for the
//! author to check. The draft always parses, since a line that does not is turned into a comment.

mod guess;
mod headers;

use std::fmt::Write;
use std::path::{Path, PathBuf};

use louver_manifest::Manifest;

use crate::error::refuse;
use crate::{Result, locate};
use guess::Guesser;

const MARK: &str = "# DECIDE";

/// A name or a path, as a TOML string.
fn quoted(text: &str) -> String {
    serde_json::Value::from(text)
        .to_string()
        .replace('\x7f', "\\u007f")
}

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

pub fn draft(library: &str, headers: &[PathBuf], compiler_options: &[String]) -> Result<String> {
    let found = Path::new(library).canonicalize().ok();
    let is_file = found.is_some();
    let file = found.map_or_else(|| locate::library(library, Path::new("")), Ok)?;
    let mut exports = locate::read_library(&file)?.functions;
    exports.retain(|each| !each.is_superseded);
    exports.sort_by(|a, b| a.name.cmp(&b.name));
    exports.dedup_by(|a, b| a.name == b.name);

    let xml = headers::describe(headers, compiler_options)?;
    let document = roxmltree::Document::parse(&xml)
        .or_else(|error| refuse!("castxml's output is not XML: {error}"))?;
    let declarations = headers::Declarations::new(&document);
    let (mut guesser, mut functions) = (Guesser::new(&declarations), String::new());
    for name in exports
        .iter()
        .map(|each| each.name.escape_default().to_string())
    {
        let guess = declarations
            .function(&name)
            .ok_or_else(|| "no header declares it".into());
        let _ = match guess.and_then(|function| guesser.function(function)) {
            Ok((signature, doubts)) => {
                doubts
                    .iter()
                    .for_each(|doubt| _ = writeln!(functions, "{MARK} {doubt}"));
                writeln!(functions, "{name} = \"{signature}\"")
            }
            Err(why) => writeln!(functions, "{MARK} {name} is left out: {why}"),
        };
    }
    let text = format!(
        "# A draft. C does not say how a pointer is used, so check each line below a DECIDE.\n\
         version = 1\nname = \"{}\"\nlibrary = {}\n\
         {MARK} Make it \"hostile-caller\" only when no arguments that it allows can harm the library.\n\
         level = \"stray-accesses\"\n\
         {MARK} Take this out if threads may be in the library together.\nserial = true\n\
         {}\n[functions]\n{functions}",
        short_name(&file),
        quoted(&if is_file {
            file.to_string_lossy()
        } else {
            library.into()
        }),
        guesser.sections(),
    );
    settle(text.lines().map(str::to_owned).collect())
}
