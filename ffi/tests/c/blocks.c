// Block copies in host memory.
#include "harness.h"

enum { LAYERS = 3, BLOCKS = 4, PIECE = 32, PIECES = LAYERS * 2 * BLOCKS };

static unsigned char source[PIECES][PIECE], destination[PIECES][PIECE], expected[PIECES][PIECE];

// A piece's place is the sum of its block, layer and part times these steps.
typedef struct {
    uint32_t order;
    size_t parts, block_step, layer_step, part_step;
} arrangement;

static const arrangement arrangements[] = {
    {SPL_KV_CONTIGUOUS, 2, 2 * LAYERS, 2, 1},
    {SPL_KV_CONTIGUOUS_MLA, 1, LAYERS, 1, 0},
    {SPL_KV_BLOCK_THEN_KV, 2, 2, 2 * BLOCKS, 1},
    {SPL_KV_KV_THEN_BLOCK, 2, 1, 2 * BLOCKS, BLOCKS},
    {SPL_KV_MLA, 1, 1, 2 * BLOCKS, 0},
};

static size_t place(arrangement of, size_t block, size_t layer, size_t part) {
    return block * of.block_step + layer * of.layer_step + part * of.part_step;
}

static spl_kv_cache *make_cache(spl_lane *lane, unsigned char (*pieces)[PIECE], uint32_t order, uint64_t fingerprint) {
    void *bases[LAYERS] = {pieces[0], pieces[2 * BLOCKS], pieces[4 * BLOCKS]};
    spl_kv_layout layout = {.size = sizeof layout, .order = order, .fingerprint = fingerprint, .base = pieces,
                            .layer_bases = bases, .layer_count = LAYERS, .block_count = BLOCKS, .piece_bytes = PIECE};
    spl_kv_cache *cache;
    OK(spl_kv_register(lane, &layout, &cache));
    return cache;
}

static void reset(void) {
    fill(source, sizeof source, 1);
    fill(destination, sizeof destination, 2);
    memcpy(expected, destination, sizeof expected);
}

static void blocks_move_between(spl_lane *lane, arrangement from, arrangement to) {
    const uint32_t source_ids[] = {3, 0}, destination_ids[] = {1, 2};
    spl_blocks blocks = {.size = sizeof blocks, .source_ids = source_ids, .destination_ids = destination_ids, .count = 2,
                         .first_layer = 1};
    spl_kv_cache *from_cache = make_cache(lane, source, from.order, 7), *to_cache = make_cache(lane, destination, to.order, 7);
    spl_options background = {.size = sizeof background, .flags = SPL_OPTION_BACKGROUND};
    reset();
    OK(spl_copy_blocks(lane, 5, from_cache, to_cache, &blocks, &background, NULL));
    spl_kv_cache_free(from_cache);
    spl_kv_cache_free(to_cache);
    spl_event done = COMPLETES(lane, 5, SPL_OK);
    for (size_t index = 0; index < 2 * 2 * to.parts; index++) {
        size_t block = index % 2, layer = 1 + index / 2 % 2, part = index / 4;
        memcpy(expected[place(to, destination_ids[block], layer, part)], source[place(from, source_ids[block], layer, part)], PIECE);
    }
    CHECK(done.len == 2 * 2 * to.parts * PIECE && done.path == SPL_PATH_CPU);
    CHECK(!memcmp(destination, expected, sizeof expected));
}

static void every_order_exchanges_blocks_with_its_like(spl_lane *lane) {
    const size_t count = sizeof arrangements / sizeof *arrangements;
    for (size_t index = 0; index < count * count; index++) {
        arrangement from = arrangements[index / count], to = arrangements[index % count];
        if (from.parts == to.parts) blocks_move_between(lane, from, to);
    }
}

