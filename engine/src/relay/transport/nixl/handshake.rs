//! Making a link over NIXL. The caller says `Hello`, and the other side answers `Welcome` or `Refusal`.
//! Loading a peer's metadata is slow, so none of this runs on a lane.

use super::agent::AgentState;
use super::link::{NixlLink, agent_name};
use crate::error::{Error, ErrorKind, Result};
use crate::relay::link::{Link, RemoteEndpoint};
use crate::relay::to_endpoint::DialPurpose;
use crate::relay::transport::Transport;
use crate::relay::wire::link_segment::Rings;
use crate::relay::wire::metadata::Metadata;
use crate::relay::wire::parcel_table::ParcelTable;
use crate::relay::wire::record::{Record, unnumbered};

/// Asks the endpoint that `metadata` describes for a link with this id.
pub(crate) fn call(state: &mut AgentState, id: u64, metadata: &Metadata, purpose: DialPurpose) -> Result<()> {
    if metadata.profile.incarnation == state.metadata.profile.incarnation {
        return Err(Error::invalid("an endpoint cannot reach itself over NIXL"));
    }
    let (link, own) = (make_link(state, id, metadata)?, state.encoded_metadata()?);
    greet(state, metadata, &unnumbered(id, Some(Record::Hello { secret: metadata.secret, metadata: &own })))?;
    state.calls.push((link, purpose));
    Ok(())
}

/// Gives up a call that has had no answer, if there is one.
pub(crate) fn cancel_call(state: &mut AgentState, purpose: DialPurpose) {
    let Some(call) = state.calls.iter().position(|(_, other)| *other == purpose) else { return };
    let (mut link, _) = state.calls.swap_remove(call);
    // It may have been welcomed just now.
    let nixl = link.transport.expect_nixl();
    nixl.hang_up();
    nixl.flush(&mut *state.network);
    state.release_remote(link.remote.incarnation);
}

pub(crate) fn answer_hello(state: &mut AgentState, id: u64, metadata: &[u8]) -> Result<()> {
    let metadata = Metadata::decode(metadata)?;
    if state.heartbeats.contains_key(&id) || metadata.profile.incarnation == state.metadata.profile.incarnation {
        return Err(ErrorKind::Protocol.into());
    }
    match make_link(state, id, &metadata) {
        Ok(link) => {
            greet(state, &metadata, &unnumbered(id, Some(Record::Welcome {})))?;
            state.add_arrival(link, None);
            Ok(())
        }
        Err(error) => {
            greet(state, &metadata, &unnumbered(id, Some(Record::Refusal { reason: error.kind().code() as u8 })))?;
            state.release_remote(metadata.profile.incarnation);
            Err(error)
        }
    }
}

/// Loads a peer for one more link, and sends it a first notification.
fn greet(state: &mut AgentState, metadata: &Metadata, greeting: &[u8]) -> Result<()> {
    let (incarnation, name) = (metadata.profile.incarnation, agent_name(metadata.profile.incarnation));
    state.retain_remote(metadata)?;
    // An older link's connection may have broken. NIXL drops it on finding that out.
    let sent = state.network.notify(&name, greeting).or_else(|_| {
        state.load(metadata)?;
        state.network.notify(&name, greeting).map_err(Error::from)
    });
    sent.inspect_err(|_| state.release_remote(incarnation))
}

fn make_link(state: &AgentState, id: u64, metadata: &Metadata) -> Result<Box<Link>> {
    let peers = state.heartbeats.len() + state.calls.len() + 1;
    if peers > state.max_peers {
        return Err(Error::limit(ErrorKind::Full, "the endpoint's limit of peers", peers, state.max_peers));
    }
    // We alone claim in our copy of the peer's table, so any number will do. The lane gives the peer its own.
    let remote =
        RemoteEndpoint::new(&metadata.profile, ParcelTable::private(metadata.profile.slots)?, 1, metadata.features);
    let (rings, mirror) = Rings::mirrored()?;
    let nixl = NixlLink::new(id, metadata.clone(), mirror, &state.metadata);
    Ok(Link::new(rings, remote, 0, Transport::Nixl(nixl)))
}
