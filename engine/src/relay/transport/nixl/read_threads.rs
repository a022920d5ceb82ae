//! Threads that make an endpoint's large reads, each with an agent of its own.
//!
//! NIXL's own pool (`num_threads`) reports a read as failed while other threads may still write their parts of it,
//! so a destination could never be given back. With an agent for each thread, a read has one connection, and is
//! over when that agent says so. These agents only read: notifications, small reads and all that peers know of
//! the endpoint stay with the lane's agent.

#![expect(unsafe_code, reason = "NIXL reads and writes the memory that it is given")]

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam::channel::{Receiver, RecvTimeoutError, Sender, bounded};

use super::network::{MAX_RUNS, Network};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::cpu::CpuMask;
use crate::sys::nixl::{Agent, MemorySite, PreparedRead};
use crate::sys::now_ns;

/// A link has no more reads in flight than this.
pub(super) const MAX_THREADS: usize = 16;
/// One thread makes one read, so a pull must be several.
const MAX_READ_BYTES: usize = 1 << 20;
/// The lane's agent makes a smaller read at once, so it waits for no thread and behind no large read.
const MIN_READ_BYTES: usize = 256 << 10;
/// The lane's agent also makes the reads beyond this many.
const MAX_JOBS: usize = 256;
/// A request's number has this bit if it is that of a job.
const JOB_BIT: u32 = 1 << 31;
/// A thread stays awake this long for the next read.
const SPIN_NS: u64 = 50_000;
/// After this long without a read's end, its peer has probably stopped, and the thread naps between looks.
const STALL_NS: u64 = 100_000_000;
const STALL_NAP: Duration = Duration::from_millis(1);
/// An agent closes its broken connections only when it is polled.
const IDLE_NAP: Duration = Duration::from_secs(1);

/// One version of a peer's metadata. A thread loads it when it first needs it.
struct RemoteAgent {
    name: CString,
    metadata: Vec<u8>,
    /// Later versions have higher numbers.
    version: u64,
}

/// A read, which goes to a thread and comes back with its result.
struct Job {
    index: usize,
    remote: Arc<RemoteAgent>,
    from: MemorySite,
    to: MemorySite,
    runs: Vec<[usize; 3]>,
    status: Result<(), ErrorKind>,
}

enum JobSlot {
    /// It keeps the room for the next job's runs.
    Free(Vec<[usize; 3]>),
    /// It has been prepared, or is over.
    Here(Job),
    AtThread(usize),
}

enum ToReadThread {
    Read(Job),
    Call(Box<dyn FnOnce(&mut Reader) + Send>),
}

struct ReadThread {
    commands: Sender<ToReadThread>,
    handle: JoinHandle<()>,
    jobs: usize,
}

/// The lane's end.
pub(super) struct ReadThreads {
    agent: Agent,
    threads: Vec<ReadThread>,
    finished: Receiver<Job>,
    slots: Vec<JobSlot>,
    free_slots: Vec<usize>,
    remotes: HashMap<CString, Arc<RemoteAgent>>,
    last_version: u64,
}

impl ReadThreads {
    /// `agent` is the lane's, and each of `readers` gets a thread.
    pub(super) fn start(agent: Agent, readers: Vec<Agent>, cores: &CpuMask) -> Result<Self> {
        let (reporter, finished) = bounded(MAX_JOBS);
        let mut started = Self {
            agent,
            threads: Vec::new(),
            finished,
            slots: (0..MAX_JOBS).map(|_| JobSlot::Free(Vec::with_capacity(MAX_RUNS))).collect(),
            free_slots: (0..MAX_JOBS).collect(),
            remotes: HashMap::new(),
            last_version: 0,
        };
        for agent in readers {
            // A job never waits for room, unless very many calls are queued too.
            let (commands, queued) = bounded(2 * MAX_JOBS);
            let reader = Reader {
                agent,
                versions: HashMap::new(),
                waiting: Vec::with_capacity(MAX_JOBS),
                in_flight: Vec::with_capacity(MAX_JOBS),
                finished: reporter.clone(),
            };
            let handle = cores.spawn("spinlane-read", move || reader.run(&queued))?;
            started.threads.push(ReadThread { commands, handle, jobs: 0 });
        }
        Ok(started)
    }

    /// Has every thread make this call, and waits for them all. The first error is returned.
    fn on_all_threads(&self, call: impl Fn(&mut Agent) -> Result<()> + Copy + Send + 'static) -> Result<()> {
        let (reply, answers) = bounded(self.threads.len());
        for thread in &self.threads {
            let reply = reply.clone();
            thread.queue(move |reader| drop(reply.send(call(&mut reader.agent))));
        }
        drop(reply);
        let answers: Vec<_> = answers.into_iter().collect();
        if answers.len() < self.threads.len() { Err(ErrorKind::Poisoned.into()) } else { answers.into_iter().collect() }
    }
}

impl ReadThread {
    fn queue(&self, call: impl FnOnce(&mut Reader) + Send + 'static) {
        // A panic there has been reported already.
        drop(self.commands.send(ToReadThread::Call(Box::new(call))));
    }
}

