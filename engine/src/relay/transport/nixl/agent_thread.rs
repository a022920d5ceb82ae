//! An agent on a thread of its own, for a backend whose calls may wait for a peer.
//!
//! The lane queues its calls and collects what came of them. If one never returns, all peers over NIXL
//! fall silent and are dropped, while the lane goes on with its deadlines and its other work.

#![expect(unsafe_code, reason = "NIXL reads and writes the memory that it is given")]

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam::channel::{Receiver, Sender, bounded, unbounded};

use super::network::Network;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::cpu::CpuMask;
use crate::sys::nixl::{Agent, MemorySite, PreparedRead};

/// How long a registration waits for the calls before it.
const TURN_TIMEOUT: Duration = Duration::from_secs(5);

type QueuedCall = Box<dyn FnOnce(&mut AgentRunner) + Send>;

enum AgentReport {
    Notification(Vec<u8>),
    /// The connection that the load with this number made or kept has failed.
    Lost {
        load: u64,
    },
    ReadOver {
        read: u32,
        status: Result<(), ErrorKind>,
    },
    Polled,
}

/// The lane's end.
pub(super) struct AgentThread {
    /// None only while the thread is being stopped.
    running: Option<(Sender<QueuedCall>, JoinHandle<()>)>,
    reports: Receiver<AgentReport>,
    /// As it was after the last registration.
    metadata: Vec<u8>,
    /// The peers that are not known to be lost, each with the number of its last load.
    loads: HashMap<CString, u64>,
    last_load: u64,
    /// Whether each request's last post is over.
    reads: HashMap<u32, Result<bool, ErrorKind>>,
    last_read: u32,
    notifications: Vec<Vec<u8>>,
    /// The thread polls only when asked, and so is as busy or as idle as the lane.
    is_poll_queued: bool,
    /// A registration has not had its turn, and the thread has not been heard from since.
    is_stuck: bool,
}

/// The thread's end.
struct AgentRunner {
    agent: Agent,
    requests: HashMap<u32, (CString, PreparedRead)>,
    in_flight: Vec<u32>,
    reports: Sender<AgentReport>,
}

impl AgentThread {
    pub(super) fn start(mut agent: Agent, cores: &CpuMask) -> Result<Self> {
        let (metadata, (calls, queued), (reporter, reports)) = (agent.metadata()?, unbounded(), unbounded());
        let mut runner = AgentRunner { agent, requests: HashMap::new(), in_flight: Vec::new(), reports: reporter };
        let run = move || queued.into_iter().for_each(|call: QueuedCall| call(&mut runner));
        Ok(Self {
            running: Some((calls, cores.spawn("spinlane-agent", run)?)),
            reports,
            metadata,
            loads: HashMap::new(),
            last_load: 0,
            reads: HashMap::new(),
            last_read: 0,
            notifications: Vec::new(),
            is_poll_queued: false,
            is_stuck: false,
        })
    }

    fn queue(&self, call: impl FnOnce(&mut AgentRunner) + Send + 'static) {
        // If the thread has panicked, its peers fall silent.
        drop(self.running.as_ref().map(|(calls, _)| calls.send(Box::new(call))));
    }

    /// Waits for its turn, and then for the change.
    fn change_registrations(&mut self, change: impl FnOnce(&mut Agent) -> Result<()> + Send + 'static) -> Result<()> {
        let stuck = || Error::fixed(ErrorKind::Unavailable, "NIXL's backend is stuck in a call that waits for a peer");
        if self.is_stuck {
            return Err(stuck());
        }
        let ((announce_turn, turn), (reply, answer)) = (bounded(0), bounded(1));
        self.queue(move |runner| {
            // This fails if the caller has given up, and may have freed the memory.
            if announce_turn.send(()).is_ok() {
                drop(reply.send(change(&mut runner.agent).map(|()| runner.agent.metadata())));
            }
        });
        self.is_stuck = turn.recv_timeout(TURN_TIMEOUT).is_err();
        drop(turn);
        let changed =
            if self.is_stuck { Err(stuck()) } else { answer.recv().unwrap_or(Err(ErrorKind::Poisoned.into())) };
        // The change has been made, so this must not fail. A peer then finds new memory unreadable.
        if let Ok(metadata) = changed?.map_err(Error::logged) {
            self.metadata = metadata;
        }
        Ok(())
    }

    /// Takes in the reports, and asks for more.
    fn collect(&mut self) {
        for report in self.reports.try_iter() {
            match report {
                AgentReport::Notification(bytes) => self.notifications.push(bytes),
                AgentReport::Lost { load } => self.loads.retain(|_, last| *last != load),
                AgentReport::ReadOver { read, status } => {
                    self.reads.entry(read).and_modify(|is_over| *is_over = status.map(|()| true));
                }
                AgentReport::Polled => (self.is_poll_queued, self.is_stuck) = (false, false),
            }
        }
        if !std::mem::replace(&mut self.is_poll_queued, true) {
            self.queue(AgentRunner::poll);
        }
    }
}

impl Network for AgentThread {
    fn can_probe(&self) -> bool {
        false
    }

