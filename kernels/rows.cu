// Runs a plan on some rows of an array. `work` is generated from the plan.

// `order` sorts `indices`. The first of each run of equal indices gets the run's sum, added in the
// order given. Every other place, and any index outside the array, gets the row -1.
KERNEL sum_rows(const i64* indices, const i64* order, i64 count, i64 width, i64 height,
                const Real* values, i64* rows, Real* summed) {
    for (i64 n = thread_in_grid(); n < count * width; n += threads_in_grid()) {
        const i64 k = n / width, j = n % width, index = indices[order[k]];
        const bool first = (k == 0 || indices[order[k - 1]] != index) && (u64)index < (u64)height;
        if (j == 0) rows[k] = first ? index : -1;
        if (!first) continue;
        Real sum = values[order[k] * width + j];
        for (i64 later = k + 1; later < count && indices[order[later]] == index; later++) {
            sum += values[order[later] * width + j];
        }
        summed[n] = sum;
    }
}

// `row` is the array's row in the table of addresses. Each block leaves its sums in `partials`.
KERNEL update_rows(const i64* row, const Real* summed, const i64* rows, i64 count, i64 width,
                   double argument, double* partials) {
    double sums[2] = {0, 0};
    work(row, (i64)summed, rows, count, width, argument, sums);
    if (!partials) return;
    for (int k = 0; k < 2; k++) {
        const double sum = block_sum(sums[k]);
        if (threadIdx.x == 0) partials[2 * blockIdx.x + k] = sum;
    }
}
