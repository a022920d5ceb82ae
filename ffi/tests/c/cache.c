// The client of the host's KV cache, against a real daemon.
#include "harness.h"

enum { LAYERS = 3, BLOCKS = 8, PIECE = 1000, CHUNK = LAYERS * PIECE, KEYS = 3 };

static char folder[] = "/tmp/spinlane-test-XXXXXX", socket_path[64];
static unsigned char blocks[BLOCKS][LAYERS][PIECE];
static uint8_t keys[KEYS][SPL_CACHE_KEY_BYTES];
static const uint32_t stored_ids[KEYS] = {2, 0, 1}, loaded_ids[KEYS] = {7, 4, 5};

typedef struct {
    spl_lane *lane;
    spl_cache_client *client;
    spl_kv_cache *cache;
    spl_device device;
    void *data;
} user;

static void await_daemon(const spl_cache_client *client) {
    for (uint64_t waited_ns = 0; spl_cache_wait_ready(client, PATIENCE_NS) == SPL_ERROR_UNREACHABLE; waited_ns += 1000000) {
        CHECK(waited_ns < PATIENCE_NS);
        usleep(1000);
    }
    OK(spl_cache_wait_ready(client, 0));
}

static spl_cache_entries entries_of(const uint32_t *ids, size_t count) {
    return (spl_cache_entries){.size = sizeof(spl_cache_entries), .namespace_name = "model", .keys = keys[0], .ids = ids,
                               .count = count};
}

static size_t look_up(const spl_cache_client *client) {
    size_t found;
    OK(spl_cache_lookup(client, "model", keys[0], KEYS, &found));
    return found;
}

static void without_a_daemon_everything_misses(user of) {
    spl_cache_entries entries = entries_of(stored_ids, KEYS);
    FAILS(UNREACHABLE, spl_cache_wait_ready(of.client, SPL_FOREVER));
    CHECK(strstr(spl_last_error(), socket_path) && look_up(of.client) == 0);
    FAILS(UNREACHABLE, spl_cache_store_blocking(of.lane, of.client, of.cache, &entries, NULL, NULL));
}

static void a_chain_is_stored_found_and_loaded(user of, const spl_cache_client *scheduler) {
    spl_cache_entries head = entries_of(stored_ids, 2), tail = entries_of(stored_ids + 2, 1);
    spl_cache_entries all = entries_of(loaded_ids, KEYS);
    spl_event done = blank_event();
    OK(spl_cache_store(of.lane, 1, of.client, of.cache, &head, &patient, NULL));
    CHECK(COMPLETES(of.lane, 1, SPL_OK).len == 2 * CHUNK && look_up(scheduler) == 2);
    FAILS(STALE, spl_cache_load_blocking(of.lane, of.client, of.cache, &all, &patient, NULL));
    tail.keys = keys[2];
    tail.parent = keys[1];
    OK(spl_cache_store_blocking(of.lane, of.client, of.cache, &tail, &patient, &done));
    CHECK(done.len == CHUNK && look_up(scheduler) == KEYS);

    all.first_layer = 1;
    OK(spl_cache_load(of.lane, 2, of.client, of.cache, &all, &patient, NULL));
    CHECK(COMPLETES(of.lane, 2, SPL_OK).len == KEYS * 2 * PIECE);
    all.first_layer = 0;
    all.layer_count = 1;
    OK(spl_cache_load_blocking(of.lane, of.client, of.cache, &all, &patient, &done));
    CHECK(done.len == KEYS * PIECE && (done.path == SPL_PATH_CPU) == (of.device == CPU));
    OK(spl_memory_read(of.data, sizeof blocks, of.device, blocks));
    for (size_t index = 0; index < KEYS; index++) CHECK(!memcmp(blocks[loaded_ids[index]], blocks[stored_ids[index]], CHUNK));
}

static void bad_arguments_are_refused(user of, const spl_cache_client *scheduler) {
    spl_cache_entries entries = entries_of(stored_ids, KEYS);
    spl_cache_client *unmade;
    size_t found;
    INVALID("path", spl_cache_client_new(NULL, NULL, &unmade));
    INVALID("namespace", spl_cache_lookup(of.client, "", keys[0], 1, &found));
    INVALID("keys", spl_cache_lookup(of.client, "model", NULL, 1, &found));
    INVALID("client", spl_cache_load(of.lane, 0, NULL, of.cache, &entries, NULL, NULL));
    INVALID("entries", spl_cache_load(of.lane, 0, of.client, of.cache, NULL, NULL, NULL));
    INVALID("only looks up", spl_cache_load(of.lane, 0, scheduler, of.cache, &entries, NULL, NULL));
    entries.layer_count = 1;
    INVALID("all the layers", spl_cache_store(of.lane, 0, of.client, of.cache, &entries, NULL, NULL));
}

void test_cache(spl_device device) {
    spl_lane_config lane_config = {.size = sizeof lane_config, .device = device, .max_operations = 64};
    spl_cache_client_config config = {.size = sizeof config, .device = &device};
    spl_buffer_info memory = {.size = sizeof memory};
    spl_cache_client *scheduler;
    spl_buffer *buffer;
    CHECK(mkdtemp(folder));
    snprintf(socket_path, sizeof socket_path, "%s/a cache", folder);
    fill(keys, sizeof keys, 1);
    fill(blocks, sizeof blocks, 2);
    OK(spl_buffer_new(sizeof blocks, device, &buffer));
    OK(spl_buffer_get_info(buffer, &memory));
    OK(spl_memory_write(memory.data, sizeof blocks, device, blocks));

    user of = {.lane = open_side(&lane_config).lane, .device = device, .data = memory.data};
    spl_kv_layout layout = {.size = sizeof layout, .order = SPL_KV_CONTIGUOUS_MLA, .device = device, .base = memory.data,
                            .layer_count = LAYERS, .block_count = BLOCKS, .piece_bytes = PIECE};
    OK(spl_kv_register(of.lane, &layout, &of.cache));
    OK(spl_cache_client_new(socket_path, &config, &of.client));
    OK(spl_cache_client_new(socket_path, NULL, &scheduler));
    RUN(without_a_daemon_everything_misses)(of);
    pid_t daemon = start_command("cache", "serve", "--capacity=1M", socket_path);
    await_daemon(of.client);
    await_daemon(scheduler);
    RUN(a_chain_is_stored_found_and_loaded)(of, scheduler);
    RUN(bad_arguments_are_refused)(of, scheduler);

    spl_cache_client_free(scheduler);
    spl_cache_client_free(of.client);
    spl_cache_client_free(NULL);
    spl_kv_cache_free(of.cache);
    spl_lane_free(of.lane);
    spl_buffer_free(buffer);
    CHECK(kill(daemon, SIGTERM) == 0);
    await_success(daemon);
    CHECK(rmdir(folder) == 0);
}
