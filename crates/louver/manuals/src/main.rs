//! Writes the manual pages and shell completions of `louver` under a `share` directory, when the packages are built. It
//! includes the command's own `cli` module, so they always say what `--help` does.

#[path = "../../src/cli/mod.rs"]
mod cli;

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use clap::CommandFactory;
use clap_complete::Shell;

const COMPLETIONS: [(Shell, &str, &str); 3] = [
    (Shell::Bash, "bash-completion/completions", "louver"),
    (Shell::Zsh, "zsh/vendor-completions", "_louver"),
    (Shell::Fish, "fish/vendor_completions.d", "louver.fish"),
];

fn folder(share: &Path, name: &str) -> io::Result<PathBuf> {
    fs::create_dir_all(share.join(name))?;
    Ok(share.join(name))
}

fn main() -> io::Result<()> {
    let share = env::args_os().nth(1).map(PathBuf::from);
    let share = share.ok_or_else(|| io::Error::other("usage: louver-manuals DIRECTORY"))?;
    clap_mangen::generate_to(cli::Cli::command(), folder(&share, "man/man1")?)?;
    for (shell, place, name) in COMPLETIONS {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut cli::Cli::command(), "louver", &mut script);
        fs::write(folder(&share, place)?.join(name), script)?;
    }
    Ok(())
}
