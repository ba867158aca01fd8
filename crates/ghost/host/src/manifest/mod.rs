//! A ghost manifest: a TOML file that names a *group* of programs, and each way in which a guest may use them.
//!
//! Each such [`Use`] lists the arguments that it takes, whether it sees the sealed (secret) files, and its *channels*:
//! the streams, files and network through which data may pass to or from the guest. The host's operator enrols a
//! manifest, and the daemon and the worker enforce it. This file parses and checks one, and `arguments` matches
//! commands against it. docs/ghost/manifests.md describes each key.

mod arguments;
mod redaction;
mod sealed_paths;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::ops::RangeInclusive;
use std::path::{Component, Path, PathBuf};

use glob::{MatchOptions, Pattern};
use louver_config::{Fault, Format, require};
use serde::Deserialize;
use toml::Spanned;

use crate::agents::Protocol;
use crate::error::{Doing, refuse};
use crate::{Error, Result};
pub(crate) use arguments::shown as quoted;
pub use arguments::{Allowed, Descriptor};
pub use sealed_paths::SealedPaths;

const MAX_BYTES: usize = 64 << 10;
const FORMAT: Format = Format {
    name: "a ghost manifest",
    version: 1,
    max_bytes: MAX_BYTES,
};

macro_rules! shipped {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("../../../../../manifests/ghost/", $name, ".toml")))),*]
    };
}
pub const SHIPPED: [(&str, &str); 7] = shipped!(
    "bzip2",
    "cc",
    "gpg",
    "gpg-agent",
    "p11-kit",
    "ssh",
    "ssh-agent"
);

/// BLAKE3 of each manifest that was shipped when stores of the first format were first written. An enrolment that holds
/// such a text stands for the shipped manifest, whose rules for variables and the audit log it lacks.
const FIRST_SHIPPED: [(&str, &str); 4] = [
    (
        "bzip2",
        "ce91b81460f2fa7cd15108ae5d3a1947afd63ba62f34543f31d40c8ca4921a1f",
    ),
    (
        "cc",
        "0fb5076909146d1bbc8dd3dd3801a9d7686ccfaa8baa04cbd74dd52d48ae2628",
    ),
    (
        "gpg",
        "146dd6cc529ecaac14d2da7416a4b7aa837cbc5ce95bd86f2e6ac2258a63df59",
    ),
    (
        "ssh",
        "033cede2a21298f15bb7557d31934532b9480c48d482ff7c110fb1e9cebb5f6f",
    ),
];
/// What `learn` puts beside each line that someone must settle.
pub const UNDECIDED: &str = "DECIDE";

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct Patterns(pub Vec<Pattern>);

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "u64")]
pub struct Within<const LEAST: u64, const MOST: u64, const USUAL: u64>(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Channel {
    Stdin,
    Stdout,
    Stderr,
    Terminal,
    Read,
    Write,
    Network,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Guest,
    Sealed,
    Text,
    /// The number of a descriptor of the guest's, which the program reads, or writes.
    Input,
    Output,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(
    untagged,
    expecting = "expected \"guest\", \"sealed\", \"text\", \"input\", \"output\" or a list of patterns"
)]
pub enum Value {
    Kind(Kind),
    OneOf(Patterns),
}

#[derive(Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Need {
    Required,
    #[default]
    Preferred,
    Off,
}

#[derive(Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Children {
    #[default]
    Share,
    Own,
}

/// How a ghost listens. It has a socket of its own in the worker, which passes it the guest's clients' requests.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Service {
    pub protocol: Protocol,
    /// `{uid}` stands for the user's number.
    pub socket: String,
    /// A file that it makes once it is ready, if that is later than when it listens.
    pub ready: Option<PathBuf>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Use {
    pub programs: Vec<String>,
    pub sealed: bool,
    pub channels: Vec<Channel>,
    pub guest_paths: Patterns,
    pub log: Option<PathBuf>,
    pub sequential: bool,
    pub duplicates_stdin: bool,
    /// The guest's variables that are passed, beside those of zone and locale.
    pub variables: Vec<String>,
    /// The options of the kind `text` whose values are no secret.
    logged: Vec<String>,
    forced: Vec<String>,
    commands: Vec<String>,
    flags: Patterns,
    options: BTreeMap<String, Value>,
    operands: Option<Value>,
    options_end_after: Option<usize>,
    most_operands: Option<usize>,
    keeps_order: bool,
    /// All of the program's long options, apart by spaces, if it takes any start of one that is not ambiguous. Those that
    /// are joined by `|` mean the first.
    long_options: String,
    /// What comes before a descriptor's number, in place of a path of the guest's.
    descriptor_prefix: Option<String>,
    /// For a flag, another that is passed with it.
    implies: BTreeMap<String, String>,
    /// It also has the options of the use before it.
    inherits: bool,
    pub serves: Option<Service>,
    /// This is the use of `louver ghost upkeep`, whose proxy is the operator's command.
    #[serde(skip)]
    pub is_upkeep: bool,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    #[serde(rename = "version")]
    _version: u32,
    name: Spanned<String>,
    pub programs: BTreeMap<String, PathBuf>,
    /// More programs, which only the host can run.
    #[serde(default)]
    pub upkeep: BTreeMap<String, PathBuf>,
    #[serde(default)]
    pub files: Patterns,
    #[serde(default)]
    pub texts: BTreeMap<PathBuf, String>,
    sealed: Option<Spanned<PathBuf>>,
    #[serde(default)]
    pub frozen: SealedPaths,
    #[serde(default)]
    pub kept: SealedPaths,
    #[serde(default)]
    pub transient: SealedPaths,
    #[serde(default)]
    pub environment: BTreeMap<String, String>,
    /// The guest's variables that would change a result. Without the key, they are sought in the enrolled files.
    pub refused_variables: Option<Vec<String>>,
    #[serde(default)]
    pub needs_only_charset: bool,
    #[serde(default)]
    pub linger_seconds: Within<0, 86400, 10>,
    #[serde(default)]
    pub room_mib: Within<1, 65536, 32>,
    #[serde(default)]
    pub stack_kib: Within<256, 1048576, 1024>,
    #[serde(default)]
    pub demand_paging: bool,
    #[serde(default)]
    pub cache: Need,
    #[serde(default)]
    pub children: Children,
    #[serde(rename = "use")]
    uses: Vec<Spanned<Use>>,
}

