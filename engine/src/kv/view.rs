//! Strided tensors, and the regions that they are cut into.

use std::cmp::Reverse;

use super::format::{Attention, HeadOrder, MAX_AXES, PieceFormat};
use super::layout::{KvLayout, KvRegion};
use crate::error::{Error, Result, check_range};
use crate::memory::{DType, Device, TensorInfo};

/// One tensor of a KV cache, as a framework describes it. [`KvLayout::of_views`] makes a layout of them.
///
/// Without [`dims`](Self::dims), the first dimension is the block, and a block is dense in some order of
/// the others. Only the second of four dimensions may lie outside it, as a head does in two of vLLM's layouts.
/// Such a view exchanges whole blocks with one of the same dtype and order in memory. If its
/// dtype is `U8` or `I8` it is plain bytes, which match any piece of their length.
///
/// ```
/// use spinlane::{DType, Device, KvLayout, KvView};
///
/// // The heads 4 to 7 of a model: 100 blocks of 16 tokens, which lie token by token.
/// let mut memory = vec![0u16; 100 * 16 * 4 * 128];
/// let view = KvView::new(memory.as_mut_ptr().cast(), DType::BF16, &[100, 4, 16, 128], &[8192, 128, 512, 1]);
/// let layout = KvLayout::of_views(Device::Cpu, &[view.dims("BHNC").first_head(4)])?;
/// # Ok::<(), spinlane::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct KvView<'a> {
    base: usize,
    dtype: DType,
    shape: &'a [u64],
    strides: &'a [i64],
    dims: Option<&'a str>,
    first_head: u32,
    layer: u32,
    group: u32,
}

impl<'a> KvView<'a> {
    /// A view of layer 0 in group 0. Strides count elements, and none stand for row-major order.
    pub fn new(base: *mut u8, dtype: DType, shape: &'a [u64], strides: &'a [i64]) -> Self {
        Self { base: base as usize, dtype, shape, strides, dims: None, first_head: 0, layer: 0, group: 0 }
    }

    /// Names each dimension with a letter, in either case. Two caches that both do so may differ in
    /// their heads, their order in memory and, for a pull, their tokens in a block.
    ///
    /// | Letter | Dimension | How many |
    /// |---|---|---|
    /// | `B` | block | one |
    /// | `H` | head | one at most |
    /// | `N` | token | one at most |
    /// | `C` | content: what one head has for one token | any |
    /// | `K` | any other, such as K/V. It counts as content if it lies within a token | any |
    pub fn dims(self, dims: &'a str) -> Self {
        Self { dims: Some(dims), ..self }
    }

    /// The number of its first head among those of all tensor-parallel ranks: 0 unless set. It needs `dims`.
    pub fn first_head(self, first_head: u32) -> Self {
        Self { first_head, ..self }
    }

    /// The model's layer that it belongs to.
    pub fn layer(self, layer: u32) -> Self {
        Self { layer, ..self }
    }

    /// The group, from 0 to 255, whose block ids it shares.
    pub fn group(self, group: u32) -> Self {
        Self { group, ..self }
    }

    fn roles(&self) -> Result<Vec<DimensionRole>> {
        let rank = self.shape.len();
        let Some(dims) = self.dims else {
            if self.first_head != 0 {
                return Err(Error::invalid("first_head is set, so dims must say which dimension has the heads"));
            }
            return Ok((0..rank)
                .map(|axis| if axis == 0 { DimensionRole::Block } else { DimensionRole::Other })
                .collect());
        };
        let count = dims.chars().count();
        if count != rank {
            return Err(Error::invalid(format!("dims has {count} letters, but the tensor has {rank} dimensions")));
        }
        let roles = dims.chars().map(DimensionRole::of_letter).collect::<Result<Vec<_>>>()?;
        let count_of = |wanted| roles.iter().filter(|&&role| role == wanted).count();
        if count_of(DimensionRole::Block) != 1
            || count_of(DimensionRole::Head) > 1
            || count_of(DimensionRole::Token) > 1
        {
            return Err(Error::invalid(format!(
                "dims is {dims:?}, but it needs one B, and has one H and one N at most"
            )));
        }
        Ok(roles)
    }

