//! A case of the channel, tickets or leases, in one direction.
//!
//! Every round has the same words whatever fails in it, so that the sides stay in step:
//!
//! | Side | Says | And then |
//! |---|---|---|
//! | sender | that its memory is filled | |
//! | reader | that it wants the bytes | starts its clock |
//! | sender | the ticket, if the form has one | serves the read |
//! | reader | its time, or why it has failed | |
//! | sender | whether its own operation has succeeded | |

use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use spinlane::{Blocks, Buffer, Completion, ErrorKind, Event, KvCache, Offer, Operation, Path, Ticket};

use super::cases::{Case, Form, Halt, Outcome, Timing};
use super::link::{Link, PAYLOAD};
use super::memory::{LARGE_BYTES, OFFERED_IDS, READERS_IDS, as_cache};
use super::side::Side;

pub(super) struct Transfers<'a> {
    pub(super) side: &'a mut Side,
    pub(super) link: &'a mut Link,
    pub(super) on_gpu: bool,
    pub(super) case: Case,
}

impl Transfers<'_> {
    pub(super) fn run(&mut self, sends: bool, first_round: usize) -> Result<Outcome> {
        let cache = self.register(sends).map_err(Halt::failed);
        let theirs: Outcome<()> =
            self.link.swap(&mut self.side.lane, &cache.as_ref().map(drop).map_err(Halt::clone))?;
        let cache = match cache.and_then(|cache| theirs.map(|()| cache).map_err(Halt::at_other_side)) {
            Ok(cache) => cache,
            Err(halt) => return Ok(Err(halt)),
        };
        let mut timings = Vec::new();
        for round in first_round..first_round + self.case.rounds() {
            match if sends { self.send_round(round, cache.as_ref())? } else { self.read_round(round, cache.as_ref())? }
            {
                Ok(timing) => timings.push(timing),
                halted => return Ok(halted),
            }
        }
        timings.into_iter().min_by_key(|timing| timing.time).map(Ok).context("a case has no rounds")
    }

    fn view(&self, len: usize) -> Result<Buffer> {
        // SAFETY: the side's memory outlives its lane, and a round ends its operation before the next makes a view.
        unsafe { self.side.memory(self.on_gpu).view(self.case.is_shareable, 0, len) }
    }

    /// Returns the cache, if the case is a lease.
    fn register(&mut self, sends: bool) -> Result<Option<KvCache>> {
        let (whole, lane) = (self.view(LARGE_BYTES)?, &mut self.side.lane);
        if self.case.path == Path::Nixl {
            // SAFETY: the side's memory outlives its lane.
            unsafe { lane.register_memory(self.link.endpoint, whole.as_ptr(), whole.len(), whole.device()) }?;
        }
        let is_direct = sends && self.case.path == Path::Direct;
        // SAFETY: as above, and a round fills and checks the memory only while it has no operation.
        (self.case.form == Form::Lease).then(|| unsafe { as_cache(lane, &whole, is_direct) }).transpose()
    }

    fn send_round(&mut self, round: usize, cache: Option<&KvCache>) -> Result<Outcome> {
        let mut source = self.view(self.case.len)?;
        let filled = self.side.payloads.fill(&mut source, round);
        self.link.say(&mut self.side.lane, &())?;
        self.link.hear::<()>(&mut self.side.lane)?;
        let started = filled.and_then(|()| self.start(round, source, cache));
        if self.case.form == Form::Ticket {
            let ticket = started.as_ref().ok().and_then(|(_, ticket)| ticket.as_ref());
            self.link.say(&mut self.side.lane, &ticket.map(Ticket::as_bytes))?;
        }
        let read: Outcome = self.link.hear(&mut self.side.lane)?;
        let sent = started.and_then(|(operation, _)| self.finish(round, operation, read.is_ok())).map_err(Halt::failed);
        self.link.say(&mut self.side.lane, &sent)?;
        Ok(verdict(read.map_err(Halt::at_other_side), sent))
    }

    fn start(&mut self, round: usize, source: Buffer, cache: Option<&KvCache>) -> Result<(Operation, Option<Ticket>)> {
        let (token, endpoint, options) = (round as u64, self.link.endpoint, self.side.options());
        let lane = &mut self.side.lane;
        if let Some(cache) = cache {
            let offer = Offer::new(cache, &OFFERED_IDS).once(true);
            return Ok((lane.offer(token, endpoint, &round.to_le_bytes(), &offer, &options)?, None));
        }
        let options = options.path(match self.case.path {
            Path::Nixl => Path::InPlace,
            Path::NixlStaged => Path::HostSlot,
            path => path,
        });
        let started = match self.case.form {
            Form::Ticket => lane.put(token, endpoint, source, &options).map(|(put, ticket)| (put, Some(ticket))),
            _ => lane.send(token, self.link.peer, source, PAYLOAD, &options).map(|send| (send, None)),
        };
        Ok(started.map_err(|refused| refused.error)?)
    }

    /// Waits for the sender's operation, and ends it first if it has not been read.
    fn finish(&mut self, round: usize, operation: Operation, was_read: bool) -> Result<()> {
        if !was_read {
            self.side.lane.cancel(operation)?;
        }
        loop {
            // The operation has a timeout.
            if let Some(Event::Completed(done)) = self.side.lane.wait(None)?
                && done.token == round as u64
            {
                let is_our_doing = |error: &spinlane::Error| error.kind() == ErrorKind::Cancelled;
                return done.error().filter(|error| !is_our_doing(error)).map_or(Ok(()), |error| Err(error.into()));
            }
        }
    }

    fn read_round(&mut self, round: usize, cache: Option<&KvCache>) -> Result<Outcome> {
        let mut destination = self.view(self.case.len)?;
        self.link.hear::<()>(&mut self.side.lane)?;
        let start = Instant::now();
        self.link.say(&mut self.side.lane, &())?;
        let ticket = if self.case.form == Form::Ticket { self.link.hear(&mut self.side.lane)? } else { None };
        let done = self.read(round, &mut destination, cache, ticket);
        let time = start.elapsed();
        let read = done.and_then(|done| {
            if cache.is_some() {
                self.side.lane.release_lease_blocking(self.link.peer, &round.to_le_bytes(), &self.side.options())?;
            }
            let path = check_completion(&done, self.case)?;
            self.side.payloads.check(&destination, round, cache.is_some()).map(|()| Timing { path, time })
        });
        let read = read.map_err(Halt::failed);
        let sent =
            self.link.say(&mut self.side.lane, &read).and_then(|()| self.link.hear::<Outcome<()>>(&mut self.side.lane));
        match (sent, read) {
            // What broke the link is in the read's error.
            (Err(error), Err(Halt::Failed(reason))) => bail!("{error:#}. Before that, a read failed: {reason}"),
            (sent, read) => Ok(verdict(read, sent?.map_err(Halt::at_other_side))),
        }
    }

    fn read(
        &mut self,
        round: usize,
        destination: &mut Buffer,
        cache: Option<&KvCache>,
        ticket: Option<Vec<u8>>,
    ) -> Result<Completion> {
        let (peer, options) = (self.link.peer, self.side.options().path(self.case.path));
        let lane = &mut self.side.lane;
        Ok(match (self.case.form, cache) {
            (_, Some(cache)) => {
                let positions: [u32; READERS_IDS.len()] = std::array::from_fn(|position| position as u32);
                lane.pull_blocking(peer, &round.to_le_bytes(), cache, &Blocks::new(&positions, &READERS_IDS), &options)?
            }
            (Form::Ticket, _) => {
                let ticket = Ticket::from_bytes(&ticket.context("no ticket came")?)?;
                lane.get_blocking(self.link.endpoint, &ticket, destination, &options)?
            }
            _ => lane.recv_blocking(peer, destination, &options)?,
        })
    }
}

/// Returns the path that it took.
pub(super) fn check_completion(done: &Completion, case: Case) -> Result<String> {
    let path = done.path.map_or("no path".into(), |path| path.to_string());
    ensure!(done.path == Some(case.path), "it took {path}");
    ensure!(done.len == case.len, "{} bytes arrived, and not {}", done.len, case.len);
    Ok(path)
}

/// Either side's failure may be the cause of the other's, so both are told.
fn verdict(read: Outcome, sent: Outcome<()>) -> Outcome {
    match (read, sent) {
        (Err(Halt::Failed(read)), Err(Halt::Failed(sent))) => Err(Halt::Failed(format!("{read}; {sent}"))),
        (read, sent) => sent.and(read),
    }
}
