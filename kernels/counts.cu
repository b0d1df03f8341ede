// The longest suffix that does not confidently fall. A row is cut into tiles from its end, one for
// each warp. The tiles are summed and the sums are scanned. A tile is read again, to test the
// suffixes that end in it, only if a bound cannot show that they all fall.
//
// In a Suffix, t and d count from the last kept value, the anchor. Every suffix holds that value,
// so neither an offset nor a gap at the end costs precision. `length` is the next value's t. The
// scale is a power of two that only shrinks, so that squares neither vanish nor overflow.
#include "lines.cuh"

DEVICE Suffix no_suffix() { return {0, 0, 0, 0, 0, 0, 0, 0x1p1000}; }

DEVICE Suffix rescaled(Suffix s, double scale) {
    const double ratio = scale / s.scale;
    return {s.length, s.n, s.t, s.tt, s.d * ratio, s.td * ratio, s.dd * ratio * ratio, scale};
}

// So coarse that it is 1 for all ordinary values, whose sums then need no rescaling.
DEVICE double scale_for(double difference) {
    const int exponent = (ilogb(fmin(fabs(difference), LARGEST)) + 128) & -256;
    return ldexp(1.0, -max(-1000, min(exponent, 1000)));
}

// `b` lies further from the end.
DEVICE Suffix extended(Suffix a, Suffix b) {
    if (a.scale > b.scale) a = rescaled(a, b.scale);
    if (b.scale > a.scale) b = rescaled(b, a.scale);
    const double by = a.length;
    return {a.length + b.length,
            a.n + b.n,
            a.t + fma(by, b.n, b.t),
            a.tt + fma(by, fma(by, b.n, 2 * b.t), b.tt),
            a.d + b.d,
            a.td + fma(by, b.d, b.td),
            a.dd + b.dd,
            a.scale};
}

// Of this lane and all earlier ones. The whole warp must call this, and `report`.
DEVICE Suffix scanned(Suffix mine) {
    return warp_scan(mine, [](Suffix a, Suffix b) { return extended(a, b); });
}

// Raises a row's count to the longest stall that the warp has found.
DEVICE void report(i64* count, i64 stall) {
    stall = warp_reduce(stall, [](i64 a, i64 b) { return max(a, b); });
    if (lane_in_warp() == 0 && stall) atomicMax(count, stall);
}

// A warp's values, from `begin` to `end` as distances from the end of their row. Each lane walks
// `run` of them, an odd number so that the lanes use different banks of shared memory.
// With cut-offs, the kept values are numbered afresh.
struct Tile {
    const Value* last;
    Value* staged;
    i64 row, begin, end, anchor;
    int run;
    double ceiling, sign;
    bool trimmed;

    DEVICE Tile(const Value* y, i64 size, i64 tiles, i64 run, const double* cutoffs,
                const i64* anchors, double sign)
        : row(warp_in_grid() / tiles), run((int)run), sign(sign), trimmed(cutoffs != nullptr) {
        __shared__ Value of_warp[THREADS / WARP][WARP * RUN];
        staged = of_warp[threadIdx.x / WARP];
        last = y + (row + 1) * size - 1;
        begin = (warp_in_grid() - row * tiles) * WARP * run;
        end = min(begin + WARP * run, size);
        anchor = anchors[row];
        ceiling = trimmed ? cutoffs[row] : LARGEST;
    }

    // Copies the values to shared memory by coalesced loads, all of them in flight at once.
    DEVICE void load() const {
        Value values[RUN];
        const int count = (int)(end - begin);
#pragma unroll
        for (int k = 0; k < RUN; k++) {
            const int i = k * WARP + lane_in_warp();
            values[k] = i < count ? (last - begin)[-i] : 0;
        }
#pragma unroll
        for (int k = 0; k < RUN; k++) staged[k * WARP + lane_in_warp()] = values[k];
        __syncwarp();
    }

    // Adds this lane's values from the anchor on to `s`, and calls visit(s, the suffix's length).
    template <class Visit>
    DEVICE Suffix walk(Suffix s, Visit visit) const {
        if (anchor >= end) return s;
        const double pivot = to_double(last[-anchor]);
        const int first = max(lane_in_warp() * run, (int)max(anchor - begin, 0LL));
        const int stop = min((lane_in_warp() + 1) * run, (int)(end - begin));
#pragma unroll 1
        for (int i = first; i < stop; i++) {
            const double value = to_double(staged[i]), t = s.length;
            const bool kept = is_kept(value, ceiling);
            if (kept) {
                double d = (value - pivot) * s.scale;
                if (!(fabs(d) < 1e50)) {
                    s = rescaled(s, scale_for(value - pivot));
                    d = value * s.scale - pivot * s.scale;
                }
                d *= sign;
                s = {t,       s.n + 1,         s.t + t,         fma(t, t, s.tt),
                     s.d + d, fma(t, d, s.td), fma(d, d, s.dd), s.scale};
            }
            if (kept || !trimmed) s.length += 1;
            visit(s, begin + i + 1);
        }
        return s;
    }

