/* The page that a trainer, its agent and the side tasks of one device share.
 *
 * `word` is the truth about the device: an epoch in the high half (odd while the trainer offers a
 * bubble) and the owner in the low half, which is what a gated GPU stream waits on. Only the holder of
 * the trainer's lock changes the epoch, but for a silence (silence.c). Everyone else changes the owner alone, by
 * compare-and-swap, so a late grant always loses against a close. Nobody ever waits for another process here.
 *
 * Every other field has one writer, named beside it. freeride/bus/native.py mirrors this layout.
 */
#ifndef FREERIDE_PAGE_H
#define FREERIDE_PAGE_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/un.h>

#define FR_EXPORT __attribute__((visibility("default")))

#define FR_PAGE_VERSION 6u
#define FR_PAGE_BYTES 131072u
#define FR_SLOTS 8u
#define FR_BUBBLE_RING 256u
#define FR_PREEMPTION_RING 128u
#define FR_ITERATION_RING 512u
#define FR_GPU_USERS 32u
#define FR_LANES 256u
#define FR_PROGRAMS 32u
#define FR_FIRST_PROGRAM_LOCK 16u /* a byte of the file's lock range */
#define FR_OWNER_BITS 4u
#define FR_NOBODY 0u /* owners are 1 to FR_SLOTS */
#define FR_FOREVER UINT64_MAX
#define FR_NEED_LONGEST UINT64_MAX
#define FR_ANY_LENGTH_US 1000000000u
#define FR_DEFAULT_SLICE_US 2048u

enum fr_host {
    FR_HOST_FREE,   /* host work that may run at any time */
    FR_HOST_HELD,   /* stopped by signal between leases */
    FR_HOST_PARKED, /* asleep on the doorbell, so no signal is needed */
};

/* Whether a task's context can be given a time slice of its own on this GPU. */
enum fr_time_slices {
    FR_SLICES_UNTESTED,
    FR_SLICES_WORK,
    FR_SLICES_REFUSED, /* the driver has no such call, or does not let us make it */
    FR_SLICES_IGNORED, /* the call succeeds, and the GPU takes turns as before */
};

/* A trainer that asks again this soon is growing piece by piece, so it gets everything at once. */
#define FR_STILL_GROWING_NS 1000000000u

/* The trainer's guard asks for a task's GPU memory, and the task's supervisor answers. */
enum fr_memory_request {
    FR_MEMORY_NOT_WANTED,
    FR_MEMORY_WANTED, /* the task is killed */
    FR_MEMORY_GIVEN,
    FR_MEMORY_SWAP_WANTED, /* it ends as NOT_WANTED, or as WANTED if the trainer waits too long */
};

/* Where a task's GPU memory is. The agent begins each move, the gates carry it out in the task's leases, and the
 * supervisor ends it. The supervisor also begins a move out for the guard, and a gate if a return fails. */
enum fr_swap { FR_SWAP_NONE, FR_SWAP_LEAVING, FR_SWAP_OUT, FR_SWAP_RETURNING };
enum fr_swap_failure { FR_SWAP_NO_FAILURE, FR_SWAP_FAILED, FR_SWAP_SHARES_MEMORY };

/* The GPU writes marks as it works through a task's streams. A mark is a place in its stream, counted
 * in microseconds of forecast work, and one of these. */
enum fr_mark_kind {
    FR_MARK_DONE,
    FR_MARK_WAITING,
    FR_MARK_WAITING_ELSEWHERE, /* in a graph or next to a copy, where another queue of the GPU may wait for this one */
    FR_MARK_RUNNING,
    FR_MARK_RUNNING_LONG, /* one launch, of long or unknown length */
};
#define FR_MARK_KIND_BITS 3u

/* One stream of a task. Lane 0 takes the marks inside graphs. */
typedef struct {
    _Atomic uint32_t reached;   /* the GPU: its last mark */
    _Atomic uint32_t marked_us; /* gate: the place of the last mark that is queued */
    _Atomic uint32_t queued_us; /* gate: the end of the last work that is queued */
    _Atomic uint32_t pid;       /* gate; the supervisor clears it when that process has gone */
} fr_lane;

typedef struct {
    _Atomic uint64_t epoch, open_ns, forecast_ns, close_ns, is_silence;
} fr_bubble;

/* The preemption latency of one lease: how long the GPU ran on after it. */
typedef struct {
    _Atomic uint64_t epoch, lease_end_ns, closed_ns, idle_ns;
} fr_preemption;

typedef struct {
    _Atomic uint64_t number, length_ns, lent;
} fr_iteration;

