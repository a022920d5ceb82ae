//! What comes back from a lane.

use std::ffi::c_void;

use spinlane::bindings::Polled;
use spinlane::{Buffer, Completion, Endpoint, ErrorKind, Event, Path, Peer};

use crate::argument::{Growable, Output, StructOutput, check_array, timeout};
use crate::endpoint::{spl_endpoint, spl_peer};
use crate::guard::Opaque;
use crate::holdings::Holdings;
use crate::label::{SPL_MAX_RANK, from_dtype, spl_dtype};
use crate::lane::{LaneState, spl_lane};
use crate::loan::spl_loan;
use crate::memory::{from_device, spl_device};
use crate::options::spl_path;
use crate::publish::spl_reservation;
use crate::status::{SPL_OK, spl_status};
use crate::tokens::Purpose;

/// There was no event.
pub const SPL_EVENT_NONE: u32 = 0;
/// An operation has ended. Every accepted operation gives exactly one.
pub const SPL_EVENT_COMPLETED: u32 = 1;
/// Nothing touches the memory of the `held` operation `token` any more.
pub const SPL_EVENT_RELEASED: u32 = 2;
/// `peer` has connected to `endpoint`, or a get or an operation at an address has connected to it.
/// `spl_connect` has its completion instead.
pub const SPL_EVENT_PEER_JOINED: u32 = 3;
/// The connection of `endpoint` to `peer` has ended, for the reason in `status`. Its operations have
/// failed, and its credits are back.
pub const SPL_EVENT_PEER_LEFT: u32 = 4;
/// A process tried to connect to `endpoint` and was turned away, for the reason in `status`.
pub const SPL_EVENT_PEER_REFUSED: u32 = 5;

/// An entry of a lane's queue, or the result of a blocking call. Fields that do not apply are zero.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spl_event {
    /// `sizeof(spl_event)`. It is kept, so the struct can be used again.
    pub size: usize,
    /// An `SPL_EVENT_` constant. Ignore those that you do not know.
    pub kind: u32,
    /// How the operation ended. Success means that all the sender's bytes are in place at the receiver.
    /// `spl_lane_last_failure` gives the cause of a failure.
    pub status: spl_status,
    /// The number that the caller gave the operation.
    pub token: u64,
    /// The message's length in bytes. With `SPL_ERROR_TOO_SMALL`, that is the room it needs.
    pub len: usize,
    /// The tag of a channel's message.
    pub tag: u64,
    /// How the message travelled, once that was decided.
    pub path: spl_path,
    /// Not zero if it failed while a peer or the GPU may still touch its memory. `SPL_EVENT_RELEASED`
    /// follows.
    pub held: u32,
    /// Whose peer has joined, left or been refused.
    pub endpoint: spl_endpoint,
    /// The other side, once known. For a connect, the new peer.
    pub peer: spl_peer,
    /// What a reserve got, or a reservation that has come back from being published.
    pub reservation: spl_reservation,
    /// What a borrow got.
    pub loan: spl_loan,
    /// The first byte of the reservation or the loan. A loan is read-only.
    pub data: *mut c_void,
    /// Where `data` lies. For a loan that is the sender's choice: a GPU tensor that came by a host
    /// slot lies in host memory.
    pub device: spl_device,
    /// The element type that a received message came with.
    pub dtype: spl_dtype,
    /// How many extents it came with.
    pub rank: u32,
    /// The status that an rpc server's handler answered with.
    pub reply_status: i32,
    /// Its extents, outermost first.
    pub shape: [u64; SPL_MAX_RANK],
    /// How long an rpc server had the request, by its own clock.
    pub server_ns: u64,
    /// The time from the call until the lane completed it. Leases' operations, block copies, fences and
    /// connects have one. Since ABI 2.
    pub duration_ns: u64,
}

// SAFETY: it starts with its size, and is integers and pointers with no padding.
unsafe impl Growable for spl_event {
    const NAME: &str = "spl_event";
}

impl spl_event {
    fn of_peer(kind: u32, endpoint: Endpoint, peer: Option<Peer>, status: spl_status) -> Self {
        Self { kind, status, endpoint: endpoint.to_raw(), peer: peer.map_or(0, Peer::to_raw), ..Self::ZERO }
    }
}

