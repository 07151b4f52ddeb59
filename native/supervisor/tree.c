#include "tree.h"

#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_GROUPS 1024
#define MAX_DEPTH 4096

typedef struct {
    pid_t pid;
    bool ours;
} known_process;

/* The last scan, by rising pid as /proc lists them: a busy node's strangers are read only once. */
static known_process *known;
static size_t known_count;

static pthread_mutex_t groups_lock = PTHREAD_MUTEX_INITIALIZER;
static pid_t groups[MAX_GROUPS];
static size_t group_count;
static bool stopped;

static pid_t members[TREE_MAX_MEMBERS];
static _Atomic size_t member_count;

static pid_t parent_of(pid_t pid, char *state) {
    char path[48], line[512];
    snprintf(path, sizeof path, "/proc/%d/task/%d/stat", pid, pid); /* its own, not a sum over its threads */
    FILE *file = fopen(path, "re");
    if (!file) return -1;
    line[fread(line, 1, sizeof line - 1, file)] = '\0';
    fclose(file);
    const char *after_name = strrchr(line, ')');
    int parent;
    return after_name && sscanf(after_name, ") %c %d", state, &parent) == 2 ? parent : -1;
}

char tree_state_of(pid_t thread) {
    char state = 0;
    parent_of(thread, &state);
    return state;
}

/* 1 or 0, or -1 if an ancestor exited under us. We are a subreaper, so orphans stay below us. */
static int descends_from_us(pid_t pid, char *state) {
    for (int depth = 0; depth < MAX_DEPTH; depth++) {
        pid = parent_of(pid, depth ? &(char){0} : state);
        if (pid == getpid()) return 1;
        if (pid <= 0) return pid;
    }
    return -1;
}

/* Where the scheduler groups by session, it weighs sessions against each other first, and a new one starts with
 * full weight. The kernel allows only ten changes a second, so a refused one is tried again at the next scan. */
static void lower_session_weight(pid_t pid) {
    char text[64];
    snprintf(text, sizeof text, "/proc/%d/autogroup", pid);
    int file = open(text, O_RDWR | O_CLOEXEC);
    if (file < 0) return;
    ssize_t length = read(file, text, sizeof text - 1);
    text[length > 0 ? length : 0] = '\0';
    if (!strstr(text, "nice 19")) dprintf(file, "19");
    close(file);
}

static bool contains(const pid_t *list, size_t count, pid_t group) {
    for (size_t i = 0; i < count; i++)
        if (list[i] == group) return true;
    return false;
}

static void replace_groups(const pid_t *found, size_t count, bool any_is_stopped) {
    pthread_mutex_lock(&groups_lock);
    /* Known groups too, since anyone may have sent them either signal. */
    for (size_t i = 0; (stopped || any_is_stopped) && i < count; i++) kill(-found[i], stopped ? SIGSTOP : SIGCONT);
    memcpy(groups, found, count * sizeof *found);
    group_count = count;
    pthread_mutex_unlock(&groups_lock);
}

void tree_start(pid_t first_group) { replace_groups(&first_group, 1, false); }

void tree_rescan(void) {
    DIR *proc = opendir("/proc");
    if (!proc) return;
    known_process *seen = NULL;
    size_t seen_count = 0, capacity = 0, cursor = 0, found_count = 0, ours_count = 0;
    pid_t found[MAX_GROUPS];
    bool any_is_stopped = false;
    for (struct dirent *entry; (entry = readdir(proc));) {
        pid_t pid = atoi(entry->d_name);
        if (pid <= 0) continue;
        while (cursor < known_count && known[cursor].pid < pid) cursor++;
        bool known_stranger = cursor < known_count && known[cursor].pid == pid && !known[cursor].ours;
        char state = 0;
        /* Ours are checked every time, so that a reused pid is never signalled. */
        int ours = known_stranger ? 0 : descends_from_us(pid, &state);
        if (ours < 0) ours = descends_from_us(pid, &state);
        if (ours < 0) continue;
        any_is_stopped |= ours && state == 'T';
        pid_t group = ours ? getpgid(pid) : -1;
        if (group > 1 && group != getpgrp() && found_count < MAX_GROUPS && !contains(found, found_count, group)) {
            found[found_count++] = group;
            lower_session_weight(pid);
        }
        if (group > 1 && group != getpgrp() && ours_count < TREE_MAX_MEMBERS) members[ours_count++] = pid;
        if (seen_count == capacity) {
            known_process *grown = realloc(seen, (2 * capacity + 256) * sizeof *seen);
            if (!grown) continue;
            seen = grown;
            capacity = 2 * capacity + 256;
        }
        seen[seen_count++] = (known_process){pid, ours};
    }
    closedir(proc);
    free(known);
    known = seen;
    known_count = seen_count;
    member_count = ours_count;
    replace_groups(found, found_count, any_is_stopped);
}

size_t tree_size(void) { return member_count; }

pid_t tree_member(size_t index) { return members[index]; }

void tree_signal(int signal_number) {
    pthread_mutex_lock(&groups_lock);
    if (signal_number == SIGSTOP || signal_number == SIGCONT) stopped = signal_number == SIGSTOP;
    for (size_t i = 0; i < group_count; i++) kill(-groups[i], signal_number);
    pthread_mutex_unlock(&groups_lock);
}
