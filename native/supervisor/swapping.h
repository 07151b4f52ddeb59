/* Ends each step of a swap once all of the task's processes have taken it, and answers the guard. */
#ifndef FREERIDE_SWAPPING_H
#define FREERIDE_SWAPPING_H

#include "page/page.h"

/* The thread that enforces leases, each time it wakes. Returns when to look again. */
uint64_t swapping_advance(fr_page *page, fr_slot *slot, uint64_t now_ns);

#endif
