//! The command line's binary.

fn main() -> std::process::ExitCode {
    std::process::ExitCode::FAILURE
}
