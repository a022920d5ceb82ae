//! The relay's share of the control thread: it listens, connects, and watches for deaths.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use rustix::io::Errno;
use spinlane_ring::fork::Fd;

use super::connection::Connection;
use super::directory::Directory;
use super::limits::FIRST_FAR_CLAIMANT;
use super::mail::{Dial, Letter, Mail, Purpose, Request};
use super::packet::Profile;
use super::roster::Roster;
use crate::error::{Error, ErrorKind, Result};
use crate::ops::Endpoint;
use crate::sys::cuda::Context;
use crate::sys::poll::{Interest, Poller};
use crate::sys::socket::{Listener, Socket};
use crate::sys::{NEVER, now_ns};
use crate::threads::Mailbox;

const REDIAL_NS: u64 = 5_000_000;
const HOUSEKEEPING_NS: u64 = 250_000_000;
const HANDSHAKE_TIMEOUT_NS: u64 = 30_000_000_000;
/// Connections past an endpoint's limit that are kept long enough to be told so.
const SPARE_CONNECTIONS: usize = 64;
/// Marks a listener's key in the poller. The rest is its endpoint; other keys are connections.
const LISTENER: u64 = 1 << 63;

/// One endpoint, as the control thread sees it.
pub(crate) struct Site {
    pub(super) endpoint: Endpoint,
    pub(super) listener: Listener,
    pub(super) profile: Profile,
    /// What every peer is given: descriptors, claims, the pool and any device pool.
    pub(super) fds: Vec<Fd>,
    pub(super) gpu: Option<&'static Context>,
    pub(super) allowed_users: Vec<u32>,
    pub(super) max_peers: usize,
    pub(super) regions: Arc<Directory>,
    pub(super) roster: Arc<Roster>,
    pub(super) lane: Arc<Mailbox<Letter>>,
    /// The claimant numbers of its connections, and the last one given out.
    pub(super) claimants: BTreeSet<u16>,
    pub(super) last_claimant: u16,
}

impl Site {
    pub(super) fn tell(&self, mail: Mail) {
        self.lane.post(Letter::To(self.endpoint, mail));
    }

    pub(super) fn check_user(&self, socket: &Socket) -> Result<()> {
        let user = socket.peer_user().map_err(|cause| Error::system("learn the peer's user", cause))?;
        if user == rustix::process::geteuid().as_raw() || self.allowed_users.contains(&user) {
            return Ok(());
        }
        let text =
            format!("the peer runs as user {user}; allow that user only if it may read this endpoint's whole pool");
        Err(Error::new(ErrorKind::PermissionDenied, text))
    }

    /// Whether the connection on `socket`, which has its number already, may stay.
    pub(super) fn check_admission(&self, socket: &Socket) -> Result<()> {
        self.check_user(socket)?;
        self.check_room(self.claimants.len())
    }

    fn check_room(&self, peers: usize) -> Result<()> {
        if peers > self.max_peers {
            return Err(Error::limit(ErrorKind::Full, "the endpoint's limit of peers", peers, self.max_peers));
        }
        Ok(())
    }

    /// Numbers go round, so that a peer which was cut off does not soon share one with a new peer.
    fn next_claimant(&mut self) -> u16 {
        loop {
            self.last_claimant = self.last_claimant % (FIRST_FAR_CLAIMANT - 1) + 1;
            if self.claimants.insert(self.last_claimant) {
                return self.last_claimant;
            }
        }
    }
}

pub(crate) struct Broker {
    poller: Arc<Poller>,
    sites: HashMap<Endpoint, Box<Site>>,
    connections: HashMap<u64, Connection>,
    last_connection: u64,
    /// Connections in their handshake, with its deadline.
    handshakes: HashMap<u64, u64>,
    /// Connections to make once somebody listens.
    redials: Vec<(Endpoint, Dial)>,
    /// Listeners that could not accept, for want of descriptors.
    stalled: BTreeSet<Endpoint>,
    /// Kept between rounds of housekeeping, so that steady state allocates on no thread.
    watched: Vec<u64>,
    redial_at_ns: u64,
    housekeeping_at_ns: u64,
}

impl Broker {
    pub(crate) fn new(poller: Arc<Poller>) -> Self {
        Self {
            poller,
            sites: HashMap::new(),
            connections: HashMap::new(),
            last_connection: 0,
            handshakes: HashMap::new(),
            redials: Vec::new(),
            stalled: BTreeSet::new(),
            watched: Vec::with_capacity(64),
            redial_at_ns: NEVER,
            housekeeping_at_ns: NEVER,
        }
    }

