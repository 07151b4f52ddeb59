#include "preemption.h"

#include "progress.h"

#define POLL_NS 15000u
/* After one stream reaches a wait, how long another may take to follow it. */
#define QUIET_NS 300000u

/* The trainer's own time for a close is earlier than the moment we wake up to it. */
static uint64_t closed_at_ns(fr_page *page, uint32_t epoch, uint64_t now_ns) {
    fr_bubble *last = &page->bubbles[(page->bubble_count - 1) % FR_BUBBLE_RING];
    uint64_t close_ns = last->close_ns;
    return last->epoch == epoch && close_ns && close_ns < now_ns ? close_ns : now_ns;
}

preemption_watch preemption_begin(fr_page *page, fr_slot *slot, uint32_t epoch, uint64_t lease_end_ns,
                                  bool is_recorded) {
    progress seen = progress_read(slot);
    uint64_t now_ns = fr_now_ns();
    return (preemption_watch){seen.open > 0, is_recorded, epoch, seen.signature, lease_end_ns,
                              closed_at_ns(page, epoch, now_ns), now_ns};
}

uint64_t preemption_poll(fr_slot *slot, preemption_watch *watch) {
    if (!watch->active) return FR_FOREVER;
    progress seen = progress_read(slot);
    uint64_t now_ns = fr_now_ns();
    if (seen.signature != watch->signature || progress_is_busy(seen)) watch->changed_ns = now_ns;
    watch->signature = seen.signature;
    if (now_ns - watch->changed_ns < QUIET_NS) return now_ns + POLL_NS + (now_ns - watch->closed_ns) / 64;
    preemption_end(slot, watch);
    return FR_FOREVER;
}

void preemption_end(fr_slot *slot, preemption_watch *watch) {
    if (watch->active && watch->is_recorded) {
        fr_preemption *preemption = &slot->preemptions[slot->preemption_count % FR_PREEMPTION_RING];
        preemption->epoch = watch->epoch;
        preemption->lease_end_ns = watch->lease_end_ns;
        preemption->closed_ns = watch->closed_ns;
        preemption->idle_ns = watch->changed_ns;
        slot->preemption_count++;
    }
    watch->active = false;
}