impl TryFrom<Vec<String>> for Patterns {
    type Error = glob::PatternError;

    fn try_from(texts: Vec<String>) -> std::result::Result<Self, Self::Error> {
        texts
            .iter()
            .map(|text| Pattern::new(text))
            .collect::<std::result::Result<_, _>>()
            .map(Self)
    }
}

impl Patterns {
    pub const FOR_PATHS: MatchOptions = MatchOptions {
        case_sensitive: true,
        require_literal_separator: true,
        require_literal_leading_dot: false,
    };

    pub fn has_path(&self, path: &Path) -> bool {
        self.0
            .iter()
            .any(|it| it.matches_with(&path.to_string_lossy(), Self::FOR_PATHS))
    }

    fn has_word(&self, word: &str) -> bool {
        self.0.iter().any(|it| it.matches(word))
    }
}

impl<const LEAST: u64, const MOST: u64, const USUAL: u64> TryFrom<u64>
    for Within<LEAST, MOST, USUAL>
{
    type Error = String;

    fn try_from(number: u64) -> std::result::Result<Self, String> {
        let is_within = RangeInclusive::new(LEAST, MOST).contains(&number);
        is_within
            .then_some(Self(number))
            .ok_or(format!("expected {LEAST} to {MOST}"))
    }
}

impl<const LEAST: u64, const MOST: u64, const USUAL: u64> Default for Within<LEAST, MOST, USUAL> {
    fn default() -> Self {
        Self(USUAL)
    }
}

impl Use {
    /// A ghost on the host gets none of the host's files, since the guest may have planted some among the sealed ones.
    fn for_upkeep() -> Self {
        use Channel::*;
        Self {
            sealed: true,
            channels: vec![Stdin, Stdout, Stderr, Terminal],
            guest_paths: Patterns(Pattern::new("/dev/stdin").into_iter().collect()),
            is_upkeep: true,
            ..Self::default()
        }
    }

    fn inherit(&mut self, earlier: &Self) {
        self.flags.0.extend_from_slice(&earlier.flags.0);
        self.logged.extend_from_slice(&earlier.logged);
        self.implies.extend(earlier.implies.clone());
        self.options = earlier
            .options
            .clone()
            .into_iter()
            .chain(std::mem::take(&mut self.options))
            .collect();
        self.long_options += &format!(" {}", earlier.long_options);
        self.descriptor_prefix = self
            .descriptor_prefix
            .take()
            .or(earlier.descriptor_prefix.clone());
    }

    pub fn allows(&self, channel: Channel) -> bool {
        self.channels.contains(&channel)
    }

    pub fn has_files(&self) -> bool {
        self.allows(Channel::Read) || self.allows(Channel::Write)
    }

    /// Whether the worker hears of each read and write, and so can keep the guest's regular files in step.
    pub fn follows_files(&self) -> bool {
        self.has_files() && !self.sequential
    }
}

/// Whether `text` is fit to name a VM, a group or a program: it can be a file's name, and cannot be taken for an
/// option.
pub fn is_name(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-+".contains(c);
    text.len() <= 64
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(is_plain)
}

/// Whether `path` stays inside any directory that it is joined to.
pub fn is_inner(path: &Path) -> bool {
    path.file_name().is_some()
        && path
            .components()
            .all(|it| matches!(it, Component::Normal(_)))
}

/// A path from the home, without the `~/` or `./` that someone may have put before it.
pub fn from_home(path: &Path) -> &Path {
    path.strip_prefix("~")
        .or_else(|_| path.strip_prefix("."))
        .unwrap_or(path)
}

