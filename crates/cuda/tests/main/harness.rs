//! Compiles a graph's kernels, runs them in every size class, and compares with the reference evaluator.
//!
//! | Variable | Effect |
//! |---|---|
//! | `UNSTALL_REQUIRE_GPU=1` | A missing GPU fails a test, and kernels are compiled for the card alone |
//! | `UNSTALL_REQUIRE_NVRTC=1` | A missing NVRTC fails a test |
//! | `UNSTALL_TEST_ARCHS=80,87,90` | The architectures to compile for; by default 90, and a sample for the others |
//! | `UNSTALL_TEST_QUICK=1` | Each call runs once in each class: as a graph, with aligned buffers. Of those architectures, one kernel of each configuration is compiled |
//! | `UNSTALL_TEST_DUMP=DIR` | Prints each plan and its kernels, and writes their sources there |

// Each family of kernels uses a part of the harness.
#![allow(dead_code)]

use std::collections::BTreeSet;
use std::fmt;
use std::sync::{Arc, Mutex, Once};

use unstall_cuda::driver::{Allocation, Device, Location};
use unstall_cuda::jit::{Compiler, Nvrtc, default_folder};
use unstall_cuda::{Error, Executor, Program, Request, Sources, Status, Switches};
use unstall_cuda_kernels::launch::Target;
use unstall_cuda_kernels::listing::Kernels;
use unstall_cuda_kernels::{Choice, Family, Listing, Step, format};
use unstall_ir::reference::{self, testing};
use unstall_ir::{DType, Graph, Tensor};
use unstall_rewrite::{Options, Plan};
use unstall_schedule::classes::Classes;
use unstall_schedule::sizes::Sizes;

const GUARD_BYTES: usize = 256;

fn is_set(variable: &str) -> bool {
    std::env::var_os(variable).is_some_and(|value| !value.is_empty() && value != "0")
}

/// Says once what is not being tested. It writes past the capture that hides a passing test's output.
fn note(once: &Once, text: String) {
    once.call_once(|| _ = std::io::Write::write_all(&mut std::io::stderr(), format!("\n{text}\n").as_bytes()));
}

pub fn compiler() -> Compiler {
    Compiler { cache: default_folder(), ..Compiler::default() }
}

/// The GPU, or a note that the test is skipped.
pub fn gpu() -> Option<&'static Device> {
    static SKIPPED: Once = Once::new();
    match Device::open(0) {
        Ok(device) => return Some(device),
        Err(error) if is_set("UNSTALL_REQUIRE_GPU") => panic!("{error}"),
        Err(error) => note(&SKIPPED, format!("the tests' GPU parts are skipped: {error}")),
    }
    None
}

/// The compiler, or a note that there is none.
pub fn nvrtc() -> Option<&'static Nvrtc> {
    static SKIPPED: Once = Once::new();
    match Nvrtc::find(None, None) {
        Ok(nvrtc) => return Some(nvrtc),
        Err(error) if is_set("UNSTALL_REQUIRE_NVRTC") => panic!("{error}"),
        Err(error) => note(&SKIPPED, format!("kernels are not compiled: {error}")),
    }
    None
}

/// Compiles for each architecture that is tested, whatever card there is.
///
/// The cards other than Hopper take much the same kernels, within their own limits. So every kernel must fit those, and
/// one of each family is compiled. `scripts/test` compiles each configuration for one such card.
pub fn compile_everywhere(listing: impl Fn(&Target) -> Listing) {
    static SAMPLED: Mutex<BTreeSet<(u32, &str, String)>> = Mutex::new(BTreeSet::new());
    let chosen = std::env::var("UNSTALL_TEST_ARCHS").ok();
    let usual = if is_set("UNSTALL_REQUIRE_GPU") { "" } else { "90,75,80,86,87,89,100,120" };
    for arch in chosen.as_deref().unwrap_or(usual).split_terminator(',').map(|arch| arch.parse().unwrap()) {
        let listing = listing(&Target::usual(arch).unwrap());
        let mut sample = Vec::new();
        for entry in listing.classes.iter().flat_map(|class| &class.entries) {
            let launch = &entry.launch;
            assert!(launch.shared_bytes <= listing.target.shared_bytes, "sm_{arch}: {} needs too much", launch.detail);
            let configuration = chosen.as_ref().map(|_| launch.detail.clone()).unwrap_or_default();
            if SAMPLED.lock().unwrap().insert((arch, launch.entry, configuration)) {
                sample.push(listing.sources[entry.source].as_str());
            }
        }
        let is_sampled = if chosen.is_some() { is_set("UNSTALL_TEST_QUICK") } else { arch != 90 };
        let compiled = match is_sampled {
            true => compiler().compile(&sample, &listing.target, None).map(|cubins| cubins.len()),
            false => Sources::new(std::slice::from_ref(&listing)).build(&compiler(), None),
        };
        match compiled {
            Err(Error::NoCompiler(_)) if nvrtc().is_none() => return,
            result => _ = result.unwrap_or_else(|error| panic!("sm_{arch}: {error}")),
        }
    }
}

