// The stores of a sort, from the positions that sort.cu left in the scratch space.

extern "C" __global__ void __launch_bounds__(THREADS) sort_stores(PARAMETERS) {
    release_successor();
    Io io(ARGUMENTS);
    if (!io.wait()) return;
    const u32 wanted = io.wanted, total = io.rows * wanted;
    ROLLED for (u32 at = blockIdx.x * THREADS + threadIdx.x; at < total; at += gridDim.x * THREADS) {
        io.store(at / wanted, at % wanted, ((const u32*)scratch)[at]);
    }
}
