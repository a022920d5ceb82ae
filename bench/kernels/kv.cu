// The kernels of `bench kv`. After a change, run tools/build-kernel to regenerate kv.ptx.
//
// A cache is ordered [region, block, piece]. In the grids that take `pairs`, x counts the parts of a
// piece, y the pairs of block ids, and z the regions.

typedef unsigned int u32;
typedef unsigned long long u64;

// These two mirror src/kv/cache.rs.
constexpr u64 PIECE_BYTES = 32 << 10;
constexpr u64 MIX = 0x9e3779b97f4a7c15;

struct alignas(8) Pair {
    u32 from, to;
};

template <typename Word>
__device__ u64 first_word(u32 block, u32 block_count) {
    return ((u64)blockIdx.z * block_count + block) * (PIECE_BYTES / sizeof(Word));
}

// The grid covers the cache exactly.
extern "C" __global__ void fill(u64* cache) {
    const u64 index = (u64)blockIdx.x * blockDim.x + threadIdx.x;
    cache[index] = (index + 1) * MIX;
}

// One thread block checks a whole piece.
extern "C" __global__ void check(const u64* cache, u32* is_wrong, const Pair* pairs, u32 block_count) {
    const Pair pair = pairs[blockIdx.y];
    const u64 from = first_word<u64>(pair.from, block_count), to = first_word<u64>(pair.to, block_count);
    u64 difference = 0;
    for (u32 word = threadIdx.x; word < PIECE_BYTES / sizeof(u64); word += blockDim.x) {
        difference |= cache[to + word] ^ (from + word + 1) * MIX;
    }
    if (difference != 0) *is_wrong = 1;
}

// A thread block copies DEPTH words for each of its threads, and every load comes before the first store.
template <u32 DEPTH, bool IS_STREAMING>
__device__ void copy(uint4* __restrict__ to, const uint4* __restrict__ from, const Pair* pairs, u32 block_count) {
    const Pair pair = pairs[blockIdx.y];
    const u32 offset = blockIdx.x * blockDim.x * DEPTH + threadIdx.x;
    from += first_word<uint4>(pair.from, block_count) + offset;
    to += first_word<uint4>(pair.to, block_count) + offset;
    uint4 held[DEPTH];
#pragma unroll
    for (u32 step = 0; step < DEPTH; step++) {
        held[step] = IS_STREAMING ? __ldcs(from + step * blockDim.x) : from[step * blockDim.x];
    }
#pragma unroll
    for (u32 step = 0; step < DEPTH; step++) {
        if (IS_STREAMING) __stcs(to + step * blockDim.x, held[step]);
        else to[step * blockDim.x] = held[step];
    }
}

#define COPY(NAME, DEPTH, IS_STREAMING)                                                                    \
    extern "C" __global__ void NAME(uint4* to, const uint4* from, const Pair* pairs, u32 block_count) { \
        copy<DEPTH, IS_STREAMING>(to, from, pairs, block_count);                                           \
    }

COPY(plain_2, 2, false)
COPY(plain_4, 4, false)
COPY(plain_8, 8, false)
COPY(streaming_2, 2, true)
COPY(streaming_4, 4, true)
COPY(streaming_8, 8, true)