/// A class for each of a family's configurations, whose names are separated by spaces and written without any.
pub fn listing_of<F: Family>(plan: &Arc<Plan>, target: &Target, names: &str) -> Listing {
    let Classes { classes, measures } = Listing::classes(plan);
    let class = |name: &str| {
        let (mut found, is_it) =
            (false, |own: &F| format!("({own:?})").replace(' ', "").contains(&format!("({name})")));
        let prefer =
            |step: Step| F::candidates(step).into_iter().find(is_it).map(Choice::new).inspect(|_| found = true);
        let kernels = Kernels::choose(plan, target, &classes[0].typical, prefer).unwrap();
        assert!(found, "no step takes {name}");
        kernels
    };
    let kernels: Vec<_> = names.split(' ').map(class).collect();
    let each = Classes { classes: vec![classes[0].clone(); kernels.len()], measures };
    Listing::with_kernels(plan.clone(), target, each, kernels).unwrap()
}

/// On a GPU, loads `count` of a family's configurations, a prime number of places apart in its list.
pub fn sample_rig<F: Family>(plan: &Arc<Plan>, count: usize) -> Option<Rig> {
    let (device, Classes { classes, measures }) = (gpu()?, Listing::classes(plan));
    let (target, last) = (device.target(), &classes[classes.len() - 1]);
    let class = |number: usize| {
        let pick = |step: Step| {
            let mut all = F::candidates(step);
            (11 * number).checked_rem(all.len()).map(|at| Choice::new(all.swap_remove(at)))
        };
        Kernels::choose(plan, &target, &last.typical, pick).unwrap()
    };
    let each = Classes { classes: vec![last.clone(); count], measures };
    Some(Rig::new(device, Listing::with_kernels(plan.clone(), &target, each, (0..count).map(class).collect()).unwrap()))
}

/// Compiles the first of `names` for an H100, and on a card with `wgmma` loads them all. The card is taken to have so few
/// multiprocessors that blocks take many tiles each.
pub fn wgmma_rig<F: Family>(plan: &Arc<Plan>, names: &str) -> Option<Rig> {
    wgmma_rig_on::<F>(3, plan, names)
}

pub fn wgmma_rig_on<F: Family>(multiprocessors: u32, plan: &Arc<Plan>, names: &str) -> Option<Rig> {
    let small = |card: Target| Target { multiprocessors, ..card };
    let Some(device) = gpu().filter(|device| device.target().wgmma) else {
        let listing = listing_of::<F>(plan, &small(Target::usual(90).unwrap()), names);
        let first: Vec<&str> = listing.classes[0].entries.iter().map(|entry| &*listing.sources[entry.source]).collect();
        nvrtc()?;
        compiler().compile(&first, &listing.target, None).unwrap_or_else(|error| panic!("{error}"));
        return None;
    };
    Some(Rig::new(device, listing_of::<F>(plan, &small(device.target()), names)))
}

/// How a graph is planned, and how near its results must be: `Setup::fp16().mma().check(&graph, &calls)`.
#[derive(Clone)]
pub struct Setup {
    pub options: Options,
    /// Uses `mma.sync` on a card that has `wgmma`.
    pub force_mma: bool,
    pub tf32: bool,
    /// Relative to the largest expected value of each output.
    pub tolerance: f64,
}

impl Setup {
    pub fn fp32() -> Self {
        let options = Options { narrow: None, formats: Some(format), many_threads: true, ..Options::default() };
        Self { options, force_mma: false, tf32: false, tolerance: 2e-5 }
    }

