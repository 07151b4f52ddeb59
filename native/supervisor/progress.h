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
} progress;

progress progress_read(fr_slot *slot);

/* Streams share one queue of the GPU, so those behind a wait stand still even if their last mark says running. */
static inline bool progress_is_busy(progress seen) { return seen.running && !seen.waiting; }

#endif
