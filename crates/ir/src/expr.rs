//! What a node computes at one point: a shared tree of scalar operations, folded as it is built.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use foldhash::{HashMap, HashSet, HashSetExt};

use crate::{Binary, DType, Dim, Scalar, Unary, ValueId};

/// Room for an element of four axes and a few operations, so that most walks allocate once.
const USUAL_PARTS: usize = 14;

/// Cheap to clone, compare and hash. Its type is never a 16-bit float: loads widen, and stores narrow.
#[derive(Clone)]
pub struct Expr(Arc<Inner>);

struct Inner {
    kind: Kind,
    dtype: DType,
    hash: u64,
    axes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Const(Scalar),
    /// A size or an axis as data, of an integer or bool type that holds all its values.
    Size(Dim),
    /// The primitive's own result at this point.
    Result,
    /// An element by its `I64` index. Only before planning: a plan has `Load` instead.
    Element {
        value: ValueId,
        index: Vec<Expr>,
    },
    /// An element by its flat position: `offset`, plus the `I64` `indirect` if there is one.
    Load {
        value: ValueId,
        offset: Dim,
        indirect: Option<Expr>,
    },
    /// The `I64` `index` if it lies in `-extent..extent`, counting a negative one from the end. Otherwise the call
    /// fails, naming `place` and the index, and this gives 0.
    Index {
        index: Expr,
        extent: Dim,
        place: Arc<str>,
    },
    Unary(Unary, Expr),
    Binary(Binary, Expr, Expr),
    /// Only the chosen side may load or check an index: the other may be out of range.
    Select(Expr, Expr, Expr),
    Cast(Expr),
}

impl Expr {
    fn new(dtype: DType, kind: Kind) -> Self {
        let mut hasher = DefaultHasher::new();
        (dtype, &kind).hash(&mut hasher);
        let own = match &kind {
            Kind::Size(dim) | Kind::Load { offset: dim, .. } => dim.axis_mask(),
            _ => 0,
        };
        let axes = kind.children().iter().fold(own, |mask, child| mask | child.axis_mask());
        Self(Arc::new(Inner { kind, dtype: dtype.computed(), hash: hasher.finish(), axes }))
    }

    pub fn kind(&self) -> &Kind {
        &self.0.kind
    }

    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// Bit `i` is set if axis `i` occurs. `Kind::Result` counts as no axis.
    pub fn axis_mask(&self) -> u64 {
        self.0.axes
    }

    pub fn constant(dtype: DType, value: Scalar) -> Self {
        Self::new(dtype.computed(), Kind::Const(value))
    }

    /// A number as a constant of any type.
    pub fn number(dtype: DType, number: f64) -> Self {
        Self::constant(dtype, Scalar::of(dtype.computed(), number))
    }

    /// A number as a constant of this expression's type.
    pub fn like(&self, number: f64) -> Self {
        Self::number(self.dtype(), number)
    }

    /// A size as an `I64`.
    pub fn size(dim: impl Into<Dim>) -> Self {
        Self::typed_size(DType::I64, dim.into())
    }

    /// A size that is 0 or 1 as a bool.
    pub fn flag(dim: Dim) -> Self {
        Self::typed_size(DType::Bool, dim)
    }

    fn typed_size(dtype: DType, dim: Dim) -> Self {
        match dim.as_const() {
            Some(value) => Self::constant(dtype, Scalar::Int(value)),
            None => Self::new(dtype, Kind::Size(dim)),
        }
    }

    pub fn result(dtype: DType) -> Self {
        Self::new(dtype.computed(), Kind::Result)
    }

    pub fn element(value: ValueId, dtype: DType, index: Vec<Expr>) -> Self {
        Self::new(dtype.computed(), Kind::Element { value, index })
    }

    pub fn load(value: ValueId, dtype: DType, offset: Dim, indirect: Option<Expr>) -> Self {
        let (offset, indirect) = match indirect.as_ref().and_then(Expr::as_dim) {
            Some(known) => (offset + known, None),
            None => (offset, indirect),
        };
        Self::new(dtype.computed(), Kind::Load { value, offset, indirect })
    }

    /// Checks an index of any integer type: see `Kind::Index`. Whoever uses it makes sure that `extent` is not zero.
    pub fn index(&self, extent: &Dim, place: Arc<str>) -> Self {
        let index = self.cast(DType::I64);
        if let Some(known) = index.as_dim()
            && let Some(proved) = [known.clone(), known + extent].into_iter().find(|at| at.is_index_of(extent))
        {
            return Self::size(proved);
        }
        Self::new(DType::I64, Kind::Index { index, extent: extent.clone(), place })
    }

