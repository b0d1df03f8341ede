// The longest suffix that does not confidently fall. A row is cut into runs from its end, one for
// each thread. The runs are summed, the sums are scanned, and each thread then tests its suffixes.
#include "lines.cuh"

// Sums of t, which counts back from the last kept value, and of d = (y - that value) * scale.
// Every suffix holds that value, so neither an offset nor a gap at the end costs precision.
// The scale is a power of two that only shrinks, so that squares neither vanish nor overflow.
struct Suffix {
    double span, n, t, tt, d, td, dd, scale;
};

DEVICE Suffix no_suffix() { return {0, 0, 0, 0, 0, 0, 0, 0x1p1000}; }

DEVICE Suffix rescaled(Suffix s, double scale) {
    const double ratio = scale / s.scale;
    return {s.span, s.n, s.t, s.tt, s.d * ratio, s.td * ratio, s.dd * ratio * ratio, scale};
}

// `b` lies further from the end.
DEVICE Suffix extended(Suffix a, Suffix b) {
    if (a.scale > b.scale) a = rescaled(a, b.scale);
    if (b.scale > a.scale) b = rescaled(b, a.scale);
    const double by = a.span;
    return {a.span + b.span,
            a.n + b.n,
            a.t + (b.t + by * b.n),
            a.tt + (b.tt + by * (2 * b.t + by * b.n)),
            a.d + b.d,
            a.td + (b.td + by * b.d),
            a.dd + b.dd,
            a.scale};
}

// A fall is a positive covariance c of t and d, with c^2 (n - 2 + z^2) >= z^2 Stt Sdd.
DEVICE bool stalls(Suffix s, double z2) {
    const double c = s.n * s.td - s.t * s.d;
    const double spreads = (s.n * s.tt - s.t * s.t) * (s.n * s.dd - s.d * s.d);
    return s.n >= 3 && !(c > 0 && c * c * (s.n - 2 + z2) >= z2 * spreads);
}

// This thread's values, as distances from the end of its row. With cut-offs, ranks are closed.
struct Run {
    const Value* last;
    i64 row, begin, end;
    double ceiling;
    bool trimmed;

    DEVICE Run(const Value* y, Runs layout, const double* cutoffs) {
        row = min(thread_in_grid() / layout.runs, layout.rows - 1);
        begin = (thread_in_grid() - row * layout.runs) * layout.length;
        end = min(begin + layout.length, layout.size);
        last = y + (row + 1) * layout.size - 1;
        trimmed = cutoffs != nullptr;
        ceiling = trimmed ? cutoffs[row] : LARGEST;
    }

    DEVICE double operator[](i64 distance) const { return to_double(last[-distance]); }

    // Adds each value from the anchor on to `s`, and calls visit(s, the suffix's length).
    template <class Visit>
    DEVICE Suffix walk(Suffix s, i64 anchor, double sign, Visit visit) const {
        if (anchor >= end) return s;
        const double pivot = sign * (*this)[anchor];
        for (i64 distance = max(begin, anchor); distance < end; distance++) {
            const bool kept = is_kept((*this)[distance], ceiling);
            if (kept) {
                const double value = sign * (*this)[distance], t = s.span;
                double d = (value - pivot) * s.scale;
                if (!(fabs(d) < 1e50)) {
                    s = rescaled(s, ldexp(1.0, -ilogb(fmin(fabs(value - pivot), LARGEST))));
                    d = value * s.scale - pivot * s.scale;
                }
                s = {t,       s.n + 1,      s.t + t,      s.tt + t * t,
                     s.d + d, s.td + t * d, s.dd + d * d, s.scale};
            }
            if (kept || !trimmed) s.span += 1;
            visit(s, distance + 1);
        }
        return s;
    }
};

// Lowers each row's count to the distance of its last finite value, and its anchor to that of its
// last kept one. Both start at the row's size.
KERNEL find_anchors(const Value* y, Runs layout, const double* cutoffs, i64* anchors,
                    i64* counts) {
    const Run run(y, layout, cutoffs);
    i64 distance = run.begin;
    while (distance < run.end && !is_kept(run[distance], LARGEST)) distance++;
    if (distance < run.end) atomicMin(&counts[run.row], distance);
    while (distance < run.end && !is_kept(run[distance], run.ceiling)) distance++;
    if (distance < run.end) atomicMin(&anchors[run.row], distance);
}

KERNEL sum_runs(const Value* y, Runs layout, const double* cutoffs, const i64* anchors,
                double sign, Suffix* sums) {
    const Run run(y, layout, cutoffs);
    if (run.begin < run.end)
        sums[thread_in_grid()] = run.walk(no_suffix(), anchors[run.row], sign, [](Suffix, i64) {});
}

// A block to a row. Replaces each run's sums by those of the suffix before it, and tests that.
KERNEL scan_runs(Runs layout, double z2, Suffix* all_sums, i64* counts) {
    Suffix* sums = all_sums + blockIdx.x * layout.runs;
    const i64 share = (layout.runs + THREADS - 1) / THREADS;
    const i64 begin = threadIdx.x * share, end = min(begin + share, layout.runs);
    Suffix s = no_suffix();
    for (i64 run = begin; run < end; run++) s = extended(s, sums[run]);
    s = block_scan(s, no_suffix(), [](Suffix a, Suffix b) { return extended(a, b); });
    i64 best = 0;
    for (i64 run = begin; run < end; run++) {
        const Suffix longer = extended(s, sums[run]);
        sums[run] = s;
        s = longer;
        if (stalls(s, z2)) best = min((run + 1) * layout.length, layout.size);
    }
    if (best) atomicMax(&counts[blockIdx.x], best);
}

KERNEL test_runs(const Value* y, Runs layout, const double* cutoffs, const i64* anchors,
                 double sign, double z2, const Suffix* sums, i64* counts) {
    const Run run(y, layout, cutoffs);
    // Other threads may be raising the count, which only lets this one skip more.
    if (run.begin >= run.end || run.end <= *(volatile i64*)&counts[run.row]) return;
    i64 best = 0;
    run.walk(sums[thread_in_grid()], anchors[run.row], sign, [&](Suffix s, i64 length) {
        if (stalls(s, z2)) best = length;
    });
    if (best) atomicMax(&counts[run.row], best);
}