static void a_slice_of_one_layer_of_a_group_is_copied(spl_lane *lane) {
    spl_kv_cache *caches[2];
    for (size_t index = 0; index < 2; index++) {
        unsigned char(*pieces)[PIECE] = index ? destination : source;
        spl_kv_region regions[] = {{pieces[0], PIECE, PIECE, 2, 4, 0}, {pieces[2], PIECE, PIECE, 2, 4, 1},
                                   {pieces[4], PIECE, PIECE, 2, 5, 1}};
        spl_kv_layout layout = {.size = sizeof layout, .regions = regions, .region_count = 3};
        OK(spl_kv_register(lane, &layout, &caches[index]));
    }
    const uint32_t ids[] = {1, 0};
    spl_blocks blocks = {.size = sizeof blocks, .source_ids = ids, .destination_ids = ids + 1, .count = 1, .group = 1,
                         .first_layer = 4, .layer_count = 1,
                         .slice = {.rows = 2, .row_bytes = 3, .source_offset = 1, .source_pitch = 16, .destination_offset = 9}};
    spl_event done = blank_event();
    spl_memory_kind kind = SPL_MEMORY_GPU;
    reset();
    OK(spl_copy_blocks_blocking(lane, caches[0], caches[1], &blocks, &patient, &done));
    memcpy(&expected[2][9], &source[3][1], 3);
    memcpy(&expected[2][12], &source[3][17], 3);
    CHECK(done.len == 6 && !memcmp(destination, expected, sizeof expected));
    OK(spl_kv_cache_get_memory_kind(caches[0], &kind));
    CHECK(kind == SPL_MEMORY_HOST);
    spl_kv_cache_free(caches[0]);
    spl_kv_cache_free(caches[1]);
}

static void any_pieces_are_copied(spl_lane *lane) {
    const void *sources[] = {&source[5][3], source[0], NULL};
    void *destinations[] = {destination[1], &destination[7][30], NULL};
    const size_t lengths[] = {40, 1, 0};
    spl_pieces pieces = {.size = sizeof pieces, .sources = sources, .destinations = destinations, .lengths = lengths, .count = 3};
    for (int is_blocking = 0; is_blocking < 2; is_blocking++) {
        spl_event done = blank_event();
        reset();
        OK(is_blocking ? spl_copy_pieces_blocking(lane, &pieces, NULL, &done) : spl_copy_pieces(lane, 1, &pieces, NULL, NULL));
        if (!is_blocking) done = COMPLETES(lane, 1, SPL_OK);
        memcpy((unsigned char *)expected + PIECE, sources[0], 40);
        expected[7][30] = source[0][0];
        CHECK(done.len == 41 && !memcmp(destination, expected, sizeof expected));
    }
    pieces.destination_kind = 3;
    INVALID("`destination_kind`", spl_copy_pieces(lane, 1, &pieces, NULL, NULL));
    pieces.lengths = NULL;
    INVALID("`lengths` is null", spl_copy_pieces(lane, 1, &pieces, NULL, NULL));
    INVALID("`pieces` is null", spl_copy_pieces(lane, 1, NULL, NULL, NULL));
}

static void bad_copies_move_no_byte(spl_lane *lane) {
    const uint32_t ids[] = {0, 1, 1, BLOCKS};
    spl_kv_cache *from = make_cache(lane, source, SPL_KV_MLA, 7), *to = make_cache(lane, destination, SPL_KV_MLA, 7);
    spl_kv_cache *other_model = make_cache(lane, destination, SPL_KV_MLA, 8);
    const spl_blocks good = {.size = sizeof good, .source_ids = ids, .destination_ids = ids, .count = 2};
    spl_blocks twice = good, beyond = good, no_ids = good, no_rows = good;
    twice.destination_ids = ids + 1;
    beyond.source_ids = ids + 2;
    no_ids.destination_ids = NULL;
    no_rows.slice.row_bytes = 8;
    reset();
    INVALID("given twice", spl_copy_blocks(lane, 1, from, to, &twice, NULL, NULL));
    INVALID("out of range", spl_copy_blocks(lane, 1, from, to, &beyond, NULL, NULL));
    INVALID("`destination_ids` is null", spl_copy_blocks(lane, 1, from, to, &no_ids, NULL, NULL));
    INVALID("the slice is empty", spl_copy_blocks(lane, 1, from, to, &no_rows, NULL, NULL));
    INVALID("`blocks` is null", spl_copy_blocks(lane, 1, from, to, NULL, NULL, NULL));
    INVALID("`cache` is null", spl_copy_blocks(lane, 1, from, NULL, &good, NULL, NULL));
    FAILS(MISMATCH, spl_copy_blocks_blocking(lane, from, other_model, &good, NULL, NULL));
    CHECK(!memcmp(destination, expected, sizeof expected));
    spl_kv_cache_free(from);
    spl_kv_cache_free(to);
    spl_kv_cache_free(other_model);
}

