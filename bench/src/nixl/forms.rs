//! The relay over NIXL, through its public calls and with its default settings. Every operation has a timeout.

use std::cell::Cell;
use std::io::{ErrorKind::WouldBlock, Result as IoResult};
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use spinlane::{
    Blocks, Device, Endpoint, EndpointConfig, Event, KvCache, KvLayout, KvRegion, Lane, LaneConfig, Offer, Options,
    Path, Peer, Ticket,
};

use crate::harness::{TIMEOUT, local_nixl, spin_until, timed_options};
use crate::relay::pair::{Carrier, Pair};
use crate::relay::payload::Payload;

/// It is odd, so its multiples visit each of a power of two of pages, and never two neighbours in a row.
const SCATTERING_STEP: u32 = 197;

/// One way for the first process to read the second's payload.
pub(super) trait Fetcher {
    /// Returns when the reader is known to be done.
    fn serve(&mut self, source: &mut Payload) -> Result<()>;

    /// Returns how long the reader waited.
    fn fetch(&mut self, destination: &mut Payload) -> Result<Duration>;

    fn moves_bytes(&self) -> bool {
        true
    }
}

/// The control plane: a socket, whose reader spins.
pub(super) struct Control(UnixDatagram);

impl Control {
    pub(super) fn new(pair: &Pair<'_>) -> Result<Self> {
        let socket = if pair.is_sender {
            let (ours, theirs) = UnixDatagram::pair()?;
            pair.control_socket.send_fd(theirs.as_fd())?;
            ours
        } else {
            pair.control_socket.recv_fd()?.into()
        };
        socket.set_nonblocking(true)?;
        Ok(Self(socket))
    }

    pub(super) fn tell(&self, bytes: &[u8]) -> Result<()> {
        Ok(self.0.send(bytes).map(drop)?)
    }

    pub(super) fn hear(&self, bytes: &mut [u8]) -> Result<usize> {
        let has_come = |read: &IoResult<usize>| !read.as_ref().is_err_and(|error| error.kind() == WouldBlock);
        Ok(spin_until(|| Some(self.0.recv(bytes)).filter(has_come))??)
    }

    fn hear_ticket(&self) -> Result<Ticket> {
        let mut bytes = [0; Ticket::MAX_BYTES];
        let len = self.hear(&mut bytes)?;
        Ok(Ticket::from_bytes(&bytes[..len])?)
    }
}

/// The path of a link's latest read, which stays known once the link is a contender.
#[derive(Clone, Default)]
pub(super) struct LastPath(Rc<Cell<Option<Path>>>);

impl LastPath {
    pub(super) fn name(&self) -> String {
        self.0.get().map_or("none".into(), |path| path.to_string())
    }
}

/// A lane that is connected to its like in the other process, and has registered the payload.
pub(super) struct Link {
    pub(super) lane: Lane,
    pub(super) path: LastPath,
    endpoint: Endpoint,
    peer: Peer,
    control: Control,
}

impl Link {
    /// The payload must outlive the link.
    pub(super) fn new(pair: &Pair<'_>, device: Device, payload: &Payload) -> Result<Self> {
        let mut lane = pair.engine.lane(&LaneConfig::new().device(device))?;
        let config = EndpointConfig::new().nixl(local_nixl()).pool_bytes(payload.len().max(64 << 20));
        let endpoint = lane.open(&config)?;
        // SAFETY: every case makes its payload first, so drops it last.
        unsafe { lane.register_memory(endpoint, payload.as_ptr(), payload.len(), device) }?;
        let metadata: Vec<u8> = pair.control_socket.swap(&lane.metadata(endpoint)?)?;
        let peer = if pair.is_sender {
            lane.connect_by_metadata_blocking(endpoint, &metadata, &timed_options().path(Path::Nixl))?
        } else {
            lane.accept_blocking(endpoint, Some(TIMEOUT))?
        };
        Ok(Self { lane, path: LastPath::default(), endpoint, peer, control: Control::new(pair)? })
    }

    /// Waits for the next operation to succeed, and returns its path.
    #[inline(always)]
    fn complete(&mut self) -> Result<Option<Path>> {
        match self.lane.wait(None)? {
            Some(Event::Completed(completion)) => Ok(completion.error().map_or(Ok(completion.path), Err)?),
            other => bail!("the lane gave {other:?} instead of a completion"),
        }
    }

    /// Puts the payload, hands the ticket over, and waits until it has been read.
    fn put(&mut self, source: &mut Payload, options: &Options) -> Result<()> {
        // SAFETY: we wait for the completion, and after an error the lane is dropped first.
        let (_, ticket) = self.lane.put(0, self.endpoint, unsafe { source.lend(0, source.len()) }, options)?;
        self.control.tell(ticket.as_bytes())?;
        self.complete().map(drop)
    }

