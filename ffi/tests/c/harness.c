#include "harness.h"

#include <sys/prctl.h>
#include <sys/wait.h>

const spl_options patient = {.size = sizeof patient, .timeout_ns = PATIENCE_NS};

void fail(const char *file, int line, const char *what) {
    fprintf(stderr, "%s:%d: failed: %s\n    the last error was: %s\n", file, line, what, spl_last_error());
    _Exit(1);
}

void check_status(const char *file, int line, const char *what, spl_status expected, spl_status got) {
    if (got == expected) return;
    fprintf(stderr, "expected \"%s\", got \"%s\"\n", spl_status_text(expected), spl_status_text(got));
    fail(file, line, what);
}

spl_event blank_event(void) {
    return (spl_event){.size = sizeof(spl_event)};
}

spl_event next_of_kind(spl_lane *lane, uint32_t kind) {
    spl_event event = blank_event();
    for (;;) {
        OK(spl_wait(lane, PATIENCE_NS, &event));
        if (event.kind == kind) return event;
        CHECK(event.kind == SPL_EVENT_PEER_JOINED || event.kind == SPL_EVENT_PEER_LEFT);
    }
}

spl_event check_completion(const char *file, int line, spl_lane *lane, uint64_t token, spl_status status) {
    spl_event event = next_of_kind(lane, SPL_EVENT_COMPLETED);
    if (event.token != token) fail(file, line, "the completion's token");
    check_status(file, line, "the completion's status", status, event.status);
    return event;
}

spl_endpoint_info info_of(side owner) {
    spl_endpoint_info info = {.size = sizeof info};
    OK(spl_endpoint_get_info(owner.lane, owner.endpoint, &info));
    return info;
}

void await_credit(side owner, size_t credit_bytes) {
    const uint64_t step_ns = 1000000;
    spl_event event = blank_event();
    for (uint64_t waited_ns = 0; info_of(owner).credit_bytes != credit_bytes; waited_ns += step_ns) {
        OK(spl_wait(owner.lane, step_ns, &event));
        CHECK(event.kind != SPL_EVENT_COMPLETED && waited_ns < PATIENCE_NS);
    }
}

side open_side(const spl_lane_config *config) {
    spl_engine *engine;
    side opened = {0};
    spl_endpoint_config endpoint = {.size = sizeof endpoint, .pool_bytes = POOL_BYTES};
    OK(spl_engine_new(&engine));
    OK(spl_lane_new(engine, config, &opened.lane));
    spl_engine_free(engine);
    OK(spl_open(opened.lane, &endpoint, &opened.endpoint));
    return opened;
}

pair open_pair(uint32_t near_driven_by, spl_device device) {
    spl_lane_config config = {.size = sizeof config, .device = device, .max_operations = 64};
    config.driven_by = near_driven_by;
    side near = open_side(&config);
    config.driven_by = SPL_DRIVEN_BY_WORKER;
    side far = open_side(&config);
    spl_endpoint_info far_info = info_of(far);
    OK(spl_connect_blocking(near.lane, near.endpoint, far_info.address, &patient, &near.peer));
    OK(spl_accept_blocking(far.lane, far.endpoint, PATIENCE_NS, &far.peer));
    return (pair){near, far};
}

void close_pair(pair lanes) {
    spl_lane_free(lanes.near.lane);
    spl_lane_free(lanes.far.lane);
}

pid_t start_command(const char *service, const char *verb, const char *argument, const char *socket_path) {
    const char *program = getenv("SPINLANE_BIN");
    CHECK(program);
    pid_t child = fork();
    CHECK(child >= 0);
    if (child > 0) return child;
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    execl(program, program, service, verb, argument, "--socket", socket_path, (char *)NULL);
    _Exit(127);
}

void await_success(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static unsigned char byte_at(size_t position, unsigned seed) {
    return (unsigned char)(((uint32_t)position * 2654435761u >> 24) + seed);
}

void fill(void *bytes, size_t len, unsigned seed) {
    for (size_t position = 0; position < len; position++) ((unsigned char *)bytes)[position] = byte_at(position, seed);
}

bool is_filled(const void *bytes, size_t len, unsigned seed) {
    for (size_t position = 0; position < len; position++) {
        if (((const unsigned char *)bytes)[position] != byte_at(position, seed)) return false;
    }
    return true;
}
