//! Writes `attention_parts.cu`, which has the accuracy of `F32` on tensor cores.

use super::division::Division;
use super::{Problem, ceil_div, exact, round_up};
use crate::device::shared_room;
use crate::emit::constants;
use crate::fitted::{fitted, together};
use crate::launch::Launch;

constants! {
    struct Constants {
        /// On a multiprocessor.
        blocks: i64,
    }
}

/// Queries and keys in a tile.
const TILES: [(i64, i64); 4] = [(128, 64), (128, 32), (64, 64), (64, 32)];
/// Shallower heads are mostly softmax, and the results of deeper ones do not fit the registers.
const DEPTHS: std::ops::RangeInclusive<i64> = 16..=256;
/// What a thread needs besides its scores and results.
const WORKING_REGISTERS: i64 = 64;

fn tile_bytes(problem: Problem, Division { queries, keys, .. }: Division) -> i64 {
    let [pitch, value_pitch] = [problem.depth, problem.value_depth].map(|depth| round_up(depth, 8) + 4);
    4 * (queries * pitch + keys * (pitch + value_pitch))
}

/// How many fit on a multiprocessor.
fn blocks(problem: Problem, division: Division) -> i64 {
    let bytes = tile_bytes(problem, division).max(division.queries * problem.partial_bytes());
    let registers = WORKING_REGISTERS + (problem.value_depth + division.keys) / 2;
    let fits = |&blocks: &i64| {
        bytes <= shared_room(problem.step.target, blocks) && 2 * division.queries * registers * blocks <= 65536
    };
    (1..=4).rfind(fits).unwrap_or(0)
}

pub(super) fn divisions(problem: Problem) -> Vec<Division> {
    let suits = problem.step.target.gains_by_parts()
        && !problem.step.node().exact
        && DEPTHS.contains(&problem.depth)
        && DEPTHS.contains(&problem.value_depth);
    let divisions = TILES.into_iter().filter(|_| suits).flat_map(|(queries, keys)| {
        problem.splits(queries, keys).into_iter().map(move |(split, _)| Division { queries, groups: 1, keys, split })
    });
    divisions.filter(|&division| blocks(problem, division) > 0).collect()
}

/// On the scale of `exact::nanoseconds`. A tile of keys takes all warps' instructions, or one warp's way through them.
pub(super) fn nanoseconds(problem: Problem, division: Division) -> f64 {
    let (step, sharing) = (problem.step, problem.sharing(division));
    let own =
        ceil_div(step.typical(&problem.tiles(division.queries)).min(1 << 30) * sharing, problem.multiprocessors());
    let waves = ceil_div(own, blocks(problem, division));
    let [queries, keys, width] =
        [division.queries, division.keys, problem.depth + problem.value_depth].map(|own| own as f64);
    let block = keys * width * (fitted("heads_part", 0.0045) * queries + fitted("heads_filled", 0.06));
    let alone = fitted("heads_latency", 900.0) + fitted("heads_lone_part", 0.3) * keys * width;
    let tiles = ceil_div(ceil_div(step.typical(problem.keys()), sharing), division.keys);
    tiles as f64 * together([own as f64 * block, waves as f64 * alone])
}

pub(super) fn launch(problem: Problem, division: Division) -> Launch {
    let mut emitter = exact::emitter(problem, false);
    emitter.constants(Constants { blocks: blocks(problem, division) });
    let names = ("attention_parts.cu", "attention_parts");
    let launch = problem.finish(emitter, names, division, 2 * division.queries, tile_bytes(problem, division));
    Launch { detail: format!("f32 {division} in parts"), ..launch }
}
