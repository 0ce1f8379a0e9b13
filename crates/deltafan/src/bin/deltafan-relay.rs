//! The relay's binary.

fn main() -> std::process::ExitCode {
    deltafan_relay::main()
}
