// Lanes, endpoints and peers.
#include <poll.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include "harness.h"

static void lane_settings(void) {
    spl_engine *engine;
    spl_lane *lane = NULL;
    OK(spl_engine_new(&engine));
    INVALID("`engine`", spl_lane_new(NULL, NULL, &lane));
    INVALID("`lane`", spl_lane_new(engine, NULL, NULL));
    const struct {
        const char *word;
        spl_lane_config config;
    } bad[] = {
        {"`driven_by`", {.driven_by = 4}},
        {"`idle`", {.idle = 2}},
        {"`core`", {.driven_by = SPL_DRIVEN_BY_WORKER, .core = 1}},
        {"core", {.driven_by = SPL_DRIVEN_BY_WORKER_ON_CORE, .core = UINT32_MAX}},
        {"max_operations", {.max_operations = SIZE_MAX}},
        {"max_offers", {.max_offers = SIZE_MAX}},
        {"copy_threads", {.copy_threads = 65}},
    };
    for (size_t index = 0; index < sizeof bad / sizeof *bad; index++) {
        spl_lane_config config = bad[index].config;
        config.size = sizeof config;
        INVALID(bad[index].word, spl_lane_new(engine, &config, &lane));
    }
    CHECK(!lane);
    spl_engine_free(engine);

    spl_lane_config config = {.size = sizeof config, .driven_by = SPL_DRIVEN_BY_WORKER_ON_CORE, .max_operations = 1};
    config.core = (uint32_t)sched_getcpu();
    side own = open_side(&config);
    OK(spl_skip(own.lane, 1, own.endpoint, NULL, NULL));
    FAILS(FULL, spl_skip(own.lane, 2, own.endpoint, NULL, NULL));
    OK(spl_close(own.lane, own.endpoint));
    COMPLETES(own.lane, 1, SPL_ERROR_CLOSED);
    spl_lane_free(own.lane);
}

static uint64_t parks_in_a_long_wait(uint32_t idle) {
    spl_lane_config config = {.size = sizeof config, .idle = idle, .spin_ns = 1};
    spl_lane_stats stats = {.size = sizeof stats};
    spl_event event = blank_event();
    side own = open_side(&config);
    OK(spl_wait(own.lane, 200000000, &event));
    CHECK(event.kind == SPL_EVENT_NONE);
    OK(spl_lane_get_stats(own.lane, &stats));
    spl_lane_free(own.lane);
    return stats.parks;
}

static void idle_policies(void) {
    CHECK(parks_in_a_long_wait(SPL_IDLE_SPIN) == 0);
    CHECK(parks_in_a_long_wait(SPL_IDLE_SPIN_THEN_PARK) > 0);
}

static void peers_come_and_go(void) {
    side server = open_side(NULL), client = open_side(NULL);
    char address[64];
    snprintf(address, sizeof address, "shm://c-test-%ld", (long)getpid());
    uint32_t user = getuid() + 1;
    spl_endpoint_config config = {.size = sizeof config, .address = address, .pool_bytes = 4096, .max_peers = 1};
    config.allowed_user_count = 1;
    INVALID("`allowed_users`", spl_open(server.lane, &config, &server.endpoint));
    config.allowed_users = &user;
    config.flags = 4;
    INVALID("`flags`", spl_open(server.lane, &config, &server.endpoint));
    config.flags = SPL_ENDPOINT_MUST_LOCK | SPL_ENDPOINT_NO_DEVICE_POOL;

    OK(spl_connect(client.lane, 1, client.endpoint, address, &patient, NULL));
    OK(spl_open(server.lane, &config, &server.endpoint));
    FAILS(ADDRESS_IN_USE, spl_open(client.lane, &config, &client.endpoint));
    client.peer = COMPLETES(client.lane, 1, SPL_OK).peer;
    spl_event joined = next_of_kind(server.lane, SPL_EVENT_PEER_JOINED);
    spl_endpoint_info info = info_of(server);
    CHECK(joined.endpoint == server.endpoint && joined.peer);
    CHECK(!strcmp(info.address, address) && info.peers == 1 && info.locked && !info.device_pool_bytes);
    FAILS(TIMED_OUT, spl_accept_blocking(server.lane, server.endpoint, 0, &server.peer));

    side extra = open_side(NULL);
    FAILS(FULL, spl_connect_blocking(extra.lane, extra.endpoint, address, &patient, &extra.peer));
    spl_event refused = next_of_kind(server.lane, SPL_EVENT_PEER_REFUSED);
    CHECK(refused.endpoint == server.endpoint && refused.status == SPL_ERROR_FULL);
    spl_lane_free(extra.lane);

    OK(spl_disconnect(client.lane, client.peer));
    CHECK(next_of_kind(client.lane, SPL_EVENT_PEER_LEFT).status == SPL_ERROR_CLOSED);
    spl_event left = next_of_kind(server.lane, SPL_EVENT_PEER_LEFT);
    CHECK(left.peer == joined.peer && left.status == SPL_ERROR_PEER_GONE);
    close_pair((pair){client, server});
}

