//! Convolutions on tensor cores whose groups are narrower than a tile of `gemm`, or end inside one.

use std::fmt;

use unstall_ir::{Conv, DType, Dim, Graph, Node, Op};
use unstall_rewrite::Format;

use super::convolution::{Filter, Plane};
use crate::abi::{PERMUTED_COLUMNS, RUN_COLUMNS};
use crate::device::{CHUNK_BYTES, Multiplied, shared_room};
use crate::emit::{Emitter, constants};
use crate::fitted::{fitted, together};
use crate::launch::{Arg, Launch, Memory};
use crate::{Entry, Error, Family, Kind, Step};

/// The columns of one instruction.
const OCTET: i64 = 8;
/// The shortest copy.
const LEAST_PIECE_BYTES: i64 = 8;
/// Deeper weights leave little room for patches. On an H200, `F16` groups of 63 chunks ran at 190 TFLOP/s, and those
/// of 126 at 140, where a band of two groups wastes only half of the tensor cores.
const MOST_DEPTH_CHUNKS: i64 = 72;
const TILES: [[i64; 2]; 5] = [[4, 8], [8, 8], [8, 16], [16, 8], [16, 16]];
const SMALLEST: Grouped = Grouped { tile: TILES[0], columns: OCTET, warp_columns: OCTET };
/// What that may take. Every card has this much.
const LEAST_SHARED_BYTES: i64 = 60 << 10;
const MOST_WARPS: i64 = 12;
/// Of a thread.
const MOST_SUMS: i64 = 112;
/// What it needs besides its sums and the weights of a step.
const WORKING_REGISTERS: i64 = 56;
/// The kernel counts them in 32 bits.
const MOST_ITEMS: i64 = 3 << 29;

constants! {
    struct Constants {
        element: DType,
        group_columns: i64,
        group_bytes: i64,
        piece_bytes: i64,
        block_columns: i64,
        warp_columns: i64,
        /// Of `block_columns` each.
        sets: i64,
        slabs: i64,
        teams: i64,
        resident: i64,
        shared_bytes: i64,
        span_y: i64,
        span_x: i64,
    }
}

pub const FAMILY: Entry = Entry::of::<Grouped>();

/// Prints as `8x16x96/24`: the lines, pixels and columns of a block, and the columns of a warp.
#[derive(Clone, Copy)]
pub struct Grouped {
    tile: [i64; 2],
    columns: i64,
    warp_columns: i64,
}

/// The sizes of one group.
#[derive(Clone, Copy)]
struct Group {
    columns: i64,
    /// Of a pixel.
    bytes: i64,
    taps: i64,
}

impl Group {
    fn of(node: &Node, conv: &Conv, dtype: DType) -> Option<Self> {
        let size = |dim: &Dim| dim.as_const().filter(|size| (1..=1 << 16).contains(size));
        let [outputs, tall, wide, channels] = &conv.filter.shape[..] else { return None };
        let (columns, bytes) = (size(outputs)? / conv.groups, size(channels)? * dtype.size() as i64);
        let own = Self { columns, bytes, taps: size(tall)? * size(wide)? };
        // The rest of a float's chunk could be NaN.
        let piece = if dtype.is_narrow() { CHUNK_BYTES } else { LEAST_PIECE_BYTES };
        let suits = (dtype.is_narrow() || matches!(dtype, DType::U8 | DType::I8))
            && conv.groups > 1
            && !conv.transposed
            && (columns % PERMUTED_COLUMNS != 0 || bytes % CHUNK_BYTES != 0)
            && columns % OCTET == 0
            && bytes % piece == 0
            && own.depth() <= MOST_DEPTH_CHUNKS
            && node.shape[1..3].iter().all(|side| side.max_value() >= SMALLEST.tile[0]);
        suits.then_some(own)
    }

    /// Of a pixel.
    fn chunks(self) -> i64 {
        (self.bytes - 1) / CHUNK_BYTES + 1
    }

    /// In chunks.
    fn depth(self) -> i64 {
        self.taps * self.chunks()
    }
}

struct Problem<'a> {
    plane: Plane<'a>,
    group: Group,
    element: Multiplied,
    filter: Filter,
}

