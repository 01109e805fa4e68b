//! Expressions that one instruction computes.

use std::f32::consts::{FRAC_1_SQRT_2, SQRT_2};

use unstall_ir::{Binary, DType, Expr, Kind, Unary};
use unstall_rewrite::Quantiser;

/// What an expression adds to the result, if that is all it does.
pub fn addend_of_sums(expr: &Expr) -> Option<Expr> {
    match expr.kind() {
        Kind::Result => Some(expr.like(0.0)),
        Kind::Binary(Binary::Add, sum, term) if !term.any(|part| *part.kind() == Kind::Result) => {
            Some(addend_of_sums(sum)? + term)
        }
        _ => None,
    }
}

/// The type, the ratio and the zero point of a quantiser from `F32` to 8-bit integers.
pub fn byte_quantiser(expr: &Expr) -> Option<(DType, [Expr; 2])> {
    let Quantiser { ratio, dtype, zero } = Quantiser::of(expr)?;
    let zero = zero.unwrap_or_else(|| ratio.like(0.0));
    (dtype.is_integer() && ratio.dtype() == DType::F32).then_some((dtype, [ratio, zero]))
}

/// Of sums of integers as floats, times a scale, plus a bias for each column: the product, and those three.
pub fn scaled_sums(expr: &Expr) -> Option<(&Expr, [&Expr; 3])> {
    either_way(expr, Binary::Add).into_iter().find_map(|(product, bias)| {
        let Kind::Binary(Binary::Mul, floats, scale) = product.kind() else { return None };
        let Kind::Cast(sums) = floats.kind() else { return None };
        let suits = (sums.dtype(), floats.dtype()) == (DType::I32, DType::F32) && bias.axis_mask() != 0;
        (suits && addend_of_sums(sums).is_some()).then_some((product, [floats, scale, bias]))
    })
}

/// Both orders of the sides of an operation.
fn either_way(expr: &Expr, wanted: Binary) -> Vec<(&Expr, &Expr)> {
    match expr.kind() {
        Kind::Binary(op, a, b) if *op == wanted => vec![(a, b), (b, a)],
        _ => vec![],
    }
}

/// The `x` of `x * (1 + erf(x / sqrt(2))) / 2`, with its three factors in any order.
pub fn gelu_of(expr: &Expr) -> Option<&Expr> {
    let is_gate = |gate: &Expr, x: &Expr| {
        let arguments = [x / x.like(SQRT_2.into()), x * x.like(FRAC_1_SQRT_2.into())];
        let is_erf = |part: &Expr| matches!(part.kind(), Kind::Unary(Unary::Erf, of) if arguments.contains(of));
        either_way(gate, Binary::Add).into_iter().any(|(erf, one)| one.is(1.0) && is_erf(erf))
    };
    let outer = either_way(expr, Binary::Mul).into_iter().filter(|_| expr.dtype() == DType::F32);
    let factors = outer.flat_map(|(pair, c)| either_way(pair, Binary::Mul).into_iter().map(move |(a, b)| [a, b, c]));
    let mut orders = factors.flat_map(|[a, b, c]| [[a, b, c], [b, c, a], [c, a, b]]);
    orders.find(|[half, x, gate]| half.is(0.5) && is_gate(gate, x)).map(|[_, x, _]| x)
}
