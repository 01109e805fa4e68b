//! What a family is asked about.

use unstall_ir::{Dim, Node, ValueId};
use unstall_rewrite::Plan;

use crate::launch::Target;

/// A step of a plan, with what its kernels are tuned for.
#[derive(Clone, Copy)]
pub struct Step<'a> {
    pub plan: &'a Plan,
    pub target: &'a Target,
    /// The size class's value of each symbol.
    pub symbols: &'a [i64],
    pub index: usize,
    /// A value whose stores are also to find its extremes: see `families/extremes`.
    pub watched: Option<ValueId>,
}

impl<'a> Step<'a> {
    pub fn node(&self) -> &'a Node {
        &self.plan.graph.nodes[self.index]
    }

    /// The value of a size in this class, at least 1.
    pub fn typical(&self, dim: &Dim) -> i64 {
        dim.eval(self.symbols, &[]).min(dim.max_value()).max(1)
    }

    /// The value to share a size among threads for: above the typical one, if the bound is far above it. Too many
    /// threads for a small size cost less than too few for a large one. An open bound is no such sign, and
    /// has more classes instead.
    pub fn expected(&self, dim: &Dim) -> i64 {
        let (typical, share) = (self.typical(dim), dim.max_value().min(1 << 32) / 64);
        match self.plan.graph.open && self.has_products() {
            true if dim.on_device() => typical.max(share.min(4 * typical)),
            true => typical,
            false => typical.max(share),
        }
    }

    /// Size classes follow the work of products, and know nothing of counts.
    fn has_products(&self) -> bool {
        self.plan.graph.nodes.iter().any(|node| node.op.matrices() > 0)
    }

    /// The grid for this many blocks of work. Idle blocks cost little while each has a multiprocessor to itself.
    pub fn grid(&self, blocks: &Dim) -> u32 {
        let classed = !blocks.on_device() && self.has_products();
        let spare = i64::from(self.target.multiprocessors).max(if classed { 0 } else { self.expected(blocks) });
        self.typical(blocks).max(spare).min(blocks.max_value()).clamp(1, 1 << 13) as u32
    }
}
