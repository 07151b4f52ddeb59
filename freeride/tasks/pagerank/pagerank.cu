// One PageRank iteration; CpuSolver in solvers.py is the reference. The host defines `real` and the capitals.
//
// share[v] is what v sends along each of its links. layout.py describes the core and the scattered links.
// totals[0] is the rank held by vertices with no links out, and totals[1] the change in this iteration.

#define CHUNKS_IN_FLIGHT 2

struct Sums {
    double dangling, change;
};

__device__ double warp_sum(double value) {
    for (int step = 16; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
    return value;
}

__device__ void add_to_totals(Sums sums, double *totals) {
    __shared__ Sums of_warp[32];
    sums = {warp_sum(sums.dangling), warp_sum(sums.change)};
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = sums;
    __syncthreads();
    if (threadIdx.x >= 32) return;
    sums = threadIdx.x < blockDim.x / 32 ? of_warp[threadIdx.x] : Sums{0, 0};
    sums = {warp_sum(sums.dangling), warp_sum(sums.change)};
    if (threadIdx.x == 0) {
        atomicAdd(totals, sums.dangling);
        atomicAdd(totals + 1, sums.change);
    }
}

// Lanes with the same row are neighbours. The first of them adds their sum to the row's.
__device__ void add_to_row(real sum, int row, double *from_core) {
    const int lane = threadIdx.x % 32;
    const bool is_first = __shfl_up_sync(~0u, row, 1) != row || lane == 0;
    const unsigned later_firsts = __ballot_sync(~0u, is_first) >> lane >> 1;
    const int followers = later_firsts ? __ffs(later_firsts) - 1 : 31 - lane;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
        const real next = __shfl_down_sync(~0u, sum, step);
        if (step <= followers) sum += next;
    }
    // In double precision, the order in which the sums arrive does not show in the result.
    if (is_first && row >= 0) atomicAdd(from_core + row, (double)sum);
}

// A block's share is its first chunk, its end, and the window of the first.
extern "C" __global__ void __launch_bounds__(CORE_THREADS, 1)
sum_core(const int3 *__restrict__ shares, const int *__restrict__ window_ends, const uint4 *__restrict__ places,
         const int *__restrict__ rows, int vertices, const real *__restrict__ share, double *from_core) {
    extern __shared__ real held[];
    const int3 mine = shares[blockIdx.x];
    const unsigned padding = WINDOW * 0x10001u;
    for (int start = mine.x, window = mine.z; start < mine.y; window++) {
        const int end = min(mine.y, window_ends[window]);
        if (end == start) continue;
        const real *source = share + (size_t)window * WINDOW;
        const int size = min(WINDOW, vertices - window * WINDOW);
        __syncthreads();
#pragma unroll 8
        for (int v = threadIdx.x; v <= WINDOW; v += CORE_THREADS) held[v] = v < size ? source[v] : 0;
        __syncthreads();
        for (int first = start; first < end; first += CHUNKS_IN_FLIGHT * CORE_THREADS) {
            uint4 packed[CHUNKS_IN_FLIGHT];
            int row[CHUNKS_IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < CHUNKS_IN_FLIGHT; i++) {
                const int chunk = first + i * CORE_THREADS + threadIdx.x;
                packed[i] = chunk < end ? __ldcs(places + chunk) : make_uint4(padding, padding, padding, padding);
                row[i] = chunk < end ? __ldcs(rows + chunk) : -1;
            }
#pragma unroll
            for (int i = 0; i < CHUNKS_IN_FLIGHT; i++) {
                const unsigned pairs[] = {packed[i].x, packed[i].y, packed[i].z, packed[i].w};
                real sum = 0;
#pragma unroll
                for (int j = 0; j < 4; j++) sum += held[pairs[j] & 0xffff] + held[pairs[j] >> 16];
                add_to_row(sum, row[i], from_core);
            }
        }
        start = end;
    }
}

// Adds each row's scattered links to its core's sum, which it clears, and so finishes the row.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
finish_rows(const int2 *__restrict__ bundles, int first_bundle, int end_bundle, const int *__restrict__ offsets,
            const int *__restrict__ sources, int core_rows, double *from_core, int vertices, double damping,
            real *rank, const real *__restrict__ share_per_link, const real *__restrict__ share, real *next_share,
            const double *totals, double *next_totals, double *spare_totals) {
    const real base = (1 - damping + damping * totals[0]) / vertices;
    const int lane = threadIdx.x % 32, warps = gridDim.x * (THREADS / 32);
    Sums sums = {0, 0};
    for (int b = first_bundle + threadIdx.x / 32 * gridDim.x + blockIdx.x; b < end_bundle; b += warps) {
        const int2 bundle = bundles[b];
        const int lanes = 1 << bundle.y, v = min(bundle.x + (lane >> bundle.y), vertices - 1);
        const bool has_row = bundle.x + (lane >> bundle.y) < vertices;
        const int end = has_row ? offsets[v + 1] : 0;
        const real old = rank[v], per_link = share_per_link[v]; // asked for now, to arrive during the sum
        const real core_sum = v < core_rows ? from_core[v] : 0;
        real received = 0;
        for (int at = offsets[v] + (lane & (lanes - 1)); at < end; at += UNROLL * lanes) {
            int from[UNROLL];
#pragma unroll
            for (int i = 0; i < UNROLL; i++) from[i] = at + i * lanes < end ? sources[at + i * lanes] : -1;
            real got[UNROLL];
#pragma unroll
            for (int i = 0; i < UNROLL; i++) got[i] = from[i] >= 0 ? share[from[i]] : 0;
#pragma unroll
            for (int i = 0; i < UNROLL; i++) received += got[i];
        }
        for (int step = lanes / 2; step; step /= 2) received += __shfl_xor_sync(~0u, received, step);
        if (!has_row || lane & (lanes - 1)) continue;
        const real fresh = base + (real)damping * (received + core_sum);
        sums.change += fabs(fresh - old);
        if (per_link == 0) sums.dangling += fresh;
        rank[v] = fresh;
        next_share[v] = fresh * per_link;
        if (v < core_rows) from_core[v] = 0;
    }
    add_to_totals(sums, next_totals);
    if (blockIdx.x == 0 && threadIdx.x < 2) spare_totals[threadIdx.x] = 0;
}
