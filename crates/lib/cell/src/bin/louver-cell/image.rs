//! Maps an ELF file and its first stack as a kernel would, since a cell has none. The monitor does so for the program
//! and its loader, and for the loader of each protected library. A `view` says for whom: 0 is the program, and each
//! library's is one more than its domain's number.

use std::ffi::{CString, OsStr, OsString};
use std::fs::File;
use std::io::Result;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libc::*;
use louver_cell::handover::{MAX_STACK, read_executable};
use louver_elf::{Executable, Load};
use louver_monitor::start::first_stack;
use louver_monitor::{READ, WRITE};
use louver_sys::memory::Memory;
use louver_sys::{PAGE, errno};
use rustix::process::{self, Resource};

use crate::space::{PROGRAM, Space};
use crate::stub::Frame;
use crate::thread::Id;

/// No other mapping is put so soon after a program, or below a stack.
const ROOM_FOR_BREAK: u64 = 1 << 32;
const STACK_GUARD: u64 = 1 << 20;
const SIGNAL_FRAME_SIZE: u64 = 3632;

pub struct Mapped {
    pub base: u64,
    pub entry: u64,
    /// The program headers' address and number.
    pub headers: (u64, u64),
    end: u64,
}

pub fn path_of(file: &File) -> Result<PathBuf> {
    std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))
}

fn map_segment(space: &mut Space, file: &File, base: u64, load: &Load) -> Result<()> {
    let (start, file_end) = (
        base + load.range.start,
        base + load.range.start + load.file_size,
    );
    let (first, end) = (
        start / PAGE * PAGE,
        (base + load.range.end).next_multiple_of(PAGE),
    );
    let zeroes = if load.file_size > 0 {
        file_end.next_multiple_of(PAGE)
    } else {
        first
    };
    if first < zeroes {
        let (flags, number) = (MAP_PRIVATE as u64, file.as_raw_fd() as u64);
        space.map(
            &(first..zeroes),
            load.access,
            flags,
            number,
            load.offset / PAGE * PAGE,
        )?;
        if file_end < base + load.range.end && load.access & WRITE != 0 {
            Id::current().write(file_end, &vec![0; (zeroes - file_end) as usize])?;
        }
    }
    if zeroes < end {
        space.map_zeroes(&(zeroes..end), load.access)?;
    }
    Ok(())
}

/// `room` is left free after it, if it can be moved.
pub fn map(
    space: &mut Space,
    view: usize,
    file: &File,
    image: &Executable,
    room: u64,
) -> Result<Mapped> {
    let start = image
        .loads
        .iter()
        .map(|it| it.range.start)
        .min()
        .unwrap_or(0)
        / PAGE
        * PAGE;
    let end = image.loads.iter().map(|it| it.range.end).max().unwrap_or(0);
    if end > PROGRAM.end || (image.is_fixed && (view != 0 || start < PROGRAM.start)) {
        return Err(errno(ENOEXEC));
    }
    let end = end.next_multiple_of(PAGE);
    let base = match (image.is_fixed, room) {
        (true, _) => 0,
        (false, 0) => space.find(view, end)?.start,
        // Others are placed from the bottom up.
        (false, _) => space.find(view, end)?.start - room - end,
    };
    (image.loads.iter()).try_for_each(|load| map_segment(space, file, base, load))?;
    Ok(Mapped {
        base,
        entry: base.wrapping_add(image.entry),
        headers: (base.wrapping_add(image.headers.0), image.headers.1),
        end: base + end,
    })
}

pub fn map_loader(space: &mut Space, view: usize, path: &Path) -> Result<Mapped> {
    let file = File::open(path)?;
    map(space, view, &file, &read_executable(&file)?.0, 0)
}

/// Returns its top.
pub fn map_stack(space: &mut Space, view: usize, size: u64) -> Result<u64> {
    let range = space.find(view, size + STACK_GUARD)?;
    space.map_zeroes(&range, 0)?;
    space.protect(&(range.start + STACK_GUARD..range.end), READ | WRITE)?;
    space.keep_small_pages(&range);
    Ok(range.end)
}

/// `lists` are its arguments and its environment.
pub fn start_program(
    space: &mut Space,
    file: File,
    path: &OsStr,
    lists: [Vec<OsString>; 2],
) -> Result<Frame> {
    let (image, interpreter) = read_executable(&file)?;
    let program = map(space, 0, &file, &image, ROOM_FOR_BREAK)?;
    space.program_break = program.end..program.end;
    let loader = interpreter
        .map(|path| map_loader(space, 0, &path))
        .transpose()?;

    let limit = process::getrlimit(Resource::Stack)
        .current
        .unwrap_or(MAX_STACK);
    let top = map_stack(
        space,
        0,
        limit.clamp(8 << 20, MAX_STACK).next_multiple_of(PAGE),
    )?;
    let texts = [b"x86_64\0", path.as_bytes(), b"\0"].concat();
    let (platform, memory) = (top - texts.len() as u64, Id::current());
    memory.write(platform, &texts)?;
    let mut facts = vec![
        (AT_PHDR, program.headers.0),
        (AT_PHENT, size_of::<Elf64_Phdr>() as u64),
        (AT_PHNUM, program.headers.1),
        (AT_BASE, loader.as_ref().map_or(0, |it| it.base)),
        (AT_ENTRY, program.entry),
        (AT_UID, process::getuid().as_raw().into()),
        (AT_EUID, process::geteuid().as_raw().into()),
        (AT_GID, process::getgid().as_raw().into()),
        (AT_EGID, process::getegid().as_raw().into()),
        (AT_PLATFORM, platform),
        (AT_EXECFN, platform + 7),
        (AT_MINSIGSTKSZ, SIGNAL_FRAME_SIZE),
    ];
    facts.extend(space.map_vdso()?.map(|code| (AT_SYSINFO_EHDR, code)));
    let stack = first_stack(platform, lists, &facts)?;
    let rsp = platform - stack.len() as u64;
    memory.write(rsp, &stack)?;

    let name = Path::new(path).file_name().unwrap_or(path);
    rustix::thread::set_name(&CString::new(name.as_bytes())?)?;
    Ok(Frame {
        rip: loader.unwrap_or(program).entry,
        rsp,
        ..Frame::default()
    })
}