    pub fn narrow(dtype: DType, tolerance: f64) -> Self {
        Self {
            options: Options { narrow: Some(dtype), formats: Some(format), many_threads: true, ..Options::default() },
            tolerance,
            ..Self::fp32()
        }
    }

    pub fn fp16() -> Self {
        Self::narrow(DType::F16, 4e-3)
    }

    pub fn bf16() -> Self {
        Self::narrow(DType::BF16, 2e-2)
    }

    pub fn mma(self) -> Self {
        Self { force_mma: true, ..self }
    }

    pub fn tolerance(self, tolerance: f64) -> Self {
        Self { tolerance, ..self }
    }

    pub fn plan(&self, graph: &Graph) -> Arc<Plan> {
        Arc::new(unstall_rewrite::plan(graph.clone(), &self.options).unwrap())
    }

    /// Whether the card's tensor cores have the precision that it asks for.
    pub fn suits(&self, card: &Target) -> bool {
        self.options.narrow.or(self.tf32.then_some(DType::F32)).is_none_or(|dtype| card.multiplies(dtype))
    }

    pub fn target(&self, card: &Target) -> Target {
        Target { wgmma: card.wgmma && !self.force_mma, tf32: self.tf32, ..card.clone() }
    }

    /// The kernels for a card, such as `Target::usual(90)`: for tests of which ones are chosen.
    pub fn listing(&self, plan: &Arc<Plan>, card: &Target) -> Listing {
        let listing =
            Listing::new(plan.clone(), &self.target(card)).unwrap_or_else(|error| panic!("{error}\n{}", plan.graph));
        if let Some(folder) = std::env::var_os("UNSTALL_TEST_DUMP").map(std::path::PathBuf::from) {
            eprintln!("{}\n{listing}", plan.graph);
            std::fs::create_dir_all(&folder).unwrap();
            for (number, source) in listing.sources.iter().enumerate() {
                std::fs::write(folder.join(format!("sm{}-{number}.cu", card.arch)), source).unwrap();
            }
        }
        listing
    }

    /// Each call must give what the reference gives for `graph`, or fail where the reference does.
    pub fn check(&self, graph: &Graph, calls: &[Vec<Tensor>]) {
        self.check_plan(&self.plan(graph), graph, calls);
    }

    /// The same for a plan made in another way. `oracle` may be the plan's own graph, which rounds as the plan does.
    pub fn check_plan(&self, plan: &Arc<Plan>, oracle: &Graph, calls: &[Vec<Tensor>]) {
        compile_everywhere(|card| self.listing(plan, card));
        if let Some(device) = gpu() {
            Rig::new(device, self.listing(plan, &device.target())).check(oracle, calls, self.tolerance);
        }
    }

    /// Loads a graph for `Rig::run` or `Rig::time`, if there is a GPU.
    pub fn rig(&self, graph: &Graph) -> Option<Rig> {
        gpu().map(|device| Rig::new(device, self.listing(&self.plan(graph), &device.target())))
    }
}

/// A failure's text without its place, which a rewrite may have named, and without the index that it names.
fn cause(failure: &str) -> &str {
    let text = failure.split_once(": ").map_or(failure, |(_, text)| text);
    text.strip_prefix("index ").map_or(text, |rest| rest.trim_start_matches(|c: char| c == '-' || c.is_ascii_digit()))
}

/// One way to run a call.
#[derive(Clone, Copy, Debug, Default)]
pub struct Way {
    /// By default, the one that the host chooses.
    pub class: Option<usize>,
    pub plain: bool,
    /// The caller's buffers start one element past a multiple of 256 bytes.
    pub misaligned: bool,
}

/// A program on the GPU, with a context that has graphs and one that has none.
pub struct Rig {
    pub program: Arc<Program>,
    pub graph: Executor,
    pub plain: Executor,
    status: Status,
}

/// A call's buffers in one allocation: each lies between guard bytes, and outputs start as NaN.
struct Staged {
    sizes: Sizes,
    memory: Allocation,
    image: Vec<u8>,
    inputs: Vec<u64>,
    outputs: Vec<u64>,
}

