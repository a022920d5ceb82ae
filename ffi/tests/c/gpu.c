// The tests that need a GPU. They load the driver themselves, so building them needs no CUDA toolkit.
#include <dlfcn.h>
#include <unistd.h>

#include "harness.h"

#define GPU SPL_DEVICE_CUDA
#define LEN ((size_t)128 << 10)

// Calls a function of the driver, whose parameters have the given types.
#define DRIVER(name, types, ...) CHECK(((int(*) types)find(#name))(__VA_ARGS__) == 0)

static unsigned char host[LEN];
static void *source, *destination;

static void (*find(const char *name))(void) {
    void (*function)(void);
    void *symbol = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
    CHECK(symbol);
    memcpy(&function, &symbol, sizeof symbol);
    return function;
}

static void nap(void *unused) {
    (void)unused;
    usleep(100000);
}

static void stall(void *stream) {
    DRIVER(cuLaunchHostFunc, (void *, void (*)(void *), void *), stream, nap, NULL);
}

static void queue_copy(void *stream, void *to, const void *from) {
    DRIVER(cuMemcpyAsync, (void *, const void *, size_t, void *), to, from, LEN, stream);
}

static void *data_of(const spl_buffer *buffer) {
    spl_buffer_info info = {.size = sizeof info};
    OK(spl_buffer_get_info(buffer, &info));
    CHECK(info.device == GPU && info.len == LEN);
    return info.data;
}

static void fill_gpu(void *data, unsigned seed) {
    fill(host, LEN, seed);
    OK(spl_memory_write(data, LEN, GPU, host));
}

static bool gpu_is_filled(const void *data, unsigned seed) {
    memset(host, 0, LEN);
    OK(spl_memory_read(data, LEN, GPU, host));
    return is_filled(host, LEN, seed);
}

static void each_path_carries_gpu_memory(side near, side far) {
    for (spl_path path = SPL_PATH_HOST_SLOT; path <= SPL_PATH_DEVICE_SLOT; path++) {
        spl_options options = {.size = sizeof options, .timeout_ns = PATIENCE_NS, .path = path};
        spl_event got = blank_event();
        spl_ticket ticket;
        fill_gpu(source, path);
        OK(spl_send(far.lane, 1, far.peer, source, LEN, GPU, NULL, &options, NULL));
        OK(spl_recv_blocking(near.lane, near.peer, destination, LEN, GPU, &patient, &got));
        CHECK(got.path == path && gpu_is_filled(destination, path));
        COMPLETES(far.lane, 1, SPL_OK);

        fill_gpu(source, 10 + path);
        OK(spl_put_blocking(near.lane, near.endpoint, source, LEN, GPU, &options, &ticket));
        OK(spl_get_blocking(far.lane, far.endpoint, &ticket, host, LEN, CPU, &patient, &got));
        CHECK(got.path == path && is_filled(host, LEN, 10 + path));
        OK(spl_flush(near.lane, PATIENCE_NS));
    }
}

static void a_send_starts_after_its_stream(side near, side far, void *stream, void *scratch) {
    spl_options options = {.size = sizeof options, .timeout_ns = PATIENCE_NS, .after = spl_stream_of(stream)};
    fill_gpu(source, 20);
    fill_gpu(scratch, 21);
    stall(stream);
    queue_copy(stream, source, scratch);
    OK(spl_send(far.lane, 1, far.peer, source, LEN, GPU, NULL, &options, NULL));
    OK(spl_recv_blocking(near.lane, near.peer, host, LEN, CPU, &patient, NULL));
    CHECK(is_filled(host, LEN, 21));
    COMPLETES(far.lane, 1, SPL_OK);
}

// The get is itself held up, so that a stream which did not wait would copy the old bytes.
static void a_stream_waits_for_a_get(side near, side far, void *slow, void *waiting, void *scratch) {
    spl_options options = {.size = sizeof options, .after = spl_stream_of(slow), .then = spl_stream_of(waiting)};
    spl_ticket ticket;
    fill_gpu(destination, 30);
    fill_gpu(source, 31);
    OK(spl_put_blocking(far.lane, far.endpoint, source, LEN, GPU, &patient, &ticket));
    stall(slow);
    OK(spl_get(near.lane, 1, near.endpoint, &ticket, destination, LEN, GPU, &options, NULL));
    queue_copy(waiting, scratch, destination);
    DRIVER(cuStreamSynchronize, (void *), waiting);
    CHECK(gpu_is_filled(scratch, 31));
    COMPLETES(near.lane, 1, SPL_OK);
    OK(spl_flush(far.lane, PATIENCE_NS));
}

