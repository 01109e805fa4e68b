// Quantises each row of [rows, length] by a scale that follows from its largest magnitude. With EPSILON, the rows are
// normalised first.
//
// TEAM threads share a row, and each keeps HELD packs of WIDTH elements in registers.
#include "team.cuh"

typedef Pack<f32, WIDTH> Values;
constexpr int TEAMS = THREADS / TEAM, STEP = TEAM * WIDTH;

// Calls `work` with the number and the position of each of the thread's packs.
template <class Work> DEVICE void each(Work work) {
    const int first = threadIdx.x % TEAM * WIDTH;
    EACH(h, HELD) if ((h + 1) * STEP <= Io::length || first + h * STEP < Io::length) work(h, first + h * STEP);
}

template <class Term, class Merge> DEVICE f32 reduce(const Values (&held)[HELD], Term term, Merge merge) {
    f32 total = 0;
    each([&](int h, int) { EACH(i, WIDTH) total = merge(total, term(held[h][i])); });
    return team_reduce<TEAM>(total, merge);
}

extern "C" __global__ void __launch_bounds__(THREADS) scale_rows(PARAMETERS) {
    release_successor();
    Io io(ARGUMENTS);
    if (!io.wait()) return;
    ROLLED for (Index row = blockIdx.x * TEAMS + threadIdx.x / TEAM; row < io.rows; row += gridDim.x * TEAMS) {
        Values held[HELD];
        Io::input_Loads loads[HELD];
        each([&](int h, int at) { loads[h] = io.input_loads(row, at); });
        each([&](int h, int at) { held[h] = io.input_with(row, at, 0, io.input_weights(row, at), loads[h]); });
#ifdef EPSILON
        const f32 share = 1.f / io.length;
        const f32 centre = CENTRED ? reduce(held, [](f32 x) { return x; }, Add()) * share : 0;
        const f32 squares = reduce(held, [=](f32 x) { return (x - centre) * (x - centre); }, Add());
        const f32 factor = rsqrt(squares * share + EPSILON);
        each([&](int h, int at) {
            EACH(i, WIDTH) held[h][i] = (held[h][i] - centre) * factor;
            const Values normed = io.normed(row, at, held[h]);
            io.keep(row, at, held[h]);
            held[h] = normed;
        });
#endif
        const f32 largest = reduce(held, [](f32 x) { return fabsf(x); }, [](f32 a, f32 b) { return op_max(a, b); });
        if (threadIdx.x % TEAM == 0) io.store_scale(row, largest);
        f32 both[2 * WIDTH];
        EACH(i, WIDTH) both[WIDTH + i] = io.scale(row, largest);
        each([&](int h, int at) {
            EACH(i, WIDTH) both[i] = held[h][i];
            io.store(row, at, both);
        });
    }
}
