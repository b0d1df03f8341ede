// Lets g++ build a CUDA source. Blocks run one after another, and a block's threads are fibers
// that scheduler.cpp switches between at barriers and shuffles. No standard header: builds are quick.

struct Dim3 { unsigned x, y, z; };
extern "C" {
extern Dim3 threadIdx, blockIdx, blockDim, gridDim;
// Waits for the block, and returns how many threads gave a true vote.
int emulator_barrier(int vote, int line);
// Waits for the warp, and returns what each of its 32 lanes gave.
const unsigned long long* emulator_exchange(unsigned mask, unsigned long long mine, int line);
const char* emulator_run(void (*thread)(void**), void** arguments, unsigned blocks,
                         unsigned threads, char* shared, char* shared_end);
}

#ifndef SCHEDULER
#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __grid_constant__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static
#define memcpy __builtin_memcpy
#define HERE int line = __builtin_LINE()

template <class To, class From>
To same_bits(From value) {
    To result{};
    memcpy(&result, &value, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return result;
}

inline void __syncthreads(HERE) { emulator_barrier(0, line); }
inline int __syncthreads_count(int vote, HERE) { return emulator_barrier(vote, line); }
inline int __syncthreads_or(int vote, HERE) { return emulator_barrier(vote, line) > 0; }
inline void __syncwarp(unsigned mask = ~0u, HERE) { emulator_exchange(mask, 0, line); }
inline void __threadfence() {}

template <class T>
T __shfl_sync(unsigned mask, T value, int lane, HERE) {
    static_assert(sizeof(T) == 4 || sizeof(T) == 8);
    return same_bits<T>(emulator_exchange(mask, same_bits<unsigned long long>(value), line)[lane & 31]);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits, HERE) {
    return __shfl_sync(mask, value, threadIdx.x % 32 ^ bits, line);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned by, HERE) {
    const unsigned lane = threadIdx.x % 32;
    return __shfl_sync(mask, value, lane + by < 32 ? lane + by : lane, line);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned by, HERE) {
    const unsigned lane = threadIdx.x % 32;
    return __shfl_sync(mask, value, lane >= by ? lane - by : lane, line);
}
inline unsigned __ballot_sync(unsigned mask, int vote, HERE) {
    const unsigned long long* votes = emulator_exchange(mask, vote != 0, line);
    unsigned bits = 0;
    for (int lane = 0; lane < 32; lane++) bits |= (unsigned)votes[lane] << lane;
    return bits;
}

#define ATOMIC(name, updated)                     \
    template <class T, class U>                   \
    T name(T* address, U given) {                 \
        const T old = *address, value = (T)given; \
        *address = updated;                       \
        return old;                               \
    }
ATOMIC(atomicAdd, old + value)
ATOMIC(atomicMax, old > value ? old : value)
ATOMIC(atomicMin, old < value ? old : value)
ATOMIC(atomicOr, old | value)
ATOMIC(atomicExch, value)
ATOMIC(atomicInc, old >= value ? 0 : old + 1)

#define MATH1(name)                                               \
    inline float name(float x) { return __builtin_##name##f(x); } \
    inline double name(double x) { return __builtin_##name(x); }
#define MATH2(name)                                                           \
    inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
    inline double name(double x, double y) { return __builtin_##name(x, y); }
MATH1(sqrt) MATH1(fabs) MATH1(floor) MATH1(ceil) MATH1(rint) MATH1(erfc)
MATH1(exp) MATH1(expm1) MATH1(log) MATH1(log1p) MATH1(tanh)
MATH2(pow) MATH2(fmin) MATH2(fmax) MATH2(copysign) MATH2(hypot)
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline double ldexp(double x, int exponent) { return __builtin_ldexp(x, exponent); }
inline int ilogb(double x) { return __builtin_ilogb(x); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> bool isnan(T x) { return __builtin_isnan(x); }
template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a > b ? a : b; }
template <class T> T __ldg(const T* address) { return *address; }
template <class T> T __ldcg(const T* address) { return *address; }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(unsigned long long x) { return x ? __builtin_clzll(x) : 64; }
inline float __uint_as_float(unsigned x) { return same_bits<float>(x); }
inline unsigned __float_as_uint(float x) { return same_bits<unsigned>(x); }
inline double __longlong_as_double(long long x) { return same_bits<double>(x); }
inline long long __double_as_longlong(double x) { return same_bits<long long>(x); }
inline int __double2hiint(double x) { return same_bits<long long>(x) >> 32; }
inline double to_double(float x) { return x; }
inline float half_bits_to_float(unsigned short bits) { return same_bits<_Float16>(bits); }
inline unsigned short float_to_half_bits(float x) { return same_bits<unsigned short>((_Float16)x); }

// A parameter's size and kind as the compiler sees it, for the launch to be checked against.
template <class T>
constexpr int described() {
    constexpr int group = __builtin_classify_type(T{});  // 1 to 4 integers, 5 pointer, 8 float
    return sizeof(T) * 256 + (group <= 4 ? 'i' : group == 5 ? 'p' : group == 8 ? 'f' : 'V');
}

template <int...> struct Indices {};
template <auto kernel, class = decltype(kernel)> struct Entry;
template <auto kernel, class... Parameters>
struct Entry<kernel, void (*)(Parameters...)> {
    static constexpr int parameters[] = {described<Parameters>()..., 0};
    template <int... I>
    static void call(void** arguments, Indices<I...>) { kernel(*(Parameters*)arguments[I]...); }
    static void thread(void** arguments) {
        call(arguments, Indices<__integer_pack(sizeof...(Parameters))...>{});
    }
};

// The only zero-initialised statics here are the __shared__ variables, which the scheduler spoils.
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];

#define EMULATE(name)                                                                             \
    extern "C" const int* parameters_of_##name() { return Entry<name>::parameters; }              \
    extern "C" const char* launch_##name(void** arguments, unsigned blocks, unsigned threads) {   \
        return emulator_run(Entry<name>::thread, arguments, blocks, threads, __bss_start, _end);  \
    }
#endif
