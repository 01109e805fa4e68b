//! Recognises the steps that multiply activations by constant weights, and describes them for the kernels.

use std::ops::Range;

use unstall_ir::{Conv, DType, Dim, Expr, Op, Operand, ValueId};
use unstall_rewrite::Place;

use super::epilogue::Epilogue;
use super::gate::{Gate, Partner};
use super::phases::Phases;
use super::weights::Weights;
use super::{CHUNK_BYTES, MOST};
use crate::Step;
use crate::device::{Multiplied, rows_map};
use crate::emit::Points;
use crate::families::grouped;
use crate::launch::TensorMap;

/// A spatial axis of a convolution.
#[derive(Clone)]
pub struct Axis {
    pub input: Dim,
    pub output: Dim,
    pub pad: Dim,
    pub taps: i64,
    pub stride: i64,
    pub dilation: i64,
}

impl Axis {
    /// Whether this axis's taps can read one tile at several lines: see `gemm_image.cuh`.
    fn can_shift(&self) -> bool {
        self.stride == 1 && (1..=8).contains(&((self.taps - 1).saturating_mul(self.dilation)))
    }

    /// The positions of one line when its taps share a tile. Its padding after may be the next line's padding before.
    pub fn positions(&self) -> Dim {
        let whole = &self.output + (self.taps - 1) * self.dilation;
        let shared = self.pad.minimum(&whole - &self.input - &self.pad).minimum(&whole - &self.output).maximum(0);
        whole - shared
    }
}

/// A convolution of a channels-last image. A matrix is an image with one axis and one tap.
pub struct Product {
    pub element: Multiplied,
    pub image: ValueId,
    /// In elements, as are `pitch` and `channels`.
    pub offset: Dim,
    pub pitch: i64,
    pub channels: i64,
    pub axes: Vec<Axis>,
    pub transposed: bool,
    /// The scalar that positions outside the image read as, unless that is zero.
    pub padding: Option<Expr>,
    pub batch: Dim,
    pub rows: Dim,
    pub weights: Weights,
    gate: Option<Gate>,
    phases: Option<Phases>,
}

/// Whether tensor cores suit a convolution. They take the channels of several groups at once, 16 bytes at a time.
pub fn is_dense_enough(conv: &Conv, dtype: DType) -> bool {
    let [all, own] = [&conv.image, &conv.filter].map(|operand| operand.shape.last());
    let lanes = match dtype {
        DType::Code(_) => return conv.groups == 1,
        _ => (CHUNK_BYTES / dtype.size() as i64).max(8),
    };
    conv.groups == 1 || all.is_some_and(|all| all.is_multiple_of(lanes)) && own.is_some_and(|own| own.min_value() >= 4)
}

impl Product {
    /// One for tensor cores.
    pub fn of(step: Step) -> Option<Self> {
        let product = match &step.node().op {
            Op::MatMul { a, b } => {
                let element = super::operand_type(step, a.view()?.value)?;
                let of = |b: &Operand| Self::of_matrices(step, element, [a, b], false);
                Self::gated(step, b, of).or_else(|| of(b))?
            }
            Op::Conv(conv) if !conv.strides.is_empty() && !grouped::takes(step) => Self::of_conv(step, conv)?,
            _ => return None,
        };
        Self::if_addressable(product, step)
    }

    /// An `F32` product that tensor cores may not take. Only a `Stream` runs it.
    pub fn exact(step: Step) -> Option<Self> {
        let Op::MatMul { a, b } = &step.node().op else { return None };
        let image = a.view()?.value;
        (step.plan.graph[image].dtype == DType::F32 && super::operand_type(step, image).is_none()).then_some(())?;
        let of = |b: &Operand| Self::of_matrices(step, Multiplied::TF32, [a, b], true);
        // The kernel for many rows shares the records, and takes one matrix at a time.
        let is_shared = |gated: &Self| gated.weights.coding().is_none() || !gated.weights.has_partner();
        Self::if_addressable(Self::gated(step, b, of).filter(is_shared).or_else(|| of(b))?, step)
    }

