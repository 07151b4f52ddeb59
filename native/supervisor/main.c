/* freeride-supervisor CORE LOG_PREFIX LOG_SEGMENT COMMAND...
 *
 * Runs one side task and outlives all its processes. CORE is the core to pin it to, or -1. It inherits
 * the lock that keeps anyone from running the task a second time meanwhile.
 * stdin is a pipe from the agent: 'T' asks for SIGTERM to every process, 't' to the first alone, and its
 * end (the agent closed it, or died) for SIGKILL. stdout gets two lines, the task's pid and its exit code.
 * The trainer's guard asks for SIGKILL through the page, and so does a gate that cannot swap.
 */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "activity.h"
#include "contexts.h"
#include "ending.h"
#include "leases.h"
#include "log.h"
#include "memory.h"
#include "tree.h"

#define RESCAN_MS 200
#define ENDING_MS 10
#define LOG_PATIENCE_S 10
#define EXIT_CANNOT_RUN 127
#define IOPRIO_WHO_PROCESS 1
#define IOPRIO_LOWEST_BEST_EFFORT (2 << 13 | 7)

enum { CORE = 1, LOG_PREFIX, LOG_SEGMENT, COMMAND };

static fr_page *page;
static uint32_t owner;
static bool gated;
static int core, output[2];

static _Noreturn void die(const char *what) {
    fprintf(stderr, "freeride: %s: %s\n", what, strerror(errno));
    _exit(EXIT_CANNOT_RUN);
}

static void yield_to_the_trainer(void) {
    setpriority(PRIO_PROCESS, 0, 19);
    int score = open("/proc/self/oom_score_adj", O_WRONLY | O_CLOEXEC);
    if (score >= 0) dprintf(score, "1000");
    syscall(SYS_ioprio_set, IOPRIO_WHO_PROCESS, 0, IOPRIO_LOWEST_BEST_EFFORT);
    if (core < 0) return;
    cpu_set_t cores;
    CPU_ZERO(&cores);
    CPU_SET((size_t)core, &cores);
    if (sched_setaffinity(0, sizeof cores, &cores)) die("cannot pin the task to its core");
    sched_setscheduler(0, SCHED_IDLE, &(struct sched_param){0});
}

/* Each time we ran on the trainer's core, the scheduler could hand the task a whole tick after us. */
static void keep_off_the_core(void) {
    cpu_set_t cores;
    if (core < 0 || sched_getaffinity(0, sizeof cores, &cores)) return;
    CPU_CLR((size_t)core, &cores);
    sched_setaffinity(0, sizeof cores, &cores); /* fails, harmlessly, if that was the only one */
}

/* With the lock, or a copy of a pipe to the agent, a stray child could hide our death. */
static void keep_descriptors_from_the_task(void) {
    DIR *open_ones = opendir("/proc/self/fd");
    if (!open_ones) die("/proc/self/fd");
    for (struct dirent *entry; (entry = readdir(open_ones));)
        if (atoi(entry->d_name) > STDERR_FILENO) fcntl(atoi(entry->d_name), F_SETFD, FD_CLOEXEC);
    closedir(open_ones);
}

/* A scheduler may send these to every process of a job, as a warning that is meant for the trainer. */
static void ignore_the_schedulers_signals(void) {
    signal(SIGHUP, SIG_IGN);
    signal(SIGUSR1, SIG_IGN);
    signal(SIGUSR2, SIG_IGN);
}

/* Should we be killed, this is how the task's processes are found (freeride/system/leftovers.py). Linux does not
 * enforce the limit, and unlike a variable it passes to every child. */
static void mark_the_task(void) {
    const char *run = getenv("FREERIDE_RUN");
    unsigned long long mark;
    if (run && sscanf(run, "%15llx", &mark) == 1) setrlimit(RLIMIT_LOCKS, &(struct rlimit){mark, mark});
}

static _Noreturn void become_the_task(int ready, char **command) {
    setsid();
    ending_follow_the_supervisor();
    close(ready);
    for (int number = 1; number < NSIG; number++) signal(number, SIG_DFL);
    ignore_the_schedulers_signals();
    mark_the_task();
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(output[1], STDOUT_FILENO);
    dup2(output[1], STDERR_FILENO);
    yield_to_the_trainer();
    fr_slot *slot = fr_slot_of(page, owner);
    while (slot->host == FR_HOST_HELD && !fr_await_lease(page, owner, 0, false, FR_FOREVER)) {}
    execvp(command[0], command);
    die(command[0]);
}

static pid_t start_task(char **command) {
    int ready[2];
    if (pipe2(ready, O_CLOEXEC) || pipe2(output, O_CLOEXEC)) die("pipe");
    pid_t task = fork();
    if (task < 0) die("fork");
    if (task == 0) become_the_task(ready[1], command);
    close(ready[1]);
    close(output[1]);
    char unused; /* its group must exist before we signal it */
    if (read(ready[0], &unused, 1) < 0) die("read");
    close(ready[0]);
    return task;
}

