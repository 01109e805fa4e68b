//! Compiles expressions to a formula's instructions.
//!
//! Every instruction may run at any point, so equal parts are shared freely. Index checks are the exception: they
//! come first, each with the condition under which its index is needed.

use std::collections::HashMap;

use unstall_ir::{
    Atom, Binary, DType, Dim, Expr, Function as SizeFunction, Graph, Kind, Operand, Store, Term, Unary, ValueId,
};

use super::access::Access;
use super::lanes::Function;
use super::order::Indices;
use super::patterns::{addend_of_sums, byte_quantiser, gelu_of, scaled_sums};
use super::{CHUNK, Formula, Instruction, Uniform, lane_size};

/// How a formula walks its shape.
#[derive(Clone, Copy)]
pub enum Walk<'a> {
    /// Row-major, for `Runner::flat`.
    Flat,
    /// The same over the axes in this order.
    Ordered(&'a [usize]),
    /// For `Runner::tile`: the columns are the last axis.
    Tiled,
    /// The same over the axes in this order.
    TiledOrdered(&'a [usize]),
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    Expr(Expr),
    Dim(Dim),
}

struct Compiler<'a> {
    graph: &'a Graph,
    formula: Formula,
    /// For each axis of the shape, the formula's axis that stands for it. The others were merged into one of these.
    axes: Vec<Option<usize>>,
    /// How many parts and roots use each part.
    uses: HashMap<Expr, usize>,
    known: HashMap<Key, usize>,
    /// The keys of `known` that instructions compute, in order, so that those of a skippable run can be forgotten.
    computed: Vec<Key>,
}

impl Formula {
    /// Writes an operand to the caller's data.
    pub fn operand(graph: &Graph, operand: &Operand, walk: Walk) -> Self {
        Self::new(graph, &operand.shape, walk, Some(&operand.expr), &[])
    }

    /// Carries out a node's stores, whose results are the caller's data.
    pub fn stores(graph: &Graph, shape: &[Dim], stores: &[Store], walk: Walk) -> Self {
        Self::new(graph, shape, walk, None, stores)
    }

    fn new(graph: &Graph, shape: &[Dim], walk: Walk, operand: Option<&Expr>, stores: &[Store]) -> Self {
        let (extents, axes) = merge_axes(shape, walk, &Indices::new(operand, stores));
        let formula = Self { extents, uniforms: vec![], code: vec![], registers: 0, buffer_bytes: 0 };
        let mut compiler =
            Compiler { graph, formula, axes, uses: HashMap::new(), known: HashMap::new(), computed: vec![] };
        let roots: Vec<&Expr> = operand.into_iter().chain(stores.iter().map(|store| &store.expr)).collect();
        let checks = checks(&roots);
        roots
            .into_iter()
            .chain(checks.iter().flat_map(|(part, needed)| [part, needed]))
            .for_each(|root| compiler.count(root));
        for (part, needed) in &checks {
            if let Kind::Index { index, extent, place } = part.kind() {
                let (index, extent, needed) = (compiler.expr(index), compiler.dim(extent), compiler.expr(needed));
                compiler.push(Instruction::Check { index, extent, needed, place: place.clone() }, 0);
            }
        }
        stores.iter().for_each(|store| compiler.store(store));
        if let Some(expr) = operand {
            let from = compiler.expr(expr);
            compiler.push(Instruction::Give(from, lane_size(expr.dtype())), 0);
        }
        compiler.formula
    }
}

fn merge_axes(shape: &[Dim], walk: Walk, indices: &Indices) -> (Vec<Dim>, Vec<Option<usize>>) {
    let order: Vec<usize> = match walk {
        Walk::Flat | Walk::Tiled => (0..shape.len()).collect(),
        Walk::Ordered(order) | Walk::TiledOrdered(order) => order.to_vec(),
    };
    let columns = order.last().copied().filter(|_| matches!(walk, Walk::Tiled | Walk::TiledOrdered(_)));
    let (mut extents, mut axes, mut previous) = (Vec::<Dim>::new(), vec![None; shape.len()], None);
    for axis in order.into_iter().filter(|&axis| !shape[axis].is(1) || Some(axis) == columns) {
        let mut extent = shape[axis].clone();
        if let Some(outer) = previous.filter(|&outer| Some(axis) != columns && indices.merge(outer, axis, &extent)) {
            extent = Dim::product([&extent].into_iter().chain(&extents.pop()));
            axes[outer] = None;
        }
        (axes[axis], previous) = (Some(extents.len()), Some(axis));
        extents.push(extent);
    }
    if extents.is_empty() {
        extents.push(1.into());
    }
    (extents, axes)
}

