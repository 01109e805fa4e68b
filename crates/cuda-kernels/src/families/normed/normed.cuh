// The norm before a product of gemm_stream.cu. Each block computes all of A, as the tiles of tiles.cuh.
//
// A thread has the same HELD chunks of every row, and takes TOGETHER rows at a time. `io.normed` gives an element of A
// from the norm's result, and `io.keep` stores what later steps need.
#pragma once
#include "team.cuh"
#include "tiles.cuh"

struct Normaliser {
    static constexpr int TEAM = 32 * WORKERS, WIDTH = 16 / sizeof(Element), CHUNKS = DEPTH_BYTES / 16;
    static constexpr int LINES = STEPS * STEP_LINES, HELD = ceil_div(LINES * LINE, TEAM);
    static constexpr int TOGETHER = lesser(ROWS, HELD * WIDTH <= 8 ? 4 : HELD * WIDTH <= 16 ? 2 : 1);
    using Values = Pack<f32, WIDTH>;
    Io::normed_Weights weights[HELD];
    u32 parity = 0;

    static DEVICE u32 chunk(int h) { return h * TEAM + threadIdx.x; }
    static DEVICE bool holds(int h) { return chunk(h) < CHUNKS; }

    // Reads only weights, so it may come before the wait.
    DEVICE explicit Normaliser(const Io& io) {
        EACH(h, HELD) if (holds(h)) weights[h] = io.normed_weights(0, chunk(h) * WIDTH);
    }

    // Of each row, over `term` of its elements.
    template <class Term> DEVICE Pack<f32, TOGETHER> means(const Values (&x)[TOGETHER][HELD], Term term) {
        __shared__ f32 parts[2][TOGETHER][WORKERS];
        EACH(r, TOGETHER) {
            f32 sum = 0.f;
            EACH(h, HELD) if (holds(h)) EACH(i, WIDTH) sum += term(x[r][h][i]);
            sum = team_reduce<32>(sum, Add());
            if (threadIdx.x % 32 == 0) parts[parity][r][threadIdx.x / 32] = sum;
        }
        sync_at<TEAM>(2);
        Pack<f32, TOGETHER> all = {};
        EACH(r, TOGETHER) {
            EACH(warp, WORKERS) all[r] += parts[parity][r][warp];
            all[r] *= 1.f / (CHUNKS * WIDTH);
        }
        parity ^= 1;
        return all;
    }

    DEVICE void run(const Io& io, Chunk (&a)[LINES][ROWS * LINE], int first_row) {
        const int rows = min(int(io.rows) - first_row, ROWS);
        ROLLED for (int first = 0; first < rows; first += TOGETHER) {
            const auto row = [&](int r) { return first_row + min(first + r, rows - 1); };
            Values x[TOGETHER][HELD];
            EACH(r, TOGETHER) EACH(h, HELD) x[r][h] = io.input(row(r), holds(h) ? chunk(h) * WIDTH : 0);
            if constexpr (CENTRED) {
                const auto centres = means(x, [](f32 x) { return x; });
                EACH(r, TOGETHER) EACH(h, HELD) EACH(i, WIDTH) x[r][h][i] -= centres[r];
            }
            const auto variances = means(x, [](f32 x) { return x * x; });
            EACH(r, TOGETHER) EACH(h, HELD) {
                Raw<Element, WIDTH> own = {};
                if (holds(h)) {
                    const int at = chunk(h) * WIDTH;
                    EACH(i, WIDTH) x[r][h][i] *= rsqrtf(variances[r] + EPSILON);
                    own = narrow<Element, WIDTH>(
                        io.normed_with(row(r), at, x[r][h], weights[h], io.normed_loads(row(r), at)));
                    if (blockIdx.x == gridDim.x - 1 && first + r < rows) io.keep(row(r), at, x[r][h]);
                }
                if (chunk(h) < LINES * LINE)
                    write_words<16>(&a[chunk(h) / LINE][swizzled(first + r, chunk(h) % LINE)], own.words);
            }
        }
        sync_at<TEAM>(2);
    }
};