static void *lease_thread(void *unused) {
    (void)unused;
    enforce_leases(page, owner, gated, core >= 0);
}

static void *log_thread(void *argv) {
    log_copy(output[0], ((char **)argv)[LOG_PREFIX], strtoul(((char **)argv)[LOG_SEGMENT], NULL, 10));
    return NULL;
}

/* Reaps what has exited. Returns false once no child is left. */
static bool reap(pid_t task, bool *task_exited, int *exit_code) {
    int status;
    pid_t pid;
    while ((pid = waitpid(-1, &status, WNOHANG)) > 0) {
        if (pid != task) continue;
        *task_exited = true;
        *exit_code = WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
    }
    return pid == 0;
}

static int supervise(pid_t task, int signals) {
    struct pollfd sources[] = {{STDIN_FILENO, POLLIN, 0}, {signals, POLLIN, 0}};
    bool task_exited = false, must_end = false;
    int exit_code = 0;
    fr_slot *slot = fr_slot_of(page, owner);
    uint64_t rescan_ns = 0;
    while (reap(task, &task_exited, &exit_code)) {
        must_end |= task_exited || ending_is_asked_for(slot);
        if (must_end || fr_now_ns() >= rescan_ns) {
            size_t size = tree_size();
            tree_rescan();
            if (size != tree_size()) fr_doorbell_ring(&slot->doorbell);
            activity_note_processes();
            memory_forget_the_dead(slot);
            rescan_ns = fr_now_ns() + RESCAN_MS * 1000000u;
        }
        int wait_ms = must_end ? 0 : memory_watch_ms(slot, RESCAN_MS);
        must_end |= slot->host_refused_bytes != 0;
        if (must_end) {
            ending_kill(slot);
            wait_ms = ENDING_MS;
        }
        if (poll(sources, 2, wait_ms) <= 0) continue;
        char request;
        if (sources[0].revents && read(STDIN_FILENO, &request, 1) == 1) {
            if (request == 'T') must_end |= !ending_ask();
            else if (!task_exited) kill(task, SIGTERM);
        } else if (sources[0].revents) {
            must_end = true;
            sources[0].fd = -1;
        }
        struct signalfd_siginfo received;
        if (sources[1].revents && read(signals, &received, sizeof received) > 0 && received.ssi_signo != SIGCHLD)
            slot->is_terminated = 1;
    }
    return exit_code;
}

int main(int argc, char **argv) {
    errno = EINVAL;
    if (argc <= COMMAND) die("the supervisor is started by the agent");
    if (!(page = fr_page_from_environment(&owner))) die("cannot map the device's page");
    gated = fr_variable_is("FREERIDE_GATED", "1");
    core = atoi(argv[CORE]);
    keep_descriptors_from_the_task();

    sigset_t handled;
    sigemptyset(&handled);
    const int numbers[] = {SIGCHLD, SIGTERM, SIGINT};
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) sigaddset(&handled, numbers[i]);
    sigprocmask(SIG_BLOCK, &handled, NULL);
    signal(SIGPIPE, SIG_IGN);
    ignore_the_schedulers_signals();
    struct sigaction exits_only = {.sa_handler = SIG_DFL, .sa_flags = SA_NOCLDSTOP};
    sigaction(SIGCHLD, &exits_only, NULL);
    int signals = signalfd(-1, &handled, SFD_CLOEXEC);
    if (signals < 0) die("signalfd");
    prctl(PR_SET_CHILD_SUBREAPER, 1);

    fr_slot *slot = fr_slot_of(page, owner);
    slot->supervisor_pid = (uint32_t)getpid();
    if (gated && !ending_is_under_mps()) contexts_listen(page, slot);
    pid_t task = start_task(argv + COMMAND);
    keep_off_the_core();
    contexts_serve();
    tree_start(task);
    pthread_t leases, log;
    if ((errno = pthread_create(&leases, NULL, lease_thread, NULL)) ||
        (errno = pthread_create(&log, NULL, log_thread, argv)))
        die("cannot start a thread");
    dprintf(STDOUT_FILENO, "%d\n", task);
    int exit_code = supervise(task, signals);
    contexts_close();
    atomic_compare_exchange_strong(&slot->memory_request, &(uint32_t){FR_MEMORY_WANTED}, FR_MEMORY_GIVEN);
    slot->supervisor_pid = 0;
    /* Not for ever: the task may have passed its output to a stranger. */
    pthread_timedjoin_np(log, NULL, &(struct timespec){.tv_sec = time(NULL) + LOG_PATIENCE_S});
    dprintf(STDOUT_FILENO, "%d\n", exit_code);
    return 0;
}
