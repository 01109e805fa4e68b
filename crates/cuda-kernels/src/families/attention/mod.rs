//! Fused attention, which never stores its scores.

mod cores;
mod division;
mod estimate;
mod exact;
mod mask;
mod parts;
mod pipelined;
mod score;
mod survey;
mod tensor;

use unstall_ir::{Attention, DType, Dim, Expr, Graph, Node, Op, Zeroed};
use unstall_rewrite::Format;

use crate::emit::{Emitter, Points, constants};
use crate::families::gemm::Stream;
use crate::launch::Launch;
use crate::{Entry, Error, Family, Kind, Step};
use division::Division;
use pipelined::Pipeline;

/// The exact kernel holds whole rows of `q`, `k` and `v` in shared memory.
const MAX_DEPTH: i64 = 512;
/// Items are things in memory, so 32 bits count them whatever their bounds say.
const MOST_ITEMS: i64 = 1 << 30;
/// The nanoseconds that a kernel adds to a decoder's layer on an H100 if it does not fit beside a stream.
const DISPLACING: f64 = 5000.0;
/// Axes of the scores.
const QUERY: usize = 2;
const KEY: usize = 3;

constants! {
    /// What every kernel has. Two of them are `Zeroed`.
    struct Constants {
        depth: i64,
        value_depth: i64,
        slices: i64,
        tile_queries: i64,
        tile_keys: i64,
        zero_masked_rows: bool,
        zero_nan_rows: bool,
        sink: bool,
    }
}

pub const FAMILY: Entry = Entry::of::<Heads>();

#[derive(Clone, Copy, Debug)]
pub struct Heads(Way);

#[derive(Clone, Copy, Debug)]
enum Way {
    Pipelined(Pipeline),
    Tensor(tensor::Tiling),
    Exact(Division),
    Parts(Division),
}

impl Family for Heads {
    const NAME: &'static str = "attention";
    const KIND: Kind = Kind::Special;

    fn format(_: &Graph, node: &Node, dtype: DType) -> Option<Format> {
        let Op::Attention(op) = &node.op else { return None };
        // With other depths the exact kernel runs, which takes any view.
        let alignment = Some(8).filter(|&lanes| [&op.q, &op.v].iter().all(|of| of.shape[3].is_multiple_of(lanes)));
        dtype.is_narrow().then_some(Format { fixed_address: true, alignment, eight_bit: false })
    }

    fn candidates(step: Step) -> Vec<Self> {
        let Some(problem) = Problem::of(step) else { return vec![] };
        let tilings = tensor::tilings(problem).into_iter().map(Way::Tensor);
        let all: Vec<_> = tilings.chain(Pipeline::all(problem).into_iter().map(Way::Pipelined)).map(Self).collect();
        let in_f32 =
            || parts::divisions(problem).into_iter().map(Way::Parts).chain([Way::Exact(exact::division(problem))]);
        if all.is_empty() { in_f32().map(Self).collect() } else { all }
    }

    fn estimates(step: Step, candidates: &[Self]) -> Vec<f64> {
        let problem = Problem::of(step).expect("there were candidates");
        let estimate = estimate::Estimate::new(problem);
        let displacing = Stream::room_beside(step).map_or(0.0, |_| DISPLACING);
        let time = |candidate: &Self| match candidate.0 {
            Way::Pipelined(shape) => estimate.nanoseconds(shape) + displacing,
            Way::Tensor(tiling) => tensor::nanoseconds(problem, tiling),
            Way::Exact(division) => exact::nanoseconds(problem, division),
            Way::Parts(division) => parts::nanoseconds(problem, division),
        };
        candidates.iter().map(time).collect()
    }

    fn emit(&self, step: Step) -> Result<Vec<Launch>, Error> {
        let problem = Problem::of(step).expect("it was a candidate");
        Ok(match self.0 {
            _ if problem.value_depth == 0 => vec![],
            Way::Pipelined(shape) => shape.launches(problem).expect("it was a candidate"),
            Way::Tensor(tiling) => tensor::launch(problem, tiling).into_iter().collect(),
            Way::Exact(division) => vec![exact::launch(problem, division)],
            Way::Parts(division) => vec![parts::launch(problem, division)],
        })
    }
}

#[derive(Clone, Copy)]
struct Problem<'a> {
    step: Step<'a>,
    op: &'a Attention,
    depth: i64,
    /// Of one slice.
    value_depth: i64,
    /// The parts of the values' columns, each of which is an attention of its own with the same scores.
    slices: i64,
}

impl<'a> Problem<'a> {
    fn of(step: Step<'a>) -> Option<Self> {
        let Op::Attention(op) = &step.node().op else { return None };
        let depth_of = |dim: &Dim| dim.as_const().filter(|&depth| depth <= MAX_DEPTH);
        let (depth, value_depth) = (depth_of(&op.q.shape[3])?, depth_of(&op.v.shape[3])?);
        (op.q.expr.dtype() == DType::F32).then_some(Self { step, op, depth, value_depth, slices: 1 })
    }

    /// The number of heads in the whole batch, times their slices.
    fn matrices(&self) -> Dim {
        Dim::product(&self.op.q.shape[..2]) * self.slices
    }

    fn queries(&self) -> &Dim {
        &self.op.q.shape[2]
    }

    fn keys(&self) -> &Dim {
        &self.op.k.shape[2]
    }

    fn tiles(&self, tile_queries: i64) -> Dim {
        self.matrices() * self.queries().ceil_div(tile_queries)
    }

    fn multiprocessors(&self) -> i64 {
        self.step.target.multiprocessors.into()
    }

    /// Adds what every kernel needs, for tiles of `tile_queries` by `tile_keys`, and stores of `piece` columns.
    fn emit_rows(&self, emitter: &mut Emitter, tile_queries: i64, tile_keys: i64, piece: usize) {
        let (node, &Self { op, depth, value_depth, slices, .. }) = (self.step.node(), self);
        let (zero_masked_rows, zero_nan_rows) = (op.zeroed != Zeroed::Never, op.zeroed == Zeroed::Nan);
        emitter.constants(Constants {
            depth,
            value_depth,
            slices,
            tile_queries,
            tile_keys,
            zero_masked_rows,
            zero_nan_rows,
            sink: op.sink.is_some(),
        });
        op.sink.iter().for_each(|sink| emitter.operand("sink", &sink.expr, &Points::own(&sink.shape), 1));
        if zero_nan_rows {
            emitter.operand("value_at", &op.v.expr, &Points::own(&op.v.shape), 1);
        }
        self.emit_extents(emitter);
        emitter.divider("by_query_tiles", &self.queries().ceil_div(tile_queries), &MOST_ITEMS.into());
        emitter.divider("by_heads", &node.shape[1], &MOST_ITEMS.into());
        emitter.stores("store", &node.stores, &Points::own(&node.shape), piece);
    }

    fn emit_extents(&self, emitter: &mut Emitter) {
        emitter.size("queries", self.queries());
        emitter.size("keys", self.keys());
        let visible = Expr::size(score::visible_keys(&self.op.score));
        emitter.operand("visible_keys", &visible, &Points::own(&self.op.score.shape[..3]), 1);
    }
}

fn round_up(number: i64, multiple: i64) -> i64 {
    ceil_div(number, multiple) * multiple
}

fn ceil_div(number: i64, by: i64) -> i64 {
    (number + by - 1) / by
}