// The sender overwrites its bytes as soon as it may, which must be after the reader's slow copy.
static void read_slowly(side near, side far, void *stream, void *published, unsigned seed) {
    spl_options options = {.size = sizeof options, .timeout_ns = PATIENCE_NS, .after = spl_stream_of(stream)};
    spl_event lent = blank_event();
    OK(spl_borrow_blocking(far.lane, far.peer, &patient, &lent));
    CHECK(lent.device == GPU && lent.path == SPL_PATH_IN_PLACE);
    stall(stream);
    queue_copy(stream, destination, lent.data);
    OK(spl_release(far.lane, 2, lent.loan, &options, NULL));
    COMPLETES(near.lane, 1, SPL_OK);
    fill_gpu(published, 0);
    COMPLETES(far.lane, 2, SPL_OK);
    CHECK(gpu_is_filled(destination, seed));
}

static void gpu_memory_is_lent_in_place(side near, side far, void *stream, const spl_buffer *shareable) {
    spl_event reserved = blank_event();
    OK(spl_reserve_blocking(near.lane, near.endpoint, LEN, GPU, &patient, &reserved));
    CHECK(reserved.device == GPU);
    fill_gpu(reserved.data, 40);
    OK(spl_publish(near.lane, 1, near.peer, reserved.reservation, LEN, NULL, &patient, NULL));
    read_slowly(near, far, stream, reserved.data, 40);
    OK(spl_reservation_free(near.lane, reserved.reservation));

    fill_gpu(data_of(shareable), 41);
    OK(spl_publish_range(near.lane, 1, near.peer, shareable, 0, LEN, NULL, &patient, NULL));
    read_slowly(near, far, stream, data_of(shareable), 41);
}

int main(void) {
    const unsigned non_blocking = 1;
    spl_gpu_info info = {.size = sizeof info};
    spl_buffer *first, *second, *shareable;
    void *context, *stream;
    OK(spl_gpu_get_info(0, &info));
    CHECK(info.memory_bytes > 0 && strlen(info.name) > 0);
    printf("on %s:\n", info.name);
    DRIVER(cuDevicePrimaryCtxRetain, (void **, int), &context, 0);
    DRIVER(cuCtxSetCurrent, (void *), context);
    DRIVER(cuStreamCreate, (void **, unsigned), &stream, non_blocking);
    OK(spl_buffer_new(LEN, GPU, &first));
    OK(spl_buffer_new(LEN, GPU, &second));
    OK(spl_buffer_new_shareable(LEN, GPU, &shareable));
    source = data_of(first);
    destination = data_of(second);
    for (uint32_t driven_by = SPL_DRIVEN_BY_CALLER; driven_by <= SPL_DRIVEN_BY_WORKER; driven_by++) {
        pair lanes = open_pair(driven_by, GPU);
        RUN(each_path_carries_gpu_memory)(lanes.near, lanes.far);
        RUN(a_send_starts_after_its_stream)(lanes.near, lanes.far, stream, data_of(shareable));
        RUN(a_send_starts_after_its_stream)(lanes.near, lanes.far, NULL, data_of(shareable));
        RUN(a_stream_waits_for_a_get)(lanes.near, lanes.far, stream, NULL, data_of(shareable));
        RUN(a_stream_waits_for_a_get)(lanes.near, lanes.far, NULL, stream, data_of(shareable));
        RUN(gpu_memory_is_lent_in_place)(lanes.near, lanes.far, stream, shareable);
        test_blocks_on_gpu(lanes.near.lane);
        close_pair(lanes);
    }
    spl_buffer_free(first);
    spl_buffer_free(second);
    spl_buffer_free(shareable);
    test_store(GPU);
    test_cache(GPU);
    return 0;
}