impl Staged {
    fn request(&self, listing: &Listing, class: Option<usize>) -> Request<'_> {
        let class = class.unwrap_or_else(|| listing.class(&self.sizes));
        Request { sizes: &self.sizes, class, inputs: &self.inputs, outputs: &self.outputs }
    }
}

impl Rig {
    pub fn new(device: &'static Device, listing: Listing) -> Self {
        let program = Program::load(device, vec![listing], &compiler()).unwrap_or_else(|e| panic!("{e}")).remove(0);
        let executor = |no_graphs| {
            let executor = Executor::new(program.clone(), &Switches { no_graphs, ..Switches::default() });
            executor.unwrap_or_else(|error| panic!("{error}\n{}", program.listing))
        };
        let (graph, plain) = (executor(false), executor(true));
        let sources = Sources::new(std::slice::from_ref(&program.listing));
        assert_eq!(graph.plain_reason(), sources.plain_reason(&compiler(), Some(device.driver_version)));
        Self { status: Status::new(&program).unwrap(), graph, plain, program }
    }

    fn stage(&self, inputs: &[Tensor], misaligned: bool) -> Staged {
        let listing = &self.program.listing;
        let graph = &listing.plan.graph;
        let elements = |input: usize| (0..inputs[input].len()).map(move |at| inputs[input].get(at).int());
        let values: Vec<Vec<i64>> = (0..inputs.len())
            .map(|input| if listing.sizes.is_shape_input(input) { elements(input).collect() } else { vec![] })
            .collect();
        let mut sizes = listing.sizes.sizes();
        listing.sizes.run(&mut sizes, |input| inputs[input].shape(), |input| &values[input], 0).unwrap();

        let mut image = Vec::new();
        let mut place = |dtype: DType, bytes: &[u8]| {
            let start = (image.len() + GUARD_BYTES).next_multiple_of(256) + if misaligned { dtype.size() } else { 0 };
            image.resize(start, 0xff);
            image.extend_from_slice(bytes);
            (!bytes.is_empty()).then_some(start as u64)
        };
        let inputs: Vec<_> = inputs.iter().map(|input| place(input.dtype(), input.bytes())).collect();
        let outputs: Vec<_> = (graph.outputs.iter().map(|port| graph[port.value].dtype).enumerate())
            .map(|(output, dtype)| {
                place(dtype, &vec![0xff; listing.sizes.output_capacity(&sizes, output) * dtype.size()])
            })
            .collect();
        image.resize(image.len() + GUARD_BYTES, 0xff);
        let memory = Allocation::new(self.program.device, Location::Device, image.len() as u64).unwrap();
        // SAFETY: the allocation is new, and as long as the image.
        unsafe { self.graph.stream().write(memory.address(), &image) }.unwrap();
        let addresses =
            |starts: Vec<Option<u64>>| starts.iter().map(|at| at.map_or(0, |at| memory.address() + at)).collect();
        Staged { sizes, inputs: addresses(inputs), outputs: addresses(outputs), memory, image }
    }

    /// The outputs, or the failure that the device reported. Panics on a fault, or on a write outside the outputs.
    pub fn run(&mut self, inputs: &[Tensor], way: Way) -> Result<Vec<Tensor>, String> {
        let mut staged = self.stage(inputs, way.misaligned);
        let listing = &self.program.listing;
        let executor = if way.plain { &mut self.plain } else { &mut self.graph };
        let stream = executor.stream().clone();
        let mut after = vec![0; staged.image.len()];
        let shapes: Vec<_> = inputs.iter().map(Tensor::shape).collect();
        // SAFETY: the buffers have the sizes that the size program asks for, and the call is waited for.
        let ran = unsafe {
            (executor.poison())
                .and_then(|()| executor.submit(&stream, staged.request(listing, way.class), &mut self.status))
                .and_then(|()| self.status.wait())
                .and_then(|()| stream.read(&mut after, staged.memory.address()))
        };
        ran.unwrap_or_else(|error| panic!("{shapes:?}, {way:?}: {error}\n{listing}"));
        assert!(executor.counters_are_zero().unwrap(), "{shapes:?}, {way:?}: the counters were not left zero");
        let outcome = self.status.read(listing, &mut staged.sizes);

        let mut outputs = Vec::new();
        for (output, port) in listing.plan.graph.outputs.iter().enumerate() {
            let dtype = listing.plan.graph[port.value].dtype;
            let start = staged.outputs[output].saturating_sub(staged.memory.address()) as usize;
            let room = start..start + listing.sizes.output_capacity(&staged.sizes, output) * dtype.size();
            staged.image[room.clone()].copy_from_slice(&after[room.clone()]);
            if outcome.is_ok() {
                let shape: Vec<usize> = listing.sizes.output_shape(&staged.sizes, output).collect();
                let bytes = after[room][..shape.iter().product::<usize>() * dtype.size()].to_vec();
                outputs.push(Tensor::new(dtype, shape, bytes).unwrap());
            }
        }
        assert!(after == staged.image, "{shapes:?}, {way:?}: an input or a guard byte was overwritten");
        outcome.map(|()| outputs).map_err(|error| error.to_string())
    }

