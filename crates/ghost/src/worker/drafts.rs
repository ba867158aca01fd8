//! Sealed files that are being written. Until its writer closes it, syncs it or exits, such a *draft* is saved as it
//! was before, and if the writer is killed it goes back to that. So no saved version holds half of a write.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{ErrorKind, Result};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use louver_linux::trace::tracee::Tracee;

use super::jail::Jail;
use super::stand_ins::Inode;
use crate::contents::Earlier;

/// The worker's own process, in its namespace.
const WORKER: Tracee = Tracee(1);

struct Draft {
    /// Open only for reading.
    file: File,
    earlier: Earlier,
    launch: u64,
    /// The process that has opened it.
    opener: i32,
    /// A process of its launch has been killed, and may have been writing it.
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
    /// The kernel grants a read lease only on a file that nobody has open for writing.
    #[allow(unsafe_code)]
    fn has_writer(&self) -> bool {
        // SAFETY: F_SETLEASE takes only a number.
        let lease = |kind: libc::c_int| unsafe { libc::fcntl(self.file.as_raw_fd(), libc::F_SETLEASE, kind) } == 0;
        !(lease(libc::F_RDLCK) && lease(libc::F_UNLCK))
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
    /// Around `open`, which is the ghost's call that opens this path for writing.
    pub fn begin(
        &mut self,
        path: &Path,
        launch: u64,
        opener: i32,
        open: impl FnOnce() -> Result<u64>,
    ) -> Result<u64> {
        let inode = |file: &File| file.metadata().map(|it| (it.dev(), it.ino()));
        let earlier = match File::open(path) {
            Ok(file) if !file.metadata()?.is_file() || self.has(inode(&file)?) => return open(),
            Ok(file) => contents(&file)?,
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            Err(_) => return open(),
        };
        let descriptor = open()?;
        if let Ok(file) = File::open(path) {
            self.0.insert(
                inode(&file)?,
                Draft {
                    file,
                    earlier,
                    launch,
                    opener,
                    is_suspect: false,
                },
            );
        }
        Ok(descriptor)
    }

    pub fn has(&self, inode: Inode) -> bool {
        self.0.contains_key(&inode)
    }

    /// What stands for each in a save, by its inode's number.
    pub fn earlier(&self) -> HashMap<u64, &Earlier> {
        self.0
            .iter()
            .map(|((_, number), draft)| (*number, &draft.earlier))
            .collect()
    }

    /// The program counts on what it has written so far: to the file that it syncs, or else to all of them.
    pub fn checkpoint(&mut self, launch: u64, only: Option<Inode>) -> Result<()> {
        let is_chosen =
            |inode: &Inode, draft: &Draft| only.map_or(draft.launch == launch, |it| it == *inode);
        (self
            .0
            .iter_mut()
            .filter(|(inode, draft)| is_chosen(inode, draft)))
        .try_for_each(|(_, draft)| contents(&draft.file).map(|now| draft.earlier = now))
    }

    pub fn note_close(&mut self, inode: Inode) {
        self.0
            .retain(|each, draft| *each != inode || draft.has_writer());
    }

    /// A process that exits by itself has written all that it meant to.
    pub fn note_death(&mut self, launch: u64, thread: Tracee, was_killed: bool) {
        for draft in self
            .0
            .values_mut()
            .filter(|it| it.launch == launch && (was_killed || it.opener == thread.0))
        {
            draft.is_suspect = was_killed;
        }
    }

    /// Ends each of a launch's drafts that nobody writes any more. One that cannot be rolled back stays a draft.
    pub fn settle(&mut self, launch: u64, jail: &Jail) {
        self.0.retain(|_, draft| {
            draft.launch != launch
                || draft.has_writer()
                || (draft.is_suspect && draft.roll_back(jail).is_err())
        });
    }
}
