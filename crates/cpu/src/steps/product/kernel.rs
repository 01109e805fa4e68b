//! The innermost loops of every product: rows of `a`, wherever they lie, times panels of `b`.
//!
//! Each sum runs over the depth in order, one fused multiply-add at a time, so tiling does not change a result.

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};

use crate::real::{Element, sum};

/// The rows that the kernel holds in registers.
pub const ROWS: usize = 6;

/// Columns in panels of `Multiply::panel()`, each `[depth, panel]` and `pitch` elements from the last.
#[derive(Clone, Copy)]
pub struct Panels<'a, T> {
    pub elements: &'a [T],
    pub pitch: usize,
}

/// Sets, or adds to, `[a.len(), columns]` sums. What lies beyond the columns, up to a whole panel, is overwritten.
pub struct Tile<'a, T: Multiply> {
    /// Each points to `depth` elements.
    pub a: &'a [usize],
    pub b: Panels<'a, T>,
    pub depth: usize,
    pub columns: usize,
    pub sums: &'a mut [T::Sum],
    pub pitch: usize,
    pub add: bool,
    /// An address in `a` whose rows add nothing, and may be left out.
    pub padding: Option<usize>,
}

pub trait Multiply: Element {
    type Sum: bytemuck::Pod;

    /// The steps along the depth that the kernel takes at once. A panel is then `[depth / STEPS, columns, STEPS]`, filled
    /// up with zeros, and each row of `a` must be readable up to such a multiple.
    const STEPS: usize = 1;
    /// The most depth of one pass over a tile.
    const DEPTH: usize = 256;

    fn add_product(sum: Self::Sum, a: Self, b: Self) -> Self::Sum;

    /// Whether zeros times these are zeros.
    fn are_finite(elements: &[Self]) -> bool;

    /// The columns of a panel: a divisor of 64.
    fn panel() -> usize;

    /// # Safety
    ///
    /// Each of the tile's `a` is the exposed address of `depth` aligned elements.
    unsafe fn multiply(tile: Tile<Self>);
}

impl Multiply for f64 {
    type Sum = f64;

    fn add_product(sum: f64, a: f64, b: f64) -> f64 {
        sum + a * b
    }

    fn are_finite(elements: &[f64]) -> bool {
        elements.iter().all(|x| x.is_finite())
    }

    fn panel() -> usize {
        8
    }

    unsafe fn multiply(tile: Tile<f64>) {
        for (&a, sums) in tile.a.iter().zip(tile.sums.chunks_mut(tile.pitch)) {
            // SAFETY: the caller's promise.
            let a = unsafe { std::slice::from_raw_parts(a as *const f64, tile.depth) };
            for (column, sum) in sums[..tile.columns].iter_mut().enumerate() {
                let b = tile.b.elements[column / 8 * tile.b.pitch + column % 8..].iter().step_by(8);
                *sum = a.iter().zip(b).fold(if tile.add { *sum } else { 0.0 }, |sum, (a, b)| sum + a * b);
            }
        }
    }
}

/// The vectors in a panel. AVX2 has half the registers of the others.
#[inline(always)]
fn vectors<I: Isa>(isa: I) -> usize {
    if isa.f32().len() == 8 { 2 } else { 4 }
}

impl Multiply for f32 {
    type Sum = f32;

    #[inline(always)]
    fn add_product(sum: f32, a: f32, b: f32) -> f32 {
        sum + a * b
    }

    fn are_finite(elements: &[f32]) -> bool {
        sum(elements, |x| x * 0.0) == 0.0
    }

    fn panel() -> usize {
        struct Width;
        impl SimdOp for Width {
            type Output = usize;

            fn eval<I: Isa>(self, isa: I) -> usize {
                isa.f32().len() * vectors(isa)
            }
        }
        Width.dispatch()
    }

    unsafe fn multiply(tile: Tile<f32>) {
        Checked(tile).dispatch();
    }
}

/// A tile whose rows the caller has vouched for.
struct Checked<'a>(Tile<'a, f32>);

