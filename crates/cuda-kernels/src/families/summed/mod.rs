//! A sum along many short rows and the map that spreads it over them again, as one pass of `norm.cu`. That is a norm
//! whose results are mixed before they are stored, as those of Q and K are by a rotary embedding.

use unstall_ir::{Combine, DType, Dim, Expr, Kind as Part, Node, Op, Operand, Reduction, Store};
use unstall_rewrite::Place;

use super::norm;
use super::reduce::runs_across;
use crate::emit::Points;
use crate::emit::access::Access;
use crate::launch::Launch;
use crate::{Entry, Error, Family, Kind, Step, sole};

/// For each multiprocessor. Fewer rows are left to the families that share them among blocks, or join more steps.
const LEAST_ROWS: i64 = 16;
const MOST_LENGTH: i64 = 4096;

pub const FAMILY: Entry = Entry::of::<Summed>();

#[derive(Debug)]
pub struct Summed;

impl Family for Summed {
    const NAME: &'static str = "summed";
    const KIND: Kind = Kind::Fusing;

    fn candidates(step: Step) -> Vec<Self> {
        sole(Self, joined(step).is_some())
    }

    fn emit(&self, step: Step) -> Result<Vec<Launch>, Error> {
        let (node, input) = joined(step).expect("it was a candidate");
        Ok(vec![Launch { steps: step.index..step.index + 2, ..norm::launch(step, &node, None, 1, &input) }])
    }
}

/// The map over rows and their elements, with the sum as its result, and what is summed.
fn joined(step: Step) -> Option<(Node, Operand)> {
    let (sum, map) = (step.node(), step.plan.graph.nodes.get(step.index + 1)?);
    let (Op::Reduce { kind: Reduction::Combine(Combine::Sum), input }, [store], Op::Map) =
        (&sum.op, &sum.stores[..], &map.op)
    else {
        return None;
    };
    let (outer, rank) = (sum.shape.len(), input.shape.len());
    let own = Points::merged(&input.shape, [0..outer, outer..rank]);
    let splits = (0..map.shape.len()).map(|split| Points::merged(&map.shape, [0..split, split..map.shape.len()]));
    let suits = step.typical(&own.shape[0]) >= LEAST_ROWS * i64::from(step.target.multiprocessors)
        && own.shape[1].max_value() <= MOST_LENGTH
        && input.expr.dtype() == DType::F32
        && Access::main_load(step, [&input.expr]).is_some_and(|load| !runs_across(step, &load, outer, rank))
        && (&map.when, map.sized_on_device()) == (&sum.when, sum.sized_on_device())
        && step.plan.places[store.value.index()] == Place::Arena
        && !step.plan.is_needed_from(store.value, step.index + 2)
        && map.writes().iter().all(|value| *value != store.value && !sum.reads().contains(value));
    let Points { index, .. } = { splits }.take_while(|_| suits).find(|points| points.shape == own.shape)?;

    let (place, total) = (store.offset.substitute(&own.index[..outer]), store.expr.substitute(&own.index[..outer]));
    let (mut meets, mut reads_elsewhere) = (false, false);
    let mut inline = |part: Expr| match part.kind() {
        Part::Load { value, offset, indirect } if *value == store.value => {
            (meets, reads_elsewhere) = (true, reads_elsewhere || indirect.is_some() || *offset != place);
            total.clone()
        }
        _ => part,
    };
    let joined = |store: &Store| Store {
        value: store.value,
        offset: store.offset.substitute(&index),
        expr: store.expr.substitute(&index).replace(&mut inline),
    };
    let stores: Vec<Store> = map.stores.iter().map(joined).collect();
    let shape: Vec<Dim> = own.shape;
    let input = Operand { shape: shape.clone(), expr: input.expr.substitute(&own.index) };
    (meets && !reads_elsewhere).then(|| (Node { shape, stores, ..map.clone() }, input))
}