    pub fn as_const(&self) -> Option<Scalar> {
        if let Kind::Const(value) = self.kind() { Some(*value) } else { None }
    }

    /// Whether this is the constant `number`.
    pub fn is(&self, number: f64) -> bool {
        self.as_const().is_some_and(|value| value.float() == number)
    }

    /// An integer or bool that depends on no data, as a size.
    pub fn as_dim(&self) -> Option<Dim> {
        match self.kind() {
            Kind::Size(dim) => Some(dim.clone()),
            Kind::Const(Scalar::Int(value)) if self.dtype() != DType::U64 || *value >= 0 => Some((*value).into()),
            _ => None,
        }
    }

    /// A size as a value of `dtype`, unless it might wrap there.
    fn fitted(dtype: DType, dim: Dim) -> Option<Self> {
        let (low, high) = dtype.limits()?;
        let fits =
            i128::from(dim.min_value()) >= low.max(-(1 << 62)) && i128::from(dim.max_value()) <= high.min(1 << 62);
        fits.then(|| Self::typed_size(dtype, dim))
    }

    /// Converts to `dtype.computed()`, rounding as a cast to `dtype` would.
    pub fn cast(&self, dtype: DType) -> Self {
        match dtype {
            DType::F16 => return self.cast(DType::F32).unary(Unary::RoundToF16),
            DType::BF16 => return self.cast(DType::F32).unary(Unary::RoundToBF16),
            DType::Code(_) => return self.cast(DType::U8),
            _ if dtype == self.dtype() => return self.clone(),
            _ => {}
        }
        let folded = match self.kind() {
            Kind::Const(value) => Some(Self::constant(dtype, value.cast(self.dtype(), dtype))),
            Kind::Size(dim) if dtype == DType::Bool => Some(Self::flag(dim.equals(0).equals(0))),
            Kind::Size(dim) => Self::fitted(dtype, dim.clone()),
            // An `F64` holds every `I32`.
            Kind::Cast(inner) if (inner.dtype(), self.dtype()) == (DType::I32, DType::F64) && dtype != DType::U64 => {
                Some(inner.cast(dtype))
            }
            // Floats hold small sizes exactly.
            Kind::Cast(inner) if self.dtype().is_float() && !inner.dtype().is_float() => {
                let exact = |dim: &Dim| dim.min_value() >= -(1 << 24) && dim.max_value() <= 1 << 24;
                inner.as_dim().filter(exact).map(|_| inner.cast(dtype))
            }
            _ => None,
        };
        folded.unwrap_or_else(|| Self::new(dtype, Kind::Cast(self.clone())))
    }

    pub fn unary(&self, op: Unary) -> Self {
        let dtype = self.dtype();
        let folded = match (self.kind(), op) {
            (Kind::Const(value), _) => Some(Self::constant(op.result(dtype), op.eval(dtype, *value))),
            (Kind::Size(dim), Unary::Neg) => Self::fitted(dtype, -dim),
            (Kind::Size(dim), Unary::Abs) => Self::fitted(dtype, dim.maximum(-dim)),
            (Kind::Size(dim), Unary::Not) if dtype == DType::Bool => Some(Self::flag(dim.equals(0))),
            _ => None,
        };
        folded.unwrap_or_else(|| Self::new(op.result(dtype), Kind::Unary(op, self.clone())))
    }

    pub fn binary(&self, op: Binary, other: &Expr) -> Self {
        debug_assert_eq!(self.dtype(), other.dtype(), "{op:?}");
        let dtype = self.dtype();
        if let (Some(a), Some(b)) = (self.as_const(), other.as_const()) {
            return Self::constant(op.result(dtype), op.eval(dtype, a, b));
        }
        if let Some(folded) = self.as_dim().zip(other.as_dim()).and_then(|(a, b)| on_sizes(op, dtype, &a, &b)) {
            return folded;
        }
        for (kept, constant, right) in [(self, other, true), (other, self, false)] {
            match op {
                Binary::Add if constant.is(0.0) && !dtype.is_float() => return kept.clone(),
                Binary::Sub if right && *constant == constant.like(0.0) => return kept.clone(),
                Binary::Mul if constant.is(1.0) => return kept.clone(),
                Binary::Div | Binary::Pow if right && constant.is(1.0) => return kept.clone(),
                Binary::Pow if right && constant.is(2.0) => return kept * kept,
                Binary::Pow if right && constant.is(3.0) => return kept * kept * kept,
                Binary::And | Binary::Or if dtype == DType::Bool && constant.as_const().is_some() => {
                    return if constant.is(1.0) == (op == Binary::And) { kept } else { constant }.clone();
                }
                _ => {}
            }
        }
        Self::new(op.result(dtype), Kind::Binary(op, self.clone(), other.clone()))
    }

