use egress_agent::Metered;
use mimalloc::MiMalloc;

#[global_allocator]
static ALLOCATOR: Metered<MiMalloc> = Metered(MiMalloc);

fn main() -> std::process::ExitCode {
    egress_agent::cli::main()
}
