/* A stand-in for libcuda.so.1, for machines with no GPU. Each stream is a thread that works through a
 * queue. A kernel is a pointer to its length in microseconds, and adds one to its first argument. */
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { KERNEL, WAIT, WAIT_AT_LEAST, WRITE, RECORD, COPY };
enum { CAPACITY = 1 << 16, INVALID = 1, OUT_OF_MEMORY = 2, NOT_READY = 600, NOT_FOUND = 500, NOT_SUPPORTED = 801 };
enum { CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED = 901 };
enum { UPDATE_FAILURE = 910, KERNEL_NODE = 0, MEMORY_OPERATION_NODE = 12, CONDITIONAL_NODE = 13 };

typedef struct {
    int kind;
    void *address;
    const void *source;
    uint64_t value;
} operation;

/* A graph is a chain: a node runs after those that it has been put behind. */
typedef struct node {
    int type, count;
    operation operations[4];
    struct graph *owner, *body;
    struct node *before; /* set if it was added in front of another node */
} node;

typedef struct graph {
    node *nodes[1024];
    size_t count;
} graph;

typedef struct {
    operation queue[CAPACITY];
    _Atomic unsigned queued, done;
    graph *capturing;
    int started, is_destroyed, is_capture_spoiled;
    double clock_ms; /* kernel time only, so that timings do not depend on the test machine's load */
} stream;

typedef struct {
    _Atomic uint32_t reached, recorded; /* counts, since a wait is for the record that came before it */
    double clock_ms;
} event;

typedef struct {
    int operation;
    uint32_t *address;
    uint64_t value, flags, rest[2];
} memory_operation;

static stream streams[32];
static _Atomic unsigned stream_count = 2; /* 0 is the legacy stream, 1 the per-thread one */
_Atomic int stand_in_waits, stand_in_copies;

/* As on a GPU that ignores time slices, beside a spinning kernel. */
static void take_turns(uint64_t kernel_us) {
    static uint64_t used_us;
    if (!getenv("STAND_IN_TAKES_TURNS") || (used_us += kernel_us) < 2000) return;
    used_us = 0;
    usleep(2000);
}

static void *work(void *argument) {
    stream *self = argument;
    for (;; self->done++) {
        while (self->done == self->queued) usleep(50);
        operation *next = &self->queue[self->done % CAPACITY];
        _Atomic uint32_t *word = next->address;
        if (next->kind == WAIT)
            while (*word != next->value) usleep(50);
        if (next->kind == WAIT_AT_LEAST)
            while ((int32_t)(*word - (uint32_t)next->value) < 0) usleep(50);
        if (next->kind == KERNEL) take_turns(next->value);
        if (next->kind == WRITE) *word = (uint32_t)next->value;
        if (next->kind == COPY) memcpy(next->address, next->source, next->value);
        if (next->kind == KERNEL) {
            usleep((useconds_t)next->value);
            self->clock_ms += (double)next->value / 1000;
            ++*word;
        }
        if (next->kind == RECORD) {
            ((event *)next->address)->clock_ms = self->clock_ms;
            ((event *)next->address)->reached = (uint32_t)next->value;
        }
    }
    return NULL;
}

static node *add_node(graph *owner, int type) {
    node *made = owner->nodes[owner->count++] = calloc(1, sizeof *made);
    *made = (node){.type = type, .owner = owner};
    return made;
}

static stream *find(void *handle, int per_thread) {
    uintptr_t number = (uintptr_t)handle;
    return number > 2 ? handle : &streams[number == 2 || (!number && per_thread)];
}

static int push(stream *target, operation next) {
    pthread_t thread;
    if (target->capturing) {
        node *made = add_node(target->capturing, next.kind == KERNEL ? KERNEL_NODE : MEMORY_OPERATION_NODE);
        made->operations[made->count++] = next;
        return 0;
    }
    if (!target->started++) pthread_create(&thread, NULL, work, target);
    target->queue[target->queued % CAPACITY] = next;
    target->queued++;
    return 0;
}

#include "memory.c"
#include "virtual_memory.c"

