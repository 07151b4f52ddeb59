#include "memory.h"

#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <unistd.h>

#include "task.h"
#include "wrap.h"

#define PITCH_MULTIPLE 512u

/* Pointers and handles come from different spaces. */
enum kind { POINTER, HANDLE };

typedef struct {
    uint64_t id, bytes;
    enum kind kind;
} allocation;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *allocations;
static fr_gpu_user *own_entry;

static int compare(const void *left, const void *right) {
    const allocation *a = left, *b = right;
    return a->kind != b->kind ? (int)a->kind - (int)b->kind : (a->id > b->id) - (a->id < b->id);
}

/* NULL if the task has too many processes on the GPU. */
static fr_gpu_user *entry(void) {
    uint64_t pid = (uint64_t)getpid();
    pthread_mutex_lock(&lock);
    if (own_entry && own_entry->pid != pid) own_entry = NULL; /* we are a fork */
    /* An entry with our id is left from before an exec. */
    for (unsigned pass = 0; !own_entry && pass < 2 * FR_GPU_USERS; pass++) {
        fr_gpu_user *user = &task.slot->gpu_users[pass % FR_GPU_USERS];
        if (!atomic_compare_exchange_strong(&user->pid, &(uint64_t){pass < FR_GPU_USERS ? pid : 0}, pid)) continue;
        user->bytes = 0;
        own_entry = user;
    }
    pthread_mutex_unlock(&lock);
    return own_entry;
}

static uint64_t used_bytes(void) {
    uint64_t bytes = 0;
    for (unsigned i = 0; i < FR_GPU_USERS; i++)
        if (task.slot->gpu_users[i].pid) bytes += task.slot->gpu_users[i].bytes + task.slot->gpu_unseen_bytes;
    return bytes;
}

/* It books first and checks after, so two processes cannot both take the last of the room. */
static bool book(uint64_t bytes) {
    if (!task_find()) return true;
    fr_gpu_user *user = entry();
    if (!user || bytes > INT64_MAX / FR_GPU_USERS) return false;
    user->bytes += bytes;
    uint64_t limit_bytes = task.slot->gpu_limit_bytes, wanted_bytes = used_bytes();
    bool fits = !limit_bytes || wanted_bytes <= limit_bytes;
    if (!fits) user->bytes -= bytes;
    task.slot->gpu_refused_bytes = fits ? 0 : wanted_bytes;
    return fits;
}

static void settle(CUresult result, enum kind kind, const unsigned long long *id, uint64_t bytes) {
    if (!task.page) return;
    allocation *made = result == CUDA_SUCCESS && bytes ? malloc(sizeof *made) : NULL;
    if (!made) {
        own_entry->bytes -= bytes;
        return;
    }
    *made = (allocation){*id, bytes, kind};
    pthread_mutex_lock(&lock);
    allocation **held = tsearch(made, &allocations, compare);
    if (held && *held != made) { /* the earlier one went with its context */
        own_entry->bytes -= (*held)->bytes;
        (*held)->bytes = bytes;
        free(made);
    }
    pthread_mutex_unlock(&lock);
}

/* Before the driver's call: after it, another thread may already have been given the same address. */
static void forget(enum kind kind, uint64_t id) {
    pthread_mutex_lock(&lock);
    allocation **held = tfind(&(allocation){id, 0, kind}, &allocations, compare);
    if (held) {
        allocation *found = *held;
        own_entry->bytes -= found->bytes;
        tdelete(found, &allocations, compare);
        free(found);
    }
    pthread_mutex_unlock(&lock);
}

bool memory_admit_context(void) { return book(0); }

#define CAPPED(kind, id, bytes, arguments)             \
    if (!book(bytes)) return CUDA_ERROR_OUT_OF_MEMORY; \
    result = real arguments;                           \
    settle(result, kind, id, bytes);

WRAP_PLAIN(cuMemAlloc, _v2, (CUdeviceptr *pointer, size_t bytes), CAPPED(POINTER, pointer, bytes, (pointer, bytes)));

WRAP_PLAIN(cuMemAllocManaged, , (CUdeviceptr *pointer, size_t bytes, unsigned flags),
           CAPPED(POINTER, pointer, bytes, (pointer, bytes, flags)));

WRAP_PLAIN(cuMemAllocPitch, _v2, (CUdeviceptr *pointer, size_t *pitch, size_t width, size_t height, unsigned unit),
           size_t bytes = (width + PITCH_MULTIPLE - 1) / PITCH_MULTIPLE * PITCH_MULTIPLE * height;
           CAPPED(POINTER, pointer, bytes, (pointer, pitch, width, height, unit)));

WRAP(cuMemAllocAsync, , _ptsz, (CUdeviceptr *pointer, size_t bytes, CUstream stream),
     CAPPED(POINTER, pointer, bytes, (pointer, bytes, stream)));

WRAP(cuMemAllocFromPoolAsync, , _ptsz, (CUdeviceptr *pointer, size_t bytes, void *pool, CUstream stream),
     CAPPED(POINTER, pointer, bytes, (pointer, bytes, pool, stream)));

WRAP_PLAIN(cuMemCreate, , (unsigned long long *handle, size_t bytes, const CUmemAllocationProp *kind, unsigned long long flags),
           if (!kind || kind->location_type != CU_MEM_LOCATION_TYPE_DEVICE) return real(handle, bytes, kind, flags);
           CAPPED(HANDLE, handle, bytes, (handle, bytes, kind, flags)));

WRAP_PLAIN(cuMemFree, _v2, (CUdeviceptr pointer), forget(POINTER, pointer); result = real(pointer););

WRAP(cuMemFreeAsync, , _ptsz, (CUdeviceptr pointer, CUstream stream),
     forget(POINTER, pointer); result = real(pointer, stream););

WRAP_PLAIN(cuMemRelease, , (unsigned long long handle), forget(HANDLE, handle); result = real(handle););

/* Inference engines size their caches from this. */
static void show_the_cap(size_t *free_bytes, size_t *total_bytes) {
    uint64_t limit_bytes = task_find() ? task.slot->gpu_limit_bytes : 0;
    if (!limit_bytes) return;
    entry();
    uint64_t taken_bytes = used_bytes(), left_bytes = limit_bytes > taken_bytes ? limit_bytes - taken_bytes : 0;
    if (free_bytes && *free_bytes > left_bytes) *free_bytes = left_bytes;
    if (total_bytes && *total_bytes > limit_bytes) *total_bytes = limit_bytes;
}

WRAP_PLAIN(cuMemGetInfo, _v2, (size_t *free_bytes, size_t *total_bytes),
           result = real(free_bytes, total_bytes);
           if (result == CUDA_SUCCESS) show_the_cap(free_bytes, total_bytes););
