/* The driver calls that only swapping needs. Launches and copies are in calls.c, and allocations in memory.c. */
#define HOOKS_ARE_WANTED swap_is_on

#include "driver/wrap.h"
#include "pieces.h"
#include "pool.h"
#include "swap.h"

/* These read or check GPU memory, so they wait until it is back. */
#define WAITS(since, base, abi) WRAP_PLAIN_SINCE(since, base, abi, ANY, UNSWAPPED(result = real ALL;))
#define WAITS_ON_STREAM(base) WRAP_SINCE(11070, base, _v2, _ptsz, ANY, UNSWAPPED(result = real ALL;))

WAITS(4000, cuPointerGetAttribute, );
WAITS(7000, cuPointerGetAttributes, );
WAITS(6000, cuPointerSetAttribute, );
WAITS(3020, cuMemGetAddressRange, _v2);
WAITS(10020, cuMemGetAccess, );
WAITS(13040, cuMemGetLocationInfo, );
WAITS(5000, cuTexObjectCreate, );
WAITS(12000, cuTensorMapReplaceAddress, );
WAITS(10000, cuGraphAddMemcpyNode, );
WAITS(10000, cuGraphAddMemsetNode, );
WAITS(12020, cuGraphAddNode, );
WAITS(12030, cuGraphAddNode, _v2);
WAITS(13040, cuGraphAddNode, _v3);
WAITS(10000, cuGraphMemcpyNodeSetParams, );
WAITS(10000, cuGraphMemsetNodeSetParams, );
WAITS(12020, cuGraphNodeSetParams, );
WAITS(13040, cuGraphNodeSetParams, _v2);
WAITS(10020, cuGraphExecMemcpyNodeSetParams, );
WAITS(10020, cuGraphExecMemsetNodeSetParams, );
WAITS(12020, cuGraphExecNodeSetParams, );
WAITS_ON_STREAM(cuStreamWriteValue32);
WAITS_ON_STREAM(cuStreamWriteValue64);
WAITS_ON_STREAM(cuStreamWaitValue32);
WAITS_ON_STREAM(cuStreamWaitValue64);
WAITS_ON_STREAM(cuStreamBatchMemOp);

#define MANY                                                                                                 \
    (uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d, uintptr_t e, uintptr_t f, uintptr_t g, uintptr_t h, \
     uintptr_t i, uintptr_t j, uintptr_t k, uintptr_t l, uintptr_t m, uintptr_t n, uintptr_t o, uintptr_t p)
#define WAITS_WITH_MANY(since, base) \
    WRAP_PLAIN_SINCE(since, base, , MANY, UNSWAPPED(result = real(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p);))

WAITS_WITH_MANY(12000, cuTensorMapEncodeTiled);
WAITS_WITH_MANY(12000, cuTensorMapEncodeIm2col);
WAITS_WITH_MANY(12080, cuTensorMapEncodeIm2colWide);

WRAP_PLAIN_SINCE(10020, cuMemSetAccess, ,
                 (CUdeviceptr address, size_t bytes, const CUmemAccessDesc *list, size_t count),
                 if (!swap_is_on()) return real(address, bytes, list, count);
                 UNSWAPPED(result = pieces_mem_set_access(address, bytes, list, count);));
WRAP_PLAIN_SINCE(10020, cuMemGetAllocationPropertiesFromHandle, , ANY,
                 UNSWAPPED(b = pieces_drivers_handle(b, false); result = real ALL;));
WRAP_PLAIN_SINCE(11020, cuMemPoolTrimTo, , ANY, UNSWAPPED(pool_trim(); result = real ALL;));

/* Memory that other processes or devices use stays on the GPU. A plain allocation must be the driver's for that. */
static void share(CUdeviceptr address, size_t bytes) {
    if (pool_has(address)) swap_start_again_without();
    pieces_share(address, bytes);
}

#define SHARES_HANDLE(since, base, abi, handle) \
    WRAP_PLAIN_SINCE(since, base, abi, ANY, UNSWAPPED(handle = pieces_drivers_handle(handle, true); result = real ALL;))
