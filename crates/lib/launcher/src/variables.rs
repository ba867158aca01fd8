//! Guesses from a library's imports and strings how it depends on libc's state, such as the environment.
//!
//! A protected library has the launcher's environment, not its caller's. So `plan` needs the names of the variables
//! that it may read, for a call to be refused if its caller has changed one. And the less of that state a library
//! depends on, the less a compiled call must look at.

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
/// libc's functions that read no variable and no zone, and write to no stream but the unbuffered `stderr`, by the
/// beginnings of their names and then in full. A library could give `fprintf` no other stream without importing more.
const SELF_CONTAINED_FAMILIES: [&str; 6] = ["pthread_", "sem_", "sig", "_ITM_", "__cxa_", "mem"];
const SELF_CONTAINED: &str = "\
    __errno_location __gmon_start__ __stack_chk_fail __tls_get_addr abort malloc calloc realloc free posix_memalign \
    aligned_alloc mmap munmap mprotect madvise msync mlock munlock open openat close read write pread pwrite readv \
    writev lseek fcntl flock fsync fdatasync ftruncate stat fstat lstat xstat fxstat lxstat fstatfs access unlink \
    rename mkdir getpid getuid geteuid getrandom uname sysconf nanosleep sched_yield clock_gettime gettimeofday time \
    qsort bsearch strlen strnlen strcmp strncmp strcpy strncpy strcat strchr strrchr strstr strdup strtol strtoul \
    strerror sprintf snprintf vsnprintf fprintf stderr";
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

/// Whether each of the library's imports is known to read no variable and no zone, and to leave no output in a stream.
pub fn is_self_contained(file: &Path) -> Result<bool> {
    let is_known = |name: &String| {
        let plain = name
            .trim_start_matches('_')
            .trim_end_matches("_chk")
            .trim_end_matches("64");
        SELF_CONTAINED_FAMILIES
            .iter()
            .any(|start| name.starts_with(start) || plain.starts_with(start))
            || SELF_CONTAINED
                .split(' ')
                .any(|known| known == name || known == plain)
    };
    let needs_only_libc = |name: &String| {
        ["libc.so.", "libpthread.so.", "ld-linux"]
            .iter()
            .any(|it| name.starts_with(it))
    };
    Ok(locate::read_library(file)?
        .needed
        .iter()
        .all(needs_only_libc)
        && locate::read_imports(file)?.iter().all(is_known))
}

/// Whether even a function of plain numbers may well use the zone, the locale, or the output of stdio.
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
