//! A product at one call's sizes: where its rows of `a` and its panels of `b` come from.
//!
//! The depth of the product is its taps, in row-major order, times the depth for one tap. It is cut into segments
//! that lie in one piece in `a` where they can, so that the kernel reads them in place.

use std::ops::Range;

use super::MAX_ROWS;
use super::depthwise::TAPS;
use super::describe::{Description, Window};
use super::kernel::Multiply;
use super::matrix::Source;
use crate::memory::{Scratch, Span};
use crate::steps::size;

pub struct Geometry<'a, T> {
    description: &'a Description,
    symbols: &'a [i64],
    pub windows: &'a [Window<isize>],
    pub batches: usize,
    pub rows: usize,
    pub columns: usize,
    pub taps: usize,
    /// For one tap.
    pub depth: usize,
    /// The taps of a segment: one, or all those of the last window.
    pub joined: usize,
    a_step: isize,
    /// Along the depth and along the columns.
    b_strides: [isize; 2],
    b: Source<T>,
}

/// The rows of one tile.
pub struct Rows<'a, T> {
    /// Where each row's first tap would lie.
    offsets: &'a mut [isize],
    /// Whether all the taps of each row lie inside `a`.
    inside: &'a mut [u8],
    /// For each window, the position of each row's first tap.
    origins: &'a mut [isize],
    /// A position for each window.
    counter: &'a mut [isize],
    /// From a row's offset to each element of a segment.
    steps: &'a mut [isize],
    copies: &'a mut [T],
    /// What lies outside `a`.
    outside: &'a [T],
    count: usize,
    /// What `Geometry::point` found, and how many.
    addresses: &'a mut [usize],
    found: usize,
}

impl<'a, T: Multiply> Rows<'a, T> {
    pub fn scratch(windows: usize) -> u64 {
        let lists =
            (2 + TAPS as u64) * Scratch::room::<isize>(MAX_ROWS) + 2 * Scratch::room::<isize>(MAX_ROWS * windows);
        lists
            + Scratch::room::<isize>(T::DEPTH)
            + Scratch::room::<T>(MAX_ROWS * T::DEPTH)
            + Scratch::room::<T>(T::DEPTH)
    }

    pub fn new(windows: usize, padding: T, scratch: &mut Scratch<'a>) -> Self {
        let outside = scratch.take(T::DEPTH);
        outside.fill(padding);
        Self {
            offsets: scratch.take(MAX_ROWS),
            inside: scratch.take(MAX_ROWS),
            origins: scratch.take(MAX_ROWS * windows),
            counter: scratch.take(windows),
            steps: scratch.take(T::DEPTH),
            copies: scratch.take(MAX_ROWS * T::DEPTH),
            outside,
            count: 0,
            addresses: scratch.take(TAPS * MAX_ROWS),
            found: 0,
        }
    }

    /// For each call of `Geometry::point` since `forget`, an address for each row.
    pub fn addresses(&self) -> &[usize] {
        &self.addresses[..self.found]
    }

    /// The address of a row that lies wholly outside `a`.
    pub fn padding(&self) -> usize {
        self.outside.as_ptr() as usize
    }

    pub fn forget(&mut self) {
        self.found = 0;
    }
}

impl<'a, T: Multiply> Geometry<'a, T> {
    /// `room` has a place for each window.
    pub fn new(description: &'a Description, symbols: &'a [i64], b: Span, room: &'a mut [Window<isize>]) -> Self {
        let value = |dim: &unstall_ir::Dim| dim.eval(symbols, &[]) as isize;
        let windows = &mut room[..description.windows.len()];
        windows.iter_mut().zip(&description.windows).for_each(|(to, window)| *to = window.eval(symbols));
        let (last, depth, a_step) =
            (windows[windows.len() - 1], size(&description.depth[0], symbols), value(&description.depth[1]));
        // A short depth is worth copying to join it.
        let joins = !description.depthwise && (depth < 32 || last.dilation * last.pitch == depth as isize * a_step);
        Self {
            description,
            symbols,
            batches: description.batches.iter().map(|[extent, ..]| size(extent, symbols)).product(),
            rows: windows.iter().map(|window| window.rows as usize).product(),
            columns: size(&description.columns[0], symbols),
            taps: windows.iter().map(|window| window.taps as usize).product(),
            depth,
            joined: if joins { (last.taps as usize).max(1) } else { 1 },
            a_step,
            b_strides: [value(&description.depth[2]), value(&description.columns[1])],
            b: description.b.open(symbols, b),
            windows,
        }
    }

