//! Constants and scalar operations as C++ text, and how exact each has to be.

use std::collections::HashSet;

use unstall_ir::{Binary, DType, Expr, Kind, Minifloat, Scalar, Unary};

use super::saturation::{Saturation, looked_up};
use super::sizes::literal;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rounding {
    /// As the reference rounds: the result decides an index or a comparison.
    Exact,
    /// Products and sums may be contracted.
    Usual,
    Fast,
}

/// The parts in which one rounding error could change a result by a whole step. With `lenient`, the step to a
/// neighbouring 8-bit code does not count, nor does the bend of a leaky rectifier.
pub(super) fn deciding_parts(exprs: &[&Expr], lenient: bool) -> HashSet<Expr> {
    let mut forgiving = HashSet::new();
    for expr in exprs.iter().filter(|_| lenient) {
        expr.visit(&mut |part| {
            if let Some((_, byte)) = looked_up(part) {
                let is_recast = matches!(byte.kind(), Kind::Cast(code) if code.dtype() == DType::I8);
                forgiving.extend(part.kind().children().into_iter().chain([part]).chain(is_recast.then_some(byte)));
            } else if let Some(saturation) = Saturation::of(part) {
                forgiving.extend(saturation.rounded().map(|rounded| rounded.whole).into_iter().chain([part]));
            } else {
                forgiving.extend(bend_of(part));
            }
        });
    }
    let mut pending: Vec<&Expr> = Vec::new();
    for expr in exprs {
        expr.visit(&mut |part| match part.kind() {
            _ if forgiving.contains(part) => {}
            Kind::Unary(Unary::IsNan, _) => {}
            Kind::Unary(Unary::Floor | Unary::Ceil | Unary::Round | Unary::Sign, _)
            | Kind::Binary(Binary::Rem | Binary::Mod, ..) => pending.push(part),
            _ if !part.dtype().is_float() => pending.push(part),
            _ => {}
        });
    }
    let mut parts = HashSet::new();
    while let Some(part) = pending.pop() {
        if parts.insert(part.clone()) {
            pending.extend(part.kind().children());
        }
    }
    parts
}

pub(super) fn constant(dtype: DType, value: Scalar) -> String {
    let number = value.float();
    match dtype {
        DType::F32 if (number as f32).is_normal() || number == 0.0 => format!("({:e}f)", number as f32),
        DType::F32 => format!("__uint_as_float({:#x}u)", (number as f32).to_bits()),
        DType::F64 => format!("__longlong_as_double({})", literal(number.to_bits() as i64)),
        _ => format!("{dtype}({})", literal(value.int())),
    }
}

pub(super) fn unary(op: Unary, dtype: DType, rounding: Rounding, x: &str) -> String {
    let name = format!("{op:?}").to_lowercase();
    match op {
        Unary::IsNan => format!("{x} != {x}"),
        Unary::Decode(of) | Unary::Encode(of) => {
            let format = Minifloat::of(of).map_or(format!("BareFloat<{}, {of}>", of.unsigned()), |float| {
                let Minifloat { bits, mantissa, bias, largest, specials } = float;
                format!("Minifloat<{bits}, {mantissa}, {bias}, {largest}, Specials::{specials:?}>")
            });
            format!("{format}::{}({x})", if op == Unary::Decode(of) { "decode" } else { "encode" })
        }
        Unary::Abs | Unary::Neg | Unary::Sign | Unary::Not => format!("op_{name}({x})"),
        _ if !dtype.is_float() => x.into(),
        Unary::Exp | Unary::Sigmoid | Unary::Tanh | Unary::Gelu | Unary::Sqrt if rounding == Rounding::Fast => {
            format!("fast_{name}({x})")
        }
        Unary::Sigmoid | Unary::Gelu | Unary::RoundToF16 | Unary::RoundToBF16 => format!("op_{name}({x})"),
        Unary::Round => format!("rint({x})"),
        _ => format!("{name}({x})"),
    }
}

pub(super) fn binary(op: Binary, dtype: DType, rounding: Rounding, a: &str, b: &str) -> String {
    let infix = match op {
        Binary::Mul if dtype.is_float() && rounding == Rounding::Exact => return format!("exact_mul({a}, {b})"),
        Binary::Div if rounding == Rounding::Fast => return format!("fast_div({a}, {b})"),
        Binary::Add if dtype.is_float() => "+",
        Binary::Sub if dtype.is_float() => "-",
        Binary::Mul if dtype.is_float() => "*",
        Binary::And => "&",
        Binary::Or => "|",
        Binary::Xor => "^",
        Binary::Equal => "==",
        Binary::Less => "<",
        Binary::LessOrEqual => "<=",
        _ => return format!("op_{}({a}, {b})", format!("{op:?}").to_lowercase()),
    };
    format!("{a} {infix} {b}")
}

/// The test of a leaky rectifier. Its sides meet at zero, so a rounding that changes the choice hardly changes the result.
fn bend_of(part: &Expr) -> Option<&Expr> {
    let Kind::Select(test, below, above) = part.kind() else { return None };
    let (Kind::Binary(Binary::Less, x, zero), Kind::Binary(Binary::Mul, a, b)) = (test.kind(), below.kind()) else {
        return None;
    };
    (zero.is(0.0) && above == x && (a == x || b == x)).then_some(test)
}
