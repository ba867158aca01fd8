//! Matches a guest's command against a manifest's *uses*, the ways in which its programs may be run.
//!
//! The daemon does so before each launch. The arguments are hostile: the wrong one could have a program print a sealed
//! key. So each must be allowed, and each path must lie on the expected side of the sealed directory. The program then
//! gets the command spelt anew, so that it cannot parse it otherwise than this module has.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use louver_protocol::wire::{Bytes, INHERITABLE};
use serde::{Deserialize, Serialize};

use super::{Channel, Kind, Manifest, Use, Value};
use crate::layout::{Layout, Place};
use crate::{Error, Result};

type Outcome<T> = std::result::Result<T, String>;

/// A descriptor of the proxy's, beside the standard three, that a command names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Descriptor {
    pub number: i32,
    pub may_read: bool,
    pub may_write: bool,
}

#[derive(Debug)]
pub struct Allowed {
    pub use_index: usize,
    /// With the program's name.
    pub command: Vec<Bytes>,
    pub descriptors: Vec<Descriptor>,
}

struct Reading<'a> {
    rules: &'a Use,
    layout: &'a Layout<'a>,
    directory: &'a Path,
    /// The user's, if there is a sealed directory.
    home: Option<&'a Path>,
    rest: VecDeque<Bytes>,
    options: Vec<Bytes>,
    operands: Vec<Bytes>,
    descriptors: Vec<Descriptor>,
    has_command: bool,
}

pub fn shown(word: &[u8]) -> String {
    format!(
        "{:?}",
        String::from_utf8_lossy(&word[..word.len().min(256)])
    )
}

