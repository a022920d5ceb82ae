//! How the relay's formats grow.
//!
//! The first release ends a link on any packet, record or verb that it does not know. But it ignores
//! the spare words of `Ready`, and the bytes that follow NIXL's part of the metadata. Each side puts
//! its feature bits there, and a link uses a feature only if both sides have it. The first release
//! has none. A bit never changes its meaning, and unknown bits are ignored.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Features(pub(crate) u64);

impl Features {
    /// Over NIXL: a reader sends `Verify` after its read, and returns the parcel only once its own
    /// operation has succeeded. Without this, its return both asks and completes the send, so a
    /// reader that gives up before the answer loses a message whose send succeeds.
    pub(crate) const VERIFIED_READS: Self = Self(1);
    /// On one host: a sender may skip the barrier before it looks at the doorbell while its burst flag
    /// is raised, and a reader that sees that flag sleeps only briefly.
    pub(crate) const BURST_FLAG: Self = Self(2);
    /// Over NIXL: this side's network carries GPU memory at full speed. That depends on the host, so
    /// an endpoint adds this bit to its own metadata. Without it on both sides, a link stages by default.
    pub(crate) const GPU_DIRECT: Self = Self(4);
    /// Leases use a stream of messages in place of the mailbox, and on one host a cache can be exported.
    pub(crate) const LEASE_STREAM: Self = Self(8);
    /// Over NIXL: this side confirms a peer's new edition of its ranges, and reads ranges of any edition.
    pub(crate) const EDITIONS: Self = Self(16);
    /// On one host: this side sets its activity bit when it finds its link dormant.
    pub(crate) const DORMANT_LINKS: Self = Self(32);
    /// What every endpoint of this release has.
    pub(crate) const OURS: Self = Self(
        Self::VERIFIED_READS.0 | Self::BURST_FLAG.0 | Self::LEASE_STREAM.0 | Self::EDITIONS.0 | Self::DORMANT_LINKS.0,
    );

    #[inline]
    pub(crate) fn has(self, feature: Self) -> bool {
        self.0 & feature.0 != 0
    }

    pub(crate) fn with(self, feature: Self, has_it: bool) -> Self {
        if has_it { Self(self.0 | feature.0) } else { self }
    }

    /// What a link between the two sides may use.
    pub(crate) fn shared_with(self, theirs: Self) -> Self {
        Self(self.0 & theirs.0)
    }
}
