//! The relay's share of the control thread: it listens, connects, and watches for deaths.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use rustix::io::Errno;

use super::connection::ShmConnection;
use super::control::{Dial, EndpointControl, ToControl};
use crate::error::{Error, ErrorKind, Result};
use crate::net::Acceptor;
use crate::ops::Endpoint;
use crate::relay::limits::SILENCE_NS;
use crate::relay::to_endpoint::{DialPurpose, ToEndpoint};
use crate::relay::transport::nixl::same_host::no_owner_here;
use crate::relay::wire::address::Address;
use crate::sys::poll::{Interest, Poller};
use crate::sys::socket::{Socket, UnixListener};
use crate::sys::{NEVER, now_ns};
use crate::threads::Reaper;

const REDIAL_NS: u64 = 5_000_000;
const HOUSEKEEPING_NS: u64 = 250_000_000;
const HANDSHAKE_TIMEOUT_NS: u64 = 30_000_000_000;
/// Connections past an endpoint's limit that are kept long enough to be told so.
const SPARE_CONNECTIONS: usize = 64;
/// Marks a listener's key in the poller. The rest is its endpoint; other keys are connections.
const LISTENER: u64 = 1 << 63;

pub(crate) struct ShmConnector {
    poller: Arc<Poller>,
    reaper: Reaper,
    endpoints: HashMap<Endpoint, Box<EndpointControl>>,
    connections: HashMap<u64, ShmConnection>,
    last_connection: u64,
    /// Connections in their handshake, with its deadline.
    handshakes: HashMap<u64, u64>,
    /// Connections to make once somebody listens.
    redials: Vec<(Endpoint, Dial)>,
    /// Dials at `auto://` whose Unix socket a thread is finding.
    searches: Vec<(Endpoint, Dial)>,
    /// Connections that we have made, in order, each with the time by which the other side should have answered.
    greeted: VecDeque<(u64, u64)>,
    /// Kept between rounds of housekeeping, so that steady state allocates on no thread.
    watched: Vec<u64>,
    redial_at_ns: u64,
    housekeeping_at_ns: u64,
}

impl ShmConnector {
    pub(crate) fn new(poller: Arc<Poller>, reaper: Reaper) -> Self {
        Self {
            poller,
            reaper,
            endpoints: HashMap::new(),
            connections: HashMap::new(),
            last_connection: 0,
            handshakes: HashMap::new(),
            redials: Vec::new(),
            searches: Vec::new(),
            greeted: VecDeque::new(),
            watched: Vec::with_capacity(64),
            redial_at_ns: NEVER,
            housekeeping_at_ns: NEVER,
        }
    }

    /// Gives an endpoint's listener its key in the poller.
    pub(crate) fn acceptor(listener: UnixListener, endpoint: Endpoint) -> Acceptor<UnixListener> {
        Acceptor::new(listener, LISTENER | endpoint.to_raw())
    }

    pub(crate) fn on_message(&mut self, message: ToControl) {
        match message {
            ToControl::Open(control) => drop(self.endpoints.insert(control.core.endpoint, control)),
            ToControl::Close(endpoint, _done) => {
                self.forget_dials(|dialer, _| dialer == endpoint);
                self.remove_where(|connection| connection.endpoint == endpoint);
                if let Some(control) = self.endpoints.remove(&endpoint) {
                    self.poller.remove(control.acceptor.listener());
                }
            }
            ToControl::Dial(endpoint, dial) => self.dial(endpoint, dial),
            ToControl::Found(endpoint, purpose, socket) => self.on_found(endpoint, purpose, socket),
            ToControl::StopDialing(endpoint, purpose) => {
                self.forget_dials(|dialer, dial| (dialer, dial.purpose) == (endpoint, purpose));
                self.remove_where(|connection| {
                    connection.endpoint == endpoint && connection.dial.is_some_and(|dial| dial.purpose == purpose)
                });
            }
            ToControl::Disconnect { connection } => drop(self.remove(connection)),
            ToControl::WantRegion { connection, id } => self.drive(connection, |connection, _| connection.want(id)),
        }
    }

