//! Expressions as straight-line C++ over a pack of lanes. A `Select` masks its sides' loads and checks; it does not
//! branch, so all of a function's loads can be in flight at once.

use std::collections::{BTreeSet, HashMap, HashSet};

use unstall_ir::{Atom, Binary, DType, Dim, Expr, Kind, Store, Unary, ValueId};
use unstall_rewrite::Place;

use super::early::{early_loads, needed_by_both, touches_memory};
use super::operations::{self, Rounding};
use super::saturation::{Rounded, Saturation, looked_up};
use super::sizes::Scope;
use super::slices::offset_text;
use super::{Emitter, index_type, stored_type};
use crate::launch::Site;

/// C++ text. If it varies, it is that of lane `l`.
#[derive(Clone)]
struct Text {
    code: String,
    varies: bool,
}

/// The lanes that may touch memory.
#[derive(Clone)]
struct Mask {
    parent: Option<usize>,
    /// A `u32` with a bit for each lane.
    lanes: String,
    /// A `bool`: whether any lane is on.
    any: String,
    /// The nearest mask, perhaps this one, in which no condition differs between lanes.
    uniform: usize,
}

const ROOT: usize = 0;

pub(super) struct Body<'e, 'a> {
    emitter: &'e mut Emitter<'a>,
    width: usize,
    /// The number of indices, and so the lane's axis.
    rank: usize,
    code: String,
    names: usize,
    masks: Vec<Mask>,
    /// By the outer mask, a condition and its value.
    narrowed: HashMap<(usize, Expr, bool), usize>,
    dims: HashMap<Dim, String>,
    values: HashMap<(Expr, usize), Text>,
    deciding: &'e HashSet<Expr>,
    /// Those that the function's loads have touched.
    tables: Vec<ValueId>,
}

impl<'e, 'a> Body<'e, 'a> {
    fn new(emitter: &'e mut Emitter<'a>, shape: &[Dim], width: usize, deciding: &'e HashSet<Expr>) -> Self {
        let (mut code, mut lanes) = (String::new(), "ALL_LANES");
        if let Some(last) = shape.last().filter(|last| !last.is_multiple_of(width as i64)) {
            let left = format!("{} - at{}", emitter.size_text(last), shape.len() - 1);
            code = format!("        const u32 lanes = first_lanes<{width}>({left});\n");
            lanes = "lanes";
        }
        let masks = vec![Mask { parent: None, lanes: lanes.into(), any: "true".into(), uniform: ROOT }];
        let (narrowed, dims, values, tables) = Default::default();
        Self { emitter, width, rank: shape.len(), code, names: 0, masks, narrowed, dims, values, deciding, tables }
    }

