//! The calls of an rpc client.

use crate::api::lane::LaneState;
use crate::api::submit::Draft;
use crate::api::{Completion, Lane, Operation, Options, Refused};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Buffer, Destination, Span};
use crate::ops::{Action, Path};
use crate::rpc::{Call, CallMode, Client, ClientConfig, ClientFront, ClientInfo, ToClients};
use crate::runtime::Driver;
use crate::sys::{NEVER, now_ns};

/// Clients of [`rpc`](crate::rpc) servers.
impl Lane {
    /// Makes a client that is not connected yet. This is set-up: over RDMA, or on a lane with a
    /// GPU, it pins the memory of every call that may be in flight.
    pub fn rpc_open(&mut self, config: &ClientConfig) -> Result<Client> {
        let state = &mut *self.0;
        state.check_alive()?;
        let (slots, gpu) = (&state.slots, state.core.context.locality.gpu);
        let front = state.clients.open(|op| slots.is_live(op), |index| ClientFront::new(index, config, gpu))?;
        let (client, message) = (front.handle(), ToClients::Open(front.shared.clone()));
        state.tell_clients(message);
        Ok(client)
    }

    /// Connects, or connects again: it ends any connection that the client has, and keeps the
    /// client's registrations, payload areas and count of requests. If nothing listens, it fails at
    /// once with `Unreachable`. Calls that are made meanwhile wait for it.
    pub fn rpc_connect(&mut self, token: u64, client: Client, options: &Options) -> Result<Operation> {
        let draft = self.0.draft_dial(client, options)?;
        Ok(self.0.submit(token, draft))
    }

    /// [`rpc_connect`](Self::rpc_connect), waiting for its completion.
    pub fn rpc_connect_blocking(&mut self, client: Client, options: &Options) -> Result<()> {
        self.0.run(options, |state, options| state.draft_dial(client, options)).map(drop)
    }

    /// Ends the client's connection, and fails its operations with `Closed`. Once they have
    /// completed, no reply can land.
    pub fn rpc_disconnect(&mut self, client: Client) -> Result<()> {
        let state = &mut *self.0;
        state.check_alive()?;
        state.clients.get(client)?;
        state.tell_clients(ToClients::Disconnect {
            index: client.index(),
            generation: state.slots.next_generation() - 1,
        });
        Ok(())
    }

    /// Disconnects, ends the client's registrations, and frees it.
    pub fn rpc_close(&mut self, client: Client) -> Result<()> {
        let state = &mut *self.0;
        state.check_alive()?;
        state.clients.close(client)?;
        state.tell_clients(ToClients::Close { index: client.index() });
        Ok(())
    }

    /// A client's settings and state.
    #[inline]
    pub fn rpc_info(&self, client: Client) -> Result<ClientInfo> {
        self.0.check_alive()?;
        Ok(self.0.clients.get(client)?.shared.info())
    }

    /// Why the client's last connect failed or its connection ended. There is nothing while it is connected.
    pub fn rpc_last_error(&self, client: Client) -> Result<Option<Error>> {
        self.0.check_alive()?;
        Ok(self.0.clients.get(client)?.shared.last_error())
    }

    /// Lets an RDMA server write replies straight into this host memory; other ranges are staged.
    /// Streams need no registration, and ignore it. This is set-up, and doing it again is harmless.
    ///
    /// # Safety
    /// The memory stays allocated until it is unregistered, the client is closed or the lane is
    /// dropped. Meanwhile the server can write any of it at any time, and the caller trusts it to
    /// write only the ranges of calls in flight.
    pub unsafe fn rpc_register(&mut self, client: Client, memory: &Buffer) -> Result<()> {
        self.0.check_alive()?;
        // SAFETY: the caller vouches for the memory.
        unsafe { self.0.clients.get_mut(client)?.register(memory.span()?) }
    }

    /// Undoes [`rpc_register`](Self::rpc_register) of the same bytes. It is refused with `NotReady`
    /// while a call that is in flight or `held` has a range there.
    pub fn rpc_unregister(&mut self, client: Client, memory: &Buffer) -> Result<()> {
        let state = &mut *self.0;
        state.check_alive()?;
        state.clients.get_mut(client)?.unregister(memory.span()?, |op| state.slots.is_live(op))
    }

    /// Where to build the next call's request, for [`Call::part_in_place`]. With a `max_inflight`
    /// of 1 it never moves. It is refused with `Full` while that many calls are in flight.
    #[inline]
    pub fn rpc_payload(&mut self, client: Client) -> Result<&mut [u8]> {
        let state = &mut *self.0;
        state.check_alive()?;
        state.clients.get_mut(client)?.payload_area(|op| state.slots.is_live(op))
    }

