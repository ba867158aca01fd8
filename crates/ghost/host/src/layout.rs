//! Tells whose a path is, as a ghost sees the file system. A path is one of three kinds:
//!
//! - The ghost's *own*: in its worker's private root, as the enrolled programs and libraries are.
//! - *Sealed*: in the directory of secret files that the guest holds only encrypted.
//! - The *guest's*: reached through the proxy.
//!
//! The daemon judges a command's arguments by this, and the worker each system call. Links are resolved by the enrolled
//! files alone, so the guest has no say in the answer.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::manifest::Patterns;

/// Enrolled files lie under these.
pub const ENROLLED: [&str; 2] = ["/usr", "/etc"];
/// Each of these, at the root, is a link to the directory of the same name under /usr.
pub const MERGED: [&str; 4] = ["bin", "lib", "lib64", "sbin"];
/// Under these, the guest is asked only for what a manifest lists.
const SYSTEM: [&str; 6] = ["/usr", "/etc", "/run", "/dev", "/proc", "/sys"];
pub const DEVICES: [&str; 4] = ["/dev/null", "/dev/zero", "/dev/random", "/dev/urandom"];
pub const PRIVATE: &str = "/run/ghost";
pub const TERMINAL: &str = "/dev/tty";
/// These are the ghost's own, whatever a manifest says.
const ALWAYS_OWN: [&str; 8] = [
    PRIVATE,
    "/proc",
    "/sys",
    "/etc/ld.so.cache",
    "/etc/ld.so.preload",
    "/etc/passwd",
    "/etc/group",
    "/etc/nsswitch.conf",
];
const ALWAYS_GUESTS: [&str; 6] = [
    TERMINAL,
    "/dev/fd",
    "/dev/shm",
    "/dev/stdin",
    "/dev/stdout",
    "/dev/stderr",
];
const MAX_LINKS: usize = 40;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    Directory,
    Link(PathBuf),
    File { blake3: String, size: u64 },
}

/// A group's enrolled files, by absolute paths that pass through no link.
pub type Tree = BTreeMap<PathBuf, Entry>;

#[derive(Debug, PartialEq, Eq)]
pub enum Place {
    Own,
    /// With its path inside the sealed directory.
    Sealed(PathBuf),
    Guest,
}

pub struct Layout<'a> {
    pub tree: &'a Tree,
    pub sealed: Option<PathBuf>,
}

pub fn is_system(path: &Path) -> bool {
    SYSTEM.iter().any(|top| path.starts_with(top))
        || MERGED
            .iter()
            .any(|top| path.starts_with(Path::new("/").join(top)))
}

/// Resolves `.`, `..` and links as the kernel would, in a root whose links `link_at` knows.
pub fn resolve(path: &Path, mut link_at: impl FnMut(&Path) -> Option<PathBuf>) -> PathBuf {
    let (mut done, mut rest, mut links) = (PathBuf::from("/"), path.to_owned(), 0);
    'anew: loop {
        let mut parts = rest.components();
        while let Some(part) = parts.next() {
            match part {
                Component::CurDir => continue,
                Component::ParentDir => _ = done.pop(),
                part => done.push(part),
            }
            if let Some(target) = link_at(&done).filter(|_| links < MAX_LINKS) {
                done.pop();
                (rest, links) = (target.join(parts.as_path()), links + 1);
                continue 'anew;
            }
        }
        return done;
    }
}

impl Layout<'_> {
    /// A ghost can make no link, so the enrolled ones are all. The guest's never count.
    pub fn resolve(&self, path: &Path) -> PathBuf {
        resolve(path, |path| match self.tree.get(path) {
            Some(Entry::Link(target)) => Some(target.clone()),
            _ => None,
        })
    }

    pub fn place(&self, resolved: &Path, guest_paths: &Patterns) -> Place {
        let is_under = |tops: &[&str]| tops.iter().any(|top| resolved.starts_with(top));
        if let Some(inside) = self
            .sealed
            .as_ref()
            .and_then(|top| resolved.strip_prefix(top).ok())
        {
            Place::Sealed(inside.into())
        } else if is_under(&ALWAYS_OWN) || is_under(&DEVICES) || self.tree.contains_key(resolved) {
            Place::Own
        } else if !is_under(&SYSTEM) || is_under(&ALWAYS_GUESTS) || guest_paths.has_path(resolved) {
            Place::Guest
        } else {
            Place::Own
        }
    }
}

#[test]
fn no_spelling_hides_a_sealed_path() {
    let link = |from: &str, to: &str| (from.into(), Entry::Link(to.into()));
    let tree = Tree::from([
        link("/lib", "usr/lib"),
        link("/usr/a/b/up", "/usr"),
        link("/usr/loop", "loop"),
    ]);
    let layout = Layout {
        tree: &tree,
        sealed: Some("/home/u/.s".into()),
    };
    let place = |path: &str| layout.place(&layout.resolve(path.as_ref()), &Patterns::default());
    for path in [
        "/home/u/.s/k",
        "//home/./u/x/../.s/k",
        "/lib/../../home/u/.s/k",
        "/usr/a/b/up/../home/u/.s/k",
    ] {
        assert_eq!(place(path), Place::Sealed("k".into()), "{path}");
    }
    for path in ["/home/u/.ss", "/tmp/x", "/dev/fd/63"] {
        assert_eq!(place(path), Place::Guest, "{path}");
    }
    for path in [
        "/lib/x",
        "/usr/loop/x",
        "/dev/urandom",
        "/tmp/../etc/gnupg/gpg.conf",
    ] {
        assert_eq!(place(path), Place::Own, "{path}");
    }
}
