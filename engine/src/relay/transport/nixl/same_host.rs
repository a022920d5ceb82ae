//! Finding the Unix socket of an endpoint that listens at `auto://` on this host.

use std::sync::Arc;

use rustix::io::Errno;

use super::config::lacks_nixl;
use super::rendezvous;
use super::silence::SilenceTimer;
use super::token::Token;
use crate::error::{Error, ErrorKind, Result};
use crate::net::{check_peer_user, is_this_host};
use crate::relay::to_endpoint::{DialPurpose, ToEndpoint};
use crate::relay::wire::address::Address;
use crate::sys::socket::Socket;

/// Asks a listener which endpoint it is, for an endpoint that has no NIXL.
#[derive(Clone)]
pub(crate) struct SocketFinder {
    /// A bad `SPINLANE_TOKEN` fails only the dials that need it.
    token: Arc<Result<Token>>,
}

impl SocketFinder {
    pub(crate) fn new() -> Self {
        Self { token: Arc::new(Token::from_environment()) }
    }

    /// It blocks. Nothing is sent to another host, since no link could follow.
    pub(crate) fn find(&self, listener: &Address, purpose: DialPurpose, post: &dyn Fn(ToEndpoint)) -> Result<Address> {
        if let DialPurpose::Get { owner } = purpose
            && let Some(socket) = socket_of(owner)?
        {
            return Ok(socket);
        }
        let timer = SilenceTimer::start(purpose, post);
        let mut places = timer.resolve(listener.host_port())?;
        places.retain(|place| is_this_host(place.ip()));
        if places.is_empty() {
            return Err(needs_nixl());
        }
        let token = self.token.as_ref().as_ref().map_err(Error::clone)?;
        // An owner that has died since it answered has no socket either. Asking again tells that from another user.
        for _ in 0..2 {
            if let Some(socket) = socket_of(rendezvous::fetch(&places, token, &timer)?.profile.incarnation)? {
                return Ok(socket);
            }
        }
        Err(needs_nixl())
    }
}

/// What a connect or a get says if `find` has failed with `error`.
pub(crate) fn no_owner_here(listener: Address, error: &Error) -> Error {
    let text = match error.kind() {
        ErrorKind::Unavailable => format!("{listener}: {error}"),
        ErrorKind::PeerGone => format!("nothing listens at {listener}, and {}", lacks_nixl()),
        _ => format!("{listener}: {error}; {}", lacks_nixl()),
    };
    Error::new(ErrorKind::Unavailable, text)
}

fn needs_nixl() -> Error {
    let text = "that is another host or user, and the endpoint has no NIXL; open it with a NIXL configuration";
    Error::fixed(ErrorKind::Unavailable, text)
}

/// The socket of the endpoint with this incarnation, if it listens on this host as our user.
///
/// A shortage is an error, since a link would otherwise stay on the slower transport for good.
pub(super) fn socket_of(incarnation: u64) -> Result<Option<Address>> {
    let address = Address::anonymous(incarnation)?;
    match Socket::connect(&address.location()) {
        Ok(socket) => match check_peer_user(&socket, &[], |_| String::new()) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(None),
            checked => checked.map(|()| Some(address)),
        },
        Err(cause @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => Err(Error::system("connect", cause)),
        Err(_) => Ok(None),
    }
}
