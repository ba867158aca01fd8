//! Turns the command line of `louver lib run` into a `Plan`: the back end, the users, and each library's manifest, file
//! and data. It reads files, and refuses options that do not fit together, but changes nothing.
//!
//! The launcher makes the plan once, and sends it to each library's helper process, so that all act on the same paths
//! and the same text of each manifest.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use louver_crossing::{Address, Permits};
use louver_manifest::{Level, Manifest, Sees};
use rustix::process::geteuid;
use serde::{Deserialize, Serialize};

use crate::error::{Doing, refuse};
use crate::promise::Promise;
use crate::rights::User;
use crate::{Backend, Error, Result, aliases, backend, locate, mounts, promise, stub, variables};

const MAX_LIBRARIES: usize = louver_crossing::keys::MAX_DOMAINS;
const MAX_DIRECTORIES: usize = 64;

#[derive(Default)]
pub struct Options {
    pub protect: Vec<PathBuf>,
    pub backend: Option<Backend>,
    /// Each is DIRECTORY or NAME=DIRECTORY.
    pub data: Vec<OsString>,
    pub share: Vec<PathBuf>,
    pub user: Option<String>,
    pub library_user: Option<String>,
    pub capabilities: Vec<String>,
    pub is_quiet: bool,
    pub counts_calls: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub backend: Backend,
    pub libraries: Vec<Protected>,
    pub shared: Vec<PathBuf>,
    /// Whom the program and the libraries run as. Both are there if the launcher is root, and neither otherwise.
    pub user: Option<User>,
    pub library_user: Option<User>,
    pub runtime: PathBuf,
    pub counts_calls: bool,
    pub has_fuse: bool,
    /// The launcher's environment, which the libraries get.
    pub environment: Vec<(OsString, OsString)>,
}

/// One protected library. Its paths are canonical, but for `names`.
#[derive(Serialize, Deserialize)]
pub struct Protected {
    pub name: String,
    pub manifest: String,
    pub promise: Promise,
    pub permits: Permits,
    pub file: PathBuf,
    /// The paths by which programs find the file, and will find its next version.
    pub names: Vec<PathBuf>,
    pub soname: Option<String>,
    pub data: Vec<PathBuf>,
    /// Where other mounts show some of the data.
    pub aliases: Vec<PathBuf>,
    pub reads: Vec<PathBuf>,
    pub address: Address,
    pub sees_caller: bool,
}

fn directory(path: &Path) -> Result<PathBuf> {
    let found = path
        .canonicalize()
        .doing(format_args!("find the directory {path:?}"))?;
    if !found.is_dir() || found.parent().is_none() {
        refuse!("{path:?} is not a directory, or is the root");
    }
    Ok(found)
}

/// Reads the manifest that a `--protect` names, and finds its library. The result's `data` is still the manifest's.
fn read(source: &Path) -> Result<(Protected, Manifest)> {
    let locate::Found {
        text,
        manifest,
        base,
        library: found,
    } = locate::manifest(source)?;
    let file = found
        .canonicalize()
        .doing(format_args!("find the library {found:?}"))?;
    let soname = locate::read_library(&file)?.soname;
    let by_soname = soname
        .iter()
        .flat_map(|name| [found.with_file_name(name), file.with_file_name(name)]);
    let mut names =
        Vec::from_iter(by_soname.filter(|path| path.canonicalize().is_ok_and(|it| it == file)));
    names.extend([found, file.clone()]);
    names.sort();
    names.dedup();
    let mut text = String::from_utf8_lossy(&text).into_owned();
    let variables = match &manifest.environment {
        Some(listed) => listed.clone(),
        None => {
            let found = variables::read_by(&file)?;
            // Both sides of a call parse this text, so the key joins it.
            text = format!(
                "environment = {found:?}\n{}",
                text.trim_start_matches('\u{feff}')
            );
            found
        }
    };
    let permits = Permits {
        calls_in_registers: variables.is_empty() && !variables::needs_messages(&file)?,
        is_self_contained: variables.is_empty() && variables::is_self_contained(&file)?,
        ..Permits::default()
    };
    let protected = Protected {
        name: manifest.name.clone(),
        manifest: text,
        promise: Promise::default(),
        permits,
        file,
        names,
        soname,
        aliases: Vec::new(),
        data: manifest.data.iter().map(|path| base.join(path)).collect(),
        reads: (manifest
            .reads
            .iter()
            .flat_map(|path| base.join(path).canonicalize()))
        .collect(),
        sees_caller: manifest.sees == Sees::Caller,
        address: Address {
            name: format!(
                "louver-{:x}",
                u128::from_le_bytes(louver_sys::random().doing("get random bytes")?)
            ),
            password: louver_sys::random().doing("get random bytes")?,
            owner: geteuid().as_raw(),
        },
    };
    Ok((protected, manifest))
}

