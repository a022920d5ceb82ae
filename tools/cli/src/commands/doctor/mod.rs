//! `spinlane doctor`.

mod gpu;
mod hand_over;
mod network;
mod nixl;
mod vllm;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, getrlimit};
use spinlane::{Device, EndpointConfig, EndpointInfo, Engine, LaneConfig, Options};

use crate::placement::{allowed_cores, core_list, usable_cores};
use crate::terminal::{count, print, size};

/// Check what this machine supports, and say how to fix what is missing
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

    /// The engine's errors give the cause, and then the cure if they know one.
    fn from_error(error: &spinlane::Error, usual_cure: &str) -> Self {
        let text = error.to_string();
        let (cause, cure) = text.rsplit_once("; ").unwrap_or((&text, usual_cure));
        Self::lacking(cause, cure)
    }

    fn lines(self, topic: &str) -> impl Iterator<Item = String> + use<> {
        let line = |topic, state, text| format!("{topic:<14} {state:<8} {text}");
        let finding = line(topic, if self.cure.is_none() { "ok" } else { "lacking" }, self.text);
        [finding].into_iter().chain(self.cure.map(|cure| line("", "cure", cure)))
    }
}

impl Doctor {
    pub fn run(self) -> Result<()> {
        let pool = try_relay();
        let first_gpu = spinlane::gpus().unwrap_or_default().first().map(|gpu| Device::Cuda(gpu.ordinal));
        examine(&pool, first_gpu.unwrap_or(Device::Cpu), print)?;
        print("")?;
        pool.context("the same-host relay does not work here")?;
        print("The same-host relay works here. Anything lacking above is optional.")
    }
}

/// The lines that the command prints about this machine. It takes memory only on `device`.
pub fn findings(device: Device) -> Result<Vec<String>> {
    let mut lines = Vec::new();
    examine(&try_relay(), device, |line| {
        lines.push(line);
        Ok(())
    })?;
    Ok(lines)
}

/// Hands on each line as soon as it is known, since some take seconds.
fn examine(pool: &Result<EndpointInfo>, device: Device, mut take_line: impl FnMut(String) -> Result<()>) -> Result<()> {
    let mut show = |topic: &str, finding: Finding| finding.lines(topic).try_for_each(&mut take_line);
    show("relay", relay(pool))?;
    show("cores", cores()?)?;
    if let Ok(pool) = pool {
        show("locked memory", locked_memory(pool))?;
        show("huge pages", huge_pages(pool))?;
    }
    show("CUDA", gpu::cuda())?;
    gpu::read_only_pinning().try_for_each(|finding| show("GPU pinning", finding))?;
    let nixl = nixl::nixl();
    let has_nixl = nixl.cure.is_none();
    show("NIXL", nixl)?;
    nixl::ucx_patch().into_iter().try_for_each(|finding| show("UCX patch", finding))?;
    gpu::gpu_direct().try_for_each(|finding| show("GPUDirect", finding))?;
    show("RDMA", network::rdma())?;
    network::gids().try_for_each(|gid| show("RoCE v2 GID", gid))?;
    show("vLLM", vllm::vllm())?;
    hand_over::findings(device, has_nixl).into_iter().try_for_each(|(topic, finding)| show(topic, finding))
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
