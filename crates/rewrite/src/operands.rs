//! Gives each product the matrices that its kernels take, copying where memory is not already so.
//! Most copies end up as the epilogue of the node before them.

use std::collections::HashMap;

use unstall_ir::{Attention, Conv, DType, Dim, Expr, Graph, Kind, Node, Op, Operand, Store, View};

use crate::analysis::{Uses, node_like, weight};
use crate::fuse::dense_order;
use crate::layout::permute;
use crate::{Options, fold};

/// The most parts of what a copy takes in.
const MAX_WEIGHT: usize = 100;

/// What a product's kernels need of the matrices that are not constant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Format {
    /// None is a caller's buffer, whose address changes from call to call.
    pub fixed_address: bool,
    /// Rows are contiguous, and start at multiples of this many elements:
    ///
    /// - `a` of a `MatMul` with one constant `b` has the strides `[pitch, 1]`, with a static pitch. Its depth may be any
    ///   number;
    /// - both matrices of any other `MatMul` are contiguous along their rows or their columns;
    /// - the image of a `Conv` is dense, except that its pixels may lie a static pitch apart. Its channels are such a
    ///   multiple too, with zeros added to them and to the filter;
    /// - `q`, `k` and `v` of `Attention` may have any strides that are such multiples.
    pub alignment: Option<i64>,
    /// The kernels take the product in the 8-bit type that was asked about. Otherwise it stays one of floats.
    pub eight_bit: bool,
}

/// The format for a product whose matrices will be stored in this type.
pub type Formats = fn(&Graph, &Node, DType) -> Format;

pub fn fit_operands(graph: &mut Graph, options: &Options) {
    let uses = Uses::of(graph);
    let mut fitter = Fitter { graph, uses, copies: HashMap::new(), dtype: DType::F32, format: Format::default() };
    for (position, mut node) in std::mem::take(&mut fitter.graph.nodes).into_iter().enumerate() {
        if node.op.matrices() > 0 {
            // A copy may serve again, unless what it was made from can change.
            if !fitter.uses.loops[position].is_empty() || fitter.uses.last_change(fitter.graph, &node).is_some() {
                fitter.copies.clear();
            }
            fitter.dtype = product_type(fitter.graph, &node, options);
            fitter.format =
                options.formats.map(|formats| formats(fitter.graph, &node, fitter.dtype)).unwrap_or_default();
            let like = node.clone();
            match &mut node.op {
                Op::Conv(conv) => fitter.conv(&like, conv),
                Op::Attention(attention) => fitter.attention(&like, attention),
                _ => fitter.matmul(&mut node),
            }
        }
        if node.op == Op::LoopEnd {
            fitter.copies.clear();
        }
        fitter.graph.nodes.push(node);
    }
}

/// The type that the product's matrices are stored in.
fn product_type(graph: &Graph, node: &Node, options: &Options) -> DType {
    let matrices = &node.op.operands()[..node.op.matrices()];
    let computed = graph.factor_type(matrices[0]);
    if computed.size() == 1 {
        return computed;
    }
    let mut stored = matrices.iter().flat_map(|matrix| matrix.expr.reads()).map(|value| graph[value].dtype);
    let own = stored.next().filter(|&first| first.is_narrow() && stored.all(|other| other == first));
    own.or(options.narrow.filter(|_| computed == DType::F32 && !node.exact)).unwrap_or(computed)
}

struct Fitter<'a> {
    graph: &'a mut Graph,
    uses: Uses,
    copies: HashMap<(Operand, Dim, DType, Dim), Operand>,
    /// Of the product in hand.
    dtype: DType,
    format: Format,
}

fn rounded_up(dim: &Dim, lanes: i64) -> Dim {
    dim.ceil_div(lanes) * lanes
}

/// Whether consecutive elements along the last axis are neighbours.
fn contiguous(operand: &Operand, view: &View) -> bool {
    operand.shape.last().is_some_and(|extent| extent.is(1)) || view.strides.last().is_some_and(|stride| stride.is(1))
}

/// The operand with zeros after its last axis, up to a multiple of `lanes`.
fn zero_padded(operand: &Operand, lanes: i64) -> Operand {
    let last = operand.shape.len() - 1;
    let mut shape = operand.shape.clone();
    shape[last] = rounded_up(&shape[last], lanes);
    Operand::new(shape, |axes| {
        Expr::flag(axes[last].below(&operand.shape[last]))
            .select(&operand.expr.substitute(axes), &operand.expr.like(0.0))
    })
}

