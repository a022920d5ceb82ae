//! What the control threads would do for the nodes: make links, send heartbeats and report deaths.

use std::os::fd::AsFd;
use std::sync::Arc;

use super::node::{Node, PEER_TIMEOUT_NS};
use crate::error::{ErrorKind, Result};
use crate::memory::{Export, SharedMemory};
use crate::relay::link::{Link, RemoteEndpoint};
use crate::relay::to_endpoint::{DialPurpose, ToEndpoint};
use crate::relay::transport::Transport;
use crate::relay::transport::nixl::agent::AgentState;
use crate::relay::transport::nixl::handshake;
use crate::relay::transport::nixl::liveness::HEARTBEAT_NS;
use crate::relay::transport::nixl::to_control::{DialTarget, ToNixlControl};
use crate::relay::transport::shm::control::{Dial, ToControl};
use crate::relay::transport::shm::link::{RegionState, ShmLink};
use crate::relay::wire::address::Address;
use crate::relay::wire::link_segment::{LinkSegment, Rings};
use crate::relay::wire::metadata::Metadata;
use crate::sys::socket::WakeSocket;
use crate::sys::{now_ns, random};

/// A node that has died leaves its place empty.
pub(super) type Nodes = [Option<Node>];

pub(super) fn address_of(node: usize, over_nixl: bool) -> String {
    if over_nixl { format!("nixl://node:{}", node + 1) } else { format!("shm://{}", node + 1) }
}

fn node_at<'a>(nodes: &'a Nodes, address: &Address) -> Result<(usize, &'a Node)> {
    let index = address.as_str().bytes().last().map_or(0, |digit| usize::from(digit - b'1'));
    Ok((index, nodes[index].as_ref().ok_or(ErrorKind::PeerGone)?))
}

/// Some mappings fail, as they do where descriptors run out.
fn map_cache(owner: &Node, id: u64) -> RegionState {
    match (owner.cache.exports(), random::seed().map(|number| number % 16)) {
        (_, Ok(0)) => RegionState::Unreadable,
        (_, Ok(1 | 2)) => RegionState::Shortage(Box::new(ErrorKind::System.into())),
        ([Export::Host(region)], _) if region.id == id => {
            let memory = SharedMemory::join_host(region.fd.as_fd(), region.memory.span().len, None);
            RegionState::Mapped(Arc::new(memory.expect("the cache can be mapped")))
        }
        _ => RegionState::Unreadable,
    }
}

#[derive(Default)]
pub(super) struct ControlThreads {
    /// The two nodes of each connection through shared memory. Its number is its position plus one.
    connections: Vec<[usize; 2]>,
    /// The nodes that have yet to notice that a connection has closed.
    closing: Vec<(usize, u64)>,
    /// Each call over NIXL that has had no answer, with its node and its deadline.
    calls: Vec<(usize, DialPurpose, u64)>,
    heartbeats_at_ns: [u64; 4],
    is_closed: [bool; 4],
}

impl ControlThreads {
    /// Does all that one node's threads have to do now.
    pub(super) fn run(&mut self, nodes: &Nodes, index: usize) {
        let Some(node) = &nodes[index] else { return };
        while let Some(message) = node.shm_control.take() {
            match message {
                ToControl::Dial(_, dial) => {
                    let linked = self.link_by_shm(nodes, (index, node), dial);
                    linked.unwrap_or_else(|error| node.core.post(ToEndpoint::DialFailed(dial.purpose, error)));
                }
                ToControl::Disconnect { connection } => self.close_connection(connection),
                ToControl::WantRegion { connection, id } => {
                    let peer = self.connections[connection as usize - 1].iter().sum::<usize>() - index;
                    let state = nodes[peer].as_ref().map(|owner| map_cache(owner, id));
                    state
                        .into_iter()
                        .for_each(|state| node.core.post(ToEndpoint::Region { connection, id, state: Some(state) }));
                }
                _ => {}
            }
        }
        for (_, connection) in self.closing.extract_if(.., |(other, _)| *other == index) {
            node.core.post(ToEndpoint::Lost { connection, reason: ErrorKind::PeerGone });
        }
        if let Some((agent, mailbox)) = &node.nixl
            && let Some(state) = agent.lock().as_mut()
        {
            state.poll();
            std::iter::from_fn(|| mailbox.take())
                .for_each(|message| self.on_nixl_message(nodes, (index, node), state, message));
            for (_, purpose, _) in
                self.calls.extract_if(.., |&mut (other, _, due_ns)| other == index && due_ns <= now_ns())
            {
                handshake::cancel_call(state, purpose);
                node.core.post(ToEndpoint::DialFailed(purpose, ErrorKind::Unreachable.into()));
            }
            if self.heartbeats_at_ns[index] <= now_ns() {
                self.heartbeats_at_ns[index] = now_ns() + HEARTBEAT_NS;
                state.send_heartbeats();
            }
        }
    }