fn assign_data(libraries: &mut [Protected], choices: &[OsString]) -> Result<()> {
    let mut chosen = vec![Vec::new(); libraries.len()];
    for choice in choices {
        let named = libraries.iter().enumerate().find_map(|(index, library)| {
            let rest = choice.as_bytes().strip_prefix(library.name.as_bytes())?;
            Some((index, OsStr::from_bytes(rest.strip_prefix(b"=")?)))
        });
        match named.or((libraries.len() == 1).then_some((0, choice))) {
            Some((index, path)) => chosen[index].push(PathBuf::from(path)),
            None => refuse!("say whose {choice:?} is, as --data NAME=DIRECTORY"),
        }
    }
    for (library, chosen) in libraries.iter_mut().zip(chosen) {
        let paths = if chosen.is_empty() {
            &library.data
        } else {
            &chosen
        };
        if paths.len() > MAX_DIRECTORIES {
            refuse!(
                "{} may have at most {MAX_DIRECTORIES} directories",
                library.name
            );
        }
        let mut data = paths
            .iter()
            .map(|path| directory(path))
            .collect::<Result<Vec<_>>>()?;
        data.sort();
        data.dedup_by(|inner, outer| inner.starts_with(outer));
        aliases::refuse_outside_links(&data)?;
        library.aliases = aliases::other_mounts(&data)?;
        library.data = data;
    }
    Ok(())
}

fn users(options: &Options) -> Result<(Option<User>, Option<User>)> {
    let library_user = options.library_user.as_ref().or(options.user.as_ref());
    match (&options.user, library_user, geteuid().is_root()) {
        (Some(user), Some(other), true) => {
            Ok((Some(User::named(user)?), Some(User::named(other)?)))
        }
        (_, _, true) => {
            refuse!("nothing can be kept from root; name the program's user with --user")
        }
        (_, None, false) => Ok((None, None)),
        (_, _, false) => refuse!("only root can give --user or --library-user"),
    }
}

impl Protected {
    pub fn parsed(&self) -> Result<Manifest> {
        Manifest::parse(self.manifest.as_bytes())
            .map_err(|mistake| Error::Manifest((&self.name).into(), mistake))
    }

    /// The directories that only it can open files in.
    pub fn hidden(&self) -> impl Iterator<Item = &PathBuf> {
        self.data.iter().chain(&self.aliases)
    }

    /// The public functions that it exports and its manifest lacks.
    pub fn undeclared(&self, manifest: &Manifest) -> Result<Vec<String>> {
        let declared = HashSet::<&str>::from_iter(manifest.functions.iter().map(|it| &it.name[..]));
        let exports = locate::read_library(&self.file)?.functions;
        Ok(exports
            .iter()
            .map(stub::export_name)
            .filter(|name| !declared.contains(&name[..]) && manifest.is_public(name))
            .collect())
    }

    /// The variables that the library gets beside the launcher's. `TMPDIR` is in its data, since temporary files would
    /// be out of its reach anywhere else.
    pub fn environment(&self) -> impl Iterator<Item = (&str, &PathBuf)> {
        self.data.iter().take(1).map(|path| ("TMPDIR", path))
    }
}

