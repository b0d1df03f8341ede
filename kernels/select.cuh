// Radix selection: finds a quantile's sort key a byte at a time, from histograms.
#include "lines.cuh"

constexpr int BINS = 256, FIRST_SHIFT = 56;
constexpr u64 SIGN = 1ULL << 63, NO_KEY = ~0ULL;

// Integers in the order of the finite values, and then NO_KEY. Adding zero gives -0 the key of +0.
DEVICE u64 key_of(double value) {
    const u64 bits = __double_as_longlong(value + 0.0);
    return !is_finite(value) ? NO_KEY : bits & SIGN ? ~bits : bits | SIGN;
}

template <class Index>
DEVICE Index keys_below(const u64* sorted, Index size, u64 key) {
    Index low = 0, high = size;
    while (low < high) {
        const Index middle = (low + high) / 2;
        if (sorted[middle] < key)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

// A quantile's index among this many ascending values, or -1 if there are none.
DEVICE i64 quantile_index(i64 count, double quantile) {
    return count ? (i64)rank_position((double)count, quantile) : -1;
}

// The bytes found so far, and the index among the keys that share them: -1 if none is finite.
struct Search {
    u64 prefix;
    i64 nth;
};

DEVICE double value_of(Search search) {
    if (search.nth < 0) return NOT_A_NUMBER;
    return __longlong_as_double(search.prefix & SIGN ? search.prefix ^ SIGN : ~search.prefix);
}

// Counts the byte at `shift` of the keys that share the prefix, into shared memory.
// This and the functions below are for the whole block to call.
DEVICE void tally(const Value* y, i64 begin, i64 end, u64 prefix, int shift, u32* bins) {
    for (int bin = threadIdx.x; bin < BINS; bin += THREADS) bins[bin] = 0;
    __syncthreads();
    for (i64 i = begin + threadIdx.x; i < end; i += THREADS) {
        const u64 key = key_of(to_double(y[i])), digit = (key ^ prefix) >> shift;
        if (key != NO_KEY && digit < BINS) atomicAdd(&bins[digit], 1u);
    }
    __syncthreads();
}

template <class Count>
DEVICE Search narrow(Search search, const Count* bins, int shift, double quantile) {
    __shared__ Search found;
    const int first = threadIdx.x * (BINS / THREADS), last = first + BINS / THREADS;
    i64 mine = 0;
    for (int bin = first; bin < last; bin++) mine += bins[bin];
    if (shift == FIRST_SHIFT) search.nth = quantile_index(block_sum(mine), quantile);
    i64 nth = search.nth - block_scan(mine, 0LL, [](i64 a, i64 b) { return a + b; });
    if (threadIdx.x == 0) found = {0, -1};
    __syncthreads();
    for (int bin = first; bin < last; nth -= bins[bin++])
        if (0 <= nth && nth < (i64)bins[bin]) found = {search.prefix | (u64)bin << shift, nth};
    __syncthreads();
    return found;
}

// The quantile of the finite values, or NaN if there are none.
DEVICE double block_select(const Value* y, i64 size, double quantile) {
    __shared__ u32 bins[BINS];
    Search search{};
#pragma unroll 1
    for (int shift = FIRST_SHIFT; shift >= 0; shift -= 8) {
        tally(y, 0, size, search.prefix, shift, bins);
        search = narrow(search, bins, shift, quantile);
    }
    return value_of(search);
}
