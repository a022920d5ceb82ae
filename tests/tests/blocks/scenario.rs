//! Two layouts of one model and a copy between them, all from a seed.

use spinlane_tests::Rng;

use crate::cache::{Cut, Geometry, Region, Selection};

pub const GROUPS: usize = 3;

#[derive(Debug)]
pub struct Scenario {
    pub from: Geometry,
    pub to: Geometry,
    pub selection: Selection,
}

pub fn shuffled(rng: &mut Rng, count: usize) -> Vec<u32> {
    let mut ids: Vec<u32> = (0..count as u32).collect();
    (1..count).for_each(|last| ids.swap(last, rng.below(last + 1)));
    ids
}

/// Random numbers, of which the lengths and offsets are multiples of one grain.
struct GrainedRng {
    rng: Rng,
    grain: usize,
}

impl GrainedRng {
    fn length(&mut self, limits: &[usize]) -> usize {
        let limit = self.rng.pick(limits);
        (1 + self.rng.below(limit)).next_multiple_of(self.grain)
    }

    /// Often none, so that neighbours merge.
    fn gap(&mut self) -> usize {
        if self.rng.below(3) > 0 { 0 } else { self.length(&[40]) }
    }

    /// Places the regions in allocations of `together` each, whose blocks interleave.
    fn arrange(&mut self, mut regions: Vec<Region>, block_count: usize) -> Geometry {
        let together = self.rng.pick(&[1, 2, regions.len()]);
        let mut start = self.rng.pick(&[0, 0, 0, 3]) + self.gap();
        for allocation in regions.chunks_mut(together) {
            let mut stride = 0;
            for region in allocation.iter_mut() {
                region.offset = start + stride;
                stride += region.piece_bytes + self.gap();
            }
            allocation.iter_mut().for_each(|region| region.stride = stride);
            start += block_count * stride + self.gap();
        }
        Geometry { regions, block_count, fingerprint: 7 }
    }

    fn cut(&mut self) -> Cut {
        let (rows, row_bytes) = (self.rng.pick(&[1, 2, 16, 33]), self.length(&[20, 300]));
        Cut {
            rows,
            row_bytes,
            offsets: [self.gap(), self.gap()],
            pitches: [self.gap(), self.gap()].map(|gap| row_bytes + gap),
        }
    }

    /// Scattered, or with stretches that follow each other on both sides.
    fn ids(&mut self, from_count: usize, to_count: usize) -> (Vec<u32>, Vec<u32>) {
        let mut to_ids = shuffled(&mut self.rng, to_count);
        to_ids.truncate(1 + self.rng.below(to_count));
        if self.rng.below(2) == 0 {
            return (to_ids.iter().map(|_| self.rng.below(from_count) as u32).collect(), to_ids);
        }
        to_ids.sort_unstable();
        (to_ids.iter().map(|id| (id + 1) % from_count as u32).collect(), to_ids)
    }
}

impl Scenario {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::new(seed);
        let mut random = GrainedRng { grain: rng.pick(&[1, 1, 2, 4, 16, 256]), rng };
        let cut = (random.rng.below(3) == 0).then(|| random.cut());
        let (groups, layers) = (1 + random.rng.below(GROUPS), 1 + random.rng.below(6) as u32);
        let mut sides = [Vec::new(), Vec::new()];
        for layer in 0..layers {
            let group = random.rng.below(groups) as u32;
            for _ in 0..1 + random.rng.below(2) {
                let whole_bytes = random.length(&[40, 700, 700, 13_000]);
                for (side, regions) in sides.iter_mut().enumerate() {
                    let cut_end = |cut: Cut| cut.offsets[side] + (cut.rows - 1) * cut.pitches[side] + cut.row_bytes;
                    let piece_bytes = cut.map_or(whole_bytes, |cut| cut_end(cut) + random.gap());
                    regions.push(Region { offset: 0, stride: 0, piece_bytes, layer, group });
                }
            }
        }
        let Region { layer, group, .. } = random.rng.pick(&sides[0]);
        let layers = match random.rng.below(2) {
            0 => 0..u32::MAX,
            _ => random.rng.below(layer as usize + 1) as u32..layer + 1 + random.rng.below(3) as u32,
        };
        let [from, to] = sides.map(|regions| {
            let block_count = 1 + random.rng.below(24);
            random.arrange(regions, block_count)
        });
        let (from_ids, to_ids) = random.ids(from.block_count, to.block_count);
        Self { from, to, selection: Selection { from_ids, to_ids, group, layers, cut } }
    }
}
