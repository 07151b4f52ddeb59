/* The driver calls that only --lend-silent needs. calls.c has the launches, which can also run out of memory. */
#define HOOKS_ARE_WANTED silence_is_watched

#include "driver/wrap.h"
#include "silence.h"
#include "streams.h"

/* `stream` is the parameter that names it. */
#define WORK(stream) ENDING_SILENCE(stream, result = real ALL;)
#define BLOCKING(base, abi) WRAP(base, abi, _ptds, ANY, WORK(NULL))
#define QUEUED_SINCE(since, base, abi, stream) WRAP_SINCE(since, base, abi, _ptsz, ANY, WORK(stream))
#define QUEUED(...) QUEUED_SINCE(FIRST_VERSION, __VA_ARGS__)
#define BOTH(base, abi, async_abi, stream) \
    BLOCKING(base, abi);                   \
    QUEUED(base##Async, async_abi, stream)

BOTH(cuMemcpy, , , d);
BOTH(cuMemcpyHtoD, _v2, _v2, d);
BOTH(cuMemcpyDtoH, _v2, _v2, d);
BOTH(cuMemcpyDtoD, _v2, _v2, d);
BOTH(cuMemcpyPeer, , , f);
BOTH(cuMemcpy2D, _v2, _v2, b);
BOTH(cuMemcpy3D, _v2, _v2, b);
BOTH(cuMemcpy3DPeer, , , b);
BOTH(cuMemcpyHtoA, _v2, _v2, e);
BOTH(cuMemcpyAtoH, _v2, _v2, e);
BOTH(cuMemsetD8, _v2, , d);
BOTH(cuMemsetD16, _v2, , d);
BOTH(cuMemsetD32, _v2, , d);
BOTH(cuMemsetD2D8, _v2, , f);
BOTH(cuMemsetD2D16, _v2, , f);
BOTH(cuMemsetD2D32, _v2, , f);
BLOCKING(cuMemcpy2DUnaligned, _v2);
BLOCKING(cuMemcpyDtoA, _v2);
BLOCKING(cuMemcpyAtoD, _v2);
BLOCKING(cuMemcpyAtoA, _v2);
QUEUED(cuMemcpyWithAttributesAsync, , e);
QUEUED_SINCE(12080, cuMemcpyBatchAsync, , i);
QUEUED_SINCE(13000, cuMemcpyBatchAsync, _v2, h);
QUEUED_SINCE(12080, cuMemcpy3DBatchAsync, , e);
QUEUED_SINCE(13000, cuMemcpy3DBatchAsync, _v2, d);
QUEUED_SINCE(13020, cuMemcpy3DWithAttributesAsync, , c);
QUEUED_SINCE(13050, cuFabricCpyBatchAsync, , d);
QUEUED_SINCE(12060, cuMemBatchDecompressAsync, , e);
QUEUED_SINCE(8000, cuMemPrefetchAsync, , d);
QUEUED_SINCE(12020, cuMemPrefetchAsync, _v2, e);
QUEUED_SINCE(13000, cuMemPrefetchBatchAsync, , h);
QUEUED_SINCE(13000, cuMemDiscardAndPrefetchBatchAsync, , h);

WRAP_PLAIN_SINCE(0, cuLaunch, , ANY, WORK(NULL));
WRAP_PLAIN_SINCE(0, cuLaunchGrid, , ANY, WORK(NULL));
WRAP_PLAIN_SINCE(0, cuLaunchGridAsync, , ANY, WORK(d));
WRAP_PLAIN(cuLaunchCooperativeKernelMultiDevice, , ANY,
           WORK(a && (unsigned)b ? ((const CUdeviceLaunch *)a)->stream : NULL));

/* Makes the call while the driver is asked nothing, and then does `after` if it succeeded. */
#define UNASKED(after)                          \
    if (!silence_is_watched()) return real ALL; \
    streams_lock();                             \
    result = real ALL;                          \
    if (result == CUDA_SUCCESS) after;          \
    streams_unlock();

static void note_capture(CUstream stream) {
    silence_enter(stream);
    silence_leave();
}

WRAP_SINCE(10000, cuStreamBeginCapture, , _ptsz, ANY, UNASKED(note_capture((CUstream)a)));
WRAP_SINCE(10010, cuStreamBeginCapture, _v2, _ptsz, ANY, UNASKED(note_capture((CUstream)a)));
WRAP_SINCE(12030, cuStreamBeginCaptureToGraph, , _ptsz, ANY, UNASKED(note_capture((CUstream)a)));
WRAP_SINCE(13010, cuStreamBeginCaptureToCig, , _ptsz, ANY, UNASKED(note_capture((CUstream)a)));
WRAP_SINCE(13030, cuStreamBeginRecaptureToGraph, , _ptsz, ANY, UNASKED(note_capture((CUstream)a)));
WRAP_PLAIN_SINCE(4000, cuStreamDestroy, _v2, ANY, UNASKED(streams_forget((CUstream)a)));

/* A context takes its streams with it. Those of other contexts are noted again at their next launch. */
static void forget_if_ended(int device) {
    if (!driver_has_primary_context(device)) streams_forget_all();
}

WRAP_PLAIN_SINCE(4000, cuCtxDestroy, _v2, ANY, UNASKED(streams_forget_all()));
WRAP_PLAIN_SINCE(12040, cuGreenCtxDestroy, , ANY, UNASKED(streams_forget_all()));
WRAP_PLAIN_SINCE(7000, cuDevicePrimaryCtxReset, , ANY, UNASKED(streams_forget_all()));
WRAP_PLAIN_SINCE(11000, cuDevicePrimaryCtxReset, _v2, ANY, UNASKED(streams_forget_all()));
WRAP_PLAIN_SINCE(7000, cuDevicePrimaryCtxRelease, , ANY, UNASKED(forget_if_ended((int)a)));
WRAP_PLAIN_SINCE(11000, cuDevicePrimaryCtxRelease, _v2, ANY, UNASKED(forget_if_ended((int)a)));
