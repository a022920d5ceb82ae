//! Which bytes of one cache's blocks go to which bytes of another's.
//!
//! The two sides of a lease each work this out from both caches' regions, and get the same strips in
//! the same order. One side's regions may be a peer's, so nothing is assumed of them.

use std::ops::Range;

use super::Slice;
use super::cursor::Strip;
use super::format::{Attention, HeadOrder};
use super::layout::KvRegion;
use crate::error::{Error, ErrorKind, Result};

/// Each region of a layer is compared with each of the other side's.
const MAX_ATTENTION_REGIONS: usize = 512;
const MAX_UNITS: u32 = 4096;

/// Blocks that differ in their tokens are copied in units of the largest size that divides both.
/// This is how many of those a block has on either side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Units {
    pub(crate) source: u32,
    pub(crate) destination: u32,
}

impl Units {
    pub(super) const WHOLE: Self = Self { source: 1, destination: 1 };
}

#[cold]
fn mismatch(text: String) -> Error {
    Error::new(ErrorKind::Mismatch, text)
}

#[cold]
fn unlike(what: &str, from: &KvRegion, to: &KvRegion) -> Error {
    let (layer, from, to) = (from.layer, from.format, to.format);
    mismatch(format!("layer {layer} differs in {what}: the source has {from}, and the destination {to}"))
}

#[cold]
fn other_layers(from: &[KvRegion], to: &[KvRegion]) -> Error {
    let describe = |regions: &[KvRegion]| match regions.first().zip(regions.last()) {
        Some((first, last)) => format!("{} regions in the layers {} to {}", regions.len(), first.layer, last.layer),
        None => "no region".into(),
    };
    mismatch(format!(
        "the layouts' layers differ: the source has {}, and the destination {}",
        describe(from),
        describe(to)
    ))
}

/// Gives `each` a layer, a strip of the source and the strip of the destination that it goes to. The
/// two have as many rows of the same length, and lie within their pieces.
pub(super) fn pair(
    from: &[KvRegion],
    to: &[KvRegion],
    slice: Option<Slice>,
    mut each: impl FnMut(u32, Strip, Strip),
) -> Result<Units> {
    let same_layer = |one: &KvRegion, other: &KvRegion| one.layer == other.layer;
    let is_attention = |regions: &[KvRegion]| regions.iter().all(|region| region.format.as_attention().is_some());
    let (mut to_layers, mut units) = (to.chunk_by(same_layer), None);
    for sources in from.chunk_by(same_layer) {
        let destinations = to_layers.next().filter(|destinations| destinations[0].layer == sources[0].layer);
        let destinations = destinations.ok_or_else(|| other_layers(from, to))?;
        let is_by_head = slice.is_none() && is_attention(sources) && is_attention(destinations);
        if !is_by_head && sources.len() != destinations.len() {
            return Err(other_layers(from, to));
        }
        let mut pair_regions = |source: &KvRegion, destination: &KvRegion| {
            if !source.format.has_dtype_of(&destination.format) {
                return Err(unlike("its dtype", source, destination));
            }
            let mut each = |from, to| each(source.layer, from, to);
            let own_units = match is_by_head {
                true => pair_heads(source, destination, &mut each),
                false => pair_pieces(source, destination, slice, &mut each),
            }?;
            match *units.get_or_insert(own_units) == own_units {
                true => Ok(()),
                false => Err(unlike("how its tokens compare from the other layers", source, destination)),
            }
        };
        match is_by_head {
            true => match_heads(sources, destinations, pair_regions),
            false => sources.iter().zip(destinations).try_for_each(|(from, to)| pair_regions(from, to)),
        }?;
    }
    units.filter(|_| to_layers.next().is_none()).ok_or_else(|| other_layers(from, to))
}

fn pair_pieces(
    from: &KvRegion,
    to: &KvRegion,
    slice: Option<Slice>,
    each: &mut impl FnMut(Strip, Strip),
) -> Result<Units> {
    if let Some(slice) = slice {
        slice.source.check_within(from.piece_bytes)?;
        slice.destination.check_within(to.piece_bytes)?;
    } else if from.piece_bytes != to.piece_bytes {
        let (layer, from, to) = (from.layer, from.piece_bytes, to.piece_bytes);
        return Err(mismatch(format!(
            "layer {layer} has pieces of {from} bytes in the source and {to} in the destination; copy a slice"
        )));
    } else if from.format != to.format {
        let heads = from.format.as_attention().zip(to.format.as_attention());
        if !heads.map_or_else(|| from.format.has_order_of(&to.format), |(from, to)| from == to) {
            return Err(unlike("the shape or the order of a block", from, to));
        }
    }
    each(Strip::of(from, slice.map(|slice| slice.source)), Strip::of(to, slice.map(|slice| slice.destination)));
    Ok(Units::WHOLE)
}

fn heads_of(region: &KvRegion) -> Range<u32> {
    region.format.as_attention().map_or(0..0, |attention| attention.heads)
}

fn common(one: &Range<u32>, other: &Range<u32>) -> Range<u32> {
    one.start.max(other.start)..one.end.min(other.end)
}

