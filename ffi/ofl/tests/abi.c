// libofl.so as a C program uses it: abi BACKEND IP.
#include <arpa/inet.h>
#include <ofl.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))
#define RUN(test) (printf("  %s\n", #test), fflush(stdout), test())
#define PATIENCE_NS INT64_C(60000000000)
#define MAX_REQ (16u << 20)
#define MAX_RESP 4096u

enum { REVERSE = 1, STATUS, BLOCK, OVERFLOW, DESCRIBE, PIECES, FAIL_AND_OVERFLOW };

static int backend;
static const char *ip;
static uint16_t port;
static ofl_server *server;
static sem_t has_entered, may_return;
static char err[256], landing[2 * MAX_RESP];
static unsigned long allocations;

// The sizes and offsets that deployed programs were compiled with.
#define AT(type, field, offset) _Static_assert(offsetof(type, field) == offset, #type "." #field)
_Static_assert(sizeof(ofl_hdr) == 64 && sizeof(ofl_wire_seg) == 16 && sizeof(ofl_seg) == 24, "sizes");
_Static_assert(sizeof(ofl_result) == 40 && sizeof(ofl_client_config) == 80 && sizeof(ofl_server_config) == 64, "sizes");
AT(ofl_hdr, status, 12);
AT(ofl_hdr, rhdr_addr, 40);
AT(ofl_hdr, t_server_ns, 56);
AT(ofl_client_config, local_ip, 24);
AT(ofl_client_config, max_inflight, 64);
AT(ofl_server_config, backends, 12);
AT(ofl_server_config, max_conns, 52);

// Replacing glibc's allocator counts the heap calls of libibverbs too.
void *__libc_malloc(size_t bytes);
void *__libc_calloc(size_t count, size_t bytes);
void *__libc_realloc(void *old, size_t bytes);
#define COUNTED(call) (__atomic_add_fetch(&allocations, 1, __ATOMIC_RELAXED), call)
void *malloc(size_t bytes) { return COUNTED(__libc_malloc(bytes)); }
void *calloc(size_t count, size_t bytes) { return COUNTED(__libc_calloc(count, bytes)); }
void *realloc(void *old, size_t bytes) { return COUNTED(__libc_realloc(old, bytes)); }

static void fail(int line, const char *what) {
    fprintf(stderr, "abi.c:%d: failed: %s\n    the last reason was: %s\n", line, what, err);
    _Exit(1);
}

static void *send_second_half(void *req) {
    CHECK(ofl_req_ready(req, 4, 4) == OFL_OK);
    return NULL;
}

static int32_t handle(void *user, ofl_req *req) {
    uint32_t len, capacity;
    const char *payload = ofl_req_payload(req, &len);
    char *reply = ofl_req_resp_buf(req, &capacity);
    uint64_t facts[] = {ofl_req_id(req), ofl_req_generation(req), ofl_req_conn_id(req), (uint64_t)ofl_req_backend(req)};
    pthread_t helper;
    CHECK(user == &server);
    switch (ofl_req_op(req)) {
    case REVERSE:
        for (uint32_t at = 0; at < len; at++) reply[at] = payload[len - 1 - at];
        return ofl_req_set_len(req, len), 0;
    case STATUS:
        return ofl_req_set_len(req, 3), (int32_t)ofl_req_generation(req);
    case BLOCK:
        sem_post(&has_entered), sem_wait(&may_return);
        return memset(reply, '!', capacity), ofl_req_set_len(req, capacity), 0;
    case OVERFLOW:
        return ofl_req_set_len(req, capacity + 1), 0;
    case FAIL_AND_OVERFLOW:
        return ofl_req_set_len(req, capacity + 1), -40;
    case DESCRIBE:
        return memcpy(reply, facts, sizeof facts), ofl_req_set_len(req, sizeof facts), 0;
    default:
        memcpy(reply, "in pieces", 9);
        CHECK(!pthread_create(&helper, NULL, send_second_half, req) && ofl_req_ready(req, 0, 2) == OFL_OK);
        CHECK(ofl_req_ready(req, capacity, 1) == OFL_EINVAL && ofl_req_ready(req, UINT32_MAX, 2) == OFL_EINVAL);
        return pthread_join(helper, NULL), ofl_req_set_len(req, 9), 0;
    }
}

