#include "pieces.h"

#include <pthread.h>
#include <stdlib.h>

#include "memory.h"

typedef struct piece {
    struct piece *next;
    CUmemHandle handle; /* the driver's, while it is on the GPU */
    CUmemAllocationProp kind;
    pieces_size size;
    size_t host_offset;  /* during a swap */
    unsigned references; /* the program's, and one for each mapping */
    bool is_on_gpu, is_shared, is_plain;
} piece;

typedef struct mapping {
    struct mapping *next;
    piece *piece;
    CUdeviceptr address;
    size_t bytes, offset;
    int protection;
    bool is_swapped_out;
} mapping;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static piece *pieces;
static mapping *mappings;
static CUcontext context;
static CUmemAllocationProp plain_kind = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                         .location_type = CU_MEM_LOCATION_TYPE_DEVICE};
static size_t granularity;
static bool is_primary;
static _Atomic bool has_stopped;

bool pieces_begin(void) {
    CUcontext primary = NULL;
    int *device = &plain_kind.location_id;
    if (DRIVER(cuCtxGetCurrent, (CUcontext *), &context) || DRIVER(cuCtxGetDevice, (int *), device)) return false;
    if (driver_has_primary_context(*device) && !DRIVER(cuDevicePrimaryCtxRetain, (CUcontext *, int), &primary, *device))
        DRIVER(cuDevicePrimaryCtxRelease_v2, (int), *device);
    is_primary = primary == context;
    return !DRIVER(cuMemGetAllocationGranularity, (size_t *, const void *, int), &granularity, &plain_kind, 0);
}

CUcontext pieces_context(void) { return context; }

bool pieces_context_is_primary(void) { return is_primary; }

bool pieces_are_swappable(void) { return !has_stopped; }

size_t pieces_rounded(size_t bytes) {
    return bytes < granularity ? 0 : (bytes + granularity - 1) / granularity * granularity;
}

/* The static functions from here on need the lock. */
static void share(piece *held) {
    if (!held->is_shared) memory_entry()->swappable_bytes -= held->size.bytes;
    held->is_shared = true;
}

void pieces_stop_swapping(void) {
    pthread_mutex_lock(&lock);
    has_stopped = true;
    for (piece *each = pieces; each; each = each->next) share(each);
    pthread_mutex_unlock(&lock);
}

static piece *piece_of(CUmemHandle handle) {
    piece *found = pieces;
    while (found && (uintptr_t)found != handle) found = found->next;
    return found;
}

static bool overlaps(const mapping *each, CUdeviceptr address, size_t bytes) {
    return each->address < address + bytes && address < each->address + each->bytes;
}

static mapping *mapping_at(CUdeviceptr address) {
    mapping *found = mappings;
    while (found && !overlaps(found, address, 1)) found = found->next;
    return found;
}

static CUresult create(piece *made) {
    CUresult result = DRIVER(cuMemCreate, (CUmemHandle *, size_t, const void *, uint64_t), &made->handle,
                             made->size.bytes, &made->kind, 0);
    made->is_on_gpu = result == CUDA_SUCCESS;
    return result;
}

static void release(piece *held) {
    if (held->is_on_gpu) DRIVER(cuMemRelease, (CUmemHandle), held->handle);
    held->is_on_gpu = false;
}

static void drop_a_reference(piece *held) {
    if (--held->references) return;
    share(held);
    release(held);
    piece **link = &pieces;
    while (*link != held) link = &(*link)->next;
    *link = held->next;
    free(held);
}

static CUresult map(CUdeviceptr address, size_t bytes, size_t offset, CUmemHandle handle, uint64_t flags) {
    return DRIVER(cuMemMap, (CUdeviceptr, size_t, size_t, CUmemHandle, uint64_t), address, bytes, offset, handle,
                  flags);
}

static CUresult unmap(CUdeviceptr address, size_t bytes) {
    return DRIVER(cuMemUnmap, (CUdeviceptr, size_t), address, bytes);
}

static CUresult set_access(CUdeviceptr address, size_t bytes, const CUmemAccessDesc *accesses, size_t count) {
    return DRIVER(cuMemSetAccess, (CUdeviceptr, size_t, const void *, size_t), address, bytes, accesses, count);
}

static CUmemAccessDesc own_access(int protection) {
    return (CUmemAccessDesc){CU_MEM_LOCATION_TYPE_DEVICE, plain_kind.location_id, protection};
}

