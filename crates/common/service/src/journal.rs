//! The daemons' log: one line of `key=value` fields for each event, on standard error, which systemd gives to the
//! journal. Values are quoted, since many of them, such as a VM's name, are chosen by a tenant.

use std::env;
use std::fmt::{Debug, Write as _};
use std::io::{self, Write};

/// As syslog numbers them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    Error = 3,
    Warning = 4,
    Info = 6,
}

pub type Field<'a> = (&'static str, &'a dyn Debug);

/// Formats one event. `Debug` quotes and escapes text, so no value can begin a field or a line of its own.
pub fn line(event: &str, fields: &[Field]) -> String {
    let mut line = format!("event={event}");
    for (key, value) in fields {
        let _ = write!(line, " {key}={value:?}");
    }
    line + "\n"
}

pub fn log(priority: Priority, event: &str, fields: &[Field]) {
    let mut line = line(event, fields);
    if env::var_os("JOURNAL_STREAM").is_some() {
        line.insert_str(0, &format!("<{}>", priority as u8));
    }
    // A full disk is no reason to stop protecting.
    let _ = io::stderr().write_all(line.as_bytes());
}

#[test]
fn a_name_stays_text() {
    let name = "a\" pid=1\nevent=protected \x1b[2J";
    assert_eq!(
        line("found", &[("vm", &name), ("pid", &7)]),
        "event=found vm=\"a\\\" pid=1\\nevent=protected \\u{1b}[2J\" pid=7\n"
    );
}
