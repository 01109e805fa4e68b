//! Graphs of products and convolutions, for the tests of the tensor-core kernels.

use unstall_ir::reference::testing::random_in;
use unstall_ir::*;

pub fn weights(g: &mut Graph, dtype: DType, shape: &[usize]) -> ValueId {
    // Large ones repeat themselves, since a debug build is slow to draw them.
    let (seed, count) = (g.values.len() as u64, shape.iter().product::<usize>());
    let drawn = random_in(dtype, &[count.min(65_521)], -0.3, 0.3, seed);
    let mut bytes = drawn.bytes().repeat(count.div_ceil(65_521));
    bytes.truncate(count * dtype.size());
    g.constant(Tensor::new(dtype, shape.to_vec(), bytes).unwrap())
}

/// `finish` of `x` plus a bias along its last axis.
pub fn biased(g: &mut Graph, x: ValueId, finish: impl Fn(&Graph, &[Dim], Expr) -> Expr) -> ValueId {
    let (dtype, shape) = (g[x].dtype, g[x].shape.clone());
    let bias = weights(g, dtype, &[shape[shape.len() - 1].max_value() as usize]);
    g.map(dtype, shape, |g, axes| finish(g, axes, g.at(x, axes) + g.at(bias, &axes[axes.len() - 1..])))
}

/// `x`, `[rows, depth]`, times new weights, which are stored by columns if `transposed`.
pub fn linear(g: &mut Graph, x: ValueId, columns: usize, transposed: bool) -> ValueId {
    let (dtype, depth) = (g[x].dtype, g[x].shape[1].max_value() as usize);
    let matrix = weights(g, dtype, &if transposed { [columns, depth] } else { [depth, columns] });
    let b = g.permuted(matrix, &if transposed { [1, 0] } else { [0, 1] });
    g.compute(dtype, vec![g[x].shape[0].clone(), (columns as i64).into()], Op::MatMul { a: g.operand(x), b })
}

/// Two products with up to 300 `rows`: the first has a bias and GELU, the second a bias and a residual.
pub fn feed_forward(dtype: DType, width: i64, hidden: usize) -> Graph {
    let mut g = Graph::default();
    let rows = g.dimension("rows", 0, 100, 300);
    let x = g.input("x", dtype, vec![rows, width.into()]);
    let y = linear(&mut g, x, hidden, true);
    let y = biased(&mut g, y, |_, _, y| y.unary(Unary::Gelu));
    let y = linear(&mut g, y, width as usize, false);
    let y = biased(&mut g, y, |g, axes, y| y + g.at(x, axes));
    g.output("y", y);
    g
}

/// SiLU of one product times another, which are two products or the `halves` of one.
pub fn gated(halves: bool) -> Graph {
    let mut g = Graph::default();
    let rows = g.dimension("rows", 0, 300, 300);
    let x = g.input("x", DType::F16, vec![rows.clone(), 136.into()]);
    let mut layer = |columns| {
        let y = linear(&mut g, x, columns, halves);
        biased(&mut g, y, |_, _, y| y)
    };
    let [gate, up] = if halves { [layer(208); 2] } else { [layer(104), layer(104)] };
    let y = g.map(DType::F16, vec![rows, 104.into()], |g, at| {
        let gate = g.at(gate, at);
        &gate * gate.unary(Unary::Sigmoid) * g.at(up, &[at[0].clone(), &at[1] + 104 * i64::from(halves)])
    });
    g.output("y", y);
    g
}

