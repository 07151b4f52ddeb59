#include "host_copy.h"

#include <sys/mman.h>

#include "driver/driver.h"
#include "memory.h"
#include "task.h"

#define CHUNK_BYTES HOST_COPY_CHUNK_BYTES
#define SMALLEST_PAGE_BYTES 4096u
/* A program that empties its cache may soon fill it again. */
#define KEPT_UNNEEDED_NS 10000000000u

static char *memory;
static size_t most_bytes, held_bytes, pinned_bytes;
static bool cannot_pin;

static size_t rounded_up(size_t bytes) { return (bytes + CHUNK_BYTES - 1) / CHUNK_BYTES * CHUNK_BYTES; }

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

static void *map_nothing(void *address, size_t bytes) {
    return mmap(address, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | (address ? MAP_FIXED : 0), -1, 0);
}

bool host_copy_prepare(void) {
    size_t free_bytes, total_bytes;
    if (DRIVER(cuMemGetInfo_v2, (size_t *, size_t *), &free_bytes, &total_bytes)) return false;
    most_bytes = rounded_up(total_bytes);
    void *mapped = map_nothing(NULL, most_bytes + CHUNK_BYTES);
    if (mapped == MAP_FAILED) return false;
    memory = (char *)rounded_up((uintptr_t)mapped); /* for huge pages */
    return true;
}

static bool grow_to(size_t bytes) {
    if (bytes <= held_bytes) return true;
    char *added = memory + held_bytes;
    if (bytes > most_bytes || mprotect(added, bytes - held_bytes, PROT_READ | PROT_WRITE)) return false;
    madvise(added, bytes - held_bytes, MADV_HUGEPAGE);
    madvise(added, bytes - held_bytes, MADV_DONTFORK);
    madvise(added, bytes - held_bytes, MADV_DONTDUMP);
    held_bytes = bytes;
    return true;
}

host_copy host_copy_take(size_t bytes) { return (host_copy){grow_to(rounded_up(bytes)) ? memory : NULL, pinned_bytes}; }

void host_copy_give_back_the_unpinned(void) {
    if (held_bytes > pinned_bytes) map_nothing(memory + pinned_bytes, held_bytes - pinned_bytes);
    memory_entry()->pinned_bytes = held_bytes = pinned_bytes;
}

/* This process's part of `task_bytes`, which all the task's processes may pin together. */
static size_t own_part(uint64_t task_bytes) {
    uint64_t others_bytes = fr_pinned_bytes(task.slot) - pinned_bytes;
    return task_bytes > others_bytes ? (task_bytes - others_bytes) / CHUNK_BYTES * CHUNK_BYTES : 0;
}

static size_t needed_bytes(void) { return rounded_up(memory_entry()->swappable_bytes); }

/* Pinned memory is lost to the trainer's page cache, so as much again stays free. */
static size_t wanted_bytes(void) { return least(needed_bytes(), own_part(task.slot->swap_room_bytes / 2)); }

static bool is_registered(char *chunk) {
    for (size_t offset = 0; offset < CHUNK_BYTES; offset += SMALLEST_PAGE_BYTES)
        ((volatile char *)chunk)[offset] = 0; /* or the driver would fault them in under its lock */
    return !DRIVER(cuMemHostRegister_v2, (void *, size_t, unsigned), chunk, CHUNK_BYTES, 0);
}

bool host_copy_pin_more(void) {
    if (cannot_pin || pinned_bytes >= wanted_bytes()) return false;
    memory_entry()->pinned_bytes += CHUNK_BYTES; /* first, so that it never counts as the program's own memory */
    cannot_pin = !grow_to(pinned_bytes + CHUNK_BYTES) || !is_registered(memory + pinned_bytes);
    if (cannot_pin) host_copy_give_back_the_unpinned();
    else pinned_bytes += CHUNK_BYTES;
    return !cannot_pin;
}

/* Its limits lie well above what is wanted, since the room and the need both move all the time. */
bool host_copy_has_too_much(void) {
    static uint64_t needed_at_ns;
    uint64_t now_ns = fr_now_ns();
    if (pinned_bytes <= 2 * needed_bytes()) needed_at_ns = now_ns;
    return pinned_bytes > own_part(task.slot->swap_room_bytes / 3 * 2) || now_ns > needed_at_ns + KEPT_UNNEEDED_NS;
}

void host_copy_unpin(void) {
    for (size_t kept_bytes = wanted_bytes(); pinned_bytes > kept_bytes; host_copy_give_back_the_unpinned())
        DRIVER(cuMemHostUnregister, (void *), memory + (pinned_bytes -= CHUNK_BYTES));
}
