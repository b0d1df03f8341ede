// Comes between a generated `Work` and update.cu, whose comments explain the arguments.

static_assert(sizeof(Work) <= PREPARED_BYTES, "the room that the host makes for each array");

// Computes each array's constants, and advances its counts, ahead of a launch of many blocks.
KERNEL prepare(const i64* table, const i64* arrays, int count, u32* tickets, Work* prepared,
               const __grid_constant__ Inputs inputs, double argument) {
    const i64 index = thread_in_grid();
    if (index >= count) return;
    const i64* row = table + arrays[2 * index] * Work::COLUMNS;
    Work work;
    work.prepare(row, inputs.addresses + index * Work::INPUTS, argument, tickets + index, 1);
    prepared[index] = work;
}