    fn if_addressable(product: Self, step: Step) -> Option<Self> {
        let per_chunk = product.per_chunk();
        let is_small = |axis: &Axis| {
            let reach = axis.output.max_value().max(axis.input.max_value()).saturating_mul(axis.stride);
            let pad = axis.pad.max_value().max(axis.pad.min_value().saturating_abs());
            reach.saturating_add(pad).saturating_add(axis.taps.saturating_mul(axis.dilation)) < MOST / 2
        };
        let positions = product.positions(product.weights.interleaved()).max_value();
        let fits = matches!(step.plan.places[product.image.index()], Place::Arena | Place::Weight)
            && product.offset.is_multiple_of(per_chunk)
            && product.pitch % per_chunk == 0
            && (0..MOST).contains(&product.pitch)
            && positions < MOST
            && positions.saturating_mul(product.weights.columns / 32 + 1) / 64 < MOST
            && step.plan.graph[product.image].max_bytes() / (CHUNK_BYTES as u64) < 1 << 31
            && product.axes.iter().all(is_small);
        fits.then_some(product)
    }

    fn gated(step: Step, b: &Operand, of: impl Fn(&Operand) -> Option<Self>) -> Option<Self> {
        let gate = Gate::of(step)?;
        let own = match &gate.partner {
            Partner::Matrices(both) => {
                let own = of(&both[0])?;
                Self { weights: own.weights.beside(of(&both[1])?.weights)?, ..own }
            }
            Partner::Apart(apart) => of(b).map(|own| Self { weights: own.weights.paired(*apart), ..own })?,
        };
        Some(Self { gate: Some(gate), ..own })
    }

    fn of_matrices(step: Step, element: Multiplied, [a, b]: [&Operand; 2], exact: bool) -> Option<Self> {
        let (weights, last) = (Weights::of_matrix(step, element.weight(), [a, b], exact)?, a.shape.len() - 1);
        let points = Points::merged(&a.shape, [0..last, last..last + 1]);
        Self::of_rows(element, &Operand { expr: a.expr.substitute(&points.index), shape: points.shape }, weights)
    }

    fn of_rows(element: Multiplied, a: &Operand, weights: Weights) -> Option<Self> {
        let (view, rows, channels) = (a.view()?, a.shape[0].clone(), a.shape[1].as_const()?);
        if channels > 1 && !view.strides[1].is(1) {
            return None;
        }
        let pitch = if rows.is(1) { (channels + 15) / 16 * 16 } else { view.strides[0].as_const()? };
        let axis = Axis { input: rows.clone(), output: rows.clone(), pad: 0.into(), taps: 1, stride: 1, dilation: 1 };
        let (image, offset, axes) = (view.value, view.offset, vec![axis]);
        Some(Self {
            element,
            image,
            offset,
            pitch,
            channels,
            axes,
            transposed: false,
            padding: None,
            batch: 1.into(),
            rows,
            weights,
            gate: None,
            phases: None,
        })
    }

