//! What each side tells the other about itself, before the first case.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use spinlane::{Device, diagnosis};
use spinlane_bench::harness::describe_machine;

use super::cases::Outcome;

pub(super) const RELEASE: &str = env!("CARGO_PKG_VERSION");

/// The report has only these, since any other variable may hold a secret.
const SHOWN_VARIABLES: [&str; 3] = ["CUDA_VISIBLE_DEVICES", "UCX_NET_DEVICES", "UCX_TLS"];

const BOOT_ID_FILE: &str = "/proc/sys/kernel/random/boot_id";

const KEPT_FROM_RDMA: &str = "--parameter rules it out, or UCX is kept on loopback since UCX_NET_DEVICES is not set";

#[derive(Serialize, Deserialize)]
pub(super) struct Profile {
    /// Containers of one host have the same.
    pub(super) boot_id: String,
    /// The GPU that is checked, or why there is none.
    pub(super) device: String,
    pub(super) gpu: Option<[u8; 16]>,
    /// The GPUs whose memory a lane on that one maps.
    pub(super) readable_gpus: Vec<[u8; 16]>,
    /// Whether it has an endpoint with NIXL.
    pub(super) nixl: Outcome<()>,
    pub(super) gpu_direct_obstacle: Option<String>,
    /// Empty in a second process, whose machine is the first one's.
    pub(super) findings: Vec<String>,
}

impl Profile {
    /// `gpu_direct` is what the endpoint with NIXL has decided, if there is one.
    pub(super) fn new(device: Device, gpu_direct: Outcome<bool>, findings: Vec<String>) -> Result<Self> {
        let has_gpu_direct = gpu_direct == Ok(true);
        let mut profile = Self {
            boot_id: std::fs::read_to_string(BOOT_ID_FILE).with_context(|| format!("cannot read {BOOT_ID_FILE}"))?,
            device: spinlane::gpus().map_or_else(|error| format!("no GPU: {error}"), |_| "no GPU".into()),
            gpu: None,
            readable_gpus: Vec::new(),
            nixl: gpu_direct.map(drop),
            gpu_direct_obstacle: Some("a side has no GPU".into()),
            findings,
        };
        let Device::Cuda(ordinal) = device else { return Ok(profile) };
        for gpu in spinlane::gpus()? {
            if gpu.ordinal == ordinal {
                (profile.device, profile.gpu) = (format!("{device} ({})", gpu.name), Some(gpu.uuid));
            }
            if diagnosis::can_read(ordinal, gpu.uuid)? {
                profile.readable_gpus.push(gpu.uuid);
            }
        }
        let obstacle = diagnosis::gpu_direct_obstacle(ordinal)?;
        profile.gpu_direct_obstacle = (!has_gpu_direct).then(|| obstacle.unwrap_or(KEPT_FROM_RDMA).into());
        Ok(profile)
    }
}

/// The lines that describe a side in the report.
pub(super) fn findings(of_doctor: Vec<String>) -> Vec<String> {
    let variables = SHOWN_VARIABLES.iter().filter_map(|name| Some(format!("{name}={}", std::env::var(name).ok()?)));
    [format!("spinlane {RELEASE} on {}", describe_machine())].into_iter().chain(variables).chain(of_doctor).collect()
}
