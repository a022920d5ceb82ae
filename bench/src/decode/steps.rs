//! A decode step's small call and small put, and the second process's part in them.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use spinlane::rpc::{Call, Client, ClientConfig, Server, ServerConfig};
use spinlane::{Device, Idle, Ticket};

use super::load::{LoadedLink, SMALL};
use crate::harness::{Report, Row, Samples};
use crate::relay::slot::Slot;
use crate::relay::{Pair, Payload};
use crate::rpc::{OP_HANDLED, SERVICE, answer};

const CALL_BYTES: usize = 64;
const PUT_BYTES: usize = 4096;
/// Loaded and unloaded rounds alternate this often.
const ROUNDS: u32 = 8;
/// The heading that ends the second process's work. Others have a ticket's number and length.
const END: u64 = u64::MAX;

/// Shared memory in which tickets cross.
pub(super) fn ticket_mailbox(pair: &Pair<'_>) -> Result<Slot> {
    Slot::new(pair, Ticket::MAX_BYTES)
}

/// The first process's part.
pub(super) struct DecodeSteps {
    /// First, since it uses the payloads.
    loaded: LoadedLink,
    client: Client,
    /// Without one, a step has no put.
    mailbox: Option<Slot>,
    count: u64,
    request: Payload,
    reply: Payload,
    tensor: Payload,
}

impl DecodeSteps {
    pub(super) fn new(pair: &Pair<'_>, mut loaded: LoadedLink, mailbox: Option<Slot>) -> Result<Self> {
        let config = ClientConfig::new(pair.control_socket.recv::<String>()?, SERVICE).max_request_bytes(CALL_BYTES);
        let client = loaded.link.lane.rpc_open(&config)?;
        loaded.link.lane.rpc_connect_blocking(client, &loaded.link.options)?;
        let [request, reply, tensor] = [CALL_BYTES, CALL_BYTES, PUT_BYTES].map(|len| Payload::new(Device::Cpu, len));
        Ok(Self { loaded, client, mailbox, count: 0, request: request?, reply: reply?, tensor: tensor? })
    }

    /// Ends [`get_puts`].
    pub(super) fn finish(self) -> LoadedLink {
        self.mailbox.iter().for_each(|mailbox| mailbox.written().set(END));
        self.loaded
    }

