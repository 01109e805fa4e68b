//! Integer expressions over symbols and loop axes, kept as polynomials so that equal sizes compare equal.

mod bounds;
mod functions;
mod index;
#[cfg(test)]
mod tests;

use std::cmp::Ordering;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::{Add, Mul, Neg, Sub};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

pub use functions::Function;

use crate::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SymbolId(pub u32);

impl SymbolId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A number that may change between calls, and always lies in its range.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Symbol {
    pub id: SymbolId,
    /// Untrusted text.
    pub name: Arc<str>,
    pub range: Range,
    pub on_device: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Atom {
    Symbol(Arc<Symbol>),
    /// A loop variable, by position, and its extent, which contains no axis.
    Axis(usize, Dim),
    Apply(Function, Vec<Dim>),
}

/// A product. The factors are sorted, and a constant has none.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Term {
    pub factors: Vec<Atom>,
    pub coefficient: i64,
}

/// A size, or an index if it contains axes. Cheap to clone, compare and hash.
#[derive(Clone)]
pub struct Dim(Arc<Sum>);

struct Sum {
    terms: Vec<Term>,
    hash: u64,
    bounds: (i64, i64),
    axes: u64,
    on_device: bool,
}

impl Dim {
    /// Axes are numbered below this.
    pub const MAX_AXES: usize = 64;

    fn from_terms(mut terms: Vec<Term>) -> Self {
        terms.sort_unstable();
        terms.dedup_by(|next, kept| {
            let same = next.factors == kept.factors;
            if same {
                kept.coefficient = kept.coefficient.saturating_add(next.coefficient);
            }
            same
        });
        terms.retain(|term| term.coefficient != 0);
        let mut hasher = DefaultHasher::new();
        terms.hash(&mut hasher);
        let atoms = || terms.iter().flat_map(|term| &term.factors);
        let axes = atoms().fold(0, |mask, atom| mask | atom.axis_mask());
        let on_device = atoms().any(Atom::on_device);
        Self(Arc::new(Sum { hash: hasher.finish(), bounds: bounds::of_terms(&terms), axes, on_device, terms }))
    }

    fn constant(coefficient: i64) -> Self {
        Self::from_terms(vec![Term { factors: vec![], coefficient }])
    }

    pub fn symbol(symbol: Arc<Symbol>) -> Self {
        Atom::Symbol(symbol).into()
    }

    pub fn terms(&self) -> &[Term] {
        &self.0.terms
    }

    pub fn as_const(&self) -> Option<i64> {
        match self.terms() {
            [] => Some(0),
            [Term { factors, coefficient }] if factors.is_empty() => Some(*coefficient),
            _ => None,
        }
    }

    /// The term that has no factors.
    pub fn constant_term(&self) -> i64 {
        self.terms().first().filter(|term| term.factors.is_empty()).map_or(0, |term| term.coefficient)
    }

    pub fn is(&self, value: i64) -> bool {
        self.as_const() == Some(value)
    }

    pub fn as_atom(&self) -> Option<&Atom> {
        match self.terms() {
            [Term { factors, coefficient: 1 }] if factors.len() == 1 => Some(&factors[0]),
            _ => None,
        }
    }

    /// A lower bound, by interval arithmetic; saturates.
    pub fn min_value(&self) -> i64 {
        self.0.bounds.0
    }

    /// An upper bound, by interval arithmetic; saturates.
    pub fn max_value(&self) -> i64 {
        self.0.bounds.1
    }

    /// Bit `i` is set if axis `i` occurs.
    pub fn axis_mask(&self) -> u64 {
        self.0.axes
    }

    pub fn has_axes(&self) -> bool {
        self.0.axes != 0
    }

    /// Whether the value depends on a symbol that the device computes. An axis's extent does not count.
    pub fn on_device(&self) -> bool {
        self.0.on_device
    }

    pub fn product<'a>(dims: impl IntoIterator<Item = &'a Dim>) -> Dim {
        dims.into_iter().fold(1.into(), |product, dim| product * dim)
    }

    /// The value, given the symbols by id and the axes by position. Allocates nothing.
    pub fn eval(&self, symbols: &[i64], axes: &[i64]) -> i64 {
        self.terms().iter().fold(0i64, |sum, term| {
            let factors = term.factors.iter().map(|atom| atom.eval(symbols, axes));
            sum.wrapping_add(factors.fold(term.coefficient, i64::wrapping_mul))
        })
    }

    /// Replaces each atom for which `replace` gives a value, outermost first, and simplifies.
    pub fn replace(&self, replace: &mut dyn FnMut(&Atom) -> Option<Dim>) -> Dim {
        self.replace_memo(replace, &mut HashMap::default())
    }

    fn replace_memo(&self, replace: &mut dyn FnMut(&Atom) -> Option<Dim>, memo: &mut HashMap<Atom, Dim>) -> Dim {
        let mut terms = Vec::new();
        for term in self.terms() {
            let mut product = Dim::from(term.coefficient);
            for atom in &term.factors {
                product = product * atom.replace_memo(replace, memo);
            }
            terms.extend_from_slice(product.terms());
        }
        Dim::from_terms(terms)
    }

    /// Calls `visit` on each distinct atom, at any depth.
    pub fn visit_atoms(&self, visit: &mut dyn FnMut(&Atom)) {
        let mut seen = HashSet::default();
        let mut pending = vec![self];
        while let Some(dim) = pending.pop() {
            for atom in dim.terms().iter().flat_map(|term| &term.factors).filter(|&atom| seen.insert(atom)) {
                visit(atom);
                if let Atom::Apply(_, arguments) = atom {
                    pending.extend(arguments);
                }
            }
        }
    }
}

