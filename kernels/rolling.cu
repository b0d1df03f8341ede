// Untrimmed rolling fits, from sums of the residuals about a line through each segment's shared
// values, which lies close to all of the segment's fits. The window that starts at value i goes in
// column `i + window - 1`. cores[tile + 1] summarises a tile's covered values, if there are any.
#include "segments.cuh"
#include "summarise.cuh"

constexpr int TILE = WARP * RUN;

struct Moments {
    double r, xr;
    DEVICE Moments operator+(Moments other) const { return {r + other.r, xr + other.xr}; }
};

__device__ __noinline__ Summary summarise_tile(Series tile) {
    return summarise(tile, TILE, LARGEST);
}

// A warp to each whole tile of values. If `slopes_only`, a line may lack its norm, to save time.
KERNEL summarise_tiles(const Value* y, const double* x, i64 count, bool slopes_only,
                       Summary* tiles) {
    if (warp_in_grid() >= count) return;
    const Series tile = Series{y, x, 0}.from(warp_in_grid() * TILE);
    Summary summary{};
    if (slopes_only) {
        constexpr double CENTRE = (TILE - 1) / 2.0, SPREAD = TILE * (TILE * TILE - 1) / 12.0;
        const double y0 = tile.value(0);
        Moments sum{};
#pragma unroll
        for (int k = 0; k < RUN; k++) {
            const double r = tile.value(k * WARP + lane_in_warp()) - y0;
            sum = {sum.r + r, fma(lane_in_warp() + (k * WARP - CENTRE), r, sum.xr)};
        }
        sum = warp_sum(sum);
        const double level = sum.r * (1.0 / TILE), slope = sum.xr * (1 / SPREAD);
        if (is_finite(level + slope))
            summary = {{TILE, tile.position(0), y0, 0, level, slope, CENTRE, SPREAD, 0}, TILE};
    }
    if (!summary.finite) summary = summarise_tile(tile);
    if (lane_in_warp() == 0) tiles[warp_in_grid()] = summary;
}

// From the summaries of `length` tiles of values to those of twice as many, and one more if `odd`.
KERNEL widen_spans(const Summary* tiles, const Summary* spans, i64 count, i64 length, i64 odd,
                   Summary* wider) {
    const i64 i = thread_in_grid();
    if (i >= count) return;
    const Summary both = join(spans[i], spans[i + length]);
    wider[i] = odd ? join(both, tiles[i + 2 * length]) : both;
}

// Slopes alone, where every value is finite. Other tiles are listed in `pending`, after a count.
KERNEL finite_slopes(const Value* y, i64 size, i64 tiles, i64 window, i64 run, i64 lanes,
                     i64 covered, const Summary* cores, double per_spread, double* out,
                     u64* pending) {
    __shared__ double of_warp[THREADS / WARP][TILE];
    const i64 tile = warp_in_grid();
    if (tile >= tiles) return;
    const Segment segment({y, nullptr, 0}, size, tile, window, run, lanes, covered);
    const double y0 = segment.value(segment.left);
    const double chord = (segment.value(segment.right) - y0) / (segment.right - segment.left);
    Moments core{}, moments[RUN] = {};
    if (covered) {
        const Sums sums = to_sums(cores[tile + 1].line, segment.position(segment.left), y0, chord);
        core = {cores[tile + 1].finite == covered ? sums.r : NOT_A_NUMBER, sums.xr};
    }
    segment.sum_windows(moments, core, [&](Moments sum, double value, int i, int k) {
        const double dx = (double)(i - segment.left) + k;
        const double r = fma(-chord, dx, value - y0);
        return Moments{sum.r + r, fma(dx, r, sum.xr)};
    });

    // Through shared memory, so that the stores are coalesced.
    double* slopes = of_warp[threadIdx.x / WARP];
    const double centre = 0.5 * (2 * (segment.first - segment.left) + segment.window - 1);
    bool finite = true;
#pragma unroll
    for (int k = 0; k < RUN; k++) {
        if (k >= run) continue;
        const double covariance = fma(-(centre + k), moments[k].r, moments[k].xr);
        const double slope = fma(covariance, per_spread, chord);
        slopes[segment.first + k] = slope;
        finite &= is_finite(slope);
    }
    __syncwarp();
    for (int i = lane_in_warp(); i < WARP * run && segment.has_window(i); i += WARP)
        out[segment.series.first + i + window - 1] = slopes[i];
    if (__ballot_sync(ALL_LANES, !finite) && lane_in_warp() == 0)
        pending[1 + atomicAdd(pending, 1ULL)] = tile;
}

