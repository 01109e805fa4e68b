// Sorts each row of [rows, length, width], and stores its first `wanted` ranks. With POSITIONS the result is an
// element's position, and without, its key.
#include "sort.cuh"

struct Rows {
    typedef Io::key_type T;
    static constexpr bool REVERSED = DESCENDING;
    const Io& io;
    u32 rows, length, width;
    DEVICE T at(u32 row, u32 i, u32 column) const { return io.key(row, i, column); }
};

extern "C" __global__ void __launch_bounds__(THREADS, POSITIONS || RADIX_KEYS > 16 ? 2 : 3) sort(PARAMETERS) {
    release_successor();
    Io io(ARGUMENTS);
    if (!io.wait() || io.rows == 0 || io.wanted == 0) return;
    const Rows keys = {io, u32(io.rows), u32(io.length), u32(io.width)};
    const auto emit = [&](u32 row, u32 rank, u32 position, Rows::T key) {
        if (rank >= io.wanted) return;
        if (POSITIONS) io.store(row, rank, position);
        else io.store(row, rank, key);
    };
    const CountingSort<Rows> counting = {keys};
    if (!RADIX || counting.suits()) {
        ROLLED for (u32 task = blockIdx.x; task < counting.tasks(); task += gridDim.x) counting.run(task, emit);
        return;
    }
#if RADIX
    RadixSort<Rows, POSITIONS> radix(keys, {scratch});
    const u32 blocks = lesser(gridDim.x, 4 * radix.tiles);
    if (blockIdx.x >= blocks) return;
    Phases phases(counters, blocks);
    radix.run(phases, io.wanted, emit);
    phases.leave();
#endif
}
