//! The image of a convolution in one or two dimensions, for kernels that take it in rectangles.

use unstall_ir::{Conv, DType, Dim, Expr, Kind, Op, View};
use unstall_rewrite::Place;

use crate::Step;
use crate::emit::{Emitter, Points, constants};

pub const MAX_TAPS: i64 = 128;
/// The kernels count along an axis in 32 bits.
const MAX_EXTENT: i64 = 3 << 29;

constants! {
    struct Constants {
        /// Whether the constants of the epilogue are the same at every pixel.
        shares_weights: bool,
        taps_y: i64,
        taps_x: i64,
        stride_y: i64,
        stride_x: i64,
        dilation_y: i64,
        dilation_x: i64,
    }
}

#[derive(Clone)]
pub struct Axis {
    input: Dim,
    pub output: Dim,
    pad: Dim,
    /// Of the image in memory.
    pitch: Dim,
    pub taps: i64,
    pub stride: i64,
    pub dilation: i64,
}

/// Channels last. A signal is an image of one line.
pub struct Plane<'a> {
    pub step: Step<'a>,
    pub conv: &'a Conv,
    pub image: View,
    pub axes: [Axis; 2],
}

impl<'a> Plane<'a> {
    pub fn of(step: Step<'a>) -> Option<Self> {
        let (node, Op::Conv(conv)) = (step.node(), &step.node().op) else { return None };
        let (image, last) = (conv.image.view()?, node.shape.len() - 1);
        let axis = |axis: usize| {
            let (input, output) = (conv.image.shape[axis + 1].clone(), node.shape[axis + 1].clone());
            let (pad, pitch) = (conv.pads[axis].clone(), image.strides[axis + 1].clone());
            let (taps, stride, dilation) =
                (conv.filter.shape[axis + 1].as_const()?, conv.strides[axis], conv.dilations[axis]);
            let small = [&input, &(&output * stride), &pad]
                .iter()
                .all(|size| size.max_value().max(-size.min_value()) < MAX_EXTENT);
            let fits = small && (1..=MAX_TAPS).contains(&taps) && stride <= 8 && dilation <= 1 << 16;
            fits.then_some(Axis { input, output, pad, pitch, taps, stride, dilation })
        };
        let line =
            Axis { input: 1.into(), output: 1.into(), pad: 0.into(), pitch: 0.into(), taps: 1, stride: 1, dilation: 1 };
        let axes = match last {
            2 => [line, axis(0)?],
            3 => [axis(0)?, axis(1)?],
            _ => return None,
        };
        (!conv.transposed && image.strides[last].is(1)).then_some(Self { step, conv, image, axes })
    }

    pub fn stored(&self) -> DType {
        self.step.plan.graph[self.image.value].dtype
    }

    /// Whether every pixel is known to start at a multiple of so many elements.
    pub fn is_aligned(&self, elements: i64) -> bool {
        let is_callers = matches!(self.step.plan.places[self.image.value.index()], Place::Input(_) | Place::Output(_));
        let (_, strides) = self.image.strides.split_last().expect("an image has channels");
        !is_callers && strides.iter().chain([&self.image.offset]).all(|size| size.is_multiple_of(elements))
    }

    /// The parts of the stores' expressions, for estimates.
    pub fn epilogue_parts(&self) -> i64 {
        let mut parts = 0;
        self.step.node().stores.iter().for_each(|store| store.expr.visit(&mut |_| parts += 1));
        parts
    }

    /// The image and its `padding()`, the sizes of both axes, and `store(picture, y, x, channel)` for `width` channels.
    pub fn emit(&self, io: &mut Emitter, width: usize) {
        let (Self { step, conv, image, axes: [y, x] }, node) = (self, self.step.node());
        let last = node.shape.len() - 1;
        let varies = |part: &Expr| {
            matches!(part.kind(), Kind::Load { value, .. } if step.plan.places[value.index()] == Place::Weight)
                && part.axis_mask() & ((1 << last) - 1) != 0
        };
        io.constants(Constants {
            shares_weights: !node.stores.iter().any(|store| store.expr.any(varies)),
            taps_y: y.taps,
            taps_x: x.taps,
            stride_y: y.stride,
            stride_x: x.stride,
            dilation_y: y.dilation,
            dilation_x: x.dilation,
        });
        io.pointer("image", image.value);
        let padding = conv.padding.as_ref().map_or(Expr::number(DType::I32, 0.0), |own| own.expr.cast(DType::I32));
        io.operand("padding", &padding, &Points::own(&[]), 1);
        io.size("offset", &image.offset);
        io.size("picture_stride", &image.strides[0]);
        let names =
            [["input_height", "height", "pad_y", "line_stride"], ["input_width", "width", "pad_x", "pixel_stride"]];
        for (names, axis) in names.into_iter().zip([y, x]) {
            let sizes = [&axis.input, &axis.output, &axis.pad, &axis.pitch];
            names.into_iter().zip(sizes).for_each(|(name, size)| io.size(name, size));
        }
        let points = Points::merged(&node.shape, [0..1, 1..last - 1, last - 1..last, last..last + 1]);
        io.stores("store", &node.stores, &points, width);
    }
}
