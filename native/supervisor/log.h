/* Copies a task's output into numbered segments, of which only the last two are kept. */
#ifndef FREERIDE_LOG_H
#define FREERIDE_LOG_H

/* Returns when every writer has closed `source`. What the disk refuses is dropped, so the task goes on. */
void log_copy(int source, const char *prefix, unsigned long segment);

#endif
