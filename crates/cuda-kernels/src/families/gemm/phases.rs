//! Restates a transposed convolution as a plain one, so that no zero between its strides is multiplied.
//!
//! Along an axis, `output + pad = window * stride + phase`. All phases of a window read the same inputs, each through
//! its own taps. So windows are the rows of a product, and its columns run over `[phases.., channels]`. The first and
//! the last window may have phases that lie outside the output.

use unstall_ir::{Dim, Node, Store};

use super::epilogue::RUN;
use super::product::Axis;

pub struct Phases {
    /// The node over `[batch, windows.., columns]`.
    pub node: Node,
    /// Whether the output has a point of `node`. It is the same for a whole run of columns.
    pub exists: Dim,
    pub axes: Vec<Axis>,
}

impl Phases {
    /// Of a transposed convolution, if every phase has as many taps. Zeros for the missing ones would make NaN of an
    /// infinity.
    pub fn of(node: &Node, axes: &[Axis]) -> Option<Self> {
        let channels = node.shape.last()?.as_const().filter(|&channels| channels % RUN as i64 == 0)?;
        let plain: Vec<Axis> = axes.iter().map(windows).collect::<Option<_>>()?;
        let digits: Vec<Dim> = axes.iter().map(|axis| axis.stride.into()).chain([channels.into()]).collect();
        let outputs = plain.iter().map(|axis| axis.output.clone());
        let shape: Vec<Dim> =
            [node.shape[0].clone()].into_iter().chain(outputs).chain([Dim::product(&digits)]).collect();

        let mut index = Dim::axes(&shape);
        let mut phases = Dim::unflatten(&index.pop()?, &digits);
        index.extend(phases.pop());
        let mut exists = Dim::from(1);
        for ((at, axis), phase) in index[1..].iter_mut().zip(axes).zip(phases) {
            *at = &*at * axis.stride + phase - axis.pad.modulo(axis.stride);
            exists = exists.minimum(Dim::from(-1).below(&*at)).minimum(at.below(&axis.output));
        }
        let moved = |store: &Store| Store {
            value: store.value,
            offset: store.offset.substitute(&index),
            expr: store.expr.substitute(&index),
        };
        let node = Node { shape, stores: node.stores.iter().map(moved).collect(), ..node.clone() };
        Some(Self { node, exists, axes: plain })
    }
}

/// The axis of the plain convolution.
fn windows(axis: &Axis) -> Option<Axis> {
    let (stride, taps) = (axis.stride, axis.taps / axis.stride);
    let output = (&axis.output + axis.pad.modulo(stride)).ceil_div(stride);
    // With one window, the epilogue would take a load by position for one by column, and make it for every phase.
    let suits = axis.dilation == 1 && taps * stride == axis.taps && (stride == 1 || output.max_value() > 1);
    let pad = Dim::from(taps - 1) - axis.pad.floor_div(stride);
    suits.then(|| Axis { input: axis.input.clone(), output, pad, taps, stride: 1, dilation: 1 })
}
