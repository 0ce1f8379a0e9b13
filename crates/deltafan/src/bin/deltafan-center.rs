//! The center's binary.

fn main() -> std::process::ExitCode {
    deltafan_center::main()
}
