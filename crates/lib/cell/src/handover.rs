//! How a program gets into a *cell*, a VM without a kernel: from the launcher, and again at each exec. The host never
//! executes the program's file. It executes `louver-cell`, the cell's monitor, which maps that file itself. The
//! program's environment travels with the rest of a `Handover` in a memfd, so that it cannot steer the monitor's
//! loader.
#![allow(unsafe_code)]

use std::ffi::{CString, OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Result, Seek, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use louver_elf::Executable;
use louver_monitor::Briefing;
use louver_sys::errno;
use louver_sys::memory::exposed;
use rustix::fs::{Access, MemfdFlags, Mode, OFlags, access, memfd_create};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{self, DumpableBehavior, Resource, Rlimit};
use serde::{Deserialize, Serialize};

/// With a higher limit, the kernel would put the monitor's mappings among the cell's.
pub const MAX_STACK: u64 = 1 << 30;
/// The monitor's whole environment. It holds the descriptor of a `Handover`.
const VARIABLE: &str = "LOUVER_CELL";
/// As in Linux.
const MAX_INTERPRETERS: usize = 4;
const MAX_FIRST_LINE: usize = 256;
const MAX_HEADERS: usize = 1 << 16;

/// What a new monitor needs beside its arguments, which are the program's. The descriptors are inherited.
#[derive(Serialize, Deserialize)]
pub struct Handover<P = Briefing> {
    pub briefing: P,
    kvm: RawFd,
    file: RawFd,
    pub path: OsString,
    pub environment: Vec<OsString>,
    stack_limit: Option<u64>,
    /// No cell has run on this KVM yet.
    pub is_first: bool,
}

/// The ELF file that an exec would run, which for a script is its interpreter.
pub struct Program {
    file: File,
    path: OsString,
    arguments: Vec<OsString>,
}

/// The arguments of the host's execve.
pub struct Departure {
    texts: Vec<CString>,
    pointers: Vec<u64>,
}

fn read_start(file: &File, size: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; size];
    let read = file.read_at(&mut bytes, 0)?;
    bytes.truncate(read);
    Ok(bytes)
}

/// With the path of its loader.
pub fn read_executable(file: &File) -> Result<(Executable, Option<PathBuf>)> {
    let parse =
        |size| Executable::parse(&read_start(file, size)?).map_err(|_| errno(libc::ENOEXEC));
    let image = parse(louver_elf::PAGE).or_else(|_| parse(MAX_HEADERS))?;
    let loader = image.interpreter.map(|(offset, size)| {
        let mut path = vec![0; size.clamp(1, libc::PATH_MAX as u64) as usize - 1];
        file.read_exact_at(&mut path, offset)
            .map(|()| OsString::from_vec(path).into())
    });
    let loader = loader.transpose().map_err(|_| errno(libc::ENOEXEC))?;
    Ok((image, loader))
}

fn open_executable(path: &OsStr) -> Result<File> {
    access(path, Access::EXEC_OK)?;
    let flags = OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    (file.metadata()?.is_file().then_some(file)).ok_or(errno(libc::EACCES))
}

/// A script's interpreter, and its one argument if it has one.
fn interpreter_in(start: &[u8]) -> Option<Vec<OsString>> {
    let line = start
        .strip_prefix(b"#!")?
        .split(|byte| *byte == b'\n')
        .next()?;
    let words = line.trim_ascii().splitn(2, |byte| b" \t".contains(byte));
    let words = words
        .map(<[u8]>::trim_ascii)
        .filter(|word| !word.is_empty());
    Some(Vec::from_iter(
        words.map(|word| OsStr::from_bytes(word).into()),
    ))
    .filter(|all| !all.is_empty())
}

impl Program {
    pub fn open(path: &OsStr, mut arguments: Vec<OsString>) -> Result<Self> {
        let mut next = path.to_owned();
        for _ in 0..=MAX_INTERPRETERS {
            let file = open_executable(&next)?;
            let Some(words) = interpreter_in(&read_start(&file, MAX_FIRST_LINE)?) else {
                if let Some(loader) = read_executable(&file)?.1 {
                    open_executable(loader.as_ref())?;
                }
                return Ok(Self {
                    file,
                    path: path.into(),
                    arguments,
                });
            };
            let script = std::mem::replace(&mut next, words[0].clone());
            arguments.splice(..arguments.len().min(1), words.into_iter().chain([script]));
        }
        Err(errno(libc::ELOOP))
    }

    /// As a shell would.
    fn find(name: &OsStr, arguments: &[OsString]) -> Result<Self> {
        let arguments = [&[name.into()], arguments].concat();
        let search = std::env::var_os("PATH").unwrap_or("/usr/bin:/bin".into());
        let mut places = std::env::split_paths(&search).map(|directory| directory.join(name));
        match name.as_bytes().contains(&b'/') {
            true => Self::open(name, arguments),
            false => {
                let found = places.find(|path| open_executable(path.as_ref()).is_ok());
                Self::open(found.ok_or(errno(libc::ENOENT))?.as_ref(), arguments)
            }
        }
    }
}