    /// Writes a function of `exprs` and its three parts: see `Emitter::operand`.
    pub(super) fn function(
        emitter: &mut Emitter<'a>,
        name: &str,
        returns: &str,
        shape: &[Dim],
        width: usize,
        exprs: &[&Expr],
        write: impl FnOnce(&mut Body),
    ) {
        let named: Vec<String> = (0..shape.len()).map(|i| format!("at{i}")).collect();
        let (declared, named, comma) =
            (declared_indices(shape), named.join(", "), if shape.is_empty() { "" } else { ", " });

        let mut early = early_loads(exprs);
        let is_late = |value: &ValueId| Some(*value) == emitter.second_result || emitter.late.contains(value);
        early.retain(|early| !matches!(early.load.kind(), Kind::Load { value, .. } if is_late(value)));
        let (weights, loads): (Vec<_>, Vec<_>) = early.into_iter().partition(|early| {
            let Kind::Load { value, .. } = early.load.kind() else { return false };
            match emitter.step.plan.places[value.index()] {
                _ if emitter.guarded => false,
                Place::Weight => early.conditions.is_empty() || emitter.eager,
                Place::Input(_) => emitter.eager,
                _ => false,
            }
        });
        let deciding = operations::deciding_parts(exprs, emitter.fast && emitter.step.plan.narrowed);
        let (mut fetched, tables) = (Vec::new(), tables_of(emitter, exprs));
        let mut text = String::new();
        for (title, parts) in [("Weights", weights), ("Loads", loads)] {
            let (mut body, mut fields, part_name) =
                (Body::new(emitter, shape, width, &deciding), String::new(), title.to_lowercase());
            for (i, early) in parts.into_iter().enumerate() {
                let Kind::Load { value, offset, .. } = early.load.kind() else { continue };
                let mask = body.mask_under(&early.conditions);
                let load = body.load(*value, offset, None, mask);
                fields += &format!(" {} x{i}{};", load.ctype, load.array);
                body.assign(&format!("out.x{i}"), &load);
                let code = format!("{part_name}.x{i}{}", load.element);
                fetched.push((early, Text { varies: load.varies(), code }));
            }
            for (number, &table) in tables.iter().enumerate().filter(|_| title == "Loads") {
                fields += &format!(" u32 touched{number};");
                let table = body.emitter.pointer_text(table);
                body.line(format!("out.touched{number} = touch({table});"));
            }
            text += &format!(
                "    struct {name}_{title} {{{fields} }};\n    \
                 DEVICE {name}_{title} {name}_{part_name}({declared}) const {{\n        \
                 {name}_{title} out;\n{}        return out;\n    }}\n",
                body.code
            );
        }

        let mut body = Body { tables, ..Body::new(emitter, shape, width, &deciding) };
        for (early, text) in fetched {
            let mask = body.mask_under(&early.conditions);
            body.values.insert((early.load.clone(), mask), text);
        }
        write(&mut body);
        text += &format!(
            "    template <class R> DEVICE {returns} {name}_with({declared}{comma}const R& result, \
             const {name}_Weights& weights, const {name}_Loads& loads) const {{\n{}    }}\n    \
             template <class R = int> DEVICE {returns} {name}({declared}{comma}const R& result = 0) const {{\n        \
             return {name}_with({named}{comma}result, {name}_weights({named}), {name}_loads({named}));\n    }}\n",
            body.code
        );
        emitter.methods += &text;
    }

    /// Returns the expression as a pack.
    pub(super) fn give(&mut self, expr: &Expr) {
        let pack = self.pack(expr);
        self.line(format!("return {pack};"));
    }

    pub(super) fn give_offset(&mut self, value: ValueId, offset: &Dim) {
        let offset = offset_text(self, value, offset);
        let pack = self.pack_of(DType::I64, &format!("i64({offset})"));
        self.line(format!("return {pack};"));
    }

    /// All values come before the first write, which would hold back the loads after it.
    pub(super) fn store(&mut self, stores: &[Store]) {
        let raws: Vec<String> = stores.iter().map(|store| self.raw(store)).collect();
        stores.iter().zip(raws).for_each(|(store, raw)| self.write(store, &raw));
    }

    /// Returns what the stores would write.
    pub(super) fn give_raw(&mut self, stores: &[Store]) {
        let raws: Vec<String> = stores.iter().map(|store| self.raw(store)).collect();
        self.line(format!("return {{{}}};", raws.join(", ")));
    }

    /// The method `NAME_write` of `Emitter::held_stores`.
    pub(super) fn writer(emitter: &mut Emitter<'a>, name: &str, shape: &[Dim], width: usize, stores: &[Store]) {
        let deciding = HashSet::new();
        let mut body = Body::new(emitter, shape, width, &deciding);
        stores.iter().enumerate().for_each(|(i, store)| body.write(store, &format!("results.x{i}")));
        let (indices, code) = (declared_indices(shape), body.code);
        emitter.methods +=
            &format!("    DEVICE void {name}_write({indices}, const {name}_Results& results) const {{\n{code}    }}\n");
    }

    /// A store's elements as memory will have them.
    fn raw(&mut self, store: &Store) -> String {
        let (stored, width) = (self.emitter.dtype_of(store.value), self.width);
        let is_packed = |own: &Saturation| own.converts && own.dtype == stored && width.is_multiple_of(4);
        let code = match Saturation::of(&store.expr).filter(is_packed) {
            Some(saturation) => {
                let (number, nearest) = self.unsaturated(&saturation, ROOT);
                format!("saturated_pack<{stored}, {nearest}>({})", self.pack_of(DType::F32, &number.code))
            }
            None => format!("narrow<{}, {width}>({})", stored_type(stored), self.pack(&store.expr)),
        };
        self.bind("auto", code, false).code
    }

