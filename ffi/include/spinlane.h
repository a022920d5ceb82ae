// spinlane moves KV cache, model weights and tensors between the processes, GPUs and hosts of an LLM server.
// SPDX-License-Identifier: Apache-2.0
//
// An engine makes lanes, one for each thread. A lane opens endpoints, which connect to those of
// other processes and relay messages by channel (spl_send, spl_recv), by ticket (spl_put, spl_get)
// or in place (spl_reserve, spl_publish, spl_borrow, spl_release). It copies blocks of a KV cache
// within the process (spl_copy_blocks), and leases them to other processes (spl_offer, spl_pull).
//
// These conventions hold for every function.
//
// Errors      A function returns SPL_OK, or an SPL_ERROR_ number that spl_last_error explains.
//             Outputs are written only on success. Later releases may add numbers.
// Pointers    A pointer is valid or null. Null means the defaults for `config`, `options` and
//             `label`, and "not wanted" for `operation`. Elsewhere it is an error, unless the
//             function says otherwise or the length beside it is zero. Text is UTF-8. Only a
//             message's memory is used after the call has returned.
// Structs     Where the first field is `size`, in outputs too, set it to the struct's sizeof and
//             the rest to zero, which is every field's default:
//                 spl_options options = {.size = sizeof options, .timeout_ns = 1000000};
//             Such structs grow at the end. A shorter one keeps working, and a longer one works
//             while the fields that this library does not know are zero. Other structs never change.
// Operations  A function that takes a `token` never blocks. It is refused and changes nothing, or
//             it ends as exactly one SPL_EVENT_COMPLETED with that token. Leave its memory alone
//             until then or, if that event is `held`, until SPL_EVENT_RELEASED. A function named
//             _blocking waits for its own result, and leaves other events in the queue.
// Threads     One thread at a time uses a lane, which may move between threads. Any number may
//             use an engine or a buffer at once.
// Fork        In a forked child, inherited handles give SPL_ERROR_FORKED, and freeing them does
//             nothing. The child can make an engine of its own.
// Faults      No panic unwinds into C. After one, the handle gives SPL_ERROR_POISONED and can only
//             be freed; memory that was given to a lane stays in use until then.

#ifndef SPINLANE_H
#define SPINLANE_H

// Generated from ffi/src by cbindgen. To regenerate:
//     UPDATE_HEADER=1 cargo test -p spinlane-ffi --test header

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The ABI that this header describes. It rises when functions or fields are added; none is ever
// changed or removed.
#define SPL_ABI_VERSION 2

// A timeout that never passes.
#define SPL_FOREVER 18446744073709551615ull

// The lane advances only inside calls, and has the lowest latency.
#define SPL_DRIVEN_BY_CALLER 0

// A pinned thread drives the lane while the caller does other work. Workers take the cores of the
// CPU mask that the engine was made under, from the last down.
#define SPL_DRIVEN_BY_WORKER 1

// A thread that is pinned to the config's `core` drives the lane.
#define SPL_DRIVEN_BY_WORKER_ON_CORE 2

// A thread that is not pinned drives the lane. It suits processes that share a CPU mask.
#define SPL_DRIVEN_BY_WORKER_UNPINNED 3

// A waiting thread spins for the config's `spin_ns`, then sleeps until there is work.
#define SPL_IDLE_SPIN_THEN_PARK 0

// A waiting thread spins for ever: the lowest latency, for a core of its own.
#define SPL_IDLE_SPIN 1

// There was no event.
#define SPL_EVENT_NONE 0

// An operation has ended. Every accepted operation gives exactly one.
#define SPL_EVENT_COMPLETED 1

// Nothing touches the memory of the `held` operation `token` any more.
#define SPL_EVENT_RELEASED 2

// `peer` has connected to `endpoint`, or a get or an operation at an address has connected to it.
// `spl_connect` has its completion instead.
#define SPL_EVENT_PEER_JOINED 3

// The connection of `endpoint` to `peer` has ended, for the reason in `status`. Its operations have
// failed, and its credits are back.
#define SPL_EVENT_PEER_LEFT 4

// A process tried to connect to `endpoint` and was turned away, for the reason in `status`.
#define SPL_EVENT_PEER_REFUSED 5

// Lets every other block copy or pull overtake this one, as an offload should.
#define SPL_OPTION_BACKGROUND 1

// Has a connect try once, and fail with `SPL_ERROR_UNREACHABLE` if nothing listens. Since ABI 2.
#define SPL_OPTION_CONNECT_ONCE 2

// Opening fails if the pool cannot be locked in memory. Otherwise locking is best effort.
#define SPL_ENDPOINT_MUST_LOCK 1

// The endpoint has no pool in GPU memory, even on a lane with a GPU.
#define SPL_ENDPOINT_NO_DEVICE_POOL 2

// NIXL reads and writes GPU memory itself, even if the host has no GPUDirect RDMA.
#define SPL_NIXL_GPU_DIRECT 1

// GPU memory goes through pinned buffers, even if the host has GPUDirect RDMA.
#define SPL_NIXL_GPU_STAGED 2

// The most dimensions that a shape can have.
#define SPL_MAX_RANK 32

// No ticket is longer than this, in this release or a later one.
#define SPL_MAX_TICKET_BYTES 512

// Any layout, given by `regions`.
#define SPL_KV_REGIONS 0

// One allocation at `base`, ordered [block, layer, K/V, piece].
#define SPL_KV_CONTIGUOUS 1

// One allocation of MLA latents at `base`, ordered [block, layer, piece].
#define SPL_KV_CONTIGUOUS_MLA 2

// An allocation at each of `layer_bases`, ordered [block, K/V, piece].
#define SPL_KV_BLOCK_THEN_KV 3

// An allocation at each of `layer_bases`, ordered [K/V, block, piece].
#define SPL_KV_KV_THEN_BLOCK 4

// A tensor of MLA latents at each of `layer_bases`, ordered [block, piece].
#define SPL_KV_MLA 5

// Strided tensors, given by `views`. Since ABI 2.
#define SPL_KV_VIEWS 7

// Lets readers on this host copy offered blocks straight out of the cache, by `SPL_PATH_DIRECT`. Each
// of them can then reach all of the allocations that the cache lies in. Since ABI 2.
//
// The memory must be from `cudaMalloc`, from a `cuMemCreate` that allows descriptors, or a shareable
// buffer. Otherwise registering it fails with `SPL_ERROR_PATH_UNAVAILABLE`. It must stay allocated
// until the cache has been freed and its operations have ended.
#define SPL_LAYOUT_DIRECT 1

// No layer of the offer may be read until `spl_offer_layers` says so.
#define SPL_LEASE_BY_LAYER 1

// Retires the key when the offer ends. A later pull then fails at once with `SPL_ERROR_STALE`, rather
// than wait for the key's next offer, and a later offer fails with `SPL_ERROR_KEY_IN_USE`. Since ABI 2.
#define SPL_LEASE_ONCE 4

// `o1tcp://HOST:PORT`
#define SPL_RPC_BACKEND_TCP 1

// `o1rdma://HOST:PORT`
#define SPL_RPC_BACKEND_RDMA 2

// `o1shm://NAME` or `o1shm:///PATH`
#define SPL_RPC_BACKEND_SHARED_MEMORY 3

// The client has no room to stage replies, and so pins less memory. It refuses calls with GPU ranges,
// and over RDMA those with ranges that are not registered.
#define SPL_RPC_CLIENT_NO_STAGING 1

// The op that every server answers itself, with the request cut to the reply's capacity.
#define SPL_RPC_OP_ECHO 0

// A part's `len` bytes are already where they belong in `spl_rpc_payload`, and its `data` is ignored.
#define SPL_RPC_SPAN_IN_PLACE 1

// If the timeout passes, the connection stays. The call completes as `held`, and is released when its
// reply has come and been dropped. Over RDMA that reply may still land in registered ranges, unless the
// call was a blocking one.
#define SPL_RPC_ABANDON_WHEN_LATE 1

// Each connection has a thread that is not pinned, so that its handler may block.
#define SPL_RPC_SERVER_THREAD_PER_CONNECTION 1

// The length of an entry's key. Since ABI 2, as is all of the cache's client.
#define SPL_CACHE_KEY_BYTES 32

// An allocation in host or GPU memory. It belongs to no lane.
typedef struct spl_buffer spl_buffer;

// A client of the host's KV cache (`spinlane cache serve`). Any number of threads and lanes may use it.
typedef struct spl_cache_client spl_cache_client;

// Makes lanes, and runs the control thread that does their slow work.
typedef struct spl_engine spl_engine;

// A registered KV cache. Any number of threads may use it, on any lane that has the same device.
typedef struct spl_kv_cache spl_kv_cache;

// One thread's share of the engine: endpoints, a fixed table of operations, and one queue of events.
typedef struct spl_lane spl_lane;

// A mapped allocation: writable for the writer, and read-only for a reader. Its addresses are kept
// until it is freed. Its memory outlives the client, and the daemon too.
typedef struct spl_mapping spl_mapping;

// A request that awaits its answer. One thread at a time uses it.
typedef struct spl_rpc_request spl_rpc_request;

// Answers requests on threads of its own. Any number of threads may use it at once.
typedef struct spl_rpc_server spl_rpc_server;

// A pool of GPU memory whose allocations take effect in the order of a stream, so that none waits for
// the GPU. Any number of threads may use it.
typedef struct spl_scratch spl_scratch;

// A connection to the daemon of a weight store (`spinlane store serve`). One thread at a time uses it.
typedef struct spl_store spl_store;

// A model's tensors, mapped. Like a mapping, it outlives its client, and any number of threads may use it.
typedef struct spl_weights spl_weights;

// `SPL_OK` or an `SPL_ERROR_` number. The numbers never change.
typedef int32_t spl_status;

// Takes one warning: a line of UTF-8 with no control characters, which lasts until the call returns.
typedef void (*spl_log_callback)(void *user, const char *line);

// Where memory lies: `SPL_DEVICE_CPU`, or `SPL_DEVICE_CUDA + N`.
typedef uint32_t spl_device;

