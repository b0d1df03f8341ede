// Summaries of values. Line, merge, estimates and the other formulas are traced from Python.

constexpr double LARGEST = 1.7976931348623157e308;

// By its bits, as float64 comparisons are as scarce as float64 arithmetic.
DEVICE bool is_finite(double y) { return (u32)__double2hiint(y) << 1 < 0xffe00000u; }
DEVICE bool is_kept(double y, double ceiling) { return is_finite(y) && y <= ceiling; }

DEVICE Sums operator+(Sums a, Sums b) {
    return {a.n + b.n, a.x + b.x, a.xx + b.xx, a.r + b.r, a.xr + b.xr, a.rr + b.rr};
}

// Whether a sum of squares, and what is computed from it, is safe from underflow and overflow.
DEVICE bool is_moderate(double squares) { return 1e-200 < squares && squares < 1e200; }

// Values at the positions x if the program is UNEVEN, and else at `first`, `first + 1` and so on.
struct Series {
    const Value* y;
    const double* x;
    i64 first;

    DEVICE Series from(i64 i) const { return {y + i, UNEVEN ? x + i : x, first + i}; }
    DEVICE double value(i64 i) const { return to_double(y[i]); }
    DEVICE double position(i64 i) const { return UNEVEN ? x[i] : (double)(first + i); }

    DEVICE Line single(i64 i, double ceiling = LARGEST) const {
        return is_kept(value(i), ceiling) ? point(position(i), value(i)) : Line{};
    }
};

// The fit to the kept values, and how many values were finite, kept or not.
struct Summary {
    Line line;
    i64 finite;
};

DEVICE Summary join(Summary a, Summary b) { return {merge(a.line, b.line), a.finite + b.finite}; }

// Fills column `at` of the two tables, `width` wide, that a Trend is made from.
// Without `counts`, only the slope is wanted.
DEVICE void write_trend(i64* counts, double* fields, i64 width, i64 at, Line line, i64 nonfinite,
                        double origin) {
    if (!counts) {
        fields[at] = estimates(line, origin)[0];
        return;
    }
    const auto fit = estimates(line, origin);
    const auto tails = probabilities(fit[0], fit[3]);
    counts[at] = (i64)line.n;
    counts[width + at] = nonfinite;
#pragma unroll
    for (int field = 0; field < 4; field++) fields[field * width + at] = fit[field];
    fields[4 * width + at] = tails[0];
    fields[5 * width + at] = tails[1];
    const auto middle = centroid(line, origin);
    fields[6 * width + at] = middle[0];
    fields[7 * width + at] = middle[1];
}
