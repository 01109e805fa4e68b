//! Convolutions whose groups are narrower than a tile of the products, or end inside one.

use unstall_cuda_kernels::families::grouped::Grouped;
use unstall_cuda_kernels::launch::Target;
use unstall_ir::{DType, Graph, Scalar, Tensor};

use crate::eight_bit::{self, packed_bytes};
use crate::few_rows::{check, count};
use crate::gemm_graphs::{convolve_groups, image};
use crate::graphs::{calls, setup};
use crate::harness::{Setup, sample_rig, wgmma_rig_on};

fn images(graph: &Graph) -> Vec<Vec<Tensor>> {
    calls(graph, ["batch", "height", "width"], &[[2, 9, 19], [1, 1, 1], [0, 4, 4], [1, 17, 8]])
}

#[test]
fn floats_stay_in_their_groups() {
    let (same, strided) = (|| (3, 1, 1, 1.into()), || (3, 2, 1, 1.into()));
    for (dtype, channels, groups, columns, windows) in [
        (DType::F16, 72, 3, 72, [same(), same()]),
        (DType::BF16, 32, 4, 64, [strided(), strided()]),
        (DType::F16, 32, 2, 80, [(2, 3, 2, 0.into()), (1, 1, 1, 1.into())]),
    ] {
        let (mut graph, setup) = (Graph::default(), setup(dtype));
        let x = image(&mut graph, dtype, channels);
        let y = convolve_groups(&mut graph, x, (columns, groups), &windows, false);
        graph.output("y", y);
        let mut calls = images(&graph);
        let x = calls[0][0].clone();
        let spoiled = |at: usize| [(3, f64::NAN), (1000, f64::INFINITY)].into_iter().find(|place| place.0 == at);
        let spoil = |at| spoiled(at).map_or(x.get(at), |place| Scalar::Float(place.1));
        calls.push(vec![Tensor::from_fn(dtype, x.shape().to_vec(), spoil)]);
        check(&setup, &graph, &calls, |card, names| count(&names, "grouped") == usize::from(card.multiplies(dtype)));
        if let Some(mut rig) = sample_rig::<Grouped>(&setup.plan(&graph), 4) {
            rig.check(&graph, &calls, setup.tolerance);
        }
    }
}

#[test]
fn sums_of_integers_are_exact() {
    let hopper = Target::usual(90).unwrap();
    for (dtype, sizes) in [(DType::U8, [72, 72, 3, 1]), (DType::I8, [64, 64, 4, 2]), (DType::I8, [16, 64, 2, 1])] {
        let graph = eight_bit::convolution(dtype, sizes);
        let (listing, [channels, columns, groups, _]) =
            (Setup::fp32().listing(&Setup::fp32().plan(&graph), &hopper), sizes);
        assert_eq!(packed_bytes(&listing), columns * 9 * ((channels / groups + 15) / 16 * 16));
        check(&Setup::fp32(), &graph, &images(&graph), |_, names| count(&names, "grouped") == 1);
        if let Some(mut rig) = sample_rig::<Grouped>(&Setup::fp32().plan(&graph), 4) {
            rig.check(&graph, &images(&graph), 0.0);
        }
    }
}

#[test]
fn a_block_takes_many_tiles_and_other_weights() {
    let graph = eight_bit::convolution(DType::I8, [168, 168, 7, 1]);
    if let Some(mut rig) = wgmma_rig_on::<Grouped>(1, &Setup::fp32().plan(&graph), "4x8x8/8 8x8x168/24") {
        rig.check(&graph, &images(&graph)[..1], 0.0);
    }
}
