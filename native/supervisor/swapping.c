#include "swapping.h"

/* If the trainer still waits after this long, the task is killed instead. */
#define GUARDS_PATIENCE_NS 5000000000u
#define LOOK_AT_THE_GUARD_NS 20000000u

/* FR_MEMORY_SWAP_WANTED if there is none yet. A swap that nobody waits for goes on in the task's next bubbles. */
static enum fr_memory_request answer_for_the_guard(fr_page *page, fr_slot *slot, uint64_t asked_ns, uint64_t now_ns) {
    uint64_t wanted_until_ns = page->memory_wanted_until_ns; /* the guard moves it on for as long as it waits */
    if (slot->swap == FR_SWAP_OUT) return FR_MEMORY_NOT_WANTED;
    if (slot->frozen || wanted_until_ns >= asked_ns + GUARDS_PATIENCE_NS + FR_STILL_GROWING_NS) return FR_MEMORY_WANTED;
    bool has_gone_on = now_ns >= wanted_until_ns && now_ns >= asked_ns + FR_STILL_GROWING_NS;
    return has_gone_on ? FR_MEMORY_NOT_WANTED : FR_MEMORY_SWAP_WANTED;
}

uint64_t swapping_advance(fr_page *page, fr_slot *slot, uint64_t now_ns) {
    static uint64_t asked_ns;
    bool is_asked = slot->memory_request == FR_MEMORY_SWAP_WANTED;
    if (is_asked && !fr_swap(slot, FR_SWAP_NONE, FR_SWAP_LEAVING)) fr_swap(slot, FR_SWAP_RETURNING, FR_SWAP_LEAVING);
    if (slot->swap == FR_SWAP_LEAVING && !fr_swappable_bytes(slot)) fr_swap(slot, FR_SWAP_LEAVING, FR_SWAP_OUT);
    if (slot->swap == FR_SWAP_RETURNING && !fr_swapped_bytes(slot)) fr_swap(slot, FR_SWAP_RETURNING, FR_SWAP_NONE);

    if (is_asked) {
        if (!asked_ns) asked_ns = now_ns;
        enum fr_memory_request answer = answer_for_the_guard(page, slot, asked_ns, now_ns);
        if (answer == FR_MEMORY_SWAP_WANTED) return now_ns + LOOK_AT_THE_GUARD_NS;
        atomic_compare_exchange_strong(&slot->memory_request, &(uint32_t){FR_MEMORY_SWAP_WANTED}, answer);
    }
    asked_ns = 0;
    return FR_FOREVER;
}
