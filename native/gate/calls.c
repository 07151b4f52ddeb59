/* The driver calls that give the GPU work, each in its legacy and its per-thread-stream form. */
#include "gate.h"
#include "memory.h"
#include "task.h"
#include "wrap.h"

/* Each takes about a stride: over PCIe, and within the device. */
#define HOST_PIECE_BYTES ((size_t)8 << 20)
#define DEVICE_PIECE_BYTES ((size_t)256 << 20)

#define UNPACK(...) __VA_ARGS__

#define GATED(stream, key, arguments)                     \
    gate_pass pass = gate_enter(stream, per_thread, key); \
    result = real arguments;                              \
    gate_leave(pass);                                     \
    gate_note_result(result);

/* Splits `count` units into calls of at most `most`; the arguments use `done` and `piece`. */
#define IN_PIECES(stream, count, most, arguments)                          \
    size_t done = 0, limit = most;                                         \
    do {                                                                   \
        size_t piece = count - done < limit ? count - done : limit;        \
        GATED(stream, gate_hash((uintptr_t)real + limit, piece), arguments) \
        done += piece;                                                     \
    } while (result == CUDA_SUCCESS && done < count);

static uint64_t kernel_key(CUfunction kernel, const CUlaunchConfig *shape) {
    uint64_t key = gate_hash((uintptr_t)kernel, shape->shared_bytes);
    for (int axis = 0; axis < 3; axis++) key = gate_hash(key, (uint64_t)shape->grid[axis] << 32 | shape->block[axis]);
    return key;
}

#define SHAPE unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared
#define SHAPE_KEY kernel_key(kernel, &(CUlaunchConfig){{gx, gy, gz}, {bx, by, bz}, shared, NULL, NULL, 0})

WRAP(cuLaunchKernel, , _ptsz, (CUfunction kernel, SHAPE, CUstream stream, void **values, void **extra),
     GATED(stream, SHAPE_KEY, (kernel, gx, gy, gz, bx, by, bz, shared, stream, values, extra)));

WRAP(cuLaunchCooperativeKernel, , _ptsz, (CUfunction kernel, SHAPE, CUstream stream, void **values),
     GATED(stream, SHAPE_KEY, (kernel, gx, gy, gz, bx, by, bz, shared, stream, values)));

WRAP(cuLaunchKernelEx, , _ptsz, (const CUlaunchConfig *config, CUfunction kernel, void **values, void **extra),
     if (!config) return real(config, kernel, values, extra);
     GATED(config->stream, kernel_key(kernel, config), (config, kernel, values, extra)));

/* A captured graph has its own waits inside. */
WRAP(cuGraphLaunch, , _ptsz, (void *graph, CUstream stream),
     GATED(stream, GATE_UNTIMED, (graph, stream)));

static bool on_device(CUdeviceptr pointer) {
    unsigned type = 0;
    DRIVER(cuPointerGetAttribute, (void *, int, CUdeviceptr), &type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, pointer);
    return type == CU_MEMORYTYPE_DEVICE;
}

static size_t piece_bytes(CUdeviceptr to, CUdeviceptr from, size_t bytes) {
    return bytes > HOST_PIECE_BYTES && on_device(to) && on_device(from) ? DEVICE_PIECE_BYTES : HOST_PIECE_BYTES;
}

#define WRAP_COPY(base, abi, to_type, from_type, most)                                     \
    WRAP(base, abi, _ptds, (to_type to, from_type from, size_t bytes),                     \
         IN_PIECES(NULL, bytes, most, (to + done, from + done, piece)));                   \
    WRAP(base##Async, abi, _ptsz, (to_type to, from_type from, size_t bytes, CUstream stream), \
         IN_PIECES(stream, bytes, most, (to + done, from + done, piece, stream)))

