/* What the agent, the guard, a supervisor and its task's processes share of a swap. page.h has its steps. */
#include "page.h"

bool fr_swap(fr_slot *slot, uint32_t from, uint32_t to) {
    if (!atomic_compare_exchange_strong(&slot->swap, &from, to)) return false;
    fr_doorbell_ring(&slot->swap_doorbell);
    fr_doorbell_ring(&slot->doorbell);
    return true;
}

uint64_t fr_swappable_bytes(fr_slot *slot) {
    uint64_t bytes = 0;
    for (unsigned i = 0; i < FR_GPU_USERS; i++)
        if (slot->gpu_users[i].pid) bytes += slot->gpu_users[i].swappable_bytes;
    return bytes;
}

uint64_t fr_swapped_bytes(fr_slot *slot) {
    uint64_t bytes = 0;
    for (unsigned i = 0; i < FR_GPU_USERS; i++)
        if (slot->gpu_users[i].pid) bytes += slot->gpu_users[i].swapped_bytes;
    return bytes;
}