static void bad_layouts_and_pools_are_refused(spl_lane *lane) {
    spl_kv_layout layout = {.size = sizeof layout, .order = 6, .layer_count = 1, .block_count = 1, .piece_bytes = 1};
    spl_lane_config config = {.size = sizeof config, .copy_batch_pieces = 15};
    spl_kv_cache *cache = NULL;
    spl_engine *engine;
    spl_lane *refused;
    INVALID("`order`", spl_kv_register(lane, &layout, &cache));
    layout.order = SPL_KV_MLA;
    INVALID("`layer_bases` is null", spl_kv_register(lane, &layout, &cache));
    layout.order = SPL_KV_CONTIGUOUS;
    INVALID("its base is null", spl_kv_register(lane, &layout, &cache));
    INVALID("`layout` is null", spl_kv_register(lane, NULL, &cache));
    CHECK(!cache);
    spl_kv_cache_free(NULL);
    OK(spl_engine_new(&engine));
    INVALID("batch size", spl_lane_new(engine, &config, &refused));
    spl_engine_free(engine);
}

static void what_needs_a_gpu_says_so(spl_lane *lane) {
    spl_scratch_info info = {.size = sizeof info};
    spl_scratch *scratch = NULL;
    spl_buffer *buffer;
    void *data;
    INVALID("set the lane's device", spl_fence(lane, 1, spl_stream_of(NULL), NULL, NULL));
    INVALID("`stream` is not set", spl_fence_blocking(lane, (spl_stream){0}, NULL));
    INVALID("GPU", spl_buffer_new_pinned(1, CPU, &buffer));
    INVALID("needs a GPU", spl_scratch_new(CPU, 0, 0, &scratch));
    INVALID("`scratch` is null", spl_scratch_allocate(scratch, 1, spl_stream_of(NULL), &data));
    INVALID("`scratch` is null", spl_scratch_deallocate(scratch, source, spl_stream_of(NULL)));
    INVALID("`scratch` is null", spl_scratch_get_info(scratch, &info));
    spl_scratch_free(scratch);
}

void test_blocks(uint32_t driven_by) {
    spl_lane_config config = {.size = sizeof config, .driven_by = driven_by, .copy_concurrency = 2};
    spl_lane *lane = open_side(&config).lane;
    CHECK(sizeof(spl_kv_region) == 40 && sizeof(spl_kv_layout) == 104 && sizeof(spl_slice) == 48);
    CHECK(sizeof(spl_kv_view) == 56);
    CHECK(sizeof(spl_blocks) == 96 && sizeof(spl_pieces) == 48 && sizeof(spl_scratch_info) == 24);
    RUN(every_order_exchanges_blocks_with_its_like)(lane);
    RUN(a_slice_of_one_layer_of_a_group_is_copied)(lane);
    RUN(any_pieces_are_copied)(lane);
    RUN(bad_copies_move_no_byte)(lane);
    RUN(bad_layouts_and_pools_are_refused)(lane);
    RUN(what_needs_a_gpu_says_so)(lane);
    spl_lane_free(lane);
}
