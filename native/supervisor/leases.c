#include "leases.h"

#include <signal.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "activity.h"
#include "controls.h"
#include "ending.h"
#include "preemption.h"
#include "slices.h"
#include "swapping.h"
#include "tree.h"

/* A gated host may go on filling its queue for this long. After that it would only spin. */
#define RUN_AHEAD_NS 5000000u
/* Work that still runs this long after the safety margin has run out loses its long time slice. */
#define PREEMPTION_PATIENCE_NS 500000u
#define LONGEST_PREEMPTION_NS 3000000u
/* The time that a task was given is brought up to date at least this often. */
#define ACCOUNT_EVERY_NS 100000000u
/* A stream that only waits for another one, held at the gate, moves within this much of a lease. */
#define STUCK_AFTER_NS 10000000u
#define LEAST_LEFT_NS 150000u
/* An idle task that finds work in another's lease is noticed within this time. */
#define LOOK_AT_THE_IDLE_NS 2000000u

typedef struct {
    uint64_t at_ns, leased_ns, outside_ns, signature;
    uint32_t busy_pid; /* it alone is followed, since the others' work goes on beside a kernel that never ends */
    bool held_lease, ran_freely, had_shortest_slice, has_outlasted_a_lease;
} accounts;

typedef struct {
    fr_page *page;
    fr_slot *slot;
    uint32_t owner;
    bool gated, on_core;
    uint64_t held_word, lease_end_ns; /* held_word is 0 outside a lease */
    uint64_t stop_at_ns, stopped_at_ns;
    preemption_watch watch;
    lease_end ended;
    accounts books;
} enforcer;

static _Atomic bool host_must_run;

void let_the_host_run(fr_slot *slot, bool must_run) {
    host_must_run = must_run;
    fr_doorbell_ring(&slot->doorbell);
    if (must_run) tree_signal(SIGCONT);
}

static uint64_t earlier(uint64_t a_ns, uint64_t b_ns) { return a_ns < b_ns ? a_ns : b_ns; }

/* Books the time since the last call to account(). Returns whether the task has found work, or has run out of it. */
static bool book_the_time(enforcer *self, uint64_t now_ns) {
    const accounts *books = &self->books;
    uint64_t ran_ns = books->held_lease || books->ran_freely ? now_ns - books->at_ns : 0;
    uint64_t leased_ns = books->ran_freely ? 0 : ran_ns;
    self->slot->granted_ns += ran_ns;
    self->slot->leased_ns += leased_ns;
    enum activity_source source = self->gated ? ACTIVITY_OF_THE_GPU : ACTIVITY_UNSEEN;
    return activity_update(self->slot, self->on_core ? ACTIVITY_OF_THE_CORE : source, ran_ns, leased_ns);
}

/* Follows how long the GPU's present work has run outside leases, and notes what the task has from now on. */
static void account(fr_slot *slot, accounts *books, uint64_t now_ns, bool holds, bool runs_freely) {
    uint64_t spent_ns = now_ns - books->at_ns;
    progress seen = progress_of(slot, books->busy_pid);
    if (!books->busy_pid || seen.signature != books->signature) {
        *books = (accounts){0};
        seen = progress_of(slot, progress_read(slot).busy_pid);
    } else if (books->held_lease) {
        books->leased_ns += spent_ns;
        /* With the shortest slice a kernel barely advances outside its leases, so what it takes of the next counts.
         * That is not known if another process has work too, since its context may have had the GPU. */
        if (books->has_outlasted_a_lease && progress_read(slot).open == seen.open) books->outside_ns += spent_ns;
    } else if (books->had_shortest_slice) {
        books->has_outlasted_a_lease = true;
    } else {
        books->outside_ns += spent_ns;
    }
    slot->overrun_ns = books->leased_ns >= STUCK_AFTER_NS ? books->outside_ns : 0;
    books->at_ns = now_ns;
    books->signature = seen.signature;
    books->held_lease = holds;
    books->ran_freely = runs_freely;
    books->had_shortest_slice = slices_is_shortest(slot);
    books->busy_pid = seen.busy_pid;
}

