/* The control call with which the CUDA library gives each new context its time slice. It needs no privilege,
 * concerns that one context, and ends with it. NVIDIA's open kernel modules define it in ctrla06c.h. */
#ifndef FREERIDE_TIME_SLICE_H
#define FREERIDE_TIME_SLICE_H

#include <stdint.h>

#define NV_CONTROL_REQUEST 0xc020462au
#define NV_SET_TIME_SLICE 0xa06c0103u

typedef struct {
    uint32_t client, object, command, flags;
    uint64_t *slice_us;
    uint32_t parameter_bytes, status;
} nv_control;
_Static_assert(sizeof(nv_control) == 32, "the request's number holds this size");

#endif
