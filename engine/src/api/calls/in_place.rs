//! The calls of the relay's in-place form.

use super::endpoint::not_open;
use crate::api::lane::LaneState;
use crate::api::slots::Grant;
use crate::api::submit::Draft;
use crate::api::{Completion, Label, Lane, Operation, Options, Refused};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Buffer, Device, Loan, Owner, Span};
use crate::ops::{Action, Endpoint, Flags, Origin, Path, Peer, Sender, Sink, Subject};
use crate::relay::Ticket;

/// In place: messages that are written and read where they lie.
impl Lane {
    /// Takes `len` bytes of the endpoint's pool on `device`, waiting for credit in turn with puts.
    /// The completion has the `buffer`, with any contents. It can be published any number of
    /// times, and its credit returns when it is dropped.
    pub fn reserve(
        &mut self,
        token: u64,
        endpoint: Endpoint,
        device: Device,
        len: usize,
        options: &Options,
    ) -> Result<Operation> {
        let draft = self.0.draft_reserve(endpoint, device, len, options)?;
        Ok(self.0.submit(token, draft))
    }

    /// [`reserve`](Self::reserve), returning the buffer.
    pub fn reserve_blocking(
        &mut self,
        endpoint: Endpoint,
        device: Device,
        len: usize,
        options: &Options,
    ) -> Result<Buffer> {
        let completion = self.0.run(options, |state, options| state.draft_reserve(endpoint, device, len, options))?;
        Ok(completion.buffer.expect("a reservation that succeeds has a buffer"))
    }

    /// [`send`](Self::send) with no copy, for a buffer that is reserved or
    /// [shareable](Buffer::shareable). It is `send` with [`Path::InPlace`].
    #[inline]
    pub fn publish(
        &mut self,
        token: u64,
        peer: Peer,
        source: Buffer,
        label: impl Into<Label>,
        options: &Options,
    ) -> Result<Operation, Refused> {
        self.send(token, peer, source, label, &options.path(Path::InPlace))
    }

    /// [`put`](Self::put) with no copy, for a buffer that is reserved or
    /// [shareable](Buffer::shareable). It is `put` with [`Path::InPlace`].
    #[inline]
    pub fn publish_ticket(
        &mut self,
        token: u64,
        endpoint: Endpoint,
        source: Buffer,
        options: &Options,
    ) -> Result<(Operation, Ticket), Refused> {
        self.put(token, endpoint, source, &options.path(Path::InPlace))
    }

    /// [`recv`](Self::recv) with no copy: the completion has the `loan`.
    ///
    /// A message that was sent by copy and is over the peer quota never lies whole anywhere. It
    /// fails the borrow with `TooLarge`, and stays first in line.
    #[inline]
    pub fn borrow(&mut self, token: u64, from: impl Into<Sender>, options: &Options) -> Result<Operation> {
        let draft = self.0.draft_recv(from.into(), Sink::Borrow, options)?;
        Ok(self.0.submit(token, draft))
    }

    /// [`borrow`](Self::borrow). The completion has the `loan`.
    pub fn borrow_blocking(&mut self, from: impl Into<Sender>, options: &Options) -> Result<Completion> {
        let from = from.into();
        self.0.run(options, |state, options| state.draft_recv(from, Sink::Borrow, options))
    }

    /// [`get`](Self::get) with no copy: the completion has the `loan`.
    #[inline]
    pub fn borrow_ticket(
        &mut self,
        token: u64,
        endpoint: Endpoint,
        ticket: &Ticket,
        options: &Options,
    ) -> Result<Operation> {
        let draft = self.0.draft_get(endpoint, ticket, Sink::Borrow, Span::default(), options)?;
        Ok(self.0.submit(token, draft))
    }

    /// [`borrow_ticket`](Self::borrow_ticket). The completion has the `loan`.
    pub fn borrow_ticket_blocking(
        &mut self,
        endpoint: Endpoint,
        ticket: &Ticket,
        options: &Options,
    ) -> Result<Completion> {
        self.0.run(options, |state, options| state.draft_get(endpoint, ticket, Sink::Borrow, Span::default(), options))
    }

