//! What a side sets up before it meets the other, so that nothing slow comes between their words.

use std::time::Duration;

use anyhow::Result;
use spinlane::{Device, Endpoint, EndpointConfig, ErrorKind, Idle, Lane, NixlConfig, Options};

use super::address::Address;
use super::cases::{Halt, Outcome};
use super::memory::{LARGE_BYTES, Memory, Payloads};
use super::profile::Profile;
use crate::placement::Placement;

/// Long enough to stay awake from a request until its bytes come.
const IDLE: Idle = Idle::SpinThenPark(Duration::from_millis(1));
/// A put must fit whole, with room beside it for its ticket.
const POOL_BYTES: usize = 2 * LARGE_BYTES;
pub(super) const NO_NETWORK: &str = "the sides meet at a socket file; meet at shm://NAME or nixl://HOST:PORT";

pub(super) struct Settings {
    pub(super) address: Address,
    pub(super) is_listener: bool,
    pub(super) device: Device,
    pub(super) nixl: NixlConfig,
    /// How long one operation may take.
    pub(super) timeout: Duration,
}

pub(super) struct Side {
    /// First, since the memory must outlive it.
    pub(super) lane: Lane,
    pub(super) settings: Settings,
    pub(super) profile: Profile,
    /// The endpoint through which the sides meet.
    pub(super) endpoint: Endpoint,
    /// If they meet in shared memory, a second endpoint that has NIXL.
    pub(super) second_endpoint: Option<Endpoint>,
    pub(super) payloads: Payloads,
    host_memory: Memory,
    gpu_memory: Option<Memory>,
}

impl Side {
    pub(super) fn open(settings: Settings, findings: Vec<String>) -> Result<Self> {
        let Settings { address, device, .. } = &settings;
        let gpu_memory = (*device != Device::Cpu).then(|| Memory::new(*device)).transpose()?;
        let (host_memory, payloads) = (Memory::new(Device::Cpu)?, Payloads::new());
        let mut lane = Placement { device: *device, core: None }.lane(IDLE)?;
        let device_pool_bytes = if gpu_memory.is_some() { POOL_BYTES } else { 0 };
        let plain = EndpointConfig::new().pool_bytes(POOL_BYTES).device_pool_bytes(device_pool_bytes).max_peers(1);
        let with_nixl = plain.clone().nixl(settings.nixl.clone());

        let second_endpoint = match address {
            Address::Network { .. } => None,
            Address::File(_) => Some(Err(Halt::Skipped(NO_NETWORK.into()))),
            Address::Name(_) => match lane.open(&with_nixl) {
                Err(error) if error.kind() == ErrorKind::InvalidArgument => return Err(error.into()),
                opened => Some(opened.map_err(Halt::of_opening)),
            },
        };
        // Last, since a caller that has connected waits for an answer.
        let config = if second_endpoint.is_some() { plain } else { with_nixl };
        let endpoint = lane.open(&if settings.is_listener { config.address(address.of_relay()) } else { config })?;
        let gpu_direct: Outcome<bool> = match second_endpoint.clone().unwrap_or(Ok(endpoint)) {
            Ok(with_nixl) => Ok(lane.endpoint_info(with_nixl)?.gpu_direct),
            Err(halt) => Err(halt),
        };
        let (profile, second_endpoint) =
            (Profile::new(*device, gpu_direct, findings)?, second_endpoint.and_then(Result::ok));
        Ok(Self { lane, settings, profile, endpoint, second_endpoint, payloads, host_memory, gpu_memory })
    }

    /// Where a listener is reached, with the port that it got.
    pub(super) fn address(&self) -> Result<String> {
        Ok(self.lane.endpoint_info(self.endpoint)?.address)
    }

    pub(super) fn memory(&self, on_gpu: bool) -> &Memory {
        self.gpu_memory.as_ref().filter(|_| on_gpu).unwrap_or(&self.host_memory)
    }

    pub(super) fn options(&self) -> Options {
        Options::new().timeout(self.settings.timeout)
    }

    /// How long the other side may say nothing. One of its operations may time out meanwhile.
    pub(super) fn patience(&self) -> Duration {
        self.settings.timeout.saturating_mul(2)
    }
}
