//! `spinlane demo`.

mod echo;
mod meter;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;

pub use echo::{ECHO_COMMAND, Echo};
use meter::{Meter, Row};

use crate::file::JoinedFile;
use crate::placement::{Placement, usable_cores};
use crate::terminal::{self, count, print, rate, size};
use crate::unique_name;

/// A longer tensor is cut into pieces.
const MAX_MESSAGE_BYTES: usize = 16 << 20;
/// The rows of a file's table.
const SIZE_CLASSES: [usize; 5] = [256, 4 << 10, 64 << 10, 1 << 20, MAX_MESSAGE_BYTES];

/// What a decode loop moves for a batch of 16 on a model like Llama 3 8B: name, bytes, and the
/// steps from one message to the next.
const DECODE_TRAFFIC: [(&str, usize, usize); 6] = [
    ("token ids", 16 * 4, 1),
    ("hidden state", 4096 * 2, 1),
    ("hidden batch", 16 * 4096 * 2, 1),
    ("logits", 128_256 * 4, 1),
    ("KV block", 2 << 20, 16),
    ("prefill KV", MAX_MESSAGE_BYTES, 128),
];
const MAX_DECODE_STEPS: usize = 2048;
/// A slow or busy machine takes fewer steps.
const MAX_DECODE_TIME: Duration = Duration::from_secs(3);

/// Relay tensors to a second process, check every byte, and print latency and throughput
#[derive(clap::Args)]
pub struct Demo {
    /// A safetensors file, or a model's folder or index [default: traffic shaped like a decode loop]
    file: Option<PathBuf>,
    /// Where the two meet; nixl:// alone means nixl://127.0.0.1:0 [default: a new shm:// name]
    #[arg(long, value_name = "ADDRESS")]
    endpoint: Option<String>,
    #[command(flatten)]
    placement: Placement,
}

impl Demo {
    pub fn run(self) -> Result<()> {
        let input = self.file.as_deref().map(JoinedFile::open).transpose()?;
        let has_one_core = usable_cores() == 1;
        let address = match self.endpoint.as_deref().map(str::trim) {
            None => format!("shm://{}", unique_name()),
            Some(bare) if bare.trim_end_matches("://").eq_ignore_ascii_case("nixl") => "nixl://127.0.0.1:0".into(),
            Some(address) => address.into(),
        };
        let mut meter = Meter::start(self.placement, &address)?;
        let (subject, rows) = match &input {
            Some(input) => relay_file(&mut meter, input)?,
            None => relay_decode_loop(&mut meter)?,
        };
        drop(meter);
        print(format_args!("Relayed {subject} to a second process, {0} to {0}.", self.placement.device))?;
        print_table(&rows)?;
        if has_one_core {
            print("The two processes shared one core. With a core each, latency is far lower.")?;
        }
        Ok(())
    }
}

fn relay_file(meter: &mut Meter, input: &JoinedFile) -> Result<(String, Vec<Row>)> {
    let mut rows = SIZE_CLASSES.map(|bytes| Row::new(format!("up to {}", size(bytes as u64))));
    let mut bytes = vec![0; input.layout.longest_piece(MAX_MESSAGE_BYTES)];
    let progress = terminal::progress_bar(input.layout.data_bytes());
    for piece in input.layout.pieces(MAX_MESSAGE_BYTES) {
        terminal::name_work(&progress, piece.name);
        let message = &mut bytes[..piece.len];
        input.read(piece.offset, message)?;
        meter.relay(message, &mut rows[SIZE_CLASSES.partition_point(|&limit| limit < piece.len)])?;
        progress.inc(piece.len as u64);
    }
    Ok((count(input.layout.tensor_count(), "tensor"), rows.into()))
}

fn relay_decode_loop(meter: &mut Meter) -> Result<(String, Vec<Row>)> {
    let mut rows = DECODE_TRAFFIC.map(|(name, bytes, _)| Row::new(format!("{name}, {}", size(bytes as u64))));
    // Each message is another window on the noise, so that an old one cannot pass for it.
    let mut random = fastrand::Rng::with_seed(1);
    let mut noise = vec![0; MAX_MESSAGE_BYTES + (1 << 20)];
    random.fill(&mut noise);
    let (start, mut steps) = (Instant::now(), 0);
    while steps < MAX_DECODE_STEPS && start.elapsed() < MAX_DECODE_TIME {
        for (&(_, bytes, period), row) in DECODE_TRAFFIC.iter().zip(&mut rows) {
            if steps % period == 0 {
                meter.relay(&noise[random.usize(..=noise.len() - bytes)..][..bytes], row)?;
            }
        }
        steps += 1;
    }
    Ok((format!("{} of a decode loop", count(steps, "step")), rows.into()))
}

fn print_table(rows: &[Row]) -> Result<()> {
    let rows: Vec<_> = rows.iter().filter(|row| !row.latency_ns.is_empty()).collect();
    if rows.is_empty() {
        return print("The file has no tensor data, so there was nothing to measure.");
    }
    let line = |[name, messages, p50, p99, rate, path]: [&str; 6]| {
        print(format_args!("{name:<22} {messages:>8} {p50:>12} {p99:>12} {rate:>12}  {path}"))
    };
    print("")?;
    line(["message", "count", "p50 latency", "p99 latency", "throughput", "path"])?;
    for row in &rows {
        let latency = |quantile| format!("{:.2} µs", row.latency_ns.value_at_quantile(quantile) as f64 / 1e3);
        let (messages, throughput) = (row.latency_ns.len().to_string(), rate(row.bytes, row.elapsed));
        line([&row.name, &messages, &latency(0.5), &latency(0.99), &throughput, &row.paths.list()])?;
    }
    let (bytes, elapsed) = (rows.iter().map(|row| row.bytes).sum(), rows.iter().map(|row| row.elapsed).sum());
    print("")?;
    print(format_args!("Every byte was checked and arrived intact: {} at {}.", size(bytes), rate(bytes, elapsed)))?;
    print("Latency is one message and its acknowledgement: copy in, copy out, and the sender's completion.")
}
