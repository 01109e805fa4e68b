//! Estimates how long a tile takes on a product, apart from what is the same for all tiles.
//!
//! The constants are nanoseconds, fitted to chains of 22 layers at 75 sizes on an H100. There the tile with the least
//! estimate took 1.03 times as long as the fastest one on average, and 1.2 times at worst. Those of paired,
//! alternating and holding tiles were set on 23 large products, where the same figures are 1.01 and 1.06.

use super::epilogue::Epilogue;
use super::product::Product;
use super::tile::{Loading, SHALLOW_STEPS, Tile};
use super::{GROUP, LINE_BYTES};
use crate::Step;
use crate::fitted::{fitted, together};
use crate::launch::Target;

pub struct Estimate<'a> {
    target: &'a Target,
    epilogue: &'a Epilogue,
    loading: Loading,
    columns: i64,
    steps: i64,
    /// Without shifts, and with them.
    positions: [i64; 2],
}

impl<'a> Estimate<'a> {
    pub fn new(step: Step<'a>, product: &Product, epilogue: &'a Epilogue) -> Self {
        let weights = &product.weights;
        let positions = [1, weights.interleaved()].map(|shifts| step.typical(&product.positions(shifts)));
        let (loading, columns, steps) = (Loading::of(step, product), weights.columns, weights.steps());
        Self { target: step.target, epilogue, loading, columns, steps, positions }
    }

