// Copies scattered pieces. After a change, run tools/build-kernel to regenerate copy.ptx.
//
// A launch is cut into items, each one chunk of one piece, and a warp copies one item at a time.
// A thread block first works out the addresses of its items together, so that descriptors in host
// memory cost a few wide reads across PCIe rather than several narrow ones for each warp.

typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 THREADS = 1024;
constexpr u32 WARP = 32;
constexpr u32 INLINE_WORDS = 496;

// Mirrors `KernelHeader` in copy/gather.rs.
struct Header {
    u32 items;
    u32 chunks_per_piece;
    u32 chunk_bytes;
    // 0: the descriptors are a list of {from, to, len}. Otherwise they are this many strips of
    // {from, to, from_stride, to_stride, len}, then a word of {from_id, to_id} for each block.
    u32 strips;
    // 0: a piece is contiguous. Otherwise it is rows of this length, a pitch apart.
    u32 row_bytes;
    u32 from_pitch;
    u32 to_pitch;
    // With strips: an id is that of a block times its units, plus one of those.
    u32 from_units;
    u32 to_units;
    u32 from_unit_bytes;
    u32 to_unit_bytes;
};

struct InlineDescriptors {
    u64 words[INLINE_WORDS];
};

// Every load is issued before the first store, to keep many bytes in flight on few SMs. Each byte
// is touched once, so the accesses are marked as streaming and spare the model's data in L2.
template <typename Word, u32 DEPTH>
__device__ void copy_words(u64 to, u64 from, u32 count, u32 lane) {
    const Word* source = (const Word*)from + lane;
    Word* destination = (Word*)to + lane;
#pragma unroll 1
    for (int left = (int)count - (int)lane; left > 0; left -= DEPTH * WARP) {
        // Left unset, the words would count as live through the whole kernel, and be spilled.
        Word held[DEPTH] = {};
#pragma unroll
        for (u32 step = 0; step < DEPTH; step++) {
            if ((int)(step * WARP) < left) held[step] = __ldcs(source + step * WARP);
        }
#pragma unroll
        for (u32 step = 0; step < DEPTH; step++) {
            if ((int)(step * WARP) < left) __stcs(destination + step * WARP, held[step]);
        }
        source += DEPTH * WARP;
        destination += DEPTH * WARP;
    }
}

// The two addresses are equally far from a multiple of the word.
template <typename Word, u32 DEPTH>
__device__ void copy_range(u64 to, u64 from, u32 len, u32 lane) {
    const u32 head = min(len, (u32)(-from % sizeof(Word)));
    const u32 words = (len - head) / sizeof(Word);
    copy_words<Word, DEPTH>(to + head, from + head, words, lane);
    const u32 edge = lane < head ? lane : lane + words * sizeof(Word);
    if (edge < len) ((char*)to)[edge] = ((const char*)from)[edge];
}

// `start` counts the bytes of the piece's rows alone.
template <typename Word>
__device__ void copy_rows(const Header& header, u64 to, u64 from, u32 start, u32 len, u32 lane) {
    constexpr u32 DEPTH = 4;
    constexpr u32 STEP_BYTES = WARP * sizeof(Word);
#pragma unroll 1
    for (u32 first = lane * sizeof(Word); first < len; first += DEPTH * STEP_BYTES) {
        Word held[DEPTH] = {};
        u32 places[DEPTH] = {};
#pragma unroll
        for (u32 step = 0; step < DEPTH; step++) {
            if (first + step * STEP_BYTES < len) {
                const u32 offset = start + first + step * STEP_BYTES;
                const u32 row = offset / header.row_bytes, column = offset - row * header.row_bytes;
                held[step] = __ldcs((const Word*)(from + row * header.from_pitch + column));
                places[step] = row * header.to_pitch + column;
            }
        }
#pragma unroll
        for (u32 step = 0; step < DEPTH; step++) {
            if (first + step * STEP_BYTES < len) __stcs((Word*)(to + places[step]), held[step]);
        }
    }
}

__device__ void copy_item(const Header& header, u64 to, u64 from, u32 start, u32 len, u32 lane) {
    if (header.row_bytes == 0) {
        const u32 skew = (u32)(to ^ from);
        if (skew % 16 == 0) copy_range<uint4, 8>(to, from, len, lane);
        else if (skew % 4 == 0) copy_range<u32, 8>(to, from, len, lane);
        else copy_range<char, 8>(to, from, len, lane);
    } else {
        const u32 bits = (u32)(to | from) | header.row_bytes | header.from_pitch | header.to_pitch;
        if (bits % 16 == 0) copy_rows<uint4>(header, to, from, start, len, lane);
        else if (bits % 4 == 0) copy_rows<u32>(header, to, from, start, len, lane);
        else copy_rows<char>(header, to, from, start, len, lane);
    }
}

__device__ u64 offset_of(u32 id, u64 stride, u32 units, u32 unit_bytes) {
    return id / units * stride + id % units * unit_bytes;
}

__device__ __forceinline__ void copy_items(const Header& header, const u64* descriptors) {
    __shared__ u64 froms[THREADS], tos[THREADS];
    __shared__ u32 starts[THREADS], lens[THREADS];
    const u32 share = (header.items + gridDim.x - 1) / gridDim.x;
    const u32 end = min(header.items, (blockIdx.x + 1) * share);
    for (u32 first = blockIdx.x * share; first < end; first += blockDim.x) {
        const u32 count = min(blockDim.x, end - first);
        if (threadIdx.x < count) {
            const u32 item = first + threadIdx.x, piece = item / header.chunks_per_piece;
            const u64 start = (u64)(item - piece * header.chunks_per_piece) * header.chunk_bytes;
            u64 from, to, len;
            if (header.strips == 0) {
                const u64* entry = descriptors + 3 * piece;
                from = entry[0], to = entry[1], len = entry[2];
            } else {
                const u32 block = piece / header.strips;
                const u64* strip = descriptors + 5 * (piece - block * header.strips);
                const u64 ids = descriptors[5 * header.strips + block];
                from = strip[0] + offset_of((u32)ids, strip[2], header.from_units, header.from_unit_bytes);
                to = strip[1] + offset_of(ids >> 32, strip[3], header.to_units, header.to_unit_bytes);
                len = strip[4];
            }
            const u64 skipped = header.row_bytes == 0 ? start : 0;
            froms[threadIdx.x] = from + skipped;
            tos[threadIdx.x] = to + skipped;
            starts[threadIdx.x] = (u32)start;
            lens[threadIdx.x] = start < len ? (u32)min(len - start, (u64)header.chunk_bytes) : 0;
        }
        __syncthreads();
        for (u32 index = threadIdx.x / WARP; index < count; index += blockDim.x / WARP) {
            if (lens[index] > 0) copy_item(header, tos[index], froms[index], starts[index], lens[index], threadIdx.x % WARP);
        }
        __syncthreads();
    }
}

// The descriptors come with the launch, which saves the trip across PCIe.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    spinlane_copy_inline(const Header header, const __grid_constant__ InlineDescriptors descriptors) {
    copy_items(header, descriptors.words);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) spinlane_copy(const Header header, const u64* descriptors) {
    copy_items(header, descriptors);
}
