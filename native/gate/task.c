#include "task.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "driver/driver.h"

#define EXIT_REFUSED 70

side_task task;

static void map_page(void) {
    if (!getenv("FREERIDE_PAGE")) return;
    if (!(task.page = fr_page_from_environment(&task.owner))) task_refuse("this task's agent is gone");
    task.slot = fr_slot_of(task.page, task.owner);
    task.gated = !fr_variable_is("FREERIDE_GATED", "0");
    task.under_mps = fr_variable_is("FREERIDE_SHARING", "mps");
    task.swaps = fr_variable_is("FREERIDE_SWAPS", "1");
}

bool task_find(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, map_page);
    return task.page;
}

void task_refuse(const char *format, ...) {
    va_list values;
    va_start(values, format);
    fputs("freeride: ", stderr);
    vfprintf(stderr, format, values);
    fputc('\n', stderr);
    _exit(EXIT_REFUSED);
}

void task_require_mps(int device) {
    int enabled = 1; /* a driver before CUDA 12.3 cannot say */
    if (!task_find() || !task.under_mps) return;
    DRIVER(cuDeviceGetAttribute, (int *, int, int), &enabled, CU_DEVICE_ATTRIBUTE_MPS_ENABLED, device);
    if (!enabled) task_refuse("this task could not join the MPS daemon, so its priority and limit would not apply");
}
