//! Quantises rows, each by its own scale, in one pass: a reduction to each row's largest magnitude, the map that uses
//! it, and the norm before them if there is one.

use unstall_ir::{Combine, DType, Dim, Expr, Kind as Part, Node, NormKind, Op, Reduction, Store, Unary};

use super::power_of_two;
use crate::emit::{Emitter, Points, constants, index_of};
use crate::launch::Launch;
use crate::{Entry, Error, Family, Kind, Step, sole};

const WIDTH: i64 = 8;
/// The most packs that a thread keeps in registers, and the most threads that share a row.
const MOST_HELD: i64 = 4;
const LARGEST_TEAM: i64 = 1024;

constants! {
    struct Constants { epsilon: Option<f32>, centred: Option<bool>, index: DType, team: i64, width: i64, held: i64 }
}

pub const FAMILY: Entry = Entry::of::<Scaled>();

#[derive(Debug)]
pub struct Scaled;

impl Family for Scaled {
    const NAME: &'static str = "scaled";
    const KIND: Kind = Kind::Fusing;

    fn candidates(step: Step) -> Vec<Self> {
        sole(Self, Rows::of(step).is_some())
    }

    fn emit(&self, step: Step) -> Result<Vec<Launch>, Error> {
        Ok(vec![Rows::of(step).expect("it was a candidate").launch(step)])
    }
}

/// Its expressions are over the axes of `shape`: rows, and their elements.
struct Rows {
    shape: Vec<Dim>,
    /// The step after the last.
    end: usize,
    input: Expr,
    norm: Option<Norm>,
    scale: Store,
    /// `Part::Result` stands for an element of the row.
    codes: Vec<Store>,
}

struct Norm {
    epsilon: f32,
    centred: bool,
    /// What it makes of a result.
    element: Expr,
    /// Its stores that later steps need.
    kept: Vec<Store>,
}

/// A shape's axes from those of rows that are so long.
fn as_rows(shape: &[Dim], length: &Dim) -> Option<Points> {
    let outer = (0..shape.len()).find(|&outer| Dim::product(&shape[outer..]) == *length)?;
    Some(Points::merged(shape, [0..outer, outer..shape.len()]))
}

fn moved(store: &Store, index: &[Dim]) -> Store {
    Store { value: store.value, offset: store.offset.substitute(index), expr: store.expr.substitute(index) }
}

impl Rows {
    fn of(step: Step) -> Option<Self> {
        let (graph, has_norm) = (&step.plan.graph, matches!(step.node().op, Op::Norm { .. }));
        let end = step.index + 2 + usize::from(has_norm);
        let nodes = graph.nodes.get(step.index..end)?;
        let [.., reduce, map @ Node { op: Op::Map, .. }] = nodes else { return None };
        let Op::Reduce { kind: Reduction::Combine(Combine::Max), input } = &reduce.op else { return None };
        let (Part::Unary(Unary::Abs, element), [scale]) = (input.expr.kind(), &reduce.stores[..]) else { return None };
        let length = Dim::product(&input.shape[reduce.shape.len()..]);
        let (Points { shape, index }, mapped) = (as_rows(&input.shape, &length)?, as_rows(&map.shape, &length)?);
        let fits = |length: i64| length % WIDTH == 0 && (1..=WIDTH * MOST_HELD * LARGEST_TEAM).contains(&length);
        let suits = length.as_const().is_some_and(fits)
            && mapped.shape == shape
            && [element.dtype(), graph[scale.value].dtype] == [DType::F32; 2]
            && nodes.iter().all(|node| (&node.when, node.sized_on_device()) == (&map.when, map.sized_on_device()));
        if !suits {
            return None;
        }

        let (element, scale) = (element.substitute(&index), moved(scale, &index));
        let own_scale = Expr::load(scale.value, DType::F32, scale.offset.clone(), None);
        let in_registers = |store: &Store| {
            let store = moved(store, &mapped.index);
            let expr = store.expr.replace(|part| if part == element { Expr::result(DType::F32) } else { part });
            Store { expr, ..store }
        };
        let codes: Vec<Store> = map.stores.iter().map(in_registers).collect();
        // Blocks do not wait for each other, so none may load what any stores.
        let written: Vec<_> = nodes.iter().flat_map(Node::writes).collect();
        let is_written = |part: &Expr| matches!(part.kind(), Part::Load { value, .. } if written.contains(value));
        if codes.iter().any(|store| store.expr.any(|part| is_written(part) && *part != own_scale))
            || nodes[0].exprs().chain([&scale.expr]).any(|expr| expr.any(is_written))
        {
            return None;
        }
        let rows = Self { shape, end, input: element, norm: None, scale, codes };
        if has_norm { rows.after_norm(step) } else { Some(rows) }
    }

    fn after_norm(self, step: Step) -> Option<Self> {
        let node = step.node();
        let Op::Norm { kind: kind @ (NormKind::Standard { epsilon } | NormKind::Rms { epsilon }), axes, input } =
            &node.op
        else {
            return None;
        };
        let outer = node.shape.len() - axes;
        let Points { shape, index } = Points::merged(&node.shape, [0..outer, outer..node.shape.len()]);
        (shape == self.shape && input.expr.dtype() == DType::F32).then_some(())?;
        let mut kept: Vec<Store> = node.stores.iter().map(|store| moved(store, &index)).collect();
        let is_read = |store: &&Store| Expr::load(store.value, DType::F32, store.offset.clone(), None) == self.input;
        let element = kept.iter().find(is_read).map(|store| store.expr.cast(step.plan.graph[store.value].dtype))?;
        kept.retain(|store| step.plan.is_needed_from(store.value, self.end));
        let norm = Norm { epsilon: *epsilon, centred: matches!(kind, NormKind::Standard { .. }), element, kept };
        Some(Self { input: input.expr.substitute(&index), norm: Some(norm), ..self })
    }

    fn launch(&self, step: Step) -> Launch {
        let (points, rows, packs) = (Points::own(&self.shape), &self.shape[0], self.shape[1].max_value() / WIDTH);
        let team = power_of_two((packs + MOST_HELD - 1) / MOST_HELD).max(32);
        // A team of more than a warp is a whole block.
        let threads = if team == 32 { 128 } else { team };
        let (mut io, width) = (Emitter::new(step), WIDTH as usize);
        io.constants(Constants {
            epsilon: self.norm.as_ref().map(|norm| norm.epsilon),
            centred: self.norm.as_ref().map(|norm| norm.centred),
            index: index_of(rows),
            team,
            width: WIDTH,
            held: (packs + team - 1) / team,
        });
        io.size("rows", rows);
        io.size("length", &self.shape[1]);
        io.operand("input", &self.input, &points, width);
        if let Some(norm) = &self.norm {
            io.operand("normed", &norm.element, &points, width);
            io.stores("keep", &norm.kept, &points, width);
        }
        let by_row = Points::own(&self.shape[..1]);
        io.operand("scale", &self.scale.expr, &by_row, 1);
        io.stores("store_scale", std::slice::from_ref(&self.scale), &by_row, 1);
        (io.second_result, io.fast) = (Some(self.scale.value), crate::emit::may_approximate(step.plan, &self.codes));
        io.stores("store", &self.codes, &points, width);
        let (max_blocks, detail) = (step.grid(&rows.ceil_div(threads / team)), format!("{team} threads a row"));
        let steps = step.index..self.end;
        Launch { max_blocks, detail, steps, ..io.finish("scaled.cu", "scale_rows", threads as u32) }
    }
}
