//! Writes `gemm_stream.cu`, for products of a few rows.

mod members;

use std::fmt;

pub use members::Members;
use unstall_ir::{DType, Dim, Op};

use super::product::Product;
use super::weights::Layout;
use super::{CHUNK_BYTES, LINE_BYTES};
use crate::Step;
use crate::abi::RECORD_COLUMNS;
use crate::device::shared_room;
use crate::emit::{Code, Emitter, constants};
use crate::families::power_of_two;
use crate::fitted::fitted;
use crate::launch::Launch;

/// A lane of one warp finishes each run of each row.
const MOST_ROWS: i64 = 16;
/// Bounds the groups of copies that a warp has under way.
const MOST_SLOTS: i64 = 16;
/// A warp takes up to this many steps at a turn, so that it can work on some while it waits for others. On an H100, two
/// steps of `f16` in place of one saved 1% of a large decoder's time and 7% of a small one's.
const MOST_BUNCH: i64 = 4;
/// A block keeps rows of up to this many bytes, and does not load them again for each tile.
const MOST_KEPT_BYTES: i64 = 32 << 10;
/// On an H100, 525 MB took 186 to 200 µs as a stream and 166 µs through TMA. From this size, that is estimated to outweigh the
/// earlier start and the launches that a stream saves.
const LONG_BYTES: i64 = 96 << 20;
const LOST_NANOSECONDS_PER_BYTE: f64 = 6.5e-5;
/// Room for what the kernel declares itself, and for a neighbour with a little more than half of the shared memory.
const SPARE_BYTES: i64 = 2304;
/// The weights in a block's rings. On an H100, 64 KiB took 6% longer for a decoder's layer.
const RING_BYTES: i64 = 96 << 10;
/// The warps that multiply. The first is preferred; sixteen took a quarter longer for 4-bit weights on an H100.
const WARPS: [i64; 2] = [8, 4];

constants! {
    struct Constants {
        element: DType,
        rows: i64,
        workers: i64,
        bunch: i64,
        slots: i64,
        batch: i64,
        paced: bool,
        guarded: bool,
        resident: i64,
        shared_bytes: i64,
        steps: i64,
        step_lines: i64,
        depth_bytes: i64,
        /// The chunks between rows.
        pitch: i64,
        tiles: i64,
        normed: bool,
        kept: bool,
        in_place: bool,
        along_depth: bool,
        each_member: Code,
    }
}

/// Prints as `4r8w`.
#[derive(Clone, Copy)]
pub struct Stream {
    rows: i64,
    warps: i64,
}

/// The steps of a turn, the turns of a ring, and all of a block's shared memory.
struct Rings {
    bunch: i64,
    slots: i64,
    shared_bytes: i64,
}

fn tiles(product: &Product) -> i64 {
    (product.weights.columns - 1) / RECORD_COLUMNS + 1
}

/// The most rows that any product with weights has in the class.
fn most_rows(step: Step) -> Option<i64> {
    step.plan.weighted_rows.iter().map(|rows| step.typical(rows)).max()
}

/// The rows of a pass. A class is chosen by the work of all products, so one that usually has fewer rows than others
/// with weights, as a last layer may, can get as many.
fn rows_of_a_pass(step: Step, product: &Product) -> i64 {
    let own = if product.rows.on_device() { MOST_ROWS } else { step.typical(&product.rows) };
    power_of_two(most_rows(step).unwrap_or(1).max(own).min(product.rows.max_value()).min(MOST_ROWS))
}

impl Stream {
    /// Whether the class has products with weights, and all have few enough rows.
    pub fn is_for_all(step: Step) -> bool {
        most_rows(step).is_some_and(|rows| rows <= MOST_ROWS)
    }

    /// Those that can run a product. If it is `normed`, the block keeps all of its rows.
    pub fn all(step: Step, product: &Product, normed: bool) -> Vec<Self> {
        let usual = |rows: &Dim| if rows.on_device() { step.expected(rows) } else { step.typical(rows) };
        if !matches!(step.node().op, Op::MatMul { .. }) || usual(&product.rows) > MOST_ROWS {
            return vec![];
        }
        let rows = rows_of_a_pass(step, product);
        let all = WARPS.map(|warps| Self { rows, warps });
        all.into_iter().filter(|own| own.rings(step, product, normed).is_some()).collect()
    }

    /// With two blocks on a multiprocessor, the next kernel's fills its rings while this one's works.
    fn resident(step: Step) -> i64 {
        if step.target.arch >= 90 && step.target.shared_bytes > 128 << 10 { 2 } else { 1 }
    }

    /// The shared memory that a kernel may have beside a stream, if the class is one of streams that leave any. Two blocks
    /// of that size do not fit on a multiprocessor.
    pub fn room_beside(step: Step) -> Option<i64> {
        (Self::resident(step) > 1 && Self::is_for_all(step)).then(|| shared_room(step.target, 2) + 128)
    }

    /// Gives a launch among streams one of the two places on every multiprocessor, whether it has work there or not.
    ///
    /// A block starts where one of the kernel before the last has ended. So once a multiprocessor has two blocks of one
    /// kernel, it gets two of each later one, which took a decoder's layer from 44 to 52 µs on an H100. A launch that is
    /// `alone` takes all the room that a stream leaves, and so ends that.
    pub fn spread(step: Step, launch: Launch, alone: bool) -> Launch {
        let (multiprocessors, cluster) = (step.target.multiprocessors, launch.cluster.max(1));
        let fits = |&room: &u32| launch.shared_bytes <= room && launch.max_blocks <= multiprocessors;
        let Some(room) = Self::room_beside(step).map(|room| room as u32).filter(fits) else { return launch };
        let shared_bytes = if alone { room } else { launch.shared_bytes.max(3 * room / 4) };
        Launch { max_blocks: multiprocessors / cluster * cluster, shared_bytes, ..launch }
    }

