// Long rolling quantiles and trimmed rolling fits, by a wavelet matrix that is built as it is used.
//
// Each value gets its ordinal, the number of smaller values. From the top bit of the ordinals down,
// the sequence is split stably into zeros and ones. A window's candidates stay one range of it, and
// follow the side that holds the quantile. Zeros that are left behind lie below the quantile, and
// enter the fit.
#include "select.cuh"
#include "tree.cuh"

struct Query {
    i64 begin, end, nth, finite, below_begin, below_end;
};

KERNEL make_keys(const Value* y, i64 size, u64* keys) {
    const i64 i = thread_in_grid();
    if (i < size) keys[i] = key_of(to_double(y[i]));
}

// Only values that are not finite have the bit `top`. Item i's bit goes in bits[i + 1], so that a
// cumulative sum counts the ones before each item.
KERNEL make_ordinals(const u64* keys, const u64* sorted, i64 size, int top, i64* ordinals,
                     i64* order, i64* bits) {
    const i64 i = thread_in_grid();
    if (i >= size) return;
    ordinals[i] = keys[i] == NO_KEY ? 1LL << top : keys_below(sorted, size, keys[i]);
    order[i] = i;
    bits[i + 1] = ordinals[i] >> top;
}

KERNEL split(const i64* ones, i64 size, int bit, const i64* ordinals, const i64* order,
             i64* new_ordinals, i64* new_order, i64* bits) {
    const i64 i = thread_in_grid();
    if (i >= size) return;
    const i64 to = ordinals[i] >> bit & 1 ? size - ones[size] + ones[i] : i - ones[i];
    new_ordinals[to] = ordinals[i];
    new_order[to] = order[i];
    if (bit) bits[to + 1] = ordinals[i] >> (bit - 1) & 1;
}

// Keeps the finite values of each window, after the split on the top bit.
KERNEL start_queries(const i64* ones, i64 windows, i64 window, double quantile, Query* queries) {
    const i64 i = thread_in_grid();
    if (i >= windows) return;
    const i64 begin = i - ones[i], end = i + window - ones[i + window], finite = end - begin;
    queries[i] = {begin, end, quantile_index(finite, quantile), finite, 0, 0};
}

KERNEL descend(const i64* ones, i64 size, i64 windows, Query* queries) {
    const i64 i = thread_in_grid();
    if (i >= windows) return;
    const Query q = queries[i];
    const i64 begin = q.begin - ones[q.begin], end = q.end - ones[q.end], zeros = size - ones[size];
    if (q.nth < end - begin)
        queries[i] = {begin, end, q.nth, q.finite, 0, 0};
    else
        queries[i] = {zeros + ones[q.begin],
                      zeros + ones[q.end],
                      q.nth - (end - begin),
                      q.finite,
                      begin,
                      end};
}

KERNEL write_quantiles(const Value* y, const i64* order, const Query* queries, i64 windows,
                       double* out) {
    const i64 i = thread_in_grid();
    if (i < windows)
        out[i] = queries[i].finite ? to_double(y[order[queries[i].begin]]) : NOT_A_NUMBER;
}

KERNEL add_below(const Value* y, const double* x, const i64* order, Line* nodes,
                 const Query* queries, i64 windows, Line* lines) {
    const i64 i = thread_in_grid();
    if (i >= windows || queries[i].below_begin == queries[i].below_end) return;
    const Tree tree{{y, x, 0}, order, nodes};
    lines[i] = merge(lines[i], tree.range(queries[i].below_begin, queries[i].below_end));
}

// What is left of each range is the quantile and its ties. Window i goes in column `first + i`.
KERNEL write_trimmed(const Value* y, const double* x, const i64* order, Line* nodes,
                     const Query* queries, i64 windows, const Line* lines, i64 window, i64 width,
                     i64 first, i64* counts, double* fields) {
    const i64 i = thread_in_grid();
    if (i >= windows) return;
    const Tree tree{{y, x, 0}, order, nodes};
    const Line line = merge(lines[i], tree.range(queries[i].begin, queries[i].end));
    write_trend(counts, fields, width, first + i, line, window - queries[i].finite,
                UNEVEN ? 0.0 : (double)i);
}
