#include "swap.h"

#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include "copier.h"
#include "memory.h"
#include "pieces.h"
#include "pool.h"
#include "task.h"

enum door { OPEN, CLOSING, CLOSED };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static enum door door;
static int calls, captures;

static bool is_prepared;
static void *host_copy; /* while the memory is out */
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

static bool copy(enum copier_direction direction, bool (*stops)(void)) {
    CUdeviceptr window = pieces_open_window(out.bytes);
    bool is_copied = window && copier_copy(direction, window, host_copy, out.bytes, stops);
    if (window) pieces_close_window(window, out.bytes);
    return is_copied;
}

static void move_out(fr_gpu_user *user) {
    if (!pieces_are_swappable()) return;
    if (!pool_empty()) give_up(FR_SWAP_FAILED);
    out = pieces_measure();
    if (!out.bytes) return;
    user->swapped_bytes = out.bytes;
    if (fr_swapped_bytes(task.slot) > task.slot->swap_room_bytes) give_up(FR_SWAP_FAILED);
    host_copy = mmap(NULL, out.bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (host_copy == MAP_FAILED) give_up(FR_SWAP_FAILED);
    madvise(host_copy, out.bytes, MADV_HUGEPAGE);
    madvise(host_copy, out.bytes, MADV_DONTFORK);
    if (!copy(COPIER_TO_HOST, NULL) || !pieces_unmap()) give_up(FR_SWAP_FAILED);
    pieces_release();
    user->bytes -= out.counted_bytes;
    user->swappable_bytes = 0;
}

/* The host keeps its copy to the end, so that a trainer which wants the memory meanwhile has it at once. */
static bool move_in(fr_gpu_user *user) {
    user->bytes += out.counted_bytes;
    user->swappable_bytes = out.bytes;
    if (is_called_off() || !pieces_create(is_called_off) || !copy(COPIER_TO_GPU, is_called_off)) {
        pieces_release();
        user->bytes -= out.counted_bytes;
        user->swappable_bytes = 0;
        return false;
    }
    if (!pieces_map()) give_up(FR_SWAP_FAILED);
    munmap(host_copy, out.bytes);
    host_copy = NULL;
    user->swapped_bytes = 0;
    return true;
}

static void *keep_swapping(void *unused) {
    fr_slot *slot = task.slot;
    fr_gpu_user *user = memory_entry();
    DRIVER(cuCtxSetCurrent, (CUcontext), pieces_context());
    for (;;) {
        uint32_t seen = slot->swap_doorbell, swap = slot->swap;
        bool belongs_on_the_gpu = swap == FR_SWAP_NONE || swap == FR_SWAP_RETURNING;
        if (!belongs_on_the_gpu && !host_copy) {
            hold_the_calls();
            move_out(user);
        } else if (belongs_on_the_gpu && host_copy && !move_in(user)) {
            fr_swap(slot, swap, FR_SWAP_LEAVING);
        }
        if (swap == FR_SWAP_NONE && !host_copy) let_the_calls_go_on();
        fr_doorbell_ring(&slot->doorbell);
        fr_doorbell_wait(&slot->swap_doorbell, seen, FR_FOREVER);
    }
    return unused;
}

/* CUDA does not work in a child that was forked after it was used. */
static void stop_swapping(void) { task.swaps = false; }

static void prepare(void) {
    if (!pieces_begin() || !copier_prepare()) return;
    sigset_t all, earlier;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &earlier); /* the program's signals are not for it */
    pthread_t thread;
    is_prepared = !pthread_create(&thread, NULL, keep_swapping, NULL);
    pthread_sigmask(SIG_SETMASK, &earlier, NULL);
    pthread_atfork(NULL, NULL, stop_swapping);
}

bool swap_prepare(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    CUcontext context = NULL;
    if (!swap_is_on() || DRIVER(cuCtxGetCurrent, (CUcontext *), &context) || !context) return false;
    pthread_once(&once, prepare);
    return is_prepared && pieces_are_swappable() && context == pieces_context();
}
