//! `louver ghost learn`: drafts a manifest from one run of a program, here on the host and unshielded.
//!
//! It traces the program's system calls, and notes the files, streams and sockets that it uses. The draft allows the
//! guest none of those channels. Each choice is marked `DECIDE`, and the draft cannot be enrolled while a mark remains.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, OsStr, OsString};
use std::fs;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libc::*;
use louver_sys::memory::Memory;
use louver_sys::trace::events::{Event, Events};
use louver_sys::trace::tracee::{Tracee, Until};

use crate::Result;
use crate::error::{Doing, refuse};
use crate::layout::{self, ENROLLED, Layout, Place, TERMINAL, Tree};
use crate::manifest::{Channel, Patterns, from_home, is_inner, is_name};
use crate::worker::filter::is_known;

#[derive(Default)]
struct Findings {
    sealed: Option<PathBuf>,
    files: BTreeSet<PathBuf>,
    channels: BTreeSet<Channel>,
    lacking: BTreeSet<String>,
    /// Inside the sealed directory.
    changed: BTreeSet<PathBuf>,
}

/// A value as TOML takes it.
fn quoted(value: impl serde::Serialize) -> String {
    serde_json::to_string(&value)
        .unwrap_or_default()
        .replace('\x7f', "\\u007f")
}

impl Findings {
    fn note_path(&mut self, tracee: Tracee, directory: u64, address: u64, is_changed: bool) {
        let bytes = tracee.read_some(address, PATH_MAX as usize);
        // It is about a descriptor, which has been noted.
        if matches!(bytes[..], [] | [0, ..]) {
            return;
        }
        let base = if directory as i32 == AT_FDCWD {
            "cwd".into()
        } else {
            format!("fd/{}", directory as i32)
        };
        let base = fs::read_link(format!("/proc/{}/{base}", tracee.0)).unwrap_or_default();
        let whole = base.join(OsStr::from_bytes(
            CStr::from_bytes_until_nul(&bytes)
                .unwrap_or_default()
                .to_bytes(),
        ));
        // Through /lib's link alone: enrolment follows the others, and keeps them.
        let path = layout::resolve(&whole, |it| {
            fs::read_link(it).ok().filter(|_| it.iter().count() == 2)
        });
        let layout = Layout {
            tree: &Tree::new(),
            sealed: self.sealed.clone(),
        };
        let everything = Patterns(Vec::from_iter(glob::Pattern::new("/**/*")));
        match layout.place(&path, &Patterns::default()) {
            Place::Guest if path == *TERMINAL => _ = self.channels.insert(Channel::Terminal),
            Place::Guest => {
                _ = self.channels.insert(if is_changed {
                    Channel::Write
                } else {
                    Channel::Read
                })
            }
            Place::Sealed(inner) if is_changed => _ = self.changed.insert(inner),
            // The second test leaves out what the worker makes itself.
            Place::Own
                if path.is_file()
                    && ENROLLED.iter().any(|top| path.starts_with(top))
                    && layout.place(&path, &everything) == Place::Guest =>
            {
                self.files.insert(path);
            }
            _ => {}
        }
    }

