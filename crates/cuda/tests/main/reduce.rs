//! Reductions and norms, along and across memory, by one thread and by the whole card.

use unstall_cuda_kernels::families::group_norm::GroupNorm;
use unstall_cuda_kernels::launch::Target;
use unstall_ir::reference::testing::{random, random_in};
use unstall_ir::{Combine, DType, Dim, Expr, Graph, NormKind, Op, Operand, Reduction, Scalar, Tensor, Unary};

use crate::graphs::{calls, emit, emit_reduction, setup, shape};
use crate::harness::{Rig, gpu, sample_rig};

const SUM: Reduction = Reduction::Combine(Combine::Sum);

#[test]
fn rows_and_columns_are_reduced_by_teams_of_every_size() {
    let cases: [(_, _, &[_]); 4] = [
        (DType::F32, [300, 6], &[[0, 4], [4, 0], [1, 1], [257, 7], [5, 90]]),
        (DType::F16, [20, 256], &[[1, 1], [7, 255], [9, 257], [24, 512]]),
        (DType::I32, [2, 20_000], &[[0, 0], [1, 1], [3, 1025], [2, 20_001]]),
        (DType::F64, [9_000, 4], &[[1, 1], [130, 3], [9_001, 4]]),
    ];
    for (dtype, [rows, length], sizes) in cases {
        let mut graph = Graph::default();
        let (n, m) = (graph.dimension("n", 0, rows, 2 * rows), graph.dimension("m", 0, length, 16 * length));
        let x = graph.input("x", dtype, shape![n, m]);
        for order in [[0, 1], [1, 0]] {
            for kind in [SUM, Reduction::Arg { max: order[0] == 0, last: order[0] == 1 }] {
                let input = graph.permuted(x, &order);
                emit_reduction(&mut graph, dtype, kind, input, 1);
            }
        }
        setup(dtype).check(&graph, &calls(&graph, ["n", "m"], sizes));
    }
}

#[test]
fn extremes_propagate_nan_and_break_ties_by_position() {
    let mut graph = Graph::default();
    let x = graph.input("x", DType::F32, shape![4, 70]);
    let combinations = [Combine::Min, Combine::Max, Combine::Product].map(Reduction::Combine);
    let positions = [(true, true), (true, false), (false, false)].map(|(max, last)| Reduction::Arg { max, last });
    for kind in combinations.into_iter().chain(positions) {
        let input = graph.operand(x);
        emit_reduction(&mut graph, DType::F32, kind, input, 1);
    }
    let number = |at: usize| if [75, 130, 279].contains(&at) { f64::NAN } else { [1.0, -1.0, 0.5, 2.0][at % 4] };
    setup(DType::F32).check(&graph, &[vec![Tensor::from_fn(DType::F32, vec![4, 70], |at| Scalar::Float(number(at)))]]);
}

#[test]
fn pooling_runs_across_channels() {
    for (dtype, channels) in [(DType::F16, 24), (DType::F32, 3)] {
        let mut graph = Graph::default();
        let (h, w) = (graph.dimension("h", 1, 12, 20), graph.dimension("w", 1, 12, 20));
        let x = graph.input("x", dtype, shape![2, h, w, channels]);
        let window = Operand::new(shape![2, h.ceil_div(2), w.ceil_div(2), channels, 3, 3], |at| {
            let (y, z) = (&at[1] * 2 + &at[4] - 1, &at[2] * 2 + &at[5] - 1);
            let inside = Dim::from(-1).below(y.minimum(&z)).minimum(y.below(&h)).minimum(z.below(&w));
            Expr::flag(inside)
                .select(&graph.at(x, &shape![at[0], y, z, at[3]]), &Expr::number(dtype, f64::NEG_INFINITY))
        });
        emit_reduction(&mut graph, dtype, Reduction::Combine(Combine::Max), window, 4);
        let whole = graph.permuted(x, &[0, 3, 1, 2]);
        emit_reduction(&mut graph, dtype, SUM, whole, 2);
        setup(dtype).check(&graph, &calls(&graph, ["h", "w"], &[[1, 1], [7, 12], [20, 20]]));
    }
}

