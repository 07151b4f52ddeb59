/* A program may start a child with an environment of its own. The child gets the task's variables all the same,
 * or it would use the GPU with no gate and no cap, and perhaps another trainer's GPU.
 *
 * These run between vfork and exec, so they take no lock and allocate nothing. */
#include <dlfcn.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "page/page.h"

#define PRELOAD "LD_PRELOAD="

static const char *const names[] = {
    "FREERIDE_PAGE=", "FREERIDE_OWNER=", "FREERIDE_GATED=", "FREERIDE_SHARING=", "FREERIDE_SWAPS=", "FREERIDE_RUN=",
    "CUDA_VISIBLE_DEVICES=", "CUDA_DEVICE_ORDER=", "CUDA_DEVICE_MAX_CONNECTIONS=", "CUDA_DEVICE_MAX_COPY_CONNECTIONS=",
    "CUDA_MPS_PIPE_DIRECTORY=", "CUDA_MPS_CLIENT_PRIORITY=", "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=",
};
#define NAME_COUNT (sizeof names / sizeof *names)

typedef int exec_function(const char *, char *const[], char *const[]);
typedef int spawn_function(pid_t *, const char *, const posix_spawn_file_actions_t *, const posix_spawnattr_t *,
                           char *const[], char *const[]);

static char *kept[NAME_COUNT];
static const char *gate_path; /* NULL outside a task */
static exec_function *next_execve, *next_execvpe;
static spawn_function *next_spawn, *next_spawnp;

static char *entry_of(char *const environment[], const char *name) {
    for (; environment && *environment; environment++)
        if (!strncmp(*environment, name, strlen(name))) return *environment;
    return NULL;
}

static void find_the_next(void) {
    next_execve = (exec_function *)dlsym(RTLD_NEXT, "execve");
    next_execvpe = (exec_function *)dlsym(RTLD_NEXT, "execvpe");
    next_spawn = (spawn_function *)dlsym(RTLD_NEXT, "posix_spawn");
    next_spawnp = (spawn_function *)dlsym(RTLD_NEXT, "posix_spawnp");
}

__attribute__((constructor)) static void keep_the_variables(void) {
    find_the_next();
    Dl_info library;
    if (!getenv("FREERIDE_PAGE") || !dladdr(&gate_path, &library)) return;
    gate_path = library.dli_fname;
    for (size_t i = 0; i < NAME_COUNT; i++) {
        const char *entry = entry_of(environ, names[i]);
        kept[i] = entry ? strdup(entry) : NULL;
    }
}

static size_t count_of(char *const environment[]) {
    size_t count = 0;
    while (environment && environment[count]) count++;
    return count;
}

static size_t preload_bytes(char *const environment[]) {
    const char *given = entry_of(environment, PRELOAD);
    return sizeof PRELOAD + (gate_path ? strlen(gate_path) : 0) + (given ? strlen(given) : 0);
}

static char *const *complete(char *const given[], char **whole, char *preload) {
    if (!next_spawnp) find_the_next(); /* another library's constructor came before ours */
    if (!gate_path) return given;
    const char *given_preload = entry_of(given, PRELOAD);
    const char *others = given_preload ? given_preload + strlen(PRELOAD) : "";
    bool has_gate = strstr(others, gate_path);
    size_t count = 0;
    for (size_t i = 0; given && given[i]; i++)
        if (has_gate || given[i] != given_preload) whole[count++] = given[i];
    for (size_t i = 0; i < NAME_COUNT; i++)
        if (kept[i] && !entry_of(given, names[i])) whole[count++] = kept[i];
    if (!has_gate) {
        stpcpy(stpcpy(stpcpy(stpcpy(preload, PRELOAD), gate_path), *others ? ":" : ""), others);
        whole[count++] = preload;
    }
    whole[count] = NULL;
    return whole;
}

#define COMPLETE(environment)                                                                  \
    char *whole[count_of(environment) + NAME_COUNT + 2], preload[preload_bytes(environment)]; \
    environment = complete(environment, whole, preload)

FR_EXPORT int execve(const char *path, char *const arguments[], char *const environment[]) {
    COMPLETE(environment);
    return next_execve(path, arguments, environment);
}

FR_EXPORT int execvpe(const char *file, char *const arguments[], char *const environment[]) {
    COMPLETE(environment);
    return next_execvpe(file, arguments, environment);
}

FR_EXPORT int execv(const char *path, char *const arguments[]) { return execve(path, arguments, environ); }

FR_EXPORT int execvp(const char *file, char *const arguments[]) { return execvpe(file, arguments, environ); }

FR_EXPORT int posix_spawn(pid_t *pid, const char *path, const posix_spawn_file_actions_t *files,
                          const posix_spawnattr_t *attributes, char *const arguments[], char *const environment[]) {
    COMPLETE(environment);
    return next_spawn(pid, path, files, attributes, arguments, environment);
}

FR_EXPORT int posix_spawnp(pid_t *pid, const char *file, const posix_spawn_file_actions_t *files,
                           const posix_spawnattr_t *attributes, char *const arguments[], char *const environment[]) {
    COMPLETE(environment);
    return next_spawnp(pid, file, files, attributes, arguments, environment);
}
