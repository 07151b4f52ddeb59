#include "gate.h"

#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "pieces.h"
#include "task.h"

/* A wait takes the GPU several microseconds, and a close costs the trainer up to a stride. */
#define LONGEST_STRIDE_NS 1000000u
#define BUBBLE_PER_STRIDE 200u
#define LANES 64u
#define EXIT_PATIENCE_NS 2000000000u

typedef struct {
    uintptr_t stream;
    fr_lane *marks;
    uint64_t since_wait_ns, last_key;
    uint32_t doorbell; /* as it read at the last wait */
    bool has_waited, has_copied;
} stream_state;

struct lane {
    /* Keeps the marks of two threads in the order of their places. The driver may block while it is held. */
    pthread_mutex_t lock;
    stream_state state;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static unsigned long long context_id;
static CUdeviceptr page_on_device;
static lane lanes[LANES]; /* zeros are an unlocked mutex */
static uintptr_t lane_streams[LANES], last_stream;
static unsigned next_lane;
static pid_t context_pid;

static _Noreturn void refuse(const char *what, CUresult result) {
    task_refuse("cannot gate this task: %s (CUDA error %d). The gate needs a driver for CUDA 12 or later; "
                "--no-gate runs without it.", what, result);
}

/* No stream wait holds the end of a context either, and an MPS client must not end with work in flight. */
static void end_in_a_bubble(void) {
    if (getpid() != context_pid) return;
    if (task.under_mps) DRIVER(cuCtxSynchronize, (void), );
    fr_await_lease(task.page, task.owner, FR_NEED_LONGEST, false, fr_now_ns() + EXIT_PATIENCE_NS);
}

static void register_page(void) {
    int mode = CU_STREAM_CAPTURE_MODE_RELAXED; /* the first launch of all may be a captured one */
    DRIVER(cuThreadExchangeStreamCaptureMode, (int *), &mode);
    CUresult result = DRIVER(cuMemHostRegister_v2, (void *, size_t, unsigned), task.page, FR_PAGE_BYTES,
                             CU_MEMHOSTREGISTER_PORTABLE_AND_DEVICEMAP);
    if (result == CUDA_SUCCESS || result == CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED)
        result = DRIVER(cuMemHostGetDevicePointer_v2, (CUdeviceptr *, void *, unsigned), &page_on_device,
                        task.page, 0);
    if (result != CUDA_SUCCESS) refuse("the GPU cannot map the page", result);
    DRIVER(cuThreadExchangeStreamCaptureMode, (int *), &mode);
}

/* A registration dies with its context. */
CUcontext gate_context(CUstream stream) {
    if (!task_find() || !task.gated) return NULL;
    CUcontext context = NULL, popped;
    unsigned long long id;
    if (DRIVER(cuStreamGetCtx, (CUstream, CUcontext *), stream, &context))
        DRIVER(cuCtxGetCurrent, (CUcontext *), &context); /* a green context's stream has no answer */
    if (!context) return NULL;
    CUresult result = DRIVER(cuCtxGetId, (CUcontext, unsigned long long *), context, &id);
    if (result == CUDA_ERROR_NOT_FOUND) refuse("the driver is too old", result);
    if (result != CUDA_SUCCESS) return NULL;
    pthread_mutex_lock(&lock);
    if (!page_on_device || id != context_id) {
        if (page_on_device) timing_forget_events();
        if (page_on_device || (pieces_context() && context != pieces_context())) pieces_stop_swapping();
        DRIVER(cuCtxPushCurrent_v2, (CUcontext), context);
        register_page();
        DRIVER(cuCtxPopCurrent_v2, (CUcontext *), &popped);
        if (!context_pid) atexit(end_in_a_bubble);
        context_pid = getpid();
        context_id = id;
    }
    pthread_mutex_unlock(&lock);
    return context;
}

void gate_note_stream_change(void) {
    if (!task_find()) return;
    task.slot->stream_changes++;
    bool keeps_a_long_slice = task.slot->slice_us > FR_DEFAULT_SLICE_US && fr_owner(task.page->word) != task.owner;
    if (keeps_a_long_slice) fr_doorbell_ring(&task.slot->doorbell);
}

static fr_lane *take_marks(void) {
    fr_lane *marks = &task.slot->lanes[1 + task.slot->lane_count++ % (FR_LANES - 1)];
    marks->marked_us = marks->queued_us;
    marks->reached = fr_mark(marks->queued_us, FR_MARK_DONE);
    marks->pid = (uint32_t)getpid();
    return marks;
}

/* Returns it locked. */
static lane *lane_of(CUstream stream) {
    pthread_mutex_lock(&lock);
    uintptr_t id = stream == CU_STREAM_PER_THREAD ? (uintptr_t)pthread_self() : (uintptr_t)stream;
    id = timing_hash(context_id, id) | 1; /* each context has default streams of its own */
    unsigned index = 0;
    while (index < LANES && lane_streams[index] != id) index++;
    if (index == LANES) lane_streams[index = next_lane++ % LANES] = id;
    bool has_changed = last_stream && last_stream != id;
    last_stream = id;
    pthread_mutex_unlock(&lock);

    if (has_changed) gate_note_stream_change();
    lane *found = &lanes[index];
    pthread_mutex_lock(&found->lock);
    if (found->state.stream != id) found->state = (stream_state){.stream = id, .marks = take_marks()};
    return found;
}

static CUstreamMemOp on_word(int operation, const volatile void *word, uint32_t value, unsigned flags) {
    CUdeviceptr offset = (CUdeviceptr)((const volatile char *)word - (const char *)task.page);
    return (CUstreamMemOp){.operation = operation, .address = page_on_device + offset, .value = value, .flags = flags};
}

static CUstreamMemOp write_mark(fr_lane *marks, uint32_t mark) {
    return on_word(CU_STREAM_MEM_OP_WRITE_VALUE_32, &marks->reached, mark, 0);
}

unsigned gate_write_wait(CUstreamMemOp operations[GATE_MOST_OPERATIONS], fr_lane *marks, uint32_t waiting_mark,
                         uint32_t running_mark, uint64_t cost_ns) {
    unsigned count = 0;
    operations[count++] = write_mark(marks, waiting_mark);
    operations[count++] = on_word(CU_STREAM_MEM_OP_WAIT_VALUE_32, task.page, task.owner, CU_STREAM_WAIT_VALUE_EQ);
    if (cost_ns >= TIMING_LONG_NS) {
        /* The safety margin covers a stride, and a launch's length varies a little. */
        uint32_t need = fr_lease_left((uint32_t)((cost_ns + cost_ns / 32 - GATE_STRIDE_NS) / 1000));
        operations[count++] =
            on_word(CU_STREAM_MEM_OP_WAIT_VALUE_32, &task.slot->lease_left, need, CU_STREAM_WAIT_VALUE_GEQ);
        if (!atomic_exchange(&task.slot->has_long_launches, 1)) fr_doorbell_ring(&task.slot->doorbell);
    }
    operations[count++] = write_mark(marks, running_mark);
    return count;
}

static void queue_operations(CUstream stream, CUstreamMemOp *operations, unsigned count) {
    CUresult result = DRIVER(cuStreamBatchMemOp_v2, (CUstream, unsigned, CUstreamMemOp *, unsigned), stream,
                             count, operations, 0);
    /* Any other error is the task's own (a fault), and its launch will report it. */
    if (result == CUDA_ERROR_NOT_SUPPORTED || result == CUDA_ERROR_NOT_FOUND || result == CUDA_ERROR_INVALID_VALUE)
        refuse("the GPU cannot wait on memory", result);
}

static void queue_wait(CUstream stream, stream_state *state, bool is_copy, uint64_t forecast_ns) {
    uint32_t place_us = state->marks->queued_us;
    bool is_long = !forecast_ns || forecast_ns >= TIMING_LONG_NS;
    uint32_t waiting = fr_mark(place_us, is_copy || state->has_copied ? FR_MARK_WAITING_ELSEWHERE : FR_MARK_WAITING);
    uint32_t running = fr_mark(place_us, is_long ? FR_MARK_RUNNING_LONG : FR_MARK_RUNNING);
    CUstreamMemOp operations[GATE_MOST_OPERATIONS];
    queue_operations(stream, operations, gate_write_wait(operations, state->marks, waiting, running, forecast_ns));
    state->marks->marked_us = place_us;
    state->since_wait_ns = 0;
    state->has_waited = true;
    state->has_copied = false;
}

/* The supervisor needs marks that are close together, until it has seen that time slices work. */
static uint64_t present_stride_ns(void) {
    uint64_t stride_ns = task.page->time_slices == FR_SLICES_WORK ? task.page->usual_ns / BUBBLE_PER_STRIDE : 0;
    return stride_ns < GATE_STRIDE_NS ? GATE_STRIDE_NS : stride_ns < LONGEST_STRIDE_NS ? stride_ns : LONGEST_STRIDE_NS;
}

gate_pass gate_enter(CUstream stream, bool per_thread, gate_work work) {
    stream = driver_stream(stream, per_thread);
    if (!gate_context(stream)) return (gate_pass){0};
    int capturing = 0;
    DRIVER(cuStreamIsCapturing, (CUstream, int *), stream, &capturing);
    if (capturing) return (gate_pass){0}; /* a graph gets its waits when it is instantiated */

    lane *lane = lane_of(stream);
    stream_state *state = &lane->state;
    launch_key key = {.own = work.key, .before = state->last_key};
    bool due = false;
    uint64_t forecast_ns = work.key == GATE_UNTIMED ? 0 : timing_forecast_ns(key, &due);
    /* Only beside a long launch does reading the arguments cost nothing. */
    if (forecast_ns >= TIMING_LONG_NS && (key.sizes = arguments_hash_sizes(work.arguments)))
        forecast_ns = timing_refine_ns(key, forecast_ns, &due);
    uint64_t stride_ns = present_stride_ns(), cost_ns = forecast_ns ? forecast_ns : stride_ns + work.self_gated_ns;
    uint32_t doorbell = task.slot->doorbell;
    /* After a close, an idle stream has no wait ahead of it, whatever is left of its stride. */
    bool unguarded = !state->has_waited || state->doorbell != doorbell;
    if (unguarded || state->since_wait_ns + cost_ns > stride_ns) queue_wait(stream, state, work.is_copy, forecast_ns);
    state->since_wait_ns += cost_ns;
    state->marks->queued_us += (uint32_t)(cost_ns / 1000) + 1;
    state->last_key = work.key;
    state->has_copied |= work.is_copy;
    state->doorbell = doorbell;
    pthread_mutex_unlock(&lane->lock);

    return (gate_pass){stream, due ? timing_start(key, stream) : NULL, cost_ns >= stride_ns ? lane : NULL};
}

void gate_leave(gate_pass pass) {
    timing_stop(pass.watch, pass.stream);
    if (!pass.lane_to_mark) return;
    pthread_mutex_lock(&pass.lane_to_mark->lock);
    fr_lane *marks = pass.lane_to_mark->state.marks;
    CUstreamMemOp operation = write_mark(marks, fr_mark(marks->queued_us, FR_MARK_DONE));
    queue_operations(pass.stream, &operation, 1);
    marks->marked_us = marks->queued_us;
    pthread_mutex_unlock(&pass.lane_to_mark->lock);
}

void gate_note_result(CUresult result) {
    bool is_fatal = result >= CUDA_ERROR_ILLEGAL_ADDRESS && result <= CUDA_ERROR_LAUNCH_FAILED;
    if (!is_fatal || !task.page) return;
    for (unsigned i = 0; i < FR_LANES; i++)
        if (task.slot->lanes[i].pid == (uint32_t)getpid()) task.slot->lanes[i].pid = 0;
}
