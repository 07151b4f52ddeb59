/* Puts waits on the page's owner into a task's streams, so that the GPU stops the task by itself. */
#ifndef FREERIDE_GATE_H
#define FREERIDE_GATE_H

#include "arguments.h"
#include "page/page.h"
#include "timing.h"

#define GATE_UNTIMED 0u /* the key of work whose length cannot be learned */
/* The forecast GPU time between two waits: what a task may still run after a close. It is more in long bubbles. */
#define GATE_STRIDE_NS 300000u
#define GATE_MOST_OPERATIONS 4u

typedef struct {
    uint64_t key; /* work with the same key takes the same time */
    kernel_arguments arguments; /* of a kernel, whose key may stand for several sizes */
    bool is_copy;
    uint64_t self_gated_ns; /* the length of a graph that has waits inside */
} gate_work;

typedef struct lane lane;

typedef struct {
    CUstream stream;
    stopwatch *watch;
    lane *lane_to_mark; /* the end of long or unknown work is marked, since no later wait may say so */
} gate_pass;

/* These two go around each call that queues GPU work. */
gate_pass gate_enter(CUstream stream, bool per_thread, gate_work work);
void gate_leave(gate_pass pass);
/* A stream that waits for another may keep its context on the GPU, so the supervisor has to know. */
void gate_note_stream_change(void);
/* After a fault the GPU writes no more marks, which must not be taken for a kernel that never ends. */
void gate_note_result(CUresult result);

/* Lets the stream's context reach the page. NULL if the work is not to be gated, or there is no context. */
CUcontext gate_context(CUstream stream);
/* Fills in one wait, ahead of `cost_ns` of work, and returns how many operations it has. */
unsigned gate_write_wait(CUstreamMemOp operations[GATE_MOST_OPERATIONS], fr_lane *marks, uint32_t waiting_mark,
                         uint32_t running_mark, uint64_t cost_ns);

#endif
