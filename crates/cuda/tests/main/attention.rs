//! The attention kernels. The batch's bound is large where a test wants the tiles of a busy card.

use unstall_cuda_kernels::families::attention::Heads;
use unstall_cuda_kernels::launch::Target;
use unstall_ir::reference::testing;
use unstall_ir::{Attention, Binary, DType, Dim, Expr, Graph, Op, Operand, Range, Scalar, Source, Tensor, Zeroed};

use crate::harness::{Rig, Setup, compile_everywhere, gpu, listing_of, wgmma_rig};

#[derive(Clone, Copy, PartialEq)]
enum Mask {
    None,
    /// -3.4e38 is added for some keys, and for all keys of the first image.
    Added,
    /// A bool for each query and key chooses -inf. The first query sees no key.
    Chosen,
    Causal,
    /// A bias from a table, at a place for each query and key. With one query the places may be out of range.
    Gathered,
}

#[derive(Clone, Copy)]
struct Case {
    dtype: DType,
    depths: (i64, i64),
    /// The usual and the greatest batch, queries and keys.
    usual: [i64; 3],
    most: [i64; 3],
    mask: Mask,
    zeroed: Zeroed,
    /// All heads have the same keys and values, and the keys are stored transposed.
    shared: bool,
    /// Only the keys whose flag is set exist, so that the device counts them.
    counted: bool,
    /// The masks hide whole tiles, and leave others whole. Otherwise they are random.
    banded: bool,
    /// Keys grow along the sequence, so that later scores dwarf the earlier ones.
    rising: bool,
    /// The second query of the first head has a NaN.
    spoiled: bool,
    /// Each head has a sink, from far below its scores to far above them.
    sink: bool,
}

const HEADS: i64 = 2;
const PLAIN: Case = Case {
    dtype: DType::F32,
    depths: (64, 64),
    usual: [1, 40, 130],
    most: [2, 40, 130],
    mask: Mask::None,
    zeroed: Zeroed::Never,
    shared: false,
    counted: false,
    banded: false,
    rising: false,
    spoiled: false,
    sink: false,
};

