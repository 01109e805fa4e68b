//! Times tiles on large products: `cargo test -p unstall-cuda large:: -- --ignored --nocapture`.
//!
//! Each runs for long enough to meet the card's power limit. `UNSTALL_TEST_LAYERS` may replace `LAYERS`.

use unstall_cuda_kernels::families::gemm::Gemm;
use unstall_cuda_kernels::listing::Kernels;
use unstall_cuda_kernels::{Choice, Family, Listing, Step};
use unstall_ir::reference::testing::random_in;
use unstall_ir::{Code, DType, Dim, Expr, Graph, NormKind, Op, Tensor, Unary, ValueId};
use unstall_schedule::classes::Classes;

use crate::eight_bit::quantised;
use crate::graphs::{emit, shape};
use crate::harness::Setup;
use crate::timing::{blank, card, noise, rig_for_timing};

/// The type, rows, depth and columns; what follows the bias; and the tiles to time beside the estimate's.
const LAYERS: &str = "f16 12288 1024 4096 gelu 128x256wp1 128x192ap
                      f16 12288 4096 1024 norm 128x256wp1 128x256p
                      i8 12288 1024 3072 nothing 128x256wp1 128x128ap";
const SEED: i64 = 16384;
/// For each tile, and twice as long before the first.
const MICROSECONDS: f64 = 24_000.0;

/// A product whose operands maps have just written.
fn layer(dtype: DType, [rows, depth, columns]: [i64; 3], then: &str) -> Graph {
    let mut g = Graph::default();
    let (width, rows) = (columns as usize, g.dimension("rows", 1, rows, rows.max(1 << 14)));
    g.input("rows", DType::F16, shape![rows]);
    // A second reader keeps a value in memory.
    let keep = |g: &mut Graph, x: ValueId| {
        let first = g.map(DType::F32, shape![rows], |g, at| g.at(x, &[at[0].clone(), 0.into()]).cast(DType::F32));
        emit(g, first);
        x
    };
    let spread = |g: &mut Graph, dtype: DType, width: i64| {
        let seed = g.input(&format!("x{}", g.inputs.len()), dtype, shape![SEED]);
        g.map(dtype, shape![rows, width], |g, at| match g.at(seed, &[(&at[0] * 40 + &at[1]).modulo(SEED)]) {
            x if dtype == DType::F16 => x.unary(Unary::Neg),
            x => x,
        })
    };
    let residual = matches!(then, "residual" | "norm").then(|| spread(&mut g, DType::F16, columns));
    let residual = residual.map(|x| keep(&mut g, x));
    let x = spread(&mut g, dtype, depth);
    let op = Op::MatMul { a: g.operand(x), b: blank(dtype)(&mut g, depth as usize, width) };
    let sums = g.compute(if dtype == DType::I8 { DType::I32 } else { DType::F32 }, shape![rows, columns], op);
    let [scale, bias] = [1, 2].map(|seed| g.constant(random_in(DType::F32, &[width], 0.0, 1e-3, seed)));
    let is_coded = dtype.size() == 1 && then == "gelu";
    let mut y = g.map(if is_coded { dtype } else { DType::F16 }, shape![rows, columns], |g, at: &[Dim]| {
        let sum = g.at(sums, at).cast(DType::F32);
        let y = if dtype.size() == 1 { sum * g.at(scale, &at[1..]) } else { sum } + g.at(bias, &at[1..]);
        match residual {
            Some(x) => y + g.at(x, at),
            _ if is_coded => quantised(y.unary(Unary::Gelu) * Expr::number(DType::F32, 9.0), dtype, 0.0),
            _ if then == "gelu" => y.unary(Unary::Gelu),
            _ => y,
        }
    });
    if then == "norm" {
        let op = Op::Norm { kind: NormKind::Standard { epsilon: 1e-5 }, axes: 1, input: g.operand(y) };
        let x = g.compute(DType::F32, shape![rows, columns], op);
        y = g
            .map(DType::F16, shape![rows, columns], |g, at| g.at(x, at) * g.at(scale, &at[1..]) + g.at(bias, &at[1..]));
        keep(&mut g, y);
    }
    keep(&mut g, y);
    g
}

fn time_tiles(line: &str) {
    let words: Vec<&str> = line.split_whitespace().collect();
    let types = [DType::F16, DType::I8, DType::Code(Code::F8E4M3Fn)];
    let dtype = types.into_iter().find(|dtype| dtype.to_string().starts_with(words[0])).unwrap();
    let sizes = [1, 2, 3].map(|word| words[word].parse::<i64>().unwrap());
    let graph = layer(dtype, sizes, words[4]);
    let (plan, target) = (Setup::fp16().plan(&graph), card());
    let Classes { classes, measures } = Listing::classes(&plan);
    let with_tile = |(rank, name): (usize, &&str)| {
        let is_it = |own: &Gemm| matches!(own, Gemm::Wgmma(tile) if format!("{tile:?}") == *name);
        let prefer = |step: Step| match step.node().op {
            Op::Norm { .. } => Choice::best(step, rank + 1).pop(),
            _ => Gemm::candidates(step).into_iter().find(is_it).map(Choice::new),
        };
        Kernels::choose(&plan, &target, &sizes[..1], prefer).unwrap()
    };
    let kernels: Vec<_> = words[4..].iter().enumerate().map(with_tile).collect();
    let each = Classes { classes: vec![classes[0].clone(); kernels.len()], measures };
    let listing = Listing::with_kernels(plan.clone(), &target, each, kernels).unwrap();
    let Some(mut rig) = rig_for_timing(listing) else { return };
    let input = |(number, value): (usize, ValueId)| {
        noise(graph[value].dtype, &[if number == 0 { sizes[0] } else { SEED } as usize], 0xb7b7)
    };
    let inputs: Vec<Tensor> = graph.inputs.iter().map(|port| port.value).enumerate().map(input).collect();
    // A timing runs the call twice over: as a whole, and by its launches.
    let runs = (MICROSECONDS / 2.0 / rig.time(&inputs, Some(0), 2).whole) as usize + 1;
    rig.time(&inputs, Some(0), 2 * runs);
    print!("{}:", words[..5].join(" "));
    for class in 0..rig.program.listing.classes.len() {
        let launches = rig.time(&inputs, Some(class), runs).launches;
        for (name, time) in launches.iter().filter(|own| !own.0.starts_with("map")) {
            print!(" {} {time:.1}", name.strip_prefix("gemm_wgmma wgmma ").unwrap_or(name).split(' ').next().unwrap());
        }
    }
    println!();
}

#[test]
#[ignore = "a benchmark"]
fn large_products() {
    std::env::var("UNSTALL_TEST_LAYERS").unwrap_or(LAYERS.into()).lines().for_each(time_tiles);
}