#[test]
fn many_rows_are_streamed_through_a_norm() {
    for (width, usual) in [(96, 300), (1024, 30), (3072, 9)] {
        let mut graph = Graph::default();
        let n = graph.dimension("n", 0, usual, 3 * usual);
        let (x, shift) = (graph.input("x", DType::F16, shape![n, width]), graph.input("shift", DType::F16, shape![n]));
        let scale = graph.constant(random(DType::F32, &[width as usize], 5));
        let op = Op::Norm { kind: NormKind::Standard { epsilon: 1e-5 }, axes: 1, input: graph.operand(x) };
        let y = graph.compute(DType::F32, shape![n, width], op);
        let y = graph
            .map(DType::F16, shape![n, width], |g, at| g.at(y, at) * g.at(scale, &at[1..]) + g.at(shift, &at[..1]));
        emit(&mut graph, y);
        let (setup, one) = (setup(DType::F16), |card| Target { multiprocessors: 1, ..card });
        let listing = |card| setup.listing(&setup.plan(&graph), &one(card));
        assert!(listing(Target::usual(90).unwrap()).sources.iter().any(|source| source.contains("STREAMED true")));
        let Some(device) = gpu() else { continue };
        let calls = calls(&graph, ["n"], &[[2 * usual + 1], [0], [1]]);
        Rig::new(device, listing(device.target())).check(&graph, &calls, setup.tolerance);
    }
}

#[test]
fn a_norm_of_heads_and_their_rotation_are_one_kernel() {
    let mut g = Graph::default();
    let n = g.dimension("n", 0, 1100, 1100);
    let (x, heads) = (g.input("x", DType::F16, shape![n, 2, 16]), shape![n, 2, 16]);
    let input = Operand::new(heads.clone(), |at| g.at(x, at) * g.at(x, at));
    let sums = g.compute(DType::F32, shape![n, 2], Op::Reduce { kind: SUM, input });
    let y = g.map(DType::F16, heads, |g, at| {
        let partner = g.at(x, &[at[0].clone(), at[1].clone(), (&at[2] + 8).modulo(16)]);
        (g.at(x, at) - partner) / (g.at(sums, &at[..2]) + Expr::number(DType::F32, 0.1)).unary(Unary::Sqrt)
    });
    emit(&mut g, y);
    let setup = setup(DType::F16);
    let listing = setup.listing(&setup.plan(&g), &Target::usual(90).unwrap());
    assert_eq!(listing.classes.last().unwrap().entries.len(), 1, "{listing}");
    setup.check(&g, &calls(&g, ["n"], &[[1100], [0], [3]]));
}

#[test]
fn rows_of_any_length_are_normalised() {
    let standard = NormKind::Standard { epsilon: 1e-5 };
    let cases: [(DType, NormKind, [i64; 2], &[i64]); 5] = [
        (DType::F16, standard, [384, 384], &[384]),
        (DType::F32, NormKind::Rms { epsilon: 1e-6 }, [5, 9], &[0, 1, 8, 9]),
        (DType::F32, NormKind::Softmax, [100, 3000], &[1, 127, 128, 129, 1025, 3000]),
        (DType::F64, NormKind::LogSoftmax, [2000, 2100], &[1, 2047, 2100]),
        (DType::BF16, NormKind::Softmax, [16, 16], &[16]),
    ];
    for (dtype, kind, [usual, most], lengths) in cases {
        let mut graph = Graph::default();
        let n = graph.dimension("n", 0, 8, 9);
        let m = if usual == most { most.into() } else { graph.dimension("m", 0, usual, most) };
        let (x, across) = (graph.input("x", dtype, shape![n, m]), graph.input("across", dtype, shape![m, n]));
        let scale = graph.constant(random(dtype.computed(), &[most as usize], 5));
        for input in [graph.operand(x), graph.permuted(across, &[1, 0])] {
            let y = graph.compute(dtype.computed(), shape![n, m], Op::Norm { kind, axes: 1, input });
            let y = graph.map(dtype, shape![n, m], |graph, at| graph.at(y, at) * graph.at(scale, &at[1..]));
            emit(&mut graph, y);
        }
        let sizes: Vec<[i64; 2]> = lengths.iter().map(|&m| [5, m]).chain([[0, most], [9, usual]]).collect();
        setup(dtype).check(&graph, &calls(&graph, ["n", "m"], &sizes));
    }
}

/// Group norm of a channels-last image, with a scale for each channel and SiLU.
pub fn group_norm(dtype: DType, groups: i64, group: i64, [usual, most]: [i64; 2]) -> Graph {
    let mut graph = Graph::default();
    let (n, p) = (graph.dimension("n", 0, 2, 3), graph.dimension("p", 0, usual, most));
    let x = graph.input("x", dtype, shape![n, p, groups, group]);
    let scale = graph.constant(random(DType::F32, &[groups as usize, group as usize], 5));
    let op = Op::Norm { kind: NormKind::Standard { epsilon: 1e-5 }, axes: 2, input: graph.permuted(x, &[0, 2, 1, 3]) };
    let y = graph.compute(DType::F32, shape![n, groups, p, group], op);
    let y = graph.map(dtype, shape![n, p, groups, group], |graph, at| {
        let y = graph.at(y, &shape![at[0], at[2], at[1], at[3]]) * graph.at(scale, &at[2..]);
        y.unary(Unary::Sigmoid) * y
    });
    emit(&mut graph, y);
    graph
}

