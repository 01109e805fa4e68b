//! Refits the constants of the estimates. `scripts/fit` runs these two; neither is a test.

use std::collections::{HashMap, HashSet};

use rayon::prelude::*;
use unstall_cuda::tune::{Bench, Way};
use unstall_cuda_kernels::families::{
    attention, depthwise::Depthwise, gemm, group_norm::GroupNorm, grouped::Grouped, recurrence::Recurrent,
};
use unstall_cuda_kernels::fitted::{Constants, trying};
use unstall_cuda_kernels::launch::{Arg, Memory, Target};
use unstall_cuda_kernels::listing::Kernels;
use unstall_cuda_kernels::{Choice, Family, Step};
use unstall_ir::{Attention, Cell, DType, Expr, Graph, Op, Operand, Unary, Zeroed};

use crate::gemm_graphs::{biased, convolve, linear, residual_layers};
use crate::graphs::shape;
use crate::harness::{Setup, compiler, gpu};
use crate::{image_layers, large, recurrence};

/// The ranks, by today's estimates, of the candidates that are timed: the close ones, and some that should lose.
const RANKS: [usize; 8] = [0, 1, 2, 3, 5, 8, 13, 21];
/// What an estimate leaves out, as the same for all candidates, in nanoseconds.
const LAUNCH: f64 = 1500.0;
/// The model that is the first of `large::LAYERS`.
const FIRST_LARGE: usize = 100;

fn heads(dtype: DType) -> Graph {
    let mut heads = Graph::default();
    let n = heads.dimension("n", 1, 1, 4096);
    for depth in [40, 64, 128] {
        let x = heads.input(&format!("x{depth}"), dtype, shape![2, 8, n, depth]);
        let score = Operand::new(shape![2, 8, n, n], |_| Expr::result(DType::F32) * Expr::number(DType::F32, 0.1));
        let [q, k, v] = [x; 3].map(|value| heads.operand(value));
        let op = Op::Attention(Box::new(Attention { q, k, v, score, sink: None, zeroed: Zeroed::Never }));
        let y = heads.compute(dtype, shape![2, 8, n, depth], op);
        heads.output(&format!("y{depth}"), y);
    }
    heads
}

/// Chains of layers over one size `n`, with the values of it to time them at.
fn models() -> Vec<(Graph, Vec<i64>, Setup)> {
    let mut products = Graph::default();
    let n = products.dimension("n", 1, 1, 8192);
    let mut x = products.input("x", DType::F16, shape![n, 384]);
    for (layer, columns) in [1536, 384, 768, 3072, 768, 2048, 4096, 1024].into_iter().enumerate() {
        x = linear(&mut products, x, columns, true);
        x = biased(&mut products, x, |_, _, y| if layer % 3 == 0 { y.unary(Unary::Gelu) } else { y });
    }
    products.output("y", x);

    let mut images = Graph::default();
    let n = images.dimension("n", 1, 1, 32);
    let mut x = images.input("x", DType::F16, shape![n, 80, 80, 32]);
    for (columns, taps, stride) in [(64, 3, 1), (128, 3, 2), (128, 3, 1), (320, 1, 1), (256, 3, 2), (640, 3, 1)] {
        let window = || (taps, stride, 1, (taps / 2).into());
        x = convolve(&mut images, x, columns, &[window(), window()], false);
    }
    images.output("y", x);

    let mut cells = Graph::default();
    let n = cells.dimension("n", 1, 1, 64);
    for (cell, hidden) in [(recurrence::LSTM, 64), (recurrence::LSTM, 256), (Cell::Gru { resets_last: true }, 512)] {
        recurrence::add_layer(&mut cells, DType::F16, cell, &[false, true], [80.into(), n.clone()], hidden, false);
    }
    let sizes = [vec![16, 128, 1024, 8192], vec![1, 4, 32], vec![77, 384, 1500, 4096], vec![1, 8, 64]];
    let layers = [image_layers::filters(), image_layers::group_norms(), image_layers::narrow_convolutions()];
    let all =
        [products, images, heads(DType::F16), cells].into_iter().zip(sizes).chain(layers.map(|graph| (graph, vec![1])));
    let others = [(DType::F16, Setup::fp16().mma()), (DType::F32, Setup::fp32()), (DType::F32, Setup::fp32().mma())];
    let others = others.map(|(dtype, setup)| ((residual_layers(dtype), vec![8, 1, 48]), setup));
    let all = all.map(|model| (model, Setup::fp16())).chain(others);
    let all = all.chain([((heads(DType::F32), vec![128, 384, 1500]), Setup::fp32())]);
    let grouped = [image_layers::grouped_convolutions(), image_layers::eight_bit_convolutions()];
    let all = all.chain(grouped.map(|graph| ((graph, vec![1]), Setup::fp16())));
    all.map(|((graph, sizes), setup)| (graph, sizes, setup)).collect()
}

