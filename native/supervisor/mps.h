/* Killing an MPS client with work in flight can hang every other client, the trainer among them. */
#ifndef FREERIDE_MPS_H
#define FREERIDE_MPS_H

#include <stdbool.h>

/* Has the daemon end the contexts of the tree's clients. Only if this is true may they be killed. */
bool mps_end_clients(void);
/* Sends SIGTERM to the processes that handle it. False if none does. */
bool mps_ask_to_end(void);

#endif
