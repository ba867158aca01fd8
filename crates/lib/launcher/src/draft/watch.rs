//! Runs a program for `louver lib manifest --watch`, and returns the calls that it has made of a library. The program
//! is not confined, and the library not protected. `liblouver_watcher.so` does the watching, behind a stub.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use louver_crossing::say;
use louver_crossing::watching::{Call, Orders, Shape};
use louver_elf::Library;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::error::{Doing, refuse};
use crate::stub::{self, Contents};
use crate::{Result, locate};

const MAX_CALLS: usize = 1 << 20;

/// A file that is gone when this process is, and a path by which its children can open it.
fn nameless_file() -> Result<(std::fs::File, PathBuf)> {
    let file = memfd_create("louver", MemfdFlags::CLOEXEC).doing("make a file")?;
    let path = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
    Ok((file.into(), path.into()))
}

/// The calls of each function, by its name. `shape` gives None for one that cannot be watched.
pub fn run(
    file: &Path,
    library: &Library,
    shape: impl Fn(&str) -> Option<Shape>,
    (program, arguments): (&OsString, &[OsString]),
) -> Result<HashMap<String, Vec<Call>>> {
    let watcher = locate::own_file("liblouver_watcher.so")?;
    let functions = Vec::from_iter(
        library
            .functions
            .iter()
            .filter(|it| !it.is_superseded)
            .cloned(),
    );
    let ((log, log_path), (mut stub, stub_path)) = (nameless_file()?, nameless_file()?);
    let orders = Orders {
        library: file.into(),
        log: log_path,
        functions: functions
            .iter()
            .map(|it| (it.name.clone(), shape(&it.name)))
            .collect(),
    };
    let contents = Contents {
        soname: library.soname.as_deref(),
        functions: &functions,
        declared: 0,
        variables: &[],
        runtime: watcher.as_os_str().as_bytes(),
        settings: &serde_json::to_vec(&orders).doing("write a stub")?,
        image: &[],
    };
    stub.write_all(&stub::generate(&contents))
        .doing("write a stub")?;
    // The real library comes last, and so gives only its variables.
    let preloads = [&watcher, &stub_path, file].map(|it| it.as_os_str().to_owned());
    if let Some(path) = preloads
        .iter()
        .find(|it| it.as_bytes().iter().any(|it| b": ".contains(it)))
    {
        refuse!("{path:?} cannot be preloaded, since it has a space or a colon");
    }
    let preloads = Vec::from_iter(preloads.into_iter().chain(std::env::var_os("LD_PRELOAD")));
    let mut command = Command::new(program);
    // Standard output is for the draft.
    command
        .args(arguments)
        .env("LD_PRELOAD", preloads.join(":".as_ref()))
        .stdout(std::io::stderr());
    let status = command.status().doing(format_args!("run {program:?}"))?;

    let mut calls = HashMap::<_, Vec<_>>::new();
    for line in BufReader::new(log).lines().take(MAX_CALLS) {
        let call: Call = serde_json::from_str(&line.doing("read the log of calls")?)
            .doing("read the log of calls")?;
        let known = orders.functions.get(call.function);
        if let Some((name, Some(shape))) = known
            && shape.arguments.len() == call.arguments.len()
        {
            calls.entry(name.clone()).or_default().push(call);
        }
    }
    if calls.is_empty() {
        refuse!(
            "{program:?} has called no function of {file:?} that the headers declare ({status})"
        );
    }
    say(format_args!(
        "the program has called {} of {} functions ({status})",
        calls.len(),
        functions.len()
    ));
    Ok(calls)
}
