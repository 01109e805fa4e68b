//! Writes `attention_tensor.cu`, which any card with tensor cores runs, and which can split the keys: its tiles, and
//! what each costs.

use super::division::{Division, Split};
use super::{Problem, ceil_div, round_up};
use crate::emit::{Emitter, constants};
use crate::families::gemm::Stream;
use crate::launch::Launch;

constants! {
    struct Constants {
        /// On a multiprocessor.
        blocks: i64,
        /// Whether the keys are a state's, and so mostly exist before the call.
        cached: bool,
    }
}

/// A thread holds a quarter of two rows of the result in registers. Wider values are cut into slices.
const SLICE_DEPTH: i64 = 256;

/// Queries, keys and groups. The last for `mma.sync` fits every card at that depth.
const WGMMA_TILES: [[i64; 3]; 8] =
    [[128, 128, 2], [128, 128, 1], [128, 64, 2], [128, 64, 1], [64, 128, 2], [64, 128, 1], [64, 64, 2], [64, 64, 1]];
const MMA_TILES: [[i64; 3]; 9] = [
    [128, 64, 2],
    [128, 64, 1],
    [64, 64, 2],
    [64, 32, 1],
    [32, 64, 2],
    [16, 32, 8],
    [16, 32, 4],
    [16, 16, 4],
    [16, 16, 2],
];
/// More tiles for deeper keys, which leave room for few at a time. The last fits every card.
const DEEP_WGMMA_TILES: [[i64; 3]; 3] = [[128, 32, 1], [64, 48, 1], [64, 32, 1]];
const DEEP_MMA_TILES: [[i64; 3]; 2] = [[64, 16, 1], [32, 16, 1]];

#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    division: Division,
    wgmma: bool,
}

/// The problem for one slice of the values, unless it cannot be cut so.
fn sliced(problem: Problem) -> Option<Problem> {
    let slices = (ceil_div(problem.value_depth, SLICE_DEPTH).max(1)..=4)
        .find(|slices| problem.value_depth % (8 * slices) == 0)?;
    Some(Problem { value_depth: problem.value_depth / slices, slices, ..problem })
}

pub(super) fn nanoseconds(problem: Problem, tiling: Tiling) -> f64 {
    let cost =
        |problem: Problem| tiling.cost(problem, problem.sharing(tiling.division)) + tiling.among_streams(problem);
    sliced(problem).map_or(f64::MAX, cost)
}

pub(super) fn launch(problem: Problem, tiling: Tiling) -> Option<Launch> {
    let (problem, operands) = (sliced(problem)?, problem.operands()?);
    let Problem { step, depth, value_depth, .. } = problem;
    let mut emitter = Emitter::new(step);
    let cached = step.plan.graph.is_state(operands.views[1].value);
    emitter.constants(Constants { blocks: tiling.blocks(problem), cached });
    problem.emit_cores(&mut emitter, &operands, tiling.wgmma, tiling.division.keys, i64::MAX);
    let (names, bytes) = (("attention_tensor.cu", "attention"), tiling.tile_bytes(depth, value_depth));
    let launch = problem.finish(emitter, names, tiling.division, tiling.threads(), bytes);
    let instruction = if tiling.wgmma { "wgmma" } else { "mma" };
    Some(Launch { detail: format!("{instruction} {}", tiling.division), ..launch })
}

impl Tiling {
    fn threads(&self) -> i64 {
        2 * self.division.queries * self.division.groups
    }

    fn tile_bytes(&self, depth: i64, value_depth: i64) -> i64 {
        let row = |width| 2 * if self.wgmma { round_up(width, 64) } else { round_up(width, 16) + 8 };
        let Division { queries, groups, keys, .. } = self.division;
        queries * row(depth) + 2 * groups * keys * (row(depth) + row(value_depth))
    }

    fn shared_bytes(&self, problem: Problem) -> i64 {
        let partials = self.division.groups * self.division.queries * problem.partial_bytes();
        self.tile_bytes(problem.depth, problem.value_depth).max(partials)
    }