static ofl_server_config server_config(void) {
    int backends = 1 << OFL_BACKEND_TCP | 1 << OFL_BACKEND_RDMA;
    return (ofl_server_config){ip, port, backends, NULL, 0, -1, "drafter", MAX_REQ, MAX_RESP, 0, 0, 100};
}

static ofl_client_config client_config(uint32_t inflight) {
    return (ofl_client_config){backend, ip, port, ip, NULL, 0, -1, "drafter", 1000, MAX_RESP, inflight, 60000};
}

static void start_server(void) {
    ofl_server_config config = server_config();
    CHECK((server = ofl_server_create(&config, handle, &server, err, sizeof err)) && !ofl_server_start(server));
}

// Its region 0 is `landing`, full of dots.
static ofl_client *connect_with(ofl_client_config config) {
    uint32_t region = 9;
    ofl_client *client = ofl_client_connect(&config, err, sizeof err);
    CHECK(client && !ofl_client_reg(client, memset(landing, '.', sizeof landing), sizeof landing, &region) && !region);
    return client;
}

static const ofl_seg whole = {0, 0, 0, MAX_RESP};

static int call(ofl_client *client, uint16_t op, const char *text, ofl_result *result) {
    return ofl_client_call(client, op, 0, text, (uint32_t)strlen(text), &whole, 1, result, PATIENCE_NS);
}

static void replies_fill_their_ranges(void) {
    ofl_client *client = connect_with(client_config(0));
    ofl_seg ranges[] = {{0, 0, 5, 2}, {0, 0, 0, 3}};
    ofl_result result;
    uint64_t facts[4], stats[4];
    CHECK(!ofl_client_call(client, REVERSE, 77, "abcd", 4, ranges, 2, &result, PATIENCE_NS));
    CHECK(!memcmp(landing, "ba...dc.", 8) && !result.status && result.resp_len == 4);
    CHECK(result.req_id == 1 && result.generation == 77 && result.elapsed_ns > 0 && result.server_ns > 0);
    CHECK(!ofl_client_call(client, OFL_OP_ECHO, 0, "xyz", 3, ranges, 1, &result, PATIENCE_NS) && result.resp_len == 2);
    CHECK(!ofl_client_call(client, OFL_OP_ECHO, 0, NULL, 0, NULL, 0, NULL, PATIENCE_NS));
    CHECK(!ofl_client_call(client, DESCRIBE, 8, NULL, 0, &whole, 1, NULL, PATIENCE_NS));
    memcpy(facts, landing, sizeof facts);
    CHECK(facts[0] == 4 && facts[1] == 8 && facts[2] == 1 && facts[3] == (uint64_t)backend);
    CHECK(!call(client, PIECES, "", &result) && result.resp_len == 9 && !memcmp(landing, "in pieces", 9));
    ofl_server_stats(server, stats);
    CHECK(stats[0] == 1 && stats[1] == 5 && stats[2] == 47 && stats[3] == 0);
    CHECK(strstr(ofl_client_describe(client), ip) && strstr(ofl_server_describe(server), "drafter"));
    ofl_client_close(client);
}

