// Consecutive steps that each work within rows, as one kernel. A block takes ROWS rows through all of them.
//
// Values stay in shared memory, in their own types. Weights go straight to registers, packed in the order in which
// lanes want them, and as early as there is room. Sums are f32. The macro STEPS holds the statements for one tile of
// rows.
#include "mma.cuh"
#include "resident.cuh"
#include "signal.cuh"

constexpr int WARPS = THREADS / 32;

struct Rows {
    i32 first, count;
};

// Rows on their way from global to shared memory. Nothing waits for them before `keep`.
template <class T, u32 WIDTH, u32 PITCH> struct Incoming {
    static constexpr int COUNT = (ROWS * WIDTH + THREADS - 1) / THREADS;
    T elements[COUNT] = {};

    DEVICE Incoming(const T* home, Rows rows) {
        home += i64(rows.first) * WIDTH + threadIdx.x;
        EACH(j, COUNT) if (threadIdx.x + j * THREADS < rows.count * WIDTH) elements[j] = home[j * THREADS];
    }

    DEVICE void keep(T* tile, Rows rows) const {
        EACH(j, COUNT) {
            const u32 i = threadIdx.x + j * THREADS;
            if (i < rows.count * WIDTH) tile[i / WIDTH * PITCH + i % WIDTH] = elements[j];
        }
    }
};

template <u32 WIDTH, class Visit> DEVICE void each_point(Rows rows, Visit visit) {
    ROLLED for (u32 i = threadIdx.x; i < rows.count * WIDTH; i += THREADS) visit(rows.first + i / WIDTH, i % WIDTH);
}

template <u32 WIDTH, u32 PITCH, class T> DEVICE void send_home(T* home, const T* tile, Rows rows) {
    each_point<WIDTH>(rows, [&](i32 row, i32 column) {
        home[i64(row) * WIDTH + column] = tile[(row - rows.first) * PITCH + column];
    });
}

// Volatile and coherent, so that it is issued where it stands: not below the wait, nor before the loop over tiles.
DEVICE void fetch(u32 (&words)[4], const uint4* at) {
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "l"(at));
}

// A product with constant weights, and `Epilogue`, the constants that its stores read for one column.
//
// Tiles of columns are dealt to the warps. Lanes 4 * i to 4 * i + 3 divide each 64 bytes of depth: for column i in f32,
// and for row i on tensor cores, where the weights are the left operand so that eight rows fill an instruction.
template <class T, int DEPTH, int COLUMNS, class Epilogue> struct Layer {
    static constexpr bool EXACT = same<T, f32>;
    static constexpr int HALVES = EXACT ? 1 : 2, LANE_DEPTH = 16 / sizeof(T);
    static constexpr int TILES = (COLUMNS + 8 * HALVES - 1) / (8 * HALVES), OWNED = (TILES + WARPS - 1) / WARPS;
    static constexpr int SLICES = (DEPTH + 4 * LANE_DEPTH - 1) / (4 * LANE_DEPTH);
    u32 weights[OWNED][SLICES][HALVES][4];
    Epilogue constants[OWNED][HALVES];

    static DEVICE int tile(int owned) { return threadIdx.x / 32 + owned * WARPS; }
    static DEVICE int column(int owned, int half) { return (tile(owned) * HALVES + half) * 8 + threadIdx.x % 32 / 4; }
    static DEVICE bool idle() { return TILES < WARPS && tile(0) >= TILES; }

    template <class Read> DEVICE Layer(const uint4* packed, Read read_constants) {
        if (idle()) return;
        EACH(t, OWNED) EACH(h, HALVES) constants[t][h] = read_constants(lesser(column(t, h), COLUMNS - 1));
        EACH(t, OWNED) {
            const uint4* own = packed + lesser(tile(t), TILES - 1) * (SLICES * HALVES * 32) + threadIdx.x % 32;
            EACH(s, SLICES) EACH(h, HALVES) fetch(weights[t][s][h], own + (s * HALVES + h) * 32);
        }
    }

    // This lane's part of a row. What follows the depth may be NaN, so it is cleared.
    static DEVICE Raw<T, LANE_DEPTH> slice(const T* row, int s) {
        const int start = (4 * s + threadIdx.x % 4) * LANE_DEPTH;
        Raw<T, LANE_DEPTH> x = load<LANE_DEPTH>(row + start);
        if ((s + 1) * 4 * LANE_DEPTH > DEPTH) {
            EACH(i, 4) {
                const int left = DEPTH - start - i * LANE_DEPTH / 4;
                x.words[i] &= left <= 0 ? 0u : !EXACT && left == 1 ? 0xffffu : ~0u;
            }
        }
        return x;
    }

    template <int PITCH, class Store> DEVICE void multiply(const T* input, Rows rows, Store store) const {
        if (idle()) return;
        const int lane = threadIdx.x % 32;
        if constexpr (EXACT) {
            ROLLED for (int row = 0; row < rows.count; ++row) {
                f32 sums[OWNED][4] = {};
                EACH(s, SLICES) {
                    const Raw<T, 4> x = slice(input + row * PITCH, s);
                    EACH(t, OWNED) EACH(i, 4) sums[t][i] = fmaf(x[i], __uint_as_float(weights[t][s][0][i]), sums[t][i]);
                }
                EACH(t, OWNED) {
                    f32 sum = (sums[t][0] + sums[t][1]) + (sums[t][2] + sums[t][3]);
                    EACH(step, 2) sum += __shfl_xor_sync(ALL_LANES, sum, 1 << step);
                    const int own = column(t, 0);
                    if (lane % 4 == 0 && own < COLUMNS) store(rows.first + row, own, sum, constants[t][0]);
                }
            }
        } else {
            f32 sums[OWNED][2][4] = {};  // Two chains of dependent instructions take half as long as one.
            const T* own = input + lesser(lane / 4, rows.count - 1) * PITCH;
            EACH(s, SLICES) {
                const Raw<T, 8> x = slice(own, s);
                EACH(t, OWNED) EACH(h, 2) mma<T>(sums[t][h], weights[t][s][h], x.words[2 * h], x.words[2 * h + 1]);
            }
            EACH(r, 2) {
                const int row = lane % 4 * 2 + r;
                if (row >= rows.count) break;
                EACH(t, OWNED) EACH(h, 2) {
                    const f32 sum = sums[t][0][2 * h + r] + sums[t][1][2 * h + r];
                    if (COLUMNS % (16 * WARPS) == 0 || column(t, h) < COLUMNS) {
                        store(rows.first + row, column(t, h), sum, constants[t][h]);
                    }
                }
            }
        }
    }
};

