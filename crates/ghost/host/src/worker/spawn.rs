//! Forks and executes a launch's first process, traced and under its seccomp filter from before its first instruction.
//!
//! The child sets itself up, and waits on a socket until the worker has seized it with ptrace. The worker has other
//! threads, so between `fork` and `exec` the child may neither allocate nor take a lock.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char};
use std::io::{self, Result};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{mem, ptr};

use louver_protocol::wire::{Bytes, INHERITABLE};
use louver_sys::bpf::{self, Code};
use louver_sys::trace::tracee::Tracee;
use rustix::process::{Resource, Rlimit, setrlimit};

const LIMITS: [(Resource, u64); 4] = [
    (Resource::Nofile, 512),
    (Resource::Nproc, 512),
    (Resource::Sigpending, 1024),
    (Resource::As, 256 << 30),
];

static IS_ENDING: AtomicBool = AtomicBool::new(false);

pub struct Image {
    pub file: Bytes,
    pub command: Vec<Bytes>,
    pub environment: Vec<Bytes>,
    pub directory: Bytes,
    pub standard: [OwnedFd; 3],
    /// Any further descriptors, each with its number in the ghost.
    pub inherited: Vec<(i32, OwnedFd)>,
    pub umask: u32,
    pub stack: u64,
    pub filter: Code,
}

pub fn signal_group(group: i32, signal: i32) {
    // SAFETY: `kill` takes two numbers, and touches no memory.
    unsafe { libc::kill(-group, signal) };
}

/// Kills every process in the worker's PID namespace but the worker, by `kill(-1)`. The assertion keeps that from
/// running anywhere else.
pub fn kill_all() {
    IS_ENDING.store(true, Ordering::SeqCst);
    assert!(rustix::process::getpid().is_init());
    signal_group(1, libc::SIGKILL);
}

pub fn is_ending() -> bool {
    IS_ENDING.load(Ordering::SeqCst)
}

fn strings(words: &[Bytes]) -> Result<Vec<CString>> {
    words
        .iter()
        .map(|word| Ok(CString::new(word.clone())?))
        .collect()
}

fn pointers(strings: &[CString]) -> Vec<*const c_char> {
    strings
        .iter()
        .map(|it| it.as_ptr())
        .chain([ptr::null()])
        .collect()
}

impl Image {
    /// Sets the forked child up for its `exec`. The parent has threads, so this neither allocates nor locks.
    fn prepare(&self, directory: &CString, go: &OwnedFd) -> Result<()> {
        rustix::process::setsid()?;
        rustix::process::chdir(directory.as_c_str())?;
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(self.umask & 0o777));
        rustix::stdio::dup2_stdin(&self.standard[0])?;
        rustix::stdio::dup2_stdout(&self.standard[1])?;
        rustix::stdio::dup2_stderr(&self.standard[2])?;
        for (resource, most) in LIMITS.into_iter().chain([(Resource::Stack, self.stack)]) {
            let most = Some(most.min(rustix::process::getrlimit(resource).maximum.unwrap_or(most)));
            setrlimit(
                resource,
                Rlimit {
                    current: most,
                    maximum: most,
                },
            )?;
        }
        // SAFETY: `SIG_DFL` installs no handler. All zeroes is a valid `sigset_t`, the empty one, which `sigprocmask`
        // only reads. `close_range` only marks descriptors close-on-exec, so `go` and the others stay open for their
        // owners. Nor does `dup2` replace one of those, which `spawn` has put above all of these numbers.
        unsafe {
            (1..libc::SIGRTMIN()).for_each(|signal| _ = libc::signal(signal, libc::SIG_DFL));
            libc::sigprocmask(libc::SIG_SETMASK, &mem::zeroed(), ptr::null_mut());
            libc::close_range(3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC as i32);
            for (number, file) in &self.inherited {
                if libc::dup2(file.as_raw_fd(), *number) < 0 {
                    return Err(io::Error::last_os_error());
                }
            }
        }
        rustix::io::write(go, &[0])?;
        rustix::io::read(go, &mut [0])?;
        bpf::install(&self.filter)
    }

    /// Starts the process. The calling thread becomes its tracer.
    pub fn spawn(mut self) -> Result<Tracee> {
        let (command, environment) = (strings(&self.command)?, strings(&self.environment)?);
        let (file, directory) = (
            CString::new(self.file.clone())?,
            CString::new(self.directory.clone())?,
        );
        let (command, environment) = (pointers(&command), pointers(&environment));
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        let mut theirs = OwnedFd::from(theirs);
        for file in self
            .inherited
            .iter_mut()
            .map(|it| &mut it.1)
            .chain([&mut theirs])
        {
            *file = rustix::io::fcntl_dupfd_cloexec(&*file, INHERITABLE.end)?;
        }
        // SAFETY: other threads may hold locks at the fork, so the child must neither allocate nor lock. It runs only
        // `prepare`, `execve` and `_exit`, which do neither. `file` is a C string, and `command` and `environment` are
        // arrays of C strings that end in a null. The vectors that own those strings are shadowed above, but live until
        // this function returns.
        let child = unsafe {
            match libc::fork() {
                -1 => return Err(io::Error::last_os_error()),
                0 => {
                    if self.prepare(&directory, &theirs).is_ok() {
                        libc::execve(file.as_ptr(), command.as_ptr(), environment.as_ptr());
                    }
                    libc::_exit(127)
                }
                child => Tracee(child),
            }
        };
        drop(theirs);
        // By then it has its own process group.
        let is_ready = rustix::io::read(&ours, &mut [0]) == Ok(1) && !is_ending();
        let seized = if is_ready {
            child.seize()
        } else {
            Err(io::Error::other("it has ended at once"))
        };
        seized
            .and_then(|()| Ok(rustix::io::write(&ours, &[0])?))
            .inspect_err(|_| child.signal(libc::SIGKILL))?;
        Ok(child)
    }
}
