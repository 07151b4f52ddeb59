// One PageRank iteration; CpuSolver in solvers.py is the reference. The host defines `real` and the capitals.
//
// share[v] is what v sends along each of its links. Rows longer than a piece are split, and come first.
// totals[0] is the rank held by vertices with no links out, and totals[1] the change in this iteration.

struct Sums {
    double dangling, change;
};

__device__ void finish_vertex(int v, real fresh, real old, real per_link, real *rank, real *next_share, Sums &sums) {
    sums.change += fabs(fresh - old);
    if (per_link == 0) sums.dangling += fresh;
    rank[v] = fresh;
    next_share[v] = fresh * per_link;
}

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

// A bundle is the pieces that one warp sums at once: x is the first, y the log of the lanes for each.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
gather(const int2 *__restrict__ bundles, int first_bundle, int end_bundle, const int *__restrict__ piece_offsets,
       const int *__restrict__ sources, int split_pieces, int split_rows, real *partial, int vertices, double damping,
       real *rank, const real *__restrict__ share_per_link, const real *__restrict__ share, real *next_share,
       const double *totals, double *next_totals) {
    // Scattered reads cost a cache lookup each; from shared memory a warp does its 32 in a few cycles.
    extern __shared__ real hot_share[];
    for (int v = threadIdx.x; v <= HOT; v += blockDim.x) hot_share[v] = v < HOT ? share[v] : 0;
    __syncthreads();

    const real base = (1 - damping + damping * totals[0]) / vertices;
    const int lane = threadIdx.x % 32, warps = gridDim.x * (blockDim.x / 32);
    Sums sums = {0, 0};
    for (int b = first_bundle + threadIdx.x / 32 * gridDim.x + blockIdx.x; b < end_bundle; b += warps) {
        const int2 bundle = bundles[b];
        const int lanes = 1 << bundle.y, piece = bundle.x + (lane >> bundle.y);
        const bool has_piece = piece < bundles[b + 1].x;
        const int end = has_piece ? piece_offsets[piece + 1] : 0;
        const int v = has_piece && piece >= split_pieces ? piece - split_pieces + split_rows : 0;
        const real old = rank[v], per_link = share_per_link[v]; // asked for now, to arrive during the sum
        real received = 0;
        for (int at = has_piece ? piece_offsets[piece] + (lane & (lanes - 1)) : 0; at < end; at += UNROLL * lanes) {
            int from[UNROLL];
#pragma unroll
            for (int i = 0; i < UNROLL; i++) from[i] = at + i * lanes < end ? sources[at + i * lanes] : -1;
            real got[UNROLL];
#pragma unroll
            for (int i = 0; i < UNROLL; i++) got[i] = from[i] >= HOT ? share[from[i]] : 0;
#pragma unroll
            for (int i = 0; i < UNROLL; i++) received += hot_share[min((unsigned)from[i], (unsigned)HOT)];
#pragma unroll
            for (int i = 0; i < UNROLL; i++) received += got[i];
        }
        for (int step = lanes / 2; step; step /= 2) received += __shfl_xor_sync(~0u, received, step);
        if (!has_piece || lane & (lanes - 1)) continue;
        if (piece < split_pieces) partial[piece] = received;
        else finish_vertex(v, base + (real)damping * received, old, per_link, rank, next_share, sums);
    }
    add_to_totals(sums, next_totals);
}

// Adds up the pieces of each split row, and clears the totals that the next iteration will fill.
extern "C" __global__ void finish(const int *__restrict__ first_piece, int split_rows, const real *__restrict__ partial,
                                  int vertices, double damping, real *rank, const real *__restrict__ share_per_link,
                                  real *next_share, const double *totals, double *next_totals, double *spare_totals) {
    const real base = (1 - damping + damping * totals[0]) / vertices;
    const int lane = threadIdx.x % 32, warps = gridDim.x * (blockDim.x / 32);
    Sums sums = {0, 0};
    for (int v = (blockIdx.x * blockDim.x + threadIdx.x) / 32; v < split_rows; v += warps) {
        double received = 0;
        for (int piece = first_piece[v] + lane; piece < first_piece[v + 1]; piece += 32) received += partial[piece];
        received = warp_sum(received);
        if (lane == 0) finish_vertex(v, base + damping * received, rank[v], share_per_link[v], rank, next_share, sums);
    }
    add_to_totals(sums, next_totals);
    if (blockIdx.x == 0 && threadIdx.x < 2) spare_totals[threadIdx.x] = 0;
}