// How to make a lane.
typedef struct spl_lane_config {
    // `sizeof(spl_lane_config)`.
    size_t size;
    // An `SPL_DRIVEN_BY_` constant.
    uint32_t driven_by;
    // For `SPL_DRIVEN_BY_WORKER_ON_CORE`.
    uint32_t core;
    // The GPU whose memory and streams the lane works with, besides host memory.
    spl_device device;
    // An `SPL_IDLE_` constant.
    uint32_t idle;
    // For `SPL_IDLE_SPIN_THEN_PARK`: 200 microseconds unless set.
    uint64_t spin_ns;
    // How many operations, reservations and loans there may be at once: 2,048 unless set, and at
    // most 32,768.
    size_t max_operations;
    // How many block copies the pinned pool of descriptors serves at once: 32 unless set, and at most
    // 1,024. Further ones wait their turn.
    size_t copy_concurrency;
    // The pieces in one batch of a block copy: 4,096 unless set, and from 16 to 65,536. Larger copies
    // are split.
    size_t copy_batch_pieces;
    // How many threads share each large copy of blocks within host memory, the lane's own among them: 1
    // unless set, and at most 64. Since ABI 2.
    size_t copy_threads;
    // How many offers may be open at once, besides the `max_operations`: 4,096 unless set. The two together
    // are 32,768 at most. Since ABI 2.
    size_t max_offers;
} spl_lane_config;

// What a lane has done since it was made.
typedef struct spl_lane_stats {
    // `sizeof(spl_lane_stats)`.
    size_t size;
    // Operations started.
    uint64_t submitted;
    // Operations that completed well.
    uint64_t succeeded;
    // Operations that completed with an error.
    uint64_t failed;
    // The bytes of the messages that were sent or received whole.
    uint64_t bytes;
    // How often the thread that drives the lane has prepared to sleep.
    uint64_t parks;
} spl_lane_stats;

// Names an operation in flight, for `spl_cancel`.
typedef uint64_t spl_operation;

// How a message travels: an `SPL_PATH_` constant.
typedef uint32_t spl_path;

// A lane's listening address, with its pool and its peers. It is never zero, and never used again.
typedef uint64_t spl_endpoint;

// One connection of an endpoint. It is never zero, and a peer that connects again gets a new one.
typedef uint64_t spl_peer;

// A piece of an endpoint's pool, to fill and publish. It belongs to its lane and is never zero.
typedef uint64_t spl_reservation;

// A peer's message, mapped read-only where it lies. It belongs to its lane and is never zero.
//
// The sender's operation completes when the loan ends. The bytes stay as they are until then, unless
// either side closes the connection; a release that succeeds proves that they did.
typedef uint64_t spl_loan;

// An element type: DLPack's `DLDataTypeCode` times 256, plus the width in bits. Any type that DLPack
// has can be named so. Zero means none.
typedef uint32_t spl_dtype;

// An entry of a lane's queue, or the result of a blocking call. Fields that do not apply are zero.
typedef struct spl_event {
    // `sizeof(spl_event)`. It is kept, so the struct can be used again.
    size_t size;
    // An `SPL_EVENT_` constant. Ignore those that you do not know.
    uint32_t kind;
    // How the operation ended. Success means that all the sender's bytes are in place at the receiver.
    // `spl_lane_last_failure` gives the cause of a failure.
    spl_status status;
    // The number that the caller gave the operation.
    uint64_t token;
    // The message's length in bytes. With `SPL_ERROR_TOO_SMALL`, that is the room it needs.
    size_t len;
    // The tag of a channel's message.
    uint64_t tag;
    // How the message travelled, once that was decided.
    spl_path path;
    // Not zero if it failed while a peer or the GPU may still touch its memory. `SPL_EVENT_RELEASED`
    // follows.
    uint32_t held;
    // Whose peer has joined, left or been refused.
    spl_endpoint endpoint;
    // The other side, once known. For a connect, the new peer.
    spl_peer peer;
    // What a reserve got, or a reservation that has come back from being published.
    spl_reservation reservation;
    // What a borrow got.
    spl_loan loan;
    // The first byte of the reservation or the loan. A loan is read-only.
    void *data;
    // Where `data` lies. For a loan that is the sender's choice: a GPU tensor that came by a host
    // slot lies in host memory.
    spl_device device;
    // The element type that a received message came with.
    spl_dtype dtype;
    // How many extents it came with.
    uint32_t rank;
    // The status that an rpc server's handler answered with.
    int32_t reply_status;
    // Its extents, outermost first.
    uint64_t shape[SPL_MAX_RANK];
    // How long an rpc server had the request, by its own clock.
    uint64_t server_ns;
    // The time from the call until the lane completed it. Leases' operations, block copies, fences and
    // connects have one. Since ABI 2.
    uint64_t duration_ns;
} spl_event;

// A CUDA stream, made by `spl_stream_of`. All zeros means no stream, which is not the null stream.
typedef struct spl_stream {
    // A `CUstream` or `cudaStream_t`.
    void *handle;
    // 1 if there is a stream, even the null one.
    uint64_t is_set;
} spl_stream;

// A GPU that this process can see.
typedef struct spl_gpu_info {
    // `sizeof(spl_gpu_info)`.
    size_t size;
    // Its memory.
    uint64_t memory_bytes;
    // The same in every process.
    uint8_t uuid[16];
    // The product name.
    char name[256];
} spl_gpu_info;

// Where a buffer's bytes are.
typedef struct spl_buffer_info {
    // `sizeof(spl_buffer_info)`.
    size_t size;
    // The first byte: a device pointer for GPU memory.
    void *data;
    // The length in bytes.
    size_t len;
    // Where the bytes lie.
    spl_device device;
    // Zero.
    uint32_t reserved;
} spl_buffer_info;

// A setting of NIXL's backend, such as `{"UCX_NET_DEVICES", "eth0"}`.
typedef struct spl_nixl_parameter {
    // One of the backend's parameters or, for UCX, one of its variables.
    const char *name;
    // Its value.
    const char *value;
} spl_nixl_parameter;

// How an endpoint reaches other hosts.
typedef struct spl_nixl_config {
    // `sizeof(spl_nixl_config)`.
    size_t size;
    // The NIXL backend, which must support reads and notifications. Null means UCX.
    const char *backend;
    // Its settings.
    const struct spl_nixl_parameter *parameters;
    // How many of them there are.
    size_t parameter_count;
    // A secret that this endpoint and a listener, its own or a peer's, must both know before metadata
    // changes hands. It is never sent, and it encrypts nothing. Spaces and line ends around it are no
    // part of it. Null means `SPINLANE_TOKEN` if that is set, and an empty one means none.
    const void *token;
    // Its length in bytes.
    size_t token_len;
    // The `HOST` or `HOST:PORT` at which peers reach the listener, where that is not what it binds.
    const char *advertise;
    // How long a peer may be silent before it counts as gone: 5 s unless set, and at least 1 s.
    uint64_t peer_timeout_ns;
    // At most one of the `SPL_NIXL_GPU_` bits.
    uint64_t flags;
    // How many threads make the endpoint's large reads, beside the lane: none unless set, and at most 16.
    // They pay where the CPU moves the bytes, as over TCP. Since ABI 2.
    size_t threads;
} spl_nixl_config;

// How to open an endpoint.
typedef struct spl_endpoint_config {
    // `sizeof(spl_endpoint_config)`.
    size_t size;
    // `shm://NAME`, which processes in this network namespace reach, or `shm:///PATH`, a socket file
    // for containers that share a volume. At `nixl://HOST:PORT` peers use NIXL, and at
    // `auto://HOST:PORT` those on other hosts do. Null makes one up: enough to connect, put and get.
    const char *address;
    // The size of the host pool, which holds what this endpoint sends: 64 MiB unless set, from 4 KiB
    // to 512 GiB, rounded up to 4 KiB. A put must fit in it; a send need not.
    size_t pool_bytes;
    // The size of the pool in GPU memory: 256 MiB on a lane with a GPU unless set.
    size_t device_pool_bytes;
    // How much of each pool one peer may hold, so that a stuck peer leaves room for the others: 25
    // unless set. A peer that holds nothing may take one larger message.
    size_t peer_quota_percent;
    // How many peers may be connected at once: 1,024 unless set, and at most 16,384.
    size_t max_peers;
    // Any of the `SPL_ENDPOINT_` bits.
    uint64_t flags;
    // Other users whose processes it talks to, in either direction. They can read the whole pool.
    const uint32_t *allowed_users;
    // How many of them there are.
    size_t allowed_user_count;
    // Lets it reach other hosts, as one endpoint of a lane may. A network `address` implies the defaults.
    const struct spl_nixl_config *nixl;
} spl_endpoint_config;

// An endpoint's settings and levels.
typedef struct spl_endpoint_info {
    // `sizeof(spl_endpoint_info)`.
    size_t size;
    // The size of the host pool.
    size_t pool_bytes;
    // The size of the pool in GPU memory, or 0.
    size_t device_pool_bytes;
    // The bytes of both pools that are taken, each message rounded up to 256.
    size_t credit_bytes;
    // Those of them that belong to failed operations, and wait for a reader to let go.
    size_t quarantined_bytes;
    // How many peers are connected.
    size_t peers;
    // Not zero if the host pool is locked or pinned in memory.
    uint32_t locked;
    // Not zero if the host pool is in huge pages.
    uint32_t huge_pages;
    // Where it listens.
    char address[512];
    // Not zero if NIXL reads and writes GPU memory itself, rather than pinned staging buffers.
    uint32_t gpu_direct;
    // Zero.
    uint32_t reserved;
} spl_endpoint_info;

// How to run one operation.
typedef struct spl_options {
    // `sizeof(spl_options)`.
    size_t size;
    // Fails the operation with `SPL_ERROR_TIMED_OUT` if it has not completed in this time. Zero and
    // `SPL_FOREVER` mean never. With 1 it gets one chance.
    uint64_t timeout_ns;
    // Touches the memory only after the work that is on this stream now.
    struct spl_stream after;
    // Makes later work on this stream wait until the operation is done with its GPU memory.
    //
    // The whole copy is queued before the call returns. If it cannot be, because a send lacks credit
    // or a message has not wholly arrived, the call is refused with `SPL_ERROR_NOT_READY`. A blocking
    // call needs no such option: it returns when the copy has finished.
    struct spl_stream then;
    // Takes this path or fails with `SPL_ERROR_PATH_UNAVAILABLE`. A reader that fails so leaves the
    // message.
    spl_path path;
    // `SPL_OPTION_` constants.
    uint32_t flags;
    // The most SMs that the kernels of a block copy, an offer or a pull may use. Unless set, that is what
    // fills the link.
    size_t max_sms;
    // Fails a pull, a renewal or a release with `SPL_ERROR_TIMED_OUT` if its key has no offer within this
    // time. With 1, the offer must be there already. `timeout_ns` then counts from when it is found.
    // Since ABI 2, as the next is.
    uint64_t offer_timeout_ns;
    // Has `spl_release_lease` say how many releases the offer gets in all, from all its readers. One
    // peer may make several of them.
    size_t readers;
} spl_options;

