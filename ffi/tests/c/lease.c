// Offering blocks of a cache, and pulling them.
#include "harness.h"

#define KEY "request 1", 9

enum { LAYERS = 3, BLOCKS = 4, PIECE = 100 };

static unsigned char offered[LAYERS][BLOCKS][PIECE], pulled[LAYERS][BLOCKS][PIECE], expected[LAYERS][BLOCKS][PIECE];

// Layers 0 and 2 are group 0, and layer 1 is group 1.
static spl_kv_cache *make_cache(spl_lane *lane, unsigned char (*layers)[BLOCKS][PIECE], unsigned seed) {
    spl_kv_region regions[LAYERS];
    spl_kv_layout layout = {.size = sizeof layout, .fingerprint = 7, .regions = regions, .region_count = LAYERS};
    spl_kv_cache *cache;
    for (uint32_t layer = 0; layer < LAYERS; layer++) {
        regions[layer] = (spl_kv_region){layers[layer], PIECE, PIECE, BLOCKS, layer, layer % 2};
    }
    fill(layers, sizeof offered, seed);
    OK(spl_kv_register(lane, &layout, &cache));
    return cache;
}

static void expect(size_t layer, size_t from_id, size_t to_id) {
    memcpy(expected[layer][to_id], offered[layer][from_id], PIECE);
    CHECK(!memcmp(pulled, expected, sizeof pulled));
}

static void each_group_has_its_own_list(side reader, side owner, const spl_kv_cache *from, const spl_kv_cache *to) {
    const uint32_t ids[] = {3, 1, 2}, position = 0, id = 1;
    size_t lengths[] = {2, 2};
    spl_lease lease = {.size = sizeof lease, .cache = from, .block_ids = ids, .block_count = 3, .group_lengths = lengths,
                       .group_count = 2};
    spl_blocks blocks = {.size = sizeof blocks, .source_ids = &position, .destination_ids = &id, .count = 1, .group = 1};
    spl_event done = blank_event();
    for (lengths[1] = 0; lengths[1] <= 2; lengths[1] += 2) {
        INVALID("add up", spl_offer(owner.lane, 1, owner.endpoint, KEY, &lease, NULL, NULL));
    }
    lengths[1] = 1;
    OK(spl_offer(owner.lane, 1, owner.endpoint, KEY, &lease, &patient, NULL));
    OK(spl_renew_blocking(reader.lane, reader.peer, KEY, SPL_FOREVER, &patient));
    OK(spl_pull_blocking(reader.lane, reader.peer, KEY, to, &blocks, &patient, &done));
    CHECK(done.len == PIECE && done.peer == reader.peer);
    expect(1, 2, 1);
    blocks.source_ids = &id;
    FAILS(INVALID_ARGUMENT, spl_pull_blocking(reader.lane, reader.peer, KEY, to, &blocks, &patient, NULL));
    OK(spl_release_lease_blocking(reader.lane, reader.peer, KEY, &patient));
    CHECK(COMPLETES(owner.lane, 1, SPL_OK).len == PIECE);
}

static void layers_move_when_they_are_ready(side reader, side owner, const spl_kv_cache *from, const spl_kv_cache *to) {
    const uint32_t offered_id = 3, position = 0, id = 2;
    spl_lease lease = {.size = sizeof lease, .cache = from, .block_ids = &offered_id, .block_count = 1,
                       .flags = SPL_LEASE_BY_LAYER};
    spl_blocks blocks = {.size = sizeof blocks, .source_ids = &position, .destination_ids = &id, .count = 1, .layer_count = 1};
    spl_operation offer;
    for (blocks.first_layer = 0; blocks.first_layer < LAYERS; blocks.first_layer += 2) {
        OK(spl_pull(reader.lane, blocks.first_layer, reader.peer, KEY, to, &blocks, &patient, NULL));
    }
    OK(spl_offer(owner.lane, 10, owner.endpoint, KEY, &lease, &patient, &offer));
    for (uint32_t layer = 0; layer < LAYERS; layer += 2) {
        OK(spl_renew(reader.lane, 11, reader.peer, KEY, PATIENCE_NS, &patient, NULL));
        COMPLETES(reader.lane, 11, SPL_OK);
        fill(offered[layer], sizeof offered[layer], 5 + layer);
        OK(spl_offer_layers(owner.lane, 12, offer, layer + 1, &patient, NULL));
        COMPLETES(owner.lane, 12, SPL_OK);
        COMPLETES(reader.lane, layer, SPL_OK);
        expect(layer, 3, 2);
    }
    OK(spl_release_lease(reader.lane, 13, reader.peer, KEY, &patient, NULL));
    COMPLETES(reader.lane, 13, SPL_OK);
    COMPLETES(owner.lane, 10, SPL_OK);
    for (int is_made_up = 0; is_made_up < 2; is_made_up++) {
        OK(spl_offer_layers(owner.lane, 14, is_made_up ? UINT64_MAX : offer, LAYERS, &patient, NULL));
        COMPLETES(owner.lane, 14, SPL_ERROR_STALE);
    }
}

