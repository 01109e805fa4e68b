//! `F32` products on tensor cores, with each number in two TF32 parts: see `gemm_parts.cuh`.

use unstall_ir::{DType, Op};
use unstall_rewrite::Place;

use super::product::Product;
use super::tile::Tile;
use super::{LINE_BYTES, exact_records};
use crate::Step;
use crate::abi::PARTS_LIFT;
use crate::device::{Multiplied, Wgmma};
use crate::emit::{Emitter, constants};
use crate::fitted::fitted;
use crate::launch::Target;

/// Smaller matrices have too little to multiply, and shorter sums are more accurate without tensor cores.
const FEWEST_WEIGHTS: i64 = 1024;
const FEWEST_CHUNKS: i64 = 4;
/// Parts take twice the weights' memory, so a model with more than this goes without.
const MOST_MODEL_BYTES: u64 = 6 << 30;
/// Tensor cores round towards zero, so a sum of many products comes out this much too small on average, with `wgmma` and
/// with `mma.sync`. Over many layers that would outgrow the errors that have no sign. Measured on an H100.
const SHORTFALLS: [f64; 2] = [8.6e-8, 4.2e-8];
/// What the parts of A take of a thread's registers with `wgmma`, beyond those that only its epilogue needs.
pub const REGISTERS: i64 = 20;

constants! {
    struct Constants { in_parts: bool }
}

/// How weights are divided.
#[derive(Clone, Copy, Debug)]
pub struct Parts {
    shortfall: f64,
}

/// The step as such a product, if that pays.
pub fn product(step: Step) -> Option<Product> {
    let (plan, op) = (step.plan, &step.node().op);
    let suits = matches!(op, Op::MatMul { .. } | Op::Conv(_)) && plan.graph.factor_type(op.operands()[0]) == DType::F32;
    (suits && step.target.gains_by_parts() && exact_records(step).is_none()).then_some(())?;
    // It lies in memory as one in TF32 does, but no taps share a tile.
    let target = &Target { tf32: true, wgmma: false, ..step.target.clone() };
    let mut product = Product::of(Step { target, ..step }).filter(|product| product.element == Multiplied::TF32)?;
    let chunks = product.weights.chunks() * product.axes.iter().map(|axis| axis.taps).product::<i64>();
    let weights = plan.graph.values.iter().zip(&plan.places).filter(|(_, place)| **place == Place::Weight);
    let pays = chunks >= FEWEST_CHUNKS
        && chunks * product.per_chunk() * product.weights.columns >= FEWEST_WEIGHTS
        && weights.map(|(value, _)| value.max_bytes()).sum::<u64>() <= MOST_MODEL_BYTES;
    product.weights.parts = Some(Parts { shortfall: SHORTFALLS[usize::from(!step.target.wgmma)] });
    pays.then_some(product)
}

impl Parts {
    pub fn emit(self, io: &mut Emitter) {
        io.constants(Constants { in_parts: true });
    }

    /// Follows the high parts of each eight lines of `F32` with their low parts.
    pub fn pack(self, lines: &[u8]) -> Vec<u8> {
        const EIGHT_LINES: usize = 8 * LINE_BYTES as usize;
        let mut packed = vec![0; 2 * lines.len()];
        for (from, to) in lines.chunks(EIGHT_LINES).zip(packed.chunks_mut(2 * EIGHT_LINES)) {
            let (highs, lows) = to.split_at_mut(EIGHT_LINES);
            for ((&weight, high), low) in
                from.as_chunks().0.iter().zip(highs.as_chunks_mut().0).zip(lows.as_chunks_mut().0)
            {
                [*high, *low] = self.of(f32::from_le_bytes(weight)).map(f32::to_le_bytes);
            }
        }
        packed
    }

    /// Only a weight that uses the last bits of an `F32` makes up for the shortfall, so that products of integers and
    /// of short fractions stay exact.
    fn of(self, weight: f32) -> [f32; 2] {
        let lifted = f64::from(weight) * f64::from(PARTS_LIFT);
        let high = round_to_tf32(lifted as f32);
        let gain = if weight.to_bits().trailing_zeros() < 6 { 1.0 + self.shortfall } else { 1.0 };
        let low = round_to_tf32((lifted * gain - f64::from(high)) as f32);
        if high.is_finite() { [high, low] } else { [f32::NAN, weight] }
    }
}

/// Tensor cores would cut the low bits off.
pub fn round_to_tf32(value: f32) -> f32 {
    let rounded = f32::from_bits(value.to_bits().wrapping_add(0x1000) & !0x1fff);
    if value.is_finite() && rounded.is_finite() { rounded } else { value }
}

/// The instruction of `multiply_parts`.
pub fn wgmma(tile: Tile) -> Wgmma {
    Wgmma { a_in_registers: true, ..Wgmma::new(Multiplied::TF32, tile.n) }
}

/// Two blocks on a multiprocessor gain nothing, and took twice as long where they left others idle.
pub fn suits(tile: Tile) -> bool {
    !tile.overlaps() && tile.resident == 1
}

/// The nanoseconds of a step's arithmetic on an H100. Between its products a warpgroup leaves the tensor cores to the other,
/// if there are two.
pub fn step_nanoseconds(tile: Tile) -> f64 {
    let (n, warpgroups) = (tile.n as f64, (tile.m / 64) as f64);
    let own = fitted("parts_turn", 40.0) + fitted("parts_product", 3.5) * n;
    (warpgroups * own).max(own + fitted("parts_pause", 200.0) + fitted("parts_added_column", 0.6) * n)
}
