//! Convolutions that filter each channel by itself.

use unstall_cuda_kernels::families::depthwise::Depthwise;
use unstall_cuda_kernels::launch::Target;
use unstall_ir::reference::testing::random;
use unstall_ir::{Conv, DType, Dim, Graph, NormKind, Op, Unary, ValueId};

use crate::graphs::{calls, emit, setup, shape};
use crate::harness::sample_rig;

/// A norm before and after the layer keeps its tensors in the arena, where their alignment is known.
pub fn normalised(g: &mut Graph, x: ValueId) -> ValueId {
    let norm = Op::Norm { kind: NormKind::Rms { epsilon: 1.0 }, axes: 1, input: g.operand(x) };
    g.compute(g[x].dtype, g[x].shape.clone(), norm)
}

/// Adds a layer from an input to an output. It has a bias and an activation, or with a dilation its input added.
/// `sizes` are the batch and the extents.
pub fn add_layer(g: &mut Graph, dtype: DType, sizes: Vec<Dim>, channels: i64, [taps, stride, dilation]: [i64; 3]) {
    let (axes, pad) = (sizes.len() - 1, (taps - 1) * dilation / 2);
    let x = g.input("x", dtype, [sizes.clone(), shape![channels]].concat());
    let x = normalised(g, x);
    let filter = [vec![channels as usize], vec![taps as usize; axes], vec![1]].concat();
    let [filter, bias] = [&filter[..], &filter[..1]].map(|shape| g.constant(random(dtype, shape, 9)));
    let outputs = sizes[1..].iter().map(|size| (size - 1).floor_div(stride) + 1);
    let shape = [sizes[..1].to_vec(), outputs.collect(), shape![channels]].concat();
    let (strides, dilations, pads) = (vec![stride; axes], vec![dilation; axes], vec![pad.into(); axes]);
    let conv = Conv {
        image: g.operand(x),
        padding: None,
        filter: g.operand(filter),
        strides,
        dilations,
        pads,
        groups: channels,
        transposed: false,
    };
    let y = g.compute(dtype, shape.clone(), Op::Conv(Box::new(conv)));
    let y = g.map(dtype, shape, |g, at| {
        let biased = g.at(y, at) + g.at(bias, &at[axes + 1..]);
        if taps > 5 {
            biased
        } else if dilation > 1 && stride == 1 {
            biased + g.at(x, at)
        } else {
            &biased * biased.unary(Unary::Sigmoid)
        }
    });
    let y = normalised(g, y);
    emit(g, y);
}

#[test]
fn tiles_are_right_at_every_edge() {
    let cases: [(_, &[i64], _, _); 4] = [
        (DType::F16, &[16, 28, 28], 12, [7, 1, 1]),
        (DType::BF16, &[16, 56, 56], 16, [3, 2, 1]),
        (DType::F32, &[16, 40, 40], 5, [3, 1, 3]),
        (DType::F16, &[16, 500], 6, [31, 2, 2]),
    ];
    for (dtype, usual, channels, window) in cases {
        let (mut graph, setup) = (Graph::default(), setup(dtype));
        let sizes =
            usual.iter().zip(["n", "h", "w"]).map(|(&size, name)| graph.dimension(name, 1, size, size)).collect();
        add_layer(&mut graph, dtype, sizes, channels, window);
        let listing = setup.listing(&setup.plan(&graph), &Target::usual(90).unwrap()).to_string();
        assert!(listing.contains("depthwise"), "{listing}");
        let sizes =
            if usual.len() == 3 { [[1, 1, 1], [2, 9, 15], [1, 14, 8]] } else { [[1, 1, 0], [2, 67, 0], [3, 128, 0]] };
        let calls = calls(&graph, ["n", "h", "w"], &sizes);
        setup.check(&graph, &calls);
        if let Some(mut rig) = sample_rig::<Depthwise>(&setup.plan(&graph), 4) {
            rig.check(&graph, &calls, setup.tolerance);
        }
    }
}