    /// Handles a request, and hands back whatever is to be freed.
    pub(crate) fn on_request(&mut self, request: Request) -> Option<Box<dyn Send>> {
        match request {
            Request::Open(site) => {
                let endpoint = site.endpoint;
                self.sites.insert(endpoint, site);
                self.listen(endpoint);
            }
            Request::Close(endpoint, _done) => {
                self.redials.retain(|(dialer, _)| *dialer != endpoint);
                self.remove_where(|connection| connection.endpoint == endpoint);
                if let Some(site) = self.sites.remove(&endpoint) {
                    self.poller.remove(&site.listener);
                }
            }
            Request::Dial(endpoint, dial) => self.dial(endpoint, dial),
            Request::StopDialing(endpoint, purpose) => {
                self.redials.retain(|(dialer, dial)| (*dialer, dial.purpose) != (endpoint, purpose));
                self.remove_where(|connection| {
                    connection.endpoint == endpoint && connection.dial.is_some_and(|dial| dial.purpose == purpose)
                });
            }
            Request::Disconnect { connection } => drop(self.remove(connection)),
            Request::WantRegion { connection, id } => self.drive(connection, |connection, _| connection.want(id)),
            Request::Free(memory) => return Some(memory),
        }
        None
    }

    /// Handles a key of the poller other than 0.
    pub(crate) fn on_ready(&mut self, key: u64) {
        match Endpoint::from_raw(key & !LISTENER).filter(|_| key & LISTENER != 0) {
            Some(endpoint) => self.accept(endpoint),
            None => self.drive(key, |connection, site| connection.read(site).and_then(|()| connection.flush())),
        }
    }

    /// Does what is due, and says when to come back.
    pub(crate) fn on_time(&mut self) -> u64 {
        let now_ns = now_ns();
        if self.redial_at_ns <= now_ns {
            self.redial_at_ns = NEVER;
            for (endpoint, dial) in std::mem::take(&mut self.redials) {
                self.dial(endpoint, dial);
            }
        }
        if self.housekeeping_at_ns <= now_ns {
            self.housekeeping_at_ns = NEVER;
            self.keep_house(now_ns);
        }
        self.redial_at_ns.min(self.housekeeping_at_ns)
    }

    fn keep_house(&mut self, now_ns: u64) {
        for endpoint in std::mem::take(&mut self.stalled) {
            self.listen(endpoint);
        }
        let watched = self.connections.values().filter(|connection| connection.needs_housekeeping());
        self.watched.extend(watched.map(|connection| connection.id));
        while let Some(id) = self.watched.pop() {
            let is_late = self.handshakes.get(&id).is_some_and(|&deadline_ns| deadline_ns <= now_ns);
            self.drive(id, |connection, _| match is_late {
                true => Err(ErrorKind::Unreachable.into()),
                false => connection.report_freed_regions(),
            });
        }
    }

    fn plan_housekeeping(&mut self) {
        self.housekeeping_at_ns = self.housekeeping_at_ns.min(now_ns() + HOUSEKEEPING_NS);
    }

    fn listen(&mut self, endpoint: Endpoint) {
        let Some(site) = self.sites.get(&endpoint) else { return };
        if let Err(error) = self.poller.add(&site.listener, LISTENER | endpoint.to_raw(), Interest::IN) {
            self.stall(endpoint, &error);
        }
    }

    fn stall(&mut self, endpoint: Endpoint, error: &Error) {
        tracing::warn!(%error, "an endpoint cannot accept peers for now");
        self.stalled.insert(endpoint);
        self.plan_housekeeping();
    }

    fn accept(&mut self, endpoint: Endpoint) {
        let Some(site) = self.sites.get(&endpoint) else { return };
        match site.listener.accept() {
            Ok(socket) => {
                // Another user is turned away at once, so that it cannot use up the endpoint's room.
                let admitted = site.check_user(&socket);
                let is_crowded = site.claimants.len() >= site.max_peers + SPARE_CONNECTIONS;
                let id = self.add(endpoint, socket, None);
                self.drive(id, |_, site| {
                    admitted.and_then(|()| if is_crowded { site.check_room(site.claimants.len()) } else { Ok(()) })
                });
            }
            Err(Errno::AGAIN | Errno::CONNABORTED) => {}
            Err(cause) => {
                // The listener would be ready for ever, and this thread would spin.
                self.poller.remove(&site.listener);
                self.stall(endpoint, &Error::system("accept a peer", cause));
            }
        }
    }