static void failures_that_keep_the_connection(void) {
    ofl_client *client = connect_with(client_config(0));
    ofl_seg many[17] = {{0}}, unknown = {1, 0, 0, 1}, outside = {0, 0, sizeof landing, 1}, wraps = {0, 0, 1, UINT64_MAX};
    ofl_seg large = {0, 0, 0, MAX_RESP + 1};
    ofl_result result;
    CHECK(ofl_client_call(client, STATUS, (uint64_t)-33, NULL, 0, &whole, 1, &result, PATIENCE_NS) == OFL_EREMOTE);
    CHECK(result.status == -33 && result.resp_len == 0 && strstr(ofl_client_error(client), "-33"));
    CHECK(!ofl_client_call(client, STATUS, 5, NULL, 0, &whole, 1, &result, PATIENCE_NS) && result.status == 5);
    CHECK(call(client, OVERFLOW, "", &result) == OFL_EREMOTE && result.status == OFL_ETOOBIG);
    CHECK(ofl_client_submit(client, 0, 0, landing, 1001, NULL, 0) == OFL_ETOOBIG);
    CHECK(ofl_client_submit(client, 0, 0, NULL, 0, &large, 1) == OFL_ETOOBIG);
    CHECK(ofl_client_submit(client, 0, 0, NULL, 0, many, 17) == OFL_EINVAL);
    CHECK(ofl_client_submit(client, 0, 0, NULL, 0, &unknown, 1) == OFL_EINVAL);
    CHECK(ofl_client_submit(client, 0, 0, NULL, 0, &outside, 1) == OFL_EINVAL);
    CHECK(ofl_client_submit(client, 0, 0, NULL, 0, &wraps, 1) == OFL_EINVAL);
    CHECK(ofl_client_submit(client, 0, 0, NULL, 1, NULL, 0) == OFL_EINVAL);
    CHECK(ofl_client_wait(client, 3, NULL, 0) == OFL_EINVAL && ofl_client_wait(client, -1, NULL, 0) == OFL_EINVAL);
    CHECK(!ofl_client_broken(client) && !call(client, REVERSE, "on", &result) && result.req_id == 4);
    ofl_client_close(client);
}

// The server grants 2 of the 4.
static void tickets_complete_in_order_and_keep_their_results(void) {
    ofl_client *client = connect_with(client_config(4));
    ofl_seg ranges[] = {{0, 0, 0, 3}, {0, 0, 3, 3}};
    ofl_result result;
    char text[] = "abc";
    CHECK(ofl_client_submit(client, REVERSE, 11, text, 3, &ranges[0], 1) == 1);
    text[0] = 'x';
    CHECK(ofl_client_submit(client, REVERSE, 12, text, 3, &ranges[1], 1) == 2);
    CHECK(ofl_client_submit(client, REVERSE, 13, text, 3, NULL, 0) == OFL_EBUSY);
    CHECK(!ofl_client_wait(client, 2, &result, PATIENCE_NS) && result.generation == 12 && !memcmp(landing, "cbacbx", 6));
    CHECK(ofl_client_submit(client, REVERSE, 13, text, 3, NULL, 0) == OFL_EBUSY);
    CHECK(!ofl_client_wait(client, 1, &result, 0) && result.generation == 11 && result.req_id == 1);
    CHECK(ofl_client_wait(client, 1, NULL, PATIENCE_NS) == OFL_EINVAL);
    for (int64_t ticket = 3; ticket < 9; ticket++) {
        char *area = memset(ofl_client_payload_buf(client, NULL), (int)ticket, 3);
        CHECK(ofl_client_submit(client, OFL_OP_ECHO, 0, area, 3, &ranges[ticket % 2], 1) == ticket);
        if (ticket > 3) CHECK(!ofl_client_wait(client, ticket - 1, NULL, PATIENCE_NS) && landing[(ticket - 1) % 2 * 3] == ticket - 1);
    }
    ofl_client_close(client);
}

