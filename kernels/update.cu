// Runs a plan on many arrays. `Work` is generated from the plan, and each block takes one chunk.
//
// `arrays` has each array's row in `table` and its first block, and ends with the number of blocks.
// `inputs` holds the addresses that change from call to call; passed by value, they cost no upload.

// Without a least number of blocks, the assembler spills registers to fit more of them.
#undef KERNEL
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)

// Unless prepare.cuh has computed the constants, each block does so itself, which saves a launch.
// With sums, each block leaves its own in `partials` from `first_partial` on. If `totals` is given,
// the last block to finish adds up all so far in a fixed order, so they repeat bit for bit.
KERNEL update(const i64* table, const i64* arrays, int count, u32* tickets, const Work* prepared,
              i64 chunk, double* partials, i64 first_partial, double* totals,
              const __grid_constant__ Inputs inputs, double argument) {
    __shared__ Work work;
    __shared__ i64 start, stop;
    const i64 block = blockIdx.x;
    for (int index = threadIdx.x; index < count; index += THREADS) {
        const i64 first = arrays[2 * index + 1], end = arrays[2 * index + 3];
        if (first <= block && block < end) {
            const i64* row = table + arrays[2 * index] * Work::COLUMNS;
            const i64 size = row[0], from = (block - first) * chunk;
            start = from;
            stop = size - from < chunk ? size : from + chunk;
            const i64* given = inputs.addresses + index * Work::INPUTS;
            if (PREPARED_BYTES)
                work = prepared[index];
            else
                work.prepare(row, given, argument, tickets + index, (u32)(end - first));
        }
    }
    __syncthreads();
    double sums[2] = {0, 0};
    work.run(start, stop, sums);
    if (!Work::SUMS) return;

    for (int k = 0; k < 2; k++) {
        const double sum = block_sum(sums[k]);
        if (threadIdx.x == 0) partials[2 * (first_partial + block) + k] = sum;
    }
    if (!totals || !__syncthreads_or(threadIdx.x == 0 && is_last(tickets + count, gridDim.x)))
        return;
    __threadfence();
    for (int k = 0; k < 2; k++) {
        double sum = 0;
        for (i64 i = threadIdx.x; i < first_partial + gridDim.x; i += THREADS) {
            sum += __ldcg(partials + 2 * i + k);
        }
        sum = block_sum(sum);
        if (threadIdx.x == 0) totals[k] = sum;
    }
}
