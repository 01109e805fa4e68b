//! Writes `gemm_mma.cu`, for a product with packed weights or for two batches of matrices: its shapes, and what each costs.

use std::fmt;

use unstall_ir::Dim;

use super::batches::Batches;
use super::epilogue::Epilogue;
use super::product::Product;
use super::{GROUP, LINE_BYTES, depth_of, image, wgmma};
use crate::Step;
use crate::device::shared_room;
use crate::emit::{Emitter, constants};
use crate::fitted::{fitted, together};
use crate::launch::Launch;

constants! {
    struct Constants {
        tile_m: i64,
        tile_n: i64,
        warp_m: i64,
        warp_n: i64,
        resident: i64,
        stages: i64,
        held_stages: i64,
        shared_bytes: i64,
        gathered: bool,
        guarded: bool,
        /// Whether what the stores load is fetched before the products, and not after them.
        fetches_first: bool,
        most_upcoming_bytes: i64,
        /// Of packed weights.
        steps: Option<i64>,
    }
}

/// The rows and columns of a block's tile and of a warp's part of it, and the warps that share the depth.
const TILES: [[i64; 5]; 17] = [
    [256, 128, 64, 64, 1],
    [128, 256, 64, 64, 1],
    [192, 128, 48, 64, 1],
    [128, 192, 32, 96, 1],
    [128, 128, 32, 64, 1],
    [128, 96, 32, 96, 1],
    [96, 128, 48, 64, 2],
    [128, 64, 32, 64, 1],
    [128, 64, 32, 32, 1],
    [64, 128, 32, 64, 1],
    [96, 64, 48, 32, 2],
    [64, 64, 32, 32, 1],
    [64, 64, 32, 32, 2],
    [128, 32, 32, 32, 1],
    [64, 32, 32, 32, 4],
    [32, 64, 32, 32, 4],
    [32, 32, 16, 32, 4],
];
const MOST_STAGES: i64 = 8;
/// What a thread needs besides its sums, its fragments and its rows of the image.
const WORKING_REGISTERS: i64 = 28;
/// The most weights that one block brings into the L2 cache for the next product.
const MOST_UPCOMING_BYTES: i64 = 96 << 10;
/// Their L2 caches have 6 MB at most, which the product in hand needs.
const SMALL_CACHE_ARCHS: [u32; 3] = [75, 86, 87];

/// Prints as `128x64/2w32x64r2`.
#[derive(Clone, Copy)]
pub struct Shape {
    m: i64,
    n: i64,
    warp_m: i64,
    warp_n: i64,
    split: i64,
    /// Blocks that fit on a multiprocessor.
    resident: i64,
}

impl Shape {
    fn warps(self) -> i64 {
        self.m / self.warp_m * (self.n / self.warp_n) * self.split
    }

    /// Of one thread.
    fn registers(self) -> i64 {
        (2048 / (self.warps() * self.resident) / 8 * 8).min(255)
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let split = if self.split > 1 { format!("/{}", self.split) } else { String::new() };
        write!(f, "{}x{}{split}w{}x{}r{}", self.m, self.n, self.warp_m, self.warp_n, self.resident)
    }
}

/// A product, which has no `Product` if it is one of two batches.
pub struct Problem<'a> {
    step: Step<'a>,
    product: Option<&'a Product>,
    /// The typical ones.
    steps: i64,
    /// Of a column in one step, as it is loaded.
    column_bytes: i64,
    coded: bool,
    /// The lines of a column in one step, as they are multiplied.
    parts: i64,
}

impl<'a> Problem<'a> {
    pub fn new(step: Step<'a>, product: Option<&'a Product>) -> Self {
        let (node, weights) = (step.node(), product.map(|product| &product.weights));
        let size = step.plan.graph.factor_type(node.op.operands()[0]).size() as i64;
        let steps = || (step.typical(&Dim::product(depth_of(node))).saturating_mul(size) - 1) / LINE_BYTES + 1;
        Self {
            step,
            product,
            steps: weights.map_or_else(steps, |weights| weights.steps()),
            column_bytes: weights.map_or(LINE_BYTES, |weights| weights.column_bytes()),
            coded: weights.is_some_and(|weights| weights.coding().is_some()),
            parts: 1 + i64::from(weights.is_some_and(|weights| weights.parts.is_some())),
        }
    }

