//! `louver-proxy`: a guest's commands of `louver ghost` alone, to be linked statically and copied into a guest that does
//! not have Louver installed. It takes the same arguments, with or without the words `ghost run`.
//!
//! Through a link with a program's name it runs that program, for callers such as git that take only a file to execute.

use std::env;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use louver_proxy::Installation;

const USAGE: &str = "usage: louver ghost run [--quiet] [--socket PATH] -- PROGRAM [ARG]...
       louver ghost serve [--quiet] [--socket PATH] [--listen PATH] -- AGENT
       louver ghost install [--socket PATH] [--system] [--group NAME] AGENT";

fn main() -> ExitCode {
    let own = env::args_os().next().unwrap_or_default();
    let is_named_so = |path: &Path| {
        path.file_name()
            .is_none_or(|it| it.as_encoded_bytes().starts_with(b"louver"))
    };
    if !is_named_so(own.as_ref())
        && env::current_exe().is_ok_and(|it| it.file_name() != Path::new(&own).file_name())
    {
        return louver_proxy::run(None, true, env::args_os().collect()).into();
    }
    let mut words = env::args_os().skip(1).peekable();
    words.next_if_eq("ghost");
    let command = ["run", "serve", "install"]
        .into_iter()
        .find(|it| words.next_if_eq(it).is_some());
    let (mut is_quiet, mut listen, mut wanted) = (false, None::<PathBuf>, Installation::default());
    let is_understood = loop {
        let Some(word) = words.next() else { break true };
        match (command.unwrap_or("run"), word.to_str().unwrap_or("-")) {
            (_, "--socket") => wanted.socket = words.next().map(Into::into),
            ("run" | "serve", "--quiet") => is_quiet = true,
            ("serve", "--listen") => listen = words.next().map(Into::into),
            ("install", "--system") => wanted.is_system = true,
            ("install", "--group") => {
                wanted.group = Some(words.next().unwrap_or_default().to_string_lossy().into())
            }
            ("run", "--") if words.peek().is_some() => {
                return louver_proxy::run(wanted.socket, is_quiet, words.collect()).into();
            }
            ("serve", "--") if words.peek().is_some() => {
                return louver_proxy::serve(
                    wanted.socket,
                    is_quiet,
                    listen.as_deref(),
                    words.collect(),
                )
                .into();
            }
            (_, "-h" | "--help") => {
                println!("{USAGE}");
                return ExitCode::SUCCESS;
            }
            (_, "-V" | "--version") => {
                println!("louver {}", env!("CARGO_PKG_VERSION"));
                return ExitCode::SUCCESS;
            }
            ("install", agent) if wanted.agent.is_empty() && !agent.starts_with('-') => {
                wanted.agent = agent.into()
            }
            _ => break false,
        }
    };
    if is_understood && !wanted.agent.is_empty() {
        return louver_proxy::install(&wanted).into();
    }
    eprintln!("{USAGE}");
    ExitCode::from(2)
}
