//! Maps: every scalar operation, and the index maps that decide how a kernel reads and writes.

use unstall_ir::reference::testing::{random, random_in};
use unstall_ir::{Binary, DType, Dim, Expr, Graph, Op, Scalar, Store, Tensor, Unary};

use crate::graphs::{calls, emit, setup, shape};
use crate::harness::Setup;

const INTEGERS: [DType; 8] =
    [DType::U8, DType::I8, DType::U16, DType::I16, DType::U32, DType::I32, DType::U64, DType::I64];
const COMPARISONS: [Binary; 3] = [Binary::Equal, Binary::Less, Binary::LessOrEqual];
const ARITHMETIC: [Binary; 9] = {
    use Binary::*;
    [Add, Sub, Mul, Div, Rem, Mod, Pow, Min, Max]
};
const FLOAT_UNARIES: [Unary; 27] = {
    use Unary::*;
    [
        Abs, Neg, Sign, IsNan, Floor, Ceil, Round, Sqrt, Exp, Expm1, Log, Log1p, Erf, Sigmoid, Tanh, Gelu, Sin, Cos,
        Tan, Asin, Acos, Atan, Sinh, Cosh, Asinh, Acosh, Atanh,
    ]
};

/// Asks for lower precision, so that 16-bit outputs may be approximated.
fn approximate(dtype: DType) -> Setup {
    let mut setup = setup(dtype);
    setup.options.narrow = Some(dtype).filter(|dtype| dtype.is_narrow());
    setup
}

/// One kernel that stores each of `results` for every pair of `numbers`, in the type given with it.
fn check_pairs(dtype: DType, numbers: &[Scalar], results: impl Fn(&Expr, &Expr) -> Vec<(DType, Expr)>) {
    let (mut graph, count) = (Graph::default(), numbers.len() as i64);
    let (x, shape) = (graph.input("x", dtype, shape![count]), shape![count, count]);
    let axes = Dim::axes(&shape);
    let mut stores = Vec::new();
    for (stored, expr) in results(&graph.at(x, &axes[..1]), &graph.at(x, &axes[1..])) {
        let value = graph.value(stored, shape.clone());
        stores.push(Store { value, offset: Dim::dense_offset(&shape), expr });
        emit(&mut graph, value);
    }
    graph.push(Op::Map, shape, stores);
    approximate(dtype).check(&graph, &[vec![Tensor::from_fn(dtype, vec![numbers.len()], |at| numbers[at])]]);
}

fn casts(x: &Expr) -> impl Iterator<Item = (DType, Expr)> {
    let types = INTEGERS.into_iter().chain([DType::Bool, DType::F16, DType::BF16, DType::F32, DType::F64]);
    types.map(|dtype| (dtype, x.cast(dtype)))
}

#[test]
fn every_integer_operation_wraps_as_the_reference_does() {
    for dtype in INTEGERS {
        let (least, most) = dtype.limits().unwrap();
        let numbers = [0, 1, 2, 3, 7, 8, 31, 32, 64, -1, -2, -7, least, least + 1, most];
        let numbers = numbers.map(|number| Scalar::Int(number as i64).cast(DType::I64, dtype));
        check_pairs(dtype, &numbers, |a, b| {
            let bits = [Binary::And, Binary::Or, Binary::Xor, Binary::ShiftLeft, Binary::ShiftRight];
            let binaries = ARITHMETIC.into_iter().chain(COMPARISONS).chain(bits).map(|op| a.binary(op, b));
            let unaries = [Unary::Abs, Unary::Neg, Unary::Sign, Unary::Not].map(|op| a.unary(op));
            binaries.chain(unaries).map(|expr| (expr.dtype(), expr)).chain(casts(a)).collect()
        });
    }
    check_pairs(DType::Bool, &[Scalar::Int(0), Scalar::Int(1)], |a, b| {
        let binaries = [Binary::And, Binary::Or, Binary::Xor, Binary::Min, Binary::Max].into_iter().chain(COMPARISONS);
        let exprs = binaries.map(|op| a.binary(op, b)).chain([a.unary(Unary::Not)]);
        exprs.map(|expr| (DType::Bool, expr)).chain(casts(a)).collect()
    });
}

#[test]
fn every_float_operation_matches_the_reference() {
    let numbers = [0.0, -0.0, 0.25, -0.5, 1.0, -1.0, 1.5, 2.5, -2.0, -3.25, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];
    for dtype in [DType::F32, DType::F64, DType::F16, DType::BF16] {
        check_pairs(dtype, &numbers.map(Scalar::Float), |a, b| {
            let binaries = ARITHMETIC.into_iter().chain(COMPARISONS).map(|op| a.binary(op, b));
            let exprs = binaries.chain(FLOAT_UNARIES.map(|op| a.unary(op))).chain([a * a.unary(Unary::Sigmoid)]);
            // With 16-bit results alone, the kernel uses the approximate functions.
            exprs.map(|expr| (dtype, expr.cast(dtype.computed()))).collect()
        });
    }
    let wide = [0.0, 0.5, -0.9, 255.9, -129.0, 65519.0, 65520.0, 3e9, -3e9, 1e19, 1e30, -1e30, f64::INFINITY, f64::NAN];
    for dtype in [DType::F32, DType::F64] {
        check_pairs(dtype, &wide.map(|number| Scalar::of(dtype, number)), |a, _| casts(a).collect());
    }
}

