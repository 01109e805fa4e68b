//! Writes `sort_indices.cu`, for the keys of a scatter: their bound says how many passes they take.

use std::ops::RangeInclusive;

use unstall_ir::{Binary, DType, Dim, Expr, Kind, Operand};

use super::{THREADS, carved};
use crate::Step;
use crate::emit::{Emitter, Points, constants};
use crate::launch::Launch;

/// The keys of a thread.
const OWN: i64 = 8;
/// From where ranking by counting ends, to where the general sort's waits stop mattering: they made it take 29 µs for
/// 160,000 keys on an H200. The upper end is an estimate.
const LENGTHS: RangeInclusive<i64> = 1 << 13..=1 << 20;

constants! {
    struct Constants { passes: i64, phase: i64, parts: i64, own: i64 }
}

/// The greatest value of a sum of products of sizes and checked indices, none of which is negative.
fn greatest(expr: &Expr) -> Option<i64> {
    match (expr.as_dim(), expr.kind()) {
        (Some(size), _) => Dim::from(0).at_most(&size).then(|| size.max_value()),
        (_, Kind::Index { extent, .. }) => Some((extent.max_value() - 1).max(0)),
        (_, Kind::Binary(Binary::Add, a, b)) => greatest(a)?.checked_add(greatest(b)?),
        (_, Kind::Binary(Binary::Mul, a, b)) => greatest(a)?.checked_mul(greatest(b)?),
        _ => None,
    }
}

/// The bytes that the keys have, if this sort suits them.
pub(super) fn passes(step: Step, keys: &Operand) -> Option<i64> {
    let (Kind::Cast(wide), DType::U32, [length, width]) = (keys.expr.kind(), keys.expr.dtype(), &keys.shape[..]) else {
        return None;
    };
    let suits = width.is(1) && length.max_value() < i32::MAX.into() && LENGTHS.contains(&step.typical(length));
    let greatest = u32::try_from(greatest(wide)?).ok().filter(|_| suits)?;
    Some(i64::from(greatest.max(1).ilog2() / 8 + 1))
}

pub(super) fn launches(step: Step, keys: &Operand, passes: i64) -> Vec<Launch> {
    let (node, length, parts) = (step.node(), &keys.shape[0], i64::from(step.target.multiprocessors));
    let used_parts = length.ceil_div(i64::from(THREADS) * OWN).minimum(parts);
    let launch = |phase: i64| {
        let mut io = Emitter::new(step);
        io.exact = true;
        io.constants(Constants { passes, phase, parts, own: OWN });
        io.scratch(carved([&used_parts * (passes * 256 * 4), length * 8, length * 8]));
        io.size("length", length);
        if phase == 0 {
            let key = keys.expr.substitute(&[Dim::axis(0, length), 0.into()]);
            io.operand("key", &key, &Points::own(&keys.shape[..1]), 1);
        }
        if phase > passes {
            io.size("wanted", &node.shape[0]);
            io.stores("store", &node.stores, &Points::own(&node.shape), 1);
        }
        let blocks = if phase > passes { node.shape[0].ceil_div(i64::from(THREADS)) } else { used_parts.clone() };
        let (max_blocks, detail) = (step.grid(&blocks), format!("phase {phase}"));
        Launch { max_blocks, detail, ..io.finish("sort_indices.cu", "sort_indices", THREADS) }
    };
    (0..=passes + 1).map(launch).collect()
}