    /// The dimensions that have more than one entry, from the innermost in memory. No two elements
    /// share an address, and the distance between any two fits in 63 bits.
    fn dimensions(&self) -> Result<Vec<Dimension>> {
        let Self { shape, strides, .. } = *self;
        check_range("the number of dimensions", shape.len(), 0..=TensorInfo::MAX_RANK)?;
        if shape.is_empty() || shape.contains(&0) || self.dtype.bits == 0 {
            return Err(Error::invalid("a cache's tensor needs a dimension of blocks, and some bytes"));
        }
        if ![0, shape.len()].contains(&strides.len()) {
            return Err(Error::invalid(format!("there are {} extents, but {} strides", shape.len(), strides.len())));
        }
        let mut dimensions = Vec::new();
        for (axis, role) in self.roles()?.into_iter().enumerate().filter(|&(axis, _)| shape[axis] > 1) {
            let stride = match strides.get(axis) {
                None => shape[axis + 1..].iter().fold(1, |count: u64, &extent| count.saturating_mul(extent)),
                Some(&stride @ 1..) => stride as u64,
                Some(stride) => {
                    let text = format!("dimension {axis} has the stride {stride}, but strides must be positive");
                    return Err(Error::invalid(text));
                }
            };
            let stride_bits = stride.saturating_mul(self.dtype.bits.into());
            dimensions.push(Dimension { axis, role, extent: shape[axis], stride_bits });
        }
        dimensions.sort_by_key(|dimension| dimension.stride_bits);
        let mut span_bits = u64::from(self.dtype.bits);
        for &Dimension { axis, extent, stride_bits, .. } in &dimensions {
            if stride_bits < span_bits {
                let text =
                    format!("the entries of dimension {axis} overlap: its stride is less than one of them spans");
                return Err(Error::invalid(text));
            }
            span_bits = span_bits.saturating_add((extent - 1).saturating_mul(stride_bits));
            if span_bits > i64::MAX as u64 {
                return Err(Error::invalid("the tensor runs past the end of memory"));
            }
        }
        Ok(dimensions)
    }

    fn cut(&self) -> Result<Cut> {
        let mut piece = self.dimensions()?;
        let mut outside = piece.split_off(piece_rank(&piece, self.dtype, self.dims.is_some()));
        let block = outside.extract_if(.., |dimension| dimension.role == DimensionRole::Block).next();
        // Heads vary fastest, so that all the regions of K come before those of V.
        outside.sort_by_key(|dimension| (dimension.role != DimensionRole::Head, Reverse(dimension.axis)));
        let format = match self.dims {
            Some(_) => PieceFormat::attention(self.dtype, self.attention(&piece, &outside)?),
            None => self.elements(&piece, &outside)?,
        };
        let is_plain = self.dims.is_none() && [DType::U8, DType::I8].contains(&self.dtype);
        let (format, byte_format) = if is_plain { (PieceFormat::default(), Some(format)) } else { (format, None) };
        let piece_bits = piece.last().map_or(self.dtype.bits.into(), Dimension::bits);
        let steps =
            piece.iter().filter(|dimension| matches!(dimension.role, DimensionRole::Head | DimensionRole::Token));
        if piece_bits % 8 != 0 || steps.chain(&outside).chain(&block).any(|step| step.stride_bits % 8 != 0) {
            return Err(Error::invalid("each block, head and token must be a whole number of bytes"));
        }
        let (block_count, block_bits) = block.map_or((1, piece_bits), |block| (block.extent, block.stride_bits));
        let first =
            KvRegion::new(self.base as *mut u8, block_bits as usize / 8, piece_bits as usize / 8, block_count as usize);
        Ok(Cut {
            first: KvRegion { format, byte_format, ..first.layer(self.layer).group(self.group) },
            dtype: self.dtype,
            outside,
        })
    }

