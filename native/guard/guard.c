/* The guard talks to the tasks' supervisors through the page, so it needs no agent. */
#include "guard.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "driver/driver.h"

/* Killing a task takes a quarter of a second. Under MPS, or with tens of gigabytes of host memory, it takes longer. */
#define PATIENCE_NS 30000000000u
#define TRY_EVERY_US 4000u
/* The driver may hand memory out again a little after its process has gone. */
#define FREEING_NS 150000000u
/* It is renewed at each try. */
#define SWAP_LEASE_NS 100000000u

/* Kept from the start, since a program may clear its environment. */
static char live_directory[PATH_MAX - 64];

/* The hooks look for this name. */
FR_EXPORT bool fr_guard_is_active;

__attribute__((constructor)) static void find_the_agent(void) {
    const char *directory = getenv("FREERIDE_GUARD");
    fr_guard_is_active = directory && !getenv("FREERIDE_PAGE"); /* a side task is no trainer */
    if (fr_guard_is_active) snprintf(live_directory, sizeof live_directory, "%s", directory);
}

void driver_note_unknown_call(const char *base) { (void)base; }

bool guard_page_path(int device, char path[PATH_MAX]) {
    unsigned char uuid[16];
    if (!fr_guard_is_active) return false;
    if (device == GUARD_CURRENT_DEVICE && DRIVER(cuCtxGetDevice, (int *), &device)) device = 0;
    if (DRIVER(cuDeviceGetUuid_v2, (unsigned char *, int), uuid, device)) return false;
    char *end = path + sprintf(path, "%s/GPU", live_directory);
    for (unsigned i = 0; i < sizeof uuid; i++) {
        bool starts_a_group = i == 0 || (i >= 4 && i <= 10 && i % 2 == 0);
        end += sprintf(end, "%s%02x", starts_a_group ? "-" : "", uuid[i]);
    }
    sprintf(end, ".page");
    return true;
}

/* It is mapped anew each time, because each agent makes new pages. */
static fr_page *map_page_of(int device) {
    char path[PATH_MAX];
    if (!guard_page_path(device, path)) return NULL;
    int error = errno;
    fr_page *page = fr_page_map(path);
    errno = error;
    return page;
}

static uint64_t side_bytes(fr_page *page) {
    uint64_t bytes = 0;
    for (unsigned i = 0; i < FR_SLOTS; i++)
        if (page->slots[i].supervisor_pid) bytes += fr_gpu_bytes(&page->slots[i]);
    return bytes;
}

uint64_t guard_side_bytes(void) {
    fr_page *page = map_page_of(GUARD_CURRENT_DEVICE);
    if (!page) return 0;
    uint64_t bytes = side_bytes(page);
    munmap(page, FR_PAGE_BYTES);
    return bytes;
}

/* The lowest priority, then the largest. NULL if all have been asked. */
static fr_slot *next_to_go(fr_page *page, bool is_swapped_out) {
    fr_slot *found = NULL;
    for (fr_slot *slot = page->slots; slot < page->slots + FR_SLOTS; slot++) {
        if (!slot->supervisor_pid || slot->memory_request != FR_MEMORY_NOT_WANTED) continue;
        if ((slot->swap == FR_SWAP_OUT) != is_swapped_out) continue;
        bool goes_first = !found || slot->priority < found->priority ||
                          (slot->priority == found->priority && fr_gpu_bytes(slot) > fr_gpu_bytes(found));
        if (goes_first) found = slot;
    }
    return found;
}

/* Asks tasks until they give `bytes` together. Those that are swapped out still have their contexts to give.
 * Returns false if there was nobody to ask. */
static bool ask(fr_page *page, uint64_t bytes, bool is_swapped_out) {
    uint64_t asked_bytes = 0;
    bool has_asked = false;
    for (fr_slot *slot; asked_bytes < bytes && (slot = next_to_go(page, is_swapped_out)); has_asked = true) {
        bool can_swap = !is_swapped_out && slot->swap_room_bytes && fr_swappable_bytes(slot);
        bool swaps = can_swap || fr_is_moving_memory(slot);
        asked_bytes += swaps ? fr_swappable_bytes(slot) : fr_gpu_bytes(slot);
        slot->memory_request = swaps ? FR_MEMORY_SWAP_WANTED : FR_MEMORY_WANTED;
        page->memory_requests++;
        fr_doorbell_ring(&slot->doorbell);
    }
    return has_asked;
}

/* FR_NOBODY if no task has this request. */
static uint32_t first_asked(fr_page *page, enum fr_memory_request request) {
    for (uint32_t owner = 1; owner <= FR_SLOTS; owner++)
        if (fr_slot_of(page, owner)->supervisor_pid && fr_slot_of(page, owner)->memory_request == request) return owner;
    return FR_NOBODY;
}

