#include "log.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

/* freeride/store/logs.py reads these. */
#define SEGMENT_BYTES (4 << 20)
/* A task that prints faster is made to wait. */
#define BYTES_PER_US 16

static int open_segment(const char *prefix, unsigned long segment) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s%lu", prefix, segment - 2);
    if (segment >= 2) unlink(path);
    snprintf(path, sizeof path, "%s%lu", prefix, segment);
    return open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
}

void log_copy(int source, const char *prefix, unsigned long segment) {
    setpriority(PRIO_PROCESS, 0, 19); /* on Linux, this thread alone */
    static char buffer[1 << 16];
    int file = -1;
    for (ssize_t count; (count = read(source, buffer, sizeof buffer)) > 0;) {
        for (ssize_t done = 0, written; done < count; done += written) {
            if (file < 0) file = open_segment(prefix, segment);
            off_t room = SEGMENT_BYTES - lseek(file, 0, SEEK_END);
            written = room > 0 ? write(file, buffer + done, (size_t)(room < count - done ? room : count - done)) : 0;
            if (written < 0) break;
            if (room > 0) continue;
            close(file);
            file = -1;
            segment++;
        }
        usleep((useconds_t)count / BYTES_PER_US);
    }
}
