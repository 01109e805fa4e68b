//! Products of unsigned bytes with signed weights. A signed first matrix is read 128 higher, which the caller takes off.

use std::num::Wrapping;
use std::ops::Range;

use unstall_ir::DType;

use super::kernel::{Multiply, Tile};
use crate::real::{Element, read_strided, wide};

const PANEL: usize = 16;
const STEPS: usize = 4;

/// Four steps along the depth, for each column of a panel.
type Line = [u8; PANEL * STEPS];

type Kernel = unsafe fn(Tile<u8>);

fn flip(dtype: DType) -> u8 {
    if dtype == DType::I8 { 0x80 } else { 0 }
}

impl Element for u8 {
    const DTYPE: DType = DType::U8;

    fn holds(dtype: DType) -> bool {
        matches!(dtype, DType::U8 | DType::I8)
    }

    #[inline]
    unsafe fn widen(dtype: DType, from: *const u8, stride: isize, to: &mut [u8]) {
        let flip = flip(dtype);
        // SAFETY: the caller's promise.
        unsafe { read_strided(from, stride, to, |code: u8| code ^ flip) }
    }

    fn narrow(dtype: DType, from: &[u8], to: &mut [u8]) {
        let flip = flip(dtype);
        to.iter_mut().zip(from).for_each(|(to, &code)| *to = code ^ flip);
    }
}

/// Panels hold the weights' own bytes.
impl Multiply for u8 {
    type Sum = Wrapping<i32>;

    const STEPS: usize = STEPS;
    /// With half of this and half of `CHUNK`, int8 MiniLM took a fifth longer on a Zen 5. They were timed together.
    const DEPTH: usize = 512;

    #[inline(always)]
    fn add_product(sum: Self::Sum, a: u8, b: u8) -> Self::Sum {
        sum + Wrapping(i32::from(a).wrapping_mul((b as i8).into()))
    }

    fn are_finite(_: &[u8]) -> bool {
        true
    }

    fn panel() -> usize {
        PANEL
    }

    unsafe fn multiply(tile: Tile<u8>) {
        // SAFETY: the caller's promise, and the kernel is one that this processor has.
        unsafe { kernels().next().unwrap_or(anywhere)(tile) }
    }
}

/// Turns a panel `[depth, columns]` into lines.
pub fn interleave(panel: &mut [u8]) {
    for line in panel.as_chunks_mut::<{ size_of::<Line>() }>().0 {
        *line = std::array::from_fn(|at| line[at % STEPS * PANEL + at / STEPS]);
    }
}

/// Lines for a part of a panel that starts or ends within one.
pub fn realign(panel: &[u8], depths: Range<usize>, to: &mut [u8]) {
    let at = |k: usize, column: usize| (k / STEPS * PANEL + column) * STEPS + k % STEPS;
    to.fill(0);
    for (own, k) in depths.enumerate() {
        (0..PANEL).for_each(|column| to[at(own, column)] = panel[at(k, column)]);
    }
}

/// What each column of a panel `[depth, columns]` adds for rows that are 128 higher.
pub fn excess(panel: &[u8], columns: usize) -> Vec<i32> {
    let mut sums = vec![Wrapping(0); columns];
    for weights in panel.chunks(columns) {
        sums.iter_mut().zip(weights).for_each(|(sum, &weight)| *sum = u8::add_product(*sum, 128, weight));
    }
    bytemuck::cast_vec(sums)
}

pub fn take_off(excess: &[i32], sums: &mut [i32], pitch: usize) {
    for row in sums.chunks_mut(pitch) {
        row.iter_mut().zip(excess).for_each(|(sum, excess)| *sum = sum.wrapping_sub(*excess));
    }
}

/// Those that this processor has, the quickest first.
fn kernels() -> impl Iterator<Item = Kernel> {
    #[cfg(target_arch = "x86_64")]
    let all: [(bool, Kernel); _] = [
        (is_x86_feature_detected!("avx512vnni"), x86::avx512_vnni),
        (is_x86_feature_detected!("avxvnni"), x86::avx_vnni),
        (is_x86_feature_detected!("avx2"), x86::avx2),
    ];
    #[cfg(not(target_arch = "x86_64"))]
    let all: [(bool, Kernel); 0] = [];
    all.into_iter().filter_map(|(exists, kernel)| exists.then_some(kernel))
}

impl<'a> Tile<'a, u8> {
    fn lines(&self, panel: usize) -> &'a [Line] {
        &self.b.elements[panel * self.b.pitch..].as_chunks().0[..self.depth.div_ceil(STEPS)]
    }

    #[inline(always)]
    fn keep(&mut self, row: usize, panel: usize, own: [Wrapping<i32>; PANEL]) {
        let to = &mut self.sums[row * self.pitch + panel * PANEL..][..PANEL];
        match self.add {
            true => to.iter_mut().zip(own).for_each(|(to, own)| *to += own),
            false => to.copy_from_slice(&own),
        }
    }
}

