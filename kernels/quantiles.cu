// Rolling quantiles of short windows. A block sorts a tile of values, and runs the search that
// wavelet.cu explains for all the windows inside it, in shared memory.
#include "select.cuh"

constexpr int TILE = THREADS * ITEMS;

// A bitonic sort. The whole block must call.
DEVICE void sort_tile(u64* keys) {
#pragma unroll 1
    for (int width = 2; width <= TILE; width *= 2) {
#pragma unroll 1
        for (int gap = width / 2; gap; gap /= 2) {
            __syncthreads();
#pragma unroll
            for (int k = 0; k < ITEMS / 2; k++) {
                const int pair = k * THREADS + threadIdx.x, i = pair + (pair & -gap);
                const u64 a = keys[i], b = keys[i + gap];
                if ((a > b) == !(i & width)) keys[i] = b, keys[i + gap] = a;
            }
        }
    }
    __syncthreads();
}

// Splits the ordinals stably into those without `bit` and those with it. ones[i] becomes the number
// that had it before place i. The whole block must call.
DEVICE void split_tile(u16* ordinals, u16* ones, int bit) {
    const int first = threadIdx.x * ITEMS;
    int mine[ITEMS], count = 0;
    __syncthreads();
#pragma unroll
    for (int k = 0; k < ITEMS; k++) mine[k] = ordinals[first + k], count += (mine[k] & bit) != 0;
    count = block_scan(count, 0, [](int a, int b) { return a + b; });
#pragma unroll
    for (int k = 0; k < ITEMS; k++) ones[first + k] = count, count += (mine[k] & bit) != 0;
    if (threadIdx.x == THREADS - 1) ones[TILE] = count;
    __syncthreads();
#pragma unroll
    for (int k = 0; k < ITEMS; k++) {
        const int before = ones[first + k];
        ordinals[mine[k] & bit ? TILE - ones[TILE] + before : first + k - before] = mine[k];
    }
}

// A window's candidates, its quantile's index among them, and the bits of its ordinal in the tile.
struct Candidates {
    int begin, end, nth, found;
};

// The window that starts at value i goes in out[i + window - 1].
KERNEL tile_quantiles(const Value* y, i64 size, i64 window, double quantile, double* out) {
    __shared__ u64 sorted[TILE];
    __shared__ u16 ordinals[TILE], ones[TILE + 1];
    const i64 start = blockIdx.x * (TILE - window + 1);
    const int count = (int)min(size - start, (i64)TILE), windows = count - (int)window + 1;
    u64 keys[ITEMS];
#pragma unroll
    for (int k = 0; k < ITEMS; k++) {
        const int i = k * THREADS + threadIdx.x;
        sorted[i] = keys[k] = i < count ? key_of(to_double(y[start + i])) : NO_KEY;
    }
    sort_tile(sorted);

    Candidates all[ITEMS];
#pragma unroll
    for (int k = 0; k < ITEMS; k++) {
        const int i = k * THREADS + threadIdx.x, begin = min(i, windows - 1);
        ordinals[i] = keys[k] == NO_KEY ? TILE : keys_below(sorted, TILE, keys[k]);
        all[k] = {begin, begin + (int)window, 0, 0};
    }
#pragma unroll 1
    for (int bit = TILE; bit; bit /= 2) {  // only values that are not finite have the first
        split_tile(ordinals, ones, bit);
#pragma unroll
        for (int k = 0; k < ITEMS; k++) {
            Candidates& c = all[k];
            const int begin = c.begin - ones[c.begin], end = c.end - ones[c.end];
            const int zeros = TILE - ones[TILE];
            if (bit == TILE) c.nth = (int)quantile_index(end - begin, quantile);
            if (c.nth < end - begin)
                c = {begin, end, c.nth, c.found};
            else
                c = {zeros + ones[c.begin], zeros + ones[c.end], c.nth - (end - begin),
                     c.found | bit};
        }
    }
#pragma unroll
    for (int k = 0; k < ITEMS; k++) {
        const int i = k * THREADS + threadIdx.x;
        if (i < windows) out[start + i + window - 1] = value_of({sorted[all[k].found], all[k].nth});
    }
}
