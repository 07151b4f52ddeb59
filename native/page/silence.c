/* A silence is a bubble that no hook has seen. The agent opens it once every launched program on the GPU has been idle
 * for long enough, and the first of them to launch anything closes it. The hooks may be at work beside them, so both
 * use compare-and-swap.
 *
 * A program notes that it has work and then looks for a silence. The agent opens one and then looks at the programs
 * again. So one of the two always sees the other, before any task is given the GPU.
 */
#include "page.h"

/* FR_FOREVER if any has work, and 0 if there is none. */
static uint64_t idle_since_ns(fr_page *page) {
    uint64_t latest_ns = 0;
    for (unsigned i = 0; i < FR_PROGRAMS; i++) {
        uint64_t since_ns = page->programs[i].idle_since_ns;
        if (since_ns > latest_ns) latest_ns = since_ns;
    }
    return latest_ns;
}

uint32_t fr_open_until_a_launch(fr_page *page) {
    uint64_t word = page->word;
    uint32_t epoch = fr_epoch(word) + 1;
    if (epoch % 2 == 0 || !atomic_compare_exchange_strong(&page->word, &word, fr_word(epoch, FR_NOBODY))) return 0;
    page->forecast_end_ns = page->erratic_after_ns = page->transfer_ns = page->takes_turns = page->is_notified = 0;
    page->silent_epoch = epoch;
    return epoch;
}

uint64_t fr_open_silence(fr_page *page) {
    uint64_t since_ns = idle_since_ns(page), now_ns = fr_now_ns();
    if (!since_ns || since_ns > now_ns || now_ns - since_ns < page->silent_after_ns) return 0;
    uint32_t epoch = fr_open_until_a_launch(page);
    if (!epoch) return 0;
    if (idle_since_ns(page) != since_ns) {
        fr_close_epoch(page, epoch);
        return 0;
    }
    fr_bubble *bubble = &page->bubbles[page->bubble_count % FR_BUBBLE_RING];
    bubble->open_ns = now_ns;
    bubble->forecast_ns = bubble->close_ns = 0;
    bubble->is_silence = 1;
    bubble->epoch = epoch;
    return since_ns;
}

void fr_end_silence(fr_page *page) { fr_close_epoch(page, (uint32_t)page->silent_epoch); }