static CUresult reserve(CUdeviceptr *address, size_t bytes) {
    return DRIVER(cuMemAddressReserve, (CUdeviceptr *, size_t, size_t, CUdeviceptr, uint64_t), address, bytes, 0, 0, 0);
}

static void unreserve(CUdeviceptr address, size_t bytes) {
    DRIVER(cuMemAddressFree, (CUdeviceptr, size_t), address, bytes);
}

CUresult pieces_mem_create(CUmemHandle *handle, size_t bytes, const CUmemAllocationProp *kind) {
    piece *made = malloc(sizeof *made);
    if (!made) return CUDA_ERROR_OUT_OF_MEMORY;
    *made = (piece){.kind = *kind, .size = {bytes, bytes}, .references = 1, .is_plain = kind == &plain_kind};
    pthread_mutex_lock(&lock);
    CUresult result = create(made);
    if (result == CUDA_SUCCESS) {
        made->next = pieces;
        pieces = made;
        *handle = (uintptr_t)made;
        memory_entry()->swappable_bytes += bytes;
        if (has_stopped) share(made);
    }
    pthread_mutex_unlock(&lock);
    if (result != CUDA_SUCCESS) free(made);
    return result;
}

CUresult pieces_mem_release(CUmemHandle handle) {
    pthread_mutex_lock(&lock);
    piece *held = piece_of(handle);
    if (held) drop_a_reference(held);
    pthread_mutex_unlock(&lock);
    return held ? CUDA_SUCCESS : DRIVER(cuMemRelease, (CUmemHandle), handle);
}

CUresult pieces_mem_map(CUdeviceptr address, size_t bytes, size_t offset, CUmemHandle handle, uint64_t flags) {
    mapping *made = malloc(sizeof *made);
    if (!made) return CUDA_ERROR_OUT_OF_MEMORY;
    pthread_mutex_lock(&lock);
    piece *held = piece_of(handle);
    CUresult result = map(address, bytes, offset, held ? held->handle : handle, flags);
    if (held && result == CUDA_SUCCESS) {
        *made = (mapping){mappings, held, address, bytes, offset, CU_MEM_ACCESS_NONE, false};
        mappings = made;
        held->references++;
    } else {
        free(made);
    }
    pthread_mutex_unlock(&lock);
    return result;
}

CUresult pieces_mem_unmap(CUdeviceptr address, size_t bytes) {
    pthread_mutex_lock(&lock);
    CUresult result = unmap(address, bytes);
    for (mapping **link = &mappings; result == CUDA_SUCCESS && *link;) {
        mapping *each = *link;
        if (!overlaps(each, address, bytes)) {
            link = &each->next;
            continue;
        }
        *link = each->next;
        drop_a_reference(each->piece);
        free(each);
    }
    pthread_mutex_unlock(&lock);
    return result;
}

CUresult pieces_mem_set_access(CUdeviceptr address, size_t bytes, const CUmemAccessDesc *accesses, size_t count) {
    pthread_mutex_lock(&lock);
    CUresult result = set_access(address, bytes, accesses, count);
    for (mapping *each = mappings; result == CUDA_SUCCESS && each; each = each->next) {
        for (size_t i = 0; i < count && overlaps(each, address, bytes); i++) {
            bool is_ours = accesses[i].location_type == CU_MEM_LOCATION_TYPE_DEVICE &&
                           accesses[i].location_id == plain_kind.location_id;
            if (is_ours) each->protection = accesses[i].protection;
            else share(each->piece);
        }
    }
    pthread_mutex_unlock(&lock);
    return result;
}

/* Libraries tell a plain allocation by the refusal. */
CUresult pieces_mem_retain(CUmemHandle *handle, CUdeviceptr address) {
    pthread_mutex_lock(&lock);
    mapping *found = handle ? mapping_at(address) : NULL;
    bool is_retained = found && !found->piece->is_plain;
    if (is_retained) {
        found->piece->references++;
        *handle = (uintptr_t)found->piece;
    }
    pthread_mutex_unlock(&lock);
    if (found) return is_retained ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
    return DRIVER(cuMemRetainAllocationHandle, (CUmemHandle *, CUdeviceptr), handle, address);
}

CUmemHandle pieces_drivers_handle(CUmemHandle handle, bool is_shared) {
    pthread_mutex_lock(&lock);
    piece *held = piece_of(handle);
    if (held && is_shared) share(held);
    if (held) handle = held->handle;
    pthread_mutex_unlock(&lock);
    return handle;
}

