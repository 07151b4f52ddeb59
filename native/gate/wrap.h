/* Defines an export that stands in for the driver's. Its body has `real`, `per_thread` and `result`. */
#ifndef FREERIDE_WRAP_H
#define FREERIDE_WRAP_H

#include "../page.h"
#include "driver.h"

#define PER_THREAD_VERSION 7000

#define WRAP_FORM(name, base, since, is_per_thread, parameters, ...)                \
    FR_EXPORT CUresult name parameters {                                            \
        static _Atomic any_function cache;                                          \
        CUresult(*real) parameters = (CUresult(*) parameters)driver_function(&cache, #name); \
        const bool per_thread = is_per_thread;                                      \
        (void)per_thread;                                                           \
        CUresult result = CUDA_ERROR_NOT_FOUND;                                     \
        if (real) { __VA_ARGS__ }                                                   \
        return result;                                                              \
    }                                                                               \
    REGISTER_HOOK(name, base, since, is_per_thread)

/* `abi` is the suffix of the exported name, and `form` that of its per-thread twin. */
#define WRAP(base, abi, form, parameters, ...)                          \
    WRAP_FORM(base##abi, base, 3020, false, parameters, __VA_ARGS__);   \
    WRAP_FORM(base##abi##form, base, PER_THREAD_VERSION, true, parameters, __VA_ARGS__)

/* For a call that takes no stream, and so has one form. */
#define WRAP_PLAIN(base, abi, parameters, ...) WRAP_FORM(base##abi, base, 3020, false, parameters, __VA_ARGS__)

#endif
