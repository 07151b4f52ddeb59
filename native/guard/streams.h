/* The streams on which this process has queued work. Asking the driver about them adds no GPU work. */
#ifndef FREERIDE_STREAMS_H
#define FREERIDE_STREAMS_H

#include "driver/driver.h"

#define STREAMS_MOST_DEVICES 64

/* Any thread. True if the stream is the first on its device. */
bool streams_note(CUstream stream);
/* A bit for each device that has had one. */
uint64_t streams_devices(void);
/* False while a graph is being captured, and whenever the driver does not say. */
bool streams_are_dry(void);

/* The driver is asked only under this lock. So it is held to begin a capture, which a question would spoil, and to
 * destroy what might be asked about. False once the process is on its way out; the lock is held all the same. */
bool streams_lock(void);
void streams_unlock(void);
/* These two need the lock. */
void streams_forget(CUstream stream);
void streams_forget_all(void);
/* At exit: the driver is asked nothing more. */
void streams_close(void);

#endif