static void another_event_loop_sleeps_on_the_descriptor(uint32_t driven_by) {
    pair lanes = open_pair(driven_by, CPU);
    spl_lane *lane = lanes.near.lane;
    struct pollfd watched = {.events = POLLIN};
    spl_event event = blank_event();
    char received = 0;
    bool is_sent = false, may_sleep;
    OK(spl_lane_get_fd(lane, &watched.fd));
    OK(spl_recv(lane, 1, lanes.near.peer, &received, 1, CPU, NULL, NULL));
    while (OK(spl_poll(lane, &event)), event.kind == SPL_EVENT_NONE) {
        OK(spl_prepare_to_sleep(lane, &may_sleep));
        if (!may_sleep) continue;
        if (!is_sent) OK(spl_send(lanes.far.lane, 2, lanes.far.peer, "x", 1, CPU, NULL, NULL, NULL));
        is_sent = true;
        CHECK(poll(&watched, 1, (int)(PATIENCE_NS / 1000000)) == 1);
    }
    CHECK(event.kind == SPL_EVENT_COMPLETED && event.token == 1 && received == 'x');
    close_pair(lanes);
}

static void inherited_handles_give_errors(void) {
    pair lanes = open_pair(SPL_DRIVEN_BY_CALLER, CPU);
    spl_engine *engine;
    spl_buffer *buffer;
    spl_event reserved = blank_event();
    OK(spl_engine_new(&engine));
    OK(spl_buffer_new_shareable(1, CPU, &buffer));
    OK(spl_reserve_blocking(lanes.near.lane, lanes.near.endpoint, 1, CPU, &patient, &reserved));
    pid_t child = fork();
    if (child == 0) {
        spl_buffer_info info = {.size = sizeof info};
        spl_lane_stats stats = {.size = sizeof stats};
        spl_lane *lane;
        int fd;
        FAILS(FORKED, spl_lane_new(engine, NULL, &lane));
        FAILS(FORKED, spl_buffer_get_info(buffer, &info));
        FAILS(FORKED, spl_lane_get_fd(lanes.near.lane, &fd));
        FAILS(FORKED, spl_lane_get_stats(lanes.far.lane, &stats));
        FAILS(FORKED, spl_reservation_free(lanes.near.lane, reserved.reservation));
        FAILS(FORKED, spl_send(lanes.near.lane, 0, lanes.near.peer, "c", 1, CPU, NULL, NULL, NULL));
        spl_buffer_free(buffer);
        spl_engine_free(engine);
        close_pair(lanes);
        close_pair(open_pair(SPL_DRIVEN_BY_CALLER, CPU));
        // Exiting would have valgrind count what the parent's threads own as leaked.
        execlp("true", "true", (char *)NULL);
        _exit(1);
    }
    int status;
    CHECK(child > 0 && waitpid(child, &status, 0) == child && status == 0);
    char received = 0;
    OK(spl_send(lanes.far.lane, 0, lanes.far.peer, "p", 1, CPU, NULL, NULL, NULL));
    OK(spl_recv_blocking(lanes.near.lane, lanes.near.peer, &received, 1, CPU, &patient, NULL));
    CHECK(received == 'p');
    spl_buffer_free(buffer);
    spl_engine_free(engine);
    close_pair(lanes);
}

static void metrics_are_text_that_may_be_cut(void) {
    static char text[1 << 22];
    size_t len = 0, cut_len = 0;
    spl_lane_config config = {.size = sizeof config, .driven_by = SPL_DRIVEN_BY_WORKER_UNPINNED};
    side own = open_side(&config);
    OK(spl_skip(own.lane, 1, own.endpoint, NULL, NULL));
    OK(spl_close(own.lane, own.endpoint));
    COMPLETES(own.lane, 1, SPL_ERROR_CLOSED);
    OK(spl_lane_metrics(own.lane, text, sizeof text, &len));
    CHECK(len == strlen(text) && strstr(text, "kind=\"Closed\"} 1\n"));
    OK(spl_lane_metrics(own.lane, text, 7, &cut_len));
    CHECK(cut_len >= len && strcmp(text, "# HELP") == 0);
    OK(spl_host_metrics(text, sizeof text, &len));
    CHECK(strstr(text, "spinlane_submitted_total{pid="));
    INVALID("len", spl_host_metrics(NULL, 0, NULL));
    spl_lane_free(own.lane);
}

static void one_call_takes_many_events_of_any_release(void) {
    side own = open_side(NULL);
    struct {
        spl_event known;
        uint64_t newer;
    } events[3] = {{.known.size = sizeof *events}};
    size_t count = 77;
    INVALID("`events`", spl_poll_all(own.lane, NULL, 1, &count));
    INVALID("`events`", spl_poll_all(own.lane, &events->known, SIZE_MAX, &count));
    for (uint64_t token = 0; token < 5; token++) OK(spl_skip(own.lane, token, own.endpoint, NULL, NULL));
    OK(spl_close(own.lane, own.endpoint));
    unsigned tokens = 0;
    const size_t counts[] = {3, 2, 0};
    for (size_t call = 0; call < 3; call++) {
        OK(spl_poll_all(own.lane, &events->known, 3, &count));
        CHECK(count == counts[call]);
        for (size_t index = 0; index < count; index++) {
            CHECK(events[index].known.size == sizeof *events && events[index].known.status == SPL_ERROR_CLOSED);
            tokens |= 1u << events[index].known.token;
        }
    }
    CHECK(tokens == 31);
    spl_lane_free(own.lane);
}

void test_lanes(void) {
    RUN(one_call_takes_many_events_of_any_release)();
    RUN(metrics_are_text_that_may_be_cut)();
    RUN(lane_settings)();
    RUN(idle_policies)();
    RUN(peers_come_and_go)();
    RUN(another_event_loop_sleeps_on_the_descriptor)(SPL_DRIVEN_BY_CALLER);
    RUN(another_event_loop_sleeps_on_the_descriptor)(SPL_DRIVEN_BY_WORKER);
    RUN(inherited_handles_give_errors)();
}