impl Case {
    fn graph(&self) -> Graph {
        let mut g = Graph::default();
        let [batch, queries, all_keys] =
            [0, 1, 2].map(|i| g.dimension(["batch", "queries", "keys"][i], 0, self.usual[i], self.most[i]));
        let (heads, depth, value_depth) = (Dim::from(HEADS), Dim::from(self.depths.0), Dim::from(self.depths.1));
        let mut input =
            |name, shape: &[&Dim]| g.input(name, self.dtype, shape.iter().map(|&dim| dim.clone()).collect());
        let q = input("q", &[&batch, &queries, &heads, &depth]);
        let [k, v] = match self.shared {
            true => [input("k", &[&batch, &depth, &all_keys]), input("v", &[&batch, &all_keys, &value_depth])],
            false => [("k", &depth), ("v", &value_depth)].map(|(name, n)| input(name, &[&batch, &all_keys, &heads, n])),
        };
        let pairs = g.input("pairs", DType::Bool, vec![queries.clone(), all_keys.clone()]);
        let flags = g.input("flags", DType::Bool, vec![all_keys.clone()]);
        let places = g.input("places", DType::I64, vec![queries.clone(), all_keys.clone()]);
        let table = g.constant(testing::random(DType::F32, &[HEADS as usize, 10], 1));
        let mut keys = all_keys;
        if self.counted {
            let range = Range { min: 0, opt: self.usual[2], max: self.most[2] };
            let count;
            (count, keys) = g.symbol("count", range, Source::Device);
            g.compute(DType::I64, vec![keys.clone()], Op::Compact { mask: g.operand(flags), count });
        }

        let over = |rows: &Dim, columns: &Dim| vec![batch.clone(), heads.clone(), rows.clone(), columns.clone()];
        let read = |value, shape, order: &[usize]| {
            Operand::new(shape, |at| g.at(value, &order.iter().map(|&axis| at[axis].clone()).collect::<Vec<_>>()))
        };
        let orders: [&[usize]; 2] = if self.shared { [&[0, 3, 2], &[0, 2, 3]] } else { [&[0, 2, 1, 3]; 2] };
        let score = Operand::new(over(&queries, &keys), |at| {
            let product = Expr::result(DType::F32);
            let score = &product * product.like(6.0 / (self.depths.0 as f64).sqrt());
            let hidden = product.like(f64::NEG_INFINITY);
            let after_first = |axis: usize| Expr::flag(Dim::from(0).below(&at[axis]));
            match self.mask {
                Mask::None => score,
                Mask::Added => {
                    let seen = g.at(flags, &at[3..]).binary(Binary::And, &after_first(0));
                    score + seen.select(&product.like(0.0), &product.like(f32::MIN.into()))
                }
                Mask::Chosen => g.at(pairs, &at[2..]).binary(Binary::And, &after_first(2)).select(&score, &hidden),
                Mask::Gathered => {
                    let place = g.at(places, &at[2..]) * Expr::size(queries.equals(1) + 1);
                    score + g.gather(table, vec![Expr::size(&at[1]), place.index(&10.into(), "bias".into())])
                }
                Mask::Causal => Expr::flag(at[3].below(&at[2] + &keys - &queries + 1)).select(&score, &hidden),
            }
        });
        let attention = Attention {
            q: read(q, over(&queries, &depth), &[0, 2, 1, 3]),
            k: read(k, over(&keys, &depth), orders[0]),
            v: read(v, over(&keys, &value_depth), orders[1]),
            score,
            sink: self.sink.then(|| {
                Operand::new(over(&queries, &1.into()), |at| {
                    let level = Expr::size(at[2].modulo(5) - 2).cast(DType::F32);
                    g.at(table, &[at[1].clone(), 0.into()]) + &level * &level * &level * level.like(12.0)
                })
            }),
            zeroed: self.zeroed,
        };
        let y = g.compute(self.dtype, over(&queries, &value_depth), Op::Attention(Box::new(attention)));
        let y = g.transpose(y, &[0, 2, 1, 3]);
        g.output("y", y);
        g
    }

    /// Runs it at each batch, number of queries and number of keys. Some class must use each of `variants`.
    fn check(&self, setup: Setup, variants: &[&str], sizes: &[[i64; 3]]) {
        let graph = self.graph();
        let listing = setup.listing(&setup.plan(&graph), &Target::usual(90).unwrap()).to_string();
        assert!(variants.iter().all(|variant| listing.contains(variant)), "wanted {variants:?}:\n{listing}");
        setup.check(&graph, &self.calls(&graph, sizes));
    }

    /// Runs it with each of these shapes of the pipeline.
    fn check_pipelines(&self, setup: Setup, shapes: &str, sizes: &[[i64; 3]]) {
        let graph = self.graph();
        if let Some(mut rig) = wgmma_rig::<Heads>(&setup.plan(&graph), shapes) {
            rig.check(&graph, &self.calls(&graph, sizes), setup.tolerance);
        }
    }

