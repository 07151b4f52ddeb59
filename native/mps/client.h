/* The client of an MPS control daemon, for the supervisor and for freeride/system/mps.py. A daemon is named by its
 * pipe directory. Each call blocks, for at most `patience_ms` after the daemon's last word. */
#ifndef FREERIDE_MPS_CLIENT_H
#define FREERIDE_MPS_CLIENT_H

#include "page/page.h"

#define FR_MPS_NO_ANSWER (-1)
#define FR_MPS_NO_DAEMON (-2)

typedef struct {
    int pid, server_pid;
} fr_mps_client;

/* Returns how many it found, or one of the two errors. */
FR_EXPORT int fr_mps_clients(const char *directory, int patience_ms, fr_mps_client *clients, int most);
/* Ends a client's GPU work. Until that has succeeded, killing the client could hang all the others. */
FR_EXPORT bool fr_mps_end_client(const char *directory, int patience_ms, int pid, int server_pid);
FR_EXPORT void fr_mps_quit(const char *directory, int patience_ms);

#endif
