// The memory store, against a real daemon.
#include "harness.h"

#define LEN ((size_t)100000)

static char folder[] = "/tmp/spinlane-test-XXXXXX", socket_path[64], model_path[64];
static unsigned char host[LEN];
static spl_device device;

static void await_empty_store(void) {
    spl_store *store;
    spl_status status;
    for (uint64_t waited_ns = 0; waited_ns < PATIENCE_NS; waited_ns += 1000000) {
        status = spl_store_connect(socket_path, SPL_LOCK_READ, 0, NULL, &store);
        if (status != SPL_ERROR_UNREACHABLE) break;
        usleep(1000);
    }
    FAILS(TIMED_OUT, status);
}

static spl_store *connect_as(spl_lock lock) {
    spl_store *store;
    OK(spl_store_connect(socket_path, lock, PATIENCE_NS, NULL, &store));
    return store;
}

static spl_lock lock_of(const spl_store *store) {
    spl_store_info info = {.size = sizeof info};
    OK(spl_store_get_info(store, &info));
    CHECK(info.device == device);
    return info.lock;
}

static char *data_of(const spl_mapping *mapping) {
    spl_buffer_info info = {.size = sizeof info};
    OK(spl_mapping_get_info(mapping, &info));
    CHECK(info.device == device && info.len >= LEN);
    return info.data;
}

static bool holds(const void *data, unsigned seed) {
    memset(host, 0, LEN);
    OK(spl_memory_read(data, LEN, device, host));
    return is_filled(host, LEN, seed);
}

// A new allocation, filled from `seed`, under the key "data".
static spl_mapping *write_data(spl_store *writer, size_t len, unsigned seed) {
    spl_allocation_info made = {.size = sizeof made};
    spl_mapping *mapping;
    OK(spl_store_allocate(writer, len, NULL, &made));
    OK(spl_store_map(writer, made.id, &mapping));
    fill(host, LEN, seed);
    OK(spl_memory_write(data_of(mapping), LEN, device, host));
    OK(spl_store_put(writer, "data", made.id, 0, NULL, 0));
    return mapping;
}

static void commit_data(size_t len, unsigned seed) {
    spl_store *writer = connect_as(SPL_LOCK_WRITE);
    spl_mapping_free(write_data(writer, len, seed));
    OK(spl_store_commit(writer));
    spl_store_free(writer);
}

static void bad_arguments_clear_nothing(void) {
    spl_device other = device == CPU ? SPL_DEVICE_CUDA : CPU;
    spl_store_config config = {.size = sizeof config, .device = &other};
    spl_store *store = NULL;
    spl_weights *weights;
    spl_store_entry entry = {.size = sizeof entry};
    commit_data(LEN, 1);
    INVALID("path", spl_store_connect(NULL, SPL_LOCK_WRITE, 0, NULL, &store));
    INVALID("lock", spl_store_connect(socket_path, SPL_LOCK_NONE, 0, NULL, &store));
    INVALID("store", spl_store_connect(socket_path, SPL_LOCK_WRITE, 0, NULL, NULL));
    INVALID("lies", spl_store_connect(socket_path, SPL_LOCK_WRITE, 0, &config, &store));
    CHECK(!store);
    INVALID("store", spl_store_commit(NULL));

    config.device = &device;
    OK(spl_store_connect(socket_path, SPL_LOCK_WRITE_IF_EMPTY, SPL_FOREVER, &config, &store));
    CHECK(lock_of(store) == SPL_LOCK_READ);
    OK(spl_store_get(store, "data", &entry));
    CHECK(entry.allocation_id && entry.len == 0);
    INVALID("key", spl_store_get(store, NULL, &entry));
    INVALID("no manifest", spl_store_attach(store, &weights));
    FAILS(PERMISSION_DENIED, spl_store_delete(store, "data", NULL));
    spl_store_free(store);
    spl_store_free(NULL);
    spl_mapping_free(NULL);
    spl_weights_free(NULL);
}

static void allocations_and_keys_are_listed_and_removed(void) {
    spl_store *writer = connect_as(SPL_LOCK_WRITE);
    spl_allocation_info first = {.size = sizeof first}, second = first, found = first;
    spl_store_entry entry = {.size = sizeof entry};
    const char *const *ids, *const *keys, *hash;
    size_t count;
    bool existed;
    INVALID("info", spl_store_allocate(writer, 1, NULL, NULL));
    OK(spl_store_allocate(writer, 5, NULL, &first));
    OK(spl_store_allocate(writer, LEN, "kv", &second));
    CHECK(first.len == 5 && first.aligned_len >= 4096 && first.layout_slot == 0 && !strcmp(first.tag, "default"));
    OK(spl_store_list_allocations(writer, "kv", &ids, &count));
    CHECK(count == 1);
    OK(spl_store_get_allocation(writer, ids[0], &found));
    CHECK(!memcmp(&found, &second, sizeof found));

    OK(spl_store_put(writer, "b.2", second.id, 7, "a\0b", 3));
    OK(spl_store_put(writer, "b.1", first.id, 0, NULL, 0));
    OK(spl_store_put(writer, "a", second.id, 0, NULL, 0));
    OK(spl_store_list_keys(writer, "b.", &keys, &count));
    CHECK(count == 2 && !strcmp(keys[0], "b.1"));
    OK(spl_store_get(writer, keys[1], &entry));
    CHECK(!strcmp(entry.allocation_id, second.id) && entry.offset == 7);
    CHECK(entry.len == 3 && !memcmp(entry.value, "a\0b", 3));
    for (int was_there = 1; was_there >= 0; was_there--) {
        OK(spl_store_delete(writer, "a", &existed));
        CHECK(existed == was_there);
        OK(spl_store_deallocate(writer, first.id, &existed));
        CHECK(existed == was_there);
    }
    OK(spl_store_get(writer, "b.1", &entry));
    CHECK(!entry.allocation_id);

    OK(spl_store_commit(writer));
    OK(spl_store_remap(writer, PATIENCE_NS));
    OK(spl_store_list_allocations(writer, NULL, &ids, &count));
    CHECK(count == 1 && !strcmp(ids[0], second.id));
    OK(spl_store_list_keys(writer, NULL, &keys, &count));
    CHECK(count == 1 && !strcmp(keys[0], "b.2"));
    OK(spl_store_layout_hash(writer, &hash));
    CHECK(strlen(hash) == 64);
    spl_store_free(writer);
}