fn job_index(request: &PreparedRead) -> Option<usize> {
    (request.0 & JOB_BIT != 0).then_some((request.0 & !JOB_BIT) as usize)
}

impl Network for ReadThreads {
    fn max_read_bytes(&self) -> usize {
        MAX_READ_BYTES
    }

    fn check_can_connect(&self) -> Result<()> {
        self.agent.check_can_connect()
    }

    unsafe fn register(&mut self, address: usize, len: usize, place: MemorySite) -> Result<()> {
        // SAFETY: the caller vouches for the memory, and dropping this end waits for every agent's drop.
        unsafe {
            self.agent.register(address, len, place)?;
            let registered = self.on_all_threads(move |agent| agent.register(address, len, place));
            // Nothing has been read into it yet.
            registered.inspect_err(|_| _ = self.unregister(address, place).map_err(Error::logged))
        }
    }

    unsafe fn unregister(&mut self, address: usize, place: MemorySite) -> Result<()> {
        // SAFETY: the caller vouches for the reads.
        unsafe {
            let on_threads = self.on_all_threads(move |agent| agent.unregister(address, place));
            self.agent.unregister(address, place).and(on_threads)
        }
    }

    fn metadata(&mut self) -> Result<Vec<u8>> {
        self.agent.metadata()
    }

    fn load(&mut self, remote: &CStr, metadata: &[u8]) -> Result<bool> {
        let is_named = Network::load(&mut self.agent, remote, metadata)?;
        if is_named {
            self.last_version += 1;
            let loaded = RemoteAgent { name: remote.into(), metadata: metadata.into(), version: self.last_version };
            self.remotes.insert(remote.into(), Arc::new(loaded));
        }
        Ok(is_named)
    }

    fn forget(&mut self, remote: &CStr) {
        self.agent.forget(remote);
        self.remotes.remove(remote);
        for thread in &self.threads {
            let remote = remote.to_owned();
            thread.queue(move |reader| reader.forget(&remote));
        }
    }

    fn notify(&mut self, remote: &CStr, bytes: &[u8]) -> Result<(), ErrorKind> {
        self.agent.notify(remote, bytes)
    }

    fn take_notifications(&mut self, each: &mut dyn FnMut(&[u8])) {
        self.agent.take_notifications(each);
    }

    /// The failure of a job shows later, as that of its read.
    fn prepare_read(
        &mut self,
        remote: &CStr,
        from: MemorySite,
        to: MemorySite,
        runs: &[[usize; 3]],
    ) -> Result<PreparedRead, ErrorKind> {
        if runs.iter().map(|[.., len]| len).sum::<usize>() >= MIN_READ_BYTES
            && let Some(remote) = self.remotes.get(remote)
            && let Some(index) = self.free_slots.pop()
            && let JobSlot::Free(room) = &mut self.slots[index]
        {
            room.clear();
            room.extend_from_slice(runs);
            let job = Job { index, remote: remote.clone(), from, to, runs: std::mem::take(room), status: Ok(()) };
            self.slots[index] = JobSlot::Here(job);
            return Ok(PreparedRead(JOB_BIT | index as u32));
        }
        self.agent.prepare_read(remote, from, to, runs)
    }

    unsafe fn post(&mut self, request: &PreparedRead) -> Result<bool, ErrorKind> {
        // SAFETY: the caller vouches for the destination.
        let Some(index) = job_index(request) else { return unsafe { self.agent.post(request) } };
        let (number, thread) =
            self.threads.iter_mut().enumerate().min_by_key(|(_, thread)| thread.jobs).expect("there is a thread");
        let JobSlot::Here(job) = std::mem::replace(&mut self.slots[index], JobSlot::AtThread(number)) else {
            unreachable!("a request is posted only while it is not in flight");
        };
        thread.commands.send(ToReadThread::Read(job)).map_err(|_| ErrorKind::Poisoned)?;
        thread.jobs += 1;
        Ok(false)
    }

    fn is_done(&mut self, request: &PreparedRead) -> Result<bool, ErrorKind> {
        let Some(index) = job_index(request) else { return self.agent.is_done(request) };
        for job in self.finished.try_iter() {
            let slot = &mut self.slots[job.index];
            if let JobSlot::AtThread(number) = std::mem::replace(slot, JobSlot::Here(job)) {
                self.threads[number].jobs -= 1;
            }
        }
        if let JobSlot::Here(job) = &self.slots[index] { job.status.map(|()| true) } else { Ok(false) }
    }

    fn release(&mut self, request: PreparedRead) {
        let Some(index) = job_index(&request) else { return self.agent.release(request) };
        if let JobSlot::Here(job) = &mut self.slots[index] {
            self.slots[index] = JobSlot::Free(std::mem::take(&mut job.runs));
            self.free_slots.push(index);
        }
    }
}

impl Drop for ReadThreads {
    /// Each thread destroys its agent, which ends its reads.
    fn drop(&mut self) {
        let handles: Vec<_> = self.threads.drain(..).map(|thread| thread.handle).collect();
        // A panic there has been reported already.
        handles.into_iter().for_each(|handle| drop(handle.join()));
    }
}