/* One process's GPU allocations. The process takes the entry, and the supervisor frees it. */
typedef struct {
    _Atomic uint64_t pid, bytes;
    _Atomic uint64_t swappable_bytes, swapped_bytes; /* on the GPU, and on the host */
    _Atomic uint64_t pinned_bytes;                   /* on the host, for swaps, whether or not it is swapped */
} fr_gpu_user;

/* A launched process that uses the GPU. Its guard writes the entry, and holds its lock for as long as it lives. */
typedef struct {
    _Atomic uint64_t pid;
    _Atomic uint64_t idle_since_ns; /* FR_FOREVER while it has work for a GPU */
} fr_program;

/* What the gate sends to the supervisor for each context, with the descriptor of the driver's control device. */
typedef struct {
    uint32_t client, channel_group;
    uint64_t default_slice_us;
} fr_context;

typedef struct {
    _Atomic uint32_t doorbell; /* futex; anyone rings it after changing what the slot may do */
    _Atomic uint32_t host;     /* task: an fr_host */
    _Atomic uint32_t released; /* agent: nothing to protect, so never stop the task */
    _Atomic uint32_t frozen;   /* agent and `freeride pause`: no leases, and no host work either */
    _Atomic uint32_t leases;   /* whoever grants: a count */
    _Atomic uint32_t saving;   /* task: it is writing a checkpoint */
    _Atomic uint32_t swap;     /* by fr_swap alone */
    _Atomic uint32_t swap_doorbell; /* futex, for the gates */
    _Atomic uint64_t margin_ns;  /* agent: how long before a forecast end the lease stops */
    _Atomic uint64_t need_ns;  /* task: the lease that it waits for, 0 if it does not wait */
    _Atomic uint64_t stopped_ns;  /* supervisor: time spent under SIGSTOP */
    _Atomic uint64_t granted_ns;  /* supervisor: time in which the task's host could run */
    _Atomic uint64_t leased_ns;   /* supervisor: the part of that in its own leases */
    _Atomic uint64_t used_ns;     /* supervisor: the part of that in which it had work for the device */
    _Atomic uint64_t is_idle;     /* supervisor: it has none now, so tasks that have some go first */
    _Atomic uint64_t overrun_ns;  /* supervisor: how long the GPU's present work has run outside leases */
    _Atomic uint64_t steps;       /* task */
    _Atomic uint64_t total;       /* task: 0 if unknown */
    _Atomic uint64_t step_due_ns; /* task: the granted_ns by which its step must end, 0 outside a step */
    _Atomic uint64_t preemption_count; /* supervisor */
    _Atomic uint64_t host_limit_bytes;   /* agent; 0 is no limit */
    _Atomic uint64_t host_bytes;         /* supervisor */
    _Atomic uint64_t host_refused_bytes; /* supervisor: what the task held when it was killed for it */
    _Atomic uint64_t gpu_limit_bytes;    /* agent; 0 is no limit */
    _Atomic uint64_t gpu_unseen_bytes;   /* agent: for each user, its context and what else no wrapper sees */
    _Atomic uint64_t gpu_refused_bytes;  /* gate: if its last request was refused, what it would have held */
    _Atomic uint64_t swap_room_bytes;    /* agent: the host memory that a swap may take; 0 if there can be none */
    _Atomic uint64_t swap_failure;       /* gate: an fr_swap_failure, for which the supervisor kills the task */
    _Atomic uint32_t lease_left;        /* supervisor: an fr_lease_left, which long launches wait on */
    _Atomic uint32_t has_long_launches; /* gate */
    _Atomic uint32_t stream_changes;    /* gate: counts the launches on another stream, and the waits for an event */
    _Atomic uint32_t lane_count;        /* gate */
    _Atomic uint32_t slice_us;          /* supervisor: the time slice of the task's contexts; 0 is the driver's */
    _Atomic uint32_t supervisor_pid;    /* supervisor: 0 once the task's processes are gone */
    _Atomic uint32_t memory_request;    /* guard, then supervisor: an fr_memory_request */
    _Atomic uint32_t is_terminated;     /* supervisor: someone sent it SIGTERM, so the agent evicts the task */
    _Atomic int64_t priority;           /* agent */
    fr_lane lanes[FR_LANES];
    fr_gpu_user gpu_users[FR_GPU_USERS];
    fr_preemption preemptions[FR_PREEMPTION_RING]; /* supervisor */
} fr_slot;

