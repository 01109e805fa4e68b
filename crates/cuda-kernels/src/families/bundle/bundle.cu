// Small steps that do not depend on each other, side by side. EACH_MEMBER lists them, and each takes its own blocks.
#include "team.cuh"

#define MAP(n, width)                                                                        \
    if (const i32 at = (block * THREADS + threadIdx.x) * width; block < io.blocks##n) {      \
        if (at < io.count##n) io.store##n(at);                                               \
        continue;                                                                            \
    }                                                                                        \
    block -= io.blocks##n;

// As in exchange.cu.
#define EXCHANGE(n)                                                                                       \
    if (const i32 at = block * THREADS + threadIdx.x; block < io.blocks##n) {                             \
        if (at >= io.count##n) continue;                                                                  \
        const i64 offset = io.offset##n(at);                                                              \
        const Io::update##n##_type update = io.update##n(at);                                             \
        Io::update##n##_type old = 0;                                                                     \
        if (offset >= 0) old = get(io.target##n + offset), put(io.target##n + offset, update);            \
        io.store##n(at, old);                                                                             \
        continue;                                                                                         \
    }                                                                                                     \
    block -= io.blocks##n;

// A lane has every 32nd of a row's LENGTH elements.
template <int LENGTH, class Visit> DEVICE void each_column(Visit visit) {
    EACH(i, ceil_div(LENGTH, 32)) {
        if (const i32 column = 32 * i + threadIdx.x % 32; LENGTH % 32 == 0 || column < LENGTH) visit(i, column);
    }
}

template <int LENGTH, bool CENTRED> DEVICE void normalise(f32 (&x)[ceil_div(LENGTH, 32)], f32 epsilon) {
    f32 sum = 0.f, squares = 0.f;
    each_column<LENGTH>([&](int i, i32) { sum += x[i]; });
    const f32 centre = CENTRED ? team_reduce<32>(sum, Add()) * (1.f / LENGTH) : 0.f;
    each_column<LENGTH>([&](int i, i32) { x[i] -= centre, squares += x[i] * x[i]; });
    const f32 scale = rsqrtf(team_reduce<32>(squares, Add()) * (1.f / LENGTH) + epsilon);
    EACH(i, ceil_div(LENGTH, 32)) x[i] *= scale;
}

// A warp takes a row, and then the `width` points of the sequel that read it.
#define NORM(n, length, centred, epsilon, width)                                                          \
    if (const i32 row = block * (THREADS / 32) + threadIdx.x / 32; block < io.blocks##n) {                \
        if (row >= io.count##n) continue;                                                                 \
        f32 x[ceil_div(length, 32)] = {};                                                                 \
        Io::store##n##_Weights weights[ceil_div(length, 32)];                                             \
        each_column<length>([&](int i, i32 at) { weights[i] = io.store##n##_weights(row, at); });         \
        each_column<length>([&](int i, i32 at) { x[i] = io.input##n(row, at); });                         \
        normalise<length, centred>(x, __uint_as_float(epsilon));                                          \
        each_column<length>([&](int i, i32 at) {                                                          \
            io.store##n##_with(row, at, x[i], weights[i], io.store##n##_loads(row, at));                  \
        });                                                                                               \
        __syncwarp();                                                                                     \
        Io::sequel##n##_Loads loads[ceil_div(width, 32)];                                                 \
        each_column<width>([&](int i, i32 at) { loads[i] = io.sequel##n##_loads(row, at); });             \
        each_column<width>([&](int i, i32 at) {                                                           \
            io.sequel##n##_with(row, at, 0, io.sequel##n##_weights(row, at), loads[i]);                   \
        });                                                                                               \
        continue;                                                                                         \
    }                                                                                                     \
    block -= io.blocks##n;

extern "C" __global__ void __launch_bounds__(THREADS) bundle(PARAMETERS) {
    release_successor();
    Io io(ARGUMENTS);
    if (!io.wait()) return;
    ROLLED for (i32 number = blockIdx.x; number < io.blocks; number += gridDim.x) {
        i32 block = number;
        EACH_MEMBER
    }
}