/// What a thread's agent has made of a peer.
#[derive(Clone, Copy)]
struct LoadedVersion {
    version: u64,
    /// Its connection has failed. Only a later version, which a new link brings, is worth another.
    is_lost: bool,
}

/// A thread's end.
struct Reader {
    agent: Agent,
    versions: HashMap<CString, LoadedVersion>,
    /// Jobs that have not been posted yet, oldest first.
    waiting: Vec<Job>,
    in_flight: Vec<(Job, PreparedRead)>,
    finished: Sender<Job>,
}

impl Reader {
    fn run(mut self, commands: &Receiver<ToReadThread>) {
        let mut worked_at_ns = 0;
        loop {
            let quiet_ns = now_ns() - worked_at_ns;
            let nap = match self.in_flight.is_empty() && self.waiting.is_empty() {
                true => (quiet_ns > SPIN_NS).then_some(IDLE_NAP),
                false => (quiet_ns > STALL_NS).then_some(STALL_NAP),
            };
            let command = match nap {
                Some(nap) => commands.recv_timeout(nap),
                None => commands.try_recv().map_err(|error| match error.is_empty() {
                    true => RecvTimeoutError::Timeout,
                    false => RecvTimeoutError::Disconnected,
                }),
            };
            match command {
                Ok(ToReadThread::Read(job)) => self.waiting.push(job),
                Ok(ToReadThread::Call(call)) => call(&mut self),
                Err(RecvTimeoutError::Timeout) if nap == Some(IDLE_NAP) => self.agent.take_notifications(|_| {}),
                // The thread that serves these reads may need this core.
                Err(RecvTimeoutError::Timeout) => std::thread::yield_now(),
                Err(RecvTimeoutError::Disconnected) => return,
            }
            if self.post_waiting() | self.report_finished() {
                worked_at_ns = now_ns();
            }
        }
    }

    /// Says whether it has posted or failed a job.
    fn post_waiting(&mut self) -> bool {
        let Some(position) = self.waiting.iter().position(|job| self.may_post(&job.remote)) else { return false };
        let job = self.waiting.remove(position);
        match self.post(&job) {
            Ok(request) => self.in_flight.push((job, request)),
            Err(reason) => self.report(job, Err(reason)),
        }
        true
    }

    /// A load that fails drops the peer, whose reads would then fail and might go on. So it waits for them.
    fn may_post(&self, remote: &RemoteAgent) -> bool {
        self.versions.get(&remote.name).is_none_or(|loaded| loaded.version >= remote.version)
            || self.in_flight.iter().all(|(job, _)| job.remote.name != remote.name)
    }

    fn post(&mut self, job: &Job) -> Result<PreparedRead, ErrorKind> {
        self.load(&job.remote)?;
        let request = self.agent.prepare_read(&job.remote.name, job.from, job.to, &job.runs).map_err(|reason| {
            // The runs have been checked, so NIXL has dropped the peer.
            if reason == ErrorKind::System { reason } else { ErrorKind::PeerGone }
        })?;
        // SAFETY: the lane's caller vouches for the destination until it hears that the read is over.
        match unsafe { self.agent.post(&request) } {
            Ok(_) => Ok(request),
            Err(reason) => {
                self.agent.release(request);
                Err(reason)
            }
        }
    }

    /// Makes sure that the agent has this version of a peer, or a later one.
    fn load(&mut self, remote: &RemoteAgent) -> Result<(), ErrorKind> {
        match self.versions.get(&remote.name) {
            Some(loaded) if loaded.version >= remote.version => {
                return if loaded.is_lost { Err(ErrorKind::PeerGone) } else { Ok(()) };
            }
            Some(LoadedVersion { is_lost: false, .. }) => {}
            _ => {
                self.forget(&remote.name);
                self.agent.check_can_connect().map_err(|error| error.kind())?;
            }
        }
        let is_lost = self.agent.load(&remote.metadata).map_err(Error::logged).is_err();
        self.versions.insert(remote.name.clone(), LoadedVersion { version: remote.version, is_lost });
        if is_lost { Err(ErrorKind::PeerGone) } else { Ok(()) }
    }

    /// No read from that peer is in flight.
    fn forget(&mut self, remote: &CStr) {
        if self.versions.remove(remote).is_some() {
            self.agent.forget(remote);
        }
    }

    /// Says whether a read was over.
    fn report_finished(&mut self) -> bool {
        let (mut position, before) = (0, self.in_flight.len());
        while let Some((_, request)) = self.in_flight.get(position) {
            match self.agent.is_done(request) {
                Ok(false) => position += 1,
                status => {
                    let (job, request) = self.in_flight.remove(position);
                    self.agent.release(request);
                    self.report(job, status.map(drop));
                }
            }
        }
        self.in_flight.len() < before
    }

    fn report(&mut self, job: Job, status: Result<(), ErrorKind>) {
        if let (Err(ErrorKind::PeerGone), Some(loaded)) = (status, self.versions.get_mut(&job.remote.name)) {
            loaded.is_lost = true;
        }
        // There is room for every job, and the lane's end outlives this thread.
        drop(self.finished.send(Job { status, ..job }));
    }
}