impl Atom {
    pub fn axis_mask(&self) -> u64 {
        match self {
            Atom::Symbol(_) => 0,
            Atom::Axis(axis, _) => 1 << axis,
            Atom::Apply(_, arguments) => arguments.iter().fold(0, |mask, dim| mask | dim.axis_mask()),
        }
    }

    pub fn on_device(&self) -> bool {
        match self {
            Atom::Symbol(symbol) => symbol.on_device,
            Atom::Axis(..) => false,
            Atom::Apply(_, arguments) => arguments.iter().any(Dim::on_device),
        }
    }

    fn eval(&self, symbols: &[i64], axes: &[i64]) -> i64 {
        match self {
            Atom::Symbol(symbol) => symbols[symbol.id.index()],
            Atom::Axis(axis, _) => axes[*axis],
            Atom::Apply(function, arguments) => function.eval(|i| arguments[i].eval(symbols, axes)),
        }
    }

    fn replace_memo(&self, replace: &mut dyn FnMut(&Atom) -> Option<Dim>, memo: &mut HashMap<Atom, Dim>) -> Dim {
        if let Some(known) = memo.get(self) {
            return known.clone();
        }
        let new = replace(self).unwrap_or_else(|| match self {
            Atom::Apply(function, arguments) => {
                let new: Vec<Dim> = arguments.iter().map(|dim| dim.replace_memo(replace, memo)).collect();
                if new == *arguments { self.clone().into() } else { function.apply(&new) }
            }
            _ => self.clone().into(),
        });
        memo.insert(self.clone(), new.clone());
        new
    }
}

impl From<i64> for Dim {
    fn from(coefficient: i64) -> Self {
        // Most constants are among these few. Each thread has its own, so that none waits for their counts.
        thread_local!(static SMALL: [Dim; 17] = std::array::from_fn(|number| Dim::constant(number as i64)));
        let known = SMALL.try_with(|small| small.get(usize::try_from(coefficient).ok()?).cloned());
        known.ok().flatten().unwrap_or_else(|| Self::constant(coefficient))
    }
}

impl From<Atom> for Dim {
    fn from(atom: Atom) -> Self {
        Self::from_terms(vec![Term { factors: vec![atom], coefficient: 1 }])
    }
}

impl From<&Dim> for Dim {
    fn from(dim: &Dim) -> Self {
        dim.clone()
    }
}

/// Terms in any order.
impl FromIterator<Term> for Dim {
    fn from_iter<I: IntoIterator<Item = Term>>(terms: I) -> Self {
        Self::from_terms(terms.into_iter().collect())
    }
}

impl std::iter::Sum for Dim {
    fn sum<I: Iterator<Item = Dim>>(dims: I) -> Self {
        dims.flat_map(|dim| dim.terms().to_vec()).collect()
    }
}

impl Ord for Dim {
    fn cmp(&self, other: &Self) -> Ordering {
        if Arc::ptr_eq(&self.0, &other.0) {
            return Ordering::Equal;
        }
        self.0.hash.cmp(&other.0.hash).then_with(|| self.terms().cmp(other.terms()))
    }
}

impl PartialOrd for Dim {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Dim {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Dim {}

impl Hash for Dim {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.0.hash);
    }
}

fn add(a: &Dim, b: &Dim) -> Dim {
    match (a.is(0), b.is(0)) {
        (true, _) => b.clone(),
        (_, true) => a.clone(),
        _ => a.terms().iter().chain(b.terms()).cloned().collect(),
    }
}

fn subtract(a: &Dim, b: &Dim) -> Dim {
    add(a, &-b)
}

fn multiply(a: &Dim, b: &Dim) -> Dim {
    let times = |x: &Term, y: &Term| {
        let mut factors = [&x.factors[..], &y.factors[..]].concat();
        factors.sort_unstable();
        Term { factors, coefficient: x.coefficient.saturating_mul(y.coefficient) }
    };
    match (a.is(1), b.is(1)) {
        (true, _) => b.clone(),
        (_, true) => a.clone(),
        _ => a.terms().iter().flat_map(|x| b.terms().iter().map(move |y| times(x, y))).collect(),
    }
}

macro_rules! operator {
    ($trait:ident, $method:ident, $function:ident) => {
        impl<T: Into<Dim>> $trait<T> for &Dim {
            type Output = Dim;
            fn $method(self, other: T) -> Dim {
                $function(self, &other.into())
            }
        }
        impl<T: Into<Dim>> $trait<T> for Dim {
            type Output = Dim;
            fn $method(self, other: T) -> Dim {
                $function(&self, &other.into())
            }
        }
    };
}
operator!(Add, add, add);
operator!(Sub, sub, subtract);
operator!(Mul, mul, multiply);

impl Neg for &Dim {
    type Output = Dim;
    fn neg(self) -> Dim {
        self * -1
    }
}

impl Neg for Dim {
    type Output = Dim;
    fn neg(self) -> Dim {
        -&self
    }
}
