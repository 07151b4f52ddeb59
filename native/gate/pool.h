/* Plain and stream-ordered allocations, made of pieces that can be swapped. Mapping a piece is slow, so one that is
 * freed in stream order is kept for the next allocation, as the driver's own pools do. */
#ifndef FREERIDE_POOL_H
#define FREERIDE_POOL_H

#include "driver/driver.h"

/* Each returns false to leave the call to the driver. `stream` is NULL for a call that is in no stream's order. */
bool pool_allocate(CUdeviceptr *address, size_t bytes, CUstream stream, CUresult *result);
bool pool_free(CUdeviceptr address, CUstream stream, CUresult *result);
bool pool_has(CUdeviceptr address);
/* Releases the freed blocks that the GPU is done with. */
void pool_trim(void);
/* Waits for all of the context's work, and releases every freed block. False if the context has failed. */
bool pool_empty(void);
/* A plain allocation goes with its context. */
void pool_end_with_the_context(void);

#endif
