/* Holds a task's processes, together, to the host memory that the agent allows them. It needs no cgroup. */
#ifndef FREERIDE_HOST_MEMORY_H
#define FREERIDE_HOST_MEMORY_H

#include "page/page.h"

/* Measures the tree's last scan, and sets host_refused_bytes if it is over. Returns how soon to look again. */
int memory_watch_ms(fr_slot *slot, int longest_ms);
/* Frees the GPU entries and the lanes of processes that are gone. */
void memory_forget_the_dead(fr_slot *slot);

#endif
