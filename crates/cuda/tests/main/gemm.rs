//! Products and convolutions on tensor cores, with both instruction sets.

use unstall_cuda_kernels::families::gemm::Gemm;
use unstall_cuda_kernels::launch::Target;
use unstall_cuda_kernels::{Listing, Step};
use unstall_ir::reference::testing::random_inputs;
use unstall_ir::{DType, Dim, Graph, Op, Scalar, Tensor, Unary};

use crate::gemm_graphs::*;
use crate::harness::{Rig, Setup, Way, compile_everywhere, gpu, listing_of, sample_rig, wgmma_rig};

fn calls<const N: usize>(graph: &Graph, names: [&str; N], sizes: &[[i64; N]]) -> Vec<Vec<Tensor>> {
    let call = |(seed, sizes): (usize, &[i64; N])| {
        random_inputs(graph, &names.into_iter().zip(*sizes).collect::<Vec<_>>(), seed as u64)
    };
    sizes.iter().enumerate().map(call).collect()
}

fn rows(graph: &Graph) -> Vec<Vec<Tensor>> {
    calls(graph, ["rows"], &[[300], [0], [1], [63], [65], [128], [129]])
}

fn images(graph: &Graph) -> Vec<Vec<Tensor>> {
    calls(graph, ["batch", "height", "width"], &[[3, 20, 20], [0, 4, 4], [1, 1, 1], [1, 7, 9], [2, 13, 5], [3, 1, 20]])
}

/// Checks with `wgmma`, where the card has it, and with `mma.sync`. `products` steps must be on tensor cores.
fn check(setup: Setup, graph: &Graph, products: usize, calls: &[Vec<Tensor>]) {
    let plan = setup.plan(graph);
    let listing = |setup: &Setup, card: &Target| {
        let listing = setup.listing(&plan, &small(card));
        let found = listing.classes[0].entries.iter().filter(|entry| entry.launch.entry.starts_with("gemm_"));
        assert_eq!(found.count(), if setup.suits(card) { products } else { 0 }, "{listing}");
        listing
    };
    compile_everywhere(|card| listing(&setup, card));
    let Some(device) = gpu() else { return };
    for setup in [setup.clone().mma()].into_iter().chain(device.target().wgmma.then_some(setup)) {
        Rig::new(device, listing(&setup, &device.target())).check(graph, calls, setup.tolerance);
    }
}

/// A card so small that blocks take many tiles each.
fn small(card: &Target) -> Target {
    Target { multiprocessors: 3, ..card.clone() }
}

fn check_tiles(graph: &Graph, tiles: &str, calls: &[Vec<Tensor>]) {
    let setup = Setup::fp16();
    let plan = setup.plan(graph);
    if let Some(mut rig) = wgmma_rig::<Gemm>(&plan, tiles) {
        rig.check(graph, calls, setup.tolerance);
    }
    let Some(device) = gpu() else { return };
    // The fewer multiprocessors, the larger the tiles of `mma.sync`.
    for multiprocessors in [1, 5, 10] {
        let listing = setup.clone().mma().listing(&plan, &Target { multiprocessors, ..device.target() });
        Rig::new(device, listing).check(graph, calls, setup.tolerance);
    }
}

#[test]
fn products_of_any_width() {
    for (setup, dtype, width, hidden) in
        [(Setup::fp16(), DType::F16, 64, 96), (Setup::fp16(), DType::F32, 13, 77), (Setup::bf16(), DType::F32, 72, 40)]
    {
        let graph = feed_forward(dtype, width, hidden);
        check(setup, &graph, 2, &rows(&graph));
    }
}

#[test]
fn products_in_tf32() {
    let setup = Setup { tf32: true, ..Setup::fp32() }.tolerance(4e-3);
    let graph = feed_forward(DType::F32, 36, 52);
    check(setup.clone(), &graph, 2, &rows(&graph));
    let mut graph = Graph::default();
    let x = image(&mut graph, DType::F32, 12);
    let x = biased(&mut graph, x, |_, _, x| x);
    let y = convolve(&mut graph, x, 20, &[(3, 1, 1, 1.into()), (3, 2, 1, 1.into())], false);
    graph.output("y", y);
    check(setup.clone(), &graph, 1, &images(&graph));
    let mut graph = Graph::default();
    let x = image(&mut graph, DType::F32, 40);
    let x = biased(&mut graph, x, |_, _, x| x);
    let y = convolve_groups(&mut graph, x, (80, 10), &[(3, 1, 1, 1.into()), (3, 1, 1, 1.into())], false);
    graph.output("y", y);
    check(setup, &graph, 1, &images(&graph));
}

