// The header's conventions: errors, null pointers, and structs of other releases.
#include <pthread.h>

#include "harness.h"

static void versions_and_texts(void) {
    CHECK(spl_abi_version() == SPL_ABI_VERSION && strchr(spl_version(), '.'));
    CHECK(!strcmp(spl_status_text(SPL_OK), "success"));
    CHECK(strstr(spl_status_text(SPL_ERROR_TIMED_OUT), "time-out"));
    CHECK(strstr(spl_status_text(SPL_ERROR_NOT_READY), "queued"));
    CHECK(strstr(spl_status_text(-1), "unknown") && strstr(spl_status_text(INT32_MAX), "unknown"));
}

static void *fail_elsewhere(void *unused) {
    CHECK(!strcmp(spl_last_error(), ""));
    INVALID("`lane`", spl_flush(NULL, 0));
    return unused;
}

static void the_last_error_is_the_threads_own(void) {
    pthread_t thread;
    INVALID("`engine`", spl_engine_new(NULL));
    CHECK(!pthread_create(&thread, NULL, fail_elsewhere, NULL) && !pthread_join(thread, NULL));
    OK(spl_memory_write(NULL, 0, CPU, NULL));
    CHECK(strstr(spl_last_error(), "`engine`"));
}

static void devices(void) {
    spl_device device = 77;
    INVALID("cuda:N", spl_device_parse("tpu\033[2J", &device));
    CHECK(device == 77 && !strchr(spl_last_error(), '\033'));
    INVALID("limit", spl_device_parse("cuda:4294967295", &device));
    INVALID("UTF-8", spl_device_parse("\xff", &device));
    INVALID("`name`", spl_device_parse(NULL, &device));
    OK(spl_device_parse(" CUDA:3", &device));
    CHECK(device == SPL_DEVICE_CUDA + 3);
    OK(spl_device_parse("cpu", &device));
    CHECK(device == CPU);

    // With a driver or without one, the GPU after the last is an error.
    uint32_t count = 0;
    spl_status counted = spl_gpu_count(&count);
    CHECK(counted == SPL_OK || counted == SPL_ERROR_UNAVAILABLE);
    spl_status expected = counted == SPL_OK ? SPL_ERROR_INVALID_ARGUMENT : counted;
    spl_gpu_info info = {.size = sizeof info};
    spl_buffer *buffer = NULL;
    CHECK(spl_gpu_get_info(count, &info) == expected);
    CHECK(spl_buffer_new(1, SPL_DEVICE_CUDA + count, &buffer) == expected && !buffer);
    INVALID("SPL_DEVICE_CUDA + N", spl_buffer_new(1, 1, &buffer));
}

static void tensor_lengths(void) {
    uint64_t shape[SPL_MAX_RANK + 1] = {3, 5, UINT64_MAX};
    size_t len = 0;
    OK(spl_tensor_len(SPL_DTYPE_BF16, 2, shape, &len));
    CHECK(len == 30);
    OK(spl_tensor_len(SPL_DTYPE_F64, 0, NULL, &len));
    CHECK(len == 8);
    INVALID("2^64", spl_tensor_len(SPL_DTYPE_U8, 3, shape, &len));
    INVALID("`rank`", spl_tensor_len(SPL_DTYPE_U8, SPL_MAX_RANK + 1, shape, &len));
    INVALID("`dtype`", spl_tensor_len(0, 1, shape, &len));
    INVALID("`dtype`", spl_tensor_len(0x10008, 1, shape, &len));
    INVALID("`shape`", spl_tensor_len(SPL_DTYPE_U8, 1, NULL, &len));
    CHECK(len == 8);
}

