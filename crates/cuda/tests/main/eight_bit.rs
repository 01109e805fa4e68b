//! Products and convolutions of 8-bit matrices, and the quantising around them.

use unstall_cuda_kernels::families::{depthwise::Depthwise, gemm::Gemm};
use unstall_cuda_kernels::launch::Target;
use unstall_cuda_kernels::listing::{Listing, Weight};
use unstall_ir::{
    Binary, Code, Combine, Conv, DType, Dim, Expr, Graph, Kind, Op, Operand, Reduction, Scalar, Tensor, Unary, ValueId,
};

use crate::few_rows::{check, count};
use crate::gemm_graphs::image;
use crate::graphs::{calls, emit, emit_reduction, shape};
use crate::harness::{Setup, sample_rig, wgmma_rig};
use crate::packed::codes;

const E4M3: DType = DType::Code(Code::F8E4M3Fn);

/// The float that `quantised` takes the code of.
fn clamped(x: Expr, dtype: DType, zero: f64) -> Expr {
    let (least, most) = dtype.limits().unwrap();
    let whole = x.unary(Unary::Round) + x.like(zero);
    whole.binary(Binary::Max, &x.like(least as f64)).binary(Binary::Min, &x.like(most as f64))
}

pub fn quantised(x: Expr, dtype: DType, zero: f64) -> Expr {
    if let DType::Code(code) = dtype { x.encoded(code, true) } else { clamped(x, dtype, zero).cast(dtype) }
}

/// The codes of an input, over the whole range of integers.
pub fn quantise(g: &mut Graph, x: ValueId, dtype: DType) -> ValueId {
    let zero = if dtype == DType::U8 { 121.0 } else { 0.0 };
    g.map(dtype, g[x].shape.clone(), |g, at| quantised(g.at(x, at) * Expr::number(DType::F32, 140.0), dtype, zero))
}

fn weights(g: &mut Graph, dtype: DType, shape: &[usize]) -> Operand {
    let weights = g.constant(codes(if dtype == E4M3 { E4M3 } else { DType::I8 }, shape, 5));
    g.operand(weights)
}

/// Outputs the sums, and if they are exact their codes too.
fn finish(g: &mut Graph, dtype: DType, shape: Vec<Dim>, op: Op) {
    let sums = g.compute(if dtype == E4M3 { DType::F32 } else { DType::I32 }, shape.clone(), op);
    emit(g, sums);
    if dtype != E4M3 {
        let scaled = |sum: Expr| sum.cast(DType::F32) * Expr::number(DType::F32, 1.0 / 1024.0);
        let codes = g.map(dtype, shape, |g, at| quantised(scaled(g.at(sums, at)), dtype, 3.0));
        emit(g, codes);
    }
}

fn product(dtype: DType, usual: i64) -> Graph {
    product_of(dtype, usual, [397, 91])
}

fn product_of(dtype: DType, usual: i64, [depth, columns]: [i64; 2]) -> Graph {
    let mut g = Graph::default();
    let rows = g.dimension("rows", 0, usual, 140);
    let x = g.input("x", DType::F32, shape![rows, depth]);
    let (a, b) = (quantise(&mut g, x, dtype), weights(&mut g, dtype, &[depth as usize, columns as usize]));
    let a = g.operand(a);
    finish(&mut g, dtype, shape![rows, columns], Op::MatMul { a, b });
    g
}

/// The shape and the sums of a layer that keeps the size of its image, but for the stride. Integers are padded with 7.
pub fn convolve(g: &mut Graph, x: ValueId, dtype: DType, [columns, groups, taps, stride]: [i64; 4]) -> (Vec<Dim>, Op) {
    let x = quantise(g, x, dtype);
    let (image, channels) = (g.operand(x), g[x].shape[3].max_value());
    let filter = [columns, taps, taps, channels / groups].map(|extent| extent as usize);
    let side = |axis: usize| (&image.shape[axis] - 1).floor_div(stride) + 1;
    let shape = vec![image.shape[0].clone(), side(1), side(2), columns.into()];
    let conv = Conv {
        image,
        padding: (dtype != E4M3).then(|| Operand { shape: vec![], expr: Expr::number(dtype, 7.0) }),
        filter: weights(g, dtype, &filter),
        strides: vec![stride; 2],
        dilations: vec![1; 2],
        pads: shape![taps / 2, taps / 2],
        groups,
        transposed: false,
    };
    (shape, Op::Conv(Box::new(conv)))
}

