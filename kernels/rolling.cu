// Untrimmed rolling fits. A thread takes one window's line from the tree, then slides sums of the
// residuals from it. Where sliding has cancelled too many digits, it goes back to the tree.
#include "tree.cuh"

class Slider {
    Line base;
    Sums sums;
    double all_xx, all_rr, all_r;  // of every term so far, whichever its sign

public:
    DEVICE explicit Slider(Line line)
        : base(line),
          sums{line.n, 0, line.spread, 0, 0, line.norm * line.norm},
          all_xx(sums.xx),
          all_rr(sums.rr),
          all_r(line.norm) {}

    // The weight is 1 for a value that enters and -1 for one that leaves.
    DEVICE void move(i64 at, double y, double weight) {
        if (!is_kept(y, LARGEST)) return;
        const double dx = (double)at - base.x0, x = dx - base.centre;
        const double r = residual(dx, y, base.y0, base.slope) - fma(base.correction, x, base.level);
        sums = {sums.n + weight,        fma(weight, x, sums.x),      fma(weight * x, x, sums.xx),
                fma(weight, r, sums.r), fma(weight * x, r, sums.xr), fma(weight * r, r, sums.rr)};
        all_xx = fma(x, x, all_xx);
        all_rr = fma(r, r, all_rr);
        all_r += fabs(r);
    }

    // Whether `line` has been set, with at most four digits lost and no underflow or overflow.
    DEVICE bool read(Line& line) const {
        const Line off = from_sums(0.0, 0.0, 0.0, sums);
        line = base;
        line.n = off.n, line.spread = off.spread, line.norm = off.norm;
        line.level += fma(base.correction, off.centre, off.level);
        line.correction += off.correction;
        line.centre += off.centre;
        const bool precise = 1e-100 < all_r && all_r < 1e100 && off.norm * off.norm > 1e-4 * all_rr;
        return off.n >= 3 && off.spread > 1e-4 * all_xx && (precise || all_r == 0);
    }
};

// LANES neighbouring threads take turns along a stretch of STRETCH windows, so that together they
// write whole sectors of memory.
KERNEL rolling_fits(const Value* y, Line* nodes, i64 rows, i64 size, i64 window, i64 stretches,
                    i64* counts, double* fields) {
    const i64 group = thread_in_grid() / LANES, row = group / stretches;
    if (row >= rows) return;
    const i64 first = row * size + window - 1 + group % stretches * STRETCH + threadIdx.x % LANES;
    const i64 end = min(first + STRETCH, (row + 1) * size);
    Slider slider(Line{});
#pragma unroll 1
    for (i64 last = first; last < end; last += LANES) {
        if (last > first) {
#pragma unroll
            for (int back = 0; back < LANES; back++) {
                slider.move(last - back, to_double(y[last - back]), 1.0);
                slider.move(last - back - window, to_double(y[last - back - window]), -1.0);
            }
        }
        Line line;
        if (last == first || !slider.read(line)) {
            line = Tree{y, nullptr, nodes}.range(last + 1 - window, last + 1);
            slider = Slider(line);
        }
        write_trend(counts, fields, rows * size, last, line, window - (i64)line.n,
                    (double)(last + 1 - window));
    }
}
