// The Fourier transform of each row of [rows, length], in the operands' computed type, by Stockham's passes: one for
// each factor of the length, from one buffer to the other. A length with a prime factor above 7 becomes a convolution
// with a chirp, by Bluestein's method. Twiddle factors are computed where they are used.
//
// Rows that fit HELD points stay in a block's shared memory. With LONGER, others go through the scratch space, BAND
// points at a time, with a phase of the whole grid for each pass.
#include "phases.cuh"

typedef Io::real_type T;

struct __align__(2 * sizeof(T)) Complex {
    T re, im;
    DEVICE Complex operator+(Complex x) const { return {re + x.re, im + x.im}; }
    DEVICE Complex operator-(Complex x) const { return {re - x.re, im - x.im}; }
    DEVICE Complex operator*(Complex x) const { return {re * x.re - im * x.im, re * x.im + im * x.re}; }
    DEVICE Complex operator*(T x) const { return {re * x, im * x}; }
    DEVICE Complex times_i() const { return {-im, re}; }
    // Exchanging the parts before and after a transform inverts it.
    DEVICE Complex swapped(bool wanted = true) const { return wanted ? Complex{im, re} : *this; }
};

DEVICE void sine_and_cosine(f32 half_turns, f32* sine, f32* cosine) { sincospif(half_turns, sine, cosine); }
DEVICE void sine_and_cosine(f64 half_turns, f64* sine, f64* cosine) { sincospi(half_turns, sine, cosine); }

// exp(-2πi * steps / whole).
DEVICE Complex turn(i32 steps, u32 whole) {
    Complex x;
    sine_and_cosine(T(-2) * T(steps) / T(whole), &x.im, &x.re);
    return x;
}

// exp(-πi * at² / length). The whole turns are taken off in integers.
DEVICE Complex chirp(u32 at, u32 length) {
    return turn(i32((u64(at) * at + length) % (2 * length)) - length, 2 * length);
}

// As `fourier::padded`, for a length that the host may not know.
DEVICE u32 padded(u32 length) {
    u32 rest = length >> (__ffs(length) - 1), least = 1 << (32 - __clz(2 * length - 1));
    EACH(i, 3) while (rest % (3 + 2 * i) == 0) rest /= 3 + 2 * i;
    if (rest == 1) return length;
    return least / 8 * 5 >= 2 * length ? least / 8 * 5 : least / 4 * 3 >= 2 * length ? least / 4 * 3 : least;
}

template <int R> DEVICE void butterfly(const Complex (&x)[R], Complex (&y)[R]) {
    if constexpr (R == 2) {
        y[0] = x[0] + x[1], y[1] = x[0] - x[1];
    } else if constexpr (R == 4) {
        const Complex turned = (x[1] - x[3]).times_i();
        y[0] = (x[0] + x[2]) + (x[1] + x[3]), y[2] = (x[0] + x[2]) - (x[1] + x[3]);
        y[1] = x[0] - x[2] - turned, y[3] = x[0] - x[2] + turned;
    } else {
        // Opposite frequencies share their cosines and sines.
        y[0] = x[0];
        UNROLL for (int k = 1; k <= R / 2; ++k) {
            Complex even = x[0], odd = {};
            UNROLL for (int j = 1; j <= R / 2; ++j) {
                const int steps = j * k % R;
                const Complex root = turn(steps > R / 2 ? steps - R : steps, R);
                even = even + (x[j] + x[R - j]) * root.re, odd = odd + (x[j] - x[R - j]) * root.im;
            }
            y[0] = y[0] + (x[k] + x[R - k]), y[k] = even + odd.times_i(), y[R - k] = even - odd.times_i();
        }
    }
}

// The threads that share some rows. `each` ends before the next one starts.
struct Block {
    template <class Work> DEVICE void each(u32 count, Work work) {
        ROLLED for (u32 i = threadIdx.x; i < count; i += THREADS) work(i);
        __syncthreads();
    }
};

struct Grid {
    Phases phases;
    template <class Work> DEVICE void each(u32 count, Work work) {
        const u32 share = ceil_div(count, THREADS * phases.blocks) * THREADS;
        phases.run(ceil_div(count, share), [&](u32 task) {
            ROLLED for (u32 i = task * share + threadIdx.x; i < lesser(count, (task + 1) * share); i += THREADS)
                work(i);
        });
    }
};