    fn calls(&self, graph: &Graph, sizes: &[[i64; 3]]) -> Vec<Vec<Tensor>> {
        let call = |(&[batch, queries, keys], seed): (&[i64; 3], u64)| {
            let mut inputs =
                testing::random_inputs(graph, &[("batch", batch), ("queries", queries), ("keys", keys)], seed);
            let mut change = |input: usize, to: &dyn Fn(i64, Scalar) -> Scalar| {
                let old = inputs[input].clone();
                inputs[input] = Tensor::from_fn(old.dtype(), old.shape().to_vec(), |at| to(at as i64, old.get(at)));
            };
            if self.spoiled {
                change(0, &|at, old| if at == HEADS * self.depths.0 { Scalar::Float(f64::NAN) } else { old });
            }
            if self.rising {
                change(1, &|at, old| {
                    Scalar::Float((old.float() * 4.0).round() * (at / (HEADS * self.depths.0) % keys / 50) as f64)
                });
                change(0, &|_, old| Scalar::Float((old.float() * 4.0).round() / 4.0));
            }
            if self.banded {
                let flag = |set: bool| Scalar::of(DType::Bool, f64::from(u8::from(set)));
                change(3, &|at, _| flag((at % keys - at / keys * keys / queries).abs() < keys / 3));
                change(4, &|at, _| flag([1, 2, 3, 7].contains(&(at * 10 / keys))));
            }
            inputs
        };
        sizes.iter().zip(0..).map(call).collect()
    }
}

const SMALL: &[[i64; 3]] =
    &[[0, 3, 3], [1, 0, 3], [1, 2, 0], [1, 1, 1], [2, 15, 33], [1, 17, 63], [1, 16, 65], [2, 40, 130]];

#[test]
fn long_sequences_run_on_either_instruction() {
    let case = Case { depths: (40, 40), usual: [64, 130, 1100], most: [64, 130, 1100], ..PLAIN };
    let sizes =
        [[1, 1, 1], [1, 63, 127], [2, 65, 31], [1, 127, 16], [1, 130, 129], [1, 3, 513], [1, 9, 1025], [1, 2, 1100]];
    case.check(Setup::fp16(), &["wgmma"], &sizes);
    case.check(Setup::fp16().mma(), &["mma"], &sizes);
}

/// ptxas 13.0 confuses the two products' registers if they have one shape and the queries are among them.
#[test]
fn tiles_may_be_as_long_as_they_are_deep() {
    let case = Case { usual: [32, 512, 512], most: [32, 512, 512], mask: Mask::Added, ..PLAIN };
    case.check(Setup::fp16(), &["x64x1"], &[[2, 5, 200], [2, 65, 64]]);
}

#[test]
fn wide_heads_span_several_panels() {
    let case = Case { depths: (160, 88), usual: [64, 129, 260], most: [64, 129, 260], mask: Mask::Causal, ..PLAIN };
    case.check(Setup::bf16(), &["wgmma"], &[[1, 1, 1], [1, 5, 260], [1, 65, 65], [1, 129, 20]]);
}

#[test]
fn the_widest_values_are_cut_into_slices() {
    let sizes = [[1, 1, 1], [2, 5, 150], [1, 65, 49], [1, 129, 20]];
    let case = Case { depths: (512, 512), usual: [64, 129, 150], most: [64, 129, 150], ..PLAIN };
    case.check(Setup::fp16(), &["attention wgmma"], &sizes);
    case.check(Setup::fp16().mma(), &["attention mma"], &sizes);
    let few = Case { depths: (320, 264), usual: [1, 9, 600], most: [2, 9, 600], mask: Mask::Causal, ..PLAIN };
    few.check(Setup::fp16(), &["split by"], &[[1, 9, 600], [2, 1, 70]]);
    few.check(Setup::fp16().mma(), &["split in scratch"], &[[1, 9, 600], [2, 1, 70]]);
}

#[test]
fn blocks_loop_over_more_heads_than_the_card_holds() {
    let case = Case { depths: (16, 8), usual: [2, 2, 3], most: [1500, 2, 3], ..PLAIN };
    case.check(Setup::fp16(), &["mma"], &[[1500, 2, 3]]);
    case.check(Setup::fp32(), &["f32"], &[[700, 2, 3]]);
}

#[test]
fn the_shallowest_heads_are_exact() {
    Case { depths: (8, 8), ..PLAIN }.check(Setup::fp16(), &["f32"], SMALL);
}

