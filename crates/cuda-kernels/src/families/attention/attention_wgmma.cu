// Attention on the pipeline of pipeline.cuh, for 16-bit operands in aligned chunks. Sums are f32.
//
// An item of work is TILE_QUERIES queries of one head, 64 for each consumer. The consumers see one stream of tiles.
// They take turns to multiply one tile's keys and the values of the tile before, so one's softmax hides behind
// another's products, across items too. With HELD they keep their queries in registers.
#include "attention_loader.cuh"
#include "attention_softmax.cuh"
#include "mma.cuh"

struct Consumer {
    Shared& s;
    const Io& io;
    const int warp;
    const Turns<CONSUMERS> turns{warp / 4};
    const Descriptor first_keys = Keys::at(shared_address(s.stages[0].keys), 0, 0);
    const Descriptor first_values = Values::at(shared_address(s.stages[0].values), 0, 0);
    Cursor<QUERY_STAGES> query_at;
    Cursor<STAGES> at;
    Ticket ticket;
#if HELD
    u32 queries[DEPTH_STEPS][4];
#else
    Descriptor queries;
#endif
    Scores scores;
    Weights weights;
    Results out;
    Softmax softmax;

    DEVICE i32 own_row() const { return 16 * warp + threadIdx.x % 32 / 4; }

    DEVICE bool is_plain() const { return !MASKED || (SURVEYED && ticket.flags & Ticket::UNMASKED); }

    // Whether there is another tile.
    DEVICE bool receive() {
        s.ring.await(at);
        ticket = s.tickets[at.stage];
        ticket.flags = __shfl_sync(ALL_LANES, ticket.flags, 0);  // Tells the compiler that the warp keeps together.
        if (ticket.flags & Ticket::FIRST) receive_queries();
        return !(ticket.flags & Ticket::END);
    }

    DEVICE void receive_queries() {
        s.query_ring.await(query_at);
        const u32 tile = shared_address(s.queries[__shfl_sync(ALL_LANES, query_at.stage, 0)]);
#if HELD
        const u32 row = 16 * warp + threadIdx.x % 16, half = threadIdx.x % 32 / 16;
        EACH(d, DEPTH_STEPS) load_matrices(queries[d], tile + Queries::offset(row, 2 * d + half));
#else
        queries = Queries::at(tile, warp / 4 * 64, 0);
#endif
    }

    // Starts to read the tile's mask, which arrives while the keys are multiplied.
    DEVICE void request(Masks& masks) const {
        if (is_plain()) return;
        const i32 batch = io.by_heads.div(ticket.matrix), head = io.by_heads.mod(ticket.matrix);
        masks.request(io, batch, head, ticket.first_query + own_row(), ticket.first_key, io.keys);
    }

    // Comes between the arrival of a stage and its products. Unlike TMA, cp.async writes outside wgmma's proxy.
    DEVICE void publish() {
        if (COPIED) fence_async_proxy();
#if HELD
        pin(queries);
#endif
    }

    DEVICE int stage_chunks() const { return at.stage * (sizeof(Stage) / CHUNK_BYTES); }

    DEVICE void multiply_keys() {
        const Descriptor keys = first_keys + stage_chunks();
        EACH(d, DEPTH_STEPS) {
#if HELD
            Io::wgmma_keys(scores, queries[d], keys + Keys::chunks_to(0, 2 * d), d > 0);
#else
            Io::wgmma_keys(scores, queries + Queries::chunks_to(0, 2 * d), keys + Keys::chunks_to(0, 2 * d), d > 0);
#endif
        }
    }

    DEVICE void multiply_values(bool accumulate) {
        const Descriptor values = first_values + stage_chunks();
        EACH(k, KEY_STEPS) {
            Io::wgmma_values(out, weights[k], values + Values::chunks_to(16 * k, 0), accumulate || k > 0);
        }
    }

    // With APART, the scores can be waited for by themselves.
    template <bool APART> DEVICE void multiply_both(bool accumulate) {
        publish();
        pin(out), pin(weights);
        turns.take();
        wgmma_fence();
        multiply_keys();
        if (APART) wgmma_commit();
        multiply_values(accumulate), wgmma_commit();
        turns.pass();
    }

    DEVICE void complete() {
        wgmma_wait<0>();
        pin(scores), pin(out), pin(weights);
        s.ring.release(at.stage), at.advance();
    }

    DEVICE void release_queries() { s.query_ring.release(query_at.stage), query_at.advance(), __syncwarp(); }

    // Turns the products of a tile that has a ticket into scores.
    DEVICE void mask(Masks& masks) {
        if (HELD && ticket.flags & Ticket::FIRST) release_queries();
        if (!is_plain()) masks.apply(io, scores);
        cut_off(scores, ticket.flags % Ticket::RUN / Ticket::KEY);
    }