// A field that is added changes a number here. Any other change breaks programs that exist.
static void layouts_are_pinned(void) {
    CHECK(sizeof(spl_lane_config) == 72 && offsetof(spl_lane_config, device) == 16);
    CHECK(sizeof(spl_lane_stats) == 48 && offsetof(spl_lane_stats, bytes) == 32);
    CHECK(sizeof(spl_options) == 80 && offsetof(spl_options, then) == 32 && sizeof(spl_stream) == 16);
    CHECK(sizeof(spl_endpoint_config) == 80 && offsetof(spl_endpoint_config, flags) == 48);
    CHECK(sizeof(spl_endpoint_info) == 576 && offsetof(spl_endpoint_info, address) == 56);
    CHECK(sizeof(spl_event) == 376 && offsetof(spl_event, data) == 80 && offsetof(spl_event, shape) == 104);
    CHECK(sizeof(spl_label) == 32 && sizeof(spl_ticket) == 520);
    CHECK(sizeof(spl_buffer_info) == 32 && sizeof(spl_gpu_info) == 288);
}

static void inputs_of_other_releases(side own) {
    side opened = own;
    struct {
        spl_endpoint_config known;
        uint64_t newer;
    } config = {{.size = offsetof(spl_endpoint_config, device_pool_bytes), .pool_bytes = 8192, .flags = 0xbad}, 1};
    OK(spl_open(own.lane, &config.known, &opened.endpoint));
    CHECK(info_of(opened).pool_bytes == 8192);

    config.known = (spl_endpoint_config){.size = sizeof config, .pool_bytes = 4096};
    FAILS(INCOMPATIBLE, spl_open(own.lane, &config.known, &opened.endpoint));
    config.newer = 0;
    OK(spl_open(own.lane, &config.known, &opened.endpoint));
    CHECK(info_of(opened).pool_bytes == 4096);

    const size_t bad_sizes[] = {0, 4, 9, 8192, SIZE_MAX};
    for (size_t index = 0; index < sizeof bad_sizes / sizeof *bad_sizes; index++) {
        config.known.size = bad_sizes[index];
        INVALID("sizeof(spl_endpoint_config)", spl_open(own.lane, &config.known, &opened.endpoint));
    }
}

static void outputs_of_other_releases(side own) {
    struct {
        spl_endpoint_info known;
        uint64_t newer;
    } info = {{.size = offsetof(spl_endpoint_info, credit_bytes), .credit_bytes = 77}, 77};
    OK(spl_endpoint_get_info(own.lane, own.endpoint, &info.known));
    CHECK(info.known.size == offsetof(spl_endpoint_info, credit_bytes));
    CHECK(info.known.pool_bytes == POOL_BYTES && info.known.credit_bytes == 77);

    info.known.size = sizeof info;
    FAILS(CLOSED, spl_endpoint_get_info(own.lane, ~own.endpoint, &info.known));
    CHECK(info.known.credit_bytes == 77 && info.newer == 77);
    OK(spl_endpoint_get_info(own.lane, own.endpoint, &info.known));
    CHECK(info.known.size == sizeof info && info.known.credit_bytes == 0 && info.newer == 0);
}