    /// The offsets of a batch in `a` and in `b`, and its number among the batches whose `b` differs.
    pub fn batch(&self, mut batch: usize) -> (isize, isize, usize) {
        let (mut found, mut distinct) = ((0, 0, 0), 1);
        for dims in self.description.batches.iter().rev() {
            let [extent, a, b] = dims.each_ref().map(|dim| dim.eval(self.symbols, &[]) as isize);
            let at = batch % extent as usize;
            batch /= extent as usize;
            found = (found.0 + at as isize * a, found.1 + at as isize * b, found.2);
            if !dims[2].is(0) {
                (found.2, distinct) = (found.2 + at * distinct, distinct * extent as usize);
            }
        }
        found
    }

    /// Copies part of the `b` whose batch lies at `offset` into panels.
    pub fn pack(&self, offset: isize, depths: Range<usize>, columns: Range<usize>, to: &mut [T], panel: usize) {
        assert!(depths.end <= self.taps * self.depth && columns.end <= self.columns);
        let offset = offset
            + self.description.first_tap.eval(self.symbols, &[]) as isize
            + columns.start as isize * self.b_strides[1];
        let mut k = depths.start;
        while k < depths.end {
            let (mut tap, within) = ((k / self.depth) as isize, k % self.depth);
            let (mut at, count) =
                (offset + within as isize * self.b_strides[0], (self.depth - within).min(depths.end - k));
            for window in self.windows.iter().rev() {
                (at, tap) = (at + tap % window.taps * window.tap_pitch, tap / window.taps);
            }
            let to = &mut to[(k - depths.start) * panel..];
            // SAFETY: the batch, the tap, the depths and the columns are all in range.
            unsafe { self.b.pack(at, [count, columns.len()], self.b_strides, to, panel, depths.len() * panel) };
            k += count;
        }
    }

    /// Starts on some rows of the batch that lies at `offset` in `a`.
    pub fn locate(&self, offset: isize, range: Range<usize>, rows: &mut Rows<T>) {
        let mut rest = range.start as isize;
        for (at, window) in rows.counter.iter_mut().zip(self.windows).rev() {
            (*at, rest) = (rest % window.rows, rest / window.rows);
        }
        rows.count = range.len();
        let (outer, last) = (self.windows.len() - 1, self.windows[self.windows.len() - 1]);
        let mut row = 0;
        // Along the last window, only its own position changes.
        while row < range.len() {
            let (mut offset, mut inside, count) =
                (offset, true, (range.len() - row).min((last.rows - rows.counter[outer]) as usize));
            for (axis, window) in self.windows[..outer].iter().enumerate() {
                let origin = rows.counter[axis] * window.stride - window.pad;
                (offset, inside) = (offset + origin * window.pitch, inside && window.holds_all(origin));
                rows.origins[axis * MAX_ROWS + row..][..count].fill(origin);
            }
            let lists = rows.offsets[row..row + count].iter_mut().zip(&mut rows.inside[row..]);
            for (((own, within), origin), at) in
                lists.zip(&mut rows.origins[outer * MAX_ROWS + row..]).zip(rows.counter[outer]..)
            {
                *origin = at * last.stride - last.pad;
                (*own, *within) = (offset + *origin * last.pitch, (inside & last.holds_all(*origin)).into());
            }
            (row, rows.counter[outer]) = (row + count, 0);
            for (at, window) in rows.counter[..outer].iter_mut().zip(self.windows).rev() {
                *at = if *at + 1 < window.rows { *at + 1 } else { 0 };
                if *at > 0 {
                    break;
                }
            }
        }
    }

    /// Whether the elements of one tap never need copying.
    pub fn reads_in_place(&self, a: Source<T>) -> bool {
        a.is_plain() && self.a_step == 1
    }

