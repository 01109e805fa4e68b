// Exact products of [batch, rows, depth] and [batch, depth, columns] without tensor cores, accumulated in the
// operands' computed type. A convolution is such a product whose first operand gathers its windows.
//
// A block computes a tile of TILE_M x TILE_N, TILE_K deep at a time, while the next operands wait in registers. SLICES
// sets of threads share the depth, and a thread has OWN_M x OWN_N sums, in runs of up to 4. With CODE_BITS, the second
// operand is quantised weights.
#ifdef CODE_BITS
#include "gemm_codes.cuh"
#endif

typedef Io::a_type T;
constexpr int RUN_M = lesser(OWN_M, 4), THREADS_M = TILE_M / OWN_M, THREADS_N = TILE_N / OWN_N;
constexpr int SLICES = THREADS / (THREADS_M * THREADS_N);

// One operand's part of a tile, on its way to `[TILE_K][SIDE]` in shared memory. It is read in packs of WIDTH, which
// run along the depth if DEEP and else along the side.
template <int SIDE, int WIDTH, bool DEEP> struct Stage {
    static constexpr int PACKS = SIDE * TILE_K / WIDTH, OWN = ceil_div(PACKS, THREADS), PITCH = SIDE + 4;
    static constexpr int ALONG = (DEEP ? TILE_K : SIDE) / WIDTH;
    Pack<T, WIDTH> packs[OWN];

    template <class Visit> DEVICE void each(Visit visit) {
        EACH(i, OWN) {
            const int pack = i * THREADS + threadIdx.x, along = u32(pack) % ALONG * WIDTH, other = u32(pack) / ALONG;
            if (PACKS % THREADS == 0 || pack < PACKS) visit(packs[i], DEEP ? other : along, DEEP ? along : other);
        }
    }

    template <class Read> DEVICE void fetch(Index first, Index extent, Index deep, Index depth, Read read) {
        each([&](Pack<T, WIDTH>& pack, int side, int k) {
            pack = {};
            if (first + side >= extent || deep + k >= depth) return;
            pack = DEEP ? read(first + side, deep + k) : read(deep + k, first + side);
        });
    }

    DEVICE void keep(T* tile, Index left) {
        each([&](Pack<T, WIDTH>& pack, int side, int k) {
            if constexpr (DEEP) {
                EACH(i, WIDTH) tile[(k + i) * PITCH + side] = k + i < left ? pack[i] : 0;
            } else {
                save<WIDTH>(tile + k * PITCH + side, pack);
            }
        });
    }
};

typedef Stage<TILE_M, A_WIDTH, A_DEEP> StageA;
typedef Stage<TILE_N, B_WIDTH, B_DEEP> StageB;

extern "C" __global__ void __launch_bounds__(THREADS, OWN_M * OWN_N > 16 ? 2 : 1) ENTRY(PARAMETERS) {
    constexpr int STAGED = TILE_K * (StageA::PITCH + StageB::PITCH);
    __shared__ __align__(16) T shared[greater(STAGED, SLICES > 1 ? SLICES * TILE_M * TILE_N : 0)];
    T *const tile_a = shared, *const tile_b = shared + TILE_K * StageA::PITCH;
    release_successor();
    Io io(ARGUMENTS);
    if (!io.wait()) return;
    const int slice = threadIdx.x / (THREADS_M * THREADS_N);
    const auto row_of = [](int m) {
        return (m / RUN_M * THREADS_M + threadIdx.x / THREADS_N % THREADS_M) * RUN_M + m % RUN_M;
    };
    const auto column_of = [](int n) { return (n / 4 * THREADS_N + threadIdx.x % THREADS_N) * 4; };

    ROLLED for (Index tile = blockIdx.x; tile < io.tiles; tile += gridDim.x) {
        const Index band = io.by_column_tiles.div(tile), batch = io.by_row_tiles.div(band);
        const Index top = io.by_row_tiles.mod(band) * TILE_M, left = io.by_column_tiles.mod(tile) * TILE_N;
        StageA a;
        StageB b;
        T sums[OWN_M][OWN_N] = {};
        ROLLED for (Index deep = 0; deep < io.depth + TILE_K; deep += TILE_K) {
            a.fetch(top, io.rows, deep, io.depth, [&](Index i, Index j) { return io.a(batch, i, j); });
#ifdef CODE_BITS
            const auto weights = [&](u32 column, u32 k) {
                return exact_weights<Io::columns, Io::apart>(io.weights, column, k);
            };
            b.fetch(left, io.columns, deep, io.depth, weights);
#else
            b.fetch(left, io.columns, deep, io.depth, [&](Index i, Index j) { return io.b(batch, i, j); });
#endif
            if (deep > 0) {
                EACH(i, TILE_K / SLICES) {
                    const int k = i * SLICES + slice;
                    Raw<T, RUN_M> x[OWN_M / RUN_M];
                    Raw<T, 4> y[OWN_N / 4];
                    EACH(m, OWN_M / RUN_M) x[m] = load<RUN_M>(tile_a + k * StageA::PITCH + row_of(m * RUN_M));
                    EACH(n, OWN_N / 4) y[n] = load<4>(tile_b + k * StageB::PITCH + column_of(n * 4));
                    EACH(m, OWN_M) EACH(n, OWN_N) sums[m][n] += x[m / RUN_M][m % RUN_M] * y[n / 4][n % 4];
                }
            }
            __syncthreads();
            if (deep >= io.depth) break;
            a.keep(tile_a, io.depth - deep);
            b.keep(tile_b, io.depth - deep);
            __syncthreads();
        }

        const auto store = [&](int m, int n, const T* four) {
            const Index row = top + m, column = left + n;
            if (row < io.rows && column < io.columns && io.exists(batch, row, 0)) io.store(batch, row, column, four);
        };
        if constexpr (SLICES == 1) {
            EACH(m, OWN_M) EACH(n, OWN_N / 4) store(row_of(m), column_of(n * 4), &sums[m][n * 4]);
        } else {
            EACH(m, OWN_M)
                EACH(n, OWN_N) shared[(slice * TILE_M + row_of(m)) * TILE_N + column_of(n) + n % 4] = sums[m][n];
            __syncthreads();
            ROLLED for (int at = threadIdx.x * 4; at < TILE_M * TILE_N; at += THREADS * 4) {
                T four[4] = {};
                EACH(s, SLICES) EACH(n, 4) four[n] += shared[s * TILE_M * TILE_N + at + n];
                store(at / TILE_N, at % TILE_N, four);
            }
        }
    }
}
