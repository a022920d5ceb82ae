// Sends messages between two lanes of one thread, for tools/count-instructions.
//
//     messages channel|ticket|in-place BYTES COUNT
//
// Every call has a timeout, and every poll finds its completion.
#include <err.h>
#include <spinlane.h>
#include <stdlib.h>
#include <string.h>

#define TIMEOUT_NS UINT64_C(60000000000)

typedef struct {
    spl_lane *lane;
    spl_endpoint endpoint;
    spl_peer peer;
    unsigned char *bytes;
} side;

static const spl_options options = {.size = sizeof options, .timeout_ns = TIMEOUT_NS};
static spl_event event = {.size = sizeof event};
static side sender, reader;
static size_t len;

static void check(spl_status status) {
    if (status != SPL_OK) errx(1, "%s", spl_last_error());
}

static void complete(const side *side) {
    check(spl_poll(side->lane, &event));
    if (event.kind != SPL_EVENT_COMPLETED || event.status != SPL_OK) errx(1, "a poll has found no success");
}

static void by_channel(void) {
    check(spl_recv(reader.lane, 1, reader.peer, reader.bytes, len, SPL_DEVICE_CPU, &options, NULL));
    check(spl_send(sender.lane, 2, sender.peer, sender.bytes, len, SPL_DEVICE_CPU, NULL, &options, NULL));
    complete(&reader);
    complete(&sender);
}

static void by_ticket(void) {
    spl_ticket ticket;
    check(spl_put(sender.lane, 1, sender.endpoint, sender.bytes, len, SPL_DEVICE_CPU, &options, &ticket, NULL));
    check(spl_get(reader.lane, 2, reader.endpoint, &ticket, reader.bytes, len, SPL_DEVICE_CPU, &options, NULL));
    complete(&reader);
    complete(&sender);
}

static void in_place(void) {
    static spl_event reserved = {.size = sizeof reserved};
    if (!reserved.data) check(spl_reserve_blocking(sender.lane, sender.endpoint, len, SPL_DEVICE_CPU, &options, &reserved));
    memcpy(reserved.data, sender.bytes, len);
    check(spl_borrow(reader.lane, 1, reader.peer, &options, NULL));
    check(spl_publish(sender.lane, 2, sender.peer, reserved.reservation, len, NULL, &options, NULL));
    complete(&reader);
    memcpy(reader.bytes, event.data, len);
    check(spl_release(reader.lane, 3, event.loan, &options, NULL));
    complete(&reader);
    complete(&sender);
}

static side open_side(spl_engine *engine, unsigned char filler) {
    side opened = {.bytes = malloc(len + 1)};
    if (!opened.bytes) err(1, "cannot allocate %zu bytes", len);
    memset(opened.bytes, filler, len);
    spl_endpoint_config config = {.size = sizeof config, .pool_bytes = 1 << 20};
    check(spl_lane_new(engine, NULL, &opened.lane));
    check(spl_open(opened.lane, &config, &opened.endpoint));
    return opened;
}

int main(int argc, char **argv) {
    if (argc != 4) errx(2, "usage: messages channel|ticket|in-place BYTES COUNT");
    void (*message)(void) = by_channel;
    if (strcmp(argv[1], "ticket") == 0) message = by_ticket;
    if (strcmp(argv[1], "in-place") == 0) message = in_place;
    len = strtoul(argv[2], NULL, 10);

    spl_engine *engine;
    spl_endpoint_info info = {.size = sizeof info};
    check(spl_engine_new(&engine));
    sender = open_side(engine, 1), reader = open_side(engine, 0);
    check(spl_endpoint_get_info(reader.lane, reader.endpoint, &info));
    check(spl_connect_blocking(sender.lane, sender.endpoint, info.address, &options, &sender.peer));
    check(spl_accept_blocking(reader.lane, reader.endpoint, TIMEOUT_NS, &reader.peer));

    for (unsigned long count = strtoul(argv[3], NULL, 10); count > 0; count--) {
        memset(sender.bytes, (int)(count % 256), len);
        message();
        if (memcmp(sender.bytes, reader.bytes, len) != 0) errx(1, "the bytes have not arrived");
    }
}
