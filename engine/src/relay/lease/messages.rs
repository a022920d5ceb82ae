//! Sending a lease's messages, by whichever means a link has.

use super::mailbox;
use crate::error::{Error, ErrorKind};
use crate::relay::links::Links;
use crate::relay::wire::lease_message::LeaseMessage;

/// A peer is told this much of a cause at most, and no more of its own is shown.
const MAX_CAUSE_BYTES: usize = 1024;

pub(super) fn send(links: &mut Links, link: u16, message: &LeaseMessage<'_>) {
    send_quietly(links, link, message);
    links.owe_wake(link);
}

/// For a message that can wait until the peer wakes by itself.
pub(super) fn send_quietly(links: &mut Links, link: u16, message: &LeaseMessage<'_>) {
    if links[link].is_detached() {
        return;
    }
    links.keep_due(link);
    if !links[link].has_lease_stream() {
        return mailbox::post(&mut links[link], message);
    }
    links[link].lease_stream.push(|out| message.encode(out));
    write_ring(links, link);
}

#[cold]
pub(super) fn send_failure(links: &mut Links, link: u16, tag: u8, error: Error) {
    let (reason, has_cause) = (error.kind() as u8, error != error.kind().into());
    let cause = if has_cause { error.to_string() } else { String::new() };
    send(
        links,
        link,
        &LeaseMessage::Failed { tag, reason, cause: &cause.as_bytes()[..cause.len().min(MAX_CAUSE_BYTES)] },
    );
}

/// The error that a `Failed` stands for. A peer's words stay text, wherever they are shown.
#[cold]
pub(super) fn failure_of(reason: u8, cause: &[u8]) -> Error {
    let kind = ErrorKind::from_code(reason.into()).unwrap_or(ErrorKind::Protocol);
    match &cause[..cause.len().min(MAX_CAUSE_BYTES)] {
        [] => kind.into(),
        cause => Error::new(kind, String::from_utf8_lossy(cause).replace(|it: char| !(' '..='~').contains(&it), "?")),
    }
}

/// Moves the stream through the rings of a link on this host, and says whether anything has moved.
#[inline]
pub(super) fn exchange(links: &mut Links, link: u16) -> bool {
    let has_written = !links[link].lease_stream.unsent().is_empty() && write_ring(links, link);
    let own = &mut links[link];
    let read = own.transport.shm().and_then(|_| {
        let (ours, theirs) = own.rings.lease_rings();
        own.lease_stream.read_from(ours, theirs)
    });
    if read.is_some() && own.lease_stream.is_overrun() {
        links.mark_faulty(link, ErrorKind::Protocol);
    }
    if has_written || read == Some(true) {
        links.owe_wake(link);
    }
    has_written || read.is_some()
}

/// Over NIXL the transport takes the stream itself.
fn write_ring(links: &mut Links, link: u16) -> bool {
    let own = &mut links[link];
    own.transport.shm().is_some() && {
        let (ours, theirs) = own.rings.lease_rings();
        own.lease_stream.write_to(ours, theirs)
    }
}
