//! Writes the part of a kernel that depends on the model: its parameters, and a struct `Io` with the sizes, addresses
//! and expressions that the hand-written part asks for.
//!
//! ```text
//! extern "C" __global__ void entry(PARAMETERS) {
//!     release_successor();
//!     Io io(ARGUMENTS);        // reads host sizes and callers' addresses
//!     if (!io.wait()) return;  // waits, reads device sizes, and says whether the node runs
//!     io.store(row, column, io.input(row, column));
//! }
//! ```
//!
//! `io.refresh()` reads the device sizes again, for a kernel that has set one.
//!
//! Only static sizes are literals. The scales of codes and the places of slices are not, so equal layers have equal
//! sources.

pub mod access;
mod body;
mod constants;
mod early;
mod operations;
mod points;
mod saturation;
mod sizes;
mod slices;

use std::collections::HashMap;

pub(crate) use constants::constants;
pub use constants::{Code, Combination, Constant, index_of};
pub use points::Points;
use unstall_ir::{DType, Dim, Expr, Op, Reduction, Scalar, Store, SymbolId, ValueId};
use unstall_rewrite::{Place, Plan};

use crate::Step;
use crate::launch::{Arg, Launch, Memory, Packed, Site};
use body::Body;
use saturation::Saturation;
pub use saturation::looked_up;
use slices::Slice;

/// A float whose bits end in so many zeros, as 0.125 and 448 do, is taken to be the same in every layer.
const SHORT_ZEROS: u32 = 14;
/// Of one kernel, whose parameters have 4 KB.
const MOST_SCALES: usize = 64;

/// The C++ type that a value of this type is stored as.
pub fn stored_type(dtype: DType) -> String {
    match dtype {
        DType::Bool => "flag".into(),
        DType::Code(_) => "u8".into(),
        _ => dtype.to_string(),
    }
}

/// `index_of` as C++.
pub fn index_type(dim: &Dim) -> &'static str {
    if index_of(dim) == DType::I32 { "i32" } else { "i64" }
}

/// Whether every result is rounded to 16 bits, and either stays inside the model or lower precision was asked for.
/// The approximations are good relative to a tensor's larger values, which is all that a later layer sees; a caller
/// may look at the last bits of a small one. Lower precision also lets a result be off by that much before it is
/// quantised.
pub fn may_approximate(plan: &Plan, stores: &[Store]) -> bool {
    let allowed = |value: ValueId| plan.narrowed || !matches!(plan.places[value.index()], Place::Output(_));
    let is_code = |store: &Store| {
        plan.narrowed
            && (Saturation::of(&store.expr).is_some_and(|own| own.converts) || looked_up(&store.expr).is_some())
    };
    stores.iter().all(|store| plan.graph[store.value].dtype.is_narrow() && allowed(store.value) || is_code(store))
}

fn in_lanes(stores: &[Store], points: &Points, width: usize) -> Vec<Store> {
    let mut in_lanes = |dim: &Dim| points.in_lanes(dim, width);
    let store = |store: &Store| Store {
        value: store.value,
        offset: in_lanes(&store.offset),
        expr: store.expr.rewrite(&mut in_lanes, &mut |part| part),
    };
    stores.iter().map(store).collect()
}