    unsafe fn register(&mut self, address: usize, len: usize, place: MemorySite) -> Result<()> {
        // SAFETY: the caller vouches for the memory, and dropping this end waits for the agent's drop.
        self.change_registrations(move |agent| unsafe { agent.register(address, len, place) })
    }

    unsafe fn unregister(&mut self, address: usize, place: MemorySite) -> Result<()> {
        // SAFETY: the caller vouches for the reads.
        self.change_registrations(move |agent| unsafe { agent.unregister(address, place) })
    }

    fn metadata(&mut self) -> Result<Vec<u8>> {
        Ok(self.metadata.clone())
    }

    /// A failure shows later, as that of a notification.
    fn load(&mut self, remote: &CStr, metadata: &[u8]) -> Result<bool> {
        self.last_load += 1;
        self.loads.insert(remote.into(), self.last_load);
        let (load, remote, metadata) = (self.last_load, remote.to_owned(), metadata.to_vec());
        self.queue(move |runner| runner.load(load, &remote, &metadata));
        Ok(true)
    }

    fn forget(&mut self, remote: &CStr) {
        self.loads.remove(remote);
        let remote = remote.to_owned();
        self.queue(move |runner| runner.agent.forget(&remote));
    }

    fn notify(&mut self, remote: &CStr, bytes: &[u8]) -> Result<(), ErrorKind> {
        let (load, remote, bytes) =
            (*self.loads.get(remote).ok_or(ErrorKind::PeerGone)?, remote.to_owned(), bytes.to_vec());
        self.queue(move |runner| {
            if runner.agent.notify(&remote, &bytes).is_err() {
                runner.report(AgentReport::Lost { load });
            }
        });
        Ok(())
    }

    fn take_notifications(&mut self, each: &mut dyn FnMut(&[u8])) {
        self.collect();
        self.notifications.drain(..).for_each(|bytes| each(&bytes));
    }

    /// A failure shows later, as that of the read.
    fn prepare_read(
        &mut self,
        remote: &CStr,
        from: MemorySite,
        to: MemorySite,
        runs: &[[usize; 3]],
    ) -> Result<PreparedRead, ErrorKind> {
        while self.reads.contains_key(&self.last_read) {
            self.last_read = self.last_read.wrapping_add(1);
        }
        let (read, remote, runs) = (self.last_read, remote.to_owned(), runs.to_vec());
        self.reads.insert(read, Ok(true));
        self.queue(move |runner| {
            if let Ok(request) = runner.agent.prepare_read(&remote, from, to, &runs) {
                runner.requests.insert(read, (remote, request));
            }
        });
        Ok(PreparedRead(read))
    }

    unsafe fn post(&mut self, &PreparedRead(read): &PreparedRead) -> Result<bool, ErrorKind> {
        self.reads.insert(read, Ok(false));
        self.queue(move |runner| {
            let request = runner.requests.get(&read).ok_or(ErrorKind::PeerGone);
            // SAFETY: the caller vouches for the destination until it hears that the read is over.
            match request.and_then(|(_, request)| unsafe { runner.agent.post(request) }) {
                Ok(_) => runner.in_flight.push(read),
                Err(reason) => runner.report(AgentReport::ReadOver { read, status: Err(reason) }),
            }
        });
        Ok(false)
    }

    fn is_done(&mut self, request: &PreparedRead) -> Result<bool, ErrorKind> {
        self.collect();
        self.reads[&request.0]
    }

    fn release(&mut self, PreparedRead(read): PreparedRead) {
        self.reads.remove(&read);
        self.queue(move |runner| {
            runner.requests.remove(&read).into_iter().for_each(|(_, request)| runner.agent.release(request))
        });
    }
}

impl Drop for AgentThread {
    /// This waits even for a call that is stuck, since NIXL may touch registered memory until it is gone.
    fn drop(&mut self) {
        if let Some((calls, thread)) = self.running.take() {
            drop(calls);
            // A panic there has been reported already.
            let _ = thread.join();
        }
    }
}

impl AgentRunner {
    fn report(&self, report: AgentReport) {
        drop(self.reports.send(report));
    }

    fn load(&mut self, load: u64, remote: &CStr, metadata: &[u8]) {
        if Network::load(&mut self.agent, remote, metadata).map_err(Error::logged) != Ok(true) {
            // NIXL has dropped the peer. Its reads would fail and might go on, so they are never over.
            self.in_flight.retain(|read| self.requests.get(read).is_some_and(|(other, _)| **other != *remote));
            self.report(AgentReport::Lost { load });
        }
    }

    fn poll(&mut self) {
        let Self { agent, requests, in_flight, reports } = self;
        agent.take_notifications(|bytes| drop(reports.send(AgentReport::Notification(bytes.into()))));
        in_flight.retain(|&read| {
            let Some(is_over) = requests.get(&read).map(|(_, request)| agent.is_done(request)) else { return false };
            if is_over != Ok(false) {
                drop(reports.send(AgentReport::ReadOver { read, status: is_over.map(drop) }));
            }
            is_over == Ok(false)
        });
        self.report(AgentReport::Polled);
    }
}
