//! Bounds: numeric ones by interval arithmetic, and comparisons proved through symbolic ones.

use super::functions::floor_div;
use super::{Atom, Dim, Function, Term};

type Interval = (i64, i64);

fn hull(values: [i64; 4]) -> Interval {
    values.into_iter().fold((i64::MAX, i64::MIN), |(low, high), value| (low.min(value), high.max(value)))
}

pub(super) fn of_terms(terms: &[Term]) -> Interval {
    let clamp = |value: i128| value.clamp(i64::MIN.into(), i64::MAX.into()) as i64;
    let (mut low, mut high) = (0i128, 0i128);
    for term in terms {
        let (a, b) = term.factors.iter().map(of_atom).fold((term.coefficient, term.coefficient), |(a, b), (c, d)| {
            hull([a.saturating_mul(c), a.saturating_mul(d), b.saturating_mul(c), b.saturating_mul(d)])
        });
        (low, high) = (low + i128::from(a), high + i128::from(b));
    }
    (clamp(low), clamp(high))
}

fn of_atom(atom: &Atom) -> Interval {
    let (function, arguments) = match atom {
        Atom::Symbol(symbol) => return (symbol.range.min, symbol.range.max),
        Atom::Axis(_, extent) => return (0, extent.max_value().max(1) - 1),
        Atom::Apply(function, arguments) => (function, arguments),
    };
    let of = |i: usize| arguments.get(i).map_or((0, 0), |dim| dim.0.bounds);
    let ((a, b), (c, d)) = (of(0), of(1));
    match function {
        Function::Div if c >= 0 => {
            let (least, most) = (c.max(1), d.max(1));
            let (low, high) = hull([floor_div(a, least), floor_div(a, most), floor_div(b, least), floor_div(b, most)]);
            if c == 0 { (low.min(0), high.max(0)) } else { (low, high) }
        }
        Function::Div => {
            let most = a.saturating_abs().max(b.saturating_abs());
            (-most, most)
        }
        Function::Rem if c >= 0 && a >= 0 => (0, b.min(d.max(1) - 1)),
        Function::Rem => (c.saturating_add(1).min(0), d.saturating_sub(1).max(0)),
        Function::Min => (a.min(c), b.min(d)),
        Function::Max => (a.max(c), b.max(d)),
        Function::Positive | Function::Zero => (0, 1),
        Function::Select => (c.min(of(2).0), d.max(of(2).1)),
    }
}

/// How many atoms one proof may eliminate, over all its attempts.
const EFFORT: u32 = 48;

impl Dim {
    /// Whether `self <= other` can be proved, wherever the axes in them exist.
    pub fn at_most(&self, other: &Dim) -> bool {
        if self.max_value() <= other.min_value() {
            return true;
        }
        let extreme = |dim: &Dim| dim.min_value() < -(1 << 62) || dim.max_value() > 1 << 62;
        if self.min_value() > other.max_value() || extreme(self) || extreme(other) {
            return self == other;
        }
        (other - self).never_negative(&mut { EFFORT })
    }

    /// Whether `0 <= self < extent` can be proved.
    pub fn is_index_of(&self, extent: &Dim) -> bool {
        Dim::from(0).at_most(self) && (self + 1).at_most(extent)
    }

    /// Eliminates one atom at a time, replacing it by the bound that makes the whole smallest.
    fn never_negative(&self, effort: &mut u32) -> bool {
        if self.min_value() >= 0 || self.max_value() < 0 {
            return self.min_value() >= 0;
        }
        // Axes go first: their bounds bring in the symbols that cancel.
        let mut atoms: Vec<&Atom> = self.terms().iter().flat_map(|term| &term.factors).collect();
        atoms.retain(|atom| if self.has_axes() { atom.axis_mask() != 0 } else { matches!(atom, Atom::Apply(..)) });
        atoms.into_iter().any(|atom| {
            let Some((slope, rest)) = self.linear_in(atom) else { return false };
            let rising = slope.min_value() >= 0;
            if !rising && slope.max_value() > 0 {
                return false;
            }
            let mut holds = |dim: Dim| effort.checked_sub(1).is_some_and(|left| dim.never_negative(set(effort, left)));
            let at = |bound: &Dim| &slope * bound + &rest;
            match atom {
                Atom::Axis(_, extent) => holds(at(&if rising { 0.into() } else { extent - 1 })),
                Atom::Apply(Function::Rem, of) if of[1].min_value() >= 0 => {
                    holds(at(&if rising { 0.into() } else { &of[1] - 1 }))
                }
                Atom::Apply(Function::Div, of) if of[1].min_value() >= 0 && atom.axis_mask() != 0 => {
                    of[0].extreme_over_axes(!rising).is_some_and(|bound| holds(at(&bound.floor_div(&of[1]))))
                }
                // b * (a / b) lies in a - b + 1 ..= a.
                Atom::Apply(Function::Div, of) if of[1].as_const().is_some_and(|by| by > 0) => {
                    let scaled = if rising { &of[0] - &of[1] + 1 } else { of[0].clone() };
                    holds(&slope * scaled + (&rest + 1) * &of[1] - 1)
                }
                Atom::Apply(function @ (Function::Min | Function::Max), of) => {
                    if rising == (*function == Function::Min) {
                        of.iter().all(|bound| holds(at(bound)))
                    } else {
                        of.iter().any(|bound| holds(at(bound)))
                    }
                }
                Atom::Apply(Function::Select, of) => of[1..].iter().all(|bound| holds(at(bound))),
                _ => {
                    let (low, high) = of_atom(atom);
                    holds(at(&if rising { low } else { high }.into()))
                }
            }
        })
    }

    /// `(slope, rest)` such that `self = slope * atom + rest`, unless the atom occurs squared.
    pub(super) fn linear_in(&self, atom: &Atom) -> Option<(Dim, Dim)> {
        let (mut slope, rest): (Vec<Term>, Vec<Term>) =
            self.terms().iter().cloned().partition(|term| term.factors.contains(atom));
        for term in &mut slope {
            let degree = term.factors.len();
            term.factors.retain(|factor| factor != atom);
            if term.factors.len() + 1 != degree {
                return None;
            }
        }
        Some((slope.into_iter().collect(), rest.into_iter().collect()))
    }

    /// A bound over all values of the axes, itself free of them.
    pub fn extreme_over_axes(&self, upper: bool) -> Option<Dim> {
        let Some(atom) = self.terms().iter().flat_map(|term| &term.factors).find(|atom| atom.axis_mask() != 0) else {
            return Some(self.clone());
        };
        let (slope, rest) = self.linear_in(atom)?;
        if slope.min_value() < 0 && slope.max_value() > 0 {
            return None;
        }
        let upper_atom = upper == (slope.min_value() >= 0);
        let below = |extent: &Dim| if upper_atom { extent - 1 } else { 0.into() };
        let bound = match atom {
            Atom::Axis(_, extent) => below(extent),
            Atom::Apply(Function::Rem, of) if of[1].min_value() >= 0 && !of[1].has_axes() => below(&of[1]),
            Atom::Apply(Function::Div, of) if of[1].min_value() >= 0 && !of[1].has_axes() => {
                of[0].extreme_over_axes(upper_atom)?.floor_div(&of[1])
            }
            _ => if upper_atom { of_atom(atom).1 } else { of_atom(atom).0 }.into(),
        };
        (slope * bound + rest).extreme_over_axes(upper)
    }
}

fn set(effort: &mut u32, left: u32) -> &mut u32 {
    *effort = left;
    effort
}
