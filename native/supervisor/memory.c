#include "memory.h"

#include <errno.h>
#include <stdio.h>
#include <unistd.h>

#include "tree.h"

/* About as fast as a process can touch new pages. */
#define FASTEST_BYTES_PER_MS (4u << 20)
#define SHORTEST_MS 10
/* The exact figure walks the page tables, which takes milliseconds a gigabyte. */
#define EXACT_EVERY_NS 2000000000u

/* Sums the lines of /proc/PID/FILE that give anonymous and shared memory. Mapped files can be dropped. */
static uint64_t held_bytes(pid_t pid, const char *file, const char *anonymous, const char *shared) {
    char line[128];
    snprintf(line, sizeof line, "/proc/%d/%s", pid, file);
    FILE *lines = fopen(line, "re");
    if (!lines) return 0;
    unsigned long long total_kb = 0, kb;
    while (fgets(line, sizeof line, lines))
        if (sscanf(line, anonymous, &kb) == 1 || sscanf(line, shared, &kb) == 1) total_kb += kb;
    fclose(lines);
    return total_kb << 10;
}

/* Forked workers share most of their pages, which the quick figure counts once for each. */
static uint64_t tree_bytes(uint64_t limit_bytes) {
    static uint64_t counted_twice_bytes, exact_at_ns;
    uint64_t quick_bytes = 0, exact_bytes = 0;
    for (size_t i = 0; i < tree_size(); i++)
        quick_bytes += held_bytes(tree_member(i), "status", "RssAnon: %llu", "RssShmem: %llu");
    if (tree_size() < 2) return quick_bytes;
    uint64_t guess_bytes = quick_bytes > counted_twice_bytes ? quick_bytes - counted_twice_bytes : 0;
    if (guess_bytes && guess_bytes <= limit_bytes && fr_now_ns() < exact_at_ns) return guess_bytes;
    for (size_t i = 0; i < tree_size(); i++)
        exact_bytes += held_bytes(tree_member(i), "smaps_rollup", "Pss_Anon: %llu", "Pss_Shmem: %llu");
    if (!exact_bytes) return quick_bytes; /* a kernel before 5.3 */
    counted_twice_bytes = quick_bytes > exact_bytes ? quick_bytes - exact_bytes : 0;
    exact_at_ns = fr_now_ns() + EXACT_EVERY_NS;
    return exact_bytes;
}

int memory_watch_ms(fr_slot *slot, int longest_ms) {
    if (slot->swap != FR_SWAP_NONE) return longest_ms; /* what swaps take has a limit of its own */
    uint64_t limit_bytes = slot->host_limit_bytes, pinned_bytes = fr_pinned_bytes(slot);
    if (!limit_bytes) limit_bytes = UINT64_MAX - pinned_bytes;
    uint64_t bytes = tree_bytes(limit_bytes + pinned_bytes);
    if (slot->swap != FR_SWAP_NONE) return longest_ms;
    uint64_t later_bytes = fr_pinned_bytes(slot);
    if (later_bytes > pinned_bytes) pinned_bytes = later_bytes;
    bytes -= pinned_bytes < bytes ? pinned_bytes : bytes;
    slot->host_bytes = bytes;
    if (bytes > limit_bytes) {
        slot->host_refused_bytes = bytes;
        return SHORTEST_MS;
    }
    uint64_t safe_ms = (limit_bytes - bytes) / FASTEST_BYTES_PER_MS;
    return safe_ms > (uint64_t)longest_ms ? longest_ms : safe_ms < SHORTEST_MS ? SHORTEST_MS : (int)safe_ms;
}

static bool is_dead(pid_t pid) { return pid > 0 && getpgid(pid) < 0 && errno == ESRCH; }

void memory_forget_the_dead(fr_slot *slot) {
    for (unsigned i = 0; i < FR_LANES; i++)
        if (is_dead((pid_t)slot->lanes[i].pid)) slot->lanes[i].pid = 0;
    for (unsigned i = 0; i < FR_GPU_USERS; i++) {
        fr_gpu_user *user = &slot->gpu_users[i];
        if (!is_dead((pid_t)user->pid)) continue;
        user->bytes = user->swappable_bytes = user->swapped_bytes = user->pinned_bytes = 0;
        user->pid = 0;
    }
}
