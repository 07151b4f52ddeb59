/* Reads the sizes among a kernel's arguments. A library may launch one kernel, with one grid, for any size. */
#ifndef FREERIDE_ARGUMENTS_H
#define FREERIDE_ARGUMENTS_H

#include "driver/driver.h"

/* As a launch is given them. */
typedef struct {
    CUfunction kernel;
    void **values, **extra;
} kernel_arguments;

/* A hash of the sizes. 0 if there is no argument, or if the driver, older than CUDA 12.4, does not say how many. */
uint64_t arguments_hash_sizes(kernel_arguments arguments);

#endif