    fn get(&mut self, ticket: &Ticket, destination: &mut Payload) -> Result<()> {
        // SAFETY: as in `put`.
        self.lane.get(0, self.endpoint, ticket, unsafe { destination.lend(0, destination.len()) }, &timed_options())?;
        self.complete().map(|path| self.path.0.set(path))
    }
}

/// `put` through the pool, and `get`.
pub(super) struct Tickets {
    pub(super) link: Link,
}

impl Tickets {
    pub(super) fn new(pair: &Pair<'_>, device: Device, payload: &Payload) -> Result<Self> {
        Ok(Self { link: Link::new(pair, device, payload)? })
    }
}

impl Carrier for Tickets {
    fn send(&mut self, source: &mut Payload) -> Result<()> {
        self.link.put(source, &timed_options())
    }

    fn recv(&mut self, destination: &mut Payload) -> Result<()> {
        self.link.get(&self.link.control.hear_ticket()?, destination)
    }
}

/// `get` of the memory that the floor reads, where that is registered.
pub(super) struct Gets {
    pub(super) link: Link,
    options: Options,
}

impl Gets {
    pub(super) fn new(pair: &Pair<'_>, device: Device, payload: &Payload) -> Result<Self> {
        let link = Link::new(pair, device, payload)?;
        let is_registered = device == Device::Cpu || link.lane.endpoint_info(link.endpoint)?.gpu_direct;
        Ok(Self { link, options: if is_registered { timed_options().path(Path::InPlace) } else { timed_options() } })
    }
}

impl Fetcher for Gets {
    fn serve(&mut self, source: &mut Payload) -> Result<()> {
        self.link.put(source, &self.options)
    }

    fn fetch(&mut self, destination: &mut Payload) -> Result<Duration> {
        let (ticket, start) = (self.link.control.hear_ticket()?, Instant::now());
        self.link.get(&ticket, destination).map(|()| start.elapsed())
    }
}

/// `pull` of the whole payload, as pages in a scattered order.
pub(super) struct Pages {
    pub(super) link: Link,
    cache: KvCache,
    ids: Vec<u32>,
    positions: Vec<u32>,
    offers: u64,
}

impl Pages {
    pub(super) fn new(pair: &Pair<'_>, device: Device, payload: &Payload, page_bytes: usize) -> Result<Self> {
        let (mut link, count) = (Link::new(pair, device, payload)?, payload.len() / page_bytes);
        let layout = KvLayout::new(device, [KvRegion::new(payload.as_ptr(), page_bytes, page_bytes, count)])?;
        // SAFETY: the payload outlives the lane, and is left alone during an offer or a pull.
        let cache = unsafe { link.lane.register(&layout) }?;
        let positions: Vec<u32> = (0..count as u32).collect();
        let ids = positions.iter().map(|position| position * SCATTERING_STEP % count as u32).collect();
        Ok(Self { link, cache, ids, positions, offers: 0 })
    }

    fn next_key(&mut self) -> [u8; 8] {
        self.offers += 1;
        self.offers.to_le_bytes()
    }
}

impl Fetcher for Pages {
    fn serve(&mut self, _: &mut Payload) -> Result<()> {
        let (key, link) = (self.next_key(), &mut self.link);
        link.lane.offer(0, link.endpoint, &key, &Offer::new(&self.cache, &self.ids), &timed_options())?;
        link.control.tell(&key)?;
        link.complete().map(drop)
    }

    fn fetch(&mut self, _: &mut Payload) -> Result<Duration> {
        let (key, link) = (self.next_key(), &mut self.link);
        link.control.hear(&mut [0; 8])?;
        let start = Instant::now();
        link.lane.pull(0, link.peer, &key, &self.cache, &Blocks::new(&self.positions, &self.ids), &timed_options())?;
        let (path, time) = (link.complete()?, start.elapsed());
        link.path.0.set(path);
        link.lane.release_lease_blocking(link.peer, &key, &timed_options())?;
        Ok(time)
    }
}

/// `send` and `recv`.
pub(super) struct Channel(pub(super) Link);

impl Carrier for Channel {
    fn send(&mut self, source: &mut Payload) -> Result<()> {
        // SAFETY: as in `Link::put`.
        self.0.lane.send(0, self.0.peer, unsafe { source.lend(0, source.len()) }, 0, &timed_options())?;
        self.0.complete().map(drop)
    }

    fn recv(&mut self, destination: &mut Payload) -> Result<()> {
        // SAFETY: as in `Link::put`.
        self.0.lane.recv(0, self.0.peer, unsafe { destination.lend(0, destination.len()) }, &timed_options())?;
        self.0.complete().map(drop)
    }
}
