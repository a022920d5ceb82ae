//! An endpoint's two sides of leases, and which of them hears of a link's messages.

use super::messages::exchange;
use super::owner::LeaseOwner;
use super::reader::LeaseReader;
use crate::error::{ErrorKind, Result};
use crate::relay::context::LinkContext;
use crate::relay::parcel::owner::ParcelOwner;
use crate::relay::parcel::reader::ParcelReader;
use crate::relay::wire::lease_message::LeaseMessage;
use crate::relay::wire::lease_stream::next_message;

/// Each is made on first use, since most endpoints need neither.
#[derive(Default)]
pub(crate) struct LeaseSides {
    pub(crate) owner: Option<Box<LeaseOwner>>,
    pub(crate) reader: Option<Box<LeaseReader>>,
}

impl LeaseSides {
    #[inline]
    pub(crate) fn is_in_use(&self) -> bool {
        self.owner.is_some() || self.reader.is_some()
    }

    pub(crate) fn owner_or_new(&mut self, cx: &mut LinkContext<'_>) -> Result<&mut LeaseOwner> {
        let owner = self.owner.take().map_or_else(|| LeaseOwner::new(cx), Ok)?;
        Ok(self.owner.insert(owner))
    }

    pub(crate) fn reader_or_new(&mut self, cx: &LinkContext<'_>) -> Result<&mut LeaseReader> {
        let reader = self.reader.take().map_or_else(|| LeaseReader::new(cx, cx.lane.ops.slots()), Ok)?;
        Ok(self.reader.insert(reader))
    }

    /// The owner, for an operation that it has started.
    #[inline]
    pub(crate) fn owner(&mut self) -> &mut LeaseOwner {
        self.owner.as_deref_mut().expect("the owner is made for its first operation")
    }

    /// The reader, if this operation is one of its requests.
    #[inline]
    pub(crate) fn reader_of(&mut self, op: u16) -> Option<&mut LeaseReader> {
        self.reader.as_deref_mut().filter(|reader| reader.has(op))
    }

    /// Moves a link's stream, and says whether there are messages to [hear](Self::hear).
    #[inline]
    pub(crate) fn receive(cx: &mut LinkContext<'_>, link: u16) -> bool {
        cx.links[link].has_lease_stream() && {
            cx.worked |= exchange(cx.links, link);
            cx.links[link].lease_stream.has_message()
        }
    }

    pub(crate) fn hear(&mut self, cx: &mut LinkContext<'_>, parcels: (&mut ParcelOwner, &mut ParcelReader), link: u16) {
        let inbox = cx.links[link].lease_stream.take_inbox();
        let mut rest = &inbox[..];
        while cx.links.fault(link).is_none()
            && let Some(bytes) = next_message(&mut rest)
        {
            match (LeaseMessage::parse(bytes), &mut self.reader) {
                (Some(message), _) if message.is_for_owner() => match self.owner_or_new(cx) {
                    Ok(owner) => owner.on_message(cx, parcels.0, link, &message),
                    Err(error) => cx.links.mark_faulty(link, error.kind()),
                },
                (Some(message), Some(reader)) => reader.on_message(cx, parcels.1, link, &message, (0, 0)),
                _ => cx.links.mark_faulty(link, ErrorKind::Protocol),
            }
        }
        let unread_bytes = rest.len();
        cx.links[link].lease_stream.put_back_inbox(inbox, unread_bytes);
    }

    /// Carries on with a link's rounds and questions.
    #[inline]
    pub(crate) fn serve(
        &mut self,
        cx: &mut LinkContext<'_>,
        parcels: (&mut ParcelOwner, &mut ParcelReader),
        link: u16,
    ) {
        let has_mailbox = !cx.links[link].has_lease_stream();
        if let Some(owner) = &mut self.owner {
            if has_mailbox {
                owner.poll_mailbox(cx, parcels.0, link);
            }
            owner.serve(cx, parcels.0, link);
        }
        if let Some(reader) = self.reader.as_mut().filter(|_| cx.links.has_users(link)) {
            if has_mailbox {
                reader.poll_mailbox(cx, parcels.1, link);
            }
            reader.serve(cx, parcels.1, link);
        }
    }

    pub(crate) fn add_link(&mut self, link: u16) {
        self.owner.iter_mut().for_each(|owner| owner.add_link(link));
        self.reader.iter_mut().for_each(|reader| reader.add_link(link));
    }

    pub(crate) fn on_detached(&mut self, cx: &mut LinkContext<'_>, link: u16) {
        self.owner.iter_mut().for_each(|owner| owner.on_detached(link));
        self.reader.iter_mut().for_each(|reader| reader.on_detached(cx, link));
    }
}
