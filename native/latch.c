/* Stops a trainer's stream in front of a call that is to be posted late, and lets it go on in time.
 *
 * At stop n the GPU writes n to `reached`, and waits until `opened` is n or more. The timer takes no lock and makes no
 * CUDA call, so nothing that the trainer's threads do, or fail to do, can keep a stop shut.
 */
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#include "page.h"

#define LATCH_BYTES 65536u
/* A stop that is given no time opens within the sum of these, which is less than the shortest wait that gets one. */
#define POLL_NS 1000000u
#define PATIENCE_NS 800000u

/* freeride/bus/native.py mirrors this layout. */
typedef struct {
    _Atomic uint32_t reached, opened;
    _Atomic uint32_t drawn; /* the last stop */
    _Atomic uint32_t timed; /* the stop that opens at open_at_ns */
    _Atomic uint64_t open_at_ns, opened_ns;
    _Atomic uint32_t doorbell;
} fr_latch;

static bool is_after(uint32_t stop, uint32_t other) { return (int32_t)(stop - other) > 0; }

static void open_up_to(fr_latch *latch, uint32_t stop) {
    for (uint32_t opened = latch->opened; is_after(stop, opened);) {
        latch->opened_ns = fr_now_ns();
        if (atomic_compare_exchange_strong(&latch->opened, &opened, stop)) return;
    }
}

static void *keep_time(void *argument) {
    fr_latch *latch = argument;
    prctl(PR_SET_NAME, "freeride-latch");
    prctl(PR_SET_TIMERSLACK, 1);
    uint32_t noticed = 0;
    uint64_t give_up_ns = 0;
    for (;;) {
        uint32_t seen = latch->doorbell, opened = latch->opened, timed = latch->timed, reached = latch->reached;
        uint64_t now_ns = fr_now_ns();
        if (reached != noticed) noticed = reached, give_up_ns = now_ns + PATIENCE_NS;
        bool is_timed = is_after(timed, opened);
        uint64_t open_ns = is_timed ? latch->open_at_ns : is_after(reached, opened) ? give_up_ns : FR_FOREVER;
        if (now_ns >= open_ns) open_up_to(latch, is_timed ? timed : reached);
        else if (open_ns == FR_FOREVER && latch->drawn != opened) fr_doorbell_wait(&latch->doorbell, seen, now_ns + POLL_NS);
        else fr_doorbell_wait(&latch->doorbell, seen, open_ns);
    }
    return NULL;
}

/* It lasts as long as the process, since a stream may still wait on it at exit. NULL on failure. */
FR_EXPORT fr_latch *fr_latch_make(void) {
    fr_latch *latch = mmap(NULL, LATCH_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (latch == MAP_FAILED) return NULL;
    sigset_t all, earlier;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &earlier); /* the trainer's signals are for its own threads */
    pthread_t timer;
    int error = pthread_create(&timer, NULL, keep_time, latch);
    pthread_sigmask(SIG_SETMASK, &earlier, NULL);
    if (error) munmap(latch, LATCH_BYTES);
    return error ? NULL : latch;
}

FR_EXPORT uint32_t fr_latch_draw(fr_latch *latch) {
    uint32_t stop = ++latch->drawn;
    fr_doorbell_ring(&latch->doorbell);
    return stop;
}

/* It may be called again, with a better time. Calls to it never overlap. */
FR_EXPORT void fr_latch_open_at(fr_latch *latch, uint32_t stop, uint64_t at_ns) {
    if (!is_after(stop, latch->opened)) return;
    latch->open_at_ns = at_ns;
    latch->timed = stop;
    if (at_ns <= fr_now_ns()) open_up_to(latch, stop);
    fr_doorbell_ring(&latch->doorbell);
}
