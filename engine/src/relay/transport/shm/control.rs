//! What the control thread keeps of an endpoint, and what it can be asked to do.

use std::collections::BTreeSet;
use std::sync::Arc;

use spinlane_ring::fork::Fd;

use super::regions::RegionDirectory;
use crate::error::{Error, ErrorKind, Result};
use crate::net::{Acceptor, check_peer_user};
use crate::ops::Endpoint;
use crate::relay::limits::FIRST_NIXL_CLAIMANT;
use crate::relay::parcel::claimants::LiveClaimants;
use crate::relay::to_endpoint::{DialPurpose, EndpointMailbox};
use crate::relay::transport::nixl::same_host::SocketFinder;
use crate::relay::wire::address::Address;
use crate::relay::wire::packet::EndpointProfile;
use crate::sys::cpu::CpuMask;
use crate::sys::cuda::Context;
use crate::sys::socket::{Socket, UnixListener};
use crate::threads::Mailbox;

pub(crate) enum ToControl {
    Open(Box<EndpointControl>),
    /// The sender is dropped once the endpoint's address is free.
    Close(Endpoint, crossbeam::channel::Sender<()>),
    Dial(Endpoint, Dial),
    /// The Unix socket of the endpoint that a dial at `auto://` is for.
    Found(Endpoint, DialPurpose, Result<Address>),
    StopDialing(Endpoint, DialPurpose),
    Disconnect {
        connection: u64,
    },
    WantRegion {
        connection: u64,
        id: u64,
    },
}

/// A connection to make.
#[derive(Clone, Copy)]
pub(crate) struct Dial {
    pub(crate) address: Address,
    pub(crate) purpose: DialPurpose,
    /// The address is one incarnation's socket, which was found through a listener, a ticket or metadata.
    pub(crate) is_found: bool,
}

/// One endpoint, as the control thread sees it.
pub(crate) struct EndpointControl {
    pub(crate) core: EndpointMailbox,
    /// The control thread's own, for the threads that `finder` runs on.
    pub(crate) mailbox: Arc<Mailbox<ToControl>>,
    pub(crate) finder: SocketFinder,
    pub(crate) cores: CpuMask,
    pub(crate) acceptor: Acceptor<UnixListener>,
    pub(crate) profile: EndpointProfile,
    /// What every peer is given: descriptors, claims, the pool and any device pool.
    pub(crate) fds: Vec<Fd>,
    pub(crate) gpu: Option<&'static Context>,
    pub(crate) allowed_users: Vec<u32>,
    pub(crate) max_peers: usize,
    pub(crate) regions: Arc<RegionDirectory>,
    pub(crate) live_claimants: Arc<LiveClaimants>,
    /// The claimant numbers of its connections, and the last one given out.
    pub(crate) claimants: BTreeSet<u16>,
    pub(crate) last_claimant: u16,
}

impl EndpointControl {
    /// Resolving and connecting may block, so each dial at `auto://` has a thread, which posts `Found`.
    pub(super) fn find_socket(&self, Dial { address, purpose, .. }: Dial) -> Result<()> {
        let (core, mailbox, finder) = (self.core.clone(), self.mailbox.clone(), self.finder.clone());
        let find = move || {
            let found = finder.find(&address, purpose, &|message| core.post(message));
            mailbox.post(ToControl::Found(core.endpoint, purpose, found));
        };
        self.cores.spawn("spinlane-dial", find).map(drop)
    }

    pub(super) fn check_user(&self, socket: &Socket) -> Result<()> {
        let cure = |user| format!("allow user {user} only if it may read this endpoint's whole pool");
        check_peer_user(socket, &self.allowed_users, cure)
    }

    pub(super) fn check_room(&self, peers: usize) -> Result<()> {
        if peers > self.max_peers {
            return Err(Error::limit(ErrorKind::Full, "the endpoint's limit of peers", peers, self.max_peers));
        }
        Ok(())
    }

    /// Numbers go round, so that a peer which was cut off does not soon share one with a new peer.
    pub(super) fn next_claimant(&mut self) -> u16 {
        loop {
            self.last_claimant = self.last_claimant % (FIRST_NIXL_CLAIMANT - 1) + 1;
            if self.claimants.insert(self.last_claimant) {
                return self.last_claimant;
            }
        }
    }
}
