//! Reads the TOML files that users write: the VM daemon's policy, and the manifests of libraries and of ghosts.
//!
//! Each caller describes its kind of file by a [`Format`]. This crate checks the size, the encoding and the `version`
//! key, and turns any error into a [`Mistake`]: a line number, and a message that is safe to print.

#[cfg(test)]
mod tests;

use serde::de::DeserializeOwned;
use toml::de::{DeTable, Deserializer};

const MAX_PROBLEM: usize = 400;

pub struct Format {
    /// What messages call such a file, as "a policy".
    pub name: &'static str,
    pub version: u32,
    pub max_bytes: usize,
}

/// What is wrong, at an offset into the file.
#[derive(Debug)]
pub struct Fault(pub usize, pub String);

#[derive(Debug, thiserror::Error)]
#[error("line {line}: {problem}")]
pub struct Mistake {
    pub line: usize,
    /// It may quote the file, but has no control character.
    pub problem: String,
}

impl From<toml::de::Error> for Fault {
    fn from(error: toml::de::Error) -> Self {
        let offset = error.span().map_or(0, |span| span.start);
        let hint = match error.message() {
            "invalid type: map, expected a sequence" => "; such a section takes double brackets",
            _ => "",
        };
        Self(offset, format!("{}{hint}", error.message()))
    }
}

pub fn require(holds: bool, offset: usize, problem: &str) -> Result<(), Fault> {
    holds
        .then_some(())
        .ok_or_else(|| Fault(offset, problem.into()))
}

/// Adds a hint to a syntax error if its line has a character that an editor hides or shows as another. Pasting, joining
/// or saving a text can put one there.
fn blame_lookalike(text: &str, Fault(offset, problem): Fault) -> Fault {
    let line = text.as_bytes()[..offset.min(text.len())].iter();
    // A mark at the start is allowed.
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    let line = text.lines().nth(line.filter(|it| **it == b'\n').count());
    let name = line.unwrap_or("").chars().find_map(|c| match c {
        '\u{a0}' | '\u{202f}' => Some("a no-break space"),
        '\u{200b}' => Some("a zero-width space"),
        '\u{feff}' => Some("a byte-order mark, as where two files were joined"),
        '\u{1a}' => Some("a Ctrl-Z"),
        '\0' => Some("a NUL, as UTF-16 does; save it as UTF-8"),
        '‘' | '’' | '“' | '”' | '„' => Some("a curly quote"),
        _ => None,
    });
    match name {
        Some(name) => Fault(offset, format!("{problem}; this line has {name}")),
        None => Fault(offset, problem),
    }
}

impl Format {
    fn parse<D: DeserializeOwned>(&self, bytes: &[u8]) -> Result<D, Fault> {
        let Self { name, version, .. } = self;
        if bytes.len() > self.max_bytes {
            let size = match self.max_bytes >> 20 {
                0 => format!("{} KiB", self.max_bytes >> 10),
                mib => format!("{mib} MiB"),
            };
            return Err(Fault(self.max_bytes, format!("{name} has at most {size}")));
        }
        let text = str::from_utf8(bytes)
            .map_err(|error| Fault(error.valid_up_to(), "this is not UTF-8".into()))?;
        let table = DeTable::parse(text).map_err(|error| blame_lookalike(text, error.into()))?;

        // First, since another version's keys would only confuse.
        let problem = format!("this louver reads version {version} of {name}");
        let Some(written) = table.get_ref().get("version") else {
            return Err(Fault(0, format!("`version` is missing; {problem}")));
        };
        if let Some(number) = written.get_ref().as_integer() {
            let number = u32::from_str_radix(number.as_str(), number.radix());
            require(number == Ok(*version), written.span().start, &problem)?;
        }
        Ok(D::deserialize(Deserializer::from(table))?)
    }

    /// Parses `bytes` as a `D`, which needs a numeric `version` field. `resolve` then checks what `D`'s types cannot.
    pub fn read<D: DeserializeOwned, T>(
        &self,
        bytes: &[u8],
        resolve: impl FnOnce(D) -> Result<T, Fault>,
    ) -> Result<T, Mistake> {
        let printable = |c: char| if c.is_control() { ' ' } else { c };
        (self.parse(bytes).and_then(resolve)).map_err(|Fault(offset, problem)| Mistake {
            line: 1 + bytes.iter().take(offset).filter(|it| **it == b'\n').count(),
            problem: problem.chars().take(MAX_PROBLEM).map(printable).collect(),
        })
    }
}
