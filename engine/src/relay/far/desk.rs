//! Starting an endpoint's far side, and what the lane's caller keeps of it.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam::channel::Receiver;
use spinlane_ring::fork::Fd;
use spinlane_ring::parcel::{ParcelId, Sighting};

use super::fabric::{Fabric, Wires, agent_name};
use super::keeper::{Job, Keeper, Settings};
use super::presence::Presence;
use super::reads::{Reads, STAGING_BYTES};
use super::rendezvous::{Rendezvous, secret};
use super::{Card, Far, NixlConfig, Ranges};
use crate::error::{Error, Result};
use crate::memory::{Pool, Region, Span};
use crate::ops::Endpoint;
use crate::relay::endpoint::LaneContext;
use crate::relay::layout::{Board, space};
use crate::relay::mail::{Letter, Mail};
use crate::relay::packet::Profile;
use crate::sys::cuda::{Context, Residence};
use crate::sys::nixl::{Agent, has_gpu_direct};
use crate::sys::poll::Waker;
use crate::sys::{cpu, duration_ns};
use crate::threads::Mailbox;

const MIN_PEER_TIMEOUT: Duration = Duration::from_secs(1);
/// How long closing waits for a worker to say goodbye for it.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct FarDesk {
    endpoint: Endpoint,
    fabric: Arc<Fabric>,
    jobs: Arc<Mailbox<Job>>,
    keeper: Option<JoinHandle<()>>,
    ranges: Ranges,
    /// The endpoint's own, to see which puts are whole.
    board: Board,
    pool_address: usize,
    /// None unless NIXL is to reach its memory.
    gpu: Option<&'static Context>,
    lane: Arc<Mailbox<Letter>>,
    shut: Receiver<()>,
}

/// The endpoint that is being opened.
pub(in crate::relay) struct Premises<'a> {
    pub(in crate::relay) endpoint: Endpoint,
    pub(in crate::relay) profile: Profile,
    pub(in crate::relay) board_fds: &'a [Fd; 2],
    pub(in crate::relay) pool: Span,
    pub(in crate::relay) device_pool: Option<Span>,
    pub(in crate::relay) max_peers: usize,
    pub(in crate::relay) listener: Option<Rendezvous>,
}

impl FarDesk {
    /// # Safety
    /// The pools outlive the `Far`.
    pub(in crate::relay) unsafe fn open(
        premises: Premises<'_>,
        config: &NixlConfig,
        host: &LaneContext,
    ) -> Result<(Self, Box<Far>)> {
        let Premises { endpoint, profile, board_fds, pool, device_pool, max_peers, listener } = premises;
        if config.peer_timeout < MIN_PEER_TIMEOUT {
            return Err(Error::invalid(format!(
                "peer_timeout is {:?}, but must be at least {MIN_PEER_TIMEOUT:?}",
                config.peer_timeout
            )));
        }
        let (gpu, peer_timeout_ns) = (host.locality.gpu, duration_ns(Some(config.peer_timeout)));
        let gpu_direct = gpu.is_some() && config.gpu_direct.unwrap_or_else(has_gpu_direct);
        let (staging, _) = Pool::in_host(STAGING_BYTES, 1, host.locality, false)?;
        let agent = Agent::new(&agent_name(profile.incarnation), config.backend.trim(), &config.all_parameters(), gpu)?;
        let card = Card {
            profile,
            secret: secret()?,
            gpu: gpu.map_or(0, |gpu| gpu.ordinal),
            pool_address: pool.address,
            ranges: Ranges::default(),
            nixl: Vec::new(),
        };
        let waker = Arc::new(Waker::new()?);
        let jobs = Arc::new(Mailbox::new(waker.clone()));
        let mut wires = Wires::new(agent, card, jobs.clone());
        for span in [pool, staging.span].into_iter().chain(device_pool.filter(|_| gpu_direct)) {
            // SAFETY: the `Far` shuts the fabric before the staging buffers, or the pools, are freed.
            unsafe { wires.register(span) }?;
        }
        wires.encoded_card()?;
        let (ranges, fabric) = (wires.card.ranges.clone(), Arc::new(Fabric::new(wires)));
        let (shut_signal, shut) = crossbeam::channel::bounded(0);
        let far = Box::new(Far {
            fabric: fabric.clone(),
            jobs: jobs.clone(),
            ranges: ranges.clone(),
            ranges_edition: 0,
            gpu_direct,
            links: HashMap::new(),
            indices: Vec::new(),
            reads: Reads::new(staging, profile.slots),
            presence: Presence::new(peer_timeout_ns),
            inbox: Vec::with_capacity(64 << 10),
            shut_signal: Some(shut_signal),
        });
        let board = Board::join(&board_fds[0], &board_fds[1], profile.slots)?;
        let keeper = Keeper::new(Settings {
            endpoint,
            fabric: fabric.clone(),
            jobs: jobs.clone(),
            waker,
            lane: host.letters.clone(),
            requests: host.requests.clone(),
            listener,
            token: config.token.as_slice().into(),
            peer_timeout_ns,
            max_peers,
        })?;
        let keeper = Some(cpu::CpuMask::current().spawn("spinlane-nixl", move || keeper.run())?);
        let (gpu, lane) = (gpu.filter(|_| gpu_direct), host.letters.clone());
        Ok((Self { endpoint, fabric, jobs, keeper, ranges, board, pool_address: pool.address, gpu, lane, shut }, far))
    }

