//! `louver ghost enroll` and `withdraw`. To *enrol* a manifest is to let one VM run its programs as ghosts.
//!
//! The programs, their loaders and libraries, and the manifest's other files are copied into the store, each named by
//! its BLAKE3 digest. A record of the paths and digests is authenticated with the host's secret. A worker builds its
//! root from that record alone, so a later change to the originals does not reach a ghost.

use std::collections::HashSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use glob::Pattern;
use louver_elf::{self as elf, Elf, Executable, Flaw};

use super::{Enrolment, Settings, Shelf, Store, now};
use crate::Result;
use crate::error::{Doing, refuse};
use crate::files::{FORMAT, make_directory, names, replace, to_json};
use crate::layout::{self, ENROLLED, Entry, MERGED, Tree};
use crate::manifest::{self, Manifest, Patterns};

const MAX_FILES: usize = 50_000;
const MAX_BYTES: u64 = 4 << 30;
const LOADERS_DIRECTORIES: [&str; 2] = ["/usr/lib/x86_64-linux-gnu", "/usr/lib"];

pub enum Source {
    Directory(PathBuf),
    Packages(Vec<PathBuf>),
}

struct Gathering<'a> {
    root: &'a Path,
    store: &'a Store,
    tree: Tree,
    bytes: u64,
}

/// Debian's packages still put some files in /lib and /bin, which is under /usr to a ghost.
fn places(root: &Path, path: &Path) -> [PathBuf; 2] {
    let inner = path.strip_prefix("/").unwrap_or(path);
    let unmerged = inner
        .strip_prefix("usr")
        .ok()
        .filter(|it| MERGED.iter().any(|top| it.starts_with(top)));
    [root.join(inner), root.join(unmerged.unwrap_or(inner))]
}

