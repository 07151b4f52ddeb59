#include "swapping.h"

/* The trainer waits meanwhile. After this long the task is killed instead. */
#define GUARDS_PATIENCE_NS 5000000000u

static void answer_the_guard(fr_slot *slot, enum fr_memory_request answer) {
    atomic_compare_exchange_strong(&slot->memory_request, &(uint32_t){FR_MEMORY_SWAP_WANTED}, answer);
}

uint64_t swapping_advance(fr_slot *slot, uint64_t now_ns) {
    static uint64_t give_up_ns;
    bool is_asked = slot->memory_request == FR_MEMORY_SWAP_WANTED;
    if (is_asked && !fr_swap(slot, FR_SWAP_NONE, FR_SWAP_LEAVING)) fr_swap(slot, FR_SWAP_RETURNING, FR_SWAP_LEAVING);
    if (slot->swap == FR_SWAP_LEAVING && !fr_swappable_bytes(slot)) fr_swap(slot, FR_SWAP_LEAVING, FR_SWAP_OUT);
    if (slot->swap == FR_SWAP_RETURNING && !fr_swapped_bytes(slot)) fr_swap(slot, FR_SWAP_RETURNING, FR_SWAP_NONE);

    if (is_asked && !give_up_ns) give_up_ns = now_ns + GUARDS_PATIENCE_NS;
    if (is_asked && slot->swap == FR_SWAP_OUT) answer_the_guard(slot, FR_MEMORY_NOT_WANTED);
    else if (is_asked && (now_ns >= give_up_ns || slot->frozen)) answer_the_guard(slot, FR_MEMORY_WANTED);
    else if (is_asked) return give_up_ns;
    give_up_ns = 0;
    return FR_FOREVER;
}
