//! Registers, and the elementwise functions on them.
//!
//! Every `unsafe fn` here needs views that are readable over the chunk with the lanes that it expects, and an `out`
//! with room for the chunk that overlaps none of them.

use std::mem::MaybeUninit;

use rten_simd::ops::{BitOps, FloatOps, NumOps};
use rten_simd::{Isa, SimdUnaryOp};
use unstall_ir::{Binary, DType, Function as SizeFunction, Minifloat, Scalar, Unary};

use super::lane_size;
use crate::real::{maximum, minimum, wide};

/// The lane at `(row, column)` of a chunk is `row * pitch + column * step` lanes from `start`. The step is 0 or 1.
#[derive(Clone, Copy)]
pub struct View {
    pub start: *const u8,
    pub pitch: isize,
    pub step: usize,
}

// SAFETY: a raw pointer and two integers, with no padding.
unsafe impl bytemuck::Zeroable for View {}
// SAFETY: as above.
unsafe impl bytemuck::AnyBitPattern for View {}

/// Rows and columns.
pub type Shape = (usize, usize);

impl View {
    pub fn uniform(start: *const u8) -> Self {
        Self { start, pitch: 0, step: 0 }
    }

    /// Dense lanes, which stand for all rows if there is one, and for all columns likewise.
    pub fn dense(start: *const u8, (rows, columns): Shape) -> Self {
        Self { start, pitch: if rows > 1 { columns as isize } else { 0 }, step: (columns > 1).into() }
    }

    /// The part of a chunk along which some of `views` vary.
    #[inline(always)]
    pub fn extent(views: &[View], (rows, columns): Shape) -> Shape {
        let (down, across) = (views.iter().any(|view| view.pitch != 0), views.iter().any(|view| view.step != 0));
        (if down { rows } else { 1 }, if across { columns } else { 1 })
    }

    #[inline(always)]
    pub fn row<T>(self, row: usize) -> *const T {
        self.start.cast::<T>().wrapping_offset(row as isize * self.pitch)
    }

    #[inline(always)]
    pub unsafe fn at<T>(self, row: usize, column: usize) -> T {
        // SAFETY: the caller's promise.
        unsafe { self.row::<T>(row).add(column * self.step).read() }
    }

    /// Whether some bool is `wanted`.
    pub unsafe fn any(self, wanted: bool, shape: Shape) -> bool {
        let (rows, columns) = View::extent(&[self], shape);
        // SAFETY: the caller's promise.
        (0..rows).any(|row| (0..columns).any(|column| (unsafe { self.at::<i64>(row, column) } != 0) == wanted))
    }

    /// Writes the whole chunk to `out`, which may also be this very view.
    pub unsafe fn copy(self, lane: usize, shape: Shape, out: *mut u8, pitch: usize) {
        #[inline(always)]
        unsafe fn copy<T: Copy>(from: View, (rows, columns): Shape, out: *mut T, pitch: usize) {
            let whole = pitch == columns && from.pitch == (columns * from.step) as isize;
            let (rows, columns) = if whole { (1, rows * columns) } else { (rows, columns) };
            for row in 0..rows {
                // SAFETY: the caller's promise.
                unsafe {
                    match from.step {
                        0 => std::slice::from_raw_parts_mut(out.add(row * pitch), columns).fill(from.at(row, 0)),
                        _ => out.add(row * pitch).copy_from(from.row(row), columns),
                    }
                }
            }
        }
        // SAFETY: the caller's promise.
        unsafe {
            if lane == 4 {
                copy::<u32>(self, shape, out.cast(), pitch)
            } else {
                copy::<u64>(self, shape, out.cast(), pitch)
            }
        }
    }
}

