//! What a lane keeps for each of its rpc clients.

use std::collections::HashMap;

use spinlane::rpc::Client;
use spinlane::{Buffer, Device, Lane};

use crate::errors::Result;

#[derive(Default)]
struct ClientState {
    operations: usize,
    /// Its Python object has gone, so it closes with its last operation.
    is_dropped: bool,
    /// Room for the largest reply, for the next call with no `out`.
    spare_reply: Option<Buffer>,
}

#[derive(Default)]
pub(crate) struct RpcClients(HashMap<Client, ClientState>);

impl RpcClients {
    pub(crate) fn on_started(&mut self, client: Client) {
        self.0.entry(client).or_default().operations += 1;
    }

    pub(crate) fn on_ended(&mut self, lane: Option<&mut Lane>, client: Client) {
        let Some(state) = self.0.get_mut(&client) else { return };
        state.operations -= 1;
        if state.is_dropped {
            self.on_dropped(lane, client);
        }
    }

    pub(crate) fn on_dropped(&mut self, lane: Option<&mut Lane>, client: Client) {
        match self.0.get_mut(&client).filter(|state| state.operations > 0) {
            Some(state) => state.is_dropped = true,
            // Nobody is left to hear of a failure.
            None => drop(self.close(lane, client)),
        }
    }

    /// Closing a client again, or after its lane, does nothing.
    pub(crate) fn close(&mut self, lane: Option<&mut Lane>, client: Client) -> Result<()> {
        self.0.remove(&client);
        match lane.filter(|lane| lane.rpc_info(client).is_ok()) {
            Some(lane) => Ok(lane.rpc_close(client)?),
            None => Ok(()),
        }
    }

    pub(crate) fn take_reply_room(&mut self, lane: &Lane, client: Client) -> Result<Buffer> {
        let len = lane.rpc_info(client)?.max_reply_bytes;
        match self.0.get_mut(&client).and_then(|state| state.spare_reply.take()) {
            Some(spare) if spare.len() == len => Ok(spare),
            _ => Ok(Buffer::zeroed(Device::Cpu, len)?),
        }
    }

    pub(crate) fn keep_reply_room(&mut self, client: Client, mut room: Buffer) {
        if let (Some(state), Ok(())) = (self.0.get_mut(&client), room.set_len(room.capacity())) {
            state.spare_reply = Some(room);
        }
    }
}
