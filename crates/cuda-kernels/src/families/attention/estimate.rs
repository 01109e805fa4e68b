//! Estimates how long a shape of the pipeline takes.
//!
//! The constants are nanoseconds, fitted to depths of 40 to 160 and 77 to 4,608 keys on an H100. Those of held queries and
//! plain steps are set so that the choice is within 3% of the best that was timed, at depths of 40 to 128 on an H200.
//! Like the other kernels' estimates, these leave out what a mask costs or saves all candidates alike.

use super::mask::Mask;
use super::pipelined::Pipeline;
use super::survey::Survey;
use super::{Problem, ceil_div, round_up, score};
use crate::fitted::{fitted, together};

pub(super) struct Estimate<'a> {
    problem: Problem<'a>,
    /// The typical heads in the batch, queries and keys.
    sizes: [i64; 3],
    /// What a survey takes, and the share of the tiles' time that is then left.
    survey: (f64, f64),
    mask_words: i64,
    causal: bool,
    unmasked: bool,
}

impl<'a> Estimate<'a> {
    pub fn new(problem: Problem<'a>) -> Self {
        let sizes = [&problem.matrices(), problem.queries(), problem.keys()]
            .map(|size| problem.step.typical(size).min(1 << 24));
        let causal = score::visible_keys(&problem.op.score).has_axes();
        let survey = Survey::of(problem).map_or((0.0, 1.0), |survey| survey.estimate(causal));
        let unmasked = Mask::of(&problem.op.score.expr).is_some_and(|mask| mask.is_absent());
        Self { problem, sizes, survey, mask_words: problem.mask_words(), causal, unmasked }
    }

    pub fn nanoseconds(&self, shape: Pipeline) -> f64 {
        let (&Self { problem, sizes: [matrices, queries, keys], .. }, columns) = (self, shape.keys as f64);
        let own_items = (matrices * ceil_div(queries, shape.queries)) as f64 / problem.multiprocessors() as f64;
        // Uneven items are dealt out so that the blocks end together.
        let own_items = if self.causal && own_items > 2.0 { own_items + 0.3 } else { own_items.ceil() };
        let rounds = (own_items / shape.blocks as f64).ceil().min(own_items);
        let at_once = own_items / rounds;
        let (rows, width) =
            (at_once * shape.queries as f64, (round_up(problem.depth, 16) + problem.value_depth) as f64);

        // A step's products, its exponentials, one warp's way through both, and its loads.
        let (product, exponential) =
            (fitted("pipeline_product", 0.000_279) * width, fitted("pipeline_exponential", 0.0511));
        let queries_read = if shape.held { 0.0 } else { fitted("pipeline_queries", 0.006) * problem.depth as f64 };
        // TMA is slow on rows that are not whole sectors of 32 bytes.
        let ragged = !shape.copied && (problem.depth % 16 != 0 || problem.value_depth % 16 != 0);
        let load = if ragged { fitted("pipeline_ragged_row", 7.0) } else { fitted("pipeline_row", 0.0192) * width };
        let is_plain = shape.surveyed || self.unmasked;
        let step = together([
            rows * (columns * product + queries_read),
            rows * columns * exponential,
            64.0 * columns * (product + exponential)
                + if is_plain { fitted("pipeline_plain_step", 300.0) } else { fitted("pipeline_step", 450.0) },
            at_once * columns * load,
        ]) * if shape.copied { fitted("pipeline_copied", 1.04) } else { 1.0 };
        // A mask that does not fit the spare registers arrives in parts, and all but the first are waited for.
        let (survey, share) = if shape.surveyed { self.survey } else { (0.0, 1.0) };
        let parts = (self.mask_words * shape.keys) as f64 / 4.0 / shape.mask_registers(problem).max(8) as f64;
        let late = fitted("pipeline_late_mask", 250.0) * (parts - 1.0).max(0.0) * if share < 1.0 { 0.3 } else { 1.0 };
        let item = fitted("pipeline_item", 519.0) + fitted("pipeline_result", 0.09) * rows * problem.value_depth as f64;
        fitted("pipeline_start", 1500.0)
            + survey
            + rounds * (share * ceil_div(keys, shape.keys) as f64 * (step + late) + item)
    }
}
