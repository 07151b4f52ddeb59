#include "streams.h"

#include <pthread.h>
#include <time.h>

/* PyTorch has a pool of 128 for each GPU. */
#define MOST_STREAMS 1024u
#define EXIT_PATIENCE_S 2

typedef struct {
    _Atomic uintptr_t key; /* the stream, or for a default stream its context; 0 if the entry is free */
    CUstream stream;
    CUcontext context;
} entry;

/* Recursive, since a profiler may destroy its own streams from inside the call that ends a context. */
static pthread_mutex_t asking = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static pthread_mutex_t adding = PTHREAD_MUTEX_INITIALIZER;
static entry entries[MOST_STREAMS];
static _Atomic unsigned entry_count;
static _Atomic uint64_t devices;
static _Atomic bool has_lost_count, is_closed;

static entry *find(uintptr_t key) {
    for (unsigned i = 0, count = entry_count; i < count; i++)
        if (entries[i].key == key) return &entries[i];
    return NULL;
}

static CUcontext current_context(void) {
    CUcontext context = NULL;
    DRIVER(cuCtxGetCurrent, (CUcontext *), &context);
    return context;
}

static void add(uintptr_t key, CUstream stream, CUcontext context) {
    pthread_mutex_lock(&adding);
    if (!find(key)) {
        entry *made = find(0);
        if (!made && entry_count < MOST_STREAMS) made = &entries[entry_count++];
        if (made) {
            made->stream = stream;
            made->context = context;
            made->key = key;
        }
        if (!made) has_lost_count = true;
    }
    pthread_mutex_unlock(&adding);
}

/* No other thread can name a thread's own default stream, so the legacy stream, which waits for it, stands in. */
bool streams_note(CUstream stream) {
    bool is_default = !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
    uintptr_t key = (uintptr_t)(is_default ? current_context() : stream);
    if (!key || find(key)) return false;
    add(key, is_default ? CU_STREAM_LEGACY : stream, current_context());
    int device;
    if (DRIVER(cuCtxGetDevice, (int *), &device) || device >= STREAMS_MOST_DEVICES) return false;
    uint64_t bit = (uint64_t)1 << device;
    return !(atomic_fetch_or(&devices, bit) & bit);
}

uint64_t streams_devices(void) { return devices; }

static bool is_outside_a_capture(CUstream stream) {
    int status = 0;
    return !DRIVER(cuStreamIsCapturing, (CUstream, int *), stream, &status) && !status;
}

static bool is_dry(CUstream stream) { return !DRIVER(cuStreamQuery, (CUstream), stream); }

static bool holds_for_all(bool (*check)(CUstream)) {
    bool holds = true;
    for (unsigned i = 0; holds && i < entry_count; i++) {
        if (!entries[i].key) continue;
        DRIVER(cuCtxSetCurrent, (CUcontext), entries[i].context);
        holds = check(entries[i].stream);
    }
    DRIVER(cuCtxSetCurrent, (CUcontext), NULL);
    return holds;
}

/* Other streams can join a capture at any time, so none is asked while one lasts. */
bool streams_are_dry(void) {
    bool are_dry = streams_lock() && !has_lost_count && holds_for_all(is_outside_a_capture) && holds_for_all(is_dry);
    streams_unlock();
    return are_dry;
}

bool streams_lock(void) {
    pthread_mutex_lock(&asking);
    return !is_closed;
}

void streams_unlock(void) { pthread_mutex_unlock(&asking); }

void streams_forget(CUstream stream) {
    entry *found = find((uintptr_t)stream);
    if (found) found->key = 0;
}

void streams_forget_all(void) {
    for (unsigned i = 0; i < entry_count; i++) entries[i].key = 0;
}

void streams_close(void) {
    is_closed = true;
    if (!pthread_mutex_timedlock(&asking, &(struct timespec){.tv_sec = time(NULL) + EXIT_PATIENCE_S})) streams_unlock();
}
