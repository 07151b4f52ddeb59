// Separable resampling of interleaved 8-bit images in fixed point; Pillow is the reference.
//
// Rows are padded to a multiple of 16 bytes, and a batch is its images' rows one after another.
// Output position p reads spans[p].y inputs from spans[p].x on, with weights[tap * positions + p].

#define FRACTION_BITS 22
#define HALF (1 << (FRACTION_BITS - 1))

__device__ unsigned to_byte(int sum) { return min(max(sum >> FRACTION_BITS, 0), 255); }

// Channels do not matter down a column, so a thread takes 16 bytes of a row, whatever they are.
extern "C" __global__ void down_columns(const uint4 *__restrict__ source, uint4 *__restrict__ target, int row_vectors,
                                        int source_height, int height, int first_row, const int2 *__restrict__ spans,
                                        const int *__restrict__ weights) {
    const int column = blockIdx.x * blockDim.x + threadIdx.x, row = first_row + blockIdx.y, y = row % height;
    if (column >= row_vectors) return;
    const int2 span = spans[y];
    source += ((size_t)(row / height) * source_height + span.x) * row_vectors + column;
    int sums[16];
#pragma unroll
    for (int i = 0; i < 16; i++) sums[i] = HALF;
#pragma unroll 4
    for (int tap = 0; tap < span.y; tap++) {
        const uint4 bytes = source[(size_t)tap * row_vectors];
        const unsigned words[] = {bytes.x, bytes.y, bytes.z, bytes.w};
        const int weight = weights[tap * height + y];
#pragma unroll
        for (int i = 0; i < 16; i++) sums[i] += weight * (int)__byte_perm(words[i / 4], 0, 0x4440 + i % 4);
    }
    unsigned words[4] = {};
#pragma unroll
    for (int i = 0; i < 16; i++) words[i / 4] |= to_byte(sums[i]) << i % 4 * 8;
    target[(size_t)row * row_vectors + column] = make_uint4(words[0], words[1], words[2], words[3]);
}

// A thread takes one column of ROWS rows, so that each weight is read once for all of them.
extern "C" __global__ void along_rows(const unsigned char *__restrict__ source, unsigned char *__restrict__ target,
                                      int source_pitch, int pitch, int width, int first_row, int end_row,
                                      const int2 *__restrict__ spans, const int *__restrict__ weights) {
    const int x = blockIdx.x * blockDim.x + threadIdx.x, top = first_row + blockIdx.y * ROWS;
    if (x >= width) return;
    const int2 span = spans[x];
    const unsigned char *from[ROWS];
    int sums[ROWS][CHANNELS];
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
        from[r] = source + (size_t)min(top + r, end_row - 1) * source_pitch + span.x * CHANNELS;
#pragma unroll
        for (int c = 0; c < CHANNELS; c++) sums[r][c] = HALF;
    }
#pragma unroll 2
    for (int tap = 0; tap < span.y; tap++) {
        const int weight = weights[tap * width + x];
#pragma unroll
        for (int r = 0; r < ROWS; r++)
#pragma unroll
            for (int c = 0; c < CHANNELS; c++) sums[r][c] += weight * from[r][tap * CHANNELS + c];
    }
#pragma unroll
    for (int r = 0; r < ROWS; r++)
#pragma unroll
        for (int c = 0; c < CHANNELS; c++)
            if (top + r < end_row) target[(size_t)(top + r) * pitch + x * CHANNELS + c] = to_byte(sums[r][c]);
}
