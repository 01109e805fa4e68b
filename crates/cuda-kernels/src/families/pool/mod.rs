//! Max pooling of 8-bit codes whose channels are neighbours, several to an instruction.

use unstall_ir::{Combine, DType, Dim, Expr, Kind as Part, Op, Reduction, ValueId};
use unstall_rewrite::Place;

use crate::emit::{Emitter, Points, constants, index_of};
use crate::launch::Launch;
use crate::{Entry, Error, Family, Kind, Step, sole};

const THREADS: i64 = 128;
/// A thread holds its whole window.
const MOST_BYTES: i64 = 256;

constants! {
    struct Constants { code: DType, index: DType, width: i64 }
}

pub const FAMILY: Entry = Entry::of::<Pool>();

#[derive(Debug)]
pub struct Pool;

impl Family for Pool {
    const NAME: &'static str = "pool";
    const KIND: Kind = Kind::Special;

    fn candidates(step: Step) -> Vec<Self> {
        sole(Self, Windows::of(step).is_some())
    }

    fn emit(&self, step: Step) -> Result<Vec<Launch>, Error> {
        let Windows { codes, width, points, inside, offset } = Windows::of(step).expect("it was a candidate");
        let (node, mut io) = (step.node(), Emitter::new(step));
        let index = index_of(&Dim::product(&node.shape));
        io.constants(Constants { code: step.plan.graph[codes].dtype, index, width });
        io.size("packs", &points.shape[0]);
        io.size("window", &points.shape[1]);
        io.pointer("codes", codes);
        io.operand("inside", &inside, &points, 1);
        io.operand("offset", &Expr::size(offset), &points, 1);
        io.stores("store", &node.stores, &Points::flat(&node.shape), width as usize);
        let max_blocks = step.grid(&points.shape[0].ceil_div(THREADS));
        Ok(vec![Launch { max_blocks, ..io.finish("pool.cu", "pool", THREADS as u32) }])
    }
}

struct Windows {
    codes: ValueId,
    /// The channels of a pack.
    width: i64,
    /// Packs, and the positions of a window. Each stands for its pack's first channel.
    points: Points,
    inside: Expr,
    offset: Dim,
}

impl Windows {
    fn of(step: Step) -> Option<Self> {
        let Op::Reduce { kind: Reduction::Combine(Combine::Max), input } = &step.node().op else { return None };
        let (dtype, last) = (input.expr.dtype(), step.node().shape.len().checked_sub(1)?);
        let least = Expr::constant(dtype, Combine::Max.identity(dtype));
        let (inside, load) = match input.expr.kind() {
            Part::Select(inside, load, outside) if *outside == least => (inside.clone(), load),
            _ => (Expr::flag(1.into()), &input.expr),
        };
        let Part::Load { value, offset, indirect: None } = load.kind() else { return None };
        let (stride, start) = offset.along(last)?;
        let window = Dim::product(&input.shape[last + 1..]).as_const()?;
        let fits = |width: &i64| {
            [&input.shape[last], &start].iter().all(|size| size.is_multiple_of(*width))
                && (1..=MOST_BYTES / width).contains(&window)
        };
        let width = [16, 8, 4].into_iter().find(fits)?;
        let suits = matches!(step.plan.graph[*value].dtype, DType::U8 | DType::I8)
            && step.plan.places[value.index()] == Place::Arena
            && stride.is(1)
            && inside.as_dim().is_some_and(|inside| inside.axis_mask() >> last & 1 == 0);
        let mut shape = input.shape.clone();
        shape[last] = shape[last].floor_div(width);
        let mut points = Points::merged(&shape, [0..last + 1, last + 1..shape.len()]);
        points.index[last] = &points.index[last] * width;
        suits.then(|| Self { codes: *value, width, points, inside, offset: offset.clone() })
    }
}
