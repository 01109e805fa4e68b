//! Loads and stores of a chunk. Neither touches an element outside the value's span.

use half::{bf16, f16};
use unstall_ir::{DType, ValueId};

use super::lane_size;
use super::lanes::{Shape, View, quantiser};
use crate::memory::Span;
use crate::real::{Element, read_strided, wide};

/// The elements of a value at `base + column * slope`. Both are registers; the slope is uniform, and the column counts
/// from the start of the row, not of the chunk.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Access {
    pub value: ValueId,
    pub dtype: DType,
    pub base: usize,
    pub slope: usize,
}

/// The flat positions in one chunk.
struct Positions {
    base: View,
    shift: i64,
    slope: i64,
    span: Span,
}

impl Positions {
    #[inline(always)]
    unsafe fn at(&self, row: usize, column: usize) -> i64 {
        // SAFETY: the caller's promise that the base is readable there.
        let base: i64 = unsafe { self.base.at(row, column) };
        base.wrapping_add(self.shift).wrapping_add(self.slope.wrapping_mul(column as i64))
    }

    /// The first position of a row that is evenly spaced and wholly in range.
    #[inline(always)]
    unsafe fn run(&self, row: usize, columns: usize) -> Option<i64> {
        // SAFETY: the caller's promise.
        let first = unsafe { self.at(row, 0) };
        let last = first.checked_add(self.slope.checked_mul(columns as i64 - 1)?)?;
        (self.base.step == 0 && self.span.holds(first) && self.span.holds(last)).then_some(first)
    }

    /// The first position and the pitch, if the rows are evenly spaced runs.
    #[inline(always)]
    unsafe fn grid(&self, (rows, columns): Shape) -> Option<(i64, i64)> {
        // SAFETY: the caller's promise.
        unsafe {
            let (first, _) = self.run(0, columns).zip(self.run(rows - 1, columns))?;
            let pitch = if rows > 1 { self.run(1, columns)? - first } else { 0 };
            (2..rows).all(|row| self.at(row, 0) == first + row as i64 * pitch).then_some((first, pitch))
        }
    }

