/* Times how long the GPU runs on after a lease. The agent learns the task's safety margin from that. */
#ifndef FREERIDE_DRAIN_H
#define FREERIDE_DRAIN_H

#include "page/page.h"

typedef struct {
    bool active, is_recorded;
    uint32_t epoch;
    uint64_t signature, lease_end_ns, closed_ns, changed_ns;
} drain_watch;

drain_watch drain_begin(fr_page *page, fr_slot *slot, uint32_t epoch, uint64_t lease_end_ns, bool is_recorded);
/* Returns when to look again. */
uint64_t drain_poll(fr_slot *slot, drain_watch *watch);
/* With what has been seen so far. */
void drain_end(fr_slot *slot, drain_watch *watch);

#endif