// It is far more than a socket takes at once.
static void a_submitted_request_leaves_with_no_further_call(void) {
    ofl_client_config config = client_config(0);
    config.max_req_bytes = MAX_REQ;
    ofl_client *client = connect_with(config), *other = connect_with(client_config(0));
    CHECK(ofl_client_submit(client, BLOCK, 0, ofl_client_payload_buf(client, NULL), MAX_REQ, &whole, 1) == 1);
    sem_wait(&has_entered);
    CHECK(!call(other, REVERSE, "a blocked handler holds up no one else", NULL));
    sem_post(&may_return);
    CHECK(!ofl_client_wait(client, 1, NULL, PATIENCE_NS) && landing[MAX_RESP - 1] == '!');
    ofl_client_close(client), ofl_client_close(other);
}

static void a_time_out_breaks_the_connection_until_a_reconnect(void) {
    ofl_client *client = connect_with(client_config(2));
    ofl_seg late = {0, 0, MAX_RESP, 100};
    ofl_result result;
    CHECK(ofl_client_submit(client, BLOCK, 0, NULL, 0, &late, 1) == 1 && ofl_client_submit(client, 0, 0, "a", 1, &late, 1) == 2);
    sem_wait(&has_entered);
    CHECK(ofl_client_wait(client, 1, NULL, 1000000) == OFL_ETIMEDOUT && ofl_client_broken(client));
    sem_post(&may_return);
    CHECK(ofl_client_wait(client, 2, NULL, PATIENCE_NS) == OFL_EBROKEN && call(client, REVERSE, "", NULL) == OFL_EBROKEN);
    CHECK(ofl_client_wait(client, 1, NULL, 0) == OFL_EINVAL && *ofl_client_error(client));
    CHECK(!ofl_client_payload_buf(client, NULL) && !ofl_client_reconnect(client, err, sizeof err));
    CHECK(!*ofl_client_error(client));
    CHECK(ofl_client_wait(client, 2, NULL, 0) == OFL_EINVAL);
    CHECK(!call(client, REVERSE, "ab", &result) && result.req_id == 3 && landing[0] == 'b' && landing[MAX_RESP] == '.');
    CHECK(ofl_client_call(client, 0, 0, NULL, 0, NULL, 0, NULL, 0) == OFL_ETIMEDOUT && ofl_client_broken(client));
    ofl_client_close(client);
}

static void a_restart_keeps_the_payload_area(void) {
    ofl_client *client = connect_with(client_config(1));
    uint32_t capacity;
    char *area = strcpy(ofl_client_payload_buf(client, &capacity), "in place");
    CHECK(capacity == 1000 && !call(client, REVERSE, area, NULL) && !memcmp(landing, "ecalp ni", 8));
    ofl_server_destroy(server);
    CHECK(call(client, REVERSE, "", NULL) == OFL_EBROKEN && ofl_client_reconnect(client, err, 8) == OFL_ESYS);
    CHECK(!strcmp(err, "nothing") && ofl_client_broken(client));
    start_server();
    CHECK(!ofl_client_reconnect(client, NULL, 0) && ofl_client_payload_buf(client, NULL) == area);
    CHECK(!call(client, OFL_OP_ECHO, area, NULL) && !memcmp(landing, "in place", 8));
    ofl_client_close(client);
}

static void a_stopped_server_starts_again_and_goes_on_counting(void) {
    ofl_client *client = connect_with(client_config(0));
    uint64_t before[4], after[4], facts[4];
    for (int round = 0; round < 2; round++) {
        ofl_server_stop(server), ofl_server_stats(server, before);
        CHECK(call(client, REVERSE, "", NULL) == OFL_EBROKEN && ofl_client_reconnect(client, NULL, 0) == OFL_ESYS);
        CHECK(!ofl_server_start(server) && !ofl_client_reconnect(client, err, sizeof err) && !call(client, DESCRIBE, "", NULL));
        memcpy(facts, landing, sizeof facts), ofl_server_stats(server, after);
        CHECK(before[0] > 0 && after[0] == before[0] + 1 && after[1] == before[1] + 1 && facts[2] == after[0]);
    }
    ofl_client_close(client);
}

