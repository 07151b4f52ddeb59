/* The host memory that a swap copies to. A copy to pinned memory is three times as fast as one to new pages, and takes
 * no cores. Pinning is slower than either, so it is done ahead, and kept while the host has plenty.
 *
 * Only the thread that swaps calls these. */
#ifndef FREERIDE_HOST_COPY_H
#define FREERIDE_HOST_COPY_H

#include "page/page.h"

/* Pinning one holds up the program's launches for about a millisecond. No copy may span two. */
#define HOST_COPY_CHUNK_BYTES ((size_t)32 << 20)

typedef struct {
    char *memory;
    size_t pinned_bytes; /* from its start */
} host_copy;

/* Takes addresses only. False if that fails. */
bool host_copy_prepare(void);
/* Makes it hold at least `bytes`. Its memory is NULL if that fails. */
host_copy host_copy_take(size_t bytes);
void host_copy_give_back_the_unpinned(void);

/* The rest is for when it holds nothing. This pins a little more, and returns false if there was no call to. */
bool host_copy_pin_more(void);
bool host_copy_has_too_much(void);
/* The driver may wait for the GPU in this, so the program's calls must be held. */
void host_copy_unpin(void);

#endif