/// Five heads of 64 columns, whose halves are rotated by a table that is computed with the rows innermost.
pub fn rotary() -> Graph {
    let mut g = Graph::default();
    let rows = g.dimension("rows", 0, 300, 300);
    let x = g.input("x", DType::F16, vec![rows.clone(), 24.into()]);
    let angles = g.input("angles", DType::F16, vec![64.into(), rows.clone()]);
    let [cos, sin] = [Unary::Cos, Unary::Sin]
        .map(|op| g.map(DType::F16, g[angles].shape.clone(), |g, at| g.at(angles, at).unary(op)));
    let y = linear(&mut g, x, 320, true);
    let y = g.map(DType::F16, vec![rows, 5.into(), 64.into()], |g, at| {
        let of = |place: Dim| g.at(y, &[at[0].clone(), &at[1] * 64 + place]);
        let (angle, partner) = ([at[2].clone(), at[0].clone()], of((&at[2] + 32).modulo(64)));
        let partner = Expr::flag(at[2].below(32)).select(&partner.unary(Unary::Neg), &partner);
        of(at[2].clone()) * g.at(cos, &angle) + partner * g.at(sin, &angle)
    });
    g.output("y", y);
    g
}

/// A batch of products whose A is stored by columns, and whose B by rows of the depth.
pub fn transposed_activations() -> Graph {
    let mut g = Graph::default();
    let batch = g.dimension("batch", 1, 2, 2);
    let [a, b] = [("a", [72, 136]), ("b", [150, 72])].map(|(name, sides)| {
        let shape = vec![batch.clone(), sides[0].into(), sides[1].into()];
        let x = g.input(name, DType::F16, shape.clone());
        let x = g.compute(
            DType::F16,
            shape,
            Op::Norm { kind: NormKind::Rms { epsilon: 1e-5 }, axes: 1, input: g.operand(x) },
        );
        g.permuted(x, &[0, 2, 1])
    });
    let y = g.compute(DType::F16, vec![batch, 136.into(), 150.into()], Op::MatMul { a, b });
    g.output("y", y);
    g
}

/// A product over the rows of `x` whose first element is positive, under the predicate `on`.
pub fn counted_rows(usual: i64) -> Graph {
    let mut g = Graph::default();
    let (rows, on) = (g.dimension("rows", 0, 2 * usual, 300), g.dimension("on", 0, 1, 1));
    let x = g.input("x", DType::F16, vec![rows.clone(), 24.into()]);
    g.input("on", DType::F32, vec![on.clone()]);
    let mask = Operand::new(vec![rows.clone()], |axes| {
        Expr::number(DType::F32, 0.0).binary(Binary::Less, &g.at(x, &[axes[0].clone(), 0.into()]))
    });
    let (count, kept) = g.symbol("kept", Range { min: 0, opt: usual, max: 300 }, Source::Device);
    let chosen = g.compute(DType::I64, vec![kept.clone()], Op::Compact { mask, count });
    let x = g.map(DType::F16, vec![kept.clone(), 24.into()], |g, axes| {
        g.gather(x, vec![g.at(chosen, &axes[..1]), Expr::size(&axes[1])])
    });
    g.when = Some(on.clone());
    let y = linear(&mut g, x, 40, false);
    let y = biased(&mut g, y, |_, _, y| y);
    g.when = None;
    let y = g.map(DType::F16, vec![kept, 40.into()], |g, axes| {
        Expr::flag(on).select(&g.at(y, axes), &Expr::number(DType::F32, 1.0))
    });
    g.output("y", y);
    g
}

/// Taps, stride, dilation and padding along a spatial axis.
pub type Window = (i64, i64, i64, Dim);

/// A channels-last convolution with a bias and SiLU.
pub fn convolve(g: &mut Graph, x: ValueId, columns: usize, windows: &[Window], transposed: bool) -> ValueId {
    convolve_groups(g, x, (columns, 1), windows, transposed)
}

pub fn convolve_groups(g: &mut Graph, x: ValueId, size: (usize, i64), windows: &[Window], transposed: bool) -> ValueId {
    let y = convolution(g, x, size, windows, transposed);
    biased(g, y, |_, _, y| &y * y.unary(Unary::Sigmoid))
}