    pub(crate) fn metadata(&self) -> Result<Vec<u8>> {
        Ok(self.fabric.with(Wires::encoded_card)?.to_vec())
    }

    /// Registers memory, and keeps the region that it lies in if that is given.
    ///
    /// # Safety
    /// Otherwise it stays mapped until the endpoint has closed.
    pub(crate) unsafe fn register(&mut self, span: Span, region: Option<&Arc<Region>>) -> Result<()> {
        if self.ranges.covers(span) || (span.on_gpu && self.gpu.is_none()) {
            return Ok(());
        }
        self.fabric.with(|wires| {
            wires.regions.extend(region.cloned());
            let mut rest = span;
            let mut register_next = |rest: &mut Span| {
                // A registration of GPU memory cannot span allocations.
                let len = match self.gpu.filter(|_| rest.on_gpu).map(|gpu| gpu.locate(rest.address)).transpose()? {
                    Some((Residence::Gpu(_), allocation)) => rest.len.min(allocation.end - rest.address),
                    Some(_) => {
                        return Err(Error::invalid(format!("the address {:#x} is not GPU memory", rest.address)));
                    }
                    None => rest.len,
                };
                // SAFETY: the caller vouches for it.
                unsafe { wires.register(Span { len, ..*rest }) }?;
                (rest.address, rest.len) = (rest.address + len, rest.len - len);
                Ok(())
            };
            let mut result = Ok(());
            while rest.len > 0 && result.is_ok() {
                result = register_next(&mut rest);
            }
            self.ranges = wires.card.ranges.clone();
            self.lane.post(Letter::To(self.endpoint, Mail::Registered(self.ranges.clone())));
            result
        })
    }

    pub(crate) fn is_registered(&self, span: Span) -> bool {
        self.ranges.covers(span)
    }

    /// Where in registered host memory the put of `source` lies, if all of it is there by now.
    pub(in crate::relay) fn whole_at(&self, id: ParcelId, source: Span) -> Option<usize> {
        let descriptor = self.board.descriptor(id.slot);

        let Sighting::Open { placement: Some(placement), .. } = descriptor.inspect(id) else { return None };
        if descriptor.written() != Some(source.len as u64) || !descriptor.is_intact(id) {
            return None;
        }
        match placement.space {
            space::HOST_POOL => Some(self.pool_address + placement.offset as usize),
            space::FIRST_REGION.. if !source.on_gpu && self.ranges.covers(source) => Some(source.address),
            _ => None,
        }
    }

    /// Gives the lane's core time to send what it owes and to say goodbye.
    pub(crate) fn await_goodbye(self) {
        let _ = self.shut.recv_timeout(CLOSE_TIMEOUT);
    }
}

impl Drop for FarDesk {
    fn drop(&mut self) {
        self.jobs.post(Job::Stop);
        // A panic there has been reported already.
        let _ = self.keeper.take().map(JoinHandle::join);
        self.fabric.shut();
    }
}
