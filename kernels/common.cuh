// What every program starts with. It needs no CUDA header, so NVRTC alone can build it.
// THREADS, the block size, is defined by the Python side, which also launches with it.

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
#define DEVICE __device__ __forceinline__
#define INF __longlong_as_double(0x7ff0000000000000LL)
#define NOT_A_NUMBER __longlong_as_double(0x7ff8000000000000LL)

using i64 = long long;
using u64 = unsigned long long;
using u32 = unsigned int;
using u16 = unsigned short;
using u8 = unsigned char;

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;

template <class T, int N>
struct Tuple {
    T items[N ? N : 1];
    DEVICE T& operator[](int i) { return items[i]; }
    DEVICE const T& operator[](int i) const { return items[i]; }
};

template <class T>
DEVICE T where(bool condition, T a, T b) { return condition ? a : b; }

struct Half {
    u16 bits;
};
struct BFloat16 {
    u16 bits;
};

#ifdef __CUDACC__
DEVICE float half_bits_to_float(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// Rounds to nearest.
DEVICE u16 float_to_half_bits(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

// A cast would flush subnormal values to zero, under the -ftz=true that CuPy sets.
DEVICE double to_double(float value) {
    double wide;
    asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(value));
    return wide;
}
#endif

DEVICE double to_double(double value) { return value; }

DEVICE float widen(Half value) { return half_bits_to_float(value.bits); }
DEVICE float widen(BFloat16 value) { return __uint_as_float((u32)value.bits << 16); }
DEVICE float widen(float value) { return value; }
DEVICE double widen(double value) { return value; }

DEVICE i64 thread_in_grid() { return (i64)blockIdx.x * THREADS + threadIdx.x; }
DEVICE i64 threads_in_grid() { return (i64)gridDim.x * THREADS; }

DEVICE i64 warp_in_grid() { return thread_in_grid() / WARP; }
DEVICE int lane_in_warp() { return threadIdx.x % WARP; }
DEVICE i64 divide_up(i64 size, i64 length) { return (size + length - 1) / length; }

// The whole warp must call from_lane and the warp_ functions, and the whole block the block_ ones.

// The value that another lane holds. T is any struct of whole words.
template <class T>
DEVICE T from_lane(T value, int lane) {
    static_assert(sizeof(T) % 4 == 0, "a shuffle moves whole words");
    u32 words[sizeof(T) / 4];
    memcpy(words, &value, sizeof(T));
#pragma unroll
    for (int i = 0; i < (int)(sizeof(T) / 4); i++)
        words[i] = __shfl_sync(ALL_LANES, words[i], lane);
    memcpy(&value, words, sizeof(T));
    return value;
}

// Addition commutes, so every lane gets the same bits.
template <class T>
DEVICE T warp_sum(T value) {
#pragma unroll
    for (int step = 1; step < WARP; step *= 2)
        value = value + from_lane(value, lane_in_warp() ^ step);
    return value;
}

// The join of the values of this lane and all earlier ones, in order and always by the same tree.
template <class T, class Join>
DEVICE T warp_scan(T value, Join join) {
#pragma unroll 1
    for (int step = 1; step < WARP; step *= 2) {
        const T earlier = from_lane(value, (lane_in_warp() + WARP - step) % WARP);
        if (lane_in_warp() >= step) value = join(earlier, value);
    }
    return value;
}

template <class T, class Join>
DEVICE T warp_reduce(T value, Join join) { return from_lane(warp_scan(value, join), WARP - 1); }

// Joins one value from each warp, which all its lanes hold.
template <class T, class Join>
DEVICE T block_join(T value, Join join) {
    __shared__ T of_warp[THREADS / WARP];
    if (THREADS == WARP) return value;
    if (lane_in_warp() == 0) of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    value = of_warp[0];
#pragma unroll 1
    for (int warp = 1; warp < THREADS / WARP; warp++) value = join(value, of_warp[warp]);
    __syncthreads();
    return value;
}

template <class T>
DEVICE T block_sum(T value) {
    return block_join(warp_sum(value), [](T a, T b) { return a + b; });
}

// The join of `first` and the values of all earlier threads.
template <class T, class Join>
DEVICE T block_scan(T value, T first, Join join) {
    __shared__ T of_warp[THREADS / WARP];
    const int lane = lane_in_warp(), warp = threadIdx.x / WARP;
    value = warp_scan(value, join);
    if (lane == WARP - 1) of_warp[warp] = value;
    const T in_warp = from_lane(value, (lane + WARP - 1) % WARP);
    __syncthreads();
#pragma unroll 1
    for (int other = 0; other < warp; other++) first = join(first, of_warp[other]);
    __syncthreads();
    return lane ? join(first, in_warp) : first;
}
