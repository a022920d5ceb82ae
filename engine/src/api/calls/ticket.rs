//! The calls of the relay's ticket form.

use std::time::Duration;

use super::channel::check_senders_path;
use crate::api::lane::LaneState;
use crate::api::slots::{Grant, Waiter};
use crate::api::submit::Draft;
use crate::api::{Completion, Lane, Operation, Options, Refused};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Buffer, Destination, Source, Span};
use crate::ops::{Action, Endpoint, Flags, Path, Sink, Steps, Subject};
use crate::relay::Ticket;
use crate::sys::duration_ns;

/// Tickets: messages for whoever is handed their name.
impl Lane {
    /// Copies a message into the pool, for one reader to [`get`](Self::get). The ticket may be
    /// handed over at once, since its reader follows the copy as this lane makes it.
    ///
    /// Puts wait for credit in the order of their arrival. One completes when it has been read,
    /// declined or taken back; without a timeout, a lost ticket keeps its credit.
    #[inline]
    pub fn put(
        &mut self,
        token: u64,
        endpoint: Endpoint,
        source: Buffer,
        options: &Options,
    ) -> Result<(Operation, Ticket), Refused> {
        let (len, is_plain) = (source.len(), options.are_plain() && source.is_on_this_host());
        if let Some(op) = self.0.slot_for_put(endpoint, len).filter(|_| is_plain) {
            let operation = self.0.submit_plain((op, token), source, Action::Put(endpoint), options.timeout_ns);
            return Ok((operation, self.plain_ticket(operation, endpoint, len)));
        }
        let mut ticket = None;
        let operation = self.0.submit_with(token, source, |state, source, span| {
            let (draft, issued) = state.draft_put(endpoint, Some(source), span, options)?;
            ticket = Some((issued, span));
            Ok(draft)
        })?;
        let (ticket, span) = ticket.as_mut().expect("an accepted put has been drafted");
        self.0.add_place(endpoint, ticket, *span);
        Ok((operation, *ticket))
    }

    /// [`put`](Self::put), returning once the source has been copied into the pool. The ticket
    /// then works whether or not this lane is polled, until the timeout passes. A reader on
    /// another host does need it polled.
    ///
    /// The put has no completion; [`flush`](Self::flush) waits for it.
    pub fn put_blocking<'a>(
        &mut self,
        endpoint: Endpoint,
        source: impl Into<Source<'a>>,
        options: &Options,
    ) -> Result<Ticket> {
        let (state, span) = (&mut *self.0, source.into().0?);
        let options = state.wait_for_slot(options)?;
        let (mut draft, mut ticket) = state.draft_put(endpoint, None, span, &options)?;
        draft.flag(Flags::REPORTS_COPY);
        state.launch_and_wait(&mut draft, Steps::BUFFER_FREE)?;
        let status = state.slots.awaited.status;
        state.slots.pass_on(if status.is_ok() { Waiter::Flush } else { Waiter::Nobody }, &state.core);
        state.add_place(endpoint, &mut ticket, span);
        Ok(status.map(|()| ticket)?)
    }

    /// Waits until every [`put_blocking`](Self::put_blocking) so far has ended. It fails as the
    /// first of them that has failed since the last flush, or with `TimedOut`.
    pub fn flush(&mut self, timeout: Option<Duration>) -> Result<()> {
        let state = &mut *self.0;
        state.check_alive()?;
        if !state.wait_until(duration_ns(timeout), |state| state.slots.unflushed == 0)? {
            return Err(Error::fixed(ErrorKind::TimedOut, "some tickets have not been read yet"));
        }
        Ok(std::mem::replace(&mut state.slots.flush_status, Ok(()))?)
    }

    /// Copies a ticket's message out, connecting `endpoint` to its owner on first use.
    ///
    /// A ticket works once. A get that is refused, or that fails before any bytes are there to
    /// read, leaves it usable.
    #[inline]
    pub fn get(
        &mut self,
        token: u64,
        endpoint: Endpoint,
        ticket: &Ticket,
        destination: Buffer,
        options: &Options,
    ) -> Result<Operation, Refused> {
        if options.are_plain()
            && destination.is_on_this_host()
            && let Some(op) = self.0.slot_for_get(endpoint, ticket, destination.len())
        {
            return Ok(self.0.submit_plain(
                (op, token),
                destination,
                Action::Get(endpoint, Sink::Copy),
                options.timeout_ns,
            ));
        }
        self.0.submit_with(token, destination, |state, _, span| {
            state.draft_get(endpoint, ticket, Sink::Copy, span, options)
        })
    }

    /// [`get`](Self::get).
    pub fn get_blocking<'a>(
        &mut self,
        endpoint: Endpoint,
        ticket: &Ticket,
        destination: impl Into<Destination<'a>>,
        options: &Options,
    ) -> Result<Completion> {
        let span = destination.into().0?;
        self.0.run(options, |state, options| state.draft_get(endpoint, ticket, Sink::Copy, span, options))
    }

    /// Gives a ticket's credit back unread. Its put fails with `Declined`.
    pub fn decline(&mut self, token: u64, endpoint: Endpoint, ticket: &Ticket, options: &Options) -> Result<Operation> {
        let draft = self.0.draft_get(endpoint, ticket, Sink::Discard, Span::default(), options)?;
        Ok(self.0.submit(token, draft))
    }

    /// [`decline`](Self::decline).
    pub fn decline_blocking(&mut self, endpoint: Endpoint, ticket: &Ticket, options: &Options) -> Result<()> {
        self.0
            .run(options, |state, options| state.draft_get(endpoint, ticket, Sink::Discard, Span::default(), options))
            .map(drop)
    }
}

impl LaneState {
    #[inline]
    pub(super) fn draft_put(
        &mut self,
        endpoint: Endpoint,
        source: Option<&Buffer>,
        span: Span,
        options: &Options,
    ) -> Result<(Draft, Ticket)> {
        let mut draft = self.draft(Action::Put(endpoint), span, options)?;
        if options.releases_early {
            draft.flag(Flags::REPORTS_COPY);
        }
        let generation = self.slots.next_generation();
        let front = self.front(endpoint)?;
        check_senders_path(options.path)?;
        front.check_fits(span, options.path)?;
        let ticket = front.ticket(draft.command.op, generation, span.len);
        if options.path == Some(Path::InPlace) {
            self.attach_origin(draft, endpoint.endpoint_index(), source)?;
        }
        Ok((draft, ticket))
    }

    #[inline]
    pub(super) fn add_place(&mut self, endpoint: Endpoint, ticket: &mut Ticket, source: Span) {
        self.front_at(endpoint.endpoint_index()).inspect(|front| front.add_place(ticket, source));
    }

    #[inline]
    pub(super) fn draft_get(
        &mut self,
        endpoint: Endpoint,
        ticket: &Ticket,
        sink: Sink,
        span: Span,
        options: &Options,
    ) -> Result<Draft> {
        let draft = self.draft(Action::Get(endpoint, sink), span, options)?;
        self.front(endpoint)?;
        if sink == Sink::Copy && span.len < ticket.message_len() {
            return Err(Error::limit(ErrorKind::TooSmall, "the destination's length", ticket.message_len(), span.len));
        }
        self.arguments(&draft).subject = Subject::Ticket(ticket.facts());
        Ok(Draft { grant: Grant::of_read(sink), ..draft })
    }
}
