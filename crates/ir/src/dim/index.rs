//! Sizes with axes in them: index maps and offsets.

use super::{Atom, Dim, Function};

impl Dim {
    /// Loop variable number `axis`, in `0..extent`. Along an extent that is always 1 it is the constant 0.
    pub fn axis(axis: usize, extent: &Dim) -> Dim {
        if extent.is(1) { 0.into() } else { Atom::Axis(axis, extent.clone()).into() }
    }

    pub fn axes(shape: &[Dim]) -> Vec<Dim> {
        shape.iter().enumerate().map(|(axis, extent)| Dim::axis(axis, extent)).collect()
    }

    /// The strides of a dense row-major tensor.
    pub fn strides(shape: &[Dim]) -> Vec<Dim> {
        (1..=shape.len()).map(|from| Dim::product(&shape[from..])).collect()
    }

    /// The row-major position of an index.
    pub fn flatten(index: &[Dim], shape: &[Dim]) -> Dim {
        index.iter().zip(shape).fold(Dim::from(0), |offset, (at, extent)| offset * extent + at).recombined()
    }

    /// The row-major position of the shape's own axes.
    pub fn dense_offset(shape: &[Dim]) -> Dim {
        let (mut stride, mut terms) = (Dim::from(1), Vec::new());
        for (axis, extent) in shape.iter().enumerate().rev().filter(|(_, extent)| !extent.is(1)) {
            terms.extend(stride.terms().iter().cloned().map(|mut term| {
                term.factors.push(Atom::Axis(axis, extent.clone()));
                term.factors.sort_unstable();
                term
            }));
            if axis > 0 {
                stride = stride * extent;
            }
        }
        Dim::from_terms(terms)
    }

    /// The index of a row-major position that is in range.
    pub fn unflatten(position: &Dim, shape: &[Dim]) -> Vec<Dim> {
        let outermost = shape.iter().position(|extent| !extent.is(1)).unwrap_or(0);
        let mut index = vec![Dim::from(0); shape.len()];
        let mut rest = position.clone();
        for (axis, extent) in shape.iter().enumerate().skip(outermost).rev() {
            if axis == outermost {
                index[axis] = if extent.is(1) { 0.into() } else { rest.clone() };
            } else {
                index[axis] = rest.modulo(extent);
                rest = rest.floor_div(extent);
            }
        }
        index
    }

    /// Replaces axis `i` by `index[i]`.
    pub fn substitute(&self, index: &[Dim]) -> Dim {
        if !self.has_axes() {
            return self.clone();
        }
        self.replace(&mut |atom| match atom {
            Atom::Axis(axis, _) => Some(index[*axis].clone()),
            _ => (atom.axis_mask() == 0).then(|| atom.clone().into()),
        })
        .recombined()
    }

    /// Cancels `b * (a / b) + a % b` to `a`, which undoes an `unflatten` followed by a `flatten`.
    pub fn recombined(&self) -> Dim {
        let is_call = |atom: &&Atom| matches!(atom, Atom::Apply(..)) && atom.axis_mask() != 0;
        let calls = |dim: &Dim| {
            let mut calls: Vec<Atom> = dim.terms().iter().flat_map(|t| &t.factors).filter(is_call).cloned().collect();
            calls.sort();
            calls.dedup();
            calls
        };
        let before = calls(self);
        for atom in &before {
            if let Atom::Apply(Function::Rem, of) = atom
                && before.len() > 1
                && let Some((slope, rest)) = self.linear_in(atom)
            {
                let expanded = slope * (&of[0] - &of[1] * of[0].floor_div(&of[1])) + rest;
                if calls(&expanded).len() < before.len() {
                    return expanded.recombined();
                }
            }
        }
        self.clone()
    }

    /// `(slope, rest)` such that `self = slope * axis + rest`, where neither contains the axis.
    pub fn along(&self, axis: usize) -> Option<(Dim, Dim)> {
        let mut atoms = self.terms().iter().flat_map(|term| &term.factors);
        let (slope, rest) = match atoms.find(|atom| matches!(atom, Atom::Axis(own, _) if *own == axis)) {
            Some(atom) => self.linear_in(atom)?,
            None => (0.into(), self.clone()),
        };
        ((slope.axis_mask() | rest.axis_mask()) & 1 << axis == 0).then_some((slope, rest))
    }

    /// `(offset, strides)`, all free of axes, if `self` is linear in the first `rank` axes and has no other.
    pub fn affine(&self, rank: usize) -> Option<(Dim, Vec<Dim>)> {
        let mut offset = self.clone();
        let mut strides = Vec::with_capacity(rank);
        for axis in 0..rank {
            let (stride, rest) = offset.along(axis).filter(|(stride, _)| !stride.has_axes())?;
            strides.push(stride);
            offset = rest;
        }
        (!offset.has_axes()).then_some((offset, strides))
    }

    /// Whether every value is a multiple of `factor`, judging by the coefficients.
    pub fn is_multiple_of(&self, factor: i64) -> bool {
        self.terms().iter().all(|term| term.coefficient % factor == 0)
    }
}