static void an_offer_waits_for_all_its_readers(side reader, side owner, const spl_kv_cache *from) {
    spl_lease lease = {.size = sizeof lease, .cache = from, .readers = 2};
    spl_operation offer;
    OK(spl_offer(owner.lane, 1, owner.endpoint, NULL, 0, &lease, &patient, &offer));
    OK(spl_release_lease_blocking(reader.lane, reader.peer, NULL, 0, &patient));
    OK(spl_cancel(owner.lane, offer));
    COMPLETES(owner.lane, 1, SPL_ERROR_CANCELLED);
}

static void releases_count_themselves_and_retire_the_key(side reader, side owner, const spl_kv_cache *from) {
    spl_lease lease = {.size = sizeof lease, .cache = from, .flags = SPL_LEASE_ONCE};
    spl_options one_of_two = patient, impatient = {.size = sizeof impatient, .offer_timeout_ns = 1};
    one_of_two.readers = 2;
    FAILS(TIMED_OUT, spl_renew_blocking(reader.lane, reader.peer, "once", 4, SPL_FOREVER, &impatient));
    OK(spl_offer(owner.lane, 1, owner.endpoint, "once", 4, &lease, &patient, NULL));
    for (int count = 0; count < 2; count++) OK(spl_release_lease_blocking(reader.lane, reader.peer, "once", 4, &one_of_two));
    COMPLETES(owner.lane, 1, SPL_OK);
    FAILS(STALE, spl_renew_blocking(reader.lane, reader.peer, "once", 4, SPL_FOREVER, &patient));
}

static void an_address_needs_no_connect(side reader, side owner, const spl_kv_cache *from) {
    spl_lease lease = {.size = sizeof lease, .cache = from};
    spl_endpoint_info info = info_of(owner);
    spl_options once = {.size = sizeof once, .flags = SPL_OPTION_CONNECT_ONCE};
    spl_peer peer;
    char nowhere[64];
    snprintf(nowhere, sizeof nowhere, "shm://c-test-nobody-%ld", (long)getpid());
    FAILS(UNREACHABLE, spl_connect_blocking(reader.lane, reader.endpoint, nowhere, &once, &peer));
    OK(spl_offer(owner.lane, 1, owner.endpoint, KEY, &lease, &patient, NULL));
    OK(spl_peer_at(reader.lane, reader.endpoint, info.address, &peer));
    OK(spl_release_lease(reader.lane, 2, peer, KEY, &patient, NULL));
    spl_event released = COMPLETES(reader.lane, 2, SPL_OK);
    CHECK(released.duration_ns > 0 && released.duration_ns < PATIENCE_NS);
    COMPLETES(owner.lane, 1, SPL_OK);
}

enum { TOKENS = 4, HEADS = 3, CONTENT = 5 };