#[test]
fn every_kind_of_tile_on_a_product() {
    let graph = feed_forward(DType::F16, 40, 520);
    check_tiles(&graph, "64x64/8h 64x32/3 128x64/2 64x64h 64x96d 128x192 64x256", &rows(&graph));
}

#[test]
fn every_kind_of_shape_on_mma() {
    let (graph, setup) = (feed_forward(DType::F16, 40, 520), Setup::fp16().mma());
    let Some(device) = gpu().filter(|device| device.target().arch >= 80) else { return };
    let shapes = "128x256w64x64r1 96x128/2w48x64r1 128x96w32x96r2 64x64w32x32r3 32x32/4w16x32r2";
    let listing = listing_of::<Gemm>(&setup.plan(&graph), &setup.target(&small(&device.target())), shapes);
    Rig::new(device, listing).check(&graph, &rows(&graph), setup.tolerance);
}

#[test]
fn large_tiles_take_turns_and_share_their_weights() {
    let graph = feed_forward(DType::F16, 40, 520);
    check_tiles(&graph, "128x160ap 128x96a 128x256p 128x256wp 128x96w", &rows(&graph));
    let graph = layer(24, 72, &[(3, 2, 1, 1.into()), (3, 1, 1, 1.into())], false);
    check_tiles(&graph, "128x96sap 128x96a 128x96sw", &images(&graph));
}

/// With four multiprocessors, a last turn of one tile is cut in three, and one of two tiles in two.
fn check_large_tiles(graph: &Graph, tiles: &str, rows: &[[i64; 1]]) -> Listing {
    let (setup, four) = (Setup::fp16(), |card| Target { multiprocessors: 4, ..card });
    let plan = setup.plan(graph);
    if let Some(device) = gpu().filter(|device| device.target().wgmma) {
        let mut rig = Rig::new(device, listing_of::<Gemm>(&plan, &four(device.target()), tiles));
        rig.check(graph, &calls(graph, ["rows"], rows), setup.tolerance);
    }
    listing_of::<Gemm>(&plan, &four(Target::usual(90).unwrap()), tiles)
}

#[test]
fn held_results_make_room_for_a_residual_and_last_tiles_are_cut() {
    let graph = feed_forward(DType::F16, 232, 264);
    check_large_tiles(&graph, "128x256wp 128x256w 128x128w 128x192a", &[[260], [129], [1]]);
}

#[test]
fn loads_come_a_tile_ahead_or_late() {
    let mut g = Graph::default();
    let rows = g.dimension("rows", 0, 300, 700);
    let x = g.input("x", DType::F16, vec![rows.clone(), 8.into()]);
    let gates = g.input("gates", DType::F16, vec![7.into(), 256.into()]);
    let gates = g.map(DType::F16, g[gates].shape.clone(), |g, at| g.at(gates, at).unary(Unary::Sin));
    let (first, second) = (linear(&mut g, x, 256, true), linear(&mut g, x, 256, false));
    let first = biased(&mut g, first, |_, _, y| y.unary(Unary::Tanh));
    let y =
        biased(&mut g, second, |g, at, y| g.at(first, at) + y * g.at(gates, &[at[0].floor_div(100), at[1].clone()]));
    let y = linear(&mut g, y, 8, true);
    g.output("y", y);
    let listing = check_large_tiles(&g, "128x256w 128x64w 128x128a", &[[600], [1]]);
    for wanted in ["LOOKS_AHEAD true", "LATE_LOADS true"] {
        assert!(listing.sources.iter().any(|source| source.contains(wanted)), "{wanted}: {listing}");
    }
}

#[test]
fn the_angles_of_a_rotary_embedding_are_loaded_for_one_head() {
    let listing = check_large_tiles(&rotary(), "128x256w 128x160ap", &[[300], [3]]);
    assert!(listing.sources.iter().any(|source| source.contains("#define PERIOD 4\n")), "{listing}");
}