/* Tells long launches, in steps, how much of the lease is left at least. Returns when the next step is due. */
static uint64_t count_down(enforcer *self, uint64_t now_ns) {
    fr_slot *slot = self->slot;
    if (!slot->has_long_launches) return FR_FOREVER;
    uint64_t left_ns = self->lease_end_ns - now_ns, longest_ns = self->page->longest_ns, margin_ns = slot->margin_ns;
    /* A launch that fits nowhere starts early in the longest bubble. */
    uint64_t best_ns = longest_ns > margin_ns ? (longest_ns - margin_ns) / 8 * 7 : 0;
    if (left_ns > best_ns + LEAST_LEFT_NS) {
        slot->lease_left = fr_lease_left(FR_ANY_LENGTH_US);
        return self->lease_end_ns - best_ns - LEAST_LEFT_NS;
    }
    uint64_t step_ns = left_ns > LEAST_LEFT_NS ? left_ns / 8 * 7 : 0;
    slot->lease_left = fr_lease_left((uint32_t)earlier(step_ns / 1000, FR_ANY_LENGTH_US));
    return self->lease_end_ns - step_ns;
}

static uint64_t during_lease(enforcer *self, uint64_t word, uint64_t now_ns) {
    if (!self->gated) return self->lease_end_ns;
    uint64_t wake_ns = earlier(self->lease_end_ns, count_down(self, now_ns));
    preemption_end(self->slot, &self->watch);
    return earlier(wake_ns, slices_in_lease(self->page, self->slot, word, now_ns));
}

static void after_lease(enforcer *self, uint64_t now_ns) {
    fr_slot *slot = self->slot;
    self->stop_at_ns = now_ns + (self->gated ? RUN_AHEAD_NS : 0);
    if (!self->gated) return;
    slot->lease_left = fr_lease_left(0);
    controls_measure_queue(slot);
    /* A preemption in turns with the trainer says nothing about the safety margin that other bubbles need. */
    bool is_recorded = self->page->takes_turns ? slices_is_long(slot) : !slices_is_short(slot);
    self->watch = preemption_begin(self->page, slot, fr_epoch(self->held_word), self->lease_end_ns, is_recorded);
    self->ended = (lease_end){self->watch.closed_ns, !is_recorded || self->watch.closed_ns < self->lease_end_ns};
}

static uint64_t between_leases(enforcer *self, uint64_t now_ns, bool barred) {
    if (!self->gated) return FR_FOREVER;
    fr_slot *slot = self->slot;
    uint64_t wake_ns = preemption_poll(slot, &self->watch);
    uint64_t patience_ns = earlier(slot->margin_ns + PREEMPTION_PATIENCE_NS, LONGEST_PREEMPTION_NS);
    if (self->watch.active && now_ns < self->watch.closed_ns + patience_ns) return wake_ns;
    /* From here on, the preemption is in turns with the trainer. What was seen of it raises the margin a little. */
    preemption_end(slot, &self->watch);
    return slices_between_leases(self->page, slot, self->ended, barred, now_ns);
}

/* The host of an idle task runs in the others' leases, or it could never find new work. Returns until when, or 0. */
static uint64_t stands_by_until_ns(enforcer *self, uint64_t word, uint64_t now_ns) {
    uint32_t holder = fr_owner(word);
    if (!self->slot->is_idle || holder == FR_NOBODY || holder == self->owner || holder > FR_SLOTS) return 0;
    uint64_t end_ns = fr_lease_end_ns(self->page, word);
    return end_ns > now_ns ? end_ns : 0;
}

/* For each start and end of a lease. The trainer wakes only the owner's supervisor. */
static void wake_the_idle(enforcer *self) {
    for (fr_slot *other = self->page->slots; other < self->page->slots + FR_SLOTS; other++)
        if (other != self->slot && other->is_idle && other->supervisor_pid) fr_doorbell_ring(&other->doorbell);
}

