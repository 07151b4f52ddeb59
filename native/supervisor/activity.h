/* Tells whether a task has work for its device, and keeps the slot's `is_idle` and `used_ns`.
 *
 * On a GPU, work is what the gate has seen launched. On a core, it is processor time. A task that the gate does not
 * watch on a GPU is taken to have work always.
 */
#ifndef FREERIDE_ACTIVITY_H
#define FREERIDE_ACTIVITY_H

#include "page/page.h"

#define ACTIVITY_LOOK_NS 4000000u

enum activity_source { ACTIVITY_UNSEEN, ACTIVITY_OF_THE_GPU, ACTIVITY_OF_THE_CORE };

/* The thread that scans the task's processes, after each scan. */
void activity_note_processes(void);
/* The thread that enforces leases. Since its last call the task could run for `ran_ns`, and had a lease for
 * `leased_ns` of that. Returns whether `is_idle` has changed. */
bool activity_update(fr_slot *slot, enum activity_source source, uint64_t ran_ns, uint64_t leased_ns);

#endif