#[test]
fn approximate_activations_stay_within_the_rounding_of_f16() {
    let mut graph = Graph::default();
    let x = graph.input("x", DType::F16, shape![2000]);
    let functions: [fn(Expr) -> Expr; 3] =
        [|x| x.unary(Unary::Gelu), |x| x.unary(Unary::Sigmoid) * x, |x| x.unary(Unary::Tanh)];
    for function in functions {
        let y = graph.map(DType::F16, shape![2000], |graph, at| function(graph.at(x, at)));
        emit(&mut graph, y);
    }
    let calls = [0.01, 1.0, 4.0, 12.0, 6e4].map(|most| vec![random_in(DType::F16, &[2000], -most, most, 1)]);
    approximate(DType::F16).check(&graph, &calls);
}

#[test]
fn an_output_in_the_models_own_type_is_not_approximated() {
    let mut graph = Graph::default();
    let x = graph.input("x", DType::F16, shape![64]);
    let y = graph.map(DType::F16, shape![64], |graph, at| graph.at(x, at).unary(Unary::Gelu));
    emit(&mut graph, y);
    setup(DType::F16).check(&graph, &[vec![random_in(DType::F16, &[64], -4.0, -3.2, 1)]]);
}

#[test]
fn broadcasts_concatenations_and_pads_run_in_packs_at_every_size() {
    for dtype in [DType::F16, DType::F32, DType::U8, DType::I64] {
        let mut graph = Graph::default();
        let (n, m) = (graph.dimension("n", 0, 9, 70), graph.dimension("m", 0, 16, 65));
        let (x, z) = (graph.input("x", dtype, shape![n, 24]), graph.input("z", dtype, shape![n, m]));
        let bias = graph.constant(random(dtype, &[24], 7));
        let joined = graph.map(dtype, shape![n, &m + 24], |graph, at| {
            let left = graph.at(x, at) + graph.at(bias, &at[1..]);
            Expr::flag(at[1].below(24)).select(&left, &graph.at(z, &[at[0].clone(), &at[1] - 24]))
        });
        let scaled = graph.map(dtype, shape![n, m], |graph, at| graph.at(z, at) * graph.at(x, &shape![at[0], 3]));
        let padded = graph.map(dtype, shape![&n + 3, 32], |graph, at| {
            let inside = Dim::from(1).below(&at[0]).minimum(at[0].below(&n + 2)).minimum(at[1].below(24));
            Expr::flag(inside).select(&graph.at(x, &shape![&at[0] - 2, at[1]]), &Expr::number(dtype, 5.0))
        });
        let rolled = graph.map(dtype, shape![n, m], |graph, at| {
            graph.at(z, &[(&at[0] - 5).floor_div(2).modulo(&n), (&at[1] - 3).modulo(&m)])
        });
        [joined, scaled, padded, rolled].into_iter().for_each(|value| emit(&mut graph, value));
        let sizes = [[0, 5], [3, 0], [1, 1], [9, 16], [43, 7], [31, 33], [70, 65]];
        setup(dtype).check(&graph, &calls(&graph, ["n", "m"], &sizes));
    }
}

#[test]
fn transposes_are_tiled() {
    for dtype in [DType::F16, DType::F32] {
        let mut graph = Graph::default();
        let (n, m) = (graph.dimension("n", 0, 64, 129), graph.dimension("m", 0, 64, 131));
        let x = graph.input("x", dtype, shape![2, n, m]);
        let y = graph.transpose(x, &[0, 2, 1]);
        emit(&mut graph, y);
        setup(dtype).check(&graph, &calls(&graph, ["n", "m"], &[[0, 3], [1, 1], [63, 65], [64, 32], [129, 131]]));
    }
}

#[test]
fn an_index_out_of_range_fails_only_where_it_is_used() {
    let mut graph = Graph::default();
    let n = graph.dimension("n", 0, 4, 300);
    let ids = graph.input("ids", DType::I32, shape![n]);
    let table = graph.constant(random(DType::F32, &[10, 12], 3));
    let y = graph.map(DType::F32, shape![n, 12], |graph, at| {
        let id = graph.at(ids, &at[..1]);
        let row = graph.gather(table, vec![id.index(&10.into(), "gather".into()), Expr::size(&at[1])]);
        id.binary(Binary::Less, &id.like(100.0)).select(&row, &row.like(-1.0))
    });
    emit(&mut graph, y);
    let ids = |ids: &[i64]| vec![Tensor::from_fn(DType::I32, vec![ids.len()], |at| Scalar::Int(ids[at]))];
    let many = vec![random_in(DType::I32, &[300], -10.0, 10.0, 1)];
    setup(DType::F32).check(&graph, &[ids(&[]), ids(&[0, 10]), ids(&[9, -10, 5000]), ids(&[-11]), many]);
}

#[test]
fn the_channels_of_a_pixel_share_its_resampling() {
    let (mut graph, setup) = (Graph::default(), setup(DType::F16));
    let n = graph.dimension("n", 1, 20_000, 20_000);
    let x = graph.input("x", DType::F16, shape![n, 192]);
    let y = graph.map(DType::F16, shape![&n * 3, 192], |graph, at| {
        let place = Expr::size(&at[0]).cast(DType::F32) * Expr::number(DType::F32, 0.375);
        let tap = |shift: i32| {
            let whole = place.unary(Unary::Floor) + place.like(shift.into());
            let weight = (place.like(2.0) - (&place - &whole).unary(Unary::Abs)) * place.like(0.25);
            let row = whole.cast(DType::I64).binary(Binary::Min, &Expr::size(&n - 1));
            weight * graph.gather(x, vec![row, Expr::size(&at[1])])
        };
        tap(0) + tap(1) + tap(2)
    });
    emit(&mut graph, y);
    let listing = setup.listing(&setup.plan(&graph), &unstall_cuda_kernels::launch::Target::usual(90).unwrap());
    assert!(listing.sources.iter().any(|source| source.contains("#define SHARES true")));
    setup.check(&graph, &calls(&graph, ["n"], &[[1], [47]]));
}