impl Fitter<'_> {
    fn is_constant(&self, operand: &Operand) -> bool {
        operand.expr.reads().into_iter().all(|value| self.graph[value].constant.is_some())
    }

    /// Leaves an operand alone if it is a view in the right type that `suits`. Otherwise it becomes a dense copy,
    /// whose rows lie `pitch` apart.
    fn fit(&mut self, like: &Node, operand: &mut Operand, pitch: &Dim, suits: impl Fn(&Operand, &View) -> bool) {
        let fits = operand.view().is_some_and(|view| {
            let (value, is_port) = (&self.graph[view.value], self.uses.ports.get(view.value.index()) == Some(&true));
            // Attention has kernels that take a state's address from the call.
            let is_port = is_port && !(matches!(like.op, Op::Attention(_)) && self.graph.is_state(view.value));
            // Weights are narrowed by whoever packs them.
            let is_weight = value.constant.is_some() && !matches!(like.op, Op::Attention(_));
            (value.dtype == self.dtype || is_weight) && !(self.format.fixed_address && is_port) && suits(operand, &view)
        });
        if fits {
            return;
        }
        // Unsigned codes are multiplied by signed weights.
        let dtype = if operand.expr.dtype() == DType::I8 { DType::I8 } else { self.dtype };
        let key = (operand.clone(), pitch.clone(), dtype, like.when.clone());
        if !self.copies.contains_key(&key) {
            let mut stored = operand.shape.clone();
            stored.pop();
            stored.push(pitch.clone());
            let value = self.graph.value(dtype, stored.clone());
            let offset = Dim::flatten(&Dim::axes(&operand.shape), &stored);
            let mut copy = node_like(self.graph, like, Op::Map, value, operand.expr.clone());
            copy.shape = operand.shape.clone();
            copy.stores[0].offset = offset.clone();
            if stored != operand.shape || !fold::evaluate(self.graph, &copy) {
                self.graph.nodes.push(copy);
            }
            let expr = Expr::load(value, dtype, offset, None);
            self.copies.insert(key.clone(), Operand { shape: operand.shape.clone(), expr });
        }
        *operand = self.copies[&key].clone();
    }

    fn fit_dense(&mut self, like: &Node, operand: &mut Operand, suits: impl Fn(&Operand, &View) -> bool) {
        let pitch = operand.shape[operand.shape.len() - 1].clone();
        self.fit(like, operand, &pitch, suits);
    }

    fn matmul(&mut self, node: &mut Node) {
        let like = node.clone();
        let Op::MatMul { a, b } = &mut node.op else { return };
        let rank = node.shape.len();
        let depth = a.shape[rank - 1].clone();
        if b.expr.axis_mask() & ((1 << (rank - 2)) - 1) != 0 || !self.is_constant(b) {
            let lanes = self.format.alignment.unwrap_or(1);
            for side in [a, b] {
                let pitch = rounded_up(&side.shape[rank - 1], lanes);
                self.fit(&like, side, &pitch, |_, view| {
                    let near = (rank - 2..rank).find(|&axis| view.strides[axis].is(1));
                    let others = view.strides.iter().enumerate().filter(|(axis, _)| Some(*axis) != near);
                    let starts = others.map(|(_, stride)| stride).chain([&view.offset]);
                    lanes == 1 || near.is_some() && { starts }.all(|start| start.is_multiple_of(lanes))
                });
            }
            return;
        }

        // One matrix of weights serves every batch, so the batch is just more rows.
        let (rows, columns) = (&like.shape[..rank - 1], &like.shape[rank - 1]);
        let merge = |axes: &[Dim]| [Dim::unflatten(&axes[0], rows), vec![axes[1].clone()]].concat();
        let merged =
            |a: &Operand| Operand::new(vec![Dim::product(rows), depth.clone()], |axes| a.expr.substitute(&merge(axes)));
        let alignment = self.format.alignment;
        let pitch = rounded_up(&depth, alignment.unwrap_or(1));
        // A copy keeps the batch axes, which lets it fuse with the node that wrote the matrix.
        self.fit(&like, a, &pitch, |a, _| {
            let a = merged(a);
            a.view().is_some_and(|view| {
                alignment.is_none_or(|lanes| {
                    let pitch = &view.strides[0];
                    let apart = pitch.as_const().is_some() && pitch.is_multiple_of(lanes) && depth.at_most(pitch);
                    contiguous(&a, &view) && view.offset.is_multiple_of(lanes) && (a.shape[0].is(1) || apart)
                })
            })
        });
        *a = match (merged(a), a.view()) {
            // The rows of a copy are evenly spaced, even where the algebra cannot cancel the merged index.
            (rows, Some(copy)) if rows.view().is_none() => {
                Operand::new(rows.shape, |axes| Expr::load(copy.value, self.dtype, &axes[0] * &pitch + &axes[1], None))
            }
            (rows, _) => rows,
        };
        *b = Operand::new(vec![depth.clone(), columns.clone()], |axes| {
            b.expr.substitute(&[&vec![Dim::from(0); rank - 2], axes].concat())
        });
        self.fit_dense(&like, b, |_, _| true);

        node.shape = vec![Dim::product(rows), columns.clone()];
        let index = merge(&Dim::axes(&node.shape));
        for Store { offset, expr, .. } in &mut node.stores {
            (*offset, *expr) = (offset.substitute(&index), expr.substitute(&index));
        }
    }

    /// The same in terms of the model's inputs, if only maps lie between. A copy that pads a few channels then writes
    /// whole pixels in one pass, where the last map would write a part of each and another one the zeros.
    fn of_inputs(&self, like: &Node, expr: &Expr) -> Option<Expr> {
        let mut possible = true;
        let found = expr.replace(|part| match part.kind() {
            Kind::Load { value, .. } if self.uses.writers.get(value.index()).is_none_or(Vec::is_empty) => part,
            Kind::Load { .. } => {
                self.stored(like, &part).and_then(|own| self.of_inputs(like, &own)).unwrap_or_else(|| {
                    possible = false;
                    part
                })
            }
            _ => part,
        });
        (possible && weight(&found) <= MAX_WEIGHT).then_some(found)
    }

    /// What a map has stored where this load reads, if no other node needs that.
    fn stored(&self, like: &Node, load: &Expr) -> Option<Expr> {
        let Kind::Load { value, offset, indirect: None } = load.kind() else { return None };
        let ([_], [_]) = (&self.uses.writers[value.index()][..], &self.uses.readers[value.index()][..]) else {
            return None;
        };
        let map = self.graph.nodes.iter().rfind(|node| node.writes().contains(value))?;
        let is_plain = map.op == Op::Map && map.when == like.when && self.uses.last_change(self.graph, map).is_none();
        let [store] = &map.stores[..] else { return None };
        (is_plain && !self.uses.ports[value.index()] && map.reads().into_iter().all(|read| !self.graph.is_state(read)))
            .then_some(())?;
        let order = dense_order(&store.offset, &map.shape, &self.graph[*value].elements())?;
        let mut index = vec![Dim::from(0); map.shape.len()];
        order.iter().zip(Dim::unflatten(offset, &permute(&map.shape, &order))).for_each(|(&axis, at)| index[axis] = at);
        Some(store.expr.substitute(&index))
    }

    fn conv(&mut self, like: &Node, conv: &mut Conv) {
        let (channels, alignment) = (&conv.image.shape[conv.image.shape.len() - 1], self.format.alignment);
        if let Some(lanes) = alignment.filter(|&lanes| !channels.is_multiple_of(lanes)) {
            conv.image.expr = self.of_inputs(like, &conv.image.expr).unwrap_or_else(|| conv.image.expr.clone());
            (conv.image, conv.filter) = (zero_padded(&conv.image, lanes), zero_padded(&conv.filter, lanes));
        }
        self.fit_dense(like, &mut conv.filter, |_, _| true);
        self.fit_dense(like, &mut conv.image, |image, view| {
            let Some(lanes) = alignment else { return true };
            let pixels = &image.shape[..image.shape.len() - 1];
            let strides =
                || pixels.iter().zip(&view.strides).zip(Dim::strides(pixels)).filter(|((extent, _), _)| !extent.is(1));
            let regular = strides().next_back().is_none_or(|((_, pitch), _)| {
                pitch.as_const().is_some_and(|pitch| pitch > 0 && pitch % lanes == 0)
                    && strides().all(|((_, stride), dense)| *stride == dense * pitch)
            });
            contiguous(image, view) && view.offset.is_multiple_of(lanes) && regular
        });
    }

    fn attention(&mut self, like: &Node, attention: &mut Attention) {
        let alignment = self.format.alignment;
        for operand in [&mut attention.q, &mut attention.k, &mut attention.v] {
            self.fit_dense(like, operand, |operand, view| {
                let starts = || view.strides[..3].iter().chain([&view.offset]);
                alignment.is_none_or(|lanes| contiguous(operand, view) && starts().all(|at| at.is_multiple_of(lanes)))
            });
        }
    }
}
