//! What is measured, and beside what. Both processes run each case, and the first prints its rows.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use spinlane::Device;

use super::floor::{BareNixl, BareRead, Ping};
use super::forms::{Channel, Control, Fetcher, Gets, Link, Pages, Tickets};
use super::{Case, Nixl, omni};
use crate::blocks::cuda;
use crate::harness::{ControlSocket, Partner, Report, Row, Timing, help_of, name_of, pin, ucx_devices};
use crate::relay::pair::{Carrier, Pair};
use crate::relay::payload::Payload;
use crate::relay::usage;

const CACHE_BYTES: usize = 16 << 20;
const PAGE_SIZES: [usize; 2] = [32 << 10, 4 << 10];
const SMALL_BYTES: usize = 64;
/// What a busy decode loop leaves between two messages.
const PAUSE: Duration = Duration::from_millis(10);
const PARKED_TIME: Duration = Duration::from_millis(500);

impl Nixl {
    pub(super) fn measure(&self) -> Result<()> {
        let cores = self.common.cores()?;
        let cases = self.cases.on(self.data.device)?;
        self.data.open()?;
        if let Some((_, control_socket)) = ControlSocket::to_parent()? {
            return self.run_cases(&control_socket, &cores, &cases, None);
        }
        let mut report = self.common.report()?;
        if !report.has_cores("nixl", 2, &cores)? {
            return Ok(());
        }
        self.data.describe(&mut report)?;
        report.note(format_args!(
            "NIXL between cores {} and {}, with UCX_TLS={} and UCX_NET_DEVICES={}, and the bytes checked",
            cores[0],
            cores[1],
            std::env::var("UCX_TLS").unwrap_or("all".into()).escape_debug(),
            ucx_devices().escape_debug()
        ))?;
        let partner = Partner::spawn("second")?;
        self.run_cases(&partner.control_socket, &cores, &cases, Some(&mut report))?;
        partner.finish()
    }

    /// The first process is the one that has the report.
    fn run_cases(
        &self,
        control_socket: &ControlSocket,
        cores: &[usize],
        cases: &[Case],
        mut report: Option<&mut Report>,
    ) -> Result<()> {
        let pair = Pair::new(control_socket, report.is_some(), cores, self.common.time)?;
        if let Device::Cuda(ordinal) = self.data.device {
            cuda::enter(ordinal)?;
        }
        pin(pair.core(0))?;
        for &case in cases {
            report.as_mut().map_or(Ok(()), |report| report.title(help_of(case)))?;
            let mut print =
                |row: Result<Row>| row.and_then(|row| report.as_mut().map_or(Ok(()), |report| report.row(&row)));
            match case {
                Case::Get => self.sizes.iter().try_for_each(|&len| print(get(&pair, self.data.device, len))),
                Case::Ticket => self.sizes.iter().try_for_each(|&len| print(self.ticket(&pair, len))),
                Case::Pages => PAGE_SIZES.iter().try_for_each(|&len| print(pages(&pair, self.data.device, len))),
                Case::Wake => print(wake(&pair)),
            }
            .with_context(|| format!("the case {} failed", name_of(case)))?;
        }
        Ok(())
    }

    fn ticket(&self, pair: &Pair<'_>, len: usize) -> Result<Row> {
        let mut payload = Payload::new(self.data.device, len)?;
        let tickets = Tickets::new(pair, self.data.device, &payload)?;
        let (path, bare) = (tickets.link.path.clone(), BareNixl::new(pair, self.data.device, &payload)?);
        let mut carriers: [Box<dyn Carrier>; 2] = [Box::new((Control::new(pair)?, bare)), Box::new(tickets)];
        let timings = pair.compare(&mut carriers, &mut payload, None)?;
        drop(carriers);
        let mut row = Row::new("ticket", len, timings[1]).floor(timings[0]);
        if let Some(python) = self.python.as_ref().filter(|_| (self.data.device, len) == (Device::Cpu, omni::BYTES))
            && pair.is_sender
        {
            let omni = omni::measure(python, pair)?;
            row = row.beside("sglang_omni", omni).with_in_json("speedup", omni.p50_ns / timings[1].p50_ns);
        } else if self.data.device != Device::Cpu {
            row = row.with_in_json("speedup", timings[0].p50_ns / timings[1].p50_ns);
        }
        Ok(row.with("path", pair.control_socket.swap::<_, String>(&path.name())?))
    }
}

