//! A benchmark's figures, as JSON and as tables.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use serde::Serialize;

use super::floor::Floor;
use super::rig::{Io, Time};
use crate::output::{self, table};

/// The value that `share` of the values do not exceed, interpolated. There is at least one.
pub fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let mut sorted: Vec<f64> = values.into_iter().collect();
    sorted.sort_unstable_by(f64::total_cmp);
    let at = share * (sorted.len() - 1) as f64;
    let (below, above) = (sorted[at.floor() as usize], sorted[at.ceil() as usize]);
    below + (above - below) * at.fract()
}

#[derive(Clone, Copy, Serialize)]
pub struct Latency {
    pub calls: usize,
    pub mean_us: f64,
    pub p50_us: f64,
    pub p99_us: f64,
    pub max_us: f64,
    pub calls_per_second: f64,
    /// The median time on the host in `submit`.
    pub submit_us: f64,
}

impl Latency {
    pub fn of(times: &[Time]) -> Self {
        let totals = || times.iter().map(|time| time.total);
        let mean_us = totals().sum::<f64>() / times.len() as f64;
        let [p50_us, p99_us, max_us] = [0.5, 0.99, 1.0].map(|share| quantile(totals(), share));
        let submit_us = quantile(times.iter().map(|time| time.submit), 0.5);
        Self { calls: times.len(), mean_us, p50_us, p99_us, max_us, calls_per_second: 1e6 / mean_us, submit_us }
    }
}

/// Over the shapes, a shape's first call divided by the median of its later ones.
#[derive(Clone, Serialize)]
pub struct FirstCallRatio {
    pub p50: f64,
    pub max: f64,
    /// What noise alone gives: `max` for a later pass over the shapes, and the middle one of those.
    pub later_max: f64,
    pub shapes: usize,
    /// The shapes at which `max` was measured.
    pub worst: BTreeMap<String, Vec<usize>>,
}

#[derive(Serialize)]
pub struct Row {
    pub shapes: &'static str,
    /// Empty for random shapes.
    pub inputs: BTreeMap<String, Vec<usize>>,
    pub executor: String,
    pub io: Io,
    #[serde(flatten)]
    pub latency: Latency,
    pub first_us: f64,
    pub second_us: f64,
    /// Random shapes have none.
    #[serde(flatten)]
    pub floor: Option<Floor>,
    #[serde(skip)]
    pub first_call_ratio: Option<FirstCallRatio>,
    #[serde(skip)]
    pub times: Vec<Time>,
    /// The input elements of each shape that `times` cycles through.
    #[serde(skip)]
    pub elements: Vec<usize>,
}

#[derive(Serialize)]
pub struct Memory {
    pub weights: u64,
    pub arena: u64,
    pub scratch: u64,
    pub peak_live: u64,
}

#[derive(Serialize)]
pub struct Layer {
    pub kernel: String,
    pub us: f64,
    #[serde(flatten)]
    pub floor: Floor,
    pub nodes: Vec<String>,
}

#[derive(Serialize)]
pub struct Report {
    pub model: String,
    pub device: String,
    pub device_reason: String,
    pub gpu: Option<String>,
    pub executor: String,
    pub executor_reason: String,
    pub precision: String,
    pub io: Io,
    /// From opening the file until a context exists.
    pub ready_ms: f64,
    pub memory: Memory,
    /// How often the context grew, which it does only where sizes are open.
    pub growths: u64,
    /// The bytes by which the card's used memory grew while the calls ran.
    pub device_memory_change: Option<i64>,
    /// The row whose figures follow.
    pub shapes: &'static str,
    #[serde(flatten)]
    pub latency: Latency,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_call_ratio: Option<FirstCallRatio>,
    pub rows: Vec<Row>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub layers: Vec<Layer>,
}

fn brief(inputs: &BTreeMap<String, Vec<usize>>) -> String {
    let shown = inputs.iter().take(3).map(|(name, shape)| format!("{name}:{}", output::shape(shape)));
    shown.chain((inputs.len() > 3).then(|| "...".into())).collect::<Vec<_>>().join(",")
}

impl Row {
    fn cells(&self) -> Vec<String> {
        let Latency { mean_us, p50_us, p99_us, max_us, calls_per_second, submit_us, .. } = self.latency;
        let mut cells = vec![self.shapes.into(), self.executor.clone(), format!("{:?}", self.io).to_lowercase()];
        cells.extend(
            [mean_us, p50_us, p99_us, max_us, submit_us, calls_per_second].map(|figure| format!("{figure:.1}")),
        );
        cells.push(match &self.first_call_ratio {
            Some(ratio) => format!("{} shapes", ratio.shapes),
            None => brief(&self.inputs),
        });
        cells
    }
}

impl Report {
    /// What ran where, for a chart.
    pub fn title(&self) -> String {
        let file = Path::new(&self.model).file_name().unwrap_or_default().to_string_lossy();
        let place = self.gpu.as_ref().map_or("the CPU".into(), |gpu| format!("{gpu}, precision {}", self.precision));
        output::printable(&format!("{file} on {place}"))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { model, device, executor, precision, .. } = self;
        writeln!(f, "model      {}", output::printable(model))?;
        match &self.gpu {
            Some(gpu) => writeln!(
                f,
                "device     {device} ({gpu}), precision {precision}\nexecutor   {executor}: {}",
                self.executor_reason
            )?,
            None => writeln!(f, "device     {device}")?,
        }
        let (weights, arena) = (output::bytes(self.memory.weights), output::bytes(self.memory.arena));
        writeln!(f, "ready in   {:.2} s, with {weights} of weights and an arena of {arena}\n", self.ready_ms / 1e3)?;
        let headings = [
            "shapes",
            "executor",
            "io",
            ">mean µs",
            ">p50 µs",
            ">p99 µs",
            ">max µs",
            ">submit µs",
            ">calls/s",
            "inputs",
        ];
        write!(f, "{}", table(&headings, self.rows.iter().map(Row::cells)))?;
        if let Some(FirstCallRatio { p50, max, later_max, worst, .. }) = &self.first_call_ratio {
            let worst = output::printable(&brief(worst));
            write!(f, "\n\nA first call over a later one at its shape: median {p50:.2}, at most {max:.2} ({worst})")?;
            write!(f, "\nThe worst of as many later calls: {later_max:.2}")?;
        }
        if !self.layers.is_empty() {
            let total: f64 = self.layers.iter().map(|layer| layer.us).sum();
            let cells = |Layer { kernel, us, floor, nodes }: &Layer| {
                let nodes = match &nodes[..] {
                    [first, _, _, .., last] => format!("{first} ... {last} ({})", nodes.len()),
                    few => few.join(" "),
                };
                let mut cells = vec![format!("{us:.1}"), format!("{:.1}%", 100.0 * us / total)];
                cells.extend(floor.cells(*us));
                cells.extend([kernel.clone(), nodes]);
                cells
            };
            let headings = [">µs", ">share", ">TFLOP/s", ">GB/s", ">floor", "kernel", "nodes"];
            write!(f, "\n\n{}", table(&headings, self.layers.iter().map(cells)))?;
            write!(f, "\n{total:.1} µs in {} kernels, each timed alone", self.layers.len())?;
            match self.layers.iter().map(|layer| layer.floor.floor_us).sum::<Option<f64>>() {
                Some(floors) => write!(f, "; their floors add up to {floors:.1} µs")?,
                None => write!(f, "; for their floors, pass --tflops and --bandwidth")?,
            }
        }
        Ok(())
    }
}