impl Reading<'_> {
    /// What a program that expands `~` or `~USER` by itself would make of a path.
    fn with_home(&self, word: &[u8]) -> Option<PathBuf> {
        let mut parts = Path::new(OsStr::from_bytes(word)).iter();
        parts
            .next()
            .filter(|first| first.as_bytes().starts_with(b"~"))?;
        Some(self.home?.join(parts.as_path()))
    }

    /// Any number that is not passed would be one of the program's own descriptors, perhaps of a sealed file. So only
    /// one spelling is taken.
    fn take_descriptor(&mut self, digits: &[u8], may_read: bool, may_write: bool) -> Outcome<()> {
        let number = str::from_utf8(digits)
            .ok()
            .and_then(|it| it.parse::<i32>().ok());
        let number = number.filter(|it| it.to_string().as_bytes() == digits);
        let (reads, writes) = (
            may_read && self.rules.allows(Channel::Read),
            may_write && self.rules.allows(Channel::Write),
        );
        match number {
            Some(0) if may_read => {}
            Some(1 | 2) if may_write => {}
            Some(number) if INHERITABLE.contains(&number) && (reads || writes) => {
                let known = self
                    .descriptors
                    .extract_if(.., |it| it.number == number)
                    .next();
                self.descriptors.push(Descriptor {
                    number,
                    may_read: reads || known.is_some_and(|it| it.may_read),
                    may_write: writes || known.is_some_and(|it| it.may_write),
                });
            }
            _ => {
                return Err(format!(
                    "{} is not a descriptor that it can be given",
                    shown(digits)
                ));
            }
        }
        Ok(())
    }

    /// The option that the program would take this one for, if it takes abbreviations.
    fn in_full(&self, word: &[u8]) -> Option<Bytes> {
        let end = word.iter().position(|it| *it == b'=').unwrap_or(word.len());
        let name = str::from_utf8(word[..end].strip_prefix(b"--")?).ok()?;
        let matching = |fits: &dyn Fn(&str) -> bool| {
            let groups = self.rules.long_options.split_whitespace();
            Vec::from_iter(groups.filter(|it| it.split('|').any(fits)))
        };
        let exact = matching(&|it| it == name);
        let [group] = if exact.is_empty() {
            matching(&|it| it.starts_with(name))
        } else {
            exact
        }[..] else {
            return None;
        };
        Some([b"--", group.split('|').next()?.as_bytes(), &word[end..]].concat())
    }

    /// Returns the word to pass on. A shell leaves a `~` that is quoted or follows `=`, and only some programs expand
    /// it.
    fn accept(&mut self, word: Bytes, expected: &Value) -> Outcome<Bytes> {
        let prefix = self.rules.descriptor_prefix.as_ref();
        let descriptor = match expected {
            Value::Kind(Kind::Input) => Some((&word[..], true, false)),
            Value::Kind(Kind::Output) => Some((&word[..], false, true)),
            Value::Kind(Kind::Guest) => {
                prefix.and_then(|it| Some((word.strip_prefix(it.as_bytes())?, true, true)))
            }
            _ => None,
        };
        if let Some((digits, may_read, may_write)) = descriptor {
            return self
                .take_descriptor(digits, may_read, may_write)
                .map(|()| word);
        }
        let expanded = self.with_home(&word).map(|it| crate::orders::bytes_of(&it));
        match (expected, expanded) {
            (Value::Kind(Kind::Sealed), Some(expanded)) if word.starts_with(b"~/") => {
                self.check(&expanded, expected).map(|()| expanded)
            }
            (Value::Kind(Kind::Guest | Kind::Sealed), Some(expanded)) => self
                .check(&expanded, expected)
                .and(self.check(&word, expected))
                .map(|()| word),
            _ => self.check(&word, expected).map(|()| word),
        }
    }

    fn check(&self, word: &[u8], expected: &Value) -> Outcome<()> {
        let place = || {
            let resolved = self
                .layout
                .resolve(&self.directory.join(OsStr::from_bytes(word)));
            (
                self.layout.place(&resolved, &self.rules.guest_paths),
                resolved,
            )
        };
        let problem = match expected {
            Value::OneOf(patterns) if patterns.has_word(&String::from_utf8_lossy(word)) => {
                return Ok(());
            }
            Value::OneOf(_) => "is not an allowed value",
            // A line's end could start another line in a sealed file.
            Value::Kind(Kind::Text)
                if self.rules.sealed && word.iter().any(u8::is_ascii_control) =>
            {
                "has a control character"
            }
            Value::Kind(Kind::Text | Kind::Input | Kind::Output) => return Ok(()),
            Value::Kind(Kind::Guest) => match place() {
                (Place::Sealed(_), _) => "is sealed",
                (Place::Own, path) if self.rules.sealed && path != Path::new("/dev/null") => {
                    "is a system file, which only a redirection can bring in"
                }
                _ => return Ok(()),
            },
            // To some programs these are a standard stream, and a file of more arguments.
            Value::Kind(Kind::Sealed)
                if matches!(word, [] | [b'-' | b'@', ..])
                    || word.windows(2).any(|it| it == b"/@") =>
            {
                "is not a path"
            }
            Value::Kind(Kind::Sealed) if word.iter().any(u8::is_ascii_control) => {
                "has a control character"
            }
            Value::Kind(Kind::Sealed) if matches!(place(), (Place::Sealed(_), _)) => return Ok(()),
            Value::Kind(Kind::Sealed) => "is not sealed",
        };
        Err(format!("{} {problem}", shown(word)))
    }

    fn take_flag(&mut self, flag: &[u8]) -> bool {
        let text = String::from_utf8_lossy(flag);
        let is_command = self.rules.commands.iter().any(|it| *it == text);
        self.has_command |= is_command;
        let is_allowed = is_command || self.rules.flags.has_word(&text);
        if is_allowed {
            self.options.push(flag.into());
            self.options.extend(
                self.rules
                    .implies
                    .get(&*text)
                    .map(|it| it.as_bytes().into()),
            );
        }
        is_allowed
    }

    /// Returns whether there is such an option.
    fn take_option(&mut self, name: &[u8], attached: Option<&[u8]>) -> Outcome<bool> {
        let Some(expected) = str::from_utf8(name)
            .ok()
            .and_then(|name| self.rules.options.get(name))
        else {
            return Ok(false);
        };
        let value = attached.map(Bytes::from).or_else(|| self.rest.pop_front());
        let value = value.ok_or_else(|| format!("{} needs a value", shown(name)))?;
        self.has_command |= self.rules.commands.iter().any(|it| it.as_bytes() == name);
        let value = self.accept(value, expected)?;
        // As a word of its own, a value that the program holds optional could pass for another option.
        if name.starts_with(b"--") {
            self.options.push([name, b"=", &value].concat());
        } else if self.rules.sealed && matches!(value[..], [b'-', _, ..]) {
            return Err(format!("{} looks like an option", shown(&value)));
        } else {
            self.options.extend([name.into(), value]);
        }
        Ok(true)
    }

    /// One option, or a bundle of short ones.
    fn take_dashed(&mut self, word: &[u8]) -> Outcome<()> {
        if self.take_option(word, None)? || self.take_flag(word) {
            return Ok(());
        }
        let refusal = |word: &[u8]| Err(format!("{} is not allowed", shown(word)));
        if word.starts_with(b"--") {
            let mut parts = word.splitn(2, |byte| *byte == b'=');
            let name = parts.next().unwrap_or_default();
            return if self.take_option(name, parts.next())? {
                Ok(())
            } else {
                refusal(name)
            };
        }
        for (index, letter) in word.iter().enumerate().skip(1) {
            let (name, attached) = (
                [b'-', *letter],
                Some(&word[index + 1..]).filter(|it| !it.is_empty()),
            );
            if self.take_option(&name, attached)? {
                break;
            }
            if self.rules.keeps_order || !self.take_flag(&name) {
                return refusal(if self.rules.keeps_order { word } else { &name });
            }
        }
        Ok(())
    }

    fn take_operand(&mut self, word: Bytes) -> Outcome<()> {
        let expected = self
            .rules
            .operands
            .as_ref()
            .ok_or_else(|| format!("{} is not allowed", shown(&word)))?;
        let word = self.accept(word, expected)?;
        match self.rules.keeps_order {
            true => self.options.push(word),
            false => self.operands.push(word),
        }
        Ok(())
    }

    /// Returns all that this use has against the command.
    fn read(&mut self) -> Vec<String> {
        let (mut are_options_over, mut operands, mut problems) = (false, 0, Vec::new());
        while let Some(word) = self.rest.pop_front() {
            if !are_options_over && word == b"--" && !self.rules.keeps_order {
                are_options_over = true;
            } else if !are_options_over && matches!(word[..], [b'-', _, ..]) {
                let word = self.in_full(&word).unwrap_or(word);
                problems.extend(self.take_dashed(&word).err());
            } else {
                problems.extend(self.take_operand(word).err());
                operands += 1;
                are_options_over |= self
                    .rules
                    .options_end_after
                    .is_some_and(|it| self.operands.len() > it);
            }
        }
        if let Some(most) = self.rules.most_operands.filter(|it| operands > *it) {
            problems.push(format!(
                "there are {operands} operands, and at most {most} may be"
            ));
        }
        if !self.has_command && !self.rules.commands.is_empty() {
            problems.push(format!(
                "one of {} is needed",
                self.rules.commands.join(", ")
            ));
        }
        problems
    }
}

