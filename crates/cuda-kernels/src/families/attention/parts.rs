//! Writes the kernels of `attention_parts.cuh`, which have the accuracy of `F32` on tensor cores.

use super::division::Division;
use super::{Problem, ceil_div, exact, round_up};
use crate::device::{Multiplied, Wgmma, shared_room};
use crate::emit::constants;
use crate::fitted::{fitted, together};
use crate::launch::Launch;

constants! {
    struct Constants {
        /// On a multiprocessor.
        blocks: i64,
        shortfall: f32,
    }
}

/// Queries and keys in a tile.
const TILES: [(i64, i64); 4] = [(128, 64), (128, 32), (64, 64), (64, 32)];
/// Shallower heads are mostly softmax, and the results of deeper ones do not fit the registers.
const DEPTHS: std::ops::RangeInclusive<i64> = 16..=256;
/// They would leave most of a tile empty.
const FEW_QUERIES: i64 = 16;
/// What a thread needs besides its scores, its results and its operands.
const WORKING_REGISTERS: i64 = 56;
/// The share of a sum that each `wgmma` loses by rounding towards zero. An H100 lost 8.6e-8 in four.
const SHORTFALL: f32 = 2.1e-8;

fn tile_bytes(problem: Problem, Division { queries, keys, .. }: Division) -> i64 {
    let [depth, value_depth] = [problem.depth, problem.value_depth].map(|depth| round_up(depth, 8));
    match problem.step.target.wgmma {
        true => 8 * ((queries + keys) * round_up(depth, 32) + keys * value_depth),
        false => 4 * ((queries + keys) * (depth + 4) + keys * (value_depth + 4)),
    }
}

/// How many fit on a multiprocessor.
fn blocks(problem: Problem, division: Division) -> i64 {
    let (Problem { step, depth, value_depth, .. }, Division { queries, keys, .. }) = (problem, division);
    let bytes = tile_bytes(problem, division).max(queries * problem.partial_bytes());
    let fed = keys * depth.max(value_depth) / (2 * queries);
    let registers =
        WORKING_REGISTERS + if step.target.wgmma { value_depth + keys + fed } else { (value_depth + keys) / 2 };
    let fits = |&blocks: &i64| {
        bytes <= shared_room(step.target, blocks) && registers <= (65536 / (2 * queries * blocks)).min(255)
    };
    (1..=4).rfind(fits).unwrap_or(0)
}

pub(super) fn divisions(problem: Problem) -> Vec<Division> {
    let suits = problem.step.target.gains_by_parts()
        && !problem.step.node().exact
        && problem.step.typical(problem.queries()) > FEW_QUERIES
        && DEPTHS.contains(&problem.depth)
        && DEPTHS.contains(&problem.value_depth);
    let divisions = TILES.into_iter().filter(|_| suits).flat_map(|(queries, keys)| {
        problem.splits(queries, keys).into_iter().map(move |(split, _)| Division { queries, groups: 1, keys, split })
    });
    // With `wgmma`, 32 keys took up to 1.5 times as long wherever 64 fit too.
    let fits = |division| blocks(problem, division) > 0;
    let loses = |own: Division| problem.step.target.wgmma && own.keys < 64 && fits(Division { keys: 64, ..own });
    divisions.filter(|&division| fits(division) && !loses(division)).collect()
}

/// On the scale of `exact::nanoseconds`. A tile of keys takes all warps' instructions, or one warp's way through them.
pub(super) fn nanoseconds(problem: Problem, division: Division) -> f64 {
    let (step, sharing) = (problem.step, problem.sharing(division));
    let own =
        ceil_div(step.typical(&problem.tiles(division.queries)).min(1 << 30) * sharing, problem.multiprocessors());
    let waves = ceil_div(own, blocks(problem, division)) as f64;
    let [queries, keys, width] =
        [division.queries, division.keys, problem.depth + problem.value_depth].map(|own| own as f64);
    let (product, lone_product) = match step.target.wgmma {
        true => (fitted("heads_wgmma_part", 0.00259), fitted("heads_lone_wgmma_part", 0.0889)),
        false => (fitted("heads_part", 0.0048), fitted("heads_lone_part", 0.5)),
    };
    let block =
        keys * (width * (product * queries + fitted("heads_filled", 0.162)) + fitted("heads_score", 0.0367) * queries);
    let alone = fitted("heads_latency", 333.0) + lone_product * keys * width;
    let tiles = ceil_div(ceil_div(step.typical(problem.keys()), sharing), division.keys);
    waves * fitted("heads_item", 1120.0) + tiles as f64 * together([own as f64 * block, waves * alone])
}

pub(super) fn launch(problem: Problem, division: Division) -> Launch {
    let (mut emitter, wgmma) = (exact::emitter(problem, false), problem.step.target.wgmma);
    emitter.constants(Constants { blocks: blocks(problem, division), shortfall: SHORTFALL });
    if wgmma {
        let values = Wgmma { a_in_registers: true, ..Wgmma::new(Multiplied::TF32, round_up(problem.value_depth, 8)) };
        emitter.method(&Wgmma::new(Multiplied::TF32, division.keys).method("wgmma_keys"));
        emitter.method(&values.method("wgmma_values"));
    }
    let names = (if wgmma { "attention_parts_wgmma.cu" } else { "attention_parts.cu" }, "attention_parts");
    let launch = problem.finish(emitter, names, division, 2 * division.queries, tile_bytes(problem, division));
    Launch { detail: format!("f32 {division} in parts"), ..launch }
}
