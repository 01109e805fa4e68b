//! Writes `gemm_wgmma.cu` for a product and a tile.

use std::collections::BTreeSet;

use super::epilogue::Epilogue;
use super::product::Product;
use super::tile::{Loading, SHALLOW_STEPS, Tile};
use super::{GROUP, Stream, image, parts};
use crate::Step;
use crate::device::Wgmma;
use crate::emit::{Emitter, constants};
use crate::launch::{Arg, Launch, Memory};

/// How many steps ahead to look for the next product.
const LOOKAHEAD: usize = 8;
/// The most weights that one block brings into the L2 cache for the next product.
const MOST_UPCOMING_BYTES: i64 = 96 << 10;
/// Weights up to this size stay in the L2 cache while the rows pass by.
const CACHED_WEIGHT_BYTES: i64 = 12 << 20;
/// With this many columns, the tiles that an H100 works on at one time form about a square.
const STRIPE_COLUMNS: i64 = 2048;

constants! {
    struct Constants {
        tile_m: i64,
        tile_n: i64,
        consumers: i64,
        alternate: bool,
        held: bool,
        shallow: bool,
        looks_ahead: bool,
        narrows: bool,
        paired: bool,
        turned: bool,
        stripe: i64,
        /// Whether the rows of A are not needed again once a tile has them.
        uses_up: bool,
        resident: i64,
        kept_registers: i64,
        stages: i64,
        landed: i64,
        shared_bytes: i64,
        steps: i64,
        gathered: bool,
        guarded: bool,
        most_upcoming_bytes: i64,
    }
}

pub fn launch(step: Step, product: &Product, tile: Tile) -> Launch {
    let epilogue = &product.epilogue(step);
    let (mut io, loading, weights) = (Emitter::new(step), Loading::of(step, product), &product.weights);
    let ([stages, landed], shared_bytes) = tile.rings(step.target, weights.steps(), loading);
    image::emit_operands(&mut io, product);
    match product.rows_map(step, tile.m / tile.beside()) {
        Some(map) => io.parameter("const __grid_constant__ TensorMap a", Arg::TensorMap(map)),
        // Measured on a 7x7 layer of 8 channels: 19 µs through the L1 cache, 27 past it. Wider pixels lose up to 10%.
        None => image::emit(&mut io, product, tile.shifts, product.weights.chunks() == 1 && tile.shifts == 1),
    }
    if tile.parts {
        io.method(&parts::wgmma(tile).method("wgmma_parts"));
        if loading != Loading::Gathering {
            image::emit(&mut io, product, 1, false);
        }
    }
    let roles = tile.roles(loading);
    emit_upcoming(&mut io, step, product);
    io.constants(Constants {
        tile_m: tile.m,
        tile_n: tile.n,
        consumers: roles.consumers,
        alternate: tile.alternate,
        held: tile.held,
        shallow: weights.steps() <= SHALLOW_STEPS,
        looks_ahead: tile.looks_ahead,
        narrows: tile.narrows,
        paired: tile.paired,
        turned: tile.turned,
        stripe: stripe(step, product, epilogue, tile),
        uses_up: loading != Loading::Gathering && weights.columns <= tile.n && step.uses_up(product.image),
        resident: tile.resident,
        kept_registers: roles.kept_registers,
        stages,
        landed,
        shared_bytes,
        steps: weights.steps() / tile.shifts,
        gathered: loading == Loading::Gathering,
        guarded: epilogue.guarded,
        most_upcoming_bytes: MOST_UPCOMING_BYTES,
    });
    io.argument("i64", "backwards", Arg::I64((tile.split == 1 && step.runs_backwards()).into()));
    let positions = product.positions(tile.shifts);
    io.size("positions", &positions);
    let widths: BTreeSet<i64> = [1, tile.cuts(1, 2), tile.cuts(0, 0)].map(|cuts| tile.piece(cuts)).into();
    for width in widths {
        io.method(&Wgmma { a_in_registers: tile.turned, ..Wgmma::new(product.element, width) }.method("wgmma"));
    }
    let (shape, spare) = ((tile.n, tile.split, tile.shifts), tile.spare_registers(loading));
    let groups = if tile.turned { 1 } else { tile.n / GROUP };
    match tile.overlaps() {
        true => epilogue.emit_overlapped(&mut io, shape, [groups, tile.runs()], spare, tile.held),
        false => epilogue.emit(&mut io, shape, groups, spare),
    }

    let pieces = tile.count(positions.max_value(), weights.columns) * tile.cuts(0, 0);
    let clusters = pieces.clamp(1, tile.clusters(step.target));
    Launch {
        shared_bytes: shared_bytes as u32,
        max_blocks: (clusters * tile.cluster()) as u32,
        cluster: if tile.cluster() > 1 { tile.cluster() as u32 } else { 0 },
        steps: product.steps(step),
        detail: format!("wgmma {tile:?}{}", product.detail()),
        ..io.finish("gemm_wgmma.cu", "gemm_wgmma", roles.threads() as u32)
    }
}

/// The weights of the next product, for the L2 cache.
pub fn emit_upcoming(io: &mut Emitter, step: Step, product: &Product) {
    let later = (product.steps(step).end..step.plan.graph.nodes.len()).take(LOOKAHEAD);
    // Only kernels for many rows read weights in parts.
    let in_parts = |next| parts::product(next).filter(|own| Stream::all(next, own, false).is_empty());
    let next = later.map(|index| Step { index, ..step }).find_map(|next| Product::of(next).or_else(|| in_parts(next)));
    let weights = &next.as_ref().unwrap_or(product).weights;
    io.argument("const char*", "upcoming", Arg::Address(Memory::Packed(weights.packed())));
    io.argument("i64", "upcoming_bytes", Arg::I64(if next.is_some() { weights.bytes().min(1 << 30) } else { 0 }));
}

/// The tiles across a stripe: see `gemm_wgmma.cu`.
fn stripe(step: Step, product: &Product, epilogue: &Epilogue, tile: Tile) -> i64 {
    let (weights, across) = (&product.weights, tile.count(1, product.weights.columns));
    let rows = step.typical(&product.rows);
    let rereads = rows > 2 * tile.m && tile.count(rows, weights.columns) > tile.clusters(step.target);
    if !rereads || epilogue.guarded || tile.split > 1 || weights.bytes() <= CACHED_WEIGHT_BYTES {
        return across;
    }
    let cached = CACHED_WEIGHT_BYTES / (weights.steps() * weights.column_bytes());
    let columns = cached.max(STRIPE_COLUMNS);
    let stripes = ((weights.columns + columns / 2) / columns).max(1);
    (across + stripes - 1) / stripes
}
