//! Times tiles on large products: `cargo test -p unstall-cuda large:: -- --ignored --nocapture`.
//!
//! Each runs for long enough to meet the card's power limit. `UNSTALL_TEST_LAYERS` may replace `LAYERS`,
//! which `scripts/fit` times too.

use std::collections::BTreeMap;

use unstall_cuda_kernels::families::gemm::Gemm;
use unstall_cuda_kernels::listing::Kernels;
use unstall_cuda_kernels::{Choice, Family, Listing, Step};
use unstall_ir::reference::testing::random_in;
use unstall_ir::{Code, DType, Dim, Expr, Graph, NormKind, Op, Operand, Tensor, Unary, ValueId};
use unstall_schedule::classes::Classes;

use crate::eight_bit::quantised;
use crate::graphs::{emit, shape};
use crate::harness::Setup;
use crate::timing::{blank, card, noise, rig_for_timing};

/// The type, rows, depth and columns; what follows the bias, where `codes` is a residual of those,
/// or `activations` for a second matrix of those; and the tiles to time
/// beside the estimate's.
pub const LAYERS: &str = "\
    f16 12288 1024 1024 norm 128x256wp 128x256w 128x256p 128x128ap
    f16 12288 1024 4096 gelu 128x256wp 128x192ap 128x128ap
    f16 12288 4096 1024 residual 128x256wp 128x256p
    f16 4608 3072 3072 norm 128x256wp 128x256w 128x192ap 128x256p
    f16 4608 3072 12288 gelu 128x192ap 128x256wp
    f16 2048 1024 1024 norm 128x256wp 128x256w 128x128ap 128x128
    f16 2048 8192 2048 residual 128x256wp 128x256w 128x256 128x192wp
    f16 1500 1024 4096 gelu 128x256wp 128x192ap 128x192w 128x192a
    f16 1500 4096 1024 residual 128x96 128x96w 128x96wp 128x192w
    f16 1024 1024 4096 gelu 128x256wp 128x256 128x192ap 128x192a
    f16 1024 768 3072 gelu 128x192 128x192p 128x192w 128x96a
    f16 1024 3072 768 residual 128x64 128x64w 128x64wp 64x96 128x128w
    f16 6272 384 1536 gelu 128x128a 128x192a 128x192ap 128x256wp
    f16 6272 1536 384 norm 128x192 128x192w 128x128a
    f16 12544 256 1024 residual 128x128ap 128x160a 128x256wp 128x128w 128x96d
    f16 100352 96 384 gelu 128x128a 128x192a 128x96d
    f16 200704 64 256 residual 128x128a 128x128w 128x256w 128x64d
    i8 12288 1024 1024 residual 128x256wp 128x128ap 128x192ap
    i8 12288 1024 4096 gelu 128x256wp 128x192ap 128x128ap
    i8 12288 4096 1024 residual 128x256wp 128x128ap
    i8 12544 256 1024 codes 128x128a 128x128w 128x192w 128x256w 128x64d
    i8 200704 64 256 codes 128x128a 128x128w 128x256w 128x64d
    f8 12288 1024 3072 nothing 128x256wp 128x192ap 128x128ap
    f16 1024 768 768 residual 64x96h 128x64w 128x64 128x64wp
    f16 1024 768 2304 nothing 128x160 128x160p
    f16 512 768 3072 gelu 128x96h 128x96 128x96p
    f16 512 3072 768 residual 128x96/3 64x64
    f16 1024 1536 384 residual 64x64h 64x64/2h
    f16 1568 3072 768 residual 128x96 128x96wp
    f16 2048 1024 3072 nothing 128x192p 128x192ap 128x192wp 128x128ap
    f16 50176 128 512 residual 128x128w 128x128a 128x256w
    f16 4096 4096 4096 activations [128,128,1] [128,64,2]
    f16 4096 512 4096 activations [128,128,1] [128,64,2]";
const SEED: i64 = 16384;
/// For each tile, and twice as long before the first.
const MICROSECONDS: f64 = 24_000.0;

