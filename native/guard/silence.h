/* For --lend-silent: tells the pages of this process's GPUs since when it has had no work for any of them. */
#ifndef FREERIDE_SILENCE_H
#define FREERIDE_SILENCE_H

#include "driver/driver.h"

bool silence_is_watched(void);
/* These two go around each call that queues GPU work. The first takes the GPUs back. */
void silence_enter(CUstream stream);
void silence_leave(void);

/* For the body of a wrapper. */
#define ENDING_SILENCE(stream, ...)                    \
    bool is_watched = silence_is_watched();            \
    if (is_watched) silence_enter((CUstream)(stream)); \
    __VA_ARGS__                                        \
    if (is_watched) silence_leave();

#endif
