//! Matrix products and convolutions. A task sums one tile in scratch space and stores it while it is in cache.

pub mod codes;
mod depthwise;
mod describe;
mod few;
mod gather;
mod integers;
pub mod kernel;
pub mod matrix;
mod weights;

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use bytemuck::Zeroable;
use unstall_ir::{DType, Dim, Failure, Graph, Node, Op};

use super::{Call, Step, piece, pieces};
use crate::Error;
use crate::formula::{Formula, Walk};
use crate::memory::{Scratch, Span};
use codes::Coded;
use describe::{Description, Window};
use few::Few;
use gather::{Geometry, Rows};
use kernel::{Multiply, ROWS, Tile};
use matrix::Source;
use weights::Packed;
pub use weights::Weights;

/// The most rows and columns of a tile.
const MAX_ROWS: usize = 24 * ROWS;
const MAX_COLUMNS: usize = 256;

/// The multiply-adds that take as long as one elementwise operation.
pub const PRODUCTS_PER_OPERATION: usize = 8;

pub struct Product<T> {
    description: Description,
    /// If `b` is a constant, one of these two.
    packed: Option<Arc<OnceLock<Packed>>>,
    coded: Option<Arc<Coded>>,
    /// What lies outside an image of integers, unless that is zero.
    padding: Option<Formula>,
    panel: usize,
    stores: Formula,
    lanes: PhantomData<T>,
}

pub fn compile(graph: &Graph, node: &Node, weights: &Weights) -> Result<Box<dyn Step>, Error> {
    Ok(match graph.sum_type(node) {
        DType::F64 => Box::new(parts::<f64>(graph, node, weights)?),
        DType::I32 => Box::new(parts::<u8>(graph, node, weights)?),
        _ => <[_; 1]>::try_from(parts(graph, node, weights)?)
            .map_or_else(|all| Box::new(all) as _, |[one]| Few::step(one)),
    })
}

fn parts<T: Multiply>(graph: &Graph, node: &Node, weights: &Weights) -> Result<Vec<Product<T>>, Error> {
    let parts = match &node.op {
        Op::MatMul { a, b } => vec![describe::matmul(graph, node, a, b)?],
        Op::Conv(conv) => describe::conv(graph, node, conv)?,
        _ => vec![],
    };
    let product = |description: Description| {
        let stores = Formula::stores(graph, &description.shape, &description.stores, Walk::Tiled);
        let panel = if description.depthwise { depthwise::PANEL } else { T::panel() };
        let padding = node.op.operands().get(2).map(|padding| Formula::operand(graph, padding, Walk::Flat));
        let coded = weights.coded(graph, node)?;
        let mut product = Product { description, packed: None, coded, padding, panel, stores, lanes: PhantomData };
        if product.coded.is_none() {
            product.packed = product.prepack(graph, node, weights)?;
        }
        if T::STEPS > 1 && product.packed.is_none() {
            return Err(Error::Unsupported("the plan has a product of integers without weights".into()));
        }
        Ok(product)
    };
    parts.into_iter().map(product).collect()
}

/// Cuts `total` into the fewest equal pieces of at most `most`, each a multiple of `unit`, and gives their length.
pub fn even(total: usize, most: usize, unit: usize) -> usize {
    total.div_ceil(total.div_ceil(most).max(1)).next_multiple_of(unit).max(unit)
}

impl<T: Multiply> Product<T> {
    /// The rows and columns of a tile: as large as leaves each thread a few.
    fn tile(&self, geometry: &Geometry<T>, threads: usize) -> (usize, usize) {
        let (mut height, mut width) = (MAX_ROWS, MAX_COLUMNS);
        let tasks =
            |height, width| geometry.batches * geometry.rows.div_ceil(height) * geometry.columns.div_ceil(width);
        while threads > 1 && tasks(height, width) < 4 * threads && (width > 64 || height > 3 * ROWS) {
            if width > 64 { width /= 2 } else { height /= 2 }
        }
        (even(geometry.rows, height, ROWS), even(geometry.columns, width, self.panel))
    }

    /// The parts of the depth that a tile is summed in.
    fn passes(&self, geometry: &Geometry<T>, a: Source<T>) -> impl Iterator<Item = Range<usize>> {
        let (whole, joined) = (geometry.taps * geometry.depth, geometry.joined * geometry.depth);
        let (segment, length) = match self.description.depthwise {
            // Copies of one tap would be overwritten by those of the next.
            true => (whole, if geometry.reads_in_place(a) { depthwise::TAPS } else { 1 }),
            false => (joined, even(joined, T::DEPTH, 8)),
        };
        pieces(0..whole, segment.max(1)).flat_map(move |segment| pieces(segment, length))
    }

