//! Quantises float products to 8-bit floats with no calibration: weights by column at load, activations by row in a call.

use std::collections::HashMap;

use unstall_ir::{
    Binary, Blocks, Code, Combine, DType, Dim, Encoding, Expr, Graph, Node, NormKind, Op, Operand, Reduction, Tensor,
    Unary, ValueId,
};

use crate::analysis::{Uses, as_view, node_like, typical_symbols};
use crate::{Options, Reasons};

const CODE: Code = Code::F8E4M3Fn;
/// The least scale, so that zeros have one too.
const LEAST_SCALE: f32 = 1e-30;

// These are estimates, from an H100's rated speeds.
/// Up to this many rows a product costs the reading of its weights, so only those are quantised.
const FEW_ROWS: i64 = 64;
/// The weights whose halving saves a tenth of a microsecond, and the multiplications that save half of one.
const LEAST_WEIGHTS: i64 = 1 << 18;
const LEAST_WORK: i64 = 1 << 28;
/// Unless a norm does it, quantising the rows takes a launch and a pass, which so many multiplications and columns make
/// up for.
const WORK_TO_MEASURE: i64 = 1 << 32;
const COLUMNS_TO_MEASURE: i64 = 1536;
/// So do fewer columns with this depth. At 12,288 x 4,096 x 1,024, fp8 saves 80 µs, and the pass moves 150 MB.
const DEEP: [i64; 2] = [1024, 2048];

/// What is done to a product's first matrix.
#[derive(Clone, Copy)]
enum Rows {
    Floats,
    Codes,
}

/// Leaves each chosen product with encoded weights, and with a `Dequantiser` if its rows are quantised too.
pub fn quantise(graph: &mut Graph, options: &Options, reasons: &Reasons) {
    let uses = Uses::of(graph);
    let chooser = Chooser::new(graph, &uses, options);
    let choose = |node: &Node| {
        let is_float = node.op.matrices() > 0 && graph.sum_type(node) == DType::F32;
        is_float.then(|| chooser.choose(node))?.inspect_err(|why| reasons.note(node, why)).ok()
    };
    let chosen: Vec<_> = graph.nodes.iter().map(choose).collect();
    let (mut weights, mut rows) = (HashMap::new(), HashMap::new());
    for (mut node, chosen) in std::mem::take(&mut graph.nodes).into_iter().zip(chosen) {
        // Codes may serve again, unless what they were made from can change.
        if matches!(node.op, Op::LoopStart { .. } | Op::LoopEnd) || uses.last_change(graph, &node).is_some() {
            rows.clear();
        }
        let like = node.clone();
        if let (Some((how, axis)), Op::MatMul { a, b }) = (chosen, &mut node.op)
            && let Some((floats, index)) = as_view(&b.expr)
            && let Some(tensor) = graph[floats].constant.clone()
        {
            let codes = *weights.entry((floats, axis)).or_insert_with(|| graph.constant(by_column(tensor, axis)));
            b.expr = graph.at(codes, &index);
            if let Rows::Floats = how {
                reasons.note(&like, "its weights alone gain from 8 bits");
            } else {
                a.expr = rows.entry((a.clone(), like.when.clone())).or_insert_with(|| by_row(graph, &like, a)).clone();
            }
        }
        graph.nodes.push(node);
    }
}

struct Chooser<'a> {
    graph: &'a Graph,
    options: &'a Options,
    typical: Vec<i64>,
    /// By value: whether it is a norm's result, but for factors and shifts that rows share.
    normed: Vec<bool>,
    before_product: Vec<bool>,
}

impl<'a> Chooser<'a> {
    fn new(graph: &'a Graph, uses: &Uses, options: &'a Options) -> Self {
        let [mut normed, mut before_product] = [(); 2].map(|()| vec![false; graph.values.len()]);
        for node in &graph.nodes {
            let Some(value) = uses.defined_by(graph, node) else { continue };
            let is_as_large = |&read: &ValueId| graph[read].elements() == graph[value].elements();
            let mut reads = node.reads().into_iter().filter(is_as_large);
            normed[value.index()] = match node.op {
                Op::Norm { kind, .. } => matches!(kind, NormKind::Standard { .. } | NormKind::Rms { .. }),
                Op::Map => reads.next().is_some_and(|only| normed[only.index()]) && reads.next().is_none(),
                _ => false,
            };
        }
        for node in graph.nodes.iter().rev() {
            if node.op.matrices() > 0 || node.writes().iter().any(|value| before_product[value.index()]) {
                node.reads().into_iter().for_each(|value| before_product[value.index()] = true);
            }
        }
        Self { graph, options, typical: typical_symbols(graph), normed, before_product }
    }

