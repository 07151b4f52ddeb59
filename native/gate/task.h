/* The side task that this process belongs to. */
#ifndef FREERIDE_TASK_H
#define FREERIDE_TASK_H

#include "page/page.h"

typedef struct {
    fr_page *page;
    fr_slot *slot;
    uint32_t owner;
    bool gated, under_mps, swaps;
} side_task;

extern side_task task;

/* Fills in `task`. False outside a side task, where every call just passes through. */
bool task_find(void);
/* Ends the process: running on unchecked would slow the trainer, and nobody would be told. */
_Noreturn void task_refuse(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* A client that cannot reach its MPS daemon would run without it, in silence. */
void task_require_mps(int device);

#endif