/// The positions along an axis in the chunk whose first row and column are `first`.
pub unsafe fn axis(extents: &[usize], axis: usize, first: Shape, (rows, columns): Shape, out: *mut i64) -> View {
    // SAFETY: the caller's promise.
    let lanes = unsafe { std::slice::from_raw_parts_mut(out, rows.max(columns)) };
    let Some((_, between)) = extents[axis + 1..].split_last() else {
        lanes[..columns].iter_mut().zip(first.1 as i64..).for_each(|(lane, at)| *lane = at);
        return View::dense(out.cast(), (1, columns));
    };
    let period: usize = between.iter().product();
    let (mut at, mut left) = (first.0 / period % extents[axis], period - first.0 % period);
    let rows = if left >= rows { 1 } else { rows };
    for lane in &mut lanes[..rows] {
        (*lane, left) = (at as i64, left - 1);
        if left == 0 {
            (at, left) = (if at + 1 == extents[axis] { 0 } else { at + 1 }, period);
        }
    }
    View::dense(out.cast(), (rows, 1))
}

/// Adds a register to `I32` sums, which are held as `S` in rows that lie a pitch apart, and converts them.
pub unsafe fn add_to_sums<S: Copy + Into<i64>, T>(
    (sums, pitch): (*mut u8, usize),
    addend: View,
    (rows, columns): Shape,
    out: *mut u8,
    convert: impl Fn(i32) -> T,
) -> View {
    let total = |sum: S, addend: i64| convert((sum.into() as i32).wrapping_add(addend as i32));
    wide(
        #[inline(always)]
        || {
            for row in 0..rows {
                // SAFETY: the caller's promise.
                unsafe {
                    let sums = std::slice::from_raw_parts(sums.cast::<S>().add(row * pitch), columns);
                    let lanes = std::slice::from_raw_parts_mut(out.cast::<T>().add(row * columns), columns)
                        .iter_mut()
                        .zip(sums);
                    if addend.step == 0 {
                        let addend = addend.at(row, 0);
                        lanes.for_each(|(out, &sum)| *out = total(sum, addend));
                    } else {
                        let addends = std::slice::from_raw_parts(addend.row(row), columns);
                        lanes.zip(addends).for_each(|((out, &sum), &addend)| *out = total(sum, addend));
                    }
                }
            }
        },
    );
    View::dense(out, (rows, columns))
}