#[test]
fn the_lowest_float_masks_without_overflow() {
    Case { mask: Mask::Added, ..PLAIN }.check(Setup::fp16(), &["mma"], SMALL);
    Case { mask: Mask::Added, ..PLAIN }.check(Setup::fp32(), &["f32"], SMALL);
}

#[test]
fn a_row_without_visible_keys_is_nan_or_zero() {
    let case = Case { depths: (32, 24), mask: Mask::Chosen, ..PLAIN };
    case.check(Setup::bf16(), &["mma"], SMALL);
    Case { zeroed: Zeroed::Nan, shared: true, ..case }.check(Setup::fp16(), &["mma"], SMALL);
}

#[test]
fn a_sink_takes_its_share_of_each_row() {
    let case = Case { mask: Mask::Chosen, sink: true, ..PLAIN };
    case.check(Setup::fp16(), &["mma"], SMALL);
    case.check(Setup::fp32(), &["f32"], SMALL);
}

#[test]
fn one_query_splits_a_long_cache_over_blocks() {
    let case = Case { usual: [1, 1, 2100], most: [2, 3, 2100], mask: Mask::Causal, zeroed: Zeroed::Masked, ..PLAIN };
    let sizes = [[1, 1, 1], [1, 3, 2], [1, 1, 255], [2, 3, 257], [1, 1, 1025], [1, 2, 2100]];
    case.check(Setup::fp16(), &["split by"], &sizes);
    case.check(Setup::fp32(), &["split by"], &sizes);
    case.check(Setup::fp16().mma(), &["split in scratch"], &sizes);
}

#[test]
fn a_cluster_stops_splitting_when_the_card_is_full() {
    let case = Case { depths: (16, 16), usual: [1, 1, 600], most: [80, 1, 600], ..PLAIN };
    case.check(Setup::fp16(), &["split by"], &[[1, 1, 600], [7, 1, 300], [80, 1, 257]]);
}

#[test]
fn the_exact_kernel_takes_any_depth_and_layout() {
    let odd = Case { depths: (5, 3), usual: [64, 70, 130], most: [64, 70, 130], shared: true, ..PLAIN };
    odd.check(Setup::fp32(), &["f32 64x64"], &[SMALL, &[[1, 63, 64], [1, 65, 129]]].concat());
    Case { dtype: DType::F16, depths: (12, 7), ..PLAIN }.check(Setup::fp16(), &["f32"], SMALL);
    Case { depths: (512, 512), ..PLAIN }.check(Setup::fp32(), &["f32"], &[[1, 1, 1], [1, 17, 33]]);
}

#[test]
fn tensor_cores_have_the_accuracy_and_the_range_of_f32() {
    let check = |graph: &Graph, [queries, keys]: [i64; 2], calls: &[Vec<Tensor>]| {
        let (plan, name) =
            (Setup::fp32().plan(graph), format!("Division{{queries:{queries},groups:1,keys:{keys},split:None}}"));
        let listing = |card: &Target| match card.gains_by_parts() {
            true => listing_of::<Heads>(&plan, card, &name),
            false => Setup::fp32().listing(&plan, card),
        };
        compile_everywhere(listing);
        for (device, setup) in
            gpu().into_iter().flat_map(|device| [(device, Setup::fp32()), (device, Setup::fp32().mma())])
        {
            Rig::new(device, listing(&setup.target(&device.target()))).check(graph, calls, 3e-6);
        }
    };
    let odd = Case { depths: (100, 125), shared: true, mask: Mask::Causal, zeroed: Zeroed::Masked, ..PLAIN };
    check(&odd.graph(), [128, 32], &odd.calls(&odd.graph(), SMALL));

    let case = Case { mask: Mask::Added, ..PLAIN };
    let graph = case.graph();
    let plain = case.calls(&graph, &[[2, 20, 70]]).remove(0);
    let changed = |to: &dyn Fn(usize, usize, f64) -> f64| {
        let own = |(input, old): (usize, &Tensor)| match input {
            0..3 => Tensor::from_fn(old.dtype(), old.shape().to_vec(), |at| {
                Scalar::Float(to(input, at, old.get(at).float()))
            }),
            _ => old.clone(),
        };
        plain.iter().enumerate().map(own).collect()
    };
    let scaled = [[1.0; 3], [1e-37, 1e37, 1e-37], [1e37, 1e-37, 1e36]].map(|by| changed(&|input, _, x| x * by[input]));
    let infinite = changed(&|input, at, x| if (input, at) == (2, 200) { f64::INFINITY } else { x });
    check(&graph, [128, 64], &[&scaled[..], &[infinite]].concat());
}