/* Stops or resumes the task's processes. Returns when to look again. */
static uint64_t hold_the_host(enforcer *self, uint64_t now_ns, bool has_a_turn, bool barred) {
    fr_slot *slot = self->slot;
    uint32_t host = slot->host;
    uint64_t stop_queueing_ns = self->gated ? controls_stop_queueing_ns(self->page, now_ns) : FR_FOREVER;
    bool empties_its_queue = now_ns >= stop_queueing_ns && !slot->saving && !fr_is_moving_memory(slot);
    /* A parked task needs no signal, but on a lent core its children do. */
    bool would_run = host == FR_HOST_HELD || (host == FR_HOST_PARKED && self->on_core && tree_size() > 1);
    /* The guard's lease ends with the first bytes that are enough for it, and the swap should not stop half done. */
    has_a_turn |= slot->memory_request == FR_MEMORY_SWAP_WANTED;
    bool may_run = !empties_its_queue && (has_a_turn || !(barred || would_run));
    if (may_run || slot->released || host_must_run) {
        if (self->stopped_at_ns) {
            slot->stopped_ns += now_ns - self->stopped_at_ns;
            self->stopped_at_ns = 0;
            tree_signal(SIGCONT);
        }
        return stop_queueing_ns > now_ns ? stop_queueing_ns : FR_FOREVER;
    }
    if (self->stopped_at_ns) return FR_FOREVER;
    if (now_ns < self->stop_at_ns && !empties_its_queue) return self->stop_at_ns;
    tree_signal(SIGSTOP);
    self->stopped_at_ns = now_ns;
    return FR_FOREVER;
}

void enforce_leases(fr_page *page, uint32_t owner, bool gated, bool on_core) {
    fr_slot *slot = fr_slot_of(page, owner);
    enforcer self = {.page = page, .slot = slot, .owner = owner, .gated = gated, .on_core = on_core};
    prctl(PR_SET_TIMERSLACK, 1); /* the default would add 50 us to every close */
    for (;;) {
        uint32_t seen = slot->doorbell;
        uint64_t now_ns = fr_now_ns(), swap_wake_ns = swapping_advance(page, slot, now_ns), word = page->word;
        bool holds = fr_owner(word) == owner, barred = fr_is_barred(page, owner, now_ns);
        if (ending_is_asked_for(slot)) kill(getpid(), SIGCHLD); /* wakes the main thread */
        if (holds) {
            if (!self.held_word && gated) controls_measure_queue(slot);
            if (word != self.held_word) wake_the_idle(&self);
            self.held_word = word;
            self.lease_end_ns = fr_lease_end_ns(page, word);
            if (now_ns >= self.lease_end_ns || barred) {
                fr_revoke(page, word);
                continue;
            }
        } else if (self.held_word) {
            after_lease(&self, now_ns);
            wake_the_idle(&self);
            self.held_word = 0;
        }

        uint64_t wake_ns = holds ? during_lease(&self, word, now_ns) : between_leases(&self, now_ns, barred);
        uint64_t standby_end_ns = barred ? 0 : stands_by_until_ns(&self, word, now_ns);
        wake_ns = earlier(wake_ns, hold_the_host(&self, now_ns, holds || standby_end_ns, barred));
        bool has_changed = book_the_time(&self, now_ns);
        bool runs_freely = (slot->host == FR_HOST_FREE || standby_end_ns) && !self.stopped_at_ns;
        account(slot, &self.books, now_ns, holds, runs_freely);
        if (has_changed || (holds && slot->is_idle)) fr_pass_on(page, word);
        if (has_changed) continue;

        if (runs_freely) wake_ns = earlier(wake_ns, now_ns + ACCOUNT_EVERY_NS);
        if (holds) wake_ns = earlier(wake_ns, now_ns + ACTIVITY_LOOK_NS);
        if (standby_end_ns) wake_ns = earlier(wake_ns, earlier(standby_end_ns, now_ns + LOOK_AT_THE_IDLE_NS));
        uint64_t control_until_ns = page->control_until_ns;
        if (control_until_ns > now_ns) wake_ns = earlier(wake_ns, control_until_ns);
        fr_doorbell_wait(&slot->doorbell, seen, earlier(wake_ns, swap_wake_ns));
    }
}
