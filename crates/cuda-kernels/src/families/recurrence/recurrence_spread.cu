// All the steps of a recurrent layer of any size. Each step is a phase that the whole card shares, and that reads the
// weights again from the L2 cache. The states lie in the scratch space.
#include "phases.cuh"
#include "recurrence.cuh"

constexpr int SHARES = PITCH / UNITS;

// Three planes of a row for each direction and sequence: the outputs of even and of odd steps, and an LSTM's memory or
// a GRU's outputs after their reset.
struct Planes {
    f32* floats;
    i32 batch;
    DEVICE f32* row(int plane, i32 direction, i32 number) const {
        return floats + (i64(plane * DIRECTIONS + direction) * batch + lesser(number, batch - 1)) * PITCH;
    }
    DEVICE f32& of(int plane, const Member& own) const { return row(plane, own.direction, own.row)[own.place]; }
    DEVICE void set(int plane, const Member& own, f32 value) const {
        if (threadIdx.x % TEAM < ROWS) of(plane, own) = own.place < HIDDEN ? value : 0.f;
    }
};

template <int FIRST, int END>
DEVICE void multiply(const Member& own, Planes planes, int plane, f32 (&products)[GATES]) {
    Sums<FIRST, END> sums;
    const auto row = [&](int number) { return planes.row(plane, own.direction, own.first_row + number); };
    _Pragma("unroll 4") for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        sums.add(chunk, row, [&](int gate) { return own.weights(chunk, gate); });
    }
    sums.finish(products);
}

// Calls `work` with each member of each share of each item.
template <class Work> DEVICE void phase(const Io& io, Phases& phases, Work work) {
    phases.run(phases.blocks, [&](u32 task) {
        ROLLED for (u32 piece = task; piece < io.items * SHARES; piece += phases.blocks) {
            work(Member(io, piece / SHARES, piece % SHARES));
        }
    });
}

extern "C" __global__ void __launch_bounds__(THREADS) recurrence_spread(PARAMETERS) {
    release_successor();
    Io io(ARGUMENTS);
    if (!io.wait()) return;
    const u32 blocks = lesser<u32>(gridDim.x, io.items * SHARES);
    if (blockIdx.x >= blocks) return;
    const Planes planes = {(f32*)scratch, i32(io.batch)};
    Phases phases(counters, blocks);
    const auto keep = [&](const Member& own, i32 steps_done, State state) {
        planes.set(steps_done % 2, own, state.output);
        if (GATES == 4) planes.set(2, own, state.memory);
        if (steps_done == io.steps) own.store_last(state);
    };
    phase(io, phases, [&](const Member& own) { keep(own, 0, own.initial()); });
    ROLLED for (i32 step = 0; step < io.steps; ++step) {
        f32 x[GATES], h[GATES];
        if constexpr (RESETS_FIRST) {
            phase(io, phases, [&](const Member& own) {
                own.inputs(step, own.fetch(step), x);
                multiply<1, 2>(own, planes, step % 2, h);
                planes.set(2, own, own.reset(x, h, {planes.of(step % 2, own)}));
            });
        }
        phase(io, phases, [&](const Member& own) {
            const Member::Inputs loads = own.fetch(step);
            const State old = {planes.of(step % 2, own), GATES == 4 ? planes.of(2, own) : 0.f};
            multiply<0, RESETS_FIRST ? 1 : GATES>(own, planes, step % 2, h);
            if constexpr (RESETS_FIRST) multiply<GATES - 1, GATES>(own, planes, 2, h);
            own.inputs(step, loads, x);
            const State state = own.advanced(step, x, h, old);
            own.store(step, state);
            keep(own, step + 1, state);
        });
    }
    phases.leave();
}
