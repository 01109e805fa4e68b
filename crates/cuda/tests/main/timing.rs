//! Times kernels: `cargo test -p unstall-cuda timing -- --ignored --nocapture`.

use std::sync::Arc;

use unstall_cuda::Sources;
use unstall_cuda_kernels::launch::{Packed, Target};
use unstall_cuda_kernels::listing::{Kernels, Weight};
use unstall_cuda_kernels::{Choice, Listing};
use unstall_ir::compose::{self, Count};
use unstall_ir::reference::testing::random;
use unstall_ir::{
    Attention, Combine, DType, Dim, Expr, Graph, NormKind, Op, Operand, Reduction, Tensor, ValueId, Zeroed,
};
use unstall_schedule::classes::Classes;

use crate::counts::boxes;
use crate::few_rows::{Matrix, RMS, SHAPES, gated, in_shapes, normalise, project};
use crate::graphs::{emit, emit_reduction, shape};
use crate::harness::{Rig, Setup, compile_everywhere, compiler, gpu};
use crate::packed::{INT4, INT8};
use crate::product::Layer;
use crate::reduce::group_norm;

/// Random bytes, of which only the bits of `mask` in each element are kept.
pub fn noise(dtype: DType, shape: &[usize], mask: u64) -> Tensor {
    let mut bytes = vec![0u8; (shape.iter().product::<usize>() * dtype.size()).next_multiple_of(8)];
    let mask = (0..8).step_by(dtype.size()).fold(0, |all, byte| all | mask << (8 * byte));
    let mut random = fastrand::Rng::with_seed(1);
    bytes.chunks_mut(8).for_each(|word| word.copy_from_slice(&(random.u64(..) & mask).to_le_bytes()));
    bytes.truncate(shape.iter().product::<usize>() * dtype.size());
    Tensor::new(dtype, shape.to_vec(), bytes).unwrap()
}

/// Finite floats for each input, at the usual sizes.
fn usual_inputs(graph: &Graph) -> Vec<Tensor> {
    let input = |value: ValueId| {
        let shape: Vec<usize> = graph[value].shape.iter().map(|dim| compose::usual(dim) as usize).collect();
        noise(graph[value].dtype, &shape, if graph[value].dtype.is_narrow() { 0xbbff } else { 0xbf7f_ffff })
    };
    graph.inputs.iter().map(|port| input(port.value)).collect()
}

fn time(name: &str, graph: &Graph, inputs: impl FnOnce(&Graph) -> Vec<Tensor>) {
    let setup = Setup::fp32();
    compile_everywhere(|card| setup.listing(&setup.plan(graph), card));
    if let Some(mut rig) = setup.rig(graph) {
        print!("{name}\n{}", rig.time(&inputs(graph), None, 10));
    }
}

fn of_one_input(dtype: DType, sizes: &[i64], build: impl FnOnce(&mut Graph, ValueId, Vec<Dim>) -> ValueId) -> Graph {
    let mut graph = Graph::default();
    let mut shape: Vec<Dim> = sizes.iter().map(|&size| size.into()).collect();
    shape[0] = graph.dimension("n", 0, sizes[0], 2 * sizes[0]);
    let x = graph.input("x", dtype, shape.clone());
    let y = build(&mut graph, x, shape);
    emit(&mut graph, y);
    graph
}

#[test]
#[ignore = "a benchmark"]
fn dense_kernels() {
    for (group, pixels) in
        [(2, 4096), (4, 4096), (8, 4096), (10, 4096), (8, 1024), (16, 256), (16, 64), (4, 16384), (4, 65536)]
    {
        let graph = group_norm(DType::F16, 32, group, [pixels, 2 * pixels]);
        time(&format!("group norm 2 x {pixels} x 32 x {group}"), &graph, usual_inputs);
    }
    for sizes in [[1, 768], [1024, 384], [1024, 768], [16384, 768], [8, 50257]] {
        let graph = of_one_input(DType::F16, &sizes, |graph, x, shape| {
            let kind = NormKind::Standard { epsilon: 1e-5 };
            graph.compute(DType::F16, shape, Op::Norm { kind, axes: 1, input: graph.operand(x) })
        });
        time(&format!("layer norm {sizes:?}"), &graph, usual_inputs);
    }
    for (sizes, order) in [([8, 49, 2048], [0, 2, 1]), ([1, 1, 1 << 24], [0, 1, 2]), ([1, 65536, 256], [0, 2, 1])] {
        let graph = of_one_input(DType::F16, &sizes, |graph, x, _| {
            let input = graph.permuted(x, &order);
            emit_reduction(graph, DType::F32, Reduction::Combine(Combine::Sum), input, 2);
            graph.transpose(x, &order)
        });
        time(&format!("sum and copy of {sizes:?} as {order:?}"), &graph, usual_inputs);
    }
    for [rows, depth] in [[1, 768], [128, 768], [1024, 768], [4096, 2048]] {
        let graph = of_one_input(DType::F32, &[rows, depth], |graph, x, shape| {
            let weights = graph.constant(noise(DType::F32, &[depth as usize; 2], 0xbf7f_ffff));
            graph.compute(DType::F32, shape, Op::MatMul { a: graph.operand(x), b: graph.operand(weights) })
        });
        time(&format!("f32 product {rows} x {depth} x {depth}"), &graph, usual_inputs);
    }
    let depthwise = Layer { dtype: DType::F16, groups: 192, channels: [1, 1], ..Layer::PLAIN };
    let dense = Layer { channels: [64, 64], ..Layer::PLAIN };
    for (name, layer) in
        [("depthwise 3", depthwise), ("depthwise 7", Layer { taps: 7, pad: 3, ..depthwise }), ("f32", dense)]
    {
        time(&format!("{name} convolution of 2 x 112 x 112"), &layer.graph(112), usual_inputs);
    }
}

