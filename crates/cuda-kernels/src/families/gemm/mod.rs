//! Matrix products and convolutions on tensor cores, and products of a few rows in any precision.

mod batches;
mod codes;
mod cost;
mod epilogue;
mod gate;
mod image;
mod mma;
mod parts;
mod patch;
mod phases;
mod product;
mod stream;
mod tile;
mod weights;
mod wgmma;

pub(crate) use stream::{Members, Stream};
pub use tile::Tile;
use unstall_ir::compose::usual;
use unstall_ir::{DType, Dim, Graph, Node, Op, Operand, ValueId};
use unstall_rewrite::Format;

use crate::device::{CHUNK_BYTES, LINE_BYTES, Multiplied};
use crate::emit::Emitter;
use crate::launch::Launch;
use crate::{Entry, Error, Family, Kind, Step};
use batches::Batches;
use patch::Patch;
use product::Product;
use weights::Weights;

const GROUP: i64 = crate::abi::PERMUTED_COLUMNS;
/// The kernels count rows and tiles in 32 bits.
const MOST: i64 = 1 << 30;
/// From this many multiplications, and this many along each side, two activations are worth aligning by a copy.
const WORTH_ALIGNING: [i64; 2] = [1 << 26, 32];

pub const FAMILY: Entry = Entry::of::<Gemm>();

#[derive(Clone, Copy, Debug)]
pub enum Gemm {
    Wgmma(Tile),
    Patch(Patch),
    Stream(Stream),
    Mma(mma::Shape),
    /// For `wgmma` on two batches of matrices: the rows and columns of a tile, and the blocks on a multiprocessor.
    Batches([i64; 3]),
}

impl Family for Gemm {
    const NAME: &'static str = "gemm";
    const KIND: Kind = Kind::Special;

    fn format(graph: &Graph, node: &Node, dtype: DType) -> Option<Format> {
        let is_constant = |of: &Operand| of.expr.reads().into_iter().all(|value| graph[value].constant.is_some());
        let has_static_rows = |of: &Operand| of.shape.last().is_some_and(|depth| depth.as_const().is_some());
        let mut packed = true;
        let is_large =
            || node.shape.iter().chain(depth_of(node)).map(usual).fold(1i64, i64::saturating_mul) >= WORTH_ALIGNING[0];
        let aligned = match &node.op {
            Op::MatMul { a, b }
                if is_constant(b) && b.expr.axis_mask().trailing_zeros() as usize >= b.shape.len() - 2 =>
            {
                has_static_rows(a)
            }
            Op::MatMul { a, .. } => {
                packed = false;
                let sides = node.shape.iter().chain(a.shape.last()).rev().take(3);
                is_large() && sides.map(usual).all(|size| size >= WORTH_ALIGNING[1])
            }
            Op::Conv(conv) => {
                product::is_dense_enough(conv, dtype) && has_static_rows(&conv.image) && is_constant(&conv.filter)
            }
            _ => return None,
        };
        let alignment = aligned.then(|| CHUNK_BYTES / dtype.size() as i64);
        // Padding a few channels to a chunk of bytes would leave as many steps as 16-bit floats take.
        let is_thin =
            matches!(&node.op, Op::Conv(conv) if conv.image.shape.last().is_some_and(|all| all.max_value() <= 8));
        let eight_bit = dtype.size() == 1 && Multiplied::of(dtype).is_some() && packed && aligned && !is_thin;
        // Tensor cores take `F32` too, but only a large product is worth a copy.
        let in_parts = dtype == DType::F32 && packed && aligned && !node.exact && is_large();
        (dtype.is_narrow() || eight_bit || in_parts).then_some(Format { fixed_address: true, alignment, eight_bit })
    }

    fn candidates(step: Step) -> Vec<Self> {
        let mma = |product| mma::Problem::new(step, product).shapes().into_iter().map(Self::Mma);
        match &Form::of(step) {
            Some(Form::Packed(product)) => {
                let streams = Stream::all(step, product, false).into_iter().map(Self::Stream);
                let special = streams.chain(Patch::all(step, product).into_iter().map(Self::Patch));
                let special = special.filter(|_| product.weights.parts.is_none());
                // The warps that would gather rows are those that widen weights.
                match step.target.wgmma && !(product.weights.coding().is_some() && product.is_gathered(step)) {
                    true => special.chain(Tile::all(step, product).into_iter().map(Self::Wgmma)).collect(),
                    false => special.chain(mma(Some(product))).collect(),
                }
            }
            Some(Form::Exact(product)) => Stream::all(step, product, false).into_iter().map(Self::Stream).collect(),
            Some(Form::Batches(batches)) => {
                mma(None).chain(batches.wgmma_tiles(step).iter().copied().map(Self::Batches)).collect()
            }
            None => vec![],
        }
    }

