//! The worker's handlers for the system calls that name a file, such as `stat`, `rename` and `chmod`.
//!
//! [`Call::locate`] tells whether a path is the ghost's own, sealed or the guest's, and enforces the manifest's rules
//! for it. A call on a path of the guest's becomes a request to the proxy. Each argument is copied out of the ghost
//! once, so that no other thread can change it after the check. Only its meaning is sent, never padding or unused
//! registers, which may hold secrets.

use std::ffi::{CStr, OsStr};
use std::io::Result;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use libc::*;
use louver_protocol::wire::{Bytes, Request, Status, Target};
use louver_sys::errno;
use louver_sys::memory::Memory;
use walkdir::WalkDir;

use super::calls::{Call, DONE, HERE, Verdict};
use super::guest::Kind;
use super::vault::Vault;
use crate::conversation::MAX_PATH;
use crate::layout::{DEVICES, PRIVATE, Place, TERMINAL};
use crate::manifest::Channel;
use crate::orders::bytes_of;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Intent {
    Look,
    Read,
    Change,
    /// To empty it, or to remove it.
    Destroy,
}

pub struct GuestPath {
    /// For the guest, which follows its own links.
    pub spelt: Bytes,
    pub resolved: PathBuf,
}

impl<'b> Call<'_, 'b> {
    fn string(&self, address: u64) -> Result<Bytes> {
        let bytes = self.tracee().read_some(address, MAX_PATH + 1);
        let problem = if bytes.len() > MAX_PATH {
            ENAMETOOLONG
        } else {
            EFAULT
        };
        Ok(CStr::from_bytes_until_nul(&bytes)
            .or(Err(errno(problem)))?
            .to_bytes()
            .into())
    }

    /// Checks that the ghost may use a path with this intent. Returns the path for the guest, or None if the call is to
    /// run in the ghost's own root.
    pub fn locate(&mut self, whole: &Path, intent: Intent) -> Result<Option<GuestPath>> {
        let (rules, launch) = (self.launch.rules, &mut *self.launch);
        let resolved = launch.layout.resolve(whole);
        let is_scratch = || {
            resolved.starts_with(PRIVATE)
                || resolved.starts_with("/run/user")
                || DEVICES.iter().any(|it| resolved == **it)
        };
        let is_readable = || rules.allows(Channel::Read) || rules.guest_paths.has_path(&resolved);
        let manifest = &launch.worker.manifest;
        let is_kept = |inner: &Path| {
            manifest.kept.covers(inner)
                && !manifest.transient.has_path(inner)
                && resolved
                    .metadata()
                    .is_ok_and(|it| it.is_file() && it.len() > 0)
        };
        let (destroys, intent) = (
            intent == Intent::Destroy,
            if intent == Intent::Destroy {
                Intent::Change
            } else {
                intent
            },
        );
        let problem = match (launch.layout.place(&resolved, &rules.guest_paths), intent) {
            (Place::Sealed(_), Intent::Look) if !rules.sealed => return Err(errno(EACCES)),
            (Place::Sealed(_), _) if !rules.sealed => {
                "is sealed, and this command's output goes to the guest"
            }
            (Place::Sealed(_), _) if rules.is_upkeep => return Ok(None),
            (Place::Sealed(inner), Intent::Change)
                if launch.worker.manifest.frozen.covers(&inner) =>
            {
                "can be changed only from the host"
            }
            (Place::Sealed(inner), _) if destroys && is_kept(&inner) => {
                "can be replaced only from the host"
            }
            (Place::Own, Intent::Change) if !is_scratch() => {
                "is a system file, which a ghost cannot change"
            }
            (Place::Sealed(_) | Place::Own, _) => return Ok(None),
            (Place::Guest, _) if resolved == *TERMINAL && !rules.allows(Channel::Terminal) => {
                return Err(errno(ENXIO));
            }
            (Place::Guest, Intent::Change)
                if resolved != *TERMINAL && !rules.allows(Channel::Write) =>
            {
                "is the guest's, and this command may write only sealed files"
            }
            // Even a path could carry a secret out.
            (Place::Guest, Intent::Look | Intent::Read)
                if resolved != *TERMINAL && !is_readable() =>
            {
                return Ok(None);
            }
            (Place::Guest, _) if whole.as_os_str().len() > MAX_PATH => {
                return Err(errno(ENAMETOOLONG));
            }
            (Place::Guest, _) => {
                return Ok(Some(GuestPath {
                    spelt: bytes_of(whole),
                    resolved,
                }));
            }
        };
        Err(launch.deny(format!("refused: {resolved:?} {problem}"), EACCES))
    }

    pub fn whole_path(&self, directory: u64, address: u64) -> Result<PathBuf> {
        let whole = match &self.string(address)?[..] {
            [] => return Err(errno(ENOENT)),
            path @ [b'/', ..] => OsStr::from_bytes(path).into(),
            path => self.path_of(directory)?.join(OsStr::from_bytes(path)),
        };
        whole.is_absolute().then_some(whole).ok_or(errno(ENOTDIR))
    }

    pub fn name(
        &mut self,
        directory: u64,
        address: u64,
        intent: Intent,
    ) -> Result<Option<GuestPath>> {
        let whole = self.whole_path(directory, address)?;
        self.locate(&whole, intent)
    }

    /// The vault and the resolved path, if what lies at a path is saved with the sealed directory.
    pub fn saved_place(&self, whole: &Path) -> Option<(&'b Vault, PathBuf)> {
        let worker = self.launch.worker;
        let (vault, resolved) = (worker.vault.as_ref()?, self.launch.layout.resolve(whole));
        let inner = resolved.strip_prefix(&vault.top).ok()?;
        (resolved.is_dir() || !worker.manifest.transient.has_path(inner))
            .then_some((vault, resolved))
    }

    pub fn forward(&mut self, request: Request) -> Result<Verdict> {
        self.launch.guest.ask(request).map(|_| DONE)
    }

    /// Removes, renames or links files of the ghost's own. A program that so destroys what a sealed file holds counts
    /// on what it has written before, as when it removes its input.
    fn change_own_names(&mut self, replaced: &Path) -> Result<Verdict> {
        let place = self.saved_place(replaced);
        let mut still = self.launch.worker.vault.as_ref().map(Vault::hold_still);
        let destroys = place
            .is_some_and(|(_, path)| path.metadata().is_ok_and(|it| it.is_file() && it.len() > 0));
        let done = self.complete()?;
        if let Some(still) = still.as_mut().filter(|_| destroys) {
            still.drafts.checkpoint(self.launch.id, None)?;
        }
        Ok(Verdict::Answer(done))
    }

    /// The same in the guest. A program that has not heard of a failed write must not go on to remove its input.
    fn change_names(&mut self, request: Request) -> Result<Verdict> {
        let drained = self.launch.guest.drain_all(|kind| kind == Kind::File);
        let lost = drained.err().or(self.launch.guest.write_error().map(errno));
        match lost.filter(|_| !self.launch.has_heard_of_loss) {
            Some(error) => Err(self.launch.deny(
                format!(
                    "refused: no file is removed or renamed after a write that has failed: {error}"
                ),
                error.raw_os_error().unwrap_or(EIO),
            )),
            None => self.forward(request),
        }
    }

    pub fn write_status(&self, address: u64, status: &Status) -> Result<Verdict> {
        const BLOCK: u64 = 1 << 16;
        // No file of the guest's can pass for one of the ghost's own.
        const GUESTS_DEVICE: u64 = 1 << 63;
        let Status {
            device,
            inode,
            mode,
            links,
            uid,
            gid,
            size,
            times,
            ..
        } = *status;
        let owner = [u64::from(mode) | u64::from(uid) << 32, gid.into()];
        let times = times.map(|(seconds, nanoseconds)| [seconds as u64, nanoseconds.into()]);
        let words = [
            &[device | GUESTS_DEVICE, inode, links.into()],
            &owner[..],
            &[0, size, BLOCK, size.div_ceil(512)],
            times.as_flattened(),
            &[0; 3],
        ];
        self.tracee()
            .write_words(address, &words.concat())
            .map(|()| DONE)
    }

    pub fn status(&mut self, directory: u64, path: u64, out: u64, flags: u64) -> Result<Verdict> {
        if flags & AT_EMPTY_PATH as u64 != 0 && (path == 0 || self.tracee().read(path, 1)? == [0]) {
            return self.status_of_descriptor(directory, out);
        }
        let Some(path) = self.name(directory, path, Intent::Look)? else {
            return Ok(Verdict::Run);
        };
        let follows = flags & AT_SYMLINK_NOFOLLOW as u64 == 0;
        self.write_status(out, &self.launch.guest.status_at(path.spelt, follows)?)
    }

    pub fn access(&mut self, directory: u64, path: u64, mode: u64) -> Result<Verdict> {
        let Some(path) = self.name(directory, path, Intent::Look)? else {
            return Ok(Verdict::Run);
        };
        self.forward(Request::Access {
            path: path.spelt,
            mode: mode as u32 & 7,
        })
    }

    pub fn read_link(&mut self, directory: u64, path: u64, out: u64, size: u64) -> Result<Verdict> {
        let Some(path) = self.name(directory, path, Intent::Look)? else {
            return Ok(Verdict::Run);
        };
        // A program that followed the guest's link itself could be led to a sealed file.
        if self.launch.rules.sealed || size as i32 <= 0 {
            return Err(errno(EINVAL));
        }
        let mut target = self.launch.guest.ask(Request::ReadLink(path.spelt))?;
        target.truncate(size as u32 as usize);
        self.tracee()
            .write(out, &target)
            .map(|()| Verdict::Answer(target.len() as u64))
    }

    pub fn remove(&mut self, directory: u64, path: u64, flags: u64) -> Result<Verdict> {
        let (whole, is_directory) = (
            self.whole_path(directory, path)?,
            flags & AT_REMOVEDIR as u64 != 0,
        );
        match self.locate(&whole, Intent::Destroy)? {
            Some(path) => self.change_names(Request::Remove {
                path: path.spelt,
                is_directory,
            }),
            None => self.change_own_names(&whole),
        }
    }

    pub fn make_directory(&mut self, directory: u64, path: u64, mode: u64) -> Result<Verdict> {
        let Some(path) = self.name(directory, path, Intent::Change)? else {
            return Ok(Verdict::Run);
        };
        self.forward(Request::MakeDirectory {
            path: path.spelt,
            mode: self.masked(mode)?,
        })
    }

    pub fn masked(&self, mode: u64) -> Result<u32> {
        Ok((mode & 0o7777 & !self.launch.worker.jail.status(self.tracee(), "Umask:", 8)?) as u32)
    }

    /// For a call that gives a file another name. `check_own` is for names of the ghost's own.
    fn name_anew(
        &mut self,
        [from_directory, from, to_directory, to]: [u64; 4],
        request: impl FnOnce(Bytes, Bytes) -> Request,
        check_own: fn(&mut Self, &Path, &Path) -> Result<()>,
    ) -> Result<Verdict> {
        let [from, to] = [
            self.whole_path(from_directory, from)?,
            self.whole_path(to_directory, to)?,
        ];
        match (
            self.locate(&from, Intent::Change)?,
            self.locate(&to, Intent::Change)?,
        ) {
            (Some(from), Some(to)) => self.change_names(request(from.spelt, to.spelt)),
            (None, None) => check_own(self, &from, &to).and_then(|()| self.change_own_names(&to)),
            _ => Err(errno(EXDEV)),
        }
    }

    /// Moving a directory changes each path in it, and moving a file to where it is not saved removes it.
    fn check_move(&mut self, from: &Path, to: &Path) -> Result<()> {
        let (from, to) = (
            self.launch.layout.resolve(from),
            self.launch.layout.resolve(to),
        );
        if self.launch.worker.vault.is_none() {
            return Ok(());
        }
        for entry in WalkDir::new(&from).into_iter().flatten() {
            let target = PathBuf::from_iter(
                to.iter()
                    .chain(entry.path().strip_prefix(&from).unwrap_or(entry.path())),
            );
            let is_lost = self.saved_place(&target).is_none();
            self.locate(
                entry.path(),
                if is_lost {
                    Intent::Destroy
                } else {
                    Intent::Change
                },
            )?;
            self.locate(&target, Intent::Change)?;
        }
        Ok(())
    }

    pub fn rename(&mut self, paths: [u64; 4], flags: u64) -> Result<Verdict> {
        if flags as u32 & !RENAME_NOREPLACE != 0 {
            return Err(errno(EINVAL));
        }
        self.name_anew(
            paths,
            |from, to| Request::Rename {
                from,
                to,
                replaces: flags as u32 == 0,
            },
            Self::check_move,
        )
    }

    pub fn link(&mut self, paths: [u64; 4]) -> Result<Verdict> {
        self.name_anew(
            paths,
            |from, to| Request::Link { from, to },
            |_, _, _| Ok(()),
        )
    }

    fn change(
        &mut self,
        descriptor: u64,
        path: Option<u64>,
        flags: u64,
        request: impl FnOnce(Target) -> Request,
    ) -> Result<Verdict> {
        let follows = flags & AT_SYMLINK_NOFOLLOW as u64 == 0;
        let named = match path {
            Some(path) => Some(self.whole_path(descriptor, path)?),
            None if self.stand_in(descriptor)?.is_some() => None,
            None => Some(self.path_of(descriptor)?).filter(|it| it.is_absolute()),
        };
        let target = match named {
            Some(whole) => self
                .locate(&whole, Intent::Change)?
                .map(|path| Target::Path {
                    path: path.spelt,
                    follows,
                }),
            None => self.flush(descriptor)?.map(Target::Handle),
        };
        match target {
            Some(_) if !self.launch.rules.allows(Channel::Write) => Err(errno(EPERM)),
            Some(target) => self.forward(request(target)),
            None => Ok(Verdict::Run),
        }
    }

    pub fn change_mode(
        &mut self,
        descriptor: u64,
        path: Option<u64>,
        mode: u64,
    ) -> Result<Verdict> {
        // gpg-agent sets the mode that its directory of keys has, at each start. That changes nothing that is frozen.
        if let Some(path) = path.filter(|_| self.launch.rules.sealed)
            && let Some((_, place)) = self.saved_place(&self.whole_path(descriptor, path)?)
            && (place.metadata()).is_ok_and(|it| u64::from(it.mode() & 0o7777) == mode)
        {
            return Ok(DONE);
        }
        self.change(descriptor, path, 0, |target| {
            Request::ChangeMode(target, mode as u32 & 0o7777)
        })
    }

    pub fn change_owner(
        &mut self,
        descriptor: u64,
        path: Option<u64>,
        [uid, gid]: [u64; 2],
        flags: u64,
    ) -> Result<Verdict> {
        self.change(descriptor, path, flags, |target| {
            Request::ChangeOwner(target, uid as u32, gid as u32)
        })
    }

    pub fn change_times(
        &mut self,
        descriptor: u64,
        path: Option<u64>,
        address: u64,
        flags: u64,
    ) -> Result<Verdict> {
        let [a, b, c, d] = if address == 0 {
            [UTIME_NOW as u64; 4]
        } else {
            self.tracee().words(address)?
        };
        // Beside a special value, the seconds may be anything that was on the stack.
        let time = |seconds, nanoseconds| match nanoseconds as i64 {
            UTIME_NOW | UTIME_OMIT => Ok((0, nanoseconds as u32)),
            0..1_000_000_000 => Ok((seconds as i64, nanoseconds as u32)),
            _ => Err(errno(EINVAL)),
        };
        let times = [time(a, b)?, time(c, d)?];
        self.change(descriptor, path, flags, |target| {
            Request::ChangeTimes(target, times)
        })
    }

    pub fn change_directory(&mut self, path: u64) -> Result<Verdict> {
        let Some(path) = self.name(HERE, path, Intent::Look)? else {
            return Ok(Verdict::Run);
        };
        if !self.launch.guest.status_at(path.spelt, true)?.is(S_IFDIR) {
            return Err(errno(ENOTDIR));
        }
        let twin = self.twin(&path.resolved)?;
        self.stop.call(SYS_chdir, &[twin]).map(Verdict::Answer)
    }

    /// Makes the empty twin of a directory of the guest's, and returns where its path is in the ghost's memory.
    pub fn twin(&mut self, directory: &Path) -> Result<u64> {
        self.launch.worker.jail.make_twin(directory)?;
        self.scratch(&[bytes_of(directory), vec![0]].concat())
    }
}
