/* What the marks in a task's lanes say of its work on the GPU. */
#ifndef FREERIDE_PROGRESS_H
#define FREERIDE_PROGRESS_H

#include "page/page.h"

typedef struct {
    uint64_t signature; /* it changes whenever the GPU writes a mark */
    uint64_t queued_ns; /* forecast work that the GPU has not come to */
    uint32_t launched_us; /* forecast work that was ever queued; it wraps around */
    /* Counts of lanes. An open one has a mark queued that the GPU has not passed. */
    unsigned open, waiting, waiting_elsewhere, running, running_long;
    uint32_t busy_pid; /* a process whose work is surely under way, or 0 */
} progress;

/* Of one process, or of all for a `pid` of 0. */
progress progress_of(fr_slot *slot, uint32_t pid);

static inline progress progress_read(fr_slot *slot) { return progress_of(slot, 0); }

static inline bool progress_is_busy(progress seen) { return seen.busy_pid != 0; }

#endif
