//! `spinlane cache ls`.

use anyhow::Result;
use spinlane::cache::Status;

use super::{Target, hit_rate};
use crate::terminal::{count, print, print_json, size};

/// Show a cache's use and hit rates, by tier and by namespace
#[derive(clap::Args)]
pub struct Ls {
    #[command(flatten)]
    target: Target,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Ls {
    pub fn run(self) -> Result<()> {
        let status = self.target.status()?;
        if self.json {
            return print_json(&serde_json::to_value(&status)?);
        }
        print(format_args!(
            "process {}, {}, {} pages; {} looked up, hit rate {}",
            status.pid,
            count(status.clients as usize, "client"),
            if status.huge_pages { "huge" } else { "ordinary" },
            count(status.hits.saturating_add(status.misses) as usize, "key"),
            hit_rate(status.hits, status.misses),
        ))?;
        print_tiers(&status)?;
        print_namespaces(&status)
    }
}

fn print_tiers(status: &Status) -> Result<()> {
    let row = |[name, used, capacity, entries, hit_rate, evictions, errors]: [&str; 7]| {
        print(format_args!(
            "{name:<6} {used:>10} {capacity:>10} {entries:>9} {hit_rate:>8} {evictions:>10} {errors:>7}"
        ))
    };
    print("")?;
    row(["tier", "used", "capacity", "entries", "hit rate", "evictions", "errors"])?;
    status.tiers().try_for_each(|(name, tier)| {
        let [used, capacity] = [tier.used_bytes, tier.capacity_bytes].map(size);
        let [entries, evictions, errors] = [tier.entries, tier.evictions, tier.errors].map(|number| number.to_string());
        row([name, &used, &capacity, &entries, &hit_rate(tier.hits, tier.misses), &evictions, &errors])
    })
}

fn print_namespaces(status: &Status) -> Result<()> {
    if status.namespaces.is_empty() {
        return Ok(());
    }
    // The name comes last, since it may be long.
    let row = |[memory, disk, chunk, hit_rate, name]: [&str; 5]| {
        print(format_args!("{memory:>10} {disk:>10} {chunk:>10} {hit_rate:>8}  {name}"))
    };
    print("")?;
    row(["memory", "disk", "chunk", "hit rate", "namespace"])?;
    status.namespaces.iter().try_for_each(|namespace| {
        let [memory, disk, chunk] = [namespace.memory_bytes, namespace.disk_bytes, namespace.chunk_bytes].map(size);
        row([&memory, &disk, &chunk, &hit_rate(namespace.hits, namespace.misses), &namespace.name])
    })
}
