//! Layers of convolutional networks at the sizes that they are deployed at, for fitting estimates. Their shapes are fixed, and
//! their one size is unused.

use unstall_ir::{Binary, Combine, DType, Dim, Graph, NormKind, Op, Reduction, Unary, ValueId};

use crate::depthwise::{self, normalised};
use crate::eight_bit::{self, quantised};
use crate::gemm_graphs::{Window, convolve, convolve_groups, weights};
use crate::graphs::{emit, emit_reduction, shape};

/// Adds a layer between two norms, which keep its tensors in the arena and leave the caches as a network would.
fn add(g: &mut Graph, shape: Vec<Dim>, layer: impl FnOnce(&mut Graph, ValueId) -> ValueId) {
    let x = g.input("x", DType::F16, shape);
    let x = normalised(g, x);
    let y = layer(g, x);
    let y = normalised(g, y);
    emit(g, y);
}

pub fn group_norms() -> Graph {
    let mut g = Graph::default();
    g.dimension("n", 1, 1, 1);
    for (images, pixels, groups, group) in
        [(2, 256, 32, 40), (2, 4096, 32, 10), (1, 262_144, 32, 4), (1, 32000, 512, 1)]
    {
        let whole = shape![images, pixels, groups * group];
        add(&mut g, whole.clone(), |g, x| {
            let x = g.reshape(x, shape![whole[0], pixels, groups, group]);
            let input = g.permuted(x, &[0, 2, 1, 3]);
            let kind = NormKind::Standard { epsilon: 1e-5 };
            let y = g.compute(DType::F32, input.shape.clone(), Op::Norm { kind, axes: 2, input });
            let [scale, bias] = [(); 2].map(|()| weights(g, DType::F32, &[(groups * group) as usize]));
            g.map(DType::F16, whole, |g, at| {
                let y = g.at(y, &shape![at[0], at[2].floor_div(group), at[1], at[2].modulo(group)]);
                let y = y * g.at(scale, &at[2..]) + g.at(bias, &at[2..]);
                y.unary(Unary::Sigmoid) * y
            })
        });
    }
    g
}

/// Convolutions of few channels.
pub fn narrow_convolutions() -> Graph {
    let mut g = Graph::default();
    g.dimension("n", 1, 1, 1);
    // The images, their extents and channels, then the columns, taps, stride and dilation.
    let layers: [(i64, &[i64], _, _, _); 5] = [
        (1, &[128_000], 32, 32, [11, 1, 3]),
        (1, &[8_000], 128, 128, [7, 1, 5]),
        (2, &[184, 320], 16, 16, [3, 1, 1]),
        (1, &[40, 40], 64, 64, [3, 1, 1]),
        (32, &[56, 56], 64, 64, [3, 1, 1]),
    ];
    for (images, extents, channels, columns, [taps, stride, dilation]) in layers {
        let windows: Vec<Window> = vec![(taps, stride, dilation, (taps / 2 * dilation).into()); extents.len()];
        let shape = [shape![images], extents.iter().map(|&size| size.into()).collect(), shape![channels]].concat();
        add(&mut g, shape, |g, x| convolve(g, x, columns, &windows, false));
    }
    g
}

pub fn filters() -> Graph {
    let mut g = Graph::default();
    g.dimension("n", 1, 1, 1);
    for (images, side, channels, taps, stride) in
        [(32, 56, 96, 7, 1), (32, 112, 96, 3, 2), (32, 14, 672, 5, 1), (1, 32, 1280, 3, 1)]
    {
        depthwise::add_layer(&mut g, DType::F16, shape![images, side, side], channels, [taps, stride, 1]);
    }
    g
}

/// The images, their side and channels, then the groups, taps and stride.
type Layer = [i64; 6];

const GROUPED: [Layer; 8] = [
    [32, 14, 576, 24, 3, 1],
    [32, 28, 216, 9, 3, 1],
    [32, 112, 72, 3, 3, 2],
    [32, 28, 256, 32, 3, 1],
    [32, 14, 512, 32, 3, 1],
    [32, 14, 448, 8, 3, 1],
    [32, 14, 896, 8, 3, 1],
    [1, 14, 432, 9, 3, 1],
];
const DEPTHWISE: [Layer; 7] = [
    [32, 112, 32, 32, 3, 1],
    [32, 112, 96, 96, 3, 2],
    [32, 56, 144, 144, 5, 2],
    [32, 14, 672, 672, 5, 1],
    [32, 7, 1152, 1152, 5, 1],
    [32, 56, 96, 96, 7, 1],
    [1, 28, 240, 240, 3, 1],
];

pub fn grouped_convolutions() -> Graph {
    let mut g = Graph::default();
    g.dimension("n", 1, 1, 1);
    for [images, side, channels, groups, taps, stride] in GROUPED {
        let windows = vec![(taps, stride, 1, (taps / 2).into()); 2];
        let size = (channels as usize, groups);
        add(&mut g, shape![images, side, side, channels], |g, x| convolve_groups(g, x, size, &windows, false));
    }
    g
}

/// Grouped and depthwise layers from codes to codes.
pub fn eight_bit_convolutions() -> Graph {
    let mut g = Graph::default();
    g.dimension("n", 1, 1, 1);
    for [images, side, channels, groups, taps, stride] in GROUPED.into_iter().chain(DEPTHWISE) {
        let x = g.input("x", DType::F32, shape![images, side, side, channels]);
        let (shape, op) = eight_bit::convolve(&mut g, x, DType::I8, [channels, groups, taps, stride]);
        let sums = g.compute(DType::I32, shape.clone(), op);
        let [scale, bias] = [(); 2].map(|()| weights(&mut g, DType::F32, &[channels as usize]));
        let y = g.map(DType::I8, shape, |g, at| {
            let y = g.at(sums, at).cast(DType::F32) * g.at(scale, &at[3..]) + g.at(bias, &at[3..]);
            quantised(y.binary(Binary::Max, &y.like(0.0)), DType::I8, 0.0)
        });
        let input = g.operand(y);
        emit_reduction(&mut g, DType::I8, Reduction::Combine(Combine::Max), input, 1);
    }
    g
}
