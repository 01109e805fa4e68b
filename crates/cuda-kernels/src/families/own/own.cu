// Calls a user's source, which follows this file, once the kernels before it have ended and the sizes are known.

namespace user {
DEVICE void start(const Io& io);
}

extern "C" __global__ void __launch_bounds__(THREADS) own(PARAMETERS) {
    release_successor();
    Io io(ARGUMENTS);
    if (io.wait() && io.Output_elements > 0) user::start(io);
}

// Names that the user is likely to want.
#undef THREADS
#undef UNROLL

// The tensors that a user's kernel sees. Their elements are counted in row-major order; a negative index counts from
// the end, and one out of range touches no memory and fails the call.

#define UNSTALL_TENSOR(NAME, TYPE, RANK, SIZE) \
    const Io& io; \
    typedef TYPE type; \
    static constexpr int rank = RANK; \
    DEVICE i64 elements() const { return io.NAME##_elements; } \
    DEVICE i64 size(int axis) const { \
        if (axis < 0) axis += RANK; \
        return SIZE; \
    } \
    DEVICE bool holds(i64& at) const { \
        const i64 given = at; \
        if (at < 0) at += elements(); \
        if (u64(at) < u64(elements())) return true; \
        io.NAME##_outside(given); \
        return false; \
    }

#define UNSTALL_INPUT(NAME, TYPE, RANK, SIZE) \
    struct NAME { \
        UNSTALL_TENSOR(NAME, TYPE, RANK, SIZE) \
        DEVICE TYPE operator[](i64 at) const { return holds(at) ? io.NAME(at)[0] : TYPE(); } \
    };

#define UNSTALL_OUTPUT(NAME, TYPE, RANK, SIZE) \
    struct NAME { \
        UNSTALL_TENSOR(NAME, TYPE, RANK, SIZE) \
        struct Element { \
            const NAME& of; \
            i64 at; \
            DEVICE void operator=(TYPE value) { \
                if (of.holds(at)) of.io.NAME(at, value); \
            } \
        }; \
        DEVICE Element operator[](i64 at) const { return {*this, at}; } \
    };