    pub fn nanoseconds(&self, tile: Tile) -> f64 {
        let [m, n, split, shifts] = [tile.m, tile.n, tile.split, tile.shifts].map(|number| number as f64);
        let tiles = tile.count(self.positions[usize::from(tile.shifts > 1)], self.columns);
        let at_once = Tile { blocks: 1, ..tile }.clusters(self.target);
        let turns = ((tiles - 1) / at_once + 1) as f64;
        // The share of the multiprocessors that compete for the L2 cache.
        let busy = (tiles * tile.cluster()) as f64 / turns / f64::from(self.target.multiprocessors);
        let gather = f64::from(u8::from(self.loading == Loading::Gathering));
        // The share of a line that a column's weights take, and the time to widen them in shared memory.
        let (share, widening) = match self.loading {
            Loading::Widening(bytes) if tile.turned => (bytes as f64 / LINE_BYTES as f64, 0.0),
            Loading::Widening(bytes) => (
                bytes as f64 / LINE_BYTES as f64,
                fitted("gemm_widened_step", 330.0) + fitted("gemm_widened_column", 1.3) * n,
            ),
            _ if tile.parts => (2.0, super::parts::step_nanoseconds(tile)),
            _ => (1.0, 0.0),
        };
        let stages = tile.stages(self.target, self.steps, self.loading).0;

        // Arithmetic or its reads of shared memory, the block's own loads, those of all blocks, and their latency.
        let step_of = |n: f64, busy: f64| {
            let weights = n * shifts * share * if tile.paired { fitted("gemm_paired_share", 0.7) } else { 1.0 };
            let cached = (fitted("gemm_cached_row", 0.962) + fitted("gemm_cached_pixel", 0.124) * gather) * m
                + fitted("gemm_cached_column", 1.38) * weights;
            together([
                shifts
                    * m
                    * (fitted("gemm_product", 0.0159) * n)
                        .max(fitted("gemm_row_read", 0.62) + fitted("gemm_column_read", 0.008) * n),
                (fitted("gemm_row_load", 0.454) + fitted("gemm_pixel_load", 1.43) * gather) * m
                    + fitted("gemm_column_load", 0.483) * n * shifts * share,
                widening,
                busy * cached * if tile.split > 1 { fitted("gemm_split_cache", 1.29) } else { 1.0 },
                fitted("gemm_latency", 509.0) / (stages - 1) as f64,
            ]) * if stages * tile.blocks == 2 { fitted("gemm_two_stages", 1.3) } else { 1.0 }
        };
        let step = step_of(n, busy);
        // Clusters that find no free multiprocessors double up with others.
        let crowded = tiles.min(at_once) > Tile { resident: 1, blocks: 1, ..tile }.clusters(self.target);
        let multiply = (self.steps as f64 / shifts / split).ceil()
            * step
            * if crowded { fitted("gemm_crowded", 1.39) } else { 1.0 };

        // Long products run at the card's power limit, where every load from the caches costs time.
        let unpaired = if tile.paired { 1.0 } else { fitted("gemm_unpaired", 1.04) };
        let energy =
            unpaired * (1.0 + fitted("gemm_narrow_energy", 0.08) * (256.0 / n.max(128.0) - 1.0) * (1.0 - gather));
        let multiply =
            if tile.m == 128 && turns > 1.0 && self.steps >= 2 * SHALLOW_STEPS { multiply * energy } else { multiply };

        let (bytes, groups, spare) = (self.epilogue.bytes, tile.n / GROUP, tile.spare_registers(self.loading));
        let ahead = self.epilogue.groups_ahead(groups, spare);
        let each = together([
            fitted("gemm_instruction", 0.00617) * self.epilogue.instructions,
            fitted("gemm_byte", 0.0048) * bytes,
            fitted("gemm_cached_byte", 0.0184) * bytes * busy,
        ]);
        let late_loads = fitted("gemm_late_load", 141.0) * (groups - ahead) as f64 / (ahead as f64).max(0.5);
        let reduce = fitted("gemm_reduction", 27.0)
            + fitted("gemm_sent_sum", 0.109) * m * n * (split - 1.0) / split
            + fitted("gemm_sender", 40.0) * split;
        let finish =
            (m * n.min(self.columns as f64) * each + late_loads) / split + if tile.split > 1 { reduce } else { 0.0 };

        // Where memory sets the pace, it is slower for tiles that are narrow, or that end within a line of the cache.
        let is_ragged = self.steps <= SHALLOW_STEPS
            && turns > 1.0
            && tile.n < self.columns
            && (tile.m.min(tile.n) < 128 || tile.n % 64 != 0);
        let ragged = if is_ragged { fitted("gemm_ragged_rows", 1.4) } else { 1.0 };
        let (finish, bytes) = (finish * ragged, bytes * ragged);

        // A whole multiprocessor leaves no room for the next kernel to start. Two blocks overlap their epilogues.
        let start = match (tile.resident, tile.blocks) {
            (1, _) => {
                fitted("gemm_whole_start", 309.0) + if tile.paired { fitted("gemm_paired_start", 300.0) } else { 0.0 }
            }
            (_, 1) => 0.0,
            _ => {
                fitted("gemm_double_start", 427.0)
                    - fitted("gemm_double_overlap", 0.674) * (turns - 1.0) * multiply.min(finish)
            }
        };
        if !tile.overlaps() {
            // The widest slabs spill if they have several weights and loads too.
            let spills = tile.n > 192 && tile.weight_registers > 0 && self.epilogue.loads();
            return start + turns * (multiply + finish * if spills { fitted("gemm_spilled_slab", 3.0) } else { 1.0 });
        }
        // The last turn, as a share of a whole one. Narrower pieces have no more stages to hide their loads behind.
        let rest = (tiles - 1) % at_once + 1;
        let last = match tile.cuts(rest, at_once) {
            1 => 1.0,
            cuts => {
                let own = step_of(tile.piece(cuts) as f64, (rest * cuts) as f64 / at_once as f64);
                let least = fitted("gemm_piece_latency", 900.0) / (stages - 1) as f64;
                (own * fitted("gemm_piece", 1.05)).max(least) / step
            }
        };
        // In a single turn, only an epilogue with loads gains by the overlap.
        let start = start + fitted("gemm_overlap_start", 100.0)
            - if self.epilogue.loads() { fitted("gemm_spread_loads", 200.0) } else { 0.0 };
        // Where memory sets the pace, two blocks of a pair wait for each other.
        let start = start
            + if tile.paired && self.steps < 2 * SHALLOW_STEPS {
                turns * fitted("gemm_shallow_pair", 100.0)
            } else {
                0.0
            };
        if tile.held {
            // Only the arithmetic and loads that are late keep the tensor cores waiting, until the last tile.
            let sums = m * n.min(self.columns as f64);
            let arithmetic = sums * fitted("gemm_held_instruction", 0.0065) * self.epilogue.arithmetic();
            let waits = self.epilogue.loads() && !tile.looks_ahead;
            let wait = if waits { (fitted("gemm_held_latency", 800.0) - multiply / 4.0).max(0.0) } else { 0.0 };
            let memory = sums * bytes * busy * fitted("gemm_held_byte", 0.02);
            return start
                + last * (multiply + finish)
                + (turns - 1.0) * together([multiply + arithmetic + wait, memory]);
        }
        // One warpgroup finishes a whole tile, and slowly if its loads find no registers.
        let spills = spare < self.epilogue.least_registers();
        let alone = finish * if spills { fitted("gemm_spilled_finish", 2.0) } else { fitted("gemm_lone_finish", 1.3) };
        let multiply = multiply * if self.epilogue.loads() { fitted("gemm_turns_with_loads", 1.12) } else { 1.0 };
        let finish = finish * if self.steps <= SHALLOW_STEPS { fitted("gemm_shallow_turns", 1.15) } else { 1.0 };
        let turn = together([multiply, finish]).max((multiply + alone) / 2.0);
        // With 64 columns, taking turns was 13% slower than two blocks on a multiprocessor.
        let narrow = if tile.n < 128 { fitted("gemm_narrow_turns", 1.2) } else { 1.0 };
        start + (last * (multiply + alone) + (turns - 1.0) * turn) * narrow
    }
}