    DEVICE Suffix sum_of_lane() const {
        return walk(no_suffix(), [](Suffix, i64) {});
    }
};

// Lowers each row's count to the distance of its last finite value, and its anchor to that of its
// last kept one. Both start at the row's size. A row has `warps` warps, which take turns along it.
KERNEL find_anchors(const Value* y, i64 rows, i64 size, i64 warps, const double* cutoffs,
                    i64* anchors, i64* counts) {
    const i64 row = warp_in_grid() / warps;
    if (row >= rows) return;
    const Value* last = y + (row + 1) * size - 1;
    i64 distance = thread_in_grid() - row * warps * WARP;
    const auto seek = [&](double ceiling, i64* least) {
        // A lane that has passed what another warp found can stop: it will not be the least.
        while (distance < *(volatile i64*)least && !is_kept(to_double(last[-distance]), ceiling))
            distance += warps * WARP;
        const i64 nearest = warp_reduce(distance, [](i64 a, i64 b) { return min(a, b); });
        if (lane_in_warp() == 0) atomicMin(least, nearest);
    };
    seek(LARGEST, &counts[row]);
    seek(cutoffs ? cutoffs[row] : LARGEST, &anchors[row]);
}

KERNEL sum_tiles(const Value* y, i64 rows, i64 size, i64 tiles, i64 run, const double* cutoffs,
                 const i64* anchors, double sign, Suffix* sums) {
    if (warp_in_grid() >= rows * tiles) return;
    const Tile tile(y, size, tiles, run, cutoffs, anchors, sign);
    tile.load();
    const Suffix sum = scanned(tile.sum_of_lane());
    if (lane_in_warp() == WARP - 1) sums[warp_in_grid()] = sum;
}

// A warp to each group of WARP among a row's `items` sums, and a lane to each item.
struct Item {
    i64 row, group, index;

    DEVICE explicit Item(i64 items) {
        const i64 groups = divide_up(items, WARP);
        row = warp_in_grid() / groups, group = warp_in_grid() - row * groups;
        index = group * WARP + lane_in_warp();
    }
};

KERNEL sum_groups(const Suffix* sums, i64 rows, i64 items, Suffix* totals) {
    const Item item(items);
    if (item.row >= rows) return;
    const Suffix total =
        scanned(item.index < items ? sums[item.row * items + item.index] : no_suffix());
    if (lane_in_warp() == WARP - 1) totals[warp_in_grid()] = total;
}

// Extends the sum of each item, of `length` values, back to the end of its row, and tests that
// suffix. `totals` are the groups' sums after the same, or null if a row has one group.
KERNEL scan_groups(Suffix* sums, i64 rows, i64 items, const Suffix* totals, i64 length, i64 size,
                   double z2, i64* counts) {
    const Item item(items);
    if (item.row >= rows) return;
    const i64 at = item.row * items + item.index;
    Suffix suffix = scanned(item.index < items ? sums[at] : no_suffix());
    if (item.group) suffix = extended(totals[warp_in_grid() - 1], suffix);
    if (item.index < items) sums[at] = suffix;
    report(&counts[item.row], stalls(suffix, z2) ? min((item.index + 1) * length, size) : 0);
}

// `suffixes` end with each tile. It may be null if a row has one tile.
KERNEL test_tiles(const Value* y, i64 rows, i64 size, i64 tiles, i64 run, const double* cutoffs,
                  const i64* anchors, double sign, double z2, const Suffix* suffixes, i64* counts) {
    if (warp_in_grid() >= rows * tiles) return;
    const Tile tile(y, size, tiles, run, cutoffs, anchors, sign);
    // Other warps may be raising the count, so the lanes must agree on one reading of it.
    if (tile.end <= from_lane(*(volatile i64*)&counts[tile.row], 0)) return;
    Suffix s = no_suffix();
    if (tile.begin) {
        s = suffixes[warp_in_grid() - 1];
        const Suffix longer = suffixes[warp_in_grid()];
        if (s.scale == longer.scale && falls_throughout(s, longer, tile.trimmed, z2)) return;
    }
    tile.load();
    const int previous = (lane_in_warp() + WARP - 1) % WARP;
    const Suffix earlier = from_lane(scanned(tile.sum_of_lane()), previous);
    i64 stall = 0;
    tile.walk(lane_in_warp() ? extended(s, earlier) : s, [&](Suffix suffix, i64 length) {
        if (stalls(suffix, z2)) stall = length;
    });
    report(&counts[tile.row], stall);
}