/// Describes a completion in an event that is all zeros, and keeps the reservation or the loan that it brings.
#[inline]
fn describe(holdings: &mut Holdings, completion: Completion, (token, purpose): (u64, Purpose), event: &mut spl_event) {
    (event.kind, event.token, event.held) = (SPL_EVENT_COMPLETED, token, completion.held.into());
    event.status = completion.status.map_or_else(ErrorKind::code, |()| SPL_OK);
    (event.len, event.tag, event.path) = (completion.len, completion.tag, completion.path.map_or(0, Path::code));
    event.peer = completion.peer.map_or(0, Peer::to_raw);
    event.duration_ns = completion.duration().map_or(0, |duration| duration.as_nanos() as u64);
    if let Some(tensor) = completion.tensor {
        let shape = tensor.shape();
        (event.dtype, event.rank) = (from_dtype(tensor.dtype()), shape.len() as u32);
        event.shape[..shape.len()].copy_from_slice(&shape);
    }
    if let Some(reply) = completion.reply {
        (event.reply_status, event.server_ns) = (reply.status, reply.server_ns);
    }
    if let Some(loan) = completion.loan {
        (event.data, event.device) = (loan.as_ptr().cast_mut().cast(), from_device(loan.device()));
        event.loan = holdings.add_loan(loan);
    }
    if let (Some(buffer), Purpose::Reserve | Purpose::Publish(_)) = (completion.buffer, purpose) {
        keep(holdings, buffer, purpose, event);
    }
}

/// Keeps a buffer that is a reservation, and names it in `event`.
pub(crate) fn keep(holdings: &mut Holdings, buffer: Buffer, purpose: Purpose, event: &mut spl_event) {
    let (data, device) = (buffer.as_ptr(), buffer.device());
    event.reservation = match purpose {
        Purpose::Reserve => holdings.add_reservation(buffer),
        Purpose::Publish(number) if holdings.restore_reservation(number, buffer) => number,
        _ => return,
    };
    (event.data, event.device) = (data.cast(), from_device(device));
}

impl LaneState {
    #[cold]
    fn keep_failure(&mut self, completion: &Completion) {
        self.last_failure = completion.error();
    }

    fn translate(&mut self, event: Option<Event>) -> spl_event {
        match event {
            Some(Event::Completed(completion)) => {
                if completion.status.is_err() {
                    self.keep_failure(&completion);
                }
                let started = self.tokens.resolve(completion.token, !completion.held);
                let mut event = spl_event::ZERO;
                describe(&mut self.holdings, completion, started, &mut event);
                event
            }
            Some(Event::Released { token: key, buffer, .. }) => {
                let (token, purpose) = self.tokens.resolve(key, true);
                let mut event = spl_event { kind: SPL_EVENT_RELEASED, token, ..spl_event::ZERO };
                buffer.into_iter().for_each(|buffer| keep(&mut self.holdings, buffer, purpose, &mut event));
                event
            }
            Some(Event::PeerJoined { endpoint, peer, .. }) => {
                spl_event::of_peer(SPL_EVENT_PEER_JOINED, endpoint, Some(peer), SPL_OK)
            }
            Some(Event::PeerLeft { endpoint, peer, reason, .. }) => {
                spl_event::of_peer(SPL_EVENT_PEER_LEFT, endpoint, Some(peer), reason.code())
            }
            Some(Event::PeerRefused { endpoint, reason, .. }) => {
                spl_event::of_peer(SPL_EVENT_PEER_REFUSED, endpoint, None, reason.code())
            }
            _ => spl_event::ZERO,
        }
    }
}

/// Polls, or waits.
///
/// # Safety
/// The pointers keep the header's conventions.
#[inline(always)]
unsafe fn next_event<const WAITS: bool>(lane: *mut spl_lane, event: *mut spl_event, mut timeout_ns: u64) -> spl_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        let status = spl_lane::try_mut(
            lane,
            #[inline(always)]
            |state| {
                let current = spl_event::place_if_current(event)?;
                let polled = state.lane.poll_plain(WAITS.then_some(timeout_ns));
                if let Polled::Other { timeout_ns: left_ns } = polled {
                    timeout_ns = left_ns;
                    return None;
                }
                let (kind, token, len, tag, path, peer, reply) = match polled {
                    Polled::Done { token, len, tag, path, peer, reply } => {
                        (SPL_EVENT_COMPLETED, token, len, tag, path, peer, reply)
                    }
                    _ => (SPL_EVENT_NONE, 0, 0, 0, None, None, None),
                };
                // Each field is written once, where it lies. Zeroing or moving the struct would take longer.
                const { assert!(size_of::<spl_event>() == 376, "a new field must be written here") };
                let event = current.as_mut_ptr();
                ((*event).kind, (*event).status, (*event).len) = (kind, SPL_OK, len);
                ((*event).tag, (*event).path, (*event).held) = (tag, path.map_or(0, Path::code), 0);
                ((*event).endpoint, (*event).peer) = (0, peer.map_or(0, Peer::to_raw));
                ((*event).reservation, (*event).loan, (*event).data) = (0, 0, std::ptr::null_mut());
                ((*event).device, (*event).dtype, (*event).rank, (*event).duration_ns) = (0, 0, 0, 0);
                ((*event).reply_status, (*event).server_ns) = reply.map_or((0, 0), |it| (it.status, it.server_ns));
                (&raw mut (*event).shape).write_bytes(0, 1);
                (*event).token = state.tokens.resolve(token, true).0;
                Some(())
            },
        );
        status.unwrap_or_else(|| next_event_of_any_kind(lane, event, WAITS.then_some(timeout_ns)))
    }
}

