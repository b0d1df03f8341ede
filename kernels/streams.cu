// Pushes. Each stream has its own count in device memory, so a captured graph moves it on.
#include "lines.cuh"
#include "losses.cuh"

// With an `x` that is NaN, the position is the count.
KERNEL push_totals(Line* totals, i64* pushed, i64 rows, const void* first, i64 stride, i64 kind,
                   double number, double x) {
    const i64 row = thread_in_grid();
    if (row >= rows) return;
    const double y = Losses{first, stride, kind, number}[row], count = (double)pushed[row]++;
    if (is_finite(y)) totals[row] = merge(totals[row], point(is_finite(x) ? x : count, y));
}

KERNEL push_rings(double* rings, i64* pushed, i64 rows, i64 capacity, const void* first, i64 stride,
                  i64 kind, double number) {
    const i64 row = thread_in_grid();
    if (row < rows)
        rings[row * capacity + pushed[row]++ % capacity] = Losses{first, stride, kind, number}[row];
}

// Writes the last `size` values, at most a ring of them, of those that `pushed` already counts.
KERNEL extend_rings(double* rings, const i64* pushed, i64 rows, i64 capacity, const Value* y,
                    i64 size) {
    const i64 i = thread_in_grid(), row = i / size;
    if (row < rows)
        rings[row * capacity + (pushed[row] - size + i % size) % capacity] = to_double(y[i]);
}