/// Each index check, inner ones first, with the condition under which the roots need it.
fn checks(roots: &[&Expr]) -> Vec<(Expr, Expr)> {
    let (mut parts, mut needs) = (Vec::new(), HashMap::<&Expr, Option<Expr>>::new());
    for root in roots {
        root.visit(&mut |part| {
            let leads_to_check = matches!(part.kind(), Kind::Index { .. })
                || part.kind().children().iter().any(|child| needs.contains_key(child));
            if leads_to_check && needs.insert(part, None).is_none() {
                parts.push(part);
            }
        });
    }
    let always = Expr::flag(1.into());
    for root in roots {
        needs.entry(root).and_modify(|need| *need = Some(always.clone()));
    }
    for part in parts.iter().rev() {
        let Some(need) = needs[part].clone() else { continue };
        for (position, child) in part.kind().children().into_iter().enumerate() {
            let Some(known) = needs.get_mut(child) else { continue };
            let need = match (part.kind(), position) {
                (Kind::Select(condition, ..), 1) => need.binary(Binary::And, condition),
                (Kind::Select(condition, ..), 2) => need.binary(Binary::And, &condition.unary(Unary::Not)),
                _ => need.clone(),
            };
            *known = Some(
                known
                    .take()
                    .filter(|other| *other != need)
                    .map_or(need.clone(), |other| other.binary(Binary::Or, &need)),
            );
        }
    }
    parts.retain(|part| matches!(part.kind(), Kind::Index { .. }));
    parts.into_iter().filter_map(|part| Some((part.clone(), needs[part].clone()?))).collect()
}

