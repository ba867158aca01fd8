//! Prepares a launch's first process in the worker: its standard streams, working directory, environment and filter.
//! `spawn` then starts it.
//!
//! A standard stream is connected to the guest only if the manifest allows that channel. Otherwise it is `/dev/null`,
//! or for output a log in the sealed directory, if the manifest names one.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::rc::Rc;

use louver_protocol::wire::{Handle, Hello, Reply, Request, Status, WINDOW};
use louver_sys::trace::tracee::Tracee;

use super::filter;
use super::guest::{End, Kind};
use super::launch::{Launch, Thread};
use super::spawn::Image;
use super::stand_ins::{StandIn, inode};
use crate::Result;
use crate::error::Doing;
use crate::manifest::{Channel, Descriptor};
use crate::orders::{Start, bytes_of};

impl Launch<'_> {
    /// A program that duplicates its input, as ssh does, reads it ahead by itself.
    fn peeks_at(&self, input: &Status) -> bool {
        (input.is(libc::S_IFIFO) || input.is(libc::S_IFSOCK)) && !self.rules.duplicates_stdin
    }

    fn standard_stream(&mut self, hello: &Hello, handle: Handle) -> io::Result<OwnedFd> {
        let status = hello.standard[handle as usize];
        let (ours, theirs) = if handle > 0 && status.is(libc::S_IFIFO) {
            End::pipe()?
        } else {
            let (ours, theirs) = UnixStream::pair()?;
            let _ = rustix::net::sockopt::set_socket_send_buffer_size(&theirs, WINDOW as usize);
            (ours.into(), theirs.into())
        };
        self.stand_ins.insert(
            inode(&rustix::fs::fstat(&theirs)?),
            StandIn::Stream(handle, status),
        );
        let kind = if handle == 0 && self.peeks_at(&status) {
            Kind::Peeked
        } else {
            Kind::of(&status)
        };
        self.guest
            .attach(handle, ours, kind, handle == 0, handle > 0)?;
        Ok(theirs)
    }

    fn standard_streams(&mut self, hello: &Hello) -> io::Result<[OwnedFd; 3]> {
        let null = || {
            File::options()
                .read(true)
                .write(true)
                .open("/dev/null")
                .map(OwnedFd::from)
        };
        let withheld = match self.worker.vault.as_ref().zip(self.rules.log.as_ref()) {
            Some((vault, log)) => File::create(vault.top.join(log))?.into(),
            None => null()?,
        };
        let allows =
            [Channel::Stdin, Channel::Stdout, Channel::Stderr].map(|it| self.rules.allows(it));
        let input = if allows[0] {
            self.standard_stream(hello, 0)?
        } else {
            null()?
        };
        let output = if allows[1] {
            self.standard_stream(hello, 1)?
        } else {
            withheld.try_clone()?
        };
        let [_, first, second] = hello.standard.map(|it| (it.device, it.inode));
        let errors = match allows[2] {
            // One stream keeps their order.
            true if allows[1] && first == second => output.try_clone()?,
            true => self.standard_stream(hello, 2)?,
            false => withheld,
        };
        Ok([input, output, errors])
    }

    /// The stand-in for one of the proxy's other descriptors. What can be read of it is read ahead.
    fn inherit(&mut self, wanted: &Descriptor) -> io::Result<OwnedFd> {
        let (handle, number) = (self.guest.open()?, wanted.number);
        let (
            Reply::Inherited {
                status,
                reads,
                writes,
            },
            _,
        ) = self
            .guest
            .ask_with(Request::Inherit { handle, number }, &[])?
        else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        let (ours, theirs) = UnixStream::pair()?;
        self.stand_ins.insert(
            inode(&rustix::fs::fstat(&theirs)?),
            StandIn::Stream(handle, status),
        );
        self.guest.attach(
            handle,
            ours,
            Kind::of(&status),
            reads && wanted.may_read,
            writes && wanted.may_write,
        )?;
        self.guest.let_flow(handle);
        Ok(theirs.into())
    }

    /// Returns the first process, and a copy of its standard input if what it leaves unread goes back to the guest.
    pub fn start(&mut self, start: &Start) -> Result<(Tracee, Option<UnixStream>)> {
        let (worker, hello) = (self.worker, &start.hello);
        if let Some(vault) = worker.vault.as_ref().filter(|_| start.is_guest_behind) {
            if vault.is_new() {
                vault.save(worker, self.daemon)?;
            }
            vault.deliver(worker, self.daemon, &self.guest, true)?;
        }
        for (path, bytes) in &start.surroundings.files {
            worker
                .jail
                .supply(path, bytes)
                .doing(format_args!("copy {path:?}"))?;
        }
        let directory = self
            .layout
            .resolve(Path::new(OsStr::from_bytes(&hello.directory)));
        if worker
            .vault
            .as_ref()
            .is_none_or(|vault| !directory.starts_with(&vault.top))
        {
            worker
                .jail
                .make_twin(&directory)
                .doing("enter the working directory")?;
        }
        if !directory.is_dir() {
            crate::error::refuse!("the working directory is not among the sealed ones");
        }
        let standard = self
            .standard_streams(hello)
            .doing("connect the standard streams")?;
        let is_file = self.rules.allows(Channel::Stdin) && hello.standard[0].is(libc::S_IFREG);
        let is_peeked = self.rules.allows(Channel::Stdin) && self.peeks_at(&hello.standard[0]);
        let input = (is_file || is_peeked)
            .then(|| standard[0].try_clone())
            .transpose()
            .doing("keep standard input")?;
        if is_file {
            self.guest.let_flow(0);
        }
        let inherited = start.descriptors.iter().map(|wanted| {
            let stand_in = self
                .inherit(wanted)
                .doing(format_args!("pass the descriptor {}", wanted.number));
            Ok((wanted.number, stand_in?))
        });
        let file = worker
            .manifest
            .file_of(&String::from_utf8_lossy(&hello.command[0]));
        let image = Image {
            file: file.map(|it| bytes_of(it)).unwrap_or_default(),
            inherited: inherited.collect::<Result<_>>()?,
            command: hello.command.clone(),
            environment: start.surroundings.variables.clone(),
            directory: bytes_of(&directory),
            standard,
            umask: hello.umask,
            stack: worker.manifest.stack_kib.0 << 10,
            filter: filter::for_ghost(self.rules, self.rules.allows(Channel::Stdin) && !is_file),
        };
        let first = image.spawn().doing("start the program")?;
        self.threads
            .insert(first, Thread::new(Rc::default(), false));
        self.guest.set_group(Some(first.0));
        Ok((first, input.map(Into::into)))
    }
}