    /// What to do to the rows, and the axis of the weights' tensor that the columns run along.
    fn choose(&self, node: &Node) -> Result<(Rows, usize), &'static str> {
        let Op::MatMul { a, b } = &node.op else { return Err("only matrix products are quantised at load") };
        let (graph, last) = (self.graph, node.shape.len() - 1);
        let weights = as_view(&b.expr).filter(|_| b.expr.axis_mask().trailing_zeros() as usize >= last - 1);
        let weights = weights.and_then(|(value, index)| Some((graph[value].constant.as_ref()?, index)));
        let (weights, index) = weights.ok_or("its second matrix is not weights")?;
        let (rows, _) = as_view(&a.expr).filter(|_| weights.encoding().is_none()).ok_or("it is quantised already")?;
        let mut along = (0..index.len()).filter(|&axis| index[axis].axis_mask() >> last != 0);
        let axis = along.next().filter(|&axis| index[axis].axis_mask() == 1 << last && along.next().is_none());
        let axis = axis.ok_or("its columns are no axis of its weights")?;
        if node.exact || !node.writes().iter().any(|value| self.before_product[value.index()]) {
            return Err("its results are the model's own, with no later product to even out their errors");
        }

        let size = |dims: &[Dim]| Dim::product(dims).eval(&self.typical, &[]);
        let (count, columns, elements) =
            (size(&node.shape[..last]), size(&node.shape[last..]), size(&b.shape[last - 1..]));
        let (work, dtype) = (count.saturating_mul(elements), DType::Code(CODE));
        let multiplies = self.options.eight_bit.contains(&dtype)
            && self.options.formats.is_some_and(|formats| formats(graph, node, dtype).eight_bit);
        let is_wide = columns >= COLUMNS_TO_MEASURE || columns >= DEEP[0] && elements / columns >= DEEP[1];
        let how = match () {
            () if count <= FEW_ROWS && elements >= LEAST_WEIGHTS => Rows::Floats,
            () if count <= FEW_ROWS || work < LEAST_WORK => return Err("it is too small to gain from 8 bits"),
            () if !multiplies => return Err("the device does not multiply its type"),
            () if self.normed[rows.index()] || work >= WORK_TO_MEASURE && is_wide => Rows::Codes,
            () => return Err("finding the scales of its rows would cost more than 8 bits save"),
        };
        Ok((how, axis))
    }
}

/// Weights with a scale for each position along one axis.
fn by_column(weights: Tensor, axis: usize) -> Tensor {
    let (shape, dtype) = (weights.shape().to_vec(), DType::Code(CODE));
    let (mut largest, inner) = (vec![0.0f32; shape[axis]], shape[axis + 1..].iter().product());
    for matrix in weights.to_f32().chunks(largest.len() * inner) {
        match inner {
            1 => largest.iter_mut().zip(matrix).for_each(|(most, x)| *most = most.max(x.abs())),
            _ => (largest.iter_mut().zip(matrix.chunks(inner)))
                .for_each(|(most, run)| *most = run.iter().fold(*most, |most, x| most.max(x.abs()))),
        }
    }
    largest.iter_mut().for_each(|most| *most = (*most / CODE.range().1).max(LEAST_SCALE));
    let (ones, mut listed) = (vec![1; shape.len()], vec![1; shape.len()]);
    listed[axis] = shape[axis];
    let (scales, zeros) = (Tensor::from_f32(listed, &largest), Tensor::from_f32(ones.clone(), &[0.0]));
    let blocks = Blocks { sizes: ones, groups: None, scales, zeros };
    let codes = blocks.quantised(weights.clone(), dtype, DType::F32, true);
    Tensor::encoded(weights.dtype(), Encoding { codes, levels: None, blocks })
}

/// Adds the nodes that quantise a product's first matrix, and gives what then stands for it.
fn by_row(graph: &mut Graph, product: &Node, a: &Operand) -> Expr {
    let (dtype, outer) = (DType::Code(CODE), a.shape.len() - 1);
    let largest = Expr::result(DType::F32);
    let scale = (&largest / largest.like(CODE.range().1.into())).binary(Binary::Max, &largest.like(LEAST_SCALE.into()));
    let mut define = |dtype: DType, shape: &[Dim], op: Op, expr: Expr| {
        let value: ValueId = graph.value(dtype, shape.to_vec());
        graph.nodes.push(node_like(graph, product, op, value, expr));
        graph.at(value, &Dim::axes(&a.shape)[..shape.len()])
    };
    let input = Operand { expr: a.expr.unary(Unary::Abs), ..a.clone() };
    let scale =
        define(DType::F32, &a.shape[..outer], Op::Reduce { kind: Reduction::Combine(Combine::Max), input }, scale);
    let codes = define(dtype, &a.shape, Op::Map, (&a.expr * (scale.like(1.0) / &scale)).encoded(CODE, true));
    codes.decoded(dtype) * scale
}