pub struct Emitter<'a> {
    step: Step<'a>,
    /// Whether approximate maths will do: by default, as `may_approximate` says.
    pub fast: bool,
    /// Whether every operation must round as the reference does.
    pub exact: bool,
    /// Whether a function's `weights` part takes all that no kernel writes: inputs too, and loads under conditions.
    pub eager: bool,
    /// Whether the kernel loads whole lines once, and so is done with them.
    pub once: bool,
    /// Whether an index out of range only sets `io.suspect`, which takes no branch. The kernel must then check again.
    pub suspects: bool,
    /// A value whose loads stand for a second result, which follows the first in the `result` of a function.
    pub second_result: Option<ValueId>,
    /// Values whose loads a function makes in its last part.
    pub late: Vec<ValueId>,
    /// Whether `wait` may say that there is nothing to do.
    guarded: bool,
    watches: bool,
    /// The scales that are parameters, by their bits.
    scales: HashMap<u32, String>,
    slices: HashMap<ValueId, Slice>,
    args: Vec<Arg>,
    parameters: Vec<String>,
    /// The parameters that `Io` is made from, as `(type, name)`.
    passed: Vec<(String, String)>,
    defines: String,
    members: String,
    before_wait: String,
    after_wait: String,
    methods: String,
    sizes: HashMap<Dim, String>,
    dividers: HashMap<(Dim, &'static str), String>,
    pointers: HashMap<ValueId, String>,
    repacked: HashMap<ValueId, DType>,
    sites: HashMap<Site, String>,
    names: usize,
}

impl<'a> Emitter<'a> {
    pub fn new(step: Step<'a>) -> Self {
        let node = step.node();
        let rounds = match node.op {
            Op::Reduce { kind: Reduction::Arg { .. }, .. } | Op::Sort { .. } => false,
            _ => node.op.sets().is_none() && !node.stores.is_empty(),
        };
        Self {
            step,
            fast: rounds && may_approximate(step.plan, &node.stores),
            guarded: !node.when.is(1) || node.sized_on_device(),
            exact: false,
            eager: false,
            once: false,
            suspects: false,
            second_result: None,
            late: vec![],
            watches: false,
            scales: HashMap::new(),
            slices: HashMap::new(),
            args: vec![Arg::Table],
            parameters: vec!["TABLE_PARAMETER".into()],
            passed: vec![],
            defines: String::new(),
            members: String::new(),
            before_wait: String::new(),
            after_wait: String::new(),
            methods: String::new(),
            sizes: HashMap::new(),
            dividers: HashMap::new(),
            pointers: HashMap::new(),
            repacked: HashMap::new(),
            sites: HashMap::new(),
            names: 0,
        }
    }

    /// Goes on with a later step of the same kernel, which may have nothing to do.
    pub fn focus(&mut self, step: Step<'a>) {
        (self.step, self.guarded) = (step, true);
    }

    /// Defines the macros of a struct from `constants!`.
    pub fn constants(&mut self, constants: impl Constant) {
        constants.define("", &mut self.defines);
    }

    /// A parameter of the kernel itself, such as `const __grid_constant__ TensorMap weights`.
    pub fn parameter(&mut self, declaration: &str, arg: Arg) {
        self.parameters.push(declaration.into());
        self.args.push(arg);
    }

    /// `io.NAME`: a parameter's value.
    pub fn argument(&mut self, ctype: &str, name: &str, arg: Arg) {
        let value = self.pass(ctype, arg);
        self.member(ctype, name, &value, false);
    }

    /// The kernel parameter `u8* scratch`, with room for so many bytes at the call's sizes.
    pub fn scratch(&mut self, bytes: impl Into<Dim>) {
        self.parameter("u8* scratch", Arg::Address(Memory::Scratch(bytes.into())));
    }

    /// The kernel parameter `u32* counters`.
    pub fn counters(&mut self) {
        self.parameter("u32* counters", Arg::Address(Memory::Counters));
    }

    /// Makes loads of a weight read `packed`, whose elements have the type `dtype`.
    pub fn repack(&mut self, value: ValueId, dtype: DType, packed: Packed) {
        let (name, ctype) = (self.fresh("value"), format!("{}*", stored_type(dtype)));
        let address = self.pass(&ctype, Arg::Address(Memory::Packed(packed)));
        self.member(&ctype, &name, &address, false);
        self.pointers.insert(value, name);
        self.repacked.insert(value, dtype);
    }

    /// C++ text inside `Io`.
    pub fn method(&mut self, text: &str) {
        self.methods += text;
    }