impl Manifest {
    /// The first use that allows it, and the whole command. A refusal speaks for the uses that come closest.
    pub fn allow(
        &self,
        layout: &Layout,
        directory: &Path,
        program: &str,
        words: &[Bytes],
    ) -> Result<Allowed> {
        let mut refusals = Vec::new();
        let depth = self
            .sealed
            .as_ref()
            .map_or(0, |it| it.get_ref().components().count());
        let home = layout
            .sealed
            .as_ref()
            .and_then(|it| it.ancestors().nth(depth));
        for (index, rules) in self.uses.iter().map(|it| it.get_ref()).enumerate() {
            if !rules.programs.iter().any(|it| it == program) {
                continue;
            }
            let start = [program]
                .into_iter()
                .chain(rules.forced.iter().map(String::as_str));
            let mut reading = Reading {
                rules,
                layout,
                directory,
                home,
                rest: words.to_vec().into(),
                options: start.map(Bytes::from).collect(),
                operands: Vec::new(),
                descriptors: Vec::new(),
                has_command: false,
            };
            let problems = reading.read();
            if problems.is_empty() {
                let separator =
                    Vec::from_iter((!reading.operands.is_empty()).then(|| b"--".into()));
                return Ok(Allowed {
                    use_index: index,
                    command: [reading.options, separator, reading.operands].concat(),
                    descriptors: reading.descriptors,
                });
            }
            // A use whose command is missing is not the one that was meant.
            refusals.push((
                (
                    !reading.has_command && !rules.commands.is_empty(),
                    problems.len(),
                ),
                problems,
            ));
        }
        let fewest = refusals.iter().map(|(distance, _)| *distance).min();
        let closest = refusals
            .iter()
            .filter(|(distance, _)| Some(*distance) == fewest);
        let mut reasons = Vec::from_iter(closest.map(|(_, problems)| &problems[0][..]));
        reasons.dedup();
        let reasons = reasons.join("; or else ");
        Err(Error::Refused(format!(
            "the manifest of {} refuses these arguments: {reasons}",
            self.name()
        )))
    }
}
