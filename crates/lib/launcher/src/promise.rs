//! Decides which level of protection a library really has, and words the line that tells the operator. The first level
//! contains stray accesses, and the second resists a hostile caller.
//!
//! The manifest's level is only an upper bound. A library trusts its files, and a hostile program could have any
//! process of its user change them. So the second level also needs a separate user, data that only that user can open,
//! and no file of the library's that the program's user can replace.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use louver_manifest::{Level, Manifest};
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use crate::error::refuse;
use crate::plan::{Plan, Protected};
use crate::rights::User;
use crate::{Backend, Result, locate, variables};

const WRITE: u32 = 0o2;
const ANY_ACCESS: u32 = 0o7;
const MAX_READ_FILES: usize = 4096;
const MAX_NAMES_SHOWN: usize = 3;

#[derive(Default, Serialize, Deserialize)]
pub struct Promise {
    pub resists_hostile_caller: bool,
    /// What the operator is told.
    pub line: String,
    /// The command line asks for the second level, and something that it does not show stands in the way. That is said
    /// even under --quiet.
    pub is_surprising: bool,
}

/// Why a library has only the first level.
enum Flaw {
    /// The manifest or the command line says so.
    Chosen(String),
    Found(String),
}

/// Whether any process of that user's could have some of this access, even one that Louver has not started.
fn may_have(user: &User, path: &Path, access: u32) -> bool {
    let Ok(about) = path.metadata() else {
        return true;
    };
    // An ACL's entries show only in the group's bits.
    let has_acl = rustix::fs::getxattr(path, "system.posix_acl_access", &mut [0u8; 0]).is_ok();
    let as_group = if has_acl || user.groups.contains(&about.gid()) {
        access << 3
    } else {
        0
    };
    about.uid() == user.uid || about.mode() & (access | as_group) != 0
}

fn may_replace(user: &User, path: &Path) -> bool {
    let is_sticky = |path: &Path| {
        path.metadata()
            .is_ok_and(|it| it.mode() & libc::S_ISVTX != 0 && it.uid() != user.uid)
    };
    may_have(user, path, WRITE)
        || (path.ancestors().skip(1)).any(|above| may_have(user, above, WRITE) && !is_sticky(above))
}

/// The paths that the library trusts, each by its name and by where that leads. One that does not exist counts by the
/// directory in which it could be made.
fn trusted(plan: &Plan, library: &Protected) -> Result<Vec<PathBuf>> {
    let mut all = locate::needs(&library.file)?;
    all.extend(
        [plan.runtime.clone(), plan.host(), plan.cell()]
            .into_iter()
            .filter(|it| it.exists()),
    );
    all.extend(library.data.iter().cloned());
    let zones_and_locales = plan.zones_and_locales();
    all.extend(zones_and_locales.iter().cloned());
    for read in library.reads.iter().chain(&zones_and_locales) {
        let within = WalkDir::new(read)
            .into_iter()
            .take(MAX_READ_FILES + 1)
            .flatten();
        let within = Vec::from_iter(within.map(walkdir::DirEntry::into_path));
        if within.len() > MAX_READ_FILES {
            refuse!("{read:?} has more than {MAX_READ_FILES} files to check");
        }
        all.extend(within);
    }
    let nearest = |path: &PathBuf| {
        Some(
            std::path::absolute(Path::new(".").join(path))
                .ok()?
                .ancestors()
                .find(|it| it.exists())?
                .to_owned(),
        )
    };
    let both = |path: PathBuf| [path.canonicalize().ok(), Some(path)];
    Ok(all
        .iter()
        .filter_map(nearest)
        .flat_map(both)
        .flatten()
        .collect())
}

/// The program's user, if the libraries have another.
pub fn separate_user(plan: &Plan) -> Option<&User> {
    (plan.user.as_ref()).filter(|user| plan.library_user.iter().all(|other| other.uid != user.uid))
}

/// A library has a user of its own only to keep its data from the program's.
fn refuse_open_data(plan: &Plan, library: &Protected) -> Result<()> {
    let Some(user) = separate_user(plan) else {
        return Ok(());
    };
    match library
        .hidden()
        .find(|path| may_have(user, path, ANY_ACCESS))
    {
        Some(path) => refuse!(
            "{path:?} is open to {:?}, so any other process of that user could reach the data of {}; give it to the library's user, with mode 700",
            user.name,
            library.name
        ),
        None => Ok(()),
    }
}

