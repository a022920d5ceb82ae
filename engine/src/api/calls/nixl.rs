//! The calls that only an endpoint with NIXL has.

use crate::api::lane::LaneState;
use crate::api::submit::Draft;
use crate::api::{Lane, Operation, Options};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Buffer, Device, Owner, Region, Span};
use crate::ops::{Action, Endpoint, Peer, Subject};
use crate::relay::Metadata;

/// Other hosts. These are set-up: they allocate, and may wait for the endpoint's NIXL agent.
impl Lane {
    /// All that a peer needs in order to connect, for any control plane to carry. It stays good
    /// until the endpoint closes. Whoever has it can read and write the endpoint's pools and
    /// registered memory, so treat it as a secret.
    pub fn metadata(&mut self, endpoint: Endpoint) -> Result<Vec<u8>> {
        self.0.check_alive()?;
        self.0.front(endpoint)?.nixl()?.metadata()
    }

    /// Connects to the endpoint whose [`metadata`](Self::metadata) this is. On the same host that
    /// is by shared memory, unless the options insist on [`Path::Nixl`](crate::Path::Nixl).
    pub fn connect_by_metadata(
        &mut self,
        token: u64,
        endpoint: Endpoint,
        metadata: &[u8],
        options: &Options,
    ) -> Result<Operation> {
        let draft = self.0.draft_connect_by_metadata(endpoint, metadata, options)?;
        Ok(self.0.submit(token, draft))
    }

    /// [`connect_by_metadata`](Self::connect_by_metadata), returning the peer.
    pub fn connect_by_metadata_blocking(
        &mut self,
        endpoint: Endpoint,
        metadata: &[u8],
        options: &Options,
    ) -> Result<Peer> {
        let completion =
            self.0.run(options, |state, options| state.draft_connect_by_metadata(endpoint, metadata, options))?;
        Ok(completion.peer.ok_or(ErrorKind::PeerGone)?)
    }

    /// Registers the whole allocation of a [shareable](Buffer::shareable) buffer with NIXL, so that
    /// messages to and from other hosts need no staging copy. The endpoint keeps the allocation
    /// until it closes. GPU memory is left unregistered where NIXL would be slow with it.
    pub fn register_buffer(&mut self, endpoint: Endpoint, buffer: &Buffer) -> Result<()> {
        let Owner::Region(region) = buffer.owner() else {
            return Err(Error::fixed(ErrorKind::InvalidArgument, "only a shareable buffer can be registered"));
        };
        buffer.span()?;
        // SAFETY: the region is kept.
        unsafe { self.0.register(endpoint, buffer.device(), region.memory.span(), Some(region)) }
    }

    /// [`register_buffer`](Self::register_buffer) for memory that stays the caller's, such as a
    /// KV cache. Registering it again, whole or in part, is harmless.
    ///
    /// # Safety
    /// `len` bytes at `pointer` lie on `device`, and stay allocated until the endpoint has closed.
    pub unsafe fn register_memory(
        &mut self,
        endpoint: Endpoint,
        pointer: *mut u8,
        len: usize,
        device: Device,
    ) -> Result<()> {
        let span = Span { address: pointer as usize, len, on_gpu: device != Device::Cpu };
        if (pointer.is_null() && len > 0) || span.address.checked_add(len).is_none() {
            return Err(Error::invalid(format!("{len} bytes at {pointer:p} are not memory")));
        }
        // SAFETY: the caller vouches for it.
        unsafe { self.0.register(endpoint, device, span, None) }
    }
}

impl LaneState {
    fn draft_connect_by_metadata(&mut self, endpoint: Endpoint, metadata: &[u8], options: &Options) -> Result<Draft> {
        let draft = self.draft(Action::Connect(endpoint), Span::default(), options)?;
        self.front(endpoint)?.nixl()?;
        Metadata::decode(metadata)?;
        self.arguments(&draft).subject = Subject::Metadata(metadata.to_vec());
        Ok(draft)
    }

    /// # Safety
    /// The span lies in the region, or else stays allocated until the endpoint has closed.
    unsafe fn register(
        &mut self,
        endpoint: Endpoint,
        device: Device,
        span: Span,
        region: Option<&std::sync::Arc<Region>>,
    ) -> Result<()> {
        self.check_alive()?;
        if device != Device::Cpu && device != self.slots.device {
            return Err(Error::invalid(format!(
                "cannot register memory on {device}: the lane's device is {}",
                self.slots.device
            )));
        }
        // SAFETY: the caller vouches for it.
        unsafe { self.front(endpoint)?.nixl()?.register(span, region) }?;
        self.driver.deliver_mail();
        Ok(())
    }
}