    /// Sends a request, and completes when its reply is in place. The completion has the reply's
    /// `len`, the generation as its `tag`, and the handler's status in `reply`; a negative one
    /// fails it with `Remote`. A client's requests leave, and are answered, in order.
    ///
    /// A timeout covers sending too. It breaks the connection before the completion, unless the
    /// call is to be [abandoned](Call::abandon_when_late), as a cancelled call always is. A stream
    /// can [wait](Options::then) for the GPU parts of a call whose reply goes to host memory.
    #[inline]
    pub fn rpc_call(
        &mut self,
        token: u64,
        client: Client,
        call: &Call<'_>,
        buffer: Buffer,
        options: &Options,
    ) -> Result<Operation, Refused> {
        self.0.submit_with(token, buffer, |state, _, span| {
            let sent = state.send_short_call(client, call, span, false, options);
            sent.map_or_else(|| state.draft_call(client, call, span, false, options), Ok)
        })
    }

    /// [`rpc_call`](Self::rpc_call), waiting for a place among the calls in flight and then for the
    /// reply. A call that is abandoned returns on time, and its reply never touches `buffer`.
    #[inline]
    pub fn rpc_call_blocking<'a>(
        &mut self,
        client: Client,
        call: &Call<'_>,
        buffer: impl Into<Destination<'a>>,
        options: &Options,
    ) -> Result<Completion> {
        let span = buffer.into().0?;
        if let Some(draft) = self.0.send_short_call(client, call, span, true, options) {
            return self.0.complete(draft);
        }
        self.0.run(options, |state, options| {
            let options = state.wait_for_place(client, options)?;
            state.draft_call(client, call, span, true, &options)
        })
    }
}

impl LaneState {
    fn tell_clients(&mut self, message: ToClients) {
        self.core.rpc_mailbox.post(message);
        self.driver.deliver_mail();
    }

    fn draft_dial(&mut self, client: Client, options: &Options) -> Result<Draft> {
        let options = Options { after: None, then: None, ..*options };
        let draft = self.draft(Action::RpcConnect { client: client.index() }, Span::default(), &options)?;
        self.clients.get(client)?;
        self.clients.note_connect(client, (draft.command.op, self.slots.next_generation()));
        Ok(draft)
    }

    /// Returns the options with the time that is left.
    #[inline]
    fn wait_for_place(&mut self, client: Client, options: &Options) -> Result<Options> {
        let is_full = |state: &Self| {
            state.clients.get(client).is_ok_and(|front| front.free_slot(|op| state.slots.is_live(op)).is_none())
        };
        if !is_full(self) {
            return Ok(*options);
        }
        let start_ns = now_ns();
        if !self.wait_until(options.timeout_ns, |state| !is_full(state))? {
            return Err(Error::fixed(
                ErrorKind::TimedOut,
                "the client stayed at its max_inflight for the whole time-out",
            ));
        }
        let waited_ns = if options.timeout_ns == NEVER { 0 } else { now_ns() - start_ns };
        Ok(Options { timeout_ns: options.timeout_ns.saturating_sub(waited_ns), ..*options })
    }

    /// Sends a small call's request at once, if it can leave and nothing could refuse the call. The draft must be
    /// launched.
    #[inline]
    fn send_short_call(
        &mut self,
        client: Client,
        call: &Call<'_>,
        buffer: Span,
        is_blocking: bool,
        options: &Options,
    ) -> Option<Draft> {
        self.check_alive().ok()?;
        let Driver::Caller { core, .. } = &mut self.driver else { return None };
        let sender = core.short_sender(client.index())?;
        let has_streams = options.after.is_some() || options.then.is_some();
        if has_streams || options.path.is_some_and(|path| path != Path::HostSlot) || !self.slots.has_free() {
            return None;
        }
        let front = self.clients.find(client)?;
        let short = front.as_short(call, buffer, |op| self.slots.is_live(op))?;
        // SAFETY: `call` and the buffer are borrowed, and the draft is launched next.
        if !unsafe { sender.send(&short) } {
            return None;
        }
        let op = self.slots.next_free().expect("a slot is free");
        // SAFETY: nothing can refuse the draft any more.
        unsafe { front.commit_short(&short, is_blocking, (op, self.slots.next_generation())) };
        let action = Action::Call { client: client.index(), slot: short.slot };
        match self.draft_in(op, action, Span { on_gpu: false, ..buffer }, options) {
            Ok(draft) => Some(draft),
            Err(_) => unreachable!("only a draft that uses the GPU can be refused"),
        }
    }

    /// The draft must be launched.
    fn draft_call(
        &mut self,
        client: Client,
        call: &Call<'_>,
        buffer: Span,
        is_blocking: bool,
        options: &Options,
    ) -> Result<Draft> {
        self.check_alive()?;
        let mode = CallMode { is_blocking, path: options.path, is_ordered: options.then.is_some() };
        let (slot, on_gpu) = self.clients.get_mut(client)?.plan(call, buffer, mode, |op| self.slots.is_live(op))?;
        let draft = self.draft(Action::Call { client: client.index(), slot }, Span { on_gpu, ..buffer }, options)?;
        // SAFETY: `call` is still borrowed, and nothing can refuse the draft any more.
        unsafe { self.clients.get_mut(client)?.commit(slot, (draft.command.op, self.slots.next_generation())) };
        Ok(draft)
    }
}