/// # Safety
///
/// As for `Multiply::multiply`.
unsafe fn anywhere(mut tile: Tile<u8>) {
    wide(
        #[inline(always)]
        || {
            for (panel, row) in
                (0..tile.columns.div_ceil(PANEL)).flat_map(|at| (0..tile.a.len()).map(move |row| (at, row)))
            {
                let (lines, mut own) = (tile.lines(panel), [Wrapping(0); PANEL]);
                // SAFETY: the caller's promise.
                let a = unsafe { std::slice::from_raw_parts(tile.a[row] as *const [u8; STEPS], lines.len()) };
                for (a, line) in a.iter().zip(lines) {
                    for (sum, b) in own.iter_mut().zip(line.as_chunks::<STEPS>().0) {
                        *sum = a.iter().zip(b).fold(*sum, |sum, (&a, &b)| u8::add_product(sum, a, b));
                    }
                }
                tile.keep(row, panel, own);
            }
        },
    );
}

/// Each kernel needs what `Multiply::multiply` does, and its own instructions.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::super::kernel::{Multiply, ROWS, prefetch};
    use super::{Line, PANEL, STEPS, Tile};

    /// Those of one pass.
    const LINES: usize = u8::DEPTH / STEPS;

    /// Adds to each lane of the sums four products of unsigned and signed bytes.
    trait Dot: Fn(__m256i, __m256i, __m256i) -> __m256i + Copy {}
    impl<F: Fn(__m256i, __m256i, __m256i) -> __m256i + Copy> Dot for F {}

    #[target_feature(enable = "avxvnni")]
    pub unsafe fn avx_vnni(tile: Tile<u8>) {
        let dot = |sums, a, b| _mm256_dpbusd_avx_epi32(sums, a, b);
        // SAFETY: the caller's promise.
        unsafe { multiply(tile, |_| true, dot, dot) }
    }

    /// A line is one vector, so the registers hold the sums of several panels.
    #[target_feature(enable = "avx512vnni")]
    pub unsafe fn avx512_vnni(mut tile: Tile<u8>) {
        let (panels, mut panel) = (tile.columns.div_ceil(PANEL), 0);
        while panel < panels {
            // SAFETY: the caller's promise.
            panel += unsafe {
                match panels - panel {
                    1 => wide_panels::<1>(&mut tile, panel),
                    2 | 3 => wide_panels::<2>(&mut tile, panel),
                    _ => wide_panels::<4>(&mut tile, panel),
                }
            };
        }
    }

    /// Does `P` panels from `first`, and says so.
    #[target_feature(enable = "avx512vnni")]
    unsafe fn wide_panels<const P: usize>(tile: &mut Tile<u8>, first: usize) -> usize {
        let lines: [&[Line]; P] = std::array::from_fn(|own| tile.lines(first + own));
        let (mut row, mut ahead) = (0, lines[0].as_ptr().wrapping_byte_add(P * tile.b.pitch));
        macro_rules! rows {
            ($count:expr) => {{
                let a: [usize; $count] = std::array::from_fn(|own| tile.a[row + own]);
                let mut sums = [[_mm512_setzero_si512(); P]; $count];
                for at in 0..lines[0].len() {
                    prefetch(ahead.wrapping_add(at));
                    // SAFETY: the panels are of one length.
                    let b = lines.map(|own| bytemuck::cast(unsafe { *own.get_unchecked(at) }));
                    for (row, sums) in a.iter().zip(&mut sums) {
                        // SAFETY: the caller's promise.
                        let a = _mm512_set1_epi32(unsafe { (*row as *const i32).add(at).read_unaligned() });
                        sums.iter_mut().zip(b).for_each(|(sum, b)| *sum = _mm512_dpbusd_epi32(*sum, a, b));
                    }
                }
                for (own, sums) in sums.into_iter().enumerate() {
                    for (panel, sums) in sums.into_iter().enumerate() {
                        tile.keep(row + own, first + panel, bytemuck::cast(sums));
                    }
                }
                row += $count;
            }};
        }
        // The first groups of rows each fetch one of the next panels.
        for group in 1.. {
            match tile.a.len() - row {
                0 => break,
                1 => rows!(1),
                2..ROWS => rows!(2),
                _ => rows!(ROWS),
            }
            ahead = ahead.wrapping_byte_add(if group < P { tile.b.pitch } else { 0 });
        }
        P
    }

    /// AVX2 adds two products in 16 bits, and saturates. That cannot happen if their weights add up to at most 128, as
    /// those of most lines do. Any other line is done in two halves.
    #[target_feature(enable = "avx2")]
    pub unsafe fn avx2(tile: Tile<u8>) {
        let (ones, low, checks) = (_mm256_set1_epi16(1), _mm256_set1_epi16(0xff), tile.a.len() > 1);
        let dot = |sums, a, b| _mm256_add_epi32(sums, _mm256_madd_epi16(_mm256_maddubs_epi16(a, b), ones));
        let halves = |sums, a, b| dot(dot(sums, a, _mm256_and_si256(low, b)), a, _mm256_andnot_si256(low, b));
        let size = |b| _mm256_abs_epi16(_mm256_maddubs_epi16(_mm256_set1_epi8(1), b));
        let is_small = |[left, right]: [__m256i; 2]| {
            let largest = _mm256_max_epi16(size(left), size(right));
            checks && _mm256_movemask_epi8(_mm256_cmpgt_epi16(largest, _mm256_set1_epi16(128))) == 0
        };
        // SAFETY: the caller's promise.
        unsafe { multiply(tile, is_small, dot, halves) }
    }

    /// The lines that `suit` the first way of multiplying take it, and the others the second.
    #[inline(always)]
    unsafe fn multiply(mut tile: Tile<u8>, suit: impl Fn([__m256i; 2]) -> bool, first: impl Dot, second: impl Dot) {
        for panel in 0..tile.columns.div_ceil(PANEL) {
            let (lines, mut order) = (tile.lines(panel), [0; LINES]);
            let (mut front, mut back) = (0, lines.len());
            for (at, line) in lines.iter().enumerate() {
                prefetch(line.as_ptr().wrapping_add(tile.b.pitch));
                let suits = usize::from(suit(bytemuck::cast(*line)));
                (order[front], order[back - 1]) = (at as u8, at as u8);
                (front, back) = (front + suits, back + suits - 1);
            }
            let (both, mut row) = (order[..lines.len()].split_at(front), 0);
            macro_rules! rows {
                ($count:literal) => {{
                    let a: [usize; $count] = std::array::from_fn(|own| tile.a[row + own]);
                    // SAFETY: the caller's promise, and the order has the positions of the lines.
                    let sums = unsafe {
                        add(add(bytemuck::Zeroable::zeroed(), a, lines, both.0, first), a, lines, both.1, second)
                    };
                    for (own, sums) in sums.into_iter().enumerate() {
                        tile.keep(row + own, panel, bytemuck::cast(sums));
                    }
                    row += $count;
                }};
            }
            while row < tile.a.len() {
                if tile.a.len() - row >= 4 { rows!(4) } else { rows!(1) }
            }
        }
    }

    /// # Safety
    ///
    /// `chosen` are positions among the lines, and each row has four bytes for each line.
    #[inline(always)]
    unsafe fn add<const R: usize>(
        mut sums: [[__m256i; 2]; R],
        rows: [usize; R],
        lines: &[Line],
        chosen: &[u8],
        dot: impl Dot,
    ) -> [[__m256i; 2]; R] {
        for &at in chosen {
            // SAFETY: the caller's promise.
            let [left, right]: [__m256i; 2] = bytemuck::cast(unsafe { *lines.get_unchecked(usize::from(at)) });
            for (row, sums) in rows.iter().zip(&mut sums) {
                // SAFETY: the caller's promise.
                let a = unsafe { _mm256_set1_epi32((*row as *const i32).add(at.into()).read_unaligned()) };
                *sums = [dot(sums[0], a, left), dot(sums[1], a, right)];
            }
        }
        sums
    }
}

