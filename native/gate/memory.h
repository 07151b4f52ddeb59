/* Holds a task's processes, together, to the GPU memory that the agent allows them. */
#ifndef FREERIDE_MEMORY_H
#define FREERIDE_MEMORY_H

#include "page/page.h"

/* This process's. NULL if the task has too many processes on the GPU. */
fr_gpu_user *memory_entry(void);
/* False if there is no room for one more CUDA context. */
bool memory_admit_context(void);

#endif