#define SHARES_RANGE(since, base, abi, address, bytes) \
    WRAP_PLAIN_SINCE(since, base, abi, ANY, UNSWAPPED(share(address, bytes); result = real ALL;))

SHARES_HANDLE(10020, cuMemExportToShareableHandle, , b);
SHARES_HANDLE(12010, cuMulticastBindMem, , c);
SHARES_HANDLE(13010, cuMulticastBindMem, _v2, d);
SHARES_HANDLE(13030, cuLogicalEndpointBindMem, , d);
SHARES_RANGE(11070, cuMemGetHandleForAddressRange, , b, c);
SHARES_RANGE(4010, cuIpcGetMemHandle, , b, 0);
SHARES_RANGE(11020, cuMemPoolExportPointer, , b, 0);
SHARES_RANGE(12010, cuMulticastBindAddr, , c, d);
SHARES_RANGE(13010, cuMulticastBindAddr, _v2, d, e);
SHARES_RANGE(13030, cuLogicalEndpointBindAddr, , d, e);

static int is_capturing(uintptr_t handle, bool per_thread) {
    int status = 0;
    CUstream stream = driver_stream((CUstream)handle, per_thread);
    if (swap_is_on()) DRIVER(cuStreamIsCapturing, (CUstream, int *), stream, &status);
    return status != 0;
}

/* An end that fails may or may not have ended it. */
#define COUNTING_CAPTURES                                         \
    UNSWAPPED(int was_capturing = is_capturing(a, per_thread);    \
              result = real ALL;                                  \
              swap_count_captures(is_capturing(a, per_thread) - was_capturing);)

WRAP_SINCE(10000, cuStreamBeginCapture, , _ptsz, ANY, COUNTING_CAPTURES);
WRAP_SINCE(10010, cuStreamBeginCapture, _v2, _ptsz, ANY, COUNTING_CAPTURES);
WRAP_SINCE(12030, cuStreamBeginCaptureToGraph, , _ptsz, ANY, COUNTING_CAPTURES);
WRAP_SINCE(13010, cuStreamBeginCaptureToCig, , _ptsz, ANY, COUNTING_CAPTURES);
WRAP_SINCE(13030, cuStreamBeginRecaptureToGraph, , _ptsz, ANY, COUNTING_CAPTURES);
WRAP_SINCE(10000, cuStreamEndCapture, , _ptsz, ANY, COUNTING_CAPTURES);
WRAP_SINCE(13010, cuStreamEndCaptureToCig, , _ptsz, ANY, COUNTING_CAPTURES);

#define ENDS_OUR_CONTEXT_IF(condition)                                                \
    UNSWAPPED(swap_pause_the_pinning();                                               \
              result = real ALL;                                                      \
              if (result == CUDA_SUCCESS && (condition)) pool_end_with_the_context(); \
              swap_resume_the_pinning();)
#define WAS_THE_LAST_RELEASE pieces_context_is_primary() && !driver_has_primary_context((int)a)

WRAP_PLAIN_SINCE(4000, cuCtxDestroy, _v2, ANY, ENDS_OUR_CONTEXT_IF((CUcontext)a == pieces_context()));
WRAP_PLAIN_SINCE(7000, cuDevicePrimaryCtxReset, , ANY, ENDS_OUR_CONTEXT_IF(pieces_context_is_primary()));
WRAP_PLAIN_SINCE(11000, cuDevicePrimaryCtxReset, _v2, ANY, ENDS_OUR_CONTEXT_IF(pieces_context_is_primary()));
WRAP_PLAIN_SINCE(7000, cuDevicePrimaryCtxRelease, , ANY, ENDS_OUR_CONTEXT_IF(WAS_THE_LAST_RELEASE));
WRAP_PLAIN_SINCE(11000, cuDevicePrimaryCtxRelease, _v2, ANY, ENDS_OUR_CONTEXT_IF(WAS_THE_LAST_RELEASE));
