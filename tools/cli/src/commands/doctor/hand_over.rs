//! The path that a pull of KV blocks would take. Each answer comes from the code that chooses that path.

use spinlane::{Buffer, Device, Engine, ErrorKind, KvLayout, KvShape, LaneConfig, Path, diagnosis};

use super::Finding;
use super::gpu::by_answer;
use crate::placement::core_list;
use crate::transfer::TOKEN_VARIABLE;

/// The findings, each with its topic.
pub(super) fn findings(device: Device, has_nixl: bool) -> Vec<(&'static str, Finding)> {
    let gpus = spinlane::gpus().unwrap_or_default();
    let can_read =
        |reader: usize, owner: usize| diagnosis::can_read(gpus[reader].ordinal, gpus[owner].uuid) == Ok(true);
    let mut findings =
        vec![(if device == Device::Cpu { "KV, one host" } else { "KV, one GPU" }, on_one_device(device))];
    findings.extend((!gpus.is_empty()).then(|| ("KV, two GPUs", between_gpus(gpus.len(), can_read))));
    findings.extend(between_hosts(has_nixl, !gpus.is_empty()).into_iter().map(|finding| ("KV, two hosts", finding)));
    findings.extend((has_nixl && std::env::var_os(TOKEN_VARIABLE).is_none()).then(|| ("secret", missing_secret())));
    findings
}

/// Registers ordinary memory for direct pulls, as the vLLM connector does when it starts.
fn try_direct(device: Device) -> spinlane::Result<()> {
    const SHAPE: KvShape = KvShape { block_count: 1, piece_bytes: 4096 };
    let memory = Buffer::zeroed(device, 2 * SHAPE.piece_bytes)?;
    let mut lane = Engine::new()?.lane(&LaneConfig::new().device(device))?;
    let layout = KvLayout::contiguous(device, memory.as_ptr(), 1, SHAPE)?.direct(true);
    // SAFETY: the memory outlives the cache, on which no operation is made.
    unsafe { lane.register(&layout) }.map(drop)
}

fn on_one_device(device: Device) -> Finding {
    match try_direct(device) {
        Ok(()) => Finding::present(format!("{}: one copy from cache to cache, on {device}", Path::Direct)),
        Err(error) if error.kind() != ErrorKind::PathUnavailable => Finding::lacking(
            format!("unknown: cannot register a cache on {device}: {error}"),
            "it needs a little free memory and, on a GPU, a compute mode that admits a second process",
        ),
        Err(_) if device == Device::Cpu => Finding::present(format!(
            "{}, through a pool, for a cache in ordinary host memory; {} for one in shareable buffers",
            Path::HostSlot,
            Path::Direct
        )),
        Err(error) => Finding::lacking(
            format!("{}, through a pool: {error}", Path::DeviceSlot),
            "direct pulls need CUDA IPC, which some virtual GPUs and embedded drivers lack",
        ),
    }
}

/// `can_read` takes the reader's ordinal, and then the owner's.
fn between_gpus(gpu_count: usize, can_read: impl Fn(usize, usize) -> bool) -> Finding {
    const SEE_BOTH: &str = "give vLLM `--device-ids` in place of CUDA_VISIBLE_DEVICES, so that the reader sees both";
    let through_host = format!("{}, through host memory", Path::HostSlot);
    if gpu_count < 2 {
        return Finding::lacking(
            format!("{through_host}, since this process sees one GPU"),
            format!("if the host has more, {SEE_BOTH}"),
        );
    }
    let gaps = (0..gpu_count).filter_map(|reader| {
        let unread: Vec<_> = (0..gpu_count).filter(|&owner| !can_read(reader, owner)).collect();
        (!unread.is_empty()).then(|| format!("cuda:{} to cuda:{reader}", core_list(&unread)))
    });
    match gaps.collect::<Vec<_>>().join("; ") {
        gaps if gaps.is_empty() => Finding::present(format!("{}, by peer access; {SEE_BOTH}", Path::Direct)),
        gaps => Finding::lacking(
            format!("{through_host}, from {gaps}: those have no peer access. Any other pair is {}", Path::Direct),
            "pair GPUs that `nvidia-smi topo -p2p r` marks OK",
        ),
    }
}

fn between_hosts(has_nixl: bool, has_gpu: bool) -> Vec<Finding> {
    if !has_nixl {
        return vec![Finding::lacking("none, since NIXL does not work", "see NIXL above")];
    }
    let of_gpus = by_answer(diagnosis::gpu_direct_obstacle).map(|(gpus, obstacle)| match obstacle {
        None => Finding::present(format!("{}: GPUDirect RDMA for {gpus}, if the other host has it too", Path::Nixl)),
        Some(obstacle) => Finding::lacking(
            format!("{}, through host memory, for {gpus}: {obstacle}", Path::NixlStaged),
            "see GPUDirect above",
        ),
    });
    match has_gpu {
        true => of_gpus.collect(),
        false => vec![Finding::present(format!("{}: reads from one host's cache into the other's", Path::Nixl))],
    }
}

fn missing_secret() -> Finding {
    Finding::lacking(
        format!("{TOKEN_VARIABLE} is not set, so by default a vLLM decoder pulls only on its own host"),
        "set it to the same long, random secret on both hosts, and give the prefiller's connector an `address`",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pairs_without_peer_access_are_named() {
        let in_pairs = between_gpus(4, |reader, owner| reader / 2 == owner / 2);
        assert!(in_pairs.text.contains("from cuda:2-3 to cuda:0; cuda:2-3 to cuda:1; cuda:0-1 to cuda:2;"));
        let (all, one) = (between_gpus(2, |_, _| true), between_gpus(1, |_, _| true));
        assert!(all.text.starts_with("direct") && all.cure.is_none());
        assert!(one.text.starts_with("host-slot") && one.cure.is_some() && in_pairs.cure.is_some());
    }
}
