/* The driver calls that give the GPU work, each in its legacy and its per-thread-stream form. */
#include "driver/wrap.h"
#include "gate.h"
#include "graphs.h"
#include "swap.h"

/* Each takes about a stride: over PCIe, and within the device. */
#define HOST_PIECE_BYTES ((size_t)8 << 20)
#define DEVICE_PIECE_BYTES ((size_t)256 << 20)

#define UNPACK(...) __VA_ARGS__

#define GATED_WORK(stream, work, arguments)                \
    swap_enter();                                          \
    gate_pass pass = gate_enter(stream, per_thread, work); \
    result = real arguments;                               \
    gate_leave(pass);                                      \
    swap_leave();                                          \
    gate_note_result(result);
#define GATED_UNTIMED(stream, arguments) GATED_WORK(stream, (gate_work){.key = GATE_UNTIMED}, arguments)
#define GATED_KERNEL(stream, launch, extra, forwarded) \
    GATED_WORK(stream, ((gate_work){.key = launch, .arguments = {kernel, values, extra}}), forwarded)
#define GATED_COPY(stream, arguments) GATED_WORK(stream, (gate_work){.is_copy = true}, arguments)

/* Splits `count` units into calls of at most `most`; the arguments use `done` and `piece`. */
#define IN_PIECES(stream, copies, count, most, arguments)                                         \
    size_t done = 0, limit = most;                                                                \
    do {                                                                                          \
        size_t piece = count - done < limit ? count - done : limit;                               \
        gate_work work = {.key = timing_hash((uintptr_t)real + limit, piece), .is_copy = copies}; \
        GATED_WORK(stream, work, arguments)                                                       \
        done += piece;                                                                            \
    } while (result == CUDA_SUCCESS && done < count);

#define SHAPE unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared
#define SHAPE_KEY timing_kernel_key(kernel, (unsigned[]){gx, gy, gz}, (unsigned[]){bx, by, bz}, shared)

WRAP(cuLaunchKernel, , _ptsz, (CUfunction kernel, SHAPE, CUstream stream, void **values, void **extra),
     GATED_KERNEL(stream, SHAPE_KEY, extra, (kernel, gx, gy, gz, bx, by, bz, shared, stream, values, extra)));

WRAP(cuLaunchCooperativeKernel, , _ptsz, (CUfunction kernel, SHAPE, CUstream stream, void **values),
     GATED_KERNEL(stream, SHAPE_KEY, NULL, (kernel, gx, gy, gz, bx, by, bz, shared, stream, values)));

WRAP(cuLaunchKernelEx, , _ptsz, (const CUlaunchConfig *config, CUfunction kernel, void **values, void **extra),
     if (!config) return real(config, kernel, values, extra);
     uint64_t launch = timing_kernel_key(kernel, config->grid, config->block, config->shared_bytes);
     GATED_KERNEL(config->stream, launch, extra, (config, kernel, values, extra)));

WRAP(cuGraphLaunch, , _ptsz, (CUgraphExec graph, CUstream stream),
     GATED_WORK(stream, graphs_work(graph), (graph, stream)));
WRAP(cuGraphUpload, , _ptsz, (CUgraphExec graph, CUstream stream), GATED_COPY(stream, (graph, stream)));

/* The launches of CUDA 2, which the driver still has. */
WRAP_PLAIN_SINCE(0, cuLaunch, , (CUfunction kernel), GATED_UNTIMED(NULL, (kernel)));
WRAP_PLAIN_SINCE(0, cuLaunchGrid, , (CUfunction kernel, int width, int height),
                 GATED_UNTIMED(NULL, (kernel, width, height)));
WRAP_PLAIN_SINCE(0, cuLaunchGridAsync, , (CUfunction kernel, int width, int height, CUstream stream),
                 GATED_UNTIMED(stream, (kernel, width, height, stream)));

/* A task sees one GPU, so the list has one entry. */
WRAP_PLAIN(cuLaunchCooperativeKernelMultiDevice, , (CUdeviceLaunch *list, unsigned count, unsigned flags),
           if (!list || !count) return real(list, count, flags);
           GATED_UNTIMED(list->stream, (list, count, flags)));

