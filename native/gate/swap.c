#include "swap.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "copier.h"
#include "host_copy.h"
#include "memory.h"
#include "pieces.h"
#include "pool.h"
#include "task.h"

#define LOOK_AT_THE_HOST_COPY_NS 100000000u

enum door { OPEN, CLOSING, CLOSED };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static enum door door;
static int calls, captures;

static pthread_mutex_t pinning_lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic int pinning_pauses; /* a mutex alone would let the pinning take it again and again */

static bool is_prepared, is_out;
static pieces_size out;

bool swap_is_on(void) { return task_find() && task.swaps; }

void swap_enter(void) {
    if (!swap_is_on()) return;
    pthread_mutex_lock(&lock);
    while (door == CLOSED || (door == CLOSING && !captures)) pthread_cond_wait(&changed, &lock);
    calls++;
    pthread_mutex_unlock(&lock);
}

void swap_leave(void) {
    if (!task.swaps) return;
    pthread_mutex_lock(&lock);
    if (!--calls && door == CLOSING) pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
}

void swap_count_captures(int change) {
    pthread_mutex_lock(&lock);
    if (captures + change >= 0) captures += change;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
}

bool swap_has_captures(void) {
    pthread_mutex_lock(&lock);
    bool has_any = captures;
    pthread_mutex_unlock(&lock);
    return has_any;
}

void swap_pause_the_pinning(void) {
    pinning_pauses++;
    if (!task.swaps) return;
    pthread_mutex_lock(&pinning_lock);
    pthread_mutex_unlock(&pinning_lock);
}

void swap_resume_the_pinning(void) { pinning_pauses--; }

static void hold_the_calls(void) {
    pthread_mutex_lock(&lock);
    door = CLOSING;
    while (calls || captures) pthread_cond_wait(&changed, &lock);
    door = CLOSED;
    pthread_mutex_unlock(&lock);
}

static void let_the_calls_go_on(void) {
    pthread_mutex_lock(&lock);
    door = OPEN;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
}

/* The supervisor kills the task, which is queued again. */
static _Noreturn void give_up(enum fr_swap_failure failure) {
    task.slot->swap_failure = failure;
    fr_doorbell_ring(&task.slot->doorbell);
    for (;;) pause();
}

void swap_start_again_without(void) { give_up(FR_SWAP_SHARES_MEMORY); }

static bool is_called_off(void) {
    return task.slot->swap == FR_SWAP_LEAVING || task.slot->swap == FR_SWAP_OUT ||
           fr_now_ns() < task.page->memory_wanted_until_ns;
}

/* In both directions, the driver maps or releases one batch while the next or the last is being copied. */
static bool copy_out(host_copy on_host) {
    pieces_batch earlier = {0};
    for (pieces_batch batch; (batch = pieces_batch_after(earlier, COPIER_QUEUED_BYTES)).bytes; earlier = batch) {
        if (!pieces_open_window(&batch) || !copier_start(COPIER_TO_HOST, batch, on_host, NULL)) return false;
        pieces_close_window(earlier);
        if (!pieces_remove(earlier)) return false;
    }
    if (!copier_finish()) return false;
    pieces_close_window(earlier);
    return pieces_remove(earlier);
}

static bool copy_in(host_copy on_host) {
    pieces_batch earlier = {0}, batch;
    bool goes_on = true;
    for (; goes_on && (batch = pieces_batch_after(earlier, COPIER_QUEUED_BYTES)).bytes; earlier = batch) {
        goes_on = !is_called_off() && pieces_create(batch) && pieces_open_window(&batch) &&
                  copier_start(COPIER_TO_GPU, batch, on_host, is_called_off) && pieces_map(batch);
        if (!goes_on) copier_finish();
        pieces_close_window(earlier);
    }
    goes_on &= copier_finish();
    pieces_close_window(earlier);
    return goes_on;
}

