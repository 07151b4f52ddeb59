#include "progress.h"

progress progress_read(fr_slot *slot) {
    progress seen = {0};
    uint32_t last_lane = slot->lane_count < FR_LANES ? slot->lane_count : FR_LANES - 1;
    for (uint32_t i = 1; i <= last_lane; i++) {
        fr_lane *lane = &slot->lanes[i];
        if (!lane->pid) continue;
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
        seen.waiting += is_waiting;
        seen.waiting_elsewhere += kind == FR_MARK_WAITING_ELSEWHERE;
        seen.running += kind == FR_MARK_RUNNING || kind == FR_MARK_RUNNING_LONG;
        seen.running_long += kind == FR_MARK_RUNNING_LONG;
    }
    uint32_t in_graph = slot->lanes[0].reached;
    seen.signature += in_graph;
    if (seen.running && fr_kind_of(in_graph) == FR_MARK_WAITING_ELSEWHERE) {
        seen.waiting++;
        seen.waiting_elsewhere++;
    }
    return seen;
}