    fn step(&mut self, [calls, puts]: &mut [Samples; 2]) -> Result<()> {
        self.count += 1;
        self.request.stamp(self.count);
        self.tensor.stamp(self.count);
        // SAFETY: each operation is waited for, and after an error the lane is dropped first.
        let (reply, tensor) = unsafe { (self.reply.lend(0, CALL_BYTES), self.tensor.lend(0, PUT_BYTES)) };
        let (start, link) = (Instant::now(), &mut self.loaded.link);
        link.lane.rpc_call(
            SMALL,
            self.client,
            Call::new(OP_HANDLED).part(&*self.request.bytes()),
            reply,
            &link.options,
        )?;
        self.loaded.complete()?;
        calls.push(start.elapsed());
        ensure!(self.reply.has_stamp(self.count), "a reply had wrong bytes");

        let Some(mailbox) = &self.mailbox else { return Ok(()) };
        let (start, link) = (Instant::now(), &mut self.loaded.link);
        let ticket = link.lane.put(SMALL, link.endpoint, tensor, &link.options)?.1;
        let bytes = ticket.as_bytes();
        // SAFETY: any ticket fits, and the last one has been read since its put has completed.
        unsafe { mailbox.data(Ticket::MAX_BYTES).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        mailbox.written().set(self.count << 16 | bytes.len() as u64);
        self.loaded.complete()?;
        puts.push(start.elapsed());
        Ok(())
    }

    /// Prints the call's row, and the put's if there is one. `load` turns the bulk traffic on or off, and returns
    /// the bytes that it has moved.
    pub(super) fn measure(
        &mut self,
        report: &mut Report,
        name: &str,
        time: Duration,
        mut load: impl FnMut(&mut LoadedLink, bool) -> Result<u64>,
    ) -> Result<()> {
        let (mut samples, mut loaded_time, mut bytes) = (<[[Samples; 2]; 2]>::default(), Duration::ZERO, 0);
        // The first two rounds only warm up.
        for round in 0..2 * (ROUNDS + 1) {
            let (is_loaded, start) = (round % 2 == 1, Instant::now());
            let bytes_before = load(&mut self.loaded, is_loaded)?;
            // However long the load took to start, a round has a step.
            self.step(&mut samples[usize::from(is_loaded)])?;
            while start.elapsed() < time.max(Duration::from_millis(8)) / 2 {
                self.step(&mut samples[usize::from(is_loaded)])?;
            }
            let bytes_after = load(&mut self.loaded, false)?;
            match round {
                1 => samples = Default::default(),
                _ if is_loaded => {
                    (loaded_time, bytes) = (loaded_time + start.elapsed(), bytes + bytes_after - bytes_before)
                }
                _ => {}
            }
        }
        let [unloaded, loaded] = samples;
        for ((what, len), (mut loaded, mut unloaded)) in [("call", CALL_BYTES), ("put", PUT_BYTES)]
            .into_iter()
            .zip(loaded.into_iter().zip(unloaded))
            .take(1 + usize::from(self.mailbox.is_some()))
        {
            let (tail_ns, unloaded_tail_ns) = (loaded.per_mille_ns(999)?, unloaded.per_mille_ns(999)?);
            let unloaded = unloaded.timing()?;
            let row = Row::new(format!("{what}-{name}"), len, loaded.timing()?).beside("unloaded", unloaded);
            let row = row.with("p999_ns", tail_ns as u64).with("unloaded_p999_ns", unloaded_tail_ns as u64);
            let row = row.with("p999_ratio", tail_ns / unloaded_tail_ns);
            let row = row.with_in_json("p999_over_unloaded_p99", tail_ns / unloaded.p99_ns);
            report.row(&row.with("bulk_gb_per_s", bytes as f64 / loaded_time.as_nanos() as f64))?;
        }
        Ok(())
    }
}

/// Starts the second process's server on `core`, and tells the first process where it is.
pub(super) fn serve_calls(pair: &Pair<'_>, core: usize) -> Result<Server> {
    let config = ServerConfig::new(format!("o1shm://bench-{}-{core}", std::process::id()), SERVICE);
    let server = pair.engine.rpc_server(&config.workers_on([core]).idle(Idle::Spin))?;
    server.start(answer)?;
    pair.control_socket.send(&server.urls()[0])?;
    Ok(server)
}

/// Gets each put of the first process, and meanwhile serves its pulls.
pub(super) fn get_puts(loaded: LoadedLink, mailbox: &Slot) -> Result<LoadedLink> {
    let mut tensor = Payload::new(Device::Cpu, PUT_BYTES)?;
    // After the tensor, so that an error drops the lane first.
    let mut loaded = loaded;
    for count in 1..END >> 16 {
        let heading = loop {
            match mailbox.written().0.load(Ordering::Acquire) {
                END => return Ok(loaded),
                heading if heading >> 16 == count => break heading,
                _ => drop(loaded.poll()?),
            }
        };
        let len = usize::from(heading as u16).min(Ticket::MAX_BYTES);
        // SAFETY: the first process leaves the mailbox alone until the get has ended, and that is waited for.
        let (ticket, room) = unsafe { (std::slice::from_raw_parts(mailbox.data(len), len), tensor.lend(0, PUT_BYTES)) };
        loaded.link.lane.get(SMALL, loaded.link.endpoint, &Ticket::from_bytes(ticket)?, room, &loaded.link.options)?;
        loaded.complete()?;
        ensure!(tensor.has_stamp(count), "a put arrived with wrong bytes");
    }
    Ok(loaded)
}
