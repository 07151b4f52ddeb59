#include "timing.h"

#include <pthread.h>
#include <string.h>

#define TABLE_SIZE 16384u
#define PROBES 8u
#define SAMPLES 3u
#define RESAMPLE_EVERY 512u
#define STOPWATCHES 1024u
#define COLLECT_EVERY 16u
/* Each change of context abandons its events, so a program that keeps changing is not timed. */
#define MAX_CONTEXT_CHANGES 8u

typedef struct {
    uint64_t key;
    uint32_t samples_ns[SAMPLES], sample_count, launches;
} history;

struct stopwatch {
    CUevent start, stop;
    launch_key key;
    _Atomic enum { RUNNING, STOPPED, SPOILED } state;
};

/* Held across event queries, which never block, but not across anything that queues work. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static history table[TABLE_SIZE];
static stopwatch stopwatches[STOPWATCHES];
static uint64_t started, collected, lookups;
static unsigned context_changes;

uint64_t timing_kernel_key(CUfunction kernel, const unsigned grid[3], const unsigned block[3], unsigned shared_bytes) {
    uint64_t key = timing_hash((uintptr_t)kernel, shared_bytes);
    for (int axis = 0; axis < 3; axis++) key = timing_hash(key, (uint64_t)grid[axis] << 32 | block[axis]);
    return key;
}

static uint64_t in_place(launch_key key) { return timing_hash(timing_hash(0, key.before), key.own) | 1; }

static uint64_t with_sizes(launch_key key) { return timing_hash(timing_hash(1, key.sizes), key.own) | 1; }

static history *history_of(uint64_t key) {
    history *coldest = NULL;
    for (unsigned probe = 0; probe < PROBES; probe++) {
        history *entry = &table[(key + probe) % TABLE_SIZE];
        if (entry->key == key) return entry;
        if (!coldest || entry->launches < coldest->launches) coldest = entry;
    }
    *coldest = (history){.key = key, .launches = 1};
    return coldest;
}

/* A sample can only be too long (a slow host, a lost time slice), so one outlier is ignored. */
static uint64_t typical_ns(const history *entry) {
    uint32_t a = entry->samples_ns[0], b = entry->samples_ns[1], c = entry->samples_ns[2];
    if (entry->sample_count < 2) return a;
    uint32_t low = a < b ? a : b, high = a < b ? b : a;
    if (entry->sample_count < SAMPLES) return low;
    return c < low ? low : c > high ? high : c;
}

static void add_sample(uint64_t key, uint32_t length_ns) {
    history *entry = history_of(key);
    entry->samples_ns[entry->sample_count++ % SAMPLES] = length_ns;
}

static void collect(void) {
    if (collected == started) return;
    /* In the default mode, a query would break a capture that is under way on any thread. */
    int mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    DRIVER(cuThreadExchangeStreamCaptureMode, (int *), &mode);
    for (; collected < started; collected++) {
        stopwatch *watch = &stopwatches[collected % STOPWATCHES];
        if (watch->state == SPOILED) continue;
        if (watch->state == RUNNING || DRIVER(cuEventQuery, (CUevent), watch->stop) == CUDA_ERROR_NOT_READY) break;
        float ms;
        if (DRIVER(cuEventElapsedTime, (float *, CUevent, CUevent), &ms, watch->start, watch->stop)) continue;
        uint32_t length_ns = ms < 4000 ? (uint32_t)(ms * 1e6f) + 1 : UINT32_MAX;
        add_sample(in_place(watch->key), length_ns);
        add_sample(watch->key.own, length_ns);
        if (watch->key.sizes) add_sample(with_sizes(watch->key), length_ns);
    }
    DRIVER(cuThreadExchangeStreamCaptureMode, (int *), &mode);
}

/* Counts one more launch, and returns a copy of its history. */
static history look_up(uint64_t key, bool *due) {
    pthread_mutex_lock(&lock);
    if (++lookups % COLLECT_EVERY == 0 || history_of(key)->sample_count < SAMPLES) collect();
    history *entry = history_of(key);
    /* The key staggers the samples, so that no single step pays for all of them. */
    uint32_t launches = ++entry->launches;
    *due |= (launches + (key >> 32)) % RESAMPLE_EVERY == 0 || entry->sample_count < SAMPLES;
    /* The first samples are the likeliest to be too long, and a long launch is the cheapest to time. */
    *due |= !(launches & (launches - 1)) || (typical_ns(entry) >= TIMING_LONG_NS && launches % 2);
    history found = *entry;
    pthread_mutex_unlock(&lock);
    return found;
}

uint64_t timing_forecast_ns(launch_key key, bool *due) {
    history found = look_up(in_place(key), due);
    return typical_ns(&found);
}

uint64_t timing_refine_ns(launch_key key, uint64_t forecast_ns, bool *due) {
    history found = look_up(with_sizes(key), due);
    return found.sample_count < 2 ? forecast_ns : typical_ns(&found);
}

/* Such a launch has only run in a warm-up, where its module was loaded and the host kept the GPU waiting. */
static uint64_t shortest_ns(const history *entry) {
    uint32_t length_ns = entry->samples_ns[0];
    for (uint32_t i = 1; i < SAMPLES && i < entry->sample_count; i++)
        if (entry->samples_ns[i] < length_ns) length_ns = entry->samples_ns[i];
    return length_ns;
}

uint64_t timing_recall_ns(launch_key key) {
    pthread_mutex_lock(&lock);
    collect();
    const history *entry = history_of(in_place(key));
    if (entry->sample_count < SAMPLES) entry = history_of(key.own);
    uint64_t length_ns = shortest_ns(entry);
    if (entry->sample_count < 2 && length_ns >= TIMING_LONG_NS) length_ns = 0; /* one sample proves no such thing */
    pthread_mutex_unlock(&lock);
    return length_ns;
}

static bool record(CUevent *event, CUstream stream) {
    if (!*event && DRIVER(cuEventCreate, (CUevent *, unsigned), event, 0)) return false;
    return DRIVER(cuEventRecord, (CUevent, CUstream), *event, stream) == CUDA_SUCCESS;
}

stopwatch *timing_start(launch_key key, CUstream stream) {
    stopwatch *watch = NULL;
    pthread_mutex_lock(&lock);
    if (started - collected < STOPWATCHES && context_changes <= MAX_CONTEXT_CHANGES) {
        watch = &stopwatches[started++ % STOPWATCHES];
        watch->key = key;
        watch->state = RUNNING;
    }
    pthread_mutex_unlock(&lock);
    if (!watch || record(&watch->start, stream)) return watch;
    watch->state = SPOILED;
    return NULL;
}

void timing_stop(stopwatch *watch, CUstream stream) {
    if (watch) watch->state = record(&watch->stop, stream) ? STOPPED : SPOILED;
}

void timing_forget_events(void) {
    pthread_mutex_lock(&lock);
    memset(stopwatches, 0, sizeof stopwatches);
    collected = started;
    context_changes++;
    pthread_mutex_unlock(&lock);
}
