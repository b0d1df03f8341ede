// What the code generated from a plan builds on. See fastslope/_cuda/update_source.py.

#include "halves.cuh"

using float32 = float;
using float64 = double;

template <class T>
DEVICE T where(bool condition, T a, T b) { return condition ? a : b; }

DEVICE double at(double address) { return *(const double*)(i64)address; }

// N elements that move in one access.
template <class T, int N>
struct alignas(sizeof(T) * N) Pack { T items[N]; };

template <int N, class T>
DEVICE Pack<T, N>& pack(T* first) {
#ifdef __CUDACC__
    __builtin_assume(__isGlobal(first));  // made from an integer, it could be any memory
#endif
    return *reinterpret_cast<Pack<T, N>*>(first);
}

// Whether all the other blocks that share a ticket have been here. It leaves the ticket at zero.
DEVICE bool is_last(u32* ticket, u32 blocks) {
    __threadfence();
    return atomicInc(ticket, blocks - 1) == blocks - 1;
}

// Runs a loop over a range that starts at a multiple of its width. The whole block must call.
template <class Loop>
DEVICE void sweep(const Loop& shared, i64 start, i64 stop, double* sums) {
    if (!shared.when) return;
    const Loop loop = shared;
    constexpr int WIDTH = Loop::WIDTH;
    const i64 packed = loop.addresses() % 16 ? start : stop - (stop - start) % WIDTH;
#pragma unroll 1
    for (i64 i = start + threadIdx.x * WIDTH; i < packed; i += THREADS * WIDTH) {
        loop.template run<WIDTH>(i, sums);
    }
#pragma unroll 1
    for (i64 i = packed + threadIdx.x; i < stop; i += THREADS) loop.template run<1>(i, sums);
    __syncthreads();  // the next loop may deal out the elements differently
}