static void refused_calls_change_nothing(side own) {
    char byte = 0;
    spl_lane *lane = own.lane;
    spl_operation operation = 77;
    spl_event unsized = {0};
    spl_ticket ticket = {.len = SPL_MAX_TICKET_BYTES + 1};
    INVALID("`lane`", spl_send(NULL, 0, own.peer, &byte, 1, CPU, NULL, NULL, &operation));
    INVALID("`peer`", spl_send(lane, 0, 0, &byte, 1, CPU, NULL, NULL, &operation));
    INVALID("`data`", spl_send(lane, 0, own.peer, NULL, 1, CPU, NULL, NULL, &operation));
    INVALID("`data`", spl_send(lane, 0, own.peer, &byte, SIZE_MAX, CPU, NULL, NULL, &operation));
    INVALID("lane's device", spl_send(lane, 0, own.peer, &byte, 1, SPL_DEVICE_CUDA, NULL, NULL, &operation));
    INVALID("`from`", spl_recv(lane, 0, 0, &byte, 1, CPU, NULL, &operation));
    INVALID("`address`", spl_connect(lane, 0, own.endpoint, NULL, NULL, &operation));
    INVALID("shm://", spl_connect(lane, 0, own.endpoint, "nowhere", NULL, &operation));
    INVALID("`ticket`", spl_put(lane, 0, own.endpoint, &byte, 1, CPU, NULL, NULL, &operation));
    INVALID("`ticket`", spl_put_blocking(lane, own.endpoint, &byte, 1, CPU, NULL, NULL));
    INVALID("`ticket`", spl_get(lane, 0, own.endpoint, NULL, &byte, 1, CPU, NULL, &operation));
    INVALID("SPL_MAX_TICKET_BYTES", spl_decline(lane, 0, own.endpoint, &ticket, NULL, &operation));
    INVALID("`endpoint`", spl_reserve(lane, 0, 0, 1, CPU, NULL, &operation));
    INVALID("`result`", spl_reserve_blocking(lane, own.endpoint, 1, CPU, NULL, NULL));
    INVALID("`result`", spl_borrow_blocking(lane, own.peer, NULL, NULL));
    INVALID("`buffer`", spl_publish_range(lane, 0, own.peer, NULL, 0, 0, NULL, NULL, &operation));
    INVALID("`reservation`", spl_publish(lane, 0, own.peer, 0, 0, NULL, NULL, &operation));
    INVALID("`loan`", spl_release(lane, 0, UINT64_MAX, NULL, &operation));
    INVALID("sizeof(spl_event)", spl_send_blocking(lane, own.peer, &byte, 1, CPU, NULL, NULL, &unsized));
    INVALID("`event`", spl_poll(lane, NULL));
    INVALID("`host`", spl_memory_read(&byte, 1, CPU, NULL));

    spl_options options = {.size = sizeof options, .path = 99};
    INVALID("`path`", spl_skip(lane, 0, own.peer, &options, &operation));
    options = (spl_options){.size = sizeof options, .flags = 1u << 31};
    INVALID("`flags`", spl_skip(lane, 0, own.peer, &options, &operation));
    options = (spl_options){.size = sizeof options, .after.handle = &byte};
    INVALID("spl_stream_of", spl_skip(lane, 0, own.peer, &options, &operation));
    // The null stream is a stream, and so needs a GPU.
    options.after = spl_stream_of(NULL);
    INVALID("lane with a GPU", spl_skip(lane, 0, own.peer, &options, &operation));

    spl_lane_stats stats = {.size = sizeof stats};
    OK(spl_lane_get_stats(lane, &stats));
    CHECK(operation == 77 && stats.submitted == 1);
    spl_lane_free(NULL);
    spl_engine_free(NULL);
    spl_buffer_free(NULL);
}

static void made_up_numbers_name_nothing(side own) {
    const uint64_t numbers[] = {1, own.peer + 1, own.peer + (1u << 24) * UINT64_C(1000), UINT64_MAX};
    char byte = 0;
    for (size_t index = 0; index < sizeof numbers / sizeof *numbers; index++) {
        uint64_t number = numbers[index];
        spl_status sent = spl_send_blocking(own.lane, number, &byte, 1, CPU, NULL, &patient, NULL);
        spl_status received = spl_recv_blocking(own.lane, number, &byte, 1, CPU, &patient, NULL);
        CHECK(sent == SPL_ERROR_PEER_GONE || sent == SPL_ERROR_CLOSED);
        CHECK(received == SPL_ERROR_PEER_GONE || received == SPL_ERROR_CLOSED);
        FAILS(CLOSED, spl_close(own.lane, number));
        OK(spl_disconnect(own.lane, number));
        OK(spl_cancel(own.lane, number));
    }
    CHECK(info_of(own).peers == 1);
}

void test_arguments(void) {
    pair lanes = open_pair(SPL_DRIVEN_BY_CALLER, CPU);
    RUN(versions_and_texts)();
    RUN(the_last_error_is_the_threads_own)();
    RUN(devices)();
    RUN(tensor_lengths)();
    RUN(layouts_are_pinned)();
    RUN(inputs_of_other_releases)(lanes.near);
    RUN(outputs_of_other_releases)(lanes.near);
    RUN(refused_calls_change_nothing)(lanes.near);
    RUN(made_up_numbers_name_nothing)(lanes.near);
    close_pair(lanes);
}
