// Lock-free SGD over runs of one user's ratings; CpuTrainer in trainers.py is the reference.
// The host defines ROW (a row's length in float4s), LANES (threads on a run) and PARTS (float4s for each lane).
// Rows go through L2 alone (ldcg, stcg), since another multiprocessor may have just changed them.
// A negative item is the complement of one that this rating only reads, and then a stale copy in L1 will do.

__device__ float4 descend(float4 own, float4 other, float keep, float pull) {
    return make_float4(keep * own.x + pull * other.x, keep * own.y + pull * other.y,
                       keep * own.z + pull * other.z, keep * own.w + pull * other.w);
}

template <typename T> __device__ T load(const T *address, bool fresh) { return fresh ? __ldcg(address) : __ldca(address); }

__device__ void load_row(float4 (&row)[PARTS], const float4 *rows, int index, int lane, bool fresh) {
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
        const int at = lane + part * LANES;
        row[part] = at < ROW ? load(rows + (size_t)index * ROW + at, fresh) : make_float4(0, 0, 0, 0);
    }
}

__device__ void store_row(const float4 (&row)[PARTS], float4 *rows, int index, int lane) {
#pragma unroll
    for (int part = 0; part < PARTS; part++)
        if (lane + part * LANES < ROW) __stcg(rows + (size_t)index * ROW + lane + part * LANES, row[part]);
}

extern "C" __global__ void train(const int4 *__restrict__ runs, int first_run, int end_run, int groups,
                                 const int *__restrict__ items, const float *__restrict__ values, float4 *user_factors,
                                 float4 *item_factors, float *user_bias, float *item_bias, float rate, float penalty) {
    const int lane = threadIdx.x % LANES, group = (blockIdx.x * blockDim.x + threadIdx.x) / LANES;
    const unsigned peers = ~0u >> (32 - LANES) << (threadIdx.x % 32 - lane);
    const float keep = 1 - rate * penalty;
    if (group >= groups) return;
    for (int r = first_run + group; r < end_run; r += groups) {
        const int4 run = runs[r];
        float4 user[PARTS], item[PARTS];
        load_row(user, user_factors, run.x, lane, true);
        float own_bias = __ldcg(user_bias + run.x);
        int next_index = items[run.y];
        for (int at = run.y; at < run.y + run.z; at++) {
            const bool writes = next_index >= 0;
            const int index = writes ? next_index : ~next_index;
            load_row(item, item_factors, index, lane, writes);
            const float other_bias = lane ? 0 : load(item_bias + index, writes);
            next_index = items[min(at + 1, run.y + run.z - 1)];
            float error = lane ? 0 : values[at] - own_bias - other_bias;
#pragma unroll
            for (int part = 0; part < PARTS; part++)
                error -= user[part].x * item[part].x + user[part].y * item[part].y + user[part].z * item[part].z +
                         user[part].w * item[part].w;
#pragma unroll
            for (int step = LANES / 2; step; step /= 2) error += __shfl_xor_sync(peers, error, step);
            const float pull = rate * error;
#pragma unroll
            for (int part = 0; part < PARTS; part++) {
                const float4 before = user[part];
                user[part] = descend(before, item[part], keep, pull);
                item[part] = descend(item[part], before, keep, pull);
            }
            own_bias = keep * own_bias + pull;
            if (!writes) continue;
            store_row(item, item_factors, index, lane);
            if (lane == 0) __stcg(item_bias + index, keep * other_bias + pull);
        }
        store_row(user, user_factors, run.x, lane);
        if (lane == 0) __stcg(user_bias + run.x, own_bias);
    }
}
