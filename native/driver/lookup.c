/* Hands out our wrappers however a program finds the driver: by linking, dlsym or cuGetProcAddress. */
#include <dlfcn.h>
#include <stdbool.h>
#include <string.h>

#include "page/page.h"
#include "driver/driver.h"

extern hook __start_freeride_hooks[] __attribute__((visibility("hidden")));
extern hook __stop_freeride_hooks[] __attribute__((visibility("hidden")));

typedef void *(*dlsym_function)(void *, const char *);

static dlsym_function real_dlsym(void) {
    static _Atomic dlsym_function found;
    static const char *const versions[] = {"GLIBC_2.34", "GLIBC_2.2.5", "GLIBC_2.17"};
    for (size_t i = 0; !found && i < sizeof versions / sizeof *versions; i++)
        found = (dlsym_function)dlvsym(RTLD_NEXT, "dlsym", versions[i]);
    return found;
}

any_function driver_function(_Atomic any_function *cache, const char *name) {
    static void *_Atomic driver;
    if (*cache) return *cache;
    if (!driver) driver = dlopen("libcuda.so.1", RTLD_LAZY);
    return driver ? *cache = (any_function)real_dlsym()(driver, name) : NULL;
}

static bool is_wanted(const hook *entry) { return !entry->is_wanted || entry->is_wanted(); }

static const hook *hook_named(const char *name) {
    if (name[0] != 'c' || name[1] != 'u') return NULL;
    for (const hook *entry = __start_freeride_hooks; entry < __stop_freeride_hooks; entry++)
        if (!strcmp(entry->name, name)) return is_wanted(entry) ? entry : NULL;
    return NULL;
}

/* What dlsym should give where it found `found`. Another preloaded library's wrapper is left in place. */
static void *wrapper_for(const hook *entry, void *found) {
    void *driver = found ? dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD) : NULL;
    void *own = driver ? real_dlsym()(driver, entry->name) : NULL;
    if (driver) dlclose(driver);
    if (found == own) return own ? (void *)entry->wrapper : NULL;
    return found == (void *)entry->wrapper && !own ? NULL : found;
}

FR_EXPORT void *dlsym(void *restrict handle, const char *restrict name) {
    const hook *entry = handle == RTLD_NEXT ? NULL : hook_named(name);
    if (entry) return wrapper_for(entry, real_dlsym()(handle, name));
    /* This must compile to a jump. glibc reads the return address to learn whose RTLD_NEXT and
     * RTLD_DEFAULT are meant, and it has to be the caller's. */
    return real_dlsym()(handle, name);
}

/* A later CUDA may give a known name new parameters, and then hands out another function for it. */
static bool is_unchanged(const char *base, void *function, uint64_t flags) {
    void *known = NULL;
    DRIVER(cuGetProcAddress_v2, (const char *, void **, int, uint64_t, void *), base, &known, KNOWN_CUDA_VERSION, flags,
           NULL);
    return known == function;
}

static void substitute(const char *base, void **function, int version, uint64_t flags) {
    bool per_thread = flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
    const hook *best = NULL;
    for (const hook *entry = __start_freeride_hooks; entry < __stop_freeride_hooks; entry++) {
        if (strcmp(entry->base, base) || version < entry->since_version || !is_wanted(entry)) continue;
        if (entry->per_thread && !per_thread) continue;
        if (!best || entry->since_version + entry->per_thread > best->since_version + best->per_thread) best = entry;
    }
    _Atomic any_function own = NULL;
    if (!best || !driver_function(&own, best->name)) return;
    if (version <= KNOWN_CUDA_VERSION || is_unchanged(base, *function, flags)) *function = (void *)best->wrapper;
    else driver_note_unknown_call(base);
}

FR_EXPORT CUresult cuGetProcAddress(const char *base, void **function, int version, uint64_t flags) {
    CUresult result =
        DRIVER(cuGetProcAddress, (const char *, void **, int, uint64_t), base, function, version, flags);
    if (result == CUDA_SUCCESS && *function) substitute(base, function, version, flags);
    return result;
}
REGISTER_HOOK(cuGetProcAddress, cuGetProcAddress, 0, false);

FR_EXPORT CUresult cuGetProcAddress_v2(const char *base, void **function, int version, uint64_t flags,
                                       void *status) {
    CUresult result = DRIVER(cuGetProcAddress_v2, (const char *, void **, int, uint64_t, void *), base,
                             function, version, flags, status);
    if (result == CUDA_SUCCESS && *function) substitute(base, function, version, flags);
    return result;
}
REGISTER_HOOK(cuGetProcAddress_v2, cuGetProcAddress, 12000, false);