static void a_remap_keeps_the_addresses_unless_it_is_stale(void) {
    spl_store *client = connect_as(SPL_LOCK_WRITE);
    spl_mapping *mapping = write_data(client, LEN, 1);
    const void *data = data_of(mapping);
    CHECK(lock_of(client) == SPL_LOCK_WRITE);
    OK(spl_store_commit(client));
    CHECK(lock_of(client) == SPL_LOCK_NONE);
    OK(spl_store_remap(client, PATIENCE_NS));
    CHECK(lock_of(client) == SPL_LOCK_READ && holds(data, 1));

    OK(spl_store_unmap(client));
    commit_data(LEN + 1, 2);
    FAILS(STALE, spl_store_remap(client, PATIENCE_NS));
    commit_data(LEN, 3);
    OK(spl_store_remap(client, SPL_FOREVER));
    spl_store_free(client);
    CHECK(holds(data, 3));
    spl_mapping_free(mapping);
}

static void load_model(unsigned seed) {
    const char header[] = "{\"scale\":{\"dtype\":\"Q3\",\"shape\":[],\"data_offsets\":[0,1]},"
                          "\"matrix\":{\"dtype\":\"BF16\",\"shape\":[500,100],\"data_offsets\":[1,100001]}}";
    const uint64_t header_len = sizeof header - 1;
    FILE *file = fopen(model_path, "wb");
    fill(host, LEN, seed);
    CHECK(file && fwrite(&header_len, 8, 1, file) && fprintf(file, "%sx", header) > 0 && fwrite(host, LEN, 1, file));
    CHECK(fclose(file) == 0);
    await_success(start_command("store", "load", model_path, socket_path));
}

static void a_loaded_model_is_attached_and_lent(void) {
    spl_weight scale = {.size = sizeof scale}, matrix = scale;
    spl_event lent = blank_event();
    spl_weights *weights;
    spl_buffer *buffer;
    size_t count;
    load_model(4);
    spl_store *reader = connect_as(SPL_LOCK_READ);
    OK(spl_store_attach(reader, &weights));
    OK(spl_weights_count(weights, &count));
    OK(spl_weights_get(weights, 0, &scale));
    CHECK(count == 2 && !strcmp(scale.name, "scale") && scale.rank == 0 && scale.len == 1);
    CHECK(scale.dtype == 0 && !strcmp(scale.dtype_name, "Q3"));
    OK(spl_weights_find(weights, "matrix", &matrix));
    CHECK(matrix.dtype == SPL_DTYPE_BF16 && matrix.rank == 2 && matrix.shape[0] == 500 && matrix.shape[1] == 100);
    CHECK(matrix.len == LEN && matrix.device == device && holds(matrix.data, 4));
    INVALID("2 tensors", spl_weights_get(weights, 2, &scale));
    INVALID("no tensor", spl_weights_find(weights, "bias", &scale));

    pair lanes = open_pair(SPL_DRIVEN_BY_CALLER, device);
    INVALID("not inside", spl_store_buffer(reader, host, LEN, &buffer));
    OK(spl_store_buffer(reader, matrix.data, LEN, &buffer));
    OK(spl_publish_range(lanes.far.lane, 1, lanes.far.peer, buffer, 0, LEN, NULL, &patient, NULL));
    OK(spl_borrow_blocking(lanes.near.lane, lanes.near.peer, &patient, &lent));
    CHECK(lent.path == SPL_PATH_IN_PLACE && lent.device == device && holds(lent.data, 4));
    INVALID("buffer", spl_store_unmap(reader));
    OK(spl_release_blocking(lanes.near.lane, lent.loan));
    COMPLETES(lanes.far.lane, 1, SPL_OK);
    spl_buffer_free(buffer);
    close_pair(lanes);
    spl_store_free(reader);
    CHECK(holds(matrix.data, 4));
    spl_weights_free(weights);
}

void test_store(spl_device where) {
    device = where;
    CHECK(mkdtemp(folder));
    snprintf(socket_path, sizeof socket_path, "%s/store", folder);
    snprintf(model_path, sizeof model_path, "%s/model", folder);
    pid_t daemon_id = start_command("store", "serve", device == CPU ? "--device=cpu" : "--device=cuda:0", socket_path);
    await_empty_store();
    RUN(bad_arguments_clear_nothing)();
    RUN(allocations_and_keys_are_listed_and_removed)();
    RUN(a_remap_keeps_the_addresses_unless_it_is_stale)();
    RUN(a_loaded_model_is_attached_and_lent)();
    CHECK(kill(daemon_id, SIGTERM) == 0);
    await_success(daemon_id);
    CHECK(unlink(model_path) == 0 && rmdir(folder) == 0);
}