WRAP(cuStreamWaitEvent, , _ptsz, (CUstream stream, CUevent event, unsigned flags),
     gate_note_stream_change(); result = real(stream, event, flags););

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
         IN_PIECES(NULL, true, bytes, most, (to + done, from + done, piece)));                   \
    WRAP(base##Async, abi, _ptsz, (to_type to, from_type from, size_t bytes, CUstream stream), \
         IN_PIECES(stream, true, bytes, most, (to + done, from + done, piece, stream)))

WRAP_COPY(cuMemcpy, , CUdeviceptr, CUdeviceptr, piece_bytes(to, from, bytes));
WRAP_COPY(cuMemcpyHtoD, _v2, CUdeviceptr, const char *, HOST_PIECE_BYTES);
WRAP_COPY(cuMemcpyDtoH, _v2, char *, CUdeviceptr, HOST_PIECE_BYTES);
WRAP_COPY(cuMemcpyDtoD, _v2, CUdeviceptr, CUdeviceptr, DEVICE_PIECE_BYTES);

#define PEERS CUdeviceptr to, CUcontext to_context, CUdeviceptr from, CUcontext from_context, size_t bytes
WRAP(cuMemcpyPeer, , _ptds, (PEERS),
     IN_PIECES(NULL, true, bytes, DEVICE_PIECE_BYTES, (to + done, to_context, from + done, from_context, piece)));
WRAP(cuMemcpyPeerAsync, , _ptsz, (PEERS, CUstream stream),
     IN_PIECES(stream, true, bytes, DEVICE_PIECE_BYTES,
               (to + done, to_context, from + done, from_context, piece, stream)));
WRAP(cuMemcpyWithAttributesAsync, , _ptsz,
     (CUdeviceptr to, CUdeviceptr from, size_t bytes, void *attributes, CUstream stream),
     IN_PIECES(stream, true, bytes, piece_bytes(to, from, bytes), (to + done, from + done, piece, attributes, stream)));

#define WRAP_FILL(base, type)                                                                             \
    WRAP(base, _v2, _ptds, (CUdeviceptr to, type value, size_t count),                                    \
         IN_PIECES(NULL, false, count, DEVICE_PIECE_BYTES / sizeof value, (to + done * sizeof value, value, piece))); \
    WRAP(base##Async, , _ptsz, (CUdeviceptr to, type value, size_t count, CUstream stream),               \
         IN_PIECES(stream, false, count, DEVICE_PIECE_BYTES / sizeof value, \
                   (to + done * sizeof value, value, piece, stream)))

WRAP_FILL(cuMemsetD8, unsigned char);
WRAP_FILL(cuMemsetD16, unsigned short);
WRAP_FILL(cuMemsetD32, unsigned);

/* Strided, batched and array copies, and strided fills, get a wait of their own and stay whole. */
#define WRAP_BLOCKING(base, abi, parameters, arguments) WRAP(base, abi, _ptds, parameters, GATED_COPY(NULL, arguments))
#define WRAP_QUEUED(since, base, abi, parameters, arguments)                   \
    WRAP_SINCE(since, base, abi, _ptsz, (UNPACK parameters, CUstream stream), \
               GATED_COPY(stream, (UNPACK arguments, stream)))
