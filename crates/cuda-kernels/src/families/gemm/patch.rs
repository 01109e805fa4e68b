//! Writes `gemm_patch.cu`, for convolutions whose weights are few enough to stay in shared memory.

use std::fmt;

use unstall_ir::Dim;

use super::epilogue::Epilogue;
use super::product::{Axis, Product};
use super::{CHUNK_BYTES, GROUP, LINE_BYTES, image};
use crate::Step;
use crate::device::{BARRIER_BYTES, Wgmma, shared_room};
use crate::emit::{Emitter, constants};
use crate::fitted::{fitted, together};
use crate::launch::Launch;

const LINE: i64 = LINE_BYTES / CHUNK_BYTES;
/// The instructions whose pixels are loaded together.
const BATCH: i64 = 4;
/// Bounds the code of a tile, which is written out.
const MOST_INSTRUCTIONS: i64 = 200;
/// What a thread needs besides its sums and early loads.
const WORKING_REGISTERS: i64 = 40 + 8 * BATCH;
const MOST_COLUMN_TILES: i64 = 8;
/// Warpgroups in a block. On an H100, two took up to 1.7 times as long as four.
const TEAMS: [i64; 2] = [3, 4];

constants! {
    struct Constants {
        tile_n: i64,
        teams: i64,
        shared_bytes: i64,
        backwards: bool,
        /// Of a pixel, in chunks.
        channels: i64,
        padded: bool,
        slab_y: i64,
        stack_y: i64,
        stack_x: i64,
        stride_y: i64,
        stride_x: i64,
        span_y: i64,
        span_x: i64,
        phase: i64,
        steps: i64,
        instructions: i64,
        batch: i64,
        pairs: Vec<i64>,
        depth: Vec<i64>,
    }
}

/// Prints as `patch1x2x64*4`: the slabs of a tile, its columns, and the warpgroups of a block.
#[derive(Clone, Copy)]
pub struct Patch {
    stack: [i64; 2],
    columns: i64,
    teams: i64,
}

/// Where the pixels under a tile lie in shared memory: see `gemm_patch.cu`.
struct Layout {
    /// A signal is an image of one line.
    axes: [Axis; 2],
    /// Outputs.
    tile: [i64; 2],
    /// Inputs.
    span: [i64; 2],
    channels: i64,
    phase: i64,
    /// Of the weights, and how many of them take turns.
    steps: i64,
    turns: i64,
}

impl Layout {
    fn new(product: &Product, stack: [i64; 2]) -> Option<Self> {
        let line = || Axis { input: 1.into(), output: 1.into(), pad: 0.into(), taps: 1, stride: 1, dilation: 1 };
        let (axes, slab) = match &product.axes[..] {
            [x] if stack[0] == 1 => ([line(), x.clone()], [1, 64]),
            [y, x] => ([y.clone(), x.clone()], [8, 8]),
            _ => return None,
        };
        let tile = [0, 1].map(|i| slab[i] * stack[i]);
        let span = [0, 1].map(|i| (tile[i] - 1) * axes[i].stride + (axes[i].taps - 1) * axes[i].dilation + 1);
        let (channels, taps) = (product.weights.chunks(), axes[0].taps * axes[1].taps);
        // The patch must be less to load than each tap's rows.
        let pixels = span[0].saturating_mul(span[1]);
        (channels * taps <= 2 * MOST_INSTRUCTIONS && pixels < tile[0] * tile[1] * taps).then_some(())?;
        let phase = (span[1] - 1) / axes[1].stride + 1;
        let (steps, turns) = (product.weights.steps(), product.weights.interleaved());
        Some(Self { axes, tile, span, channels, phase, steps, turns })
    }

    fn chunks(&self) -> i64 {
        self.span[0] * self.phase * self.axes[1].stride * (self.channels | 1)
    }

    /// Where the first output finds a chunk of the weights' depth, unless that is padding: see `gemm_image.cuh`.
    fn place(&self, chunk: i64) -> Option<i64> {
        let ([y, x], step) = (&self.axes, chunk / LINE);
        let rest = step / self.turns * LINE + chunk % LINE;
        let tap = rest / self.channels * self.turns + step % self.turns;
        let (down, along) = (tap / x.taps * y.dilation, tap % x.taps * x.dilation);
        let pixel = (down * x.stride + along % x.stride) * self.phase + along / x.stride;
        (tap < y.taps * x.taps).then(|| pixel * (self.channels | 1) + rest % self.channels)
    }

    /// The first chunk of each instruction.
    fn pairs(&self) -> impl Iterator<Item = i64> {
        (0..self.steps * LINE).step_by(2).filter(|&chunk| self.place(chunk).is_some())
    }

    fn instructions(&self) -> i64 {
        (self.channels * self.axes[0].taps * self.axes[1].taps / self.turns + 1) / 2 * self.turns
    }

    /// Along each axis.
    fn tiles(&self) -> [Dim; 2] {
        [0, 1].map(|i| self.axes[i].output.ceil_div(self.tile[i]))
    }
}

impl Patch {
    pub(super) fn all(step: Step, product: &Product) -> Vec<Self> {
        let (weights, mut all) = (&product.weights, Vec::new());
        if !step.target.wgmma || product.transposed || weights.band.is_some() {
            return all;
        }
        let padded = weights.padded_columns();
        let widths =
            (GROUP..=192).step_by(GROUP as usize).filter(|n| padded % n == 0 && padded / n <= MOST_COLUMN_TILES);
        for stack in [[1, 1], [1, 2], [2, 1], [2, 2], [1, 4]] {
            let Some(layout) = Layout::new(product, stack) else { continue };
            let fits = |own: &Self| {
                own.spare_registers() >= 0
                    && own.slabs() * layout.instructions() <= MOST_INSTRUCTIONS
                    && own.shared_bytes(&layout) <= shared_room(step.target, 1)
            };
            let of_width = |columns| TEAMS.map(move |teams| Self { stack, columns, teams });
            all.extend(widths.clone().flat_map(of_width).filter(fits));
        }
        all
    }

