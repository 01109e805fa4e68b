//! Convolutions in one or two dimensions that filter each channel by itself.

use unstall_ir::{Conv, DType, Dim, Graph, Node, Op, PackedMatrix};
use unstall_rewrite::Format;

use super::convolution::{Axis, Filter, MAX_TAPS, Plane, outputs_last};
use crate::emit::{Emitter, Points, constants, index_of};
use crate::fitted::fitted;
use crate::launch::{Arg, Launch, Memory};
use crate::{Entry, Error, Family, Kind, Step};

const THREADS: i64 = 128;
/// The taps of 8-bit integers that one instruction multiplies.
const QUAD: i64 = 4;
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
        tile_y: i64,
        tile_x: i64,
        /// Whether the image and the filter are 8-bit integers.
        codes: bool,
        channels: i64,
    }
}

pub const FAMILY: Entry = Entry::of::<Depthwise>();

/// What a thread owns: see `depthwise.cu`.
#[derive(Clone, Copy, Debug)]
pub struct Depthwise {
    pub tile: [i64; 2],
    pub width: i64,
}

fn tiles(axis: &Axis, tile: i64) -> Dim {
    axis.output.ceil_div(tile * axis.dilation) * axis.dilation
}

fn span(axis: &Axis, tile: i64) -> i64 {
    (tile - 1) * axis.stride + axis.taps
}

struct Problem<'a> {
    plane: Plane<'a>,
    /// The filter, if it multiplies integers.
    codes: Option<Filter>,
}

fn is_alone(node: &Node, conv: &Conv) -> bool {
    let last = node.shape.len() - 1;
    conv.groups > 1 && node.shape[last].is(conv.groups) && conv.filter.shape[last].is(1) && !conv.transposed
}

fn is_byte(dtype: DType) -> bool {
    matches!(dtype, DType::U8 | DType::I8)
}

impl<'a> Problem<'a> {
    fn of(step: Step<'a>) -> Option<Self> {
        let (graph, plane) = (&step.plan.graph, Plane::of(step).filter(|own| is_alone(step.node(), own.conv))?);
        let codes = match graph.factor_type(&plane.conv.image) {
            DType::F32 => None,
            dtype => Some(
                Filter::of(graph, &plane.conv.filter)
                    .filter(|own| is_byte(dtype) && own.tensor.dtype() == DType::I8)?,
            ),
        };
        Some(Self { plane, codes })
    }

    /// Whether every pack of so many channels is aligned.
    fn allows(&self, width: i64) -> bool {
        let plane = &self.plane;
        width == 1
            || plane.is_aligned(width) && plane.conv.groups % width == 0 && width * plane.stored().size() as i64 <= 16
    }

    fn items(&self, own: Depthwise) -> Dim {
        let Plane { step, conv, axes: [y, x], .. } = &self.plane;
        &step.node().shape[0] * tiles(y, own.tile[0]) * tiles(x, own.tile[1]) * (conv.groups / own.width)
    }

    /// The multiplications for one line of taps.
    fn products(&self) -> i64 {
        let taps = self.plane.axes[1].taps;
        if self.codes.is_some() { (taps - 1) / QUAD + 1 } else { taps }
    }

    /// The sums, two lines of inputs, the weights that several lines of outputs share, and addresses.
    fn registers(&self, Depthwise { tile: [height, length], width }: Depthwise) -> i64 {
        let [y, x] = &self.plane.axes;
        let weights = if height > 1 { ((height - 1) * y.stride + 1).min(y.taps) * self.products() } else { 2 };
        let inputs = if self.codes.is_some() { span(x, length) } else { 3 * span(x, length) / 2 };
        width * (height * length + inputs + weights) + 24
    }

    fn inputs(&self, own: Depthwise) -> i64 {
        span(&self.plane.axes[0], own.tile[0]) * span(&self.plane.axes[1], own.tile[1])
    }

    fn instructions(&self, own: Depthwise) -> i64 {
        let (products, outputs) = (self.plane.axes[0].taps * self.products(), own.tile[0] * own.tile[1]);
        let each_input = 3 + if self.plane.stored().size() <= 2 { own.width } else { 0 };
        let each_output = 8 + own.width * (products + self.plane.epilogue_parts());
        60 + outputs * each_output + self.inputs(own) * each_input + 2 * products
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
        let is_small = node.shape.len() <= 4 && Dim::product(&conv.filter.shape[1..]).max_value() <= MAX_TAPS;
        (is_alone(node, conv) && is_byte(dtype) && is_small).then_some(())?;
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
            for height in sizes(&problem.plane.axes[0], &[1, 2, 4, 7]) {
                for length in sizes(&problem.plane.axes[1], &[1, 2, 4, 7, 8]) {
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
            let bytes = (own.width * problem.plane.stored().size() as i64).max(4)
                * (problem.inputs(own) + own.tile[0] * own.tile[1]);
            let waves = (blocks / problem.resident(own) as f64).ceil();
            let waits =
                waves * fitted("depthwise wait for a line", 150.0) * span(&problem.plane.axes[0], own.tile[0]) as f64;
            arithmetic.hypot(threads * bytes as f64 / fitted("depthwise bytes from the cache", 90.0)) + waits
        };
        candidates.iter().map(time).collect()
    }

    fn emit(&self, step: Step) -> Result<Vec<Launch>, Error> {
        let (problem, mut io) = (Problem::of(step).expect("it was a candidate"), Emitter::new(step));
        let (Problem { plane, codes }, &Self { tile, width }) = (&problem, self);
        let (Plane { conv, axes: [y, x], .. }, last, items) =
            (plane, step.node().shape.len() - 1, problem.items(*self));
        io.constants(Constants {
            stored: plane.stored(),
            index: index_of(&items),
            width,
            backwards: step.runs_backwards(),
            resident: problem.resident(*self),
            tile_y: tile[0],
            tile_x: tile[1],
            codes: codes.is_some(),
            channels: conv.groups,
        });
        if let Some(filter) = codes {
            let [quad, tap] = filter.runs(last - 1, QUAD);
            let order = (1..last - 1).map(|line| filter.all(line)).chain([quad, filter.all(0), tap]).collect();
            io.argument("const u32*", "quads", Arg::Address(Memory::Packed(filter.packed(DType::I8, order))));
        } else {
            let packed = outputs_last(step, &mut io, &conv.filter, DType::F32);
            let filter = packed.unwrap_or_else(|| conv.filter.expr.cast(DType::F32));
            let points = Points::merged(&conv.filter.shape, [1..last - 1, last - 1..last, 0..1]);
            io.operand("weight", &filter, &points, width as usize);
        }
        plane.emit(&mut io, width as usize);
        io.size("items", &items);
        io.divider("by_packs", &(conv.groups / width).into(), &items);
        io.divider("by_tiles_across", &tiles(x, tile[1]), &items);
        io.divider("by_tiles_down", &tiles(y, tile[0]), &items);
        let (max_blocks, detail) = (step.grid(&items.ceil_div(THREADS)), format!("{}x{}x{width}", tile[0], tile[1]));
        Ok(vec![Launch { max_blocks, detail, ..io.finish("depthwise.cu", "depthwise", THREADS as u32) }])
    }
}
