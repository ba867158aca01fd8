//! Carries out each of the host's requests in the guest: to open, read or rename a file, to connect a socket, and so
//! on.
//!
//! Most are one system call. They run on the proxy's main thread with the user's own rights, so the guest's kernel
//! checks permissions as it would for the program itself.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{self, IsTerminal, Read, Result};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{self as unix, DirBuilderExt, FileExt, MetadataExt, PermissionsExt};
use std::path::Path;

use louver_protocol::line::lock;
use louver_protocol::wire::{HEAD, LIMITS, Reply, Request, Status, TERMINAL_CONTROLS, Target};
use rustix::fs::{
    Access, AtFlags, CWD, Dir, FallocateFlags, Mode, OFlags, RenameFlags, Timespec, Timestamps,
};
use rustix::io::Errno;
use socket2::{Domain, Socket, Type};

use crate::files::{self, Owners};
use crate::inherited::Inherited;
use crate::streams::Streams;

type Answer = (Reply, Vec<u8>);

fn path(bytes: &[u8]) -> &Path {
    OsStr::from_bytes(bytes).as_ref()
}

fn describe(about: &Metadata, is_terminal: bool) -> Status {
    Status {
        device: about.dev(),
        inode: about.ino(),
        mode: about.mode(),
        links: about.nlink() as u32,
        uid: about.uid(),
        gid: about.gid(),
        size: about.size(),
        times: [
            (about.atime(), about.atime_nsec() as u32),
            (about.mtime(), about.mtime_nsec() as u32),
            (about.ctime(), about.ctime_nsec() as u32),
        ],
        is_terminal,
    }
}

pub fn status(file: &File) -> Result<Status> {
    Ok(describe(&file.metadata()?, file.is_terminal()))
}

fn list(directory: &Path) -> Result<Vec<u8>> {
    let mut listing = Vec::new();
    for entry in Dir::new(File::open(directory)?)? {
        let entry = entry?;
        listing.push((entry.file_type().as_raw_mode() >> 12) as u8);
        listing.extend(entry.file_name().to_bytes_with_nul());
        if listing.len() > LIMITS.payload {
            return Err(Errno::OVERFLOW.into());
        }
    }
    Ok(listing)
}

fn digest(sealed: &Path) -> Result<Answer> {
    let (mut file, mut head) = (File::open(sealed)?, Vec::new());
    (&file).take(HEAD as u64).read_to_end(&mut head)?;
    let digest = blake3::Hasher::new()
        .update(&head)
        .update_reader(&mut file)?
        .finalize();
    Ok((Reply::Digest(digest.into()), head))
}

fn connect(address: SocketAddr, is_datagram: bool) -> Result<(Socket, SocketAddr)> {
    let kind = if is_datagram {
        Type::DGRAM
    } else {
        Type::STREAM
    };
    let socket = Socket::new(Domain::for_address(address), kind, None)?;
    socket.connect(&address.into())?;
    let own = socket.local_addr()?.as_socket().ok_or(Errno::AFNOSUPPORT)?;
    Ok((socket, own))
}

#[allow(unsafe_code)]
pub fn control_terminal(file: &File, control: u32, given: &[u8]) -> Result<Vec<u8>> {
    let mut known = TERMINAL_CONTROLS.into_iter();
    let (request, _, gives) = (known
        .find(|(it, takes, _)| *it == control.into() && *takes == given.len()))
    .ok_or(Errno::NOTTY)?;
    let mut bytes = [given, &vec![0; gives]].concat();
    // SAFETY: `request` is one of `TERMINAL_CONTROLS`, which gives the size of the struct that each reads or writes.
    // `bytes` is as long as both sizes together, and none of those structs holds a pointer.
    if unsafe { libc::ioctl(file.as_raw_fd(), request, bytes.as_mut_ptr()) } < 0 {
        return Err(io::Error::last_os_error());
    }
    bytes.truncate(gives);
    Ok(bytes)
}

#[allow(unsafe_code)]
fn set_option(socket: &File, level: i32, name: i32, value: i32) -> Result<()> {
    // SAFETY: `setsockopt` only reads the 4 bytes that it is told of, which are those of `value`.
    match unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            level,
            name,
            (&raw const value).cast(),
            4,
        )
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn change_times(streams: &Streams, target: Target, times: [(i64, u32); 2]) -> Result<()> {
    let [last_access, last_modification] = times.map(|(tv_sec, nanoseconds)| Timespec {
        tv_sec,
        tv_nsec: nanoseconds.into(),
    });
    let times = Timestamps {
        last_access,
        last_modification,
    };
    Ok(match target {
        Target::Handle(handle) => rustix::fs::futimens(streams.file(handle)?, &times),
        Target::Path {
            path,
            follows: true,
        } => rustix::fs::utimensat(CWD, path, &times, AtFlags::empty()),
        Target::Path { path, .. } => {
            rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)
        }
    }?)
}

