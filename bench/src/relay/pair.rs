//! The two processes of a run. Both execute the same cases in step: the first sends and times, and
//! the second receives and checks.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use spinlane::Engine;
use spinlane_ring::segment::{Access, HUGE_PAGE_BYTES, Segment};

use super::payload::Payload;
use crate::harness::{ControlSocket, Samples, Timing, alternate};

/// One way to get a payload from the first process to the second.
pub(crate) trait Carrier {
    /// Returns when the receiver is known to have all of it.
    fn send(&mut self, source: &mut Payload) -> Result<()>;

    /// Returns when all of it is in `destination`.
    fn recv(&mut self, destination: &mut Payload) -> Result<()>;
}

/// What the sender tells the receiver before a round.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub(crate) struct Round {
    pub(crate) contender: usize,
    /// How many messages are timed.
    pub(crate) count: usize,
    /// No two rounds of a case have the same.
    pub(crate) seed: u64,
}

impl Round {
    /// After the timed messages comes one whose every byte is new, and is checked.
    pub(crate) fn send_proof(self, carrier: &mut dyn Carrier, payload: &mut Payload) -> Result<()> {
        payload.fill(self.seed)?;
        carrier.send(payload)
    }

    #[inline(always)]
    pub(crate) fn send(self, number: usize, carrier: &mut dyn Carrier, payload: &mut Payload) -> Result<()> {
        payload.stamp(self.seed << 32 | number as u64);
        carrier.send(payload)
    }

    /// Takes in the whole round, even after wrong bytes, so that the sender is not left waiting.
    pub(crate) fn receive(self, carrier: &mut dyn Carrier, payload: &mut Payload) -> Result<()> {
        let mut wrong = 0;
        for number in 0..self.count {
            carrier.recv(payload)?;
            wrong += usize::from(!payload.has_stamp(self.seed << 32 | number as u64));
        }
        carrier.recv(payload)?;
        ensure!(wrong == 0, "{wrong} of {} messages arrived with wrong bytes", self.count);
        payload.check(self.seed)
    }
}

/// One process's view of the run.
pub struct Pair<'a> {
    /// To the other process.
    pub control_socket: &'a ControlSocket,
    /// Whether this is the first.
    pub is_sender: bool,
    pub(crate) engine: Engine,
    pub(crate) cores: &'a [usize],
    pub(crate) time: Duration,
}

impl<'a> Pair<'a> {
    /// Call it before pinning, since it makes the engine.
    pub(crate) fn new(
        control_socket: &'a ControlSocket,
        is_sender: bool,
        cores: &'a [usize],
        time: Duration,
    ) -> Result<Self> {
        Ok(Self { control_socket, is_sender, engine: Engine::new()?, cores, time })
    }

    /// The core for this process's thread number `thread`.
    pub(crate) fn core(&self, thread: usize) -> usize {
        self.cores[2 * thread + usize::from(!self.is_sender)]
    }

    /// Zeroed memory that both processes can write, made as the relay's pools are.
    pub(crate) fn share(&self, len: usize) -> Result<Segment> {
        let len = len.next_multiple_of(HUGE_PAGE_BYTES);
        if self.is_sender {
            let (segment, fd) = Segment::create("bench", len, Access::ReadWrite)?;
            segment.populate()?;
            self.control_socket.send_fd(fd.as_fd())?;
            return Ok(segment);
        }
        let segment = Segment::join(self.control_socket.recv_fd()?.as_fd(), len, Access::ReadWrite)?;
        segment.prefault();
        Ok(segment)
    }

    /// Times a message and its acknowledgement by each carrier, back to back or after a `pause` each.
    pub(crate) fn compare(
        &self,
        carriers: &mut [Box<dyn Carrier>],
        payload: &mut Payload,
        pause: Option<Duration>,
    ) -> Result<Vec<Timing>> {
        self.rounds(carriers.len(), |round, samples| {
            let carrier = &mut *carriers[round.contender];
            match pause {
                _ if !self.is_sender => return round.receive(carrier, payload),
                None => samples.time_each(round.count, |number| round.send(number, carrier, payload))?,
                Some(pause) => {
                    for number in 0..round.count {
                        let start = spin_for(pause);
                        round.send(number, carrier, payload)?;
                        samples.push(start.elapsed());
                    }
                }
            }
            round.send_proof(carrier, payload)
        })
    }

    /// Has both processes `play` the same alternating rounds, and gives both the sender's timings.
    pub(crate) fn rounds(
        &self,
        contenders: usize,
        mut play: impl FnMut(Round, &mut Samples) -> Result<()>,
    ) -> Result<Vec<Timing>> {
        if !self.is_sender {
            while let Some(round) = self.control_socket.recv::<Option<Round>>()? {
                self.control_socket.send(&())?;
                let result = play(round, &mut Samples::default());
                self.control_socket.send(&result.as_ref().map_err(|error| format!("{error:#}")))?;
                result?;
            }
            return self.control_socket.recv();
        }
        let mut seed = 0;
        let timings = alternate(self.time, contenders, |contender, count, samples| {
            seed += 1;
            let round = Round { contender, count, seed };
            self.control_socket.swap::<_, ()>(&Some(round))?;
            play(round, samples)?;
            self.control_socket.recv::<Result<(), String>>()?.map_err(|error| anyhow!("the receiver failed: {error}"))
        })?;
        self.control_socket.send(&None::<Round>)?;
        self.control_socket.send(&timings)?;
        Ok(timings)
    }
}

/// Unlike a sleep, it leaves this core awake. Returns when it ended.
fn spin_for(pause: Duration) -> Instant {
    let end = Instant::now() + pause;
    std::iter::repeat_with(Instant::now).find(|&now| now >= end).unwrap_or(end)
}
