//! Convolutions in one or two dimensions that filter each channel by itself.

use unstall_ir::{Conv, DType, Dim, Expr, Graph, Kind as Part, Node, Op, PackedMatrix, View};
use unstall_rewrite::{Format, Place};

use super::convolution::outputs_last;
use crate::emit::{Emitter, Points, constants, index_of};
use crate::fitted::fitted;
use crate::launch::Launch;
use crate::{Entry, Error, Family, Kind, Step};

const THREADS: i64 = 128;
const MAX_TAPS: i64 = 128;
const MAX_EXTENT: i64 = 3 << 29;
/// Limits on a thread's registers and on its straight-line code.
const MAX_REGISTERS: i64 = 200;
const MAX_INSTRUCTIONS: i64 = 5000;

constants! {
    struct Constants {
        stored: DType,
        index: DType,
        width: i64,
        backwards: bool,
        /// Blocks on a multiprocessor.
        resident: i64,
        /// Whether the constants of the epilogue are the same at every pixel.
        shares_weights: bool,
        tile_y: i64,
        tile_x: i64,
        taps_y: i64,
        taps_x: i64,
        stride_y: i64,
        stride_x: i64,
        dilation_y: i64,
        dilation_x: i64,
    }
}

pub const FAMILY: Entry = Entry::of::<Depthwise>();

/// What a thread owns: see `depthwise.cu`.
#[derive(Clone, Copy, Debug)]
pub struct Depthwise {
    pub tile: [i64; 2],
    pub width: i64,
}

#[derive(Clone)]
struct Axis {
    input: Dim,
    output: Dim,
    pad: Dim,
    /// Of the image in memory.
    pitch: Dim,
    taps: i64,
    stride: i64,
    dilation: i64,
}

impl Axis {
    fn tiles(&self, tile: i64) -> Dim {
        self.output.ceil_div(tile * self.dilation) * self.dilation
    }

    fn span(&self, tile: i64) -> i64 {
        (tile - 1) * self.stride + self.taps
    }
}

struct Problem<'a> {
    step: Step<'a>,
    conv: &'a Conv,
    image: View,
    /// A signal is an image of one line.
    axes: [Axis; 2],
}

fn is_alone(node: &Node, conv: &Conv) -> bool {
    let last = node.shape.len() - 1;
    conv.groups > 1 && node.shape[last].is(conv.groups) && conv.filter.shape[last].is(1) && !conv.transposed
}

/// Whether the image is of integers, whose sums stay below 2^22.
fn sums_exactly(conv: &Conv, dtype: DType) -> bool {
    matches!(dtype, DType::U8 | DType::I8) && Dim::product(&conv.filter.shape[1..]).max_value() <= MAX_TAPS
}

impl<'a> Problem<'a> {
    fn of(step: Step<'a>) -> Option<Self> {
        let (node, Op::Conv(conv)) = (step.node(), &step.node().op) else { return None };
        let (image, last) = (conv.image.view()?, node.shape.len() - 1);
        let axis = |axis: usize| {
            let (input, output) = (conv.image.shape[axis + 1].clone(), node.shape[axis + 1].clone());
            let (pad, pitch) = (conv.pads[axis].clone(), image.strides[axis + 1].clone());
            let (taps, stride, dilation) =
                (conv.filter.shape[axis + 1].as_const()?, conv.strides[axis], conv.dilations[axis]);
            // The kernel counts along an axis in 32 bits.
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
        let dtype = step.plan.graph.factor_type(&conv.image);
        let suits =
            is_alone(node, conv) && image.strides[last].is(1) && (dtype == DType::F32 || sums_exactly(conv, dtype));
        suits.then_some(Self { step, conv, image, axes })
    }

    fn stored(&self) -> DType {
        self.step.plan.graph[self.image.value].dtype
    }

    /// Whether every pack of so many channels is aligned.
    fn allows(&self, width: i64) -> bool {
        let is_callers = matches!(self.step.plan.places[self.image.value.index()], Place::Input(_) | Place::Output(_));
        let (_, strides) = self.image.strides.split_last().expect("an image has channels");
        let aligned = strides.iter().chain([&self.image.offset]).all(|size| size.is_multiple_of(width));
        width == 1
            || !is_callers && aligned && self.conv.groups % width == 0 && width * self.stored().size() as i64 <= 16
    }

    fn items(&self, own: Depthwise) -> Dim {
        &self.step.node().shape[0]
            * self.axes[0].tiles(own.tile[0])
            * self.axes[1].tiles(own.tile[1])
            * (self.conv.groups / own.width)
    }

    /// The sums, two lines of inputs, the weights that several lines of outputs share, and addresses.
    fn registers(&self, Depthwise { tile: [height, length], width }: Depthwise) -> i64 {
        let [y, x] = &self.axes;
        let weights = if height > 1 { ((height - 1) * y.stride + 1).min(y.taps) * x.taps } else { 2 };
        width * (height * length + 3 * x.span(length) / 2 + weights) + 24
    }

    fn inputs(&self, own: Depthwise) -> i64 {
        self.axes[0].span(own.tile[0]) * self.axes[1].span(own.tile[1])
    }

    fn instructions(&self, own: Depthwise) -> i64 {
        let (taps, outputs) = (self.axes[0].taps * self.axes[1].taps, own.tile[0] * own.tile[1]);
        let mut epilogue = 0;
        self.step.node().stores.iter().for_each(|store| store.expr.visit(&mut |_| epilogue += 1));
        let each_input = 3 + own.width * (2 / self.stored().size() as i64);
        60 + outputs * (8 + own.width * (taps + epilogue)) + self.inputs(own) * each_input + 2 * taps
    }

    fn resident(&self, own: Depthwise) -> i64 {
        (512 / self.registers(own)).clamp(2, 8)
    }
}

impl Family for Depthwise {
    const NAME: &'static str = "depthwise";
    const KIND: Kind = Kind::Special;

