/* Learns how long each launch runs on the GPU, from events around a few of its runs. */
#ifndef FREERIDE_TIMING_H
#define FREERIDE_TIMING_H

#include <stdbool.h>

#include "driver/driver.h"

/* Such a launch starts only if the lease has room for it, so the safety margin need not cover it. */
#define TIMING_LONG_NS 450000u

typedef struct stopwatch stopwatch;

static inline uint64_t timing_hash(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9e3779b97f4a7c15u;
    return hash ^ hash >> 29;
}

uint64_t timing_kernel_key(CUfunction kernel, const unsigned grid[3], const unsigned block[3], unsigned shared_bytes);

/* Libraries launch one kernel, with one grid, for many sizes. What ran before tells most of them apart. */
typedef struct {
    uint64_t own, before;
    uint64_t sizes; /* a hash of those among its arguments; 0 unless they have been read */
} launch_key;

/* All are safe from any thread that has a current context. */
/* The forecast for a launch, 0 if there is none. `due` asks for a new sample. */
uint64_t timing_forecast_ns(launch_key key, bool *due);
/* The forecast for a launch of just these sizes, or `forecast_ns` until there is one. It may set `due`. */
uint64_t timing_refine_ns(launch_key key, uint64_t forecast_ns, bool *due);
/* For a graph's node, which cannot be timed: what the same launch took here or, failing that, anywhere. */
uint64_t timing_recall_ns(launch_key key);
/* NULL when every stopwatch is in use; timing_stop accepts that. */
stopwatch *timing_start(launch_key key, CUstream stream);
void timing_stop(stopwatch *watch, CUstream stream);
/* Drops the events of a context that may be gone. */
void timing_forget_events(void);

#endif
