//! What other threads post to a lane's relay.

use std::sync::Arc;

use crossbeam::queue::SegQueue;

use super::core::EndpointCore;
use crate::ops::Endpoint;
use crate::relay::to_endpoint::{EndpointMailbox, ToEndpoint};
use crate::sys::poll::Waker;
use crate::threads::Mailbox;

pub(crate) struct RelayInbox {
    pub(crate) messages: Arc<Mailbox<(Endpoint, ToEndpoint)>>,
    /// There is one for each `Open` among the messages.
    opened: SegQueue<Box<EndpointCore>>,
}

impl RelayInbox {
    pub(crate) fn new(lane: &Arc<Waker>) -> Self {
        Self { messages: Arc::new(Mailbox::new(lane.clone())), opened: SegQueue::new() }
    }

    pub(crate) fn mailbox_of(&self, endpoint: Endpoint) -> EndpointMailbox {
        EndpointMailbox { endpoint, lane: self.messages.clone() }
    }

    /// Hands a new endpoint's core to the lane.
    pub(crate) fn post_opened(&self, endpoint: Endpoint, core: Box<EndpointCore>) {
        self.opened.push(core);
        self.messages.post((endpoint, ToEndpoint::Open));
    }

    pub(crate) fn take_opened(&self) -> Option<Box<EndpointCore>> {
        self.opened.pop()
    }
}