    fn write(&mut self, Store { value, offset, .. }: &Store, raw: &str) {
        let (width, lanes, pointer) = (self.width, self.masks[ROOT].lanes.clone(), self.emitter.pointer_text(*value));
        let line = match offset.along(self.rank) {
            Some((slope, start)) if slope.is(1) || width == 1 => {
                let aligned = self.is_aligned(*value, &start, None);
                format!("save_raw<{width}, {aligned}>({pointer} + {}, {raw}, {lanes});", self.dim(&start))
            }
            _ => format!("EACH(l, {width}) if ({lanes} >> l & 1) put_raw({pointer} + {}, {raw}, l);", self.dim(offset)),
        };
        self.line(line);
        if self.emitter.watch(*value) {
            self.line(format!("extremes.take({raw}, {lanes});"));
        }
    }

    fn line(&mut self, line: String) {
        self.code += &format!("        {line}\n");
    }

    fn fresh(&mut self) -> String {
        self.names += 1;
        format!("t{}", self.names)
    }

    fn bind(&mut self, ctype: impl std::fmt::Display, code: String, varies: bool) -> Text {
        let (name, width) = (self.fresh(), self.width);
        if varies {
            self.line(format!("{ctype} {name}[{width}]; EACH(l, {width}) {name}[l] = {code};"));
            return Text { code: format!("{name}[l]"), varies };
        }
        self.line(format!("const {ctype} {name} = {code};"));
        Text { code: name, varies }
    }

    fn pack(&mut self, expr: &Expr) -> String {
        let value = self.value(expr, ROOT).code;
        self.pack_of(expr.dtype(), &value)
    }

    fn pack_of(&mut self, dtype: DType, value: &str) -> String {
        let (name, width) = (self.fresh(), self.width);
        self.line(format!("Pack<{dtype}, {width}> {name}; EACH(l, {width}) {name}[l] = {value};"));
        name
    }

    fn has_lane(&self, dim: &Dim) -> bool {
        dim.axis_mask() >> self.rank != 0
    }

    fn value(&mut self, expr: &Expr, mask: usize) -> Text {
        let mut outer = Some(mask);
        while let Some(at) = outer {
            if let Some(known) = self.values.get(&(expr.clone(), at)) {
                return known.clone();
            }
            outer = self.masks[at].parent;
        }
        let text = self.compute(expr, mask);
        self.values.insert((expr.clone(), mask), text.clone());
        text
    }

