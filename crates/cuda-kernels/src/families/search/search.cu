// For each number, how many elements of a sorted list are below it.

#if BY_ELEMENTS
// An element's position is the answer for the numbers between the element before and itself. The warp shares long gaps.
DEVICE void answer(const Io& io, u32 first) {
    constexpr u32 LONG = 4;
    const u32 lane = threadIdx.x % 32, at = first + lane;
    const auto numbers_up_to = [&](u32 own) -> u32 {
        return own < io.length ? lesser<i64>(greater<i64>(io.sorted(own)[0], -1), io.count - 1) + 1 : io.count;
    };
    const u32 from = at > 0 ? numbers_up_to(at - 1) : 0, end = greater(numbers_up_to(at), from);
    if (end - from <= LONG) ROLLED for (u32 number = from; number < end; ++number) io.store(number, at);
    ROLLED for (u32 left = __ballot_sync(ALL_LANES, end - from > LONG); left != 0; left &= left - 1) {
        const u32 owner = __ffs(left) - 1, its_end = __shfl_sync(ALL_LANES, end, owner);
        ROLLED for (u32 number = __shfl_sync(ALL_LANES, from, owner) + lane; number < its_end; number += 32) {
            io.store(number, first + owner);
        }
    }
}
#else
// Each round has all its loads in flight at once.
DEVICE void answer(const Io& io, u32 first) {
    constexpr u32 WAYS = 8;
    const u32 number = first + threadIdx.x % 32;
    if (number >= io.count) return;
    // The answer lies in `low..=high`.
    u32 low = 0, high = io.length;
    ROLLED while (low < high) {
        const u32 step = ceil_div(high - low, WAYS);
        u32 below = 0;
        EACH(way, WAYS) below += i64(io.sorted(lesser(low + way * step + step, high) - 1)[0]) < number;
        low = lesser(low + below * step, high);
        high = lesser(low + step - 1, high);
    }
    io.store(number, low);
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS) search(PARAMETERS) {
    release_successor();
    Io io(ARGUMENTS);
    if (!io.wait()) return;
    const u32 items = BY_ELEMENTS ? u32(io.length) + 1 : io.count;
    ROLLED for (u32 first = blockIdx.x * THREADS + threadIdx.x / 32 * 32; first < items; first += gridDim.x * THREADS) {
        answer(io, first);
    }
}
