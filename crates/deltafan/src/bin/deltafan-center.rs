//! The center's binary.

fn main() -> std::process::ExitCode {
    std::process::ExitCode::FAILURE
}