impl Gathering<'_> {
    /// The file's path without links, where it is now, and the links on the way.
    fn find(&self, path: &Path) -> Option<(PathBuf, PathBuf, Tree)> {
        let mut links = Tree::new();
        let resolved = layout::resolve(path, |path| {
            if let Some(Entry::Link(target)) = self.tree.get(path) {
                return Some(target.clone());
            }
            let [merged, unmerged] = places(self.root, path);
            let target = fs::read_link(merged).ok().or_else(|| {
                fs::read_link(unmerged)
                    .ok()
                    .filter(|_| path.iter().count() > 3)
            })?;
            links.insert(path.into(), Entry::Link(target.clone()));
            Some(target)
        });
        let source = places(self.root, &resolved)
            .into_iter()
            .find(|it| it.symlink_metadata().is_ok_and(|it| it.is_file()))?;
        Some((resolved, source, links))
    }

    fn insert(&mut self, path: &Path, entry: Entry) -> Result<()> {
        if !ENROLLED.iter().any(|top| path.starts_with(top)) || path.to_str().is_none() {
            refuse!(
                "{path:?} cannot be enrolled: it must be under /usr or /etc, with a name in UTF-8"
            );
        }
        if self.tree.len() > MAX_FILES || self.bytes > MAX_BYTES {
            refuse!("a group has at most {MAX_FILES} files, of 4 GiB");
        }
        let parents = path.ancestors().skip(1).filter(|it| it.parent().is_some());
        self.tree
            .extend(parents.map(|it| (it.into(), Entry::Directory)));
        self.tree.insert(path.into(), entry);
        Ok(())
    }

    fn keep(&mut self, bytes: &[u8]) -> Result<Entry> {
        let (blake3, size) = (blake3::hash(bytes).to_string(), bytes.len() as u64);
        let object = self.store.objects().join(&blake3);
        if !fs::read(&object).is_ok_and(|kept| kept == bytes) {
            // One sync at the end does for all.
            let partial = object.with_extension("part");
            (fs::write(&partial, bytes))
                .and_then(|()| fs::set_permissions(&partial, Permissions::from_mode(0o644)))
                .and_then(|()| fs::rename(&partial, &object))
                .doing(format_args!("write {object:?}"))?;
        }
        self.bytes += size;
        Ok(Entry::File { blake3, size })
    }

    /// What a file needs in order to run: its interpreter, and for each library the paths at which it may be.
    fn needs(path: &Path, bytes: &[u8]) -> std::result::Result<Vec<Vec<PathBuf>>, Flaw> {
        if let Some(line) = bytes.strip_prefix(b"#!") {
            let line = String::from_utf8_lossy(&line[..line.len().min(256)]);
            return Ok(Vec::from_iter(
                line.split_whitespace().next().map(|it| vec![it.into()]),
            ));
        }
        let executable = match Executable::parse(bytes) {
            Err(Flaw::NotElf | Flaw::NotProgram | Flaw::Foreign) => return Ok(Vec::new()),
            other => other?,
        };
        let loader = executable
            .interpreter
            .and_then(|(start, size)| bytes.get(start as usize..)?.get(..size as usize));
        let loader =
            loader.map(|it| vec![String::from_utf8_lossy(it).trim_end_matches('\0').into()]);
        let (needed, run_paths) = Elf::parse(bytes)?.needs()?;
        let origin = path.parent().unwrap_or(path).to_string_lossy();
        let own = run_paths
            .join(":")
            .replace("${ORIGIN}", &origin)
            .replace("$ORIGIN", &origin);
        let searched = Vec::from_iter(
            own.split(':')
                .filter(|it| it.starts_with('/'))
                .chain(LOADERS_DIRECTORIES),
        );
        let libraries = needed
            .iter()
            .map(|name| searched.iter().map(|it| Path::new(it).join(name)).collect());
        Ok(loader.into_iter().chain(libraries).collect())
    }

    /// Returns whether there is such a file.
    fn add(&mut self, path: &Path) -> Result<bool> {
        let Some((path, source, links)) = self.find(path) else {
            return Ok(false);
        };
        links
            .into_iter()
            .try_for_each(|(path, link)| self.insert(&path, link))?;
        if self.tree.contains_key(&path) {
            return Ok(true);
        }
        if source
            .metadata()
            .is_ok_and(|about| about.len() > elf::MAX_BYTES)
        {
            refuse!("{source:?} is larger than 1 GiB");
        }
        let bytes = fs::read(&source).doing(format_args!("read {source:?}"))?;
        let entry = self.keep(&bytes)?;
        self.insert(&path, entry)?;
        'needs: for choices in Self::needs(&path, &bytes).doing(format_args!("enrol {source:?}"))? {
            for choice in &choices {
                if self.add(choice)? {
                    continue 'needs;
                }
            }
            refuse!(
                "{path:?} needs {:?}, which is missing",
                choices[0].file_name().unwrap_or_default()
            );
        }
        Ok(true)
    }

    fn add_matches(&mut self, pattern: &Pattern) -> Result<()> {
        let root = PathBuf::from(Pattern::escape(&self.root.to_string_lossy()));
        for place in HashSet::from(places(&root, pattern.as_str().as_ref())) {
            let found = glob::glob_with(&place.to_string_lossy(), Patterns::FOR_PATHS)
                .doing("search for files")?;
            for path in found.flatten() {
                self.add(&Path::new("/").join(path.strip_prefix(self.root).unwrap_or(&path)))?;
            }
        }
        Ok(())
    }
}

fn gather(store: &Store, root: &Path, manifest: &Manifest) -> Result<Tree> {
    let merged = MERGED.map(|top| {
        (
            Path::new("/").join(top),
            Entry::Link(Path::new("usr").join(top)),
        )
    });
    let root = &root.canonicalize().doing(format_args!("find {root:?}"))?;
    let mut gathering = Gathering {
        root,
        store,
        tree: merged.into(),
        bytes: 0,
    };
    for (path, text) in &manifest.texts {
        let entry = gathering.keep(text.as_bytes())?;
        gathering.insert(&layout::resolve(path, |_| None), entry)?;
    }
    for path in manifest.programs.values().chain(manifest.upkeep.values()) {
        if !gathering.add(path)? {
            refuse!("the program {path:?} is missing; install its package, or name it with --deb");
        }
    }
    manifest
        .files
        .0
        .iter()
        .try_for_each(|pattern| gathering.add_matches(pattern))?;
    // GCC finds its parts by looking for its own name in PATH.
    for (name, path) in &manifest.programs {
        let named = Path::new("/usr/bin").join(name);
        if !gathering.tree.contains_key(&named) && manifest::is_name(name) {
            gathering.insert(&named, Entry::Link(path.clone()))?;
        }
    }
    Ok(gathering.tree)
}