    #[allow(non_upper_case_globals)]
    fn note(&mut self, tracee: Tracee) -> io::Result<()> {
        let (call, here) = (tracee.registers()?, AT_FDCWD as u64);
        let changes = |flags: u64| flags as c_int & (O_ACCMODE | O_CREAT | O_TRUNC) != 0;
        match (call.orig_rax as c_long, call.rdi as c_int) {
            (SYS_execve | SYS_stat | SYS_lstat | SYS_access | SYS_readlink | SYS_chdir, _) => {
                self.note_path(tracee, here, call.rdi, false)
            }
            (SYS_open, _) => self.note_path(tracee, here, call.rdi, changes(call.rsi)),
            (SYS_openat, _) => self.note_path(tracee, call.rdi, call.rsi, changes(call.rdx)),
            (SYS_rename | SYS_link, _) => [call.rdi, call.rsi]
                .into_iter()
                .for_each(|path| self.note_path(tracee, here, path, true)),
            (SYS_renameat | SYS_renameat2 | SYS_linkat, _) => {
                self.note_path(tracee, call.rdi, call.rsi, true);
                self.note_path(tracee, call.rdx, call.r10, true);
            }
            (
                SYS_creat | SYS_mkdir | SYS_rmdir | SYS_unlink | SYS_chmod | SYS_chown | SYS_lchown,
                _,
            ) => self.note_path(tracee, here, call.rdi, true),
            (SYS_mkdirat | SYS_unlinkat | SYS_fchmodat | SYS_fchownat | SYS_utimensat, _) => {
                self.note_path(tracee, call.rdi, call.rsi, true)
            }
            (SYS_newfstatat | SYS_statx | SYS_faccessat | SYS_faccessat2 | SYS_readlinkat, _) => {
                self.note_path(tracee, call.rdi, call.rsi, false)
            }
            (SYS_copy_file_range, from) => {
                self.channels.extend((from == 0).then_some(Channel::Stdin));
                self.channels
                    .extend((call.rdx == 1).then_some(Channel::Stdout));
            }
            (SYS_read | SYS_readv | SYS_dup, 0) => _ = self.channels.insert(Channel::Stdin),
            (SYS_write | SYS_writev | SYS_dup | SYS_sendfile, 1) => {
                _ = self.channels.insert(Channel::Stdout)
            }
            (SYS_write | SYS_writev | SYS_dup, 2) => _ = self.channels.insert(Channel::Stderr),
            (SYS_socket, AF_INET | AF_INET6) => _ = self.channels.insert(Channel::Network),
            (other, _) if !is_known(other) => self
                .lacking
                .extend(syscalls::Sysno::new(other as usize).map(|it| it.to_string())),
            _ => {}
        }
        Ok(())
    }

    /// Until the first process ends. What outlives it is killed with this one.
    fn follow(&mut self, first: Tracee) -> io::Result<c_int> {
        let (mut events, mut has_started) = (Events::default(), false);
        events.watched = Some(first);
        while let Some((tracee, event)) = events.next(None)? {
            if let Some(status) = events.end_of_watched {
                return Ok(status);
            }
            has_started |= event == Event::Exec;
            if event == Event::Syscall
                && has_started
                && tracee.is_leaving_syscall().is_ok_and(|it| !it)
            {
                let _ = self.note(tracee);
            }
            let _ = tracee.resume(
                Until::Syscall,
                if let Event::Signal(signal) = event {
                    signal
                } else {
                    0
                },
            );
        }
        Ok(0)
    }

    fn draft(
        &self,
        name: &str,
        program: &Path,
        sealed: Option<&Path>,
        words: &[OsString],
    ) -> String {
        let mut lines = vec![
            "# Drafted from one run. It starts closed: the guest gets only the status, and can change nothing.".into(),
            "version = 1".into(),
            format!("name = {}", quoted(name)),
        ];
        lines.push(sealed.map_or(
            "# DECIDE: without a `sealed` directory, the guest has all of its files.".into(),
            |it| format!("sealed = {}", quoted(it)),
        ));
        let changed = Vec::from_iter(self.changed.iter().map(|it| it.to_string_lossy()));
        lines.extend(sealed.map(|_| format!("frozen = [\"**/*\"] # DECIDE: what this leaves out, the guest can have the program overwrite. The run changed {}.", quoted(changed))));
        lines.extend(
            self.lacking
                .iter()
                .map(|call| format!("# DECIDE: it made the call {call}, which a ghost cannot.")),
        );
        lines.push("files = [".into());
        for file in self.files.iter().filter(|it| *it != program) {
            let remark = if file.starts_with("/etc") {
                " # DECIDE: this is the host's. `guest_paths` would give the guest's."
            } else {
                ""
            };
            lines.push(format!(
                "  {},{remark}",
                quoted(glob::Pattern::escape(&file.to_string_lossy()))
            ));
        }
        lines.push(format!(
            "]\n\n[programs]\n{} = {}\n\n[[use]]\nprograms = [{0}]",
            quoted(name),
            quoted(program)
        ));
        lines.extend(sealed.map(|_| "sealed = true".into()));
        let channels = Vec::from_iter(
            self.channels
                .iter()
                .map(|it| format!("{it:?}").to_lowercase()),
        );
        lines.push(format!(
            "# DECIDE: the run used the channels {}.\n\
             # The guest sees all that passes one, and with `read` it supplies each file that is not enrolled or sealed,\n\
             # such as the start-up scripts that an interpreter would run. `guest_paths` gives single files instead.\n\
             channels = []",
            quoted(channels)
        ));

        let (layout, here) = (
            Layout {
                tree: &Tree::new(),
                sealed: self.sealed.clone(),
            },
            std::env::current_dir().unwrap_or_default(),
        );
        let mut by_kind = BTreeMap::<_, Vec<_>>::new();
        for word in words {
            let kind = match layout.place(&layout.resolve(&here.join(word)), &Patterns::default()) {
                _ if word.len() > 1 && word.as_bytes().starts_with(b"-") => "flags",
                Place::Sealed(_) => "sealed",
                Place::Guest if Path::new(word).exists() => "guest",
                _ => "words",
            };
            by_kind
                .entry(kind)
                .or_default()
                .push(glob::Pattern::escape(&word.to_string_lossy()));
        }
        let flags = by_kind.remove("flags").unwrap_or_default();
        lines.push(format!(
            "flags = {} # DECIDE: move each that takes a value to `options`.\nkeeps_order = true",
            quoted(flags)
        ));
        lines.extend(match Vec::from_iter(by_kind.keys().copied())[..] {
            [] => None,
            [kind @ ("guest" | "sealed")] => Some(format!("operands = {}", quoted(kind))),
            _ => Some(format!(
                "operands = {} # DECIDE: only these words will do.",
                quoted(Vec::from_iter(by_kind.values().flatten()))
            )),
        });
        lines.join("\n") + "\n"
    }
}

