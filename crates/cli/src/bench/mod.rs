//! `unstall bench`.

mod floor;
mod plot;
mod report;
mod rig;
mod shapes;

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use clap::{Args, ValueEnum};
use unstall::{Bound, Context, Device, Engine, Executor, Model, Options, Tensor};

use crate::load::{Load, ModelFile, with_progress};
use crate::output;
use crate::tensors::Inputs;
use crate::tensors::raw::RawFiles;
use floor::Ceilings;
use report::{FirstCallRatio, Latency, Layer, Memory, Report, Row, quantile};
use rig::{Io, Rig, Time};
use shapes::{Shapes, Sizes};

/// How often each random shape runs again after its first call.
const LATER_CALLS: usize = 10;

#[derive(Args)]
pub struct Bench {
    #[command(flatten)]
    model: ModelFile,
    /// min, opt, max, random, or shapes such as ids:1x128,mask:1x128; repeatable
    /// [default: min, opt and max, with --compare]
    #[arg(long)]
    shapes: Vec<Shapes>,
    /// Time this call instead of random inputs: an .npz or .safetensors file, or a folder
    #[arg(long, value_name = "CALL", conflicts_with = "shapes")]
    inputs: Option<PathBuf>,
    /// Fill inputs from files of bare elements, at the sizes in --shapes, or from .npy files
    #[arg(long, alias = "loadInputs", value_name = "INPUT:FILE,...", conflicts_with = "inputs")]
    load_inputs: Option<RawFiles>,
    /// Where inputs start and outputs end [default: device, or host with --resident]
    #[arg(long)]
    io: Option<Io>,
    /// On a GPU, add rows for plain launches and for the other I/O modes
    #[arg(long)]
    compare: bool,
    /// On a GPU, add the time of each kernel
    #[arg(long)]
    layers: bool,
    #[command(flatten)]
    ceilings: Ceilings,
    /// How many random shapes
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = clap::value_parser!(u32).range(1..))]
    count: u32,
    /// The least number of timed calls at a fixed shape [default: 5]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    iterations: Option<u32>,
    /// The least time spent on them [default: 0.5, or 0 with --iterations]
    #[arg(long, value_name = "SECONDS", value_parser = not_negative)]
    duration: Option<f64>,
    /// Untimed calls before that
    #[arg(long, alias = "warmUp", value_name = "MILLISECONDS", default_value_t = 100.0, value_parser = not_negative)]
    warm_up: f64,
    /// Queue this much other work before each timed call at a fixed shape, to show that submitting does not wait
    #[arg(long, value_name = "MILLISECONDS", hide = true)]
    behind: Option<u16>,
    /// Once loaded, print `ready` and wait for a line of input, so that a caller can quieten the machine
    #[arg(long, hide = true)]
    gate: bool,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Draw latency call by call, and against size
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Write the time of every call as JSON
    #[arg(long, alias = "exportTimes", value_name = "FILE")]
    export_times: Option<PathBuf>,
    #[command(flatten)]
    load: Load,
}

pub fn not_negative(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|value: &f64| value.is_finite() && *value >= 0.0).ok_or("write a number, 0 or more")
}

fn by_name(engine: &Engine, sizes: &Sizes) -> BTreeMap<String, Vec<usize>> {
    engine
        .inputs()
        .iter()
        .chain(engine.states())
        .zip(sizes)
        .map(|(port, sizes)| (port.name().into(), sizes.shape.clone()))
        .collect()
}

fn elements(sizes: &Sizes) -> usize {
    sizes.iter().map(|input| input.shape.iter().product::<usize>()).sum()
}

fn free_bytes(engine: &Engine) -> Option<i64> {
    engine.device().gpu().ok().map(|gpu| gpu.free_bytes as i64)
}