impl<'a> Problem<'a> {
    fn of(step: Step<'a>) -> Option<Self> {
        let plane = Plane::of(step)?;
        let (conv, dtype) = (plane.conv, plane.stored());
        let (group, element) = (Group::of(step.node(), conv, dtype)?, Multiplied::of(dtype)?);
        let own = Self { plane, group, element, filter: Filter::of(&step.plan.graph, &conv.filter)? };
        let fits = step.target.multiplies(dtype)
            && [element.weight(), DType::F32].contains(&own.filter.tensor.dtype())
            && own.is_aligned(LEAST_PIECE_BYTES)
            && own.shared_bytes(SMALLEST) <= LEAST_SHARED_BYTES
            && own.items(SMALLEST).max_value() < MOST_ITEMS;
        fits.then_some(own)
    }

    /// Whether each group of each pixel starts at a multiple of so many bytes.
    fn is_aligned(&self, bytes: i64) -> bool {
        self.group.bytes % bytes == 0 && self.plane.is_aligned(bytes / self.plane.stored().size() as i64)
    }

    fn piece_bytes(&self) -> i64 {
        if self.is_aligned(CHUNK_BYTES) { CHUNK_BYTES } else { LEAST_PIECE_BYTES }
    }

    fn columns(&self) -> i64 {
        self.group.columns * self.plane.conv.groups
    }

    /// Those that a block reads.
    fn groups(&self, own: Grouped) -> i64 {
        (own.columns / self.group.columns).max(1)
    }

    /// The inputs under a tile.
    fn span(&self, own: Grouped) -> [i64; 2] {
        let axes = &self.plane.axes;
        [0, 1].map(|i| (own.tile[i] - 1) * axes[i].stride + (axes[i].taps - 1) * axes[i].dilation + 1)
    }

    fn shared_bytes(&self, own: Grouped) -> i64 {
        let ([lines, pixels], stride) = (self.span(own), self.plane.axes[1].stride);
        let patch = lines * ((pixels - 1) / stride + 1) * stride * ((self.groups(own) * self.group.chunks()) | 1);
        let sums = 2 * (own.tile[0] * own.tile[1] * ((own.columns / OCTET) | 1) + 4);
        (own.columns * self.group.depth() + patch + sums) * CHUNK_BYTES
    }

    /// The blocks on a multiprocessor.
    fn resident(&self, own: Grouped) -> i64 {
        let registers = own.sums() + own.warp_columns / 2 + WORKING_REGISTERS;
        let most = ((512 / registers * 4).min(32) / own.warps()).min(16);
        (1..=most).rfind(|&count| self.shared_bytes(own) <= shared_room(self.plane.step.target, count)).unwrap_or(0)
    }

    fn tiles(&self, own: Grouped) -> [Dim; 2] {
        [0, 1].map(|i| self.plane.axes[i].output.ceil_div(own.tile[i]))
    }

    /// Each is a tile of one set of columns.
    fn items(&self, own: Grouped) -> Dim {
        Dim::product(&self.tiles(own)) * &self.plane.step.node().shape[0] * (self.columns() / own.columns)
    }

    /// At most as many as the card holds, and if it can a multiple of the sets, so that each keeps its weights.
    fn blocks(&self, own: Grouped) -> i64 {
        let held = i64::from(self.plane.step.target.multiprocessors) * self.resident(own);
        let sets = self.columns() / own.columns;
        if held < sets { held } else { held / sets * sets }
    }

    fn nanoseconds(&self, own: Grouped, epilogue_parts: f64) -> f64 {
        let (step, group) = (self.plane.step, self.group);
        let items = step.typical(&self.items(own));
        let blocks = self.blocks(own).min(items);
        let [each, beside] = [items, blocks].map(|all| ((all - 1) / i64::from(step.target.multiprocessors) + 1) as f64);
        let (turns, warps) = (((items - 1) / blocks + 1) as f64, own.warps() as f64);

        let (steps, slabs, octets) = ((group.depth() + 1) / 2, own.tile[0] / 2, own.warp_columns / OCTET);
        let one_step = together([
            fitted("grouped matrices", 1.2) * (2 * slabs + octets) as f64,
            fitted("grouped product", 1.08) * (slabs * octets) as f64,
        ]);
        let (inputs, outputs) = (self.span(own).iter().product::<i64>(), own.tile[0] * own.tile[1]);
        let pieces = inputs * self.groups(own) * group.bytes / self.piece_bytes();
        let each_sum = fitted("grouped sum", 0.0185) + fitted("grouped sum instruction", 0.00148) * epilogue_parts;
        let item = warps * steps as f64 * one_step
            + fitted("grouped piece", 0.0667) * pieces as f64
            + fitted("grouped pixel", 0.556) * (inputs + outputs) as f64
            + each_sum * (outputs * own.columns) as f64;
        let alone = fitted("grouped latency", 1360.0) + fitted("grouped lone warp", 2.82) * item / warps;
        let weights = beside * (own.columns * group.depth()) as f64 * fitted("grouped weight chunk", 0.2);
        weights + together([each * item, turns * alone])
    }
}

