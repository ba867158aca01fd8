//! The worker's handler for `open` and its relatives.
//!
//! A file of the guest's is opened by the proxy, and the ghost gets a *stand-in* for it: a private file for a regular
//! one, an empty directory for a directory, and a Unix socket for whatever is used as a stream. The worker has the
//! ghost's own thread create that descriptor. The host's kernel opens the ghost's own files and the sealed ones.

use std::fs::{self, File};
use std::io::Result;
use std::os::unix::net::UnixStream;
use std::path::Path;

use libc::*;
use louver_protocol::wire::{Handle, Status, WINDOW};
use louver_sys::errno;
use socket2::{Domain, SockAddr, Socket, Type};

use super::calls::{Call, Verdict};
use super::filter::FIRST_LAZY;
use super::guest::Kind;
use super::guest_file::{self, GuestFile};
use super::paths::{GuestPath, Intent};
use super::stand_ins::{StandIn, inode};
use crate::layout::{PRIVATE, TERMINAL};
use crate::manifest::Channel;

const FORWARDED: c_int = O_ACCMODE
    | O_CREAT
    | O_EXCL
    | O_TRUNC
    | O_APPEND
    | O_NOFOLLOW
    | O_DIRECTORY
    | O_NONBLOCK
    | O_SYNC;

impl Call<'_, '_> {
    /// Connects a socket of the ghost's to the worker, and returns the worker's end.
    pub fn dial(&mut self, descriptor: u64, kind: Type) -> Result<UnixStream> {
        let (listener, name) = (
            Socket::new(Domain::UNIX, kind, None)?,
            format!("\0{:x}", rand::random::<u128>()),
        );
        listener.bind(&SockAddr::unix(&name)?)?;
        listener.listen(1)?;
        listener.set_nonblocking(true)?;
        let address = [&(AF_UNIX as u16).to_ne_bytes(), name.as_bytes()].concat();
        self.stop.call(
            SYS_connect,
            &[descriptor, self.scratch(&address)?, address.len() as u64],
        )?;
        let size = self.scratch(&WINDOW.to_ne_bytes())?;
        self.stop.call(
            SYS_setsockopt,
            &[descriptor, SOL_SOCKET as u64, SO_SNDBUF as u64, size, 4],
        )?;
        Ok(listener.accept()?.0.into())
    }

    pub fn register(&mut self, descriptor: u64, stand_in: StandIn) -> Result<u64> {
        let about = self.examine(descriptor)?;
        self.launch.stand_ins.insert(inode(&about), stand_in);
        Ok(descriptor)
    }

    /// Copies `descriptor` to a number of at least `FIRST_LAZY`, with the `O_CLOEXEC` of `flags`.
    fn duplicate_as_lazy(&mut self, descriptor: u64, flags: c_int) -> Result<u64> {
        let command = if flags & O_CLOEXEC == 0 {
            F_DUPFD
        } else {
            F_DUPFD_CLOEXEC
        };
        self.stop
            .call(SYS_fcntl, &[descriptor, command as u64, FIRST_LAZY.into()])
    }

    fn open_stream(&mut self, handle: Handle, status: Status, flags: c_int) -> Result<u64> {
        let kind = SOCK_STREAM | flags & (SOCK_CLOEXEC | SOCK_NONBLOCK);
        let mut descriptor = self.stop.call(SYS_socket, &[AF_UNIX as u64, kind as u64])?;
        let is_lazy = !status.is(S_IFREG) && flags & O_ACCMODE != O_WRONLY;
        if is_lazy {
            let high = self.duplicate_as_lazy(descriptor, flags);
            self.stop.call(SYS_close, &[descriptor])?;
            descriptor = high?;
        }
        let (guest, access) = (self.launch.guest.clone(), flags & O_ACCMODE);
        (self.dial(descriptor, Type::STREAM))
            .and_then(|ours| {
                guest.attach(
                    handle,
                    ours,
                    if status.is(S_IFIFO) {
                        Kind::Measured
                    } else {
                        Kind::of(&status)
                    },
                    access != O_WRONLY,
                    access != O_RDONLY,
                )
            })
            .inspect_err(|_| _ = self.stop.call(SYS_close, &[descriptor]))?;
        if !is_lazy {
            guest.let_flow(handle);
        }
        self.register(descriptor, StandIn::Stream(handle, status))
    }

    /// The same pipe under another name, as /dev/stdin is, must not be read ahead by a second stream.
    fn duplicate_input(&mut self, status: Status, flags: c_int) -> Option<u64> {
        let (_, input) = self
            .stream(0)
            .filter(|(handle, _)| *handle == 0 && flags & O_ACCMODE == O_RDONLY)?;
        let is_same =
            status.is(S_IFIFO) && (status.device, status.inode) == (input.device, input.inode);
        is_same.then(|| self.duplicate_as_lazy(0, flags).ok())?
    }

