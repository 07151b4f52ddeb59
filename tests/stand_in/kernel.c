/* A stand-in for the driver's kernel module, to be preloaded. It writes each time slice that is set to the descriptor. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

int ioctl(int descriptor, unsigned long request, void *argument) {
    if (request != 0xc020462a) return (int)syscall(SYS_ioctl, descriptor, request, argument);
    struct {
        uint32_t client, object, command, flags;
        uint64_t *slice_us;
        uint32_t bytes, status;
    } *call = argument;
    const char *refused_to = getenv("STAND_IN_REFUSES_SLICES_TO");
    call->status = refused_to && __builtin_strstr(program_invocation_short_name, refused_to);
    if (!call->status) dprintf(descriptor, "%llu\n", (unsigned long long)*call->slice_us);
    return 0;
}