#[test]
fn a_nan_in_a_query_stays_in_its_row() {
    for zeroed in [Zeroed::Masked, Zeroed::Nan] {
        let case = Case { depths: (16, 24), mask: Mask::Chosen, spoiled: true, zeroed, ..PLAIN };
        case.check(Setup::fp16(), &["mma"], &[[1, 3, 4], [2, 40, 130]]);
        case.check_pipelines(Setup::fp16(), "64x48*3m", &[[1, 3, 4], [2, 40, 130]]);
    }
}

const LONG: Case = Case { depths: (16, 16), usual: [3, 330, 1700], most: [3, 330, 1700], ..PLAIN };

#[test]
fn the_pipeline_streams_items_of_any_length() {
    let sizes = [SMALL, &[[3, 200, 100], [1, 193, 257], [1, 64, 700]]].concat();
    LONG.check_pipelines(Setup::fp16(), "64x64*3 128x128h 192x80ch 256x48", &sizes);
    Case { mask: Mask::Causal, zeroed: Zeroed::Masked, ..LONG }.check_pipelines(
        Setup::bf16(),
        "128x64 192x48mc",
        &sizes,
    );
}

#[test]
fn later_scores_may_dwarf_the_first() {
    let (case, sizes) = (Case { rising: true, ..LONG }, [[2, 70, 900]]);
    case.check_pipelines(Setup::fp16(), "128x128 192x48h", &sizes);
    case.check(Setup::fp16().mma(), &["mma"], &sizes);
}

#[test]
fn the_pipeline_takes_heads_of_several_panels() {
    let sizes = [[1, 1, 1], [3, 5, 100], [1, 130, 70]];
    Case { depths: (40, 40), ..LONG }.check_pipelines(Setup::fp16(), "192x128c", &sizes);
    Case { depths: (160, 88), ..LONG }.check_pipelines(Setup::fp16(), "128x96 128x64c", &sizes);
    Case { depths: (72, 256), ..LONG }.check_pipelines(Setup::fp16(), "128x48", &sizes);
}

#[test]
fn tiles_that_a_mask_of_data_hides_are_skipped() {
    let sizes = [SMALL, &[[3, 70, 500], [1, 330, 400], [2, 3, 1700]]].concat();
    let case = Case { banded: true, ..LONG };
    Case { mask: Mask::Added, ..case }.check_pipelines(Setup::fp16(), "128x48mh 64x144*2", &sizes);
    Case { mask: Mask::Chosen, ..case }.check_pipelines(Setup::fp16(), "64x48*2m 128x144m", &sizes);
}

#[test]
fn a_gathered_bias_checks_its_places() {
    let sizes = [SMALL, &[[1, 1, 100]]].concat();
    Case { mask: Mask::Gathered, ..PLAIN }.check(Setup::fp16(), &["mma"], &sizes);
    Case { mask: Mask::Gathered, ..LONG }.check_pipelines(Setup::fp16(), "128x64", &sizes);
}

#[test]
fn the_device_may_count_the_keys() {
    Case { depths: (16, 16), counted: true, ..PLAIN }.check(Setup::fp16(), &["mma"], SMALL);
    Case { counted: true, mask: Mask::Added, ..LONG }.check_pipelines(Setup::fp16(), "128x64m", SMALL);
}
