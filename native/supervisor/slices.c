#include "slices.h"

#include "contexts.h"

#define SHORTEST_US 1u
#define SILENCE_US 256u
#define LONG_US 16000u
/* An end that nobody foresees costs the trainer half a slice, so the slice is this small a part of the wait. */
#define WAIT_PER_SLICE 64u
/* A change of slice costs a bubble up to one turn of the trainer's. Only shorter bubbles than this feel that. */
#define SHORT_BUBBLE_NS 100000000u
#define LEASES_ON_ONE_STREAM 8u
/* With the shortest slice a kernel barely advances, and the switches to it take about a fifth of the trainer's time
 * until the next bubble. So it first has the driver's slice, at half of the GPU, until that has cost as much. */
#define PATIENCE_PERCENT 40u
#define TWO_TURNS_NS 6500000u
/* Before a bubble this near, a long kernel costs less with the shortest slice than with any other. */
#define SHORT_COMPUTATION_NS 50000000u
#define LONGEST_COMPUTATION_NS 1000000000u
#define OVERDUE_BUBBLE_NS 500000000u
#define GAPS_COMPARED 8u
#define LOOK_EVERY_NS 1000000u

/* With the driver's slices, a task stands still for 2 ms in every 4. */
#define CHECK_EVERY_NS 200000u
#define STALL_NS 1500000u
#define PROOF_NS 9000000u
#define STALLS_FOR_A_VERDICT 200u

static uint32_t epoch, stream_changes, leases_on_one_stream;

bool slices_is_long(fr_slot *slot) { return slot->slice_us >= LONG_US; }

bool slices_is_short(fr_slot *slot) { return slot->slice_us == SILENCE_US; }

bool slices_is_shortest(fr_slot *slot) { return slot->slice_us == SHORTEST_US; }

static bool may_work(fr_page *page) {
    return page->time_slices == FR_SLICES_UNTESTED || page->time_slices == FR_SLICES_WORK;
}

static void set(fr_page *page, uint32_t slice_us) { contexts_set_slice(may_work(page) ? slice_us : 0); }

/* Some GPUs accept the call and ignore it. The marks tell, at no cost to the GPU. */
static void check_the_effect(fr_page *page, fr_slot *slot, uint64_t now_ns) {
    static uint64_t signature, looked_ns, moved_ns, unbroken_since_ns;
    static unsigned stalls;
    progress seen = progress_read(slot);
    bool was_watched = now_ns - looked_ns < 2 * CHECK_EVERY_NS;
    looked_ns = now_ns;
    if (!was_watched || !seen.open) unbroken_since_ns = moved_ns = now_ns;
    if (now_ns - moved_ns >= STALL_NS) {
        stalls += seen.signature == signature && progress_is_busy(seen) && !seen.running_long;
        unbroken_since_ns = moved_ns = now_ns;
    }
    if (seen.signature != signature) moved_ns = now_ns;
    signature = seen.signature;
    if (now_ns - unbroken_since_ns >= PROOF_NS) page->time_slices = FR_SLICES_WORK;
    else if (stalls >= STALLS_FOR_A_VERDICT) page->time_slices = FR_SLICES_IGNORED;
}

/* For a wait that has outlasted its forecast, and whose end no notification will announce. */
static uint32_t overdue_slice_us(fr_page *page, uint64_t now_ns) {
    uint64_t waited_us = (now_ns - page->bubbles[page->bubble_count % FR_BUBBLE_RING].open_ns) / 1000;
    uint32_t slice_us = FR_DEFAULT_SLICE_US;
    while (slice_us < 4 * LONG_US && 2 * slice_us * WAIT_PER_SLICE <= waited_us) slice_us *= 2;
    return slice_us > FR_DEFAULT_SLICE_US ? slice_us : 0;
}

static unsigned process_count(fr_slot *slot) {
    unsigned count = 0;
    for (unsigned i = 0; i < FR_GPU_USERS; i++) count += slot->gpu_users[i].pid != 0;
    return count;
}

