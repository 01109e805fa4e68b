// The greatest 8-bit code of each window, for WIDTH neighbouring channels at a time.
//
// Halves of words compare as their high bytes do. So a word gives the maxima of its odd bytes, and shifted of its even
// ones.

constexpr u32 LEAST = same<Code, i8> ? 0x80808080 : 0;
constexpr int WORDS = WIDTH / 4;

DEVICE u32 greater_halves(u32 a, u32 b) { return same<Code, i8> ? __vmaxs2(a, b) : __vmaxu2(a, b); }

extern "C" __global__ void __launch_bounds__(THREADS) pool(PARAMETERS) {
    release_successor();
    Io io(ARGUMENTS);
    if (!io.wait()) return;
    ROLLED for (Index pack = blockIdx.x * THREADS + threadIdx.x; pack < io.packs; pack += gridDim.x * THREADS) {
        u32 words[Io::window][WORDS];
        EACH(at, Io::window) {
            EACH(i, WORDS) words[at][i] = LEAST;
            if (io.inside(pack, at)[0]) read_words<WIDTH, false>(io.codes + io.offset(pack, at)[0], words[at]);
        }
        Raw<Code, WIDTH> most;
        EACH(i, WORDS) {
            u32 odd = LEAST, even = LEAST;
            EACH(at, Io::window)
                odd = greater_halves(odd, words[at][i]), even = greater_halves(even, words[at][i] << 8);
            most.words[i] = __byte_perm(even, odd, 0x7351);
        }
        Pack<Code, WIDTH> results;
        EACH(i, WIDTH) results[i] = most[i];
        io.store(pack * WIDTH, results);
    }
}