    fn on_nixl_message(
        &mut self,
        nodes: &Nodes,
        (index, node): (usize, &Node),
        state: &mut AgentState,
        message: ToNixlControl,
    ) {
        match message {
            ToNixlControl::Dial { purpose, target: DialTarget::Listener(address), .. } => {
                let called = node_at(nodes, &address).and_then(|(_, other)| {
                    let (agent, _) = other.nixl.as_ref().ok_or(ErrorKind::Unreachable)?;
                    let metadata = agent.lock().as_mut().ok_or(ErrorKind::PeerGone)?.encoded_metadata()?;
                    handshake::call(state, random::seed()?, &Metadata::decode(&metadata)?, purpose)
                });
                match called {
                    Ok(()) => self.calls.push((index, purpose, now_ns() + PEER_TIMEOUT_NS)),
                    Err(error) => node.core.post(ToEndpoint::DialFailed(purpose, error)),
                }
            }
            ToNixlControl::StopDialing(purpose) => {
                self.calls.retain(|&(other, wanted, _)| (other, wanted) != (index, purpose));
                handshake::cancel_call(state, purpose);
            }
            // It fails if the caller has died since.
            ToNixlControl::Hello { id, metadata } => drop(handshake::answer_hello(state, id, &metadata)),
            _ => {}
        }
    }

    fn link_by_shm(&mut self, nodes: &Nodes, (index, node): (usize, &Node), dial: Dial) -> Result<()> {
        let (other_index, other) = node_at(nodes, &dial.address)?;
        if self.is_closed[index] || self.is_closed[other_index] {
            return Err(ErrorKind::PeerGone.into());
        }
        self.connections.push([index, other_index]);
        let (connection, (ours, theirs)) = (self.connections.len() as u64, WakeSocket::pair().expect("descriptors"));
        let segments = [LinkSegment::create(other.profile.slots)?.0, LinkSegment::create(node.profile.slots)?.0];
        for (side, (this, peer, wake_socket)) in [(node, other, ours), (other, node, theirs)].into_iter().enumerate() {
            // Each side's claims are made under the connection's number.
            let (claimant, pool) =
                (connection as u16, SharedMemory::join_host(peer.pool.1.as_fd(), peer.pool.0.len, None)?);
            this.claimants.insert(claimant);
            let remote = RemoteEndpoint::new(&peer.profile, peer.table.clone(), claimant, peer.settings.features);
            let shm = ShmLink { connection, wake_socket, pool, device_pool: None, regions: Default::default() };
            let rings = Rings::new(segments[side].clone(), segments[1 - side].clone());
            let link = Link::new(rings, remote, claimant, Transport::Shm(Box::new(shm)));
            this.core.post(ToEndpoint::Linked(link, (side == 0).then_some(dial.purpose)));
        }
        Ok(())
    }

    fn close_connection(&mut self, connection: u64) {
        self.closing.extend(self.connections[connection as usize - 1].map(|node| (node, connection)));
    }

    /// A node's endpoint has closed, or its process has died.
    pub(super) fn close_sockets(&mut self, node: usize) {
        self.is_closed[node] = true;
        for connection in 1..=self.connections.len() as u64 {
            if self.connections[connection as usize - 1].contains(&node) {
                self.close_connection(connection);
            }
        }
    }
}
