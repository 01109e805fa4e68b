//! A convolution of an image that repeats each pixel is a transposed convolution of the small image, whose taps are
//! sums of the old ones. A 3x3 filter over a doubled image then takes four taps for each output, and not nine.

use unstall_ir::{Conv, Dim, Graph, Op, Operand};

use super::{Weights, derived};
use crate::analysis::{are_equal, as_view};

/// The kernels skip the zeros between strides if the channels are a multiple of this.
const RUN: i64 = 8;
const MOST_FACTOR: i64 = 4;

pub fn fold_into_convolutions(graph: &mut Graph) {
    for position in 0..graph.nodes.len() {
        let Op::Conv(conv) = &graph.nodes[position].op else { continue };
        let Some((image, factors)) = repeated(graph, conv) else { continue };
        let Some(weights) = Weights::of(graph, &conv.filter) else { continue };
        let taps: Vec<i64> = weights.axes[1..=factors.len()].iter().map(|axis| axis.0).collect();
        if weights.axes[0].0 % RUN != 0 || taps.iter().zip(&factors).any(|(taps, factor)| (taps - 1) % factor != 0) {
            continue;
        }
        let pads = conv.pads.iter().zip(&taps).map(|(pad, taps)| Dim::from(taps - 1) - pad).collect();
        let conv = Conv { image, pads, strides: factors.clone(), transposed: true, ..Conv::clone(conv) };
        let old: Vec<usize> = weights.axes.iter().map(|axis| axis.0 as usize).collect();
        let mut shape = old.clone();
        shape[1..].iter_mut().zip(&factors).for_each(|(taps, &factor)| *taps += factor as usize - 1);
        let filter = graph.constant(derived(weights.tensor.dtype(), shape, move || {
            let along = |numbers, (axis, &factor): (usize, &i64)| {
                summed(numbers, old[axis + 1], factor as usize, old[axis + 2..].iter().product())
            };
            factors.iter().enumerate().fold(weights.numbers(), along)
        }));
        graph.nodes[position].op = Op::Conv(Box::new(Conv { filter: graph.operand(filter), ..conv }));
    }
}

/// The small image, and how often each of its pixels is repeated along each axis.
fn repeated(graph: &Graph, conv: &Conv) -> Option<(Operand, Vec<i64>)> {
    let is_plain = conv.strides.iter().chain(&conv.dilations).chain([&conv.groups]).all(|&number| number == 1);
    let (source, index) =
        as_view(&conv.image.expr).filter(|_| is_plain && !conv.transposed && conv.padding.is_none())?;
    let (mut shape, axes) = (conv.image.shape.clone(), Dim::axes(&conv.image.shape));
    let mut factors = Vec::new();
    for axis in 1..shape.len() - 1 {
        let mut along = index.iter().zip(&graph[source].shape).filter(|(at, _)| at.axis_mask() >> axis & 1 == 1);
        let (Some((at, extent)), None) = (along.next(), along.next()) else { return None };
        let factor = (2..=MOST_FACTOR).find(|&factor| *at == axes[axis].floor_div(factor));
        if let Some(factor) = factor {
            are_equal(graph, &shape[axis], &(extent * factor)).then(|| shape[axis] = extent.clone())?;
        }
        factors.push(factor.unwrap_or(1));
    }
    let mut first = Dim::axes(&shape);
    first[1..].iter_mut().zip(&factors).for_each(|(at, &factor)| *at = &*at * factor);
    let image = Operand { shape, expr: conv.image.expr.substitute(&first) };
    factors.iter().any(|&factor| factor > 1).then_some((image, factors))
}

/// From `[outer, taps, inner]`, the taps in reverse, summed over each window of `factor` that touches them.
fn summed(numbers: Vec<f32>, taps: usize, factor: usize, inner: usize) -> Vec<f32> {
    let wider = taps + factor - 1;
    let mut sums = vec![0.0; numbers.len() / taps * wider];
    for (at, from) in numbers.chunks(inner.max(1)).enumerate() {
        let first = at / taps * wider + taps - 1 - at % taps;
        for to in sums[first * inner..].chunks_mut(inner).take(factor) {
            to.iter_mut().zip(from).for_each(|(sum, number)| *sum += number);
        }
    }
    sums
}