impl SimdOp for Checked<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let Tile { a, b, depth, columns, sums, pitch, add, padding } = self.0;
        let (lanes, panel) = (isa.f32().len(), isa.f32().len() * vectors(isa));
        assert!(columns.next_multiple_of(panel) <= pitch && a.len() * pitch <= sums.len());
        // Two prefetches for every four steps, spread over all the groups of rows but never more than a line apart.
        let pace = (2 * panel).div_ceil(a.len().div_ceil(ROWS).max(1)).min(16);
        let a = &a[..a.iter().rposition(|&row| !add || Some(row) != padding).map_or(0, |last| last + 1)];
        for first in (0..columns).step_by(panel) {
            let own = b.elements[first / panel * b.pitch..][..depth * panel].as_ptr();
            // The first rows to meet a panel would wait for memory, so each group of rows fetches part of the next.
            let next = own.wrapping_add(if first + panel < columns { b.pitch } else { depth * panel });
            let narrow = vectors(isa) == 2 || columns - first <= 2 * lanes;
            let mut row = 0;
            while row < a.len() {
                if add && Some(a[row]) == padding {
                    row += 1;
                    continue;
                }
                let ahead = next.wrapping_add(row / ROWS * depth / 2 * pace);
                let sums = sums[row * pitch + first..].as_mut_ptr();
                let block = Block { a: &a[row..], b: own, ahead, pace, depth, sums, pitch, add };
                // SAFETY: the panel and the sums were checked above, and the rows by the caller.
                row += unsafe {
                    match (a.len() - row, narrow) {
                        (1, true) => block.run::<I, 1, 2>(isa),
                        (2..=4, true) => block.run::<I, 4, 2>(isa),
                        (_, true) => block.run::<I, ROWS, 2>(isa),
                        (1, false) => block.run::<I, 1, 4>(isa),
                        (2..=4, false) => block.run::<I, 4, 4>(isa),
                        (_, false) => block.run::<I, ROWS, 4>(isa),
                    }
                };
            }
        }
    }
}

struct Block<'a> {
    a: &'a [usize],
    b: *const f32,
    ahead: *const f32,
    pace: usize,
    depth: usize,
    sums: *mut f32,
    pitch: usize,
    add: bool,
}

impl Block<'_> {
    /// Does up to `R` rows by `V` vectors, and says how many rows. Missing rows repeat the last.
    #[inline(always)]
    unsafe fn run<I: Isa, const R: usize, const V: usize>(&self, isa: I) -> usize {
        let (ops, last) = (isa.f32(), self.a.len().min(R) - 1);
        let (lanes, panel) = (ops.len(), ops.len() * vectors(isa));
        let a: [*const f32; R] = std::array::from_fn(|row| self.a[row.min(last)] as *const f32);
        let place = |row: usize, vector: usize| self.sums.wrapping_add(row.min(last) * self.pitch + vector * lanes);
        let mut sums = [[ops.zero(); V]; R];
        // SAFETY: the caller's promise. A prefetch may point anywhere.
        unsafe {
            if self.add {
                for (row, sums) in sums.iter_mut().enumerate() {
                    for (vector, sum) in sums.iter_mut().enumerate() {
                        *sum = ops.load_ptr(place(row, vector));
                    }
                }
            }
            macro_rules! step {
                ($k:expr) => {
                    let mut b = [ops.zero(); V];
                    for (vector, b) in b.iter_mut().enumerate() {
                        *b = ops.load_ptr(self.b.add(($k) * panel + vector * lanes));
                    }
                    for (a, sums) in a.iter().zip(&mut sums) {
                        let a = ops.splat(*a.add($k));
                        for (b, sum) in b.iter().zip(sums) {
                            *sum = ops.mul_add(a, *b, *sum);
                        }
                    }
                };
            }
            let (mut k, mut ahead) = (0, self.ahead);
            while k + 4 <= self.depth {
                prefetch(ahead);
                prefetch(ahead.wrapping_add(self.pace));
                ahead = ahead.wrapping_add(2 * self.pace);
                step!(k);
                step!(k + 1);
                step!(k + 2);
                step!(k + 3);
                k += 4;
            }
            while k < self.depth {
                step!(k);
                k += 1;
            }
            for (row, sums) in sums.iter().enumerate() {
                for (vector, sum) in sums.iter().enumerate() {
                    ops.store_ptr(*sum, place(row, vector));
                }
            }
        }
        last + 1
    }
}

/// Into the second cache: the first is full of the current panel.
#[inline(always)]
pub fn prefetch<T>(_address: *const T) {
    // SAFETY: a prefetch never faults, and every x86-64 has it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_address.cast());
    }
}
