/* freeride-supervisor CORE GATED COMMAND...
 *
 * Runs one side task and outlives all its processes. CORE is the core to pin it to, or -1.
 * stdin is a pipe from the agent: 'T' asks for SIGTERM, and its end (the agent closed it, or died)
 * for SIGKILL. stdout gets two lines, the task's pid and its exit code. stderr is the task's log.
 */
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
#include <sys/wait.h>
#include <unistd.h>

#include "leases.h"
#include "tree.h"

#define RESCAN_MS 200
#define EXIT_CANNOT_RUN 127

static fr_page *page;
static uint32_t owner;
static bool gated;

static _Noreturn void die(const char *what) {
    fprintf(stderr, "freeride: %s: %s\n", what, strerror(errno));
    _exit(EXIT_CANNOT_RUN);
}

static void yield_to_the_trainer(int core) {
    setpriority(PRIO_PROCESS, 0, 19);
    /* The scheduler weighs sessions against each other first, where it groups by session. */
    int autogroup = open("/proc/self/autogroup", O_WRONLY | O_CLOEXEC);
    if (autogroup >= 0) dprintf(autogroup, "19");
    if (core < 0) return;
    cpu_set_t cores;
    CPU_ZERO(&cores);
    CPU_SET((size_t)core, &cores);
    if (sched_setaffinity(0, sizeof cores, &cores)) die("cannot pin the task to its core");
    sched_setscheduler(0, SCHED_IDLE, &(struct sched_param){0});
}

/* Each time we ran on the trainer's core, the scheduler could hand the task a whole tick after us. */
static void keep_off(int core) {
    cpu_set_t cores;
    if (core < 0 || sched_getaffinity(0, sizeof cores, &cores)) return;
    CPU_CLR((size_t)core, &cores);
    sched_setaffinity(0, sizeof cores, &cores); /* fails, harmlessly, if that was the only one */
}

static _Noreturn void become_the_task(int core, int ready, char **command) {
    setsid();
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    close(ready);
    for (int number = 1; number < NSIG; number++) signal(number, SIG_DFL);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(STDERR_FILENO, STDOUT_FILENO);
    yield_to_the_trainer(core);
    fr_slot *slot = fr_slot_of(page, owner);
    while (slot->host == FR_HOST_HELD && !fr_await_lease(page, owner, 0, false, FR_FOREVER)) {}
    execvp(command[0], command);
    die(command[0]);
}

static pid_t start_task(int core, char **command) {
    int ready[2];
    if (pipe2(ready, O_CLOEXEC)) die("pipe");
    pid_t task = fork();
    if (task < 0) die("fork");
    if (task == 0) become_the_task(core, ready[1], command);
    close(ready[1]);
    char unused; /* its group must exist before we signal it */
    if (read(ready[0], &unused, 1) < 0) die("read");
    close(ready[0]);
    return task;
}

static void *lease_thread(void *unused) {
    (void)unused;
    enforce_leases(page, owner, gated);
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
    while (reap(task, &task_exited, &exit_code)) {
        tree_rescan();
        must_end |= task_exited;
        if (must_end) tree_signal(SIGKILL);
        if (poll(sources, 2, must_end ? 10 : RESCAN_MS) <= 0) continue;
        char request;
        if (sources[0].revents && read(STDIN_FILENO, &request, 1) == 1) {
            tree_signal(SIGTERM);
        } else if (sources[0].revents) {
            must_end = true;
            sources[0].fd = -1;
        }
        struct signalfd_siginfo received;
        if (sources[1].revents && read(signals, &received, sizeof received) > 0)
            must_end |= received.ssi_signo != SIGCHLD;
    }
    return exit_code;
}

int main(int argc, char **argv) {
    errno = EINVAL;
    if (argc < 4) die("the supervisor is started by the agent");
    if (!(page = fr_page_from_environment(&owner))) die("cannot map the device's page");
    gated = atoi(argv[2]);

    sigset_t handled;
    sigemptyset(&handled);
    const int numbers[] = {SIGCHLD, SIGTERM, SIGINT, SIGHUP};
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) sigaddset(&handled, numbers[i]);
    sigprocmask(SIG_BLOCK, &handled, NULL);
    signal(SIGPIPE, SIG_IGN);
    struct sigaction exits_only = {.sa_handler = SIG_DFL, .sa_flags = SA_NOCLDSTOP};
    sigaction(SIGCHLD, &exits_only, NULL);
    int signals = signalfd(-1, &handled, SFD_CLOEXEC);
    if (signals < 0) die("signalfd");
    prctl(PR_SET_CHILD_SUBREAPER, 1);

    int core = atoi(argv[1]);
    pid_t task = start_task(core, argv + 3);
    keep_off(core);
    tree_start(task);
    pthread_t thread;
    if ((errno = pthread_create(&thread, NULL, lease_thread, NULL))) die("cannot start a thread");
    dprintf(STDOUT_FILENO, "%d\n", task);
    dprintf(STDOUT_FILENO, "%d\n", supervise(task, signals));
    return 0;
}
