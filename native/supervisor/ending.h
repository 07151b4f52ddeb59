/* How a task is ended. Under MPS, a process that dies with GPU work in flight can hang every other client. */
#ifndef FREERIDE_ENDING_H
#define FREERIDE_ENDING_H

#include "page/page.h"

bool ending_is_under_mps(void);
/* In the task's first process: it dies with the supervisor, where that is safe. */
void ending_follow_the_supervisor(void);
/* Through the page, by the guard or the gate. */
bool ending_is_asked_for(fr_slot *slot);
/* Sends SIGTERM. False if no process would take notice, so that there is nothing to wait for. */
bool ending_ask(void);
/* Sends SIGKILL as soon as that is safe. It is called again and again, until no process is left. */
void ending_kill(fr_slot *slot);

#endif