    /// What lies outside the image.
    fn outside(&self, symbols: &[i64], spans: &[Span], scratch: &mut Scratch) -> Result<T, Failure> {
        let (mut code, mut element) = ([0i64], [T::zeroed()]);
        if let Some(padding) = &self.padding {
            padding.start(symbols, spans, scratch).flat(0..1, code.as_mut_slice().into())?;
        }
        // SAFETY: no element has more than eight bytes.
        unsafe { T::widen(self.description.a.dtype, code[0].to_le_bytes().as_ptr(), 1, &mut element) };
        Ok(element[0])
    }
}

impl<T: Multiply> Step for Product<T> {
    fn scratch(&self) -> u64 {
        let tiles = Scratch::room::<T::Sum>(MAX_ROWS * MAX_COLUMNS) + Scratch::room::<T>(T::DEPTH * MAX_COLUMNS);
        let formulas: u64 = self.padding.iter().chain([&self.stores]).map(Formula::scratch).sum();
        formulas + Rows::<T>::scratch(self.description.windows.len()) + tiles
    }

    fn run(&self, Call { symbols, spans, crew }: &mut Call) -> Result<(), Failure> {
        let (own, mut room) = (&self.description, [Window::default(); Dim::MAX_AXES]);
        // Packed codes have no floats in memory, and none is read.
        let b = if self.coded.is_some() {
            Span { length: usize::MAX / 2, ..Span::EMPTY }
        } else {
            spans[own.b.value.index()]
        };
        let geometry = Geometry::<T>::new(own, symbols, b, &mut room);
        let Geometry { batches, rows, columns, taps, depth, joined, .. } = geometry;
        let a = own.a.open::<T>(symbols, spans[own.a.value.index()]);
        // With few rows, reading `b` is the work.
        let products = rows.max(ROWS) * taps * depth / if own.depthwise { 1 } else { PRODUCTS_PER_OPERATION };
        let work = batches * columns * (products + rows * self.stores.cost());
        let (height, width) = self.tile(&geometry, crew.threads(work));
        let (down, across) = (rows.div_ceil(height), columns.div_ceil(width));
        crew.share(batches * down * across, work, &|mut scratch, tasks| {
            let mut stores = self.stores.start(symbols, spans, &mut scratch);
            let mut found = Rows::new(own.windows.len(), self.outside(symbols, spans, &mut scratch)?, &mut scratch);
            let (sums, room) = (scratch.take::<T::Sum>(height * width), scratch.take::<T>(T::DEPTH * width));
            let padding = self.packed().filter(|packed| packed.finite && T::STEPS == 1).map(|_| found.padding());
            for task in tasks {
                // Neighbouring tasks share the larger of the two matrices.
                let (batch, within) = (task / (down * across), task % (down * across));
                let (row, column) =
                    if rows >= columns { (within / across, within % across) } else { (within % down, within / down) };
                let (own_rows, own_columns) = (piece(row, height, rows), piece(column, width, columns));
                let ((a_offset, b_offset, number), count) = (geometry.batch(batch), own_columns.len());
                let pitch = if own.depthwise { count } else { count.next_multiple_of(self.panel) };
                geometry.locate(a_offset, own_rows.clone(), &mut found);
                if taps * depth == 0 {
                    sums.fill(T::Sum::zeroed());
                }
                for depths in self.passes(&geometry, a) {
                    let b = self.panels(&geometry, (b_offset, number), depths.clone(), own_columns.clone(), room);
                    found.forget();
                    if own.depthwise {
                        depths.clone().for_each(|tap| geometry.point(a, tap, columns, own_columns.clone(), &mut found));
                    } else {
                        let first = depths.start / (joined * depth) * joined;
                        geometry.point(
                            a,
                            first,
                            depth,
                            depths.start - first * depth..depths.end - first * depth,
                            &mut found,
                        );
                    }
                    let (a, add) = (found.addresses(), depths.start > 0);
                    let tile = Tile { a, b, depth: depths.len(), columns: count, sums, pitch, add, padding };
                    // SAFETY: `point` found that many elements for each row.
                    unsafe { if own.depthwise { depthwise::sum_taps(tile) } else { T::multiply(tile) } }
                }
                if let Some(Packed { excess, .. }) = self.packed().filter(|packed| !packed.excess.is_empty()) {
                    let first = number * columns.next_multiple_of(self.panel) + own_columns.start;
                    integers::take_off(
                        &excess[first..][..count],
                        bytemuck::cast_slice_mut(&mut sums[..own_rows.len() * pitch]),
                        pitch,
                    );
                }
                let (row, column) = if own.grouped { (0, batch * columns) } else { (batch * rows, 0) };
                let shifted = |range: Range<usize>, by: usize| range.start + by..range.end + by;
                stores.tile(shifted(own_rows, row), shifted(own_columns, column), sums.into(), pitch)?;
            }
            Ok(())
        })
    }
}