fn layer(dtype: DType, channels: i64, sizes: [i64; 4]) -> Graph {
    let mut g = Graph::default();
    let x = image(&mut g, DType::F32, channels);
    let (shape, op) = convolve(&mut g, x, dtype, sizes);
    finish(&mut g, dtype, shape, op);
    g
}

/// A 3x3 layer.
pub fn convolution(dtype: DType, [channels, columns, groups, stride]: [i64; 4]) -> Graph {
    layer(dtype, channels, [columns, groups, 3, stride])
}

fn images(graph: &Graph) -> Vec<Vec<Tensor>> {
    calls(graph, ["batch", "height", "width"], &[[2, 7, 11], [1, 1, 1]])
}

/// Hopper's sums of 8-bit floats have about 14 bits. Integers are compared exactly.
fn setup() -> Setup {
    Setup::fp32().tolerance(4e-3)
}

pub fn packed_bytes(listing: &Listing) -> i64 {
    let bytes = |weight: &Weight| if let Weight::Packed(packed) = weight { packed.bytes as i64 } else { 0 };
    listing.weights.iter().map(bytes).sum()
}

fn check_on(kernel: &str, dtype: DType, graph: &Graph, calls: &[Vec<Tensor>]) {
    check(&setup(), graph, calls, |card, names| {
        count(&names, kernel) == usize::from(card.eight_bit().contains(&dtype))
    });
}

#[test]
fn sums_of_integers_are_exact() {
    for (dtype, usual, kernel) in [(DType::U8, 100, "mma"), (DType::I8, 100, "mma"), (DType::U8, 3, "gemm_stream")] {
        let graph = product(dtype, usual);
        check_on(kernel, dtype, &graph, &calls(&graph, ["rows"], &[[usual + 30], [0], [1]]));
    }
}

#[test]
fn short_last_steps_share_their_lines() {
    // Eight, four and two groups of columns lie in the place of one.
    for (dtype, usual, sizes, kernel) in [
        (DType::U8, 100, [10, 300], "mma"),
        (DType::I8, 3, [157, 330], "gemm_stream"),
        (DType::I8, 100, [320, 410], "mma"),
    ] {
        let graph = product_of(dtype, usual, sizes);
        let (plan, calls) = (setup().plan(&graph), calls(&graph, ["rows"], &[[usual + 30], [1]]));
        let listing = setup().listing(&plan, &Target::usual(90).unwrap());
        let lines = (sizes[0] + 127) / 128 * 128 * sizes[1];
        assert!((1..lines - 16_000).contains(&packed_bytes(&listing)), "{sizes:?}");
        check_on(kernel, dtype, &graph, &calls);
        if usual > 16 {
            setup().mma().check(&graph, &calls);
        }
    }
    let graph = product_of(DType::U8, 100, [320, 410]);
    if let Some(mut rig) = wgmma_rig::<Gemm>(&setup().plan(&graph), "64x32/3h 128x96ap 128x96w 128x64d") {
        rig.check(&graph, &calls(&graph, ["rows"], &[[140], [1]]), 0.0);
    }
}

#[test]
fn each_channel_takes_four_taps_at_once() {
    for (dtype, channels, taps, stride) in [(DType::U8, 16, 5, 1), (DType::I8, 8, 7, 2), (DType::I8, 5, 9, 3)] {
        let graph = layer(dtype, channels, [channels, channels, taps, stride]);
        check_on("depthwise", dtype, &graph, &images(&graph));
        if let Some(mut rig) = sample_rig::<Depthwise>(&setup().plan(&graph), 6) {
            rig.check(&graph, &images(&graph), 0.0);
        }
    }
}

#[test]
fn sums_of_integers_meet_in_a_gate() {
    let mut g = Graph::default();
    let x = g.input("x", DType::F32, shape![40, 144]);
    let x = quantise(&mut g, x, DType::I8);
    let b = weights(&mut g, DType::I8, &[144, 48]);
    let sums = g.compute(DType::I32, shape![40, 48], Op::MatMul { a: g.operand(x), b });
    let y = g.map(DType::I32, shape![40, 24], |g, at| g.at(sums, at) * g.at(sums, &[at[0].clone(), &at[1] + 24]));
    emit(&mut g, y);
    check(&setup(), &g, &calls(&g, [], &[[]]), |_, names| names.len() == 2);
}

