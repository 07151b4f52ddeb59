/* Copies between the GPU and the host's copy. What is not pinned passes through a few small pinned buffers, since the
 * driver's own staging has one thread. */
#ifndef FREERIDE_COPIER_H
#define FREERIDE_COPIER_H

#include "driver/driver.h"
#include "host_copy.h"
#include "pieces.h"

/* About 10 ms. Twice this may be under way when the bubble ends. */
#define COPIER_QUEUED_BYTES ((size_t)512 << 20)

enum copier_direction { COPIER_TO_HOST, COPIER_TO_GPU };

/* In the current context, and early: a GPU that is full may have no room for another stream. */
bool copier_prepare(void);
/* Copies a batch whose window is open. It returns when the earlier ones are done, with the end of this one under way.
 * False if it failed, or if `stops` said so. That may be NULL. */
bool copier_start(enum copier_direction direction, pieces_batch batch, host_copy on_host, bool (*stops)(void));
bool copier_finish(void);

#endif