    /// Handles a key of the poller other than 0.
    pub(crate) fn on_ready(&mut self, key: u64) {
        match Endpoint::from_raw(key & !LISTENER).filter(|_| key & LISTENER != 0) {
            Some(endpoint) => self.accept(endpoint),
            None => self.drive(key, |connection, control| connection.read(control).and_then(|()| connection.flush())),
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
            self.do_housekeeping(now_ns);
        }
        let silent_at_ns = self.report_silences(now_ns);
        let resume_at_ns = self.endpoints.values_mut().map(|control| control.acceptor.watch(&self.poller));
        resume_at_ns.fold(self.redial_at_ns.min(self.housekeeping_at_ns).min(silent_at_ns), u64::min)
    }

    /// Says when the next may be due.
    fn report_silences(&mut self, now_ns: u64) -> u64 {
        while let Some(&(id, silent_at_ns)) = self.greeted.front() {
            if silent_at_ns > now_ns {
                return silent_at_ns;
            }
            self.greeted.pop_front();
            // The answer may have come while this thread was mapping another peer's memory.
            self.on_ready(id);
            if let Some(connection) = self.connections.get_mut(&id).filter(|connection| connection.awaits_hello())
                && let Some((dial, control)) = connection.dial.zip(self.endpoints.get(&connection.endpoint))
            {
                connection.was_silent = true;
                control.core.post(ToEndpoint::Silent(dial.purpose));
            }
        }
        NEVER
    }

    fn do_housekeeping(&mut self, now_ns: u64) {
        let watched = self.connections.values().filter(|connection| connection.needs_housekeeping());
        self.watched.extend(watched.map(|connection| connection.id));
        while let Some(id) = self.watched.pop() {
            let is_late = self.handshakes.get(&id).is_some_and(|&deadline_ns| deadline_ns <= now_ns);
            self.drive(id, |connection, _| match is_late {
                true => Err(Error::fixed(ErrorKind::Unreachable, "the peer has not finished its handshake in 30 s")),
                false => connection.report_freed_regions(),
            });
        }
    }

    fn plan_housekeeping(&mut self) {
        self.housekeeping_at_ns = self.housekeeping_at_ns.min(now_ns() + HOUSEKEEPING_NS);
    }

    fn accept(&mut self, endpoint: Endpoint) {
        let Some(control) = self.endpoints.get_mut(&endpoint) else { return };
        let Some(socket) = control.acceptor.accept(&self.poller) else { return };
        // Another user is turned away at once, so that it cannot use up the endpoint's room.
        let admitted = control.check_user(&socket);
        let is_crowded = control.claimants.len() >= control.max_peers + SPARE_CONNECTIONS;
        let id = self.add(endpoint, socket, None);
        self.drive(id, |_, control| {
            admitted.and_then(|()| if is_crowded { control.check_room(control.claimants.len()) } else { Ok(()) })
        });
    }

    fn dial(&mut self, endpoint: Endpoint, dial: Dial) {
        let Some(control) = self.endpoints.get(&endpoint) else { return };
        if let Err(error) = control.check_room(control.claimants.len() + 1) {
            return control.core.post(ToEndpoint::DialFailed(dial.purpose, error));
        }
        if dial.address.is_on_network() {
            return match control.find_socket(dial) {
                Ok(()) => self.searches.push((endpoint, dial)),
                Err(error) => self.on_dial_failed(endpoint, dial, error),
            };
        }
        match Socket::connect(&dial.address.location()) {
            Ok(socket) => {
                let id = self.add(endpoint, socket, Some(dial));
                // An owner that was found has just answered over TCP, so if it is slow here, it is only busy.
                if !dial.is_found {
                    self.greeted.push_back((id, now_ns() + SILENCE_NS));
                }
                self.drive(id, |connection, control| match connection.greet(control) {
                    // It may have refused us already, and said why.
                    Err(error) if error.kind() == ErrorKind::PeerGone => connection.read(control).and(Err(error)),
                    greeted => greeted,
                });
            }
            Err(Errno::AGAIN) => self.redial(endpoint, dial),
            Err(Errno::CONNREFUSED | Errno::NOENT) => self.on_dial_failed(endpoint, dial, ErrorKind::PeerGone.into()),
            Err(cause) => self.on_dial_failed(endpoint, dial, Error::system("connect", cause)),
        }
    }

    fn on_found(&mut self, endpoint: Endpoint, purpose: DialPurpose, socket: Result<Address>) {
        let search = self.searches.iter().position(|&(dialer, dial)| (dialer, dial.purpose) == (endpoint, purpose));
        let Some((_, dial)) = search.map(|index| self.searches.swap_remove(index)) else { return };
        match socket {
            Ok(address) => self.dial(endpoint, Dial { address, purpose, is_found: true }),
            Err(error) => self.on_dial_failed(endpoint, dial, error),
        }
    }

