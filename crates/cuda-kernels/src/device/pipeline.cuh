// How the wgmma kernels divide a block: the first warpgroups multiply, the warps after them load, and tiles pass from
// these to those through rings of buffers in shared memory.
#pragma once
#include "hopper.cuh"
#include "shared.cuh"

constexpr int WARPGROUP = 128;

// A position in a ring. The loaders and each multiplying warp keep their own.
template <int LENGTH> struct Cursor {
    u32 stage = 0, parity = 0;

    DEVICE void advance() {
        if (++stage == LENGTH) stage = 0, parity ^= 1;
    }
    DEVICE void skip(u32 count) {
        stage += count;
        parity ^= stage / LENGTH % 2, stage %= LENGTH;
    }
};

// The barriers of LENGTH buffers. With SHARERS above one, the blocks of a cluster of that many load into each other's
// buffers, so a buffer is free only once all of them have read theirs.
template <int LENGTH, int SHARERS = 1> struct Ring {
    Barrier full[LENGTH], empty[LENGTH];

    // All threads call it, and then `open_rings`. `arrivals` fill a buffer, and `warps` read it.
    DEVICE void init(u32 arrivals, u32 warps) {
        if (threadIdx.x < LENGTH) full[threadIdx.x].init(arrivals), empty[threadIdx.x].init(warps * SHARERS);
    }

    // Waits until the buffer is free, and gives the barrier that its loads arrive on.
    DEVICE Barrier& claim(Cursor<LENGTH> at) {
        empty[at.stage].wait(at.parity ^ 1);
        return full[at.stage];
    }

    DEVICE void await(Cursor<LENGTH> at) { full[at.stage].wait(at.parity); }

    // Each warp calls it once it has read the buffer.
    DEVICE void release(u32 stage) {
        if constexpr (SHARERS > 1) {
            if (threadIdx.x % 32 < SHARERS) empty[stage].arrive_in_block(threadIdx.x % 32);
        } else if (elect()) {
            empty[stage].arrive();
        }
    }

    // A loader's last step: the block must stay while others may still arrive on its barriers.
    DEVICE void close(Cursor<LENGTH> at) {
        if constexpr (SHARERS > 1) ROLLED for (int i = 0; i < LENGTH; ++i, at.advance()) claim(at);
    }
};

DEVICE void open_rings() {
    fence_barrier_init();
    __syncthreads();
}

// Lets COUNT warpgroups use the tensor cores one after another, so that the rest of each one's work hides behind the
// products of the others. Barrier 0 is the block's.
template <int COUNT> struct Turns {
    int group;

    DEVICE explicit Turns(int own) : group(own) {
        if (group == COUNT - 1) pass();
    }
    DEVICE void take() const {
        if constexpr (COUNT > 1) sync_at<2 * WARPGROUP>(1 + group);
    }
    DEVICE void pass() const {
        if constexpr (COUNT > 1) arrive_at<2 * WARPGROUP>(group == COUNT - 1 ? 1 : 2 + group);
    }
};

// Sums a product over its next `steps` stages, whose instructions `issue(stage, accumulate)` gives. BY_THREADS says
// that threads fill the stages: unlike TMA, cp.async writes outside wgmma's proxy. `meanwhile(pause)` is called
// PAUSES times while instructions run, at even distances from the end of the first step to that of LAST steps.
template <bool BY_THREADS, int PAUSES = 0, int LAST = 0, int LENGTH, int SHARERS, int COUNT, class Sums, class Issue,
          class Meanwhile = int>
DEVICE void multiply_stages(Ring<LENGTH, SHARERS>& ring, Cursor<LENGTH>& at, int steps, const Turns<COUNT>& turns,
                            Sums& sums, Issue issue, Meanwhile meanwhile = 0) {
    u32 previous = 0;
    const auto multiply = [&](int step) {
        ring.await(at);
        if (BY_THREADS) fence_async_proxy();
        wgmma_fence();
        issue(at.stage, step > 0);
        wgmma_commit();
        wgmma_wait<1>();  // This step stays in flight; the one before it is done with its stage.
        if (step > 0) ring.release(previous);
        previous = at.stage, at.advance();
    };
    turns.take();  // Also keeps a warpgroup from taking the barriers of another's tile for its own.
    if constexpr (PAUSES > 0) {
        const auto end_of = [](int pause) { return pause < 0 ? 0 : 1 + (LAST - 1) * pause / greater(PAUSES - 1, 1); };
        EACH(pause, PAUSES) {
            ROLLED for (int step = end_of(pause - 1); step < end_of(pause); ++step) multiply(step);
            meanwhile(pause);
        }
    }
    ROLLED for (int step = LAST; step < steps; ++step) multiply(step);
    turns.pass();
    wgmma_wait<0>();
    ring.release(previous);
    pin(sums);
}

// Runs `multiply` in the first MULTIPLIERS warpgroups and `load` in the other warps. Unless KEPT is zero, those are a
// whole warpgroup, which keeps that many registers a thread and lends the others to the consumers.
template <int MULTIPLIERS, int KEPT, class Load, class Multiply>
DEVICE void specialise(int warp, Load load, Multiply multiply) {
    constexpr int AT_LAUNCH = 512 / (MULTIPLIERS + 1) / 8 * 8;
    constexpr int BORROWED = (AT_LAUNCH * (MULTIPLIERS + 1) - KEPT) / MULTIPLIERS / 8 * 8;
    if (warp >= 4 * MULTIPLIERS) {
        if constexpr (KEPT > 0) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(KEPT));
        load();
    } else {
        if constexpr (KEPT > 0) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(BORROWED));
        multiply();
    }
}
