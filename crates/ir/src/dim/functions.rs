//! The operations that a polynomial cannot hold, each simplified as it is built.

use std::cell::RefCell;

use foldhash::HashMap;

use super::{Atom, Dim, Term};

/// The most divisions that a thread remembers. Every layer, candidate and size class asks for the same few, and
/// proving them took a quarter of the time to plan a UNet.
const REMEMBERED: usize = 2048;

/// The quotient, the rest, and whether that is known to lie in `0..divisor`.
type Division = (Dim, Dim, bool);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Function {
    /// Rounds towards minus infinity. Dividing by zero gives an unspecified value, and never a fault.
    Div,
    /// `a - b * (a / b)`.
    Rem,
    Min,
    Max,
    /// 1 if the argument is above zero, else 0.
    Positive,
    /// 1 if the argument is zero, else 0.
    Zero,
    /// The second argument if the first is not zero, else the third.
    Select,
}

pub(super) fn floor_div(a: i64, b: i64) -> i64 {
    if b == 0 {
        return 0;
    }
    let (quotient, remainder) = (a.wrapping_div(b), a.wrapping_rem(b));
    quotient - i64::from(remainder != 0 && (remainder < 0) != (b < 0))
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl Function {
    /// The value, given the arguments by position.
    #[inline]
    pub fn eval(self, argument: impl Fn(usize) -> i64) -> i64 {
        let a = argument(0);
        match self {
            Self::Div => floor_div(a, argument(1)),
            Self::Rem => {
                let b = argument(1);
                a.wrapping_sub(b.wrapping_mul(floor_div(a, b)))
            }
            Self::Min => a.min(argument(1)),
            Self::Max => a.max(argument(1)),
            Self::Positive => (a > 0).into(),
            Self::Zero => (a == 0).into(),
            Self::Select => argument(if a != 0 { 1 } else { 2 }),
        }
    }

    pub fn apply(self, arguments: &[Dim]) -> Dim {
        let a = &arguments[0];
        match self {
            Self::Div => a.floor_div(&arguments[1]),
            Self::Rem => a.modulo(&arguments[1]),
            Self::Min => a.minimum(&arguments[1]),
            Self::Max => a.maximum(&arguments[1]),
            Self::Positive => a.positive(),
            Self::Zero => a.equals(0),
            Self::Select => Dim::select(a, &arguments[1], &arguments[2]),
        }
    }

    /// The atom itself, or a constant if its bounds meet.
    fn atom(self, arguments: Vec<Dim>) -> Dim {
        let dim = Dim::from(Atom::Apply(self, arguments));
        if dim.min_value() == dim.max_value() { dim.min_value().into() } else { dim }
    }
}

impl Term {
    /// The exact quotient, if there is one.
    fn over(&self, divisor: &Term) -> Option<Term> {
        let mut factors = self.factors.clone();
        for factor in &divisor.factors {
            factors.remove(factors.iter().position(|own| own == factor)?);
        }
        let exact = self.coefficient.checked_rem(divisor.coefficient)? == 0;
        exact.then(|| Term { factors, coefficient: self.coefficient / divisor.coefficient })
    }
}

impl Dim {
    pub(super) fn as_apply(&self, wanted: Function) -> Option<&[Dim]> {
        match self.as_atom()? {
            Atom::Apply(function, arguments) if *function == wanted => Some(arguments),
            _ => None,
        }
    }

    /// Long division: `(quotient, rest)` such that `self = quotient * divisor + rest`.
    fn split(&self, divisor: &Dim) -> (Dim, Dim) {
        let (mut quotient, mut rest) = (Dim::from(0), self.clone());
        let Some(leading) = divisor.terms().iter().max_by_key(|term| (term.factors.len(), &term.factors)) else {
            return (quotient, rest);
        };
        // Each round lowers the degree, so a few are enough for any real shape.
        for _ in 0..8 {
            let part: Dim = rest.terms().iter().filter_map(|term| term.over(leading)).collect();
            if part.is(0) {
                break;
            }
            rest = rest - &part * divisor;
            quotient = quotient + part;
        }
        (quotient, rest)
    }

    fn divide(&self, divisor: &Dim) -> Division {
        thread_local!(static KNOWN: RefCell<HashMap<(Dim, Dim), Division>> = RefCell::default());
        let key = (self.clone(), divisor.clone());
        KNOWN.with_borrow(|known| known.get(&key).cloned()).unwrap_or_else(|| {
            let division = self.divide_anew(divisor);
            KNOWN.with_borrow_mut(|known| {
                if known.len() == REMEMBERED {
                    known.clear();
                }
                known.insert(key, division.clone());
            });
            division
        })
    }

    /// `split`, with the rest moved into `0..divisor` where that can be proved.
    fn divide_anew(&self, divisor: &Dim) -> Division {
        let (mut quotient, mut rest) = self.split(divisor);
        if let Some(by) = divisor.as_const().filter(|&by| by > 0) {
            let whole = floor_div(rest.min_value(), by);
            let decided = whole == floor_div(rest.max_value(), by);
            // Otherwise the constant goes into `0..divisor`, which makes the form canonical.
            let whole = if decided { whole } else { floor_div(rest.constant_term(), by) };
            (quotient, rest) = (quotient + whole, rest - divisor * whole);
            return (quotient, rest, decided);
        }
        if divisor.min_value() >= 0 {
            // A divisor of zero may give anything, so it counts as at least one.
            if rest.is(0) {
                return (quotient, rest, true);
            }
            if rest.is(-1) {
                return (quotient - 1, divisor - 1, true);
            }
            if rest.is_index_of(divisor) {
                return (quotient, rest, true);
            }
        }
        (quotient, rest, false)
    }

    /// Factors of a one-term divisor that may divide part of a dividend, largest first.
    fn partial_divisors(&self, dividend: &Dim) -> Vec<Dim> {
        let [whole] = self.terms() else { return vec![] };
        let mut parts: Vec<Term> = (dividend.terms().iter())
            .map(|term| {
                let mut left = term.factors.clone();
                let mut take = |factor: &Atom| left.iter().position(|own| own == factor).map(|at| left.remove(at));
                let factors = whole.factors.iter().filter_map(&mut take).collect();
                Term { factors, coefficient: gcd(term.coefficient.unsigned_abs(), whole.coefficient as u64) as i64 }
            })
            .filter(|part| part != whole && (part.coefficient > 1 || !part.factors.is_empty()))
            .collect();
        parts.sort_by_key(|part| std::cmp::Reverse((part.factors.len(), part.coefficient)));
        parts.into_iter().map(|part| Dim::from_iter([part])).filter(|part| part.min_value() >= 0).collect()
    }

    /// Finds a proper factor `f` of the divisor with `self = high * f + low` and `low` in `0..f`.
    /// Gives `(high, low, f, divisor / f)`.
    fn mixed_radix(&self, divisor: &Dim) -> Option<(Dim, Dim, Dim, Dim)> {
        if divisor.min_value() < 0 || divisor.terms().iter().any(|term| term.coefficient < 0) {
            return None;
        }
        divisor.partial_divisors(self).into_iter().find_map(|factor| {
            let (high, low, decided) = self.divide(&factor);
            decided.then(|| (high, low, factor.clone(), divisor.split(&factor).0))
        })
    }

    pub fn floor_div(&self, divisor: impl Into<Dim>) -> Dim {
        let divisor = divisor.into();
        match (self.as_const(), divisor.as_const()) {
            (Some(a), Some(b)) => return floor_div(a, b).into(),
            (_, Some(0)) => return 0.into(),
            (_, Some(1)) => return self.clone(),
            (_, Some(b)) if b < 0 => return (-self).floor_div(-divisor),
            // An index is never divided by zero, so this divisor is 1.
            _ if self.has_axes() && (divisor.min_value(), divisor.max_value()) == (0, 1) => return self.clone(),
            _ => {}
        }
        let (quotient, rest, decided) = self.divide(&divisor);
        if decided {
            return quotient;
        }
        if let Some((high, _, _, left)) = rest.mixed_radix(&divisor) {
            return quotient + high.floor_div(left);
        }
        // (a / b + c) / d = (a + b * c) / (b * d), which keeps a stack of strided layers flat.
        let (constant, variable): (Vec<Term>, Vec<Term>) =
            rest.terms().iter().cloned().partition(|term| term.factors.is_empty());
        if let Some([a, b]) = Dim::from_iter(variable).as_apply(Function::Div)
            && b.min_value() >= 0
            && divisor.min_value() >= 0
            && b.max_value().checked_mul(divisor.max_value()).is_some()
        {
            return quotient + (a + b * Dim::from_iter(constant)).floor_div(b * divisor);
        }
        quotient + Function::Div.atom(vec![rest, divisor])
    }

    pub fn ceil_div(&self, divisor: impl Into<Dim>) -> Dim {
        let divisor = divisor.into();
        if divisor.min_value() > 0 { (self + &divisor - 1).floor_div(divisor) } else { -(-self).floor_div(divisor) }
    }

    /// The remainder of `floor_div`, which has the divisor's sign.
    pub fn modulo(&self, divisor: impl Into<Dim>) -> Dim {
        let divisor = divisor.into();
        match (self.as_const(), divisor.as_const()) {
            (Some(a), Some(b)) => return Function::Rem.eval(|i| [a, b][i]).into(),
            (_, Some(1)) => return 0.into(),
            _ if self.has_axes() && (divisor.min_value(), divisor.max_value()) == (0, 1) => return 0.into(),
            _ => {}
        }
        let (_, rest, decided) = self.divide(&divisor);
        if decided {
            return rest;
        }
        if let Some((high, low, factor, left)) = rest.mixed_radix(&divisor) {
            return high.modulo(left) * factor + low;
        }
        if let Some([a, b]) = rest.as_apply(Function::Rem)
            && b.split(&divisor).1.is(0)
        {
            return a.modulo(divisor);
        }
        Function::Rem.atom(vec![rest, divisor])
    }

    pub fn minimum(&self, other: impl Into<Dim>) -> Dim {
        self.extreme(other.into(), Function::Min)
    }

    pub fn maximum(&self, other: impl Into<Dim>) -> Dim {
        self.extreme(other.into(), Function::Max)
    }

    fn extreme(&self, other: Dim, function: Function) -> Dim {
        let mut pair = vec![self.clone(), other];
        pair.sort();
        for low in 0..2 {
            if pair[low].at_most(&pair[1 - low]) {
                return pair.swap_remove(if function == Function::Min { low } else { 1 - low });
            }
        }
        function.atom(pair)
    }

    fn positive(&self) -> Dim {
        if Dim::from(1).at_most(self) {
            1.into()
        } else if self.at_most(&0.into()) {
            0.into()
        } else if self.min_value() == 0 && self.max_value() == 1 {
            self.clone()
        } else {
            Function::Positive.atom(vec![self.clone()])
        }
    }

    /// 1 if `self < other`, else 0.
    pub fn below(&self, other: impl Into<Dim>) -> Dim {
        let other = other.into();
        // Decided by the bounds first, because the difference of extreme constants would overflow.
        if self.max_value() < other.min_value() || self.min_value() >= other.max_value() {
            return i64::from(self.max_value() < other.min_value()).into();
        }
        (other - self).positive()
    }

    /// 1 if the two are equal, else 0.
    pub fn equals(&self, other: impl Into<Dim>) -> Dim {
        let other = other.into();
        if self.max_value() < other.min_value() || other.max_value() < self.min_value() {
            return 0.into();
        }
        let difference = self - other;
        let negate = difference.terms().last().is_some_and(|term| term.coefficient < 0);
        let difference = if negate { -difference } else { difference };
        if let Some([above]) = difference.as_apply(Function::Positive) {
            return above.below(1);
        }
        match (difference.min_value(), difference.max_value()) {
            (0, 0) => 1.into(),
            (0, 1) => Dim::from(1) - difference,
            (-1, 0) => difference + 1,
            _ if Dim::from(1).at_most(&difference) || difference.at_most(&(-1).into()) => 0.into(),
            _ => Function::Zero.atom(vec![difference]),
        }
    }

    /// `then` where `condition` is not zero, else `otherwise`.
    pub fn select(condition: &Dim, then: &Dim, otherwise: &Dim) -> Dim {
        if then == otherwise || condition.min_value() > 0 || condition.max_value() < 0 {
            return then.clone();
        }
        if condition.min_value() == 0 && condition.max_value() == 0 {
            return otherwise.clone();
        }
        // select(a == b, a, b) is b either way.
        if *condition == then.equals(otherwise) {
            return otherwise.clone();
        }
        Function::Select.atom(vec![condition.clone(), then.clone(), otherwise.clone()])
    }
}
