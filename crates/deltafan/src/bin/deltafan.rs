//! The command line's binary.

fn main() -> std::process::ExitCode {
    deltafan::main()
}