/* Such a kernel takes its length as a second argument, and ignores a third. */
static int is_sized(void *kernel) { return *(uint64_t *)kernel == UINT64_MAX; }

int cuFuncGetParamInfo(void *kernel, size_t index, size_t *offset, size_t *bytes) {
    *offset = 8 * index;
    *bytes = 8;
    return index < (is_sized(kernel) ? 3 : 1) ? 0 : INVALID;
}

static int launch(void *kernel, void *handle, int per_thread, void **values) {
    static int is_loaded;
    if (!is_loaded && take_for("launch")) return OUT_OF_MEMORY;
    is_loaded = 1;
    uint64_t length_us = *(uint64_t *)(is_sized(kernel) ? values[1] : kernel);
    return push(find(handle, per_thread), (operation){KERNEL, *(void **)values[0], kernel, length_us});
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

int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t bytes, void *handle) {
    return push(find(handle, 0), (operation){COPY, to, from, bytes});
}

/* Each of the rarer copies counts as one, on the legacy stream, whatever it is given. */
_Atomic unsigned stand_in_rare_copies;
#define RARE(name) \
    int name() { return push(find(NULL, 0), (operation){KERNEL, &stand_in_rare_copies, NULL, 1}); }
RARE(cuMemcpyPeer) RARE(cuMemcpyPeerAsync) RARE(cuMemcpy3DPeer) RARE(cuMemcpy3DPeerAsync) RARE(cuMemcpyHtoA_v2)
RARE(cuMemcpyAtoH_v2) RARE(cuMemcpyHtoAAsync_v2) RARE(cuMemcpyAtoHAsync_v2) RARE(cuMemcpyDtoA_v2) RARE(cuMemcpyAtoD_v2)
RARE(cuMemcpyAtoA_v2) RARE(cuMemcpyBatchAsync) RARE(cuMemcpyBatchAsync_v2) RARE(cuMemcpy3DBatchAsync)
RARE(cuMemcpy3DBatchAsync_v2) RARE(cuMemcpyWithAttributesAsync) RARE(cuMemcpy3DWithAttributesAsync)
RARE(cuMemPrefetchAsync) RARE(cuMemPrefetchAsync_v2) RARE(cuMemPrefetchBatchAsync) RARE(cuMemBatchDecompressAsync)
RARE(cuMemDiscardAndPrefetchBatchAsync) RARE(cuFabricCpyBatchAsync) RARE(cuLaunchGrid) RARE(cuGraphUpload)

static operation from_memory_operation(const memory_operation *given) {
    int kind = given->operation != 1 ? WRITE : (uint32_t)given->flags ? WAIT : WAIT_AT_LEAST;
    stand_in_waits += kind == WAIT;
    return (operation){kind, given->address, NULL, given->value};
}
int cuStreamBatchMemOp_v2(void *handle, unsigned count, memory_operation *batch, unsigned flags) {
    if (getenv("STAND_IN_NO_MEMORY_OPERATIONS")) return NOT_SUPPORTED;
    for (; count--; batch++) push(find(handle, 0), from_memory_operation(batch));
    return 0;
}
int cuStreamCreate(void **handle, unsigned flags) { return *handle = &streams[stream_count++], 0; }
int cuStreamDestroy_v2(stream *target) { return target->is_destroyed = 1, 0; }
int cuStreamQuery(void *handle) {
    stream *target = find(handle, 0);
    if (target->is_destroyed) abort();
    if (target->capturing) return target->is_capture_spoiled = 1, CAPTURE_UNSUPPORTED;
    return target->done == target->queued ? 0 : NOT_READY;
}
int cuStreamSynchronize(void *handle) {
    while (cuStreamQuery(handle) == NOT_READY) usleep(50);
    return cuStreamQuery(handle);
}
int cuStreamWaitEvent(void *handle, event *mark, unsigned flags) {
    return push(find(handle, 0), (operation){WAIT_AT_LEAST, &mark->reached, NULL, mark->recorded});
}

#include "graphs.c"