    fn of_conv(step: Step, conv: &Conv) -> Option<Self> {
        let (shape, last) = (&step.node().shape, conv.image.shape.len() - 1);
        let (view, filter) = (conv.image.view()?, conv.filter.view()?);
        let element = super::operand_type(step, view.value).filter(|element| is_dense_enough(conv, element.dtype()))?;
        let depth_axes = (1..=last).map(|axis| conv.filter.shape[axis].as_const().zip(filter.strides[axis].as_const()));
        let depth_axes: Vec<(i64, i64)> = depth_axes.collect::<Option<_>>()?;
        let mut weights =
            Weights::new(step, element.weight(), &filter, (&conv.filter.shape[0], &filter.strides[0]), &depth_axes)?;

        let channels = depth_axes[last - 1].0 * conv.groups;
        if conv.groups > 1 {
            weights.join_groups(conv.groups);
        }
        let innermost = (0..last).rfind(|&axis| !conv.image.shape[axis].is(1));
        let pitch = innermost.map_or(Some((channels + 15) / 16 * 16), |axis| view.strides[axis].as_const())?;
        let dense = Dim::strides(&conv.image.shape[..last]).into_iter().map(|pixels| pixels * pitch).chain([1.into()]);
        if !dense.zip(&view.strides).zip(&conv.image.shape).all(|((dense, own), size)| dense == *own || size.is(1)) {
            return None;
        }
        let axis = |axis: usize| Axis {
            input: conv.image.shape[axis + 1].clone(),
            output: shape[axis + 1].clone(),
            pad: conv.pads[axis].clone(),
            taps: depth_axes[axis].0,
            stride: conv.strides[axis],
            dilation: conv.dilations[axis],
        };
        let mut axes: Vec<Axis> = (0..last - 1).map(axis).collect();
        // The sums of codes count the padding between the strides too.
        let by_phases = conv.transposed && conv.groups == 1 && conv.padding.is_none();
        let phases = by_phases.then(|| Phases::of(step.node(), &axes)).flatten();
        let (shape, transposed) = phases.as_ref().map_or((shape, conv.transposed), |own| (&own.node.shape, false));
        if let Some(phases) = &phases {
            weights.divide_taps(&conv.strides);
            axes.clone_from(&phases.axes);
        }
        if step.target.wgmma && !transposed && axes.last()?.can_shift() {
            weights.interleave();
        }
        let (image, offset, batch, rows) = (view.value, view.offset, shape[0].clone(), Dim::product(&shape[..last]));
        Some(Self {
            element,
            image,
            offset,
            pitch,
            channels,
            axes,
            transposed,
            padding: conv.padding.as_ref().map(|padding| padding.expr.clone()),
            batch,
            rows,
            weights,
            gate: None,
            phases,
        })
    }

    /// Those of the plan that it runs.
    pub fn steps(&self, step: Step) -> Range<usize> {
        step.index..step.index + 1 + usize::from(self.gate.is_some())
    }

    pub fn epilogue(&self, step: Step) -> Epilogue {
        if let Some(Phases { node, exists, .. }) = &self.phases {
            return Epilogue::new(step, node, 0, None).only_where(exists);
        }
        let node = self.gate.as_ref().map_or(step.node(), |gate| &gate.node);
        Epilogue::new(step, node, 0, self.gate.as_ref().map(|gate| gate.other))
    }

    /// Whether the stores' expressions may be computed at every row and column, even where nothing is stored.
    pub fn computes_anywhere(&self) -> bool {
        self.phases.as_ref().is_none_or(|Phases { node, exists, .. }| {
            let rows = (1 << (node.shape.len() - 1)) - 1;
            exists.is(1) || node.stores.iter().all(|store| store.expr.axis_mask() & rows == 0)
        })
    }

    /// What tiles count through: the rows, and with more than one shift the padding between their lines.
    pub fn positions(&self, shifts: i64) -> Dim {
        match self.axes.split_last() {
            Some((last, others)) if shifts > 1 => {
                others.iter().fold(&self.batch * last.positions(), |positions, axis| positions * &axis.output)
            }
            _ => self.rows.clone(),
        }
    }

    /// For reports: the type of the weights or of the product, if it is a quantised one.
    pub fn detail(&self) -> String {
        match (self.weights.coding(), self.element.dtype()) {
            (Some(coding), _) => format!(" {} weights", coding.dtype()),
            (_, dtype) if dtype.size() == 1 => format!(" {dtype}"),
            _ if self.weights.parts.is_some() => " in parts".into(),
            _ => String::new(),
        }
    }

    pub fn per_chunk(&self) -> i64 {
        CHUNK_BYTES / self.element.dtype().size() as i64
    }

    /// The map for tiles of this height, if the rows of A are the image's pixels.
    pub fn rows_map(&self, step: Step, height: i64) -> Option<TensorMap> {
        let pointwise = |axis: &Axis| axis.taps == 1 && axis.stride == 1 && axis.pad.is(0) && axis.input == axis.output;
        let is_matrix = self.axes.iter().all(pointwise) && self.weights.band.is_none() && self.pitch >= self.channels;
        rows_map(&step.plan.graph, self.image, self.channels, self.pitch, height).filter(|_| is_matrix)
    }

    /// Whether threads copy A, and not TMA.
    pub fn is_gathered(&self, step: Step) -> bool {
        self.rows_map(step, 1).is_none()
    }
}
