//! Group and instance norm of channels-last images: few long rows, which several blocks may share.

use unstall_ir::compose::usual;
use unstall_ir::{DType, Dim, Kind, NormKind, Op};
use unstall_rewrite::Place;

use crate::emit::access::{Access, most_copies};
use crate::emit::{Emitter, Points, constants, index_of};
use crate::fitted::{fitted, together};
use crate::launch::Launch;
use crate::{Entry, Error, Family, Step};

/// The most blocks that every card with clusters allows in one.
const CLUSTER: i64 = 8;
/// The most moments of one group that a warp merges.
const MOST_SETS: i64 = 160;
/// The most elements that one block of `norm.cu` keeps in its registers.
const LONG_ROW: i64 = 16384;
/// The threads of a block, and the packs that each has in flight.
const BLOCKS: [(i64, i64); 4] = [(256, 8), (512, 8), (256, 4), (512, 4)];
/// The packs in flight on a multiprocessor, if they take a quarter of its registers.
const RESIDENT_PACKS: i64 = 4096;
/// What a block may declare statically.
const SHARED_BYTES: i64 = 47 << 10;

/// The node as `[images, pixels, channels]`.
struct Layout {
    points: Points,
    channels: i64,
    group: i64,
    /// The channels of a thread, and how many neighbours among them are always in one group.
    width: i64,
    run: i64,
    element_bytes: i64,
}

constants! {
    struct Constants {
        epsilon: f32, index: DType,
        channels: i64, group: i64, width: i64, run: i64, slab: i64, most_parts: i64, shares: i64, held: i64, resident: i64,
        measures: bool, applies: bool, clustered: bool, steady: bool,
    }
}

pub const FAMILY: Entry = Entry::of::<GroupNorm>();

/// See `group_norm.cu`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GroupNorm {
    slab: i64,
    threads: i64,
    held: i64,
    launches: Launches,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Launches {
    /// With so many parts.
    One(i64),
    /// With the parts that fill the card.
    Two,
}

impl Family for GroupNorm {
    const NAME: &'static str = "group_norm";
    const KIND: crate::Kind = crate::Kind::Special;

    fn candidates(step: Step) -> Vec<Self> {
        let Some(layout) = Layout::new(step) else { return vec![] };
        let most_parts = if step.target.arch >= 90 { CLUSTER } else { 1 };
        let mut all = Vec::new();
        for slab in layout.slab_widths() {
            for (threads, held) in BLOCKS {
                let clusters = (0..).map(|doublings| 1 << doublings).take_while(|&parts| parts <= most_parts);
                let ways = clusters.map(Launches::One).chain([Launches::Two]);
                all.extend(ways.map(|launches| Self { slab, threads, held, launches }));
            }
        }
        all.retain(|own| own.fits(&layout));
        all
    }

    fn estimates(step: Step, candidates: &[Self]) -> Vec<f64> {
        let layout = Layout::new(step).expect("there were candidates");
        let [images, pixels] = [0, 1].map(|axis| step.typical(&layout.points.shape[axis]));
        // A class of many images also takes the calls whose usual number of images is as much work.
        let fewer = usual(&layout.points.shape[0]).clamp(1, images);
        let sizes =
            [(images, pixels), (fewer, (pixels * images / fewer).min(layout.points.shape[1].max_value().max(1)))];
        let time = |own: &Self| sizes.iter().map(|&(n, pixels)| own.nanoseconds(step, &layout, n, pixels) / 2.0).sum();
        candidates.iter().map(time).collect()
    }

    fn emit(&self, step: Step) -> Result<Vec<Launch>, Error> {
        let layout = Layout::new(step).expect("it was a candidate");
        let passes: &[_] = if self.is_fused() { &[(true, true)] } else { &[(true, false), (false, true)] };
        Ok(passes.iter().filter_map(|&(measures, applies)| self.launch(step, &layout, measures, applies)).collect())
    }
}

/// The points, and the channels of a group, if the node's rows take turns in memory.
fn interleaved_groups(step: Step, axes: usize, load: &Access) -> Option<(Points, i64)> {
    let (shape, rank) = (&step.node().shape, step.node().shape.len());
    let groups = rank.checked_sub(axes + 1)?;
    let runs = axes > 1 && load.stride(step, rank - 1) == Some(1);
    let (group, pixels_end) = if runs { (shape[rank - 1].as_const()?, rank - 1) } else { (1, rank) };
    let channels = shape[groups].as_const()? * group;
    let channel_axes = [groups].into_iter().chain(pixels_end..rank).collect();
    let points =
        Points::merged(shape, [(0..groups).collect(), (groups + 1..pixels_end).collect::<Vec<_>>(), channel_axes]);
    let suits = channels > 0 && load.stride(step, groups) == Some(group) && points.shape[1].max_value() * group > 64;
    suits.then_some((points, group))
}