    /// Finds, for each row, the elements `part` of the segment that starts with tap number `first`, where each tap has
    /// `depth` elements.
    pub fn point(&self, a: Source<T>, first: usize, depth: usize, part: Range<usize>, rows: &mut Rows<T>) {
        let (mut rest, mut shift) = (first as isize, 0);
        for (tap, window) in rows.counter.iter_mut().zip(self.windows).rev() {
            (*tap, rest) = (rest % window.taps, rest / window.taps);
            shift += *tap * window.dilation * window.pitch;
        }
        let (outer, last) = (self.windows.len() - 1, self.windows[self.windows.len() - 1]);
        let (taps, tap_pitch) = (part.start / depth..part.end.div_ceil(depth), last.dilation * last.pitch);
        let in_place = part.len().is_multiple_of(if self.description.depthwise { 1 } else { T::STEPS })
            && a.is_plain()
            && (self.a_step == 1 || depth == 1)
            && (taps.len() == 1 || tap_pitch == depth as isize);
        let start = shift + taps.start as isize * tap_pitch + (part.start % depth) as isize * self.a_step;
        rows.found += rows.count;
        let (addresses, offsets, counter) =
            (&mut rows.addresses[rows.found - rows.count..rows.found], &*rows.offsets, &*rows.counter);
        if in_place {
            addresses.iter_mut().zip(offsets).for_each(|(address, offset)| *address = a.address(offset + start));
        }
        // Taps of a few elements each, as in an image's first layer, are quicker to copy one element at a time.
        let scattered = !in_place && a.is_plain() && depth < 8;
        if scattered {
            let steps = taps.clone().flat_map(|tap| (0..depth).map(move |k| (tap as isize, k as isize)));
            let steps = steps.skip(part.start % depth).map(|(tap, k)| shift + tap * tap_pitch + k * self.a_step);
            rows.steps[..part.len()].iter_mut().zip(steps).for_each(|(to, step)| *to = step);
        }
        let mut copies = rows.copies.chunks_exact_mut(part.len());
        for (row, (address, &inside)) in addresses.iter_mut().zip(&*rows.inside).enumerate() {
            let (offset, inside) = (offsets[row], inside != 0);
            if inside && in_place {
                continue;
            }
            if inside && scattered {
                let copy = copies.next().expect("there is room for every row");
                // SAFETY: `a` is plain, and every tap lies inside it.
                let element = |step: isize| unsafe { (a.address(offset + step) as *const T).read() };
                copy.iter_mut().zip(&*rows.steps).for_each(|(to, &step)| *to = element(step));
                *address = copy.as_ptr() as usize;
                continue;
            }
            let origin = |axis: usize| rows.origins[axis * MAX_ROWS + row];
            let present = |tap: usize| last.holds(origin(outer), counter[outer] + tap as isize);
            let exists = inside || (0..outer).all(|axis| self.windows[axis].holds(origin(axis), counter[axis]));
            if !exists || !taps.clone().any(present) {
                *address = rows.outside[..part.len()].as_ptr() as usize;
            } else if !(in_place && present(taps.start) && present(taps.end - 1)) {
                let copy = copies.next().expect("there is room for every row");
                for tap in taps.clone() {
                    let (from, to) = (part.start.max(tap * depth), part.end.min((tap + 1) * depth));
                    let at = offset + shift + tap as isize * tap_pitch + (from - tap * depth) as isize * self.a_step;
                    match &mut copy[from - part.start..to - part.start] {
                        // SAFETY: the tap lies inside `a` along every window.
                        to if present(tap) => unsafe { a.read(at, self.a_step, to) },
                        to => to.fill(rows.outside[0]),
                    }
                }
                *address = copy.as_ptr() as usize;
            }
        }
    }
}

impl Window<isize> {
    #[inline(always)]
    fn holds_all(&self, origin: isize) -> bool {
        self.holds(origin, 0) & self.holds(origin, self.taps - 1)
    }

    #[inline(always)]
    fn holds(&self, origin: isize, tap: isize) -> bool {
        (0..self.extent).contains(&(origin + tap * self.dilation))
    }
}