#define WRAP_WHOLE(base, async_abi, parameters, arguments) \
    WRAP_BLOCKING(base, _v2, parameters, arguments);       \
    WRAP_QUEUED(FIRST_VERSION, base##Async, async_abi, parameters, arguments)

#define WRAP_FILL_2D(base, type) \
    WRAP_WHOLE(base, , (CUdeviceptr to, size_t pitch, type value, size_t width, size_t height), \
               (to, pitch, value, width, height))

WRAP_WHOLE(cuMemcpy2D, _v2, (const void *copy), (copy));
WRAP_WHOLE(cuMemcpy3D, _v2, (const void *copy), (copy));
WRAP_BLOCKING(cuMemcpy2DUnaligned, _v2, (const void *copy), (copy));
WRAP_BLOCKING(cuMemcpy3DPeer, , (const void *copy), (copy));
WRAP_QUEUED(FIRST_VERSION, cuMemcpy3DPeerAsync, , (const void *copy), (copy));
WRAP_FILL_2D(cuMemsetD2D8, unsigned char);
WRAP_FILL_2D(cuMemsetD2D16, unsigned short);
WRAP_FILL_2D(cuMemsetD2D32, unsigned);

WRAP_WHOLE(cuMemcpyHtoA, _v2, (void *to, size_t offset, const void *from, size_t bytes), (to, offset, from, bytes));
WRAP_WHOLE(cuMemcpyAtoH, _v2, (void *to, void *from, size_t offset, size_t bytes), (to, from, offset, bytes));
WRAP_BLOCKING(cuMemcpyDtoA, _v2, (void *to, size_t offset, CUdeviceptr from, size_t bytes), (to, offset, from, bytes));
WRAP_BLOCKING(cuMemcpyAtoD, _v2, (CUdeviceptr to, void *from, size_t offset, size_t bytes), (to, from, offset, bytes));
WRAP_BLOCKING(cuMemcpyAtoA, _v2, (void *to, size_t to_offset, void *from, size_t from_offset, size_t bytes),
              (to, to_offset, from, from_offset, bytes));

#define BATCH void *sizes, size_t count, void *hints, void *hint_indices, size_t hint_count
#define BATCH_VALUES sizes, count, hints, hint_indices, hint_count
WRAP_QUEUED(12080, cuMemcpyBatchAsync, , (void *to, void *from, BATCH, void *failed), (to, from, BATCH_VALUES, failed));
WRAP_QUEUED(13000, cuMemcpyBatchAsync, _v2, (void *to, void *from, BATCH), (to, from, BATCH_VALUES));
WRAP_QUEUED(12080, cuMemcpy3DBatchAsync, , (size_t count, void *copies, void *failed, uint64_t flags),
            (count, copies, failed, flags));
WRAP_QUEUED(13000, cuMemcpy3DBatchAsync, _v2, (size_t count, void *copies, uint64_t flags), (count, copies, flags));
WRAP_QUEUED(13020, cuMemcpy3DWithAttributesAsync, , (void *copy, uint64_t flags), (copy, flags));
WRAP_QUEUED(13050, cuFabricCpyBatchAsync, , (size_t count, void *copies, uint64_t flags), (count, copies, flags));
WRAP_QUEUED(12060, cuMemBatchDecompressAsync, , (void *batch, size_t count, unsigned flags, void *failed),
            (batch, count, flags, failed));

typedef struct {
    int type, id;
} memory_location;

WRAP_QUEUED(8000, cuMemPrefetchAsync, , (CUdeviceptr memory, size_t bytes, int device), (memory, bytes, device));
WRAP_QUEUED(12020, cuMemPrefetchAsync, _v2, (CUdeviceptr memory, size_t bytes, memory_location to, unsigned flags),
            (memory, bytes, to, flags));
WRAP_QUEUED(13000, cuMemPrefetchBatchAsync, , (void *ranges, BATCH, uint64_t flags), (ranges, BATCH_VALUES, flags));
WRAP_QUEUED(13000, cuMemDiscardAndPrefetchBatchAsync, , (void *ranges, BATCH, uint64_t flags),
            (ranges, BATCH_VALUES, flags));

/* These queue nothing, but they are where a program learns of a fault. */
#define WRAP_WAIT(name, base, since, is_per_thread, parameters, arguments) \
    WRAP_FORM(name, base, since, is_per_thread, parameters, gate_note_result(result = real arguments);)

WRAP_WAIT(cuCtxSynchronize, cuCtxSynchronize, 0, false, (void), ());
WRAP_WAIT(cuCtxSynchronize_v2, cuCtxSynchronize, 13000, false, (CUcontext context), (context));
WRAP_WAIT(cuEventSynchronize, cuEventSynchronize, 0, false, (CUevent event), (event));
WRAP_WAIT(cuStreamSynchronize, cuStreamSynchronize, 0, false, (CUstream stream), (stream));
WRAP_WAIT(cuStreamSynchronize_ptsz, cuStreamSynchronize, 0, true, (CUstream stream), (stream));
