#include "activity.h"

#include <dirent.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "progress.h"
#include "tree.h"

/* A task that has left this much of its leases unused, in a row, is idle. A shorter pause counts as work. */
#define IDLE_AFTER_NS 10000000u
/* Being stopped and resumed takes a process some time too, but less than one part in this many. */
#define LEAST_PART_OF_A_CORE 4u
/* Processes that come and go between two scans are never seen, so any change among them counts as work for so long. */
#define UNSETTLED_NS 1000000000u
/* A look must not delay the end of a lease, so a task with more of either is taken to have work. */
#define MOST_PROCESSES 32u
#define MOST_THREADS 64u

typedef struct {
    size_t count;
    pid_t pids[MOST_PROCESSES];
    uint64_t changed_ns;
} process_list;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static process_list scanned;

void activity_note_processes(void) {
    process_list found = {.count = tree_size(), .changed_ns = fr_now_ns()};
    for (size_t i = 0; i < found.count && i < MOST_PROCESSES; i++) found.pids[i] = tree_member(i);
    pthread_mutex_lock(&lock);
    if (found.count != scanned.count || memcmp(found.pids, scanned.pids, sizeof found.pids)) scanned = found;
    pthread_mutex_unlock(&lock);
}

static process_list processes(void) {
    pthread_mutex_lock(&lock);
    process_list copy = scanned;
    pthread_mutex_unlock(&lock);
    return copy;
}

static uint64_t cpu_ns_of(pid_t pid) {
    clockid_t clock;
    struct timespec spent;
    if (clock_getcpuclockid(pid, &clock) || clock_gettime(clock, &spent)) return 0;
    return (uint64_t)spent.tv_sec * 1000000000u + (uint64_t)spent.tv_nsec;
}

static bool has_used_the_core(uint64_t ran_ns) {
    static uint64_t earlier_cpu_ns;
    process_list list = processes();
    if (!list.count || list.count > MOST_PROCESSES) return true;
    uint64_t cpu_ns = 0;
    for (size_t i = 0; i < list.count; i++) cpu_ns += cpu_ns_of(list.pids[i]);
    bool has_used = cpu_ns > earlier_cpu_ns + ran_ns / LEAST_PART_OF_A_CORE;
    earlier_cpu_ns = cpu_ns;
    return has_used || fr_now_ns() < list.changed_ns + UNSETTLED_NS;
}

/* The kernel adds up processor time only at its ticks, and a task that others keep off the core gets none. */
static bool waits_for_the_core(void) {
    process_list list = processes();
    unsigned thread_count = 0;
    bool waits = false;
    for (size_t i = 0; i < list.count && !waits; i++) {
        char path[32];
        snprintf(path, sizeof path, "/proc/%d/task", list.pids[i]);
        DIR *threads = opendir(path);
        for (struct dirent *entry; threads && !waits && (entry = readdir(threads));) {
            pid_t thread = atoi(entry->d_name);
            if (thread > 0) waits = ++thread_count > MOST_THREADS || tree_state_of(thread) == 'R';
        }
        if (threads) closedir(threads);
    }
    return waits;
}

static bool has_used_the_gpu(fr_slot *slot) {
    static progress earlier;
    progress seen = progress_read(slot);
    bool has_used = seen.open || seen.signature != earlier.signature || seen.launched_us != earlier.launched_us;
    earlier = seen;
    return has_used;
}

static bool has_worked(fr_slot *slot, enum activity_source source, uint64_t ran_ns) {
    if (source == ACTIVITY_UNSEEN) return true;
    bool has_used = source == ACTIVITY_OF_THE_GPU ? has_used_the_gpu(slot) : has_used_the_core(ran_ns);
    return has_used || slot->need_ns || slot->host != FR_HOST_HELD;
}

bool activity_update(fr_slot *slot, enum activity_source source, uint64_t ran_ns, uint64_t leased_ns) {
    static uint64_t unexamined_ns, undecided_ns; /* time that it could run, and lease time that is not yet booked */
    if (slot->swap != FR_SWAP_NONE) return atomic_exchange(&slot->is_idle, 0); /* neither idle nor of use */
    unexamined_ns += ran_ns;
    undecided_ns += leased_ns;
    if (unexamined_ns < (source == ACTIVITY_OF_THE_CORE ? ACTIVITY_LOOK_NS : 1)) return false;
    bool has_work = has_worked(slot, source, unexamined_ns), was_idle = slot->is_idle;
    unexamined_ns = 0;
    if (!has_work && !was_idle) {
        if (undecided_ns < IDLE_AFTER_NS) return false;
        has_work = source == ACTIVITY_OF_THE_CORE && waits_for_the_core();
    }
    if (has_work) slot->used_ns += undecided_ns;
    undecided_ns = 0;
    slot->is_idle = !has_work;
    return slot->is_idle != was_idle;
}
