//! `louver-proxy`: the command `louver ghost run` alone, to be linked statically and copied into a guest that does not
//! have Louver installed. It takes the same arguments, with or without the words `ghost run`.

use std::env;
use std::process::ExitCode;

const USAGE: &str = "usage: louver ghost run [--quiet] [--socket PATH] -- PROGRAM [ARG]...";

fn main() -> ExitCode {
    let mut words = env::args_os().skip(1).peekable();
    let (mut is_quiet, mut socket) = (false, None);
    for expected in ["ghost", "run"] {
        words.next_if_eq(expected);
    }
    while let Some(word) = words.next() {
        match word.to_str() {
            Some("--quiet") => is_quiet = true,
            Some("--socket") => socket = words.next().map(Into::into),
            Some("--") if words.peek().is_some() => {
                return louver_proxy::run(socket, is_quiet, words.collect()).into();
            }
            Some("-h" | "--help") => {
                println!("{USAGE}");
                return ExitCode::SUCCESS;
            }
            Some("-V" | "--version") => {
                println!("louver {}", env!("CARGO_PKG_VERSION"));
                return ExitCode::SUCCESS;
            }
            _ => break,
        }
    }
    eprintln!("{USAGE}");
    ExitCode::from(2)
}
