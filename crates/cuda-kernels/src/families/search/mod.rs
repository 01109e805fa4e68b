//! Where the runs of a sorted list start.

use unstall_ir::Op;

use crate::emit::{Emitter, Points, constants};
use crate::launch::Launch;
use crate::{Entry, Error, Family, Kind, Step};

const THREADS: i64 = 128;
/// A pass over the elements takes one round of loads, where searches take six. It is preferred while the card holds about a
/// thread for each, and while one warp soon fills the longest gap that there could be. Both are estimates.
const MOST_ELEMENTS: i64 = 1 << 19;
const MOST_NUMBERS: i64 = 1 << 16;

constants! {
    struct Constants { by_elements: bool }
}

pub const FAMILY: Entry = Entry::of::<Search>();

#[derive(Debug)]
pub struct Search {
    by_elements: bool,
}

impl Family for Search {
    const NAME: &'static str = "search";
    const KIND: Kind = Kind::General;

    fn candidates(step: Step) -> Vec<Self> {
        let Op::Search { sorted } = &step.node().op else { return vec![] };
        let [count, length] = [&step.node().shape[0], &sorted.shape[0]].map(|size| step.typical(size));
        vec![Self { by_elements: count <= MOST_NUMBERS && (count..=MOST_ELEMENTS).contains(&length) }]
    }

    fn emit(&self, step: Step) -> Result<Vec<Launch>, Error> {
        let (node, mut io) = (step.node(), Emitter::new(step));
        let Op::Search { sorted } = &node.op else { unreachable!("it was a candidate") };
        io.size("count", &node.shape[0]);
        io.size("length", &sorted.shape[0]);
        io.operand("sorted", &sorted.expr, &Points::own(&sorted.shape), 1);
        io.stores("store", &node.stores, &Points::own(&node.shape), 1);
        io.constants(Constants { by_elements: self.by_elements });
        let items = if self.by_elements { &sorted.shape[0] + 1 } else { node.shape[0].clone() };
        let max_blocks = step.grid(&items.ceil_div(THREADS));
        Ok(vec![Launch { max_blocks, ..io.finish("search.cu", "search", THREADS as u32) }])
    }
}