/* Any launch ends a silence, and then waits for the rest of the task's kernel or slice. A short slice costs little
 * while one context has the GPU to itself, but several would switch among themselves at each. */
static uint32_t silence_slice_us(fr_slot *slot) { return process_count(slot) <= 1 ? SILENCE_US : 0; }

static void count_the_streams(fr_slot *slot) {
    if (slot->stream_changes != stream_changes) leases_on_one_stream = 0;
    stream_changes = slot->stream_changes;
}

uint64_t slices_in_lease(fr_page *page, fr_slot *slot, uint64_t word, uint64_t now_ns) {
    leases_on_one_stream += epoch != fr_epoch(word);
    epoch = fr_epoch(word);
    count_the_streams(slot);
    if (page->silent_epoch == epoch) set(page, silence_slice_us(slot));
    else if (!page->takes_turns) set(page, 0);
    else if (page->extended_epoch == epoch && !page->is_notified) set(page, overdue_slice_us(page, now_ns));
    else set(page, (uint32_t)page->slice_us);

    if (page->time_slices != FR_SLICES_UNTESTED || !slices_is_long(slot) || !slot->lane_count) return FR_FOREVER;
    check_the_effect(page, slot, now_ns);
    return now_ns + CHECK_EVERY_NS;
}

/* The trainer's longest recent computation between two bubbles. */
static uint64_t computation_ns(fr_page *page) {
    uint64_t count = page->bubble_count, longest_ns = 0;
    for (uint64_t i = count > GAPS_COMPARED ? count - GAPS_COMPARED : 1; i < count; i++) {
        uint64_t open_ns = page->bubbles[i % FR_BUBBLE_RING].open_ns;
        uint64_t earlier_close_ns = page->bubbles[(i - 1) % FR_BUBBLE_RING].close_ns;
        if (open_ns > earlier_close_ns + longest_ns) longest_ns = open_ns - earlier_close_ns;
    }
    return longest_ns < LONGEST_COMPUTATION_NS ? longest_ns : LONGEST_COMPUTATION_NS;
}

/* How long after its lease work that is under way may go on with the driver's slice. */
static uint64_t patience_ns(fr_page *page, progress seen, lease_end ended) {
    if (!progress_is_busy(seen)) return seen.running && ended.was_abrupt ? TWO_TURNS_NS : 0;
    uint64_t length_ns = computation_ns(page);
    if (length_ns < SHORT_COMPUTATION_NS) return seen.running_long ? 0 : TWO_TURNS_NS;
    return length_ns / 100 * PATIENCE_PERCENT;
}

/* A context that is held at the gate gives its slice up. One whose stream waits for another stream does not. */
uint64_t slices_between_leases(fr_page *page, fr_slot *slot, lease_end ended, bool is_barred, uint64_t now_ns) {
    count_the_streams(slot);
    progress seen = progress_read(slot);
    uint64_t shortest_from_ns = ended.at_ns + patience_ns(page, seen, ended);
    /* With no bubble in sight, a kernel had better end. One that never does is then found to overrun. */
    uint64_t shortest_until_ns = shortest_from_ns + 2 * computation_ns(page) + OVERDUE_BUBBLE_NS;
    bool must_end = progress_is_busy(seen) && (is_barred || now_ns >= shortest_until_ns);
    if (must_end || now_ns < shortest_from_ns) {
        set(page, 0);
        return now_ns + LOOK_EVERY_NS;
    }
    bool has_one_stream = !stream_changes || leases_on_one_stream >= LEASES_ON_ONE_STREAM;
    bool is_held = has_one_stream && seen.open == 1 && seen.waiting == 1 && !seen.waiting_elsewhere;
    bool keeps_its_slice = is_held && !is_barred && page->longest_ns < SHORT_BUBBLE_NS && process_count(slot) <= 1;
    if (!is_held && (seen.open || !has_one_stream)) set(page, SHORTEST_US);
    else if (!may_work(page) || (!keeps_its_slice && !slices_is_shortest(slot))) set(page, 0);
    return progress_is_busy(seen) ? shortest_until_ns : FR_FOREVER;
}