fn unpack(packages: &[PathBuf], into: &Path) -> Result<()> {
    make_directory(into)?;
    for package in packages {
        let whole = std::path::absolute(package).doing("find a package")?;
        let run = Command::new("dpkg-deb")
            .arg("--extract")
            .arg(whole)
            .arg(into)
            .output()
            .doing("run dpkg-deb")?;
        if !run.status.success() {
            refuse!(
                "cannot unpack {package:?}: {:?}",
                String::from_utf8_lossy(&run.stderr).trim()
            );
        }
    }
    Ok(())
}

impl Store {
    /// Removes the stored files that no enrolment names. If an enrolment is damaged it may still name some, so then all
    /// stay.
    fn drop_unused_objects(&self) -> Result<()> {
        let mut used = HashSet::new();
        for shelf in self.shelves() {
            for group in shelf.groups() {
                used.extend(
                    shelf
                        .enrolment(&group)?
                        .0
                        .tree
                        .into_values()
                        .filter_map(|entry| match entry {
                            Entry::File { blake3, .. } => Some(blake3),
                            _ => None,
                        }),
                );
            }
        }
        let mut unused = names(&self.objects())
            .into_iter()
            .filter(|name| !used.contains(name));
        unused
            .try_for_each(|name| fs::remove_file(self.objects().join(name)))
            .doing("remove an unused file")
    }
}

impl Shelf {
    /// Returns the group's name. It replaces an earlier enrolment, and keeps its sealed data.
    pub fn enrol(
        &self,
        manifest: &Path,
        source: &Source,
        quota_mib: Option<u64>,
    ) -> Result<String> {
        let text = manifest::load(manifest)?;
        let (manifest, _lock) = (Manifest::parse(text.as_bytes())?, self.store.lock()?);
        let group = manifest.name();
        for other in self.groups().iter().filter(|other| *other != group) {
            let programs = self
                .enrolment(other)
                .map(|(_, it)| it.programs)
                .unwrap_or_default();
            if let Some(name) = programs
                .keys()
                .find(|name| manifest.programs.contains_key(*name))
            {
                refuse!("the group {other} already has a program {name:?}");
            }
        }
        // A worker is handed this directory, and is another user.
        make_directory(&self.store.objects())?;
        fs::set_permissions(self.store.objects(), Permissions::from_mode(0o711))
            .doing("open the store to workers")?;
        let tree = match source {
            Source::Directory(root) => gather(&self.store, root, &manifest)?,
            Source::Packages(packages) => {
                let root = self.store.top.join("unpacked");
                let _ = fs::remove_dir_all(&root);
                let tree =
                    unpack(packages, &root).and_then(|()| gather(&self.store, &root, &manifest));
                let _ = fs::remove_dir_all(&root);
                tree?
            }
        };
        fs::File::open(self.store.objects())
            .and_then(|it| Ok(rustix::fs::syncfs(it)?))
            .doing("save the files")?;

        let record = to_json(&Enrolment {
            format: FORMAT,
            vm: self.vm.clone(),
            enrolled: now(),
            manifest: text,
            tree,
        })?;
        let signature = self.signature(&record).to_string();
        make_directory(&self.group_path(group))?;
        replace(
            &self.enrolment_path(group),
            &[signature.as_bytes(), b"\n", &record].concat(),
        )?;
        if let Some(quota_mib) = quota_mib {
            replace(
                &self.top.join("settings.json"),
                &to_json(&Settings {
                    format: FORMAT,
                    quota_mib,
                })?,
            )?;
        }
        let _ = self.store.drop_unused_objects();
        self.audit("enrolled", &[("group", &group)])
            .map(|()| group.into())
    }

    /// Its sealed data stays, for a later enrolment.
    pub fn withdraw(&self, group: &str) -> Result<()> {
        let _lock = self.store.lock()?;
        if !self.groups().iter().any(|it| it == group) {
            refuse!("{group:?} is not enrolled for {}", self.vm);
        }
        fs::remove_file(self.enrolment_path(group)).doing("remove the enrolment")?;
        let _ = self.store.drop_unused_objects();
        self.audit("withdrawn", &[("group", &group)])
    }
}
