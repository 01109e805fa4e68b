//! Expressions as register programs that run over chunks of points.
//!
//! A formula sees its shape as a matrix: the columns are the innermost axis, and the rows are all the others. A chunk
//! is a rectangle of that matrix. A register that does not vary along the rows or the columns of a chunk holds only
//! one of them, so an offset costs an operation for each row, and a bias is never copied.
//!
//! A lane is an `f32`, an `f64`, or an `i64` for every integer type and for bools.

mod access;
mod compile;
mod lanes;
pub mod order;
mod patterns;

use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;
use unstall_ir::{DType, Dim, Failure, Scalar};

use crate::memory::{Scratch, Span};
use access::Access;
pub use compile::Walk;
use lanes::{Function, View};

/// The most points in a chunk. On a Zen 5, half as many made no float model quicker.
pub const CHUNK: usize = 2048;

/// A number that is the same at all points.
enum Uniform {
    Const(DType, Scalar),
    Size(Dim),
}

/// Operands are registers, each of which one instruction or uniform sets.
enum Instruction {
    /// The position along one of the formula's axes.
    Axis(usize),
    /// The caller's data, with lanes of this size.
    Given(usize),
    /// The same for `I32`, which a product gives in four bytes.
    GivenSums,
    /// Those plus a register, as `F32`.
    SumsAsFloats(usize),
    Apply(Function, [usize; 3]),
    /// Gives zero out of range, which is where the side of a selection that is not taken may point.
    Load(Access),
    /// Skips `count` instructions unless some lane of `condition` is `wanted`.
    Skip {
        condition: usize,
        wanted: bool,
        count: usize,
    },
    /// Fails the call if `index` is out of range in a lane that is `needed`.
    Check {
        index: usize,
        extent: usize,
        needed: usize,
        place: Arc<str>,
    },
    Store(Access, usize),
    /// `Function::Quantise` with a uniform zero point, straight into a value.
    StoreCodes(Access, [usize; 2]),
    /// Copies a register with lanes of the given size to the caller's data.
    Give(usize, usize),
}

pub struct Formula {
    /// The shape, with neighbouring axes merged where every offset allows it. Never empty.
    extents: Vec<Dim>,
    uniforms: Vec<(usize, Uniform)>,
    /// With the register of each, and the offset of its buffer.
    code: Vec<(Instruction, usize, usize)>,
    registers: usize,
    buffer_bytes: usize,
}

/// A formula at one call's sizes, on one thread.
pub struct Runner<'a> {
    formula: &'a Formula,
    spans: &'a [Span],
    extents: &'a mut [usize],
    views: &'a mut [View],
    buffers: *mut u8,
}

pub fn lane_size(dtype: DType) -> usize {
    if dtype.computed() == DType::F32 { 4 } else { 8 }
}

/// Lanes of a type that is known only at run time.
pub struct Lanes<'a> {
    pub dtype: DType,
    words: &'a mut [u64],
}

impl<'a> Lanes<'a> {
    /// Takes the room of `count` elements of `u64`.
    pub fn new(dtype: DType, count: usize, scratch: &mut Scratch<'a>) -> Self {
        Self { dtype, words: scratch.take(count) }
    }

    pub fn typed<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(self.words)
    }

    #[inline]
    pub fn get(&self, at: usize) -> Scalar {
        match self.dtype {
            DType::F32 => Scalar::Float(bytemuck::cast_slice::<u64, f32>(self.words)[at].into()),
            DType::F64 => Scalar::Float(f64::from_bits(self.words[at])),
            _ => Scalar::Int(self.words[at] as i64),
        }
    }

    #[inline]
    pub fn set(&mut self, at: usize, value: Scalar) {
        match self.dtype {
            DType::F32 => self.typed()[at] = value.float() as f32,
            DType::F64 => self.words[at] = value.float().to_bits(),
            _ => self.words[at] = value.int() as u64,
        }
    }

    pub fn data(&mut self) -> Data<'_> {
        Data { bytes: bytemuck::cast_slice_mut(self.words), lane: lane_size(self.dtype) }
    }
}

/// The caller's lanes: a formula reads `Kind::Result` from them, and an operand's formula writes its values to them.
pub struct Data<'a> {
    bytes: &'a mut [u8],
    lane: usize,
}

impl<'a, T: Pod> From<&'a mut [T]> for Data<'a> {
    fn from(lanes: &'a mut [T]) -> Self {
        Self { bytes: bytemuck::cast_slice_mut(lanes), lane: size_of::<T>() }
    }
}

impl Data<'_> {
    pub fn none() -> Self {
        Self { bytes: &mut [], lane: 0 }
    }

    fn after(&mut self, first: usize) -> Data<'_> {
        Data { bytes: &mut self.bytes[first * self.lane..], lane: self.lane }
    }

    /// The start of a rectangle, which is checked to fit.
    fn rectangle(&mut self, lane: usize, (rows, columns): (usize, usize), pitch: usize) -> *mut u8 {
        assert!(lane == self.lane && ((rows - 1) * pitch + columns) * lane <= self.bytes.len());
        self.bytes.as_mut_ptr()
    }
}

impl Formula {
    pub fn scratch(&self) -> u64 {
        Scratch::room::<usize>(self.extents.len())
            + Scratch::room::<View>(self.registers)
            + Scratch::room::<u64>(self.uniforms.len())
            + Scratch::room::<u8>(self.buffer_bytes)
    }

    /// A rough count of the operations at one point.
    pub fn cost(&self) -> usize {
        1 + self.code.len() / 2
    }