    fn compute(&mut self, expr: &Expr, mask: usize) -> Text {
        if let Some(quicker) = Saturation::of(expr).and_then(|saturation| self.saturated(&saturation, mask)) {
            return quicker;
        }
        let dtype = expr.dtype();
        if let Some((number, byte)) = self.table_of(expr) {
            let (table, byte) = (self.emitter.pointer_text(self.tables[number]), self.value(byte, mask));
            return self.bind(dtype, format!("look_up({table}, loads.touched{number}, {})", byte.code), byte.varies);
        }
        let rounding = match dtype {
            _ if self.emitter.exact || self.deciding.contains(expr) => Rounding::Exact,
            DType::F32 if self.emitter.fast => Rounding::Fast,
            _ => Rounding::Usual,
        };
        let (code, varies) = match expr.kind() {
            Kind::Const(value) => return Text { code: self.emitter.number(dtype, *value), varies: false },
            Kind::Size(dim) => return Text { code: format!("{dtype}({})", self.dim(dim)), varies: self.has_lane(dim) },
            Kind::Result => return Text { code: self.result(dtype), varies: self.width > 1 },
            Kind::Element { .. } => unreachable!("a plan has loads, not elements"),
            Kind::Load { value, .. } if Some(*value) == self.emitter.second_result => {
                return Text { code: format!("lane_of(result, {} + l)", self.width), varies: true };
            }
            Kind::Load { value, offset, indirect } => {
                let load = self.load(*value, offset, indirect.as_ref(), mask);
                let name = self.fresh();
                self.line(format!("{} {name}{};", load.ctype, load.array));
                self.assign(&name, &load);
                return Text { code: format!("{name}{}", load.element), varies: load.varies() };
            }
            Kind::Index { index, extent, place } => {
                let index = self.value(index, mask);
                let site = self.emitter.site_text(Site::Index { place: place.clone(), extent: extent.clone() });
                let (Mask { lanes, any, .. }, extent) = (self.masks[mask].clone(), self.dim(extent));
                let on = if index.varies { format!("{lanes} >> l & 1") } else { any };
                let report = if self.emitter.suspects { "suspect".into() } else { format!("table, step, {site}") };
                (format!("checked_index({}, {extent}, {on}, {report})", index.code), index.varies)
            }
            Kind::Unary(op, x) => {
                let text = self.value(x, mask);
                (operations::unary(*op, x.dtype(), rounding, &text.code), text.varies)
            }
            Kind::Binary(op, a, b) => {
                if let Some(cheaper) = self.shortcut(*op, a, b, mask, rounding) {
                    return cheaper;
                }
                // Exporters put a bias on either side.
                let (a, b) = if *op == Binary::Add && *b.kind() == Kind::Result { (b, a) } else { (a, b) };
                let (x, y) = (self.value(a, mask), self.value(b, mask));
                (operations::binary(*op, a.dtype(), rounding, &x.code, &y.code), x.varies || y.varies)
            }
            Kind::Select(condition, then, otherwise) => {
                let test = self.value(condition, mask);
                // What both sides need is computed once: nested selects would double it at each level.
                for shared in needed_by_both(then, otherwise) {
                    self.value(shared, mask);
                }
                let [a, b] = [(then, true), (otherwise, false)].map(|(side, holds)| {
                    let inner = if side.any(touches_memory) { self.narrow(mask, condition, holds) } else { mask };
                    self.value(side, inner)
                });
                (format!("{} ? {} : {}", test.code, a.code, b.code), test.varies || a.varies || b.varies)
            }
            Kind::Cast(x) => {
                let text = self.value(x, mask);
                let loads_bytes = matches!((x.kind(), x.dtype()), (Kind::Load { .. }, DType::U8 | DType::I8))
                    && self.table_of(x).is_none();
                match text.code.strip_suffix("[l]").filter(|_| loads_bytes && dtype == DType::F32) {
                    Some(raw) => (format!("{raw}.widened(l)"), true),
                    None => (format!("op_cast<{dtype}>({})", text.code), text.varies),
                }
            }
        };
        self.bind(dtype, code, varies)
    }

