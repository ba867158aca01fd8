//! Builds a ghost's environment from the guest's variables, which are not trusted. The daemon does so as it admits a
//! launch.
//!
//! - A variable that chooses a time zone or a locale is passed, along with the host's own files for that choice.
//! - One that the manifest lists for this command is passed.
//! - Any other that would change the program's result refuses the launch, so that the program does not silently do
//!   something else than the user asked.
//! - The rest are dropped, but for a numeric `COLUMNS` or `LINES`.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use louver_protocol::wire::{Bytes, Hello};
use louver_sys::locale::{self, CATEGORIES};
use walkdir::WalkDir;

use crate::Result;
use crate::error::{Doing, refuse};
use crate::layout::{Entry, Layout, PRIVATE, Tree};
use crate::manifest::{Manifest, Use, quoted};
use crate::orders::{Surroundings, bytes_of};

/// Every machine has it, and it differs from any other UTF-8 locale only in language and order.
const PLAIN_UTF8: &str = "C.UTF-8";
const MAX_SUPPLIED: usize = 32 << 20;
/// What every login has. They describe the user's session, and its services, which no ghost can reach. Each `*` is the
/// rest of a name.
const SESSION: [&str; 25] = [
    "PATH",
    "HOME",
    "USER",
    "LOGNAME",
    "TMPDIR",
    "TMP",
    "TEMP",
    "TERM",
    "SHELL",
    "PWD",
    "OLDPWD",
    "SHLVL",
    "MAIL",
    "HOSTNAME",
    "DISPLAY",
    "WAYLAND_DISPLAY",
    "XAUTHORITY",
    "COLORTERM",
    "LS_COLORS",
    "GPG_TTY",
    "DBUS_*",
    "SSH_*",
    "XDG_RUNTIME_DIR",
    "XDG_SESSION_*",
    "LD_*",
];

/// libc reads these for any program.
const OF_LIBC: [&str; 7] = [
    "TZDIR",
    "LOCPATH",
    "DATEMSK",
    "POSIXLY_CORRECT",
    "HOSTALIASES",
    "LOCALDOMAIN",
    "RES_OPTIONS",
];
/// The size of the user's screen, which is harmless if it is a number.
const OF_SCREEN: [&[u8]; 2] = [b"COLUMNS", b"LINES"];

pub type Variables = BTreeMap<Bytes, Bytes>;

/// Splits the payload of a proxy's hello into its variables.
pub fn parse(payload: &[u8]) -> Variables {
    let entries = payload.split(|byte| *byte == 0).filter_map(|entry| {
        let (name, value) = entry.split_at(entry.iter().position(|byte| *byte == b'=')?);
        Some((name.into(), value[1..].into()))
    });
    entries.collect()
}

/// For a manifest that lists no `refused_variables`: the strings in its programs and libraries that could be the names
/// of variables. libc's own strings say nothing of the program.
pub fn names_in(tree: &Tree, objects: &Path) -> HashSet<Bytes> {
    let is_libc = |path: &Path| {
        path.file_name()
            .is_some_and(|it| it == "libc.so.6" || it.as_bytes().starts_with(b"ld-linux"))
    };
    let mut names = HashSet::new();
    for (path, entry) in tree {
        if let Entry::File { blake3, .. } = entry
            && !is_libc(path)
        {
            let bytes = std::fs::read(objects.join(blake3)).unwrap_or_default();
            if bytes.starts_with(b"\x7fELF") {
                names.extend(louver_elf::variable_names(&bytes).map(Vec::from));
            }
        }
    }
    names
}

fn is_of_session(name: &[u8]) -> bool {
    SESSION.iter().any(|it| {
        it.strip_suffix('*').map_or(it.as_bytes() == name, |start| {
            name.starts_with(start.as_bytes())
        })
    })
}

pub struct Launch<'a> {
    pub hello: &'a Hello,
    pub manifest: &'a Manifest,
    pub rules: &'a Use,
    pub layout: &'a Layout<'a>,
    /// What `names_in` has found, if the manifest lists none.
    pub names_in_code: Option<&'a HashSet<Bytes>>,
}