    /// Lets a stream fill its rings during the small launches that a call starts with: 2 to 5 µs of a decoder's step on Hopper.
    pub fn make_room(mut launches: Vec<&mut Launch>) {
        let first = launches.iter().position(|launch| launch.shared_bytes > 0);
        let before = first.filter(|&first| launches[first].entry == "gemm_stream").unwrap_or(0);
        launches[..before].iter_mut().for_each(|launch| launch.makes_room = true);
    }

    fn keeps_rows(self, product: &Product, normed: bool) -> bool {
        normed || self.rows * product.weights.steps() * product.weights.span() * LINE_BYTES <= MOST_KEPT_BYTES
    }

    fn rings(self, step: Step, product: &Product, normed: bool) -> Option<Rings> {
        let weights = &product.weights;
        let (record, lines) = (RECORD_COLUMNS * weights.column_bytes(), self.rows * weights.span() * LINE_BYTES);
        let parts = self.warps * MOST_ROWS * (RECORD_COLUMNS + 4) * 4;
        let kept = self.keeps_rows(product, normed);
        let (fixed, slot) = if kept { (parts + weights.steps() * lines, record) } else { (parts, record + lines) };
        let room = shared_room(step.target, Self::resident(step)) - SPARE_BYTES - fixed;
        let steps = (room / slot).min(RING_BYTES / record) / self.warps;
        let own_steps = (weights.steps() - 1) / self.warps + 1;
        let suits = |&bunch: &i64| own_steps % bunch == 0 && 6 * (steps % bunch) < steps;
        let bunch = (1..=(steps / 3).clamp(1, MOST_BUNCH)).rfind(suits).filter(|_| steps >= 2)?;
        let slots = (steps / bunch).min(MOST_SLOTS);
        Some(Rings { bunch, slots, shared_bytes: fixed + slots * bunch * slot * self.warps })
    }

    /// By what the busiest multiprocessor loads, at the rates of a tile's estimate. Like that, it leaves out the wait
    /// for the card's memory.
    pub(super) fn nanoseconds(self, step: Step, product: &Product) -> f64 {
        let passes = (step.typical(&product.rows) - 1) / self.rows + 1;
        let rounds = (tiles(product) - 1) / i64::from(step.target.multiprocessors) + 1;
        let steps = ((product.weights.steps() - 1) / WARPS[0] + 1) * WARPS[0];
        let each = fitted("stream_step", 18.0) + fitted("stream_row", 0.8) * self.rows as f64;
        let weights = &product.weights;
        let is_long = step.target.wgmma && weights.layout() == Layout::Lines && weights.bytes() > LONG_BYTES;
        let lost = if is_long { weights.bytes() as f64 * LOST_NANOSECONDS_PER_BYTE } else { 0.0 };
        (passes * rounds) as f64 * (steps as f64 * each).max(fitted("stream_tile", 350.0)) + lost
    }

    /// If it is `normed`, `io` has what `normed.cuh` needs.
    pub fn launch(self, mut io: Emitter, members: &Members, normed: bool) -> Launch {
        let (step, first) = (members.step, members.first());
        let (mut all_tiles, mut each_member) = (0, String::new());
        for (number, (step, product)) in members.products.iter().enumerate() {
            let (epilogue, weights) = (product.epilogue(*step), &product.weights);
            weights.emit_address(&mut io, &number.to_string());
            epilogue.emit_stores(&mut io, &format!("store{number}"));
            each_member += &format!("MEMBER({number}, {all_tiles}, {}, {}) ", weights.columns, epilogue.is_gated());
            all_tiles += tiles(product);
        }
        io.size("rows", &first.rows);
        if !normed {
            io.pointer("image", first.image);
            io.size("image_offset", &first.offset);
        }
        first.weights.emit_coding(&mut io);

        let multiprocessors = i64::from(step.target.multiprocessors);
        let (rounds, steps, layout) =
            ((all_tiles - 1) / multiprocessors + 1, first.weights.steps(), first.weights.layout());
        let Rings { bunch, slots, shared_bytes } = self.rings(step, first, normed).expect("it was a candidate");
        // One turn of each warp keeps the card's memory busy only if most blocks have work.
        let is_large = 4 * all_tiles > 3 * multiprocessors && rounds * steps >= slots * bunch * self.warps;
        io.constants(Constants {
            element: first.element.dtype(),
            rows: self.rows,
            workers: self.warps,
            bunch,
            slots,
            batch: rounds.min(MOST_ROWS / self.rows),
            paced: is_large && Self::resident(step) > 1,
            guarded: first.epilogue(step).guarded,
            resident: Self::resident(step),
            shared_bytes,
            steps,
            step_lines: first.weights.span(),
            depth_bytes: first.channels * CHUNK_BYTES / first.per_chunk(),
            pitch: first.pitch / first.per_chunk(),
            tiles: all_tiles,
            normed,
            kept: self.keeps_rows(first, normed),
            in_place: matches!(layout, Layout::InPlace { .. }),
            along_depth: layout == Layout::InPlace { along_depth: true },
            each_member: Code(each_member),
        });
        let launch = Launch {
            shared_bytes: shared_bytes as u32,
            max_blocks: all_tiles.min(multiprocessors) as u32,
            steps: members.steps.clone(),
            detail: format!("{self:?}{}{}", first.detail(), if normed { " normed" } else { "" }),
            ..io.finish("gemm_stream.cu", "gemm_stream", 32 * (self.warps + 1) as u32)
        };
        Self::spread(step, launch, false)
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}r{}w", self.rows, self.warps)
    }
}
