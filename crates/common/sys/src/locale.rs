//! Finds installed time zones and locales, and checks the environment variables that choose them.
//!
//! libc takes a path in each of these variables, and parses the file that it names. A protected library gets their
//! values from its program, and a ghost from its guest. Neither source is trusted, so a value may only name what is
//! installed on this machine.

use std::path::{Path, PathBuf};

/// Where libc looks for a zone that is given by name.
pub const ZONES: &str = "/usr/share/zoneinfo/";
pub const LOCAL_ZONE: &str = "/etc/localtime";
const LOCALES: &str = "/usr/lib/locale";
const MAX_NAME: usize = 255;

fn is_plain(value: &[u8], punctuation: &[u8]) -> bool {
    value.len() <= MAX_NAME
        && value
            .iter()
            .all(|it| it.is_ascii_alphanumeric() || punctuation.contains(it))
        && !value.windows(2).any(|pair| pair == b"..")
}

/// A value of TZ without its optional colon and the system's directory: a zone's name, a POSIX rule, or
/// `LOCAL_ZONE`. None if it could name another file.
pub fn zone_name(value: &[u8]) -> Option<&[u8]> {
    let name = value.strip_prefix(b":").unwrap_or(value);
    let name = name.strip_prefix(ZONES.as_bytes()).unwrap_or(name);
    let is_relative = !name.starts_with(b"/") && is_plain(name, b"/_+-,.:<>");
    (is_relative || name == LOCAL_ZONE.as_bytes()).then_some(name)
}

/// The name of one locale, or LANGUAGE's list of them.
pub fn is_locale_name(value: &[u8]) -> bool {
    is_plain(value, b"_+-,.:@=")
}

/// Whether a variable of this name chooses a zone or a locale.
pub fn is_variable(name: &[u8]) -> bool {
    matches!(name, b"TZ" | b"LANG" | b"LANGUAGE")
        || (name.starts_with(b"LC_") && CATEGORIES.iter().any(|(_, it)| it.as_bytes() == name))
        || name == b"LC_ALL"
}

/// For a variable of that sort: whether its value names nothing but an installed zone or locale.
pub fn is_harmless(name: &[u8], value: &[u8]) -> bool {
    if name == b"TZ" {
        zone_name(value).is_some()
    } else {
        is_locale_name(value)
    }
}

/// The file of a zone that `zone_name` has given, if this machine has one. A POSIX rule needs none.
pub fn zone_file(name: &str) -> Option<PathBuf> {
    Some(Path::new(ZONES).join(name)).filter(|path| path.is_file())
}

/// The directory or the archive in which this machine has a locale whose name has been checked.
pub fn locale_place(name: &str) -> Option<PathBuf> {
    // glibc also looks for `de_DE.UTF-8@euro` as `de_DE.utf8@euro`, which is how it installs it.
    let (start, modifier) = name.split_at(name.find('@').unwrap_or(name.len()));
    let plain = start
        .split_once('.')
        .map_or(name.into(), |(language, codeset)| {
            format!(
                "{language}.{}{modifier}",
                codeset
                    .replace(|c: char| !c.is_ascii_alphanumeric(), "")
                    .to_lowercase()
            )
        });
    let archive = Path::new(LOCALES).join("locale-archive");
    let is_archived = |archive: &PathBuf| {
        archived_names(archive)
            .is_ok_and(|all| all.split(|it| *it == 0).any(|it| it == plain.as_bytes()))
    };
    let directories = [name, &plain].map(|it| Path::new(LOCALES).join(it));
    (directories
        .into_iter()
        .find(|it| it.join("LC_CTYPE").is_file()))
    .or(Some(archive).filter(is_archived))
}

/// The sixth and seventh words of an archive's header say where its names are, each of which ends in a NUL.
fn archived_names(archive: &Path) -> std::io::Result<Vec<u8>> {
    use std::os::unix::fs::FileExt;
    let (file, mut header) = (std::fs::File::open(archive)?, [[0; 4]; 7]);
    file.read_exact_at(header.as_flattened_mut(), 0)?;
    let [.., offset, size] = header.map(u32::from_le_bytes);
    let mut names = vec![0; size.min(1 << 20) as usize];
    file.read_exact_at(&mut names, offset.into())
        .map(|()| names)
}

/// glibc's categories, each with its variable.
pub const CATEGORIES: [(i32, &str); 12] = [
    (libc::LC_CTYPE, "LC_CTYPE"),
    (libc::LC_NUMERIC, "LC_NUMERIC"),
    (libc::LC_TIME, "LC_TIME"),
    (libc::LC_COLLATE, "LC_COLLATE"),
    (libc::LC_MONETARY, "LC_MONETARY"),
    (libc::LC_MESSAGES, "LC_MESSAGES"),
    (libc::LC_PAPER, "LC_PAPER"),
    (libc::LC_NAME, "LC_NAME"),
    (libc::LC_ADDRESS, "LC_ADDRESS"),
    (libc::LC_TELEPHONE, "LC_TELEPHONE"),
    (libc::LC_MEASUREMENT, "LC_MEASUREMENT"),
    (libc::LC_IDENTIFICATION, "LC_IDENTIFICATION"),
];

#[test]
fn a_value_can_name_no_file_of_its_own() {
    for zone in [
        "",
        "Asia/Tokyo",
        ":UTC",
        "EST5EDT,M3.2.0/2,M11.1.0",
        "<+03>-3",
        ":/etc/localtime",
        "/usr/share/zoneinfo/UTC",
    ] {
        assert!(is_harmless(b"TZ", zone.as_bytes()), "{zone}");
    }
    for zone in [
        "/etc/passwd",
        ":/tmp/zone",
        "../../../tmp/zone",
        "Asia/../../x",
        "/usr/share/zoneinfo//tmp",
        "a\nb",
    ] {
        assert!(!is_harmless(b"TZ", zone.as_bytes()), "{zone}");
    }
    assert!(is_harmless(b"LANG", b"sr_RS.UTF-8@latin") && is_harmless(b"LANGUAGE", b"de:fr"));
    assert!(!is_harmless(b"LC_ALL", b"/tmp/locale") && !is_harmless(b"LANGUAGE", b".."));
}
