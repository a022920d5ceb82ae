//! A message and its answer: the ping-pongs of `bench relay`, and the calls of `bench rpc`.

use anyhow::{Result, ensure};

use super::pair::Pair;
use super::payload::Payload;
use crate::harness::Timing;

/// One way for the first process to get a reply to a request.
pub(crate) trait Exchange {
    fn call(&mut self, request: &mut Payload, reply: &mut Payload) -> Result<()>;

    /// The second process's part of `count` calls. It says false if a server's thread has that part instead.
    fn serve(&mut self, _count: usize, _request: &mut Payload, _reply: &mut Payload) -> Result<bool> {
        Ok(false)
    }
}

/// One way to send messages in both directions.
pub trait Duplex {
    /// Sends without waiting for an acknowledgement. The source is left alone until `take` or `flush` has returned.
    fn post(&mut self, source: &mut Payload) -> Result<()>;

    /// Returns when the next message is in `destination`.
    fn take(&mut self, destination: &mut Payload) -> Result<()>;

    /// Returns when the other side can have the last message without more work from this one.
    fn flush(&mut self) -> Result<()> {
        Ok(())
    }
}

impl Exchange for Box<dyn Duplex> {
    fn call(&mut self, request: &mut Payload, reply: &mut Payload) -> Result<()> {
        self.post(request)?;
        self.take(reply)
    }

    fn serve(&mut self, count: usize, request: &mut Payload, reply: &mut Payload) -> Result<bool> {
        for _ in 0..count {
            self.take(request)?;
            stamp_reply(request.bytes(), reply.bytes());
            self.post(reply)?;
        }
        self.flush().map(|()| true)
    }
}

/// Makes a reply start and end as its request does.
#[inline(always)]
pub(crate) fn stamp_reply(request: &[u8], reply: &mut [u8]) {
    let (last_word, end) = (&request[request.len() - 8..], reply.len() - 8);
    reply[..8].copy_from_slice(&request[..8]);
    reply[end..].copy_from_slice(last_word);
}

/// Times calls by each contender. Every reply must have its request's stamps. If the two are equally long, each round
/// ends with a call whose every byte is new and is checked, in both directions.
pub(crate) fn compare(
    pair: &Pair<'_>,
    [request, reply]: [&mut Payload; 2],
    contenders: &mut [&mut dyn Exchange],
) -> Result<Vec<Timing>> {
    let has_proof = request.len() == reply.len();
    pair.rounds(contenders.len(), |round, samples| {
        let contender = &mut *contenders[round.contender];
        if !pair.is_sender {
            if contender.serve(round.count, request, reply)? && has_proof {
                reply.fill(round.seed)?;
                contender.serve(1, request, reply)?;
                request.check(round.seed)?;
            }
            return Ok(());
        }
        samples.time_each(round.count, |number| {
            let stamp = round.seed << 32 | number as u64;
            request.stamp(stamp);
            contender.call(request, reply)?;
            ensure!(reply.has_stamp(stamp), "a reply had wrong bytes");
            Ok(())
        })?;
        if has_proof {
            request.fill(round.seed)?;
            contender.call(request, reply)?;
            reply.check(round.seed)?;
        }
        Ok(())
    })
}