struct Reference {
    double x0, y0, slope;
};

// Any line will do, as each fit is checked. A near one makes the check pass.
DEVICE Reference reference_of(const Segment& segment, const Line& core) {
    if (core.n) return {core.x0, core.y0, core.slope + core.correction};
    int left = segment.left + segment.covered, right = segment.right;
    while (left < right && !is_finite(segment.value(left))) left++;
    while (left < right && !is_finite(segment.value(right))) right--;
    const double x0 = segment.position(left), y0 = segment.value(left);
    const double chord = (segment.value(right) - y0) / (segment.position(right) - x0);
    return {x0, is_finite(y0) ? y0 : 0.0, is_finite(chord) ? chord : 0.0};
}

// Added to the squares of residuals that are not all zero, so that they cannot underflow to it.
constexpr double NOT_ZERO = 1e-300;

// Whether at most seven digits have cancelled, and no square has underflowed or overflowed.
DEVICE bool is_accurate(const Line& line, const Sums& sums) {
    if (sums.n == 0) return true;
    if (sums.rr == 0) return line.spread > 1e-7 * sums.xx;
    return is_moderate(sums.rr) && line.norm * line.norm * line.spread > 1e-7 * sums.rr * sums.xx;
}

// Slow and sure. The values from `from` to `to` are left to `core`.
__device__ __noinline__ Line merge_window(Series series, int begin, int from, int to, int end,
                                          Line core) {
#pragma unroll 1
    for (int i = begin; i < end; i = i + 1 == from ? to : i + 1)
        if (is_finite(series.value(i))) core = merge(core, series.single(i));
    return core;
}

// Of the tiles in `pending`, or all if that is null. Without `counts`, only the slope is wanted.
KERNEL rolling_fits(const Value* y, const double* x, i64 size, i64 tiles, i64 window, i64 run,
                    i64 lanes, i64 covered, const Summary* cores, const u64* pending, i64* counts,
                    double* fields) {
    __shared__ Sums of_warp[THREADS / WARP][TILE];
    Sums* sums = of_warp[threadIdx.x / WARP];
    const i64 jobs = pending ? (i64)pending[0] : tiles;
#pragma unroll 1
    for (i64 job = warp_in_grid(); job < jobs; job += threads_in_grid() / WARP) {
        const i64 tile = pending ? (i64)pending[1 + job] : job;
        const Segment segment({y, x, 0}, size, tile, window, run, lanes, covered);
        const auto core = [&] { return covered ? cores[tile + 1].line : Line{}; };
        const Reference mine = reference_of(segment, core());
        Sums base{};
        if (const Line line = core(); line.n) {
            base = to_sums(line, mine.x0, mine.y0, mine.slope);
            base.rr += line.norm || base.r || base.xr ? NOT_ZERO : 0.0;
        }
        segment.sum_windows(sums + segment.first, base, [&](Sums s, double value, int i, int k) {
            if (!is_finite(value)) return s;
            const double dx = segment.position(i + k) - mine.x0;
            const double r = residual(dx, value, mine.y0, mine.slope);
            return s + Sums{1, dx, dx * dx, r, dx * r, fma(r, r, r ? NOT_ZERO : 0.0)};
        });
        __syncwarp();

        // The lanes now take turns along the tile, so that the stores are coalesced.
#pragma unroll 1
        for (int i = lane_in_warp(); i < WARP * segment.run; i += WARP) {
            const auto [x0, y0, slope] = from_lane(mine, i / segment.run);
            if (!segment.has_window(i)) continue;
            Line line = from_sums(x0, y0, slope, sums[i]);
            if (!is_accurate(line, sums[i])) {
                const int from = segment.left + 1, end = i + segment.window;
                line = merge_window(segment.series, i, from, from + segment.covered, end, core());
            }
            const i64 start = segment.series.first + i;
            write_trend(counts, fields, size, start + window - 1, line, window - (i64)line.n,
                        UNEVEN ? 0.0 : (double)start);
        }
        __syncwarp();
    }
}