/// # Safety
/// As for `next_event`.
#[inline(never)]
unsafe fn next_event_of_any_kind(lane: *mut spl_lane, event: *mut spl_event, timeout_ns: Option<u64>) -> spl_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        spl_lane::with_mut(lane, |state| {
            let output = StructOutput::required(event, "event")?;
            let next = match timeout_ns {
                Some(timeout_ns) => state.lane.wait(timeout(timeout_ns)),
                None => state.lane.poll(),
            };
            output.finish(state.translate(next?))
        })
    }
}

/// Takes the next event, after at most one bounded pass over the lane's sources. If there is none,
/// the kind is `SPL_EVENT_NONE`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_poll(lane: *mut spl_lane, event: *mut spl_event) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe { next_event::<false>(lane, event, 0) }
}

/// Takes every event that is there, but at most `capacity`, and gives their `count`. Only the first of
/// `events` needs its `size` set. Since ABI 2.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_poll_all(
    lane: *mut spl_lane,
    events: *mut spl_event,
    capacity: usize,
    count: *mut usize,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers, and each output is within the array.
    unsafe {
        spl_lane::with_mut(lane, |state| {
            let (output, mut taken) = (Output::required(count, "count")?, 0);
            if capacity == 0 {
                return output.finish(0);
            }
            let first = StructOutput::required(events, "events")?;
            check_array(events.cast::<u8>(), capacity.saturating_mul(first.size()), "events")?;
            while taken < capacity {
                match state.lane.poll() {
                    Ok(Some(event)) => first.element(taken).finish(state.translate(Some(event)))?,
                    // A lane that fails goes on failing, so the next call says so.
                    Err(error) if taken == 0 => return Err(error.into()),
                    _ => break,
                }
                taken += 1;
            }
            output.finish(taken)
        })
    }
}

/// Takes the next event, waiting as the lane's idle policy says for `timeout_ns`, which may be 0 or
/// `SPL_FOREVER`. At the timeout the kind is `SPL_EVENT_NONE`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_wait(lane: *mut spl_lane, timeout_ns: u64, event: *mut spl_event) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe { next_event::<true>(lane, event, timeout_ns) }
}

/// Fails as the last failed completion that was taken from the queue did, so that `spl_last_error` has
/// its cause. It gives `SPL_OK` if there has been none. Since ABI 2.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_lane_last_failure(lane: *const spl_lane) -> spl_status {
    // SAFETY: the header's conventions cover the pointer.
    unsafe { spl_lane::with(lane, |state| state.last_failure.clone().map_or(Ok(()), |error| Err(error.into()))) }
}

/// Runs the body of a blocking function whose result is a completion.
///
/// # Safety
/// The pointers keep the header's conventions.
#[inline]
pub(crate) unsafe fn complete_on(
    lane: *mut spl_lane,
    result: ResultOutput,
    run: impl FnOnce(&mut LaneState) -> crate::guard::Result<Completion>,
) -> spl_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        spl_lane::with_mut(lane, |state| {
            let output = match result {
                ResultOutput::Maybe(pointer) => StructOutput::optional(pointer),
                ResultOutput::Always(pointer) => StructOutput::required(pointer, "result"),
            }?;
            let completion = run(state)?;
            output.finish_with(|event| describe(&mut state.holdings, completion, (0, Purpose::Plain), event))
        })
    }
}

/// Where a blocking function's result goes, and whether that may be null.
pub(crate) enum ResultOutput {
    Maybe(*mut spl_event),
    Always(*mut spl_event),
}