#[test]
fn wide_weights_are_taken_in_stripes() {
    let mut graph = Graph::default();
    let (rows, columns) = (Dim::from(257), Dim::from(160_008));
    let x = graph.input("x", DType::F16, vec![rows.clone(), 1.into()]);
    let b = weights(&mut graph, DType::F16, &[1, 160_008]);
    let y = graph.compute(DType::F16, vec![rows, columns], Op::MatMul { a: graph.operand(x), b: graph.operand(b) });
    graph.output("y", y);
    let (plan, tiles) = (Setup::fp16().plan(&graph), "128x192ap 64x96h");
    let listing = listing_of::<Gemm>(&plan, &small(&Target::usual(90).unwrap()), tiles);
    assert!(listing.sources.iter().any(|source| source.contains("#define STRIPE 417\n")));
    let Some(mut rig) = wgmma_rig::<Gemm>(&plan, tiles) else { return };
    // The reference would take minutes. With an input of ones, every row is the weights.
    let ones = [Tensor::from_fn(DType::F16, vec![257, 1], |_| Scalar::Float(1.0))];
    let row = graph[b].constant.as_ref().unwrap().bytes();
    for class in [0, 1].map(Some) {
        let rows = rig.run(&ones, Way { class, ..Way::default() }).unwrap().remove(0);
        assert!(rows.bytes().chunks(row.len()).all(|own| *own == row[..]));
    }
}

#[test]
fn every_kind_of_tile_on_a_convolution() {
    let graph = layer(24, 72, &[(3, 2, 1, 1.into()), (3, 1, 1, 1.into())], false);
    check_tiles(&graph, "64x32/4h 128x64/3 128x32d 64x32/2sh 64x64sd 128x96s", &images(&graph));
}

#[test]
fn taps_that_share_a_tile_under_any_padding() {
    check_tiles(&sequence(), "64x32/2s 128x32sd", &calls(&sequence(), ["length"], &[[140], [12], [37], [38], [39]]));
    let graph = layer(64, 8, &[(1, 1, 1, 0.into()), (2, 1, 3, 4.into())], false);
    check_tiles(&graph, "64x32sh", &images(&graph));
}

#[test]
fn rows_counted_on_the_device_under_a_predicate() {
    let graph = counted_rows(50);
    check(Setup::fp16(), &graph, 1, &calls(&graph, ["rows", "on"], &[[300, 1], [0, 1], [1, 1], [130, 0], [130, 1]]));
}

#[test]
fn a_first_layer_a_slice_and_a_channels_first_output() {
    let graph = stem(DType::F32);
    check(Setup::fp16(), &graph, 3, &images(&graph));
}

#[test]
fn a_transposed_convolution() {
    let graph = layer(8, 8, &[(4, 2, 1, 1.into()), (2, 3, 2, 0.into())], true);
    check(Setup::fp16(), &graph, 1, &images(&graph));
}

#[test]
fn a_transposed_convolution_runs_by_phases() {
    let graph = layer(24, 16, &[(4, 2, 1, 1.into()), (3, 3, 1, 0.into())], true);
    check(Setup::fp16(), &graph, 1, &images(&graph));
    check_tiles(&graph, "128x96a 64x32h patch1x1x96*3", &images(&graph));
    let mut graph = Graph::default();
    let length = graph.dimension("length", 1, 50, 140);
    let x = graph.input("x", DType::F16, vec![2.into(), length.clone(), 64.into()]);
    let y = convolve(&mut graph, x, 8, &[(8, 4, 1, length.modulo(8) - 1)], true);
    graph.output("y", y);
    check_tiles(&graph, "64x32sh", &calls(&graph, ["length"], &[[140], [1], [7], [32], [33], [38]]));
}

#[test]
fn patches_serve_all_taps_at_any_depth() {
    let (same, strided) = (|| (3, 1, 1, 1.into()), || (3, 2, 1, 1.into()));
    for (channels, columns, windows, patches) in [
        (64, 64, [same(), same()], "patch2x1x64*3 patch1x1x32*4"),
        (96, 40, [strided(), (2, 1, 3, 4.into())], "patch1x1x32*3"),
        (16, 16, [same(), strided()], "patch2x2x32*3"),
        (3, 32, [(7, 2, 1, 3.into()), (7, 2, 1, 3.into())], "patch1x1x32*4"),
        (24, 8, [same(), same()], "patch1x4x32*3"),
    ] {
        let graph = layer(channels, columns, &windows, false);
        if let Some(mut rig) = wgmma_rig::<Gemm>(&Setup::fp16().plan(&graph), patches) {
            rig.check(&graph, &images(&graph), Setup::fp16().tolerance);
        }
    }
    check_tiles(&sequence(), "patch1x2x32*4", &calls(&sequence(), ["length"], &[[140], [12], [37], [38], [39]]));
}