impl Bench {
    pub fn execute(&self) -> Result<bool> {
        self.keep_inputs()?;
        let start = Instant::now();
        let model = Model::open(self.model.path())?;
        let stated = self.load.profile(None)?;
        let mut profile = stated.clone();
        let inputs = self.read_inputs(&model)?;
        if let Some(inputs) = &inputs {
            inputs.notes.iter().for_each(output::note);
            profile = self.load.infer(profile, &model, inputs);
        }
        let inferred = self.shapes.iter().filter(|_| !self.load.no_ranges);
        let (mut context, options) =
            self.load.context(&model, stated, inferred.fold(profile, |profile, shapes| shapes.widen(profile)))?;
        let engine = context.engine().clone();
        let ready_ms = start.elapsed().as_secs_f64() * 1e3;

        if let Some(advice) =
            engine.advice().filter(|_| inputs.is_none() && self.shapes.iter().all(|shapes| shapes.label() != "given"))
        {
            output::note(format_args!(
                "some sizes have no range, so the shapes are guesses; choose them with flags like {advice}"
            ));
        }

        let has_inputs = inputs.is_some();
        let given = &inputs.map_or(vec![], |inputs| crate::calls::in_engine_order(&engine, &model, inputs.tensors))[..];
        let asked = match &self.shapes[..] {
            [] if has_inputs => vec![Shapes::Given(Vec::new())],
            [] => [Bound::Min, Bound::Opt, Bound::Max].map(Shapes::Near).into(),
            shapes => shapes.into(),
        };
        let fixed: Vec<Sizes> = asked.iter().map(|shapes| shapes.sizes(&engine, given)).collect::<Result<_>>()?;
        let (seed, count) = (self.load.seed.unwrap_or(0), if asked.contains(&Shapes::Random) { self.count } else { 0 });
        let random: Vec<Sizes> =
            engine.random_sizes(seed).filter(|new| !fixed.contains(new)).take(count as usize).collect();
        let mut rig = Rig::new(&context, self.io(), fixed.iter().chain(&random), given, seed)?;

        if self.gate {
            output::print("ready")?;
            std::io::stdin().read_line(&mut String::new())?;
        }
        let (mut rows, free) = (Vec::new(), free_bytes(&engine));
        for (shapes, sizes) in asked.iter().zip(&fixed) {
            rows.push(match shapes {
                // A profile of one shape has no other to warm up with.
                Shapes::Random if random.is_empty() => self.time_random(&mut context, &mut rig, None, &fixed[..1])?,
                Shapes::Random => self.time_random(&mut context, &mut rig, Some(sizes), &random)?,
                _ => self.time_fixed(&mut context, &mut rig, shapes.label(), sizes)?,
            });
        }
        let device_memory_change = free.zip(free_bytes(&engine)).map(|(before, after)| before - after);

        let position = |wanted: Shapes| asked.iter().position(|shapes| *shapes == wanted);
        let main = position(Shapes::Random).or(position(Shapes::Near(Bound::Opt))).unwrap_or(0);
        let on_gpu = engine.device() != Device::Cpu;
        let mut layers = Vec::new();
        if self.layers && on_gpu {
            rig.resize(&fixed[main])?;
            let kernels = context.time_kernels(&mut rig.call, 20)?;
            layers.extend(kernels.into_iter().map(|kernel| Layer {
                floor: self.ceilings.floor(kernel.work),
                kernel: kernel.name,
                us: kernel.microseconds,
                nodes: kernel.origins,
            }));
        } else if self.layers || self.compare && !on_gpu {
            output::note("--layers and --compare need a GPU");
        }
        if on_gpu && (self.compare || self.shapes.is_empty() && self.io.is_none() && !has_inputs) {
            let label = if asked[main] == Shapes::Random { "opt" } else { asked[main].label() };
            rows.extend(self.alternatives(&model, options, &mut context, label, &fixed[main], given)?);
        }

        let memory = if engine.is_open() { context.memory() } else { engine.memory() };
        let report = Report {
            model: self.model.path().to_string_lossy().into(),
            device: engine.device().to_string(),
            device_reason: engine.device_reason().into(),
            gpu: engine.device().gpu().ok().map(|gpu| gpu.name),
            executor: context.executor().to_string(),
            executor_reason: context.executor_reason().into(),
            precision: if on_gpu { self.load.precision() } else { Default::default() }.to_string(),
            io: rig.io,
            ready_ms,
            memory: Memory {
                weights: memory.weights,
                arena: memory.arena,
                scratch: memory.scratch,
                peak_live: memory.peak_live,
            },
            growths: context.growths(),
            device_memory_change,
            shapes: rows[main].shapes,
            latency: rows[main].latency,
            first_call_ratio: rows[main].first_call_ratio.clone(),
            rows,
            layers,
        };
        if self.json { output::print_json(&report) } else { output::print(&report) }?;
        self.write_files(&report, &report.rows[..asked.len()])?;
        Ok(true)
    }