static bool is_anyone_leaving(fr_page *page) {
    return first_asked(page, FR_MEMORY_SWAP_WANTED) || first_asked(page, FR_MEMORY_WANTED);
}

static bool has_tasks(fr_page *page) {
    return next_to_go(page, false) || next_to_go(page, true) || is_anyone_leaving(page);
}

/* Their supervisors must be dead or stopped, and the next call need not wait for them again. */
static void give_up_on_the_leaving(fr_page *page) {
    for (fr_slot *slot = page->slots; slot < page->slots + FR_SLOTS; slot++) {
        atomic_compare_exchange_strong(&slot->memory_request, &(uint32_t){FR_MEMORY_SWAP_WANTED}, FR_MEMORY_GIVEN);
        atomic_compare_exchange_strong(&slot->memory_request, &(uint32_t){FR_MEMORY_WANTED}, FR_MEMORY_GIVEN);
    }
}

/* A swap first finishes the work that the task has queued. The trainer waits anyway, so it lends the GPU for that. */
static void lend_for_a_swap(guard_request *request, uint64_t now_ns) {
    fr_page *page = request->page;
    uint32_t owner = first_asked(page, FR_MEMORY_SWAP_WANTED);
    if (!owner) {
        fr_close_epoch(page, request->opened_epoch);
        return;
    }
    uint32_t epoch = fr_open_until_a_launch(page);
    if (epoch) request->opened_epoch = epoch;
    uint64_t word = page->word;
    if (fr_owner(word) != owner) fr_revoke(page, word);
    fr_grant(page, fr_epoch(word), owner, now_ns + SWAP_LEASE_NS);
}

/* False if the GPU has no agent, or is too small for the call anyway. */
static bool begin(guard_request *request, uint64_t now_ns) {
    fr_page *page = request->page = map_page_of(request->device);
    if (!page) return false;
    size_t free_bytes = 0, total_bytes = SIZE_MAX;
    DRIVER(cuMemGetInfo_v2, (size_t *, size_t *), &free_bytes, &total_bytes);
    if (request->bytes > total_bytes) return false;
    request->give_up_ns = now_ns + PATIENCE_NS;
    bool is_still_growing = now_ns < page->memory_wanted_until_ns;
    /* With no task, one more try is enough. One may have ended while the driver was refusing. */
    if (!has_tasks(page) && !is_still_growing) request->freed_ns = now_ns;
    uint64_t missing_bytes = request->bytes > free_bytes ? request->bytes - free_bytes : 1;
    ask(page, is_still_growing ? UINT64_MAX : missing_bytes, false);
    return true;
}

/* A pool takes all that it can get before it refuses, which is slow, and holds up the end of the tasks. */
static bool may_fit(const guard_request *request) {
    size_t free_bytes = SIZE_MAX, total_bytes;
    DRIVER(cuMemGetInfo_v2, (size_t *, size_t *), &free_bytes, &total_bytes);
    return request->bytes <= free_bytes;
}

/* Returns whether a try is due, whatever the driver shows as free: a pool may have the rest in its cache. */
static bool follow_the_leaving(guard_request *request, uint64_t now_ns) {
    if (is_anyone_leaving(request->page)) {
        request->page->memory_wanted_until_ns = now_ns + FR_STILL_GROWING_NS;
        request->freed_ns = 0;
        return false;
    }
    if (request->freed_ns) return now_ns >= request->freed_ns;
    request->freed_ns = now_ns + FREEING_NS;
    return true;
}

bool guard_make_room(guard_request *request) {
    if (!request->give_up_ns && !begin(request, fr_now_ns())) return false;
    fr_page *page = request->page;
    /* A refusal may be slow, so it counts only if its try began when all that was asked for was free. */
    if (request->freed_ns && request->tried_ns >= request->freed_ns) {
        if (!request->tried_beside_tasks) return false;
        if (!ask(page, UINT64_MAX, false)) ask(page, UINT64_MAX, true);
        request->freed_ns = 0;
    }
    for (uint64_t now_ns; (now_ns = fr_now_ns()) < request->give_up_ns;) {
        lend_for_a_swap(request, now_ns);
        request->tried_ns = now_ns;
        request->tried_beside_tasks = has_tasks(page);
        if (follow_the_leaving(request, now_ns)) return true;
        usleep(TRY_EVERY_US);
        if (may_fit(request)) return true;
    }
    give_up_on_the_leaving(page);
    return false;
}

void guard_finish(guard_request *request) {
    if (!request->page) return;
    fr_close_epoch(request->page, request->opened_epoch);
    munmap(request->page, FR_PAGE_BYTES);
}