    // Neighbouring threads trade halves of two blocks of 8 columns, so that a row's four write whole sectors.
    DEVICE void store(i32 matrix, i32 first_query, const f32 (&sums)[2]) const {
        const i32 batch = io.by_heads.div(matrix), head = io.by_heads.mod(matrix);
        const bool odd = threadIdx.x % 2;
        const int column = odd * 8 + threadIdx.x % 4 / 2 * 4;
        EACH(r, 2) {
            const i32 query = first_query + own_row() + 8 * r;
            const f32 sum = row_total(sums[r]), scale = fast_reciprocal(sum);
            const bool empty = is_empty(io, sum), spoiled = ZERO_NAN_ROWS && sum != sum;
            UNROLL for (int first = 0; first < VALUE_DEPTH; first += 16) {
                Pack<f32, 4> result;
                EACH(j, 2) {
                    const int at = first / 2 + 2 * r + j;
                    const f32 low = out[at], high = out[first + 8 < VALUE_DEPTH ? at + 4 : at];
                    const f32 traded = __shfl_xor_sync(ALL_LANES, odd ? low : high, 1);
                    result[j] = odd ? traded : low, result[2 + j] = odd ? high : traded;
                }
                EACH(j, 4) result[j] = empty ? 0.f : result[j] * scale;
                const bool exists = query < io.queries && (first + 16 <= VALUE_DEPTH || !odd);
                if (exists && !spoiled) io.store(batch, head, query, first + column, result);
            }
#if ZERO_NAN_ROWS
            if (!spoiled || query >= io.queries) continue;
            ROLLED for (int at = column; at < VALUE_DEPTH; at += 16) {
                io.store(batch, head, query, at, unweighted<4>(io, batch, head, at));
            }
#endif
        }
    }

    // A branch that only some lanes take ends in __syncwarp, or ptxas keeps the cursors out of uniform registers.
    DEVICE void run() {
        await_predecessor();
        receive();
        Masks first_masks;
        request(first_masks);
        publish();
        wgmma_fence();
        multiply_keys(), wgmma_commit();
        wgmma_wait<0>();
        pin(scores);
        s.ring.release(at.stage), at.advance();
        mask(first_masks);
        __syncwarp();
        i32 matrix = ticket.matrix, first_query = ticket.first_query;
        u32 left = ticket.flags / Ticket::RUN;
        bool plain = is_plain(), fresh = true;  // Whether the scores are their item's first.
        for (;;) {
            softmax.weigh(scores, weights, plain, true);
            if (!fresh) softmax.fade(out);

            // Ordinary tiles have a loop of their own: without the tests of tickets, it is a tenth quicker on an H200.
            bool fits = true;
            ROLLED for (; LINEAR && (SURVEYED || !MASKED) && left > 0 && fits; --left) {
                s.ring.await(at);
                multiply_both<false>(!fresh);
                complete();
                fresh = false, plain = true;
                fits = softmax.attempt(scores, weights);
            }
            if (!fits) continue;

            if (!HELD && ticket.flags & Ticket::LAST) release_queries();
            if (!receive()) break;
            Masks masks;
            request(masks);
            multiply_both<true>(!fresh);
            wgmma_wait<1>();
            pin(scores);
            mask(masks);
            complete();
            left = ticket.flags / Ticket::RUN, plain = is_plain(), fresh = ticket.flags & Ticket::FIRST;
            if (fresh) {
                store(matrix, first_query, softmax.sum);
                matrix = ticket.matrix, first_query = ticket.first_query;
                softmax.restart();
                __syncwarp();
            }
        }
        publish();
        pin(out), pin(weights);
        wgmma_fence();
        multiply_values(!fresh), wgmma_commit();
        wgmma_wait<0>();
        pin(out), pin(weights);
        store(matrix, first_query, softmax.sum);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) attention_wgmma(PARAMETERS) {
    release_successor();
    Io io(ARGUMENTS);
    Shared& s = shared_memory<Shared>();
#if COPIED
    const Element *q = io.q, *k = io.k, *v = io.v;
    typedef const Element* Source;
#else
    if (threadIdx.x == 32) prefetch(q), prefetch(k), prefetch(v);
    typedef TensorMap Source;
#endif
    s.open();
    if ((GUARDED && !io.wait()) || blockIdx.x >= io.items) return await_predecessor();
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    specialise<CONSUMERS, KEPT_REGISTERS>(
        warp,
        [&] {
            if (COPIED || warp == 4 * CONSUMERS) Loader<Source>{s, io, q, k, v, MARKS, COUNTER}.run();
        },
        [&] {
            Consumer consumer{s, io, warp};
            consumer.run();
        });
}