enum class Norm { Standard, Rms, Softmax, LogSoftmax };

// The sum of `term` over a row that a warp holds.
template <int WIDTH, int COUNT, class Term> DEVICE f32 total(const f32 (&x)[COUNT], Term term) {
    f32 sum = 0.f;
    EACH(j, COUNT) sum += threadIdx.x % 32 + 32 * j < WIDTH ? term(x[j]) : 0.f;
    EACH(step, 5) sum += __shfl_xor_sync(ALL_LANES, sum, 1 << step);
    return sum;
}

// A warp takes a row.
template <Norm KIND, int WIDTH, class Read, class Store>
DEVICE void normalise(Rows rows, f32 epsilon, Read read, Store store) {
    static_assert(ROWS <= WARPS);
    constexpr int COUNT = (WIDTH + 31) / 32;
    const int lane = threadIdx.x % 32, row = rows.first + threadIdx.x / 32;
    if (i32(threadIdx.x / 32) >= rows.count) return;
    f32 x[COUNT];
    EACH(j, COUNT) x[j] = read(row, lesser(lane + 32 * j, WIDTH - 1));
    if constexpr (KIND == Norm::Standard || KIND == Norm::Rms) {
        const f32 mean = KIND == Norm::Rms ? 0.f : total<WIDTH>(x, [](f32 v) { return v; }) / WIDTH;
        EACH(j, COUNT) x[j] -= mean;
        const f32 scale = 1.f / sqrtf(total<WIDTH>(x, [](f32 v) { return v * v; }) / WIDTH + epsilon);
        EACH(j, COUNT) x[j] *= scale;
    } else {
        f32 top = x[0];
        EACH(j, COUNT) top = fmaxf(top, x[j]);
        EACH(step, 5) top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 1 << step));
        EACH(j, COUNT) x[j] -= top;
        if constexpr (KIND == Norm::Softmax) {
            const f32 sum = total<WIDTH>(x, [](f32 v) { return expf(v); });
            EACH(j, COUNT) x[j] = expf(x[j]) / sum;
        } else {
            const f32 others = total<WIDTH>(x, [](f32 v) { return v == 0.f ? 0.f : expf(v); });
            const f32 peaks = total<WIDTH>(x, [](f32 v) { return f32(v == 0.f); });
            EACH(j, COUNT) x[j] -= log1pf(others + (peaks - 1.f));
        }
    }
    EACH(j, COUNT) if (lane + 32 * j < WIDTH) store(row, lane + 32 * j, x[j]);
}

// The functions that `Io` has for a step, as arguments for the above.
#define READ(name) [&](i32 row, i32 column) -> f32 { return io.name(row, column); }
#define STORE(name) [&](i32 row, i32 column, f32 result = 0.f) { io.name(row, column, result); }
#define CONSTANTS(name) [&](i32 column) { return io.name##_weights(0, column); }
#define STORE_WITH(name)                                                       \
    [&](i32 row, i32 column, f32 result, const Io::name##_Weights& weights) {  \
        io.name##_with(row, column, result, weights, io.name##_loads(row, column)); \
    }

#define EACH_TILE                                                                      \
    ROLLED for (i32 first = blockIdx.x * ROWS; first < io.rows; first += gridDim.x * ROWS) { \
        const Rows rows = {first, lesser<i32>(io.rows - first, ROWS)};                 \
        STEPS                                                                          \
    }

extern "C" __global__ void __launch_bounds__(THREADS, 1) chain(PARAMETERS) {
    extern __shared__ __align__(16) char memory[];
#ifdef STAYS_ON_CARD
    ROLLED for (Residence residence(mailbox); residence.next(); residence.complete()) {
        Io io(ARGUMENTS);
        EACH_TILE
    }
#else
    release_successor();
    Io io(ARGUMENTS);
    EACH_TILE
    await_predecessor();
    const u32 working = greater(lesser<u32>(ceil_div<i32>(io.rows, ROWS), gridDim.x), 1u);
    if (blockIdx.x < working) signal_completion(TABLE, counters, working);
#endif
}