#[test]
#[ignore = "a benchmark"]
fn counting_kernels() {
    let count = Count::named("count");
    for n in [1_000, 1_000_000, 16_000_000] {
        let graph = of_one_input(DType::Bool, &[n], |graph, x, _| compose::nonzero(graph, x, &count));
        time(&format!("nonzero {n}"), &graph, |_| vec![noise(DType::Bool, &[n as usize], 1)]);
        let graph = of_one_input(DType::F32, &[n], |graph, x, shape| {
            let mask = graph.input("mask", DType::Bool, shape);
            compose::masked_select(graph, x, mask, &count)
        });
        time(&format!("masked_select {n}"), &graph, |_| {
            [DType::F32, DType::Bool].map(|of| noise(of, &[n as usize], 1)).into()
        });
        for (dtype, mask) in [(DType::I32, 0x7f_ffff), (DType::I64, u64::MAX), (DType::F32, 0xbf7f_ffff)] {
            let graph = of_one_input(dtype, &[n], |graph, x, _| compose::unique(graph, x, None, true, &count).values);
            time(&format!("unique {n} {dtype} & {mask:x}"), &graph, |_| vec![noise(dtype, &[n as usize], mask)]);
        }
    }
    for n in [100, 1_000, 8_400, 50_000] {
        let graph = of_one_input(DType::F32, &[n], |graph, scores, shape| {
            let corners = graph.input("boxes", DType::F32, shape![shape[0], 4]);
            compose::nms(graph, corners, scores, Expr::number(DType::F32, 0.5), &count)
        });
        time(&format!("nms {n}"), &graph, |_| {
            vec![random(DType::F32, &[n as usize], 1), boxes(&[n as usize, 4], 0.1, 2)]
        });
    }
}

/// Layers of a decoder that is 2,048 wide, on a cache of 128 keys.
pub fn decoder(dtype: DType, rows: i64, layers: usize, matrix: Matrix) -> Graph {
    let mut g = Graph::default();
    let mut x = g.input("x", dtype, shape![rows, 2048]);
    let cache = g.input("cache", dtype, shape![rows, 8, 128, 64]);
    for _ in 0..layers {
        let y = normalise(&mut g, x, RMS);
        let [q, k, v] = [2048, 512, 512].map(|columns| project(&mut g, y, columns, matrix));
        [k, v].into_iter().for_each(|new| emit(&mut g, new));
        let q =
            Operand::new(shape![rows, 8, 4, 64], |at| g.at(q, &[at[0].clone(), &at[1] * 256 + &at[2] * 64 + &at[3]]));
        let score = Operand::new(shape![rows, 8, 4, 128], |_| Expr::result(DType::F32));
        let heads = Attention { q, k: g.operand(cache), v: g.operand(cache), score, sink: None, zeroed: Zeroed::Never };
        let y = g.compute(dtype, shape![rows, 8, 4, 64], Op::Attention(Box::new(heads)));
        let y = g.map(dtype, shape![rows, 2048], |g, at| {
            g.at(y, &[&at[..1], &Dim::unflatten(&at[1], &shape![8, 4, 64])].concat())
        });
        let y = project(&mut g, y, 2048, matrix);
        x = g.map(dtype, shape![rows, 2048], |g, at| g.at(x, at) + g.at(y, at));
        let y = normalise(&mut g, x, RMS);
        x = gated(&mut g, [y, x], 8192, matrix);
    }
    emit(&mut g, x);
    g
}

/// Weights that take no time to make. Equal ones would be kept once.
pub fn blank(dtype: DType) -> impl Fn(&mut Graph, usize, usize) -> Operand {
    move |g, depth, columns| {
        let mut bytes = vec![0; columns * depth * dtype.size()];
        bytes[0] = g.values.len() as u8;
        let matrix = g.constant(Tensor::new(dtype, vec![columns, depth], bytes).unwrap());
        g.permuted(matrix, &[1, 0])
    }
}