    /// `io.NAME`: a size, `constexpr` if it is static. One that the device computes is zero before the wait.
    pub fn size(&mut self, name: &str, dim: &Dim) {
        let (ctype, value) = (index_type(dim), self.size_text(dim));
        if dim.as_const().is_some() {
            self.members += &format!("    static constexpr {ctype} {name} = {value};\n");
        } else {
            self.member(ctype, name, &value, dim.on_device());
        }
    }

    /// `io.NAME.div(n)` and `io.NAME.mod(n)`, for `n` from zero to `most`.
    pub fn divider(&mut self, name: &str, by: &Dim, most: &Dim) {
        let ctype = if index_type(by) == "i32" { index_type(most) } else { "i64" };
        let divider = self.divider_text(by, ctype);
        self.member(&format!("decltype({divider})"), name, &divider, by.on_device());
    }

    /// `io.NAME`: the address of a value's first element.
    pub fn pointer(&mut self, name: &str, value: ValueId) {
        let pointer = self.pointer_text(value);
        self.member(&format!("decltype({pointer})"), name, &pointer, false);
    }

    /// `io.NAME`: where the kernel keeps a value itself, aligned to 16 bytes. The kernel sets it, and functions that
    /// are asked for later use it.
    pub fn local(&mut self, name: &str, value: ValueId) {
        self.members += &format!("    {}* {name};\n", stored_type(self.step.plan.graph[value].dtype));
        self.pointers.insert(value, name.into());
    }

    /// `Pack<Io::NAME_type, width> io.NAME(indices..[, result])`: an expression at `width` consecutive values of the
    /// last index, of which the first is a multiple of `width`. The first point must exist; others past the end touch
    /// no memory and give any value. `result` is a pack, an array or one number.
    ///
    /// The same in three parts, so that loads can be issued early: `NAME_weights(indices..)`, which may come before the
    /// wait and gives an `Io::NAME_Weights`; `NAME_loads(indices..)`, which gives an `Io::NAME_Loads`; and
    /// `NAME_with(indices.., result, weights, loads)`.
    pub fn operand(&mut self, name: &str, expr: &Expr, points: &Points, width: usize) {
        let expr = expr.rewrite(&mut |dim| points.in_lanes(dim, width), &mut |part| part);
        let pack = format!("Pack<{}, {width}>", expr.dtype());
        self.methods += &format!("    typedef {} {name}_type;\n", expr.dtype());
        Body::function(self, name, &pack, &points.shape, width, &[&expr], |body| body.give(&expr));
    }

    /// `Pack<i64, 1> io.NAME(indices..)`: an offset into a value, over the axes of `shape`.
    pub fn offset(&mut self, name: &str, value: ValueId, offset: &Dim, shape: &[Dim]) {
        Body::function(self, name, "Pack<i64, 1>", shape, 1, &[], |body| body.give_offset(value, offset));
    }

    /// `io.NAME(indices..[, result])` runs the stores, with the rules and the three parts of `operand`.
    pub fn stores(&mut self, name: &str, stores: &[Store], points: &Points, width: usize) {
        let stores = in_lanes(stores, points, width);
        let exprs: Vec<&Expr> = stores.iter().map(|store| &store.expr).collect();
        Body::function(self, name, "void", &points.shape, width, &exprs, |body| body.store(&stores));
    }

    /// As `stores`, but `io.NAME` writes nothing. It gives an `Io::NAME_Results` for `io.NAME_write(indices.., results)`.
    pub fn held_stores(&mut self, name: &str, stores: &[Store], points: &Points, width: usize) {
        let (stores, results) = (in_lanes(stores, points, width), format!("{name}_Results"));
        let (mut fields, mut kept) = (String::new(), String::new());
        for (i, store) in stores.iter().enumerate() {
            fields += &format!(" Raw<{}, {width}> x{i};", stored_type(self.dtype_of(store.value)));
            kept += &format!(" x{i}.keep();");
        }
        self.methods += &format!("    struct {results} {{{fields} DEVICE void keep() {{{kept} }} }};\n");
        let exprs: Vec<&Expr> = stores.iter().map(|store| &store.expr).collect();
        Body::function(self, name, &results, &points.shape, width, &exprs, |body| body.give_raw(&stores));
        Body::writer(self, name, &points.shape, width, &stores);
    }