/// Finds the regions of one layer that share heads. Where several have the same head, such as its keys
/// and its values, the first pairs with the first.
fn match_heads(
    from: &[KvRegion],
    to: &[KvRegion],
    mut each: impl FnMut(&KvRegion, &KvRegion) -> Result<()>,
) -> Result<()> {
    let (count, mut has_pair) = (from.len().max(to.len()), false);
    if count > MAX_ATTENTION_REGIONS {
        return Err(Error::limit(
            ErrorKind::TooLarge,
            "the limit of regions with heads in a layer",
            count,
            MAX_ATTENTION_REGIONS,
        ));
    }
    let holders = |regions: &[KvRegion], head| regions.iter().filter(|region| heads_of(region).contains(&head)).count();
    for (source_index, source) in from.iter().enumerate() {
        for (destination_index, destination) in to.iter().enumerate() {
            let heads = common(&heads_of(source), &heads_of(destination));
            if heads.is_empty()
                || holders(&from[..source_index], heads.start) != holders(&to[..destination_index], heads.start)
            {
                continue;
            }
            let (layer, from, to) = (source.layer, holders(from, heads.start), holders(to, heads.start));
            if from != to {
                return Err(mismatch(format!(
                    "layer {layer} keeps a head in {from} parts, such as keys and values, in the source and in {to} in the destination"
                )));
            }
            each(source, destination)?;
            has_pair = true;
        }
    }
    if has_pair { Ok(()) } else { Err(unlike("its heads, of which none is on both sides", &from[0], &to[0])) }
}

/// How an attention piece is cut.
struct Grid<'a> {
    region: &'a KvRegion,
    attention: Attention,
    /// One head's values for one token.
    content_bytes: usize,
    head_stride: usize,
    token_stride: usize,
}

impl<'a> Grid<'a> {
    fn of(region: &'a KvRegion) -> Option<Self> {
        let attention = region.format.as_attention()?;
        let (tokens, heads) = (attention.tokens as usize, attention.heads.len());
        let content_bytes = region.piece_bytes / (tokens * heads);
        let (head_stride, token_stride) = match attention.order {
            HeadOrder::TokenMajor => (content_bytes, heads * content_bytes),
            HeadOrder::HeadMajor => (tokens * content_bytes, content_bytes),
        };
        (content_bytes > 0).then_some(Self { region, attention, content_bytes, head_stride, token_stride })
    }

    /// `rows` of `len` bytes, from this head's first token in each unit. Every number is within a piece.
    fn strip(&self, head: u32, unit_tokens: usize, (rows, len): (usize, usize), pitch: usize) -> Strip {
        let base = self.region.base + (head - self.attention.heads.start) as usize * self.head_stride;
        let is_whole_block = unit_tokens == self.attention.tokens as usize;
        let unit_bytes = if is_whole_block { 0 } else { (unit_tokens * self.token_stride) as u32 };
        let pitch = if rows > 1 { pitch as u32 } else { 0 };
        Strip { base, stride: self.region.block_stride, len, rows: rows as u32, pitch, unit_bytes }
    }
}

fn greatest_common_divisor(one: u32, other: u32) -> u32 {
    if other == 0 { one } else { greatest_common_divisor(other, one % other) }
}

fn pair_heads(from: &KvRegion, to: &KvRegion, each: &mut impl FnMut(Strip, Strip)) -> Result<Units> {
    let grids = Grid::of(from).zip(Grid::of(to)).ok_or_else(|| unlike("its format", from, to))?;
    let ((source, destination), content_bytes) = (&grids, grids.0.content_bytes);
    if destination.content_bytes != content_bytes {
        let (layer, to) = (from.layer, destination.content_bytes);
        return Err(mismatch(format!(
            "layer {layer} has {content_bytes} bytes for each head and token in the source, and {to} in the destination"
        )));
    }
    let tokens = greatest_common_divisor(source.attention.tokens, destination.attention.tokens);
    let units = Units { source: source.attention.tokens / tokens, destination: destination.attention.tokens / tokens };
    if units.source.max(units.destination) > MAX_UNITS {
        return Err(unlike("its tokens, which have too small a common divisor", from, to));
    }
    let (heads, tokens) = (common(&source.attention.heads, &destination.attention.heads), tokens as usize);
    let mut emit = |head, rows: usize, len: usize, pitches: [usize; 2]| {
        let shape = if pitches == [len; 2] { (1, rows * len) } else { (rows, len) };
        each(source.strip(head, tokens, shape, pitches[0]), destination.strip(head, tokens, shape, pitches[1]));
    };
    let (head_strides, token_strides) =
        ([source.head_stride, destination.head_stride], [source.token_stride, destination.token_stride]);
    if heads.len() == 1 || head_strides == [content_bytes; 2] {
        emit(heads.start, tokens, heads.len() * content_bytes, token_strides);
    } else if token_strides == [content_bytes; 2] {
        emit(heads.start, heads.len(), tokens * content_bytes, head_strides);
    } else {
        heads.for_each(|head| emit(head, tokens, content_bytes, token_strides));
    }
    Ok(units)
}
