//! Tests that a file reads alike however an editor has saved it, and that an error names its line and its cause.

use super::*;

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Note {
    version: u32,
    text: String,
}

fn read(bytes: &[u8]) -> String {
    let format = Format {
        name: "a note",
        version: 1,
        max_bytes: 1 << 10,
    };
    let read = format.read(bytes, |note: Note| {
        Ok(format!("{} {}", note.version, note.text))
    });
    read.unwrap_or_else(|mistake| mistake.to_string())
}

#[test]
fn saved_forms_read_alike() {
    for text in [
        "version = 1\ntext = 'é'\n",
        "\u{feff}version = 1\r\ntext = \"é\"\r\n",
        "\n\ttext='é' # “so”\n\nversion=0x1",
    ] {
        assert_eq!(read(text.as_bytes()), "1 é");
    }
}

#[test]
fn a_mistake_names_its_line_and_cause() {
    for (text, line, cause) in [
        ("", 1, "`version` is missing"),
        ("new = 1\nversion = 2", 2, "reads version 1 of a note"),
        ("version = '1'\ntext = ''", 1, "invalid type"),
        ("version = 1\ntext\u{a0}= 'a'", 2, "a no-break space"),
        ("version = 1\ntext = “a”", 2, "a curly quote"),
        ("version = 1\n\u{feff}[more]\n", 2, "a byte-order mark"),
        ("version = 1\ntext = 'a'\n\u{1a}", 3, "a Ctrl-Z"),
        ("v\0=\x001\0\n\0", 2, "UTF-16"),
        ("version = 1\n\"a\\nb\" = 1", 2, "`a b`"),
        (&"#".repeat(1025), 1, "at most 1 KiB"),
    ] {
        let said = read(text.as_bytes());
        assert!(
            said.starts_with(&format!("line {line}: ")) && said.contains(cause),
            "{said}"
        );
    }
    assert!(!read("\u{feff}version".as_bytes()).contains("mark"));
    assert_eq!(read(b"\xff\xfev\0"), "line 1: this is not UTF-8");
}