fn set_stack_limit(current: Option<u64>) -> Result<()> {
    let maximum = process::getrlimit(Resource::Stack).maximum;
    Ok(process::setrlimit(
        Resource::Stack,
        Rlimit { current, maximum },
    )?)
}

impl Departure {
    /// `execve` gets that call's arguments. This returns only if it has failed.
    pub fn go(&self, execve: impl FnOnce([u64; 6]) -> Result<u64>) -> io::Error {
        let limit = process::getrlimit(Resource::Stack).current;
        let (path, lists) = (
            exposed(self.texts[0].as_ptr()),
            exposed(self.pointers.as_ptr()),
        );
        let failure = set_stack_limit(Some(limit.unwrap_or(u64::MAX).min(MAX_STACK)))
            .and_then(|()| execve([path, lists + 16, lists, 0, 0, 0]));
        let _ = set_stack_limit(limit);
        failure.err().unwrap_or(errno(libc::EINVAL))
    }
}

impl Handover {
    /// The files must stay open until the departure. The first holds secrets, so no call of the program's may run
    /// meanwhile.
    pub fn prepare(
        briefing: &Briefing,
        kvm: RawFd,
        program: Program,
        environment: Vec<OsString>,
        is_first: bool,
    ) -> Result<(Departure, [File; 2])> {
        let Program {
            file,
            path,
            arguments,
        } = program;
        fcntl_setfd(&file, FdFlags::empty())?;
        let stack_limit = process::getrlimit(Resource::Stack).current;
        let handover = Handover {
            briefing,
            kvm,
            file: file.as_raw_fd(),
            path,
            environment,
            stack_limit,
            is_first,
        };
        let mut notes = File::from(memfd_create("louver-cell", MemfdFlags::empty())?);
        notes.write_all(&serde_json::to_vec(&handover)?)?;
        notes.rewind()?;

        let first = [
            briefing.cell.clone().into(),
            format!("{VARIABLE}={}", notes.as_raw_fd()).into(),
        ];
        let texts = first
            .into_iter()
            .chain(arguments)
            .map(|text: OsString| CString::new(text.into_vec()));
        let texts = texts.collect::<std::result::Result<Vec<_>, _>>()?;
        let mut pointers = Vec::from_iter(texts[1..].iter().map(|text| exposed(text.as_ptr())));
        // Each of the two lists ends with one.
        pointers.insert(1, 0);
        pointers.push(0);
        Ok((Departure { texts, pointers }, [notes, file]))
    }

    /// For the new monitor. It also gets the program's file, and /dev/kvm.
    pub fn accept() -> Result<(Self, File, OwnedFd)> {
        let number = std::env::var(VARIABLE)
            .ok()
            .and_then(|it| it.parse::<RawFd>().ok());
        let number = number
            .filter(|it| *it >= 0)
            .ok_or_else(|| io::Error::other("only `louver lib run` can start it"))?;
        // Its file cannot be read, so it has been undumpable from its first moment.
        if process::dumpable_behavior()? == DumpableBehavior::Dumpable {
            return Err(io::Error::other(
                "another process could have opened its memory",
            ));
        }
        process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        let mut text = Vec::new();
        // SAFETY: each descriptor must be open and have no other owner. `prepare` left these three, all different, open
        // across the exec. The new monitor calls this once, as it starts, and adopts each once.
        let adopt = |number| unsafe { OwnedFd::from_raw_fd(number) };
        File::from(adopt(number)).read_to_end(&mut text)?;
        let handover: Self = serde_json::from_slice(&text)?;
        set_stack_limit(handover.stack_limit)?;
        let (file, kvm) = (adopt(handover.file).into(), adopt(handover.kvm));
        Ok((handover, file, kvm))
    }
}

/// For the launcher. It returns only if the program could not be started.
pub fn enter(
    briefing: &Briefing,
    kvm: &File,
    name: &OsStr,
    arguments: &[OsString],
    environment: Vec<OsString>,
) -> Result<std::convert::Infallible> {
    fcntl_setfd(kvm, FdFlags::empty())?;
    let (departure, _files) = Handover::prepare(
        briefing,
        kvm.as_raw_fd(),
        Program::find(name, arguments)?,
        environment,
        true,
    )?;
    // SAFETY: SIG_DFL installs no handler, and only undoes Rust's ignoring of SIGPIPE. `execve` needs a C string and
    // two lists that end in null, and `go` passes those of `departure`, which outlives the call.
    Err(departure.go(|[path, arguments, environment, ..]| unsafe {
        libc::signal(libc::SIGPIPE, libc::SIG_DFL);
        libc::syscall(libc::SYS_execve, path, arguments, environment);
        Err(io::Error::last_os_error())
    }))
}
