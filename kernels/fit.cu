// Fits to whole rows. A block summarises one part of a row, and another joins the row's parts.
#include "lines.cuh"

// Positions are x, whose rows are `x_step` apart; or, if the rows are ring buffers, follow from
// their counts in `pushed`; or else are 0, 1, 2 and so on. `cutoffs` may be null.
KERNEL summarise_parts(const Value* y, i64 size, i64 parts, const double* cutoffs, const double* x,
                       i64 x_step, const i64* pushed, Summary* summaries) {
    const i64 row = blockIdx.x / parts, part = blockIdx.x % parts;
    const i64 length = (size + parts - 1) / parts, count = pushed ? pushed[row] : size;
    const Summary summary =
        summarise(y + row * size, part * length, min(min(size, count), (part + 1) * length),
                  cutoffs ? cutoffs[row] : LARGEST,
                  [=](i64 i) { return x ? x[row * x_step + i] : step_in(i, size, count); });
    if (threadIdx.x == 0) summaries[blockIdx.x] = summary;
}

DEVICE Summary of_row(const Summary* summaries, i64 parts) {
    if (parts == 1) return summaries[blockIdx.x];
    Summary mine{};
#pragma unroll 1
    for (i64 part = threadIdx.x; part < parts; part += THREADS)
        mine = join(mine, summaries[blockIdx.x * parts + part]);
    return block_summary(mine);
}

KERNEL write_fits(const Summary* summaries, i64 size, i64 parts, const i64* pushed, i64* counts,
                  double* fields) {
    const Summary all = of_row(summaries, parts);
    const i64 count = pushed ? pushed[blockIdx.x] : size, held = min(count, size);
    if (threadIdx.x == 0)
        write_trend(counts, fields, gridDim.x, blockIdx.x, all.line, held - all.finite,
                    (double)(count - held));
}

// Continues each stream's total with its row.
KERNEL append_fits(const Summary* summaries, i64 size, i64 parts, Line* totals, i64* pushed) {
    const Line later = of_row(summaries, parts).line;
    if (threadIdx.x) return;
    totals[blockIdx.x] = merge(totals[blockIdx.x], shifted(later, (double)pushed[blockIdx.x]));
    pushed[blockIdx.x] += size;
}

KERNEL write_totals(const Line* totals, const i64* pushed, i64 rows, i64* counts, double* fields) {
    const i64 row = thread_in_grid();
    if (row < rows)
        write_trend(counts, fields, rows, row, totals[row], pushed[row] - (i64)totals[row].n, 0.0);
}

KERNEL probability_negative(const double* slope, const double* error, i64 size, double* out) {
    const i64 i = thread_in_grid();
    if (i < size) out[i] = probabilities(slope[i], error[i])[0];
}
