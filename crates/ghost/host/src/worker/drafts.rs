//! Keeps half-written files out of a saved sealed directory.
//!
//! Launches can share a worker, so one may save the directory while another is writing a file in it. Such a file is a
//! *draft*. Until its writer closes it, syncs it or exits, a draft is saved as it was before it was opened, and if the
//! writer is killed it goes back to that.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{ErrorKind, Result};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use louver_sys::trace::tracee::Tracee;

use super::jail::Jail;
use super::stand_ins::{Inode, set_lease};
use crate::contents::Earlier;

/// The worker's own process, in its namespace.
const WORKER: Tracee = Tracee(1);

struct Draft {
    /// Open only for reading.
    file: File,
    earlier: Earlier,
    /// Each process that has opened it for writing, with its launch.
    openers: HashMap<i32, u64>,
    /// A process of one of those launches has been killed, and may have been writing it.
    is_suspect: bool,
}

#[derive(Default)]
pub struct Drafts(HashMap<Inode, Draft>);

fn contents(file: &File) -> Result<Earlier> {
    let about = file.metadata()?;
    let mut bytes = vec![0; about.len() as usize];
    let count = file.read_at(&mut bytes, 0)?;
    bytes.truncate(count);
    Ok(Some((bytes, about.mtime())))
}

impl Draft {
    fn is_of(&self, launch: u64) -> bool {
        self.openers.values().any(|it| *it == launch)
    }

    /// One of several writers has finished, and no kill of another may undo its work.
    fn note_finish(&mut self, process: i32) {
        if self.openers.len() > 1
            && self.openers.contains_key(&process)
            && let Ok(now) = contents(&self.file)
        {
            self.earlier = now;
        }
    }

    /// The kernel grants a read lease only on a file that nobody has open for writing.
    fn has_writer(&self) -> bool {
        !(set_lease(&self.file, libc::F_RDLCK) && set_lease(&self.file, libc::F_UNLCK))
    }

    fn roll_back(&self, jail: &Jail) -> Result<()> {
        if self.file.metadata()?.nlink() == 0 {
            return Ok(());
        }
        let path = jail.path_of(WORKER, self.file.as_raw_fd())?;
        let Some((bytes, modified)) = &self.earlier else {
            return fs::remove_file(path);
        };
        let file = File::create(path)?;
        file.write_all_at(bytes, 0)?;
        file.set_modified(UNIX_EPOCH + Duration::from_secs((*modified).max(0) as u64))
    }
}

impl Drafts {
    /// Runs `open`, the ghost's call that opens this path for writing, and makes the file a draft.
    pub fn begin(
        &mut self,
        path: &Path,
        launch: u64,
        opener: i32,
        open: impl FnOnce() -> Result<u64>,
    ) -> Result<u64> {
        let inode = |file: &File| file.metadata().map(|it| (it.dev(), it.ino()));
        let earlier = match File::open(path) {
            Ok(file) if !file.metadata()?.is_file() => return open(),
            Ok(file) if self.has(inode(&file)?) => None,
            Ok(file) => contents(&file)?,
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            Err(_) => return open(),
        };
        let opened = open();
        // A kill in the middle of the call gives ESRCH, and the file may be empty by then.
        let may_have_run = opened
            .as_ref()
            .err()
            .is_none_or(|it| it.raw_os_error() == Some(libc::ESRCH));
        if may_have_run && let Ok(file) = File::open(path) {
            let key = inode(&file)?;
            let new = Draft {
                file,
                earlier,
                openers: HashMap::new(),
                is_suspect: false,
            };
            self.0
                .entry(key)
                .or_insert(new)
                .openers
                .insert(opener, launch);
        }
        opened
    }

    pub fn has(&self, inode: Inode) -> bool {
        self.0.contains_key(&inode)
    }

    /// What stands for each draft in a save, by its inode's number.
    pub fn earlier(&self) -> HashMap<u64, &Earlier> {
        self.0
            .iter()
            .map(|((_, number), draft)| (*number, &draft.earlier))
            .collect()
    }

    /// The program counts on what it has written so far: to the file that it syncs, or else to all of them.
    pub fn checkpoint(&mut self, launch: u64, only: Option<Inode>) -> Result<()> {
        let is_chosen =
            |inode: &Inode, draft: &Draft| only.map_or(draft.is_of(launch), |it| it == *inode);
        (self
            .0
            .iter_mut()
            .filter(|(inode, draft)| is_chosen(inode, draft)))
        .try_for_each(|(_, draft)| contents(&draft.file).map(|now| draft.earlier = now))
    }

    pub fn note_close(&mut self, inode: Inode, process: i32) {
        self.0
            .get_mut(&inode)
            .into_iter()
            .for_each(|draft| draft.note_finish(process));
        self.0
            .retain(|each, draft| *each != inode || draft.has_writer());
    }

    /// A process that exits by itself has written all that it meant to.
    pub fn note_death(&mut self, launch: u64, thread: Tracee, was_killed: bool) {
        for draft in self
            .0
            .values_mut()
            .filter(|it| it.is_of(launch) && (was_killed || it.openers.contains_key(&thread.0)))
        {
            draft.is_suspect = was_killed;
            if !was_killed {
                draft.note_finish(thread.0);
            }
        }
    }

    /// Ends each of a launch's drafts that nobody writes any more. One that cannot be rolled back stays a draft.
    pub fn settle(&mut self, launch: u64, jail: &Jail) {
        self.0.retain(|_, draft| {
            !draft.is_of(launch)
                || draft.has_writer()
                || (draft.is_suspect && draft.roll_back(jail).is_err())
        });
    }
}
