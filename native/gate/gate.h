/* Puts waits on the page's owner into a task's streams, so that the GPU stops the task by itself. */
#ifndef FREERIDE_GATE_H
#define FREERIDE_GATE_H

#include "timing.h"

#define GATE_UNTIMED 0u /* the key of work whose length cannot be learned */

typedef struct {
    CUstream stream;
    stopwatch *watch;
    uint32_t lane_to_mark; /* the end of long or unknown work is marked, since no later wait may say so */
} gate_pass;

static inline uint64_t gate_hash(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9e3779b97f4a7c15u;
    return hash ^ hash >> 29;
}

/* These two go around each call that queues GPU work. Work with the same key takes the same time. */
gate_pass gate_enter(CUstream stream, bool per_thread, uint64_t key);
void gate_leave(gate_pass pass);
/* After a fault the GPU writes no more marks, which must not be taken for a kernel that never ends. */
void gate_note_result(CUresult result);
/* Blocks the host until the longest bubble begins, for work that no stream wait can hold. */
void gate_await_long_bubble(void);

#endif
