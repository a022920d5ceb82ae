//! A network on which notifications and one-sided reads move only when the simulator moves them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ffi::{CStr, CString};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::random::Choices;
use crate::error::{ErrorKind, Result};
use crate::relay::transport::nixl::network::Network;
use crate::sys::nixl::{MemorySite, PreparedRead};

#[derive(Clone, Default)]
pub(super) struct SharedSwitch(Arc<Mutex<Switch>>);

/// All that is on its way between the agents.
#[derive(Default)]
pub(super) struct Switch {
    ports: BTreeMap<CString, SwitchPort>,
    pub(super) in_flight: VecDeque<Notification>,
    reads: BTreeMap<u32, OneSidedRead>,
    last_read: u32,
    /// Whether sending to an agent that is gone fails, as after a reset, or seems to work.
    pub(super) reports_resets: bool,
}

/// One live agent.
#[derive(Default)]
struct SwitchPort {
    /// Each registration's start and end.
    registered: Vec<(usize, usize)>,
    loaded: BTreeSet<CString>,
    arrived: Vec<Vec<u8>>,
}

pub(super) struct Notification {
    from: CString,
    to: CString,
    pub(super) bytes: Vec<u8>,
}

struct OneSidedRead {
    reader: CString,
    owner: CString,
    runs: Vec<[usize; 3]>,
    /// What is still to be copied, last run first. It is empty unless the read is in flight.
    left: Vec<[usize; 3]>,
    has_failed: bool,
}

impl SharedSwitch {
    pub(super) fn lock(&self) -> MutexGuard<'_, Switch> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn add_agent(&self, name: CString) -> Box<dyn Network> {
        self.lock().ports.insert(name.clone(), SwitchPort::default());
        Box::new(SimulatedAgent { name, switch: self.clone() })
    }
}

impl Switch {
    /// Delivers the notification at `position`, unless it would overtake a handshake: NIXL sends
    /// nothing before its connection stands.
    pub(super) fn deliver(&mut self, position: usize) {
        let is_unnumbered = |other: &Notification| other.bytes.get(8..16) == Some(&[0; 8]);
        let position = self.in_flight.iter().take(position).position(is_unnumbered).unwrap_or(position);
        if let Some(Notification { to, bytes, .. }) = self.in_flight.remove(position) {
            self.ports.get_mut(&to).into_iter().for_each(|port| port.arrived.push(bytes.clone()));
        }
    }

    /// A process that is killed has not sent all that it had queued.
    pub(super) fn lose_last_notifications(&mut self, from: &CStr, count: usize) {
        for _ in 0..count {
            self.in_flight.iter().rposition(|other| *other.from == *from).and_then(|last| self.in_flight.remove(last));
        }
    }

    /// Copies some more of one read, whether or not either lane is polled. Says whether there was one.
    pub(super) fn advance_read(&mut self, choices: &mut Choices) -> bool {
        let in_flight = self.reads.iter().filter(|(_, read)| !read.left.is_empty()).map(|(&id, _)| id);
        let Some(read) = choices.pick_any(in_flight).and_then(|id| self.reads.get_mut(&id)) else { return false };
        let Some([from, to, len]) = read.left.pop() else { return false };
        if !self.ports.get(&read.owner).is_some_and(|owner| owner.covers(from, len)) {
            (read.left, read.has_failed) = (Vec::new(), true);
            return true;
        }
        let part = if choices.one_in(3) { 1 + choices.below(len) } else { len };
        // SAFETY: both ends are registered with agents that are alive, so both are mapped.
        unsafe { std::ptr::copy(from as *const u8, to as *mut u8, part) };
        read.left.extend((part < len).then_some([from + part, to + part, len - part]));
        true
    }
}

impl SwitchPort {
    fn covers(&self, address: usize, len: usize) -> bool {
        self.registered.iter().any(|&(start, end)| (start..end).contains(&address) && len <= end - address)
    }
}

struct SimulatedAgent {
    name: CString,
    switch: SharedSwitch,
}

