//! The `spinlane` command.

fn main() -> std::process::ExitCode {
    spinlane_cli::main()
}
