//! How two sides connect, and learn what the other has.

use anyhow::{Error, Result, anyhow, bail, ensure};
use spinlane::{Endpoint, ErrorKind, Event, Options, Path, Peer};

use super::cases::{Halt, Outcome};
use super::link::Link;
use super::pair::Pair;
use super::profile::{Profile, RELEASE};
use super::side::Side;
use crate::transfer::{TOKEN_VARIABLE, details, report_refusal};

const SAME_RELEASE: &str = "run the same release of spinlane on both sides";

impl Side {
    /// A listener that `waits_for_ever` does so for its caller alone.
    pub(super) fn meet(mut self, waits_for_ever: bool) -> Result<Pair> {
        let peer = if self.settings.is_listener { self.accept(waits_for_ever)? } else { self.connect()? };
        let mut link = Link::new(&self, self.endpoint, peer);
        let release = link.swap(&mut self.lane, &RELEASE.to_owned())?;
        ensure!(release == RELEASE, "the other side is spinlane {release}, and this is {RELEASE}; {SAME_RELEASE}");
        let other: Profile = link.swap(&mut self.lane, &self.profile)?;

        let both_have_nixl = self.profile.nixl.clone().and(other.nixl.clone().map_err(Halt::at_other_side));
        let second_link = match self.second_endpoint.filter(|_| both_have_nixl.is_ok()) {
            Some(endpoint) => Some(self.link_over_nixl(&mut link, endpoint)?),
            None => both_have_nixl.err().map(Err),
        };
        Ok(Pair::new(self, other, link, second_link))
    }

    fn accept(&mut self, waits_for_ever: bool) -> Result<Peer> {
        loop {
            match self.lane.wait((!waits_for_ever).then(|| self.patience()))? {
                Some(Event::PeerJoined { peer, .. }) => return Ok(peer),
                Some(Event::PeerRefused { reason: reason @ ErrorKind::Incompatible, .. }) => {
                    bail!("refused the other side: {reason}; {SAME_RELEASE}")
                }
                Some(Event::PeerRefused { reason, .. }) => report_refusal(reason),
                Some(_) => {}
                None => bail!("the other side did not connect"),
            }
        }
    }

    fn connect(&mut self) -> Result<Peer> {
        let (address, patience) = (self.settings.address.of_relay(), self.patience());
        let explain = |error: spinlane::Error| match error.kind() {
            ErrorKind::TimedOut => anyhow!(
                "nothing answered at {address} within {} s{}; first start `spinlane check --listen {address}` there",
                patience.as_secs_f64(),
                details(&error)
            ),
            ErrorKind::PermissionDenied if address.starts_with("nixl") => {
                anyhow!("{error}; give both sides the same --token-file or {TOKEN_VARIABLE}")
            }
            ErrorKind::Incompatible => anyhow!("{error}; {SAME_RELEASE}"),
            ErrorKind::Full => anyhow!("{address} is busy with another check"),
            _ => Error::new(error).context(format!("cannot connect to {address}")),
        };
        self.lane.connect_blocking(self.endpoint, &address, &Options::new().timeout(patience)).map_err(explain)
    }

    /// Connects by metadata, so that nothing listens for a handshake.
    fn link_over_nixl(&mut self, link: &mut Link, endpoint: Endpoint) -> Result<Outcome<Link>> {
        let options = self.options().path(Path::Nixl);
        let peer = if self.settings.is_listener {
            let metadata = self.lane.metadata(endpoint)?;
            link.say(&mut self.lane, &metadata)?;
            match link.hear::<Outcome<()>>(&mut self.lane)? {
                Ok(()) => Ok(self.lane.accept_blocking(endpoint, Some(self.settings.timeout))?),
                Err(halt) => Err(halt.at_other_side()),
            }
        } else {
            let metadata: Vec<u8> = link.hear(&mut self.lane)?;
            let peer = self.lane.connect_by_metadata_blocking(endpoint, &metadata, &options).map_err(Halt::failed);
            link.say(&mut self.lane, &peer.as_ref().map(drop))?;
            peer
        };
        Ok(peer.map(|peer| Link::new(self, endpoint, peer)))
    }
}
