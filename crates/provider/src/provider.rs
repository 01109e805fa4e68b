//! One session's provider: it claims parts of the graph, and loads them.

use std::collections::BTreeSet;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ort_sys::{OrtGraph, OrtNode, OrtStatusPtr};
use unstall::Options;

use crate::factory::name;
use crate::graph::Graph;
use crate::ort::abi::{self, FusionOptions, SupportInfo};
use crate::ort::{Error, Log, Result, array, check, ep_api, get, get_text, guarded, list};
use crate::parts::{Division, divide};
use crate::run::Part;
use crate::settings::Settings;

#[repr(C)]
pub struct Provider {
    table: abi::Provider<Self, Part>,
    settings: Settings,
    log: Log,
    /// Whether the graph is one part, which the ranges must then fit.
    is_whole: AtomicBool,
    /// A name to keep in fp32 that the graph lacked when it was first offered.
    unknown: OnceLock<Option<String>>,
}

impl Provider {
    pub fn new(settings: Settings, log: Log) -> Box<Self> {
        let (version, optional, rest) = (abi::VERSION, Default::default(), Default::default());
        let table = abi::Provider { version, name, claim, compile, release_parts, optional, sync, rest };
        Box::new(Self { table, settings, log, is_whole: AtomicBool::new(false), unknown: OnceLock::new() })
    }

    fn report(&self, graph: &Graph, Division { parts, reasons }: &Division) -> Result<()> {
        let mut left = Vec::new();
        for (node, reason) in
            graph.nodes.iter().zip(reasons).filter_map(|(node, reason)| Some((node.handle, reason.as_ref()?)))
        {
            let (kind, name) = (get_text!(Node_GetOperatorType(node))?, get_text!(Node_GetName(node))?);
            left.push(format!("{kind} node {name:?} stays with onnxruntime: {reason}"));
        }
        let (all, device) = (graph.nodes.len(), self.settings.device);
        let summary = format!("{} of {all} nodes run on {device}, in {} part(s)", all - left.len(), parts.len());
        match left.first() {
            Some(first) => self.log.warn(&format!("{summary}. {first}")),
            None => self.log.info(&summary),
        }
        left.iter().skip(1).for_each(|line| self.log.info(line));
        Ok(())
    }

    fn unknown_name(&self, graph: &Graph) -> Option<String> {
        let mut names = self.settings.kept.iter().peekable();
        names.peek()?;
        let nodes = graph.nodes.iter().filter_map(|node| node.proto.clone().ok()).collect();
        let whole = graph.model(nodes, &BTreeSet::new(), &[], &[]).ok()?;
        names.find(|name| !whole.has_node(name)).cloned()
    }

    /// `fused` replaces the graph's nodes, and its ports give the order of the engine's.
    fn load(&self, graph: &OrtGraph, fused: &OrtNode) -> Result<Box<Part>> {
        if let Some(Some(name)) = self.unknown.get() {
            return Err(Error::argument(format!(
                "the graph has no node {name:?} to keep in fp32; give a node's name or an output's as onnxruntime's \
                 optimisations leave it, with * for any text"
            )));
        }
        let graph = Graph::read(graph)?;
        let inputs = graph.find(list!(Node_GetNumInputs, Node_GetInputs(fused))?)?;
        let outputs = graph.find(list!(Node_GetNumOutputs, Node_GetOutputs(fused))?)?;
        let nodes = graph.nodes.iter().map(|node| node.proto.clone()).collect::<Result<_>>()?;
        let model = graph.model(nodes, &(0..graph.values.len()).collect(), &inputs, &outputs)?;

        let Settings { open, ranged, kept, .. } = &self.settings;
        let misfit =
            ranged.as_ref().filter(|_| !self.is_whole.load(Relaxed)).and_then(|ranged| model.check(ranged).err());
        if let Some(error) = &misfit {
            self.log.warn(&format!("a part of the graph is loaded with no ranges, since they do not fit it: {error}"));
        }
        let ranged = ranged.as_ref().filter(|_| misfit.is_none());
        let own = kept.iter().filter(|name| model.has_node(name));
        let options = own.fold(ranged.unwrap_or(open).clone(), Options::keep_fp32);
        Part::new(model, &options, ranged.is_some())
    }
}

extern "system" fn claim(provider: &Provider, graph: &OrtGraph, support: *mut SupportInfo) -> OrtStatusPtr {
    guarded(|| {
        // Bodies are offered before their If or Loop, which could not be taken whole once they had been replaced.
        if !get!(Graph_GetParentNode(graph))?.is_null() {
            return Ok(());
        }
        let graph = Graph::read(graph)?;
        provider.unknown.get_or_init(|| provider.unknown_name(&graph));
        let division = divide(&graph, &provider.settings);
        provider.report(&graph, &division)?;
        provider.is_whole.store(division.reasons.iter().all(Option::is_none), Relaxed);
        let options = FusionOptions { version: abi::VERSION, drop_constant_initializers: true };
        division.parts.iter().try_for_each(|part| {
            let nodes: Vec<&OrtNode> = part.iter().map(|&node| graph.nodes[node].handle).collect();
            // SAFETY: the nodes are of the graph that `support` is for.
            check(unsafe { (ep_api().add_nodes_to_fuse)(support, nodes.as_ptr(), nodes.len(), &options) })
        })
    })
}

unsafe extern "system" fn compile(
    provider: &Provider,
    graphs: *const &OrtGraph,
    fused: *const &OrtNode,
    count: usize,
    parts: *mut Box<Part>,
    _context_nodes: *mut *mut OrtNode,
) -> OrtStatusPtr {
    // SAFETY: each array has `count` elements.
    guarded(|| unsafe {
        for (at, (graph, fused)) in array(graphs, count).iter().zip(array(fused, count)).enumerate() {
            parts.add(at).write(provider.load(graph, fused)?);
        }
        Ok(())
    })
}

unsafe extern "system" fn release_parts(_: &Provider, parts: *mut Box<Part>, count: usize) {
    // SAFETY: these are what `compile` made, and each comes back once.
    (0..count).for_each(|at| drop(unsafe { parts.add(at).read() }));
}

/// For `IOBinding.synchronize_inputs`, whose inputs any stream may be writing.
extern "system" fn sync(provider: &Provider) -> OrtStatusPtr {
    guarded(|| Ok(provider.settings.device.synchronize()?))
}
