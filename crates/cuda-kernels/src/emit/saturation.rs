//! The last steps of quantising to 8 bits, for which the card has quicker instructions than for their parts.

use unstall_ir::{Binary, Code, DType, Expr, Kind, Unary, ValueId};

const E4M3: DType = DType::Code(Code::F8E4M3Fn);
const RANGES: [(DType, f64, f64); 3] = [(DType::U8, 0.0, 255.0), (DType::I8, -128.0, 127.0), (E4M3, -448.0, 448.0)];

/// An `F32` that is clamped to the range of an 8-bit type.
pub(super) struct Saturation<'x> {
    pub dtype: DType,
    /// What is clamped.
    pub number: &'x Expr,
    /// Whether the expression is the code, and not the clamped float.
    pub converts: bool,
}

/// `round(ratio) + zero`, where the zero point is an integer that a byte can hold.
pub(super) struct Rounded<'x> {
    pub whole: &'x Expr,
    pub ratio: &'x Expr,
    pub zero: Option<&'x Expr>,
}

/// The table and the byte of a load that picks a byte by another.
pub fn looked_up(expr: &Expr) -> Option<(ValueId, &Expr)> {
    let Kind::Load { value, offset, indirect: Some(index) } = expr.kind() else { return None };
    let Kind::Cast(byte) = index.kind() else { return None };
    let is_byte = matches!(expr.dtype(), DType::U8 | DType::I8);
    (is_byte && byte.dtype() == DType::U8 && offset.is(0)).then_some((*value, byte))
}

impl<'x> Saturation<'x> {
    pub fn of(expr: &'x Expr) -> Option<Self> {
        let (clamped, to) = match expr.kind() {
            Kind::Cast(clamped) => (clamped, Some(expr.dtype())),
            Kind::Unary(Unary::Encode(to), clamped) => (clamped, Some(*to)),
            _ => (expr, None),
        };
        let Kind::Binary(Binary::Min, raised, most) = clamped.kind() else { return None };
        let Kind::Binary(Binary::Max, number, least) = raised.kind() else { return None };
        let (dtype, ..) = RANGES.into_iter().find(|range| least.is(range.1) && most.is(range.2))?;
        let suits = number.dtype() == DType::F32 && to.is_none_or(|to| to == dtype);
        suits.then_some(Self { dtype, number, converts: to.is_some() })
    }

    pub fn rounded(&self) -> Option<Rounded<'x>> {
        let is_byte = |zero: &Expr| match zero.kind() {
            Kind::Const(zero) => zero.float().fract() == 0.0 && zero.float().abs() < 256.0,
            Kind::Cast(code) => matches!(code.dtype(), DType::U8 | DType::I8),
            _ => false,
        };
        let (whole, zero) = match self.number.kind() {
            Kind::Binary(Binary::Add, whole, zero) if is_byte(zero) => (whole, Some(zero).filter(|zero| !zero.is(0.0))),
            _ => (self.number, None),
        };
        let Kind::Unary(Unary::Round, ratio) = whole.kind() else { return None };
        self.dtype.is_integer().then_some(Rounded { whole, ratio, zero })
    }
}
