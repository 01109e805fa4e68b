//! Packs quantised weights into the records of `gemm_codes.cuh`.

use half::f16;
use unstall_ir::{Code, DType, PackedMatrix};

use super::{CHUNK_BYTES, GROUP};
use crate::abi::RECORD_COLUMNS;
use crate::emit::{self, Emitter, constants};

/// The elements of a step, and those that a thread widens at once, with one scale.
const STEP: usize = 64;
const QUARTER: usize = 16;
/// The largest weight, over the gain, is at most this. It leaves `f16` room for an offset.
const LARGEST: f32 = 16384.0;

constants! {
    struct Constants { code_bits: usize, scales: usize, offsets: bool, exact: bool, levels: emit::Code, table_bytes: Vec<i64> }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Levels {
    /// Counted from the middle code.
    Integers,
    Table([f32; 16]),
    E4m3,
    E5m2,
}

/// What a kernel must know to widen codes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Coding {
    dtype: DType,
    levels: Levels,
    /// Of a column, in one step.
    scales: usize,
    offsets: bool,
    /// Whether the weights become the very `f32` that they stand for, and not 16-bit floats.
    exact: bool,
}

impl Coding {
    pub fn of(matrix: &PackedMatrix, exact: bool) -> Option<Self> {
        let dtype = matrix.dtype();
        let table = || Levels::Table(std::array::from_fn(|code| matrix.levels()[code]));
        let levels = match dtype {
            _ if matrix.table().is_some() => (dtype.bits() == 4).then(table)?,
            DType::Code(Code::F4E2M1) => table(),
            DType::Code(Code::F8E4M3Fn) => Levels::E4m3,
            DType::Code(Code::F8E5M2) => Levels::E5m2,
            DType::Code(code) if !code.is_integer() => return None,
            _ => Levels::Integers,
        };
        let fits = |scales: &usize| matrix.block >= matrix.depth || matrix.block.is_multiple_of(STEP / scales);
        let scales = [1, 2, STEP / QUARTER].into_iter().find(fits)?;
        let coding = Self { dtype, levels, scales, offsets: false, exact };
        let offsets = matrix.common_zero() != Some(coding.middle());
        (!exact || !offsets || matrix.whole_zeros()).then_some(Self { offsets, ..coding })
    }

    fn is_signed(self) -> bool {
        self.levels == Levels::Integers && matches!(self.dtype, DType::I8 | DType::Code(Code::I4 | Code::I2))
    }

    /// The level that the kernel takes for zero.
    fn middle(self) -> f32 {
        if self.levels == Levels::Integers && !self.is_signed() { (1 << (self.dtype.bits() - 1)) as f32 } else { 0.0 }
    }

    /// A level over what the kernel makes of its code, and the largest of the latter.
    fn unit_and_reach(self) -> (f32, f32) {
        match self.levels {
            Levels::Integers => (1.0, (1 << (self.dtype.bits() - 1)) as f32),
            Levels::Table(levels) => (1.0, levels.iter().fold(1.0, |most, level| level.abs().max(most))),
            Levels::E4m3 => (256.0, 2.0),
            // Few weights are near the end of this range, and their scale must stay a normal number.
            Levels::E5m2 => (1.0, 32768.0),
        }
    }

    fn factor_bytes(self) -> usize {
        2 + 2 * usize::from(self.offsets) + 2 * usize::from(self.exact)
    }

    /// Of one column, in one step.
    pub fn bytes(self) -> i64 {
        (STEP * self.dtype.bits() / 8 + self.scales * self.factor_bytes()) as i64
    }

    /// Whether `gemm_turned.cuh` takes it.
    pub fn turns(self) -> bool {
        self.dtype.bits() == 8 || self.levels == Levels::Integers && self.dtype.bits() == 4
    }

    pub fn dtype(self) -> DType {
        self.dtype
    }

    pub fn emit(self, io: &mut Emitter) {
        let (name, table) = match self.levels {
            Levels::Table(levels) => ("Table".into(), levels),
            other => (format!("{other:?}"), Default::default()),
        };
        let bits = table.map(|level| if self.exact { level.to_bits() } else { f16::from_f32(level).to_bits().into() });
        let word = |at: usize| u32::from_le_bytes(std::array::from_fn(|i| bits[at % 4 * 4 + i].to_le_bytes()[at / 4]));
        io.constants(Constants {
            code_bits: self.dtype.bits(),
            scales: self.scales,
            offsets: self.offsets,
            exact: self.exact,
            levels: emit::Code(format!("Levels::{name}")),
            table_bytes: (0..16).map(|at| word(at).into()).collect(),
        });
    }