/// Whether a step is this family's. That depends on no size class, so its weights are packed in one way alone.
pub fn takes(step: Step) -> bool {
    Problem::of(step).is_some()
}

impl Grouped {
    fn warps(self) -> i64 {
        self.columns / self.warp_columns * self.tile[1] / 8
    }

    /// Those of a thread.
    fn sums(self) -> i64 {
        self.tile[0] * self.warp_columns / 4
    }
}

impl Family for Grouped {
    const NAME: &'static str = "grouped";
    const KIND: Kind = Kind::Special;

    fn format(graph: &Graph, node: &Node, dtype: DType) -> Option<Format> {
        let Op::Conv(conv) = &node.op else { return None };
        Group::of(node, conv, dtype)?;
        let is_constant = conv.filter.expr.reads().into_iter().all(|value| graph[value].constant.is_some());
        is_constant.then_some(Format { fixed_address: true, alignment: Some(8), eight_bit: dtype.size() == 1 })
    }

    fn candidates(step: Step) -> Vec<Self> {
        let Some(problem) = Problem::of(step) else { return vec![] };
        let (group, mut all) = (problem.group.columns, Vec::new());
        for warp_columns in (OCTET..=group.min(MOST_SUMS)).step_by(OCTET as usize).filter(|own| group % own == 0) {
            let widths = (1..=MOST_WARPS).map(|warps| warps * warp_columns);
            let widths = widths.filter(|own| group % own == 0 || own % group == 0 && problem.columns() % own == 0);
            all.extend(widths.flat_map(|columns| TILES.map(|tile| Self { tile, columns, warp_columns })));
        }
        all.retain(|&own| own.warps() <= MOST_WARPS && own.sums() <= MOST_SUMS && problem.resident(own) > 0);
        all
    }

    fn estimates(step: Step, candidates: &[Self]) -> Vec<f64> {
        let problem = Problem::of(step).expect("there were candidates");
        let epilogue_parts = problem.plane.epilogue_parts() as f64;
        candidates.iter().map(|&own| problem.nanoseconds(own, epilogue_parts)).collect()
    }

    fn emit(&self, step: Step) -> Result<Vec<Launch>, Error> {
        let (problem, mut io) = (Problem::of(step).expect("it was a candidate"), Emitter::new(step));
        let Problem { plane, group, element, filter } = &problem;
        let ([span_y, span_x], shared_bytes) = (problem.span(*self), problem.shared_bytes(*self));
        io.constants(Constants {
            element: element.dtype(),
            group_columns: group.columns,
            group_bytes: group.bytes,
            piece_bytes: problem.piece_bytes(),
            block_columns: self.columns,
            warp_columns: self.warp_columns,
            sets: problem.columns() / self.columns,
            slabs: self.tile[0] / 2,
            teams: self.tile[1] / 8,
            resident: problem.resident(*self),
            shared_bytes,
            span_y,
            span_x,
        });
        let [chunk, channel] = filter.runs(3, CHUNK_BYTES / element.dtype().size() as i64);
        let [octet, column] = filter.runs(0, OCTET);
        let weights =
            filter.packed(element.weight(), vec![octet, filter.all(1), filter.all(2), chunk, column, channel]);
        io.argument("const uint4*", "weights", Arg::Address(Memory::Packed(weights)));
        plane.emit(&mut io, RUN_COLUMNS);
        let (items, [down, across]) = (problem.items(*self), problem.tiles(*self));
        io.size("items", &items);
        io.divider("by_tiles_down", &down, &items);
        io.divider("by_tiles_across", &across, &items);
        Ok(vec![Launch {
            shared_bytes: shared_bytes as u32,
            max_blocks: items.max_value().clamp(1, problem.blocks(*self)) as u32,
            detail: format!("{self:?}"),
            ..io.finish("grouped.cu", "grouped", 32 * self.warps() as u32)
        }])
    }
}

impl fmt::Debug for Grouped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}x{}/{}", self.tile[0], self.tile[1], self.columns, self.warp_columns)
    }
}