fn get(pair: &Pair<'_>, device: Device, len: usize) -> Result<Row> {
    let mut payload = Payload::new(device, len)?;
    let (mut gets, mut bare) = (Gets::new(pair, device, &payload)?, BareRead::new(pair, device, &payload)?);
    let mut ping = Ping(BareNixl::new(pair, device, &payload)?);
    let timings = compare(pair, &mut [&mut gets, &mut bare, &mut ping], &mut payload)?;
    Ok(Row::new("get", len, timings[0])
        .floor(timings[1])
        .beside("notification_round_trip", timings[2])
        .with_in_json("ratio_to_both", timings[0].p50_ns / (timings[1].p50_ns + timings[2].p50_ns))
        .with("path", gets.link.path.name()))
}

fn pages(pair: &Pair<'_>, device: Device, page_bytes: usize) -> Result<Row> {
    let mut payload = Payload::new(device, CACHE_BYTES)?;
    let (mut pages, mut gets) = (Pages::new(pair, device, &payload, page_bytes)?, Gets::new(pair, device, &payload)?);
    let mut bare = BareRead::new(pair, device, &payload)?;
    let timings = compare(pair, &mut [&mut pages, &mut bare, &mut gets], &mut payload)?;
    Ok(Row::new("pages", CACHE_BYTES, timings[0])
        .floor(timings[1])
        .beside("contiguous_get", timings[2])
        .with("page_bytes", page_bytes)
        .with("share_of_contiguous_percent", 100.0 * timings[1].p50_ns.min(timings[2].p50_ns) / timings[0].p50_ns)
        .with("path", pages.link.path.name()))
}

fn wake(pair: &Pair<'_>) -> Result<Row> {
    let mut payload = Payload::new(Device::Cpu, SMALL_BYTES)?;
    let mut link = Link::new(pair, Device::Cpu, &payload)?;
    let cpu_percent = usage::cpu_percent_during(|| {
        ensure!(link.lane.wait(Some(PARKED_TIME))?.is_none(), "an idle lane had an event");
        Ok(())
    })?;
    let theirs: f64 = pair.control_socket.swap(&cpu_percent)?;
    let mut carriers: [Box<dyn Carrier>; 1] = [Box::new(Channel(link))];
    let parked = pair.compare(&mut carriers, &mut payload, Some(PAUSE))?[0];
    let awake = pair.compare(&mut carriers, &mut payload, None)?[0];
    Ok(Row::new("wake", SMALL_BYTES, parked).beside("awake", awake).with("parked_cpu_percent", cpu_percent.max(theirs)))
}

/// Times the first process fetching the second's payload, which is new in each round and is checked.
fn compare(pair: &Pair<'_>, fetchers: &mut [&mut dyn Fetcher], payload: &mut Payload) -> Result<Vec<Timing>> {
    pair.rounds(fetchers.len(), |round, samples| {
        let fetcher = &mut *fetchers[round.contender];
        if !pair.is_sender {
            payload.fill(round.seed)?;
            pair.control_socket.send(&())?;
            return (0..round.count).try_for_each(|_| fetcher.serve(payload));
        }
        pair.control_socket.recv::<()>()?;
        for number in 0..round.count {
            let time = fetcher.fetch(payload)?;
            // The first ones warm the caches that the last contender took over.
            if number >= round.count.div_ceil(8) {
                samples.push(time);
            }
        }
        if fetcher.moves_bytes() { payload.check(round.seed) } else { Ok(()) }
    })
}
