/* What the agent, the guard, a supervisor and its task's processes share of a swap. page.h has its steps. */
#include <stddef.h>

#include "page.h"

bool fr_swap(fr_slot *slot, uint32_t from, uint32_t to) {
    if (!atomic_compare_exchange_strong(&slot->swap, &from, to)) return false;
    fr_doorbell_ring(&slot->swap_doorbell);
    fr_doorbell_ring(&slot->doorbell);
    return true;
}

static uint64_t sum_over_the_users(fr_slot *slot, size_t field_offset) {
    uint64_t bytes = 0;
    for (fr_gpu_user *user = slot->gpu_users; user < slot->gpu_users + FR_GPU_USERS; user++)
        if (user->pid) bytes += *(_Atomic uint64_t *)((char *)user + field_offset);
    return bytes;
}

uint64_t fr_swappable_bytes(fr_slot *slot) { return sum_over_the_users(slot, offsetof(fr_gpu_user, swappable_bytes)); }

uint64_t fr_swapped_bytes(fr_slot *slot) { return sum_over_the_users(slot, offsetof(fr_gpu_user, swapped_bytes)); }

uint64_t fr_pinned_bytes(fr_slot *slot) { return sum_over_the_users(slot, offsetof(fr_gpu_user, pinned_bytes)); }
