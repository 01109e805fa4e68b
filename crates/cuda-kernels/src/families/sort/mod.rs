//! Sorts, and what the kernels that contain one share.

mod indices;

use unstall_ir::{DType, Dim, Expr, Kind, Op, Operand, Store};

use crate::emit::{Emitter, Points, constants};
use crate::launch::Launch;
use crate::{Entry, Error, Family, Step, sole};

pub const THREADS: u32 = 256;
/// Rows up to this long are ranked by counting, and so are longer ones with up to this many pairs in all.
const COUNTED_LENGTH: i64 = 512;
const COUNTED_PAIRS: i64 = 1 << 25;
/// The keys for each multiprocessor from which a thread takes 16, and more than 16. Small tiles spread a short sort over
/// the card (24 against 26 µs for 160,000 keys on an H100), and large ones spread a tile's fixed waits over more keys.
const MANY_KEYS: [i64; 2] = [1 << 11, 1 << 14];

constants! {
    /// Those of `sort.cuh`.
    struct Sorting { radix: bool, radix_keys: i64, tally: DType, counted_length: i64, counted_pairs: i64 }
}

constants! {
    struct Constants { descending: bool, positions: bool }
}

pub const FAMILY: Entry = Entry::of::<Sort>();

#[derive(Debug)]
pub struct Sort;

impl Family for Sort {
    const NAME: &'static str = "sort";
    const KIND: crate::Kind = crate::Kind::General;

    fn candidates(step: Step) -> Vec<Self> {
        sole(Self, matches!(step.node().op, Op::Sort { .. }))
    }

    fn emit(&self, step: Step) -> Result<Vec<Launch>, Error> {
        let Op::Sort { keys, descending } = &step.node().op else { unreachable!("it was a candidate") };
        Ok(match indices::greatest(step, keys).filter(|_| !descending) {
            Some(greatest) => indices::launches(step, keys, &greatest),
            None => vec![launch(step, keys, *descending)?],
        })
    }
}

/// Defines what `sort.cuh` needs for keys of the shape `[rows, length, width]`, and gives the scratch bytes that
/// its caller must ask for.
pub fn prepare(
    step: Step,
    io: &mut Emitter,
    shape: [&Dim; 3],
    key_bytes: usize,
    positions: bool,
) -> Result<Dim, Error> {
    let (total, length) = ((shape[0] * shape[1]).max_value(), shape[1].max_value());
    if total.max(shape[2].max_value()) >= i32::MAX.into() {
        let (place, name) = (step.node().place(), step.node().op.name());
        return Err(Error(format!(
            "{}: a {name} on the GPU takes fewer than 2^31 elements, and this one could have {total}; lower the \
             profile's maxima or give a cap",
            place.escape_debug()
        )));
    }
    let radix = length > COUNTED_LENGTH && total.saturating_mul(length) > COUNTED_PAIRS;
    // A key that is evaluated twice must come out the same.
    io.exact = true;
    let radix_keys = match step.expected(&(shape[0] * shape[1])) / i64::from(step.target.multiprocessors) {
        each if each < MANY_KEYS[0] => 4,
        each if each < MANY_KEYS[1] || positions => 16,
        _ if key_bytes <= 4 => 32,
        _ => 20,
    };
    let tally = if total < (1 << 27) - (1 << 14) { DType::U32 } else { DType::U64 };
    io.constants(Sorting { radix, radix_keys, tally, counted_length: COUNTED_LENGTH, counted_pairs: COUNTED_PAIRS });
    io.counters();
    let total = shape[0] * shape[1];
    let (keys, places) = (&total * key_bytes.max(4) as i64, &total * if positions { 4 } else { 0 });
    let (histograms, published) =
        (Dim::from(8 * 256 * 4), total.ceil_div(i64::from(THREADS) * radix_keys) * (256 * tally.size() as i64));
    let arrays = [keys.clone(), keys, places.clone(), places, histograms, published, (shape[2] + 1) * 8];
    Ok(if radix { carved(arrays) } else { 0.into() })
}

/// Room for a `Carver` to take arrays of these many bytes, each at a multiple of 256.
pub fn carved(arrays: impl IntoIterator<Item = Dim>) -> Dim {
    arrays.into_iter().map(|bytes| bytes + 255).sum()
}

fn launch(step: Step, keys: &Operand, descending: bool) -> Result<Launch, Error> {
    let (node, last) = (step.node(), step.node().shape.len() - 1);
    let points = Points::merged(&keys.shape, [0..last, last..last + 1, last + 1..last + 2]);
    let ranks = Points::merged(&node.shape, [0..last, last..last + 1]);
    let [rows, length, width] = [0, 1, 2].map(|axis| &points.shape[axis]);
    let of_keys = (rows.is(1) && width.is(1)).then(|| stores_of_keys(&node.stores, keys, last)).flatten();
    let mut io = Emitter::new(step);
    let scratch = prepare(step, &mut io, [rows, length, width], keys.expr.dtype().size(), of_keys.is_none())?;
    io.scratch(scratch);
    io.constants(Constants { descending, positions: of_keys.is_none() });
    for (name, dim) in [("rows", rows), ("length", length), ("width", width), ("wanted", &ranks.shape[1])] {
        io.size(name, dim);
    }
    io.operand("key", &keys.expr, &points, 1);
    io.stores("store", of_keys.as_ref().unwrap_or(&node.stores), &ranks, 1);
    let detail = if of_keys.is_some() { "keys alone" } else { "" }.into();
    let max_blocks = step.grid(&(rows * length).ceil_div(32));
    Ok(Launch { max_blocks, detail, ..io.finish("sort.cu", "sort", THREADS) })
}

/// The stores with the sorted key as their result, if they use a position only to load the key there.
fn stores_of_keys(stores: &[Store], keys: &Operand, axis: usize) -> Option<Vec<Store>> {
    let (view, dtype) = (keys.view()?, keys.expr.dtype());
    let position = Expr::result(DType::I64) * Expr::size(&view.strides[axis]);
    let key = Expr::load(view.value, dtype, view.offset, Some(position));
    let with = |store: &Store, new: Expr| store.expr.replace(|part| if part == key { new.clone() } else { part });
    let of_key = |store: &Store| {
        let other_use =
            with(store, Expr::load(view.value, dtype, 0.into(), None)).any(|part| *part.kind() == Kind::Result);
        (!other_use).then(|| Store { expr: with(store, Expr::result(dtype)), ..store.clone() })
    };
    stores.iter().map(of_key).collect()
}
