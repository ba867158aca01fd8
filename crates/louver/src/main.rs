//! The `louver` command.

use clap::Parser;

/// Adds isolation to software that cannot be changed.
#[derive(Parser)]
#[command(version, arg_required_else_help = true)]
struct Cli {}

fn main() {
    Cli::parse();
}
