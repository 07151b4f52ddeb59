#include "memory.h"

#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <unistd.h>

#include "driver/wrap.h"
#include "pieces.h"
#include "pool.h"
#include "swap.h"
#include "task.h"

#define PITCH_MULTIPLE 512u
#define LOOK_AGAIN_US 5000u

/* Pointers, handles and mapped addresses come from different spaces. */
enum kind { POINTER, HANDLE, MAPPING };

/* The driver frees memory only once it has been released, and is mapped nowhere. */
typedef struct {
    uint64_t bytes, references;
} allocation;

typedef struct {
    enum kind kind;
    uint64_t first, span; /* a mapping spans its bytes, and the others 1 */
    uint64_t count;       /* a handle can be retained again */
    allocation *memory;
} reference;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *references;
static fr_gpu_user *own_entry;

static int compare(const void *left, const void *right) {
    const reference *a = left, *b = right;
    if (a->kind != b->kind) return (int)a->kind - (int)b->kind;
    return (a->first >= b->first + b->span) - (b->first >= a->first + a->span);
}

fr_gpu_user *memory_entry(void) {
    uint64_t pid = (uint64_t)getpid();
    pthread_mutex_lock(&lock);
    if (own_entry && own_entry->pid != pid) own_entry = NULL; /* we are a fork */
    /* An entry with our id is left from before an exec. */
    for (unsigned pass = 0; !own_entry && pass < 2 * FR_GPU_USERS; pass++) {
        fr_gpu_user *user = &task.slot->gpu_users[pass % FR_GPU_USERS];
        if (!atomic_compare_exchange_strong(&user->pid, &(uint64_t){pass < FR_GPU_USERS ? pid : 0}, pid)) continue;
        user->bytes = user->swappable_bytes = user->swapped_bytes = user->pinned_bytes = 0;
        own_entry = user;
    }
    pthread_mutex_unlock(&lock);
    return own_entry;
}

/* It books first and checks after, so two processes cannot both take the last of the room. */
static bool book(uint64_t bytes) {
    if (!task_find()) return true;
    fr_gpu_user *user = memory_entry();
    if (!user || bytes > INT64_MAX / FR_GPU_USERS) return false;
    user->bytes += bytes;
    uint64_t limit_bytes = task.slot->gpu_limit_bytes, wanted_bytes = fr_gpu_bytes(task.slot);
    bool fits = !limit_bytes || wanted_bytes <= limit_bytes;
    if (!fits) user->bytes -= bytes;
    task.slot->gpu_refused_bytes = fits ? 0 : wanted_bytes;
    return fits;
}

/* These three need the lock. */
static reference *find(enum kind kind, uint64_t first, uint64_t span) {
    reference **found = tfind(&(reference){.kind = kind, .first = first, .span = span}, &references, compare);
    return found ? *found : NULL;
}

static void drop(reference *held) {
    if (!--held->memory->references) {
        own_entry->bytes -= held->memory->bytes;
        free(held->memory);
    }
    tdelete(held, &references, compare);
    free(held);
}

static void add(enum kind kind, uint64_t first, uint64_t span, allocation *memory) {
    reference *made = malloc(sizeof *made);
    memory->references++;
    for (reference *stale; (stale = find(kind, first, span));) drop(stale); /* it went with its context */
    if (!made) return;
    *made = (reference){kind, first, span, 1, memory};
    tsearch(made, &references, compare);
}

static void settle(CUresult result, enum kind kind, const unsigned long long *id, uint64_t bytes) {
    if (!task.page) return;
    allocation *made = result == CUDA_SUCCESS && bytes ? malloc(sizeof *made) : NULL;
    if (!made) {
        own_entry->bytes -= bytes;
        return;
    }
    *made = (allocation){.bytes = bytes};
    pthread_mutex_lock(&lock);
    add(kind, *id, 1, made);
    pthread_mutex_unlock(&lock);
}

/* Before the driver's call: after it, another thread may already have been given the same address. */
static void forget(enum kind kind, uint64_t first, uint64_t span) {
    pthread_mutex_lock(&lock);
    for (reference *held; span && (held = find(kind, first, span)) && !--held->count;) drop(held);
    pthread_mutex_unlock(&lock);
}

static void note_mapping(CUdeviceptr address, uint64_t bytes, uint64_t handle) {
    pthread_mutex_lock(&lock);
    reference *held = find(HANDLE, handle, 1);
    if (held && bytes) add(MAPPING, address, bytes, held->memory);
    pthread_mutex_unlock(&lock);
}

static void note_retained(uint64_t handle, CUdeviceptr address) {
    pthread_mutex_lock(&lock);
    reference *held = find(HANDLE, handle, 1), *mapping = find(MAPPING, address, 1);
    if (held) held->count++;
    else if (mapping) add(HANDLE, handle, 1, mapping->memory);
    pthread_mutex_unlock(&lock);
}

/* Not while a swap is held up, since that may be what the trainer waits for. */
static void let_the_trainer_grow(void) {
    while (task_find() && fr_now_ns() < task.page->memory_wanted_until_ns) usleep(LOOK_AGAIN_US);
}

bool memory_admit_context(void) {
    let_the_trainer_grow();
    return book(0);
}

