// A convolution of a channels-last image in which each output channel has one input channel. Sums are f32.
//
// A thread owns WIDTH channels of a tile of TILE_Y x TILE_X outputs, which lie a dilation apart, so that their windows
// overlap. It loads each input of the tile once, and neighbouring threads take neighbouring channels.
//
// 8-bit integers are multiplied as floats too, less the code that pads them. Their sums start from WHOLE, beside which
// every one is exact and lies in the low bits.

constexpr int SPAN_Y = (TILE_Y - 1) * STRIDE_Y + TAPS_Y, SPAN_X = (TILE_X - 1) * STRIDE_X + TAPS_X;
// A tile of one line uses each weight once, so a large filter need not be written out.
constexpr int LINES_UNROLLED = TILE_Y > 1 || TAPS_Y * TAPS_X <= 49 ? SPAN_Y : 1;

typedef Raw<Stored, WIDTH> Line[SPAN_X];
constexpr bool CODES = sizeof(Stored) == 1;
constexpr f32 WHOLE = 3 << 22;

DEVICE void fill(Line& line, i32 padding) {
    EACH(x, SPAN_X) EACH(i, (Raw<Stored, WIDTH>::WORDS)) line[x].words[i] = u8(padding) * 0x01010101u;
}

// A byte becomes the mantissa of a float, which spares the slow unit that converts.
DEVICE f32 input_of(const Raw<Stored, WIDTH>& raw, int j, i32 padding) {
    if constexpr (!CODES) return raw[j];
    constexpr u32 FLIP = same<Stored, i8> ? 0x80 : 0;
    const u32 bits = __byte_perm(raw.words[j / 4] ^ FLIP * 0x01010101u, 0x4b000000, 0x7440 + j % 4);
    return __uint_as_float(bits) - f32((1 << 23) + i32(FLIP) + padding);
}

template <class Sums> DEVICE auto results_of(const Sums& sums) {
    if constexpr (CODES) {
        Pack<i32, WIDTH> whole;
        EACH(j, WIDTH) whole[j] = __float_as_int(sums[j]) - __float_as_int(WHOLE);
        return whole;
    } else {
        return sums;
    }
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

        Pack<f32, WIDTH> sums[TILE_Y][TILE_X] = {};
        if constexpr (CODES) EACH(j, WIDTH) {
            f32 start = WHOLE;
            if (padding != 0) EACH(y, TAPS_Y) EACH(x, TAPS_X) start += padding * io.weight(y, x, channel)[j];
            EACH(y, TILE_Y) EACH(x, TILE_X) sums[y][x][j] = start;
        }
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
                if (tap_y < 0 || tap_y >= TAPS_Y) continue;
                EACH(tap_x, TAPS_X) {
                    const auto weight = io.weight(tap_y, tap_x, channel);
                    EACH(x, TILE_X) EACH(j, WIDTH) {
                        const f32 input = input_of(inputs[x * STRIDE_X + tap_x], j, padding);
                        sums[y][x][j] = fmaf(input, weight[j], sums[y][x][j]);
                    }
                }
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
                io.store_with(picture, at_y, at_x, channel, results_of(sums[y][x]), weights, loads[x]);
            }
        }
    }
}
