// The summary of any range of a sequence, from a binary tree over it, in O(log range) merges.
#include "lines.cuh"

// The values of `series`, in the order of `order`.
struct Tree {
    Series series;
    const i64* order;
    Line* nodes;

    // Nodes lie in the order of their midpoints.
    DEVICE Line& node(i64 begin, i64 length) const {
        return nodes[(2 * begin + length) / LEAF - 1];
    }

    // Uses the nodes that lie inside the range and have at most `longest` values.
    DEVICE Line range(i64 begin, i64 end, i64 longest = 1LL << 62) const {
        Line line{};
#pragma unroll 1
        while (begin < end) {
            const i64 limits = begin | longest | 1LL << (63 - __clzll(end - begin));
            const i64 length = (limits & -limits) < LEAF ? 1 : limits & -limits;
            line = merge(line, length == 1 ? series.single(order[begin]) : node(begin, length));
            begin += length;
        }
        return line;
    }
};

// Builds the nodes of `length` values, after those of half as many.
KERNEL build_level(const Value* y, const double* x, const i64* order, i64 size, i64 length,
                   Line* nodes) {
    const Tree tree{{y, x, 0}, order, nodes};
    const i64 begin = thread_in_grid() * length;
    if (begin + length <= size)
        tree.node(begin, length) = tree.range(begin, begin + length, length / 2);
}
