//! A convolution with many taps and a few outputs would leave most columns of a tensor core's tile empty, and load
//! each pixel for every tap. So one product gives what each pixel adds through each tap, and a reduction sums those.

use unstall_ir::{Combine, Conv, DType, Dim, Expr, Graph, Node, Op, Operand, Reduction};

use crate::analysis::node_like;

/// Estimates of where it pays: the taps, the most outputs, and the channels for each output.
const FEWEST_TAPS: i64 = 25;
const MOST_OUTPUTS: i64 = 4;
const CHANNELS_PER_OUTPUT: i64 = 16;

/// It follows `layout`, since the parts must lie tap by tap for the reduction to read them in order.
pub fn sum_taps_last(graph: &mut Graph) {
    for node in std::mem::take(&mut graph.nodes) {
        match &node.op {
            Op::Conv(conv) if is_thin(graph, conv) => divide(graph, &node, conv),
            _ => graph.nodes.push(node),
        }
    }
}

fn is_thin(graph: &Graph, conv: &Conv) -> bool {
    let sizes: Option<Vec<i64>> = conv.filter.shape.iter().map(Dim::as_const).collect();
    let Some([outputs, taps @ .., channels]) = sizes.as_deref() else { return false };
    conv.strides.iter().chain([&conv.groups]).all(|&number| number == 1)
        && !conv.transposed
        && graph.factor_type(&conv.image) == DType::F32
        && conv.filter.view().is_some_and(|view| graph[view.value].constant.is_some())
        && (1..=MOST_OUTPUTS).contains(outputs)
        && taps.iter().product::<i64>() >= FEWEST_TAPS
        && *channels >= CHANNELS_PER_OUTPUT * outputs
}

fn divide(graph: &mut Graph, node: &Node, conv: &Conv) {
    let last = node.shape.len() - 1;
    let (pixels, filters) = (&conv.image.shape[..last], &conv.filter.shape[..last]);
    let (columns, stored) = ([Dim::product(filters)], [filters, pixels].concat());
    let b = Operand::new([&pixels[..last - 1], &conv.image.shape[last..], &columns].concat(), |at| {
        conv.filter.expr.substitute(&[Dim::unflatten(&at[last], filters), vec![at[last - 1].clone()]].concat())
    });
    let parts = graph.value(DType::F32, [&columns, pixels].concat());
    let mut product = node_like(graph, node, Op::MatMul { a: conv.image.clone(), b }, parts, Expr::result(DType::F32));
    (product.shape, product.exact) = ([pixels, &columns].concat(), node.exact);
    let mut at = Dim::axes(&product.shape);
    at.rotate_right(1);
    product.stores[0].offset = Dim::flatten(&at, &graph[parts].shape);

    let input = Operand::new([&node.shape, &filters[1..]].concat(), |at| {
        let (mut pixel, mut inside) = (at[..last].to_vec(), Dim::from(1));
        for axis in 1..last {
            pixel[axis] = &at[axis] + &at[last + axis] * conv.dilations[axis - 1] - &conv.pads[axis - 1];
            inside = inside.minimum(Dim::from(-1).below(&pixel[axis])).minimum(pixel[axis].below(&pixels[axis]));
        }
        let part = Expr::load(parts, DType::F32, Dim::flatten(&[&at[last..], &pixel].concat(), &stored), None);
        Expr::flag(inside).select(&part, &part.like(0.0))
    });
    let sum = Node { op: Op::Reduce { kind: Reduction::Combine(Combine::Sum), input }, exact: false, ..node.clone() };
    graph.nodes.extend([product, sum]);
}
