/* Empties the task's queue ahead of each control iteration. A queue that is held at the gate might slow the
 * trainer, and controls that had one too could not show it. */
#ifndef FREERIDE_CONTROLS_H
#define FREERIDE_CONTROLS_H

#include "page/page.h"

/* At the start and the end of a lease. */
void controls_measure_queue(fr_slot *slot);
/* When the task's host must stop queueing work, for the bubbles that are left to finish it. It may lie in the past. */
uint64_t controls_stop_queueing_ns(fr_page *page, uint64_t now_ns);

#endif