/// The same for rows that are too few and too long for a block each: a row is an image whose channels are one group.
fn one_group(step: Step, axes: usize) -> Option<(Points, i64)> {
    let (shape, rank) = (&step.node().shape, step.node().shape.len());
    let flat = Points::merged(shape, [0..rank - axes, rank - axes..rank]);
    let (rows, length) = (&flat.shape[0], &flat.shape[1]);
    if step.typical(rows) >= step.target.multiprocessors.into() || step.expected(length) <= LONG_ROW {
        return None;
    }
    let last = shape[rank - 1].as_const().filter(|channels| (8..=256).contains(channels));
    let channels =
        last.or_else(|| [64, 32, 16, 8, 4, 2, 1].into_iter().find(|&n| shape[rank - 1].is_multiple_of(n)))?;
    let shape = vec![rows.clone(), length.floor_div(channels), channels.into()];
    let at = Dim::axes(&shape);
    let index = flat.index.iter().map(|index| index.substitute(&[at[0].clone(), &at[1] * channels + &at[2]])).collect();
    Some((Points { shape, index }, channels))
}

impl Layout {
    fn new(step: Step) -> Option<Self> {
        let Op::Norm { kind: NormKind::Standard { .. }, axes, input } = &step.node().op else { return None };
        let load = Access::main_load(step, [&input.expr]).filter(|_| input.expr.dtype() == DType::F32)?;
        let (points, group) = interleaved_groups(step, *axes, &load).or_else(|| one_group(step, *axes))?;
        let channels = points.shape[2].as_const()?;
        let width =
            (load.width(&points).min(most_copies(step.node().exprs())) as i64).min(1 << channels.trailing_zeros());
        let (run, element_bytes) = (width.min(1 << group.trailing_zeros()), load.element_bytes as i64);
        Some(Self { points, channels, group, width, run, element_bytes })
    }

    /// The fewest channels that are whole groups and packs, and fill a sector, half a line, a line and two.
    fn slab_widths(&self) -> Vec<i64> {
        let unit = self.group * self.width / self.run;
        let least = |bytes: i64| {
            let fills = |slab: &i64| self.channels % slab == 0 && slab * self.element_bytes >= bytes;
            (1..=self.channels / unit).map(|units| units * unit).find(fills).unwrap_or(self.channels)
        };
        let mut widths = Vec::from([32, 64, 128, 256].map(least));
        widths.dedup();
        widths.retain(|&slab| slab / self.group <= 64 && self.slabs(slab).max_value() <= 1 << 16);
        widths
    }

    fn slabs(&self, slab: i64) -> Dim {
        &self.points.shape[0] * (self.channels / slab)
    }
}

impl GroupNorm {
    fn is_fused(self) -> bool {
        matches!(self.launches, Launches::One(_))
    }

    /// The blocks that share a slab, at these sizes.
    fn parts(self, step: Step, layout: &Layout, images: &Dim, pixels: &Dim) -> Dim {
        match self.launches {
            Launches::One(parts) => parts.into(),
            Launches::Two => Dim::from(self.resident() * i64::from(step.target.multiprocessors))
                .floor_div((images * (layout.channels / self.slab)).maximum(1))
                .minimum(pixels.ceil_div(self.rows(layout)))
                .minimum(MOST_SETS / self.shares(layout))
                .maximum(1),
        }
    }

    /// Blocks on a multiprocessor.
    fn resident(self) -> i64 {
        RESIDENT_PACKS / self.threads / self.held
    }

    /// The pixels that a block takes at once.
    fn rows(self, layout: &Layout) -> i64 {
        self.threads / (self.slab / layout.width)
    }

    /// The warps for each group.
    fn shares(self, layout: &Layout) -> i64 {
        (self.threads / 32 / (self.slab / layout.group)).clamp(1, self.rows(layout).max(1))
    }

    fn fits(self, layout: &Layout) -> bool {
        let sets = if let Launches::One(parts) = self.launches { parts * self.shares(layout) } else { 1 };
        let shared =
            self.rows(layout) * (((self.slab / layout.run) | 1) * 8 + 4) + self.slab / layout.group * (32 * sets + 8);
        self.rows(layout) > 0 && sets <= MOST_SETS && shared <= SHARED_BYTES
    }