pub fn convolution(
    g: &mut Graph,
    x: ValueId,
    (columns, groups): (usize, i64),
    windows: &[Window],
    transposed: bool,
) -> ValueId {
    let (dtype, image) = (g[x].dtype, g.operand(x));
    let (last, mut shape) = (windows.len() + 1, image.shape.clone());
    let mut filter = vec![columns, (shape[last].max_value() / groups) as usize];
    for (size, (taps, stride, dilation, pad)) in shape[1..].iter_mut().zip(windows) {
        let overhang = (taps - 1) * dilation + 1 - 2 * pad.max_value();
        let moved = pad * 2 - 2 * pad.max_value();
        *size = match transposed {
            true => (&*size - 1) * *stride + overhang - moved,
            false => (&*size - overhang + moved).floor_div(*stride) + 1,
        }
        .maximum(0);
        filter.push(*taps as usize);
    }
    shape[last] = (columns as i64).into();
    let filter = weights(g, dtype, &filter);
    let conv = Conv {
        image,
        padding: None,
        filter: g.permuted(filter, &[0].into_iter().chain(2..=last).chain([1]).collect::<Vec<_>>()),
        strides: windows.iter().map(|window| window.1).collect(),
        dilations: windows.iter().map(|window| window.2).collect(),
        pads: windows.iter().map(|window| window.3.clone()).collect(),
        groups,
        transposed,
    };
    g.compute(dtype, shape, Op::Conv(Box::new(conv)))
}

/// The products of a transformer's layer and blocks of a residual network, for a batch of `n`.
pub fn residual_layers(dtype: DType) -> Graph {
    let mut g = Graph::default();
    let n = g.dimension("n", 1, 8, 64);
    let x = g.input("tokens", dtype, vec![n.clone(), 128.into(), 768.into()]);
    let x = g.map(dtype, vec![&n * 128, 768.into()], |g, at| {
        g.at(x, &[at[0].floor_div(128), at[0].modulo(128), at[1].clone()])
    });
    let x = biased(&mut g, x, |_, _, x| x);
    let mut y = x;
    for columns in [768, 3072, 768, 2304] {
        y = linear(&mut g, y, columns, true);
        y = biased(&mut g, y, |g, at, y| match columns {
            768 => y + g.at(x, at),
            3072 => y.unary(Unary::Gelu),
            _ => y,
        });
    }
    let mut ends = vec![y];
    let blocks: [(i64, i64, &[_]); 3] =
        [(56, 256, &[(64, 1), (64, 3), (256, 1)]), (14, 1024, &[(256, 1), (256, 3), (1024, 1)]), (7, 512, &[(512, 3)])];
    for (side, channels, layers) in blocks {
        let x = g.input(&format!("pixels{side}"), dtype, vec![n.clone(), side.into(), side.into(), channels.into()]);
        let x = biased(&mut g, x, |_, _, x| x);
        ends.push(layers.iter().fold(x, |y, &(columns, taps)| {
            let window = || (taps, 1, 1, (taps / 2).into());
            let y = convolution(&mut g, y, (columns, 1), &[window(), window()], false);
            biased(&mut g, y, |g, at, y| {
                let y = if columns as i64 == channels { y + g.at(x, at) } else { y };
                y.binary(Binary::Max, &y.like(0.0))
            })
        }));
    }
    // So that no product writes to a caller's buffer.
    for (number, y) in ends.into_iter().enumerate() {
        let op = Op::Norm { kind: NormKind::Rms { epsilon: 1e-5 }, axes: 1, input: g.operand(y) };
        let y = g.compute(dtype, g[y].shape.clone(), op);
        g.output(&format!("y{number}"), y);
    }
    g
}

/// An image `[batch, height, width, channels]`.
pub fn image(g: &mut Graph, dtype: DType, channels: i64) -> ValueId {
    let sides = [("batch", 0, 2, 3), ("height", 1, 9, 20), ("width", 1, 12, 20)];
    let sides = sides.map(|(name, min, opt, max)| g.dimension(name, min, opt, max));
    g.input("x", dtype, sides.into_iter().chain([channels.into()]).collect())
}

