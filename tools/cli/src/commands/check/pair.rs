//! Two sides that have met, and the loop in which both go through the cases.

use anyhow::Result;

use super::cases::{Case, Form, Group, Halt, Outcome, Transport};
use super::link::Link;
use super::profile::Profile;
use super::relay::Transfers;
use super::report::{Report, Row};
use super::rpc;
use super::side::{NO_NETWORK, Side};

/// No case has more rounds than this, in both directions together.
const ROUNDS_PER_CASE: usize = 64;

pub(super) struct Pair {
    side: Side,
    other: Profile,
    /// The one by which they met.
    link: Link,
    /// If that is over shared memory, one over NIXL.
    second_link: Option<Outcome<Link>>,
    /// Numbers the rounds, so that each has its own bytes.
    next_round: usize,
}

impl Pair {
    pub(super) fn new(side: Side, other: Profile, link: Link, second_link: Option<Outcome<Link>>) -> Self {
        Self { side, other, link, second_link, next_round: 0 }
    }

    /// It fails only if it cannot go on. A case that fails is a row of the report.
    pub(super) fn run(mut self, groups: &[Group], report: &mut Report) -> Result<()> {
        report.findings("The other side", &self.other.findings)?;
        report.heading(&self.side.profile, &self.other)?;
        for group in groups {
            if let Err(halt) = self.admit(group) {
                report.group_halted(group, &halt)?;
                continue;
            }
            for &case in group.cases {
                report.begin(group, case)?;
                let row = self.run_case(group, case)?;
                report.row(group, case, &row)?;
            }
        }
        // Whoever left first could fail the other's last call.
        let _ = self.link.resume().swap(&mut self.side.lane, &());
        Ok(())
    }

    /// Both sides come to the same answer.
    fn admit(&self, group: &Group) -> Outcome<()> {
        let (address, skip) = (&self.side.settings.address, |reason: &str| Err(Halt::Skipped(reason.into())));
        match (group.transport, &self.second_link) {
            _ if group.on_gpu && self.side.profile.gpu.or(self.other.gpu).is_none() => skip("neither side has a GPU"),
            (Transport::Shm, _) if address.shm_place().is_none() => {
                skip("the sides meet on the network; `spinlane check` alone checks one host")
            }
            (Transport::Tcp | Transport::Rdma, _) if address.host().is_none() => skip(NO_NETWORK),
            (Transport::Nixl, Some(Err(halt))) => Err(halt.clone()),
            _ => Ok(()),
        }
    }

    fn run_case(&mut self, group: &Group, case: Case) -> Result<Row> {
        let Self { side, other, .. } = self;
        let first_round = self.next_round;
        self.next_round += ROUNDS_PER_CASE;
        let link = match &mut self.second_link {
            Some(Ok(link)) if group.transport == Transport::Nixl => link.resume(),
            _ => self.link.resume(),
        };
        if case.form == Form::Rpc {
            let caller = if side.settings.is_listener { &*other } else { &side.profile };
            if group.on_gpu && caller.gpu.is_none() {
                return Ok(Row::RoundTrip(Err(Halt::Skipped(
                    "the side that connects makes the calls, and has no GPU".into(),
                ))));
            }
            return rpc::run(side, link, group, case, first_round).map(Row::RoundTrip);
        }
        let sends_first = side.settings.is_listener;
        let mut in_direction = |sends: bool, first_round| {
            let (sender, reader) = if sends { (&side.profile, &*other) } else { (&*other, &side.profile) };
            match case.gpu_obstacle(sender, reader).filter(|_| group.on_gpu) {
                Some(obstacle) => Ok(Err(Halt::Skipped(obstacle))),
                None => Transfers { side, link, on_gpu: group.on_gpu, case }.run(sends, first_round),
            }
        };
        let first = in_direction(sends_first, first_round)?;
        let second = in_direction(!sends_first, first_round + ROUNDS_PER_CASE / 2)?;
        let (sending, receiving) = if sends_first { (first, second) } else { (second, first) };
        Ok(Row::BothWays { sending, receiving })
    }
}
