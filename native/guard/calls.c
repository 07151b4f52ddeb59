/* The driver calls that can run out of GPU memory. Each is made again once side tasks have given theirs up. */
#include "driver/wrap.h"
#include "guard.h"
#include "silence.h"

#define AGAIN_IF_FULL(on_device, size_bytes, arguments)                                  \
    result = real arguments;                                                             \
    if (__builtin_expect(result == CUDA_ERROR_OUT_OF_MEMORY, 0)) {                       \
        guard_request request = {.device = (int)(on_device), .bytes = size_bytes};       \
        while (result == CUDA_ERROR_OUT_OF_MEMORY && guard_make_room(&request)) result = real arguments; \
        guard_finish(&request);                                                          \
    }

#define FORWARD(device, bytes) AGAIN_IF_FULL(device, bytes, ALL)

#define GUARD_SINCE(since, base, abi) WRAP_PLAIN_SINCE(since, base, abi, ANY, FORWARD(GUARD_CURRENT_DEVICE, 0))
#define GUARD(base) GUARD_SINCE(0, base, )
#define GUARD_V2(base) GUARD_SINCE(FIRST_VERSION, base, _v2)
#define GUARD_ON_STREAM(base) WRAP(base, , _ptsz, ANY, FORWARD(GUARD_CURRENT_DEVICE, 0))
#define GUARD_LAUNCH(base, stream) WRAP(base, , _ptsz, ANY, ENDING_SILENCE(stream, FORWARD(GUARD_CURRENT_DEVICE, 0)))

/* Allocations. In each that names a size, it comes second. */
WRAP_PLAIN(cuMemAlloc, _v2, ANY, FORWARD(GUARD_CURRENT_DEVICE, b));
WRAP(cuMemAllocAsync, , _ptsz, ANY, FORWARD(GUARD_CURRENT_DEVICE, b));
WRAP(cuMemAllocFromPoolAsync, , _ptsz, ANY, FORWARD(GUARD_CURRENT_DEVICE, b));
GUARD(cuMemAllocManaged);
GUARD_V2(cuMemAllocPitch);
GUARD_V2(cuArrayCreate);
GUARD_V2(cuArray3DCreate);
GUARD(cuMipmappedArrayCreate);
GUARD(cuMemPoolCreate);

static int device_of(const CUmemAllocationProp *kind) {
    return kind && kind->location_type == CU_MEM_LOCATION_TYPE_DEVICE ? kind->location_id : GUARD_CURRENT_DEVICE;
}

WRAP_PLAIN(cuMemCreate, , ANY, FORWARD(device_of((const CUmemAllocationProp *)c), b));

/* Mappings, whose page tables lie in the GPU's memory. */
GUARD(cuMemMap);
GUARD(cuMemSetAccess);
GUARD(cuMemPoolSetAccess);
GUARD(cuMemImportFromShareableHandle);
GUARD(cuMemHostAlloc);
GUARD_V2(cuMemAllocHost);
GUARD_SINCE(6050, cuMemHostRegister, _v2);
GUARD(cuCtxEnablePeerAccess);
GUARD(cuMulticastCreate);
GUARD(cuMulticastBindMem);
GUARD(cuMulticastBindAddr);
GUARD_SINCE(13010, cuMulticastBindMem, _v2);
GUARD_SINCE(13010, cuMulticastBindAddr, _v2);

typedef struct {
    char bytes[64];
} ipc_handle;

WRAP_PLAIN_SINCE(11000, cuIpcOpenMemHandle, _v2, (CUdeviceptr *pointer, ipc_handle handle, unsigned flags),
                 AGAIN_IF_FULL(GUARD_CURRENT_DEVICE, 0, (pointer, handle, flags)));

/* Contexts, and what grows them. */
WRAP_PLAIN(cuDevicePrimaryCtxRetain, , ANY, FORWARD(b, 0));
WRAP_PLAIN(cuGreenCtxCreate, , ANY, FORWARD(c, 0));
WRAP_PLAIN(cuCtxCreate, _v2, ANY, FORWARD(c, 0));
WRAP_PLAIN_SINCE(11040, cuCtxCreate, _v3, ANY, FORWARD(e, 0));
WRAP_PLAIN_SINCE(12050, cuCtxCreate, _v4, ANY, FORWARD(d, 0));
GUARD(cuCtxSetLimit);
GUARD(cuStreamCreate);
GUARD(cuStreamCreateWithPriority);
GUARD_SINCE(12050, cuGreenCtxStreamCreate, );
GUARD(cuEventCreate);

/* Modules. A lazy one is loaded by whichever call first needs one of its kernels or variables. */
GUARD(cuModuleLoad);
GUARD(cuModuleLoadData);
GUARD(cuModuleLoadDataEx);
GUARD(cuModuleLoadFatBinary);
GUARD(cuModuleGetFunction);
GUARD_V2(cuModuleGetGlobal);
GUARD(cuLibraryLoadData);
GUARD(cuLibraryLoadFromFile);
GUARD(cuLibraryGetKernel);
GUARD(cuLibraryGetModule);
GUARD(cuLibraryGetGlobal);
GUARD(cuLibraryGetManaged);
GUARD(cuKernelGetFunction);
GUARD(cuKernelGetAttribute);
GUARD(cuKernelSetAttribute);
GUARD(cuFuncLoad);
GUARD(cuFuncGetAttribute);
GUARD(cuFuncSetAttribute);
GUARD(cuOccupancyMaxActiveBlocksPerMultiprocessor);
GUARD(cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags);
GUARD(cuOccupancyMaxPotentialBlockSize);
GUARD(cuOccupancyMaxPotentialBlockSizeWithFlags);
GUARD(cuOccupancyMaxActiveClusters);

/* A launch may also need more local memory for its threads. One that is refused has queued nothing. */
GUARD_LAUNCH(cuLaunchKernel, i);
GUARD_LAUNCH(cuLaunchKernelEx, a ? ((const CUlaunchConfig *)a)->stream : NULL);
GUARD_LAUNCH(cuLaunchCooperativeKernel, i);

/* Graphs. Those with allocation nodes take their memory when they are uploaded or launched. */
GUARD_SINCE(10000, cuGraphInstantiate, );
GUARD_SINCE(11000, cuGraphInstantiate, _v2);
GUARD(cuGraphInstantiateWithFlags);
GUARD_ON_STREAM(cuGraphInstantiateWithParams);
GUARD_LAUNCH(cuGraphUpload, b);
GUARD_LAUNCH(cuGraphLaunch, b);
GUARD(cuGraphExecUpdate);
GUARD_SINCE(12000, cuGraphExecUpdate, _v2);
GUARD(cuGraphAddKernelNode);
GUARD_SINCE(12000, cuGraphAddKernelNode, _v2);
GUARD(cuGraphAddMemAllocNode);
GUARD_SINCE(12030, cuGraphConditionalHandleCreate, );
GUARD_SINCE(12020, cuGraphAddNode, );
GUARD_SINCE(12030, cuGraphAddNode, _v2);
GUARD_SINCE(13040, cuGraphAddNode, _v3);

/* Trainers size their caches and choose algorithms by this, so it must read as it would alone. */
WRAP_PLAIN(cuMemGetInfo, _v2, (size_t *free_bytes, size_t *total_bytes),
           size_t own_total_bytes;
           if (!total_bytes) total_bytes = &own_total_bytes;
           result = real(free_bytes, total_bytes);
           if (result != CUDA_SUCCESS || !free_bytes) return result;
           *free_bytes += guard_side_bytes();
           if (*free_bytes > *total_bytes) *free_bytes = *total_bytes;);