    /// Forgets dials that have no connection yet.
    fn forget_dials(&mut self, is_unwanted: impl Fn(Endpoint, Dial) -> bool) {
        self.redials.retain(|&(endpoint, dial)| !is_unwanted(endpoint, dial));
        self.searches.retain(|&(endpoint, dial)| !is_unwanted(endpoint, dial));
    }

    fn redial(&mut self, endpoint: Endpoint, dial: Dial) {
        self.redials.push((endpoint, dial));
        self.redial_at_ns = self.redial_at_ns.min(now_ns() + REDIAL_NS);
    }

    fn on_dial_failed(&mut self, endpoint: Endpoint, dial: Dial, error: Error) {
        let Dial { address, purpose, is_found } = dial;
        let kind = error.kind();
        let message = match purpose {
            // Only an endpoint without NIXL searches. The first release refused its connects and gets at once,
            // and programs fall back on that error.
            DialPurpose::Connect { .. } | DialPurpose::Get { .. } if address.is_on_network() => {
                ToEndpoint::DialFailed(purpose, no_owner_here(address, &error))
            }
            _ if !purpose.redials_after(kind) => {
                ToEndpoint::DialFailed(purpose, Error::new(kind, format!("{address}: {error}")))
            }
            _ if is_found => ToEndpoint::DialAgain(purpose, error),
            _ => return self.redial(endpoint, dial),
        };
        self.endpoints.get(&endpoint).inspect(|control| control.core.post(message));
    }

    fn add(&mut self, endpoint: Endpoint, socket: Socket, dial: Option<Dial>) -> u64 {
        self.last_connection += 1;
        let id = self.last_connection;
        let watched = self.poller.add(&socket, id, Interest::IN);
        let claimant = self.endpoints.get_mut(&endpoint).map_or(0, |control| control.next_claimant());
        self.connections.insert(id, ShmConnection::new(id, endpoint, socket, dial, claimant));
        self.handshakes.insert(id, now_ns() + HANDSHAKE_TIMEOUT_NS);
        self.drive(id, |_, _| watched);
        id
    }

    /// Takes one step on a connection, and ends the connection if the step fails.
    fn drive(&mut self, id: u64, step: impl FnOnce(&mut ShmConnection, &EndpointControl) -> Result<()>) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        let Some(control) = self.endpoints.get(&connection.endpoint) else { return };
        let had_backlog = connection.has_backlog();
        let result = step(connection, control).and_then(|()| match connection.has_backlog() {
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
        let Some(control) = self.endpoints.get(&connection.endpoint) else { return };
        let reason = error.kind();
        let is_routine = matches!(reason, ErrorKind::PeerGone | ErrorKind::Stale);
        if !is_routine {
            tracing::warn!(%error, "a connection ends");
        }
        if let Some(link) =
            connection.arrival.upgrade().and_then(|arrival| arrival.take_back(reason, control.profile.slots))
        {
            return self.reaper.free(link);
        }
        if connection.is_linked() {
            return control.core.post(ToEndpoint::Lost { connection: id, reason });
        }
        if !is_routine {
            connection.refuse(reason);
        }
        match connection.dial {
            Some(dial) => self.on_dial_failed(connection.endpoint, dial, error),
            None if is_routine => {}
            None => control.core.post(ToEndpoint::Refused(reason)),
        }
    }

    fn remove(&mut self, id: u64) -> Option<ShmConnection> {
        let connection = self.connections.remove(&id)?;
        self.handshakes.remove(&id);
        self.poller.remove(&connection.socket);
        let control = self.endpoints.get_mut(&connection.endpoint)?;
        control.claimants.remove(&connection.claimant);
        if !connection.is_linked() && control.live_claimants.contains(connection.claimant) {
            control.core.post(ToEndpoint::NeverLinked { claimant: connection.claimant });
        }
        Some(connection)
    }

    fn remove_where(&mut self, is_unwanted: impl Fn(&ShmConnection) -> bool) {
        let unwanted = self.connections.values().filter(|connection| is_unwanted(connection));
        for id in unwanted.map(|connection| connection.id).collect::<Vec<_>>() {
            self.remove(id);
        }
    }
}