// The owner has the heads 0 to 2 by token, and the reader has 1 and 2 by head, in blocks of half the size.
static void views_are_pulled_directly_by_head(side reader, side owner) {
    typedef uint16_t owners_block[TOKENS][HEADS][CONTENT];
    uint16_t mine[2][2][TOKENS / 2][CONTENT] = {{{{0}}}};
    const uint64_t shape[] = {BLOCKS, HEADS, TOKENS, CONTENT}, my_shape[] = {2, 2, TOKENS / 2, CONTENT};
    const int64_t strides[] = {TOKENS * HEADS * CONTENT, CONTENT, HEADS * CONTENT, 1};
    spl_buffer *buffer;
    spl_buffer_info info = {.size = sizeof info};
    OK(spl_buffer_new_shareable(BLOCKS * sizeof(owners_block), CPU, &buffer));
    OK(spl_buffer_get_info(buffer, &info));
    fill(info.data, info.len, 3);

    spl_kv_cache *from, *to, *other_dtype;
    spl_kv_view view = {.base = info.data, .dtype = SPL_DTYPE_BF16, .rank = 4, .shape = shape, .strides = strides,
                        .dims = "BHNC", .layer = 9};
    spl_kv_layout layout = {.size = sizeof layout, .order = SPL_KV_VIEWS, .views = &view, .view_count = 1, .flags = 2};
    INVALID("`flags`", spl_kv_register(owner.lane, &layout, &from));
    layout.flags = SPL_LAYOUT_DIRECT;
    OK(spl_kv_register(owner.lane, &layout, &from));
    view.base = mine, view.shape = my_shape, view.strides = NULL, view.first_head = 1;
    FAILS(PATH_UNAVAILABLE, spl_kv_register(reader.lane, &layout, &to));
    layout.flags = 0;
    OK(spl_kv_register(reader.lane, &layout, &to));
    view.dtype = SPL_DTYPE_F16;
    OK(spl_kv_register(reader.lane, &layout, &other_dtype));
    view.dims = "BHTD";
    INVALID("'T'", spl_kv_register(reader.lane, &layout, &to));
    view.shape = NULL;
    INVALID("`shape`", spl_kv_register(reader.lane, &layout, &to));

    const uint32_t offered_id = 2, ids[] = {0, 1};
    spl_lease lease = {.size = sizeof lease, .cache = from, .block_ids = &offered_id, .block_count = 1};
    spl_blocks blocks = {.size = sizeof blocks, .source_ids = ids, .destination_ids = ids, .count = 2};
    spl_event done = blank_event();
    OK(spl_offer(owner.lane, 1, owner.endpoint, "views", 5, &lease, &patient, NULL));
    FAILS(MISMATCH, spl_pull_blocking(reader.lane, reader.peer, "views", 5, other_dtype, &blocks, &patient, NULL));
    CHECK(strstr(spl_last_error(), "bfloat16"));
    OK(spl_pull_blocking(reader.lane, reader.peer, "views", 5, to, &blocks, &patient, &done));
    CHECK(done.path == SPL_PATH_DIRECT && done.len == sizeof mine);
    owners_block *theirs = info.data;
    for (size_t token = 0; token < TOKENS; token++) {
        for (size_t head = 1; head < HEADS; head++) {
            CHECK(!memcmp(mine[token / 2][head - 1][token % 2], theirs[offered_id][token][head], sizeof ***mine));
        }
    }
    OK(spl_release_lease_blocking(reader.lane, reader.peer, "views", 5, &patient));
    COMPLETES(owner.lane, 1, SPL_OK);
    spl_kv_cache_free(from);
    spl_kv_cache_free(to);
    spl_kv_cache_free(other_dtype);
    spl_buffer_free(buffer);
}

static void bad_offers_are_refused(side owner, const spl_kv_cache *from) {
    static const size_t lengths[257];
    const spl_lease good = {.size = sizeof good, .cache = from};
    spl_lease no_cache = good, bad_flag = good, many_groups = good;
    no_cache.cache = NULL;
    bad_flag.flags = 2;
    many_groups.group_lengths = lengths;
    many_groups.group_count = 257;
    INVALID("`cache` is null", spl_offer(owner.lane, 1, owner.endpoint, KEY, &no_cache, NULL, NULL));
    INVALID("`flags`", spl_offer(owner.lane, 1, owner.endpoint, KEY, &bad_flag, NULL, NULL));
    INVALID("the limit is 256", spl_offer(owner.lane, 1, owner.endpoint, KEY, &many_groups, NULL, NULL));
    INVALID("`lease` is null", spl_offer(owner.lane, 1, owner.endpoint, KEY, NULL, NULL, NULL));
    INVALID("`key` is null", spl_offer(owner.lane, 1, owner.endpoint, NULL, 1, &good, NULL, NULL));
    INVALID("192", spl_offer(owner.lane, 1, owner.endpoint, offered, 193, &good, NULL, NULL));
}

void test_lease(uint32_t driven_by) {
    pair lanes = open_pair(driven_by, CPU);
    spl_kv_cache *from = make_cache(lanes.far.lane, offered, 1), *to = make_cache(lanes.near.lane, pulled, 2);
    memcpy(expected, pulled, sizeof expected);
    CHECK(sizeof(spl_lease) == 56);
    RUN(each_group_has_its_own_list)(lanes.near, lanes.far, from, to);
    RUN(layers_move_when_they_are_ready)(lanes.near, lanes.far, from, to);
    RUN(an_offer_waits_for_all_its_readers)(lanes.near, lanes.far, from);
    RUN(releases_count_themselves_and_retire_the_key)(lanes.near, lanes.far, from);
    RUN(views_are_pulled_directly_by_head)(lanes.near, lanes.far);
    RUN(an_address_needs_no_connect)(lanes.near, lanes.far, from);
    RUN(bad_offers_are_refused)(lanes.far, from);
    close_pair(lanes);
    spl_kv_cache_free(from);
    spl_kv_cache_free(to);
}
