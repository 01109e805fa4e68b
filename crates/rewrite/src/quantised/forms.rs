//! The expressions that convert between floats and 8-bit codes.

use unstall_ir::{Binary, Combine, DType, Expr, Graph, Kind, Minifloat, Node, Op, Operand, Reduction, Unary};

pub fn sides(expr: &Expr, wanted: Binary) -> Option<(&Expr, &Expr)> {
    match expr.kind() {
        Kind::Binary(op, a, b) if *op == wanted => Some((a, b)),
        _ => None,
    }
}

/// The left side and the right one of an operation that may have been left out.
pub fn peel(expr: &Expr, op: Binary) -> (&Expr, Option<Expr>) {
    sides(expr, op).map_or((expr, None), |(left, right)| (left, Some(right.clone())))
}

/// Past any rounding to 16 bits.
pub fn unrounded(expr: &Expr) -> Expr {
    match expr.kind() {
        Kind::Unary(Unary::RoundToF16 | Unary::RoundToBF16, inner) => inner.clone(),
        _ => expr.clone(),
    }
}

/// Whether a scale is a positive constant that is far from the ends of its range.
pub fn is_usual(scale: &Expr) -> bool {
    scale.as_const().is_some_and(|scale| (1e-30..1e30).contains(&scale.float()))
}

fn is_eight_bit(dtype: DType) -> bool {
    matches!(dtype, DType::U8 | DType::I8) || Minifloat::of(dtype).is_some_and(|float| float.bits == 8)
}

/// `(codes - zero) * scale`, in floats.
#[derive(Clone)]
pub struct Dequantiser {
    /// Of the type `dtype`.
    pub codes: Expr,
    pub dtype: DType,
    pub zero: Option<Expr>,
    pub scale: Option<Expr>,
    float: DType,
}

impl Dequantiser {
    pub fn of(graph: &Graph, expr: &Expr) -> Option<Self> {
        Self::typed(expr, |codes| match codes.kind() {
            Kind::Element { value, .. } => Some(graph[*value].dtype),
            _ => None,
        })
    }

    /// Of integers that may be computed, and not loaded.
    pub fn of_integers(expr: &Expr) -> Option<Self> {
        Self::typed(expr, |codes| Some(codes.dtype()))
    }

    fn typed(expr: &Expr, type_of: impl Fn(&Expr) -> Option<DType>) -> Option<Self> {
        let (centred, scale) = peel(expr, Binary::Mul);
        let (level, zero) = peel(centred, Binary::Sub);
        let (Kind::Cast(codes) | Kind::Unary(Unary::Decode(_), codes)) = level.kind() else { return None };
        let (dtype, float) = (type_of(codes)?, expr.dtype());
        let found = Self { codes: codes.clone(), dtype, zero: zero.filter(|zero| !zero.is(0.0)), scale, float };
        (is_eight_bit(dtype) && float.is_float() && *level == found.level(codes)).then_some(found)
    }

    fn level(&self, codes: &Expr) -> Expr {
        codes.decoded(self.dtype).cast(self.float)
    }

    /// The same for other codes.
    pub fn applied(&self, codes: &Expr) -> Expr {
        let centred = self.zero.iter().fold(self.level(codes), |level, zero| level - zero);
        self.scale.iter().fold(centred, |centred, scale| centred * scale)
    }

    /// The axes that the scale or the zero point varies on.
    pub fn axis_mask(&self) -> u64 {
        self.zero.iter().chain(&self.scale).fold(0, |mask, part| mask | part.axis_mask())
    }

    /// The zero point as a code, if it is one.
    pub fn zero_code(&self) -> Option<Expr> {
        let Some(zero) = &self.zero else { return Some(self.codes.like(0.0)) };
        let code = if let Kind::Cast(code) = zero.kind() { code.clone() } else { zero.cast(self.codes.dtype()) };
        (self.dtype.is_integer() && code.dtype() == self.dtype && code.cast(self.float) == *zero).then_some(code)
    }
}

/// The code nearest to `x / scale + zero`, saturating.
pub struct Quantiser {
    /// What is rounded.
    pub ratio: Expr,
    pub dtype: DType,
    pub zero: Option<Expr>,
}

impl Quantiser {
    pub fn of(expr: &Expr) -> Option<Self> {
        let (saturated, dtype) = match expr.kind() {
            Kind::Cast(x) if x.dtype().is_float() => (x, expr.dtype()),
            Kind::Unary(Unary::Encode(to), x) => (x, *to),
            _ => return None,
        };
        let (least, most) = is_eight_bit(dtype).then(|| dtype.code_range())?;
        let (raised, _) = sides(saturated, Binary::Min).filter(|(_, limit)| limit.is(most))?;
        let (inside, _) = sides(raised, Binary::Max).filter(|(_, limit)| limit.is(least))?;
        let (rounded, zero) = if dtype.is_integer() { peel(inside, Binary::Add) } else { (inside, None) };
        let ratio = match rounded.kind() {
            _ if !dtype.is_integer() => rounded,
            Kind::Unary(Unary::Round, ratio) => ratio,
            _ => return None,
        };
        let zero = zero.filter(|zero| !zero.is(0.0));
        Some(Self { ratio: ratio.clone(), dtype, zero })
    }

    /// The same for another ratio.
    pub fn applied(&self, ratio: &Expr) -> Expr {
        let (least, most) = match self.dtype {
            DType::Code(code) => return ratio.encoded(code, true),
            dtype => dtype.limits().unwrap_or_default(),
        };
        let whole = self.zero.iter().fold(ratio.unary(Unary::Round), |whole, zero| whole + zero);
        let raised = whole.binary(Binary::Max, &whole.like(least as f64));
        raised.binary(Binary::Min, &whole.like(most as f64)).cast(self.dtype)
    }

    /// The floats and the scale, past any rounding to 16 bits.
    pub fn quotient(&self) -> (Expr, Option<Expr>) {
        let ratio = unrounded(&self.ratio);
        let (x, scale) = peel(&ratio, Binary::Div);
        (unrounded(x), scale)
    }

    /// Whether it gives back the very codes that `first` took.
    pub fn undoes(&self, first: &Dequantiser) -> bool {
        let is_exact =
            !self.ratio.any(|part| matches!(part.kind(), Kind::Unary(Unary::RoundToF16 | Unary::RoundToBF16, _)));
        (self.dtype, &self.zero, &self.quotient().1) == (first.dtype, &first.zero, &first.scale)
            && self.dtype.is_integer()
            && is_exact
            && first.zero_code().is_some()
            && first.scale.iter().all(is_usual)
    }
}

/// The `F32` numbers whose greatest and whose greatest negative a node finds, as for a dynamic quantiser.
pub fn ends_of(node: &Node) -> Option<Operand> {
    let Op::Reduce { kind: Reduction::Combine(Combine::Max), input } = &node.op else { return None };
    (node.shape == [2.into()] && input.expr.dtype() == DType::F32).then_some(())?;
    let [numbers, negatives] = [0, 1].map(|end| {
        Operand::new(input.shape[1..].to_vec(), |axes| input.expr.substitute(&[&[end.into()], axes].concat()))
    });
    (negatives.expr == &numbers.expr * numbers.expr.like(-1.0)).then_some(numbers)
}