    /// Runs each call in every way, and reports all that disagree with the reference's results for `oracle`.
    pub fn check(&mut self, oracle: &Graph, calls: &[Vec<Tensor>], tolerance: f64) {
        let mut faults = Vec::new();
        for inputs in calls {
            let shapes: Vec<_> = inputs.iter().map(Tensor::shape).collect();
            let expected = match reference::run(oracle, inputs) {
                Err(reference::Error::Failed(failure)) => Err(failure),
                result => Ok(result.unwrap_or_else(|error| panic!("the reference at {shapes:?}: {error}"))),
            };
            let compare = |actual: &Result<Vec<Tensor>, String>| match (actual, &expected) {
                (Ok(actual), Ok(expected)) => testing::compare_all(actual, expected, tolerance),
                // Where several indices are out of range, any of them may be the one that is reported.
                (Err(actual), Err(expected)) if cause(actual) == cause(&expected.to_string()) => Ok(()),
                (Err(actual), Err(expected)) => Err(format!("failed with: {actual}; not with: {expected}")),
                (Err(failure), Ok(_)) => Err(format!("failed with: {failure}")),
                (Ok(_), Err(failure)) => Err(format!("should have failed with: {failure}")),
            };
            for class in (0..self.program.listing.classes.len()).map(Some) {
                let way = Way { class, ..Way::default() };
                let first = self.run(inputs, way);
                let mut result = compare(&first);
                if result.is_ok() && !is_set("UNSTALL_TEST_QUICK") {
                    // The plain run is also the misaligned one, so the bits may depend on neither.
                    let second = self.run(inputs, Way { plain: true, misaligned: true, ..way });
                    result = compare(&second).map_err(|why| format!("plain and misaligned: {why}"));
                    if result.is_ok() && first.is_ok() && first != second {
                        result = Err("plain launches on misaligned buffers give other bits than the graph".into());
                    }
                }
                faults.extend(result.err().map(|why| format!("{shapes:?}, class {}: {why}", class.unwrap())));
            }
        }
        let count = faults.len();
        faults.truncate(12);
        assert!(count == 0, "{count} runs are wrong:\n{}\n{}", faults.join("\n"), self.program.listing);
    }

    /// Times a call on the device, in the class that the host chooses unless one is given.
    pub fn time(&mut self, inputs: &[Tensor], class: Option<usize>, runs: usize) -> Timing {
        let staged = self.stage(inputs, false);
        let listing = &self.program.listing;
        let request = staged.request(listing, class);
        // SAFETY: the buffers have the sizes that the size program asks for, and both functions wait.
        let (whole, each) = unsafe { (self.graph.time(request, runs), self.graph.time_launches(request, runs)) };
        let names =
            listing.classes[request.class].entries.iter().map(|e| format!("{} {}", e.launch.entry, e.launch.detail));
        Timing { class: request.class, whole: whole.unwrap(), launches: names.zip(each.unwrap()).collect() }
    }
}

/// In microseconds. `whole` includes the graph's launch and its first and last nodes, which take a few.
pub struct Timing {
    pub class: usize,
    pub whole: f64,
    pub launches: Vec<(String, f64)>,
}

impl fmt::Display for Timing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:9.2} µs  whole, class {}", self.whole, self.class)?;
        self.launches.iter().try_for_each(|(name, time)| writeln!(f, "{time:9.2} µs  {name}"))
    }
}