/// A product whose operands maps have just written.
fn layer(dtype: DType, [rows, depth, columns]: [i64; 3], then: &str) -> Graph {
    let mut g = Graph::default();
    let (width, rows) = (
        columns as usize,
        g.dimension("rows", if then == "activations" { columns } else { 1 }, rows, rows.max(1 << 14)),
    );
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
            x if !matches!(dtype, DType::Code(_)) => x.unary(Unary::Neg),
            x => x,
        })
    };
    let residual = matches!(then, "residual" | "norm" | "codes");
    let residual = residual.then(|| spread(&mut g, if then == "codes" { dtype } else { DType::F16 }, columns));
    let residual = residual.map(|x| keep(&mut g, x));
    let x = spread(&mut g, dtype, depth);
    let b = if then == "activations" {
        let b = spread(&mut g, dtype, depth);
        g.permuted(b, &[1, 0])
    } else {
        blank(dtype)(&mut g, depth as usize, width)
    };
    let op = Op::MatMul { a: g.operand(x), b: Operand { shape: shape![depth, columns], ..b } };
    let sums = g.compute(if dtype == DType::I8 { DType::I32 } else { DType::F32 }, shape![rows, columns], op);
    let [scale, bias] = [1, 2].map(|seed| g.constant(random_in(DType::F32, &[width], 0.0, 1e-3, seed)));
    let is_coded = dtype.size() == 1 && matches!(then, "gelu" | "codes");
    let mut y = g.map(if is_coded { dtype } else { DType::F16 }, shape![rows, columns], |g, at: &[Dim]| {
        let sum = g.at(sums, at).cast(DType::F32);
        let y = if dtype.size() == 1 { sum * g.at(scale, &at[1..]) } else { sum } + g.at(bias, &at[1..]);
        match residual {
            Some(x) if is_coded => {
                let [y, x] = [quantised(y, dtype, 0.0), g.at(x, at)].map(|code| code.cast(DType::F32));
                quantised(y + x * Expr::number(DType::F32, 0.9), dtype, 0.0)
            }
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

/// The graph and the rows of a line of `LAYERS`.
pub fn model(line: &str) -> (Graph, i64) {
    let words: Vec<&str> = line.split_whitespace().collect();
    let types = [DType::F16, DType::I8, DType::Code(Code::F8E4M3Fn)];
    let dtype = types.into_iter().find(|dtype| dtype.to_string().starts_with(words[0])).unwrap();
    let sizes = [1, 2, 3].map(|word| words[word].parse::<i64>().unwrap());
    (layer(dtype, sizes, words[4]), sizes[0])
}

/// The product's step, configuration and microseconds with each of a line's tiles. Without a GPU they are only compiled.
pub fn time_tiles(line: &str) -> Vec<(usize, String, f64)> {
    let ((graph, rows), words) = (model(line), line.split_whitespace().collect::<Vec<_>>());
    let (plan, target) = (Setup::fp16().plan(&graph), card());
    let Classes { classes, measures } = Listing::classes(&plan);
    let with_tile = |name: &&str| {
        let is_it = |own: &Gemm| format!("{own:?}").replace(' ', "").contains(&format!("({name})"));
        let prefer = |step: Step| Gemm::candidates(step).into_iter().find(is_it).map(Choice::new);
        Kernels::choose(&plan, &target, &[rows], prefer).unwrap()
    };
    let step = plan.graph.nodes.iter().position(|node| node.op.matrices() > 0).unwrap();
    let named = |kernels: Vec<Kernels>| {
        (kernels.iter().find(|own| own.steps().start == step).unwrap().configuration.clone(), kernels)
    };
    let (names, kernels): (Vec<_>, Vec<_>) =
        words[4..].iter().map(with_tile).map(named).collect::<BTreeMap<_, _>>().into_iter().unzip();
    let each = Classes { classes: vec![classes[0].clone(); kernels.len()], measures };
    let listing = Listing::with_kernels(plan.clone(), &target, each, kernels).unwrap();
    let Some(mut rig) = rig_for_timing(listing) else { return vec![] };
    let input = |(number, value): (usize, ValueId)| {
        noise(graph[value].dtype, &[if number == 0 { rows } else { SEED } as usize], 0xb7b7)
    };
    let inputs: Vec<Tensor> = graph.inputs.iter().map(|port| port.value).enumerate().map(input).collect();
    // A timing runs the call twice over: as a whole, and by its launches.
    let runs = (MICROSECONDS / 2.0 / rig.time(&inputs, Some(0), 2).whole) as usize + 1;
    rig.time(&inputs, Some(0), 2 * runs);
    let time = |(class, name): (usize, String)| {
        let launches = rig.time(&inputs, Some(rig.program.listing.class_of(class)), runs).launches;
        (step, name, launches.iter().find(|own| own.0.starts_with("gemm_")).unwrap().1)
    };
    names.into_iter().enumerate().map(time).collect()
}

#[test]
#[ignore = "a benchmark"]
fn large_products() {
    for line in std::env::var("UNSTALL_TEST_LAYERS").unwrap_or(LAYERS.into()).lines() {
        let times: String = time_tiles(line).iter().map(|(_, name, time)| format!(" {name} {time:.1}")).collect();
        println!("{}:{times}", line.split_whitespace().take(5).collect::<Vec<_>>().join(" "));
    }
}
