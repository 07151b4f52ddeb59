#include "mps.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tree.h"

#define CONTROL "nvidia-cuda-mps-control"
#define PATIENCE_MS 5000
#define NO_DAEMON "Cannot find MPS control daemon"

/* Gives the daemon one command. Its answer is left in `answer`, even if it is a complaint. */
static bool tell(const char *command, char *answer, size_t size) {
    int in[2], out[2], status = 1;
    answer[0] = '\0';
    if (pipe2(in, O_CLOEXEC) || pipe2(out, O_CLOEXEC)) return false;
    dprintf(in[1], "%s\n", command);
    close(in[1]);
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, in[0], STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&files, out[1], STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&files, out[1], STDERR_FILENO);
    pid_t control;
    bool started = !posix_spawnp(&control, CONTROL, &files, NULL, (char *[]){CONTROL, NULL}, environ);
    posix_spawn_file_actions_destroy(&files);
    close(in[0]);
    close(out[1]);
    size_t length = 0;
    bool answers;
    while ((answers = poll(&(struct pollfd){out[0], POLLIN, 0}, 1, PATIENCE_MS) > 0)) {
        ssize_t count = read(out[0], answer + length, size - 1 - length);
        if (count <= 0) break;
        length += (size_t)count;
    }
    answer[length] = '\0';
    close(out[0]);
    if (started && !answers) kill(control, SIGKILL);
    if (started) waitpid(control, &status, 0);
    return status == 0;
}

static bool is_member(pid_t pid) {
    for (size_t i = 0; i < tree_size(); i++)
        if (tree_member(i) == pid) return true;
    return false;
}

bool mps_end_clients(void) {
    static char clients[1 << 16];
    if (!tell("ps", clients, sizeof clients)) return strstr(clients, NO_DAEMON);
    bool all_ended = true;
    char *rest;
    for (char *line = strtok_r(clients, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest)) {
        int client, server, result = -1;
        if (sscanf(line, "%d %*d %d", &client, &server) != 2 || !is_member(client)) continue;
        char command[64], answer[256];
        snprintf(command, sizeof command, "terminate_client %d %d", server, client);
        all_ended &= tell(command, answer, sizeof answer) && sscanf(answer, "%d", &result) == 1 && result == 0;
    }
    return all_ended;
}

static bool handles_sigterm(pid_t pid) {
    char line[128];
    snprintf(line, sizeof line, "/proc/%d/status", pid);
    FILE *lines = fopen(line, "re");
    unsigned long long caught = 0;
    while (lines && fgets(line, sizeof line, lines) && sscanf(line, "SigCgt: %llx", &caught) != 1) {}
    if (lines) fclose(lines);
    return caught >> (SIGTERM - 1) & 1;
}

bool mps_ask_to_end(void) {
    bool asked = false;
    for (size_t i = 0; i < tree_size(); i++)
        if (handles_sigterm(tree_member(i))) asked |= !kill(tree_member(i), SIGTERM);
    return asked;
}