    /// `io.NAME(value)` fails the call.
    pub fn failure(&mut self, name: &str, site: Site) {
        let site = self.site_text(site);
        self.methods += &format!("    DEVICE void {name}(i64 value) const {{ fail(table, step, {site}, value); }}\n");
    }

    /// `io.NAME(value)` sets a device symbol. `io.NAME_fits(value)` says whether it lies in the symbol's bounds, and
    /// fails the call if not.
    pub fn setter(&mut self, name: &str, symbol: SymbolId) {
        let place = self.step.node().place().into();
        let site = self.site_text(Site::Bounds { place, symbol });
        let range = self.step.plan.graph.symbols[symbol.index()].0.range;
        let (min, max) = (sizes::literal(range.min), self.size_text(&self.step.plan.graph.most(symbol)));
        let slot = self.pass("u32", Arg::Symbol(symbol));
        self.member("u32", &format!("{name}_slot"), &slot, false);
        self.methods += &format!(
            "    DEVICE void {name}(i64 value) const {{ table[{name}_slot] = value; }}\n    \
             DEVICE bool {name}_fits(i64 value) const {{\n        \
             if (value >= {min} && value <= {max}) return true;\n        \
             fail(table, step, {site}, value);\n        return false;\n    }}\n"
        );
    }

    /// The launch of `entry` in `file`, as one block of `THREADS` threads. The caller sets what else differs.
    pub fn finish(mut self, file: &str, entry: &'static str, threads: u32) -> Launch {
        let node = self.step.node();
        let mut runs = if node.when.is(1) { "true".into() } else { format!("{} != 0", self.size_text(&node.when)) };
        if node.sized_on_device() {
            self.after_wait += "        const i64 failed = table[FAILED_SLOT];\n";
            runs += if self.sites.is_empty() { " && failed == 0" } else { " && (failed == 0 || failed == step)" };
        }
        let declared: String = self.passed.iter().map(|(ctype, name)| format!(", {ctype} {name}")).collect();
        let named: String = self.passed.iter().map(|(_, name)| format!(", {name}")).collect();
        let Self { defines, members, before_wait, after_wait, methods, fast, .. } = &self;
        let source = format!(
            "#include \"common.cuh\"\n{defines}#define THREADS {threads}\n#define FAST_MATHS {fast}\n\
             #define PARAMETERS {}\n#define ARGUMENTS TABLE{named}\n\
             struct Io {{\n    i64* table;\n{members}    \
             DEVICE Io(i64* table{declared}) : table(table) {{\n{before_wait}    }}\n    \
             DEVICE bool wait() {{\n        await_predecessor();\n        return refresh();\n    }}\n    \
             DEVICE bool refresh() {{\n{after_wait}        return {runs};\n    }}\n\
             {methods}}};\n#include \"{file}\"\n",
            self.parameters.join(", ")
        );
        let steps = self.step.index..self.step.index + 1;
        Launch {
            entry,
            source,
            args: self.args,
            threads,
            max_blocks: 1,
            watches: self.watches,
            steps,
            ..Launch::default()
        }
    }

    /// Whether what is stored to the value goes to `io.extremes` too.
    fn watch(&mut self, value: ValueId) -> bool {
        let is_watched = self.step.watched == Some(value);
        if is_watched && !std::mem::replace(&mut self.watches, true) {
            let counters = self.pass("u32*", Arg::Address(Memory::Counters));
            self.defines.insert_str(0, "#include \"extremes.cuh\"\n");
            self.members += &format!("    mutable Extremes<{}> extremes;\n", self.dtype_of(value));
            self.before_wait += &format!("        extremes.counters = {counters};\n");
        }
        is_watched
    }