    /// Those that fit the card and the weights.
    pub fn shapes(&self) -> Vec<Shape> {
        let each = |[m, n, warp_m, warp_n, split]: [i64; 5]| {
            [1, 2, 3, 4].map(|resident| Shape { m, n, warp_m, warp_n, split, resident })
        };
        let fits = |shape: &Shape| {
            let (stages, _, bytes) = self.stages(*shape);
            // Batches may be copied element by element, which more warps hide, and which makes for long code.
            let plain = shape.split == 1 && shape.warp_m == 32 && shape.warp_n <= 64 && shape.resident <= 2;
            self.product.map_or(plain, |product| product.weights.suit(shape.n))
                && self.spare_registers(*shape) >= 0
                && stages >= 2
                && bytes <= shared_room(self.step.target, shape.resident)
        };
        TILES.into_iter().flat_map(each).filter(fits).collect()
    }

    /// The registers of what a warp multiplies at one time.
    fn fragments(&self, shape: Shape) -> i64 {
        (shape.warp_m + shape.warp_n) / 4 * self.parts
    }

    fn spare_registers(&self, shape: Shape) -> i64 {
        let rows = shape.m / (4 * shape.warps()) * self.product.map_or(0, |product| 2 + product.axes.len() as i64);
        let working = WORKING_REGISTERS + if self.coded || self.product.is_none() { 24 } else { 0 };
        shape.registers() - shape.warp_m * shape.warp_n / 32 - 2 * self.fragments(shape) - rows - working
    }

    /// The length of the ring, the stages of it that are ever filled, and the bytes of shared memory.
    fn stages(&self, shape: Shape) -> (i64, i64, i64) {
        let stage = shape.m * LINE_BYTES + shape.n * self.column_bytes;
        let widened = if self.coded { shape.n * LINE_BYTES } else { 0 };
        let most = ((shared_room(self.step.target, shape.resident) - widened) / stage).min(MOST_STAGES);
        let all_at_once = self.product.is_some() && self.steps <= most;
        let (stages, held) = if all_at_once { (self.steps + 1, self.steps) } else { (most, most) };
        (stages, held, (held * stage + widened).max(4 * shape.m * shape.n * (shape.split - 1)))
    }

    /// Whether blocks start while the previous kernel ends. The first multiprocessors to have room then take as many as
    /// fit, however many others stay idle.
    fn crowds(&self) -> bool {
        self.step.target.arch >= 90
    }

