//! Elementwise work over index maps.

use unstall_ir::{DType, Dim, Op};

use crate::emit::access::{Access, most_copies};
use crate::emit::{Emitter, Points, constants, index_of};
use crate::launch::Launch;
use crate::{Entry, Error, Family, Kind, Step, sole};

const THREADS: i64 = 256;
/// Up to this many points, a thread for each is quickest.
const FEW_POINTS: i64 = 1024;
/// So it is for an expression that allows only so many copies, until each multiprocessor has a block: a table of
/// quantised positions took 7.5 µs in packs.
const LONG_COPIES: usize = 8;
/// A thread takes several packs of a row if this many parts of the expressions are the same for all of them.
const SHARED_PARTS: usize = 24;

constants! {
    struct Constants { index: DType, shares: bool, across: i64, width: usize, batch: usize }
}

pub const FAMILY: Entry = Entry::of::<Map>();

#[derive(Debug)]
pub struct Map;

impl Family for Map {
    const NAME: &'static str = "map";
    const KIND: Kind = Kind::General;

    fn candidates(step: Step) -> Vec<Self> {
        sole(Self, step.node().op == Op::Map)
    }

    fn emit(&self, step: Step) -> Result<Vec<Launch>, Error> {
        Ok(launches(step))
    }
}

fn launches(step: Step) -> Vec<Launch> {
    let node = step.node();
    let Some(first) = node.stores.first() else { return vec![] };
    let (store, total) = (Access::of_store(step, first), Dim::product(&node.shape));
    let copies = most_copies(node.exprs());
    let is_idle = copies <= LONG_COPIES && step.expected(&total) <= i64::from(step.target.multiprocessors) * THREADS;
    let copies = if total.max_value() <= FEW_POINTS || is_idle { 1 } else { copies };
    let mut io = Emitter::new(step);
    let blocks = match crossing(step) {
        Some((axis, across)) => tiled(step, &mut io, &store, axis, across, copies),
        None => shared(step, &mut io, &store).unwrap_or_else(|| flat(step, &mut io, &store, copies)),
    };
    vec![Launch { max_blocks: step.grid(&blocks), ..io.finish("map.cu", "map", THREADS as u32) }]
}

/// The axis that the loads run along, if it is not the stores', and how many of its elements fill a sector.
fn crossing(step: Step) -> Option<(usize, i64)> {
    let (shape, load) = (&step.node().shape, Access::main_load(step, step.node().exprs())?);
    let last = shape.len().checked_sub(1).filter(|&last| step.expected(&shape[last]) > 16)?;
    let across = if load.element_bytes < 4 { 16 } else { 8 };
    let axis = (0..last).find(|&axis| load.stride(step, axis) == Some(1) && step.expected(&shape[axis]) >= across)?;
    (load.stride(step, last)? >= across).then_some((axis, across))
}

fn flat(step: Step, io: &mut Emitter, store: &Access, copies: usize) -> Dim {
    let node = step.node();
    let points = Points::flat(&node.shape);
    let (total, width) = (&points.shape[0], store.width(&points).min(copies));
    let fills_card = step.typical(total) / width as i64 > i64::from(step.target.multiprocessors) * 2048;
    let batch = if fills_card && width * store.element_bytes < 16 { (copies / width).min(4) } else { 1 };
    (io.eager, io.once) = (true, true);
    io.constants(Constants { index: index_of(&Dim::product(&node.shape)), shares: false, across: 0, width, batch });
    io.size("total", total);
    io.stores("store", &node.stores, &points, width);
    total.ceil_div(THREADS * (width * batch) as i64)
}

/// For a large map whose work is mostly the same along its last axis.
fn shared(step: Step, io: &mut Emitter, store: &Access) -> Option<Dim> {
    let (node, last) = (step.node(), step.node().shape.len().checked_sub(1)?);
    let mut common = 0;
    for expr in node.exprs() {
        expr.visit(&mut |part| common += usize::from((1..1 << last).contains(&part.axis_mask())));
    }
    let points = Points::merged(&node.shape, [0..last, last..last + 1]);
    let (columns, width) = (node.shape[last].as_const().filter(|_| common >= SHARED_PARTS)?, store.width(&points));
    let (packs, card) = (columns / width as i64, i64::from(step.target.multiprocessors) * 512);
    // Neighbouring threads still fill two sectors, and there are enough of them.
    let suits = |batch: &i64| {
        columns % (batch * width as i64) == 0
            && packs >= 4 * batch
            && step.typical(&points.shape[0]) * packs / batch >= card
    };
    let batch = [4, 2].into_iter().find(suits).filter(|_| most_copies(node.exprs()) >= width)?;
    let items = &points.shape[0] * (packs / batch);
    let index = index_of(&Dim::product(&node.shape));
    io.constants(Constants { index, shares: true, across: 0, width, batch: batch as usize });
    io.size("columns", &columns.into());
    io.size("items", &items);
    io.stores("store", &node.stores, &points, width);
    Some(items.ceil_div(THREADS))
}

fn tiled(step: Step, io: &mut Emitter, store: &Access, axis: usize, across: i64, copies: usize) -> Dim {
    let (node, last) = (step.node(), step.node().shape.len() - 1);
    let outer: Vec<usize> = (0..last).filter(|&other| other != axis).collect();
    let points = Points::merged(&node.shape, [outer, vec![axis], vec![last]]);
    let width = store.width(&points).min(copies);
    let batch = (copies / width).min(if step.expected(&node.shape[axis]) >= 4 * across { 4 } else { 1 });
    let row_tiles = points.shape[1].ceil_div(across * batch as i64);
    let column_tiles = points.shape[2].ceil_div(THREADS / across * width as i64);
    let tiles = &points.shape[0] * &row_tiles * &column_tiles;
    io.constants(Constants { index: index_of(&Dim::product(&node.shape)), shares: false, across, width, batch });
    io.size("rows", &points.shape[1]);
    io.size("columns", &points.shape[2]);
    io.size("tiles", &tiles);
    io.divider("by_row_tiles", &row_tiles, &tiles);
    io.divider("by_column_tiles", &column_tiles, &tiles);
    io.stores("store", &node.stores, &points, width);
    tiles
}
