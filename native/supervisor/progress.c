#include "progress.h"

/* A process's streams share one queue of the GPU, so those behind a wait stand still even if their last mark says
 * running. Another process has a queue of its own. */
static uint32_t first_with_no_wait(progress seen, const uint32_t *running_pids, const uint32_t *waiting_pids) {
    for (unsigned i = 0; i < seen.running; i++) {
        bool waits = false;
        for (unsigned j = 0; j < seen.waiting && !waits; j++) waits = waiting_pids[j] == running_pids[i];
        if (!waits) return running_pids[i];
    }
    return 0;
}

progress progress_of(fr_slot *slot, uint32_t pid) {
    progress seen = {0};
    uint32_t running_pids[FR_LANES], waiting_pids[FR_LANES];
    uint32_t last_lane = slot->lane_count < FR_LANES ? slot->lane_count : FR_LANES - 1;
    for (uint32_t i = 1; i <= last_lane; i++) {
        fr_lane *lane = &slot->lanes[i];
        uint32_t lane_pid = lane->pid;
        if (!lane_pid || (pid && lane_pid != pid)) continue;
        uint32_t mark = lane->reached;
        enum fr_mark_kind kind = fr_kind_of(mark);
        bool is_waiting = kind == FR_MARK_WAITING || kind == FR_MARK_WAITING_ELSEWHERE;
        /* With no mark behind it, the work is forecast to be short, and nothing will say when it has ended. */
        bool is_followed = fr_us_between(mark, lane->marked_us) != 0;
        seen.signature += mark;
        seen.launched_us += lane->queued_us;
        if (!is_waiting && !is_followed) continue;
        seen.open++;
        seen.queued_ns += (uint64_t)fr_us_between(mark, lane->queued_us) * 1000;
        if (is_waiting) waiting_pids[seen.waiting++] = lane_pid;
        seen.waiting_elsewhere += kind == FR_MARK_WAITING_ELSEWHERE;
        if (kind == FR_MARK_RUNNING || kind == FR_MARK_RUNNING_LONG) running_pids[seen.running++] = lane_pid;
        seen.running_long += kind == FR_MARK_RUNNING_LONG;
    }
    uint32_t in_graph = slot->lanes[0].reached;
    seen.signature += in_graph;
    if (seen.running && fr_kind_of(in_graph) == FR_MARK_WAITING_ELSEWHERE) {
        seen.waiting++;
        seen.waiting_elsewhere++;
    } else {
        seen.busy_pid = first_with_no_wait(seen, running_pids, waiting_pids);
    }
    return seen;
}
