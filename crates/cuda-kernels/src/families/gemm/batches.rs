//! Products of two batches of matrices, neither of them packed, and `gemm_batches.cu`, which runs them on `wgmma`.

use unstall_ir::{DType, Dim, Expr, Op, View};
use unstall_rewrite::Place;

use super::epilogue::Epilogue;
use super::{GROUP, LINE_BYTES, MOST};
use crate::Step;
use crate::device::{BARRIER_BYTES, Multiplied, Roles, Wgmma, shared_room};
use crate::emit::{Emitter, Points, constants};
use crate::launch::Launch;

/// Rows, columns, and blocks on a multiprocessor. With 256 columns, an H100 was no quicker.
const TILES: [[i64; 3]; 3] = [[128, 128, 1], [128, 64, 2], [64, 64, 2]];
/// What a multiplying thread needs besides its sums and early loads.
const WORKING_REGISTERS: i64 = 44;

constants! {
    struct Matrices {
        element: DType,
        /// Whether neighbours in memory are neighbours along the depth.
        a_along_depth: bool,
        b_along_depth: bool,
    }
}

constants! {
    struct Constants { tile_m: i64, tile_n: i64, resident: i64, stages: i64, shared_bytes: i64 }
}

pub struct Batches {
    pub element: Multiplied,
    pub depth: Dim,
    batch: Vec<Dim>,
    /// A, whose lines are its rows, and B, whose lines are its columns.
    sides: [Side; 2],
}

struct Side {
    view: View,
    line_stride: Dim,
    depth_stride: Dim,
}

impl Side {
    fn along_depth(&self) -> bool {
        self.depth_stride.is(1) || !self.line_stride.is(1)
    }

    /// Whether it lies in whole, aligned chunks.
    fn is_aligned(&self, step: Step) -> bool {
        let (near, far) = match self.along_depth() {
            true => (&self.depth_stride, &self.line_stride),
            false => (&self.line_stride, &self.depth_stride),
        };
        let batch_strides = &self.view.strides[..self.view.strides.len() - 2];
        matches!(step.plan.places[self.view.value.index()], Place::Arena | Place::Weight)
            && near.is(1)
            && batch_strides.iter().chain([far, &self.view.offset]).all(|size| size.is_multiple_of(8))
    }
}

impl Batches {
    /// If tensor cores can multiply the step's matrices.
    pub fn of(step: Step) -> Option<Self> {
        let node = step.node();
        let Op::MatMul { a, b } = &node.op else { return None };
        let (batch, depth) = (node.shape[..node.shape.len() - 2].to_vec(), a.shape.last()?.clone());
        let side = |view: View, line_axis: usize| {
            let [line_stride, depth_stride] =
                [line_axis, 1 - line_axis].map(|axis| view.strides[batch.len() + axis].clone());
            Side { view, line_stride, depth_stride }
        };
        let sides = [side(a.view()?, 0), side(b.view()?, 1)];
        let element = super::operand_type(step, sides[0].view.value).filter(|element| element.dtype().is_float())?;
        let most = [Dim::product(&node.shape).max_value() / 64, depth.max_value()];
        let small = node.shape.iter().map(Dim::max_value).chain(most).all(|size| size < MOST / 64);
        (small && step.plan.graph[sides[1].view.value].dtype == element.dtype()).then_some(Self {
            element,
            depth,
            batch,
            sides,
        })
    }

    pub fn epilogue(&self, step: Step) -> Epilogue {
        Epilogue::new(step, step.node(), self.batch.len(), None)
    }

    /// The addresses and strides that both kernels need.
    pub fn emit(&self, io: &mut Emitter) {
        let (batch, index) = (Points::flat(&self.batch), Dim::axes(&self.batch));
        for (name, Side { view, line_stride, depth_stride }) in ["a", "b"].into_iter().zip(&self.sides) {
            let start = &view.offset + index.iter().zip(&view.strides).map(|(at, stride)| at * stride).sum::<Dim>();
            io.pointer(name, view.value);
            io.operand(&format!("{name}_start"), &Expr::size(start), &batch, 1);
            io.size(&format!("{name}_line_stride"), line_stride);
            io.size(&format!("{name}_depth_stride"), depth_stride);
        }
        io.size("depth", &self.depth);
        let [a_along_depth, b_along_depth] = self.sides.each_ref().map(Side::along_depth);
        io.constants(Matrices { element: self.element.dtype(), a_along_depth, b_along_depth });
    }

    pub fn wgmma_tiles(&self, step: Step) -> &'static [[i64; 3]] {
        let suits = step.target.wgmma && self.element != Multiplied::TF32;
        if suits && self.sides.iter().all(|side| side.is_aligned(step)) { &TILES } else { &[] }
    }

    /// In the units of `mma::nanoseconds`: multiplying and loading overlap, and storing does not.
    pub fn nanoseconds(&self, step: Step, epilogue: &Epilogue, [m, n, _]: [i64; 3]) -> f64 {
        let turns = (epilogue.tiles(|size| step.typical(size), m, n) - 1) / i64::from(step.target.multiprocessors) + 1;
        let depth = step.typical(&self.depth).max(64) as f64;
        turns as f64 * depth * (0.000_42 * (m * n) as f64).max(0.033 * (m + n) as f64)
    }

    pub fn launch(&self, step: Step, [m, n, resident]: [i64; 3]) -> Launch {
        let (mut io, epilogue) = (Emitter::new(step), self.epilogue(step));
        let roles = Roles { consumers: m / 64, loader_warps: 4, kept_registers: 0 };
        let stages = ((shared_room(step.target, resident) - BARRIER_BYTES) / ((m + n) * LINE_BYTES)).min(6);
        let shared_bytes = stages * (m + n) * LINE_BYTES + BARRIER_BYTES;
        self.emit(&mut io);
        io.constants(Constants { tile_m: m, tile_n: n, resident, stages, shared_bytes });
        let transposed = self.sides.each_ref().map(|side| !side.along_depth());
        io.method(&Wgmma { transposed, ..Wgmma::new(self.element, n) }.method("wgmma"));
        epilogue.emit(&mut io, (n, 1, 1), n / GROUP, roles.registers(resident) - n / 2 - WORKING_REGISTERS);
        let blocks = epilogue.tiles(Dim::max_value, m, n).clamp(1, resident * i64::from(step.target.multiprocessors));
        Launch {
            shared_bytes: shared_bytes as u32,
            max_blocks: blocks as u32,
            detail: format!("wgmma {m}x{n}"),
            ..io.finish("gemm_batches.cu", "gemm_batches", roles.threads() as u32)
        }
    }
}
