#include "pool.h"

#include <pthread.h>
#include <stdlib.h>

#include "pieces.h"
#include "swap.h"

/* A block may be larger than asked for by this part, and the pool larger than the most that was in use. */
#define SPARE_PART 4u

typedef struct block {
    struct block *next;
    CUdeviceptr address;
    size_t bytes;
    bool is_free;
    CUstream stream; /* of a free block: NULL if only a wait for the whole context tells when the GPU is done with it */
    CUevent freed;
} block;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static block *blocks;
static size_t used_bytes, most_used_bytes, held_bytes;

static bool is_capturing(CUstream stream) {
    int status = 0;
    return stream && (DRIVER(cuStreamIsCapturing, (CUstream, int *), stream, &status) || status);
}

static CUresult wait_for_the_gpu(void) {
    CUcontext popped;
    DRIVER(cuCtxPushCurrent_v2, (CUcontext), pieces_context());
    CUresult result = DRIVER(cuCtxSynchronize, (void), );
    DRIVER(cuCtxPopCurrent_v2, (CUcontext *), &popped);
    return result;
}

/* The static functions from here on need the lock. */
static bool is_done(const block *each) {
    if (!each->is_free || !each->stream) return false;
    int mode = CU_STREAM_CAPTURE_MODE_RELAXED; /* or the query would spoil another stream's capture */
    DRIVER(cuThreadExchangeStreamCaptureMode, (int *), &mode);
    CUresult result = DRIVER(cuEventQuery, (CUevent), each->freed);
    DRIVER(cuThreadExchangeStreamCaptureMode, (int *), &mode);
    return result == CUDA_SUCCESS;
}

static block **link_to(CUdeviceptr address) {
    block **link = &blocks;
    while (*link && address - (*link)->address >= (*link)->bytes) link = &(*link)->next;
    return link;
}

static void release(block **link) {
    block *gone = *link;
    *link = gone->next;
    held_bytes -= gone->bytes;
    if (gone->freed) DRIVER(cuEventDestroy_v2, (CUevent), gone->freed);
    pieces_free(gone->address, gone->bytes);
    free(gone);
}

static void trim_to(size_t kept_bytes) {
    for (block **link = &blocks; *link && held_bytes > kept_bytes;) {
        if (is_done(*link)) release(link);
        else link = &(*link)->next;
    }
}

/* A stream's handle may stand for another stream by now, as a thread's default one does, so it waits all the same. */
static block *take_a_free_one(size_t bytes, CUstream stream) {
    block *best = NULL;
    for (block *each = blocks; each; each = each->next) {
        bool fits = each->is_free && each->bytes >= bytes && each->bytes <= bytes + bytes / SPARE_PART;
        if (!fits || (best && best->bytes <= each->bytes)) continue;
        if ((stream && each->stream == stream) || is_done(each)) best = each;
    }
    if (!best || is_done(best)) return best;
    return DRIVER(cuStreamWaitEvent, (CUstream, CUevent, unsigned), stream, best->freed, 0) ? NULL : best;
}

static CUresult take_a_new_one(size_t bytes, block **taken) {
    size_t allowed_bytes = most_used_bytes + most_used_bytes / SPARE_PART;
    trim_to(allowed_bytes > bytes ? allowed_bytes - bytes : 0);
    block *made = malloc(sizeof *made);
    CUdeviceptr address;
    CUresult result = made ? pieces_allocate(&address, bytes) : CUDA_ERROR_OUT_OF_MEMORY;
    if (result != CUDA_SUCCESS) {
        free(made);
        return result;
    }
    *made = (block){.next = blocks, .address = address, .bytes = bytes};
    *taken = blocks = made;
    held_bytes += bytes;
    return CUDA_SUCCESS;
}

static CUresult take(CUdeviceptr *address, size_t bytes, CUstream stream) {
    pthread_mutex_lock(&lock);
    block *taken = take_a_free_one(pieces_rounded(bytes), stream);
    CUresult result = taken ? CUDA_SUCCESS : take_a_new_one(pieces_rounded(bytes), &taken);
    if (result == CUDA_SUCCESS) {
        taken->is_free = false;
        used_bytes += taken->bytes;
        if (used_bytes > most_used_bytes) most_used_bytes = used_bytes;
        pieces_recount(*address = taken->address, bytes);
    }
    pthread_mutex_unlock(&lock);
    return result;
}

bool pool_allocate(CUdeviceptr *address, size_t bytes, CUstream stream, CUresult *result) {
    if (!address || !swap_prepare() || !pieces_rounded(bytes) || is_capturing(stream)) return false;
    *result = take(address, bytes, stream);
    if (*result == CUDA_ERROR_OUT_OF_MEMORY && !swap_has_captures() && pool_empty())
        *result = take(address, bytes, stream);
    return true;
}

static bool mark_the_free(block *freed, CUstream stream) {
    if (!freed->freed && DRIVER(cuEventCreate, (CUevent *, unsigned), &freed->freed, CU_EVENT_DISABLE_TIMING))
        return false;
    return !DRIVER(cuEventRecord, (CUevent, CUstream), freed->freed, stream);
}

bool pool_free(CUdeviceptr address, CUstream stream, CUresult *result) {
    if (!pool_has(address) || is_capturing(stream)) return false;
    bool is_at_once = !stream && !swap_has_captures();
    *result = is_at_once ? wait_for_the_gpu() : CUDA_SUCCESS;
    if (is_at_once && !pieces_are_swappable()) DRIVER(cuCtxSynchronize, (void), ); /* another context may use it */
    pthread_mutex_lock(&lock);
    block **link = link_to(address), *freed = *link;
    if (!freed || freed->address != address || freed->is_free) {
        *result = CUDA_ERROR_INVALID_VALUE;
    } else {
        used_bytes -= freed->bytes;
        freed->is_free = true;
        freed->stream = stream && mark_the_free(freed, stream) ? stream : NULL;
        pieces_recount(address, 0);
        if (is_at_once) release(link);
    }
    pthread_mutex_unlock(&lock);
    return true;
}

bool pool_has(CUdeviceptr address) {
    if (!swap_is_on()) return false;
    pthread_mutex_lock(&lock);
    bool has_it = *link_to(address);
    pthread_mutex_unlock(&lock);
    return has_it;
}

void pool_trim(void) {
    pthread_mutex_lock(&lock);
    trim_to(0);
    pthread_mutex_unlock(&lock);
}

/* Under the lock, so that no block is freed between the wait and its release. */
bool pool_empty(void) {
    pthread_mutex_lock(&lock);
    bool is_idle = wait_for_the_gpu() == CUDA_SUCCESS;
    for (block **link = &blocks; is_idle && *link;) {
        if ((*link)->is_free) release(link);
        else link = &(*link)->next;
    }
    pthread_mutex_unlock(&lock);
    return is_idle;
}

void pool_end_with_the_context(void) {
    pieces_stop_swapping();
    pthread_mutex_lock(&lock);
    while (blocks) {
        blocks->freed = NULL; /* its events have gone too */
        release(&blocks);
    }
    pthread_mutex_unlock(&lock);
}
