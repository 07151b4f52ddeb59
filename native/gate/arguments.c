#include "arguments.h"

#include <string.h>

#include "timing.h"

/* A larger word is more likely a float, a seed or the lower half of an address, none of which says how long it runs. */
#define LARGEST_SIZE (1u << 24)

static uint64_t hash_sizes_in(uint64_t hash, const char *bytes, size_t count) {
    uint32_t word;
    for (size_t at = 0; at + sizeof word <= count; at += sizeof word) {
        memcpy(&word, bytes + at, sizeof word);
        hash = timing_hash(hash + 1, word <= LARGEST_SIZE ? word : 0);
    }
    return hash;
}

/* 0 past the last. A launch takes a kernel's handle in a module or in a library, and each has a call of its own. */
static size_t bytes_of_argument(CUfunction kernel, bool is_in_a_module, size_t index) {
    size_t offset, bytes = 0;
    CUresult result =
        is_in_a_module
            ? DRIVER(cuFuncGetParamInfo, (CUfunction, size_t, size_t *, size_t *), kernel, index, &offset, &bytes)
            : DRIVER(cuKernelGetParamInfo, (CUfunction, size_t, size_t *, size_t *), kernel, index, &offset, &bytes);
    return result == CUDA_SUCCESS ? bytes : 0;
}

static uint64_t hash_sizes_in_a_buffer(void **extra) {
    const char *buffer = NULL;
    const size_t *bytes = NULL;
    for (; *extra; extra += 2) {
        if (*extra == CU_LAUNCH_PARAM_BUFFER_POINTER) buffer = extra[1];
        if (*extra == CU_LAUNCH_PARAM_BUFFER_SIZE) bytes = extra[1];
    }
    return buffer && bytes ? hash_sizes_in(0, buffer, *bytes) : 0;
}

uint64_t arguments_hash_sizes(kernel_arguments arguments) {
    if (!arguments.values) return arguments.extra ? hash_sizes_in_a_buffer(arguments.extra) : 0;
    bool is_in_a_module = bytes_of_argument(arguments.kernel, true, 0) != 0;
    uint64_t hash = 0;
    for (size_t i = 0, bytes; (bytes = bytes_of_argument(arguments.kernel, is_in_a_module, i)); i++)
        hash = hash_sizes_in(hash, arguments.values[i], bytes);
    return hash;
}