// What travels with a channel's message.
typedef struct spl_label {
    // `sizeof(spl_label)`.
    size_t size;
    // A number for the receiver. It plays no part in matching.
    uint64_t tag;
    // The element type, if the message is a contiguous, row-major tensor. With the shape, it must
    // agree with the message's length.
    spl_dtype dtype;
    // How many extents there are: 0 for a scalar.
    uint32_t rank;
    // The extents, outermost first.
    const uint64_t *shape;
} spl_label;

// Whom a receive listens to. Given a `spl_peer`, it fails if that peer leaves. Given a
// `spl_endpoint`, it takes whichever of its peers has a message, in turns, and outlasts them.
typedef uint64_t spl_sender;

// Lets one reader, in any process on this host, get the message of one put. Carry its first `len`
// `bytes` by any means, and read them with `spl_ticket_from_bytes`.
typedef struct spl_ticket {
    // How many of the bytes count.
    size_t len;
    // The same bytes as in the other languages' APIs, then zeros.
    uint8_t bytes[SPL_MAX_TICKET_BYTES];
} spl_ticket;

// What a store's client may do. Its connection is the lock, so a client that dies holds none.
typedef uint32_t spl_lock;

// How to connect to a store.
typedef struct spl_store_config {
    // `sizeof(spl_store_config)`.
    size_t size;
    // The device that will use the mappings. Null means the daemon's, under whatever ordinal it has
    // here, or `cuda:0` if the daemon does not say.
    const spl_device *device;
} spl_store_config;

// A client's state.
typedef struct spl_store_info {
    // `sizeof(spl_store_info)`.
    size_t size;
    // The lock that it holds.
    spl_lock lock;
    // Where its mappings lie.
    spl_device device;
} spl_store_info;

// One allocation of a store.
typedef struct spl_allocation_info {
    // `sizeof(spl_allocation_info)`.
    size_t size;
    // The bytes that were asked for.
    size_t len;
    // The bytes that it has: `len`, rounded up to the device's granularity.
    size_t aligned_len;
    // Rises from 0 with each allocation, and starts again when the store is cleared.
    uint64_t layout_slot;
    // A UUID.
    char id[64];
    // The writer's name for a group of allocations.
    char tag[256];
} spl_allocation_info;

// What a key holds: a place in an allocation, and bytes that say what lies there.
typedef struct spl_store_entry {
    // `sizeof(spl_store_entry)`.
    size_t size;
    // The allocation, or null if there is no such key.
    const char *allocation_id;
    // The place, from the allocation's start.
    size_t offset;
    // Whatever the writer put.
    const void *value;
    // Its length in bytes.
    size_t len;
} spl_store_entry;

// A contiguous, row-major tensor of a model. Its pointers last until the weights are freed.
typedef struct spl_weight {
    // `sizeof(spl_weight)`.
    size_t size;
    // No other tensor has it.
    const char *name;
    // The first byte, aligned to 256: a device pointer for GPU memory.
    const void *data;
    // The length in bytes.
    size_t len;
    // Where the bytes lie.
    spl_device device;
    // The element type, or zero if this library does not know it or `rank` is above `SPL_MAX_RANK`.
    spl_dtype dtype;
    // The element type as safetensors names it, such as "BF16".
    const char *dtype_name;
    // How many extents there are: 0 for a scalar.
    uint32_t rank;
    // Zero.
    uint32_t reserved;
    // The extents, outermost first.
    const uint64_t *shape;
} spl_weight;

// One piece of every block, such as the keys of one layer: the piece of block `id` starts at
// `base + id * block_stride`.
typedef struct spl_kv_region {
    // The piece of block 0.
    void *base;
    // In bytes.
    size_t block_stride;
    // At most 2 GiB.
    size_t piece_bytes;
    // At most 2^28.
    size_t block_count;
    // The model's layer that it belongs to.
    uint32_t layer;
    // The group, from 0 to 255, whose block ids it shares. A hybrid model has one for each kind of
    // layer.
    uint32_t group;
} spl_kv_region;

// One tensor of a KV cache, as a framework describes it. Since ABI 2.
//
// Without `dims`, the first dimension is the block, and a block is dense in some order of the others.
// Only the second of four dimensions may lie outside it. Such a view exchanges whole blocks with one of
// the same dtype and order in memory, and one of 8-bit integers with any of its length.
typedef struct spl_kv_view {
    // Its first element.
    void *base;
    // The element type. Give `SPL_DTYPE_U8` for plain bytes.
    spl_dtype dtype;
    // How many dimensions it has.
    uint32_t rank;
    // The extent of each.
    const uint64_t *shape;
    // The stride of each, in elements: row-major unless set.
    const int64_t *strides;
    // Null, or a letter for each: B block, H head, N token, C content, and K for any other, such as K/V.
    // Two caches that both have them may differ in their heads, their order in memory and, for a pull,
    // their tokens in a block.
    const char *dims;
    // The number of its first head among those of all tensor-parallel ranks. It needs `dims`.
    size_t first_head;
    // The model's layer that it belongs to.
    uint32_t layer;
    // The group, from 0 to 255, whose block ids it shares.
    uint32_t group;
} spl_kv_view;

// Where the blocks of a KV cache lie.
//
// Two layouts can exchange blocks if they have the same fingerprint and, in the group and layers
// concerned, as many regions in each layer. Regions of one layer pair up in the order given. Views that
// have `dims` pair up by their heads instead.
typedef struct spl_kv_layout {
    // `sizeof(spl_kv_layout)`.
    size_t size;
    // An `SPL_KV_` constant, which says what other fields are read.
    uint32_t order;
    // Where all of it lies.
    spl_device device;
    // Hash into it whatever gives the bytes their meaning, such as the model, dtype and block size.
    uint64_t fingerprint;
    // For `SPL_KV_REGIONS`.
    const struct spl_kv_region *regions;
    // At most 65,536.
    size_t region_count;
    // For the contiguous orders.
    void *base;
    // For the other orders: one for each layer.
    void *const *layer_bases;
    // For every order but `SPL_KV_REGIONS` and `SPL_KV_VIEWS`, as the next two are.
    size_t layer_count;
    // How many blocks the cache has.
    size_t block_count;
    // The keys, or the values, of one block in one layer: tokens * heads * head size * dtype size.
    size_t piece_bytes;
    // For `SPL_KV_VIEWS`. Since ABI 2, as the next two are.
    const struct spl_kv_view *views;
    // Together they make at most 65,536 regions.
    size_t view_count;
    // `SPL_LAYOUT_` constants.
    uint64_t flags;
} spl_kv_layout;

// What kind of memory addresses lie in: an `SPL_MEMORY_` constant.
typedef uint32_t spl_memory_kind;

// The same rows of every piece: some heads of each token, for caches whose tensor-parallel sizes
// differ. All zeros means whole pieces.
//
// For pieces ordered [token, head, dim], a row is the wanted heads of one token and the pitch is all
// its heads. For [head, token, dim], they are one row.
typedef struct spl_slice {
    // How many rows of a piece are copied.
    size_t rows;
    // The length of each.
    size_t row_bytes;
    // Where the first row starts in a source piece.
    size_t source_offset;
    // How far each row is from the last there: `row_bytes` unless set.
    size_t source_pitch;
    // The same two for a destination piece.
    size_t destination_offset;
    // `row_bytes` unless set.
    size_t destination_pitch;
} spl_slice;

// Which blocks to copy where, and what of them.
typedef struct spl_blocks {
    // `sizeof(spl_blocks)`.
    size_t size;
    // For a pull, these are positions in the offer's list of blocks.
    const uint32_t *source_ids;
    // Where each source block goes. None may be given twice.
    const uint32_t *destination_ids;
    // The length of both arrays, at most 2^26.
    size_t count;
    // The group whose ids these are.
    uint32_t group;
    // The first layer to copy.
    uint32_t first_layer;
    // How many layers from there on: all unless set. The group must have one of them at least.
    size_t layer_count;
    // The part of each piece to copy.
    struct spl_slice slice;
} spl_blocks;

// The general form: any pieces of memory. No destination may overlap another piece.
typedef struct spl_pieces {
    // `sizeof(spl_pieces)`.
    size_t size;
    // Where each piece comes from.
    const void *const *sources;
    // Where it goes.
    void *const *destinations;
    // Its length in bytes.
    const size_t *lengths;
    // The length of the three arrays, at most 2^26.
    size_t count;
    // What all the sources lie in. This is not checked.
    spl_memory_kind source_kind;
    // What all the destinations lie in. This is not checked.
    spl_memory_kind destination_kind;
} spl_pieces;

// A scratch pool's levels.
typedef struct spl_scratch_info {
    // `sizeof(spl_scratch_info)`.
    size_t size;
    // The GPU memory that the pool holds.
    size_t reserved_bytes;
    // How much of it is allocated.
    size_t used_bytes;
} spl_scratch_info;

// What an offer lets its readers pull.
typedef struct spl_lease {
    // `sizeof(spl_lease)`.
    size_t size;
    // The cache that the blocks are in.
    const struct spl_kv_cache *cache;
    // The blocks of group 0, then those of group 1, and so on.
    const uint32_t *block_ids;
    // How many that is in all.
    size_t block_count;
    // How many of them each group has. Unless set, all are of group 0.
    const size_t *group_lengths;
    // The length of `group_lengths`, at most 256.
    size_t group_count;
    // How many peers must release it before it completes: 1 unless set.
    uint32_t readers;
    // `SPL_LEASE_` constants.
    uint32_t flags;
} spl_lease;

// How to make a client. The URL's `max_req` and `max_resp` override the limits that are set here.
typedef struct spl_rpc_client_config {
    // `sizeof(spl_rpc_client_config)`.
    size_t size;
    // The server. It is required.
    const char *url;
    // The server's name for its service, of up to 63 bytes. It is required.
    const char *service;
    // The longest request: 16 MiB unless set, and at most 1 GiB.
    size_t max_request_bytes;
    // The greatest total of a call's reply ranges: 64 KiB unless set, and at most 1 GiB.
    size_t max_reply_bytes;
    // How many calls there may be at once: 4 unless set, and at most 64.
    size_t max_inflight;
    // Any of the `SPL_RPC_CLIENT_` bits.
    uint64_t flags;
    // Other users that a shared-memory server may run as.
    const uint32_t *allowed_users;
    // How many of them there are.
    size_t allowed_user_count;
} spl_rpc_client_config;

// A lane's connection to one rpc server. It is never zero, and never used again.
typedef uint64_t spl_rpc_client;

