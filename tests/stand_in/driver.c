/* A stand-in for libcuda.so.1, for machines with no GPU. Each stream is a thread that works through a
 * queue. A kernel is a pointer to its length in microseconds, and adds one to its first argument. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { KERNEL, WAIT, WRITE, RECORD, COPY };
enum { CAPACITY = 1 << 16, NOT_READY = 600, NOT_FOUND = 500, NOT_SUPPORTED = 801 };

typedef struct {
    int kind;
    void *address;
    const void *source;
    uint64_t value;
} operation;

typedef struct {
    operation queue[CAPACITY];
    _Atomic unsigned queued, done;
    int capturing, started;
    double clock_ms; /* kernel time only, so that timings do not depend on the test machine's load */
} stream;

typedef struct {
    _Atomic int ready;
    double clock_ms;
} event;

typedef struct {
    int operation;
    uint32_t *address;
    uint64_t value, rest[3];
} memory_operation;

static stream streams[8];
static unsigned stream_count = 2; /* 0 is the legacy stream, 1 the per-thread one */
_Atomic int stand_in_waits, stand_in_copies;

static void *work(void *argument) {
    stream *self = argument;
    for (;; self->done++) {
        while (self->done == self->queued) usleep(50);
        operation *next = &self->queue[self->done % CAPACITY];
        _Atomic uint32_t *word = next->address;
        if (next->kind == WAIT)
            while (*word != next->value) usleep(50);
        if (next->kind == WRITE) *word = (uint32_t)next->value;
        if (next->kind == COPY) memcpy(next->address, next->source, next->value);
        if (next->kind == KERNEL) {
            usleep((useconds_t)next->value);
            self->clock_ms += (double)next->value / 1000;
            ++*word;
        }
        if (next->kind == RECORD) {
            ((event *)next->address)->clock_ms = self->clock_ms;
            ((event *)next->address)->ready = 1;
        }
    }
    return NULL;
}

static stream graph;

static stream *find(void *handle, int per_thread) {
    uintptr_t number = (uintptr_t)handle;
    return number > 2 ? handle : &streams[number == 2 || (!number && per_thread)];
}

static int push(stream *target, operation next) {
    pthread_t thread;
    if (target->capturing) target = &graph;
    else if (!target->started++) pthread_create(&thread, NULL, work, target);
    target->queue[target->queued % CAPACITY] = next;
    target->queued++;
    return 0;
}

static int launch(void *kernel, void *handle, int per_thread, void **values) {
    return push(find(handle, per_thread), (operation){KERNEL, *(void **)values[0], NULL, *(uint64_t *)kernel});
}

#define SHAPE unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared
int cuLaunchKernel(void *kernel, SHAPE, void *handle, void **values, void **extra) {
    return launch(kernel, handle, 0, values);
}
int cuLaunchKernel_ptsz(void *kernel, SHAPE, void *handle, void **values, void **extra) {
    return launch(kernel, handle, 1, values);
}
int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t bytes, void *handle) {
    stand_in_copies++;
    return push(find(handle, 0), (operation){COPY, to, from, bytes});
}
int cuStreamBatchMemOp_v2(void *handle, unsigned count, memory_operation *batch, unsigned flags) {
    if (getenv("STAND_IN_NO_MEMORY_OPERATIONS")) return NOT_SUPPORTED;
    for (; count--; batch++) {
        stand_in_waits += batch->operation == 1;
        push(find(handle, 0), (operation){batch->operation == 1 ? WAIT : WRITE, batch->address, NULL, batch->value});
    }
    return 0;
}
int cuStreamCreate(void **handle, unsigned flags) { return *handle = &streams[stream_count++], 0; }
int cuStreamBeginCapture_v2(void *handle, int mode) { return find(handle, 0)->capturing = 1, 0; }
int cuStreamEndCapture(void *handle, void **made) { return *made = &graph, find(handle, 0)->capturing = 0; }
int cuStreamIsCapturing(void *handle, int *status) { return *status = find(handle, 0)->capturing, 0; }
int cuGraphLaunch(stream *made, void *handle) {
    for (unsigned i = 0; i < made->queued; i++) push(find(handle, 0), made->queue[i]);
    return 0;
}
int cuEventCreate(event **made, unsigned flags) { return *made = calloc(1, sizeof **made), 0; }
int cuEventRecord(event *mark, void *handle) {
    mark->ready = 0;
    return push(find(handle, 0), (operation){RECORD, mark, NULL, 0});
}
int cuEventQuery(event *mark) { return mark->ready ? 0 : NOT_READY; }
int cuEventSynchronize(event *mark) {
    while (!mark->ready) usleep(50);
    return 0;
}
int cuEventDestroy_v2(event *mark) { return free(mark), 0; }
int cuEventElapsedTime(float *ms, event *start, event *end) { return *ms = (float)(end->clock_ms - start->clock_ms), 0; }
int cuCtxRecordEvent(void *context, event *mark) { return cuEventRecord(mark, NULL); }
int cuCtxSynchronize(void) {
    for (unsigned i = 0; i < stream_count; i++)
        while (streams[i].done != streams[i].queued) usleep(50);
    return 0;
}
int cuCtxGetCurrent(void **context) { return *context = streams, 0; }
int cuStreamGetCtx(void *handle, void **context) { return cuCtxGetCurrent(context); }
int cuCtxGetId(void *context, unsigned long long *id) { return *id = 1, 0; }
int cuMemHostRegister_v2(void *memory, size_t bytes, unsigned flags) { return 0; }
int cuMemHostGetDevicePointer_v2(void **on_device, void *memory, unsigned flags) { return *on_device = memory, 0; }

/* Device memory is addresses that nothing lies behind. */
static uint64_t next_address = 4096;
int cuMemAlloc_v2(uint64_t *address, size_t bytes) { return *address = next_address++, 0; }
int cuMemAllocAsync(uint64_t *address, size_t bytes, void *handle) { return cuMemAlloc_v2(address, bytes); }
int cuMemCreate(uint64_t *handle, size_t bytes, void *kind, uint64_t flags) { return cuMemAlloc_v2(handle, bytes); }
int cuMemFree_v2(uint64_t address) { return 0; }
int cuMemFreeAsync(uint64_t address, void *handle) { return 0; }
int cuMemRelease(uint64_t handle) { return 0; }
int cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) { return *free_bytes = *total_bytes = 80ul << 30, 0; }

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, void *status) {
    *function = NULL;
    if (!strcmp(name, "cuLaunchKernel")) *function = flags & 2 ? (void *)cuLaunchKernel_ptsz : (void *)cuLaunchKernel;
    if (!strcmp(name, "cuGetProcAddress")) *function = (void *)cuGetProcAddress_v2;
    return *function ? 0 : NOT_FOUND;
}
