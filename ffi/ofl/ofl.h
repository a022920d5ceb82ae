// ofl, version 1: requests and replies over TCP and RDMA, with replies written straight into the
// caller's memory. This libofl.so is built on spinlane, and talks to any other peer of version 1.
// SPDX-License-Identifier: Apache-2.0
//
// A function that takes `err` and `errlen` writes the reason for a failure there; `err` may be NULL.
// In a config, [x] is what 0 or NULL stands for.
#ifndef OFL_H
#define OFL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define OFL_OK 0
#define OFL_EINVAL (-1)    // An argument is not valid.
#define OFL_ESYS (-2)      // A system call failed.
#define OFL_ETIMEDOUT (-3) // The time-out passed, and the connection has been broken.
#define OFL_EBROKEN (-4)   // The connection is broken; reconnect.
#define OFL_EPROTO (-5)    // The peer broke the protocol.
#define OFL_ETOOBIG (-6)   // A payload or a reply is over its limit.
#define OFL_ENOMEM (-7)    // Out of memory.
#define OFL_ERDMA (-8)     // A verbs call or an RDMA transfer failed.
#define OFL_EREMOTE (-9)   // The handler's status is negative. The connection stays up.
#define OFL_EBUSY (-10)    // The next slot's ticket has not been waited for.
#define OFL_EREJECT (-11)  // The server refused the connection.

#define OFL_BACKEND_TCP 1
#define OFL_BACKEND_RDMA 2

// Every server answers this op itself, with the payload cut to the reply's capacity.
#define OFL_OP_ECHO 0
#define OFL_MAX_SEGS 16

// ---- The wire. Integers are little-endian, and unused fields are zero.

#define OFL_MAGIC 0x314c464fu // "OFL1"
#define OFL_VERSION 1
#define OFL_K_HELLO 1
#define OFL_K_HELLO_ACK 2
#define OFL_K_REQ 3
#define OFL_K_RESP 4

typedef struct ofl_hdr {
    uint32_t magic;
    uint16_t version;
    uint16_t kind;
    uint16_t op;
    uint16_t nseg; // In an RDMA request, how many ofl_wire_seg follow.
    int32_t status;
    uint64_t req_id;
    uint64_t generation;
    uint32_t payload_len;
    uint32_t resp_max;  // In a request, the total length of the reply's ranges.
    uint64_t rhdr_addr; // In an RDMA request, where the response's header goes.
    uint32_t rhdr_rkey;
    uint32_t reserved;
    uint64_t t_server_ns;
} ofl_hdr;

typedef struct ofl_wire_seg {
    uint64_t addr;
    uint32_t rkey;
    uint32_t len;
} ofl_wire_seg;

// ---- The client. One thread at a time uses it.

typedef struct ofl_client ofl_client;

typedef struct ofl_client_config {
    int backend;
    const char *server_ip;
    uint16_t server_port;
    const char *local_ip;    // Required. It also selects the RDMA device and GID.
    const char *rdma_device; // [any]
    int rdma_port;           // [1]
    int gid_index;           // -1 finds it.
    const char *service;     // Up to 63 bytes.
    uint32_t max_req_bytes;  // Each at most 1 GiB.
    uint32_t max_resp_bytes;
    uint32_t max_inflight;      // [1], at most 64.
    int64_t connect_timeout_ms; // [5000]
} ofl_client_config;

// A range of a registered region. A reply fills its ranges in order.
typedef struct ofl_seg {
    uint32_t region;
    uint32_t reserved;
    uint64_t offset;
    uint64_t len;
} ofl_seg;

typedef struct ofl_result {
    int32_t status; // The handler's.
    uint32_t resp_len;
    uint64_t req_id;
    uint64_t generation;
    int64_t elapsed_ns;
    int64_t server_ns;
} ofl_result;

// Returns NULL on failure.
ofl_client *ofl_client_connect(const ofl_client_config *config, char *err, size_t errlen);

// Lets replies land in this memory, which stays valid until the client is closed. The same address
// and length always give the same region.
int ofl_client_reg(ofl_client *client, void *addr, size_t len, uint32_t *region);

// The next request's payload area, or NULL while the connection is broken. Passing it as the payload
// skips the copy. With one call in flight it never moves.
void *ofl_client_payload_buf(ofl_client *client, uint32_t *capacity);