    /// `whole` reads a run, given its first element.
    #[inline(always)]
    unsafe fn load<S, T: Default>(
        &self,
        shape: Shape,
        out: *mut u8,
        convert: impl Fn(S) -> T,
        whole: impl Fn(*const u8, &mut [T]),
    ) {
        let ((rows, columns), start) = (shape, self.span.start.cast::<S>());
        for row in 0..rows {
            // SAFETY: the caller's promise about the base and `out`; every position read is inside the span.
            unsafe {
                let out = std::slice::from_raw_parts_mut(out.cast::<T>().add(row * columns), columns);
                if let Some(first) = self.run(row, columns).filter(|_| columns > 2) {
                    whole(start.add(first as usize).cast(), out);
                    continue;
                }
                for (column, out) in out.iter_mut().enumerate() {
                    let at = self.at(row, column);
                    *out = if self.span.holds(at) {
                        convert(start.add(at as usize).read_unaligned())
                    } else {
                        T::default()
                    };
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn load_plain<S, T: Default>(&self, shape: Shape, out: *mut u8, convert: impl Fn(S) -> T + Copy) {
        // SAFETY: the caller's promise, and a run is inside the span.
        unsafe { self.load(shape, out, convert, |from, to| read_strided(from, self.slope as isize, to, convert)) }
    }

    #[inline(always)]
    unsafe fn store<T: Copy, S>(&self, (rows, columns): Shape, from: View, convert: impl Fn(T) -> S) {
        let start = self.span.start.cast::<S>();
        for row in 0..rows {
            // SAFETY: the caller's promise about the base and `from`; every position written is inside the span.
            unsafe {
                if let Some(first) = self.run(row, columns).filter(|_| self.slope == 1 && from.step == 1) {
                    let (from, to) = (from.row::<T>(row), start.add(first as usize));
                    (0..columns).for_each(|column| to.add(column).write_unaligned(convert(from.add(column).read())));
                    continue;
                }
                for column in 0..columns {
                    let at = self.at(row, column);
                    assert!(self.span.holds(at), "the plan stores outside a value");
                    start.add(at as usize).write_unaligned(convert(from.at(row, column)));
                }
            }
        }
    }
}

impl Access {
    unsafe fn positions(&self, spans: &[Span], views: &[View], first_column: usize) -> Positions {
        // SAFETY: the caller's promise that the registers are set.
        let slope: i64 = unsafe { views[self.slope].at(0, 0) };
        let shift = slope.wrapping_mul(first_column as i64);
        Positions { base: views[self.base], shift, slope, span: spans[self.value.index()] }
    }

    /// Where the elements are lanes already and lie in a grid, the result points at them.
    ///
    /// # Safety
    ///
    /// The registers are set for the chunk, which is given by its first column and its shape. `out` has room for it.
    pub unsafe fn load(&self, spans: &[Span], views: &[View], (first, shape): (usize, Shape), out: *mut u8) -> View {
        // SAFETY: the caller's promise; each arm reads the type that it matched.
        unsafe {
            let at = self.positions(spans, views, first);
            let shape = View::extent(&[at.base, View { step: (at.slope != 0).into(), ..at.base }], shape);
            let size = lane_size(self.dtype);
            if self.dtype.size() == size
                && at.span.start.addr().is_multiple_of(size)
                && (at.slope == 1 || shape.1 == 1)
                && let Some((first, pitch)) = at.grid(shape)
            {
                let start = at.span.start.add(first as usize * size);
                return View { start, pitch: pitch as isize, step: (shape.1 > 1).into() };
            }
            let widen = |from, to: &mut [f32]| f32::widen(self.dtype, from, at.slope as isize, to);
            match self.dtype {
                DType::F32 => at.load(shape, out, |x: f32| x, widen),
                DType::F16 => at.load(shape, out, f16::to_f32, widen),
                DType::BF16 => at.load(shape, out, bf16::to_f32, widen),
                DType::Bool => at.load_plain(shape, out, |x: u8| i64::from(x != 0)),
                DType::U8 | DType::Code(_) => at.load_plain::<u8, i64>(shape, out, i64::from),
                DType::I8 => at.load_plain::<i8, i64>(shape, out, i64::from),
                DType::U16 => at.load_plain::<u16, i64>(shape, out, i64::from),
                DType::I16 => at.load_plain::<i16, i64>(shape, out, i64::from),
                DType::U32 => at.load_plain::<u32, i64>(shape, out, i64::from),
                DType::I32 => at.load_plain::<i32, i64>(shape, out, i64::from),
                DType::U64 | DType::I64 | DType::F64 => at.load_plain(shape, out, |x: i64| x),
            }
            View::dense(out, shape)
        }
    }

    /// Stores the 8-bit codes of floats, with one zero point.
    ///
    /// # Safety
    ///
    /// As for `store`.
    pub unsafe fn store_codes(
        &self,
        spans: &[Span],
        views: &[View],
        (first, shape): (usize, Shape),
        [from, zero]: [View; 2],
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            let (at, zero, code) = (self.positions(spans, views, first), zero.at(0, 0), quantiser(self.dtype));
            wide(
                #[inline(always)]
                || at.store(shape, from, move |x| code(x, zero) as u8),
            )
        }
    }

    /// # Safety
    ///
    /// The registers and `from` are set for the chunk, and the value may be written.
    pub unsafe fn store(&self, spans: &[Span], views: &[View], (first, shape): (usize, Shape), from: View) {
        // SAFETY: the caller's promise; each arm writes the type that it matched.
        unsafe {
            let at = self.positions(spans, views, first);
            match self.dtype {
                DType::F32 => wide(
                    #[inline(always)]
                    || at.store(shape, from, |x: f32| x),
                ),
                DType::F16 => at.store(shape, from, f16::from_f32),
                DType::BF16 => at.store(shape, from, bf16::from_f32),
                DType::Bool | DType::U8 | DType::I8 | DType::Code(_) => wide(
                    #[inline(always)]
                    || at.store(shape, from, |x: i64| x as u8),
                ),
                DType::U16 | DType::I16 => at.store(shape, from, |x: i64| x as u16),
                DType::U32 | DType::I32 => at.store(shape, from, |x: i64| x as u32),
                DType::U64 | DType::I64 | DType::F64 => at.store(shape, from, |x: i64| x),
            }
        }
    }
}