    /// The position among `tables`, and the byte, of a load that is looked up and so gives no `Raw`.
    fn table_of<'x>(&self, expr: &'x Expr) -> Option<(usize, &'x Expr)> {
        let (table, byte) = looked_up(expr)?;
        Some((self.tables.iter().position(|&known| known == table)?, byte))
    }

    fn result(&self, dtype: DType) -> String {
        format!("{dtype}(lane_of(result, {}))", if self.width > 1 { "l" } else { "0" })
    }

    /// With the functions of `codes.cuh`.
    fn saturated(&mut self, saturation: &Saturation, mask: usize) -> Option<Text> {
        let Saturation { dtype, converts, .. } = *saturation;
        if !converts && saturation.rounded().is_none() {
            return None;
        }
        let (Text { code, varies }, nearest) = self.unsaturated(saturation, mask);
        Some(match converts {
            true => self.bind(dtype.computed(), format!("saturated<{dtype}, {nearest}>({code})"), varies),
            false => self.bind(DType::F32, format!("clamped<{dtype}>({code})"), varies),
        })
    }

    /// What is clamped, and whether the conversion still has to round it to the nearest integer.
    fn unsaturated(&mut self, saturation: &Saturation, mask: usize) -> (Text, bool) {
        match saturation.rounded() {
            Some(Rounded { ratio, zero: None, .. }) if saturation.converts => (self.value(ratio, mask), true),
            Some(Rounded { whole, ratio, zero }) => {
                let [x, zero] = [ratio, zero.unwrap_or(&ratio.like(0.0))].map(|part| self.value(part, mask));
                // A zero point that is added before the rounding may move a tie.
                let early = saturation.converts && !self.emitter.exact && !self.deciding.contains(whole);
                let code = match early {
                    true => format!("{} + {}", x.code, zero.code),
                    false => format!("rounded_plus({}, {})", x.code, zero.code),
                };
                (Text { code, varies: x.varies || zero.varies }, early)
            }
            None => (self.value(saturation.number, mask), false),
        }
    }

    /// SiLU as one function, and division by a constant as a product.
    fn shortcut(&mut self, op: Binary, a: &Expr, b: &Expr, mask: usize, rounding: Rounding) -> Option<Text> {
        let gates = |gate: &Expr, x: &Expr| matches!(gate.kind(), Kind::Unary(Unary::Sigmoid, of) if of == x);
        let (x, function) = match op {
            _ if rounding != Rounding::Fast => return None,
            Binary::Mul if gates(b, a) => (a, "fast_silu".into()),
            Binary::Mul if gates(a, b) => (b, "fast_silu".into()),
            Binary::Div => (a, format!("{} * ", self.emitter.number(DType::F32, (b.like(1.0) / b).as_const()?))),
            _ => return None,
        };
        let x = self.value(x, mask);
        Some(self.bind(DType::F32, format!("{function}({})", x.code), x.varies))
    }

    fn mask_under(&mut self, conditions: &[(&Expr, bool)]) -> usize {
        conditions.iter().fold(ROOT, |outer, &(condition, holds)| self.narrow(outer, condition, holds))
    }

    /// The lanes of `outer` in which `condition` has the value `holds`.
    fn narrow(&mut self, outer: usize, condition: &Expr, holds: bool) -> usize {
        let key = (outer, condition.clone(), holds);
        if let Some(&known) = self.narrowed.get(&key) {
            return known;
        }
        let Text { code, varies } = self.value(condition, outer);
        let condition = if holds { code } else { format!("!{code}") };
        let (Mask { lanes: before, any, uniform, .. }, own) = (self.masks[outer].clone(), self.masks.len());
        let (lanes, width) = (self.fresh(), self.width);
        let any = if varies {
            self.line(format!(
                "u32 {lanes} = 0; EACH(l, {width}) {lanes} |= u32({condition}) << l; {lanes} &= {before};"
            ));
            format!("{lanes} != 0")
        } else {
            self.line(format!("const u32 {lanes} = {condition} ? {before} : 0;"));
            format!("{any} && {condition}")
        };
        let any = self.bind("bool", any, false).code;
        let uniform = if varies || uniform != outer { uniform } else { own };
        self.masks.push(Mask { parent: Some(outer), lanes, any, uniform });
        self.narrowed.insert(key, own);
        own
    }

    fn load(&mut self, value: ValueId, offset: &Dim, indirect: Option<&Expr>, mut mask: usize) -> Load {
        let of = &self.emitter.step.plan.graph[value];
        if self.masks[mask].uniform != mask && indirect.is_none() && offset.is_index_of(&of.elements()) {
            // Reading all lanes at once is cheaper than choosing, where none can be out of range.
            mask = self.masks[mask].uniform;
        }
        let (stored, weight, width) =
            (stored_type(self.emitter.dtype_of(value)), is_weight(self.emitter, value), self.width);
        let gathered = indirect.map(|indirect| self.value(indirect, mask));
        let mut base = self.emitter.pointer_text(value);
        if let Some(gathered) = &gathered {
            base += &format!(" + {}", gathered.code);
        }
        let Mask { lanes, any, uniform, .. } = self.masks[mask].clone();
        let line = offset.along(self.rank).filter(|_| !gathered.is_some_and(|gathered| gathered.varies));
        let one = |at: String, on: String| format!("load<1, true, {weight}>({base} + {at}, {on})");
        let (count, code, array, element) = match line {
            Some((slope, start)) if slope.is(0) => {
                (1, one(offset_text(self, value, &start), any), String::new(), "[0]")
            }
            Some((slope, start)) if slope.is(1) => {
                let aligned = self.is_aligned(value, &start, indirect);
                let cached = if self.emitter.uses_up(value) { "EVICTED_FIRST".into() } else { weight.to_string() };
                let at = format!("load<{width}, {aligned}, {cached}>({base} + {}", offset_text(self, value, &start));
                let code = if mask != ROOT && uniform == mask {
                    format!("{any} ? {at}, {}) : Raw<{stored}, {width}>()", self.masks[ROOT].lanes)
                } else {
                    format!("{at}, {lanes})")
                };
                (width, code, String::new(), "[l]")
            }
            _ => {
                (1, one(offset_text(self, value, offset), format!("{lanes} >> l & 1")), format!("[{width}]"), "[l][0]")
            }
        };
        Load { ctype: format!("Raw<{stored}, {count}>"), array, code, element }
    }

    fn assign(&mut self, name: &str, load: &Load) {
        let each = if load.array.is_empty() { name.into() } else { format!("EACH(l, {}) {name}[l]", self.width) };
        self.line(format!("{each} = {};", load.code));
    }

    /// Whether a pack that starts there is known to be aligned to its widest piece.
    fn is_aligned(&self, value: ValueId, start: &Dim, indirect: Option<&Expr>) -> bool {
        let piece = self.width.min(16 / self.emitter.dtype_of(value).size()) as i64;
        let gathered = indirect.is_none_or(|indirect| is_multiple(indirect, piece));
        !self.emitter.is_callers(value) && start.is_multiple_of(piece) && gathered
    }
}

