/* Defines an export that stands in for the driver's. Its body has `real`, `per_thread` and `result`. */
#ifndef FREERIDE_WRAP_H
#define FREERIDE_WRAP_H

#include "page/page.h"
#include "driver/driver.h"

/* Calls that are older than this were given their present parameters by it. */
#define FIRST_VERSION 3020

#define WRAP_FORM(name, base, since, is_per_thread, parameters, ...)                \
    FR_EXPORT CUresult name parameters {                                            \
        static _Atomic any_function cache;                                          \
        CUresult(*real) parameters = (CUresult(*) parameters)(cache ? cache : driver_function(&cache, #name)); \
        const bool per_thread = is_per_thread;                                      \
        (void)per_thread;                                                           \
        CUresult result = CUDA_ERROR_NOT_FOUND;                                     \
        if (real) { __VA_ARGS__ }                                                   \
        return result;                                                              \
    }                                                                               \
    REGISTER_HOOK(name, base, since, is_per_thread)

/* `abi` is the suffix of the exported name, and `form` that of its per-thread twin. */
#define WRAP_SINCE(since, base, abi, form, parameters, ...)            \
    WRAP_FORM(base##abi, base, since, false, parameters, __VA_ARGS__); \
    WRAP_FORM(base##abi##form, base, since, true, parameters, __VA_ARGS__)
#define WRAP(...) WRAP_SINCE(FIRST_VERSION, __VA_ARGS__)

/* For a call that takes no stream, and so has one form. */
#define WRAP_PLAIN_SINCE(since, base, abi, parameters, ...) \
    WRAP_FORM(base##abi, base, since, false, parameters, __VA_ARGS__)
#define WRAP_PLAIN(...) WRAP_PLAIN_SINCE(FIRST_VERSION, __VA_ARGS__)

/* For a call whose parameters are all integers or pointers, and at most eleven. The calling convention lets a function
 * be given more than it takes, so one list of parameters forwards them all. */
#define ANY                                                                                                  \
    (uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d, uintptr_t e, uintptr_t f, uintptr_t g, uintptr_t h, \
     uintptr_t i, uintptr_t j, uintptr_t k)
#define ALL (a, b, c, d, e, f, g, h, i, j, k)

#endif
