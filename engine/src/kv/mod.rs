//! KV caches: their layouts, what a copy selects of them, and cursors over the selected pieces.

mod cache;
mod chunk;
mod cursor;
mod description;
mod format;
mod last_pairing;
mod layout;
mod lease;
mod pairing;
mod plan;
mod selection;
mod view;

pub use cache::{KvCache, MemoryKind};
pub use layout::{KvLayout, KvRegion, KvShape, LayerOrder};
pub use selection::{Blocks, Pieces, Slice};
pub use view::KvView;

pub(crate) use chunk::{ChunkMemory, ChunkMove};
pub(crate) use cursor::{BlockCursor, BlockMajor, RangeCursor, max_runs, next_run};
pub(crate) use description::{PeerRegions, RegionPlace, put_shapes};
pub(crate) use lease::PullTerms;
pub(crate) use plan::{Plan, Plans};
pub(crate) use selection::{BlockSet, Rows};