static void only_over_rdma_does_a_failure_outrank_an_overflow(void) {
    ofl_client *client = connect_with(client_config(0));
    ofl_result result;
    CHECK(call(client, FAIL_AND_OVERFLOW, "", &result) == OFL_EREMOTE);
    CHECK(result.status == (backend == OFL_BACKEND_RDMA ? -40 : OFL_ETOOBIG));
    ofl_client_close(client);
}

#define NO_CLIENT(change, words) \
    (client = client_config(0), client.change, CHECK(!ofl_client_connect(&client, err, sizeof err) && strstr(err, words)))
#define NO_SERVER(change, words) \
    (other = server_config(), other.change, CHECK(!ofl_server_create(&other, NULL, NULL, err, sizeof err) && strstr(err, words)))

static void bad_configs_name_their_cause(void) {
    ofl_client_config client;
    ofl_server_config other;
    NO_CLIENT(service = "rows", "this is the service");
    NO_CLIENT(max_resp_bytes++, "limit is 4096");
    NO_CLIENT(max_req_bytes = MAX_REQ + 1, "limits");
    NO_CLIENT(max_inflight = 65, "from 1 to 64");
    NO_CLIENT(local_ip = NULL, "local_ip");
    NO_CLIENT(backend = 3, "backend");
    NO_SERVER(bind_ip = "0.0.0.0", "not 0.0.0.0");
    NO_SERVER(port = 0, "a port");
    NO_SERVER(backends = 0, "backends");
    NO_SERVER(max_conns = 1, "already");
    CHECK(!ofl_client_connect(NULL, NULL, 0) && ofl_server_start(server) == OFL_EINVAL && ofl_client_broken(NULL));
    CHECK(call(NULL, 0, "", NULL) == OFL_EINVAL);
    ofl_client_close(NULL), ofl_server_destroy(NULL);
}

// Threads of earlier connections may still be ending, so one quiet stretch is enough.
static void no_call_allocates(void) {
    ofl_client *client = connect_with(client_config(0));
    unsigned long counted = __atomic_exchange_n(&allocations, 0, __ATOMIC_RELAXED);
    CHECK(counted > 0);
    for (int stretch = 0; stretch < 5 && counted > 0; stretch++) {
        for (int round = 0; round < 30; round++) {
            CHECK(!call(client, REVERSE, "steady", NULL) && call(client, OVERFLOW, "", NULL) == OFL_EREMOTE);
        }
        counted = __atomic_exchange_n(&allocations, 0, __ATOMIC_RELAXED);
    }
    CHECK(counted == 0);
    ofl_client_close(client);
}

// ofl has no port 0. The socket keeps the port from others, and a listener may share it.
static void reserve_port(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = inet_addr(ip)};
    socklen_t len = sizeof address;
    int fd = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    CHECK(!setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) && !bind(fd, (void *)&address, len));
    CHECK(!getsockname(fd, (void *)&address, &len));
    port = ntohs(address.sin_port);
}

int main(int count, char **arguments) {
    CHECK(count == 3 && !sem_init(&has_entered, 0, 0) && !sem_init(&may_return, 0, 0));
    backend = strcmp(arguments[1], "rdma") ? OFL_BACKEND_TCP : OFL_BACKEND_RDMA, ip = arguments[2];
    alarm(120);
    reserve_port();
    start_server();
    RUN(replies_fill_their_ranges);
    RUN(failures_that_keep_the_connection);
    RUN(tickets_complete_in_order_and_keep_their_results);
    RUN(a_submitted_request_leaves_with_no_further_call);
    RUN(a_time_out_breaks_the_connection_until_a_reconnect);
    RUN(a_restart_keeps_the_payload_area);
    RUN(a_stopped_server_starts_again_and_goes_on_counting);
    RUN(only_over_rdma_does_a_failure_outrank_an_overflow);
    RUN(bad_configs_name_their_cause);
    RUN(no_call_allocates);
    ofl_server_stop(server), ofl_server_destroy(server);
    return 0;
}
