// A convolution of a channels-last image in which each output channel has one input channel.
//
// A thread owns WIDTH channels of a tile of TILE_Y x TILE_X outputs, which lie a dilation apart, so that their windows
// overlap. It loads each input of the tile once, and neighbouring threads take neighbouring channels.
//
// Floats are summed in f32. Of CODES, one instruction multiplies four taps of a line, so the bytes of each channel are
// gathered from four pixels into a word. Their weights are such words too: `io.quads[tap_y][quad][channel]`.

constexpr int SPAN_Y = (TILE_Y - 1) * STRIDE_Y + TAPS_Y, SPAN_X = (TILE_X - 1) * STRIDE_X + TAPS_X;
// A tile of one line uses each weight once, so a large filter need not be written out.
constexpr int LINES_UNROLLED = TILE_Y > 1 || TAPS_Y * TAPS_X <= 49 ? SPAN_Y : 1;

typedef Raw<Stored, WIDTH> Line[SPAN_X];

#if CODES
typedef Pack<i32, WIDTH> Sums[TILE_X];
constexpr int QUADS = ceil_div(TAPS_X, 4);

// Channel `j` of the four pixels from `x`. Past the line it has any bytes.
DEVICE u32 quad_at(const Line& line, int x, int j) {
    const auto word = [&](int at) { return line[lesser(at, SPAN_X - 1)].words[j / 4]; };
    // Two channels of two pixels, which the other channel's quad has too.
    const auto two = [&](int at) { return __byte_perm(word(at), word(at + 1), j % 4 < 2 ? 0x5140 : 0x7362); };
    const auto four = [&](int at) { return __byte_perm(two(at), two(at + 2), j % 2 == 0 ? 0x5410 : 0x7632); };
    if (x % 2 == 0) return four(x);
    const int first = x / 4 * 4;
    return __byte_perm(four(first), first + 4 < SPAN_X ? four(first + 4) : 0, 0x3210 + x % 4 * 0x1111);
}

// NVRTC 12.2 cannot link `__dp4a`.
DEVICE void add_quad(u32 codes, u32 weights, i32& sum) {
    if constexpr (same<Stored, u8>) asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(codes), "r"(weights));
    else asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(codes), "r"(weights));
}

DEVICE void add_line(const Io& io, const Line& line, int tap_y, i32 channel, Sums& sums) {
    EACH(quad, QUADS) {
        const u32* at = io.quads + (tap_y * QUADS + quad) * CHANNELS + channel;
        const auto weights = load<WIDTH, true, CACHED_AS_CONSTANT>(at);
        EACH(x, TILE_X) EACH(j, WIDTH) add_quad(quad_at(line, x * STRIDE_X + 4 * quad, j), weights[j], sums[x][j]);
    }
}
#else
typedef Pack<f32, WIDTH> Sums[TILE_X];

DEVICE void add_line(const Io& io, const Line& line, int tap_y, i32 channel, Sums& sums) {
    EACH(tap_x, TAPS_X) {
        const auto weight = io.weight(tap_y, tap_x, channel);
        EACH(x, TILE_X) EACH(j, WIDTH) sums[x][j] = fmaf(line[x * STRIDE_X + tap_x][j], weight[j], sums[x][j]);
    }
}
#endif

DEVICE void fill(Line& line, i32 padding) {
    EACH(x, SPAN_X) EACH(i, (Raw<Stored, WIDTH>::WORDS)) line[x].words[i] = u8(padding) * 0x01010101u;
}

// The first output of a tile along an axis.
template <int TILE, int DILATION> DEVICE i32 first_of(u32 tile) {
    return tile / DILATION * (TILE * DILATION) + tile % DILATION;
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) depthwise(PARAMETERS) {
    release_successor();
    Io io(ARGUMENTS);
    if (!io.wait()) return;
    const i32 padding = io.padding()[0];
    ROLLED for (Index turn = blockIdx.x * THREADS + threadIdx.x; turn < io.items; turn += gridDim.x * THREADS) {
        const Index item = BACKWARDS ? io.items - 1 - turn : turn;
        const Index tile = io.by_packs.div(item), band = io.by_tiles_across.div(tile);
        const Index picture = io.by_tiles_down.div(band);
        const i32 channel = io.by_packs.mod(item) * WIDTH;
        const i32 first_x = first_of<TILE_X, DILATION_X>(io.by_tiles_across.mod(tile));
        const i32 first_y = first_of<TILE_Y, DILATION_Y>(io.by_tiles_down.mod(band));
        const i32 left = first_x * STRIDE_X - io.pad_x, top = first_y * STRIDE_Y - io.pad_y;
        const Stored* const corner = io.image + (io.offset + i64(picture) * io.picture_stride + channel) +
                                     (i64(top) * io.line_stride + i64(left) * io.pixel_stride);

        Sums sums[TILE_Y] = {};
#pragma unroll LINES_UNROLLED
        for (int line = 0; line < SPAN_Y; ++line) {
            const Stored* const pixels = corner + i64(line * DILATION_Y) * io.line_stride;
            const u32 width = u32(top + line * DILATION_Y) < u32(io.input_height) ? io.input_width : 0;
            Line inputs;
            fill(inputs, padding);
            EACH(x, SPAN_X) {
                const i32 along = x * DILATION_X;
                if (u32(left + along) < width) inputs[x] = load<WIDTH>(pixels + i64(along) * io.pixel_stride);
            }
            EACH(y, TILE_Y) {
                const int tap_y = line - y * STRIDE_Y;
                if (tap_y >= 0 && tap_y < TAPS_Y) add_line(io, inputs, tap_y, channel, sums[y]);
            }
        }
        const auto shared_weights = io.store_weights(0, 0, 0, channel);
        EACH(y, TILE_Y) {
            const i32 at_y = first_y + y * DILATION_Y;
            if (at_y >= io.height) break;
            Io::store_Loads loads[TILE_X];
            EACH(x, TILE_X) {
                loads[x] = io.store_loads(picture, at_y, lesser<i32>(first_x + x * DILATION_X, io.width - 1), channel);
            }
            EACH(x, TILE_X) {
                const i32 at_x = first_x + x * DILATION_X;
                if (at_x >= io.width) break;
                const auto weights = SHARES_WEIGHTS ? shared_weights : io.store_weights(picture, at_y, at_x, channel);
                io.store_with(picture, at_y, at_x, channel, sums[y][x], weights, loads[x]);
            }
        }
    }
}
