// Fits under correlated noise. The formulas are traced from _stats/correlation.py.

// `r` and `x` are running totals along each row, over its kept values. `fields` has nine rows.
KERNEL revise_fits(const double* r, const double* x, const double* spread, const double* jumps,
                   i64 rows, i64 size, const i64* counts, double* fields) {
    const i64 row = thread_in_grid();
    if (row >= rows) return;
    const i64 n = counts[row], blocks = (i64)block_count((double)n);
    double total_r = 0, total_x = 0, squares = 0, explained = 0;
    for (i64 block = 1, first = 0; block <= blocks && n >= blocks; block++) {
        const i64 end = (block * n + blocks - 1) / blocks, at = row * size + end - 1;
        squares += (r[at] - total_r) * (r[at] - total_r) / (double)(end - first);
        explained += (x[at] - total_x) * (x[at] - total_x) / (double)(end - first);
        total_r = r[at], total_x = x[at], first = end;
    }
    const Scatter scatter{squares - total_r * total_r / (double)n, explained / spread[row],
                          jumps[row]};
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