    fn nanoseconds(self, step: Step, layout: &Layout, images: i64, pixels: i64) -> f64 {
        let parts = self.parts(step, layout, &images.into(), &pixels.into()).max_value();
        let (card, rows) = (i64::from(step.target.multiprocessors), self.rows(layout));
        let (blocks, packs) = (images * (layout.channels / self.slab) * parts, (pixels - 1) / (parts * rows) + 1);
        // A cluster lies within one of the card's groups of multiprocessors, which leaves some of them out.
        let room = if self.is_fused() && parts > 2 { 10 } else { 11 };
        let [each, waves] = [card, card * self.resident()]
            .map(|at_once| (at_once * room / 11).max(1))
            .map(|at_once| ((blocks - 1) / at_once + 1) as f64);
        let batches = ((packs - 1) / self.held + 1) as f64;
        // A slab's piece of a pixel takes whole sectors, and a part of a line costs more than its share.
        let piece = (self.slab * layout.element_bytes + 31) / 32 * 32;
        let bytes = (packs * rows).min(pixels) as f64 * (piece as f64 + fitted("group_norm_piece", 16.0));
        let passes = if self.is_fused() { 3.0 - 1.0 / batches } else { 3.0 };
        let moving = together([
            passes * bytes * each * fitted("group_norm_byte", 0.018),
            passes * bytes * blocks as f64 / card as f64 * fitted("group_norm_cached_byte", 0.028),
        ]);
        let warps = self.threads as f64 / 32.0;
        let merges = (self.slab / layout.group) as f64 / warps;
        let waits = (passes - 1.0) * batches * fitted("group_norm_batch", 300.0)
            + fitted("group_norm_block", 600.0)
            + fitted("group_norm_warp", 10.0) * warps * each / waves
            + fitted("group_norm_merge", 400.0) * merges.ceil();
        let meeting = match (self.is_fused(), parts) {
            (true, 1) => 0.0,
            (true, parts) => {
                waves * (fitted("group_norm_cluster", 500.0) + fitted("group_norm_part", 50.0) * parts as f64)
            }
            _ => fitted("group_norm_launch", 2000.0),
        };
        moving + waves * waits + meeting
    }

    fn launch(self, step: Step, layout: &Layout, measures: bool, applies: bool) -> Option<Launch> {
        let (node, &Layout { ref points, channels, group, width, run, .. }) = (step.node(), layout);
        let Op::Norm { kind: NormKind::Standard { epsilon }, ref input, .. } = node.op else { return None };
        let (Self { slab, threads, .. }, fused, mut io) = (self, self.is_fused(), Emitter::new(step));
        let parts = self.parts(step, layout, &points.shape[0], &points.shape[1]);
        let (tasks, most_parts) = (layout.slabs(slab) * &parts, parts.max_value());
        let (held, shares) = (self.held.min(2 * most_copies(node.exprs()) as i64 / width), self.shares(layout));
        let varies = |part: &unstall_ir::Expr| match part.kind() {
            Kind::Load { value, offset, .. } if step.plan.places[value.index()] == Place::Weight => {
                offset.substitute(&points.index).axis_mask() & 3 != 0
            }
            _ => false,
        };
        io.constants(Constants {
            epsilon,
            index: index_of(&points.shape[1]),
            channels,
            group,
            width,
            run,
            slab,
            most_parts,
            shares,
            held,
            resident: self.resident(),
            measures,
            applies,
            clustered: fused && most_parts > 1,
            steady: !node.stores.iter().any(|store| store.expr.any(varies)),
        });
        io.once = !measures;
        io.size("images", &points.shape[0]);
        io.size("pixels", &points.shape[1]);
        io.size("parts", &parts);
        io.divider("by_parts", &parts, &tasks);
        io.operand("input", &input.expr, points, width as usize);
        io.stores("store", if applies { &node.stores } else { &[] }, points, width as usize);
        let (max_blocks, way) = match self.launches {
            Launches::One(parts) => {
                let most = step.grid(&tasks).next_multiple_of(parts as u32);
                (most, format!("in {parts} parts"))
            }
            Launches::Two => {
                // The tasks do not grow with the sizes, and the room for them must.
                let blocks = self.resident() * i64::from(step.target.multiprocessors);
                let by_pixels = layout.slabs(slab) * points.shape[1].ceil_div(self.rows(layout)).maximum(1);
                io.scratch(layout.slabs(slab).maximum(blocks).minimum(by_pixels) * (slab / group * shares * 16));
                (step.grid(&tasks).max(blocks.min(tasks.max_value()) as u32), "in two passes".into())
            }
        };
        Some(Launch {
            max_blocks,
            cluster: if fused && most_parts > 1 { most_parts as u32 } else { 0 },
            detail: format!("{slab} channels by {threads}x{held} {way}"),
            ..io.finish("group_norm.cu", "group_norm", threads as u32)
        })
    }
}