    /// What the first region of a view with `dims` holds.
    fn attention(&self, piece: &[Dimension], outside: &[Dimension]) -> Result<Attention> {
        let depth = |dimension: &Dimension| match dimension.role {
            DimensionRole::Content => (0, Reverse(dimension.axis)),
            DimensionRole::Other => (1, Reverse(dimension.axis)),
            _ => (2, Reverse(0)),
        };
        if !piece.is_sorted_by_key(depth)
            || outside.iter().any(|step| matches!(step.role, DimensionRole::Token | DimensionRole::Content))
        {
            return Err(Error::invalid(
                "a block must be contiguous as [token, head, content] or [head, token, content], or each of its \
                 heads as [token, content]; without dims, it may be dense in any order",
            ));
        }
        let extent_of = |dimensions: &[Dimension], role| {
            dimensions.iter().find(|dimension| dimension.role == role).map_or(1, |dimension| dimension.extent)
        };
        let (tokens, heads) = (extent_of(piece, DimensionRole::Token), extent_of(piece, DimensionRole::Head));
        let last_head = u64::from(self.first_head) + heads * extent_of(outside, DimensionRole::Head) - 1;
        check_range("the last head's number", last_head as usize, 0..=u32::MAX as usize - 1)?;
        check_range("the number of tokens in a block", tokens as usize, 1..=u32::MAX as usize)?;
        let is_token_major = heads > 1 && piece.last().is_some_and(|outermost| outermost.role == DimensionRole::Token);
        let order = if is_token_major { HeadOrder::TokenMajor } else { HeadOrder::HeadMajor };
        Ok(Attention { order, tokens: tokens as u32, heads: self.first_head..self.first_head + heads as u32 })
    }

    /// What each region of a view without `dims` holds.
    fn elements(&self, piece: &[Dimension], outside: &[Dimension]) -> Result<PieceFormat> {
        if outside.iter().any(|dimension| (self.shape.len(), dimension.axis) != (4, 1)) {
            return Err(Error::invalid(
                "each block of a cache's tensor must be contiguous, in some order of its dimensions; give K and V \
                 separately, or name the dimensions with dims",
            ));
        }
        let mut piece: Vec<_> = piece.iter().rev().copied().collect();
        let place = |piece: &[Dimension], index: usize| piece.iter().filter(|at| at.axis < piece[index].axis).count();
        // Merging dimensions that follow each other for the caller too hides no transposition.
        while piece.len() > MAX_AXES {
            let follows = |&index: &usize| place(&piece, index) == place(&piece, index - 1) + 1;
            let index = (1..piece.len()).rfind(follows).unwrap_or(piece.len() - 1);
            piece[index - 1].extent *= piece.remove(index).extent;
        }
        // A piece with a greater extent is too large for a region.
        let extent = |index: usize| u32::try_from(piece[index].extent).unwrap_or(u32::MAX);
        let dimensions: Vec<_> = (0..piece.len()).map(|index| (extent(index), place(&piece, index) as u8)).collect();
        Ok(PieceFormat::elements(self.dtype, &dimensions))
    }
}

