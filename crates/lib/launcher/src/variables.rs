//! Guesses from a library's imports and strings how it depends on its environment, time zone and locale.
//!
//! A protected library has the launcher's environment, not its caller's. So `plan` needs the names of the variables
//! that it may read, for a call to be refused if its caller has changed one. And a library that depends on any of the
//! three cannot be called directly, since only a call by message carries them.

use std::collections::BTreeSet;
use std::path::Path;

use louver_sys::locale;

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
/// The launcher gives the program or the library values of its own for these, or a shell changes them as it goes.
const EXPECTED_TO_DIFFER: [&str; 8] = [
    "TMPDIR",
    "HOME",
    "USER",
    "LOGNAME",
    "LD_BIND_NOW",
    "PWD",
    "OLDPWD",
    "SHLVL",
];

pub fn uses_zone_or_locale(file: &Path) -> Result<bool> {
    let imports = locate::read_imports(file)?;
    Ok(imports
        .iter()
        .any(|name| ZONE_AND_LOCALE.iter().any(|start| name.starts_with(start))))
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
        .collect())
}
