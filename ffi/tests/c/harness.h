// What the C tests share: checks, a pair of connected lanes, and the spinlane command.
#ifndef HARNESS_H
#define HARNESS_H

#include <signal.h>
#include <spinlane.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// Far longer than anything takes, even under valgrind.
#define PATIENCE_NS UINT64_C(60000000000)
#define POOL_BYTES ((size_t)1 << 20)
#define CPU SPL_DEVICE_CPU

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define FAILS(status, call) check_status(__FILE__, __LINE__, #call, SPL_ERROR_##status, call)
#define OK(call) check_status(__FILE__, __LINE__, #call, SPL_OK, call)
// The call is refused, and the error's text has `word` in it.
#define INVALID(word, call) (FAILS(INVALID_ARGUMENT, call), CHECK(strstr(spl_last_error(), word)))
// The lane's next event, but for news of peers, is this token's completion.
#define COMPLETES(lane, token, status) check_completion(__FILE__, __LINE__, lane, token, status)
#define RUN(test) (printf("  %s\n", #test), fflush(stdout), test)

typedef struct {
    spl_lane *lane;
    spl_endpoint endpoint;
    spl_peer peer;
} side;

// One thread uses both sides, so a worker drives `far`.
typedef struct {
    side near, far;
} pair;

extern const spl_options patient;

void fail(const char *file, int line, const char *what);
void check_status(const char *file, int line, const char *what, spl_status expected, spl_status got);
spl_event check_completion(const char *file, int line, spl_lane *lane, uint64_t token, spl_status status);

spl_event blank_event(void);
spl_event next_of_kind(spl_lane *lane, uint32_t kind);
spl_endpoint_info info_of(side owner);
// Waits for the endpoint's credit to come to this level. No completion may be due.
void await_credit(side owner, size_t credit_bytes);

side open_side(const spl_lane_config *config);
pair open_pair(uint32_t near_driven_by, spl_device device);
void close_pair(pair lanes);

// SPINLANE_BIN names the command. It ends with this process, so a failed test leaves no daemon behind.
pid_t start_command(const char *service, const char *verb, const char *argument, const char *socket_path);
void await_success(pid_t child);

void fill(void *bytes, size_t len, unsigned seed);
bool is_filled(const void *bytes, size_t len, unsigned seed);

void test_arguments(void);
void test_lanes(void);
void test_causes(void);
void test_channel(uint32_t driven_by);
void test_tickets(uint32_t driven_by);
void test_in_place(uint32_t driven_by);
void test_store(spl_device device);
void test_cache(spl_device device);
void test_blocks(uint32_t driven_by);
void test_lease(uint32_t driven_by);
void test_blocks_on_gpu(spl_lane *lane);
void test_rpc(uint32_t driven_by);

#endif
