//! The calls of the relay's channel form.

use crate::api::lane::LaneState;
use crate::api::slots::Grant;
use crate::api::submit::Draft;
use crate::api::{Completion, Label, Lane, Operation, Options, Refused};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Buffer, Destination, Source, Span};
use crate::ops::limits::MAX_INLINE_BYTES;
use crate::ops::{Action, Flags, Path, Peer, Sender, Sink};

/// The channel: messages to one peer, in order.
impl Lane {
    /// Sends a message of any size. It completes when the receiver has all of it.
    ///
    /// A send that times out or is cancelled is taken back, unless the receiver has begun on it.
    #[inline]
    pub fn send(
        &mut self,
        token: u64,
        peer: Peer,
        source: Buffer,
        label: impl Into<Label>,
        options: &Options,
    ) -> Result<Operation, Refused> {
        let label = label.into();
        match self.0.free_slot().filter(|_| options.are_plain() && label.tensor.is_none() && source.is_on_this_host()) {
            Some(op) => {
                Ok(self.0.submit_plain((op, token), source, Action::Send { peer, tag: label.tag }, options.timeout_ns))
            }
            None => self.0.submit_send(token, peer, source, &label, options),
        }
    }

    /// [`send`](Self::send). It returns when the receiver has the message, so two peers that both
    /// send before they receive must use the other form.
    #[inline]
    pub fn send_blocking<'a>(
        &mut self,
        peer: Peer,
        source: impl Into<Source<'a>>,
        label: impl Into<Label>,
        options: &Options,
    ) -> Result<Completion> {
        let (span, label) = (source.into().0?, label.into());
        self.0.run(options, |state, options| state.draft_send(peer, None, span, &label, options))
    }

    /// Receives the next message. Receives from one peer complete in the order of its messages.
    ///
    /// If the message is longer than `destination`, the receive fails with `TooSmall`, its
    /// completion describes the message, and the message stays first in line.
    #[inline]
    pub fn recv(
        &mut self,
        token: u64,
        from: impl Into<Sender>,
        destination: Buffer,
        options: &Options,
    ) -> Result<Operation, Refused> {
        let from = from.into();
        match self.0.free_slot().filter(|_| options.are_plain() && destination.is_on_this_host()) {
            Some(op) => {
                Ok(self.0.submit_plain((op, token), destination, Action::Recv(from, Sink::Copy), options.timeout_ns))
            }
            None => self.0.submit_recv(token, from, destination, options),
        }
    }

    /// [`recv`](Self::recv).
    #[inline]
    pub fn recv_blocking<'a>(
        &mut self,
        from: impl Into<Sender>,
        destination: impl Into<Destination<'a>>,
        options: &Options,
    ) -> Result<Completion> {
        let (span, action) = (destination.into().0?, Action::Recv(from.into(), Sink::Copy));
        self.0.run(options, |state, options| state.draft(action, span, options))
    }

    /// Drops the next message unread. Its send fails with `Declined`, unless it came inline.
    pub fn skip(&mut self, token: u64, from: impl Into<Sender>, options: &Options) -> Result<Operation> {
        let draft = self.0.draft_recv(from.into(), Sink::Discard, options)?;
        Ok(self.0.submit(token, draft))
    }
}

impl LaneState {
    fn submit_send(
        &mut self,
        token: u64,
        peer: Peer,
        source: Buffer,
        label: &Label,
        options: &Options,
    ) -> Result<Operation, Refused> {
        self.submit_with(token, source, |state, source, span| {
            state.draft_send(peer, Some(source), span, label, options)
        })
    }

    fn submit_recv(
        &mut self,
        token: u64,
        from: Sender,
        destination: Buffer,
        options: &Options,
    ) -> Result<Operation, Refused> {
        self.submit_with(token, destination, |state, _, span| {
            state.draft(Action::Recv(from, Sink::Copy), span, options)
        })
    }

    #[inline]
    pub(super) fn draft_send(
        &mut self,
        peer: Peer,
        source: Option<&Buffer>,
        span: Span,
        label: &Label,
        options: &Options,
    ) -> Result<Draft> {
        let mut draft = self.draft(Action::Send { peer, tag: label.tag }, span, options)?;
        match options.path {
            Some(Path::InPlace) => self.attach_origin(draft, peer.endpoint_index(), source)?,
            Some(Path::Inline) if span.on_gpu => {
                return Err(Error::fixed(ErrorKind::PathUnavailable, "GPU memory cannot travel inline"));
            }
            Some(Path::Inline) if span.len > MAX_INLINE_BYTES => {
                return Err(Error::limit(ErrorKind::PathUnavailable, "the inline limit", span.len, MAX_INLINE_BYTES));
            }
            _ => check_senders_path(options.path)?,
        }
        if let Some(tensor) = &label.tensor {
            if tensor.size_bytes() != span.len as u64 {
                let needed = tensor.size_bytes() as usize;
                return Err(Error::limit(
                    ErrorKind::InvalidArgument,
                    "the length of the tensor's buffer",
                    needed,
                    span.len,
                ));
            }
            self.arguments(&draft).tensor = Some(*tensor);
            draft.flag(Flags::HAS_TENSOR);
        }
        Ok(draft)
    }

    /// A receive that has no destination.
    #[inline]
    pub(super) fn draft_recv(&mut self, from: Sender, sink: Sink, options: &Options) -> Result<Draft> {
        let draft = self.draft(Action::Recv(from, sink), Span::default(), options)?;
        Ok(Draft { grant: Grant::of_read(sink), ..draft })
    }
}

#[inline]
pub(super) fn check_senders_path(path: Option<Path>) -> Result<()> {
    match path {
        None | Some(Path::Inline | Path::HostSlot | Path::DeviceSlot | Path::InPlace) => Ok(()),
        Some(_) => Err(Error::fixed(
            ErrorKind::PathUnavailable,
            "a sender's paths are inline, host-slot, device-slot and in-place",
        )),
    }
}
