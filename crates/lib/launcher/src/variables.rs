//! Guesses from a library's imports and strings how it depends on libc's state, such as the environment.
//!
//! A protected library has the launcher's environment, not its caller's. So `plan` needs the names of the variables
//! that it may read, for a call to be refused if its caller has changed one. And a library that depends on any such
//! state cannot be called directly, since only a call by message carries it.

use std::collections::BTreeSet;
use std::path::Path;

use louver_sys::locale;
use rustix::process::geteuid;

use crate::{Result, locate};

/// The beginnings of the names of libc's functions whose results depend on the time zone or the locale, and that a
/// function of plain numbers may well call.
const ZONE_AND_LOCALE: [&str; 23] = [
    "tzset",
    "localtime",
    "mktime",
    "timelocal",
    "ctime",
    "strftime",
    "__ctype_",
    "toupper",
    "tolower",
    "isw",
    "tow",
    "wcwidth",
    "btowc",
    "wcto",
    "wcrto",
    "mbrto",
    "mbto",
    "strtod",
    "setlocale",
    "localeconv",
    "nl_langinfo",
    "strcoll",
    "wcscoll",
];
/// libc's functions that print to `stdout`, or open a stream whose buffer could outlast a call.
const STDIO: [&str; 11] = [
    "stdout",
    "printf",
    "vprintf",
    "__printf_chk",
    "__vprintf_chk",
    "puts",
    "putchar",
    "fopen",
    "fopen64",
    "fdopen",
    "popen",
];
/// libc's generators, whose state the library has a copy of its own of.
const GENERATORS: [&str; 5] = ["rand", "random", "drand48", "lrand48", "mrand48"];
/// The launcher gives the program or the library values of its own for these, or a shell changes them as it goes.
const EXPECTED_TO_DIFFER: [&str; 5] = ["TMPDIR", "LD_BIND_NOW", "PWD", "OLDPWD", "SHLVL"];
/// Root's launcher gives the program those of the program's user, which the library must not trust.
const OF_THE_USER: [&str; 3] = ["HOME", "USER", "LOGNAME"];

/// The first of libc's generators of random numbers that the library uses.
pub fn generator(file: &Path) -> Result<Option<&'static str>> {
    let imports = locate::read_imports(file)?;
    Ok(GENERATORS
        .into_iter()
        .find(|name| imports.iter().any(|it| it == name)))
}

/// Whether the library uses what only a call by message carries: the zone, the locale, or the output of stdio.
pub fn needs_messages(file: &Path) -> Result<bool> {
    let imports = locate::read_imports(file)?;
    Ok(imports.iter().any(|name| {
        STDIO.contains(&&name[..]) || ZONE_AND_LOCALE.iter().any(|start| name.starts_with(start))
    }))
}

/// For a manifest without `environment`: each name in the library that may be of a variable that it reads.
pub fn read_by(file: &Path) -> Result<Vec<String>> {
    if !locate::read_imports(file)?
        .iter()
        .any(|name| name.ends_with("getenv"))
    {
        return Ok(Vec::new());
    }
    let bytes = locate::read(file)?;
    let names = louver_elf::variable_names(&bytes)
        .filter(|name| name.len() <= 128 && !locale::is_variable(name));
    let names = BTreeSet::from_iter(names.map(|name| String::from_utf8_lossy(name).into_owned()));
    Ok(names
        .into_iter()
        .filter(|name| !EXPECTED_TO_DIFFER.contains(&&name[..]))
        .filter(|name| !(OF_THE_USER.contains(&&name[..]) && geteuid().is_root()))
        .collect())
}
