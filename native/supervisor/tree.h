/* The process groups of everything that this process started, however it daemonised itself. */
#ifndef FREERIDE_TREE_H
#define FREERIDE_TREE_H

#include <stdbool.h>
#include <sys/types.h>

#define TREE_MAX_MEMBERS 4096

void tree_start(pid_t first_group);
/* Looks for new groups. One thread only; it reads /proc, so it stays off the path of a pause. */
void tree_rescan(void);
/* The processes of the last scan. Only the thread that scans may ask for their ids. */
size_t tree_size(void);
pid_t tree_member(size_t index);
/* Any thread. The letter that /proc has for a thread, such as R, or 0 if it is gone. */
char tree_state_of(pid_t thread);
/* Any thread. Groups found later get the last SIGSTOP too, unless a SIGCONT followed it. */
void tree_signal(int signal_number);

#endif
