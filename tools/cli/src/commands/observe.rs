//! `spinlane top` and `spinlane metrics`: the lanes and caches of this host.

use std::collections::HashMap;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use spinlane::cache::{self, Status};
use spinlane::metrics::{LaneMetrics, on_host, prometheus};
use spinlane_bench::format_time;

use super::cache::{describe_use, hit_rate};
use super::parse_seconds;
use crate::terminal::{escape, is_screen, rate, size};

#[derive(clap::Args)]
struct ProcessFilter {
    /// Only these processes [default: all that this user may inspect]
    #[arg(long, value_name = "PID,...", value_delimiter = ',')]
    pid: Vec<u32>,
}

struct Reading {
    lanes: Vec<LaneMetrics>,
    caches: Vec<Status>,
}

impl ProcessFilter {
    fn read(&self) -> Result<Reading> {
        let is_chosen = |pid| self.pid.is_empty() || self.pid.contains(&pid);
        Ok(Reading {
            lanes: on_host()?.into_iter().filter(|lane| is_chosen(lane.pid)).collect(),
            caches: cache::on_host()?.into_iter().filter(|cache| is_chosen(cache.pid)).collect(),
        })
    }
}

/// Says whether anyone is still reading.
fn show(text: &str) -> Result<bool> {
    match io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true).context("cannot write to the standard output"),
    }
}

/// Print the counters of this host's lanes and caches in Prometheus's text format
#[derive(clap::Args)]
pub struct Metrics {
    #[command(flatten)]
    choice: ProcessFilter,
}

impl Metrics {
    pub fn run(self) -> Result<()> {
        let Reading { lanes, caches } = self.choice.read()?;
        show(&(prometheus(&lanes) + &cache::prometheus(&caches))).map(drop)
    }
}

/// Show what this host's lanes and caches are doing, until Ctrl-C
#[derive(clap::Args)]
pub struct Top {
    #[command(flatten)]
    choice: ProcessFilter,
    /// The time that each view covers, from 0.05 to 3600
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = parse_seconds)]
    interval: Duration,
    /// Stop after this many views
    #[arg(long, short = 'n', value_name = "N")]
    count: Option<u64>,
}

impl Top {
    pub fn run(self) -> Result<()> {
        ensure!((0.05..=3600.0).contains(&self.interval.as_secs_f64()), "--interval goes from 0.05 to 3600 seconds");
        let (mut earlier, mut since) = (self.choice.read()?, Instant::now());
        for _ in 0..self.count.unwrap_or(u64::MAX) {
            std::thread::sleep(self.interval);
            let (reading, now) = (self.choice.read()?, Instant::now());
            let mut lines = view(&earlier, &reading, now - since);
            let text = if is_screen(io::stdout()) {
                let rows = rustix::termios::tcgetwinsize(io::stdout()).map_or(0, |screen| usize::from(screen.ws_row));
                if rows > 2 && lines.len() >= rows {
                    let hidden = lines.drain(rows - 2..).count();
                    lines.push(format!("and {hidden} more lines; choose with --pid"));
                }
                // Over the last view, so that nothing flickers.
                format!("\x1b[H{}\x1b[K\n\x1b[J", lines.join("\x1b[K\n"))
            } else {
                lines.join("\n") + "\n\n"
            };
            if !show(&text)? {
                break;
            }
            (earlier, since) = (reading, now);
        }
        Ok(())
    }
}

fn columns([path, operations, bytes, p50, p99, p999]: [&str; 6]) -> String {
    format!("  {path:<16} {operations:>12} {bytes:>12} {p50:>9} {p99:>9} {p999:>9}")
}

fn view(earlier: &Reading, now: &Reading, elapsed: Duration) -> Vec<String> {
    let describe_cache = |cache: &Status| {
        describe_cache(earlier.caches.iter().find(|then| (then.pid, &then.socket) == (cache.pid, &cache.socket)), cache)
    };
    let mut lines = Vec::from_iter(now.caches.iter().map(describe_cache));
    if now.lanes.is_empty() {
        lines.push("No lane is running that this user may inspect.".into());
        return lines;
    }
    let earlier: HashMap<_, _> = earlier.lanes.iter().map(|lane| ((lane.pid, lane.lane), lane)).collect();
    lines.push(columns(["path", "operations/s", "throughput", "p50", "p99", "p99.9"]));
    for lane in &now.lanes {
        describe_lane(&mut lines, earlier.get(&(lane.pid, lane.lane)).copied(), lane, elapsed);
    }
    lines
}

fn describe_cache(earlier: Option<&Status>, cache: &Status) -> String {
    let since = |count: fn(&Status) -> u64| count(cache).saturating_sub(earlier.map_or(0, count));
    format!(
        "{} cache at {}: clients {}, {}, hit rate {} (ever {}), stored +{}, evicted +{}",
        cache.pid,
        escape(cache.socket.display()),
        cache.clients,
        describe_use(cache),
        hit_rate(since(|cache| cache.hits), since(|cache| cache.misses)),
        hit_rate(cache.hits, cache.misses),
        since(|cache| cache.memory.stores),
        since(|cache| cache.memory.evictions),
    )
}

fn describe_lane(lines: &mut Vec<String>, earlier: Option<&LaneMetrics>, lane: &LaneMetrics, elapsed: Duration) {
    let time = |ns: Option<u64>| ns.map_or("-".into(), |ns| format_time(ns as f64));
    let polls = earlier.map_or(lane.polls.clone(), |earlier| lane.polls.since(&earlier.polls));
    lines.push(format!(
        "{} {} lane {} on {}{}: peers {}, credit {}, quarantined {}, longest poll {} (ever {})",
        lane.pid,
        escape(&lane.process),
        lane.lane,
        lane.device,
        lane.core.map_or(String::new(), |core| format!(", core {core}")),
        lane.peers,
        size(lane.credit_bytes),
        size(lane.quarantined_bytes),
        time(polls.quantile_ns(1.0).map(|ns| ns.min(lane.longest_poll_ns))),
        time(Some(lane.longest_poll_ns).filter(|&ns| ns > 0)),
    ));
    for now in &lane.paths {
        let Some(path) = now.path else { continue };
        let then = earlier.and_then(|earlier| earlier.paths.iter().find(|then| then.path == now.path));
        let operations = now.operations.saturating_sub(then.map_or(0, |then| then.operations));
        let bytes = now.bytes.saturating_sub(then.map_or(0, |then| then.bytes));
        let latency = then.map_or(now.latency.clone(), |then| now.latency.since(&then.latency));
        let [p50, p99, p999] = [0.5, 0.99, 0.999].map(|share| time(latency.quantile_ns(share)));
        let per_second = format!("{:.0}", operations as f64 / elapsed.as_secs_f64());
        lines.push(columns([&path.to_string(), &per_second, &rate(bytes, elapsed), &p50, &p99, &p999]));
    }
    let errors = lane.errors.iter().map(|&(kind, count)| {
        let then = earlier.and_then(|earlier| earlier.errors.iter().find(|then| then.0 == kind));
        format!("{kind:?} {count} (+{})", count.saturating_sub(then.map_or(0, |then| then.1)))
    });
    if !lane.errors.is_empty() {
        lines.push(format!("  errors: {}", errors.collect::<Vec<_>>().join(", ")));
    }
}
