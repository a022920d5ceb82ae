//! The `spinlane` command. It is a library only so that the fuzzer can reach its parsers, and has no stable API.

#![doc(hidden)]

mod commands;
mod file;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod pattern;
mod placement;
mod signals;
mod terminal;
mod transfer;

use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use spinlane::bindings::{flush_warnings, forward_warnings};

use commands::{cache, check, demo, doctor, observe, recv, rpc, send, soak, store};

/// How long the exit waits for a standard error that does not take the last warnings.
const LOG_TIMEOUT: Duration = Duration::from_secs(1);

/// Moves KV cache, model weights and tensors between the processes, GPUs and hosts of an LLM server.
#[derive(Parser)]
#[command(name = "spinlane", version)]
enum Command {
    Demo(demo::Demo),
    Send(send::Send),
    Recv(recv::Recv),
    /// Serve or time requests over TCP, RDMA or shared memory
    #[command(subcommand)]
    Rpc(rpc::Command),
    /// Keep a model's weights in memory that outlives the processes that use it
    #[command(subcommand)]
    Store(store::Command),
    /// Keep KV blocks in host memory and on disk, for every engine on this host
    #[command(subcommand)]
    Cache(cache::Command),
    /// Measure latency and throughput beside the hardware's floor
    #[command(subcommand)]
    Bench(spinlane_bench::Command),
    Doctor(doctor::Doctor),
    Check(check::Check),
    Top(observe::Top),
    Metrics(observe::Metrics),
    Soak(soak::Soak),
    #[command(name = demo::ECHO_COMMAND, hide = true)]
    DemoEcho(demo::Echo),
}

/// Runs the command. It must be called before there is any other thread.
pub fn main() -> ExitCode {
    signals::obey_as_first_process();
    let command = Command::parse();
    // UCX would log among the results, and NIXL whenever a peer leaves.
    let mut variables = vec![("UCX_LOG_FILE", "stderr"), ("NIXL_LOG_LEVEL", "FATAL")];
    match command {
        // Its own faults would bury its verdict in warnings.
        Command::Soak(_) => variables.push(("UCX_LOG_LEVEL", "fatal")),
        _ => forward_warnings(|line| terminal::warn(line)),
    }
    for (name, value) in variables {
        if std::env::var_os(name).is_none() {
            // SAFETY: there is no other thread yet.
            unsafe { std::env::set_var(name, value) };
        }
    }
    let result = match command {
        Command::Demo(command) => command.run(),
        Command::Send(command) => command.run(),
        Command::Recv(command) => command.run(),
        Command::Rpc(command) => command.run(),
        Command::Store(command) => command.run(),
        Command::Cache(command) => command.run(),
        Command::Bench(command) => command.run(),
        Command::Doctor(command) => command.run(),
        Command::Check(command) => command.run(),
        Command::Top(command) => command.run(),
        Command::Metrics(command) => command.run(),
        Command::Soak(command) => command.run(),
        Command::DemoEcho(command) => command.run(),
    };
    flush_warnings(LOG_TIMEOUT);
    let Err(error) = result else { return ExitCode::SUCCESS };
    terminal::warn(format_args!("{error:#}"));
    ExitCode::FAILURE
}

/// For a temporary file or address. Containers share process ids, so the id alone would not do.
fn unique_name() -> String {
    format!("spinlane-{}-{:016x}", std::process::id(), fastrand::u64(..))
}
