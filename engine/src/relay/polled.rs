//! Which of an endpoint's live links its passes poll.
//!
//! Among many links, one that has been idle for a while becomes dormant. It then costs nothing, in a pass or before
//! a sleep, until its peer [reports](super::wire::activity) news or an operation needs it.

/// A link that has had no work for this long may become dormant.
const DORMANT_AFTER_NS: u64 = 1_000_000;

#[derive(Clone, Copy, Default)]
enum PollState {
    /// It is not live.
    #[default]
    None,
    /// It has this position in the list, and was last known to have work then.
    Polled {
        position: usize,
        active_ns: u64,
    },
    Dormant,
}

#[derive(Default)]
pub(crate) struct PolledLinks {
    list: Vec<u16>,
    by_link: Vec<PollState>,
    dormant_count: usize,
    /// The time of the last pass among many links.
    pub(crate) now_ns: u64,
}

impl PolledLinks {
    pub(crate) fn make_room(&mut self, links: usize) {
        self.by_link.resize(links, PollState::None);
        self.list.reserve(links);
    }

    #[inline]
    pub(crate) fn as_slice(&self) -> &[u16] {
        &self.list
    }

    #[inline]
    pub(crate) fn has_dormant(&self) -> bool {
        self.dormant_count > 0
    }

    pub(crate) fn is_dormant(&self, link: u16) -> bool {
        matches!(self.by_link.get(usize::from(link)), Some(PollState::Dormant))
    }

    /// Polls a link that is new or dormant.
    pub(crate) fn add(&mut self, link: u16) {
        self.remove(link);
        self.by_link[usize::from(link)] = PollState::Polled { position: self.list.len(), active_ns: self.now_ns };
        self.list.push(link);
    }

    pub(crate) fn remove(&mut self, link: u16) {
        match std::mem::take(&mut self.by_link[usize::from(link)]) {
            PollState::None => {}
            PollState::Dormant => self.dormant_count -= 1,
            PollState::Polled { position: vacated, .. } => {
                self.list.swap_remove(vacated);
                if let Some(PollState::Polled { position, .. }) =
                    self.list.get(vacated).map(|&moved| &mut self.by_link[usize::from(moved)])
                {
                    *position = vacated;
                }
            }
        }
    }

    pub(crate) fn note_work(&mut self, link: u16) {
        if let PollState::Polled { active_ns, .. } = &mut self.by_link[usize::from(link)] {
            *active_ns = self.now_ns;
        }
    }

    pub(crate) fn has_been_idle(&self, link: u16) -> bool {
        matches!(self.by_link[usize::from(link)], PollState::Polled { active_ns, .. } if self.now_ns - active_ns >= DORMANT_AFTER_NS)
    }

    pub(crate) fn make_dormant(&mut self, link: u16) {
        self.remove(link);
        self.by_link[usize::from(link)] = PollState::Dormant;
        self.dormant_count += 1;
    }
}