/// The numbers that a variable lists, if it is set.
fn listed(variable: &str) -> Option<Vec<usize>> {
    Some(std::env::var(variable).ok()?.split(',').map(|number| number.parse().unwrap()).collect())
}

fn samples_file() -> String {
    std::env::var("UNSTALL_SAMPLES").expect("scripts/fit names the file of samples")
}

/// Writes the card's architecture and multiprocessors, then `model size step nanoseconds configuration` for each timing.
/// `UNSTALL_FIT_MODELS`, `UNSTALL_FIT_SIZES` and `UNSTALL_FIT_RANKS` may list what to time.
/// Without a GPU it only fills the cache of kernels.
#[test]
#[ignore = "scripts/fit runs it"]
fn measure() {
    let (device, compiler) = (gpu(), compiler());
    let target = &device.map_or(Target::usual(90).unwrap(), |device| device.target());
    let mut lines = format!("{} {}\n", target.arch, target.multiprocessors);
    let (chosen, ranks) = (listed("UNSTALL_FIT_MODELS"), listed("UNSTALL_FIT_RANKS").unwrap_or(RANKS.into()));
    for (model, (graph, sizes, setup)) in models().iter().enumerate() {
        let target = &setup.target(target);
        let sizes =
            listed("UNSTALL_FIT_SIZES").map_or(sizes.clone(), |own| own.iter().map(|&size| size as i64).collect());
        if chosen.as_ref().is_some_and(|chosen| !chosen.contains(&model)) {
            continue;
        }
        let plan = &setup.plan(graph);
        let way = |(symbols, rank): (_, usize)| {
            let prefer = |step: Step| Choice::best(step, rank + 1).pop();
            let mut kernels = Kernels::choose(plan, target, symbols, prefer).unwrap();
            for arg in kernels.iter_mut().flat_map(|own| &mut own.launches).flat_map(|launch| &mut launch.args) {
                if let Arg::Address(Memory::Packed(packed)) = arg {
                    crate::timing::skip_packing(packed);
                }
            }
            let names: Vec<_> = kernels.iter().map(|k| (k.steps().start, k.configuration.clone())).collect();
            (Way { symbols, kernels }, (symbols[0], names))
        };
        let all: Vec<_> = sizes.chunks(1).flat_map(|size| ranks.iter().map(move |&rank| (size, rank))).collect();
        let (ways, names): (Vec<_>, Vec<_>) = all.into_par_iter().map(way).unzip();
        let Some(device) = device else {
            let launches = ways.iter().flat_map(|way| &way.kernels).flat_map(|own| &own.launches);
            let sources: HashSet<&str> = launches.map(|launch| launch.source.as_str()).collect();
            compiler.compile(&Vec::from_iter(sources), target, None).unwrap();
            continue;
        };
        let timings = Bench { device, plan, target, compiler: &compiler }.measure(ways).unwrap();
        for ((size, names), timing) in names.into_iter().zip(timings) {
            let tasks = timing.expect("every size fits").tasks;
            lines.extend(
                names.iter().map(|(step, name)| format!("{model} {size} {step} {:.0} {name}\n", 1e3 * tasks[step])),
            );
        }
    }
    for (model, line) in (FIRST_LARGE..).zip(large::LAYERS.lines()) {
        if chosen.as_ref().is_none_or(|chosen| chosen.contains(&model)) {
            let (rows, timed) = (large::model(line).1, large::time_tiles(line));
            lines.extend(
                timed.iter().map(|(step, name, time)| format!("{model} {rows} {step} {:.0} {name}\n", 1e3 * time)),
            );
        }
    }
    std::fs::write(samples_file(), lines).unwrap();
}

/// The candidates of one step at one size that were timed.
struct Race<'a, F> {
    step: Step<'a>,
    candidates: Vec<F>,
    times: Vec<f64>,
}

