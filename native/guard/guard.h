/* Preloaded into a trainer, so that side tasks never make it run out of GPU memory. It adds no GPU work. */
#ifndef FREERIDE_GUARD_H
#define FREERIDE_GUARD_H

#include <limits.h>

#include "page/page.h"

#define GUARD_CURRENT_DEVICE (-1)

/* One call that the driver has refused for want of memory. */
typedef struct {
    int device;
    uint64_t bytes; /* 0 if unknown */
    fr_page *page;
    uint64_t give_up_ns, tried_ns;
    uint64_t freed_ns; /* by when the driver has the memory of all who were asked; 0 while some are leaving */
    bool tried_beside_tasks;
    uint32_t opened_epoch; /* 0 unless it has lent the GPU for a swap */
} guard_request;

/* Asks side tasks for their memory, and waits until the call may succeed. False when the call is not worth making again. */
bool guard_make_room(guard_request *request);
/* After the last try. */
void guard_finish(guard_request *request);
/* What side tasks hold on the current context's GPU. */
uint64_t guard_side_bytes(void);
/* False if this process is no trainer, or the driver does not know the device. */
bool guard_page_path(int device, char path[PATH_MAX]);

#endif
