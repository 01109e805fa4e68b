// Reductions of [outputs, length], accumulated in the operand's computed type.
//
// TEAM threads, STRIDE apart, share OUT consecutive outputs, and each reads TAKEN consecutive elements at a time; one
// of OUT and TAKEN is 1. With SPLIT, blocks that would be idle take parts of the length, and the last to end merges
// them.
#include "team.cuh"

typedef Io::input_type T;

#ifdef COMBINE
typedef T State;
DEVICE State nothing() { return IDENTITY; }
DEVICE State state_of(T x, Position) { return x; }
DEVICE State merge(State a, State b) { return COMBINE(a, b); }
DEVICE T result_of(State state) { return state; }
#else
struct State { T value; Position at; };
DEVICE State nothing() { return {T(0), -1}; }
DEVICE State state_of(T x, Position at) { return {x, at}; }
DEVICE bool beats(T a, T b) { return b == b && (a != a || (ARG_MAX ? a > b : a < b)); }
DEVICE State merge(State a, State b) {
    const bool wins = beats(b.value, a.value) || (!beats(a.value, b.value) && (b.at > a.at) == ARG_LAST);
    return a.at < 0 || (b.at >= 0 && wins) ? b : a;
}
DEVICE i64 result_of(State state) { return greater<Position>(state.at, 0); }
#endif

typedef Pack<State, OUT> States;
constexpr int TEAMS = THREADS / TEAM, STEP = TEAM * TAKEN;

struct MergeAll {
    DEVICE States operator()(States a, const States& b) const {
        EACH(i, OUT) a[i] = merge(a[i], b[i]);
        return a;
    }
};

#if OUT > 1
#define POINT(at) at, output
#else
#define POINT(at) output, at
#endif

DEVICE void accumulate(const Io& io, States& states, Index output, Position from, Position end) {
    ROLLED for (Position first = from; first < end; first += BATCH * STEP) {
        Io::input_Loads loads[BATCH];
        EACH(b, BATCH) if (first + b * STEP < end) loads[b] = io.input_loads(POINT(first + b * STEP));
        EACH(b, BATCH) {
            const Position at = first + b * STEP;
            if (at >= end) break;
            const auto x = io.input_with(POINT(at), 0, io.input_weights(POINT(at)), loads[b]);
            EACH(o, OUT) EACH(i, TAKEN) if (at + i < end) states[o] = merge(states[o], state_of(x[o + i], at + i));
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) ENTRY(PARAMETERS) {
    release_successor();
    Io io(ARGUMENTS);
    if (!io.wait()) return;
    const int team = STRIDE > 1 ? threadIdx.x % TEAMS : threadIdx.x / TEAM;
    const int member = STRIDE > 1 ? threadIdx.x / TEAMS : threadIdx.x % TEAM;
    const Index tiles = ceil_div<Index>(io.outputs, TEAMS * OUT);
    u32 parts = 1;
#if SPLIT
    if (0 < tiles && tiles < gridDim.x && io.length >= SPLIT_BATCHES * BATCH * STEP) {
        parts = greater<Position>(lesser<Position>(gridDim.x / u32(tiles), io.length / (2 * BATCH * STEP)), 1);
    }
#endif
    const Position share = parts == 1 ? io.length : ceil_div(ceil_div<Position>(io.length, parts), STEP) * STEP;
    const u32 part = blockIdx.x % parts;
    ROLLED for (Index tile = blockIdx.x / parts; tile < tiles; tile += gridDim.x) {
        const Index output = ((BACKWARDS ? tiles - 1 - tile : tile) * TEAMS + team) * OUT;
        const Position end = lesser<Position>(io.length, (part + 1) * share);
        States states;
        EACH(o, OUT) states[o] = nothing();
        if (output < io.outputs) accumulate(io, states, output, part * share + member * TAKEN, end);
        states = team_reduce<TEAM, STRIDE>(states, MergeAll());
#if SPLIT
        if (parts > 1) {
            States* partials = (States*)scratch + tile * parts * TEAMS + team;
            if (member == 0) partials[part * TEAMS] = states;
            if (!arrives_last(counters + tile, parts)) return;
            EACH(o, OUT) states[o] = nothing();
            for (u32 other = member; other < parts; other += TEAM) states = MergeAll()(states, partials[other * TEAMS]);
            states = team_reduce<TEAM, STRIDE>(states, MergeAll());
        }
#endif
        Pack<decltype(result_of(states[0])), OUT> results;
        EACH(o, OUT) results[o] = result_of(states[o]);
        if (member == 0 && output < io.outputs) io.store(output, results);
    }
}
