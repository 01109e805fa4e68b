//! Attention in `F32` arithmetic, on any operands.

use super::division::{Division, Split};
use super::{Problem, ceil_div, round_up};
use crate::emit::{Emitter, Points, constants};
use crate::fitted::{fitted, together};
use crate::launch::Launch;

constants! {
    struct Constants {
        /// Whether an operand's rows are adjacent in memory.
        q_transposed: bool,
        k_transposed: bool,
        v_transposed: bool,
        /// Whether the values take the place of the keys.
        cramped: bool,
    }
}

const THREADS: i64 = 256;

/// Queries and keys in a tile, the most efficient first.
const TILES: [(i64, i64); 5] = [(64, 64), (32, 64), (16, 64), (16, 32), (16, 16)];
/// For half as many threads. It fits a T4 at the greatest depth.
const CRAMPED: (i64, i64) = (8, 16);

fn tile_bytes(problem: Problem, (queries, keys): (i64, i64)) -> i64 {
    let pitch = 4 * ((round_up(problem.depth, 4) / 4) | 1);
    let value_pitch = round_up(problem.value_depth, 16);
    let key = if (queries, keys) == CRAMPED { pitch.max(value_pitch) } else { pitch + value_pitch };
    4 * (queries * (pitch + keys + 4) + keys * key)
}

pub(super) fn division(problem: Problem) -> Division {
    let Problem { step, value_depth, .. } = problem;
    let suits = |&tile: &(i64, i64)| {
        let busy = step.typical(problem.queries()) > tile.0 / 2
            && 4 * step.typical(&problem.tiles(tile.0)) >= 3 * problem.multiprocessors();
        let registers = tile.0 * value_depth / THREADS;
        tile_bytes(problem, tile) <= step.target.shared_bytes.into() && registers <= 64 && (busy || tile.0 == 16)
    };
    let (queries, keys) = TILES.into_iter().find(suits).unwrap_or(CRAMPED);
    let split = problem.splits(queries, keys).pop().map_or(Split::None, |(split, _)| split);
    Division { queries, groups: 1, keys, split }
}

/// For each element of the keys and values: the multiplications of the busiest multiprocessor, or one block's loads.
pub(super) fn nanoseconds(problem: Problem, division: Division) -> f64 {
    let (step, blocks) = (problem.step, problem.sharing(division));
    let turns =
        ceil_div(step.typical(&problem.tiles(division.queries)).min(1 << 30) * blocks, problem.multiprocessors());
    let keys = ceil_div(step.typical(problem.keys()), blocks);
    let products = (turns * division.queries) as f64 * fitted("heads_exact_product", 0.0097);
    keys as f64 * (problem.depth + problem.value_depth) as f64 * together([products, fitted("heads_exact_load", 0.48)])
}

/// With the operands and the scores, element by element.
pub(super) fn emitter(problem: Problem, cramped: bool) -> Emitter {
    let Problem { step, op, .. } = problem;
    let mut emitter = Emitter::new(step);
    emitter.fast = false;
    let [q_transposed, k_transposed, v_transposed] = [&op.q, &op.k, &op.v]
        .map(|operand| operand.view().is_some_and(|view| view.strides[2].is(1) && !view.strides[3].is(1)));
    emitter.constants(Constants { q_transposed, k_transposed, v_transposed, cramped });
    for (name, operand) in [("q", &op.q), ("k", &op.k), ("v", &op.v)] {
        emitter.operand(name, &operand.expr, &Points::own(&operand.shape), 1);
    }
    emitter.operand("score", &op.score.expr, &Points::own(&op.score.shape), 1);
    emitter
}

pub(super) fn launch(problem: Problem, division: Division) -> Launch {
    let tile = (division.queries, division.keys);
    let cramped = tile == CRAMPED;
    let emitter = emitter(problem, cramped);
    let names = ("attention_exact.cu", "attention_exact");
    let launch = problem.finish(emitter, names, division, THREADS >> u8::from(cramped), tile_bytes(problem, tile));
    Launch { detail: format!("f32 {division}"), ..launch }
}
