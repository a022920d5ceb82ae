// Warnings, and the causes of failed completions.
#include <pthread.h>
#include <sys/wait.h>

#include "harness.h"

typedef struct {
    pthread_mutex_t gate;
    unsigned count;
    char last[256];
} journal;

static void note(void *user, const char *line) {
    journal *kept = user;
    CHECK(!pthread_mutex_lock(&kept->gate));
    kept->count++;
    snprintf(kept->last, sizeof kept->last, "%s", line);
    CHECK(!pthread_mutex_unlock(&kept->gate));
}

static void never_called(void *user, spl_rpc_request *request) {
    CHECK(user && !request);
}

// Has clients ask a server for a service that it lacks, which it warns of. Returns why the last one failed.
static const char *provoke_warnings(unsigned count) {
    static char cause[1024];
    const char *url = "o1tcp://127.0.0.1:0";
    spl_rpc_server_config config = {.size = sizeof config, .urls = &url, .url_count = 1, .service = "rows"};
    spl_rpc_client_config asking = {.size = sizeof asking, .service = "columns"};
    side own = open_side(NULL);
    spl_engine *engine;
    spl_rpc_server *server;
    spl_rpc_client client;
    config.flags = SPL_RPC_SERVER_THREAD_PER_CONNECTION;
    OK(spl_engine_new(&engine));
    OK(spl_rpc_server_new(engine, &config, &server));
    OK(spl_rpc_server_start(server, never_called, NULL));
    OK(spl_rpc_server_get_url(server, 0, &asking.url));
    OK(spl_rpc_open(own.lane, &asking, &client));
    while (count--) {
        OK(spl_rpc_connect(own.lane, 1, client, &patient, NULL));
        COMPLETES(own.lane, 1, SPL_ERROR_REJECTED);
    }
    FAILS(REJECTED, spl_lane_last_failure(own.lane));
    snprintf(cause, sizeof cause, "%s", spl_last_error());
    spl_rpc_server_free(server);
    spl_engine_free(engine);
    spl_lane_free(own.lane);
    return cause;
}

static void a_stuck_callback_holds_no_server_up_and_misses_nothing(void) {
    journal kept = {.gate = PTHREAD_MUTEX_INITIALIZER};
    OK(spl_set_log_callback(note, &kept));
    CHECK(!pthread_mutex_lock(&kept.gate));
    provoke_warnings(3);
    CHECK(!pthread_mutex_unlock(&kept.gate));
    OK(spl_set_log_callback(NULL, NULL));
    CHECK(kept.count == 3 && strstr(kept.last, "an rpc client was turned away: ") && strstr(kept.last, "rows"));
    provoke_warnings(1);
    OK(spl_set_log_callback(NULL, NULL));
    CHECK(kept.count == 3);
}

static void a_forked_child_gets_its_own_warnings(void) {
    journal kept = {.gate = PTHREAD_MUTEX_INITIALIZER};
    int status;
    OK(spl_set_log_callback(note, &kept));
    pid_t child = fork();
    if (child == 0) {
        provoke_warnings(1);
        OK(spl_set_log_callback(NULL, NULL));
        CHECK(kept.count == 1);
        // Exiting would have valgrind count what the parent's threads own as leaked.
        execlp("true", "true", (char *)NULL);
        _exit(1);
    }
    CHECK(child > 0 && waitpid(child, &status, 0) == child && status == 0);
    OK(spl_set_log_callback(NULL, NULL));
    CHECK(kept.count == 0);
}

static void a_failed_completion_keeps_its_cause(uint32_t driven_by) {
    const spl_options hasty = {.size = sizeof hasty, .timeout_ns = 1000000};
    pair lanes = open_pair(driven_by, CPU);
    spl_lane *lane = lanes.near.lane;
    char room[10];
    OK(spl_lane_last_failure(lane));
    INVALID("`lane`", spl_lane_last_failure(NULL));

    OK(spl_recv(lane, 1, lanes.near.peer, room, sizeof room, CPU, &hasty, NULL));
    COMPLETES(lane, 1, SPL_ERROR_TIMED_OUT);
    // Taking the event was a success, which leaves the thread's last error alone.
    CHECK(strstr(spl_last_error(), "`lane`"));
    OK(spl_send(lanes.far.lane, 2, lanes.far.peer, "x", 1, CPU, NULL, NULL, NULL));
    OK(spl_recv(lane, 3, lanes.near.peer, room, sizeof room, CPU, &patient, NULL));
    COMPLETES(lane, 3, SPL_OK);
    FAILS(TIMED_OUT, spl_lane_last_failure(lane));
    CHECK(strstr(spl_last_error(), "time-out"));
    close_pair(lanes);
}

static void a_refused_connect_says_what_the_server_said(void) {
    CHECK(strstr(provoke_warnings(1), "this is the service \"rows\""));
}

void test_causes(void) {
    RUN(a_stuck_callback_holds_no_server_up_and_misses_nothing)();
    RUN(a_forked_child_gets_its_own_warnings)();
    RUN(a_failed_completion_keeps_its_cause)(SPL_DRIVEN_BY_CALLER);
    RUN(a_failed_completion_keeps_its_cause)(SPL_DRIVEN_BY_WORKER);
    RUN(a_refused_connect_says_what_the_server_said)();
}