#[test]
fn convolutions_of_integers_are_padded_with_the_zero_point() {
    for (dtype, sizes) in [(DType::U8, [40, 44, 1, 1]), (DType::I8, [64, 64, 16, 2])] {
        let graph = convolution(dtype, sizes);
        check_on("mma", dtype, &graph, &images(&graph));
    }
    for (dtype, sizes, kernel) in [
        (DType::U8, [6, 6, 6, 1], "depthwise"),
        (DType::I8, [24, 24, 24, 2], "depthwise"),
        (DType::U8, [6, 20, 2, 2], "conv"),
    ] {
        let graph = convolution(dtype, sizes);
        check_on(kernel, dtype, &graph, &images(&graph));
    }
}

#[test]
fn products_of_eight_bit_floats() {
    for (usual, kernel) in [(100, "mma"), (3, "gemm_stream")] {
        let graph = product(E4M3, usual);
        check_on(kernel, E4M3, &graph, &calls(&graph, ["rows"], &[[usual + 30], [1]]));
    }
    let graph = convolution(E4M3, [48, 40, 1, 1]);
    check_on("mma", E4M3, &graph, &images(&graph));
}

#[test]
fn every_kind_of_tile() {
    let graph = product(DType::U8, 100);
    if let Some(mut rig) = wgmma_rig::<Gemm>(&setup().plan(&graph), "64x32/3h 128x96ap 128x96w 128x64d") {
        rig.check(&graph, &calls(&graph, ["rows"], &[[140], [1]]), 0.0);
    }
    let graph = convolution(DType::I8, [64, 72, 1, 1]);
    if let Some(mut rig) = wgmma_rig::<Gemm>(&setup().plan(&graph), "64x32/2sh 128x96sap 128x64") {
        rig.check(&graph, &images(&graph), 0.0);
    }
}

#[test]
fn lanes_trade_the_codes_of_a_residual_and_a_result() {
    let mut g = Graph::default();
    let rows = g.dimension("rows", 0, 300, 700);
    let [x, before] = [16, 208].map(|width| {
        let x = g.input(&format!("x{width}"), DType::F32, shape![rows, width]);
        quantise(&mut g, x, DType::I8)
    });
    let (a, b) = (g.operand(x), weights(&mut g, DType::I8, &[16, 208]));
    let sums = g.compute(DType::I32, shape![rows, 208], Op::MatMul { a, b });
    let y = g.map(DType::I8, shape![rows, 208], |g, at| {
        let [sum, before] = [sums, before].map(|value| g.at(value, at).cast(DType::F32));
        quantised(sum * Expr::number(DType::F32, 1.0 / 1024.0) + before, DType::I8, 0.0)
    });
    let (a, b) = (g.operand(y), weights(&mut g, DType::I8, &[208, 8]));
    finish(&mut g, DType::I8, shape![rows, 8], Op::MatMul { a, b });
    if let Some(mut rig) = wgmma_rig::<Gemm>(&setup().plan(&g), "128x128w 128x160a 128x224w") {
        assert!(rig.program.listing.sources.iter().any(|source| source.contains("BYTE_RUNS true")));
        rig.check(&g, &calls(&g, ["rows"], &[[500], [1]]), 0.0);
    }
}

#[test]
fn every_byte_is_widened_exactly() {
    let (mut g, mut call) = (Graph::default(), vec![]);
    // A map of many elements moves them in packs.
    let n = g.dimension("n", 1, 1 << 22, 1 << 22);
    for (dtype, least) in [(DType::U8, 0), (DType::I8, -128)] {
        let x = g.input(&dtype.to_string(), dtype, shape![n]);
        let y = g.map(DType::F32, shape![n], |g, at| g.at(x, at).cast(DType::F32));
        emit(&mut g, y);
        call.push(Tensor::from_fn(dtype, vec![256], |at| Scalar::Int(least + at as i64)));
    }
    Setup::fp32().tolerance(0.0).check(&g, &[call]);
}