WRAP_COPY(cuMemcpy, , CUdeviceptr, CUdeviceptr, piece_bytes(to, from, bytes));
WRAP_COPY(cuMemcpyHtoD, _v2, CUdeviceptr, const char *, HOST_PIECE_BYTES);
WRAP_COPY(cuMemcpyDtoH, _v2, char *, CUdeviceptr, HOST_PIECE_BYTES);
WRAP_COPY(cuMemcpyDtoD, _v2, CUdeviceptr, CUdeviceptr, DEVICE_PIECE_BYTES);

#define WRAP_FILL(base, type)                                                                             \
    WRAP(base, _v2, _ptds, (CUdeviceptr to, type value, size_t count),                                    \
         IN_PIECES(NULL, count, DEVICE_PIECE_BYTES / sizeof value, (to + done * sizeof value, value, piece))); \
    WRAP(base##Async, , _ptsz, (CUdeviceptr to, type value, size_t count, CUstream stream),               \
         IN_PIECES(stream, count, DEVICE_PIECE_BYTES / sizeof value, (to + done * sizeof value, value, piece, stream)))

WRAP_FILL(cuMemsetD8, unsigned char);
WRAP_FILL(cuMemsetD16, unsigned short);
WRAP_FILL(cuMemsetD32, unsigned);

/* Strided copies and fills get a wait of their own, and stay whole. */
#define WRAP_WHOLE(base, async_abi, parameters, arguments)                    \
    WRAP(base, _v2, _ptds, parameters, GATED(NULL, GATE_UNTIMED, arguments)); \
    WRAP(base##Async, async_abi, _ptsz, (UNPACK parameters, CUstream stream), \
         GATED(stream, GATE_UNTIMED, (UNPACK arguments, stream)))

#define WRAP_FILL_2D(base, type) \
    WRAP_WHOLE(base, , (CUdeviceptr to, size_t pitch, type value, size_t width, size_t height), \
               (to, pitch, value, width, height))

WRAP_WHOLE(cuMemcpy2D, _v2, (const void *copy), (copy));
WRAP_WHOLE(cuMemcpy3D, _v2, (const void *copy), (copy));
WRAP(cuMemcpy2DUnaligned, _v2, _ptds, (const void *copy), GATED(NULL, GATE_UNTIMED, (copy)));
WRAP_FILL_2D(cuMemsetD2D8, unsigned char);
WRAP_FILL_2D(cuMemsetD2D16, unsigned short);
WRAP_FILL_2D(cuMemsetD2D32, unsigned);

/* These queue nothing, but they are where a program learns of a fault. */
#define WRAP_WAIT(name, base, since, is_per_thread, parameters, arguments) \
    WRAP_FORM(name, base, since, is_per_thread, parameters, gate_note_result(result = real arguments);)

WRAP_WAIT(cuCtxSynchronize, cuCtxSynchronize, 0, false, (void), ());
WRAP_WAIT(cuCtxSynchronize_v2, cuCtxSynchronize, 13000, false, (CUcontext context), (context));
WRAP_WAIT(cuEventSynchronize, cuEventSynchronize, 0, false, (CUevent event), (event));
WRAP_WAIT(cuStreamSynchronize, cuStreamSynchronize, 0, false, (CUstream stream), (stream));
WRAP_WAIT(cuStreamSynchronize_ptsz, cuStreamSynchronize, PER_THREAD_VERSION, true, (CUstream stream), (stream));

FR_EXPORT CUresult cuDevicePrimaryCtxRetain(CUcontext *context, int device) {
    unsigned flags;
    int active = 1;
    DRIVER(cuDevicePrimaryCtxGetState, (int, unsigned *, int *), device, &flags, &active);
    if (!active) {
        task_require_mps(device);
        gate_await_long_bubble();
        if (!memory_admit_context()) return CUDA_ERROR_OUT_OF_MEMORY;
    }
    return DRIVER(cuDevicePrimaryCtxRetain, (CUcontext *, int), context, device);
}
REGISTER_HOOK(cuDevicePrimaryCtxRetain, cuDevicePrimaryCtxRetain, 0, false);
