// Sums over every window, with nothing ever subtracted, so that a huge value leaves no trace.
//
// A warp takes a tile of windows, `run` neighbours to each lane. The windows of `lanes` neighbouring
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

    DEVICE Segment(Series all, i64 size, i64 tile, int window, int run, int lanes, int covered)
        : series(all.from(tile * WARP * run)), window(window), run(run), lanes(lanes),
          covered(covered), first(lane_in_warp() * run) {
        const int start = (lane_in_warp() & -lanes) * run;
        last = (int)min(size - 1 - series.first, 1LL << 30);
        left = start + lanes * run - 1, right = start + window - 1;
    }

    DEVICE double value(int i) const { return series.value(min(i, last)); }
    DEVICE double position(int i) const { return series.position(min(i, last)); }
    DEVICE bool has_window(int start) const { return start + window - 1 <= last; }

    // Sets sums[k] to `base` plus the terms of this lane's window k, but for the covered ones.
    // add(s, i, k) is s plus the term of value i + k. The whole warp must call.
    template <class Sum, class Add>
    DEVICE void sum_windows(Sum* sums, Sum base, Add add) const {
        Sum shared{};
#pragma unroll 4
        for (int i = left + 1 + covered + (lane_in_warp() & (lanes - 1)); i < right; i += lanes)
            shared = add(shared, i, 0);

        // What this lane gives to the windows of earlier lanes, and of later ones.
        Sum lefts = shared, rights{};
#pragma unroll
        for (int k = RUN - 1; k >= 0; k--)
            if (k < run) sums[k] = lefts = add(lefts, first, k);
#pragma unroll
        for (int k = 0; k < RUN; k++) {
            if (k >= run) continue;
            rights = add(rights, first + window - 1, k);
            sums[k] = sums[k] + rights;
        }
        rights = rights + shared;
#pragma unroll
        for (int step = 1; step < WARP; step *= 2) {
            if (step >= lanes) continue;
            const int partner = lane_in_warp() ^ step;
            const Sum their_lefts = from_lane(lefts, partner);
            const Sum their_rights = from_lane(rights, partner);
            base = base + (partner > lane_in_warp() ? their_lefts : their_rights);
            lefts = lefts + their_lefts, rights = rights + their_rights;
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
    const double tilt = steeper + line.correction, x = line.n * centre, r = line.n * level;
    return {line.n,
            x,
            fma(x, centre, line.spread),
            r,
            fma(x, level, line.spread * tilt),
            fma(r, level, fma(line.spread * tilt, tilt, line.norm * line.norm))};
}
