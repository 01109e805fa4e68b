// All the steps of a recurrent layer whose weights fit on the chip.
//
// A cluster of BLOCKS blocks takes ROWS sequences in one direction, and each block a share of the hidden units. A
// thread keeps the weights of its first HELD chunks in registers, and the others in shared memory. Every block has the
// whole state, and the only exchange in a step is that of the new one.
#include "recurrence.cuh"
#if BLOCKS > 1
#include "hopper.cuh"
#define CLUSTERED __cluster_dims__(BLOCKS, 1, 1)
#else
#define CLUSTERED
#endif

struct alignas(4 * sizeof(Stored)) Four {
    Raw<Stored, 4> weights;
};
struct alignas(16) Shared {
    f32 states[2][ROWS][PITCH];
    Four cached[greater((CHUNKS - HELD) * GATES, 1)][THREADS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && PITCH >= BLOCKS * UNITS);

// Gives every block each unit's value for each row. Two buffers are enough: nobody can send a third value before all
// have sent the second, which they do once they have read the first.
struct Exchange {
    Shared& shared;
    u32 round = 0;
#if BLOCKS > 1
    Barrier* arrived;
#endif

    DEVICE Exchange(Shared& shared) : shared(shared) {
        ROLLED for (int at = threadIdx.x; at < 2 * ROWS * PITCH; at += THREADS) (&shared.states[0][0][0])[at] = 0.f;
#if BLOCKS > 1
        __shared__ Barrier barriers[2];
        arrived = barriers;
        if (threadIdx.x < 2) barriers[threadIdx.x].init(1);
        fence_barrier_init();
        __threadfence();
        arrive_in_cluster(), wait_for_cluster();
#endif
        __syncthreads();
    }

    // COPIES members of a team have the same value, and share the sending of it.
    DEVICE void send(int unit, f32 value) {
        const int member = threadIdx.x % TEAM;
        f32* const to = &shared.states[round % 2][member % ROWS][unit];
#if BLOCKS > 1
        if (threadIdx.x == 0) arrived[round % 2].arrive_expecting(BLOCKS * UNITS * ROWS * sizeof(f32));
        EACH(turn, ceil_div(BLOCKS, COPIES)) {
            const int rank = turn * COPIES + member / ROWS;
            if (rank >= BLOCKS) break;
            asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];"
                         ::"r"(in_block(rank, to)), "f"(value), "r"(in_block(rank, arrived + round % 2)) : "memory");
        }
#else
        if (member < ROWS) *to = value;
#endif
    }

    DEVICE const f32* receive() {
#if BLOCKS > 1
        arrived[round % 2].wait(round / 2 % 2);
#else
        __syncthreads();
#endif
        return shared.states[round++ % 2][0];
    }
};

struct Weights {
    Shared& shared;
    Pack<f32, 4> held[greater(HELD, 1)][GATES];

    DEVICE Four& cached(int chunk, int gate) const { return shared.cached[(chunk - HELD) * GATES + gate][threadIdx.x]; }

    DEVICE Weights(Shared& shared, const Member& own) : shared(shared) {
        EACH(chunk, HELD) EACH(gate, GATES) held[chunk][gate] = own.weights(chunk, gate);
        _Pragma("unroll 2") for (int chunk = HELD; chunk < CHUNKS; ++chunk) {
            EACH(gate, GATES) cached(chunk, gate) = {narrow<Stored, 4>(own.weights(chunk, gate))};
        }
    }

    template <int FIRST, int END> DEVICE void multiply(const f32* state, f32 (&products)[GATES]) const {
        Sums<FIRST, END> sums;
        const auto row = [&](int number) { return state + number * PITCH; };
        EACH(chunk, HELD) sums.add(chunk, row, [&](int gate) { return held[chunk][gate]; });
        _Pragma("unroll 4") for (int chunk = HELD; chunk < CHUNKS; ++chunk) {
            sums.add(chunk, row, [&](int gate) { return cached(chunk, gate).weights; });
        }
        sums.finish(products);
    }
};

DEVICE void run(const Member& own, Exchange& exchange) {
    const Io& io = own.io;
    const Weights weights(exchange.shared, own);
    const auto share = [&](f32 value) { exchange.send(own.place, own.place < HIDDEN ? value : 0.f); };
    State state = own.initial();
    Member::Inputs next;
    if (io.steps > 0) next = own.fetch(0);
    share(state.output);
    ROLLED for (i32 step = 0; step < io.steps; ++step) {
        f32 x[GATES], h[GATES];
        own.inputs(step, next, x);
        next = own.fetch(lesser<i32>(step + 1, io.steps - 1));
        weights.multiply<0, RESETS_FIRST ? 2 : GATES>(exchange.receive(), h);
        if constexpr (RESETS_FIRST) {
            share(own.reset(x, h, state));
            weights.multiply<GATES - 1, GATES>(exchange.receive(), h);
        }
        state = own.advanced(step, x, h, state);
        share(state.output);
        own.store(step, state);
    }
    exchange.receive();
    own.store_last(state);
}

extern "C" __global__ void __launch_bounds__(THREADS) CLUSTERED recurrence_resident(PARAMETERS) {
    extern __shared__ __align__(16) char memory[];
    release_successor();
    Io io(ARGUMENTS);
    Exchange exchange(*reinterpret_cast<Shared*>(memory));
    if (!io.wait()) return;
    ROLLED for (i32 item = blockIdx.x / BLOCKS; item < io.items; item += gridDim.x / BLOCKS) {
        run(Member(io, item, blockIdx.x % BLOCKS), exchange);
    }
#if BLOCKS > 1
    arrive_in_cluster(), wait_for_cluster();
#endif
}
