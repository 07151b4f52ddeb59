#include "controls.h"

#include "progress.h"

/* Bubbles are not used whole, and their lengths vary. */
#define SPARE_NS 10000000u
/* A trainer that idles this much longer than forecast has stalled, and the control is not near. */
#define STALLED_NS 1000000000u

static uint64_t deepest_ns;

void controls_measure_queue(fr_slot *slot) {
    uint64_t queued_ns = progress_read(slot).queued_ns, fading_ns = deepest_ns - deepest_ns / 256;
    deepest_ns = queued_ns > fading_ns ? queued_ns : fading_ns;
}

uint64_t controls_stop_queueing_ns(fr_page *page, uint64_t now_ns) {
    static uint64_t stopped_for_control;
    uint64_t control_at_ns = page->control_at_bubble_ns, idled_ns = page->bubble_total_ns;
    bool is_open = fr_epoch(page->word) % 2;
    if (is_open) {
        uint64_t open_ns = page->bubbles[page->bubble_count % FR_BUBBLE_RING].open_ns;
        idled_ns += now_ns > open_ns ? now_ns - open_ns : 0;
    }
    if (!control_at_ns || !deepest_ns || idled_ns > control_at_ns + STALLED_NS) return FR_FOREVER;
    bool gets_half = page->takes_turns && page->slice_us <= FR_DEFAULT_SLICE_US;
    uint64_t needed_ns = idled_ns + (deepest_ns + deepest_ns / 4) * (gets_half ? 2 : 1) + SPARE_NS;
    if (needed_ns >= control_at_ns) stopped_for_control = page->next_control;
    if (stopped_for_control == page->next_control) return 0;
    return is_open ? now_ns + control_at_ns - needed_ns : FR_FOREVER;
}