    /// Packs matrices of one shape, whose columns are counted one after another and each put in its `place`.
    pub fn pack(self, matrices: &[&PackedMatrix], place: impl Fn(usize) -> usize) -> Vec<u8> {
        let (columns, depth) = (matrices[0].columns, matrices[0].depth);
        let (steps, padded) = (depth.div_ceil(STEP), (columns * matrices.len()).next_multiple_of(GROUP as usize));
        let (per_record, code_bytes) = (RECORD_COLUMNS as usize, STEP * self.dtype.bits() / 8);
        let (record, (unit, reach)) = (per_record * self.bytes() as usize, self.unit_and_reach());
        let mut packed = vec![0; steps * padded / per_record * record + CHUNK_BYTES as usize];
        let mut factors = vec![[0.0f32; 2]; steps * padded * self.scales];
        for first in (0..columns).step_by(GROUP as usize) {
            for (turn, matrix) in matrices.iter().enumerate() {
                let read = matrix.read(first..columns.min(first + GROUP as usize));
                for (own, codes) in read.codes.chunks(depth).enumerate() {
                    let column = place(turn * columns + first + own);
                    for (step, codes) in codes.chunks(STEP).enumerate() {
                        let line = step * padded + column;
                        let start = line / per_record * record + line % per_record * code_bytes;
                        self.pack_codes(codes, &mut packed[start..][..code_bytes]);
                        for (part, codes) in codes.chunks(STEP / self.scales).enumerate() {
                            let at = own * matrix.blocks() + (step * STEP + part * STEP / self.scales) / matrix.block;
                            // The kernel would take this code for a number.
                            let is_nan = self.levels == Levels::E4m3 && codes.iter().any(|code| code & 0x7f == 0x7f);
                            let scale = if is_nan { f32::NAN } else { read.scales[at] };
                            factors[line * self.scales + part] = [scale * unit, self.middle() - read.zeros[at]];
                        }
                    }
                }
            }
        }

        let sizes = factors.iter().map(|[scale, offset]| scale.abs() * reach.max(offset.abs() / unit));
        let largest = sizes.filter(|size| size.is_finite()).fold(0.0, f32::max);
        let gain = (largest / LARGEST).log2().ceil().clamp(-100.0, 100.0).exp2();
        let (records, tail) = packed.split_at_mut(steps * padded / per_record * record);
        tail[..4].copy_from_slice(&gain.to_le_bytes());
        for (record, factors) in records.chunks_mut(record).zip(factors.chunks(per_record * self.scales)) {
            self.pack_factors(factors, gain, &mut record[per_record * code_bytes..]);
        }
        packed
    }

    /// Each of `factors` is a scale for what the kernel makes of a code, and what a level lacks.
    fn pack_factors(self, factors: &[[f32; 2]], gain: f32, to: &mut [u8]) {
        let (half, unit) = (|number: f32| f16::from_f32(number).to_le_bytes(), self.unit_and_reach().0);
        if self.exact {
            let (scales, offsets) = to.split_at_mut(4 * factors.len());
            scales.as_chunks_mut().0.iter_mut().zip(factors).for_each(|(to, own)| *to = own[0].to_le_bytes());
            return offsets.as_chunks_mut().0.iter_mut().zip(factors).for_each(|(to, own)| *to = half(own[1]));
        }
        for (to, [scale, offset]) in to.chunks_mut(self.factor_bytes()).zip(factors) {
            let both = [scale / gain, offset / unit * scale / gain];
            to.as_chunks_mut().0.iter_mut().zip(both).for_each(|(to, number)| *to = half(number));
        }
    }

    fn pack_codes(self, codes: &[u8], to: &mut [u8]) {
        let mut whole = [0; STEP];
        whole[..codes.len()].copy_from_slice(codes);
        match (self.dtype.bits(), self.levels) {
            (_, Levels::Table(_)) => pack_words::<8, false>(&whole, false, to),
            (2, _) => pack_words::<16, true>(&whole, self.is_signed(), to),
            (4, _) => pack_words::<8, true>(&whole, self.is_signed(), to),
            _ if self.exact => pack_words::<4, true>(&whole, self.is_signed(), to),
            _ => {
                let dealt = |at: usize| whole[at / QUARTER * QUARTER + at % QUARTER / 4 * 2 + at % 4 / 2 * 8 + at % 2];
                pack_words::<4, true>(&std::array::from_fn(dealt), self.is_signed(), to)
            }
        }
    }
}

/// `COUNT` codes to a word: in order, or with `HALVES` the even ones before the odd ones.
fn pack_words<const COUNT: usize, const HALVES: bool>(codes: &[u8; STEP], signed: bool, to: &mut [u8]) {
    let bits = 32 / COUNT;
    let (all, sign) = ((1 << bits) - 1, u32::from(signed) << (bits - 1));
    for (to, codes) in to.as_chunks_mut::<4>().0.iter_mut().zip(codes.as_chunks::<COUNT>().0) {
        let place = |i: usize| if HALVES { i / 2 * bits + i % 2 * 16 } else { i * bits };
        *to = (0..COUNT).fold(0, |word, i| word | ((u32::from(codes[i]) ^ sign) & all) << place(i)).to_le_bytes();
    }
}