    fn format(graph: &Graph, node: &Node, dtype: DType) -> Option<Format> {
        let Op::Conv(conv) = &node.op else { return None };
        (is_alone(node, conv) && sums_exactly(conv, dtype) && node.shape.len() <= 4).then_some(())?;
        // Any other zero point would cost a pass for the sums of the windows.
        let weights = PackedMatrix::of(graph, node);
        let middle = |weights: &PackedMatrix| if weights.dtype() == DType::U8 { 128.0 } else { 0.0 };
        let eight_bit = weights.is_none_or(|weights| weights.common_zero() == Some(middle(&weights)));
        Some(Format { eight_bit, ..Format::default() })
    }

    fn candidates(step: Step) -> Vec<Self> {
        let Some(problem) = Problem::of(step) else { return vec![] };
        let sizes = |axis: &Axis, sizes: &[i64]| {
            sizes.iter().copied().filter(|&size| size == 1 || size < 2 * axis.output.max_value()).collect::<Vec<_>>()
        };
        let mut all = Vec::new();
        for width in [1, 2, 4, 8].into_iter().filter(|&width| problem.allows(width)) {
            for height in sizes(&problem.axes[0], &[1, 2, 4, 7]) {
                for length in sizes(&problem.axes[1], &[1, 2, 4, 7, 8]) {
                    all.push(Self { tile: [height, length], width });
                }
            }
        }
        all.retain(|&own| {
            problem.registers(own) <= MAX_REGISTERS
                && (own.tile[0] == 1 || problem.instructions(own) <= MAX_INSTRUCTIONS)
        });
        all
    }

    fn estimates(step: Step, candidates: &[Self]) -> Vec<f64> {
        let Some(problem) = Problem::of(step) else { return vec![] };
        let time = |&own: &Self| {
            let blocks =
                (step.typical(&problem.items(own)) as f64 / THREADS as f64 / f64::from(step.target.multiprocessors))
                    .ceil();
            let threads = blocks * THREADS as f64;
            // On an H100, a 7x7 layer took 31 µs in tiles of 4x4x2, and 39 in the long code of 4x7x2 or 4x8x2.
            let instructions = problem.instructions(own) as f64;
            let excess = (instructions - fitted("depthwise short code", 2500.0)).clamp(0.0, 2500.0);
            let arithmetic = threads * instructions * (1.0 + excess / fitted("depthwise long code", 5000.0))
                / fitted("depthwise instructions", 190.0);
            // A load of fewer than four bytes a thread takes as long as one of four.
            let bytes =
                (own.width * problem.stored().size() as i64).max(4) * (problem.inputs(own) + own.tile[0] * own.tile[1]);
            let waves = (blocks / problem.resident(own) as f64).ceil();
            let waits = waves * fitted("depthwise wait for a line", 150.0) * problem.axes[0].span(own.tile[0]) as f64;
            arithmetic.hypot(threads * bytes as f64 / fitted("depthwise bytes from the cache", 90.0)) + waits
        };
        candidates.iter().map(time).collect()
    }

    fn emit(&self, step: Step) -> Result<Vec<Launch>, Error> {
        let (node, problem) = (step.node(), Problem::of(step).expect("it was a candidate"));
        let (Problem { conv, image, axes: [y, x], .. }, &Self { tile, width }) = (&problem, self);
        let (last, items) = (node.shape.len() - 1, problem.items(*self));
        let varies = |part: &unstall_ir::Expr| {
            matches!(part.kind(), Part::Load { value, .. } if step.plan.places[value.index()] == Place::Weight)
                && part.axis_mask() & ((1 << last) - 1) != 0
        };
        let mut io = Emitter::new(step);
        let filter =
            outputs_last(step, &mut io, &conv.filter, DType::F32).unwrap_or_else(|| conv.filter.expr.cast(DType::F32));
        io.constants(Constants {
            stored: problem.stored(),
            index: index_of(&items),
            width,
            backwards: step.runs_backwards(),
            resident: problem.resident(*self),
            shares_weights: !node.stores.iter().any(|store| store.expr.any(varies)),
            tile_y: tile[0],
            tile_x: tile[1],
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
        for (name, size) in [("items", &items), ("offset", &image.offset), ("picture_stride", &image.strides[0])] {
            io.size(name, size);
        }
        let names =
            [["input_height", "height", "pad_y", "line_stride"], ["input_width", "width", "pad_x", "pixel_stride"]];
        for (names, axis) in names.into_iter().zip([y, x]) {
            names
                .into_iter()
                .zip([&axis.input, &axis.output, &axis.pad, &axis.pitch])
                .for_each(|(name, size)| io.size(name, size));
        }
        io.divider("by_packs", &(conv.groups / width).into(), &items);
        io.divider("by_tiles_across", &x.tiles(tile[1]), &items);
        io.divider("by_tiles_down", &y.tiles(tile[0]), &items);
        let (lines, pixels) = (1..last - 1, last - 1..last);
        io.operand(
            "weight",
            &filter,
            &Points::merged(&conv.filter.shape, [lines.clone(), pixels.clone(), 0..1]),
            width as usize,
        );
        io.stores(
            "store",
            &node.stores,
            &Points::merged(&node.shape, [0..1, lines, pixels, last..last + 1]),
            width as usize,
        );
        let (max_blocks, detail) = (step.grid(&items.ceil_div(THREADS)), format!("{}x{}x{width}", tile[0], tile[1]));
        Ok(vec![Launch { max_blocks, detail, ..io.finish("depthwise.cu", "depthwise", THREADS as u32) }])
    }
}
