//! Times the large tiles on the products of deployed models: `cargo test -p unstall-cuda large:: -- --ignored --nocapture`.

use unstall_cuda_kernels::families::gemm::Gemm;
use unstall_cuda_kernels::listing::Kernels;
use unstall_cuda_kernels::{Choice, Family, Listing, Step};
use unstall_ir::reference::testing::random_in;
use unstall_ir::{Code, Combine, DType, Dim, Expr, Graph, Op, Operand, Reduction, Tensor, Unary};
use unstall_schedule::classes::Classes;

use crate::eight_bit::quantised;
use crate::graphs::{emit_reduction, shape};
use crate::harness::Setup;
use crate::timing::{blank, card, noise, rig_for_timing};

/// What follows the bias.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Then {
    Nothing,
    Gelu,
    Residual,
}
use Then::*;

/// Rows, depth and columns.
const LAYERS: [([i64; 3], Then); 17] = [
    ([12288, 1024, 1024], Nothing),
    ([12288, 1024, 1024], Residual),
    ([12288, 1024, 4096], Gelu),
    ([12288, 4096, 1024], Residual),
    ([4608, 3072, 3072], Residual),
    ([4608, 3072, 12288], Gelu),
    ([4608, 12288, 3072], Residual),
    ([12544, 256, 1024], Residual),
    ([2048, 2048, 8192], Nothing),
    ([2048, 8192, 2048], Residual),
    ([1500, 1024, 3072], Nothing),
    ([1500, 1024, 4096], Gelu),
    ([1500, 4096, 1024], Residual),
    ([100_352, 96, 384], Gelu),
    ([6272, 384, 1536], Gelu),
    ([6272, 1536, 384], Residual),
    ([50176, 128, 512], Residual),
];
/// Those that are also timed in 8 bits come first.
const EIGHT_BIT_LAYERS: usize = 8;
const TILES: &str = "128x256 128x256p 128x256w 128x256w1 128x256wp 128x256wp1 128x256wp2 128x224wp1 128x192 128x192w1 128x192wp1 \
                     128x192a 128x192ap 128x160ap 128x128 128x128w2 128x128a 128x128ap 128x96d";

/// Each layer has its operands written by a map just before it, and its result read by a reduction.
pub fn layers(dtype: DType) -> Graph {
    let mut g = Graph::default();
    g.dimension("unused", 0, 0, 0);
    let seeds =
        [dtype, DType::F16].map(|dtype| (g.input(&format!("{dtype}{}", g.inputs.len()), dtype, shape![16384]), dtype));
    for &([rows, depth, columns], then) in &LAYERS[..if dtype.size() == 1 { EIGHT_BIT_LAYERS } else { LAYERS.len() }] {
        let apart = 8 * g.values.len() as i64;
        let spread = |g: &mut Graph, (seed, dtype), width: i64| {
            g.map(dtype, shape![rows, width], |g, at| g.at(seed, &[(&at[0] * apart + &at[1]).modulo(16384)]))
        };
        let residual = (then == Residual).then(|| {
            let x = spread(&mut g, seeds[1], columns);
            let kind = unstall_ir::NormKind::Rms { epsilon: 1e-5 };
            g.compute(DType::F16, shape![rows, columns], Op::Norm { kind, axes: 1, input: g.operand(x) })
        });
        let x = spread(&mut g, seeds[0], depth);
        let op = Op::MatMul { a: g.operand(x), b: blank(dtype)(&mut g, depth as usize, columns as usize) };
        let sums = g.compute(if dtype == DType::I8 { DType::I32 } else { DType::F32 }, shape![rows, columns], op);
        let [scale, bias] = [1, 2].map(|seed| g.constant(random_in(DType::F32, &[columns as usize], 0.0, 1e-3, seed)));
        let stored = if then == Gelu { dtype } else { DType::F16 };
        let y = g.map(stored, shape![rows, columns], |g, at: &[Dim]| {
            let sum = g.at(sums, at).cast(DType::F32);
            let y = if dtype.size() == 1 { sum * g.at(scale, &at[1..]) } else { sum } + g.at(bias, &at[1..]);
            match (then, residual) {
                (Gelu, _) if dtype.size() == 1 => {
                    quantised(y.unary(Unary::Gelu) * Expr::number(DType::F32, 9.0), dtype, 0.0)
                }
                (Gelu, _) => y.unary(Unary::Gelu),
                (_, Some(x)) => y + g.at(x, at),
                _ => y,
            }
        });
        // Two readers keep the map out of them.
        for (combine, order) in [(Combine::Max, [0, 1]), (Combine::Min, [0, 1])] {
            let y = g.permuted(y, &order);
            let input = Operand { expr: y.expr.cast(DType::F32), ..y };
            emit_reduction(&mut g, DType::F32, Reduction::Combine(combine), input, 1);
        }
    }
    g
}

fn time_tiles(dtype: DType) {
    let graph = layers(dtype);
    let (plan, target) = (Setup::fp16().plan(&graph), card());
    let Classes { classes, measures } = Listing::classes(&plan);
    let tiles = std::env::var("UNSTALL_TEST_TILES").unwrap_or(TILES.into());
    let with_tile = |name: &str| {
        let is_it = |own: &Gemm| matches!(own, Gemm::Wgmma(tile) if format!("{tile:?}") == name);
        let prefer = |step: Step| Gemm::candidates(step).into_iter().find(is_it).map(Choice::new);
        Kernels::choose(&plan, &target, &classes[0].typical, prefer).unwrap()
    };
    let kernels: Vec<_> = ["estimated"].into_iter().chain(tiles.split_whitespace()).map(with_tile).collect();
    let each = Classes { classes: vec![classes[0].clone(); kernels.len()], measures };
    let listing = Listing::with_kernels(plan.clone(), &target, each, kernels).unwrap();
    let Some(mut rig) = rig_for_timing(listing) else { return };
    let inputs: Vec<Tensor> =
        graph.inputs.iter().map(|port| noise(graph[port.value].dtype, &[16384], 0xb7b7)).collect();
    let mut lines: Vec<String> = LAYERS.iter().map(|layer| format!("{dtype} {layer:?}:")).collect();
    for class in 0..rig.program.listing.classes.len() {
        let products = rig.time(&inputs, Some(class), 4).launches.into_iter().filter(|own| own.0.contains("gemm"));
        for (line, (name, time)) in lines.iter_mut().zip(products) {
            *line += &format!(" {} {time:.1}", name.split(' ').nth(2).unwrap_or(&name));
        }
    }
    lines.iter().filter(|line| !line.ends_with(':')).for_each(|line| println!("{line}"));
}

#[test]
#[ignore = "a benchmark"]
fn large_products() {
    [DType::F16, DType::I8, DType::Code(Code::F8E4M3Fn)].into_iter().for_each(time_tiles);
}