/// The first needed index outside `-extent..extent`.
pub unsafe fn first_outside(index: View, needed: View, extent: i64, shape: Shape) -> Option<i64> {
    let (rows, columns) = View::extent(&[index, needed], shape);
    let points = (0..rows).flat_map(|row| (0..columns).map(move |column| (row, column)));
    // SAFETY: the caller's promise.
    let mut lanes = points.map(|(row, column)| unsafe { (index.at(row, column), needed.at::<i64>(row, column)) });
    lanes.find(|(index, needed)| *needed != 0 && !(-extent..extent).contains(index)).map(|(index, _)| index)
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Function {
    Unary(Unary, DType),
    Binary(Binary, DType),
    Cast(DType, DType),
    Select(DType),
    /// Rounds the `F32` `a`, adds `b`, and saturates at the limits of an 8-bit integer.
    Quantise(DType),
    /// `a * b + c` on `F32`, with both roundings.
    Affine,
    /// `a * b + c` on sizes, where `a` is uniform.
    MulAdd,
    /// Division of sizes, and its remainder.
    FloorDiv,
    FloorRem,
    /// Counts a negative index from the end of the extent `b`. One out of range gives zero.
    Wrap,
}

/// The arguments of one function over `rows` by `columns` lanes, and its dense result.
struct Work {
    views: [View; 3],
    rows: usize,
    columns: usize,
    out: *mut u8,
}

impl Function {
    pub fn lane_size(self) -> usize {
        match self {
            Self::Unary(op, dtype) => lane_size(op.result(dtype)),
            Self::Binary(op, dtype) => lane_size(op.result(dtype)),
            Self::Cast(_, dtype) | Self::Select(dtype) => lane_size(dtype),
            Self::Affine => 4,
            Self::Quantise(_) | Self::MulAdd | Self::FloorDiv | Self::FloorRem | Self::Wrap => 8,
        }
    }

    /// A function of fewer arguments has its first repeated. A view that is returned through memory is read back only
    /// once all the lanes have been written.
    #[inline(always)]
    pub unsafe fn apply(self, mut views: [View; 3], shape: Shape, out: *mut u8) -> View {
        if let Self::Select(_) = self {
            for (wanted, other) in [(true, 2), (false, 1)] {
                // SAFETY: the caller's promise.
                if !unsafe { views[0].any(wanted, shape) } {
                    return views[other];
                }
            }
        }
        let shape = View::extent(&views, shape);
        let (mut rows, mut columns) = shape;
        if columns == 1 && views.iter().all(|view| matches!(view.pitch, 0 | 1)) {
            views.iter_mut().for_each(|view| view.step = view.pitch as usize);
        }
        if views.iter().all(|view| view.pitch == (columns * view.step) as isize) {
            (rows, columns) = (1, rows * columns);
        }
        // SAFETY: the caller's promise.
        unsafe { self.run(&Work { views, rows, columns, out }) };
        View::dense(out, shape)
    }

    #[inline(never)]
    unsafe fn run(self, work: &Work) {
        // SAFETY: the caller's promise; each arm uses the lanes of the types that it matched.
        unsafe {
            match self {
                Self::Unary(op, dtype) => unary(op, dtype, work),
                Self::Binary(op, dtype) => binary(op, dtype, work),
                Self::Cast(from, to) => cast(from, to, work),
                Self::Select(DType::F32) => wide(
                    #[inline(always)]
                    || work.select::<u32>(),
                ),
                Self::Select(_) => work.select::<u64>(),
                Self::Quantise(dtype) => {
                    let code = quantiser(dtype);
                    wide(
                        #[inline(always)]
                        || work.zip(|x, zero| i64::from(code(x, zero))),
                    )
                }
                Self::Affine => wide(
                    #[inline(always)]
                    || work.affine(),
                ),
                Self::MulAdd => {
                    let ([a, b, c], factor) = (work.views, work.views[0].at::<i64>(0, 0));
                    Work { views: [b, c, a], ..*work }.zip(|b: i64, c: i64| factor.wrapping_mul(b).wrapping_add(c));
                }
                Self::FloorDiv => work.zip(floor_div),
                Self::FloorRem => work.zip(|a: i64, b: i64| a.wrapping_sub(b.wrapping_mul(floor_div(a, b)))),
                Self::Wrap => work.zip(|at: i64, extent: i64| {
                    let at = if at < 0 { at.wrapping_add(extent) } else { at };
                    if (0..extent).contains(&at) { at } else { 0 }
                }),
            }
        }
    }
}

/// What `Function::Quantise` does to one lane.
#[inline(always)]
pub fn quantiser(dtype: DType) -> impl Fn(f32, f32) -> i32 + Copy {
    let (least, most) = if dtype == DType::U8 { (0.0, 255.0) } else { (-128.0, 127.0) };
    move |x: f32, zero: f32| {
        let whole = x.round_ties_even() + zero;
        let whole = if whole.is_nan() { 0.0 } else { whole };
        let whole = if whole < least { least } else { whole };
        // SAFETY: it is a number within the range of a byte.
        unsafe { (if whole > most { most } else { whole }).to_int_unchecked() }
    }
}

#[inline(always)]
fn floor_div(a: i64, b: i64) -> i64 {
    match (u32::try_from(a), u32::try_from(b)) {
        _ if b > 0 && b & (b - 1) == 0 => a >> b.trailing_zeros(),
        (Ok(a), Ok(b @ 1..)) => (a / b).into(),
        _ => SizeFunction::Div.eval(|i| [a, b][i]),
    }
}

impl Work {
    #[inline(always)]
    unsafe fn input<T>(&self, view: usize, row: usize) -> &[T] {
        // SAFETY: the caller's promise, for a view whose step is 1 or a row of one lane.
        unsafe { std::slice::from_raw_parts(self.views[view].row(row), self.columns) }
    }

    #[inline(always)]
    unsafe fn output<'a, T>(&self, row: usize) -> &'a mut [T] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.out.cast::<T>().add(row * self.columns), self.columns) }
    }

    #[inline(always)]
    unsafe fn map<A: Copy, R>(&self, f: impl Fn(A) -> R) {
        for row in 0..self.rows {
            // SAFETY: the caller's promise. The only argument varies along the columns, if there are several.
            unsafe { self.output(row).iter_mut().zip(self.input(0, row)).for_each(|(out, &a)| *out = f(a)) }
        }
    }

    #[inline(always)]
    unsafe fn zip<A: Copy, R>(&self, f: impl Fn(A, A) -> R) {
        let [a, b, _] = self.views;
        for row in 0..self.rows {
            // SAFETY: the caller's promise. One argument varies along the columns, if there are several.
            unsafe {
                let out = self.output(row).iter_mut();
                if b.step == 0 {
                    let b = b.at(row, 0);
                    out.zip(self.input(0, row)).for_each(|(out, &a)| *out = f(a, b));
                } else if a.step == 0 {
                    let a = a.at(row, 0);
                    out.zip(self.input(1, row)).for_each(|(out, &b)| *out = f(a, b));
                } else {
                    out.zip(self.input(0, row)).zip(self.input(1, row)).for_each(|((out, &a), &b)| *out = f(a, b));
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn affine(&self) {
        let [a, b, c] = self.views;
        for row in 0..self.rows {
            // SAFETY: the caller's promise. Only the views that vary along the columns are read as rows.
            unsafe {
                let out = self.output::<f32>(row).iter_mut().enumerate();
                let lane = |view: View, step: usize, column: usize| *view.row::<f32>(row).add(column * step);
                match [a.step, b.step, c.step] {
                    [1, 1, 1] => out.for_each(|(at, out)| *out = lane(a, 1, at) * lane(b, 1, at) + lane(c, 1, at)),
                    [1, 0, 1] => {
                        let factor = lane(b, 0, 0);
                        out.for_each(|(at, out)| *out = lane(a, 1, at) * factor + lane(c, 1, at))
                    }
                    _ => out.for_each(|(at, out)| {
                        *out = a.at::<f32>(row, at) * b.at::<f32>(row, at) + c.at::<f32>(row, at)
                    }),
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn select<T: Copy>(&self) {
        let [condition, then, _] = self.views;
        for row in 0..self.rows {
            // SAFETY: the caller's promise.
            unsafe {
                let out = self.output::<T>(row);
                let taken = if condition.at::<i64>(row, 0) != 0 && condition.step == 0 { 1 } else { 2 };
                match self.views[taken].step {
                    0 => out.fill(self.views[taken].at(row, 0)),
                    _ => out.copy_from_slice(self.input(taken, row)),
                }
                if condition.step == 0 {
                    continue;
                }
                let lanes = out.iter_mut().zip(self.input::<i64>(0, row));
                let pick =
                    |flag: i64, then: T, otherwise: T| std::hint::select_unpredictable(flag != 0, then, otherwise);
                if then.step == 0 {
                    let then = then.at(row, 0);
                    lanes.for_each(|(out, &flag)| *out = pick(flag, then, *out));
                } else {
                    lanes.zip(self.input(1, row)).for_each(|((out, &flag), &then)| *out = pick(flag, then, *out));
                }
            }
        }
    }

    unsafe fn vectors(&self, op: impl SimdUnaryOp<f32>) {
        for row in 0..self.rows {
            // SAFETY: the caller's promise, as in `map`.
            unsafe { op.map(self.input(0, row), self.output::<MaybeUninit<f32>>(row)) };
        }
    }

    /// Any function, by its definition.
    unsafe fn scalars(&self, from: DType, to: DType, f: &dyn Fn(Scalar, Scalar) -> Scalar) {
        for (row, column) in (0..self.rows).flat_map(|row| (0..self.columns).map(move |column| (row, column))) {
            // SAFETY: the caller's promise.
            unsafe {
                let [a, b] = [self.views[0], self.views[1]].map(|view| match from {
                    DType::F32 => Scalar::Float(view.at::<f32>(row, column).into()),
                    DType::F64 => Scalar::Float(view.at(row, column)),
                    _ => Scalar::Int(view.at(row, column)),
                });
                match to {
                    DType::F32 => self.output(row)[column] = f(a, b).float() as f32,
                    DType::F64 => self.output(row)[column] = f(a, b).float(),
                    _ => self.output(row)[column] = f(a, b).int(),
                }
            }
        }
    }

    /// Wraps the results to an integer type.
    #[inline(always)]
    unsafe fn wrap(&self, dtype: DType) {
        let (shift, signed) = (64 - 8 * dtype.size(), matches!(dtype, DType::I8 | DType::I16 | DType::I32));
        let (mask, sign) = ((u64::MAX >> shift) as i64, i64::from(signed) << (63 - shift));
        for row in 0..if shift > 0 { self.rows } else { 0 } {
            // SAFETY: the caller's promise.
            unsafe { self.output::<i64>(row) }.iter_mut().for_each(|x| *x = ((*x & mask) ^ sign) - sign);
        }
    }
}

/// The library's error function, with its series near zero, where the library's error is not relative.
struct Erf;

impl SimdUnaryOp<f32> for Erf {
    #[inline(always)]
    fn eval<I: Isa>(&self, isa: I, x: I::F32) -> I::F32 {
        let ops = isa.f32();
        let (square, scale) = (ops.mul(x, x), std::f32::consts::FRAC_2_SQRT_PI);
        let terms = [ops.splat(scale / -3.0), ops.splat(scale / 10.0), ops.splat(scale / -42.0)];
        let series = ops.mul(x, ops.add(ops.splat(scale), ops.poly_eval(square, &terms)));
        ops.select(series, rten_vecmath::Erf::apply(isa, x), ops.lt(ops.abs(x), ops.splat(0.25)))
    }
}

/// `work.$method($f)` on the widest vectors.
macro_rules! vectorised {
    ($work:ident.$method:ident($f:expr)) => {
        wide(
            #[inline(always)]
            || $work.$method($f),
        )
    };
}

unsafe fn unary(op: Unary, dtype: DType, work: &Work) {
    // SAFETY: the caller's promise; each arm uses the lanes of the type that it matched.
    unsafe {
        match (dtype, op) {
            (DType::F32, Unary::Abs) => work.map(f32::abs),
            (DType::F32, Unary::Neg) => work.map(|x: f32| -x),
            (DType::F32, Unary::IsNan) => work.map(|x: f32| i64::from(x.is_nan())),
            (DType::F32, Unary::Sqrt) => work.map(f32::sqrt),
            (DType::F32, Unary::Floor) => vectorised!(work.map(f32::floor)),
            (DType::F32, Unary::Round) => vectorised!(work.map(f32::round_ties_even)),
            (DType::F32, Unary::RoundToF16) => work.map(|x: f32| half::f16::from_f32(x).to_f32()),
            (DType::F32, Unary::Log) => work.map(f32::ln),
            (DType::F32, Unary::Sin) => work.map(f32::sin),
            (DType::F32, Unary::Cos) => work.map(f32::cos),
            (DType::F32, Unary::Exp) => work.vectors(rten_vecmath::Exp {}),
            (DType::F32, Unary::Sigmoid) => work.vectors(rten_vecmath::Sigmoid {}),
            (DType::F32, Unary::Tanh) => work.vectors(rten_vecmath::Tanh {}),
            (DType::F32, Unary::Gelu) => work.vectors(rten_vecmath::Gelu {}),
            (DType::F32, Unary::Erf) => work.vectors(Erf),
            (DType::Bool, Unary::Not) => work.map(|x: i64| x ^ 1),
            _ => match (op, if let Unary::Decode(of) | Unary::Encode(of) = op { Minifloat::of(of) } else { None }) {
                (Unary::Decode(_), Some(float)) => work.map(|x: i64| float.decode(x as u32)),
                (_, Some(float)) => work.map(|x: f32| i64::from(float.encode(x))),
                _ => work.scalars(dtype, op.result(dtype), &|x, _| op.eval(dtype, x)),
            },
        }
    }
}

unsafe fn binary(op: Binary, dtype: DType, work: &Work) {
    let (float, signed) = (dtype == DType::F32, !matches!(dtype, DType::F32 | DType::F64 | DType::U64));
    // SAFETY: the caller's promise; each arm uses the lanes of the type that it matched.
    unsafe {
        match op {
            Binary::Add if float => vectorised!(work.zip(|a: f32, b| a + b)),
            Binary::Sub if float => vectorised!(work.zip(|a: f32, b| a - b)),
            Binary::Mul if float => vectorised!(work.zip(|a: f32, b| a * b)),
            Binary::Div if float => vectorised!(work.zip(|a: f32, b| a / b)),
            Binary::Min if float => vectorised!(work.zip(minimum)),
            Binary::Max if float => vectorised!(work.zip(maximum)),
            Binary::Pow if float => work.zip(f32::powf),
            Binary::Equal if float => work.zip(|a: f32, b| i64::from(a == b)),
            Binary::Less if float => work.zip(|a: f32, b| i64::from(a < b)),
            Binary::LessOrEqual if float => work.zip(|a: f32, b| i64::from(a <= b)),
            Binary::Add if dtype == DType::I32 => {
                vectorised!(work.zip(|a: i64, b| i64::from((a as i32).wrapping_add(b as i32))))
            }
            Binary::Mul if dtype == DType::I32 => {
                vectorised!(work.zip(|a: i64, b| i64::from((a as i32).wrapping_mul(b as i32))))
            }
            Binary::Add | Binary::Sub | Binary::Mul if signed && dtype != DType::Bool => {
                match op {
                    Binary::Add => work.zip(i64::wrapping_add),
                    Binary::Sub => work.zip(i64::wrapping_sub),
                    _ => work.zip(i64::wrapping_mul),
                }
                vectorised!(work.wrap(dtype));
            }
            Binary::Min if signed => work.zip(i64::min),
            Binary::Max if signed => work.zip(i64::max),
            Binary::And if signed => work.zip(|a: i64, b| a & b),
            Binary::Or if signed => work.zip(|a: i64, b| a | b),
            Binary::Equal if signed => work.zip(|a: i64, b| i64::from(a == b)),
            Binary::Less if signed => work.zip(|a: i64, b| i64::from(a < b)),
            Binary::LessOrEqual if signed => work.zip(|a: i64, b| i64::from(a <= b)),
            _ => work.scalars(dtype, op.result(dtype), &|a, b| op.eval(dtype, a, b)),
        }
    }
}

unsafe fn cast(from: DType, to: DType, work: &Work) {
    // SAFETY: the caller's promise; each arm uses the lanes of the types that it matched.
    unsafe {
        match (from, to) {
            (DType::F64 | DType::U64, _) | (_, DType::F64 | DType::U64) => {
                work.scalars(from, to, &|x, _| x.cast(from, to))
            }
            (DType::F32, DType::Bool) => work.map(|x: f32| i64::from(x != 0.0)),
            (_, DType::Bool) => work.map(|x: i64| i64::from(x != 0)),
            (DType::I64 | DType::U32, DType::F32) => work.map(|x: i64| x as f32),
            (_, DType::F32) => vectorised!(work.map(|x: i64| x as i32 as f32)),
            _ => {
                if from == DType::F32 {
                    work.map(|x: f32| x as i64)
                } else {
                    work.map(|x: i64| x)
                }
                vectorised!(work.wrap(to));
            }
        }
    }
}
