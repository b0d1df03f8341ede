// Fits under correlated noise. The formulas are traced from _stats/correlation.py.
#include "lines.cuh"

// A warp's part of a row, in steps from the row's oldest value. With `pushed`, the rows are ring
// buffers that have taken that many values. The rows of x are `x_step` apart.
struct Part {
    Series series;
    i64 row, size, oldest, begin, end;
    double ceiling;

    DEVICE Part(const Value* y, const double* x, i64 x_step, i64 size, i64 parts,
                const double* cutoffs, const i64* pushed)
        : row(warp_in_grid() / parts), size(size) {
        series = {y + row * size, x + row * x_step, 0};
        oldest = pushed && pushed[row] > size ? pushed[row] % size : 0;
        begin = (warp_in_grid() - row * parts) * PART, end = min(begin + PART, size);
        ceiling = cutoffs ? cutoffs[row] : LARGEST;
    }

    DEVICE i64 slot(i64 step) const { return oldest + step - (oldest + step < size ? 0 : size); }
    DEVICE double value(i64 step) const { return series.value(slot(step)); }
    DEVICE double position(i64 step) const { return UNEVEN ? series.x[slot(step)] : (double)step; }
    DEVICE bool keeps(i64 step) const {
        return 0 <= step && step < end && is_kept(value(step), ceiling);
    }
};

KERNEL count_kept(const Value* y, const double* x, i64 x_step, i64 rows, i64 size, i64 parts,
                  const double* cutoffs, const i64* pushed, i64* kept) {
    if (warp_in_grid() >= rows * parts) return;
    const Part part(y, x, x_step, size, parts, cutoffs, pushed);
    int count = 0;
    for (i64 step = part.begin + lane_in_warp(); step < part.end; step += WARP)
        count += part.keeps(step);
    count = warp_sum(count);
    if (lane_in_warp() == 0) kept[warp_in_grid()] = count;
}

// Of the kept values' residuals r, in units of sigma, and their distances x from the centre.
struct Totals {
    double r[BLOCKS], x[BLOCKS];  // from the first block to the end of each
    double spread, jumps;
};

DEVICE int highest_lane(u32 lanes) { return WARP - 1 - __clz(lanes | 1); }

// `kept` counts each row's kept values up to the end of each part. It is null if there is one part.
KERNEL sum_blocks(const Value* y, const double* x, i64 x_step, i64 rows, i64 size, i64 parts,
                  const double* cutoffs, const i64* pushed, const i64* kept, const i64* counts,
                  const double* fields, Totals* totals) {
    if (warp_in_grid() >= rows * parts) return;
    const Part part(y, x, x_step, size, parts, cutoffs, pushed);
    const double* fit = fields + part.row;
    const double slope = fit[0], sigma = fit[2 * rows];
    const double centre = fit[6 * rows], level = fit[7 * rows];
    const auto residual_at = [&](i64 step) {
        return residual(part.position(step) - centre, part.value(step), level, slope) / sigma;
    };
    const int lane = lane_in_warp();
    const i64 n = counts[part.row], blocks = (i64)block_count((double)n);
    i64 taken = part.begin ? kept[warp_in_grid() - 1] : 0;
    double last = 0;  // the latest residual
    if (taken && kept[warp_in_grid()] > taken) {
        i64 first = part.begin;
        u32 lanes = 0;
        while (!lanes && first)
            first -= WARP, lanes = __ballot_sync(ALL_LANES, part.keeps(first + lane));
        last = residual_at(first + highest_lane(lanes));
    }
    Totals mine{};
#pragma unroll 1
    for (i64 first = part.begin; first < part.end; first += WARP) {
        const bool keeps = part.keeps(first + lane);
        const u32 lanes = __ballot_sync(ALL_LANES, keeps), earlier = lanes & ((1u << lane) - 1);
        const double r = keeps ? residual_at(first + lane) : 0.0;
        const double neighbour = from_lane(r, highest_lane(earlier));
        if (keeps) {
            const i64 nth = taken + __popc(earlier);
            const double dx = part.position(first + lane) - centre;
            const double jump = nth ? r - (earlier ? neighbour : last) : 0.0;
            mine.spread = fma(dx, dx, mine.spread), mine.jumps = fma(jump, jump, mine.jumps);
#pragma unroll
            for (int block = 0; block < BLOCKS; block++)
                if (nth * blocks < (block + 1) * n) mine.r[block] += r, mine.x[block] += dx;
        }
        if (lanes) last = from_lane(r, highest_lane(lanes));
        taken += __popc(lanes);
    }
#pragma unroll
    for (int block = 0; block < BLOCKS; block++)
        mine.r[block] = warp_sum(mine.r[block]), mine.x[block] = warp_sum(mine.x[block]);
    mine.spread = warp_sum(mine.spread), mine.jumps = warp_sum(mine.jumps);
    if (lane == 0) totals[warp_in_grid()] = mine;
}

// `fields` has nine rows.
KERNEL revise_fits(const Totals* totals, i64 rows, const i64* counts, double* fields) {
    const i64 row = thread_in_grid();
    if (row >= rows) return;
    const Totals& all = totals[row];
    const i64 n = counts[row], blocks = (i64)block_count((double)n);
    double r = 0, x = 0, squares = 0, explained = 0;
    for (i64 block = 0, first = 0; block < blocks && n >= blocks; block++) {
        const i64 end = divide_up((block + 1) * n, blocks);
        squares += (all.r[block] - r) * (all.r[block] - r) / (double)(end - first);
        explained += (all.x[block] - x) * (all.x[block] - x) / (double)(end - first);
        r = all.r[block], x = all.x[block], first = end;
    }
    const Scatter scatter{squares - r * r / (double)n, explained / all.spread, all.jumps};
    double* fit = fields + row;
    fit[8 * rows] = inflation((double)n, fit[2 * rows], scatter);
    fit[3 * rows] *= fit[8 * rows];
    const auto tails = student_probabilities(fit[0], fit[3 * rows], (double)n);
    fit[4 * rows] = tails[0];
    fit[5 * rows] = tails[1];
}

KERNEL student_negative(const double* slope, const double* error, const i64* n, i64 size,
                        double* out) {
    const i64 i = thread_in_grid();
    if (i < size) out[i] = student_probabilities(slope[i], error[i], (double)n[i])[0];
}
