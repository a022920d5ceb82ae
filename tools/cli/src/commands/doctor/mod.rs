//! `spinlane doctor`.

mod gpu;
mod network;
mod nixl;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, getrlimit};
use spinlane::{EndpointConfig, EndpointInfo, Engine, LaneConfig, Options};

use crate::placement::{allowed_cores, core_list, usable_cores};
use crate::terminal::{count, print, size};

/// Report what this machine offers and lacks, with the cure for each lack
#[derive(clap::Args)]
pub struct Doctor;

/// One line of the report. It has a cure if something is lacking.
struct Finding {
    text: String,
    cure: Option<String>,
}

impl Finding {
    fn present(text: impl Into<String>) -> Self {
        Self { text: text.into(), cure: None }
    }

    fn lacking(text: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { text: text.into(), cure: Some(cure.into()) }
    }

    fn print(&self, topic: &str) -> Result<()> {
        print(format_args!("{topic:<14} {:<8} {}", if self.cure.is_none() { "ok" } else { "lacking" }, self.text))?;
        self.cure.iter().try_for_each(|cure| print(format_args!("{:<14} {:<8} {cure}", "", "cure")))
    }
}

impl Doctor {
    pub fn run(self) -> Result<()> {
        let pool = try_relay();
        relay(&pool).print("relay")?;
        cores()?.print("cores")?;
        if let Ok(pool) = &pool {
            locked_memory(pool).print("locked memory")?;
            huge_pages(pool).print("huge pages")?;
        }
        gpu::cuda().print("CUDA")?;
        gpu::read_only_pinning().try_for_each(|finding| finding.print("GPU pinning"))?;
        nixl::nixl().print("NIXL")?;
        nixl::ucx_patch().iter().try_for_each(|finding| finding.print("UCX patch"))?;
        gpu::gpu_direct().try_for_each(|finding| finding.print("GPUDirect"))?;
        network::rdma().print("RDMA")?;
        network::gids().try_for_each(|gid| gid.print("RoCE v2 GID"))?;
        print("")?;

        pool.context("the same-host relay does not work here")?;
        print("The same-host relay works here. Anything lacking above is optional.")
    }
}

/// Passes a message between two endpoints, and describes the pool that the defaults gave.
fn try_relay() -> Result<EndpointInfo> {
    const MESSAGE: &[u8] = b"spinlane doctor";
    let (engine, options) = (Engine::new()?, Options::new().timeout(Duration::from_secs(10)));
    let (mut writer, mut reader) = (engine.lane(&LaneConfig::new())?, engine.lane(&LaneConfig::new())?);
    let outbox = writer.open(&EndpointConfig::new())?;
    let inbox = reader.open(&EndpointConfig::new().pool_bytes(4096))?;
    let ticket = writer.put_blocking(outbox, MESSAGE, &options)?;
    let mut received = [0; MESSAGE.len()];
    reader.get_blocking(inbox, &ticket, &mut received, &options)?;
    ensure!(received == MESSAGE, "a test message arrived with wrong bytes");
    Ok(writer.endpoint_info(outbox)?)
}

fn relay(pool: &Result<EndpointInfo>) -> Finding {
    match pool {
        Ok(_) => Finding::present("a test message crossed shared memory"),
        Err(error) => Finding::lacking(
            format!("{error:#}"),
            "it needs Linux 5.1 or later, memory for its pool, and permission for memfd_create and Unix sockets",
        ),
    }
}

fn cores() -> Result<Finding> {
    let (mask, usable) = (allowed_cores()?, usable_cores());
    let quota = match usable < mask.len() {
        true => format!("the cgroup's quota lets only {usable} run all the time"),
        false => "no cgroup quota lowers that".into(),
    };
    let text = format!("{} in the CPU mask ({}); {quota}", count(mask.len(), "core"), core_list(&mask));
    Ok(match usable {
        1 => Finding::lacking(
            text,
            "each lane is quickest on a core of its own: widen `taskset`, or Docker's `--cpus` and `--cpuset-cpus`",
        ),
        _ => Finding::present(text),
    })
}

fn locked_memory(pool: &EndpointInfo) -> Finding {
    let limit = getrlimit(Resource::Memlock).current.map_or("unlimited".into(), size);
    let pool_size = size(pool.pool_bytes as u64);
    if pool.locked {
        return Finding::present(format!("a pool of {pool_size} was locked; RLIMIT_MEMLOCK is {limit}"));
    }
    Finding::lacking(
        format!("a pool of {pool_size} was not locked, so it may be swapped out; RLIMIT_MEMLOCK is {limit}"),
        "raise it with `ulimit -l`, systemd's `LimitMEMLOCK=infinity` or Docker's `--ulimit memlock=-1`",
    )
}

fn huge_pages(pool: &EndpointInfo) -> Finding {
    let pool_size = size(pool.pool_bytes as u64);
    if pool.huge_pages {
        return Finding::present(format!("a pool of {pool_size} got huge pages"));
    }
    Finding::lacking(
        format!("a pool of {pool_size} got ordinary pages, which slows large messages a little"),
        format!(
            "as root, write `advise` to /sys/kernel/mm/transparent_hugepage/shmem_enabled, \
             or reserve {} pages for each such pool with `sysctl vm.nr_hugepages=N`",
            pool.pool_bytes.div_ceil(2 << 20)
        ),
    )
}
