//! A manifest's patterns for files inside the sealed directory: `frozen` (only an import can change them), `kept` (a
//! ghost can neither empty nor remove them) and `transient` (never saved).
//!
//! A pattern that matched nothing because of its spelling would leave a file unguarded. So each is normalised, to mean
//! what it would to a shell inside that directory.

use std::path::Path;

use glob::Pattern;
use serde::Deserialize;

use super::Patterns;

#[derive(Debug, Default, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct SealedPaths {
    texts: Vec<String>,
    patterns: Patterns,
    /// Those of the texts that lead out of the directory.
    outside: Vec<String>,
}

/// Without `.` and empty parts. One that ends in a slash stands for all that is in that directory.
fn tidy(text: &str) -> String {
    let mut parts = Vec::from_iter(text.split('/').filter(|part| !matches!(*part, "" | ".")));
    if parts.last() == Some(&"**") {
        parts.push("*");
    } else if parts.is_empty() || text.ends_with('/') || text.ends_with("/.") {
        parts.extend(["**", "*"]);
    }
    parts.join("/")
}

impl TryFrom<Vec<String>> for SealedPaths {
    type Error = glob::PatternError;

    fn try_from(texts: Vec<String>) -> Result<Self, Self::Error> {
        let leads_out = |text: &String| {
            text.is_empty()
                || text.starts_with('/')
                || text.starts_with("~/")
                || text.starts_with("$HOME/")
                || text.split('/').any(|it| it == "..")
        };
        let (outside, inside): (Vec<_>, Vec<_>) = texts.iter().cloned().partition(leads_out);
        let patterns = Patterns::try_from(Vec::from_iter(inside.iter().map(|it| tidy(it))))?;
        Ok(Self {
            texts,
            patterns,
            outside,
        })
    }
}

impl SealedPaths {
    /// Adds what was written from the home, as `~/.ssh/config` or `.ssh/config`, for the directory `sealed`.
    /// The second could also mean a subdirectory of that name, so it counts only `if_unsure`.
    pub(super) fn accept_from_home(&mut self, sealed: &Path, if_unsure: bool) {
        let top = format!("{}/", tidy(&sealed.to_string_lossy()));
        for text in self
            .texts
            .iter()
            .filter(|it| if_unsure || it.starts_with("~/"))
        {
            let whole = tidy(text.strip_prefix("~/").unwrap_or(text));
            if let Some(Ok(inner)) = whole
                .strip_prefix(&top)
                .map(Pattern::new)
                .filter(|_| !text.starts_with('/') && !whole.contains(".."))
            {
                self.patterns.0.push(inner);
                self.outside.retain(|it| it != text);
            }
        }
    }

    pub(super) fn first_outside(&self) -> Option<&str> {
        self.outside.first().map(String::as_str)
    }

    pub fn has_path(&self, inner: &Path) -> bool {
        self.patterns.has_path(inner)
    }

    /// Whether it has the path, or a directory that the path is in.
    pub fn covers(&self, inner: &Path) -> bool {
        inner
            .ancestors()
            .take_while(|it| it.file_name().is_some())
            .any(|it| self.has_path(it))
    }
}

#[test]
fn every_spelling_covers_the_file() {
    let of = |text: &str| {
        let mut paths = SealedPaths::try_from(vec![text.to_owned()]).unwrap();
        paths.accept_from_home(".app".as_ref(), true);
        paths
    };
    for text in [
        "keys/config",
        "./keys/config",
        "keys/",
        "keys",
        "./keys//",
        "keys/.",
        "keys/**",
        ".",
        "~/.app/keys/",
        ".app/keys/config",
    ] {
        assert!(
            of(text).covers("keys/config".as_ref()) && of(text).first_outside().is_none(),
            "{text}"
        );
        assert_eq!(of(text).covers("keysmith".as_ref()), text == ".", "{text}");
    }
    for text in [
        "",
        "/keys",
        "../keys",
        "keys/../config",
        "~/keys",
        "/home/me/.app/keys",
    ] {
        assert_eq!(of(text).first_outside(), Some(text));
    }
}
