/* The GPU memory that can be swapped. It is made with the driver's virtual memory calls, so that a piece can be
 * released and made again while its addresses stay. The driver's handle then changes, so the program gets ours. */
#ifndef FREERIDE_PIECES_H
#define FREERIDE_PIECES_H

#include "driver/driver.h"

typedef struct {
    size_t bytes;
    uint64_t counted_bytes; /* what the program asked for, which memory.c has counted */
} pieces_size;

/* Once, in the context that will use them. False if the driver has no virtual memory. */
bool pieces_begin(void);
CUcontext pieces_context(void);
bool pieces_context_is_primary(void);
/* Only that context is waited for before a swap. So nothing is swapped once another has been used, or it has ended. */
bool pieces_are_swappable(void);
void pieces_stop_swapping(void);
/* What a piece for so many bytes takes, or 0 if they are too few for one. */
size_t pieces_rounded(size_t bytes);

/* These stand in for the driver's calls of the same names, and pass on what is not ours. */
CUresult pieces_mem_create(CUmemHandle *handle, size_t bytes, const CUmemAllocationProp *kind);
CUresult pieces_mem_release(CUmemHandle handle);
CUresult pieces_mem_map(CUdeviceptr address, size_t bytes, size_t offset, CUmemHandle handle, uint64_t flags);
CUresult pieces_mem_unmap(CUdeviceptr address, size_t bytes);
CUresult pieces_mem_set_access(CUdeviceptr address, size_t bytes, const CUmemAccessDesc *accesses, size_t count);
CUresult pieces_mem_retain(CUmemHandle *handle, CUdeviceptr address);
/* With `is_shared`, others may now use the piece, so it stays on the GPU. */
CUmemHandle pieces_drivers_handle(CUmemHandle handle, bool is_shared);
void pieces_share(CUdeviceptr address, size_t bytes);

/* A piece at addresses of its own, in place of a plain allocation. */
CUresult pieces_allocate(CUdeviceptr *address, size_t bytes);
void pieces_free(CUdeviceptr address, size_t bytes);
void pieces_recount(CUdeviceptr address, uint64_t counted_bytes);

/* Some pieces that lie in a row in the host's copy. */
typedef struct {
    size_t offset, bytes;
    CUdeviceptr window; /* 0 unless it is open */
} pieces_batch;

/* For a swap, while no other call is made. They concern the pieces that are not shared. This gives each its offset. */
pieces_size pieces_lay_out(void);
/* Of at least `least_bytes`, unless it is the last. After the last, it is empty. */
pieces_batch pieces_batch_after(pieces_batch earlier, size_t least_bytes);
/* Maps them a second time, in a row, since the program's own mappings may be partial or closed. */
bool pieces_open_window(pieces_batch *batch);
void pieces_close_window(pieces_batch batch);
/* Unmaps and releases whatever of it is on the GPU. */
bool pieces_remove(pieces_batch batch);
bool pieces_create(pieces_batch batch);
bool pieces_map(pieces_batch batch);

#endif
