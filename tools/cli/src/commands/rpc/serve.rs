//! `spinlane rpc serve`.

use std::fs::File;
use std::io::Read;

use anyhow::{Context, Result};
use spinlane::Engine;
use spinlane::rpc::{Request, ServerConfig};

use crate::commands::daemon::{parse_user, stop_signals, with_log};
use crate::terminal::{count, size};

/// Answer every request with its own bytes, until SIGTERM or Ctrl-C
#[derive(clap::Args)]
pub struct Serve {
    /// Where to listen: o1tcp://HOST:PORT, o1rdma://HOST:PORT or o1shm://NAME. The port may be 0
    #[arg(value_name = "URL", required = true)]
    urls: Vec<String>,
    /// The name that clients must ask for
    #[arg(long, value_name = "NAME")]
    service: String,
    /// Have a worker on each of these cores [default: one worker, on the last core]
    #[arg(long, alias = "core", value_name = "N,N,...", value_delimiter = ',')]
    cores: Vec<usize>,
    /// Admit shared-memory clients of this user too, by name or id
    #[arg(long, value_name = "USER", value_parser = parse_user, value_delimiter = ',')]
    allow_user: Vec<u32>,
}

impl Serve {
    pub fn run(self) -> Result<()> {
        let mut stop = File::from(stop_signals().context("cannot watch for signals")?);
        let config = self.urls[1..].iter().fold(ServerConfig::new(&self.urls[0], &self.service), ServerConfig::also_at);
        let config = self.allow_user.into_iter().fold(config, ServerConfig::allow_user);
        let config = if self.cores.is_empty() { config } else { config.workers_on(self.cores) };
        let server = Engine::new()?.rpc_server(&config)?;
        server.start(echo)?;
        with_log(|log| {
            for url in server.urls() {
                log.print(format_args!("serving {} at {url}", self.service));
            }
            stop.read_exact(&mut [0; size_of::<libc::signalfd_siginfo>()]).context("cannot wait for a signal")?;
            server.stop();
            let stats = server.stats();
            log.print(format_args!(
                "answered {} on {} with {}, and had {}",
                count(stats.requests as usize, "request"),
                count(stats.connections as usize, "connection"),
                size(stats.reply_bytes),
                count(stats.errors as usize, "error"),
            ));
            Ok(())
        })
    }
}

fn echo(mut request: Request) {
    let (payload, reply) = request.payload_and_reply();
    let len = payload.len().min(reply.len());
    reply[..len].copy_from_slice(&payload[..len]);
    request.answer(0, len);
}
