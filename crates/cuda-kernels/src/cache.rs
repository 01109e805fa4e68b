//! How a step reads tensors that fill much of the L2 cache.
//!
//! In a chain of copies on an H100, loads that are evicted first took 26 MB from 15.7 to 11.4 µs. Going against the
//! writer's direction besides took 51 MB from 37.9 to 30.9 µs, and lost below 38 MB.

use unstall_ir::{Op, ValueId};
use unstall_rewrite::Place;

use crate::Step;

const EVICTED_BYTES: i64 = 12 << 20;
const REVERSED_BYTES: i64 = 36 << 20;

impl Step<'_> {
    fn bytes_of(&self, value: ValueId) -> i64 {
        let value = &self.plan.graph[value];
        self.typical(&value.elements()).saturating_mul(value.dtype.size() as i64)
    }

    /// Whether a value is large and no later step reads it, so that it should leave the cache first.
    pub fn uses_up(&self, value: ValueId) -> bool {
        self.plan.places[value.index()] != Place::Weight
            && !self.plan.is_needed_from(value, self.index + 1)
            && self.bytes_of(value) >= EVICTED_BYTES
    }

    /// Whether to take the rows last to first, and so begin with what the step before has left in the cache.
    pub fn runs_backwards(&self) -> bool {
        let nodes = &self.plan.graph.nodes;
        let follows = |&index: &usize| {
            let (before, node) = (&nodes[index - 1], &nodes[index]);
            matches!(before.op, Op::MatMul { .. } | Op::Conv(_) | Op::Map | Op::Reduce { .. })
                && matches!(node.op, Op::MatMul { .. } | Op::Conv(_) | Op::Reduce { .. } | Op::Attention(_))
                && before
                    .writes()
                    .iter()
                    .any(|&own| self.bytes_of(own) >= REVERSED_BYTES && node.reads().contains(&own))
        };
        (1..=self.index).rev().take_while(follows).count() % 2 == 1
    }
}