// A client's settings and state. A worker's may be a moment old.
typedef struct spl_rpc_client_info {
    // `sizeof(spl_rpc_client_info)`.
    size_t size;
    // The longest request.
    size_t max_request_bytes;
    // The greatest total of a call's reply ranges.
    size_t max_reply_bytes;
    // How many calls there may be at once.
    size_t max_inflight;
    // How many of them the server takes at once. It is zero while there is no connection.
    size_t granted_inflight;
    // An `SPL_RPC_BACKEND_` constant.
    uint32_t backend;
    // Why the last connect failed or the connection ended. It is `SPL_OK` while there is one.
    spl_status last_status;
    // The same at more length.
    char last_error[512];
} spl_rpc_client_info;

// A part of a request, or a range of a reply.
typedef struct spl_rpc_span {
    // The first byte. A part is only read.
    void *data;
    // The length in bytes.
    size_t len;
    // Where the bytes lie.
    spl_device device;
    // Zero, or for a part `SPL_RPC_SPAN_IN_PLACE`.
    uint32_t flags;
} spl_rpc_span;

// What a call sends, and where its reply goes. The arrays may be reused once the function returns.
typedef struct spl_rpc_message {
    // `sizeof(spl_rpc_message)`.
    size_t size;
    // The application's number for what is asked, up to 65,535.
    uint32_t op;
    // Zero or `SPL_RPC_ABANDON_WHEN_LATE`.
    uint32_t flags;
    // A number that the server echoes. Any other echo breaks the connection.
    uint64_t generation;
    // The request is these, end to end.
    const struct spl_rpc_span *parts;
    // At most 16.
    size_t part_count;
    // The reply fills these in order.
    const struct spl_rpc_span *ranges;
    // At most 16.
    size_t range_count;
} spl_rpc_message;

// How to make a server. A URL's `max_req` and `max_resp` override the limits that are set here.
typedef struct spl_rpc_server_config {
    // `sizeof(spl_rpc_server_config)`.
    size_t size;
    // Where to listen. A port may be 0. `o1tcp` and `o1rdma` with one host and port share a socket.
    const char *const *urls;
    // At least 1.
    size_t url_count;
    // The name that clients must ask for, of up to 63 bytes. It is required.
    const char *service;
    // The longest request that a client may ask for: 16 MiB unless set, and at most 1 GiB.
    size_t max_request_bytes;
    // The same for a reply.
    size_t max_reply_bytes;
    // The most calls in flight that a connection is granted: 64 unless set lower.
    size_t max_inflight;
    // How many connections there may be at once: 256 unless set, and at most 65,536.
    size_t max_connections;
    // How many pinned workers there are: 1 unless set.
    size_t workers;
    // A core for each worker. With null they take cores as the workers of lanes do.
    const uint32_t *cores;
    // Any of the `SPL_RPC_SERVER_` bits.
    uint32_t flags;
    // An `SPL_IDLE_` constant.
    uint32_t idle;
    // For `SPL_IDLE_SPIN_THEN_PARK`: 200 microseconds unless set.
    uint64_t spin_ns;
    // Other users whose shared-memory clients are admitted.
    const uint32_t *allowed_users;
    // How many of them there are.
    size_t allowed_user_count;
} spl_rpc_server_config;

// Takes a request, which it or any other thread must pass to `spl_rpc_answer` once. Every worker calls
// it. It holds up all its worker's connections while it runs.
typedef void (*spl_rpc_handler)(void *user, struct spl_rpc_request *request);

// What a server has done since it was made.
typedef struct spl_rpc_server_stats {
    // `sizeof(spl_rpc_server_stats)`.
    size_t size;
    // Connections accepted.
    uint64_t connections;
    // Those that are open, or still have a request that awaits its answer.
    uint64_t open_connections;
    // Requests answered, echoes too.
    uint64_t requests;
    // The bytes of their replies.
    uint64_t reply_bytes;
    // Negative statuses, refused handshakes, and connections closed for a fault.
    uint64_t errors;
} spl_rpc_server_stats;

// What was asked, and where the reply goes.
typedef struct spl_rpc_request_info {
    // `sizeof(spl_rpc_request_info)`.
    size_t size;
    // The application's number for what is asked. It is never `SPL_RPC_OP_ECHO`.
    uint32_t op;
    // An `SPL_RPC_BACKEND_` constant.
    uint32_t backend;
    // The client's count of its requests.
    uint64_t id;
    // The caller's number, which the answer echoes.
    uint64_t generation;
    // Its connection's number in this server, from 1.
    uint64_t connection;
    // Its bytes, which the client cannot change any more.
    const void *payload;
    // Their length.
    size_t payload_len;
    // The room for the reply. It may hold earlier replies of the same connection.
    void *reply;
    // Its length.
    size_t reply_capacity;
} spl_rpc_request_info;

// How to make a client of the host's KV cache.
typedef struct spl_cache_client_config {
    // `sizeof(spl_cache_client_config)`.
    size_t size;
    // The device whose blocks it loads and stores. For a GPU it pins the daemon's memory, on a thread of
    // its own. With null it only looks up.
    const spl_device *device;
    // The users besides this process's own whose daemon it trusts.
    const uint32_t *allowed_users;
    // How many those are.
    size_t allowed_user_count;
} spl_cache_client_config;

// Which entries to load or store, and their blocks. The arrays may be reused once the call returns.
typedef struct spl_cache_entries {
    // `sizeof(spl_cache_entries)`.
    size_t size;
    // The namespace, of 1 to 255 bytes.
    const char *namespace_name;
    // A chain of keys, end to end, each of `SPL_CACHE_KEY_BYTES`.
    const uint8_t *keys;
    // The block of each key. A load may not have one twice.
    const uint32_t *ids;
    // How many keys and ids there are, at most 2^20.
    size_t count;
    // For a store: the key before the first one, or null at the start of a chain.
    const uint8_t *parent;
    // The group whose ids these are.
    uint32_t group;
    // For a load: the first layer to copy.
    uint32_t first_layer;
    // For a load: how many layers from there on, or all unless set.
    size_t layer_count;
} spl_cache_entries;

// Success.
#define SPL_OK 0

// An argument is not valid.
#define SPL_ERROR_INVALID_ARGUMENT 1

// A table is full.
#define SPL_ERROR_FULL 2

// The message is too large.
#define SPL_ERROR_TOO_LARGE 3

// The destination is too small.
#define SPL_ERROR_TOO_SMALL 4

// The timeout passed.
#define SPL_ERROR_TIMED_OUT 5

// The operation was cancelled.
#define SPL_ERROR_CANCELLED 6

// The peer has exited or disconnected.
#define SPL_ERROR_PEER_GONE 7

// The ticket or offer has expired, was used already, or is from an earlier run of its owner.
#define SPL_ERROR_STALE 8

// The reader declined the message.
#define SPL_ERROR_DECLINED 9

// The other side gave up partway through the message.
#define SPL_ERROR_ABORTED 10

// The endpoint or connection was closed on this side.
#define SPL_ERROR_CLOSED 11

// The message cannot take the required path.
#define SPL_ERROR_PATH_UNAVAILABLE 12

// The address is in use.
#define SPL_ERROR_ADDRESS_IN_USE 13

// The peer does not answer.
#define SPL_ERROR_UNREACHABLE 14

// The peer speaks another version of the protocol.
#define SPL_ERROR_INCOMPATIBLE 15

// Permission denied.
#define SPL_ERROR_PERMISSION_DENIED 16

// The peer broke the protocol.
#define SPL_ERROR_PROTOCOL 17

// This machine lacks something that is needed.
#define SPL_ERROR_UNAVAILABLE 18

// A CUDA call failed.
#define SPL_ERROR_CUDA 19

// Out of memory.
#define SPL_ERROR_OUT_OF_MEMORY 20

// A system call failed.
#define SPL_ERROR_SYSTEM 21

// The handle was inherited through fork; make a new engine in the child.
#define SPL_ERROR_FORKED 22

// The stream is being captured into a CUDA graph, which cannot replay this call.
#define SPL_ERROR_CAPTURING 23

// The lane stopped after an internal fault.
#define SPL_ERROR_POISONED 24

// The copy cannot be queued yet, so no stream can wait for it; try again or use the blocking call.
#define SPL_ERROR_NOT_READY 25

// The two sides disagree in layout, fingerprint or length.
#define SPL_ERROR_MISMATCH 26

// Another offer has this key.
#define SPL_ERROR_KEY_IN_USE 27

// The server's handler answered with a negative status.
#define SPL_ERROR_REMOTE 28

// The server refused the connection.
#define SPL_ERROR_REJECTED 29

// A verbs call or an RDMA transfer failed.
#define SPL_ERROR_RDMA 30

// In options, whichever path suits the message. In an event, none was decided.
#define SPL_PATH_ANY 0

// Inside the channel's ring.
#define SPL_PATH_INLINE 1

// Through the sender's pool of host memory, which is pinned when a GPU takes part.
#define SPL_PATH_HOST_SLOT 2

// Through the sender's pool of GPU memory.
#define SPL_PATH_DEVICE_SLOT 3

// Read where the sender's memory lies.
#define SPL_PATH_IN_PLACE 4

// By the GPU's copy engines, which take no SM.
#define SPL_PATH_COPY_ENGINE 5

// By the gather kernel.
#define SPL_PATH_KERNEL 6

// By the CPU, within host memory.
#define SPL_PATH_CPU 7

// Between plain host memory and the GPU, through pinned buffers.
#define SPL_PATH_STAGED 8

// By NIXL, straight from or into this side's registered memory.
#define SPL_PATH_NIXL 9

// By NIXL, with a copy on this side: through a pool or a staging buffer.
#define SPL_PATH_NIXL_STAGED 10

// A call over TCP. One over shared memory takes `SPL_PATH_HOST_SLOT`.
#define SPL_PATH_RPC_TCP 11

// A call over RDMA whose reply is written straight into its ranges.
#define SPL_PATH_RPC_RDMA 12

// A call over RDMA whose reply is copied to ranges that are not registered, or on a GPU.
#define SPL_PATH_RPC_RDMA_STAGED 13

// A pull that copies straight out of the owner's cache. Since ABI 2.
#define SPL_PATH_DIRECT 14

// Host memory.
#define SPL_DEVICE_CPU 0

// The memory of `cuda:0`. Add N for `cuda:N`.
#define SPL_DEVICE_CUDA 65536

// Signed integers of 8 bits.
#define SPL_DTYPE_I8 8

// Signed integers of 16 bits.
#define SPL_DTYPE_I16 16

// Signed integers of 32 bits.
#define SPL_DTYPE_I32 32

// Signed integers of 64 bits.
#define SPL_DTYPE_I64 64

// Unsigned integers of 8 bits.
#define SPL_DTYPE_U8 264

// Unsigned integers of 16 bits.
#define SPL_DTYPE_U16 272

// Unsigned integers of 32 bits.
#define SPL_DTYPE_U32 288

