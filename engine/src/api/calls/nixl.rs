//! The calls that only an endpoint with NIXL has.

use std::sync::Arc;
use std::time::Duration;

use crossbeam::channel::{Receiver, RecvTimeoutError};

use crate::api::lane::LaneState;
use crate::api::submit::Draft;
use crate::api::{Lane, Operation, Options};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Buffer, Device, Owner, Region, Span};
use crate::ops::{Action, Endpoint, Peer, Subject};
use crate::relay::Metadata;
use crate::sys::now_ns;

/// How often unregistering looks for answers, and how often it asks peers again.
const LOOK_NS: u64 = 1_000_000;
const ANNOUNCE_NS: u64 = 50_000_000;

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
    /// until it is unregistered or the endpoint closes. GPU memory is left unregistered where NIXL
    /// would be slow with it.
    pub fn register_buffer(&mut self, endpoint: Endpoint, buffer: &Buffer) -> Result<()> {
        let region = region_of(buffer)?;
        // SAFETY: the region is kept.
        unsafe { self.0.register(endpoint, buffer.device(), region.memory.span(), Some(region)) }
    }

    /// [`register_buffer`](Self::register_buffer) for memory that stays the caller's, such as a
    /// KV cache. Registering it again, whole or in part, is harmless.
    ///
    /// # Safety
    /// `len` bytes at `pointer` lie on `device`, and stay allocated until
    /// [`unregister_memory`](Self::unregister_memory) has succeeded or the endpoint has closed.
    pub unsafe fn register_memory(
        &mut self,
        endpoint: Endpoint,
        pointer: *mut u8,
        len: usize,
        device: Device,
    ) -> Result<()> {
        let span = Span { on_gpu: device != Device::Cpu, ..span_at(pointer, len)? };
        // SAFETY: the caller vouches for it.
        unsafe { self.0.register(endpoint, device, span, None) }
    }

    /// Undoes every registration within `len` bytes at `pointer`, on any device. After a success neither
    /// NIXL nor an honest peer touches that memory, so it may be freed or mapped anew, and registered
    /// again. Memory that is not registered is left as it is.
    ///
    /// It waits until each peer over NIXL has no read in flight, and keeps the lane's events for later.
    ///
    /// | Error | When | The memory |
    /// |---|---|---|
    /// | `InvalidArgument` | a registration lies only partly within it | stays registered |
    /// | `NotReady` | an operation of the endpoint uses it, an offer or a `held` one too | stays registered |
    /// | `Incompatible` | a peer of the first release is connected over NIXL | stays registered |
    /// | `TimedOut` | a peer has not answered within `peer_timeout` | counts as unregistered for new operations, but must stay allocated until another call succeeds |
    pub fn unregister_memory(&mut self, endpoint: Endpoint, pointer: *mut u8, len: usize) -> Result<()> {
        self.0.unregister(endpoint, span_at(pointer, len)?)
    }

    /// [`unregister_memory`](Self::unregister_memory) for the whole allocation of a shareable buffer,
    /// which the endpoint then no longer keeps.
    pub fn unregister_buffer(&mut self, endpoint: Endpoint, buffer: &Buffer) -> Result<()> {
        self.0.unregister(endpoint, region_of(buffer)?.memory.span())
    }
}

fn region_of(buffer: &Buffer) -> Result<&Arc<Region>> {
    let Owner::Region(region) = buffer.owner() else {
        return Err(Error::fixed(ErrorKind::InvalidArgument, "only a shareable buffer can be registered"));
    };
    buffer.span()?;
    Ok(region)
}

fn span_at(pointer: *mut u8, len: usize) -> Result<Span> {
    if (pointer.is_null() && len > 0) || (pointer as usize).checked_add(len).is_none() {
        return Err(Error::invalid(format!("{len} bytes at {pointer:p} are not memory")));
    }
    Ok(Span { address: pointer as usize, len, on_gpu: false })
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
    /// The span lies in the region, or else stays allocated for as long as it is registered.
    unsafe fn register(
        &mut self,
        endpoint: Endpoint,
        device: Device,
        span: Span,
        region: Option<&Arc<Region>>,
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

    fn unregister(&mut self, endpoint: Endpoint, span: Span) -> Result<()> {
        self.driver.deliver_commands();
        self.check_alive()?;
        if let Some(is_unused) = self.front(endpoint)?.nixl()?.begin_unregistering(span)? {
            if !self.await_answer(&is_unused)? {
                let text = "an operation still uses the memory; cancel it, and wait until it has ended and is not held";
                return Err(Error::fixed(ErrorKind::NotReady, text));
            }
            self.front(endpoint)?.nixl()?.withdraw(span)?;
            self.driver.deliver_mail();
        }
        let (start_ns, mut announce_at_ns) = (now_ns(), 0);
        loop {
            let (nixl, now_ns) = (self.front(endpoint)?.nixl()?, now_ns());
            let must_announce = now_ns >= announce_at_ns;
            if must_announce {
                announce_at_ns = now_ns + ANNOUNCE_NS;
            }
            let peers @ 1.. = nixl.finish_unregistering(span, must_announce)? else { return Ok(()) };
            if now_ns - start_ns >= nixl.peer_timeout_ns() {
                let text = format!(
                    "{peers} of the peers over NIXL may still read the memory: they are stopped, not polled in the \
                     middle of a read, or of the first release; keep the memory, and try again"
                );
                return Err(Error::new(ErrorKind::TimedOut, text));
            }
            // A peer may need this lane in order to finish its reads.
            self.wait_until(LOOK_NS, |_| false)?;
        }
    }

    /// The core's answer to mail that has just been posted.
    fn await_answer(&mut self, answer: &Receiver<bool>) -> Result<bool> {
        self.driver.deliver_mail();
        loop {
            match answer.recv_timeout(Duration::from_nanos(LOOK_NS)) {
                Ok(answer) => return Ok(answer),
                Err(RecvTimeoutError::Timeout) => self.check_alive()?,
                Err(RecvTimeoutError::Disconnected) => return Err(ErrorKind::Closed.into()),
            }
        }
    }
}