/// A `ctype NAME array` that `code` fills, and in which lane `l` is `NAME element`.
struct Load {
    ctype: String,
    array: String,
    code: String,
    element: &'static str,
}

impl Load {
    fn varies(&self) -> bool {
        self.element != "[0]"
    }
}

impl<'a> Scope<'a> for Body<'_, 'a> {
    fn emitter(&mut self) -> &mut Emitter<'a> {
        self.emitter
    }

    fn dim(&mut self, dim: &Dim) -> String {
        if !dim.has_axes() {
            return self.emitter.size_text(dim);
        }
        if let Some(known) = self.dims.get(dim) {
            return known.clone();
        }
        let code = match dim.as_atom() {
            Some(Atom::Axis(axis, _)) if *axis == self.rank => return "l".into(),
            Some(Atom::Axis(axis, _)) if axis + 1 < self.rank || self.width == 1 => format!("at{axis}"),
            Some(Atom::Axis(axis, _)) => format!("at{axis} >> {}", self.width.ilog2()),
            Some(Atom::Apply(function, of)) => self.call(*function, of),
            _ => self.polynomial(dim, |atom| atom.axis_mask() != 0),
        };
        let name = self.bind(index_type(dim), code, self.has_lane(dim)).code;
        self.dims.insert(dim.clone(), name.clone());
        name
    }

    fn atom(&mut self, atom: &Atom) -> String {
        self.dim(&atom.clone().into())
    }
}

fn declared_indices(shape: &[Dim]) -> String {
    shape.iter().enumerate().map(|(i, n)| format!("{} at{i}", index_type(n))).collect::<Vec<_>>().join(", ")
}

/// The weights that have an entry for each byte, and that the expressions look bytes up in.
fn tables_of(emitter: &Emitter, exprs: &[&Expr]) -> Vec<ValueId> {
    let mut tables = BTreeSet::new();
    exprs.iter().for_each(|expr| expr.visit(&mut |part| tables.extend(looked_up(part).map(|(table, _)| table))));
    let is_whole = |&table: &ValueId| is_weight(emitter, table) && emitter.step.plan.graph[table].elements().is(256);
    tables.into_iter().filter(is_whole).collect()
}

fn is_weight(emitter: &Emitter, value: ValueId) -> bool {
    emitter.step.plan.places[value.index()] == Place::Weight
}

fn is_multiple(expr: &Expr, factor: i64) -> bool {
    match expr.kind() {
        Kind::Binary(Binary::Mul, a, b) => is_multiple(a, factor) || is_multiple(b, factor),
        Kind::Binary(Binary::Add, a, b) => is_multiple(a, factor) && is_multiple(b, factor),
        _ => expr.as_dim().is_some_and(|dim| dim.is_multiple_of(factor)),
    }
}