template <class Team> struct Transforms {
    const Io& io;
    Team& team;
    Complex *data, *spare;
    u32 length, points;

    // Splits `stride` interleaved transforms of `left` points into R times as many, as often as R divides `left`.
    template <int R> DEVICE void passes(u32 rows, u32& left, u32& stride) {
        if (points % R != 0) return;
        ROLLED for (; left % R == 0; left /= R, stride *= R) {
            const u32 apart = points / R;
            team.each(rows * apart, [&](u32 i) {
                const u32 row = i / apart, at = i - row * apart, group = at / stride;
                Complex x[R], y[R], twiddles[R];
                EACH(j, R) x[j] = data[row * points + at + j * apart];
                butterfly<R>(x, y);
                twiddles[1] = turn(group, left);
                UNROLL for (int k = 2; k < R; ++k) twiddles[k] = twiddles[k / 2] * twiddles[k - k / 2];
                Complex* to = spare + row * points + at + (R - 1) * group * stride;
                EACH(k, R) to[k * stride] = k == 0 ? y[0] : y[k] * twiddles[k];
            });
            Complex* const written = spare;
            spare = data, data = written;
        }
    }

    // With a chirp, the filter is one more row, after the others.
    DEVICE void run(Index first, u32 rows) {
        const bool chirped = CHIRPS && points != length;
        team.each((rows + chirped) * points, [&](u32 i) {
            const u32 row = i / points, at = i - row * points, distance = lesser(at, points - at);
            Complex x = {};
            if (row < rows && at < length) {
                x = Complex{io.real(first + row, at), io.imaginary(first + row, at)}.swapped(INVERSE);
                if (chirped) x = x * chirp(at, length);
            } else if (chirped && row == rows && distance < length) {
                x = chirp(distance, length), x.im = -x.im;
            }
            data[i] = x;
        });
        ROLLED for (bool convolves = chirped;; convolves = false) {
            // An even factor comes last, so that the highest frequency of a real signal is exactly real.
            u32 left = points, stride = 1;
            const u32 all = rows + convolves;
            passes<7>(all, left, stride), passes<5>(all, left, stride), passes<3>(all, left, stride);
            passes<4>(all, left, stride), passes<2>(all, left, stride);
            if (!convolves) break;
            const Complex* filter = data + rows * points;
            team.each(rows * points,
                      [&](u32 i) { data[i] = (data[i] * (filter[i % points] * (T(1) / T(points)))).swapped(); });
        }
        const u32 kept = io.kept;
        team.each(rows * kept, [&](u32 i) {
            const u32 row = i / kept, at = i - row * kept;
            Complex x = data[row * points + at];
            if (chirped) x = x.swapped() * chirp(at, length);
            x = x.swapped(INVERSE);
            io.store(first + row, at, 0, Pack<T, 2>{{x.re, x.im}});
        });
    }
};

extern "C" __global__ void __launch_bounds__(THREADS) fourier(PARAMETERS) {
    extern __shared__ Complex held[];
    release_successor();
    Io io(ARGUMENTS);
    if (!io.wait() || io.rows == 0 || io.kept == 0) return;
    const u32 length = io.length, points = CHIRPS ? padded(length) : length, filters = points != length;
#if HELD > 0
    if (!LONGER || HELD / points > filters) {
        Block block;
        Transforms<Block> transforms = {io, block, held, held + HELD, length, points};
        const Index height = lesser<Index>(HELD / points - filters, ceil_div<Index>(io.rows, gridDim.x));
        ROLLED for (Index first = blockIdx.x * height; first < io.rows; first += gridDim.x * height) {
            transforms.run(first, lesser<Index>(height, io.rows - first));
        }
        return;
    }
#endif
#if LONGER
    const u32 height = lesser<Index>(greater<u32>(BAND / points, 1), io.rows), room = (height + filters) * points;
    const u32 blocks = lesser(gridDim.x, ceil_div(room, 4 * THREADS));
    if (blockIdx.x >= blocks) return;
    Grid grid = {Phases(counters, blocks)};
    Transforms<Grid> transforms = {io, grid, (Complex*)scratch, (Complex*)scratch + room, length, points};
    ROLLED for (Index first = 0; first < io.rows; first += height) {
        transforms.run(first, lesser<Index>(height, io.rows - first));
    }
    grid.phases.leave();
#endif
}
