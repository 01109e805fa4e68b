//! Both ends of a range in one pass, as dynamic quantisation needs them.

use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use unstall_ir::{Dim, Failure, Graph, Node, Operand};

use super::{BLOCK, Call, Step, piece, size};
use crate::formula::order::Indices;
use crate::formula::{Formula, Walk};
use crate::memory::Scratch;
use crate::real::wide;

pub struct Ends {
    length: Dim,
    numbers: Formula,
    stores: Formula,
}

/// Turns a float's bits into an integer of the same rank, and back. A NaN lies beyond the infinity of its sign.
#[inline(always)]
fn ordered(bits: i32) -> i32 {
    bits ^ (bits >> 31 & i32::MAX)
}

impl Ends {
    pub fn new(graph: &Graph, node: &Node, numbers: &Operand) -> Self {
        let order = Indices::new([&numbers.expr], &[]).order(graph, &numbers.shape, 0..numbers.shape.len());
        Self {
            length: Dim::product(&numbers.shape),
            numbers: Formula::operand(graph, numbers, Walk::Ordered(&order)),
            stores: Formula::stores(graph, &node.shape, &node.stores, Walk::Flat),
        }
    }
}

impl Step for Ends {
    fn scratch(&self) -> u64 {
        (self.numbers.scratch() + Scratch::room::<f32>(BLOCK)).max(self.stores.scratch())
    }

    fn run(&self, Call { symbols, spans, crew }: &mut Call) -> Result<(), Failure> {
        let length = size(&self.length, symbols);
        let [most, least] = [f32::NEG_INFINITY, f32::INFINITY].map(|x| AtomicI32::new(ordered(x.to_bits() as i32)));
        crew.share(length.div_ceil(BLOCK), length * self.numbers.cost(), &|mut scratch, tasks| {
            let (mut numbers, room) = (self.numbers.start(symbols, spans, &mut scratch), scratch.take::<i32>(BLOCK));
            let mut own = (i32::MIN, i32::MAX);
            for points in tasks.map(|task| piece(task, BLOCK, length)) {
                let bits = &mut room[..points.len()];
                numbers.flat(points, (&mut *bits).into())?;
                own = wide(
                    #[inline(always)]
                    || bits.iter().map(|&x| ordered(x)).fold(own, |(most, least), x| (most.max(x), least.min(x))),
                );
            }
            most.fetch_max(own.0, Relaxed);
            least.fetch_min(own.1, Relaxed);
            Ok(())
        })?;
        let [most, least] = [most, least].map(|end| f32::from_bits(ordered(end.into_inner()) as u32));
        let mut ends = if most.is_nan() || least.is_nan() { [f32::NAN; 2] } else { [most, -least] };
        self.stores.start(symbols, spans, &mut crew.alone()).flat(0..2, (&mut ends[..]).into())
    }
}