void pieces_share(CUdeviceptr address, size_t bytes) {
    pthread_mutex_lock(&lock);
    for (mapping *each = mappings; each; each = each->next)
        if (overlaps(each, address, bytes)) share(each->piece);
    pthread_mutex_unlock(&lock);
}

CUresult pieces_allocate(CUdeviceptr *address, size_t bytes) {
    CUmemHandle handle;
    CUdeviceptr made = 0;
    CUmemAccessDesc access = own_access(CU_MEM_ACCESS_READ_AND_WRITE);
    CUresult result = pieces_mem_create(&handle, bytes, &plain_kind);
    if (result != CUDA_SUCCESS) return result;
    result = reserve(&made, bytes);
    if (result == CUDA_SUCCESS) result = pieces_mem_map(made, bytes, 0, handle, 0);
    if (result == CUDA_SUCCESS) result = pieces_mem_set_access(made, bytes, &access, 1);
    pieces_mem_release(handle);
    if (result == CUDA_SUCCESS) *address = made;
    else if (made) pieces_free(made, bytes);
    return result;
}

void pieces_free(CUdeviceptr address, size_t bytes) {
    pieces_mem_unmap(address, bytes);
    unreserve(address, bytes);
}

void pieces_recount(CUdeviceptr address, uint64_t counted_bytes) {
    pthread_mutex_lock(&lock);
    mapping_at(address)->piece->size.counted_bytes = counted_bytes;
    pthread_mutex_unlock(&lock);
}

pieces_size pieces_lay_out(void) {
    pieces_size sum = {0};
    for (piece *each = pieces; each; each = each->next) {
        if (each->is_shared) continue;
        each->host_offset = sum.bytes;
        sum.bytes += each->size.bytes;
        sum.counted_bytes += each->size.counted_bytes;
    }
    return sum;
}

pieces_batch pieces_batch_after(pieces_batch earlier, size_t least_bytes) {
    pieces_batch batch = {.offset = earlier.offset + earlier.bytes};
    for (piece *each = pieces; each && batch.bytes < least_bytes; each = each->next)
        if (!each->is_shared && each->host_offset >= batch.offset) batch.bytes += each->size.bytes;
    return batch;
}

static bool is_in(const piece *held, pieces_batch batch) {
    return !held->is_shared && held->host_offset - batch.offset < batch.bytes;
}

bool pieces_open_window(pieces_batch *batch) {
    CUdeviceptr window;
    CUmemAccessDesc access = own_access(CU_MEM_ACCESS_READ_AND_WRITE);
    if (reserve(&window, batch->bytes)) return false;
    size_t mapped_bytes = 0;
    for (piece *each = pieces; each; each = each->next) {
        if (!is_in(each, *batch)) continue;
        if (map(window + mapped_bytes, each->size.bytes, 0, each->handle, 0)) break;
        mapped_bytes += each->size.bytes;
    }
    if (mapped_bytes == batch->bytes && !set_access(window, batch->bytes, &access, 1)) {
        batch->window = window;
        return true;
    }
    if (mapped_bytes) unmap(window, mapped_bytes);
    unreserve(window, batch->bytes);
    return false;
}

void pieces_close_window(pieces_batch batch) {
    if (!batch.window) return;
    unmap(batch.window, batch.bytes);
    unreserve(batch.window, batch.bytes);
}

bool pieces_remove(pieces_batch batch) {
    for (mapping *each = mappings; each; each = each->next) {
        if (!is_in(each->piece, batch) || each->is_swapped_out) continue;
        if (unmap(each->address, each->bytes)) return false;
        each->is_swapped_out = true;
    }
    for (piece *each = pieces; each; each = each->next)
        if (is_in(each, batch)) release(each);
    return true;
}

bool pieces_create(pieces_batch batch) {
    for (piece *each = pieces; each; each = each->next)
        if (is_in(each, batch) && create(each)) return false;
    return true;
}

bool pieces_map(pieces_batch batch) {
    for (mapping *each = mappings; each; each = each->next) {
        if (!is_in(each->piece, batch)) continue;
        CUmemAccessDesc access = own_access(each->protection);
        if (map(each->address, each->bytes, each->offset, each->piece->handle, 0)) return false;
        each->is_swapped_out = false;
        if (each->protection != CU_MEM_ACCESS_NONE && set_access(each->address, each->bytes, &access, 1)) return false;
    }
    return true;
}
