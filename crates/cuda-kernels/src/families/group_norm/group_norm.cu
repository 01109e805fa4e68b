// Group and instance norm of channels-last [images, pixels, channels], in f32.
//
// A block takes a slab of SLAB channels, which is whole groups of GROUP, over one part of an image's pixels: the
// parts take ROWS pixels in turn. A thread has WIDTH channels of HELD pixels at a time. Measuring goes backwards, and
// applying forwards, so that each starts on what is still in the cache.
//
// The parts' moments meet in one of three ways:
//   - with MEASURES and APPLIES, through the shared memory of a cluster of `io.parts` blocks, or of one block;
//   - with MEASURES alone, they are written to the scratch space,
//   - and with APPLIES alone, read from it. The parts then follow the call's sizes.
#include "team.cuh"

typedef Pack<f32, WIDTH> Values;
// RUN neighbouring channels of a thread are always in one group.
constexpr int COLUMNS = SLAB / WIDTH, ROWS = THREADS / COLUMNS, GROUPS = SLAB / GROUP, RUNS = WIDTH / RUN;
constexpr bool FUSED = MEASURES && APPLIES;
// Where warps outnumber the groups, SHARES of them divide a group's rows, and each gives moments of its own.
constexpr int WARPS = THREADS / 32, SHARE_ROWS = ceil_div(ROWS, SHARES), MOST_SETS = MOST_PARTS * SHARES;

// `squares` is the sum of squared distances from the mean.
struct alignas(16) Moments { f32 count, mean, squares; };

// The moments of COUNT sets together, in every lane of a warp.
template <int COUNT, class Get> DEVICE Moments merged(Get get) {
    if constexpr (COUNT == 1) return get(0);
    Moments own[ceil_div(COUNT, 32)] = {};
    f32 total = 0, sum = 0, squares = 0;
    EACH(i, ceil_div(COUNT, 32)) {
        if (32 * i + threadIdx.x % 32 < COUNT) own[i] = get(32 * i + threadIdx.x % 32);
        total += own[i].count, sum += own[i].count * own[i].mean;
    }
    total = team_reduce<32>(total, Add());
    const f32 mean = team_reduce<32>(sum, Add()) / fmaxf(total, 1.f);
    UNROLL for (const Moments& one : own) squares += one.squares + one.count * (one.mean - mean) * (one.mean - mean);
    return {total, mean, team_reduce<32>(squares, Add())};
}

// Sums of distances from a thread's own first value, which lies too near the rest for them to cancel badly.
struct Sums {
    f32 count = 0, origin[RUNS] = {}, sum[RUNS] = {}, squares[RUNS] = {};

    DEVICE void add(const Values& x) {
        EACH(i, WIDTH) {
            if (i % RUN == 0 && count == 0) origin[i / RUN] = x[i];
            const f32 distance = x[i] - origin[i / RUN];
            sum[i / RUN] += distance, squares[i / RUN] += distance * distance;
        }
        count += RUN;
    }
};

#if CLUSTERED
#define CLUSTER __cluster_dims__(MOST_PARTS)
DEVICE void meet() { asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory"); }
DEVICE void send(Moments* local, u32 block, Moments x) {
    u32 remote;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(u32(__cvta_generic_to_shared(local))), "r"(block));
    asm volatile("st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %3};" ::"r"(remote), "f"(x.count), "f"(x.mean),
                 "f"(x.squares) : "memory");
}
#else
#define CLUSTER
DEVICE void meet() { __syncthreads(); }
DEVICE void send(Moments* local, u32, Moments x) { *local = x; }
#endif

