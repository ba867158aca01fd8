//! Words the line that the proxy prints as a ghost starts: what is hidden from the guest, what is not, and how much of
//! the cache the ghost has to itself. A launch whose manifest requires a divided cache is refused here if there is
//! none.

use std::fs;
use std::path::{Path, PathBuf};

use crate::Result;
use crate::cache::Cache;
use crate::error::refuse;
use crate::layout::Layout;
use crate::manifest::{Channel, Need, Use};

/// What a launch has of the caches, with the reason for what it lacks.
pub enum Partition {
    None(String),
    LastLevel(&'static str),
    Whole,
}

impl Partition {
    pub fn of(cache: &Cache, need: &Need, vm: Option<i32>) -> Result<Self> {
        Ok(match (need, cache.problem()) {
            (Need::Off, _) => Self::None("its manifest says so".into()),
            (Need::Required, Some(problem)) => {
                refuse!("its manifest requires a divided cache, but {problem}")
            }
            (_, Some(problem)) => Self::None(problem),
            (_, None) => cache
                .problem_with_cores(vm)
                .map_or(Self::Whole, Self::LastLevel),
        })
    }

    pub fn is_divided(&self) -> bool {
        !matches!(self, Self::None(_))
    }
}

/// Whether the host's kernel may write a ghost's pages to its own swap.
fn may_host_swap() -> bool {
    let read = |path: &Path| fs::read_to_string(path).unwrap_or_default();
    let is_forbidden = |own: PathBuf| {
        own.ancestors()
            .any(|it| read(&it.join("memory.swap.max")).trim() == "0")
    };
    read("/proc/swaps".as_ref()).lines().count() > 1
        && !super::cgroups::own().is_some_and(is_forbidden)
}

/// `has_own_files` says that the guest has files of its own where the ghost has its sealed directory.
pub fn announcement(
    program: &str,
    rules: &Use,
    layout: &Layout,
    has_own_files: bool,
    cache: &Partition,
) -> String {
    let sealed = layout.sealed.as_ref().filter(|_| rules.sealed);
    let (hidden, open) = match sealed {
        None => Default::default(),
        Some(path) if has_own_files => (
            " and its sealed files".into(),
            format!("the guest's own files in {path:?}, which it does not use, and "),
        ),
        Some(path) => (format!(" and {path:?}"), String::new()),
    };
    let names = rules.channels.iter().map(|channel| match channel {
        Channel::Stdin => "input",
        Channel::Stdout => "output",
        Channel::Stderr => "errors",
        Channel::Terminal => "terminal",
        Channel::Read | Channel::Write if rules.sealed => "other files",
        Channel::Read | Channel::Write => "files",
        Channel::Network => "network",
    });
    let mut seen = Vec::from_iter(
        names
            .chain(rules.serves.as_ref().map(|_| "socket"))
            .chain(["status"]),
    );
    seen.dedup();
    let cache = match cache {
        Partition::None(reason) => format!("the cache is not divided: {reason}"),
        Partition::LastLevel(reason) => {
            format!("it has ways of the cache to itself, but may share its core: {reason}")
        }
        Partition::Whole => {
            "it has ways of the cache to itself, and a core that this VM cannot run on".into()
        }
    };
    let unlocked = if may_host_swap() {
        "; the host may swap it"
    } else {
        ""
    };
    let is_output_dropped =
        rules.log.is_none() && rules.serves.is_none() && !rules.channels.contains(&Channel::Stdout);
    let dropped = if is_output_dropped {
        "; its output is dropped"
    } else {
        ""
    };
    format!(
        "{program}: hidden from this guest: its memory{hidden}; not hidden: {open}its {}{dropped}; {cache}{unlocked}",
        seen.join(", ")
    )
}