#[test]
fn quantising_rounds_ties_to_even_and_saturates() {
    let odd = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 5e6, -5e6, 3e9, 0.500_000_06, 0.499_999_97, 1e-3, 3e-3];
    let numbers: Vec<f64> = (-2000..2000).map(|quarters| f64::from(quarters) / 4.0).chain(odd).collect();
    let mut g = Graph::default();
    let x = g.input("x", DType::F32, shape![numbers.len() as i64]);
    for (dtype, zero) in [(DType::U8, 0.0), (DType::U8, 127.0), (DType::I8, 0.0), (DType::I8, -3.0), (DType::I8, 0.5)] {
        let codes = g.map(dtype, g[x].shape.clone(), |g, at| quantised(g.at(x, at), dtype, zero));
        let floats = g.map(DType::F32, g[x].shape.clone(), |g, at| clamped(g.at(x, at), dtype, zero));
        [codes, floats].into_iter().for_each(|y| emit(&mut g, y));
    }
    let y = g.map(DType::F32, g[x].shape.clone(), |g, at| quantised(g.at(x, at), E4M3, 0.0).decoded(E4M3));
    emit(&mut g, y);
    let call = vec![Tensor::from_fn(DType::F32, vec![numbers.len()], |at| Scalar::Float(numbers[at]))];
    Setup::fp32().tolerance(0.0).check(&g, &[call]);
}

#[test]
fn a_maximum_between_equal_scales_is_taken_of_the_codes() {
    for (dtype, zero, channels, pools) in [(DType::U8, 121.0, 24, 1), (DType::I8, 0.0, 32, 1), (DType::I8, 3.0, 7, 0)] {
        let mut g = Graph::default();
        let x = g.input("x", DType::F32, shape![49, channels]);
        let (x, scale) = (quantise(&mut g, x, dtype), Expr::number(DType::F32, 0.37));
        // A second reader keeps the codes stored.
        let all = g.operand(x);
        emit_reduction(&mut g, dtype, Reduction::Combine(Combine::Min), all, 1);
        let input = Operand::new(shape![51, channels, 3], |at| {
            let row = &at[0] + &at[2];
            let float = (g.at(x, &[row.clone(), at[1].clone()]).cast(DType::F32) - scale.like(zero)) * &scale;
            Expr::flag(row.below(49)).select(&float, &float.like(f64::NEG_INFINITY))
        });
        let op = Op::Reduce { kind: Reduction::Combine(Combine::Max), input };
        let most = g.compute(DType::F32, shape![51, channels], op);
        let y = g.map(dtype, shape![51, channels], |g, at| quantised(g.at(most, at) / &scale, dtype, zero));
        emit(&mut g, y);
        check(&setup(), &g, &calls(&g, [], &[[]]), |_, names| count(&names, "pool") == pools);
    }
}

#[test]
fn a_long_function_of_one_code_is_looked_up() {
    for (dtype, zero) in [(DType::I8, 0.0), (DType::U8, 77.0)] {
        let mut g = Graph::default();
        let x = g.input("x", DType::F32, shape![70, 144]);
        let x = quantise(&mut g, x, dtype);
        let b = weights(&mut g, dtype, &[144, 44]);
        let sums = g.compute(DType::I32, shape![70, 44], Op::MatMul { a: g.operand(x), b });
        let through = |x: Expr, scale: f64| {
            let scale = x.like(scale);
            (quantised(x / &scale, dtype, zero).cast(DType::F32) - scale.like(zero)) * scale
        };
        let y = g.map(dtype, shape![70, 44], |g, at| {
            let x = through(g.at(sums, at).cast(DType::F32) * Expr::number(DType::F32, 1.0 / 32768.0), 0.0625);
            quantised(&x * through(x.unary(Unary::Sigmoid), 0.0079) / x.like(0.043), dtype, zero)
        });
        let floats = g.map(DType::F32, shape![70, 44], |g, at| g.at(y, at).cast(DType::F32));
        [y, floats].into_iter().for_each(|y| emit(&mut g, y));
        let plan = setup().plan(&g);
        let is_sigmoid = |part: &Expr| matches!(part.kind(), Kind::Unary(Unary::Sigmoid, _));
        assert!(!plan.graph.nodes.iter().flat_map(|node| node.exprs()).any(|expr| expr.any(is_sigmoid)));
        setup().check_plan(&plan, &g, &calls(&g, [], &[[]]));
    }
}