    /// By what the busiest multiprocessor has to do. The constants are fitted to an H100.
    pub fn nanoseconds(&self, epilogue: &Epilogue, shape: Shape) -> f64 {
        let [m, n, split, parts, resident] =
            [shape.m, shape.n, shape.split, self.parts, shape.resident].map(|number| number as f64);
        let tiles = epilogue.tiles(|size| self.step.typical(size), shape.m, shape.n) as f64;
        let even = tiles / f64::from(self.step.target.multiprocessors);
        let (rounds, busy) = ((even / resident).ceil(), even / even.ceil());
        // The tiles of one round.
        let spread = even.ceil() / rounds;
        let share = spread + if self.crowds() { fitted("mma_crowding", 0.84) * (resident - spread) } else { 0.0 };

        // Arithmetic, the lines through shared memory, the loads, one warp's way, and the loads' latency.
        let products = m * n * if self.parts > 1 { fitted("mma_parts", 3.2) } else { 1.0 };
        let loaded = m + n * self.column_bytes as f64 / LINE_BYTES as f64;
        let read = m * n * (parts / shape.warp_m as f64 + 1.0 / shape.warp_n as f64);
        let widening = if self.coded { fitted("mma_widened_column", 1.1) * n } else { 0.0 };
        let ahead = (self.stages(shape).0 - 1) as f64;
        let step = together([
            share * (fitted("mma_product", 0.0294) * products + widening),
            share * (fitted("mma_read_line", 0.322) * read + fitted("mma_written_line", 0.696) * loaded),
            share * (fitted("mma_loaded_line", 1.07) + fitted("mma_cached_line", 0.133) * busy) * loaded,
            fitted("mma_step", 135.0) + widening + fitted("mma_warp_product", 0.107) * products / shape.warps() as f64,
            fitted("mma_latency", 864.0) / ahead,
        ]);

        let each = together([
            fitted("mma_instruction", 0.006) * epilogue.instructions,
            fitted("mma_byte", 0.0048) * epilogue.bytes,
            fitted("mma_cached_byte", 0.018) * epilogue.bytes * busy,
        ]);
        let late = if self.fetches_first(epilogue, shape) { 0.0 } else { fitted("mma_late_load", 900.0) };
        let late = late + fitted("mma_held_sum", 9.0) * (shape.warp_m * shape.warp_n / 32) as f64;
        let reduction = fitted("mma_sent_sum", 0.13) * m * n * (split - 1.0);
        let (multiply, finish) = (self.steps as f64 * step, share * (m * n * each + reduction));
        let hidden = fitted("mma_overlap", 0.4) * (1.0 - 1.0 / resident) * multiply.min(finish);
        rounds * (fitted("mma_tile", 347.0) + multiply + finish + late - hidden)
    }

    fn fetches_first(&self, epilogue: &Epilogue, shape: Shape) -> bool {
        let groups = shape.warp_n / GROUP;
        epilogue.groups_ahead(groups, self.spare_registers(shape) * 16 / shape.warp_m) == groups
    }

    fn finish(&self, mut io: Emitter, epilogue: &Epilogue, shape: Shape) -> Launch {
        let (Shape { m, n, warp_m, warp_n, split, resident }, target) = (shape, self.step.target);
        let (stages, held_stages, shared_bytes) = self.stages(shape);
        io.constants(Constants {
            tile_m: m,
            tile_n: n,
            warp_m,
            warp_n,
            resident,
            stages,
            held_stages,
            shared_bytes,
            gathered: self.product.is_some(),
            guarded: epilogue.guarded || self.product.is_none(),
            fetches_first: self.fetches_first(epilogue, shape),
            most_upcoming_bytes: if SMALL_CACHE_ARCHS.contains(&target.arch) { 0 } else { MOST_UPCOMING_BYTES },
            steps: self.product.map(|_| self.steps),
        });
        // After the products, the registers of the fragments are spare too.
        let spare = self.spare_registers(shape) + 2 * self.fragments(shape);
        epilogue.emit(&mut io, (n, split, 1), warp_n / GROUP, spare * 16 / warp_m);
        let blocks = resident * i64::from(target.multiprocessors);
        let shared_bytes = shared_bytes.max(if self.crowds() { shared_room(target, resident + 1) + 1 } else { 0 });
        Launch {
            shared_bytes: shared_bytes as u32,
            max_blocks: epilogue.tiles(Dim::max_value, m, n).clamp(1, blocks) as u32,
            detail: format!("mma {shape:?}"),
            ..io.finish("gemm_mma.cu", "gemm_mma", 32 * shape.warps() as u32)
        }
    }
}

pub fn packed(step: Step, product: &Product, shape: Shape) -> Launch {
    let mut io = Emitter::new(step);
    image::emit_operands(&mut io, product);
    image::emit(&mut io, product, 1, product.weights.chunks() == 1);
    wgmma::emit_upcoming(&mut io, step, product);
    let launch = Problem::new(step, Some(product)).finish(io, &product.epilogue(step), shape);
    Launch { steps: product.steps(step), detail: launch.detail + &product.detail(), ..launch }
}

pub fn batched(step: Step, batches: &Batches, shape: Shape) -> Launch {
    let mut io = Emitter::new(step);
    batches.emit(&mut io);
    Problem::new(step, None).finish(io, &batches.epilogue(step), shape)
}
