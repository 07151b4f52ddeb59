#include "gate.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../page.h"

/* The forecast GPU time between two waits: what a task may still run after a close. */
#define STRIDE_NS 300000u
#define LANES 64u
#define EXIT_CANNOT_GATE 70

typedef struct {
    uintptr_t stream;
    uint64_t since_wait_ns, last_key;
    uint32_t doorbell; /* as it read at the last wait */
    bool has_waited;
} lane;

static pthread_once_t page_once = PTHREAD_ONCE_INIT;
static fr_page *page; /* NULL outside a side task, where every call just passes through */
static fr_slot *slot;
static uint32_t owner;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static unsigned long long context_id;
static CUdeviceptr page_on_device;
static lane lanes[LANES];
static unsigned next_lane;

/* Running on without the gate would slow the trainer, and nobody would be told. */
static _Noreturn void refuse(const char *what, CUresult result) {
    fprintf(stderr, "freeride: cannot gate this task: %s (CUDA error %d). The gate needs a driver for "
            "CUDA 12 or later; --no-gate runs without it.\n", what, result);
    _exit(EXIT_CANNOT_GATE);
}

static void map_page(void) {
    if (!getenv("FREERIDE_PAGE")) return;
    if (!(page = fr_page_from_environment(&owner))) refuse("its page is gone", CUDA_SUCCESS);
    slot = fr_slot_of(page, owner);
}

static void register_page(void) {
    int mode = CU_STREAM_CAPTURE_MODE_RELAXED; /* the first launch of all may be a captured one */
    DRIVER(cuThreadExchangeStreamCaptureMode, (int *), &mode);
    CUresult result = DRIVER(cuMemHostRegister_v2, (void *, size_t, unsigned), page, FR_PAGE_BYTES,
                             CU_MEMHOSTREGISTER_PORTABLE_AND_DEVICEMAP);
    if (result == CUDA_SUCCESS || result == CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED)
        result = DRIVER(cuMemHostGetDevicePointer_v2, (CUdeviceptr *, void *, unsigned), &page_on_device, page, 0);
    if (result != CUDA_SUCCESS) refuse("the GPU cannot map the page", result);
    DRIVER(cuThreadExchangeStreamCaptureMode, (int *), &mode);
}

/* A registration dies with its context. False if there is no context, which the real call reports. */
static bool follow_context(CUstream stream) {
    CUcontext context = NULL;
    unsigned long long id;
    if (DRIVER(cuStreamGetCtx, (CUstream, CUcontext *), stream, &context))
        DRIVER(cuCtxGetCurrent, (CUcontext *), &context); /* a green context's stream has no answer */
    if (!context) return false;
    CUresult result = DRIVER(cuCtxGetId, (CUcontext, unsigned long long *), context, &id);
    if (result == CUDA_ERROR_NOT_FOUND) refuse("the driver is too old", result);
    if (result != CUDA_SUCCESS) return false;
    pthread_mutex_lock(&lock);
    if (!page_on_device || id != context_id) {
        if (page_on_device) timing_forget_events();
        DRIVER(cuCtxPushCurrent_v2, (CUcontext), context);
        register_page();
        DRIVER(cuCtxPopCurrent_v2, (CUcontext *), &context);
        context_id = id;
        memset(lanes, 0, sizeof lanes);
    }
    pthread_mutex_unlock(&lock);
    return true;
}

static lane *lane_of(CUstream stream) {
    uintptr_t id = stream == CU_STREAM_PER_THREAD ? (uintptr_t)pthread_self() : (uintptr_t)stream;
    for (unsigned i = 0; i < LANES; i++)
        if (lanes[i].stream == id) return &lanes[i];
    lane *reused = &lanes[next_lane++ % LANES];
    *reused = (lane){.stream = id};
    return reused;
}

static CUstreamMemOp write_mark(uint32_t mark) {
    CUdeviceptr address = page_on_device + (CUdeviceptr)((char *)&slot->gpu_mark - (char *)page);
    return (CUstreamMemOp){.operation = CU_STREAM_MEM_OP_WRITE_VALUE_32, .address = address, .value = mark};
}

static void queue_operations(CUstream stream, CUstreamMemOp *operations, unsigned count) {
    CUresult result = DRIVER(cuStreamBatchMemOp_v2, (CUstream, unsigned, CUstreamMemOp *, unsigned), stream,
                             count, operations, 0);
    /* Any other error is the task's own (a fault, a broken capture), and its launch will report it. */
    if (result == CUDA_ERROR_NOT_SUPPORTED || result == CUDA_ERROR_NOT_FOUND || result == CUDA_ERROR_INVALID_VALUE)
        refuse("the GPU cannot wait on memory", result);
}

static void queue_wait(CUstream stream) {
    uint32_t number = ++slot->gpu_queued;
    CUstreamMemOp operations[] = {
        write_mark(2 * number),
        {CU_STREAM_MEM_OP_WAIT_VALUE_32, page_on_device, owner, CU_STREAM_WAIT_VALUE_EQ, {0}},
        write_mark(2 * number + 1),
    };
    queue_operations(stream, operations, sizeof operations / sizeof *operations);
}

gate_pass gate_enter(CUstream stream, bool per_thread, uint64_t key) {
    pthread_once(&page_once, map_page);
    if (!stream) stream = per_thread ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY;
    if (!page || !follow_context(stream)) return (gate_pass){0};
    int capturing = 0;
    DRIVER(cuStreamIsCapturing, (CUstream, int *), stream, &capturing);

    pthread_mutex_lock(&lock);
    lane *lane = lane_of(stream);
    /* Libraries launch one kernel, with one grid, for many sizes. What ran before tells them apart. */
    uint64_t key_in_place = gate_hash(key, lane->last_key) | 1;
    bool due = false;
    uint64_t cost_ns = key == GATE_UNTIMED ? 0 : timing_forecast_ns(key_in_place, &due);
    if (!cost_ns) cost_ns = capturing && key != GATE_UNTIMED ? STRIDE_NS / 4 : STRIDE_NS;
    uint32_t doorbell = slot->doorbell;
    /* After a close, an idle stream has no wait ahead of it, whatever is left of its stride. */
    bool unguarded = !capturing && (!lane->has_waited || lane->doorbell != doorbell);
    bool must_wait = unguarded || lane->since_wait_ns + cost_ns > STRIDE_NS;
    lane->since_wait_ns = cost_ns + (must_wait ? 0 : lane->since_wait_ns);
    lane->last_key = key;
    lane->doorbell = doorbell;
    lane->has_waited = !capturing;
    pthread_mutex_unlock(&lock);

    if (must_wait) queue_wait(stream);
    return (gate_pass){stream, due && !capturing ? timing_start(key_in_place, stream) : NULL};
}

void gate_leave(gate_pass pass) { timing_stop(pass.watch, pass.stream); }

void gate_mark_end(gate_pass pass) {
    if (!pass.stream) return;
    CUstreamMemOp mark = write_mark(2 * ++slot->gpu_queued);
    queue_operations(pass.stream, &mark, 1);
}

void gate_await_long_bubble(void) {
    pthread_once(&page_once, map_page);
    while (page && !fr_await_lease(page, owner, FR_NEED_LONGEST, false, FR_FOREVER)) {}
}