    fn io(&self) -> Io {
        self.io.unwrap_or(if self.load.resident { Io::Host } else { Io::Device })
    }

    fn keep_inputs(&self) -> Result<()> {
        if self.plot.is_some() && self.plot == self.export_times {
            bail!("--plot and --export-times name one file; give each its own");
        }
        let written: Vec<PathBuf> = self.plot.iter().chain(&self.export_times).cloned().collect();
        let calls = self.inputs.iter().flat_map(|call| crate::tensors::files(call));
        let inputs = calls.chain(self.load_inputs.iter().flat_map(RawFiles::paths));
        output::keep_inputs(&written, self.load.files(self.model.path()).chain(inputs), "--plot or --export-times")
    }

    fn read_inputs(&self, model: &Model) -> Result<Option<Inputs<Option<Tensor>>>> {
        let Some(files) = &self.load_inputs else {
            return self
                .inputs
                .as_ref()
                .map(|path| Inputs::read_but(path, model, &self.load.state(model)?))
                .transpose();
        };
        let mut shapes = match &self.shapes[..] {
            [] => Vec::new(),
            [Shapes::Given(shapes)] => shapes.clone(),
            _ => bail!("--load-inputs times one call; give --shapes once, with sizes such as ids:1x128,mask:1x128"),
        };
        if let Some(Ok(Shapes::Given(usual))) = self.load.opt_shapes.as_deref().map(str::parse) {
            shapes.extend(usual);
        }
        files.read(model, &shapes).map(Some)
    }

    fn warm_up(&self, context: &mut Context, rig: &mut Rig, start: Instant) -> Result<()> {
        while start.elapsed().as_secs_f64() * 1e3 < self.warm_up {
            rig.time(context)?;
        }
        Ok(())
    }

    fn time_fixed(&self, context: &mut Context, rig: &mut Rig, label: &'static str, sizes: &Sizes) -> Result<Row> {
        let least = self.iterations.unwrap_or(5) as usize;
        let seconds = self.duration.unwrap_or(if self.iterations.is_some() { 0.0 } else { 0.5 });
        let progress = output::progress(&format!("timing {label}"), 100);
        progress.tick();
        rig.resize(sizes)?;
        let start = Instant::now();
        let (first, second) = (rig.time(context)?, rig.time(context)?);
        self.warm_up(context, rig, start)?;
        let (start, mut times) = (Instant::now(), Vec::new());
        while times.len() < least || start.elapsed().as_secs_f64() < seconds {
            self.behind.iter().try_for_each(|&time| context.delay(Duration::from_millis(time.into())))?;
            times.push(rig.time(context)?);
            let done = (times.len() as f64 / least as f64).min(start.elapsed().as_secs_f64() / seconds);
            progress.set_position((100.0 * done) as u64);
        }
        Ok(Row {
            shapes: label,
            inputs: by_name(context.engine(), sizes),
            executor: context.executor().to_string(),
            io: rig.io,
            latency: Latency::of(&times),
            first_us: first.total,
            second_us: second.total,
            floor: Some(self.ceilings.floor(context.count_work(&mut rig.call)?)),
            first_call_ratio: None,
            times,
            elements: vec![elements(sizes)],
        })
    }

