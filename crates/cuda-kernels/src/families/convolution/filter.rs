//! Packs a constant filter in the order that a kernel reads it.

use std::sync::Arc;

use unstall_ir::{DType, Dim, Expr, Graph, Operand, Scalar, Tensor, ValueId};

use crate::Step;
use crate::emit::Emitter;
use crate::launch::Packed;

/// A constant `[outputs, taps.., channels]`.
#[derive(Clone)]
pub struct Filter {
    value: ValueId,
    pub tensor: Tensor,
    start: i64,
    extents: Vec<i64>,
    strides: Vec<i64>,
}

/// An axis of a packed filter: `count` positions, which lie `apart` along the filter's axis `along`.
#[derive(Clone, Copy, Debug)]
pub struct Digit {
    pub along: usize,
    pub count: i64,
    pub apart: i64,
}

impl Filter {
    pub fn of(graph: &Graph, filter: &Operand) -> Option<Self> {
        let (view, numbers) = (filter.view()?, |dims: &[Dim]| dims.iter().map(Dim::as_const).collect::<Option<_>>());
        let (tensor, start) = (graph[view.value].constant.clone()?, view.offset.as_const()?);
        Some(Self {
            value: view.value,
            tensor,
            start,
            extents: numbers(&filter.shape)?,
            strides: numbers(&view.strides)?,
        })
    }

    /// An axis whole.
    pub fn all(&self, along: usize) -> Digit {
        Digit { along, count: self.extents[along], apart: 1 }
    }

    /// An axis in runs of `length`: which run, and where in it. Zeros fill the last.
    pub fn runs(&self, along: usize, length: i64) -> [Digit; 2] {
        let count = (self.extents[along] + length - 1) / length;
        [Digit { along, count, apart: length }, Digit { along, count: length, apart: 1 }]
    }

    /// As `dtype`, with the outermost axis first.
    pub fn packed(&self, dtype: DType, order: Vec<Digit>) -> Packed {
        let Self { value, tensor, start, extents, strides } = self.clone();
        let key = format!("{value:?} at {start} as {dtype}{extents:?} by {strides:?} in {order:?}");
        let count = order.iter().map(|digit| digit.count).product::<i64>() as usize;
        let pack = move || {
            let mut index = vec![0; extents.len()];
            let element = |position: usize| {
                index.fill(0);
                order.iter().rfold(position as i64, |rest, digit| {
                    index[digit.along] += rest % digit.count * digit.apart;
                    rest / digit.count
                });
                if index.iter().zip(&extents).any(|(at, extent)| at >= extent) {
                    return Scalar::of(dtype.computed(), 0.0);
                }
                let at = start + index.iter().zip(&strides).map(|(at, stride)| at * stride).sum::<i64>();
                tensor.get(at as usize).cast(tensor.dtype().computed(), dtype.computed())
            };
            Tensor::from_fn(dtype, vec![count], element).bytes().to_vec()
        };
        Packed { key, bytes: (count * dtype.size()) as u64, pack: Arc::new(pack) }
    }
}

/// A constant filter, repacked with its output channels adjacent, as `dtype`.
pub fn outputs_last(step: Step, io: &mut Emitter, filter: &Operand, dtype: DType) -> Option<Expr> {
    let own = Filter::of(&step.plan.graph, filter)?;
    if step.node().exprs().flat_map(Expr::reads).filter(|&value| value == own.value).count() > 1 {
        return None;
    }
    let order = (1..filter.shape.len()).chain([0]).map(|axis| own.all(axis)).collect();
    io.repack(own.value, dtype, own.packed(dtype, order));
    let (mut axes, mut shape) = (Dim::axes(&filter.shape), filter.shape.clone());
    axes.rotate_left(1);
    shape.rotate_left(1);
    Some(Expr::load(own.value, dtype, Dim::flatten(&axes, &shape), None))
}
