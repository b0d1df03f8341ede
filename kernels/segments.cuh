// Sums over every window, with nothing ever subtracted, so that a huge value leaves no trace.
//
// A warp takes a tile of windows, `run` neighbours to each lane. The windows of `lanes` adjacent
// lanes make a segment: all hold the values from `left` to `right`, and each some more on either
// side. Sums run outwards from those shared values. In a long window, the `covered` values after
// `left` come already summarised.
#include "lines.cuh"

// Indices count from the start of the tile.
struct Segment {
    Series series;
    int window, run, lanes, covered;
    int first, left, right;  // `first` starts this lane's first window
    int last;                // past the end of the series, its last value stands in
    Value lefts[RUN], rights[RUN];  // the first and last values of this lane's windows

    DEVICE Segment(Series all, i64 size, i64 tile, int window, int run, int lanes, int covered)
        : series(all.from(tile * WARP * run)), window(window), run(run), lanes(lanes),
          covered(covered), first(lane_in_warp() * run) {
        const int start = (lane_in_warp() & -lanes) * run;
        last = (int)min(size - 1 - series.first, 1LL << 30);
        left = start + lanes * run - 1, right = start + window - 1;
#pragma unroll
        for (int k = 0; k < RUN; k++)
            lefts[k] = stored(first + k), rights[k] = stored(first + window - 1 + k);
    }

    DEVICE Value stored(int i) const { return series.y[min(i, last)]; }
    DEVICE double value(int i) const { return to_double(stored(i)); }
    DEVICE double position(int i) const { return series.position(min(i, last)); }
    DEVICE bool has_window(int start) const { return start + window - 1 <= last; }

    // Sets sums[k] to `base` plus the terms of this lane's window k, but for the covered ones.
    // add(s, y, i, k) is s plus the term of y, which is value i + k. The whole warp must call.
    template <class Sum, class Add>
    DEVICE void sum_windows(Sum* sums, Sum base, Add add) const {
        constexpr int BATCH = 4;  // loads in flight
        Sum shared{};
#pragma unroll 1
        for (int i = left + 1 + covered + (lane_in_warp() & (lanes - 1)); i < right;) {
            Value batch[BATCH];
#pragma unroll
            for (int k = 0; k < BATCH; k++) batch[k] = stored(i + k * lanes);
#pragma unroll
            for (int k = 0; k < BATCH; k++, i += lanes)
                if (i < right) shared = add(shared, to_double(batch[k]), i, 0);
        }

        // What this lane gives to the windows of earlier lanes, and of later ones.
        Sum to_earlier = shared, to_later{};
#pragma unroll
        for (int k = RUN - 1; k >= 0; k--)
            if (k < run) sums[k] = to_earlier = add(to_earlier, to_double(lefts[k]), first, k);
#pragma unroll
        for (int k = 0; k < RUN; k++) {
            if (k >= run) continue;
            to_later = add(to_later, to_double(rights[k]), first + window - 1, k);
            sums[k] = sums[k] + to_later;
        }
        to_later = to_later + shared;
#pragma unroll
        for (int step = 1; step < WARP; step *= 2) {
            if (step >= lanes) continue;
            const int partner = lane_in_warp() ^ step;
            const Sum back = from_lane(to_earlier, partner), on = from_lane(to_later, partner);
            base = base + (partner > lane_in_warp() ? back : on);
            to_earlier = to_earlier + back, to_later = to_later + on;
        }
#pragma unroll
        for (int k = 0; k < RUN; k++)
            if (k < run) sums[k] = sums[k] + base;
    }
};

// The sums of the residuals of a line's points from another line: the inverse of from_sums.
DEVICE Sums to_sums(Line line, double x0, double y0, double slope) {
    const double gap = line.x0 - x0, centre = gap + line.centre, steeper = line.slope - slope;
    const double level = fma(steeper, line.centre, line.level) + residual(gap, line.y0, y0, slope);
    const double excess = steeper + line.correction, x = line.n * centre, r = line.n * level;
    return {line.n,
            x,
            fma(x, centre, line.spread),
            r,
            fma(x, level, line.spread * excess),
            fma(r, level, fma(line.spread * excess, excess, line.norm * line.norm))};
}