/// The text of a shipped manifest or of a file, once it has been checked.
pub fn load(source: &Path) -> Result<String> {
    if let Some((_, text)) = SHIPPED.iter().find(|(name, _)| source.as_os_str() == *name) {
        return Ok(text.to_string());
    }
    if !source.is_file() {
        let names = SHIPPED.map(|(name, _)| name).join(", ");
        refuse!("{source:?} is neither a file nor a ghost manifest of Louver's ({names})");
    }
    let mut bytes = Vec::new();
    (File::open(source).and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)))
        .doing(format_args!("read {source:?}"))?;
    let checked = FORMAT.read(&bytes, |manifest| {
        Manifest::check(manifest)?.check_new(&bytes)
    });
    checked.map_err(|mistake| Error::Refused(format!("{source:?}, {mistake}")))?;
    String::from_utf8(bytes).doing("read a manifest")
}

/// The manifest that an enrolment's text stands for: today's shipped one if the text is in `FIRST_SHIPPED`, and else
/// the text itself.
pub fn migrate(text: String) -> String {
    let digest = blake3::hash(text.as_bytes()).to_string();
    let first = FIRST_SHIPPED.iter().find(|(_, known)| *known == digest);
    let today = first.and_then(|(name, _)| SHIPPED.iter().find(|(each, _)| each == name));
    today.map_or(text, |(_, shipped)| (*shipped).into())
}

impl Manifest {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        (FORMAT.read(bytes, Self::check)).map_err(|mistake| Error::Refused(mistake.to_string()))
    }

    fn check(mut manifest: Self) -> std::result::Result<Self, Fault> {
        require(
            is_name(manifest.name()),
            manifest.name.span().start,
            "a name has up to 64 letters, digits and ._-+",
        )?;
        if let Some(sealed) = &mut manifest.sealed {
            *sealed.get_mut() = from_home(sealed.get_ref()).into();
            manifest.frozen.accept_from_home(sealed.get_ref(), true);
            manifest.kept.accept_from_home(sealed.get_ref(), true);
            // A guess that is wrong here would lose files.
            manifest.transient.accept_from_home(sealed.get_ref(), false);
            require(
                is_inner(sealed.get_ref()),
                sealed.span().start,
                "`sealed` is a directory's path from the home",
            )?;
        }
        for each in &manifest.uses {
            let (at, each) = (each.span().start, each.get_ref());
            let is_known = |name| manifest.programs.contains_key(name);
            require(
                !each.programs.is_empty() && each.programs.iter().all(is_known),
                at,
                "a use needs `programs`, each from [programs]",
            )?;
            require(
                !each.sealed || manifest.sealed.is_some(),
                at,
                "this use is sealed, but the manifest names no `sealed` directory",
            )?;
            require(
                each.log
                    .as_ref()
                    .is_none_or(|log| each.sealed && is_inner(log)),
                at,
                "`log` is a path inside the sealed directory",
            )?;
            require(
                each.serves.is_none() || each.sealed,
                at,
                "a use that `serves` must be `sealed`",
            )?;
        }
        for index in 1..manifest.uses.len() {
            if let [.., earlier, this] = &mut manifest.uses[..=index]
                && this.get_ref().inherits
            {
                this.get_mut().inherit(earlier.get_ref());
            }
        }
        manifest.uses.push(Spanned::new(0..0, Use::for_upkeep()));
        Ok(manifest)
    }

    /// What is refused when a manifest is enrolled, but must not close an enrolment that a store already has.
    fn check_new(self, text: &[u8]) -> std::result::Result<(), Fault> {
        let find = |word: &str| {
            text.windows(word.len())
                .position(|it| it == word.as_bytes())
        };
        if let Some(at) = find(UNDECIDED) {
            return Err(Fault(
                at,
                format!(
                    "this is still a draft: settle each line that says {UNDECIDED}, and take that word out"
                ),
            ));
        }
        for (key, paths) in [
            ("frozen", &self.frozen),
            ("kept", &self.kept),
            ("transient", &self.transient),
        ] {
            if let Some(pattern) = paths.first_outside() {
                return Err(Fault(
                    find(pattern).unwrap_or(0),
                    format!(
                        "{pattern:?} can match nothing: `{key}` takes paths from inside the sealed directory"
                    ),
                ));
            }
        }
        Ok(())
    }

    pub fn name(&self) -> &str {
        self.name.get_ref()
    }

    pub fn sealed_under(&self, home: &str) -> Option<PathBuf> {
        Some(Path::new(home).join(self.sealed.as_ref()?.get_ref()))
    }

    /// Where the guest keeps that directory's sealed file.
    pub fn sealed_file_under(&self, home: &str) -> PathBuf {
        Path::new(home).join(format!(".louver-{}.sealed", self.name()))
    }

    pub fn file_of(&self, program: &str) -> Option<&PathBuf> {
        self.programs.get(program).or(self.upkeep.get(program))
    }

    /// The index of the use that `is_upkeep`. It names no program, so no guest's command can match it.
    pub fn upkeep_index(&self) -> usize {
        self.uses.len() - 1
    }

    pub fn use_at(&self, index: usize) -> &Use {
        self.uses[index].get_ref()
    }
}