/// How far the estimates are from the times, and the mean and worst time of the estimates' choice over the best's.
fn judge<F: Family>(races: &[Race<F>], constants: &mut Constants) -> [f64; 3] {
    let (mut error, mut mean, mut worst) = (0.0, 0.0, 1f64);
    for Race { step, candidates, times } in races {
        let estimates = trying(constants, || F::estimates(*step, candidates));
        let ratios: Vec<f64> =
            estimates.iter().zip(times).map(|(guess, time)| ((guess + LAUNCH) / time).ln()).collect();
        // The order matters most, so most of what a whole race is off by is forgiven.
        let common = 0.7 * ratios.iter().sum::<f64>() / ratios.len() as f64;
        error += ratios.iter().map(|ratio| (ratio - common).powi(2)).sum::<f64>() / ratios.len() as f64;
        let chosen = (0..times.len()).min_by(|&a, &b| estimates[a].total_cmp(&estimates[b])).unwrap();
        let loss = times[chosen] / times.iter().copied().fold(f64::MAX, f64::min);
        (mean, worst) = (mean + loss, worst.max(loss));
    }
    [(error / races.len() as f64).sqrt(), mean / races.len() as f64, worst]
}

/// Moves one constant at a time, in ever smaller steps, for as long as that helps.
fn descend<F: Family>(steps: &[(Step, HashMap<&str, f64>)]) {
    let race = |(step, timed): &(Step<'_>, HashMap<&str, f64>)| {
        let with_time = |candidate: F| timed.get(&*format!("{candidate:?}")).map(|&time| (candidate, time));
        F::candidates(*step).into_iter().filter_map(with_time).unzip()
    };
    let races = steps.iter().map(|timed| (timed.0, race(timed)));
    let races = races.map(|(step, (candidates, times))| Race { step, candidates, times });
    let races: Vec<Race<F>> = races.filter(|race| race.times.len() > 1).collect();
    let mut constants = Constants::new();
    let before = judge(&races, &mut constants);
    let mut least = before[0];
    for factor in [1.5, 1.5, 1.2, 1.2, 1.05] {
        for (name, factor) in constants.clone().into_keys().flat_map(|name| [(name, factor), (name, 1.0 / factor)]) {
            let mut trial = constants.clone();
            trial.entry(name).and_modify(|value| *value *= factor);
            // A constant that the samples hardly speak of stays.
            if let Some(error) = Some(judge(&races, &mut trial)[0]).filter(|&error| error < 0.998 * least) {
                (constants, least) = (trial, error);
            }
        }
    }
    let after = judge(&races, &mut constants);
    println!(
        "{}, {} races: error, mean loss and worst loss were {before:.3?}, and are {after:.3?}",
        F::NAME,
        races.len()
    );
    constants.iter().for_each(|(name, value)| println!("fitted\t{name}\t{value}"));
}

#[test]
#[ignore = "scripts/fit runs it"]
fn refit() {
    let (text, models) = (std::fs::read_to_string(samples_file()).unwrap(), models());
    let (card, samples) = text.split_once('\n').unwrap();
    let card: Vec<u32> = card.split(' ').map(|number| number.parse().unwrap()).collect();
    let target = &Target { multiprocessors: card[1], ..Target::usual(card[0]).unwrap() };
    let mut timed = std::collections::BTreeMap::<[i64; 3], HashMap<&str, f64>>::new();
    for line in samples.lines() {
        let words: Vec<&str> = line.splitn(5, ' ').collect();
        let key = [0, 1, 2].map(|word| words[word].parse().unwrap());
        timed.entry(key).or_default().insert(words[4], words[3].parse().unwrap());
    }
    let large = large::LAYERS.lines().map(|line| (large::model(line).0, vec![], Setup::fp16()));
    let plans: HashMap<usize, _> = ((0..).zip(models).chain((FIRST_LARGE..).zip(large)))
        .map(|(model, (graph, _, setup))| (model, (setup.plan(&graph), setup.target(target))))
        .collect();
    let step = |key| -> Step {
        let key: &[i64; 3] = key;
        let (plan, target) = &plans[&(key[0] as usize)];
        Step { plan, target, symbols: &key[1..2], index: key[2] as usize, watched: None }
    };
    let steps: Vec<_> = timed.iter().map(|(key, times)| (step(key), times.clone())).collect();
    descend::<gemm::Gemm>(&steps);
    descend::<attention::Heads>(&steps);
    descend::<Depthwise>(&steps);
    descend::<GroupNorm>(&steps);
    descend::<Grouped>(&steps);
    descend::<Recurrent>(&steps);
}
