#include "page.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define NS_PER_S 1000000000u
/* A shorter lease is used up by the two context switches around it. */
#define MIN_LEASE_NS 500000u
/* A task whose own threads or children keep it from waking in time must not wait for ever. */
#define MOST_LATE_WAKES 4u

uint64_t fr_now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * NS_PER_S + (uint64_t)now.tv_nsec;
}

uint64_t fr_page_struct_bytes(void) { return sizeof(fr_page); }

bool fr_variable_is(const char *name, const char *value) {
    const char *found = getenv(name);
    return found && !strcmp(found, value);
}

fr_page *fr_page_map(const char *path) {
    int descriptor = open(path, O_RDWR | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) return NULL;
    fr_page *page = fr_page_map_descriptor(descriptor);
    close(descriptor);
    return page;
}

fr_page *fr_page_map_descriptor(int descriptor) {
    struct stat file;
    if (fstat(descriptor, &file) || file.st_uid != getuid() || file.st_size < FR_PAGE_BYTES) return NULL;
    fr_page *page = mmap(NULL, FR_PAGE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (page == MAP_FAILED) return NULL;
    if (page->version == FR_PAGE_VERSION) return page;
    munmap(page, FR_PAGE_BYTES);
    return NULL;
}

fr_page *fr_page_from_environment(uint32_t *owner) {
    const char *path = getenv("FREERIDE_PAGE"), *owner_text = getenv("FREERIDE_OWNER");
    if (!path || !owner_text) return NULL;
    *owner = (uint32_t)strtoul(owner_text, NULL, 10);
    if (*owner == FR_NOBODY || *owner > FR_SLOTS) return NULL;
    return fr_page_map(path);
}

bool fr_supervisor_address(uint32_t supervisor_pid, struct sockaddr_un *address) {
    const char *page_path = getenv("FREERIDE_PAGE"), *name = page_path ? strrchr(page_path, '/') : NULL;
    if (!name) return false;
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length = snprintf(address->sun_path, sizeof address->sun_path, "%.*s/s%u", (int)(name - page_path), page_path,
                          supervisor_pid);
    return (size_t)length < sizeof address->sun_path;
}

uint64_t fr_gpu_bytes(fr_slot *slot) {
    uint64_t bytes = 0;
    for (unsigned i = 0; i < FR_GPU_USERS; i++)
        if (slot->gpu_users[i].pid) bytes += slot->gpu_users[i].bytes + slot->gpu_unseen_bytes;
    return bytes;
}

bool fr_doorbell_wait(_Atomic uint32_t *doorbell, uint32_t seen, uint64_t deadline_ns) {
    struct timespec deadline = {(time_t)(deadline_ns / NS_PER_S), (long)(deadline_ns % NS_PER_S)};
    long result = syscall(SYS_futex, doorbell, FUTEX_WAIT_BITSET, seen,
                          deadline_ns == FR_FOREVER ? NULL : &deadline, NULL, FUTEX_BITSET_MATCH_ANY);
    return result == 0 || errno != EINTR;
}

void fr_doorbell_ring(_Atomic uint32_t *doorbell) {
    ++*doorbell;
    syscall(SYS_futex, doorbell, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

static bool is_extended(fr_page *page, uint64_t word) { return page->extended_epoch == fr_epoch(word); }

uint64_t fr_lease_end_ns(fr_page *page, uint64_t word) {
    if (is_extended(page, word)) return page->extended_end_ns;
    uint64_t end_ns = page->forecast_end_ns, margin_ns = fr_slot_of(page, fr_owner(word))->margin_ns;
    return end_ns > margin_ns ? end_ns - margin_ns : 0;
}

static void announce_lease(fr_page *page, uint32_t owner) {
    fr_slot *slot = fr_slot_of(page, owner);
    slot->leases++;
    fr_doorbell_ring(&slot->doorbell);
}

static bool is_task(uint32_t owner) { return owner != FR_NOBODY && owner <= FR_SLOTS; }

static uint32_t first_in_queue(uint32_t run_queue) { return run_queue & ((1u << FR_OWNER_BITS) - 1); }

bool fr_is_barred(fr_page *page, uint32_t owner, uint64_t now_ns) {
    fr_slot *slot = fr_slot_of(page, owner);
    uint32_t swap = slot->swap;
    return slot->frozen || swap == FR_SWAP_OUT || (now_ns < page->control_until_ns && swap != FR_SWAP_LEAVING);
}

static bool may_have(fr_page *page, uint64_t word, uint64_t now_ns) {
    return is_task(fr_owner(word)) && !fr_is_barred(page, fr_owner(word), now_ns) &&
           fr_lease_end_ns(page, word) >= now_ns + MIN_LEASE_NS;
}

static bool is_long_enough(fr_page *page, uint64_t word, uint64_t need_ns, uint64_t now_ns) {
    /* Nobody knows when an overdue wait will end, so there is no better moment to wait for. */
    if (is_extended(page, word)) return true;
    uint64_t longest_ns = page->longest_ns, margin_ns = fr_slot_of(page, fr_owner(word))->margin_ns;
    uint64_t best_ns = longest_ns > margin_ns ? longest_ns - margin_ns : 0;
    if (need_ns > best_ns / 10 * 9) need_ns = best_ns / 4 * 3;
    return fr_lease_end_ns(page, word) > now_ns + need_ns;
}

static uint32_t choose_owner(fr_page *page, uint32_t epoch, uint64_t now_ns, bool must_use) {
    uint32_t first_with_work = FR_NOBODY, fallback = FR_NOBODY;
    for (uint32_t run_queue = page->run_queue; run_queue; run_queue >>= FR_OWNER_BITS) {
        uint32_t owner = first_in_queue(run_queue);
        if (!may_have(page, fr_word(epoch, owner), now_ns)) continue;
        fr_slot *slot = fr_slot_of(page, owner);
        if (fr_is_moving_memory(slot)) return owner;
        if (first_with_work) continue;
        uint64_t need_ns = slot->need_ns;
        bool has_work = need_ns || (slot->host != FR_HOST_FREE && !slot->is_idle);
        if (has_work && is_long_enough(page, fr_word(epoch, owner), need_ns, now_ns)) first_with_work = owner;
        if (!fallback && !must_use) fallback = owner;
    }
    return first_with_work ? first_with_work : fallback;
}

uint32_t fr_choose_owner(fr_page *page, uint32_t epoch) { return choose_owner(page, epoch, fr_now_ns(), false); }

void fr_begin_control(fr_page *page, uint64_t until_ns) {
    page->control_until_ns = until_ns;
    for (uint32_t run_queue = page->run_queue; run_queue; run_queue >>= FR_OWNER_BITS) {
        uint32_t owner = first_in_queue(run_queue);
        if (is_task(owner)) fr_doorbell_ring(&fr_slot_of(page, owner)->doorbell);
    }
}

uint64_t fr_open(fr_page *page, uint32_t ticket, uint64_t forecast_ns) {
    if (page->word != fr_word(ticket, FR_NOBODY) || ticket % 2) return 0;
    uint64_t now_ns = fr_now_ns();
    page->forecast_end_ns = now_ns + forecast_ns;
    fr_bubble *bubble = &page->bubbles[page->bubble_count % FR_BUBBLE_RING];
    bubble->open_ns = now_ns;
    bubble->forecast_ns = forecast_ns;
    bubble->close_ns = bubble->is_silence = 0;
    bubble->epoch = ticket + 1;
    page->word = fr_word(ticket + 1, choose_owner(page, ticket + 1, now_ns, false));
    return now_ns;
}

void fr_open_free_device(fr_page *page) {
    page->forecast_end_ns = page->takes_turns = 0;
    page->word = fr_word(fr_epoch(page->word) | 1, FR_NOBODY);
}

void fr_announce(fr_page *page) {
    uint32_t owner = fr_owner(page->word);
    if (is_task(owner)) announce_lease(page, owner);
}

void fr_revise(fr_page *page, uint64_t end_ns) {
    if (fr_epoch(page->word) % 2 == 0) return;
    fr_bubble *bubble = &page->bubbles[page->bubble_count % FR_BUBBLE_RING];
    bubble->forecast_ns = end_ns > bubble->open_ns ? end_ns - bubble->open_ns : 0;
    page->forecast_end_ns = end_ns;
    page->erratic_after_ns = 0;
    page->extended_epoch = 0;
    uint64_t word = page->word, now_ns = fr_now_ns();
    if (!is_task(fr_owner(word))) fr_grant(page, fr_epoch(word), choose_owner(page, fr_epoch(word), now_ns, false), 0);
    else if (fr_lease_end_ns(page, word) <= now_ns) fr_revoke(page, word);
    else fr_doorbell_ring(&fr_slot_of(page, fr_owner(word))->doorbell);
}

/* For the one caller that has replaced `word`. */
static uint64_t finish_bubble(fr_page *page, uint64_t word) {
    uint32_t epoch = fr_epoch(word), owner = fr_owner(word);
    if (epoch % 2 == 0) return 0;
    uint64_t now_ns = fr_now_ns();
    fr_bubble *bubble = &page->bubbles[page->bubble_count % FR_BUBBLE_RING];
    uint64_t length_ns = 0;
    if (bubble->epoch == epoch) { /* else it was the agent that had opened the device */
        length_ns = now_ns - bubble->open_ns;
        bubble->close_ns = now_ns;
        if (bubble->is_silence) page->silent_total_ns += length_ns;
        page->bubble_total_ns += length_ns;
        page->bubble_count++;
    }
    /* Usually the lease has already ended, and the trainer pays for no system call. */
    if (is_task(owner)) fr_doorbell_ring(&fr_slot_of(page, owner)->doorbell);
    return length_ns;
}

uint64_t fr_close(fr_page *page) {
    uint64_t word = page->word;
    while (!atomic_compare_exchange_weak(&page->word, &word, fr_word((fr_epoch(word) + 2) & ~1u, FR_NOBODY))) {}
    return finish_bubble(page, word);
}

void fr_close_epoch(fr_page *page, uint32_t epoch) {
    for (uint64_t word = page->word; epoch % 2 && fr_epoch(word) == epoch;) {
        if (!atomic_compare_exchange_weak(&page->word, &word, fr_word(epoch + 1, FR_NOBODY))) continue;
        finish_bubble(page, word);
        return;
    }
}

bool fr_grant(fr_page *page, uint32_t epoch, uint32_t owner, uint64_t until_ns) {
    if (epoch % 2 == 0) return false;
    if (until_ns) {
        /* Tagged with its epoch, a late extension cannot lengthen the next bubble's lease. */
        page->extended_end_ns = until_ns;
        page->extended_epoch = epoch;
    }
    if (!may_have(page, fr_word(epoch, owner), fr_now_ns())) return false;
    uint64_t found = fr_word(epoch, FR_NOBODY);
    if (!atomic_compare_exchange_strong(&page->word, &found, fr_word(epoch, owner)))
        return found == fr_word(epoch, owner);
    announce_lease(page, owner);
    return true;
}

bool fr_revoke(fr_page *page, uint64_t word) {
    uint32_t owner = fr_owner(word);
    if (!is_task(owner)) return false;
    if (!atomic_compare_exchange_strong(&page->word, &word, fr_word(fr_epoch(word), FR_NOBODY))) return false;
    fr_doorbell_ring(&fr_slot_of(page, owner)->doorbell);
    return true;
}

void fr_pass_on(fr_page *page, uint64_t word) {
    uint32_t owner = choose_owner(page, fr_epoch(word), fr_now_ns(), true);
    if (owner && owner != fr_owner(word) && fr_revoke(page, word)) fr_grant(page, fr_epoch(word), owner, 0);
}

bool fr_await_lease(fr_page *page, uint32_t owner, uint64_t need_ns, bool park, uint64_t deadline_ns) {
    fr_slot *slot = fr_slot_of(page, owner);
    slot->need_ns = need_ns | 1;
    bool may_run;
    uint64_t late_word = 0, late_wakes = 0;
    for (;;) {
        uint32_t seen = slot->doorbell;
        /* HELD goes first: if the lease ends after the check, the supervisor must see it. */
        if (park) slot->host = FR_HOST_HELD;
        uint64_t word = page->word;
        bool holds = fr_owner(word) == owner;
        if ((may_run = slot->released || (holds && is_long_enough(page, word, need_ns, fr_now_ns())))) break;
        uint64_t open_ns = page->bubbles[page->bubble_count % FR_BUBBLE_RING].open_ns;
        if (holds && word != late_word && is_long_enough(page, word, need_ns, open_ns)) {
            late_word = word;
            if ((may_run = ++late_wakes > MOST_LATE_WAKES)) break;
        }
        if (park) slot->host = FR_HOST_PARKED;
        if (park && holds) fr_pass_on(page, word);
        if (!fr_doorbell_wait(&slot->doorbell, seen, deadline_ns) || fr_now_ns() >= deadline_ns) break;
    }
    slot->need_ns = 0;
    return may_run;
}
