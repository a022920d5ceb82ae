// The tests that need no GPU.
#include "harness.h"

int main(void) {
    test_arguments();
    test_lanes();
    test_causes();
    test_store(CPU);
    test_cache(CPU);
    for (uint32_t driven_by = SPL_DRIVEN_BY_CALLER; driven_by <= SPL_DRIVEN_BY_WORKER; driven_by++) {
        puts(driven_by == SPL_DRIVEN_BY_CALLER ? "driven by the caller:" : "driven by a worker:");
        test_channel(driven_by);
        test_tickets(driven_by);
        test_in_place(driven_by);
        test_blocks(driven_by);
        test_lease(driven_by);
        test_rpc(driven_by);
    }
    return 0;
}