    /// `then` where this bool is true, else `otherwise`.
    pub fn select(&self, then: &Expr, otherwise: &Expr) -> Self {
        debug_assert_eq!((self.dtype(), then.dtype()), (DType::Bool, otherwise.dtype()));
        if let Some(value) = self.as_const() {
            return if value.int() != 0 { then } else { otherwise }.clone();
        }
        if then == otherwise {
            return then.clone();
        }
        if let (Some(condition), Some(a), Some(b)) = (self.as_dim(), then.as_dim(), otherwise.as_dim()) {
            return Self::typed_size(then.dtype(), Dim::select(&condition, &a, &b));
        }
        Self::new(then.dtype(), Kind::Select(self.clone(), then.clone(), otherwise.clone()))
    }

    /// Calls `visit` once on each distinct part, children first.
    pub fn visit<'a>(&'a self, visit: &mut dyn FnMut(&'a Expr)) {
        fn walk<'a>(expr: &'a Expr, seen: &mut HashSet<&'a Expr>, visit: &mut dyn FnMut(&'a Expr)) {
            if seen.insert(expr) {
                expr.kind().children().into_iter().for_each(|child| walk(child, seen, visit));
                visit(expr);
            }
        }
        walk(self, &mut HashSet::with_capacity(USUAL_PARTS), visit);
    }

    pub fn any(&self, mut test: impl FnMut(&Expr) -> bool) -> bool {
        let mut found = false;
        self.visit(&mut |part| found = found || test(part));
        found
    }

    /// The value of each distinct load, so a value may occur twice.
    pub fn reads(&self) -> Vec<ValueId> {
        let mut values = Vec::new();
        self.visit(&mut |part| {
            if let Kind::Element { value, .. } | Kind::Load { value, .. } = part.kind() {
                values.push(*value);
            }
        });
        values
    }

    /// Rebuilds the tree, children first, passing each size through `dims` and each rebuilt part through `parts`.
    pub fn rewrite(&self, dims: &mut dyn FnMut(&Dim) -> Dim, parts: &mut dyn FnMut(Expr) -> Expr) -> Self {
        self.rewrite_memo(dims, parts, &mut HashMap::default())
    }

    fn rewrite_memo(
        &self,
        dims: &mut dyn FnMut(&Dim) -> Dim,
        parts: &mut dyn FnMut(Expr) -> Expr,
        memo: &mut HashMap<Expr, Expr>,
    ) -> Self {
        if let Some(known) = memo.get(self) {
            return known.clone();
        }
        let dtype = self.dtype();
        let mut child = |expr: &Expr| expr.rewrite_memo(dims, parts, memo);
        let rebuilt = match self.kind() {
            Kind::Const(_) | Kind::Result => self.clone(),
            Kind::Size(dim) => Self::typed_size(dtype, dims(dim)),
            Kind::Element { value, index } => Self::element(*value, dtype, index.iter().map(child).collect()),
            Kind::Load { value, offset, indirect } => {
                let indirect = indirect.as_ref().map(child);
                Self::load(*value, dtype, dims(offset), indirect)
            }
            Kind::Index { index, extent, place } => child(index).index(&dims(extent), place.clone()),
            Kind::Unary(op, x) => child(x).unary(*op),
            Kind::Binary(op, a, b) => child(a).binary(*op, &child(b)),
            Kind::Cast(x) => child(x).cast(dtype),
            Kind::Select(condition, then, otherwise) => match child(condition) {
                // The side not taken is never rebuilt: its indices may be out of range.
                decided if decided.as_const().is_some() => {
                    let taken = child(if decided.is(0.0) { otherwise } else { then });
                    memo.insert(self.clone(), taken.clone());
                    return taken;
                }
                condition => condition.select(&child(then), &child(otherwise)),
            },
        };
        let new = parts(rebuilt);
        memo.insert(self.clone(), new.clone());
        new
    }

    /// Rebuilds the tree with each part passed through `parts`, children first.
    pub fn replace(&self, mut parts: impl FnMut(Expr) -> Expr) -> Self {
        self.rewrite(&mut Dim::clone, &mut parts)
    }

    /// Replaces axis `i` by `index[i]`.
    pub fn substitute(&self, index: &[Dim]) -> Self {
        self.rewrite(&mut |dim| dim.substitute(index), &mut |part| part)
    }

    /// The value of an expression that has no load, index check or result. Allocates nothing.
    pub fn eval(&self, symbols: &[i64], axes: &[i64]) -> Option<Scalar> {
        let of = |expr: &Expr| expr.eval(symbols, axes);
        Some(match self.kind() {
            Kind::Const(value) => *value,
            Kind::Size(dim) => Scalar::Int(dim.eval(symbols, axes)),
            Kind::Unary(op, x) => op.eval(x.dtype(), of(x)?),
            Kind::Binary(op, a, b) => op.eval(a.dtype(), of(a)?, of(b)?),
            Kind::Select(condition, then, otherwise) => of(if of(condition)?.int() != 0 { then } else { otherwise })?,
            Kind::Cast(x) => of(x)?.cast(x.dtype(), self.dtype()),
            Kind::Result | Kind::Element { .. } | Kind::Load { .. } | Kind::Index { .. } => return None,
        })
    }
}