    /// Goes through the shapes again and again, so that every call follows one of another shape.
    fn time_random(&self, context: &mut Context, rig: &mut Rig, warm: Option<&Sizes>, all: &[Sizes]) -> Result<Row> {
        let calls = all.len() * (1 + LATER_CALLS);
        let (progress, mut times) = (output::progress("timing random shapes", calls), Vec::with_capacity(calls));
        progress.tick();
        if let Some(sizes) = warm {
            rig.resize(sizes)?;
            self.warm_up(context, rig, Instant::now())?;
        }
        for sizes in progress.wrap_iter(all.iter().cycle().take(calls)) {
            rig.resize(sizes)?;
            times.push(rig.time(context)?);
        }
        let later = |shape: usize| times[shape..].iter().step_by(all.len()).skip(1).map(|time: &Time| time.total);
        let medians: Vec<f64> = (0..all.len()).map(|shape| quantile(later(shape), 0.5)).collect();
        let over_medians =
            |pass: &[Time]| pass.iter().zip(&medians).map(|(time, us)| time.total / us).collect::<Vec<_>>();
        let ratios = over_medians(&times[..all.len()]);
        let later_worsts =
            times.chunks(all.len()).skip(1).map(|pass| over_medians(pass).into_iter().fold(0.0, f64::max));
        let worst = (0..all.len()).max_by(|&a, &b| ratios[a].total_cmp(&ratios[b])).unwrap_or(0);
        Ok(Row {
            shapes: Shapes::Random.label(),
            inputs: BTreeMap::new(),
            executor: context.executor().to_string(),
            io: rig.io,
            latency: Latency::of(&times),
            first_us: times[0].total,
            second_us: times[all.len()].total,
            floor: None,
            first_call_ratio: Some(FirstCallRatio {
                p50: quantile(ratios.iter().copied(), 0.5),
                max: ratios[worst],
                later_max: quantile(later_worsts, 0.5),
                shapes: all.len(),
                worst: by_name(context.engine(), &all[worst]),
            }),
            elements: all.iter().map(elements).collect(),
            times,
        })
    }

    /// The same call with plain launches, and in the other I/O modes.
    fn alternatives(
        &self,
        model: &Model,
        options: Options,
        context: &mut Context,
        label: &'static str,
        sizes: &Sizes,
        given: &[Option<Tensor>],
    ) -> Result<Vec<Row>> {
        let time = |context: &mut Context, io| {
            let mut rig = Rig::new(context, io, [sizes], given, self.load.seed.unwrap_or(0))?;
            self.time_fixed(context, &mut rig, label, sizes)
        };
        let (chosen, mut results) = (self.io(), Vec::new());
        if context.executor() == Executor::Graph {
            let plain = with_progress(options.cuda_graph(false), |options| Engine::new(model, options)?.context());
            results.push(plain.map_err(Into::into).and_then(|mut plain| time(&mut plain, chosen)));
        }
        results.extend(Io::value_variants().iter().filter(|&&io| io != chosen).map(|&io| time(context, io)));
        // A card may lack managed memory, or the room for a second engine.
        let lacking = |error: &anyhow::Error| {
            let kind = error.downcast_ref().map(unstall::Error::kind);
            matches!(kind, Some(unstall::ErrorKind::OutOfMemory | unstall::ErrorKind::Unsupported))
        };
        let kept = results.into_iter().filter(|result| match result {
            Err(error) if lacking(error) => {
                output::note(format_args!("a row is left out: {error:#}"));
                false
            }
            _ => true,
        });
        kept.collect()
    }

    fn write_files(&self, report: &Report, rows: &[Row]) -> Result<()> {
        let calls =
            || rows.iter().flat_map(|row| row.times.iter().enumerate().map(move |(number, time)| (row, number, time)));
        let point = |(row, number, time): (&Row, usize, &Time)| plot::Point {
            elements: row.elements[number % row.elements.len()],
            microseconds: time.total,
            first: row.first_call_ratio.is_some() && number < row.elements.len(),
        };
        if let Some(path) = &self.plot {
            let shown = |(row, number, _): &(&Row, usize, &Time)| row.first_call_ratio.is_some() || *number < 1000;
            let svg = plot::svg(&report.title(), &calls().filter(shown).map(point).collect::<Vec<_>>())?;
            output::write_whole(path, |file| Ok(file.write_all(svg.as_bytes())?))?;
        }
        if let Some(path) = &self.export_times {
            let entry = |call @ (row, _, time): (&Row, usize, &Time)| {
                let plot::Point { elements, first, .. } = point(call);
                serde_json::json!({"shapes": row.shapes, "elements": elements, "first": first, "us": time.total, "submit_us": time.submit})
            };
            let text = serde_json::to_string(&calls().map(entry).collect::<Vec<_>>())?;
            output::write_whole(path, |file| Ok(writeln!(file, "{text}")?))?;
        }
        Ok(())
    }
}
