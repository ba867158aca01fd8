//! Finds what a header says of a function's pointers beside their types: `nonnull`, `_Nonnull`, `_Nullable` and `access`.
//! castxml leaves those out, so this reads the preprocessed text.

use std::collections::HashMap;

/// What is said of one parameter.
#[derive(Clone, Copy, Default)]
pub struct Said {
    pub is_nullable: Option<bool>,
    pub access: Option<Access>,
}

#[derive(Clone, Copy)]
pub struct Access {
    /// As a manifest has it: `in`, `out` or `inout`.
    pub direction: &'static str,
    /// The parameter that has the number of its elements.
    pub length: Option<usize>,
}

fn words(text: &str) -> Vec<&str> {
    let is_mark = |c: char| !c.is_alphanumeric() && c != '_';
    let pieces = text.split_inclusive(is_mark).flat_map(|piece| {
        let (word, mark) = piece.split_at(piece.rfind(is_mark).unwrap_or(piece.len()));
        [word, mark.trim()]
    });
    pieces.filter(|it| !it.is_empty()).collect()
}

/// The items of the list in parentheses that `words` starts with, and what follows it.
fn list<'w>(words: &'w [&'w str]) -> Option<(Vec<&'w [&'w str]>, &'w [&'w str])> {
    let (mut items, mut start, mut depth) = (Vec::new(), 1, 0);
    (words.first() == Some(&"(")).then_some(())?;
    for (index, word) in words.iter().enumerate() {
        depth += i32::from(*word == "(") - i32::from(*word == ")");
        if depth == 0 || (depth == 1 && *word == ",") {
            items.push(&words[std::mem::replace(&mut start, index + 1)..index]);
        }
        if depth == 0 {
            return Some((items, &words[index + 1..]));
        }
    }
    None
}

fn apply(attribute: &str, arguments: &[&[&str]], all: &mut [Said]) -> Option<()> {
    let index = |item: &&[&str]| item.concat().parse::<usize>().ok()?.checked_sub(1);
    match attribute {
        // A list names all that may not be null, and may be one of several.
        "nonnull" => {
            let listed = Vec::from_iter(arguments.iter().filter_map(index));
            for (place, said) in all.iter_mut().enumerate() {
                let is_listed = listed.is_empty() || listed.contains(&place);
                said.is_nullable = Some(!is_listed && said.is_nullable != Some(false));
            }
        }
        "access" => {
            let direction = match arguments.first()?.concat().trim_matches('_') {
                "read_only" => "in",
                "write_only" => "out",
                "read_write" => "inout",
                _ => return None,
            };
            let length = arguments
                .get(2)
                .and_then(index)
                .filter(|it| *it < all.len());
            all.get_mut(index(arguments.get(1)?)?)?.access = Some(Access { direction, length });
        }
        _ => {}
    }
    Some(())
}

/// What is said of each parameter of each function that `is_wanted`.
pub fn read(text: &str, is_wanted: impl Fn(&str) -> bool) -> HashMap<String, Vec<Said>> {
    let declaration = |text| {
        let words = words(text);
        let at = words
            .windows(2)
            .position(|pair| pair[1] == "(" && is_wanted(pair[0]))?;
        let (parameters, after) = list(&words[at + 1..])?;
        let mut all = vec![Said::default(); parameters.len()];
        for around in [&words[..at], after] {
            for (index, word) in around.iter().enumerate() {
                let arguments = list(&around[index + 1..]).map_or(Vec::new(), |it| it.0);
                apply(word.trim_matches('_'), &arguments, &mut all);
            }
        }
        for (said, parameter) in all.iter_mut().zip(parameters) {
            // The last is that of the parameter itself, where it points to a pointer.
            let marks = parameter
                .iter()
                .rev()
                .map(|it| it.trim_matches('_').to_lowercase());
            let mut marks = marks.take_while(|it| it != "*");
            let mark = marks.find(|it| it == "nullable" || it == "nonnull");
            said.is_nullable = mark.map(|it| it == "nullable").or(said.is_nullable);
        }
        Some((words[at].to_owned(), all))
    };
    text.split([';', '{', '}'])
        .filter_map(declaration)
        .collect()
}
