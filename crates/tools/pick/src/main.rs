//! Picks values out of the JSON on standard input. The lab's scripts ask hundreds of times, and jq takes seconds to
//! start on an emulated processor.
//!
//! usage: pick KEY [MEMBER=VALUE]
//!
//! It prints each value of KEY that is nested least deeply, one a line, and a list's items each on its own. With
//! MEMBER, it looks at the objects that have both, and prints from those where that has VALUE. It fails if there is no
//! such key.

use std::process::ExitCode;

use serde_json::Value;

fn children(value: &Value) -> Vec<&Value> {
    match value {
        Value::Array(items) => items.iter().collect(),
        Value::Object(members) => members.values().collect(),
        _ => Vec::new(),
    }
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

fn print(value: &Value) {
    match value {
        Value::Array(items) => items.iter().for_each(print),
        other => println!("{}", text(other)),
    }
}

fn pick(key: &str, filter: Option<(&str, &str)>) -> Result<(), String> {
    let whole = serde_json::from_reader(std::io::stdin().lock())
        .map_err(|error| format!("no JSON: {error}"))?;
    let mut level: Vec<&Value> = vec![&whole];
    while !level.is_empty() {
        let mut found = level.clone();
        found.retain(|it| it.get(key).is_some());
        found.retain(|it| filter.is_none_or(|(member, _)| it.get(member).is_some()));
        if !found.is_empty() {
            found.retain(|it| filter.is_none_or(|(member, value)| text(&it[member]) == value));
            found.into_iter().for_each(|it| print(&it[key]));
            return Ok(());
        }
        level = level.into_iter().flat_map(children).collect();
    }
    Err(format!("no {key:?} in {whole}"))
}

fn main() -> ExitCode {
    let outcome = match &Vec::from_iter(std::env::args().skip(1))[..] {
        [key] => pick(key, None),
        [key, filter] if filter.contains('=') => pick(key, filter.split_once('=')),
        _ => Err("usage: pick KEY [MEMBER=VALUE]".into()),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(problem) => {
            eprintln!("pick: {problem}");
            ExitCode::FAILURE
        }
    }
}
