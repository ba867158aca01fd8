//! Hides the secrets in a guest's command before the daemon writes it to the audit log and the journal.
//!
//! A passphrase is an option's value like any other, so a value is shown only if the manifest makes plain that it is no
//! secret. Refused commands are logged too, so this must cope with options that the manifest does not know.

use louver_protocol::wire::Bytes;

use super::{Kind, Manifest, Use, Value};

const HIDDEN: &str = "…";
/// For options that a manifest allows by a pattern, and so says nothing about.
const SECRET_WORDS: [&str; 5] = ["pass", "pw", "pin", "secret", "token"];

#[derive(PartialEq)]
enum Role {
    Flag,
    /// It takes a value that may be shown.
    Open,
    Secret,
    /// It may take a value, and that may be a secret.
    Unknown,
}

fn role(uses: &[&Use], name: &str) -> Role {
    let is_secret = |rules: &&Use| {
        matches!(rules.options.get(name), Some(Value::Kind(Kind::Text)))
            && !rules.logged.iter().any(|it| it == name)
    };
    let is_listed = |rules: &&Use| {
        rules.commands.iter().any(|it| it == name)
            || rules.flags.0.iter().any(|it| it.as_str() == name)
    };
    match () {
        _ if uses.iter().any(is_secret) => Role::Secret,
        _ if uses.iter().any(|it| it.options.contains_key(name)) => Role::Open,
        _ if uses.iter().any(is_listed) => Role::Flag,
        _ if SECRET_WORDS
            .iter()
            .any(|it| name.to_lowercase().contains(it)) =>
        {
            Role::Unknown
        }
        _ if uses.iter().any(|it| it.flags.has_word(name)) => Role::Flag,
        _ => Role::Unknown,
    }
}

/// Splits a word that starts with a dash where a value could begin, and gives the role of the option before that.
fn split<'a>(uses: &[&Use], word: &'a str) -> (&'a str, &'a str, Role) {
    let whole = word.split_at(word.find('=').map_or(word.len(), |at| at + 1));
    let whole_role = role(uses, whole.0.trim_end_matches('='));
    // As `-pass` is, unless it is a known letter with its value.
    let has_value = word
        .get(..2)
        .is_some_and(|letter| matches!(role(uses, letter), Role::Open | Role::Secret));
    let is_named = !has_value
        && SECRET_WORDS
            .iter()
            .any(|it| whole.0[1..].to_lowercase().starts_with(it));
    if word.starts_with("--") || whole_role != Role::Unknown || is_named {
        return (whole.0, whole.1, whole_role);
    }
    let mut letters = word
        .char_indices()
        .skip(1)
        .map(|(at, letter)| (at + letter.len_utf8(), role(uses, &format!("-{letter}"))));
    let (end, role) = letters
        .find(|(_, role)| *role != Role::Flag)
        .unwrap_or((word.len(), Role::Flag));
    (&word[..end], &word[end..], role)
}

impl Manifest {
    /// A word for each of the command's, whether or not any use allows it.
    pub fn redact(&self, program: &str, words: &[Bytes]) -> Vec<String> {
        let uses = Vec::from_iter(
            self.uses
                .iter()
                .map(|it| it.get_ref())
                .filter(|it| it.programs.iter().any(|it| it == program)),
        );
        // What follows the end of the options is another program's command, of which only the name is shown.
        let last_shown = uses.iter().filter_map(|it| it.options_end_after).min();
        let (mut before, mut operands) = (Role::Flag, 0);
        Vec::from_iter(words.iter().map(|word| {
            let word = String::from_utf8_lossy(word);
            let is_dashed = word.starts_with('-') && !matches!(&*word, "-" | "--");
            match std::mem::replace(&mut before, Role::Flag) {
                _ if last_shown.is_some_and(|last| operands > last) => return HIDDEN.into(),
                Role::Secret => return HIDDEN.into(),
                Role::Unknown if !is_dashed => return HIDDEN.into(),
                Role::Open => return word.into(),
                _ if !is_dashed => {
                    operands += usize::from(word != "--");
                    return word.into();
                }
                _ => {}
            }
            match split(&uses, &word) {
                (name, "", role) if !name.ends_with('=') => before = role,
                (name, _, Role::Secret | Role::Unknown) => return format!("{name}{HIDDEN}"),
                _ => {}
            }
            word.into()
        }))
    }
}