typedef struct {
    _Atomic uint64_t word;
    _Atomic uint32_t version; /* agent, before the file gets its name */
    /* agent: the owners, from the low bits up. The first that can use a bubble owns it from its first instant. */
    _Atomic uint32_t run_queue;
    _Atomic uint32_t paused;          /* agent and `freeride pause`: the hooks do nothing */
    _Atomic uint32_t lent_ppm;        /* agent: the share of iterations to lend; 0 is all, with no budget */
    _Atomic uint64_t longest_ns;      /* agent: the longest recent forecast */
    _Atomic uint64_t usual_ns;        /* agent: the median of the last few forecasts */
    _Atomic uint64_t shares_mps;      /* agent: tasks run beside the trainer's kernels, and not in turns */
    _Atomic uint64_t extended_epoch;  /* agent, and fr_revise clears it: the bubble that outlasted its forecast... */
    _Atomic uint64_t extended_end_ns; /* ...and where its current short lease ends */
    _Atomic uint64_t forecast_end_ns; /* trainer: of the open bubble */
    _Atomic uint64_t erratic_after_ns; /* trainer: if not 0, short leases go on from that far into it, with no gap */
    _Atomic uint64_t transfer_ns;     /* trainer: how long its GPU may be moving data after the forecast end */
    _Atomic uint64_t takes_turns;     /* trainer: a kernel of its own spins in it, and takes time slices */
    _Atomic uint64_t slice_us;        /* trainer: the longest time slice for a task in it; 0 is the driver's */
    _Atomic uint64_t is_notified;     /* trainer: a peer's notification will close it, however long it lasts */
    _Atomic uint64_t time_slices;     /* supervisors and gates: an fr_time_slices */
    _Atomic uint64_t next_control;    /* trainer: the number of the next iteration that is not lent */
    _Atomic uint64_t control_at_bubble_ns; /* trainer: bubble_total_ns as forecast for its start; 0 if unknown */
    _Atomic uint64_t is_guarded;      /* trainer */
    _Atomic uint64_t memory_wanted_until_ns; /* guard: until then, tasks take no more GPU memory */
    _Atomic uint64_t memory_requests; /* guard: a count */
    _Atomic uint64_t silent_after_ns; /* agent: how long all programs must be idle before it lends; 0 is never */
    _Atomic uint64_t silent_epoch;    /* whoever opens a silence */
    _Atomic uint64_t silent_total_ns; /* whoever closes one: its part of bubble_total_ns */
    _Atomic uint64_t bubble_count;    /* trainer: finished bubbles */
    _Atomic uint64_t bubble_total_ns; /* trainer */
    _Atomic uint64_t control_until_ns;   /* trainer: until then, every slot is as if frozen */
    _Atomic uint64_t iteration_count; /* trainer */
    _Atomic uint64_t marks_iterations; /* trainer */
    _Atomic uint64_t trainer_pid;     /* trainer: in its own namespace, so never to be signalled */
    _Atomic uint64_t reserved_bytes, peak_reserved_bytes; /* trainer: by torch's allocator */
    _Atomic uint64_t watches_cache;      /* agent: the trainer is to report its cache in long bubbles */
    _Atomic uint64_t cached_bytes;       /* trainer: what that allocator could release... */
    _Atomic uint64_t cached_epoch;       /* ...in this bubble */
    _Atomic uint64_t cache_wanted_epoch; /* agent: in this bubble it is to release that */
    fr_bubble bubbles[FR_BUBBLE_RING]; /* trainer: the open one is at bubble_count */
    fr_iteration iterations[FR_ITERATION_RING]; /* trainer */
    fr_program programs[FR_PROGRAMS];
    fr_slot slots[FR_SLOTS];
} fr_page;

_Static_assert(sizeof(fr_page) <= FR_PAGE_BYTES, "the page outgrew its file");
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the GPU reads the owner at offset 0");

static inline uint64_t fr_word(uint32_t epoch, uint32_t owner) { return (uint64_t)epoch << 32 | owner; }
static inline uint32_t fr_epoch(uint64_t word) { return (uint32_t)(word >> 32); }
static inline uint32_t fr_owner(uint64_t word) { return (uint32_t)word; }
static inline fr_slot *fr_slot_of(fr_page *page, uint32_t owner) { return &page->slots[owner - 1]; }

static inline uint32_t fr_mark(uint32_t place_us, enum fr_mark_kind kind) {
    return place_us << FR_MARK_KIND_BITS | kind;
}
static inline enum fr_mark_kind fr_kind_of(uint32_t mark) { return mark & ((1u << FR_MARK_KIND_BITS) - 1); }
/* Places wrap around, so only the way from one to a later one has a meaning. */
static inline uint32_t fr_us_between(uint32_t mark, uint32_t place_us) {
    return (fr_mark(place_us, FR_MARK_DONE) - (mark - fr_kind_of(mark))) >> FR_MARK_KIND_BITS;
}

static inline bool fr_is_moving_memory(fr_slot *slot) {
    uint32_t swap = slot->swap;
    return swap == FR_SWAP_LEAVING || swap == FR_SWAP_RETURNING;
}