/// Integer arithmetic on sizes stays a size, so that shape computations launch nothing.
fn on_sizes(op: Binary, dtype: DType, a: &Dim, b: &Dim) -> Option<Expr> {
    let logical = dtype == DType::Bool;
    let dim = match op {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        Binary::Div if a.min_value() >= 0 && b.min_value() >= 0 => a.floor_div(b),
        Binary::Div if b.min_value() > 0 => Dim::select(&a.below(0), &a.ceil_div(b), &a.floor_div(b)),
        Binary::Rem if a.min_value() >= 0 && b.min_value() > 0 => a.modulo(b),
        Binary::Mod if b.min_value() > 0 || b.max_value() < 0 => a.modulo(b),
        Binary::Min => return Some(Expr::typed_size(dtype, a.minimum(b))),
        Binary::Max => return Some(Expr::typed_size(dtype, a.maximum(b))),
        Binary::And if logical => a.minimum(b),
        Binary::Or if logical => a.maximum(b),
        Binary::Xor if logical => a.equals(b).equals(0),
        Binary::Equal => a.equals(b),
        Binary::Less => a.below(b),
        Binary::LessOrEqual => b.below(a).equals(0),
        _ => return None,
    };
    Expr::fitted(op.result(dtype), dim)
}

impl Kind {
    pub fn children(&self) -> Vec<&Expr> {
        match self {
            Kind::Const(_) | Kind::Size(_) | Kind::Result => vec![],
            Kind::Element { index, .. } => index.iter().collect(),
            Kind::Load { indirect, .. } => indirect.iter().collect(),
            Kind::Index { index: x, .. } | Kind::Unary(_, x) | Kind::Cast(x) => vec![x],
            Kind::Binary(_, a, b) => vec![a, b],
            Kind::Select(condition, then, otherwise) => vec![condition, then, otherwise],
        }
    }
}

/// Equal hashes of 64 bits, types and operations settle it: comparing shared subtrees again could take
/// exponential time.
impl PartialEq for Expr {
    fn eq(&self, other: &Self) -> bool {
        let (a, b) = (self.kind(), other.kind());
        let same_hashes = || a.children().iter().map(|x| x.0.hash).eq(b.children().iter().map(|x| x.0.hash));
        Arc::ptr_eq(&self.0, &other.0)
            || (self.0.hash, self.dtype()) == (other.0.hash, other.dtype())
                && if a.children().is_empty() { a == b } else { same_hashes() }
    }
}

impl Eq for Expr {}

impl Hash for Expr {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.0.hash);
    }
}

impl From<&Expr> for Expr {
    fn from(expr: &Expr) -> Self {
        expr.clone()
    }
}

macro_rules! operator {
    ($($trait:ident $method:ident),*) => {$(
        impl<T: Into<Expr>> std::ops::$trait<T> for &Expr {
            type Output = Expr;
            fn $method(self, other: T) -> Expr {
                self.binary(Binary::$trait, &other.into())
            }
        }
        impl<T: Into<Expr>> std::ops::$trait<T> for Expr {
            type Output = Expr;
            fn $method(self, other: T) -> Expr {
                self.binary(Binary::$trait, &other.into())
            }
        }
    )*};
}
operator!(Add add, Sub sub, Mul mul, Div div);
