//! The `egress` binary: its command line, and what it prints. `docs/architecture.md` describes the
//! crates that do the work.

#![forbid(unsafe_code)]

mod cli;
mod report;

use egress_sys::Metered;
use mimalloc::MiMalloc;

#[global_allocator]
static ALLOCATOR: Metered<MiMalloc> = Metered(MiMalloc);

fn main() -> std::process::ExitCode {
    cli::main()
}