impl Launch<'_> {
    fn usual(&self) -> Variables {
        let (user, temporary) = (&self.hello.user, format!("{PRIVATE}/tmp"));
        let usual = [
            ("PATH", "/usr/bin"),
            ("TMPDIR", &temporary),
            ("HOME", &user.home),
            ("USER", &user.name),
            ("LOGNAME", &user.name),
        ];
        let terminal = self.hello.terminal_type.as_deref().map(|it| ("TERM", it));
        let own = self
            .manifest
            .environment
            .iter()
            .map(|(name, value)| (&**name, &**value));
        (usual.into_iter().chain(terminal).chain(own))
            .map(|(name, value)| (name.into(), value.into()))
            .collect()
    }

    fn would_change_result(&self, name: &[u8]) -> bool {
        let is_listed = self
            .manifest
            .refused_variables
            .iter()
            .flatten()
            .map(String::as_str)
            .chain(OF_LIBC)
            .any(|it| it.as_bytes() == name);
        is_listed
            || (self.names_in_code.is_some_and(|all| all.contains(name)) && !is_of_session(name))
    }

    /// The sealed directory, if that is what a variable such as GNUPGHOME names.
    fn as_sealed_directory(&self, value: &[u8]) -> Option<Bytes> {
        let (directory, named) = (
            Path::new(OsStr::from_bytes(&self.hello.directory)),
            Path::new(OsStr::from_bytes(value)),
        );
        let whole = named
            .strip_prefix("~")
            .map_or(directory.join(named), |inner| {
                Path::new(&self.hello.user.home).join(inner)
            });
        self.layout
            .sealed
            .as_deref()
            .filter(|top| *top == self.layout.resolve(&whole))
            .map(bytes_of)
    }

    /// A manifest that sets one of the locale's variables has chosen the locale.
    fn is_set_by_manifest(&self, name: &[u8]) -> bool {
        let is_locales = |name: &[u8]| locale::is_variable(name) && name != b"TZ";
        self.manifest
            .environment
            .keys()
            .any(|it| it.as_bytes() == name || (is_locales(name) && is_locales(it.as_bytes())))
    }

    fn choose_variables(&self, guests: &Variables) -> Result<Variables> {
        let mut all = self.usual();
        for (name, value) in guests
            .iter()
            .filter(|(name, _)| !self.is_set_by_manifest(name))
        {
            let passed = match () {
                _ if locale::is_variable(name) && locale::is_harmless(name, value) => value.clone(),
                _ if locale::is_variable(name) => refuse!(
                    "{} is {}, and a ghost takes only the names of installed zones and locales",
                    quoted(name),
                    quoted(value)
                ),
                _ if self.rules.variables.iter().any(|it| it.as_bytes() == name) => value.clone(),
                _ if OF_SCREEN.contains(&&name[..]) && value.iter().all(u8::is_ascii_digit) => {
                    value.clone()
                }
                _ if value.is_empty() || !self.would_change_result(name) => continue,
                _ => match self.as_sealed_directory(value) {
                    Some(top) => top,
                    None => refuse!(
                        "the variable {} would change what the program does, and the manifest of {} does not pass it; unset it",
                        quoted(name),
                        self.manifest.name()
                    ),
                },
            };
            all.insert(name.clone(), passed);
        }
        Ok(all)
    }

    fn is_guests(&self, path: &str) -> bool {
        self.rules.guest_paths.has_path(path.as_ref())
    }

    fn has_guest(&self, name: &str) -> bool {
        self.hello.installed.iter().any(|it| it == name)
    }

    /// A ghost has no /etc/localtime, so the guest's goes by its name.
    fn settle_zone(&self, all: &mut Variables) -> Result<Option<PathBuf>> {
        let named = all
            .get(&b"TZ"[..])
            .map(|it| locale::zone_name(it).map(|it| String::from_utf8_lossy(it).into_owned()));
        let name = match named {
            Some(Some(name)) if name != locale::LOCAL_ZONE => name,
            Some(None) => return Ok(None),
            _ => {
                let is_name = |it: &&String| {
                    locale::zone_name(it.as_bytes()) == Some(it.as_bytes()) && !it.starts_with('/')
                };
                let is_there = self.is_guests(locale::LOCAL_ZONE)
                    || self.layout.tree.contains_key(Path::new(locale::LOCAL_ZONE));
                let Some(name) = self
                    .hello
                    .zone
                    .as_ref()
                    .filter(is_name)
                    .filter(|_| !is_there)
                else {
                    return Ok(None);
                };
                all.insert(b"TZ".into(), name.clone().into());
                name.clone()
            }
        };
        let file = locale::zone_file(&name);
        if file.is_none()
            && self.has_guest(&name)
            && !self.is_guests(&format!("{}{name}", locale::ZONES))
        {
            refuse!("the host lacks the time zone {name:?}; its operator can install tzdata");
        }
        Ok(file)
    }

    /// The host's places of the locales that are in force. One that the guest lacks too fails as it would there.
    fn settle_locales(&self, all: &mut Variables) -> Result<BTreeSet<PathBuf>> {
        let in_force = |category: &str| {
            ["LC_ALL", category, "LANG"]
                .into_iter()
                .find(|it| all.get(it.as_bytes()).is_some_and(|it| !it.is_empty()))
                .map(Bytes::from)
        };
        let mut places = BTreeSet::new();
        for variable in BTreeSet::from_iter(
            CATEGORIES
                .iter()
                .filter_map(|(_, category)| in_force(category)),
        ) {
            let name = String::from_utf8_lossy(&all[&variable]).into_owned();
            let is_wanted = self.has_guest(&name) && locale::is_locale_name(name.as_bytes());
            if !is_wanted || self.is_guests("/usr/lib/locale/locale-archive") {
                continue;
            }
            let is_utf8 = name.to_lowercase().replace('-', "").contains(".utf8");
            let is_plain = self.manifest.needs_only_charset && is_utf8;
            match locale::locale_place(if is_plain { PLAIN_UTF8 } else { &name }) {
                Some(place) => places.insert(place),
                None => refuse!(
                    "the host lacks the locale {name:?}; its operator can install it, or you can set LC_ALL={PLAIN_UTF8}"
                ),
            };
            if is_plain {
                all.insert(variable, PLAIN_UTF8.into());
            }
        }
        Ok(places)
    }

    pub fn surroundings(&self, guests: &Variables) -> Result<Surroundings> {
        let mut all = self.choose_variables(guests)?;
        let (zone, locales) = (self.settle_zone(&mut all)?, self.settle_locales(&mut all)?);
        let mut files = Vec::new();
        for entry in zone
            .iter()
            .chain(&locales)
            .flat_map(|top| WalkDir::new(top).follow_links(true))
            .flatten()
        {
            if entry.file_type().is_file() {
                let path = entry.into_path();
                if path
                    .metadata()
                    .is_ok_and(|it| it.len() > MAX_SUPPLIED as u64)
                {
                    refuse!("the host's {path:?} is larger than 32 MiB; set LC_ALL={PLAIN_UTF8}");
                }
                let bytes = std::fs::read(&path).doing(format_args!("read the host's {path:?}"))?;
                files.push((path, bytes.into()));
            }
        }
        Ok(Surroundings {
            variables: Vec::from_iter(
                all.into_iter()
                    .map(|(name, value)| [name, value].join(&b'=')),
            ),
            files,
        })
    }
}