    fn open_private(&mut self, handle: Handle, status: Status, flags: c_int) -> Result<u64> {
        let (rules, guest) = (self.launch.rules, self.launch.guest.clone());
        let path = format!("{PRIVATE}/{:x}", rand::random::<u128>());
        let private = File::options()
            .read(true)
            .write(true)
            .create_new(true)
            .open(&path)?;
        let is_blind = flags & O_ACCMODE == O_RDWR && !rules.allows(Channel::Read);
        let mut file = GuestFile {
            handle,
            status,
            flags: flags & (O_ACCMODE | O_APPEND),
            offset: 0,
            is_blind,
            private,
            is_behind: true,
            is_mapped: false,
        };
        let fetched = match () {
            _ if !rules.follows_files() => {
                guest_file::fetch(&guest, handle, status.size, &file.private)
            }
            _ if !file.is_written() => file.refresh(&guest),
            _ => Ok(()),
        };
        let opened = self.explain(fetched).and_then(|()| {
            let name = self.scratch(format!("{path}\0").as_bytes())?;
            self.stop.call(
                SYS_open,
                &[
                    name,
                    (flags & (O_ACCMODE | O_CLOEXEC | O_NONBLOCK | O_APPEND)) as u64,
                ],
            )
        });
        fs::remove_file(&path)?;
        if rules.follows_files() {
            return self.register(opened?, StandIn::File(file));
        }
        self.register(opened?, StandIn::Snapshot(status))
            .inspect(|_| guest.close(handle))
    }

    fn open_in_guest(&mut self, path: GuestPath, flags: c_int, mode: u64) -> Result<u64> {
        let (rules, access) = (self.launch.rules, flags & O_ACCMODE);
        let is_terminal = path.resolved == *TERMINAL;
        if access == O_RDWR && !is_terminal {
            let keeps_contents =
                flags & O_TRUNC == 0 && flags & (O_CREAT | O_EXCL) != O_CREAT | O_EXCL;
            let problem = match () {
                _ if rules.sequential => {
                    Some("is `sequential`, and cannot open a file to both read and write")
                }
                _ if keeps_contents && !rules.allows(Channel::Read) => {
                    Some("may not read the guest's files")
                }
                _ => None,
            };
            if let Some(problem) = problem {
                return Err(self.launch.deny(
                    format!("refused: {:?}: this command {problem}", path.resolved),
                    EACCES,
                ));
            }
        }
        // Without O_CREAT, the mode is whatever its register held.
        let mode = if flags & O_CREAT == 0 {
            0
        } else {
            self.masked(mode)?
        };
        let (handle, status) = self
            .launch
            .guest
            .open_file(path.spelt, flags & FORWARDED, mode)?;
        let opened = if status.is(S_IFDIR) && !is_terminal {
            self.launch.guest.close(handle);
            let twin = self.twin(&path.resolved)?;
            self.stop
                .call(SYS_open, &[twin, (flags & O_CLOEXEC | O_DIRECTORY) as u64])
        } else if status.is(S_IFREG)
            && !rules.sequential
            && (rules.has_files() || access == O_RDONLY)
        {
            self.open_private(handle, status, flags)
        } else if let Some(descriptor) = self.duplicate_input(status, flags) {
            self.launch.guest.close(handle);
            Ok(descriptor)
        } else {
            self.open_stream(handle, status, flags)
        };
        opened.inspect_err(|_| self.launch.guest.close(handle))
    }

    fn open_own_to_write(&mut self, whole: &Path) -> Result<Verdict> {
        let Some((vault, path)) = self.saved_place(whole) else {
            return Ok(Verdict::Run);
        };
        let (launch, opener) = (self.launch.id, self.process()?);
        vault
            .hold_still()
            .drafts
            .begin(&path, launch, opener, || self.complete())
            .map(Verdict::Answer)
    }

    pub fn open(&mut self, directory: u64, path: u64, flags: u64, mode: u64) -> Result<Verdict> {
        let flags = flags as c_int;
        let intent = match flags & (O_ACCMODE | O_CREAT | O_TRUNC) {
            0 => Intent::Read,
            bits if bits & O_TRUNC == 0 => Intent::Change,
            _ => Intent::Destroy,
        };
        let whole = self.whole_path(directory, path)?;
        match self.locate(&whole, intent)? {
            None if intent != Intent::Read => self.open_own_to_write(&whole),
            None => Ok(Verdict::Run),
            Some(_) if flags & O_TMPFILE == O_TMPFILE => Err(errno(EOPNOTSUPP)),
            Some(path) => self.open_in_guest(path, flags, mode).map(Verdict::Answer),
        }
    }
}
