/* Holds a task's processes, together, to the GPU memory that the agent allows them. */
#ifndef FREERIDE_MEMORY_H
#define FREERIDE_MEMORY_H

#include <stdbool.h>

/* False if there is no room for one more CUDA context. */
bool memory_admit_context(void);

#endif
