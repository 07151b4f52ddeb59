/* The little of the CUDA driver API that the gate and the guard need, so that they build without the toolkit. */
#ifndef FREERIDE_DRIVER_H
#define FREERIDE_DRIVER_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef int CUresult;
typedef unsigned long long CUdeviceptr, CUmemHandle;
typedef void *CUstream, *CUevent, *CUfunction, *CUcontext, *CUgraph, *CUgraphNode, *CUgraphExec;

/* The newest CUDA whose calls have been checked against our wrappers. */
#define KNOWN_CUDA_VERSION 13050

#define CUDA_SUCCESS 0
#define CUDA_ERROR_INVALID_VALUE 1
#define CUDA_ERROR_OUT_OF_MEMORY 2
#define CUDA_ERROR_NOT_FOUND 500
#define CUDA_ERROR_NOT_READY 600
#define CUDA_ERROR_ILLEGAL_ADDRESS 700
#define CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED 712
#define CUDA_ERROR_LAUNCH_FAILED 719
#define CUDA_ERROR_NOT_SUPPORTED 801
#define CU_STREAM_LEGACY ((CUstream)0x1)
#define CU_STREAM_PER_THREAD ((CUstream)0x2)
#define CU_LAUNCH_PARAM_BUFFER_POINTER ((void *)0x1)
#define CU_LAUNCH_PARAM_BUFFER_SIZE ((void *)0x2)
#define CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM 2u
#define CU_MEMHOSTREGISTER_PORTABLE_AND_DEVICEMAP 3u
#define CU_STREAM_NON_BLOCKING 1u
#define CU_EVENT_DISABLE_TIMING 2u
#define CU_STREAM_CAPTURE_MODE_RELAXED 2
#define CU_STREAM_MEM_OP_WAIT_VALUE_32 1
#define CU_STREAM_MEM_OP_WRITE_VALUE_32 2
#define CU_STREAM_WAIT_VALUE_GEQ 0u
#define CU_STREAM_WAIT_VALUE_EQ 1u
#define CU_POINTER_ATTRIBUTE_MEMORY_TYPE 2
#define CU_MEMORYTYPE_DEVICE 2u
#define CU_MEM_LOCATION_TYPE_DEVICE 1
#define CU_MEM_ALLOCATION_TYPE_PINNED 1
#define CU_MEM_ACCESS_NONE 0
#define CU_MEM_ACCESS_READ_AND_WRITE 3
#define CU_DEVICE_ATTRIBUTE_MPS_ENABLED 133

typedef struct {
    int operation;
    CUdeviceptr address;
    uint64_t value;
    unsigned flags;
    uint64_t reserved[2];
} CUstreamMemOp;
_Static_assert(sizeof(CUstreamMemOp) == 48, "must match CUstreamBatchMemOpParams");

typedef struct {
    unsigned grid[3], block[3], shared_bytes;
    CUstream stream;
    void *attributes;
    unsigned attribute_count;
} CUlaunchConfig;

/* The start of the driver's CUDA_LAUNCH_PARAMS. */
typedef struct {
    CUfunction kernel;
    unsigned grid[3], block[3], shared_bytes;
    CUstream stream;
} CUdeviceLaunch;

typedef struct {
    int type, handle_types, location_type, location_id;
    void *for_windows;
    unsigned char compression, allows_rdma;
    unsigned short usage;
    unsigned char reserved[4];
} CUmemAllocationProp;

typedef struct {
    int location_type, location_id, protection;
} CUmemAccessDesc;

/* Each form of a call has its own default stream. */
static inline CUstream driver_stream(CUstream stream, bool per_thread) {
    return stream ? stream : per_thread ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY;
}

typedef void (*any_function)(void);

/* The driver's own `name`, remembered in `cache`; NULL if it has none. */
any_function driver_function(_Atomic any_function *cache, const char *name);

/* Called when a program is handed a newer form of a wrapped call than we know, and so goes round the wrapper. */
void driver_note_unknown_call(const char *base);

/* Calls the real driver: DRIVER(cuEventQuery, (CUevent), event). */
#define DRIVER(name, parameters, ...)                                                   \
    __extension__({                                                                     \
        static _Atomic any_function cache_;                                             \
        CUresult(*call_) parameters = (CUresult(*) parameters)driver_function(&cache_, #name); \
        call_ ? call_(__VA_ARGS__) : CUDA_ERROR_NOT_FOUND;                              \
    })

static inline bool driver_has_primary_context(int device) {
    unsigned flags;
    int active = 1;
    DRIVER(cuDevicePrimaryCtxGetState, (int, unsigned *, int *), device, &flags, &active);
    return active;
}

/* One of our exports. `base` is the name that cuGetProcAddress knows it by. */
typedef struct {
    const char *name, *base;
    int since_version, per_thread;
    any_function wrapper;
    bool (*is_wanted)(void); /* NULL is always */
} __attribute__((aligned(32))) hook;

/* A file whose wrappers serve one option defines this first. Without the option, look-ups find the driver's own. */
#ifndef HOOKS_ARE_WANTED
#define HOOKS_ARE_WANTED NULL
#endif

#define REGISTER_HOOK(name, base, since_version, per_thread)                 \
    __attribute__((used, section("freeride_hooks"))) static hook hook_##name = { \
        #name, #base, since_version, per_thread, (any_function)name, HOOKS_ARE_WANTED}

#endif
