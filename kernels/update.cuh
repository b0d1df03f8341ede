// What the code generated from a plan builds on. See fastslope/_fused/cuda/update_source.py.

#include "halves.cuh"

using float32 = float;
using float64 = double;

template <class T>
DEVICE T multiply_add(T a, T b, T c) { return fma(a, b, c); }

DEVICE double at(double address) { return *(const double*)(i64)address; }

// N elements that move in one access.
template <class T, int N>
struct alignas(sizeof(T) * N) Pack { T items[N]; };

// The type to move a pack as. Eight halves would go as two accesses, and four words go as one.
template <class T, int N> struct Moved { using type = Pack<T, N>; };
template <> struct Moved<Half, 8> { using type = Pack<u32, 4>; };
template <> struct Moved<BFloat16, 8> { using type = Pack<u32, 4>; };

template <int N, class T>
DEVICE typename Moved<T, N>::type& in_memory(T* first) {
#ifdef __CUDACC__
    __builtin_assume(__isGlobal(first));  // made from an integer, it could be any memory
#endif
    return *reinterpret_cast<typename Moved<T, N>::type*>(first);
}

template <class T, int N>
DEVICE void load(Pack<T, N>& pack, T* first) {
    const auto moved = in_memory<N>(first);
    memcpy(&pack, &moved, sizeof(pack));
}

template <class T, int N>
DEVICE void store(const Pack<T, N>& pack, T* first) {
    typename Moved<T, N>::type moved;
    memcpy(&moved, &pack, sizeof(pack));
    in_memory<N>(first) = moved;
}

// Whether all the other blocks that share a ticket have been here. It leaves the ticket at zero.
DEVICE bool is_last(u32* ticket, u32 blocks) {
    __threadfence();
    return atomicInc(ticket, blocks - 1) == blocks - 1;
}

// Runs a loop over a range that starts at a multiple of its width. The whole block must call.
// Each thread loads DEPTH packs of each array before it needs any, to keep the memory busy.
template <class Loop>
DEVICE void sweep(const Loop& shared, i64 start, i64 stop, double* sums) {
    if (!shared.when) return;
    const Loop loop = shared;
    constexpr int WIDTH = Loop::WIDTH, TILE = THREADS * WIDTH * Loop::DEPTH;
    const i64 tiled = loop.addresses() % 16 ? start : stop - (stop - start) % TILE;
#pragma unroll 1
    for (i64 i = start + threadIdx.x * WIDTH; i < tiled; i += TILE) {
        loop.template run<WIDTH, Loop::DEPTH>(i, sums);
    }
#pragma unroll 1
    for (i64 i = tiled + threadIdx.x; i < stop; i += THREADS) loop.template run<1, 1>(i, sums);
    __syncthreads();  // the next loop may deal out the elements differently
}