    fn layout(self, product: &Product) -> Layout {
        Layout::new(product, self.stack).expect("it was a candidate")
    }

    fn slabs(self) -> i64 {
        self.stack[0] * self.stack[1]
    }

    fn spare_registers(self) -> i64 {
        512 / self.teams / 8 * 8 - self.slabs() * self.columns / 2 - WORKING_REGISTERS
    }

    fn shared_bytes(self, layout: &Layout) -> i64 {
        layout.steps * self.columns * LINE_BYTES + self.teams * layout.chunks() * CHUNK_BYTES + BARRIER_BYTES
    }

    /// The blocks that take one tile of columns.
    fn blocks(self, step: Step, product: &Product) -> i64 {
        (i64::from(step.target.multiprocessors) * self.columns / product.weights.padded_columns()).max(1)
    }

    /// On the scale of `cost.rs`.
    pub(super) fn nanoseconds(self, step: Step, product: &Product, epilogue: &Epilogue) -> f64 {
        let (layout, n, blocks) = (self.layout(product), self.columns as f64, self.blocks(step, product));
        let tiles: i64 = layout.tiles().iter().chain([&product.batch]).map(|size| step.typical(size)).product();
        let each = (tiles - 1) / blocks + 1;
        let (turns, busy) = (((each - 1) / self.teams + 1) as f64, tiles as f64 / (each * blocks) as f64);

        let instruction = fitted("patch_instruction", 8.0) + fitted("patch_column", 0.26) * n;
        let multiply = (self.slabs() * layout.instructions()) as f64 * instruction;
        let chunks = (layout.span[0] * layout.span[1] * layout.channels) as f64;
        let sums = (64 * self.slabs() * self.columns.min(product.weights.columns)) as f64;
        let issue = fitted("patch_tile", 60.0)
            + fitted("patch_chunk", 0.1) * chunks
            + fitted("patch_sum_instruction", 0.006) * sums * epilogue.instructions;
        let cache = busy
            * (fitted("patch_cached_chunk", 0.3) * chunks + fitted("patch_cached_byte", 0.02) * sums * epilogue.bytes);
        let groups = self.columns / GROUP;
        let late = self.slabs() * (groups - epilogue.groups_ahead(groups, self.spare_registers() / self.slabs()));
        // A warpgroup's steps follow each other, while those of different ones overlap.
        let waits = fitted("patch_latency", 700.0) + fitted("patch_late_load", 200.0) * late as f64;
        let alone = waits + multiply + fitted("patch_lone_issue", 3.0) * issue;
        let shared = (each - 1) as f64 * (together([multiply, issue, cache]) + fitted("patch_turn", 16.0)) + alone;

        let weights = (layout.steps * self.columns * LINE_BYTES) as f64 * fitted("patch_weight_byte", 0.008);
        weights + shared.max(turns * alone) + fitted("patch_start", 309.0)
    }

    pub(super) fn launch(self, step: Step, product: &Product) -> Launch {
        let (mut io, layout) = (Emitter::new(step), self.layout(product));
        let (Layout { axes: [y, x], span, .. }, padded_columns) = (&layout, product.weights.padded_columns());
        io.constants(Constants {
            tile_n: self.columns,
            teams: self.teams,
            shared_bytes: self.shared_bytes(&layout),
            channels: layout.channels,
            backwards: step.runs_backwards(),
            padded: product.padding.is_some(),
            slab_y: layout.tile[0] / self.stack[0],
            stack_y: self.stack[0],
            stack_x: self.stack[1],
            stride_y: y.stride,
            stride_x: x.stride,
            span_y: span[0],
            span_x: span[1],
            phase: layout.phase,
            steps: layout.steps,
            instructions: layout.instructions(),
            batch: BATCH,
            pairs: layout.pairs().collect(),
            depth: layout
                .pairs()
                .flat_map(|first| [first, first + 1])
                .map(|at| layout.place(at).unwrap_or(-1))
                .collect(),
        });
        image::emit_operands(&mut io, product);
        image::emit_address(&mut io, product);
        for (names, axis) in [(["input_height", "height", "pad_y"], y), (["input_width", "width", "pad_x"], x)] {
            names.into_iter().zip([&axis.input, &axis.output, &axis.pad]).for_each(|(name, size)| io.size(name, size));
        }
        let [down, across] = layout.tiles();
        let tiles = &product.batch * &down * &across;
        io.size("tiles", &tiles);
        io.divider("by_tiles_down", &down, &tiles);
        io.divider("by_tiles_across", &across, &tiles);
        io.method(&Wgmma { a_in_registers: true, ..Wgmma::new(product.element, self.columns) }.method("wgmma"));
        let spare = self.spare_registers() / self.slabs();
        product.epilogue(step).emit(&mut io, (self.columns, 1, 1), self.columns / GROUP, spare);
        Launch {
            shared_bytes: self.shared_bytes(&layout) as u32,
            max_blocks: (tiles.max_value().clamp(1, self.blocks(step, product)) * padded_columns / self.columns) as u32,
            detail: format!("{self:?}{}", product.detail()),
            ..io.finish("gemm_patch.cu", "gemm_patch", 128 * self.teams as u32)
        }
    }
}

impl fmt::Debug for Patch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "patch{}x{}x{}*{}", self.stack[0], self.stack[1], self.columns, self.teams)
    }
}