impl Plan {
    pub fn new(options: &Options) -> Result<Self> {
        if let Some(extra) = options.protect.get(MAX_LIBRARIES) {
            refuse!(
                "{extra:?} is one too many: a program can have {MAX_LIBRARIES} protected libraries"
            );
        }
        if options.share.len() > MAX_DIRECTORIES {
            refuse!("at most {MAX_DIRECTORIES} directories may be shared");
        }
        let all = options.protect.iter().map(|source| read(source));
        let (mut libraries, manifests): (Vec<_>, Vec<_>) = all.collect::<Result<_>>()?;
        let backend = backend::choose(options.backend, &manifests)?;
        assign_data(&mut libraries, &options.data)?;
        let (user, library_user) = users(options)?;
        let mut plan = Self {
            backend,
            libraries,
            shared: options
                .share
                .iter()
                .map(|path| directory(path))
                .collect::<Result<_>>()?,
            user,
            library_user,
            runtime: locate::runtime()?,
            counts_calls: options.counts_calls,
            has_fuse: mounts::has_fuse(),
            environment: std::env::vars_os().collect(),
        };
        plan.check_overlaps()?;

        if options.backend.is_none() && promise::needs_own_instances(&plan, &manifests)? {
            plan.backend = backend::choose(Some(Backend::Process), &manifests).unwrap_or(backend);
        }
        let mut resistant = 0;
        for index in 0..manifests.len() {
            let promise = promise::make(&plan, index, &manifests)?;
            resistant |=
                u64::from(promise.resists_hostile_caller && plan.backend != Backend::Process)
                    << index;
            plan.libraries[index].promise = promise;
        }
        // A second user shows that the operator wants the second level, even if something else stands in its way.
        let has_two_users = promise::separate_user(&plan).is_some();
        for (Protected { permits, .. }, manifest) in plan.libraries.iter_mut().zip(&manifests) {
            permits.trusts_caller = !has_two_users || manifest.level == Level::StrayAccesses;
            permits.calls_in_registers &= plan.backend != Backend::Process;
            (permits.has_neighbours, permits.counts_calls) =
                (manifests.len() > 1, options.counts_calls);
            permits.resistant = resistant;
        }
        Ok(plan)
    }

    fn check_overlaps(&self) -> Result<()> {
        let cwd = std::env::current_dir().doing("find the current directory")?;
        for (index, library) in self.libraries.iter().enumerate() {
            let others = self
                .libraries
                .iter()
                .enumerate()
                .filter(|(other, _)| *other != index);
            let others = Vec::from_iter(others.map(|(_, other)| other));
            if others
                .iter()
                .any(|other| other.name == library.name || other.file == library.file)
            {
                refuse!("{} is there twice, by its name or its file", library.name);
            }
            let mut needed = (others.iter().flat_map(|other| &other.data))
                .chain(self.libraries.iter().map(|each| &each.file))
                .chain(&self.shared)
                .chain([&cwd, &self.runtime]);
            if let Some(path) =
                needed.find(|path| library.hidden().any(|data| path.starts_with(data)))
            {
                refuse!("{path:?} would be hidden with the data of {}", library.name);
            }
        }
        Ok(())
    }

    /// The zones and locales that the launcher's environment names by their paths, which a library may therefore read.
    pub fn zones_and_locales(&self) -> Vec<PathBuf> {
        let named = self
            .environment
            .iter()
            .filter(|(name, _)| name == "TZ" || name == "TZDIR" || name == "LOCPATH");
        named
            .flat_map(|(_, value)| std::env::split_paths(value))
            .filter(|path| path.is_absolute())
            .collect()
    }

    /// The path of the program that loads a library in its caller's address space.
    pub fn host(&self) -> PathBuf {
        self.runtime.with_file_name("louver-host")
    }

    /// The path of the monitor of the `pagetable` and `vmfunc` back ends.
    pub fn cell(&self) -> PathBuf {
        self.runtime.with_file_name("louver-cell")
    }
}