// Unsigned integers of 64 bits.
#define SPL_DTYPE_U64 320

// IEEE floats of 16 bits.
#define SPL_DTYPE_F16 528

// IEEE floats of 32 bits.
#define SPL_DTYPE_F32 544

// IEEE floats of 64 bits.
#define SPL_DTYPE_F64 576

// Brain floats of 16 bits.
#define SPL_DTYPE_BF16 1040

// Booleans of 8 bits.
#define SPL_DTYPE_BOOL 1544

// E4M3 floats, with no infinity, of 8 bits.
#define SPL_DTYPE_F8_E4M3FN 2568

// E5M2 floats of 8 bits.
#define SPL_DTYPE_F8_E5M2 3080

// None: the lock was given up or lost.
#define SPL_LOCK_NONE 0

// Map what was committed, read-only, beside other readers.
#define SPL_LOCK_READ 1

// Build a new layout, alone.
#define SPL_LOCK_WRITE 2

// Asks for `SPL_LOCK_WRITE` if nothing is committed, and otherwise for `SPL_LOCK_READ`.
#define SPL_LOCK_WRITE_IF_EMPTY 3

// Plain host memory. A copy to or from a GPU is staged through pinned memory.
#define SPL_MEMORY_HOST 0

// Host memory that CUDA has allocated or registered, which the GPU reaches directly.
#define SPL_MEMORY_PINNED 1

// The memory of the lane's GPU.
#define SPL_MEMORY_GPU 2

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Why this thread's last failed call failed, with the cure where there is one. It is never null,
// and lasts until the thread's next failure. Calls that succeed leave it alone.
const char *spl_last_error(void);

// What any status means, such as that of an event. The text is never null, and lasts for ever.
const char *spl_status_text(spl_status status);

// The library's `SPL_ABI_VERSION`. It serves programs that were built against that or a lower one.
uint32_t spl_abi_version(void);

// The library's release, such as "0.1.0". The text lasts for ever.
const char *spl_version(void);

// Makes an engine. Its control thread sleeps unless peers come or go.
spl_status spl_engine_new(struct spl_engine **engine);

// Frees an engine, or ignores null. Its lanes carry on, and the control thread ends with the last.
void spl_engine_free(struct spl_engine *engine);

// Sets the process's one receiver of warnings, such as why a client was turned away. Null, which is the
// default, discards them. Since ABI 2.
//
// The calls come in order from a thread of their own, in a forked child too, so a slow callback holds
// nothing else up. While 256 warnings wait, further ones are only counted, in a last line.
//
// It returns when the previous callback has had every earlier warning, and will not run again. So set
// null before you free `user`, and before you exit. Called from the callback, it does not wait.
spl_status spl_set_log_callback(spl_log_callback callback, void *user);

// Makes a lane, and its worker if it has one.
spl_status spl_lane_new(const struct spl_engine *engine,
                        const struct spl_lane_config *config,
                        struct spl_lane **lane);

// Frees a lane, or ignores null. It fails what is in flight, closes its endpoints, ends its
// reservations and loans, and waits for its own GPU copies. Then no memory that it was given is in use.
void spl_lane_free(struct spl_lane *lane);

// Reads the lane's counters. A worker's may be a moment old.
spl_status spl_lane_get_stats(const struct spl_lane *lane, struct spl_lane_stats *stats);

// Gives the lane's descriptor, for `spl_prepare_to_sleep`. Wait for it to be readable; never read or
// close it.
spl_status spl_lane_get_fd(const struct spl_lane *lane, int *fd);

// Readies the lane's descriptor for another event loop, and says whether to sleep on it.
//
// If so, the descriptor becomes readable when `spl_poll` has work to do. If not, poll again. Call
// this last before every sleep. A caller-driven lane answers no for as long as it waits for the GPU.
spl_status spl_prepare_to_sleep(struct spl_lane *lane, bool *may_sleep);

// Ends an operation of this lane with `SPL_ERROR_CANCELLED`, unless it ends otherwise first. Either
// way it completes once. One that has completed already is ignored.
spl_status spl_cancel(struct spl_lane *lane, spl_operation operation);

// Takes the next event, after at most one bounded pass over the lane's sources. If there is none,
// the kind is `SPL_EVENT_NONE`.
spl_status spl_poll(struct spl_lane *lane, struct spl_event *event);

// Takes every event that is there, but at most `capacity`, and gives their `count`. Only the first of
// `events` needs its `size` set. Since ABI 2.
spl_status spl_poll_all(struct spl_lane *lane, struct spl_event *events, size_t capacity, size_t *count);

// Takes the next event, waiting as the lane's idle policy says for `timeout_ns`, which may be 0 or
// `SPL_FOREVER`. At the timeout the kind is `SPL_EVENT_NONE`.
spl_status spl_wait(struct spl_lane *lane, uint64_t timeout_ns, struct spl_event *event);

// Fails as the last failed completion that was taken from the queue did, so that `spl_last_error` has
// its cause. It gives `SPL_OK` if there has been none. Since ABI 2.
spl_status spl_lane_last_failure(const struct spl_lane *lane);

// Wraps a `CUstream` or `cudaStream_t`; null is CUDA's legacy default stream. During each call that
// is given it, it must be a live stream in the primary context of that lane's GPU.
struct spl_stream spl_stream_of(void *handle);

// Reads `cpu`, `cuda` or `cuda:N`, in either case. It does not look whether the device exists.
spl_status spl_device_parse(const char *name, spl_device *device);

// Counts the GPUs. Without a working NVIDIA driver it gives `SPL_ERROR_UNAVAILABLE`.
spl_status spl_gpu_count(uint32_t *count);

// Describes the GPU `cuda:ordinal`.
spl_status spl_gpu_get_info(uint32_t ordinal, struct spl_gpu_info *info);

// Allocates `len` zero bytes, for a program that has no allocator for the device.
spl_status spl_buffer_new(size_t len, spl_device device, struct spl_buffer **buffer);

// Allocates `len` zero bytes that peers can map, so that `spl_publish_range` lends them with no copy.
// A peer that is lent any part can read all of it until it is freed.
spl_status spl_buffer_new_shareable(size_t len, spl_device device, struct spl_buffer **buffer);

// Maps shareable memory that was made elsewhere: for the CPU a memfd that allows sealing, and for a
// GPU the descriptor of a CUDA VMM allocation. `len` is its whole size. `fd` stays the caller's, and
// may be closed at once.
spl_status spl_buffer_from_fd(int fd, size_t len, spl_device device, struct spl_buffer **buffer);

// Says where a buffer's bytes are.
spl_status spl_buffer_get_info(const struct spl_buffer *buffer, struct spl_buffer_info *info);

// Frees a buffer, or ignores null. Ranges that are published keep its memory until they end; an
// operation that was given a bare pointer into it does not.
void spl_buffer_free(struct spl_buffer *buffer);

// Copies `len` bytes from `host` to `data` on `device`, and waits. They must not overlap. This is a
// convenience for programs that do not link CUDA, not a fast path.
spl_status spl_memory_write(void *data, size_t len, spl_device device, const void *host);

// `spl_memory_write` in the other direction.
spl_status spl_memory_read(const void *data, size_t len, spl_device device, void *host);

// Allocates an endpoint's pools and starts to listen. This is set-up, and takes milliseconds.
spl_status spl_open(struct spl_lane *lane, const struct spl_endpoint_config *config, spl_endpoint *endpoint);

// Fails the endpoint's operations with `SPL_ERROR_CLOSED` and drops its peers. Its address is free
// when this returns, and its memory once its reservations and loans have ended.
spl_status spl_close(struct spl_lane *lane, spl_endpoint endpoint);

// Reads an endpoint's address, settings and levels. A worker's levels may be a moment old.
spl_status spl_endpoint_get_info(const struct spl_lane *lane,
                                 spl_endpoint endpoint,
                                 struct spl_endpoint_info *info);

// Connects to the endpoint at `address`, waiting until something listens there or the timeout
// passes, unless the options have `SPL_OPTION_CONNECT_ONCE`. The completion has the `peer`.
spl_status spl_connect(struct spl_lane *lane,
                       uint64_t token,
                       spl_endpoint endpoint,
                       const char *address,
                       const struct spl_options *options,
                       spl_operation *operation);

// `spl_connect`, waiting for the peer.
spl_status spl_connect_blocking(struct spl_lane *lane,
                                spl_endpoint endpoint,
                                const char *address,
                                const struct spl_options *options,
                                spl_peer *peer);

// Gives a number for whoever listens at `address`, for `spl_pull`, `spl_renew` and `spl_release_lease`.
// It returns at once, and the same address gives the same number. Since ABI 2.
//
// The first operation connects, later ones share that connection, and the next one after its end connects
// again. If nothing listens, they fail at once with `SPL_ERROR_UNREACHABLE`. Events name the connection, by
// a number of its own. An endpoint keeps 4,096 addresses and forgets unused ones to make room, so call
// this for each request.
spl_status spl_peer_at(struct spl_lane *lane, spl_endpoint endpoint, const char *address, spl_peer *peer);

// Takes the endpoint's next `SPL_EVENT_PEER_JOINED` out of the queue, and gives its peer. It waits
// for `timeout_ns`, which may be 0 or `SPL_FOREVER`.
spl_status spl_accept_blocking(struct spl_lane *lane,
                               spl_endpoint endpoint,
                               uint64_t timeout_ns,
                               spl_peer *peer);

// Ends a connection and takes back all that the peer holds, which frees the credit of a peer that is
// stuck. Its reads in progress fail. A peer that has left already is ignored.
spl_status spl_disconnect(struct spl_lane *lane, spl_peer peer);

// Loads NIXL, and writes the path of its `libnixl_capi.so` as a C string of at most `capacity` bytes.
// Without NIXL it gives `SPL_ERROR_UNAVAILABLE`. With a `capacity` of 0 it only checks.
spl_status spl_nixl_library(char *path, size_t capacity);

// Writes all that a peer needs to connect to an endpoint with NIXL, for any control plane to carry.
// Whoever has it can read and write the registered memory. With a `capacity` of 0 it gives only `len`.
spl_status spl_metadata(struct spl_lane *lane,
                        spl_endpoint endpoint,
                        void *metadata,
                        size_t capacity,
                        size_t *len);

// Connects to the endpoint that `spl_metadata` described: by shared memory if it is on this host,
// unless the options insist on `SPL_PATH_NIXL`. The completion has the `peer`.
spl_status spl_connect_by_metadata(struct spl_lane *lane,
                                   uint64_t token,
                                   spl_endpoint endpoint,
                                   const void *metadata,
                                   size_t len,
                                   const struct spl_options *options,
                                   spl_operation *operation);

