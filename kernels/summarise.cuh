// The summary of up to PART neighbouring values, by one warp. All of the warp must call.
#include "lines.cuh"

constexpr int BATCH = 8;  // values that a lane loads before it needs any, to keep the memory busy
static_assert((u64)PART * PART * (PART / WARP) < 1ULL << 32, "a lane's squared steps fit a word");

struct Pass {
    Sums sums;
    int finite;
    bool exact;  // whether every residual was zero
};

// Sums the residuals from the line of this slope through the value at `anchor`.
DEVICE Pass sum_residuals(Series series, int count, double ceiling, int anchor, double slope) {
    const double x0 = series.position(anchor), y0 = series.value(anchor);
    Sums sums{};
    int kept = 0, finite = 0, steps = 0;
    u32 squared_steps = 0;
    u64 residual_bits = 0;
#pragma unroll 1
    for (int first = lane_in_warp(); first < count; first += BATCH * WARP) {
        Value ys[BATCH];
        double xs[BATCH];
#pragma unroll
        for (int k = 0; k < BATCH; k++) {
            const int i = min(first + k * WARP, count - 1);
            ys[k] = series.y[i];
            if (UNEVEN) xs[k] = series.x[i];
        }
#pragma unroll
        for (int k = 0; k < BATCH; k++) {
            const double y = to_double(ys[k]);
            if (first + k * WARP >= count || !is_finite(y)) continue;
            finite++;
            if (y > ceiling) continue;
            const int step = first + k * WARP - anchor;
            const double dx = UNEVEN ? xs[k] - x0 : (double)(first - anchor) + k * WARP;
            const double r = residual(dx, y, y0, slope);
            kept++, steps += step, squared_steps += step * step;
            if (UNEVEN) sums.x += dx, sums.xx = fma(dx, dx, sums.xx);
            sums.r += r, sums.xr = fma(dx, r, sums.xr), sums.rr = fma(r, r, sums.rr);
            residual_bits |= __double_as_longlong(r);
        }
    }
    return {{(double)warp_sum(kept), UNEVEN ? warp_sum(sums.x) : (double)warp_sum(steps),
             UNEVEN ? warp_sum(sums.xx) : (double)warp_sum((i64)squared_steps), warp_sum(sums.r),
             warp_sum(sums.xr), warp_sum(sums.rr)},
            warp_sum(finite),
            !__ballot_sync(ALL_LANES, residual_bits << 1 != 0)};
}

// For magnitudes whose squares a float64 cannot hold.
__device__ __noinline__ Line merge_points(Series series, int count, double ceiling) {
    Line line{};
#pragma unroll 1
    for (int i = lane_in_warp(); i < count; i += WARP)
        line = merge(line, series.single(i, ceiling));
    return warp_reduce(line, [](Line a, Line b) { return merge(a, b); });
}

DEVICE Summary summarise(Series series, int count, double ceiling) {
    if (count <= 0) return {};
    int anchor = lane_in_warp();
#pragma unroll 1
    while (anchor < count && !is_kept(series.value(anchor), ceiling)) anchor += WARP;
    anchor = min(warp_reduce(anchor, [](int a, int b) { return min(a, b); }), count - 1);
    double slope = 0;
#pragma unroll 1
    for (bool again = false;; again = true) {
        const auto [sums, finite, exact] = sum_residuals(series, count, ceiling, anchor, slope);
        if (sums.n == 0) return {Line{}, finite};
        if (!exact && !is_moderate(sums.rr)) return {merge_points(series, count, ceiling), finite};
        const Line line = from_sums(series.position(anchor), series.value(anchor), slope, sums);
        if (again || line.norm * line.norm >= 1e-6 * sums.rr) return {line, finite};
        slope = line.correction;  // it drowned the noise, so the next pass takes it out first
    }
}

// One part of a ring buffer that has taken `count` values. The parts start afresh at the oldest
// value, so a ring that has wrapped round may have one more than `size` would need.
DEVICE Summary summarise_part(Series ring, i64 size, i64 count, i64 part, double ceiling) {
    const i64 head = count > size ? count % size : 0;
    const i64 newer = divide_up(head, PART);  // parts before the head
    const i64 begin = part < newer ? part * PART : head + (part - newer) * PART;
    const i64 end = part < newer ? head : min(size, count);
    ring.first = part < newer ? count - head : max(count - size, 0LL) - head;
    return summarise(ring.from(begin), (int)max(min(end - begin, (i64)PART), 0LL), ceiling);
}
