/* Copies between the GPU and the host's copy. What is not pinned passes through a few small pinned buffers, since the
 * driver's own staging has one thread. */
#ifndef FREERIDE_COPIER_H
#define FREERIDE_COPIER_H

#include "driver/driver.h"
#include "host_copy.h"

enum copier_direction { COPIER_TO_HOST, COPIER_TO_GPU };

/* In the current context, and early: a GPU that is full may have no room for another stream. */
bool copier_prepare(void);
/* False if it failed, or if `stops` said so. That may be NULL. */
bool copier_copy(enum copier_direction direction, CUdeviceptr on_gpu, host_copy on_host, size_t bytes,
                 bool (*stops)(void));

#endif
