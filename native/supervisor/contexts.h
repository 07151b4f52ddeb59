/* Sets the time slice of the task's CUDA contexts, from outside, so that it works while the task's host is stopped. */
#ifndef FREERIDE_CONTEXTS_H
#define FREERIDE_CONTEXTS_H

#include "page/page.h"

/* Before the task starts. If it fails, the task's contexts keep the driver's slice. */
void contexts_listen(fr_page *page, fr_slot *slot);
/* Starts the thread that makes the driver's calls, each of which takes most of a millisecond. */
void contexts_serve(void);
/* Any thread. It returns at once. 0 is the driver's own slice. */
void contexts_set_slice(uint32_t slice_us);
/* Once the task's processes are gone. Their GPU memory is free when it returns. */
void contexts_close(void);

#endif
