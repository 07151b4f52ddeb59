/* Learns how long each launch runs on the GPU, from events around a few of its runs. */
#ifndef FREERIDE_TIMING_H
#define FREERIDE_TIMING_H

#include <stdbool.h>

#include "driver.h"

typedef struct stopwatch stopwatch;

/* All are safe from any thread that has a current context. */
/* The forecast for the launch known as `key`, 0 if there is none. `due` asks for a new sample. */
uint64_t timing_forecast_ns(uint64_t key, bool *due);
/* NULL when every stopwatch is in use; timing_stop accepts that. */
stopwatch *timing_start(uint64_t key, CUstream stream);
void timing_stop(stopwatch *watch, CUstream stream);
/* Drops the events of a context that may be gone. */
void timing_forget_events(void);

#endif
