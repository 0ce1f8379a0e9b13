//! The agent's binary: `deltafan agent` without the servers and the other commands.

fn main() -> std::process::ExitCode {
    deltafan_agent::main()
}