    /// Ends a loan, [`after`](Options::after) the kernels that read it. Success proves that the
    /// message was the sender's for the whole loan.
    #[inline]
    pub fn release(&mut self, token: u64, loan: Loan, options: &Options) -> Result<Operation, Refused<Loan>> {
        let draft = self.0.draft_release(loan, options)?;
        Ok(self.0.submit(token, draft))
    }

    /// [`release`](Self::release), at once. To release after a stream, use the other form.
    pub fn release_blocking(&mut self, loan: Loan) -> Result<()> {
        let draft = self.0.draft_release(loan, &Options::new())?;
        self.0.complete(draft).map(drop)
    }
}

impl LaneState {
    pub(super) fn draft_reserve(
        &mut self,
        endpoint: Endpoint,
        device: Device,
        len: usize,
        options: &Options,
    ) -> Result<Draft> {
        if device != Device::Cpu && device != self.slots.device {
            return Err(Error::invalid(format!(
                "cannot reserve on {device}: the lane's device is {}",
                self.slots.device
            )));
        }
        let path = if device == Device::Cpu { Path::HostSlot } else { Path::DeviceSlot };
        let span = Span { len, ..Span::default() };
        let draft = self.draft(Action::Reserve(endpoint), span, &options.path(path))?;
        self.front(endpoint)?.check_fits(span, Some(path))?;
        Ok(Draft { grant: Grant::Reservation(endpoint), ..draft })
    }

    /// Tells the core where peers find a buffer that goes in place.
    pub(super) fn attach_origin(&mut self, draft: Draft, endpoint_index: u8, source: Option<&Buffer>) -> Result<()> {
        if draft.command.flags.has(Flags::ORDERED) {
            return Err(Error::fixed(ErrorKind::InvalidArgument, "no stream can wait for a peer that reads in place"));
        }
        let (front, command) = (self.front_at(endpoint_index).ok_or_else(not_open)?, &draft.command);
        let span = Span { address: command.address, len: command.len, on_gpu: command.flags.has(Flags::ON_GPU) };
        let (endpoint, is_registered) = (front.handle, front.has_nixl() && front.nixl()?.is_registered(span));
        let is_reserved = |state: &mut Self, op| state.slots.slot(op).grant == Grant::Reservation(endpoint);
        let origin = match source.map(Buffer::owner) {
            Some(Owner::Region(region)) => {
                self.front(endpoint)?.register(region)?;
                Origin::Region { id: region.id, offset: span.address - region.memory.span().address }
            }
            Some(Owner::Pool(hold)) if hold.op_on(&self.core.shared).is_some_and(|op| is_reserved(self, op)) => {
                Origin::Pool
            }
            _ if is_registered => Origin::Registered,
            _ => {
                let text = "only a buffer that is shareable, or reserved on this endpoint, or registered with it, can go in place";
                return Err(Error::fixed(ErrorKind::PathUnavailable, text));
            }
        };
        self.arguments(&draft).subject = Subject::Origin(origin);
        Ok(())
    }

    /// The draft must be launched, since the loan is gone.
    #[inline]
    pub(super) fn draft_release(&mut self, loan: Loan, options: &Options) -> Result<Draft, Refused<Loan>> {
        let foreign = || Error::fixed(ErrorKind::InvalidArgument, "the loan belongs to another lane");
        let op = self
            .check_alive()
            .map_err(Error::from)
            .and_then(|()| loan.hold.op_on(&self.core.shared).ok_or_else(foreign));
        match op.and_then(|op| self.draft_in(op, Action::Release, Span::default(), options)) {
            Ok(draft) => {
                loan.hold.dismiss();
                Ok(draft)
            }
            Err(error) => Err(Refused { error, returned: loan }),
        }
    }
}
