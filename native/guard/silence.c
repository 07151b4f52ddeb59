/* A host may run seconds ahead of its GPU, so a pause in the launches proves nothing. Once there has been none for a
 * moment, a thread asks the driver whether the streams have run dry. */
#include "silence.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "guard.h"
#include "streams.h"

#define LOOK_EVERY_NS 10000000u
#define LOOK_FOR_AGENT_NS 250000000u

enum watch { UNDECIDED, OFF, ON };
/* The thread moves the state on by one at each look, and any launch sets it back. */
enum state { LAUNCHING, NOT_LAUNCHING, IDLE };

typedef struct {
    fr_page *page;
    fr_program *entry;
    ino_t inode;
} membership;

static _Atomic enum watch watch;
static _Atomic enum state state;
static _Atomic unsigned calls_under_way;
static _Atomic uint64_t idle_since_ns;
static _Atomic uint32_t doorbell;

/* No driver call is made under it, so a launch never waits long. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static membership memberships[STREAMS_MOST_DEVICES];

__attribute__((constructor)) static void decide(void) { /* early, since a program may clear its environment */
    watch = fr_variable_is("FREERIDE_GUARD_SILENCE", "1") && !getenv("FREERIDE_PAGE") ? ON : OFF;
}

bool silence_is_watched(void) {
    if (watch == UNDECIDED) decide();
    return watch == ON;
}

static void tell_the_pages(void) {
    int error = errno;
    pthread_mutex_lock(&lock);
    bool is_idle = state == IDLE;
    for (membership *each = memberships; each < memberships + STREAMS_MOST_DEVICES; each++) {
        if (!each->page) continue;
        each->entry->idle_since_ns = is_idle ? idle_since_ns : FR_FOREVER;
        if (!is_idle) fr_end_silence(each->page);
    }
    pthread_mutex_unlock(&lock);
    errno = error;
}

static fr_program *take_an_entry(fr_page *page, int descriptor) {
    for (unsigned i = 0; i < FR_PROGRAMS; i++) {
        struct flock range = {.l_type = F_WRLCK, .l_start = FR_FIRST_PROGRAM_LOCK + i, .l_len = 1};
        if (fcntl(descriptor, F_OFD_SETLK, &range)) continue;
        page->programs[i].idle_since_ns = FR_FOREVER;
        page->programs[i].pid = (uint64_t)getpid();
        return &page->programs[i];
    }
    return NULL;
}

/* The entry's lock lasts as long as the mapping. So no descriptor is kept, and a forked child does not hold it. */
static membership join(const char *path, ino_t inode) {
    int descriptor = open(path, O_RDWR | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) return (membership){0};
    fr_page *page = fr_page_map_descriptor(descriptor);
    if (page) madvise(page, FR_PAGE_BYTES, MADV_DONTFORK);
    fr_program *entry = page && page->silent_after_ns ? take_an_entry(page, descriptor) : NULL;
    close(descriptor);
    if (entry) return (membership){page, entry, inode};
    if (page) munmap(page, FR_PAGE_BYTES);
    return (membership){0};
}

/* Each agent makes new pages. Returns whether the process is in this device's. */
static bool follow_the_agent(int device) {
    char path[PATH_MAX];
    struct stat file;
    membership earlier = memberships[device];
    bool has_page = streams_lock() && guard_page_path(device, path) && !stat(path, &file);
    streams_unlock();
    if (has_page && earlier.page && earlier.inode == file.st_ino) return true;
    membership joined = has_page ? join(path, file.st_ino) : (membership){0};
    pthread_mutex_lock(&lock);
    memberships[device] = joined;
    pthread_mutex_unlock(&lock);
    if (earlier.page) munmap(earlier.page, FR_PAGE_BYTES);
    if (joined.page) tell_the_pages();
    return joined.page;
}

static void look(void) {
    if (atomic_compare_exchange_strong(&state, &(enum state){LAUNCHING}, NOT_LAUNCHING)) return;
    if (state != NOT_LAUNCHING || calls_under_way || !streams_are_dry()) return;
    idle_since_ns = fr_now_ns();
    if (atomic_compare_exchange_strong(&state, &(enum state){NOT_LAUNCHING}, IDLE)) tell_the_pages();
}

static void *keep_looking(void *unused) {
    uint64_t followed_devices = 0, follow_at_ns = 0;
    for (bool is_in_a_page = false;;) {
        uint32_t seen = doorbell;
        uint64_t devices = streams_devices(), now_ns = fr_now_ns();
        if (devices != followed_devices || now_ns >= follow_at_ns) {
            is_in_a_page = false;
            for (int device = 0; device < STREAMS_MOST_DEVICES; device++)
                if (devices >> device & 1) is_in_a_page |= follow_the_agent(device);
            followed_devices = devices;
            follow_at_ns = now_ns + LOOK_FOR_AGENT_NS;
        }
        if (is_in_a_page) look();
        fr_doorbell_wait(&doorbell, seen, is_in_a_page ? now_ns + LOOK_EVERY_NS : follow_at_ns);
    }
    return unused;
}

/* CUDA does not work in a child that was forked after the first launch. */
static void stop_watching(void) { watch = OFF; }

static void close_the_streams(void) {
    if (watch == ON) streams_close();
}

static void start_the_thread(void) {
    pthread_atfork(NULL, NULL, stop_watching);
    atexit(close_the_streams); /* after the driver has registered its own end, and so before that comes */
    sigset_t all, earlier;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &earlier); /* the trainer's signals are not for it */
    pthread_t thread;
    if (!pthread_create(&thread, NULL, keep_looking, NULL)) pthread_setname_np(thread, "freeride-silent");
    pthread_sigmask(SIG_SETMASK, &earlier, NULL);
}

void silence_enter(CUstream stream) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    calls_under_way++;
    if (state != LAUNCHING && atomic_exchange(&state, LAUNCHING) == IDLE) tell_the_pages();
    if (!streams_note(stream)) return;
    pthread_once(&once, start_the_thread);
    fr_doorbell_ring(&doorbell);
}

void silence_leave(void) { calls_under_way--; }
