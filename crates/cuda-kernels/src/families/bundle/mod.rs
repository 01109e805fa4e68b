//! Small steps that follow each other between products of a few rows, and do not depend on each other, as one kernel:
//! the norms and rotary embeddings of Q and K, and the new rows of a cache.

use unstall_ir::{DType, Dim, Expr, Kind as Part, Node, NormKind, Op, Store};

use super::gemm::Stream;
use crate::emit::access::{Access, most_copies};
use crate::emit::{Code, Emitter, Points, constants, may_approximate};
use crate::launch::Launch;
use crate::{Entry, Error, Family, Kind, Step};

const THREADS: i64 = 128;
/// Bounds the code.
const MOST_STEPS: usize = 6;
/// Up to this many points, a step is estimated to take no longer than its launch.
const MOST_POINTS: i64 = 1 << 16;
/// A warp holds the row of a norm.
const MOST_LENGTH: i64 = 256;

constants! {
    struct Constants { each_member: Code }
}

pub const FAMILY: Entry = Entry::of::<Bundle>();

#[derive(Debug)]
pub struct Bundle;

impl Family for Bundle {
    const NAME: &'static str = "bundle";
    const KIND: Kind = Kind::Fusing;

    fn candidates(step: Step) -> Vec<Self> {
        crate::sole(Self, steps(&members(step)) > 1 && Stream::is_for_all(step))
    }

    /// Any other family that takes several steps is preferred.
    fn estimates(_: Step, candidates: &[Self]) -> Vec<f64> {
        vec![f64::MAX; candidates.len()]
    }

    fn emit(&self, step: Step) -> Result<Vec<Launch>, Error> {
        let (members, mut io) = (members(step), Emitter::new(step));
        let (mut blocks, mut each_member) = (Dim::from(0), String::new());
        for (number, member) in members.iter().enumerate() {
            let (statement, own) = member.emit(step, &mut io, number);
            io.size(&format!("blocks{number}"), &own);
            each_member += &statement;
            blocks = blocks + own;
        }
        io.size("blocks", &blocks);
        io.constants(Constants { each_member: Code(each_member) });
        Ok(vec![Launch {
            max_blocks: step.grid(&blocks),
            steps: step.index..step.index + steps(&members),
            detail: format!("{} steps", steps(&members)),
            ..io.finish("bundle.cu", "bundle", THREADS as u32)
        }])
    }
}

struct Member<'a> {
    node: &'a Node,
    /// For a norm: its rows and their elements. Otherwise one index.
    points: Points,
    /// A map that follows a norm and stays within its rows, over those rows.
    sequel: Option<(&'a Node, Points)>,
}

fn steps(members: &[Member]) -> usize {
    members.iter().flat_map(Member::nodes).count()
}

fn members(step: Step) -> Vec<Member> {
    let (nodes, mut members) = (&step.plan.graph.nodes[step.index..], Vec::<Member>::new());
    let suits = |node: &&Node| {
        let points = Dim::product(&node.shape);
        (&node.when, node.sized_on_device()) == (&step.node().when, false)
            && !node.stores.is_empty()
            && step.typical(&points) <= MOST_POINTS
            && points.max_value() <= (1 << 30) / MOST_STEPS as i64
    };
    let small = nodes.iter().take(MOST_STEPS).take_while(suits).count();
    while let Some(member) = Member::new(&nodes[steps(&members)..], small - steps(&members))
        && members.iter().flat_map(Member::nodes).all(|earlier| member.nodes().all(|own| !conflict(earlier, own)))
    {
        members.push(member);
    }
    members
}

fn conflict(one: &Node, other: &Node) -> bool {
    let touches = |node: &Node, of: &Node| of.writes().iter().any(|value| node.reads().contains(value));
    touches(one, other) || touches(other, one) || one.writes().iter().any(|value| other.writes().contains(value))
}

