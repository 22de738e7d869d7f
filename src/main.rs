//! The `shardwise` command.

use std::process::ExitCode;

fn main() -> ExitCode {
    shardwise::cli::main(&[], std::env::args_os().skip(1).collect()).into()
}
