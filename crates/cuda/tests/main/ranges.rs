//! Quantising by a range that the call finds: that of a whole value, or of each row.

use unstall_ir::{Binary, Code, Combine, DType, Dim, Expr, Graph, NormKind, Op, Operand, Reduction, Scalar, Tensor};
use unstall_ir::{Unary, ValueId};

use crate::few_rows::{RMS, check, count, normalise, project};
use crate::graphs::{calls, emit, shape};
use crate::harness::Setup;

const MAX: Reduction = Reduction::Combine(Combine::Max);

/// Outputs both ends of the range, as dynamic quantisation finds them, and their distance.
fn emit_range(g: &mut Graph, x: ValueId) {
    let input = Operand::new([shape![2], g[x].shape.clone()].concat(), |at| {
        g.at(x, &at[1..]) * Expr::size(Dim::from(1) - &at[0] * 2).cast(DType::F32)
    });
    let ends = g.compute(DType::F32, shape![2], Op::Reduce { kind: MAX, input });
    let distance = g.map(DType::F32, vec![], |g, _| g.at(ends, &shape![0]) + g.at(ends, &shape![1]));
    [ends, distance].into_iter().for_each(|y| emit(g, y));
}

#[test]
fn the_kernel_that_stores_a_value_finds_its_range() {
    let mut g = Graph::default();
    let rows = g.dimension("rows", 0, 200, 300);
    let x = g.input("x", DType::F16, shape![rows, 1096]);
    let normed = normalise(&mut g, x, RMS);
    emit_range(&mut g, normed);
    let y = project(&mut g, normed, 44, &|g, depth, columns| {
        let weights = g.constant(unstall_ir::reference::testing::random(DType::F16, &[depth, columns], 3));
        g.operand(weights)
    });
    // No result is near the zeros that lie beyond the last row and column.
    let y =
        g.map(DType::F16, g[y].shape.clone(), |g, at| g.at(y, at).unary(Unary::Abs) + Expr::number(DType::F32, 9.0));
    emit_range(&mut g, y);
    let mut all = calls(&g, ["rows"], &[[270], [3], [0]]);
    let odd = |at: usize| Scalar::Float(if at == 1500 { f64::NAN } else { 1.0 });
    all.push(vec![Tensor::from_fn(DType::F16, vec![2, 1096], odd)]);
    check(&Setup::fp32().tolerance(4e-3), &g, &all, |_, names| {
        count(&names, "extremes") == 2 && count(&names, "reduce") + count(&names, "map") <= 1
    });
}

#[test]
fn rows_are_scaled_and_quantised_in_one_pass() {
    let dtype = DType::Code(Code::F8E4M3Fn);
    let standard = NormKind::Standard { epsilon: 1e-5 };
    for (length, norm) in [(328, Some(standard)), (2056, Some(RMS)), (1096, None)] {
        let mut g = Graph::default();
        let rows = g.dimension("rows", 0, 100, 100);
        let x = g.input("x", DType::F32, shape![rows, length]);
        let x = norm.map_or(x, |kind| normalise(&mut g, x, kind));
        let input = Operand { expr: g.operand(x).expr.unary(Unary::Abs), ..g.operand(x) };
        let largest = g.compute(DType::F32, shape![rows], Op::Reduce { kind: MAX, input });
        let scale = g.map(DType::F32, shape![rows], |g, at| {
            (g.at(largest, at) / Expr::number(DType::F32, 448.0)).binary(Binary::Max, &Expr::number(DType::F32, 1e-30))
        });
        let codes = g.map(DType::F32, g[x].shape.clone(), |g, at| {
            (g.at(x, at) / g.at(scale, &at[..1])).encoded(Code::F8E4M3Fn, true).decoded(dtype)
        });
        emit(&mut g, codes);
        let twice = g.map(DType::F32, shape![rows, 2], |g, at| g.at(scale, &at[..1]));
        emit(&mut g, twice);
        let all = calls(&g, ["rows"], &[[13], [0]]);
        check(&Setup::fp32(), &g, &all, |_, names| count(&names, "scale_rows") == 1 && names.len() == 2);
    }
}