    fn estimates(step: Step, candidates: &[Self]) -> Vec<f64> {
        let form = Form::of(step).expect("there were candidates");
        // Those of an `F32` product that were listed for fewer rows, or for more, read other weights.
        let other = match &form {
            Form::Exact(_) => parts::product(step),
            Form::Packed(product) if product.weights.parts.is_some() => Product::exact(step),
            _ => None,
        };
        let [few, many] = match &form {
            Form::Exact(product) => [Some(&**product), other.as_ref()],
            Form::Packed(product) => [other.as_ref().or(Some(product)), Some(product)],
            Form::Batches(_) => [None; 2],
        };
        let epilogue = match &form {
            Form::Packed(product) | Form::Exact(product) => product.epilogue(step),
            Form::Batches(batches) => batches.epilogue(step),
        };
        let (mut estimate, mut problem) = (None, None);
        let time = |candidate: &Self| match (*candidate, &form, few, many) {
            (Self::Wgmma(tile), .., Some(product)) => {
                estimate.get_or_insert_with(|| cost::Estimate::new(step, product, &epilogue)).nanoseconds(tile)
            }
            (Self::Patch(patch), .., Some(product)) => patch.nanoseconds(step, product, &epilogue),
            (Self::Stream(stream), _, Some(product), _) => stream.nanoseconds(step, product),
            (Self::Batches(tile), Form::Batches(batches), ..) => batches.nanoseconds(step, &epilogue, tile),
            (Self::Mma(shape), ..) => {
                problem.get_or_insert_with(|| mma::Problem::new(step, many)).nanoseconds(&epilogue, shape)
            }
            _ => f64::MAX,
        };
        candidates.iter().map(time).collect()
    }

    fn emit(&self, step: Step) -> Result<Vec<Launch>, Error> {
        Ok(vec![match (*self, Form::of(step)) {
            (Self::Wgmma(tile), Some(Form::Packed(product))) => wgmma::launch(step, &product, tile),
            (Self::Patch(patch), Some(Form::Packed(product))) => patch.launch(step, &product),
            (Self::Stream(stream), _) => {
                stream.launch(Emitter::new(step), &Members::of(step).expect("it was a candidate"), false)
            }
            (Self::Mma(tile), Some(Form::Packed(product))) => mma::packed(step, &product, tile),
            (Self::Mma(tile), Some(Form::Batches(batches))) => mma::batched(step, &batches, tile),
            (Self::Batches(tile), Some(Form::Batches(batches))) => batches.launch(step, tile),
            _ => unreachable!("it was a candidate"),
        }])
    }
}

impl Gemm {
    /// Whether a `Stream` has the least estimate.
    pub(super) fn prefers_stream(step: Step) -> bool {
        let candidates = Self::candidates(step);
        let is_stream = |candidate: &Self| matches!(candidate, Self::Stream(_));
        candidates.iter().any(is_stream) && {
            let timed = Self::estimates(step, &candidates).into_iter().zip(&candidates);
            timed.min_by(|a, b| a.0.total_cmp(&b.0)).is_some_and(|(_, best)| is_stream(best))
        }
    }
}

/// The weights of an `F32` product without tensor cores, if they stay quantised.
pub(super) fn exact_records(step: Step) -> Option<Weights> {
    let Op::MatMul { a, b } = &step.node().op else { return None };
    (a.expr.dtype() == DType::F32).then_some(())?;
    let own = Weights::of_matrix(step, DType::F32, [a, b], true).filter(|weights| weights.coding().is_some())?;
    Some(Product::exact(step).map_or(own, |few_rows| few_rows.weights))
}

/// The axes that a product sums over.
fn depth_of(node: &Node) -> &[Dim] {
    match &node.op {
        Op::Conv(conv) => &conv.filter.shape[1..],
        op => &op.operands()[0].shape[node.shape.len() - 1..],
    }
}

/// What a step multiplies.
enum Form {
    Packed(Box<Product>),
    Exact(Box<Product>),
    Batches(Box<Batches>),
}

impl Form {
    fn of(step: Step) -> Option<Self> {
        let packed = Product::of(step).map(|product| Self::Packed(product.into()));
        let streams = |product: &Product| !Stream::all(step, product, false).is_empty();
        let packed = packed.or_else(|| match (Product::exact(step), parts::product(step)) {
            (few, Some(many)) if !few.as_ref().is_some_and(streams) => Some(Self::Packed(many.into())),
            (few, _) => few.map(|product| Self::Exact(product.into())),
        });
        packed.or_else(|| Batches::of(step).map(|batches| Self::Batches(batches.into())))
    }
}

/// The type of an operand, if tensor cores may multiply it.
fn operand_type(step: Step, value: ValueId) -> Option<Multiplied> {
    let tf32 = step.target.tf32 && !step.node().exact;
    let dtype = step.plan.graph[value].dtype;
    let exists = step.target.multiplies(dtype);
    Multiplied::of(dtype).filter(|&element| exists && (element != Multiplied::TF32 || tf32))
}