int cuEventCreate(event **made, unsigned flags) { return *made = calloc(1, sizeof **made), 0; }
int cuEventRecord(event *mark, void *handle) {
    return push(find(handle, 0), (operation){RECORD, mark, NULL, ++mark->recorded});
}
int cuEventQuery(event *mark) { return mark->reached == mark->recorded ? 0 : NOT_READY; }
int cuEventSynchronize(event *mark) {
    while (cuEventQuery(mark)) usleep(50);
    return 0;
}
int cuEventDestroy_v2(event *mark) { return free(mark), 0; }
int cuEventElapsedTime(float *ms, event *start, event *end) { return *ms = (float)(end->clock_ms - start->clock_ms), 0; }
int cuCtxRecordEvent(void *context, event *mark) { return cuEventRecord(mark, NULL); }
int cuCtxSynchronize(void) {
    int result = 0;
    for (unsigned i = 0; i < stream_count; i++)
        if (!streams[i].is_destroyed) result |= cuStreamSynchronize(&streams[i]);
    return result;
}
int cuCtxGetCurrent(void **context) { return *context = streams, 0; }
int cuStreamGetCtx(void *handle, void **context) { return cuCtxGetCurrent(context); }
int cuCtxGetId(void *context, unsigned long long *id) { return *id = 1, 0; }
/* The gate's page is registered with flags, and memory for swaps without. STAND_IN_PINNING_MS makes that slow, and a
 * negative number makes it fail. A context that ends meanwhile crashes. */
static _Atomic int is_pinning;
int cuMemHostRegister_v2(void *memory, size_t bytes, unsigned flags) {
    int length_ms = flags ? 0 : atoi(getenv("STAND_IN_PINNING_MS") ?: "0");
    if (length_ms <= 0) return length_ms ? OUT_OF_MEMORY : 0;
    is_pinning = 1;
    usleep(length_ms * 1000);
    return is_pinning = 0;
}
int cuMemHostUnregister(void *memory) { return 0; }
int cuMemHostGetDevicePointer_v2(void **on_device, void *memory, unsigned flags) { return *on_device = memory, 0; }

int cuInit(unsigned flags) { return 0; }
int cuThreadExchangeStreamCaptureMode(int *mode) { return 0; }
int cuCtxGetDevice(int *device) { return *device = 0; }
/* The one GPU is number 0, whatever NVML says. */
int cuDeviceGetUuid_v2(unsigned char *uuid, int device) {
    return memset(uuid, atoi(getenv("CUDA_VISIBLE_DEVICES") ?: "0") ? 0xcd : 0xab, 16), 0;
}
int cuDriverGetVersion(int *version) { return *version = atoi(getenv("STAND_IN_VERSION") ?: "13000"), 0; }

/* As the real library does, it gives the new context its time slice. kernel.c takes that call. */
int cuCtxCreate_v2(void **context, unsigned flags, int device) {
    if (take_for("context")) return OUT_OF_MEMORY;
    const char *path = getenv("STAND_IN_SLICES");
    struct {
        uint32_t client, object, command, flags;
        uint64_t *slice_us;
        uint32_t bytes, status;
    } call = {1, 2, 0xa06c0103, 0, &(uint64_t){2048}, 8, 0};
    if (path) ioctl(open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600), 0xc020462a, &call);
    return cuCtxGetCurrent(context);
}
static int has_primary_context;
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { return *active = has_primary_context, 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) {
    int result = has_primary_context ? cuCtxGetCurrent(context) : cuCtxCreate_v2(context, 0, device);
    has_primary_context |= !result;
    return result;
}
int cuDevicePrimaryCtxReset_v2(int device) {
    if (is_pinning) abort();
    return has_primary_context = 0;
}
int cuModuleLoadData(void **module, const void *image) { return take_for("module"); }

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, void *status) {
    *function = NULL;
    if (!strcmp(name, "cuLaunchKernel")) *function = flags & 2 ? (void *)cuLaunchKernel_ptsz : (void *)cuLaunchKernel;
    if (!strcmp(name, "cuMemAlloc")) *function = version < 14000 ? (void *)cuMemAlloc_v2 : (void *)cuMemCreate;
    if (!strcmp(name, "cuGetProcAddress")) *function = (void *)cuGetProcAddress_v2;
    return *function ? 0 : NOT_FOUND;
}
