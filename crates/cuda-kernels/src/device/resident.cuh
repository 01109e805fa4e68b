// Lets a kernel that is a whole call stay on the card, as one block, and take its calls from a mailbox in host memory.
//
// It leaves when it has been idle or has lived for a while, since freeing memory waits for every kernel. It first marks
// the mailbox closed and then looks once more, and the host looks at the mark after it has posted. So either this
// kernel sees a request, or the host starts another, which skips what has been served.
#pragma once
#include "common.cuh"

#ifdef STAYS_ON_CARD
class Residence {
    i64* mailbox;
    i64 served, version = -1;
    u64 born = now();
    bool closed = false;

    static DEVICE u64 now() {
        u64 nanoseconds;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds)::"memory");
        return nanoseconds;
    }

    // What the host wrote before this word is then visible, whatever the caches held.
    DEVICE i64 acquire(int word) const {
        i64 value;
        asm volatile("ld.acquire.sys.s64 %0, [%1];" : "=l"(value) : "l"(mailbox + word) : "memory");
        return value;
    }

    DEVICE i64 await_request() {
        i64 request = served;
        ROLLED for (const u64 since = now(); !closed && request == served;) {
            const u64 time = now();
            closed = time - since > RESIDENT_IDLE_MS * 1000000ull || time - born > RESIDENT_LIFE_MS * 1000000ull;
            if (closed) *(volatile i64*)(mailbox + CLOSED_WORD) = 1, __threadfence_system();
            request = acquire(REQUEST_WORD);
        }
        return request == served ? STOP_REQUEST : request;
    }

  public:
    DEVICE Residence(i64* mailbox) : mailbox(mailbox) { served = threadIdx.x == 0 ? acquire(SERVED_WORD) : 0; }

    // Waits for a call, and brings its table. False if the kernel is to leave.
    DEVICE bool next() {
        __shared__ i64 request;
        if (threadIdx.x == 0) request = await_request();
        __syncthreads();
        served = request;
        if (served == STOP_REQUEST) return false;
        if (served >> 32 != version) {
            version = served >> 32;
            for (int i = threadIdx.x; i < INLINE_TABLE; i += THREADS) TABLE[i] = acquire(TABLE_WORD + i);
            __syncthreads();
        }
        return true;
    }

    // In place of `signal_completion`.
    DEVICE void complete() const {
        __syncthreads();
        if (threadIdx.x != 0) return;
        __threadfence_system();
        *(volatile i64*)(mailbox + SERVED_WORD) = served;
        ((volatile i64*)TABLE[STATUS_SLOT])[DONE_WORD] = 1;
    }
};
#endif