/* Counted down from 0, which lets any launch start. The GPU compares such words as signed differences. */
static inline uint32_t fr_lease_left(uint32_t left_us) { return left_us - FR_ANY_LENGTH_US; }

uint64_t fr_now_ns(void);
bool fr_variable_is(const char *name, const char *value);
/* NULL unless the file is a page of this version and this user. */
fr_page *fr_page_map(const char *path);
fr_page *fr_page_map_descriptor(int descriptor);
/* Maps the page and reads the owner that the agent put in a task's environment; NULL on failure. */
fr_page *fr_page_from_environment(uint32_t *owner);
/* Where a task's supervisor is told of its contexts. False if the path is too long. */
bool fr_supervisor_address(uint32_t supervisor_pid, struct sockaddr_un *address);
/* What the task's processes hold together, their contexts included. */
uint64_t fr_gpu_bytes(fr_slot *slot);
uint64_t fr_swappable_bytes(fr_slot *slot);
uint64_t fr_swapped_bytes(fr_slot *slot);
uint64_t fr_pinned_bytes(fr_slot *slot);
/* Changes the slot's fr_swap if it is still `from`, and wakes all who care. */
FR_EXPORT bool fr_swap(fr_slot *slot, uint32_t from, uint32_t to);
/* Sleeps while the doorbell reads `seen`. False if a signal handler ran. */
FR_EXPORT bool fr_doorbell_wait(_Atomic uint32_t *doorbell, uint32_t seen, uint64_t deadline_ns);
FR_EXPORT void fr_doorbell_ring(_Atomic uint32_t *doorbell);
FR_EXPORT uint64_t fr_page_struct_bytes(void);

/* Trainer. Calls to these never overlap. */
/* Offers the device if the epoch is still `ticket`. Returns the time, or 0 if a close came first. */
FR_EXPORT uint64_t fr_open(fr_page *page, uint32_t ticket, uint64_t forecast_ns);
/* For the agent, on a device with no trainer. That is no bubble, and a trainer that comes ends it with fr_close. */
FR_EXPORT void fr_open_free_device(fr_page *page);
/* Wakes the task that fr_open made the owner. On a shared core, that should be the trainer's last act. */
FR_EXPORT void fr_announce(fr_page *page);
/* Replaces the open bubble's forecast, and any short lease, by a better-informed end. */
FR_EXPORT void fr_revise(fr_page *page, uint64_t end_ns);
/* Takes the device back and voids every ticket. Returns the bubble's length, 0 if none was open. */
FR_EXPORT uint64_t fr_close(fr_page *page);
/* The same for anyone, but only if `epoch` is still open. */
void fr_close_epoch(fr_page *page, uint32_t epoch);
/* Keeps all side work still until `until_ns`; 0 ends that. */
FR_EXPORT void fr_begin_control(fr_page *page, uint64_t until_ns);
bool fr_is_barred(fr_page *page, uint32_t owner, uint64_t now_ns);

/* Agent. Opens a bubble if every program has been idle for long enough. Returns since when, or else 0. */
FR_EXPORT uint64_t fr_open_silence(fr_page *page);
/* Offers the device until a program's next launch, and records no bubble. Returns the epoch, or 0 if one is open. */
uint32_t fr_open_until_a_launch(fr_page *page);
/* Guard and agent. Closes what either of those two has opened. */
FR_EXPORT void fr_end_silence(fr_page *page);

/* A task that is moving its memory, else the first in the run queue that can use the rest of bubble `epoch`, else the
 * first that may have it. */
FR_EXPORT uint32_t fr_choose_owner(fr_page *page, uint32_t epoch);
/* Agent. Lends bubble `epoch` until `until_ns`, or until its forecast end if that is 0.
 * With FR_NOBODY, it only sets that end. */
FR_EXPORT bool fr_grant(fr_page *page, uint32_t epoch, uint32_t owner, uint64_t until_ns);
/* Agent and supervisor. Ends the lease that `word` describes, if it still stands. */
FR_EXPORT bool fr_revoke(fr_page *page, uint64_t word);
/* Supervisor and task. Moves the lease that `word` describes to the first task in the run queue that can use it. */
void fr_pass_on(fr_page *page, uint64_t word);
uint64_t fr_lease_end_ns(fr_page *page, uint64_t word);

/* Task. Sleeps until it holds a lease with `need_ns` left, or most of the longest bubble if none is
 * that long. False after a signal or at the deadline. `park` is for a task with one thread of work,
 * which also hands a lease that it cannot use to a queued task that can. */
FR_EXPORT bool fr_await_lease(fr_page *page, uint32_t owner, uint64_t need_ns, bool park,
                              uint64_t deadline_ns);

#endif
