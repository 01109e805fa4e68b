//! Squeeze and excitation scales each channel of an image by a factor that comes from the whole image, so no epilogue
//! can apply it. Where a product follows, the factors scale its weights instead, which are far fewer than the pixels.

use unstall_ir::{Binary, Dim, Expr, Graph, Kind, Node, Op, Operand};

use super::Weights;
use crate::analysis::{Uses, add_origins, as_view, node_like, typical_symbols};

/// Each image gets weights of its own if it has this many pixels for each of their columns.
const PIXELS_PER_COLUMN: i64 = 8;

/// A product's first matrix as an image times factors, which vary along the depth and the first `batch_axes` axes.
struct Scaled {
    image: Expr,
    factor: Expr,
    batch_axes: usize,
    /// The position of the map.
    map: usize,
}

/// Says whether it changed anything. Only products in 16 bits are quick without packed weights, so unless the plan is
/// `narrowed` the model must have those itself.
pub fn scale_weights(graph: &mut Graph, narrowed: bool) -> bool {
    let (uses, typical) = (Uses::of(graph), typical_symbols(graph));
    let found: Vec<Option<Scaled>> =
        (0..graph.nodes.len()).map(|at| scaled(graph, &uses, &typical, at, narrowed)).collect();
    let (changes, old) = (found.iter().any(Option::is_some), std::mem::take(&mut graph.nodes));
    for (node, found) in old.iter().zip(found) {
        match found {
            Some(scaled) => {
                let mut node = node.clone();
                add_origins(&mut node.origins, &old[scaled.map].origins);
                replace(graph, &node, &scaled);
            }
            None => graph.nodes.push(node.clone()),
        }
    }
    changes
}

fn scaled(graph: &Graph, uses: &Uses, typical: &[i64], position: usize, narrowed: bool) -> Option<Scaled> {
    let node = &graph.nodes[position];
    let Op::MatMul { a, b } = &node.op else { return None };
    let (last, (value, index)) = (node.shape.len() - 1, as_view(&a.expr)?);
    let (&[map], [_]) = (&uses.writers[value.index()][..], &uses.readers[value.index()][..]) else { return None };
    let is_plain = |at: usize| {
        let own = &graph.nodes[at];
        uses.defined_by(graph, own).is_some() && uses.last_change(graph, own).is_none() && !graph.keeps(own)
    };
    let suits =
        graph.nodes[map].op == Op::Map && is_plain(map) && is_plain(position) && graph.nodes[map].when == node.when;
    (suits && (narrowed || graph[value].dtype.is_narrow()) && b.expr.axis_mask().trailing_zeros() as usize >= last - 1)
        .then_some(())?;
    Weights::constant(graph, b)?;
    let product = graph.nodes[map].stores[0].expr.substitute(&index);
    let Kind::Binary(Binary::Mul, left, right) = product.kind() else { return None };
    [(left, right), (right, left)].into_iter().find_map(|(image, factor)| {
        let (source, _) = as_view(image).filter(|(source, _)| graph[*source].dtype == graph[value].dtype)?;
        let batch_axes = (factor.axis_mask() & !(1 << last)).checked_ilog2().map_or(0, |axis| axis as usize + 1);
        let [pixels, columns] =
            [&Dim::product(&node.shape[batch_axes..last]), &node.shape[last]].map(|size| size.eval(typical, &[]));
        // Otherwise the image's writer can wait for the factors, and apply them itself.
        let ready = factor.reads().into_iter().flat_map(|read| &uses.writers[read.index()]).max()?;
        let is_late = uses.readers[source.index()].iter().any(|reader| reader <= ready);
        (is_late && batch_axes < last && pixels >= PIXELS_PER_COLUMN * columns).then(|| Scaled {
            image: image.clone(),
            factor: factor.clone(),
            batch_axes,
            map,
        })
    })
}

/// Appends the scaled weights, a product for each image, and a view of its result in the node's shape.
fn replace(graph: &mut Graph, node: &Node, Scaled { image, factor, batch_axes, .. }: &Scaled) {
    let Op::MatMul { a, b } = &node.op else { return };
    let (last, result) = (node.shape.len() - 1, node.stores[0].value);
    let (batch, pixels) = node.shape[..last].split_at(*batch_axes);
    let (rows, depth, columns) = (Dim::product(pixels), &a.shape[last], &node.shape[last]);
    let batched = |sides: [&Dim; 2]| [batch, &sides.map(Dim::clone)].concat();
    let origin = vec![Dim::from(0); pixels.len()];

    let dtype = graph[a.expr.reads()[0]].dtype;
    let weights = graph.value(dtype, batched([columns, depth]));
    let scaled = Operand::new(batched([columns, depth]), |at| {
        let (images, [column, k]) = at.split_last_chunk().expect("it has two more axes");
        let weight = b.expr.substitute(&[images, &origin[1..], &[k.clone(), column.clone()]].concat());
        weight * factor.substitute(&[images, &origin, std::slice::from_ref(k)].concat())
    });
    let scale = node_like(graph, node, Op::Map, weights, scaled.expr);

    let a = Operand::new(batched([&rows, depth]), |at| {
        let (images, [row, k]) = at.split_last_chunk().expect("it has two more axes");
        image.substitute(&[images, &Dim::unflatten(row, pixels), std::slice::from_ref(k)].concat())
    });
    let order: Vec<usize> = (0..batch.len()).chain([batch.len() + 1, batch.len()]).collect();
    let (op, dtype) = (Op::MatMul { a, b: graph.permuted(weights, &order) }, graph[result].dtype);
    let sums = graph.value(dtype, batched([&rows, columns]));
    let product = node_like(graph, node, op, sums, Expr::result(dtype));

    let at = Dim::axes(&node.shape);
    let sum = graph
        .at(sums, &[&at[..batch.len()], &[Dim::flatten(&at[batch.len()..last], pixels), at[last].clone()]].concat());
    let expr = node.stores[0].expr.replace(|part| if *part.kind() == Kind::Result { sum.clone() } else { part });
    let view = node_like(graph, node, Op::Map, result, expr);
    graph.nodes.extend([scale, product, view]);
}