#[test]
fn large_tensors_are_read_backwards_and_evicted() {
    let mut graph = Graph::default();
    let length = graph.dimension("length", 1, 400_000, 400_000);
    let mut x = graph.input("x", DType::F16, vec![1.into(), length, 64.into()]);
    for (taps, groups) in [(1, 1), (3, 64), (3, 1), (1, 1), (1, 1)] {
        x = convolve_groups(&mut graph, x, (64, groups), &[(taps, 1, 1, (taps / 2).into())], false);
    }
    graph.output("y", x);
    let (plan, target) = (Setup::fp16().plan(&graph), &Target::usual(90).unwrap());
    let step = |index| Step { plan: &plan, target, symbols: &[400_000], index, watched: None };
    let reversed = (0..plan.graph.nodes.len()).filter(|&index| step(index).runs_backwards());
    assert!(reversed.count() >= 2);
    let Some(mut rig) = sample_rig::<Gemm>(&plan, 2) else { return };
    rig.check(&graph, &calls(&graph, ["length"], &[[1], [700]]), Setup::fp16().tolerance);
}

#[test]
fn groups_are_joined_in_bands() {
    let (same, strided, point) = (|| (3, 1, 1, 1.into()), || (3, 2, 1, 1.into()), || (1, 1, 1, 0.into()));
    // Whole bands, a short last band, one band for all, and a band for each group.
    for (channels, groups, columns, windows, transposed) in [
        (64, 16, 64, [same(), same()], false),
        (48, 4, 48, [strided(), same()], false),
        (72, 6, 144, [point(), point()], false),
        (24, 4, 20, [same(), strided()], false),
        (16, 2, 128, [strided(), strided()], true),
    ] {
        let mut graph = Graph::default();
        let x = image(&mut graph, DType::F16, channels);
        let y = convolve_groups(&mut graph, x, (columns, groups), &windows, transposed);
        graph.output("y", y);
        // What is not finite must stay in its group.
        let mut calls = images(&graph);
        let x = calls[4][0].clone();
        let spoiled = |at: usize| [(3, f64::NAN), (1000, f64::INFINITY)].into_iter().find(|place| place.0 == at);
        let spoil = |at| spoiled(at).map_or(x.get(at), |place| Scalar::Float(place.1));
        calls.push(vec![Tensor::from_fn(x.dtype(), x.shape().to_vec(), spoil)]);
        check(Setup::fp16(), &graph, 1, &calls);
        if channels == 64 {
            check_tiles(&graph, "64x32/2h 128x32d 64x32sh", &calls);
        }
    }
}

#[test]
fn one_axis_with_dynamic_and_negative_padding() {
    let graph = sequence();
    check(Setup::fp16(), &graph, 1, &calls(&graph, ["length"], &[[140], [12], [37], [38], [39]]));
}

#[test]
fn three_axes() {
    let graph = volume();
    check(Setup::fp16(), &graph, 1, &calls(&graph, ["side"], &[[7], [2], [4]]));
}

#[test]
fn batches_of_two_activations() {
    let sizes =
        [[1, 130, 200, 33], [3, 1, 1, 1], [2, 0, 8, 8], [2, 9, 0, 9], [1, 8, 8, 0], [2, 63, 65, 130], [1, 65, 64, 31]];
    for swapped in [[false, false], [true, true]] {
        let graph = batched(DType::F16, swapped, 1);
        check(Setup::fp16(), &graph, 1, &calls(&graph, ["batch", "rows", "depth", "columns"], &sizes));
    }
    let graph = batched(DType::F16, [false; 2], 10);
    check_tiles(&graph, "[128,128,1] [64,64,2]", &calls(&graph, ["batch", "rows", "depth", "columns"], &sizes));
}

#[test]
fn aligned_activations_are_read_in_either_order() {
    let graph = transposed_activations();
    check_tiles(&graph, "[128,128,1] [128,64,2]", &calls(&graph, ["batch"], &[[2]]));
}

#[test]
fn a_gate_and_its_partner_are_one_product() {
    for halves in [false, true] {
        let graph = gated(halves);
        check(Setup::fp16(), &graph, 1, &rows(&graph));
        check_tiles(&graph, "64x32/2h 128x160a 128x224w", &rows(&graph));
    }
}