impl KvLayout {
    /// The layout of these tensors, which lie on one device. Each gives a region, or one for every head and
    /// every index of `K` that lies outside the dense part of a block. There may be 65,536 regions in all.
    pub fn of_views(device: Device, views: &[KvView<'_>]) -> Result<Self> {
        let cut =
            |view: &KvView<'_>| view.cut().map_err(|error| Error::invalid(format!("layer {}: {error}", view.layer)));
        let cuts = views.iter().map(cut).collect::<Result<Vec<_>>>()?;
        Self::new(device, cuts.iter().flat_map(Cut::regions))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum DimensionRole {
    Block,
    Head,
    Token,
    Content,
    Other,
}

impl DimensionRole {
    fn of_letter(letter: char) -> Result<Self> {
        match letter.to_ascii_uppercase() {
            'B' => Ok(Self::Block),
            'H' => Ok(Self::Head),
            'N' => Ok(Self::Token),
            'C' => Ok(Self::Content),
            'K' => Ok(Self::Other),
            _ => Err(Error::invalid(format!(
                "dims has {letter:?}, but its letters are B for block, H for head, N for token, C for content and K \
                 for any other"
            ))),
        }
    }
}

#[derive(Clone, Copy)]
struct Dimension {
    /// Its place in the caller's shape.
    axis: usize,
    role: DimensionRole,
    extent: u64,
    /// In bits, since an element may have less than a byte.
    stride_bits: u64,
}

impl Dimension {
    fn bits(&self) -> u64 {
        self.extent * self.stride_bits
    }
}

/// How many of the innermost dimensions make up a piece.
fn piece_rank(dimensions: &[Dimension], dtype: DType, is_named: bool) -> usize {
    let token = dimensions.iter().position(|dimension| dimension.role == DimensionRole::Token);
    let mut dense_bits = u64::from(dtype.bits);
    let is_in_piece = |&(index, dimension): &(usize, &Dimension)| {
        let is_dense = std::mem::replace(&mut dense_bits, dimension.bits()) == dimension.stride_bits;
        // K and V get their own regions even if they lie back to back, so that they pair with any that lie apart.
        let is_apart = is_named && dimension.role == DimensionRole::Other && token.is_none_or(|token| token < index);
        is_dense && !is_apart && dimension.role != DimensionRole::Block
    };
    dimensions.iter().enumerate().take_while(is_in_piece).count()
}

/// A view's first region, and the dimensions along which it repeats, from the one that varies fastest.
struct Cut {
    first: KvRegion,
    dtype: DType,
    outside: Vec<Dimension>,
}

impl Cut {
    fn regions(&self) -> impl Iterator<Item = KvRegion> {
        (0..self.outside.iter().map(|dimension| dimension.extent).product()).map(|mut number: u64| {
            let mut region = self.first;
            for dimension in &self.outside {
                let index = number % dimension.extent;
                number /= dimension.extent;
                // What saturates here fails the region's check.
                region.base = region.base.saturating_add((index * dimension.stride_bits / 8) as usize);
                if let Some(first) = region.format.as_attention().filter(|_| dimension.role == DimensionRole::Head) {
                    let head = first.heads.start + index as u32;
                    region.format = PieceFormat::attention(self.dtype, Attention { heads: head..head + 1, ..first });
                }
            }
            region
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;

    const BASE: usize = 1 << 20;
    const F4: DType = DType { code: 17, bits: 4 };

    fn extent_of(letter: char) -> u64 {
        [('L', 7), ('B', 5), ('K', 2), ('H', 3), ('N', 4), ('C', 6)].iter().find(|pair| pair.0 == letter).unwrap().1
    }

    /// The shape and strides of `dims`, in memory that is dense in the order `memory`.
    fn strided(dims: &str, memory: &str) -> (Vec<u64>, Vec<i64>) {
        let stride = |letter| memory.split_once(letter).unwrap().1.chars().map(extent_of).product::<u64>() as i64;
        dims.chars().map(|letter| (extent_of(letter), stride(letter))).unzip()
    }

    fn view<'a>(dtype: DType, shape: &'a [u64], strides: &'a [i64]) -> KvView<'a> {
        KvView::new(BASE as *mut u8, dtype, shape, strides)
    }

    fn regions(view: KvView<'_>) -> Vec<KvRegion> {
        KvLayout::of_views(Device::Cpu, &[view]).unwrap().regions
    }

    fn format_of(shape: &[u64], strides: &[i64]) -> PieceFormat {
        regions(view(DType::F16, shape, strides))[0].format
    }

    /// The address of each token of each head in a block, by the index of K, as the regions have it.
    fn addresses(regions: &[KvRegion], block: usize, head: u32) -> Vec<Vec<usize>> {
        let of_region = |region: &KvRegion| {
            let Attention { order, tokens, heads } = region.format.as_attention()?;
            let (index, tokens) = (heads.clone().position(|other| other == head)?, tokens as usize);
            let content_bytes = region.piece_bytes / tokens / heads.len();
            let place = |token| match order {
                HeadOrder::TokenMajor => token * heads.len() + index,
                HeadOrder::HeadMajor => index * tokens + token,
            };
            let start = region.base + block * region.block_stride;
            Some((0..tokens).map(|token| start + place(token) * content_bytes).collect())
        };
        regions.iter().filter_map(of_region).collect()
    }

    #[test]
    fn regions_find_every_token_of_every_head_where_the_strides_put_it() {
        let together = [("LBNHC", 1), ("LBHNC", 1), ("BLNHC", 1), ("BLHNC", 1), ("BHLNC", 3), ("LHBNC", 3)];
        let apart = [("KBNHC", 2), ("BKNHC", 2), ("BKHNC", 2), ("BHKNC", 6), ("HKBNC", 6)];
        let cases = together.map(|case| ("BHNC", case)).into_iter().chain(apart.map(|case| ("KBNHC", case)));
        for (dims, (memory, count)) in cases {
            let (shape, strides) = strided(dims, memory);
            let lower_case = dims.to_lowercase();
            let regions = regions(view(DType::BF16, &shape, &strides).dims(&lower_case).first_head(9));
            assert_eq!(regions.len(), count, "{memory}");
            assert!(regions.iter().all(|region| region.block_count == 5));
            let step = |letter| dims.find(letter).map_or(0, |axis| 2 * strides[axis] as usize);
            for (block, head) in [(0, 0), (4, 1), (2, 2)] {
                let start = BASE + block * step('B') + head * step('H');
                let tokens = |part| (0..4).map(|token| start + part * step('K') + token * step('N')).collect();
                let expected: Vec<Vec<_>> = (0..dims.len() - 3).map(tokens).collect();
                assert_eq!(addresses(&regions, block, 9 + head as u32), expected, "{memory}");
            }
        }
    }

    #[test]
    fn without_dims_the_regions_lie_in_the_same_places() {
        for memory in ["LBNHC", "LBHNC", "BLNHC", "BLHNC", "BHLNC", "LHBNC"] {
            let (shape, strides) = strided("BHNC", memory);
            let bytes = view(DType::U8, &shape, &strides).layer(3).group(1);
            let plain = |region| KvRegion { format: PieceFormat::default(), byte_format: None, ..region };
            let [unnamed, named] = [bytes, bytes.dims("BHNC")].map(regions);
            assert!(unnamed.iter().all(|region| region.format == PieceFormat::default()));
            assert!(unnamed.into_iter().map(plain).eq(named.into_iter().map(plain)), "{memory}");
        }
    }

    #[test]
    fn padded_pages_latents_and_packed_elements_have_one_region() {
        for (view, block_stride, piece_bytes) in [
            (view(DType::F16, &[5, 3, 4, 6], &[100, 6, 18, 1]).dims("BHNC"), 200, 144),
            (view(DType::F16, &[5, 4, 6], &[]).dims("BNC"), 48, 48),
            (view(DType::F16, &[5, 3, 4, 2, 6], &[]).dims("BHNKC"), 288, 288),
            (view(DType::F16, &[1, 1, 4], &[0, -1, 1]), 8, 8),
            (view(DType::F32, &[5], &[]), 4, 4),
            (view(F4, &[5, 4, 6], &[]).dims("BNC"), 12, 12),
        ] {
            let sizes: Vec<_> = regions(view).iter().map(|region| (region.block_stride, region.piece_bytes)).collect();
            assert_eq!(sizes, [(block_stride, piece_bytes)], "{view:?}");
        }
    }

    #[test]
    fn a_format_tells_orders_apart_but_not_flattened_shapes() {
        let plain = format_of(&[5, 4, 4, 6], &[]);
        assert!(plain.has_order_of(&format_of(&[9, 1, 4, 24], &[])) && plain.has_order_of(&format_of(&[9, 96], &[])));
        assert!(!plain.has_order_of(&format_of(&[5, 4, 4, 6], &[96, 6, 24, 1])));

        let shape = [5, 2, 2, 4, 4, 4];
        let deep = format_of(&shape, &[]);
        assert!(
            deep.has_order_of(&format_of(&[5, 2, 2, 4, 16], &[])) && deep.has_order_of(&format_of(&[5, 4, 64], &[]))
        );
        for strides in
            [[256, 64, 128, 16, 4, 1], [256, 128, 64, 4, 16, 1], [256, 128, 64, 16, 1, 4], [256, 1, 2, 4, 16, 64]]
        {
            let permuted = format_of(&shape, &strides);
            assert!(permuted.has_order_of(&permuted) && !deep.has_order_of(&permuted), "{strides:?}");
        }
    }

    #[test]
    fn dimensions_that_a_format_has_no_room_for_are_merged() {
        let (shape, mut strides) = ([2; 11], std::array::from_fn::<_, 11, _>(|axis| 1024 >> axis));
        let plain = format_of(&shape, &strides);
        assert_eq!(plain.to_string(), "float16 laid out as [2, 2, 2, 2, 2, 2, 2, 8]");
        strides.swap(9, 10);
        assert!(!plain.has_order_of(&format_of(&shape, &strides)));
    }

    #[test]
    fn views_that_make_no_layout_are_refused_with_the_cause() {
        let half = |shape, strides| view(DType::F16, shape, strides);
        let good = half(&[5, 3, 4, 6], &[]);
        for (view, cause) in [
            (half(&[], &[]), "dimension of blocks"),
            (half(&[5, 0], &[]), "some bytes"),
            (half(&[1; 33], &[]), "number of dimensions"),
            (half(&[5, 6], &[1]), "2 extents, but 1 strides"),
            (half(&[5, 6], &[0, 1]), "stride 0"),
            (half(&[5, 6], &[6, -1]), "stride -1"),
            (half(&[5, 6], &[5, 1]), "dimension 0 overlap"),
            (half(&[5, 6], &[12, 2]), "must be contiguous"),
            (half(&[5, 2, 3, 4, 6], &[72, 360, 24, 6, 1]), "must be contiguous"),
            (half(&[u64::MAX, u64::MAX], &[]), "end of memory"),
            (half(&[1 << 29, 1], &[]), "block_count"),
            (half(&[1, 1 << 40], &[]), "piece_bytes"),
            (half(&[1 << 40, 5, 6], &[]).dims("KBC"), "65536 regions"),
            (half(&[5, 1 << 40], &[]).dims("BN"), "tokens"),
            (view(F4, &[5, 2, 3], &[]).dims("BNC"), "whole number of bytes"),
            (good.dims("BHN"), "3 letters"),
            (good.dims("BHNé"), "'é'"),
            (good.dims("KHNC"), "one B"),
            (good.dims("BHHC"), "one H"),
            (good.dims("BHCN"), "[token, head, content]"),
            (good.dims("NBHC"), "[token, head, content]"),
            (half(&[5, 4, 2, 3, 6], &[]).dims("BNKHC"), "[token, head, content]"),
            (good.first_head(1), "dims must say"),
            (good.dims("BHNC").first_head(u32::MAX - 2), "last head"),
            (good.group(256), "group"),
        ] {
            let error = KvLayout::of_views(Device::Cpu, &[view]).unwrap_err();
            assert!(
                error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(cause),
                "{cause}: {error}"
            );
        }
    }
}
