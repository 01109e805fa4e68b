//! A kernel for each primitive.

mod attention;
mod count;
mod ends;
mod exchange;
mod fourier;
mod image;
mod map;
mod nms;
mod norm;
mod product;
mod reduce;
mod scan;
mod scatter;
mod sort;

use std::ops::Range;

use unstall_ir::{DType, Dim, Failure, Graph, Node, Op};

use crate::Error;
use crate::memory::Span;
use crate::threads::Crew;
pub use product::{Weights, codes};

/// The elements that a step holds in scratch space at a time: they stay in the nearest two caches.
const BLOCK: usize = 8192;

/// What a step sees of a call.
pub struct Call<'a> {
    pub symbols: &'a mut [i64],
    /// By value.
    pub spans: &'a [Span],
    pub crew: &'a mut Crew,
}

pub trait Step: Send + Sync {
    /// The bytes that each of its threads needs, at any size.
    fn scratch(&self) -> u64;

    fn max_threads(&self) -> usize {
        usize::MAX
    }

    fn run(&self, call: &mut Call) -> Result<(), Failure>;
}

pub fn compile(graph: &Graph, node: &Node, weights: &Weights) -> Result<Box<dyn Step>, Error> {
    let double = node.op.operands().first().is_some_and(|operand| operand.expr.dtype() == DType::F64);
    Ok(match &node.op {
        Op::Map | Op::LoopStart { .. } | Op::LoopEnd => Box::new(map::Map::new(graph, node)),
        Op::Check { holds, message } => Box::new(count::Check { holds: holds.clone(), message: message.clone() }),
        Op::Reduce { kind, input } => match unstall_rewrite::ends_of(node) {
            Some(numbers) => Box::new(ends::Ends::new(graph, node, &numbers)),
            None => Box::new(reduce::Reduce::new(graph, node, *kind, input)),
        },
        Op::Norm { kind, axes, input } => Box::new(norm::Norm::new(graph, node, *kind, *axes, input)),
        Op::Scan { kind, input } => Box::new(scan::Scan::new(graph, node, *kind, input)),
        Op::Fourier { real, imaginary, inverse } => {
            Box::new(fourier::Fourier::new(graph, node, [real, imaginary], *inverse))
        }
        Op::MatMul { .. } | Op::Conv(_) => product::compile(graph, node, weights)?,
        Op::Attention(op) if double => Box::new(attention::Attention::<f64>::new(graph, node, op)?),
        Op::Attention(op) => Box::new(attention::Attention::<f32>::new(graph, node, op)?),
        Op::Scatter { target, offsets, updates, combine } => {
            Box::new(scatter::Scatter::new(graph, *target, offsets, updates, *combine))
        }
        Op::Exchange { target, offsets, updates } => {
            Box::new(exchange::Exchange::new(graph, node, *target, [offsets, updates]))
        }
        Op::Sort { keys, descending } => Box::new(sort::Sort::new(graph, node, keys, *descending)),
        Op::Compact { mask, count } => Box::new(count::Compact::new(graph, node, mask, *count)),
        Op::Nms(nms) => Box::new(nms::Nms::new(graph, node, nms)),
        Op::Measure { size, symbol } => Box::new(count::Measure::new(graph, node, size, *symbol)),
        Op::Image { file } => Box::new(image::Image::new(graph, node, file)),
        Op::Own(_) => {
            let place = unstall_ir::escaped(node.place());
            return Err(Error::Unsupported(format!(
                "{place}: it is a CUDA kernel, which the CPU cannot run; load the model on a GPU, or define the \
                 operator with `kernel_or`"
            )));
        }
        Op::Recurrence(_) | Op::Segments { .. } | Op::Search { .. } => {
            return Err(Error::Unsupported("the plan is for a GPU".into()));
        }
    })
}

/// Steps that run one after the other.
impl<S: Step> Step for Vec<S> {
    fn scratch(&self) -> u64 {
        self.iter().map(Step::scratch).max().unwrap_or(0)
    }

    fn run(&self, call: &mut Call) -> Result<(), Failure> {
        self.iter().try_for_each(|step| step.run(call))
    }
}

fn size(dim: &Dim, symbols: &[i64]) -> usize {
    dim.eval(symbols, &[]).max(0) as usize
}

fn bound(dim: &Dim) -> usize {
    dim.max_value().max(0) as usize
}

/// Piece number `piece` of `0..total`, cut into pieces of `length`.
fn piece(piece: usize, length: usize, total: usize) -> Range<usize> {
    piece * length..total.min((piece + 1) * length)
}

fn pieces(range: Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(length).map(move |start| start..range.end.min(start + length))
}
