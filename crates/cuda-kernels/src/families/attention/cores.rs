//! What both tensor-core kernels need: operands that suit them, and the definitions of `attention_softmax.cuh`.

use unstall_ir::{DType, Dim, Expr, Kind, Operand, ValueId, View};
use unstall_rewrite::Place;

use super::mask::Mask;
use super::{KEY, Problem, QUERY};
use crate::device::{Multiplied, Wgmma};
use crate::emit::{Emitter, Points, constants};

constants! {
    struct Constants {
        element: DType,
        wgmma: bool,
        /// Whether the node has a condition, or sizes from the device.
        guarded: bool,
        /// Whether a score is the product times `scale` wherever no mask acts.
        linear: bool,
        scale: f32,
        /// Whether there is an `io.score`. It gives `lanes` scores, and the loads of `fetches` calls fly at once.
        masked: bool,
        lanes: usize,
        fetches: i64,
        /// Whether it leaves its indices for `io.checked_score` to report.
        suspects: bool,
    }
}

pub(super) struct Operands {
    pub element: Multiplied,
    /// Of q, k and v.
    pub views: [View; 3],
}

impl Problem<'_> {
    /// The operands, if tensor cores suit them.
    pub(super) fn operands(&self) -> Option<Operands> {
        let views = [self.aligned(&self.op.q)?, self.aligned(&self.op.k)?, self.aligned(&self.op.v)?];
        let element = Multiplied::of(self.step.plan.graph[views[0].value].dtype)?;
        // Heads this shallow would fill half a matrix instruction, and the exact kernel rounds no weights to 16 bits.
        let is_deep = self.depth.max(self.value_depth) >= 16;
        (is_deep && self.step.target.multiplies(element.dtype())).then_some(Operands { element, views })
    }

    /// The operand's view, if its rows are whole, aligned chunks of 16-bit floats.
    fn aligned(&self, operand: &Operand) -> Option<View> {
        let (view, depth) = (operand.view()?, &operand.shape[3]);
        let suits = self.step.plan.graph[view.value].dtype.is_narrow()
            && !self.is_callers(view.value)
            && depth.max_value() >= 8
            && view.strides[3].is(1)
            && view.strides[..3].iter().chain([&view.offset, depth]).all(|size| size.is_multiple_of(8));
        suits.then_some(view)
    }

    fn is_callers(&self, value: ValueId) -> bool {
        self.is_port(value) && !self.step.plan.graph.is_state(value)
    }

    /// Whether its address changes from call to call.
    pub(super) fn is_port(&self, value: ValueId) -> bool {
        matches!(self.step.plan.places[value.index()], Place::Input(_) | Place::Output(_))
    }

    /// The registers that the score's loads take, for one key of two queries.
    pub(super) fn mask_words(&self) -> i64 {
        let mut words = 0;
        self.op.score.expr.visit(&mut |part| {
            if let Kind::Load { value, .. } = part.kind() {
                let (by_query, by_key) = (part.axis_mask() >> QUERY & 1, part.axis_mask() >> KEY & 1);
                words += (self.step.plan.graph[*value].dtype.size().div_ceil(4) as u64 * (by_key << by_query)) as i64;
            }
        });
        words
    }

    /// For tiles of `keys`, whose masks may wait in `spare_registers`.
    pub(super) fn emit_cores(
        &self,
        io: &mut Emitter,
        operands: &Operands,
        wgmma: bool,
        keys: i64,
        spare_registers: i64,
    ) {
        let element = operands.element;
        for ((name, operand), view) in
            [("q", &self.op.q), ("k", &self.op.k), ("v", &self.op.v)].into_iter().zip(&operands.views)
        {
            let steps = Dim::axes(&operand.shape[..3]).into_iter().zip(&view.strides).map(|(at, stride)| at * stride);
            let start = &view.offset + steps.sum::<Dim>();
            io.pointer(name, view.value);
            io.offset(&format!("{name}_start"), view.value, &start, &operand.shape[..3]);
            io.size(&format!("{name}_row"), &self.pitch(operand, view));
        }
        if wgmma {
            let values =
                Wgmma { a_in_registers: true, transposed: [false, true], ..Wgmma::new(element, self.value_depth) };
            io.method(&Wgmma::new(element, keys).method("wgmma_keys"));
            io.method(&Wgmma { a_in_registers: true, ..Wgmma::new(element, keys) }.method("wgmma_keys"));
            io.method(&values.method("wgmma_values"));
        }

        let (node, score, mask) = (self.step.node(), &self.op.score, Mask::of(&self.op.score.expr));
        let (scale, masked) = (mask.as_ref().and_then(|mask| mask.scale), !mask.is_some_and(|mask| mask.is_absent()));
        // Pairs pay only where no load has to check its alignment or its end.
        let paired = self.keys().is_multiple_of(2) && !score.expr.reads().into_iter().any(|read| self.is_port(read));
        let lanes = 1 + usize::from(paired);
        // Of every eight keys a thread has two, which are four scores.
        let eights = spare_registers.checked_div(2 * self.mask_words()).unwrap_or(keys).max(2).min(keys / 8);
        let is_index = |part: &Expr| matches!(part.kind(), Kind::Index { .. });
        let needs_product = |part: &Expr| is_index(part) && part.any(|part| *part.kind() == Kind::Result);
        let suspects = score.expr.any(is_index) && !score.expr.any(needs_product);
        io.fast = true;
        io.constants(Constants {
            element: element.dtype(),
            wgmma,
            guarded: !node.when.is(1) || node.sized_on_device(),
            linear: scale.is_some(),
            scale: scale.unwrap_or(1.0),
            masked,
            lanes,
            fetches: eights * 4 / lanes as i64,
            suspects,
        });
        if suspects {
            io.method("    mutable bool suspect = false;\n");
            io.operand("checked_score", &score.expr, &Points::own(&score.shape), lanes);
        }
        if masked {
            io.suspects = suspects;
            io.operand("score", &score.expr, &Points::own(&score.shape), lanes);
            io.suspects = false;
        }
    }

    /// The elements between an operand's rows. A tensor map needs some even for a single row.
    pub(super) fn pitch(&self, operand: &Operand, view: &View) -> Dim {
        if operand.shape[2].max_value() <= 1 { &operand.shape[3] } else { &view.strides[2] }.clone()
    }
}