extern "C" __global__ void CLUSTER __launch_bounds__(THREADS, RESIDENT) group_norm(PARAMETERS) {
    __shared__ float2 of_threads[ROWS][COLUMNS * RUNS | 1], of_groups[GROUPS];
    __shared__ f32 counts[ROWS];
    // Two sets, since a block may send its next moments while another still reads these.
    __shared__ Moments of_parts[2][GROUPS][FUSED ? MOST_SETS : 1];
    release_successor();
    Io io(ARGUMENTS);
    const int column = threadIdx.x % COLUMNS, row = threadIdx.x / COLUMNS, warp = threadIdx.x / 32;
    const auto channel_of = [&](u32 task) {
        return u32(io.by_parts.div(task)) % (CHANNELS / SLAB) * SLAB + column * WIDTH;
    };
    Io::store_Weights weights;
    const u32 first_channel = channel_of(blockIdx.x);
    if (APPLIES && STEADY) weights = io.store_weights(0, 0, first_channel);
    // No block may be written to before it has started.
    if (CLUSTERED) meet();
    if (!io.wait()) return;

    const int parts = io.parts, sets = parts * SHARES, apart = parts * ROWS, batch = HELD * apart;
    int turn = 0;
    ROLLED for (u32 task = blockIdx.x; task < io.images * (CHANNELS / SLAB * parts); task += gridDim.x, turn ^= 1) {
        const u32 part = io.by_parts.mod(task), slab = io.by_parts.div(task);
        const u32 image = slab / (CHANNELS / SLAB), channel = channel_of(task);
        const Index first = part * ROWS + row, end = row < ROWS ? io.pixels : 0;
        if (APPLIES && STEADY && (task != blockIdx.x || channel != first_channel))
            weights = io.store_weights(0, 0, channel);

        Io::input_Loads held[HELD];
        const auto fetch = [&](Io::input_Loads (&loads)[HELD], Index from) {
            EACH(h, HELD) if (from + h * apart < end) loads[h] = io.input_loads(image, from + h * apart, channel);
        };
        const auto values = [&](const Io::input_Loads& loads, Index pixel) {
            return io.input_with(image, pixel, channel, 0, io.input_weights(image, pixel, channel), loads);
        };
        // The last batch is the first of the next pass, so a short part is read once.
        Index from = first + (MEASURES ? greater<Index>(io.pixels - 1, 0) / batch * batch : 0);
        fetch(held, from);
#if MEASURES
        Sums sums;
        ROLLED while (true) {
            EACH(h, HELD) if (from + h * apart < end) sums.add(values(held[h], from + h * apart));
            if (from == first) break;
            fetch(held, from -= batch);
        }
        if (row < ROWS) {
            const f32 inverse = 1.f / fmaxf(sums.count, 1.f);
            if (column == 0) counts[row] = sums.count;
            EACH(r, RUNS) {
                const f32 shift = sums.sum[r] * inverse;
                of_threads[row][column * RUNS + r] = {sums.origin[r] + shift, sums.squares[r] - sums.sum[r] * shift};
            }
        }
        __syncthreads();
#pragma unroll 2
        for (u32 job = warp; job < GROUPS * SHARES; job += WARPS) {
            const u32 group = job / SHARES, set = part * SHARES + job % SHARES;
            const Moments own = merged<SHARE_ROWS * (GROUP / RUN)>([&](u32 i) {
                const u32 at = job % SHARES * SHARE_ROWS + i / (GROUP / RUN);
                if (at >= ROWS) return Moments{};
                const float2 one = of_threads[at][group * (GROUP / RUN) + i % (GROUP / RUN)];
                return Moments{counts[at], one.x, one.y};
            });
#if APPLIES
            if (threadIdx.x % 32 < parts) send(&of_parts[turn][group][set], threadIdx.x % 32, own);
#else
            if (threadIdx.x % 32 == 0) ((Moments*)scratch)[(i64(slab) * GROUPS + group) * sets + set] = own;
#endif
        }
#endif
        meet();
#if APPLIES
#pragma unroll 2
        for (int group = warp; group < GROUPS; group += WARPS) {
#if MEASURES
            const Moments* found = of_parts[turn][group];
#else
            const Moments* found = (Moments*)scratch + (i64(slab) * GROUPS + group) * sets;
#endif
            const Moments all = merged<MOST_SETS>([&](int i) { return i < sets ? found[i] : Moments{}; });
            if (threadIdx.x % 32 == 0) of_groups[group] = {all.mean, rsqrtf(all.squares / all.count + EPSILON)};
        }
        __syncthreads();
        float2 own[RUNS];
        EACH(r, RUNS) own[r] = of_groups[(column * WIDTH + r * RUN) / GROUP];
        ROLLED while (true) {
            EACH(h, HELD) {
                const Index pixel = from + h * apart;
                if (pixel >= end) break;
                Values x = values(held[h], pixel);
                EACH(i, WIDTH) x[i] = (x[i] - own[i / RUN].x) * own[i / RUN].y;
                if (!STEADY) weights = io.store_weights(image, pixel, channel);
                io.store_with(image, pixel, channel, x, weights, io.store_loads(image, pixel, channel));
            }
            if ((from += batch) >= end) break;
            fetch(held, from);
        }
#endif
    }
}