    pub fn start<'a, 's: 'a>(&'a self, symbols: &[i64], spans: &'a [Span], scratch: &mut Scratch<'s>) -> Runner<'a> {
        let (extents, views) = (scratch.take(self.extents.len()), scratch.take::<View>(self.registers));
        extents.iter_mut().zip(&self.extents).for_each(|(to, dim)| *to = dim.eval(symbols, &[]).max(0) as usize);
        for (word, (register, uniform)) in scratch.take::<u64>(self.uniforms.len()).iter_mut().zip(&self.uniforms) {
            *word = match uniform {
                Uniform::Size(dim) => dim.eval(symbols, &[]) as u64,
                Uniform::Const(DType::F32, value) => bytemuck::cast([value.float() as f32; 2]),
                Uniform::Const(DType::F64, value) => value.float().to_bits(),
                Uniform::Const(_, value) => value.int() as u64,
            };
            views[*register] = View::uniform(std::ptr::from_ref(word).cast());
        }
        Runner { formula: self, spans, extents, views, buffers: scratch.take::<u8>(self.buffer_bytes).as_mut_ptr() }
    }
}

impl Runner<'_> {
    /// Runs over row-major positions, for which `data` has consecutive lanes.
    pub fn flat(&mut self, points: Range<usize>, mut data: Data) -> Result<(), Failure> {
        let (width, mut at) = (self.extents[self.extents.len() - 1], points.start);
        while at < points.end {
            let (row, column, left) = (at / width, at % width, points.end - at);
            let (rows, columns) =
                if column == 0 && left >= width { (left / width, width) } else { (1, left.min(width - column)) };
            self.tile(row..row + rows, column..column + columns, data.after(at - points.start), width)?;
            at += rows * columns;
        }
        Ok(())
    }

    /// Runs over a rectangle, whose rows lie `pitch` lanes apart in `data`.
    pub fn tile(
        &mut self,
        rows: Range<usize>,
        columns: Range<usize>,
        mut data: Data,
        pitch: usize,
    ) -> Result<(), Failure> {
        let height = CHUNK / columns.len().clamp(1, CHUNK);
        for row in rows.clone().step_by(height) {
            for column in columns.clone().step_by(CHUNK) {
                let shape = (height.min(rows.end - row), CHUNK.min(columns.end - column));
                let data = data.after((row - rows.start) * pitch + column - columns.start);
                self.chunk((row, column), shape, data, pitch)?;
            }
        }
        Ok(())
    }

    fn chunk(
        &mut self,
        first: (usize, usize),
        shape: (usize, usize),
        mut data: Data,
        pitch: usize,
    ) -> Result<(), Failure> {
        let (views, mut code) = (&mut *self.views, self.formula.code.iter());
        while let Some((instruction, register, buffer)) = code.next() {
            let out = self.buffers.wrapping_add(*buffer);
            // SAFETY: `out` has room for a chunk of the instruction's lanes, and nothing else writes it. The registers
            // that an instruction reads were set for this chunk, with the lanes that it expects. Spans are valid.
            views[*register] = unsafe {
                match instruction {
                    Instruction::Axis(axis) => lanes::axis(self.extents, *axis, first, shape, out.cast()),
                    Instruction::Given(lane) => {
                        View { start: data.rectangle(*lane, shape, pitch), pitch: pitch as isize, step: 1 }
                    }
                    Instruction::SumsAsFloats(addend) => {
                        let (sums, addend, float) =
                            (data.rectangle(data.lane, shape, pitch), views[*addend], |sum| sum as f32);
                        match data.lane {
                            4 => lanes::add_to_sums::<i32, _>((sums, pitch), addend, shape, out, float),
                            _ => lanes::add_to_sums::<i64, _>((sums, pitch), addend, shape, out, float),
                        }
                    }
                    Instruction::GivenSums if data.lane == 4 => {
                        let (sums, zero) =
                            (data.rectangle(4, shape, pitch), View::uniform(std::ptr::from_ref(&0i64).cast()));
                        lanes::add_to_sums::<i32, _>((sums, pitch), zero, shape, out, i64::from)
                    }
                    Instruction::GivenSums => {
                        View { start: data.rectangle(8, shape, pitch), pitch: pitch as isize, step: 1 }
                    }
                    Instruction::Apply(function, [a, b, c]) => {
                        function.apply([views[*a], views[*b], views[*c]], shape, out)
                    }
                    Instruction::Load(access) => access.load(self.spans, views, (first.1, shape), out),
                    Instruction::Skip { condition, wanted, count } => {
                        if !views[*condition].any(*wanted, shape) {
                            // Only a selection reads what was skipped, and it does not look at this side.
                            code.nth(count - 1);
                        }
                        continue;
                    }
                    Instruction::Check { index, extent, needed, place } => {
                        let extent = views[*extent].at(0, 0);
                        match lanes::first_outside(views[*index], views[*needed], extent, shape) {
                            Some(index) => return Err(Failure::index(place, index, extent)),
                            None => continue,
                        }
                    }
                    Instruction::Store(access, from) => {
                        access.store(self.spans, views, (first.1, shape), views[*from]);
                        continue;
                    }
                    Instruction::StoreCodes(access, from) => {
                        access.store_codes(self.spans, views, (first.1, shape), from.map(|from| views[from]));
                        continue;
                    }
                    Instruction::Give(from, lane) => {
                        views[*from].copy(*lane, shape, data.rectangle(*lane, shape, pitch), pitch);
                        continue;
                    }
                }
            };
        }
        Ok(())
    }
}
