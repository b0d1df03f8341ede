// One quantile of each row: by one block, or for a long row by many, with two launches a byte.
#include "select.cuh"

KERNEL select_rows(const Value* y, i64 size, double quantile, double* cutoffs) {
    const double cutoff = block_select(y + blockIdx.x * size, size, quantile);
    if (threadIdx.x == 0) cutoffs[blockIdx.x] = cutoff;
}

KERNEL tally_parts(const Value* y, i64 size, i64 parts, const Search* searches, int shift,
                   u64* totals) {
    __shared__ u32 bins[BINS];
    const i64 row = blockIdx.x / parts, part = blockIdx.x % parts;
    const i64 length = (size + parts - 1) / parts;
    tally(y + row * size, part * length, min(size, (part + 1) * length), searches[row].prefix,
          shift, bins);
    for (int bin = threadIdx.x; bin < BINS; bin += THREADS)
        if (bins[bin]) atomicAdd(&totals[row * BINS + bin], (u64)bins[bin]);
}

// Leaves the totals at zero for the next byte.
KERNEL narrow_rows(Search* searches, int shift, u64* totals, double quantile, double* cutoffs) {
    u64* bins = totals + (i64)blockIdx.x * BINS;
    const Search search = narrow(searches[blockIdx.x], bins, shift, quantile);
    for (int bin = threadIdx.x; bin < BINS; bin += THREADS) bins[bin] = 0;
    if (threadIdx.x) return;
    searches[blockIdx.x] = search;
    cutoffs[blockIdx.x] = value_of(search);
}