/// A strided 7x7 layer on 3 channels, a 3x3 one on half of its channels, and a 1x1 one that gives channels first.
pub fn stem(dtype: DType) -> Graph {
    let mut g = Graph::default();
    let x = image(&mut g, dtype, 3);
    let y = convolve(&mut g, x, 32, &[(7, 2, 1, 3.into()), (7, 2, 1, 3.into())], false);
    let half = [&g[y].shape[..3], &[16.into()]].concat();
    let y = g.map(dtype, half, |g, axes| g.at(y, &[&axes[..3], &[&axes[3] + 16]].concat()));
    let y = convolve(&mut g, y, 40, &[(3, 1, 1, 1.into()), (3, 1, 1, 1.into())], false);
    let y = convolve(&mut g, y, 5, &[(1, 1, 1, 0.into()), (1, 1, 1, 0.into())], false);
    let y = g.transpose(y, &[0, 3, 1, 2]);
    g.output("y", y);
    g
}

/// One 2-D convolution.
pub fn layer(channels: i64, columns: usize, windows: &[Window; 2], transposed: bool) -> Graph {
    let mut g = Graph::default();
    let x = image(&mut g, DType::F16, channels);
    let y = convolve(&mut g, x, columns, windows, transposed);
    g.output("y", y);
    g
}

/// A dilated 1-D convolution whose padding follows the length, from -1 to 2.
pub fn sequence() -> Graph {
    let mut g = Graph::default();
    let length = g.dimension("length", 12, 50, 140);
    let x = g.input("x", DType::F16, vec![2.into(), length.clone(), 104.into()]);
    let y = convolve(&mut g, x, 24, &[(3, 1, 4, length.modulo(4) - 1)], false);
    g.output("y", y);
    g
}

pub fn volume() -> Graph {
    let mut g = Graph::default();
    let side = g.dimension("side", 2, 5, 7);
    let x = g.input("x", DType::F16, vec![2.into(), side.clone(), 4.into(), side, 8.into()]);
    let y = convolve(&mut g, x, 16, &[(3, 1, 1, 1.into()), (2, 2, 1, 0.into()), (3, 1, 2, 2.into())], false);
    g.output("y", y);
    g
}

/// `[batch, 2, rows, depth]` times `[batch, 1, depth, columns]`, each stored with its last axes swapped if asked.
pub fn batched(dtype: DType, swapped: [bool; 2], scale: i64) -> Graph {
    let mut g = Graph::default();
    let sizes = [("batch", 1, 2, 3), ("rows", 0, 40, 130), ("depth", 0, 64, 200), ("columns", 0, 40, 130)];
    let [batch, rows, depth, columns] =
        sizes.map(|(name, min, opt, max)| g.dimension(name, min, opt * scale, max * scale));
    let mut operand = |name, heads: i64, matrix: [&Dim; 2], swapped: bool| {
        let order = if swapped { [1, 0] } else { [0, 1] };
        let stored =
            g.input(name, dtype, vec![batch.clone(), heads.into(), matrix[order[0]].clone(), matrix[order[1]].clone()]);
        Operand::new(vec![batch.clone(), 2.into(), matrix[0].clone(), matrix[1].clone()], |axes| {
            g.at(
                stored,
                &[axes[0].clone(), &axes[1] * (heads - 1), axes[2 + order[0]].clone(), axes[2 + order[1]].clone()],
            )
        })
    };
    let (a, b) = (operand("a", 2, [&rows, &depth], swapped[0]), operand("b", 1, [&depth, &columns], swapped[1]));
    let y = g.compute(dtype, vec![batch, 2.into(), rows, columns], Op::MatMul { a, b });
    g.output("y", y);
    g
}