fn flaw(plan: &Plan, library: &Protected, level: Level) -> Option<Flaw> {
    let chosen = |text: String| Some(Flaw::Chosen(text));
    if level == Level::StrayAccesses {
        return chosen("its manifest promises no more".into());
    }
    let Some(first) = library.data.first() else {
        return chosen("without --data it shares the program's files".into());
    };
    let Some(user) = separate_user(plan) else {
        return chosen(format!(
            "{first:?} is hidden, but open to the program's user"
        ));
    };
    let found = match trusted(plan, library) {
        Ok(all) => (all.iter().find(|path| may_replace(user, path)))
            .map(|path| format!("the program's user can replace {path:?}")),
        Err(error) => Some(error.to_string()),
    };
    found.map(Flaw::Found).or_else(|| {
        chosen(format!(
            "it shares {:?} with the program",
            plan.shared.first()?
        ))
    })
}

/// The other protected libraries that this one is linked against, if it shares their instances with the program.
fn shared_callees(plan: &Plan, library: &Protected) -> Result<Vec<usize>> {
    if plan.backend == Backend::Process || plan.libraries.len() == 1 {
        return Ok(Vec::new());
    }
    let needed = locate::read_library(&library.file)?.needed;
    let files = Vec::from_iter(
        locate::needs(&library.file)?
            .iter()
            .flat_map(|it| it.canonicalize()),
    );
    let is_needed = |other: &Protected| {
        files.contains(&other.file) || other.soname.as_ref().is_some_and(|it| needed.contains(it))
    };
    let others = plan
        .libraries
        .iter()
        .enumerate()
        .filter(|(_, it)| it.file != library.file && is_needed(it));
    Ok(others.map(|(index, _)| index).collect())
}

/// Whether a library of the second level calls another, and so had better have an instance of that one to itself.
pub fn needs_own_instances(plan: &Plan, manifests: &[Manifest]) -> Result<bool> {
    for (library, manifest) in plan.libraries.iter().zip(manifests) {
        if flaw(plan, library, manifest.level).is_none()
            && !shared_callees(plan, library)?.is_empty()
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The part of the line about functions that the manifest lacks. A program can load more code at any time, so no check
/// of its imports can stand in for this.
fn describe_undeclared(names: &[String]) -> String {
    match names.len() {
        0 => String::new(),
        1..=MAX_NAMES_SHOWN => format!(
            "; a call of {}, which the manifest lacks, aborts",
            names.join(" or ")
        ),
        count => format!("; a call of any of the {count} functions that the manifest lacks aborts"),
    }
}

pub fn make(plan: &Plan, index: usize, manifests: &[Manifest]) -> Result<Promise> {
    let (library, manifest) = (&plan.libraries[index], &manifests[index]);
    refuse_open_data(plan, library)?;
    let (callees, name) = (shared_callees(plan, library)?, |it: &usize| {
        &plan.libraries[*it].name[..]
    });
    let is_weak = |it: &&usize| flaw(plan, &plan.libraries[**it], manifests[**it].level).is_some();
    let flaw = flaw(plan, library, manifest.level).or_else(|| {
        let weak = name(callees.iter().find(is_weak)?);
        Some(Flaw::Found(format!(
            "it calls {weak}, which does not resist a hostile caller"
        )))
    });
    let level = match &flaw {
        None if callees.is_empty() => "resists a hostile caller".into(),
        None => format!(
            "resists a hostile caller; it shares with the program all of {} but its own handles",
            Vec::from_iter(callees.iter().map(name)).join(" and ")
        ),
        Some(Flaw::Chosen(why) | Flaw::Found(why)) => format!("contains stray accesses; {why}"),
    };
    let is_leaky = plan.backend == Backend::Pku && louver_pku::is_leaky();
    let warning = if is_leaky {
        "; this processor is open to Meltdown-PK"
    } else {
        ""
    };
    let undeclared = describe_undeclared(&library.undeclared(manifest)?);
    let generator = variables::generator(&library.file)?
        .map(|name| format!("; it has a {name}() of its own, which the program cannot seed"));
    let generator = generator.unwrap_or_default();
    Ok(Promise {
        line: format!(
            "{}: {} back end: {level}{warning}{generator}{undeclared}",
            library.name, plan.backend
        ),
        resists_hostile_caller: flaw.is_none(),
        is_surprising: matches!(flaw, Some(Flaw::Found(_))),
    })
}