pub fn serve(
    streams: &Streams,
    (owners, inherited): (&mut Owners, &mut Inherited),
    request: Request,
    payload: &[u8],
) -> Result<Answer> {
    use Request::*;
    let only = |reply| Ok((reply, Vec::new()));
    let bytes = |bytes| Ok((Reply::Done, bytes));
    match request {
        Open {
            handle,
            path,
            flags,
            mode,
        } => {
            let flags = OFlags::from_bits_retain(flags) | OFlags::CLOEXEC | OFlags::NOCTTY;
            let file = File::from(rustix::fs::open(path, flags, Mode::from_bits_retain(mode))?);
            let status = status(&file)?;
            streams.hold(handle, file);
            return only(Reply::Status(status));
        }
        Inherit { handle, number } => {
            let file = File::from(inherited.remove(&number).ok_or(Errno::NOENT)?);
            let (status, access) = (
                status(&file)?,
                rustix::fs::fcntl_getfl(&file)? & OFlags::ACCMODE,
            );
            streams.hold(handle, file);
            return only(Reply::Inherited {
                status,
                reads: access != OFlags::WRONLY,
                writes: access != OFlags::RDONLY,
            });
        }
        Status(Target::Handle(handle)) => {
            return only(Reply::Status(status(&*streams.file(handle)?)?));
        }
        Status(Target::Path {
            path: name,
            follows,
        }) => {
            let about = if follows {
                path(&name).metadata()
            } else {
                path(&name).symlink_metadata()
            };
            return only(Reply::Status(describe(&about?, false)));
        }
        List(name) => return bytes(list(path(&name))?),
        ReadLink(name) => return bytes(fs::read_link(path(&name))?.into_os_string().into_vec()),
        Read {
            handle,
            offset,
            count,
        } => {
            let mut buffer = vec![0; LIMITS.payload.min(count as usize)];
            let count = streams.file(handle)?.read_at(&mut buffer, offset)?;
            buffer.truncate(count);
            return bytes(buffer);
        }
        Terminal { handle, control } => {
            return bytes(control_terminal(&*streams.file(handle)?, control, payload)?);
        }
        Digest(name) => return digest(path(&name)),
        Changed(handle) => {
            let changed = files::changed(
                &*streams.file(handle)?,
                &mut lock(&*streams.version(handle)?),
            )?;
            return only(changed.map_or(Reply::Done, Reply::Status));
        }
        Put { handle, position } => {
            return only(files::put(&*streams.file(handle)?, position, payload)?);
        }
        LockRange {
            handle,
            owner,
            is_test,
            lock,
        } => return only(owners.lock_range(&*streams.file(handle)?, owner, is_test, lock)?),
        LockFile { handle, operation } => files::lock_file(&*streams.file(handle)?, operation),
        Unlock { owner, file } => {
            owners.unlock(owner, file);
            Ok(())
        }
        Allocate {
            handle,
            mode,
            offset,
            length,
        } => Ok(rustix::fs::fallocate(
            streams.file(handle)?,
            FallocateFlags::from_bits_retain(mode),
            offset,
            length,
        )?),
        Connect {
            handle,
            address,
            is_datagram,
        } => {
            let (socket, own) = connect(address, is_datagram)?;
            streams.hold(handle, socket);
            return only(Reply::Connected(own));
        }
        Access { path, mode } => Ok(rustix::fs::access(
            path,
            self::Access::from_bits_retain(mode as _),
        )?),
        Write { handle, offset } => streams.file(handle)?.write_all_at(payload, offset),
        Truncate { handle, size } => streams.file(handle)?.set_len(size),
        Sync(handle) => streams.file(handle)?.sync_all(),
        Remove {
            path: name,
            is_directory: true,
        } => fs::remove_dir(path(&name)),
        Remove { path: name, .. } => fs::remove_file(path(&name)),
        Rename {
            from,
            to,
            replaces: true,
        } => fs::rename(path(&from), path(&to)),
        Rename { from, to, .. } => Ok(rustix::fs::renameat_with(
            CWD,
            from,
            CWD,
            to,
            RenameFlags::NOREPLACE,
        )?),
        Link { from, to } => fs::hard_link(path(&from), path(&to)),
        MakeDirectory { path: name, mode } => fs::DirBuilder::new().mode(mode).create(path(&name)),
        ChangeMode(Target::Handle(handle), mode) => streams
            .file(handle)?
            .set_permissions(PermissionsExt::from_mode(mode)),
        ChangeMode(Target::Path { path: name, .. }, mode) => {
            fs::set_permissions(path(&name), PermissionsExt::from_mode(mode))
        }
        ChangeOwner(target, uid, gid) => {
            let [uid, gid] = [uid, gid].map(|id| (id != u32::MAX).then_some(id));
            match target {
                Target::Handle(handle) => unix::fchown(streams.file(handle)?, uid, gid),
                Target::Path {
                    path: name,
                    follows: true,
                } => unix::chown(path(&name), uid, gid),
                Target::Path { path: name, .. } => unix::lchown(path(&name), uid, gid),
            }
        }
        ChangeTimes(target, times) => change_times(streams, target, times),
        SetOption {
            handle,
            level,
            name,
            value,
        } => set_option(&*streams.file(handle)?, level, name, value),
    }?;
    only(Reply::Done)
}
