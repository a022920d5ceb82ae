//! The connections that an endpoint asks its control threads to make.

use std::sync::Arc;

use crate::error::{Error, ErrorKind, Result};
use crate::ops::{Path, Subject};
use crate::relay::context::{LinkContext, Role};
use crate::relay::to_endpoint::DialPurpose;
use crate::relay::transport::nixl::config::lacks_nixl;
use crate::relay::transport::nixl::to_control::{DialTarget, ToNixlControl};
use crate::relay::transport::shm::control::{Dial, ToControl};
use crate::relay::wire::address::Address;
use crate::relay::wire::metadata::Metadata;
use crate::threads::Mailbox;

pub(crate) struct Dialer {
    nixl: Option<Arc<Mailbox<ToNixlControl>>>,
    /// The incarnations that gets are connecting to.
    owners: Vec<u64>,
}

impl Dialer {
    pub(crate) fn new(nixl: Option<Arc<Mailbox<ToNixlControl>>>) -> Self {
        Self { nixl, owners: Vec::new() }
    }

    pub(crate) fn start_connect(&self, cx: &mut LinkContext<'_>, op: u16) {
        let purpose = purpose_of(cx, op);
        explain_time_out(cx, op, "");
        self.dial(cx, op, purpose).unwrap_or_else(|error| cx.fail(op, error));
    }

    /// Has the owner of a get's ticket connected to, unless that is under way.
    pub(crate) fn dial_owner(&mut self, cx: &mut LinkContext<'_>, op: u16, owner: u64) -> Result<()> {
        if !self.owners.contains(&owner) {
            self.dial(cx, op, DialPurpose::Get { owner })?;
            self.owners.push(owner);
        }
        Ok(())
    }

    /// The connection to that owner has been made, or has failed.
    pub(crate) fn forget_owner(&mut self, owner: u64) {
        self.owners.retain(|&other| other != owner);
    }

    fn dial(&self, cx: &mut LinkContext<'_>, op: u16, purpose: DialPurpose) -> Result<()> {
        let may_use_shm = !matches!(cx.op(op).path, Some(Path::Nixl | Path::NixlStaged));
        let target = match &mut cx.lane.ops.arguments(op).subject {
            Subject::Metadata(bytes) => DialTarget::Metadata(Arc::new(Metadata::decode(&std::mem::take(bytes))?)),
            Subject::Address(address) | Subject::Listener(address) => {
                DialTarget::Listener(Address::from_bytes(address)?)
            }
            Subject::Ticket(ticket) => DialTarget::Listener(Address::from_bytes(&ticket.address)?),
            _ => unreachable!("a connect and a get say whom they want"),
        };
        self.post_dial(cx, target, purpose, may_use_shm)
    }

    pub(crate) fn dial_address(&self, cx: &LinkContext<'_>, address: Address, purpose: DialPurpose) -> Result<()> {
        self.post_dial(cx, DialTarget::Listener(address), purpose, true)
    }

    fn post_dial(
        &self,
        cx: &LinkContext<'_>,
        target: DialTarget,
        purpose: DialPurpose,
        mut may_use_shm: bool,
    ) -> Result<()> {
        if let DialTarget::Listener(address) = target {
            may_use_shm &= address.allows_shm();
            if !address.is_on_network() || (may_use_shm && self.nixl.is_none()) {
                cx.links.control.post(ToControl::Dial(cx.links.endpoint, Dial { address, purpose, is_found: false }));
                return Ok(());
            }
        }
        self.nixl.as_ref().ok_or_else(lacks_nixl)?.post(ToNixlControl::Dial { purpose, target, may_use_shm });
        Ok(())
    }

    /// Whether something still waits for the connection of a connect or a get.
    pub(crate) fn is_wanted(cx: &LinkContext<'_>, purpose: DialPurpose) -> bool {
        let DialPurpose::Connect { op, generation, .. } = purpose else { return true };
        cx.active.by_slot.get(op).is_some_and(|active| (active.role, active.generation) == (Role::Connect, generation))
    }

    /// Keeps the reason, in case the connect runs out of time.
    pub(crate) fn on_try_failed(cx: &mut LinkContext<'_>, purpose: DialPurpose, error: &Error) {
        if let DialPurpose::Connect { op, .. } = purpose
            && Self::is_wanted(cx, purpose)
        {
            explain_time_out(cx, op, &format!(": {error}"));
        }
    }

    /// Starts a connect over, at the address that its caller gave. It needs no pause, since each time follows
    /// the end of an endpoint that was listening.
    pub(crate) fn dial_again(&self, cx: &mut LinkContext<'_>, purpose: DialPurpose, error: Error) {
        if let DialPurpose::Connect { op, .. } = purpose
            && Self::is_wanted(cx, purpose)
        {
            // Metadata names one incarnation, which has no successor.
            if matches!(cx.lane.ops.arguments(op).subject, Subject::Metadata(_)) {
                return cx.fail(op, error);
            }
            Self::on_try_failed(cx, purpose, &error);
            self.dial(cx, op, purpose).unwrap_or_else(|error| cx.fail(op, error));
        }
    }

    /// Completes a connect with its link.
    pub(crate) fn end_connect(&self, cx: &mut LinkContext<'_>, op: u16, result: Result<u16>) {
        match result {
            Ok(link) => {
                cx.lane.ops.outcome(op).peer = cx.links[link].peer;
                cx.finish(op, Ok(()));
            }
            Err(error) => {
                self.stop_connect(cx, op);
                let error = match &cx.lane.ops.arguments(op).subject {
                    Subject::Listener(address) => explain_single_try(&String::from_utf8_lossy(address), error),
                    _ => error,
                };
                cx.fail(op, error);
            }
        }
    }

    /// Tells the control threads to give up on a connect.
    pub(crate) fn stop_connect(&self, cx: &mut LinkContext<'_>, op: u16) {
        let purpose = purpose_of(cx, op);
        self.stop(cx, purpose);
    }

    pub(crate) fn stop(&self, cx: &LinkContext<'_>, purpose: DialPurpose) {
        cx.links.control.post(ToControl::StopDialing(cx.links.endpoint, purpose));
        self.nixl.iter().for_each(|nixl| nixl.post(ToNixlControl::StopDialing(purpose)));
    }
}

/// What the failure of a dial that does not wait for a listener says. There never was a peer that could be gone.
pub(crate) fn explain_single_try(address: &str, error: Error) -> Error {
    match error.kind() {
        ErrorKind::PeerGone => Error::new(ErrorKind::Unreachable, format!("nothing listens at {address}")),
        _ => error,
    }
}

/// Records what a connect is to say if it runs out of time.
fn explain_time_out(cx: &mut LinkContext<'_>, op: u16, detail: &str) {
    let place = match &cx.lane.ops.arguments(op).subject {
        Subject::Address(address) | Subject::Listener(address) => String::from_utf8_lossy(address),
        _ => "the endpoint of that metadata".into(),
    };
    let text = format!("nothing answered at {place} in time{detail}");
    cx.lane.ops.explain(op, Error::new(ErrorKind::TimedOut, text));
}

fn purpose_of(cx: &mut LinkContext<'_>, op: u16) -> DialPurpose {
    let waits_for_listener = !matches!(cx.lane.ops.arguments(op).subject, Subject::Listener(_));
    DialPurpose::Connect { op, generation: cx.op(op).generation, waits_for_listener }
}