    fn dial(&mut self, endpoint: Endpoint, dial: Dial) {
        let Some(site) = self.sites.get(&endpoint) else { return };
        if let Err(error) = site.check_room(site.claimants.len() + 1) {
            return site.tell(Mail::DialFailed(dial.purpose, error));
        }
        match Socket::connect(&dial.address.location()) {
            Ok(socket) => {
                let id = self.add(endpoint, socket, Some(dial));
                self.drive(id, |connection, site| match connection.greet(site) {
                    // It may have refused us already, and said why.
                    Err(error) if error.kind() == ErrorKind::PeerGone => connection.read(site).and(Err(error)),
                    greeted => greeted,
                });
            }
            Err(Errno::AGAIN) => self.redial(endpoint, dial),
            Err(Errno::CONNREFUSED | Errno::NOENT) => self.on_dial_failed(endpoint, dial, ErrorKind::PeerGone.into()),
            Err(cause) => self.on_dial_failed(endpoint, dial, Error::system("connect", cause)),
        }
    }

    fn redial(&mut self, endpoint: Endpoint, dial: Dial) {
        self.redials.push((endpoint, dial));
        self.redial_at_ns = self.redial_at_ns.min(now_ns() + REDIAL_NS);
    }

    fn on_dial_failed(&mut self, endpoint: Endpoint, dial: Dial, error: Error) {
        match (dial.purpose, error.kind()) {
            (Purpose::Connect { .. }, ErrorKind::PeerGone | ErrorKind::Unreachable) => self.redial(endpoint, dial),
            (_, kind) => {
                let error = Error::new(kind, format!("{}: {error}", dial.address));
                self.sites.get(&endpoint).inspect(|site| site.tell(Mail::DialFailed(dial.purpose, error)));
            }
        }
    }

    fn add(&mut self, endpoint: Endpoint, socket: Socket, dial: Option<Dial>) -> u64 {
        self.last_connection += 1;
        let id = self.last_connection;
        let watched = self.poller.add(&socket, id, Interest::IN);
        let claimant = self.sites.get_mut(&endpoint).map_or(0, |site| site.next_claimant());
        self.connections.insert(id, Connection::new(id, endpoint, socket, dial, claimant));
        self.handshakes.insert(id, now_ns() + HANDSHAKE_TIMEOUT_NS);
        self.drive(id, |_, _| watched);
        id
    }

    /// Takes one step on a connection, and ends the connection if the step fails.
    fn drive(&mut self, id: u64, step: impl FnOnce(&mut Connection, &Site) -> Result<()>) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        let Some(site) = self.sites.get(&connection.endpoint) else { return };
        let had_backlog = connection.has_backlog();
        let result = step(connection, site).and_then(|()| match connection.has_backlog() {
            unchanged if unchanged == had_backlog => Ok(()),
            true => self.poller.change(&connection.socket, id, Interest::IN | Interest::OUT),
            false => self.poller.change(&connection.socket, id, Interest::IN),
        });
        if connection.is_linked() {
            self.handshakes.remove(&id);
        }
        match result {
            Ok(()) if connection.needs_housekeeping() => self.plan_housekeeping(),
            Ok(()) => {}
            Err(error) => self.fail(id, error),
        }
    }

    fn fail(&mut self, id: u64, error: Error) {
        let Some(connection) = self.remove(id) else { return };
        let Some(site) = self.sites.get(&connection.endpoint) else { return };
        let reason = error.kind();
        let is_routine = matches!(reason, ErrorKind::PeerGone | ErrorKind::Stale);
        if !is_routine {
            tracing::warn!(%error, "a connection ends");
        }
        if connection.is_linked() {
            return site.tell(Mail::Lost { connection: id, reason });
        }
        if !is_routine {
            connection.refuse(reason);
        }
        match connection.dial {
            Some(dial) => self.on_dial_failed(connection.endpoint, dial, error),
            None if is_routine => {}
            None => site.tell(Mail::Refused(reason)),
        }
    }

    fn remove(&mut self, id: u64) -> Option<Connection> {
        let connection = self.connections.remove(&id)?;
        self.handshakes.remove(&id);
        self.poller.remove(&connection.socket);
        let site = self.sites.get_mut(&connection.endpoint)?;
        site.claimants.remove(&connection.claimant);
        if !connection.is_linked() && site.roster.has(connection.claimant) {
            site.tell(Mail::NeverLinked { claimant: connection.claimant });
        }
        Some(connection)
    }

    fn remove_where(&mut self, is_unwanted: impl Fn(&Connection) -> bool) {
        let unwanted = self.connections.values().filter(|connection| is_unwanted(connection));
        for id in unwanted.map(|connection| connection.id).collect::<Vec<_>>() {
            self.remove(id);
        }
    }
}
