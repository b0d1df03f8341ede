// The scheduler, in one block. Its policy, window, counts, rate and decisions are all in device
// memory, so the host need not wait for it and a captured graph can replay it.
#include "losses.cuh"
#include "select.cuh"
#include "summarise.cuh"

// There is only one block, so the compiler need not save registers for others.
#undef KERNEL
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 1)

// The warps take the parts of the window in turn. The whole block must call.
DEVICE Line fit_window(const double* ring, i64 size, i64 count, double ceiling) {
    Line line{};
#pragma unroll 1
    for (i64 part = threadIdx.x / WARP; part <= divide_up(size, PART); part += THREADS / WARP)
        line = merge(line, summarise_part({ring}, size, count, part, ceiling).line);
    return block_join(line, [](Line a, Line b) { return merge(a, b); });
}

// The whole block must call. `plain` is set to the untrimmed fit.
DEVICE bool is_plateau(const double* ring, i64 count, const Policy& policy, Line& plain) {
    const i64 size = policy.patience;
#pragma unroll 1
    for (int trimmed = 0; trimmed <= (policy.quantile < 1); trimmed++) {
        const double ceiling = trimmed ? block_select(ring, size, policy.quantile) : LARGEST;
        const Line line = fit_window(ring, size, count, ceiling);
        if (!trimmed) plain = line;
        if (shows_progress(line, policy.score, policy.least_fall)) return false;
    }
    return true;
}

// `count` is below zero during the warm-up. Every thread keeps the same copy of the progress.
KERNEL take_losses(const Policy* stored, Tally* progress, double* ring, double* rate,
                   Plateau* plateaus, i64 size, const void* first, i64 stride, i64 kind,
                   double number) {
    const Losses losses{first, stride, kind, number};
    const Policy policy = *stored;
    Tally now = *progress;
    for (i64 taken = 0; taken < size;) {
        const i64 past = now.count - policy.patience;
        const i64 to_test = past < 0 ? -past : policy.interval - past % policy.interval;
        const i64 batch = min(to_test, size - taken);
        __syncthreads();
        for (i64 i = threadIdx.x; i < batch; i += THREADS)
            if (now.count + i >= 0)
                ring[(now.count + i) % policy.patience] = policy.sign * losses[taken + i];
        __syncthreads();
        taken += batch, now.count += batch, now.steps += batch;

        Line line;
        if (batch < to_test || now.done || !is_plateau(ring, now.count, policy, line)) continue;
        const auto [lr, stop] = after_plateau(*rate, policy.factor, policy.min_lr);
        __syncthreads();
        if (threadIdx.x == 0) {
            *rate = lr;
            const double origin = (double)(now.count - policy.patience);
            plateaus[now.plateaus % HELD] = {now.steps, lr, stop, line, origin};
        }
        now.plateaus += 1, now.done = stop;
        if (!stop) now.count = 0;
    }
    if (threadIdx.x == 0) *progress = now;
}

KERNEL restart(Tally* progress) {
    if (threadIdx.x == 0 && progress->count > 0 && !progress->done) progress->count = 0;
}
