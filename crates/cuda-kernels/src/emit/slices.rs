//! Offsets into the values of `Plan::sliced`. Where a layer's slice starts, and how far apart its rows lie, are
//! parameters. As literals they gave a U-Net 30% more kernels to compile.

use unstall_ir::{Dim, Term, ValueId};

use super::Emitter;
use super::sizes::{Scope, needs_64_bits};
use crate::launch::Arg;

/// Of one kernel, whose parameters have 4 KB.
const MOST_SLICES: usize = 16;

/// Both in elements, each with the member of `Io` that holds it.
#[derive(Clone)]
pub(super) struct Slice {
    start: (i64, String),
    pitch: (i64, String),
}

impl Emitter<'_> {
    /// The kernel's first offset into the value decides where its slice starts.
    fn slice(&mut self, value: ValueId, offset: &Dim) -> Option<Slice> {
        let plan = self.step.plan;
        if plan.sliced.contains(&value) && !self.slices.contains_key(&value) && self.slices.len() < MOST_SLICES {
            let pitch = plan.graph[value].shape.last().and_then(Dim::as_const).unwrap_or(1);
            let [start, pitch] = [("start", offset.constant_term()), ("pitch", pitch)].map(|(prefix, number)| {
                let name = self.fresh(prefix);
                self.argument("i64", &name, Arg::I64(number));
                (number, name)
            });
            self.slices.insert(value, Slice { start, pitch });
        }
        self.slices.get(&value).cloned()
    }
}

/// An offset into any value, as C++ text.
pub(super) fn offset_text<'a>(scope: &mut impl Scope<'a>, value: ValueId, offset: &Dim) -> String {
    let Some(Slice { start, pitch }) = scope.emitter().slice(value, offset) else { return scope.dim(offset) };
    let inside = offset - start.0;
    let whole = inside.terms().iter().filter(|term| pitch.0 > 1 && term.coefficient % pitch.0 == 0);
    let row: Dim = whole.map(|term| Term { coefficient: term.coefficient / pitch.0, ..term.clone() }).collect();
    let above = &row * pitch.0;
    let column = inside - &above;
    let ctype = if needs_64_bits([start.0.into(), above, column.clone()]) { "i64" } else { "i32" };
    format!("({ctype}({}) + {ctype}({}) * {} + {})", start.1, pitch.1, scope.dim(&row), scope.dim(&column))
}
