// The relay over NIXL, on the loopback device.
#include "harness.h"

static unsigned char source[300000], destination[sizeof source];

static const spl_nixl_parameter loopback[] = {{"UCX_NET_DEVICES", "lo"}};

static spl_nixl_config with_token(const char *token) {
    return (spl_nixl_config){.size = sizeof(spl_nixl_config), .parameters = loopback, .parameter_count = 1,
                             .token = token, .token_len = strlen(token)};
}

static spl_status open_with(side *opened, const char *address, spl_nixl_config nixl) {
    spl_endpoint_config config = {.size = sizeof config, .address = address, .pool_bytes = POOL_BYTES, .nixl = &nixl};
    return spl_open(opened->lane, &config, &opened->endpoint);
}

// A lane with no endpoint.
static side bare_side(uint32_t driven_by) {
    spl_lane_config config = {.size = sizeof config, .driven_by = driven_by};
    side opened = open_side(&config);
    OK(spl_close(opened.lane, opened.endpoint));
    return opened;
}

static void the_library_names_its_path(void) {
    char path[4096];
    FAILS(TOO_SMALL, spl_nixl_library(path, 1));
    INVALID("path", spl_nixl_library(NULL, 1));
    OK(spl_nixl_library(path, sizeof path));
    CHECK(strstr(path, "libnixl_capi.so"));
}

static void bad_settings_are_named(side near) {
    const spl_nixl_parameter misspelt = {"wrokers", "1"};
    spl_nixl_config nixl = with_token("");
    nixl.flags = SPL_NIXL_GPU_DIRECT | SPL_NIXL_GPU_STAGED;
    INVALID("flags", open_with(&near, NULL, nixl));
    nixl.flags = 0;
    nixl.threads = 17;
    INVALID("threads", open_with(&near, NULL, nixl));
    nixl.threads = 0;
    nixl = with_token("");
    nixl.peer_timeout_ns = 1;
    INVALID("peer_timeout", open_with(&near, NULL, nixl));
    nixl = with_token("");
    nixl.parameters = &misspelt;
    INVALID("wrokers", open_with(&near, NULL, nixl));
    nixl.backend = "UXC";
    FAILS(UNAVAILABLE, open_with(&near, NULL, nixl));
}

static void a_listener_wants_its_token(side near, side far) {
    spl_endpoint_info listener = info_of(far);
    CHECK(!strncmp(listener.address, "nixl://localhost:", 17) && !listener.gpu_direct);
    OK(open_with(&near, NULL, with_token("another")));
    FAILS(PERMISSION_DENIED, spl_connect_blocking(near.lane, near.endpoint, listener.address, &patient, &near.peer));
    CHECK(next_of_kind(far.lane, SPL_EVENT_PEER_REFUSED).status == SPL_ERROR_PERMISSION_DENIED);
    OK(spl_close(near.lane, near.endpoint));
}

static void no_token_means_the_environments(side near, side far) {
    spl_nixl_config nixl = with_token("");
    OK(open_with(&near, NULL, nixl));
    spl_endpoint_info listener = info_of(far);
    FAILS(PERMISSION_DENIED, spl_connect_blocking(near.lane, near.endpoint, listener.address, &patient, &near.peer));
    next_of_kind(far.lane, SPL_EVENT_PEER_REFUSED);
    OK(spl_close(near.lane, near.endpoint));
    nixl.token = NULL;
    OK(open_with(&near, NULL, nixl));
    OK(spl_connect_blocking(near.lane, near.endpoint, listener.address, &patient, &near.peer));
    next_of_kind(far.lane, SPL_EVENT_PEER_JOINED);
    OK(spl_close(near.lane, near.endpoint));
    next_of_kind(far.lane, SPL_EVENT_PEER_LEFT);
}

