//! Norms and softmax, with a team of threads for each row.

use unstall_ir::{DType, Expr, Kind as Part, Node, NormKind, Op, Operand};
use unstall_rewrite::Place;

use super::power_of_two;
use super::reduce::runs_across;
use crate::emit::access::{Access, most_copies};
use crate::emit::{Emitter, Points, constants, index_of, may_approximate};
use crate::launch::Launch;
use crate::{Entry, Error, Family, Kind, Step, sole};

/// The most elements that a thread keeps in registers.
const MOST_HELD: i64 = 32;
/// From this many elements for each multiprocessor, rows take several turns. Streaming them took 12,288 rows of
/// 1,024 from 20 µs to 15 on an H100.
const STREAMED_ELEMENTS: i64 = 16 << 10;

constants! {
    struct Constants {
        /// Either the first two, or for a softmax the third, or for a sum none.
        epsilon: Option<f32>, centred: Option<bool>, logarithm: Option<bool>,
        index: DType, position: DType,
        team: i64, stride: i64, width: i64, held: i64, longer: bool, whole_packs: bool, early: bool,
        streamed: bool, same_weights: bool,
    }
}

pub const FAMILY: Entry = Entry::of::<Norm>();

#[derive(Debug)]
pub struct Norm;

impl Family for Norm {
    const NAME: &'static str = "norm";
    const KIND: Kind = Kind::General;

    fn candidates(step: Step) -> Vec<Self> {
        sole(Self, matches!(step.node().op, Op::Norm { .. }))
    }

    fn emit(&self, step: Step) -> Result<Vec<Launch>, Error> {
        let Op::Norm { kind, axes, input } = &step.node().op else { unreachable!("it was a candidate") };
        Ok(vec![launch(step, step.node(), Some(*kind), *axes, input)])
    }
}

/// With no `kind`, the result at each of a row's points is the row's sum.
pub(super) fn launch(step: Step, node: &Node, kind: Option<NormKind>, axes: usize, input: &Operand) -> Launch {
    let rank = input.shape.len();
    let points = Points::merged(&node.shape, [0..rank - axes, rank - axes..rank]);
    let (rows, length) = (&points.shape[0], &points.shape[1]);
    let (load, copies) = (Access::main_load(step, [&input.expr]), most_copies(node.exprs()) as i64);
    let across =
        step.expected(rows) >= 8 && load.as_ref().is_some_and(|load| runs_across(step, load, rank - axes, rank));
    let width = load.map_or(1, |load| load.width(&points) as i64).min(copies);
    // The stores of a sum load the row again, and more.
    let most_held = ((MOST_HELD >> u8::from(kind.is_none())).min(copies) / width).min(if width == 1 { 16 } else { 8 });
    let packs = |length: i64| (length.max(1) - 1) / width + 1;
    let (usual, most) = (packs(step.expected(length)), packs(length.max_value()));

    let streamed = step.typical(&(rows * length)) >= STREAMED_ELEMENTS * i64::from(step.target.multiprocessors);
    let needed = power_of_two((usual + most_held - 1) / most_held);
    let (team, threads, stride) = match needed {
        1 if across => (1, 128, 1),
        _ if across => (needed.min(32), (32 * needed).min(256), (256 / needed.min(32)).min(32)),
        ..=32 if streamed => (needed.max(4).min(power_of_two(usual)), 128, 1),
        ..=32 => (power_of_two(usual).min(32), 128, 1),
        _ => {
            let team = if streamed { needed } else { power_of_two(usual / 2) }.clamp(64, 512);
            (team, team, 1)
        }
    };
    let held = ((most - 1) / team + 1).min(most_held);

    let is_by_row = |part: &Expr| {
        matches!(part.kind(), Part::Load { value, .. } if step.plan.places[value.index()] == Place::Weight)
            && part.axis_mask() & ((1 << (rank - axes)) - 1) != 0
    };
    let same_weights = !node.stores.iter().any(|store| store.expr.any(is_by_row));

    let mut io = Emitter::new(step);
    (io.once, io.fast) = (kind.is_some() && most <= held * team, may_approximate(step.plan, &node.stores));
    let (epsilon, centred, logarithm) = match kind {
        Some(NormKind::Standard { epsilon }) => (Some(epsilon), Some(true), None),
        Some(NormKind::Rms { epsilon }) => (Some(epsilon), Some(false), None),
        Some(kind) => (None, None, Some(kind == NormKind::LogSoftmax)),
        None => (None, None, None),
    };
    io.constants(Constants {
        epsilon,
        centred,
        logarithm,
        index: index_of(rows),
        position: index_of(length),
        team,
        stride,
        width,
        held,
        longer: most > held * team,
        whole_packs: length.is_multiple_of(width),
        // Weights that wait in registers cost more in occupancy than they save, once the rows fill the card,
        // unless they serve a stream of rows.
        early: threads <= 256
            && (streamed && same_weights || step.typical(rows) * team <= 512 * i64::from(step.target.multiprocessors)),
        streamed,
        same_weights,
    });
    io.size("rows", rows);
    io.size("length", length);
    io.operand("input", &input.expr, &points, width as usize);
    io.stores("store", &node.stores, &points, width as usize);
    let (max_blocks, detail) = (step.grid(&rows.ceil_div(threads / team)), format!("{team} threads a row"));
    Launch { max_blocks, detail, ..io.finish("norm.cu", "normalise", threads as u32) }
}