#[cfg(test)]
mod tests {
    use super::super::kernel::Panels;
    use super::*;

    #[test]
    fn every_kernel_gets_the_same_sums() {
        let (depth, columns, mut rng) = (40, 7 * PANEL, fastrand::Rng::with_seed(1));
        let a: Vec<u8> = (0..9 * depth).map(|_| rng.u8(..).saturating_mul(2)).collect();
        let rows: Vec<usize> = a.chunks(depth).map(|row| row.as_ptr() as usize).collect();
        // Lines on both sides of what 16 bits hold.
        let most = |at: usize| [64, 65, 127][at / size_of::<Line>() % 3];
        let weights: Vec<u8> = (0..depth * columns).map(|at| (most(at) * rng.i8(-1..=1)) as u8).collect();
        let at = |k: usize, column: usize| column / PANEL * depth * PANEL + k / 4 * 64 + column % PANEL * 4 + k % 4;
        let term = |point: usize, k| {
            i32::from(a[point / columns * depth + k]) * i32::from(weights[at(k, point % columns)] as i8)
        };
        let expected: Vec<_> =
            (0..9 * columns).map(|point| Wrapping((0..depth).map(|k| term(point, k)).sum::<i32>() + 5)).collect();
        for kernel in kernels().chain([anywhere as _]) {
            let (mut sums, b) = (vec![Wrapping(5); 9 * columns], Panels { elements: &weights, pitch: depth * PANEL });
            // SAFETY: each row has the depth.
            unsafe {
                kernel(Tile { a: &rows, b, depth, columns, sums: &mut sums, pitch: columns, add: true, padding: None })
            };
            assert_eq!(sums, expected);
        }
    }
}