impl<'a> Member<'a> {
    /// Of the first nodes, of which so many are `small`.
    fn new(nodes: &'a [Node], small: usize) -> Option<Self> {
        let node = nodes[..small].first()?;
        match &node.op {
            Op::Map | Op::Exchange { .. } => Some(Self { node, points: Points::flat(&node.shape), sequel: None }),
            Op::Norm { kind: NormKind::Standard { .. } | NormKind::Rms { .. }, axes, input } => {
                let outer = node.shape.len() - axes;
                let points = Points::merged(&node.shape, [0..outer, outer..node.shape.len()]);
                let is_short = points.shape[1].as_const().is_some_and(|length| (1..=MOST_LENGTH).contains(&length));
                // A product runs its norm itself.
                let is_prologue = nodes.get(1).is_some_and(|next| matches!(next.op, Op::MatMul { .. }));
                let sequel = nodes[..small].get(1).and_then(|next| Some((next, within_rows(node, &points, next)?)));
                (is_short && !is_prologue && input.expr.dtype() == DType::F32).then_some(Self { node, points, sequel })
            }
            _ => None,
        }
    }

    fn nodes(&self) -> impl Iterator<Item = &'a Node> {
        [self.node].into_iter().chain(self.sequel.as_ref().map(|sequel| sequel.0))
    }

    /// Gives its macro of `bundle.cu`, and the blocks that it takes.
    fn emit(&self, step: Step, io: &mut Emitter, number: usize) -> (String, Dim) {
        let (Self { node, points, sequel }, name) = (self, |stem: &str| format!("{stem}{number}"));
        let (count, stores) = (&points.shape[0], &node.stores);
        io.size(&name("count"), count);
        io.fast = may_approximate(step.plan, stores) && !matches!(node.op, Op::Exchange { .. });
        match &node.op {
            Op::Norm { kind: kind @ (NormKind::Standard { epsilon } | NormKind::Rms { epsilon }), input, .. } => {
                io.operand(&name("input"), &input.expr, points, 1);
                io.stores(&name("store"), stores, points, 1);
                let (later, own): (&[Store], _) = sequel.as_ref().map_or((&[], points), |(map, at)| (&map.stores, at));
                io.fast = may_approximate(step.plan, later);
                io.stores(&name("sequel"), later, own, 1);
                let [length, width] = [points, own].map(|points| points.shape[1].max_value());
                let (centred, bits) = (matches!(kind, NormKind::Standard { .. }), epsilon.to_bits());
                (format!("NORM({number}, {length}, {centred}, {bits:#x}, {width}) "), count.ceil_div(THREADS / 32))
            }
            Op::Exchange { target, offsets, updates } => {
                io.pointer(&name("target"), *target);
                io.operand(&name("offset"), &offsets.expr, points, 1);
                io.operand(&name("update"), &updates.expr, points, 1);
                io.stores(&name("store"), stores, points, 1);
                (format!("EXCHANGE({number}) "), count.ceil_div(THREADS))
            }
            _ => {
                let width = Access::of_store(step, &stores[0]).width(points).min(most_copies(node.exprs())).min(4);
                io.stores(&name("store"), stores, points, width);
                (format!("MAP({number}, {width}) "), count.ceil_div(THREADS * width as i64))
            }
        }
    }
}

/// The points of a map by the rows of the norm before it, if each reads only what its own row wrote.
fn within_rows(norm: &Node, rows: &Points, map: &Node) -> Option<Points> {
    let ([store], [count, length]) = (&norm.stores[..], &rows.shape[..]) else { return None };
    (map.op == Op::Map).then_some(())?;
    let split = (0..=map.shape.len()).find(|&split| Dim::product(&map.shape[..split]) == *count)?;
    let points = Points::merged(&map.shape, [0..split, split..map.shape.len()]);
    let mut suits = points.shape[1].as_const().is_some_and(|width| (1..=MOST_LENGTH).contains(&width))
        && store.offset.substitute(&rows.index) == Dim::dense_offset(&rows.shape)
        && map.writes().iter().all(|value| *value != store.value && !norm.reads().contains(value));
    let mut check = |part: &Expr| {
        if let Part::Load { value, offset, indirect } = part.kind()
            && *value == store.value
        {
            let column = offset.substitute(&points.index) - Dim::axis(0, count) * length;
            suits &= indirect.is_none() && column.min_value() >= 0 && column.max_value() < length.max_value();
        }
    };
    map.exprs().for_each(|expr| expr.visit(&mut check));
    suits.then_some(points)
}
