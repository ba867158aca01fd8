//! Picks values out of the JSON on standard input. The lab's scripts ask hundreds of times, and jq takes seconds to
//! start on an emulated processor.
//!
//! usage: pick KEY [NAME]
//!
//! It prints each value of KEY that is nested least deeply, one a line, and a list's items each on its own. With NAME,
//! only objects that have that `name` count. It fails if there is no such key.

use std::process::ExitCode;

use serde_json::Value;

fn children(value: &Value) -> Vec<&Value> {
    match value {
        Value::Array(items) => items.iter().collect(),
        Value::Object(members) => members.values().collect(),
        _ => Vec::new(),
    }
}

fn print(value: &Value) {
    match value {
        Value::Array(items) => items.iter().for_each(print),
        Value::String(text) => println!("{text}"),
        other => println!("{other}"),
    }
}

fn pick(key: &str, name: Option<&str>) -> Result<(), String> {
    let whole = serde_json::from_reader(std::io::stdin().lock())
        .map_err(|error| format!("no JSON: {error}"))?;
    let mut level: Vec<&Value> = vec![&whole];
    while !level.is_empty() {
        let named = level
            .iter()
            .filter(|it| name.is_none_or(|name| it["name"] == name));
        let found = Vec::from_iter(named.filter_map(|it| it.get(key)));
        if !found.is_empty() {
            found.into_iter().for_each(print);
            return Ok(());
        }
        level = level.into_iter().flat_map(children).collect();
    }
    Err(format!("no {key:?} in {whole}"))
}

fn main() -> ExitCode {
    let outcome = match &Vec::from_iter(std::env::args().skip(1))[..] {
        [key] => pick(key, None),
        [key, name] => pick(key, Some(name)),
        _ => Err("usage: pick KEY [NAME]".into()),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(problem) => {
            eprintln!("pick: {problem}");
            ExitCode::FAILURE
        }
    }
}