/// Puts small numbers in the place of packed weights, which a debug build is slow to pack.
pub fn skip_packing(Packed { bytes, pack, .. }: &mut Packed) {
    let bytes = *bytes as usize;
    *pack = Arc::new(move || noise(DType::F16, &[4099], 0x93ff).bytes().repeat(bytes.div_ceil(8198))[..bytes].to_vec());
}

/// Loads a listing with such weights. Without a GPU it is compiled and printed.
pub fn rig_for_timing(mut listing: Listing) -> Option<Rig> {
    for weight in &mut listing.weights {
        if let Weight::Packed(packed) = weight {
            skip_packing(packed);
        }
    }
    let Some(device) = gpu() else {
        Sources::new(std::slice::from_ref(&listing)).build(&compiler(), None).unwrap();
        println!("{listing}");
        return None;
    };
    Some(Rig::new(device, listing))
}

pub fn card() -> Target {
    gpu().map_or(Target::usual(90).unwrap(), |device| device.target())
}

#[test]
#[ignore = "a benchmark"]
fn streamed_decoder_layers() {
    const LAYERS: usize = 6;
    let (half, single) = (DType::F16, DType::F32);
    let cases: [(_, _, _, Matrix); 6] = [
        ("f16", half, 1, &blank(half)),
        ("f16", half, 8, &blank(half)),
        ("f16", half, 16, &blank(half)),
        ("f16 by u4", half, 1, &INT4.matrix(half)),
        ("f32", single, 1, &blank(single)),
        ("f32 by u4", single, 1, &INT4.matrix(single)),
    ];
    for (name, dtype, rows, matrix) in cases {
        let (setup, graph) = (Setup::fp32(), decoder(dtype, rows, LAYERS, matrix));
        let listing = in_shapes(&setup.listing(&setup.plan(&graph), &card()), &SHAPES);
        let Some(mut rig) = rig_for_timing(listing) else { continue };
        for (number, shape) in SHAPES.iter().enumerate() {
            let timing = rig.time(&usual_inputs(&graph), Some(rig.program.listing.class_of(number)), 20);
            let count = timing.launches.len() / LAYERS;
            let last = timing.launches.iter().rev().take(count).rev().map(|(_, time)| format!(" {time:.1}"));
            let (each, last) = (timing.whole / LAYERS as f64, last.collect::<String>());
            println!("{name}, {rows} rows, {shape}: {each:.1} µs a layer; by kernel:{last}");
        }
    }
}

#[test]
#[ignore = "a benchmark"]
fn packed_products() {
    let half = DType::F16;
    let cases: [(Matrix, &[usize]); 3] =
        [(&blank(half), &[0]), (&INT4.matrix(half), &[0, 1]), (&INT8.matrix(half), &[0, 1])];
    for (matrix, ranks) in cases {
        let mut g = Graph::default();
        for [rows, depth, columns] in
            [[4096, 4096, 4096], [8192, 1024, 4096], [2048, 8192, 2048], [512, 4096, 4096], [64, 4096, 4096]]
        {
            let x = g.input(&format!("x{rows}"), half, shape![1, depth]);
            let x = g.map(half, shape![rows, depth], |g, at| g.at(x, &[0.into(), (&at[0] * 8 + &at[1]).modulo(depth)]));
            let y = project(&mut g, x, columns as usize, matrix);
            let input = g.operand(y);
            emit_reduction(&mut g, DType::F32, Reduction::Combine(Combine::Max), input, 1);
        }
        let (plan, target) = (Setup::fp32().plan(&g), card());
        let Classes { classes, measures } = Listing::classes(&plan);
        let ranked = |rank: usize| Kernels::choose(&plan, &target, &[], |step| Choice::best(step, rank + 1).pop());
        let kernels: Vec<_> = ranks.iter().map(|&rank| ranked(rank).unwrap()).collect();
        let each = Classes { classes: vec![classes[0].clone(); kernels.len()], measures };
        let listing = Listing::with_kernels(plan.clone(), &target, each, kernels).unwrap();
        let Some(mut rig) = rig_for_timing(listing) else { continue };
        let inputs = g.inputs.iter().map(|port| noise(half, &[1, g[port.value].shape[1].max_value() as usize], 0xb7b7));
        let inputs: Vec<Tensor> = inputs.collect();
        for class in 0..rig.program.listing.classes.len() {
            let products = rig.time(&inputs, Some(class), 10).launches.into_iter().filter(|own| own.0.contains("gemm"));
            println!("{}", products.map(|(name, time)| format!("{time:7.1} µs {name:38}")).collect::<String>());
        }
    }
}
