#include "copier.h"

#include <pthread.h>
#include <string.h>

#define WORKERS 8u
#define BUFFER_BYTES ((size_t)8 << 20)

typedef struct {
    CUstream stream;
    void *buffer;
} worker;

static CUcontext context;
static worker workers[WORKERS];
static struct {
    enum copier_direction direction;
    pieces_batch batch;
    char *on_host;
    bool (*stops)(void);
    _Atomic size_t next_offset;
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

static bool queue(CUstream stream, char *pinned, size_t offset, size_t bytes) {
    CUdeviceptr on_gpu = job.batch.window + offset - job.batch.offset;
    if (job.direction == COPIER_TO_GPU)
        return !DRIVER(cuMemcpyHtoDAsync_v2, (CUdeviceptr, const void *, size_t, CUstream), on_gpu, pinned, bytes,
                       stream);
    return !DRIVER(cuMemcpyDtoHAsync_v2, (void *, CUdeviceptr, size_t, CUstream), pinned, on_gpu, bytes, stream);
}

static bool wait_for(CUstream stream) { return !DRIVER(cuStreamSynchronize, (CUstream), stream); }

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

static bool is_stopped(void) { return job.stops && job.stops(); }

/* Two streams take turns, so that one has work while this waits for the other. The last turn is a whole one. */
static bool copy_straight(size_t offset, size_t end) {
    static unsigned turn;
    while (offset < end) {
        size_t turn_end = offset + (end - offset - 1) % COPIER_QUEUED_BYTES + 1;
        for (size_t bytes; offset < turn_end; offset += bytes) {
            bytes = least(turn_end - offset, HOST_COPY_CHUNK_BYTES - offset % HOST_COPY_CHUNK_BYTES);
            if (!queue(workers[turn].stream, job.on_host + offset, offset, bytes)) return false;
        }
        if (!wait_for(workers[turn ^= 1].stream) || is_stopped()) return false;
    }
    return true;
}

static bool copy_a_buffer(const worker *self, size_t offset, size_t bytes) {
    if (job.direction == COPIER_TO_GPU) memcpy(self->buffer, job.on_host + offset, bytes);
    if (!queue(self->stream, self->buffer, offset, bytes) || !wait_for(self->stream)) return false;
    if (job.direction == COPIER_TO_HOST) memcpy(job.on_host + offset, self->buffer, bytes);
    return true;
}

static void *work(void *self) {
    DRIVER(cuCtxSetCurrent, (CUcontext), context);
    size_t end = job.batch.offset + job.batch.bytes;
    for (size_t offset; !job.has_failed && (offset = atomic_fetch_add(&job.next_offset, BUFFER_BYTES)) < end;)
        if (is_stopped() || !copy_a_buffer(self, offset, least(end - offset, BUFFER_BYTES))) job.has_failed = true;
    return NULL;
}

static bool copy_through_the_buffers(size_t offset) {
    job.next_offset = offset;
    pthread_t threads[WORKERS];
    unsigned started = 1; /* this thread is the first */
    while (started < WORKERS && !pthread_create(&threads[started], NULL, work, &workers[started])) started++;
    work(&workers[0]);
    while (--started) pthread_join(threads[started], NULL);
    return !job.has_failed && copier_finish();
}

bool copier_start(enum copier_direction direction, pieces_batch batch, host_copy on_host, bool (*stops)(void)) {
    job = (__typeof__(job)){direction, batch, on_host.memory, stops, 0, false};
    size_t end = batch.offset + batch.bytes;
    size_t pinned_end = on_host.pinned_bytes > batch.offset ? least(on_host.pinned_bytes, end) : batch.offset;
    return copy_straight(batch.offset, pinned_end) && (pinned_end == end || copy_through_the_buffers(pinned_end));
}

bool copier_finish(void) {
    bool is_first_done = wait_for(workers[0].stream);
    return wait_for(workers[1].stream) && is_first_done;
}
