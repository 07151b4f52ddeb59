/* Chooses the task's time slice: how long it keeps the GPU while a kernel of the trainer's also wants it. */
#ifndef FREERIDE_SLICES_H
#define FREERIDE_SLICES_H

#include "progress.h"

typedef struct {
    uint64_t at_ns;
    bool was_abrupt; /* it came early, or in turns with the trainer, so any of the task's streams may be under way */
} lease_end;

/* In a lease. It returns when to be called again. */
uint64_t slices_in_lease(fr_page *page, fr_slot *slot, uint64_t word, uint64_t now_ns);
/* Outside a lease, once the safety margin has run out. It returns when to be called again. */
uint64_t slices_between_leases(fr_page *page, fr_slot *slot, lease_end ended, bool is_barred, uint64_t now_ns);
/* The task keeps the GPU for long enough that its work runs as it would alone. */
bool slices_is_long(fr_slot *slot);
/* The trainer gets its turn before the task's present kernel has ended. */
bool slices_is_short(fr_slot *slot);
/* The task's work barely advances while the trainer computes. */
bool slices_is_shortest(fr_slot *slot);

#endif