impl Compiler<'_> {
    fn count(&mut self, expr: &Expr) {
        let uses = self.uses.entry(expr.clone()).or_default();
        *uses += 1;
        if *uses == 1 {
            expr.kind().children().into_iter().for_each(|child| self.count(child));
        }
    }

    /// Adds an instruction with a buffer for lanes of the given size.
    fn push(&mut self, instruction: Instruction, lane: usize) -> usize {
        let formula = &mut self.formula;
        formula.code.push((instruction, formula.registers, formula.buffer_bytes));
        // An odd cache line keeps the buffers from sharing cache sets.
        formula.buffer_bytes += if lane > 0 { CHUNK * lane + 64 } else { 0 };
        formula.registers += 1;
        formula.registers - 1
    }

    fn uniform(&mut self, key: Key, uniform: Uniform) -> usize {
        let register = self.formula.registers;
        self.formula.uniforms.push((register, uniform));
        self.formula.registers += 1;
        self.known.insert(key, register);
        register
    }

    fn remember(&mut self, key: Key, register: usize) -> usize {
        self.computed.push(key.clone());
        self.known.insert(key, register);
        register
    }

    fn apply(&mut self, function: Function, arguments: &[usize]) -> usize {
        let arguments = std::array::from_fn(|i| *arguments.get(i).unwrap_or(&arguments[0]));
        self.push(Instruction::Apply(function, arguments), function.lane_size())
    }

    fn on_sizes(&mut self, op: Binary, a: usize, b: usize) -> usize {
        self.apply(Function::Binary(op, DType::I64), &[a, b])
    }

    /// Leaves out the terms of the axes that were merged into others.
    fn merged(&self, dim: &Dim) -> Dim {
        let gone = |atom: &Atom| matches!(atom, Atom::Axis(axis, _) if self.axes[*axis].is_none());
        dim.terms().iter().filter(|term| !term.factors.iter().any(gone)).cloned().collect()
    }

    fn dim(&mut self, dim: &Dim) -> usize {
        let dim = self.merged(dim);
        let key = Key::Dim(dim.clone());
        if let Some(&register) = self.known.get(&key) {
            return register;
        }
        if !dim.has_axes() {
            return self.uniform(key, Uniform::Size(dim));
        }
        let register = match dim.as_atom() {
            Some(atom) => self.atom(atom),
            None => self.polynomial(&dim),
        };
        self.remember(key, register)
    }

    /// A sum of uniform multiples of what varies, with the terms of the outer axes first, which vary least.
    fn polynomial(&mut self, dim: &Dim) -> usize {
        let mut groups: Vec<(Vec<Atom>, Vec<Term>)> = vec![(vec![], vec![])];
        for Term { factors, coefficient } in dim.terms() {
            let (varying, factors): (Vec<_>, _) = factors.iter().cloned().partition(|atom| atom.axis_mask() != 0);
            let term = Term { factors, coefficient: *coefficient };
            match groups.iter_mut().find(|(own, _)| *own == varying) {
                Some((_, terms)) => terms.push(term),
                None => groups.push((varying, vec![term])),
            }
        }
        groups.sort_by_key(|(atoms, _)| {
            let mask = atoms.iter().fold(0, |mask, atom| mask | atom.axis_mask());
            self.axes.iter().enumerate().filter(|(axis, _)| mask >> axis & 1 == 1).map(|(_, own)| *own).max()
        });
        let mut sum = 0;
        for (atoms, terms) in groups {
            let factor = self.dim(&terms.into_iter().collect());
            let atoms: Vec<usize> = atoms.into_iter().map(|atom| self.dim(&atom.into())).collect();
            sum = match atoms.into_iter().reduce(|a, b| self.on_sizes(Binary::Mul, a, b)) {
                Some(product) => self.apply(Function::MulAdd, &[factor, product, sum]),
                None => factor,
            };
        }
        sum
    }

    fn atom(&mut self, atom: &Atom) -> usize {
        let (function, arguments) = match atom {
            Atom::Apply(function, arguments) => (function, arguments),
            Atom::Axis(axis, _) => return self.push(Instruction::Axis(self.axes[*axis].unwrap_or(0)), 8),
            Atom::Symbol(_) => return self.dim(&atom.clone().into()),
        };
        let of: Vec<usize> = arguments.iter().chain([&0.into()]).map(|dim| self.dim(dim)).collect();
        match function {
            SizeFunction::Div => self.apply(Function::FloorDiv, &of[..2]),
            SizeFunction::Rem => self.apply(Function::FloorRem, &of[..2]),
            SizeFunction::Min => self.on_sizes(Binary::Min, of[0], of[1]),
            SizeFunction::Max => self.on_sizes(Binary::Max, of[0], of[1]),
            SizeFunction::Positive => self.on_sizes(Binary::Less, of[1], of[0]),
            SizeFunction::Zero => self.on_sizes(Binary::Equal, of[0], of[1]),
            SizeFunction::Select => self.apply(Function::Select(DType::I64), &of[..3]),
        }
    }

    fn access(&mut self, value: ValueId, offset: &Dim, indirect: Option<&Expr>) -> Access {
        let offset = self.merged(offset);
        let columns = self.axes.iter().position(|&axis| axis == Some(self.formula.extents.len() - 1));
        let linear = columns.and_then(|axis| offset.along(axis)).filter(|(slope, _)| !slope.has_axes());
        let (slope, rest) = linear.unwrap_or_else(|| (0.into(), offset));
        let base = match indirect.map(|expr| self.expr(expr)) {
            Some(indirect) if rest.is(0) => indirect,
            Some(indirect) => {
                let rest = self.dim(&rest);
                self.on_sizes(Binary::Add, rest, indirect)
            }
            None => self.dim(&rest),
        };
        Access { value, dtype: self.graph[value].dtype, base, slope: self.dim(&slope) }
    }

    fn store(&mut self, Store { value, offset, expr }: &Store) {
        let is_uniform = |zero: &Expr| zero.axis_mask() == 0 && !zero.any(|part| *part.kind() == Kind::Result);
        let codes =
            byte_quantiser(expr).filter(|(dtype, [_, zero])| self.graph[*value].dtype == *dtype && is_uniform(zero));
        let instruction = match codes.filter(|_| self.uses[expr] == 1) {
            Some((_, parts)) => {
                let from = parts.map(|part| self.expr(&part));
                Instruction::StoreCodes(self.access(*value, offset, None), from)
            }
            None => {
                let from = self.expr(expr);
                Instruction::Store(self.access(*value, offset, None), from)
            }
        };
        self.push(instruction, 0);
    }

    fn expr(&mut self, expr: &Expr) -> usize {
        let (key, dtype) = (Key::Expr(expr.clone()), expr.dtype());
        if let Some(&register) = self.known.get(&key) {
            return register;
        }
        if let Some(register) = self.fused(expr) {
            return self.remember(key, register);
        }
        let mut call = |function, arguments: &[&Expr]| {
            let arguments: Vec<usize> = arguments.iter().map(|argument| self.expr(argument)).collect();
            self.apply(function, &arguments)
        };
        let register = match expr.kind() {
            Kind::Unary(op, x) => call(Function::Unary(*op, x.dtype()), &[x]),
            Kind::Binary(op, a, b) => call(Function::Binary(*op, a.dtype()), &[a, b]),
            Kind::Cast(x) => call(Function::Cast(x.dtype(), dtype), &[x]),
            Kind::Index { index, extent, .. } => call(Function::Wrap, &[index, &Expr::size(extent)]),
            Kind::Const(value) => return self.uniform(key, Uniform::Const(dtype, *value)),
            Kind::Size(dim) => return self.dim(dim),
            Kind::Result if dtype == DType::I32 => self.push(Instruction::GivenSums, 8),
            Kind::Result => self.push(Instruction::Given(lane_size(dtype)), 0),
            Kind::Load { value, offset, indirect } => {
                let access = self.access(*value, offset, indirect.as_ref());
                self.push(Instruction::Load(access), lane_size(dtype))
            }
            Kind::Select(condition, then, otherwise) => {
                let condition = self.expr(condition);
                [then, otherwise].into_iter().for_each(|side| self.hoist(side));
                let sides = [self.side(condition, true, then), self.side(condition, false, otherwise)];
                self.apply(Function::Select(dtype), &[condition, sides[0], sides[1]])
            }
            Kind::Element { .. } => unreachable!("a plan has loads only"),
        };
        self.remember(key, register)
    }

    /// Several operations that take one pass: a GELU, and the two conversions around a product of codes.
    fn fused(&mut self, expr: &Expr) -> Option<usize> {
        if let Some(x) = gelu_of(expr) {
            let x = self.expr(x);
            return Some(self.apply(Function::Unary(Unary::Gelu, DType::F32), &[x]));
        }
        if let Some((dtype, parts)) = byte_quantiser(expr) {
            let arguments = parts.map(|part| self.expr(&part));
            return Some(self.apply(Function::Quantise(dtype), &arguments));
        }
        if let Some((product, parts)) = scaled_sums(expr)
            && self.uses.get(product) == Some(&1)
        {
            let arguments = parts.map(|part| self.expr(part));
            return Some(self.apply(Function::Affine, &arguments));
        }
        let (Kind::Cast(sum), DType::F32) = (expr.kind(), expr.dtype()) else { return None };
        let addend = addend_of_sums(sum).filter(|_| sum.dtype() == DType::I32)?;
        let addend = self.expr(&addend);
        Some(self.push(Instruction::SumsAsFloats(addend), 4))
    }

    /// Computes the parts of one side of a selection that have other users, since the side itself may be skipped.
    fn hoist(&mut self, expr: &Expr) {
        if self.uses.get(expr).is_some_and(|&uses| uses > 1) {
            self.expr(expr);
        } else {
            expr.kind().children().into_iter().for_each(|child| self.hoist(child));
        }
    }

    /// One side of a selection, which is skipped in a chunk that never takes it.
    fn side(&mut self, condition: usize, wanted: bool, expr: &Expr) -> usize {
        let (skip, computed) = (self.formula.code.len(), self.computed.len());
        self.push(Instruction::Skip { condition, wanted, count: 0 }, 0);
        let register = self.expr(expr);
        match self.formula.code.len() - skip - 1 {
            0 => self.formula.code.truncate(skip),
            count => self.formula.code[skip].0 = Instruction::Skip { condition, wanted, count },
        }
        for key in self.computed.drain(computed..) {
            self.known.remove(&key);
        }
        register
    }
}