    /// About how many registers a thread needs.
    fn registers(&self, problem: Problem) -> i64 {
        let masks = problem.mask_words();
        36 + problem.value_depth / 2 + self.division.keys * (2 + masks) / 4
    }

    /// How many blocks should fit on a multiprocessor.
    fn blocks(&self, problem: Problem) -> i64 {
        let by_memory = i64::from(problem.step.target.shared_bytes) / (self.shared_bytes(problem) + 1024);
        let by_registers = 65536 / (self.threads() * self.registers(problem).max(128));
        by_memory.min(by_registers).max(1)
    }

    fn fits(&self, problem: Problem) -> bool {
        self.shared_bytes(problem) <= problem.step.target.shared_bytes.into()
            && self.registers(problem) <= (65536 / self.threads()).min(255)
    }

    /// What it adds to a decoder's layer. Large clusters leave multiprocessors out, and scratch space is slower to meet
    /// in; both are fitted to an H200.
    fn among_streams(&self, problem: Problem) -> f64 {
        let Some(room) = Stream::room_beside(problem.step) else { return 0.0 };
        let meeting = match self.division.split {
            Split::Cluster(3..) => 4500.0,
            Split::Scratch(_) => 2500.0,
            _ => 0.0,
        };
        meeting + if self.shared_bytes(problem) > room { super::DISPLACING } else { 0.0 }
    }

    /// The nanoseconds that the class's typical sizes take. The weights are a least-squares fit to 443 timings on an
    /// H100, of depths 32 to 160 and 1 to 9,216 queries; the error is about 16%.
    fn cost(&self, problem: Problem, splits: i64) -> f64 {
        let Division { queries, groups, keys, .. } = self.division;
        let items = problem.step.typical(&problem.tiles(queries)).min(1 << 30) * splits;
        let own_items = ceil_div(items, problem.multiprocessors());
        let waves = ceil_div(own_items, self.blocks(problem)) as f64;
        let own_keys = ceil_div(problem.step.typical(problem.keys()), splits);
        let (key_tiles, width) = (ceil_div(own_keys, keys), (round_up(problem.depth, 16) + problem.value_depth) as f64);

        let round = 357.0 + 0.65 * width * keys as f64 / queries as f64;
        let latency = 773.0 + round * ceil_div(key_tiles, groups) as f64 + if splits > 1 { 522.0 } else { 0.0 };
        let score = 0.044 + width * if self.wgmma { 0.000_19 } else { 0.000_67 };
        let merging = 0.093 * (groups * queries * problem.value_depth) as f64;
        let work = score * key_tiles as f64 * (keys * queries) as f64 + 0.0041 * width * own_keys as f64 + merging;
        // Staggering the largest tile took 4,096 queries and keys at depth 40 from 40.6 to 35.3 µs.
        let staggered = self.wgmma && (queries, keys, groups) == (128, 128, 2) && key_tiles > 8;
        (waves * latency + own_items as f64 * work) * if staggered { 0.85 } else { 1.0 }
    }
}

pub(super) fn tilings(problem: Problem) -> Vec<Tiling> {
    let Some(problem) = problem.operands().and(sliced(problem)) else { return vec![] };
    let deep = |_: &&[i64; 3]| problem.depth > SLICE_DEPTH;
    let wgmma = WGMMA_TILES.iter().chain(DEEP_WGMMA_TILES.iter().filter(deep)).filter(|_| problem.step.target.wgmma);
    let mma = MMA_TILES.iter().chain(DEEP_MMA_TILES.iter().filter(deep));
    let most_keys = round_up(problem.keys().max_value().clamp(1, 1 << 20), 16);
    let mut candidates = Vec::new();
    for (&[queries, keys, groups], wgmma) in wgmma.map(|tile| (tile, true)).chain(mma.map(|tile| (tile, false))) {
        for (split, splits) in problem.splits(queries, keys * groups) {
            let tiling = Tiling { division: Division { queries, groups, keys: keys.min(most_keys), split }, wgmma };
            // A thread holds all the parts of its piece of the result at once.
            let merges = groups * splits <= 32 || !matches!(split, Split::Cluster(_));
            candidates.extend((merges && tiling.fits(problem)).then_some(tiling));
        }
    }
    candidates
}
