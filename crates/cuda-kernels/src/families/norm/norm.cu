// Normalises or sums each row of [rows, length], in the operand's computed type.
//
// TEAM threads, STRIDE apart, share a row. Each keeps HELD packs of WIDTH elements in registers; with LONGER, the rest
// of the row is evaluated again in each pass.
//
// Where the rows pass the card in several turns, they are STREAMED: the next one is loaded while one is worked on.
#include "team.cuh"

typedef Io::input_type T;
typedef Pack<T, WIDTH> Values;
constexpr int TEAMS = THREADS / TEAM, STEP = TEAM * WIDTH;

DEVICE T power(T x) {
    if constexpr (FAST_MATHS && same<T, f32>) return fast_exp(x);
    else return exp(x);
}

struct Row {
    const Io& io;
    Index row;
    Position first, end;
    Values held[HELD];

    DEVICE bool holds(int pack) const { return first + pack * STEP < end; }

    // The team's `merge` of `term(x)` over the row.
    template <class Term, class Merge> DEVICE T reduce(T total, Term term, Merge merge) const {
        const auto take = [&](const Values& x, Position at) {
            EACH(i, WIDTH) if (WHOLE_PACKS || at + i < end) total = merge(total, term(x[i]));
        };
        EACH(h, HELD) if (holds(h)) take(held[h], first + h * STEP);
#if LONGER
        _Pragma("unroll 2") for (Position at = first + HELD * STEP; at < end; at += STEP) take(io.input(row, at), at);
#endif
        return team_reduce<TEAM, STRIDE>(total, merge);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS) normalise(PARAMETERS) {
    release_successor();
    Io io(ARGUMENTS);
    const int team = STRIDE > 1 ? threadIdx.x % TEAMS : threadIdx.x / TEAM;
    const Position first = (STRIDE > 1 ? threadIdx.x / TEAMS : threadIdx.x % TEAM) * WIDTH;
    Io::store_Weights weights[HELD];
    const auto fetch_weights = [&](Index row) {
        EACH(h, HELD) {
            if (row < io.rows && first + h * STEP < io.length) weights[h] = io.store_weights(row, first + h * STEP);
        }
    };
    Io::input_Loads loads[HELD];
    const auto fetch_input = [&](Index row) {
        EACH(h, HELD)
            if (row < io.rows && first + h * STEP < io.length) loads[h] = io.input_loads(row, first + h * STEP);
    };
    if (EARLY) fetch_weights(blockIdx.x * TEAMS + team);
    if (!io.wait()) return;
    if (STREAMED) fetch_input(blockIdx.x * TEAMS + team);

    ROLLED for (Index base = blockIdx.x * TEAMS; base < io.rows; base += gridDim.x * TEAMS) {
        const Index row = base + team, next = row + gridDim.x * TEAMS;
        Row own = {io, row, first, row < io.rows ? Position(io.length) : 0};
        if (!STREAMED) fetch_input(row);
        EACH(h, HELD) {
            const Position at = first + h * STEP;
            if (own.holds(h)) own.held[h] = io.input_with(row, at, 0, io.input_weights(row, at), loads[h]);
        }
        Io::store_Loads others[HELD];
        if (STREAMED) {
            EACH(h, HELD) if (own.holds(h)) others[h] = io.store_loads(row, first + h * STEP);
            fetch_input(next);
        }

#ifdef EPSILON
        const T share = T(1) / T(io.length);
        const T centre = CENTRED ? own.reduce(0, [](T x) { return x; }, Add()) * share : 0;
        const T variance = own.reduce(0, [=](T x) { return (x - centre) * (x - centre); }, Add()) * share;
        const T scale = rsqrt(variance + EPSILON);
        const auto result = [=](T x) { return (x - centre) * scale; };
#elif !defined(LOGARITHM)
        const T total = own.reduce(0, [](T x) { return x; }, Add());
        const auto result = [=](T) { return total; };
#else
        const T least = -__uint_as_float(0x7f800000u);
        const T largest = own.reduce(least, [](T x) { return x; }, [](T a, T b) { return fmax(a, b); });
        const T total =
            own.reduce(0, [=](T x) { return LOGARITHM && x == largest ? T(0) : power(x - largest); }, Add());
        const T peaks = LOGARITHM ? own.reduce(0, [=](T x) { return T(x == largest); }, Add()) : T(0);
        const T factor = LOGARITHM ? log1p(total + (peaks - 1)) : T(1) / total;
        const auto result = [=](T x) { return LOGARITHM ? x - largest - factor : power(x - largest) * factor; };
#endif
        const auto results = [=](Values x) {
            EACH(i, WIDTH) x[i] = result(x[i]);
            return x;
        };
        EACH(h, HELD) {
            const Position at = first + h * STEP;
            if (!own.holds(h)) break;
            io.store_with(row, at, results(own.held[h]), EARLY ? weights[h] : io.store_weights(row, at),
                          STREAMED ? others[h] : io.store_loads(row, at));
        }
#if LONGER
        ROLLED for (Position at = first + HELD * STEP; at < own.end; at += STEP) {
            io.store(row, at, results(io.input(row, at)));
        }
#endif
        if (EARLY && !SAME_WEIGHTS) fetch_weights(next);
    }
}
