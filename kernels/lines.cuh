// Summaries of values. Line, merge, estimates and the other formulas are traced from Python.

constexpr double LARGEST = 1.7976931348623157e308;

DEVICE bool is_kept(double y, double ceiling) { return y <= ceiling && y >= -LARGEST; }

// The fit to the kept values, and how many values were finite, kept or not.
struct Summary {
    Line line;
    i64 finite;
};

DEVICE Summary join(Summary a, Summary b) { return {merge(a.line, b.line), a.finite + b.finite}; }

DEVICE Summary block_summary(Summary mine) {
    return block_reduce(mine, [](Summary a, Summary b) { return join(a, b); });
}

// Of y[begin] to y[end - 1], at the positions x(i). The whole block must call.
template <class Position>
DEVICE Summary summarise(const Value* y, i64 begin, i64 end, double ceiling, Position x) {
    Summary mine{};
#pragma unroll 1
    for (i64 i = begin + threadIdx.x; i < end; i += THREADS) {
        const double value = to_double(y[i]);
        mine.finite += is_kept(value, LARGEST);
        if (is_kept(value, ceiling)) mine.line = merge(mine.line, point(x(i), value));
    }
    return block_summary(mine);
}

// The number of the step whose value is in a slot of a ring buffer, after `count` steps.
DEVICE double step_in(i64 slot, i64 capacity, i64 count) {
    const i64 head = count % capacity;
    return (double)(count - head + slot - (slot < head ? 0 : capacity));
}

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
