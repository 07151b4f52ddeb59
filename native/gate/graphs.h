/* Puts waits inside a task's CUDA graphs. */
#ifndef FREERIDE_GRAPHS_H
#define FREERIDE_GRAPHS_H

#include "gate.h"

/* What a launch of the graph is to the gate. One that has no waits inside is timed and fitted as one kernel is. */
gate_work graphs_work(CUgraphExec graph);

#endif