// `spl_connect_by_metadata`, waiting for the peer.
spl_status spl_connect_by_metadata_blocking(struct spl_lane *lane,
                                            spl_endpoint endpoint,
                                            const void *metadata,
                                            size_t len,
                                            const struct spl_options *options,
                                            spl_peer *peer);

// Registers memory with the endpoint's NIXL agent, so that messages move to and from it with no
// staging copy. It must stay allocated until `spl_unregister_memory` has succeeded or the endpoint has
// closed, and every peer can reach it.
spl_status spl_register_memory(struct spl_lane *lane,
                               spl_endpoint endpoint,
                               void *data,
                               size_t len,
                               spl_device device);

// `spl_register_memory` for a shareable buffer, whose memory the endpoint keeps even if it is freed.
spl_status spl_register_buffer(struct spl_lane *lane, spl_endpoint endpoint, const struct spl_buffer *buffer);

// Undoes every registration within `len` bytes at `data`. After a success neither NIXL nor an honest peer
// touches that memory. It waits until no peer over NIXL has a read in flight. Since ABI 2.
//
// It fails with `SPL_ERROR_INVALID_ARGUMENT` if a registration lies only partly within the memory, with
// `SPL_ERROR_NOT_READY` while an operation uses it, with `SPL_ERROR_INCOMPATIBLE` while a peer of the first
// release is connected, and with `SPL_ERROR_TIMED_OUT` if a peer has not answered within `peer_timeout_ns`.
// After any of those the memory must stay allocated.
spl_status spl_unregister_memory(struct spl_lane *lane, spl_endpoint endpoint, void *data, size_t len);

// `spl_unregister_memory` for a shareable buffer, whose memory the endpoint then no longer keeps. Since ABI 2.
spl_status spl_unregister_buffer(struct spl_lane *lane,
                                 spl_endpoint endpoint,
                                 const struct spl_buffer *buffer);

// Gives the length in bytes of a tensor's data, with elements of under a byte packed.
spl_status spl_tensor_len(spl_dtype dtype, uint32_t rank, const uint64_t *shape, size_t *len);

// Sends the `len` bytes at `data`, which lie on `device`. The message may have any size, and the send
// completes when the receiver has all of it.
//
// A send that times out or is cancelled is taken back, unless the receiver has begun on it.
spl_status spl_send(struct spl_lane *lane,
                    uint64_t token,
                    spl_peer peer,
                    const void *data,
                    size_t len,
                    spl_device device,
                    const struct spl_label *label,
                    const struct spl_options *options,
                    spl_operation *operation);

// `spl_send`, returning when the receiver has the message. Two peers that both send before they
// receive must use the other form. `result` may be null.
spl_status spl_send_blocking(struct spl_lane *lane,
                             spl_peer peer,
                             const void *data,
                             size_t len,
                             spl_device device,
                             const struct spl_label *label,
                             const struct spl_options *options,
                             struct spl_event *result);

// Receives the next message into the `len` bytes at `data`. Receives from one peer complete in the
// order of its messages.
//
// If the message is longer, the receive fails with `SPL_ERROR_TOO_SMALL`, its completion describes the
// message, and the message stays first in line.
spl_status spl_recv(struct spl_lane *lane,
                    uint64_t token,
                    spl_sender from,
                    void *data,
                    size_t len,
                    spl_device device,
                    const struct spl_options *options,
                    spl_operation *operation);

// `spl_recv`, waiting for the message. `result` may be null.
spl_status spl_recv_blocking(struct spl_lane *lane,
                             spl_sender from,
                             void *data,
                             size_t len,
                             spl_device device,
                             const struct spl_options *options,
                             struct spl_event *result);

// Drops the next message unread. Its send fails with `SPL_ERROR_DECLINED`, unless it came inline.
spl_status spl_skip(struct spl_lane *lane,
                    uint64_t token,
                    spl_sender from,
                    const struct spl_options *options,
                    spl_operation *operation);

// Checks bytes that a control plane has carried, and makes a ticket of them.
spl_status spl_ticket_from_bytes(const void *bytes, size_t len, struct spl_ticket *ticket);

// Gives the length of a ticket's message, which is how much room a get needs.
spl_status spl_ticket_message_len(const struct spl_ticket *ticket, size_t *len);

// Copies a message into the pool, for one reader to get. The ticket may be handed over at once, since
// its reader follows the copy as this lane makes it.
//
// Puts wait for credit in the order of their arrival. One completes when it has been read, declined or
// taken back; without a timeout, a lost ticket keeps its credit.
spl_status spl_put(struct spl_lane *lane,
                   uint64_t token,
                   spl_endpoint endpoint,
                   const void *data,
                   size_t len,
                   spl_device device,
                   const struct spl_options *options,
                   struct spl_ticket *ticket,
                   spl_operation *operation);

// `spl_put`, returning once `data` has been copied into the pool. The ticket then works whether or not
// this lane is polled, until the timeout passes. The put has no completion; `spl_flush` waits for it.
spl_status spl_put_blocking(struct spl_lane *lane,
                            spl_endpoint endpoint,
                            const void *data,
                            size_t len,
                            spl_device device,
                            const struct spl_options *options,
                            struct spl_ticket *ticket);

// Waits until every `spl_put_blocking` so far has ended, for `timeout_ns`, which may be 0 or
// `SPL_FOREVER`. It fails as the first of them that has failed since the last flush, or with
// `SPL_ERROR_TIMED_OUT`.
spl_status spl_flush(struct spl_lane *lane, uint64_t timeout_ns);

// Copies a ticket's message into the `len` bytes at `data`, connecting `endpoint` to its owner on
// first use.
//
// A ticket works once. A get that is refused, or that fails before any bytes are there to read, leaves
// it usable.
spl_status spl_get(struct spl_lane *lane,
                   uint64_t token,
                   spl_endpoint endpoint,
                   const struct spl_ticket *ticket,
                   void *data,
                   size_t len,
                   spl_device device,
                   const struct spl_options *options,
                   spl_operation *operation);

// `spl_get`, waiting for the message. `result` may be null.
spl_status spl_get_blocking(struct spl_lane *lane,
                            spl_endpoint endpoint,
                            const struct spl_ticket *ticket,
                            void *data,
                            size_t len,
                            spl_device device,
                            const struct spl_options *options,
                            struct spl_event *result);

// Gives a ticket's credit back unread. Its put fails with `SPL_ERROR_DECLINED`.
spl_status spl_decline(struct spl_lane *lane,
                       uint64_t token,
                       spl_endpoint endpoint,
                       const struct spl_ticket *ticket,
                       const struct spl_options *options,
                       spl_operation *operation);

// `spl_decline`, waiting until it is done.
spl_status spl_decline_blocking(struct spl_lane *lane,
                                spl_endpoint endpoint,
                                const struct spl_ticket *ticket,
                                const struct spl_options *options);

// Takes `len` bytes of the endpoint's pool on `device`, waiting for credit in turn with puts. The
// completion has the `reservation` and its `data`, with any contents.
spl_status spl_reserve(struct spl_lane *lane,
                       uint64_t token,
                       spl_endpoint endpoint,
                       size_t len,
                       spl_device device,
                       const struct spl_options *options,
                       spl_operation *operation);

// `spl_reserve`, waiting for the credit. `result` has the `reservation` and its `data`.
spl_status spl_reserve_blocking(struct spl_lane *lane,
                                spl_endpoint endpoint,
                                size_t len,
                                spl_device device,
                                const struct spl_options *options,
                                struct spl_event *result);

// Gives a reservation's credit back. If it is in flight, the operation carries on with the same bytes,
// and the credit returns when its end has been polled.
spl_status spl_reservation_free(struct spl_lane *lane, spl_reservation reservation);

// `spl_send` with no copy, for the first `len` bytes of a reservation on the peer's endpoint. Once it
// has completed, the reservation can be filled and published again.
spl_status spl_publish(struct spl_lane *lane,
                       uint64_t token,
                       spl_peer peer,
                       spl_reservation reservation,
                       size_t len,
                       const struct spl_label *label,
                       const struct spl_options *options,
                       spl_operation *operation);

// `spl_put` with no copy, for the first `len` bytes of a reservation on this endpoint.
spl_status spl_publish_ticket(struct spl_lane *lane,
                              uint64_t token,
                              spl_endpoint endpoint,
                              spl_reservation reservation,
                              size_t len,
                              const struct spl_options *options,
                              struct spl_ticket *ticket,
                              spl_operation *operation);

// `spl_send` with no copy, for `len` bytes of a shareable buffer from `offset` on. Any ranges, even
// the same one, may be in flight at once and on any lanes. Do not write a range that is.
spl_status spl_publish_range(struct spl_lane *lane,
                             uint64_t token,
                             spl_peer peer,
                             const struct spl_buffer *buffer,
                             size_t offset,
                             size_t len,
                             const struct spl_label *label,
                             const struct spl_options *options,
                             spl_operation *operation);

// `spl_put` with no copy, for a range as in `spl_publish_range`.
spl_status spl_publish_range_ticket(struct spl_lane *lane,
                                    uint64_t token,
                                    spl_endpoint endpoint,
                                    const struct spl_buffer *buffer,
                                    size_t offset,
                                    size_t len,
                                    const struct spl_options *options,
                                    struct spl_ticket *ticket,
                                    spl_operation *operation);

// `spl_recv` with no copy: the completion has the `loan`, with its `data`, `len` and `device`.
//
// A message that was sent by copy and is over the peer quota never lies whole anywhere. It fails the
// borrow with `SPL_ERROR_TOO_LARGE`, and stays first in line.
spl_status spl_borrow(struct spl_lane *lane,
                      uint64_t token,
                      spl_sender from,
                      const struct spl_options *options,
                      spl_operation *operation);

// `spl_borrow`, waiting for the message. `result` has the `loan`.
spl_status spl_borrow_blocking(struct spl_lane *lane,
                               spl_sender from,
                               const struct spl_options *options,
                               struct spl_event *result);

// `spl_get` with no copy: the completion has the `loan`, with its `data`, `len` and `device`.
spl_status spl_borrow_ticket(struct spl_lane *lane,
                             uint64_t token,
                             spl_endpoint endpoint,
                             const struct spl_ticket *ticket,
                             const struct spl_options *options,
                             spl_operation *operation);

// `spl_borrow_ticket`, waiting for the message. `result` has the `loan`.
spl_status spl_borrow_ticket_blocking(struct spl_lane *lane,
                                      spl_endpoint endpoint,
                                      const struct spl_ticket *ticket,
                                      const struct spl_options *options,
                                      struct spl_event *result);

