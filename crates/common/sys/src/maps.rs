//! Parses `/proc/PID/maps`. A mapping's name is cut at its first space, so that a file whose name ends in ` [vdso]`
//! cannot pass for a mapping of the kernel's.

use std::io;
use std::ops::Range;

pub struct Mapping<'a> {
    pub range: Range<u64>,
    /// As `r-xp`.
    pub flags: &'a str,
    /// Where it starts in its file.
    pub offset: u64,
    /// As `[stack]`, or a path up to its first space.
    pub name: &'a str,
}

fn parse_line(line: &str) -> Option<Mapping<'_>> {
    let mut fields = line.split_ascii_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    Some(Mapping {
        range: u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?,
        flags: fields.next()?,
        offset: u64::from_str_radix(fields.next()?, 16).ok()?,
        // The file's device and inode come before it.
        name: fields.nth(2).unwrap_or(""),
    })
}

pub fn parse(text: &str) -> io::Result<Vec<Mapping<'_>>> {
    let all: Option<_> = text.lines().map(parse_line).collect();
    all.ok_or_else(|| io::Error::other("its map cannot be read"))
}

#[test]
fn a_file_cannot_pass_for_the_kernels() {
    let text = "1000-3000 r-xs 00000000 08:01 7 /a [vdso]\n4000-5000 rw-p 00000000 00:00 0\n";
    let found = parse(text).unwrap().into_iter();
    assert_eq!(
        Vec::from_iter(found.map(|it| (it.range, it.flags, it.name))),
        [(0x1000..0x3000, "r-xs", "/a"), (0x4000..0x5000, "rw-p", "")]
    );
    assert!(parse("1000 r-xp").is_err());
}
