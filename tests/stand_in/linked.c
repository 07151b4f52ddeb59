/* A library that links the driver directly, and one that looks past itself with RTLD_NEXT. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>

int cuLaunchKernel(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **);

int launch(void *kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared,
           void *stream, void **values, void **extra) {
    return cuLaunchKernel(kernel, gx, gy, gz, bx, by, bz, shared, stream, values, extra);
}

/* Only this library has the driver after it in its search order. */
int next_has_the_driver(void) { return dlsym(RTLD_NEXT, "cuStreamCreate") != NULL; }
