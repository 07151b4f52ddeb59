/* Part of driver.c. Memory that is created and mapped at a reserved address is real, and whoever touches an address
 * with nothing mapped, or with no access set, crashes. As in the real driver, the numbers of handles are used again. */
#define GRANULARITY (2ul << 20)
enum { MOST_HANDLES = 4096 };

static struct {
    uint64_t bytes, references;
    int file;
} handles[MOST_HANDLES];

static struct mapping {
    uint64_t address, bytes, handle;
} mappings[MOST_HANDLES];

_Atomic int stand_in_creations;

static int is_live(uint64_t handle) { return handle < MOST_HANDLES && handles[handle].references; }

static int is_reserved(uint64_t address) { return address >> 44; }

static struct mapping *mapping_at(uint64_t address) {
    for (struct mapping *each = mappings; each < mappings + MOST_HANDLES; each++)
        if (address - each->address < each->bytes) return each;
    return NULL;
}

static void *map_nothing(uint64_t address, size_t bytes) {
    return mmap((void *)address, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | (address ? MAP_FIXED : 0), -1, 0);
}

int cuMemGetAllocationGranularity(size_t *bytes, void *kind, int option) { return *bytes = GRANULARITY, 0; }
int cuMemAddressReserve(void **address, size_t bytes) { return *address = map_nothing(0, bytes), 0; }
int cuMemAddressFree(void *address, size_t bytes) {
    return mapping_at((uint64_t)address) ? INVALID : munmap(address, bytes);
}

int cuMemCreate(uint64_t *handle, size_t bytes, void *kind, uint64_t flags) {
    if (bytes % GRANULARITY) return INVALID;
    if (take_locked(bytes)) return OUT_OF_MEMORY;
    for (*handle = 1; is_live(*handle);) ++*handle;
    handles[*handle].bytes = bytes;
    handles[*handle].references = 1;
    stand_in_creations++;
    return ftruncate(handles[*handle].file = memfd_create("gpu", MFD_CLOEXEC), bytes);
}

/* A real release takes time, so a swap frees its memory bit by bit. STAND_IN_RELEASE_MS says how long. */
int cuMemRelease(uint64_t handle) {
    if (!is_live(handle)) return INVALID;
    if (--handles[handle].references) return 0;
    usleep(atoi(getenv("STAND_IN_RELEASE_MS") ?: "0") * 1000);
    close(handles[handle].file);
    return take_locked(-handles[handle].bytes);
}

int cuMemMap(uint64_t address, size_t bytes, size_t offset, uint64_t handle, uint64_t flags) {
    if (!is_live(handle) || mapping_at(address)) return INVALID;
    struct mapping *made = mappings;
    while (made->bytes) made++;
    *made = (struct mapping){address, bytes, handle};
    handles[handle].references++;
    if (is_reserved(address))
        mmap((void *)address, bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, handles[handle].file, offset);
    return 0;
}

int cuMemSetAccess(void *address, size_t bytes, const int (*access)[3], size_t count) {
    return mapping_at((uint64_t)address) ? mprotect(address, bytes, (*access)[2]) : INVALID;
}

int cuMemUnmap(uint64_t address, size_t bytes) {
    for (uint64_t end = address + bytes; address < end;) {
        struct mapping *found = mapping_at(address);
        if (!found) return INVALID;
        if (is_reserved(address)) map_nothing(address, found->bytes);
        address += found->bytes;
        found->bytes = 0;
        cuMemRelease(found->handle);
    }
    return 0;
}

int cuMemRetainAllocationHandle(uint64_t *handle, uint64_t address) {
    struct mapping *found = mapping_at(address);
    return found ? handles[*handle = found->handle].references++, 0 : INVALID;
}

int cuMemExportToShareableHandle(int *file, uint64_t handle) {
    return is_live(handle) ? *file = dup(handles[handle].file), 0 : INVALID;
}

int cuPointerGetAttribute(unsigned *type, int attribute, uint64_t address) {
    return mapping_at(address) ? *type = 2, 0 : INVALID;
}
