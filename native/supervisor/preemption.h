/* Times how long the GPU runs on after a lease. The agent learns the task's safety margin from that. */
#ifndef FREERIDE_PREEMPTION_H
#define FREERIDE_PREEMPTION_H

#include "page/page.h"

typedef struct {
    bool active, is_recorded;
    uint32_t epoch;
    uint64_t signature, lease_end_ns, closed_ns, changed_ns;
} preemption_watch;

preemption_watch preemption_begin(fr_page *page, fr_slot *slot, uint32_t epoch, uint64_t lease_end_ns,
                                  bool is_recorded);
/* Returns when to look again. */
uint64_t preemption_poll(fr_slot *slot, preemption_watch *watch);
/* With what has been seen so far. */
void preemption_end(fr_slot *slot, preemption_watch *watch);

#endif
