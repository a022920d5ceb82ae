//! Which of one link's requests asks next, and which have asked.

use arrayvec::ArrayVec;

use crate::ops::{OpQueue, QueueLinks};
use crate::relay::wire::lease_message::{PULL_TURNS, TURNS};

/// Each kind has a queue of its own, and the earlier kinds ask first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Urgency {
    /// A renewal or a release.
    Control,
    Pull,
    BackgroundPull,
}

/// A question that has no answer yet. Its operation is None if that has ended.
pub(super) type Asked = (Option<u16>, Urgency);

pub(super) struct LinkTurns {
    ready: [OpQueue; 3],
    /// By tag.
    asked: [Option<Asked>; TURNS],
    /// The pulls that read a parcel.
    pub(super) reading: ArrayVec<u16, PULL_TURNS>,
    /// How many of each kind have asked or are reading.
    under_way: [usize; 3],
    /// How many pulls may be, which is fewer after the owner has been busy.
    max_pulls: usize,
    /// The requests that wait for a change under their key.
    pub(super) waiting: OpQueue,
    /// The pulls that wait until this export has been mapped.
    pub(super) mapping: (OpQueue, u64),
    pub(super) answers: u64,
}

impl Default for LinkTurns {
    fn default() -> Self {
        Self {
            ready: Default::default(),
            asked: [None; TURNS],
            reading: ArrayVec::new(),
            under_way: [0; 3],
            max_pulls: PULL_TURNS,
            waiting: OpQueue::default(),
            mapping: Default::default(),
            answers: 0,
        }
    }
}

impl LinkTurns {
    pub(super) fn ready(&mut self, urgency: Urgency) -> &mut OpQueue {
        &mut self.ready[urgency as usize]
    }

    /// Gives the next request that may ask its tag. A link without a stream has one turn in all.
    #[inline]
    pub(super) fn next(&mut self, queues: &mut QueueLinks, has_stream: bool) -> Option<(u16, u8)> {
        let [controls, pulls, background_pulls] = self.under_way;
        let has_pull_turn = pulls + background_pulls < self.max_pulls;
        let (op, urgency) = match self.ready.map(OpQueue::front) {
            _ if !has_stream && self.under_way != [0; 3] => return None,
            [Some(op), ..] if controls < TURNS - PULL_TURNS => (op, Urgency::Control),
            [_, Some(op), _] if has_pull_turn => (op, Urgency::Pull),
            // Turns are kept for the pulls that are to overtake it.
            [_, None, Some(op)] if has_pull_turn && pulls == 0 && background_pulls < PULL_TURNS / 4 => {
                (op, Urgency::BackgroundPull)
            }
            _ => return None,
        };
        let tag = self.asked.iter().position(Option::is_none)?;
        queues.remove(self.ready(urgency), op);
        self.asked[tag] = Some((Some(op), urgency));
        self.under_way[urgency as usize] += 1;
        Some((op, tag as u8))
    }

    /// How many pulls have a turn, and one more if others wait for one.
    pub(super) fn moving_pulls(&self) -> usize {
        self.under_way[Urgency::Pull as usize]
            + self.under_way[Urgency::BackgroundPull as usize]
            + usize::from(!self.ready[Urgency::Pull as usize].is_empty())
    }

    /// The operation whose question has this tag, unless it has ended.
    pub(super) fn asker(&self, tag: u8) -> Option<u16> {
        self.asked.get(usize::from(tag))?.and_then(|(op, _)| op)
    }

    /// Frees the turn of a question that has been answered. None if there was no such question.
    pub(super) fn on_answer(&mut self, tag: u8) -> Option<Asked> {
        let asked @ (_, urgency) = self.asked.get_mut(usize::from(tag))?.take()?;
        self.under_way[urgency as usize] -= 1;
        self.answers += 1;
        Some(asked)
    }

    /// The operation that asked has ended. Its turn stays taken until the answer comes.
    pub(super) fn orphan(&mut self, tag: u8) {
        self.asked[usize::from(tag)].iter_mut().for_each(|(op, _)| *op = None);
    }

    /// Frees the turns of the questions whose operations have ended, and returns how many those were.
    pub(super) fn drop_orphans(&mut self) -> usize {
        (0..TURNS as u8)
            .filter(|&tag| matches!(self.asked[usize::from(tag)], Some((None, _))) && self.on_answer(tag).is_some())
            .count()
    }

    /// A pull that has just been answered keeps its turn, to read the parcel.
    pub(super) fn begin_read(&mut self, op: u16, urgency: Urgency) {
        self.reading.push(op);
        self.under_way[urgency as usize] += 1;
    }

    pub(super) fn end_read(&mut self, op: u16, urgency: Urgency) {
        self.reading.retain(|other| *other != op);
        self.under_way[urgency as usize] -= 1;
        self.on_resume();
    }

    /// The owner has no room for more rounds than those that are being read.
    pub(super) fn on_busy(&mut self) {
        self.max_pulls = self.reading.len();
    }

    pub(super) fn on_resume(&mut self) {
        self.max_pulls = (self.max_pulls + 1).min(PULL_TURNS);
    }
}
