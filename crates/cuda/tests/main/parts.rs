//! `F32` products on tensor cores, which must have the accuracy and the range of `F32`.

use unstall_cuda_kernels::families::gemm::Gemm;
use unstall_cuda_kernels::launch::Target;
use unstall_ir::reference::testing::{random_in, random_inputs};
use unstall_ir::{DType, Graph, Op, Scalar, Tensor, Unary, reference};

use crate::gemm_graphs::{biased, convolve_groups, feed_forward, image};
use crate::graphs::shape;
use crate::harness::{Rig, Setup, Way, compile_everywhere, gpu, listing_of, wgmma_rig};

/// A few roundings of an `F32`. TF32 alone is a thousand times further off.
const TOLERANCE: f64 = 1e-6;

/// One for each instruction that the card has.
fn rigs(graph: &Graph) -> Vec<Rig> {
    let plan = Setup::fp32().plan(graph);
    let listing = |setup: Setup, card: &Target| {
        let listing = setup.listing(&plan, &Target { multiprocessors: 3, ..card.clone() });
        let in_parts =
            listing.classes.iter().flat_map(|class| &class.entries).any(|own| own.launch.detail.contains("in parts"));
        assert_eq!(in_parts, card.gains_by_parts(), "{listing}");
        listing
    };
    compile_everywhere(|card| listing(Setup::fp32(), card));
    let Some(device) = gpu() else { return vec![] };
    let setups = [Setup::fp32().mma()].into_iter().chain(device.target().wgmma.then(Setup::fp32));
    setups.map(|setup| Rig::new(device, listing(setup, &device.target()))).collect()
}

/// So many rows of `-x` times the weights. The sign makes the matrix a value of the arena.
fn product(rows: i64, weights: Tensor) -> Graph {
    let mut g = Graph::default();
    let [depth, columns] = [0, 1].map(|axis| weights.shape()[axis] as i64);
    let x = g.input("x", DType::F32, shape![rows, depth]);
    let x = g.map(DType::F32, shape![rows, depth], |g, at| g.at(x, at).unary(Unary::Neg));
    let weights = g.constant(weights);
    let y = g.compute(DType::F32, shape![rows, columns], Op::MatMul { a: g.operand(x), b: g.operand(weights) });
    g.output("y", y);
    g
}

fn changed(tensor: &Tensor, change: impl Fn(usize, f64) -> f64) -> Tensor {
    Tensor::from_fn(DType::F32, tensor.shape().to_vec(), |at| Scalar::Float(change(at, tensor.get(at).float())))
}

#[test]
fn every_kind_of_tile() {
    let graph = feed_forward(DType::F32, 200, 100);
    let calls = [300, 0, 1, 65].map(|rows| random_inputs(&graph, &[("rows", rows)], 1));
    let (setup, plan) = (Setup::fp32().mma(), Setup::fp32().plan(&graph));
    let on_mma = gpu().filter(|device| device.target().gains_by_parts()).map(|device| {
        // With more multiprocessors, one kernel would take all the layers.
        let card = Target { multiprocessors: 3, ..setup.target(&device.target()) };
        Rig::new(device, listing_of::<Gemm>(&plan, &card, "96x64/2w48x32r1 32x32/4w16x32r2"))
    });
    for mut rig in wgmma_rig::<Gemm>(&plan, "128x160 128x64/3 64x96 128x128p").into_iter().chain(on_mma) {
        rig.check(&graph, &calls, TOLERANCE);
    }
}

#[test]
fn convolutions_keep_what_is_not_finite_in_its_windows_and_groups() {
    for groups in [1, 10] {
        let mut graph = Graph::default();
        let x = image(&mut graph, DType::F32, 40);
        let x = biased(&mut graph, x, |_, _, x| x);
        let y = convolve_groups(&mut graph, x, (80, groups), &[(3, 2, 1, 1.into()), (3, 1, 1, 1.into())], false);
        graph.output("y", y);
        let x = random_inputs(&graph, &[("batch", 2), ("height", 13), ("width", 5)], 1).remove(0);
        let spoiled = changed(&x, |at, x| {
            [(3, f64::NAN), (1000, f64::INFINITY)].iter().find(|own| own.0 == at).map_or(x, |own| own.1)
        });
        let calls = [vec![x], vec![spoiled]];
        rigs(&graph).iter_mut().for_each(|rig| rig.check(&graph, &calls, TOLERANCE));
    }
}