static void a_get_into_registered_memory_is_not_staged(side near, side far) {
    const spl_path paths[] = {SPL_PATH_NIXL_STAGED, SPL_PATH_NIXL, SPL_PATH_NIXL_STAGED};
    for (unsigned seed = 0; seed < 3; seed++) {
        spl_ticket ticket;
        fill(source, sizeof source, seed);
        OK(spl_put(far.lane, 1, far.endpoint, source, sizeof source, CPU, &patient, &ticket, NULL));
        OK(spl_get(near.lane, 2, near.endpoint, &ticket, destination, sizeof destination, CPU, &patient, NULL));
        CHECK(COMPLETES(near.lane, 2, SPL_OK).path == paths[seed] && is_filled(destination, sizeof destination, seed));
        COMPLETES(far.lane, 1, SPL_OK);
        if (seed == 0) OK(spl_register_memory(near.lane, near.endpoint, destination, sizeof destination, CPU));
        if (seed == 1) OK(spl_unregister_memory(near.lane, near.endpoint, destination, sizeof destination));
    }
}

static void metadata_connects_and_damage_is_refused(side near, side far) {
    spl_options by_nixl = patient;
    size_t len, written;
    by_nixl.path = SPL_PATH_NIXL;
    OK(spl_metadata(far.lane, far.endpoint, NULL, 0, &len));
    unsigned char *metadata = malloc(len);
    FAILS(TOO_SMALL, spl_metadata(far.lane, far.endpoint, metadata, len - 1, &written));
    OK(spl_metadata(far.lane, far.endpoint, metadata, len, &written));
    CHECK(written == len);
    INVALID("damaged", spl_connect_by_metadata_blocking(near.lane, near.endpoint, metadata, len - 1, &by_nixl, &near.peer));
    OK(spl_connect_by_metadata(near.lane, 1, near.endpoint, metadata, len, &by_nixl, NULL));
    free(metadata);
    near.peer = COMPLETES(near.lane, 1, SPL_OK).peer;

    spl_buffer *buffer;
    spl_buffer_info info = {.size = sizeof info};
    OK(spl_buffer_new_shareable(sizeof source, CPU, &buffer));
    OK(spl_buffer_get_info(buffer, &info));
    OK(spl_register_buffer(near.lane, near.endpoint, buffer));
    OK(spl_recv(near.lane, 2, near.peer, info.data, info.len, CPU, &patient, NULL));
    FAILS(NOT_READY, spl_unregister_buffer(near.lane, near.endpoint, buffer));
    OK(spl_accept_blocking(far.lane, far.endpoint, PATIENCE_NS, &far.peer));
    fill(source, sizeof source, 3);
    OK(spl_send(far.lane, 3, far.peer, source, sizeof source, CPU, NULL, &patient, NULL));
    CHECK(COMPLETES(near.lane, 2, SPL_OK).path == SPL_PATH_NIXL && is_filled(info.data, info.len, 3));
    COMPLETES(far.lane, 3, SPL_OK);
    OK(spl_unregister_buffer(near.lane, near.endpoint, buffer));
    spl_buffer_free(buffer);
}

int main(void) {
    setenv("SPINLANE_TOKEN", "secret\n", 1);
    if (spl_nixl_library(NULL, 0) != SPL_OK) fail(__FILE__, __LINE__, "loading NIXL");
    side near = bare_side(SPL_DRIVEN_BY_CALLER), far = bare_side(SPL_DRIVEN_BY_WORKER);
    spl_nixl_config listener = with_token("secret");
    listener.advertise = "localhost";
    OK(open_with(&far, "nixl://127.0.0.1:0", listener));
    RUN(the_library_names_its_path)();
    RUN(bad_settings_are_named)(near);
    RUN(a_listener_wants_its_token)(near, far);
    RUN(no_token_means_the_environments)(near, far);
    OK(open_with(&near, NULL, with_token("secret")));
    RUN(metadata_connects_and_damage_is_refused)(near, far);
    RUN(a_get_into_registered_memory_is_not_staged)(near, far);
    close_pair((pair){near, far});
    return 0;
}
