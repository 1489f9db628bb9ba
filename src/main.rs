//! The `ralph-box` command.

fn main() -> std::process::ExitCode {
    ralph_box::main()
}