#[test]
fn the_least_and_the_greatest_numbers() {
    let (x, weights) = (random_in(DType::F32, &[60, 64], 0.0, 1.0, 1), random_in(DType::F32, &[64, 40], -0.5, 1.0, 2));
    let scaled = |tensor: &Tensor, by: f64| changed(tensor, |_, x| x * by);
    let with =
        |tensor: &Tensor, place: usize, number: f64| changed(tensor, |at, x| if at == place { number } else { x });
    let odd = [f64::INFINITY, f64::NEG_INFINITY, f64::NAN, f32::MAX.into()].map(|number| with(&x, 70, number));
    let cases = [
        (weights.clone(), [1e-38, 1e-30, 1e29, 1e36].map(|by| scaled(&x, by)).into_iter().chain(odd).collect()),
        // Subnormal numbers on either side, and sums that overflow.
        (changed(&weights, |_, x| x.abs() * 1e30), vec![scaled(&x, 1e-42), scaled(&x, 1e30)]),
        (scaled(&weights, 1e-42), vec![scaled(&x, 1e30)]),
        (with(&with(&weights, 5, f64::INFINITY), 47, f32::MAX.into()), vec![x.clone(), with(&x, 0, 0.0)]),
    ];
    for (weights, inputs) in cases {
        let (graph, calls) = (product(60, weights), inputs.into_iter().map(|x| vec![x]).collect::<Vec<_>>());
        rigs(&graph).iter_mut().for_each(|rig| rig.check(&graph, &calls, TOLERANCE));
    }
}

#[test]
fn integers_stay_exact() {
    let whole = |shape: &[usize], most: f64| changed(&random_in(DType::F32, shape, -most, most, 1), |_, x| x.round());
    for [own, weights] in [[20_000.0, 20.0], [20.0, 20_000.0]] {
        let graph = product(60, whole(&[64, 40], weights));
        rigs(&graph).iter_mut().for_each(|rig| rig.check(&graph, &[vec![whole(&[60, 64], own)]], 0.0));
    }
}

#[test]
fn a_long_sum_does_not_drift() {
    let graph = product(17, random_in(DType::F32, &[8192, 8], 0.0, 1.0, 1));
    let calls = [vec![random_in(DType::F32, &[17, 8192], 0.0, 1.0, 2)]];
    rigs(&graph).iter_mut().for_each(|rig| rig.check(&graph, &calls, 3.0 * TOLERANCE));
}

/// The mean shows whether `SHORTFALLS` suit the card.
#[test]
#[ignore = "a measurement"]
fn errors() {
    for (depth, least) in [(64, -1.0), (512, -1.0), (512, 0.0)] {
        let graph = product(64, random_in(DType::F32, &[depth, 64], -1.0, 1.0, 1));
        let inputs = [random_in(DType::F32, &[64, depth], least, 1.0, 2)];
        let expected = reference::run(&graph, &inputs).unwrap().remove(0);
        for mut rig in rigs(&graph) {
            let actual = rig.run(&inputs, Way::default()).unwrap().remove(0);
            let sum = |of: fn(f64, f64) -> f64| -> f64 {
                (0..actual.len()).map(|at| of(actual.get(at).float(), expected.get(at).float())).sum()
            };
            let [mean, spread] =
                [sum(|a, b| (a - b) * b), sum(|a, b| (a - b).powi(2))].map(|own| own / sum(|_, b| b * b));
            let wgmma = rig.program.listing.target.wgmma;
            println!(
                "depth {depth} from {least}, wgmma {wgmma}: mean {mean:.2e}, root mean square {:.2e}",
                spread.sqrt()
            );
        }
    }
}
