//! A reader whose lane its caller drives, with its owner's process.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::de::DeserializeOwned;
use spinlane::{Engine, LaneConfig, Options, Path, Peer};

use super::cache::{BlockChooser, Cache, PIECE_BYTES, Pairs};
use super::node::{Node, PATIENCE};
use super::owner::Order;
use super::{Role, Run};
use crate::harness::Partner;

pub(super) struct Reader {
    pub(super) node: Node,
    pub(super) owner: Partner,
    pub(super) peer: Peer,
    pub(super) chooser: BlockChooser,
    /// That of the last pull.
    pub(super) path: Option<Path>,
    next_key: u64,
}

impl Reader {
    /// Both caches have this many blocks.
    pub(super) fn start(run: &Run<'_>, block_count: usize) -> Result<Self> {
        let owner = Role::Owner { job: run.job, block_count }.spawn()?;
        let cache = Cache::zeroed(run.options.data.device, block_count, PIECE_BYTES)?;
        Self::connect(Node::new(&Engine::new()?, LaneConfig::new(), run.job, cache)?, owner)
    }

    /// It pulls every block once, so that no later pull is the first to touch a page.
    pub(super) fn connect(mut node: Node, owner: Partner) -> Result<Self> {
        owner.control_socket.set_timeout(3 * PATIENCE)?;
        let (peer, block_count) = (node.connect(&owner.control_socket.recv()?)?, node.cache.block_count);
        let mut reader = Self { node, owner, peer, chooser: BlockChooser::new(block_count), path: None, next_key: 0 };
        let pairs = reader.chooser.choose(block_count);
        reader.time_pulls(&pairs, block_count, |_| Ok(()))?;
        reader.node.cache.check(&pairs)?;
        Ok(reader)
    }

    pub(super) fn tell<T: DeserializeOwned>(&self, order: &Order) -> Result<T> {
        self.owner.control_socket.swap(order)
    }

    /// Returns the keys, once all the offers are open.
    pub(super) fn have_offered<'a>(&mut self, lists: impl Iterator<Item = &'a [u32]>) -> Result<Range<u64>> {
        let (first_key, lists) = (self.next_key, lists.map(<[u32]>::to_vec).collect::<Vec<_>>());
        self.next_key += lists.len() as u64;
        self.tell::<()>(&Order::Offer { first_key, lists })?;
        self.renew_last()?;
        Ok(first_key..self.next_key)
    }

    /// Afterwards the owner's lane is awake.
    pub(super) fn renew_last(&mut self) -> Result<()> {
        let key = (self.next_key - 1).to_le_bytes();
        Ok(self.node.lane.renew_blocking(self.peer, &key, 100 * PATIENCE, &Options::new().timeout(PATIENCE))?)
    }

    /// Returns once the offers have succeeded.
    pub(super) fn release(&mut self, keys: Range<u64>) -> Result<()> {
        keys.clone().try_for_each(|key| self.node.release(self.peer, key))?;
        keys.clone().try_for_each(|_| self.node.complete().map(drop))?;
        self.tell(&Order::AwaitOffers(keys.count()))
    }

    /// Pulls the pairs, as leases of `blocks` each. The time is from the first call to the last completion.
    /// `prepare` runs between the offers and the pulls.
    pub(super) fn time_pulls(
        &mut self,
        pairs: &Pairs,
        blocks: usize,
        prepare: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<Duration> {
        let keys = self.have_offered(pairs.from.chunks(blocks))?;
        prepare(self)?;
        let start = Instant::now();
        for (key, ids) in keys.clone().zip(pairs.to.chunks(blocks)) {
            self.node.pull(self.peer, key, ids)?;
        }
        for _ in keys.clone() {
            self.path = self.node.complete()?.path;
        }
        let time = start.elapsed();
        self.release(keys)?;
        Ok(time)
    }

    pub(super) fn path_name(&self) -> String {
        self.path.map_or("none".into(), |path| path.to_string())
    }
}