impl SimulatedAgent {
    fn with_port<T>(&self, work: impl FnOnce(&mut SwitchPort) -> T) -> T {
        work(self.switch.lock().ports.get_mut(&self.name).expect("an agent has its port until it drops"))
    }
}

impl Network for SimulatedAgent {
    unsafe fn register(&mut self, address: usize, len: usize, _: MemorySite) -> Result<()> {
        self.with_port(|port| port.registered.push((address, address + len)));
        Ok(())
    }

    unsafe fn unregister(&mut self, address: usize, _: MemorySite) -> Result<()> {
        self.with_port(|port| port.registered.retain(|&(start, _)| start != address));
        Ok(())
    }

    fn metadata(&mut self) -> Result<Vec<u8>> {
        Ok(self.name.as_bytes().into())
    }

    fn load(&mut self, remote: &CStr, metadata: &[u8]) -> Result<bool> {
        let name = CString::new(metadata).map_err(|_| ErrorKind::Unreachable)?;
        self.with_port(|port| port.loaded.insert(name.clone()));
        Ok(*name == *remote)
    }

    fn forget(&mut self, remote: &CStr) {
        self.with_port(|port| port.loaded.remove(remote));
    }

    fn notify(&mut self, remote: &CStr, bytes: &[u8]) -> Result<(), ErrorKind> {
        let (is_loaded, mut switch) = (self.with_port(|port| port.loaded.contains(remote)), self.switch.lock());
        if !is_loaded || (switch.reports_resets && !switch.ports.contains_key(remote)) {
            return Err(ErrorKind::PeerGone);
        }
        switch.in_flight.push_back(Notification { from: self.name.clone(), to: remote.into(), bytes: bytes.into() });
        Ok(())
    }

    fn take_notifications(&mut self, each: &mut dyn FnMut(&[u8])) {
        self.with_port(|port| std::mem::take(&mut port.arrived)).iter().for_each(|bytes| each(bytes));
    }

    fn prepare_read(
        &mut self,
        remote: &CStr,
        _: MemorySite,
        _: MemorySite,
        runs: &[[usize; 3]],
    ) -> Result<PreparedRead, ErrorKind> {
        let (is_loaded, is_registered) = self
            .with_port(|port| (port.loaded.contains(remote), runs.iter().all(|&[_, to, len]| port.covers(to, len))));
        assert!(is_registered, "a read goes to memory that is not registered");
        if !is_loaded {
            return Err(ErrorKind::Protocol);
        }
        let (mut switch, reader, owner) = (self.switch.lock(), self.name.clone(), remote.into());
        switch.last_read += 1;
        let id = switch.last_read;
        switch.reads.insert(id, OneSidedRead { reader, owner, runs: runs.into(), left: Vec::new(), has_failed: false });
        Ok(PreparedRead(id))
    }

    unsafe fn post(&mut self, request: &PreparedRead) -> Result<bool, ErrorKind> {
        let mut switch = self.switch.lock();
        let read = switch.reads.get_mut(&request.0).expect("a request is posted before it is released");
        assert!(read.left.is_empty(), "a request is posted while it is in flight");
        read.left = read.runs.iter().rev().copied().collect();
        Ok(false)
    }

    fn is_done(&mut self, request: &PreparedRead) -> Result<bool, ErrorKind> {
        let read = &self.switch.lock().reads[&request.0];
        if read.has_failed { Err(ErrorKind::PeerGone) } else { Ok(read.left.is_empty()) }
    }

    fn release(&mut self, request: PreparedRead) {
        let read = self.switch.lock().reads.remove(&request.0);
        assert!(read.is_some_and(|read| read.left.is_empty()), "a request is released twice, or in flight");
    }
}

impl Drop for SimulatedAgent {
    fn drop(&mut self) {
        let mut switch = self.switch.lock();
        switch.ports.remove(&self.name);
        switch.reads.retain(|_, read| read.reader != self.name);
    }
}