// Submits and waits. The timeout covers both, and expires at once if it is 0 or less. It breaks the
// connection before the call returns, as a protocol, system or verbs error does, so no late reply
// can land. `result` may be NULL, and is filled on OFL_EREMOTE too.
int ofl_client_call(ofl_client *client, uint16_t op, uint64_t generation, const void *payload, uint32_t len,
                    const ofl_seg *segs, uint32_t nseg, ofl_result *result, int64_t timeout_ns);

// Returns a ticket, which is the request's id, or a negative code. It never blocks, and the request
// goes out with no further call. The payload may be reused at once, unless it is the payload area:
// write to that only after waiting for the ticket that last had it.
int64_t ofl_client_submit(ofl_client *client, uint16_t op, uint64_t generation, const void *payload, uint32_t len,
                          const ofl_seg *segs, uint32_t nseg);

// Waits for a ticket, once: a second wait gives OFL_EINVAL, after a timeout too. Earlier tickets
// complete meanwhile, and keep their results.
int ofl_client_wait(ofl_client *client, int64_t ticket, ofl_result *result, int64_t timeout_ns);

int ofl_client_broken(const ofl_client *client);

// Makes a new connection. It keeps the regions and the payload area, and discards tickets.
int ofl_client_reconnect(ofl_client *client, char *err, size_t errlen);

// Why the last failed call failed, which is empty after a reconnect. Both texts last until the next
// call on the client.
const char *ofl_client_error(const ofl_client *client);
const char *ofl_client_describe(const ofl_client *client);

void ofl_client_close(ofl_client *client);

// ---- The server. Each connection has a thread, so a handler that blocks holds up no other.

typedef struct ofl_server ofl_server;
typedef struct ofl_req ofl_req;

// Returns the status. A negative one is a failure, and has no reply. `req` lasts until it returns.
typedef int32_t (*ofl_handler_fn)(void *user, ofl_req *req);

typedef struct ofl_server_config {
    const char *bind_ip; // Required, and not 0.0.0.0.
    uint16_t port;       // Required.
    int backends;        // Required: the bits 1 << OFL_BACKEND_TCP and 1 << OFL_BACKEND_RDMA.
    const char *rdma_device;
    int rdma_port; // [1]
    int gid_index; // -1 finds it.
    const char *service;
    uint32_t max_req_bytes;
    uint32_t max_resp_bytes;
    uint32_t max_inflight; // [2], cut to 64.
    uint32_t max_conns;    // [8]
    // How long an idle connection's thread spins before it sleeps. [2,000,000] over RDMA and [200] over
    // TCP. Over TCP, ofl.py's default of 200,000 also stands for 200.
    int64_t spin_us;
} ofl_server_config;

// Returns a server that listens, or NULL. With no handler, it answers only echoes.
ofl_server *ofl_server_create(const ofl_server_config *config, ofl_handler_fn handler, void *user, char *err,
                              size_t errlen);

// Serves in the background. A server that was stopped listens again, and goes on counting. One that is
// running gives OFL_EINVAL.
int ofl_server_start(ofl_server *server);

// Stops listening, closes every connection, and waits for the handlers that are running.
void ofl_server_stop(ofl_server *server);
void ofl_server_destroy(ofl_server *server);

const char *ofl_server_describe(const ofl_server *server);

// Connections accepted, requests answered, bytes of replies, and errors. A refused handshake is no error.
void ofl_server_stats(const ofl_server *server, uint64_t out[4]);

uint16_t ofl_req_op(const ofl_req *req);
uint64_t ofl_req_id(const ofl_req *req);
uint64_t ofl_req_generation(const ofl_req *req);
uint64_t ofl_req_conn_id(const ofl_req *req);
int ofl_req_backend(const ofl_req *req);
const void *ofl_req_payload(const ofl_req *req, uint32_t *len);
void *ofl_req_resp_buf(ofl_req *req, uint32_t *capacity);

// These bytes of the reply may go out now. Any thread may say so, in any order. Over TCP it is only
// a hint. Past the capacity it gives OFL_EINVAL.
int ofl_req_ready(ofl_req *req, uint32_t offset, uint32_t len);

// The reply's length, which is 0 unless set. Over the capacity, the status becomes OFL_ETOOBIG, except
// that over RDMA a negative status stays.
void ofl_req_set_len(ofl_req *req, uint32_t len);

#ifdef __cplusplus
}
#endif

#endif