static void move_out(fr_gpu_user *user) {
    if (!pieces_are_swappable()) return;
    if (!pool_empty()) give_up(FR_SWAP_FAILED);
    out = pieces_lay_out();
    if (!out.bytes) return;
    user->swapped_bytes = out.bytes;
    if (fr_swapped_bytes(task.slot) > task.slot->swap_room_bytes) give_up(FR_SWAP_FAILED);
    is_out = true;
    host_copy on_host = host_copy_take(out.bytes);
    if (!on_host.memory || !copy_out(on_host)) give_up(FR_SWAP_FAILED);
    user->bytes -= out.counted_bytes;
    user->swappable_bytes = 0;
}

/* The host keeps its copy to the end, so that a trainer which wants the memory meanwhile has it at once. */
static bool move_in(fr_gpu_user *user) {
    user->bytes += out.counted_bytes;
    user->swappable_bytes = out.bytes;
    if (!copy_in(host_copy_take(out.bytes))) {
        if (!pieces_remove((pieces_batch){.bytes = out.bytes})) give_up(FR_SWAP_FAILED);
        user->bytes -= out.counted_bytes;
        user->swappable_bytes = 0;
        return false;
    }
    host_copy_give_back_the_unpinned();
    is_out = false;
    user->swapped_bytes = 0;
    return true;
}

/* Returns when to do so again. */
static uint64_t fit_the_host_copy(void) {
    bool unpins = host_copy_has_too_much(), pins = false;
    if (unpins) hold_the_calls();
    pthread_mutex_lock(&pinning_lock);
    if (!pinning_pauses) {
        if (unpins) host_copy_unpin();
        else pins = host_copy_pin_more();
    }
    pthread_mutex_unlock(&pinning_lock);
    if (unpins) let_the_calls_go_on();
    return pins ? 0 : fr_now_ns() + LOOK_AT_THE_HOST_COPY_NS;
}

static void *keep_swapping(void *unused) {
    fr_slot *slot = task.slot;
    fr_gpu_user *user = memory_entry();
    DRIVER(cuCtxSetCurrent, (CUcontext), pieces_context());
    DRIVER(cuThreadExchangeStreamCaptureMode, (int *), &(int){CU_STREAM_CAPTURE_MODE_RELAXED});
    for (;;) {
        uint32_t seen = slot->swap_doorbell, swap = slot->swap;
        bool belongs_on_the_gpu = swap == FR_SWAP_NONE || swap == FR_SWAP_RETURNING;
        if (!belongs_on_the_gpu && !is_out) {
            hold_the_calls();
            move_out(user);
        } else if (belongs_on_the_gpu && is_out && !move_in(user)) {
            fr_swap(slot, swap, FR_SWAP_LEAVING);
        }
        bool runs = swap == FR_SWAP_NONE && !is_out;
        if (runs) let_the_calls_go_on();
        else fr_doorbell_ring(&slot->doorbell);
        fr_doorbell_wait(&slot->swap_doorbell, seen, runs ? fit_the_host_copy() : FR_FOREVER);
    }
    return unused;
}

/* CUDA does not work in a child that was forked after it was used. */
static void stop_swapping(void) { task.swaps = false; }

static void prepare(void) {
    if (!pieces_begin() || !copier_prepare() || !host_copy_prepare()) return;
    sigset_t all, earlier;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &earlier); /* the program's signals are not for it */
    pthread_t thread;
    is_prepared = !pthread_create(&thread, NULL, keep_swapping, NULL);
    pthread_sigmask(SIG_SETMASK, &earlier, NULL);
    pthread_atfork(NULL, NULL, stop_swapping);
    atexit(swap_pause_the_pinning);
}

bool swap_prepare(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    CUcontext context = NULL;
    if (!swap_is_on() || DRIVER(cuCtxGetCurrent, (CUcontext *), &context) || !context) return false;
    pthread_once(&once, prepare);
    return is_prepared && pieces_are_swappable() && context == pieces_context();
}
