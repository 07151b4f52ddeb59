/* Part of driver.c. Plain allocations are addresses that nothing lies behind. Processes share the GPU's 80 GiB through
 * the folder STAND_IN_MEMORY, where each keeps its figure in a file that it locks for as long as it lives. */
#define TOTAL_BYTES (80ul << 30)

static uint64_t own_bytes, sizes[4096], next_address = 1;

static uint64_t used_bytes(void) {
    const char *path = getenv("STAND_IN_MEMORY");
    DIR *folder = path ? opendir(path) : NULL;
    uint64_t sum = 0, bytes;
    for (struct dirent *entry; folder && (entry = readdir(folder));) {
        int file = openat(dirfd(folder), entry->d_name, O_RDONLY);
        if (flock(file, LOCK_SH | LOCK_NB) && pread(file, &bytes, 8, 0) == 8) sum += bytes;
        close(file);
    }
    if (folder) closedir(folder);
    return sum;
}

/* A real pool first takes what it can get, and gives that back. So STAND_IN_REFUSAL_MS makes a refusal slow, and the
 * file `refusals` then gets a byte as each begins. */
static int refuse(void) {
    const char *length_ms = getenv("STAND_IN_REFUSAL_MS");
    if (!length_ms) return OUT_OF_MEMORY;
    FILE *refusals = fopen("refusals", "a");
    fputc('.', refusals);
    fclose(refusals);
    usleep(atoi(length_ms) * 1000);
    return OUT_OF_MEMORY;
}

static int take(int64_t bytes) {
    static int file = -1;
    if (!getenv("STAND_IN_MEMORY")) return 0;
    if (bytes > 0 && used_bytes() + bytes > TOTAL_BYTES) return refuse();
    if (file < 0) {
        char path[4096];
        snprintf(path, sizeof path, "%s/%d", getenv("STAND_IN_MEMORY"), getpid());
        flock(file = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600), LOCK_EX);
    }
    own_bytes += bytes;
    return pwrite(file, &own_bytes, 8, 0) != 8;
}

/* STAND_IN_HUNGRY names the one kind of call, beside allocations, that takes memory: 20 GiB. */
static int take_for(const char *kind) { return strcmp(getenv("STAND_IN_HUNGRY") ?: "", kind) ? 0 : take(20l << 30); }

static pthread_mutex_t memory_lock = PTHREAD_MUTEX_INITIALIZER;

static int take_locked(int64_t bytes) {
    pthread_mutex_lock(&memory_lock);
    int result = take(bytes);
    pthread_mutex_unlock(&memory_lock);
    return result;
}

int cuMemAlloc_v2(uint64_t *address, size_t bytes) {
    if (take_locked(bytes)) return OUT_OF_MEMORY;
    sizes[(*address = next_address++) % 4096] = bytes;
    return 0;
}
int cuMemAllocAsync(uint64_t *address, size_t bytes, void *handle) { return cuMemAlloc_v2(address, bytes); }
int cuMemAllocFromPoolAsync(uint64_t *address, size_t bytes) { return cuMemAlloc_v2(address, bytes); }
int cuMemFree_v2(uint64_t address) { return address < next_address ? take_locked(-sizes[address % 4096]) : INVALID; }
int cuMemFreeAsync(uint64_t address, void *handle) { return cuMemFree_v2(address); }
int cuMemAllocHost_v2(void **memory, size_t bytes) { return *memory = malloc(bytes), 0; }
int cuIpcGetMemHandle(void *handle, uint64_t address) { return address < next_address ? 0 : INVALID; }
int cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    return *free_bytes = (*total_bytes = TOTAL_BYTES) - used_bytes(), 0;
}
