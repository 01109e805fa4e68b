// Takes a value's extremes from the counters, where the kernel that stored it has left them, and runs the stores of the
// reduction that stands for them. With FOLLOWED, those of a map of one point come next.
#include "extremes.cuh"
#include "team.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) extremes(PARAMETERS) {
    static_assert(THREADS == RangeKeys::SLOTS);
    release_successor();
    Io io(ARGUMENTS);
    const bool runs = io.wait();
    u32* slot = RangeKeys::slot(counters, threadIdx.x);
    u32 keys[] = {slot[0], slot[1]};
    EACH(i, 2) slot[i] = 0, keys[i] = team_reduce<THREADS>(keys[i], [](u32 a, u32 b) { return greater(a, b); });
    if (!runs || threadIdx.x > 0) return;
    EACH(i, 2) io.store(i, RangeKeys::number(keys[i]));
#if FOLLOWED
    io.next(0);
#endif
}