// Ends a loan, `after` the kernels that read it. A completion with `SPL_OK` proves that the message
// was the sender's for the whole loan. If the call is refused, the loan goes on.
spl_status spl_release(struct spl_lane *lane,
                       uint64_t token,
                       spl_loan loan,
                       const struct spl_options *options,
                       spl_operation *operation);

// `spl_release`, at once. The loan has ended even if this fails. To release after a stream, use the
// other form.
spl_status spl_release_blocking(struct spl_lane *lane, spl_loan loan);

// Ends a loan when the lane next advances, with no completion and so with no proof.
spl_status spl_loan_free(struct spl_lane *lane, spl_loan loan);

// Writes the lane's metrics in Prometheus's text format, as `snprintf` would: `len` is the whole
// text's length, so the text has been cut unless that is less than `capacity`.
spl_status spl_lane_metrics(const struct spl_lane *lane, char *text, size_t capacity, size_t *len);

// The same for every lane and cache daemon on this host that the caller may inspect. Any thread may call it.
spl_status spl_host_metrics(char *text, size_t capacity, size_t *len);

// Connects to the daemon whose socket is `path`, and waits for `lock` for `timeout_ns`, which may be 0
// or `SPL_FOREVER`. A timeout other than `SPL_FOREVER` also waits for a daemon that starts late.
// Unless the daemon keeps its last commit, a writer's entry clears the store.
spl_status spl_store_connect(const char *path,
                             spl_lock lock,
                             uint64_t timeout_ns,
                             const struct spl_store_config *config,
                             struct spl_store **store);

// Gives up the lock and frees the client, or ignores null. A writer's work is lost unless it was
// committed. Mappings stay as they are.
void spl_store_free(struct spl_store *store);

// Says which lock the client holds, and where its mappings lie.
spl_status spl_store_get_info(const struct spl_store *store, struct spl_store_info *info);

// Gives the hash of the allocations' sizes and tags and of all keys and values, but not of the
// memory's contents. It is empty for a writer, and lasts until this is called again or `store` is freed.
spl_status spl_store_layout_hash(struct spl_store *store, const char **hash);

// Writer: publishes the layout, and gives up the lock. It unmaps first, so that nothing can write
// under the readers; `spl_store_remap` then makes this client one of them. GPU work on the memory
// must have finished.
spl_status spl_store_commit(struct spl_store *store);

// Writer: allocates at least `len` bytes. A null `tag` is "default". Out of memory, it waits while the
// daemon retries.
spl_status spl_store_allocate(struct spl_store *store,
                              size_t len,
                              const char *tag,
                              struct spl_allocation_info *info);

// Writer: frees an allocation and its keys. `existed`, which may be null, says whether there was one.
// A mapping of it keeps the memory until it is freed or unmapped, and is never remapped.
spl_status spl_store_deallocate(struct spl_store *store, const char *id, bool *existed);

// Describes an allocation.
spl_status spl_store_get_allocation(struct spl_store *store,
                                    const char *id,
                                    struct spl_allocation_info *info);

// Gives the ids of the allocations that have `tag`, or of all if it is null, in slot order. They last
// until this is called again or `store` is freed.
spl_status spl_store_list_allocations(struct spl_store *store,
                                      const char *tag,
                                      const char *const **ids,
                                      size_t *count);

// Writer: makes `key` hold a place in an allocation, and the `len` bytes at `value`.
spl_status spl_store_put(struct spl_store *store,
                         const char *key,
                         const char *allocation_id,
                         size_t offset,
                         const void *value,
                         size_t len);

// Says what `key` holds. The entry's pointers last until this is called again or `store` is freed.
spl_status spl_store_get(struct spl_store *store, const char *key, struct spl_store_entry *entry);

// Writer: deletes a key. `existed`, which may be null, says whether there was one.
spl_status spl_store_delete(struct spl_store *store, const char *key, bool *existed);

// Gives the keys that start with `prefix`, or all if it is null, sorted. They last until this is called
// again or `store` is freed.
spl_status spl_store_list_keys(struct spl_store *store,
                               const char *prefix,
                               const char *const **keys,
                               size_t *count);

// Maps an allocation at new addresses.
spl_status spl_store_map(struct spl_store *store, const char *id, struct spl_mapping **mapping);

// Says where a mapping's bytes are. Its length is the allocation's `aligned_len`.
spl_status spl_mapping_get_info(const struct spl_mapping *mapping, struct spl_buffer_info *info);

// Frees a mapping and its addresses, or ignores null. The allocation stays in the store.
void spl_mapping_free(struct spl_mapping *mapping);

// Makes a buffer over `len` bytes of one of this client's mappings, for `spl_publish_range` to lend.
// Calls that take a bare pointer need none. A peer that is lent any part can read the whole
// allocation. While the buffer lives the memory does too, and unmapping and committing are refused.
spl_status spl_store_buffer(struct spl_store *store,
                            const void *data,
                            size_t len,
                            struct spl_buffer **buffer);

// Takes the memory out of all this client's mappings and weights, and keeps the addresses. Nothing may
// touch them until `spl_store_remap`, so GPU work on them must have finished. A reader also gives up its
// lock, which lets a writer in. A writer keeps its own.
spl_status spl_store_unmap(struct spl_store *store);

// Puts the latest commit's memory at the same addresses, so pointers and captured CUDA graphs stay valid.
// A client without a lock first waits for a reader's for `timeout_ns`, which may be 0 or `SPL_FOREVER`.
// If the layout is another, it gives `SPL_ERROR_STALE` and changes nothing.
spl_status spl_store_remap(struct spl_store *store, uint64_t timeout_ns);

// Maps the whole model that `spinlane store load` left, in few requests however many tensors it has.
// Tied tensors have one address. A model with a strided or unaligned tensor gives `SPL_ERROR_INCOMPATIBLE`.
spl_status spl_store_attach(struct spl_store *store, struct spl_weights **weights);

// Counts the tensors.
spl_status spl_weights_count(const struct spl_weights *weights, size_t *count);

// Describes the tensor at `index`, in the order in which they were loaded.
spl_status spl_weights_get(const struct spl_weights *weights, size_t index, struct spl_weight *weight);

// Describes the tensor that has this name.
spl_status spl_weights_find(const struct spl_weights *weights, const char *name, struct spl_weight *weight);

// Frees the weights and their addresses, or ignores null. The model stays in the store.
void spl_weights_free(struct spl_weights *weights);

// Checks where a layout's memory lies, and makes it usable. Doing so again is harmless.
//
// No other cache may overlap it, unless the two have the same layout. While an operation on the cache
// is in flight or `held`, the memory stays as it is allocated and pinned now, and nothing else writes
// the blocks that the operation reads or touches those that it writes.
spl_status spl_kv_register(struct spl_lane *lane,
                           const struct spl_kv_layout *layout,
                           struct spl_kv_cache **cache);

// Says what kind of memory a cache lies in. One on the host is pinned only if all of it is.
spl_status spl_kv_cache_get_memory_kind(const struct spl_kv_cache *cache, spl_memory_kind *kind);

// Frees a cache's handle, or ignores null. Its operations carry on, and its memory stays the caller's.
void spl_kv_cache_free(struct spl_kv_cache *cache);

// Allocates `len` zero bytes of shareable host memory that GPUs reach directly. `gpu` is any GPU that
// will use it.
spl_status spl_buffer_new_pinned(size_t len, spl_device gpu, struct spl_buffer **buffer);

// Copies blocks from one cache to another, or within one. However many there are, it completes once,
// with the bytes copied as its `len`. The arrays of ids may be reused once the call returns.
spl_status spl_copy_blocks(struct spl_lane *lane,
                           uint64_t token,
                           const struct spl_kv_cache *from,
                           const struct spl_kv_cache *to,
                           const struct spl_blocks *blocks,
                           const struct spl_options *options,
                           spl_operation *operation);

// `spl_copy_blocks`, waiting for its completion. `result` may be null.
spl_status spl_copy_blocks_blocking(struct spl_lane *lane,
                                    const struct spl_kv_cache *from,
                                    const struct spl_kv_cache *to,
                                    const struct spl_blocks *blocks,
                                    const struct spl_options *options,
                                    struct spl_event *result);

// Copies any pieces of memory, in any order. The arrays may be reused once the call returns.
spl_status spl_copy_pieces(struct spl_lane *lane,
                           uint64_t token,
                           const struct spl_pieces *pieces,
                           const struct spl_options *options,
                           spl_operation *operation);

// `spl_copy_pieces`, waiting for its completion. `result` may be null.
spl_status spl_copy_pieces_blocking(struct spl_lane *lane,
                                    const struct spl_pieces *pieces,
                                    const struct spl_options *options,
                                    struct spl_event *result);

// Completes when the work that is on `stream` now has run.
spl_status spl_fence(struct spl_lane *lane,
                     uint64_t token,
                     struct spl_stream stream,
                     const struct spl_options *options,
                     spl_operation *operation);

// `spl_fence`, waiting for its completion.
spl_status spl_fence_blocking(struct spl_lane *lane,
                              struct spl_stream stream,
                              const struct spl_options *options);

// Makes a pool that has `warm_bytes` ready. Whenever a stream is synchronised, it gives the system
// back the unused memory that it holds beyond `release_threshold_bytes`.
spl_status spl_scratch_new(spl_device device,
                           size_t warm_bytes,
                           size_t release_threshold_bytes,
                           struct spl_scratch **scratch);

// Gives `len` bytes, with any contents, that later work on `stream` may use.
spl_status spl_scratch_allocate(const struct spl_scratch *scratch,
                                size_t len,
                                struct spl_stream stream,
                                void **data);

// Gives an allocation back once the work that is on `stream` now has run. All that uses it must come
// before that.
spl_status spl_scratch_deallocate(const struct spl_scratch *scratch, void *data, struct spl_stream stream);

// Reads a pool's levels.
spl_status spl_scratch_get_info(const struct spl_scratch *scratch, struct spl_scratch_info *info);

// Frees a pool, or ignores null. Give its allocations back first.
void spl_scratch_free(struct spl_scratch *scratch);

// Lets the endpoint's peers pull blocks, under a key of at most 192 bytes. This lane gathers them, so
// it must be polled.
//
// The offer completes when its readers have released it, with the bytes that they pulled as its `len`;
// until then the blocks' ready layers must not change. Its timeout is the length of the lease. A
// reader that dies counts as a release, and the offer then ends with `SPL_ERROR_PEER_GONE`.
spl_status spl_offer(struct spl_lane *lane,
                     uint64_t token,
                     spl_endpoint endpoint,
                     const void *key,
                     size_t key_len,
                     const struct spl_lease *lease,
                     const struct spl_options *options,
                     spl_operation *operation);

