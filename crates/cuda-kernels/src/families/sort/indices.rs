//! Writes `sort_indices.cu`, for the keys of a scatter, whose bound is a size.

use std::ops::RangeInclusive;

use unstall_ir::{Binary, DType, Dim, Expr, Kind, Operand};

use super::{THREADS, carved};
use crate::Step;
use crate::emit::{Emitter, Points, constants};
use crate::launch::Launch;

/// The keys of a thread.
const OWN: i64 = 8;
/// The fewest keys of a part, which bounds the table of its buckets.
const LEAST_SHARE: i64 = 1024;
/// From where ranking by counting ends, to where the general sort's waits stop mattering: they made it take 29 µs for
/// 160,000 keys on an H200. The upper end is an estimate.
const LENGTHS: RangeInclusive<i64> = 1 << 13..=1 << 20;
/// One block sorts a bucket, so the general sort takes keys that would put more than this many in each. An estimate.
const MOST_IN_A_BUCKET: i64 = 1 << 13;
/// The greatest keys that fit a bucket's number and one more byte, and two more.
const GREATEST: [i64; 2] = [(1 << 16) - 1, (1 << 24) - 1];

constants! {
    struct Constants { buckets: bool, wide: bool, parts: i64, least_share: i64, own: i64 }
}

/// The greatest value of a sum of products of sizes and checked indices, none of which is negative.
fn bound(expr: &Expr) -> Option<Dim> {
    match (expr.as_dim(), expr.kind()) {
        (Some(size), _) => Some(size.extreme_over_axes(true).filter(|_| Dim::from(0).at_most(&size))?.maximum(0)),
        (_, Kind::Index { extent, .. }) if !extent.has_axes() => Some((extent - 1).maximum(0)),
        (_, Kind::Binary(Binary::Add, a, b)) => Some(bound(a)? + bound(b)?),
        (_, Kind::Binary(Binary::Mul, a, b)) => Some(bound(a)? * bound(b)?),
        _ => None,
    }
}

/// The greatest key, if this sort suits them.
pub(super) fn greatest(step: Step, keys: &Operand) -> Option<Dim> {
    let (Kind::Cast(wide), DType::U32, [length, width]) = (keys.expr.kind(), keys.expr.dtype(), &keys.shape[..]) else {
        return None;
    };
    let (greatest, usual) = (bound(wide)?, step.typical(length));
    let fits = width.is(1) && length.max_value() < i32::MAX.into() && greatest.max_value() <= GREATEST[1];
    (fits && LENGTHS.contains(&usual) && usual / buckets(step, &greatest) <= MOST_IN_A_BUCKET).then_some(greatest)
}

fn buckets(step: Step, greatest: &Dim) -> i64 {
    let usual = step.typical(greatest);
    (usual >> usual.ilog2().saturating_sub(7)) + 1
}

pub(super) fn launches(step: Step, keys: &Operand, greatest: &Dim) -> Vec<Launch> {
    let (node, length) = (step.node(), &keys.shape[0]);
    let (parts, wide) = (i64::from(step.target.multiprocessors.min(THREADS)), greatest.max_value() > GREATEST[0]);
    let used_parts = length.ceil_div(LEAST_SHARE).minimum(parts);
    let launch = |buckets: bool| {
        let mut io = Emitter::new(step);
        io.exact = true;
        io.constants(Constants { buckets, wide, parts, least_share: LEAST_SHARE, own: OWN });
        io.scratch(carved([&used_parts * (256 * 4), length * 8, length * if wide { 8 } else { 0 }]));
        io.size("length", length);
        io.size("greatest", greatest);
        let (max_blocks, detail) = if buckets {
            io.size("wanted", &node.shape[0]);
            io.method("    mutable bool suspect = false;\n");
            io.held_stores("checked_store", &node.stores, &Points::own(&node.shape), 1);
            io.suspects = true;
            io.held_stores("store", &node.stores, &Points::own(&node.shape), 1);
            ((greatest.max_value() + 1).min(256) as u32, "buckets")
        } else {
            let key = keys.expr.substitute(&[Dim::axis(0, length), 0.into()]);
            io.operand("key", &key, &Points::own(&keys.shape[..1]), 1);
            (step.grid(&used_parts), "parts")
        };
        Launch { max_blocks, detail: detail.into(), ..io.finish("sort_indices.cu", "sort_indices", THREADS) }
    };
    [false, true].map(launch).into()
}