#[test]
fn groups_of_channels_are_normalised_in_one_pass_and_in_two() {
    let cases =
        [(DType::F16, 8, 10, 400), (DType::F16, 4, 4, 100_000), (DType::F32, 6, 1, 50), (DType::F32, 2, 16, 900)];
    for (dtype, groups, group, usual) in cases {
        let graph = group_norm(dtype, groups, group, [usual, 200_000]);
        let mut calls = calls(&graph, ["n", "p"], &[[0, 4], [1, 0], [1, 1], [3, 63], [1, 1100]]);
        if dtype == DType::F32 {
            // The variance of these would cancel if it came from sums of squares.
            calls.push(vec![random_in(dtype, &[1, 300, groups as usize, group as usize], 29.0, 31.0, 2)]);
        }
        setup(dtype).check(&graph, &calls);
    }
}

#[test]
fn groups_are_shared_among_warps_and_blocks_in_any_way() {
    let (graph, setup) = (group_norm(DType::F16, 16, 10, [4000, 4000]), setup(DType::F16));
    let Some(mut rig) = sample_rig::<GroupNorm>(&setup.plan(&graph), 8) else { return };
    rig.check(&graph, &calls(&graph, ["n", "p"], &[[1, 1], [3, 63], [1, 1100]]), setup.tolerance);
}

#[test]
fn blocks_share_a_few_long_rows() {
    let unscaled = |dtype, multiple: i64, usual, step: i64| {
        let mut graph = Graph::default();
        let (n, p) = (graph.dimension("n", 0, 2, 3), graph.dimension("p", 0, usual, 200_000));
        let x = graph.input("x", dtype, shape![n, p, multiple]);
        let shape = shape![n, p, multiple / step];
        let input = Operand::new(shape.clone(), |at| graph.at(x, &shape![at[0], at[1], &at[2] * step]));
        let y = graph.compute(dtype, shape, Op::Norm { kind: NormKind::Standard { epsilon: 1e-5 }, axes: 2, input });
        emit(&mut graph, y);
        graph
    };
    for (dtype, graph) in [
        (DType::F16, group_norm(DType::F16, 1, 40, [900, 200_000])),
        (DType::F16, group_norm(DType::F16, 1, 320, [20_000, 200_000])),
        (DType::F16, unscaled(DType::F16, 24, 100_000, 1)),
        (DType::F16, unscaled(DType::F16, 1200, 1000, 3)),
        (DType::F32, unscaled(DType::F32, 1, 20_000, 1)),
    ] {
        let setup = setup(dtype);
        let listing = setup.listing(&setup.plan(&graph), &unstall_cuda_kernels::launch::Target::usual(90).unwrap());
        assert!(listing.to_string().contains("group_norm"), "{listing}");
        setup.check(&graph, &calls(&graph, ["n", "p"], &[[0, 4], [1, 0], [1, 2], [3, 63], [1, 1100]]));
    }
}

#[test]
fn a_norm_of_gathered_rows_reads_them_in_packs() {
    let mut graph = Graph::default();
    let n = graph.dimension("n", 0, 64, 64);
    let (ids, table) = (graph.input("ids", DType::U8, shape![n]), graph.constant(random(DType::F32, &[10, 256], 3)));
    let input = Operand::new(shape![n, 256], |at| {
        graph.gather(table, vec![graph.at(ids, &at[..1]).index(&10.into(), "gather".into()), Expr::size(&at[1])])
    });
    let y = graph.compute(DType::F32, shape![n, 256], Op::Norm { kind: NormKind::Softmax, axes: 1, input });
    emit(&mut graph, y);
    let setup = setup(DType::F32);
    let listing = setup.listing(&setup.plan(&graph), &unstall_cuda_kernels::launch::Target::usual(90).unwrap());
    let packed = |source: &String| source.contains("#define STRIDE 1\n#define WIDTH 4\n");
    assert!(listing.sources.iter().any(packed), "{listing}");
    setup.check(&graph, &calls(&graph, ["n"], &[[1], [9]]));
}
