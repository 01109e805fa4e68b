//! Sizes and indices as C++ text. What has no axis is a literal or a member of `Io`.

use unstall_ir::{Atom, Dim, Function, Term};

use super::{Emitter, index_type};
use crate::launch::Arg;

pub(super) fn literal(value: i64) -> String {
    match value {
        0..=0x7fff_ffff => value.to_string(),
        -0x7fff_ffff..0 => format!("({value})"),
        _ => format!("i64({:#x}ull)", value as u64),
    }
}

/// Whether adding the parts, in any order, may pass the range of an `i32`.
pub(super) fn needs_64_bits(parts: impl IntoIterator<Item = Dim>) -> bool {
    let reaches = parts.into_iter().map(|part| part.max_value().max(part.min_value().saturating_abs()));
    reaches.fold(0, i64::saturating_add) > i32::MAX.into()
}

/// Where the parts of a size get their text: among the members of `Io`, or in a function's body.
pub(super) trait Scope<'a> {
    fn emitter(&mut self) -> &mut Emitter<'a>;
    fn dim(&mut self, dim: &Dim) -> String;
    fn atom(&mut self, atom: &Atom) -> String;

    /// A sum of products of the atoms that are `inner`, each times one size made of all the others.
    fn polynomial(&mut self, dim: &Dim, inner: fn(&Atom) -> bool) -> String {
        let mut groups: Vec<(Vec<Atom>, Vec<Term>)> = Vec::new();
        for term in dim.terms() {
            let (own, factors): (Vec<Atom>, Vec<Atom>) = term.factors.iter().cloned().partition(inner);
            let outer = Term { factors, coefficient: term.coefficient };
            match groups.iter_mut().find(|group| group.0 == own) {
                Some(group) => group.1.push(outer),
                None => groups.push((own, vec![outer])),
            }
        }
        let terms = dim.terms().iter().map(|term| Dim::from_iter([term.clone()]));
        let widen = if needs_64_bits(terms) { "i64" } else { "" };
        let products: Vec<String> = (groups.into_iter())
            .map(|(own, outer)| {
                let outer = Dim::from_iter(outer);
                let mut factors: Vec<String> = own.iter().map(|atom| self.atom(atom)).collect();
                if factors.is_empty() || !outer.is(1) {
                    factors.push(self.emitter().size_text(&outer));
                }
                if !widen.is_empty() {
                    factors[0] = format!("{widen}({})", factors[0]);
                }
                factors.join(" * ")
            })
            .collect();
        products.join(" + ")
    }

    fn call(&mut self, function: Function, of: &[Dim]) -> String {
        let ctype = if of.iter().all(|dim| index_type(dim) == "i32") { "i32" } else { "i64" };
        let a = self.dim(&of[0]);
        let divides = matches!(function, Function::Div | Function::Rem);
        if divides && of[0].min_value() >= 0 && of[1].min_value() >= 0 && !of[1].has_axes() {
            let divider = self.emitter().divider_text(&of[1], ctype);
            return format!("{divider}.{}({a})", if function == Function::Div { "div" } else { "mod" });
        }
        let b = of.get(1).map(|dim| self.dim(dim)).unwrap_or_default();
        match function {
            Function::Div => format!("floor_div<{ctype}>({a}, {b})"),
            Function::Rem => format!("({a} - {b} * floor_div<{ctype}>({a}, {b}))"),
            Function::Min => format!("lesser<{ctype}>({a}, {b})"),
            Function::Max => format!("greater<{ctype}>({a}, {b})"),
            Function::Positive => format!("i32({a} > 0)"),
            Function::Zero => format!("i32({a} == 0)"),
            Function::Select => format!("({a} != 0 ? {b} : {})", self.dim(&of[2])),
        }
    }
}

impl<'a> Scope<'a> for Emitter<'a> {
    fn emitter(&mut self) -> &mut Emitter<'a> {
        self
    }

    fn dim(&mut self, dim: &Dim) -> String {
        self.size_text(dim)
    }

    fn atom(&mut self, atom: &Atom) -> String {
        self.size_text(&atom.clone().into())
    }
}

impl Emitter<'_> {
    /// A size without axes, for use inside `Io`.
    pub(super) fn size_text(&mut self, dim: &Dim) -> String {
        debug_assert!(!dim.has_axes());
        if let Some(known) = dim.as_const().map(literal).or_else(|| self.sizes.get(dim).cloned()) {
            return known;
        }
        let value = match dim.as_atom() {
            _ if !dim.on_device() => format!("table[{}]", self.pass("u32", Arg::Size(dim.clone()))),
            Some(Atom::Symbol(symbol)) => {
                let (name, slot) = (self.fresh("slot"), self.pass("u32", Arg::Symbol(symbol.id)));
                self.member("u32", &name, &slot, false);
                format!("table[{name}]")
            }
            Some(Atom::Apply(function, of)) => self.call(*function, of),
            _ => self.polynomial(dim, Atom::on_device),
        };
        let name = self.fresh("size");
        self.member(index_type(dim), &name, &value, dim.on_device());
        self.sizes.insert(dim.clone(), name.clone());
        name
    }

    /// A divider by `by`, for numbers of type `ctype`.
    pub(super) fn divider_text(&mut self, by: &Dim, ctype: &'static str) -> String {
        if let Some(by) = by.as_const() {
            return format!("StaticDivider<{ctype}, {}>()", by.max(1));
        }
        if let Some(known) = self.dividers.get(&(by.clone(), ctype)) {
            return known.clone();
        }
        let (name, size) = (self.fresh("divider"), self.size_text(by));
        if ctype == "i32" && !by.on_device() {
            let slot = self.pass("u32", Arg::Divisor(by.clone()));
            self.member("FastDivider", &name, &format!("{{{size}, u64(table[{slot}])}}"), false);
        } else {
            self.member(&format!("PlainDivider<{ctype}>"), &name, &format!("{{{size}}}"), by.on_device());
        }
        self.dividers.insert((by.clone(), ctype), name.clone());
        name
    }
}
