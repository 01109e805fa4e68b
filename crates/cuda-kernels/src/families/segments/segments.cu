// Combines runs of neighbouring rows. A team of LANES threads spans a slice of the columns, WIDTH to a thread, and WAYS
// teams share a run. A run far longer than the others is shared by all the teams of its block. Each team takes its rows
// in order, and the teams' results meet in a fixed tree.

typedef Pack<Io::input_type, WIDTH> Row;
constexpr int TEAMS = THREADS / LANES, RUNS = TEAMS / WAYS;
// The rows that a team has in flight, and the most that it takes without the help of the others.
constexpr int BATCH = sizeof(Row) > 32 ? 4 : 8, LONG = 16 * BATCH;
// Whether the early loads are only the indices of rows. They are then made a batch ahead.
constexpr bool GATHERS = sizeof(Io::input_Loads) <= 8;

DEVICE void take_in(Row& total, const Row& more) { EACH(j, WIDTH) total[j] = COMBINE(total[j], more[j]); }

// All threads of the block call this. The result is that of the first of the SHARERS teams.
template <int SHARERS> DEVICE Row combined(const Io& io, i32 first, i32 end, i32 column, Row* parts) {
    const int way = threadIdx.x / LANES % SHARERS;
    Row total;
    EACH(j, WIDTH) total[j] = IDENTITY;
    u32 at = first + way;
    const auto row = [&](int k) { return i32(lesser<u32>(at + k * SHARERS, end - 1)); };
    const auto has_more = [&] { return at < end && column < io.columns; };
    Io::input_Loads early[BATCH];
    if (GATHERS && has_more()) EACH(k, BATCH) early[k] = io.input_loads(row(k), column);
    ROLLED for (; has_more(); at += BATCH * SHARERS) {
        Row rows[BATCH];
        if (!GATHERS) EACH(k, BATCH) early[k] = io.input_loads(row(k), column);
        EACH(k, BATCH) rows[k] = io.input_with(row(k), column, 0, io.input_weights(row(k), column), early[k]);
        if (GATHERS) EACH(k, BATCH) early[k] = io.input_loads(row(BATCH + k), column);
        EACH(k, BATCH) if (at + k * SHARERS < end) take_in(total, rows[k]);
    }
    UNROLL for (int distance = SHARERS / 2; distance > 0; distance /= 2) {
        __syncthreads();
        parts[threadIdx.x] = total;
        __syncthreads();
        if (way < distance) take_in(total, parts[threadIdx.x + distance * LANES]);
    }
    return total;
}

extern "C" __global__ void __launch_bounds__(THREADS) segments(PARAMETERS) {
    __shared__ Row parts[THREADS];
    const int team = threadIdx.x / LANES;
    release_successor();
    Io io(ARGUMENTS);
    if (!io.wait()) return;
    ROLLED for (Index item = blockIdx.x; item < io.items; item += gridDim.x) {
        const i32 leader = io.by_slices.div(item) * RUNS, own = leader + team / WAYS;
        const i32 column = (io.by_slices.mod(item) * LANES + threadIdx.x % LANES) * WIDTH;
        const auto start = [&](i32 segment) { return i32(io.start(lesser<i32>(segment, io.segments))); };
        const i32 first = start(own), end = start(own + 1);
        const bool is_long = RUNS > 1 && end - first > LONG * WAYS;
        const Row total = combined<WAYS>(io, first, is_long ? first : end, column, parts);
        if (team % WAYS == 0 && own < io.segments && column < io.columns && !is_long) io.store(own, column, total);
        if (RUNS == 1 || !__syncthreads_or(is_long)) continue;
        ROLLED for (i32 segment = leader; segment < leader + RUNS; ++segment) {
            const i32 first = start(segment), end = start(segment + 1);
            if (end - first <= LONG * WAYS) continue;
            const Row total = combined<TEAMS>(io, first, end, column, parts);
            if (team == 0 && column < io.columns) io.store(segment, column, total);
        }
    }
}
