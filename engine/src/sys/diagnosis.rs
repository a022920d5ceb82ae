//! What `spinlane doctor` and `spinlane check` report and the API does not show. Nothing here is stable.

use super::cuda::Abilities;
use crate::error::Result;

/// What has become of the wrappers around UCX's calls on sockets.
#[derive(Clone, Debug)]
pub struct UcxPatch {
    /// UCX's version.
    pub version: String,
    /// Whether UCX calls the wrappers.
    pub is_applied: bool,
    /// Whether they have been tested with a UCX that is this new.
    pub is_checked: bool,
}

/// None until an endpoint has been opened that may use UCX over TCP.
pub fn ucx_patch() -> Option<UcxPatch> {
    super::nixl::ucx_patch()
}

/// Whether a lane on this GPU pins its peers' pools.
pub fn pins_read_only(ordinal: u32) -> Result<bool> {
    Ok(Abilities::of(ordinal)?.pins_read_only)
}

/// Whether a lane on this GPU maps memory of the GPU `uuid`, as direct pulls and device slots need.
pub fn can_read(ordinal: u32, uuid: [u8; 16]) -> Result<bool> {
    super::cuda::can_read(ordinal, uuid)
}

/// What rules GPUDirect RDMA out for this GPU, with UCX as the environment sets it up.
pub fn gpu_direct_obstacle(ordinal: u32) -> Result<Option<&'static str>> {
    Ok(super::nixl::gpu_direct_obstacle(Abilities::of(ordinal)?, "UCX", &[]))
}
