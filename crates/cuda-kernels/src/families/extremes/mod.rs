//! The range of a whole value, as dynamic quantisation needs it, found by the kernel that stores the value.
//!
//! It is no family with candidates: it adds a launch to whichever choice runs the step before the reduction.

use unstall_ir::{Dim, Op, ValueId};
use unstall_rewrite::ends_of;

use crate::Step;
use crate::emit::{Emitter, Points, constants};
use crate::launch::{Arg, Launch, Memory};

const THREADS: u32 = 32;
/// The most steps of a kernel that is asked to find a range.
const MOST_STEPS: usize = 3;

constants! {
    struct Constants { followed: bool }
}

/// The value whose greatest number and greatest negative the step finds, if the step before it stores all of that.
fn reduced(step: Step) -> Option<ValueId> {
    let (graph, node) = (&step.plan.graph, step.plan.graph.nodes.get(step.index)?);
    let numbers = ends_of(node)?;
    let view = numbers.view()?;
    let (value, is_dense) = (view.value, view.offset.is(0) && view.strides == Dim::strides(&numbers.shape));
    let is_whole = is_dense && Dim::product(&numbers.shape) == graph[value].elements();
    let writer = &graph.nodes[step.index.checked_sub(1)?];
    let follows = (writer.op.matrices() > 0 || matches!(writer.op, Op::Map | Op::Norm { .. } | Op::Reduce { .. }))
        && writer.writes().contains(&value)
        && !step.plan.exists_before(value, step.index - 1)
        && !graph.is_state(value)
        && (&writer.when, writer.sized_on_device()) == (&node.when, node.sized_on_device());
    (is_whole && follows).then_some(value)
}

/// The launches that `emit` gives for a step, and with them the reduction after their last step if it is a range.
pub fn with_range<E>(step: Step, emit: impl Fn(Step) -> Result<Vec<Launch>, E>) -> Result<Vec<Launch>, E> {
    let mut later = (1..=MOST_STEPS).map(|count| Step { index: step.index + count, ..step });
    let Some((range, value)) = later.find_map(|range| Some((range, reduced(range)?))) else { return emit(step) };
    let mut launches = emit(Step { watched: Some(value), ..step })?;
    if !launches.iter().any(|launch| launch.watches) {
        return Ok(launches);
    }
    let mut args = launches.iter().flat_map(|launch| &launch.args);
    let is_mapped = args.any(|arg| matches!(arg, Arg::TensorMap(map) if map.memory == Memory::Value(value)));
    if is_mapped || launches.last().is_none_or(|last| last.steps.end != range.index) {
        return emit(step);
    }
    launches.push(collect(range));
    Ok(launches)
}

fn collect(step: Step) -> Launch {
    let (node, graph) = (step.node(), &step.plan.graph);
    let next = graph.nodes.get(step.index + 1).filter(|next| {
        next.op == Op::Map
            && next.shape.is_empty()
            && (&next.when, next.sized_on_device()) == (&node.when, node.sized_on_device())
    });
    let mut io = Emitter::new(step);
    io.fast = false;
    io.constants(Constants { followed: next.is_some() });
    io.counters();
    io.stores("store", &node.stores, &Points::flat(&node.shape), 1);
    if let Some(next) = next {
        io.focus(Step { index: step.index + 1, ..step });
        io.stores("next", &next.stores, &Points::flat(&next.shape), 1);
    }
    let steps = step.index..step.index + 1 + usize::from(next.is_some());
    Launch { steps, ..io.finish("extremes.cu", "extremes", THREADS) }
}
