// Fits to whole rows. A warp summarises each part of a row, and threads then join the parts.
#include "summarise.cuh"

// The rows of x are `x_step` apart. With `pushed`, the rows are ring buffers that have taken that
// many values. `cutoffs` may be null.
KERNEL summarise_parts(const Value* y, const double* x, i64 x_step, i64 rows, i64 size, i64 parts,
                       const double* cutoffs, const i64* pushed, Summary* summaries) {
    const i64 row = warp_in_grid() / parts;
    if (row >= rows) return;
    const Series series{y + row * size, x + row * x_step, 0};
    const Summary summary =
        summarise_part(series, size, pushed ? pushed[row] : size, warp_in_grid() - row * parts,
                       cutoffs ? cutoffs[row] : LARGEST);
    if (lane_in_warp() == 0) summaries[warp_in_grid()] = summary;
}

DEVICE Summary joined(const Summary* summaries, i64 count) {
    Summary all = summaries[0];
#pragma unroll 1
    for (i64 i = 1; i < count; i++) all = join(all, summaries[i]);
    return all;
}

// Joins the parts of each row, GROUP at a time.
KERNEL join_parts(const Summary* summaries, i64 rows, i64 parts, Summary* fewer) {
    const i64 groups = divide_up(parts, GROUP), row = thread_in_grid() / groups;
    if (row >= rows) return;
    const i64 first = (thread_in_grid() - row * groups) * GROUP;
    const i64 count = min(parts - first, (i64)GROUP);
    fewer[thread_in_grid()] = joined(summaries + row * parts + first, count);
}

KERNEL write_fits(const Summary* summaries, i64 rows, i64 parts, i64 size, const i64* pushed,
                  i64* counts, double* fields) {
    const i64 row = thread_in_grid();
    if (row >= rows) return;
    const Summary all = joined(summaries + row * parts, parts);
    const i64 count = pushed ? pushed[row] : size, held = min(count, size);
    const double origin = UNEVEN ? 0.0 : (double)(count - held);
    write_trend(counts, fields, rows, row, all.line, held - all.finite, origin);
}

// Continues each stream's total with its row.
KERNEL append_fits(const Summary* summaries, i64 rows, i64 parts, i64 size, Line* totals,
                   i64* pushed) {
    const i64 row = thread_in_grid();
    if (row >= rows) return;
    const Line later = joined(summaries + row * parts, parts).line;
    totals[row] = merge(totals[row], shifted(later, UNEVEN ? 0.0 : (double)pushed[row]));
    pushed[row] += size;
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