// Makes an offer's layers below `layers_ready` readable, `after` the kernels that write them. It fails
// with `SPL_ERROR_STALE` if the offer has ended.
spl_status spl_offer_layers(struct spl_lane *lane,
                            uint64_t token,
                            spl_operation offer,
                            uint32_t layers_ready,
                            const struct spl_options *options,
                            spl_operation *operation);

// Copies blocks of the peer's offer into `cache`. The source ids of `blocks` are positions in the
// offer's list for their group. It waits for the offer, and takes each layer as soon as it is ready.
//
// It fails with `SPL_ERROR_STALE` if the offer has expired, with `SPL_ERROR_MISMATCH` if the caches
// differ in fingerprint, dtype or shape, and with `SPL_ERROR_INVALID_ARGUMENT` if a position is past the
// offer's end.
spl_status spl_pull(struct spl_lane *lane,
                    uint64_t token,
                    spl_peer peer,
                    const void *key,
                    size_t key_len,
                    const struct spl_kv_cache *cache,
                    const struct spl_blocks *blocks,
                    const struct spl_options *options,
                    spl_operation *operation);

// `spl_pull`, waiting for its completion. `result` may be null.
spl_status spl_pull_blocking(struct spl_lane *lane,
                             spl_peer peer,
                             const void *key,
                             size_t key_len,
                             const struct spl_kv_cache *cache,
                             const struct spl_blocks *blocks,
                             const struct spl_options *options,
                             struct spl_event *result);

// Keeps the peer's offer from expiring for `duration_ns` from now, which may be `SPL_FOREVER`.
spl_status spl_renew(struct spl_lane *lane,
                     uint64_t token,
                     spl_peer peer,
                     const void *key,
                     size_t key_len,
                     uint64_t duration_ns,
                     const struct spl_options *options,
                     spl_operation *operation);

// `spl_renew`, waiting for its completion.
spl_status spl_renew_blocking(struct spl_lane *lane,
                              spl_peer peer,
                              const void *key,
                              size_t key_len,
                              uint64_t duration_ns,
                              const struct spl_options *options);

// Tells the peer that this reader is done with an offer, whether or not it has read any of it. It
// waits for the offer, and for the pulls under the same key that were made before.
spl_status spl_release_lease(struct spl_lane *lane,
                             uint64_t token,
                             spl_peer peer,
                             const void *key,
                             size_t key_len,
                             const struct spl_options *options,
                             spl_operation *operation);

// `spl_release_lease`, waiting for its completion.
spl_status spl_release_lease_blocking(struct spl_lane *lane,
                                      spl_peer peer,
                                      const void *key,
                                      size_t key_len,
                                      const struct spl_options *options);

// Makes a client that is not connected yet. This is set-up: over RDMA, or on a lane with a GPU, it
// pins the memory of every call that may be in flight.
spl_status spl_rpc_open(struct spl_lane *lane,
                        const struct spl_rpc_client_config *config,
                        spl_rpc_client *client);

// Connects, or connects again: it ends any connection that the client has, and keeps the client's
// registrations, payload areas and count of requests. Calls that are made meanwhile wait for it.
spl_status spl_rpc_connect(struct spl_lane *lane,
                           uint64_t token,
                           spl_rpc_client client,
                           const struct spl_options *options,
                           spl_operation *operation);

// `spl_rpc_connect`, waiting for its completion.
spl_status spl_rpc_connect_blocking(struct spl_lane *lane,
                                    spl_rpc_client client,
                                    const struct spl_options *options);

// Ends the client's connection, and fails its operations with `SPL_ERROR_CLOSED`. Once they have
// completed, no reply can land.
spl_status spl_rpc_disconnect(struct spl_lane *lane, spl_rpc_client client);

// Disconnects, ends the client's registrations, and frees it.
spl_status spl_rpc_close(struct spl_lane *lane, spl_rpc_client client);

// Describes a client.
spl_status spl_rpc_get_info(const struct spl_lane *lane,
                            spl_rpc_client client,
                            struct spl_rpc_client_info *info);

// Lets an RDMA server write replies straight into this host memory; other ranges are staged, and
// other backends need no registration. The server can write any of it until it is unregistered, the
// client is closed or the lane is freed, and it must stay allocated until then.
spl_status spl_rpc_register(struct spl_lane *lane, spl_rpc_client client, void *data, size_t len);

// Undoes `spl_rpc_register` of the same bytes. It gives `SPL_ERROR_NOT_READY` while a call that is in
// flight or `held` has a range there.
spl_status spl_rpc_unregister(struct spl_lane *lane, spl_rpc_client client, void *data, size_t len);

// Gives the place to build the next call's request in, which has room for `max_request_bytes`. With a
// `max_inflight` of 1 it never moves. It gives `SPL_ERROR_FULL` while that many calls are in flight.
spl_status spl_rpc_payload(struct spl_lane *lane, spl_rpc_client client, void **data);

// Sends a request, and completes when its reply is in place. The completion has the reply's `len`, the
// generation as its `tag`, and the handler's `reply_status`; a negative one fails it with
// `SPL_ERROR_REMOTE`. A client's requests leave, and are answered, in order.
//
// A timeout covers sending too. It breaks the connection before the completion, unless the call is to
// be abandoned, as a cancelled call always is. `then` takes only calls whose reply goes to host memory.
spl_status spl_rpc_call(struct spl_lane *lane,
                        uint64_t token,
                        spl_rpc_client client,
                        const struct spl_rpc_message *message,
                        const struct spl_options *options,
                        spl_operation *operation);

// `spl_rpc_call`, waiting for a place among the calls in flight and then for the reply. With
// `SPL_ERROR_REMOTE`, the handler's status goes to `remote_status`. That and `result` may be null.
spl_status spl_rpc_call_blocking(struct spl_lane *lane,
                                 spl_rpc_client client,
                                 const struct spl_rpc_message *message,
                                 const struct spl_options *options,
                                 struct spl_event *result,
                                 int32_t *remote_status);

// Makes a server that listens. Clients wait in their handshake until it starts.
spl_status spl_rpc_server_new(const struct spl_engine *engine,
                              const struct spl_rpc_server_config *config,
                              struct spl_rpc_server **server);

// Starts to serve, once. `user` is passed to `handler` until the server has stopped.
spl_status spl_rpc_server_start(const struct spl_rpc_server *server, spl_rpc_handler handler, void *user);

// Gives the config's URL number `index`, with the port that it got. The text lasts as the server does.
spl_status spl_rpc_server_get_url(const struct spl_rpc_server *server, size_t index, const char **url);

// Reads the server's counters, which include every answer that a client has seen.
spl_status spl_rpc_server_get_stats(const struct spl_rpc_server *server, struct spl_rpc_server_stats *stats);

// Frees a server, or ignores null. It stops listening, closes every connection, and waits for the
// handlers that are running. Requests that await their answers stay usable, and still need them.
void spl_rpc_server_free(struct spl_rpc_server *server);

// Describes a request. Its pointers last until the answer.
spl_status spl_rpc_request_get_info(struct spl_rpc_request *request, struct spl_rpc_request_info *info);

// Says that these bytes of the reply are final. Over RDMA they leave now, in any order. Over the other
// backends they wait for the answer.
spl_status spl_rpc_ready(struct spl_rpc_request *request, size_t offset, size_t len);

// Answers with the first `len` bytes of the reply, and frees the request. A negative `reply_status` is
// a failure and has no reply. If `len` is over the capacity, the status becomes -6. A connection's
// answers leave in the order of its requests.
spl_status spl_rpc_answer(struct spl_rpc_request *request, int32_t reply_status, size_t len);

// Makes a client of the daemon whose socket is `path`. It does not wait for one: it connects on a thread
// of its own, and again whenever the daemon has been replaced.
spl_status spl_cache_client_new(const char *path,
                                const struct spl_cache_client_config *config,
                                struct spl_cache_client **client);

// Frees a client, or ignores null. Its operations carry on. If it has none, this waits until the daemon's
// memory is unpinned and unmapped.
void spl_cache_client_free(struct spl_cache_client *client);

// Waits until a daemon answers and its memory is mapped and pinned, for `timeout_ns`, which may be 0 or
// `SPL_FOREVER`. While no daemon listens, it fails at once with `SPL_ERROR_UNREACHABLE`.
spl_status spl_cache_wait_ready(const struct spl_cache_client *client, uint64_t timeout_ns);

// Says how many of `count` keys, which lie end to end, are there from the first on: none without a daemon.
// It never waits, and the answer is only a hint, so a load of those entries may yet miss.
spl_status spl_cache_lookup(const struct spl_cache_client *client,
                            const char *namespace_name,
                            const uint8_t *keys,
                            size_t count,
                            size_t *found);

// Stores blocks, each as one entry with all the layers of its group. Every other copy may overtake it.
// Its `len` is the bytes copied, which leaves out the entries that were there.
//
// It completes with `SPL_ERROR_FULL` if some entries found no room, with `SPL_ERROR_MISMATCH` if the
// namespace holds another layout or fingerprint, with `SPL_ERROR_UNREACHABLE` if no daemon answers, and
// with `SPL_ERROR_PEER_GONE` if the daemon goes away meanwhile. `options.then` is refused.
spl_status spl_cache_store(struct spl_lane *lane,
                           uint64_t token,
                           const struct spl_cache_client *client,
                           const struct spl_kv_cache *cache,
                           const struct spl_cache_entries *entries,
                           const struct spl_options *options,
                           spl_operation *operation);

// `spl_cache_store`, waiting for its completion. `result` may be null.
spl_status spl_cache_store_blocking(struct spl_lane *lane,
                                    const struct spl_cache_client *client,
                                    const struct spl_kv_cache *cache,
                                    const struct spl_cache_entries *entries,
                                    const struct spl_options *options,
                                    struct spl_event *result);

// Loads entries into blocks, with the bytes copied as its `len`. It completes with `SPL_ERROR_STALE` unless
// all of them are there, and otherwise fails as a store does. After a failure, the blocks may hold anything.
spl_status spl_cache_load(struct spl_lane *lane,
                          uint64_t token,
                          const struct spl_cache_client *client,
                          const struct spl_kv_cache *cache,
                          const struct spl_cache_entries *entries,
                          const struct spl_options *options,
                          spl_operation *operation);

// `spl_cache_load`, waiting for its completion. `result` may be null.
spl_status spl_cache_load_blocking(struct spl_lane *lane,
                                   const struct spl_cache_client *client,
                                   const struct spl_kv_cache *cache,
                                   const struct spl_cache_entries *entries,
                                   const struct spl_options *options,
                                   struct spl_event *result);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* SPINLANE_H */
