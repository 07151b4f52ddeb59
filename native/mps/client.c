#include "client.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define NO_DAEMON "Cannot find MPS control daemon"

/* Starts NVIDIA's control program on one command, writing to `output`. Returns its pid, or 0. */
static pid_t start_control(const char *directory, const char *command, int output) {
    int input[2];
    if (pipe2(input, O_CLOEXEC)) return 0;
    dprintf(input[1], "%s\n", command);
    close(input[1]);
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, input[0], STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&files, output, STDERR_FILENO);
    char variable[PATH_MAX + 32];
    snprintf(variable, sizeof variable, "CUDA_MPS_PIPE_DIRECTORY=%s", directory);
    char *words[] = {"env", variable, "nvidia-cuda-mps-control", NULL};
    pid_t control;
    if (posix_spawn(&control, "/usr/bin/env", &files, NULL, words, environ)) control = 0;
    posix_spawn_file_actions_destroy(&files);
    close(input[0]);
    return control;
}

/* Reads to the end, as far as `answer` holds it. False if the writer fell silent before that. */
static bool read_answer(int source, int patience_ms, char *answer, size_t size) {
    for (size_t length = 0;;) {
        int ready = poll(&(struct pollfd){source, POLLIN, 0}, 1, patience_ms);
        if (ready < 0 && errno == EINTR) continue;
        if (ready <= 0) return false;
        ssize_t count = read(source, answer + length, size - 1 - length);
        if (count <= 0) return true;
        length += (size_t)count;
        answer[length] = '\0';
    }
}

/* Gives the daemon one command. Its answer is left in `answer`, even if it is a complaint. */
static bool tell(const char *directory, int patience_ms, const char *command, char *answer, size_t size) {
    int output[2], status = 1;
    answer[0] = '\0';
    if (pipe2(output, O_CLOEXEC)) return false;
    pid_t control = start_control(directory, command, output[1]);
    close(output[1]);
    if (control && !read_answer(output[0], patience_ms, answer, size)) kill(control, SIGKILL);
    close(output[0]);
    while (control && waitpid(control, &status, 0) < 0 && errno == EINTR) {}
    return status == 0;
}

int fr_mps_clients(const char *directory, int patience_ms, fr_mps_client *clients, int most) {
    char table[1 << 16], *rest;
    if (!tell(directory, patience_ms, "ps", table, sizeof table))
        return strstr(table, NO_DAEMON) ? FR_MPS_NO_DAEMON : FR_MPS_NO_ANSWER;
    int count = 0;
    for (char *line = strtok_r(table, "\n", &rest); line && count < most; line = strtok_r(NULL, "\n", &rest))
        if (sscanf(line, "%d %*d %d", &clients[count].pid, &clients[count].server_pid) == 2) count++;
    return count;
}

bool fr_mps_end_client(const char *directory, int patience_ms, int pid, int server_pid) {
    char command[64], answer[256];
    int result;
    snprintf(command, sizeof command, "terminate_client %d %d", server_pid, pid);
    if (!tell(directory, patience_ms, command, answer, sizeof answer)) return false;
    return sscanf(answer, "%d", &result) == 1 && result == 0;
}

void fr_mps_quit(const char *directory, int patience_ms) {
    char answer[256];
    tell(directory, patience_ms, "quit", answer, sizeof answer);
}
