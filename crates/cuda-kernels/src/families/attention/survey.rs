//! Writes `attention_survey.cu`, which finds the tiles that a mask rules out or leaves alone.

use unstall_ir::{Dim, Expr};

use super::mask::{HIDDEN_BIAS, Mask, OPEN_BIAS};
use super::pipelined::Pipeline;
use super::{KEY, Problem, QUERY};
use crate::emit::{Emitter, Points, constants};
use crate::fitted::fitted;
use crate::launch::Launch;

/// The most heads that share their keys, and so one row of a mask, in the models that are known.
const MOST_ALIKE: i64 = 64;

constants! {
    /// What the mask varies with. Tiles that differ in nothing else share a mark.
    struct Marks { by_batch: bool, by_head: bool, by_query: bool }
}

constants! {
    struct Constants {
        tile_queries: i64,
        tile_keys: i64,
        /// The keys of a thread.
        lanes: usize,
        /// Each so many queries have the same mask.
        alike: i64,
        hidden_bias: f32,
        open_bias: f32,
    }
}

pub(super) struct Survey<'a> {
    problem: Problem<'a>,
    bias: Expr,
}

impl<'a> Survey<'a> {
    /// If the mask can be told from the rest of the score, and differs between keys.
    pub fn of(problem: Problem<'a>) -> Option<Self> {
        let survey = Self { problem, bias: Mask::of(&problem.op.score.expr)?.bias };
        survey.varies_with(KEY).then_some(survey)
    }

    fn varies_with(&self, axis: usize) -> bool {
        self.bias.axis_mask() >> axis & 1 != 0
    }

    /// The mask's own extent along an axis of the scores.
    fn extent(&self, axis: usize) -> Dim {
        if self.varies_with(axis) { self.problem.op.score.shape[axis].clone() } else { 1.into() }
    }

    /// How many successive queries have the same mask, as those of heads that share their keys do.
    fn alike(&self) -> i64 {
        let shape = &self.problem.op.score.shape;
        let shares = |&count: &i64| {
            let mut index = Dim::axes(shape);
            index[QUERY] =
                Dim::axis(QUERY, &shape[QUERY].floor_div(count)) * count + Dim::axis(shape.len(), &count.into());
            self.bias.substitute(&index).axis_mask() >> shape.len() == 0
        };
        (2..=MOST_ALIKE).rev().filter(|&count| shape[QUERY].is_multiple_of(count)).find(shares).unwrap_or(1)
    }

    /// The nanoseconds that it takes, and the share of attention's time that is taken to be left after it. A mask that
    /// heads share mostly leaves tiles plain or hides them. One that they do not is a bias, which does neither.
    pub fn estimate(&self, causal: bool) -> (f64, f64) {
        let (step, words) = (self.problem.step, self.problem.mask_words() as f64);
        let points: f64 = (0..=KEY).map(|axis| step.typical(&self.extent(axis)) as f64).product();
        let reading =
            points / self.alike() as f64 * (fitted("survey_point", 0.000_6) + fitted("survey_word", 0.000_7) * words);
        let share = match (self.varies_with(1), self.varies_with(QUERY) && words > 1.0) {
            (true, _) => 1.0,
            (_, true) if !causal => fitted("survey_of_pairs", 0.35),
            _ => fitted("survey_of_keys", 0.75),
        };
        (fitted("survey_launch", 2500.0) + reading, share)
    }

    fn rows(&self, shape: Pipeline) -> Dim {
        self.extent(QUERY).ceil_div(shape.queries)
    }

    fn marks(&self, shape: Pipeline) -> Dim {
        self.extent(0) * self.extent(1) * self.rows(shape) * self.problem.keys().ceil_div(shape.keys)
    }

    /// Adds what `attention_marks.cuh` needs.
    pub fn emit_marks(&self, io: &mut Emitter, shape: Pipeline) {
        let [by_batch, by_head, by_query] = [0, 1, QUERY].map(|axis| self.varies_with(axis));
        io.constants(Marks { by_batch, by_head, by_query });
        io.size("marked_heads", &self.extent(1));
        io.size("marked_rows", &self.rows(shape));
        io.scratch(self.marks(shape) * 2);
    }

    pub fn launch(&self, shape: Pipeline) -> Launch {
        let Problem { step, op, .. } = self.problem;
        let (mut io, lanes) = (Emitter::new(step), if shape.keys > 128 { 8 } else { 4 });
        io.fast = false;
        self.emit_marks(&mut io, shape);
        io.operand("bias", &self.bias, &Points::own(&op.score.shape), lanes);
        self.problem.emit_extents(&mut io);
        io.size("marks", &self.marks(shape));
        let (tile_queries, tile_keys, alike) = (shape.queries, shape.keys, self.alike());
        io.constants(Constants {
            tile_queries,
            tile_keys,
            lanes,
            alike,
            hidden_bias: HIDDEN_BIAS,
            open_bias: OPEN_BIAS,
        });
        Launch {
            max_blocks: step.grid(&self.marks(shape)),
            ..io.finish("attention_survey.cu", "attention_survey", if self.varies_with(QUERY) { 512 } else { 32 })
        }
    }
}
