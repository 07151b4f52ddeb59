/* Moves this process's GPU memory to the host and back, when the page says so. The program notices only a delay.
 *
 * Its calls are first held, and what it has queued runs to the end. So no kernel can meet memory that has gone,
 * whatever streams, events and graphs it uses. */
#ifndef FREERIDE_SWAP_H
#define FREERIDE_SWAP_H

#include <stdbool.h>

bool swap_is_on(void);
/* These two go around each call that uses or describes GPU memory. The first waits until that is on the GPU. */
void swap_enter(void);
void swap_leave(void);
/* Between those two. Waiting for the GPU would spoil a capture, so a swap waits for its end. */
void swap_count_captures(int change);
bool swap_has_captures(void);
/* Between those two, before an allocation. False if this process's memory cannot be swapped. */
bool swap_prepare(void);
/* These two go around a call that may end the context, in which another thread pins host memory. */
void swap_pause_the_pinning(void);
void swap_resume_the_pinning(void);
/* The program needs something that only the driver's own allocations have, so it is started again with those. */
_Noreturn void swap_start_again_without(void);

#define UNSWAPPED(...) \
    swap_enter();      \
    __VA_ARGS__        \
    swap_leave();

#endif