    /// A constant. Each layer of a quantised model has scales of its own, so beside codes any number of many digits is a
    /// parameter, which costs the card no more than a literal.
    fn number(&mut self, dtype: DType, value: Scalar) -> String {
        let bits = (value.float() as f32).to_bits();
        if dtype != DType::F32 || bits.trailing_zeros() >= SHORT_ZEROS || !self.has_codes() {
            return operations::constant(dtype, value);
        }
        if !self.scales.contains_key(&bits) && self.scales.len() < MOST_SCALES {
            let (name, word) = (self.fresh("scale"), self.pass("i64", Arg::I64(bits.into())));
            self.member("f32", &name, &format!("__uint_as_float(u32({word}))"), false);
            self.scales.insert(bits, name);
        }
        self.scales.get(&bits).cloned().unwrap_or_else(|| operations::constant(dtype, value))
    }

    fn has_codes(&self) -> bool {
        let (node, graph) = (self.step.node(), &self.step.plan.graph);
        let is_code = |value: &ValueId| matches!(graph[*value].dtype, DType::U8 | DType::I8 | DType::Code(_));
        node.writes().iter().any(is_code) || node.reads().iter().any(is_code)
    }

    fn fresh(&mut self, prefix: &str) -> String {
        self.names += 1;
        format!("{prefix}{}", self.names)
    }

    /// A kernel parameter that goes to the constructor.
    fn pass(&mut self, ctype: &str, arg: Arg) -> String {
        let name = format!("arg{}", self.args.len());
        self.parameter(&format!("{ctype} {name}"), arg);
        self.passed.push((ctype.into(), name.clone()));
        name
    }

    fn member(&mut self, ctype: &str, name: &str, value: &str, after_wait: bool) {
        self.members += &format!("    {ctype} {name} = {{}};\n");
        *(if after_wait { &mut self.after_wait } else { &mut self.before_wait }) +=
            &format!("        {name} = {value};\n");
    }

    fn dtype_of(&self, value: ValueId) -> DType {
        self.repacked.get(&value).copied().unwrap_or(self.step.plan.graph[value].dtype)
    }

    /// Whether this kernel's loads are a large value's last, and take no element twice.
    fn uses_up(&self, value: ValueId) -> bool {
        let step = self.step;
        let sizes =
            || [step.plan.graph[value].elements(), Dim::product(&step.node().shape)].map(|size| step.typical(&size));
        self.once && step.uses_up(value) && sizes()[0] >= sizes()[1]
    }

    fn is_callers(&self, value: ValueId) -> bool {
        matches!(self.step.plan.places[value.index()], Place::Input(_) | Place::Output(_))
    }

    fn pointer_text(&mut self, value: ValueId) -> String {
        if let Some(known) = self.pointers.get(&value) {
            return known.clone();
        }
        let ctype = format!("{}*", stored_type(self.step.plan.graph[value].dtype));
        let address = if self.is_callers(value) {
            // A plain cast: with `__cvta_global_to_generic`, NVRTC 13.0 never ends on some loops over such a pointer.
            format!("({ctype})table[{}]", self.pass("u32", Arg::Port(value)))
        } else {
            self.pass(&ctype, Arg::Address(Memory::Value(value)))
        };
        let name = self.fresh("value");
        self.member(&ctype, &name, &address, false);
        self.pointers.insert(value, name.clone());
        name
    }

    fn site_text(&mut self, site: Site) -> String {
        if let Some(known) = self.sites.get(&site) {
            return known.clone();
        }
        if self.sites.is_empty() {
            let step = self.pass("i64", Arg::I64(self.step.index as i64 + 1));
            self.member("i64", "step", &step, false);
        }
        let (name, number) = (self.fresh("site"), self.pass("u32", Arg::Site(site.clone())));
        self.member("u32", &name, &number, false);
        self.sites.insert(site, name.clone());
        name
    }
}