fn find_program(word: &OsStr) -> Result<PathBuf> {
    let list = std::env::var_os("PATH").unwrap_or_default();
    let mut places = std::env::split_paths(&list).map(|it| {
        if word.as_bytes().contains(&b'/') {
            word.into()
        } else {
            it.join(word)
        }
    });
    match places
        .find(|it| it.is_file())
        .and_then(|it| it.canonicalize().ok())
    {
        Some(path) if path.starts_with("/usr") => Ok(path),
        _ => refuse!("{word:?} is not a program under /usr"),
    }
}

/// The process must have one thread. The program's output goes to standard error.
pub fn learn(sealed: Option<&Path>, command: &[OsString]) -> Result<String> {
    let home = PathBuf::from(std::env::var_os("HOME").unwrap_or("/".into()));
    let sealed = sealed.map(|it| it.strip_prefix(&home).unwrap_or(from_home(it)));
    let (program, name) = (
        find_program(&command[0])?,
        Path::new(&command[0])
            .file_name()
            .unwrap_or_default()
            .to_string_lossy(),
    );
    if !is_name(&name) || sealed.is_some_and(|it| !is_inner(it)) {
        refuse!(
            "a program's name has up to 64 letters, digits and ._-+, and --sealed is a path from the home"
        );
    }
    let (mut gate, mut opener) = io::pipe().doing("make a pipe")?;
    #[allow(unsafe_code)]
    // SAFETY: the child allocates before its `exec`, which is sound only if no other thread held a lock at the fork.
    // `learn` is only for a process with one thread, and `louver ghost learn` starts no other.
    let first = Tracee(unsafe { fork() });
    if first.0 < 0 {
        return Err(io::Error::last_os_error()).doing("fork");
    }
    if first.0 == 0 {
        use std::os::unix::process::CommandExt;
        drop(opener);
        if let (Ok(1), Ok(errors)) = (
            io::Read::read(&mut gate, &mut [0]),
            io::stderr().as_fd().try_clone_to_owned(),
        ) {
            let _ = std::process::Command::new(&program)
                .arg0(&command[0])
                .args(&command[1..])
                .stdout(errors)
                .exec();
        }
        louver_sys::process::leave();
    }
    let mut findings = Findings {
        sealed: sealed.map(|it| home.join(it)),
        ..Findings::default()
    };
    let status = (first
        .seize()
        .and_then(|()| io::Write::write_all(&mut opener, &[0])))
    .and_then(|()| findings.follow(first))
    .doing("trace the program")?;
    let remark = if status == 0 {
        ""
    } else {
        "# DECIDE: the run failed, so it may have left things out.\n"
    };
    Ok(findings.draft(&name, &program, sealed, &command[1..]) + remark)
}
