//! Turns a lowered graph into a plan, by rewrites that keep its meaning.
//!
//! Invariant: this crate knows neither ONNX nor any device. A back end says only which formats its products need.

mod analysis;
mod axes;
mod fold;
mod fuse;
mod images;
mod inline;
mod layout;
mod merge;
mod operands;
mod own;
mod pairs;
mod places;
mod precision;
mod products;
mod prune;
mod quantised;
mod recognise;
mod recurrent;
mod segments;
mod siblings;
mod state;
mod work;

pub use operands::{Format, Formats};
pub use places::{Place, Plan};
pub use products::Product;
use products::Reasons;
pub use quantised::{Quantiser, ends_of};
use unstall_ir::{DType, Graph, Verifier};
pub use work::Work;

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Stores `F32` matrix operands, and the activations between them, as this 16-bit float.
    pub narrow: Option<DType>,
    /// What the back end's products need of their matrices, if any view will not do.
    pub formats: Option<Formats>,
    /// Whether the plan may have the primitives that only a GPU runs: `Recurrence`, `Segments`, `Search` and `Own`.
    pub many_threads: bool,
    /// The 8-bit types that the back end multiplies quickly, as a product's first matrix. Whatever this says, it must
    /// run the products of integers that a model spells as such.
    pub eight_bit: Vec<DType>,
    /// Quantises float products to 8-bit floats, where that pays.
    pub fp8: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

type Stage<'a> = (&'static str, &'a dyn Fn(&mut Graph));

/// Rewrites a lowered graph into a plan. Each stage is logged as text at the `trace` level.
pub fn plan(mut graph: Graph, options: &Options) -> Result<Plan, Error> {
    let reasons = Reasons::default();
    let stages: [Stage; _] = [
        ("outputs", &copy_outputs),
        ("own", &|graph| own::choose(graph, options.many_threads)),
        ("state", &state::keep_in_place),
        ("recurrent", &|graph| recurrent::write_loops(graph, options.many_threads)),
        ("fold", &fold::fold),
        ("recognise", &recognise::recognise),
        ("codes", &|graph| {
            quantised::gather_codes(graph);
            quantised::read_codes(graph, options, &reasons);
            quantised::cancel_round_trips(graph);
        }),
        ("inline", &|graph| {
            inline::inline(graph);
            if quantised::cancel_round_trips(graph) {
                inline::inline(graph);
            }
        }),
        ("segments", &|graph| {
            if options.many_threads {
                segments::gather_scatters(graph)
            }
        }),
        ("images", &|graph| {
            if options.many_threads {
                images::simplify(graph, options)
            }
        }),
        ("siblings", &|graph| siblings::join_siblings(graph, options.many_threads)),
        ("repeats", &inline::drop_repeats),
        ("precision", &|graph| precision::choose(graph, options.narrow)),
        ("eight-bit", &|graph| {
            if options.fp8 {
                precision::quantise(graph, options, &reasons);
            }
            quantised::multiply_codes(graph);
        }),
        ("layout", &layout::lay_out),
        ("thin", &|graph| {
            if options.many_threads {
                images::sum_taps_last(graph)
            }
        }),
        ("operands", &|graph| operands::fit_operands(graph, options)),
        ("fuse", &fuse::fuse),
        ("epilogues", &|graph| {
            if options.many_threads {
                quantised::pool_codes(graph);
                quantised::look_up_codes(graph);
            }
            quantised::shorten_epilogues(graph);
        }),
        ("axes", &axes::tidy),
        ("merge", &merge::merge_maps),
        ("pairs", &|graph| {
            if options.many_threads {
                pairs::gather_products(graph);
                pairs::pair_columns(graph)
            }
        }),
    ];
    let mut verifier = cfg!(debug_assertions).then(|| Verifier::new(&graph));
    for (name, stage) in stages {
        unstall_host::interrupt::checkpoint();
        stage(&mut graph);
        prune::prune(&mut graph);
        tracing::trace!("after {name}:\n{graph}");
        if let Some(Err(fault)) = verifier.as_mut().map(|verifier| verifier.verify(&graph)) {
            return Err(Error(format!("the graph is invalid after the rewrite {name:?}: {fault}")));
        }
    }
    let mut plan = Plan::new(graph, options.narrow.is_some())?;
    plan.reasons = reasons.into_inner();
    Ok(plan)
}

/// Makes each output a value of its own. The copy fuses away unless the output is an input or a constant.
fn copy_outputs(graph: &mut Graph) {
    graph.when = None;
    for port in 0..graph.outputs.len() {
        let value = graph.outputs[port].value;
        graph.origin = Some(format!("output {:?}", graph.outputs[port].name).into());
        let (dtype, shape) = (graph[value].dtype, graph[value].shape.clone());
        graph.outputs[port].value = graph.map(dtype, shape, |graph, axes| graph.at(value, axes));
    }
}