#define CAPPED(kind, id, bytes, ...)       \
    let_the_trainer_grow();                \
    swap_enter();                          \
    result = CUDA_ERROR_OUT_OF_MEMORY;     \
    if (book(bytes)) {                     \
        __VA_ARGS__;                       \
        settle(result, kind, id, bytes);   \
    }                                      \
    swap_leave();

WRAP_PLAIN(cuMemAlloc, _v2, (CUdeviceptr *pointer, size_t bytes),
           CAPPED(POINTER, pointer, bytes,
                  if (!pool_allocate(pointer, bytes, NULL, &result)) result = real(pointer, bytes)));

WRAP_PLAIN(cuMemAllocManaged, , (CUdeviceptr *pointer, size_t bytes, unsigned flags),
           CAPPED(POINTER, pointer, bytes, result = real(pointer, bytes, flags)));

WRAP_PLAIN(cuMemAllocPitch, _v2, (CUdeviceptr *pointer, size_t *pitch, size_t width, size_t height, unsigned unit),
           size_t bytes = (width + PITCH_MULTIPLE - 1) / PITCH_MULTIPLE * PITCH_MULTIPLE * height;
           CAPPED(POINTER, pointer, bytes, result = real(pointer, pitch, width, height, unit)));

WRAP(cuMemAllocAsync, , _ptsz, (CUdeviceptr *pointer, size_t bytes, CUstream stream),
     CAPPED(POINTER, pointer, bytes,
            if (!pool_allocate(pointer, bytes, driver_stream(stream, per_thread), &result))
                result = real(pointer, bytes, stream)));

/* A pool that the program has made may hold another kind of memory. */
static bool is_the_default_pool(void *pool) {
    void *found = NULL;
    int device;
    if (swap_is_on() && !DRIVER(cuCtxGetDevice, (int *), &device))
        DRIVER(cuDeviceGetDefaultMemPool, (void **, int), &found, device);
    return found && found == pool;
}

WRAP(cuMemAllocFromPoolAsync, , _ptsz, (CUdeviceptr *pointer, size_t bytes, void *pool, CUstream stream),
     CAPPED(POINTER, pointer, bytes,
            if (!is_the_default_pool(pool) ||
                !pool_allocate(pointer, bytes, driver_stream(stream, per_thread), &result))
                result = real(pointer, bytes, pool, stream)));

WRAP_PLAIN(cuMemCreate, , (CUmemHandle *handle, size_t bytes, const CUmemAllocationProp *kind, uint64_t flags),
           if (!kind || kind->location_type != CU_MEM_LOCATION_TYPE_DEVICE) return real(handle, bytes, kind, flags);
           bool is_ordinary = handle && !flags && !kind->usage;
           CAPPED(HANDLE, handle, bytes,
                  result = is_ordinary && swap_prepare() ? pieces_mem_create(handle, bytes, kind)
                                                         : real(handle, bytes, kind, flags)));

WRAP_PLAIN(cuMemFree, _v2, (CUdeviceptr pointer),
           UNSWAPPED(forget(POINTER, pointer, 1);
                     if (!pool_free(pointer, NULL, &result)) result = real(pointer);));

WRAP(cuMemFreeAsync, , _ptsz, (CUdeviceptr pointer, CUstream stream),
     UNSWAPPED(forget(POINTER, pointer, 1);
               if (!pool_free(pointer, driver_stream(stream, per_thread), &result)) result = real(pointer, stream);));

WRAP_PLAIN(cuMemRelease, , (CUmemHandle handle),
           UNSWAPPED(forget(HANDLE, handle, 1); result = (swap_is_on() ? pieces_mem_release : real)(handle);));

WRAP_PLAIN(cuMemMap, , (CUdeviceptr address, size_t bytes, size_t offset, CUmemHandle handle, uint64_t flags),
           UNSWAPPED(result = (swap_is_on() ? pieces_mem_map : real)(address, bytes, offset, handle, flags);
                     if (result == CUDA_SUCCESS) note_mapping(address, bytes, handle);));

WRAP_PLAIN(cuMemUnmap, , (CUdeviceptr address, size_t bytes),
           UNSWAPPED(forget(MAPPING, address, bytes);
                     result = (swap_is_on() ? pieces_mem_unmap : real)(address, bytes);));

WRAP_PLAIN(cuMemRetainAllocationHandle, , (CUmemHandle *handle, CUdeviceptr address),
           UNSWAPPED(result = (swap_is_on() ? pieces_mem_retain : real)(handle, address);
                     if (result == CUDA_SUCCESS) note_retained(*handle, address);));

/* Inference engines size their caches from this. */
static void show_the_cap(size_t *free_bytes, size_t *total_bytes) {
    uint64_t limit_bytes = task_find() ? task.slot->gpu_limit_bytes : 0;
    if (!limit_bytes) return;
    memory_entry();
    uint64_t taken_bytes = fr_gpu_bytes(task.slot);
    uint64_t left_bytes = limit_bytes > taken_bytes ? limit_bytes - taken_bytes : 0;
    if (free_bytes && *free_bytes > left_bytes) *free_bytes = left_bytes;
    if (total_bytes && *total_bytes > limit_bytes) *total_bytes = limit_bytes;
}

WRAP_PLAIN(cuMemGetInfo, _v2, (size_t *free_bytes, size_t *total_bytes),
           UNSWAPPED(result = real(free_bytes, total_bytes);
                     if (result == CUDA_SUCCESS) show_the_cap(free_bytes, total_bytes);));
