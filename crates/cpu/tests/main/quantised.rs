//! Products of 8-bit integers, and of floats with packed weights.

use unstall_ir::reference::{self, testing};
use unstall_ir::{
    Blocks, Code, Combine, Conv, DType, Dim, Encoding, Expr, Graph, Op, Operand, Reduction, Scalar, Tensor, ValueId,
};
use unstall_rewrite::{Options, plan};

use crate::harness::{Rig, check, dims};

/// Every byte of the type is as likely.
fn codes(rng: &mut fastrand::Rng, dtype: DType, shape: &[usize]) -> Tensor {
    // The last codes of an 8-bit float are no numbers.
    let mask = if dtype == DType::Code(Code::F8E4M3Fn) { 0xf7 } else { u8::MAX >> (8 - dtype.bits()) };
    let bytes: Vec<u8> = (0..shape.iter().product()).map(|_: usize| rng.u8(..) & mask).collect();
    Tensor::new(dtype, shape.to_vec(), bytes).unwrap()
}

fn times(g: &mut Graph, dtype: DType, x: ValueId, b: Operand) {
    let shape = vec![g[x].shape[0].clone(), b.shape[1].clone()];
    let y = g.compute(dtype, shape, Op::MatMul { a: g.operand(x), b });
    g.output("y", y);
}

/// With inputs that reach both ends of their type, where a kernel that adds in 16 bits would saturate.
fn check_exact(g: &Graph, rng: &mut fastrand::Rng, sizes: &[i64]) {
    let mut rig = Rig::new(plan(g.clone(), &Options::default()).unwrap());
    for &n in sizes {
        let shaped = testing::random_inputs(g, &[("n", n)], 0);
        let inputs: Vec<Tensor> = shaped.iter().map(|input| codes(rng, input.dtype(), input.shape())).collect();
        assert!(rig.run(&inputs).unwrap() == reference::run(g, &inputs).unwrap(), "n = {n}\n{g}");
    }
}

#[test]
fn sums_of_integers_are_exact() {
    let mut rng = fastrand::Rng::with_seed(0);
    for (dtype, depth, columns) in [(DType::U8, 1, 1), (DType::U8, 515, 17), (DType::I8, 64, 270), (DType::I8, 33, 16)]
    {
        let mut g = Graph::default();
        let n = g.dimension("n", 0, 8, 200);
        let x = g.input("x", dtype, vec![n, depth.into()]);
        let w = g.constant(codes(&mut rng, DType::I8, &[depth as usize, columns]));
        let b = g.operand(w);
        times(&mut g, DType::I32, x, b);
        check_exact(&g, &mut rng, &[0, 1, 7, 150]);
    }
}

#[test]
fn an_image_of_integers_is_padded_with_its_zero_point() {
    let mut rng = fastrand::Rng::with_seed(1);
    for (dtype, channels, outputs, groups) in
        [(DType::U8, 3, 5, 1), (DType::I8, 33, 20, 1), (DType::U8, 10, 6, 2), (DType::I8, 19, 19, 19)]
    {
        let mut g = Graph::default();
        let n = g.dimension("n", 1, 8, 9);
        let x = g.input("x", dtype, vec![2.into(), n.clone(), 5.into(), channels.into()]);
        let zero = g.input("zero", dtype, vec![]);
        let filter = g.constant(codes(&mut rng, DType::I8, &[outputs, 3, 3, (channels / groups) as usize]));
        let conv = Conv {
            image: g.operand(x),
            padding: Some(g.operand(zero)),
            filter: g.operand(filter),
            strides: vec![1, 2],
            dilations: vec![1, 1],
            pads: dims(&[1, 2]),
            groups,
            transposed: false,
        };
        let y = g.compute(DType::I32, vec![2.into(), n, 4.into(), Dim::from(outputs as i64)], Op::Conv(Box::new(conv)));
        g.output("y", y);
        check_exact(&g, &mut rng, &[1, 6]);
    }
}

#[test]
fn packed_weights_give_what_their_floats_do() {
    let mut rng = fastrand::Rng::with_seed(2);
    let [u2, i4, u4, f4, f8] = [Code::U2, Code::I4, Code::U4, Code::F4E2M1, Code::F8E4M3Fn].map(DType::Code);
    // The zero points are all one, codes, or floats.
    for (dtype, [columns, depth], block, zeros) in [
        (u4, [70usize, 288usize], 32, 0),
        (u4, [16, 44], 16, 1),
        (i4, [33, 64], 16, 1),
        (i4, [5, 30], 5, 2),
        (u2, [20, 72], 16, 1),
        (DType::I8, [300, 301], 301, 0),
        (DType::U8, [17, 512], 256, 2),
        (f4, [18, 32], 16, 0),
        (f8, [18, 40], 40, 0),
    ] {
        let listed = vec![columns, depth.div_ceil(block)];
        let zeros = match zeros {
            0 => Tensor::from_f32(vec![1, 1], &[if dtype == u4 { 8.0 } else { 0.0 }]),
            1 => codes(&mut rng, dtype, &listed),
            _ => Tensor::from_fn(DType::F32, listed.clone(), |_| Scalar::Float(rng.f64() * 4.0)),
        };
        let blocks =
            Blocks { sizes: vec![1, block], groups: None, scales: testing::random(DType::F32, &listed, 1), zeros };
        let encoding = Encoding { codes: codes(&mut rng, dtype, &[columns, depth]), levels: None, blocks };
        let mut g = Graph::default();
        let n = g.dimension("n", 0, 8, 200);
        let x = g.input("x", DType::F32, vec![n, (depth as i64).into()]);
        let w = g.constant(Tensor::encoded(DType::F32, encoding));
        let b = g.permuted(w, &[1, 0]);
        times(&mut g, DType::F32, x, b);
        assert!(unstall_cpu::packed(&plan(g.clone(), &Options::default()).unwrap(), 0).is_some(), "{dtype}");
        check(&g, &[[0], [1], [4], [5], [20]], 1e-5);
    }
}

#[test]
fn both_ends_of_a_range() {
    let mut g = Graph::default();
    let n = g.dimension("n", 0, 8, 20_000);
    let x = g.input("x", DType::F32, vec![n.clone()]);
    let input = Operand::new(vec![2.into(), n], |at| {
        g.at(x, &at[1..]) * Expr::size(Dim::from(1) - &at[0] * 2).cast(DType::F32)
    });
    let ends = g.compute(DType::F32, vec![2.into()], Op::Reduce { kind: Reduction::Combine(Combine::Max), input });
    g.output("ends", ends);
    let mut rig = Rig::new(plan(g.clone(), &Options::default()).unwrap());
    let long: Vec<f32> = (0..17_000).map(|at| (at as f32).sin() * at as f32).collect();
    for numbers in [&long[..], &[], &[3.0, 2.0], &[-3.0, f32::NEG_INFINITY], &[1.0, f32::NAN], &[-f32::NAN, 1.0]] {
        let inputs = [Tensor::from_f32(vec![numbers.len()], numbers)];
        testing::compare_all(&rig.run(&inputs).unwrap(), &reference::run(&g, &inputs).unwrap(), 0.0).unwrap();
    }
}
