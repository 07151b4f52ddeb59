#include "copier.h"

#include <pthread.h>
#include <string.h>

#define WORKERS 8u
#define WORKERS_IF_ALL_IS_PINNED 3u /* enough that the link never waits */
#define BUFFER_BYTES ((size_t)8 << 20) /* it divides what host_copy.c pins at a time */

typedef struct {
    CUstream stream;
    void *buffer;
} worker;

static CUcontext context;
static worker workers[WORKERS];
static struct {
    enum copier_direction direction;
    CUdeviceptr on_gpu;
    host_copy on_host;
    size_t bytes;
    bool (*stops)(void);
    _Atomic size_t taken_bytes;
    _Atomic bool has_failed;
} job;

bool copier_prepare(void) {
    int mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    DRIVER(cuThreadExchangeStreamCaptureMode, (int *), &mode);
    bool is_ready = !DRIVER(cuCtxGetCurrent, (CUcontext *), &context);
    for (worker *each = workers; is_ready && each < workers + WORKERS; each++)
        is_ready = !DRIVER(cuStreamCreate, (CUstream *, unsigned), &each->stream, CU_STREAM_NON_BLOCKING) &&
                   !DRIVER(cuMemAllocHost_v2, (void **, size_t), &each->buffer, BUFFER_BYTES);
    DRIVER(cuThreadExchangeStreamCaptureMode, (int *), &mode);
    return is_ready;
}

static bool copy_a_part(const worker *self, size_t offset, size_t bytes) {
    char *on_host = job.on_host.memory + offset;
    char *pinned = offset < job.on_host.pinned_bytes ? on_host : self->buffer;
    CUresult result;
    if (job.direction == COPIER_TO_GPU) {
        if (pinned != on_host) memcpy(pinned, on_host, bytes);
        result = DRIVER(cuMemcpyHtoDAsync_v2, (CUdeviceptr, const void *, size_t, CUstream), job.on_gpu + offset,
                        pinned, bytes, self->stream);
    } else {
        result = DRIVER(cuMemcpyDtoHAsync_v2, (void *, CUdeviceptr, size_t, CUstream), pinned, job.on_gpu + offset,
                        bytes, self->stream);
    }
    if (result != CUDA_SUCCESS || DRIVER(cuStreamSynchronize, (CUstream), self->stream)) return false;
    if (job.direction == COPIER_TO_HOST && pinned != on_host) memcpy(on_host, pinned, bytes);
    return true;
}

static void *work(void *self) {
    DRIVER(cuCtxSetCurrent, (CUcontext), context);
    for (size_t offset; !job.has_failed && (offset = atomic_fetch_add(&job.taken_bytes, BUFFER_BYTES)) < job.bytes;) {
        size_t bytes = job.bytes - offset < BUFFER_BYTES ? job.bytes - offset : BUFFER_BYTES;
        if ((job.stops && job.stops()) || !copy_a_part(self, offset, bytes)) job.has_failed = true;
    }
    return NULL;
}

bool copier_copy(enum copier_direction direction, CUdeviceptr on_gpu, host_copy on_host, size_t bytes,
                 bool (*stops)(void)) {
    job = (__typeof__(job)){direction, on_gpu, on_host, bytes, stops, 0, false};
    pthread_t threads[WORKERS];
    unsigned wanted = bytes <= on_host.pinned_bytes ? WORKERS_IF_ALL_IS_PINNED : WORKERS;
    unsigned started = 1; /* this thread is the first */
    while (started < wanted && !pthread_create(&threads[started], NULL, work, &workers[started])) started++;
    work(&workers[0]);
    while (--started) pthread_join(threads[started], NULL);
    return !job.has_failed;
}
