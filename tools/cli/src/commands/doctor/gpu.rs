//! The GPUs, and what differs between them.

use spinlane::diagnosis;

use super::Finding;
use crate::terminal::size;

pub(super) fn cuda() -> Finding {
    match spinlane::gpus() {
        Ok(gpus) if gpus.is_empty() => {
            Finding::lacking("the driver shows no GPU", "check `nvidia-smi` and CUDA_VISIBLE_DEVICES")
        }
        Ok(gpus) => {
            let gpus =
                gpus.iter().map(|gpu| format!("cuda:{} is {} ({})", gpu.ordinal, gpu.name, size(gpu.memory_bytes)));
            Finding::present(gpus.collect::<Vec<_>>().join("; "))
        }
        Err(error) => Finding::from_error(&error, "check `nvidia-smi`"),
    }
}

pub(super) fn read_only_pinning() -> impl Iterator<Item = Finding> {
    by_answer(diagnosis::pins_read_only).map(|(gpus, pins)| match pins {
        true => Finding::present(format!("{gpus} can pin read-only memory, and so read peers' pools where they lie")),
        false => Finding::lacking(
            format!("{gpus} cannot pin read-only memory, so the CPU copies what comes through a peer's host pool"),
            "unset SPINLANE_READ_ONLY_PINNING if it is set; otherwise insist on device slots for large tensors",
        ),
    })
}

pub(super) fn gpu_direct() -> impl Iterator<Item = Finding> {
    by_answer(diagnosis::gpu_direct_obstacle).map(|(gpus, obstacle)| match obstacle {
        None => Finding::present(format!("a NIC can reach the memory of {gpus}")),
        Some(obstacle) => Finding::lacking(
            format!("NIXL stages the memory of {gpus} through the host: {obstacle}"),
            "it needs an active RDMA port that UCX may use, and NVIDIA's open driver or `modprobe nvidia_peermem`",
        ),
    })
}

/// Asks about each GPU, and names together the neighbours that have the same answer.
pub(super) fn by_answer<T: Copy + PartialEq>(ask: fn(u32) -> spinlane::Result<T>) -> impl Iterator<Item = (String, T)> {
    let gpus = spinlane::gpus().unwrap_or_default();
    let answers: Vec<_> =
        gpus.iter().filter_map(|gpu| Some((format!("cuda:{}", gpu.ordinal), ask(gpu.ordinal).ok()?))).collect();
    let name_all =
        |group: &[(String, T)]| (group.iter().map(|(name, _)| &**name).collect::<Vec<_>>().join(", "), group[0].1);
    answers.chunk_by(|first, second| first.1 == second.1).map(name_all).collect::<Vec<_>>().into_iter()
}
