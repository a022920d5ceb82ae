//! Leases with a peer of the first release, whose mailbox holds one question and one answer.
//!
//! This translates between the mailbox and the messages of the stream. Such a peer knows no formats, so in place
//! of its regions' shapes a pull has the 8 bytes of a hash of their sizes, and an answer has none.

use zerocopy::{FromZeros, IntoBytes};

use crate::relay::link::Link;
use crate::relay::wire::lease_message::{Asking, LeaseMessage, Round, RoundRequest, wish};
use crate::relay::wire::mailbox_message::{Answer, Question, reply, verb};

/// Posts what the mailbox has a form for. No other message is made for such a link.
pub(super) fn post(link: &mut Link, message: &LeaseMessage<'_>) {
    let (ours, state) = (link.rings.our_leases(), &mut link.lease_mailbox);
    let mut ask = |verb, asking: &Asking<'_>, fill: &dyn Fn(&mut Question)| {
        let mut question = Question::new(verb, asking.key);
        question.generation = asking.generation;
        fill(&mut question);
        state.asked_stamp += 1;
        ours.question.post(state.asked_stamp, question.used_bytes());
    };
    let answer = match *message {
        LeaseMessage::Pull { ref asking, request } => {
            return ask(verb::PULL, asking, &|question| fill_pull(question, &request));
        }
        LeaseMessage::Renew { ref asking, duration_ns } => {
            return ask(verb::RENEW, asking, &|question| question.duration_ns = duration_ns);
        }
        LeaseMessage::Release { ref asking, .. } => return ask(verb::RELEASE, asking, &|_| {}),
        LeaseMessage::Changed { key_token } => return ours.announce(key_token as u8),
        LeaseMessage::AllChanged {} => return (0..=u8::MAX).for_each(|counter| ours.announce(counter)),
        LeaseMessage::Done { .. } => Answer::of(reply::DONE),
        LeaseMessage::NotYet { generation, .. } => {
            let (counter, count) = (state.taken_counter.into(), ours.count(state.taken_counter));
            Answer { generation, counter, count, layers_end: u32::MAX, ..Answer::of(reply::NOT_YET) }
        }
        LeaseMessage::Failed { reason, .. } => Answer { error: reason.into(), ..Answer::of(reply::FAILED) },
        LeaseMessage::Granted { round: Round { generation, layers_end, parcel, .. }, .. } => {
            Answer { generation, layers_end, ..Answer::of(reply::PARCEL) }.with_parcel(parcel)
        }
        LeaseMessage::Pulled { .. }
        | LeaseMessage::Busy { .. }
        | LeaseMessage::Resume {}
        | LeaseMessage::Found { .. } => return,
    };
    ours.answer.post(state.taken_stamp, answer.as_bytes());
}

fn fill_pull(question: &mut Question, request: &RoundRequest<'_>) {
    question.set_terms(&request.terms());
    question.set_stretches(request.stretches);
    question.shape_hash = request.regions.first_chunk().map_or(0, |&hash| u64::from_le_bytes(hash));
    (question.path, question.reader_is_on_gpu) = (request.path.into(), (request.wishes & wish::ON_GPU).into());
    question.round_layers = request.round_layers.into();
}

#[inline]
pub(super) fn has_question(link: &Link) -> bool {
    link.rings.their_leases().question.stamp() != link.lease_mailbox.taken_stamp
}

/// Takes the question that the link has. Its change counter is chosen by `hash` of its key.
pub(super) fn take_question(link: &mut Link, hash: impl FnOnce(&[u8]) -> u64) -> Question {
    let (mut question, slot) = (Question::new_zeroed(), &link.rings.their_leases().question);
    link.lease_mailbox.taken_stamp = slot.stamp();
    slot.read(question.as_mut_bytes());
    link.lease_mailbox.taken_counter = question.key().map_or(0, hash) as u8;
    question
}

/// None if the question makes no sense.
pub(super) fn as_message(question: &Question, counter: u8) -> Option<LeaseMessage<'_>> {
    let asking = Asking { tag: 0, key: question.key()?, key_token: counter.into(), generation: question.generation };
    Some(match question.verb {
        verb::RENEW => LeaseMessage::Renew { asking, duration_ns: question.duration_ns },
        verb::RELEASE => LeaseMessage::Release { asking, readers: 0 },
        verb::PULL => {
            let request = RoundRequest {
                round_layers: question.round_layers.into(),
                path: question.path.try_into().unwrap_or(0),
                wishes: if question.reader_is_on_gpu != 0 { wish::ON_GPU } else { 0 },
                regions: question.shape_hash.as_bytes(),
                stretches: question.stretches()?,
                ..RoundRequest::on(&question.terms())
            };
            LeaseMessage::Pull { asking, request }
        }
        _ => return None,
    })
}

/// The answer to our last question, once.
#[inline]
pub(super) fn take_answer(link: &mut Link) -> Option<Answer> {
    let (slot, state) = (&link.rings.their_leases().answer, &mut link.lease_mailbox);
    if state.answered_stamp == state.asked_stamp || slot.stamp() != state.asked_stamp {
        return None;
    }
    let mut answer = Answer::default();
    slot.read(answer.as_mut_bytes());
    state.answered_stamp = state.asked_stamp;
    Some(answer)
}

/// None if the answer makes no sense. A round covers all the positions that were asked for, which it does not count.
pub(super) fn answer_as_message(answer: &Answer) -> Option<LeaseMessage<'static>> {
    let Answer { generation, layers_end, .. } = *answer;
    Some(match answer.reply {
        reply::DONE => LeaseMessage::Done { tag: 0 },
        reply::NOT_YET => LeaseMessage::NotYet { tag: 0, generation },
        reply::FAILED => LeaseMessage::Failed { tag: 0, reason: answer.error.try_into().ok()?, cause: &[] },
        reply::PARCEL => {
            let round = Round::in_parcel(answer.parcel(), generation, layers_end);
            LeaseMessage::Granted { tag: 0, round, regions: &[], places: &[], ids: &[] }
        }
        _ => return None,
    })
}

/// Whether any change counter has moved since the last call.
#[inline]
pub(super) fn has_changes(link: &mut Link) -> bool {
    let changes = link.rings.their_leases().changes();
    std::mem::replace(&mut link.lease_mailbox.changes_seen, changes) != changes
}
