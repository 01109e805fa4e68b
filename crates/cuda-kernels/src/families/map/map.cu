// Elementwise work. A thread takes WIDTH consecutive points of the axis that the stores run along.

#if SHARES
// Much of the work is the same along the last axis, as a resampling's is for all channels. A thread takes BATCH packs
// of one row, and the compiler does that work once for them.
extern "C" __global__ void __launch_bounds__(THREADS) map(PARAMETERS) {
    release_successor();
    Io io(ARGUMENTS);
    if (!io.wait()) return;
    constexpr int LANES = Io::columns / (BATCH * WIDTH);
    ROLLED for (Index item = blockIdx.x * THREADS + threadIdx.x; item < io.items; item += gridDim.x * THREADS) {
        const StaticDivider<Index, LANES> by_lanes;
        EACH(i, BATCH) io.store(by_lanes.div(item), (by_lanes.mod(item) + i * LANES) * WIDTH);
    }
}
#elif ACROSS == 0
// All axes are one index. A thread has BATCH packs in flight.
extern "C" __global__ void __launch_bounds__(THREADS) map(PARAMETERS) {
    release_successor();
    Io io(ARGUMENTS);
    const Index first = (blockIdx.x * THREADS + threadIdx.x) * WIDTH, step = gridDim.x * THREADS * WIDTH;
    Io::store_Weights weights[BATCH];
    const auto fetch_weights = [&](Index at) {
        EACH(i, BATCH) if (at + i * step < io.total) weights[i] = io.store_weights(at + i * step);
    };
    fetch_weights(first);
    if (!io.wait()) return;
    ROLLED for (Index at = first; at < io.total; fetch_weights(at += BATCH * step)) {
        Io::store_Loads loads[BATCH];
        EACH(i, BATCH) if (at + i * step < io.total) loads[i] = io.store_loads(at + i * step);
        EACH(i, BATCH) if (at + i * step < io.total) io.store_with(at + i * step, 0, weights[i], loads[i]);
    }
}
#else
// The loads run along rows and the stores along columns. A warp covers ACROSS rows and a few packs of columns, so
// that both touch whole sectors; a thread takes BATCH such rows, so that the loads take whole lines.
extern "C" __global__ void __launch_bounds__(THREADS) map(PARAMETERS) {
    release_successor();
    Io io(ARGUMENTS);
    if (!io.wait()) return;
    ROLLED for (Index tile = blockIdx.x; tile < io.tiles; tile += gridDim.x) {
        const Index band = io.by_column_tiles.div(tile), outer = io.by_row_tiles.div(band);
        const Index row = io.by_row_tiles.mod(band) * (ACROSS * BATCH) + threadIdx.x % ACROSS;
        const Index column = (io.by_column_tiles.mod(tile) * (THREADS / ACROSS) + threadIdx.x / ACROSS) * WIDTH;
        if (column >= io.columns) continue;
        Io::store_Loads loads[BATCH];
        EACH(i, BATCH) if (row + i * ACROSS < io.rows) loads[i] = io.store_loads(outer, row + i * ACROSS, column);
        EACH(i, BATCH) {
            const Index at = row + i * ACROSS;
            if (at < io.rows) io.store_with(outer, at, column, 0, io.store_weights(outer, at, column), loads[i]);
        }
    }
}
#endif
