//! The sizes that are candidates for classes: a path through the profile by rising work, at a few lengths.

use std::collections::HashSet;

use unstall_ir::{Atom, Dim, Graph, Node, Op, Source, SymbolId};

/// Multiplications below which a product takes as long as its launch, whatever its tiles.
const SMALL_PRODUCT: f64 = (1 << 24) as f64;
/// Candidates for each doubling of the work, and at most.
const PER_OCTAVE: f64 = 6.0;
const MOST_CANDIDATES: f64 = 72.0;
/// Lengths above the usual one: at most so many, and at least this factor apart.
const MOST_LENGTHS: f64 = 4.0;
const LENGTH_FACTOR: f64 = 4.0;
/// Where sizes are open, classes of little work are this factor apart.
const OPEN_FACTOR: f64 = 4.0;

pub struct Point {
    pub symbols: Vec<i64>,
    /// The work and the length, at least 1.
    pub measures: [i64; 2],
    /// Whether it is a class whatever the estimates say.
    pub forced: bool,
}

pub struct Space<'a> {
    graph: &'a Graph,
    pub measures: [Dim; 2],
    /// The symbols that follow the length. The others follow the work.
    lengths: HashSet<SymbolId>,
    /// Work below which no choice matters.
    small: f64,
    /// Each count, after the elements that it is counted among.
    counts: Vec<(Dim, SymbolId)>,
}

/// The multiplications of a product, or about those of attention over its usual number of keys.
fn multiplications(node: &Node) -> Option<Dim> {
    let depth = match &node.op {
        Op::MatMul { a, .. } => a.shape.last()?.clone(),
        Op::Conv(conv) => Dim::product(&conv.filter.shape[1..]),
        Op::Attention(heads) => varying(&heads.k.shape[2], |_| false) * 2,
        _ => return None,
    };
    Some(Dim::product(&node.shape) * depth)
}

/// The keys that attention passes over, or the elements that a step counts or sorts.
fn length(node: &Node) -> Option<Dim> {
    match &node.op {
        Op::Attention(heads) => Some(heads.k.shape[2].clone()),
        Op::Compact { mask: all, .. } | Op::Sort { keys: all, .. } => Some(Dim::product(&all.shape)),
        Op::Nms(nms) => Some(Dim::product(&nms.scores.shape)),
        _ => None,
    }
}

/// The host symbols that decide a size, through any formulas.
fn symbols_of(graph: &Graph, dim: &Dim) -> HashSet<SymbolId> {
    let (mut found, mut pending) = (HashSet::new(), vec![dim.clone()]);
    while let Some(dim) = pending.pop() {
        dim.visit_atoms(&mut |atom| {
            if let Atom::Symbol(symbol) = atom
                && !symbol.on_device
                && found.insert(symbol.id)
                && let Source::Formula(formula) = &graph.symbols[symbol.id.index()].1
            {
                formula.visit(&mut |part| pending.extend(part.as_dim()));
            }
        });
    }
    found
}

/// `dim` with the usual value of each symbol that does not vary.
fn varying(dim: &Dim, varies: impl Fn(SymbolId) -> bool) -> Dim {
    dim.replace(&mut |atom| match atom {
        Atom::Symbol(symbol) if symbol.on_device || !varies(symbol.id) => Some(symbol.range.opt.into()),
        _ => None,
    })
}

impl<'a> Space<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        let products: Vec<Dim> = graph.nodes.iter().filter_map(multiplications).collect();
        let small = SMALL_PRODUCT * products.len() as f64;
        let work = varying(&products.into_iter().sum(), |_| true);
        let length: Dim = graph.nodes.iter().filter_map(length).sum();
        let lengths = &symbols_of(graph, &length) - &symbols_of(graph, &work);
        let measures = [work, varying(&length, |symbol| lengths.contains(&symbol))];
        let count = |node: &Node| self::length(node).zip(node.op.sets());
        Self { graph, measures, lengths, small, counts: graph.nodes.iter().filter_map(count).collect() }
    }

    /// By rising work, then length. The last is the profile's maximum.
    pub fn points(&self) -> Vec<Point> {
        let measure = |which: usize, at: [f64; 2]| self.measures[which].eval(&self.symbols_at(at), &[]).max(1) as f64;
        let (work_at, length_at) = (|at| measure(0, [at, 0.0]), |at| measure(1, [0.0, at]));

        let (usual, longest) = (length_at(0.0), length_at(2.0));
        let steps = (longest / usual).log(LENGTH_FACTOR).round().clamp(0.0, MOST_LENGTHS);
        let between =
            (1..steps as i32).map(|i| nearest(length_at, usual * (longest / usual).powf(f64::from(i) / steps)));
        let mut lengths: Vec<f64> = [0.0].into_iter().chain(between).chain([2.0]).collect();
        lengths.dedup_by_key(|at| length_at(*at) as i64);

        // The sort is stable, so the positions that must be classes stay among candidates of equal work.
        let (usual, low, high) = (work_at(0.0), work_at(-2.0).max(self.small), work_at(2.0));
        // With a state that grows, nearly every call is one step, at the usual batch or at the largest.
        let grows = self.graph.states.iter().any(|state| state.length_axis().is_some());
        let is_step = |[work, length]: [f64; 2]| grows && (work == 0.0 || work == 1.0 && length > 0.0);
        let mut works = if grows && !self.graph.open { vec![0.0, 1.0] } else { vec![0.0] };
        if high > low {
            works.extend([-1.0, 2.0].into_iter().filter(|&at| work_at(at) >= low));
            let apart = ((high / low).log2() * lengths.len().min(2) as f64 / MOST_CANDIDATES).max(1.0 / PER_OCTAVE);
            let [first, last] = [low, high].map(|work| ((work / usual).log2() / apart).ceil() as i32);
            works.extend((first..last).map(|i| nearest(work_at, usual * (f64::from(i) * apart).exp2())));
        }
        // No estimate covers the work below `low`, where layers may run as one kernel. With an open bound, the next
        // class would be far above most calls.
        let steps = (1..)
            .map(|step| usual * OPEN_FACTOR.powi(step))
            .take_while(|&work| self.graph.open && work < low.min(high));
        let small: Vec<f64> = steps.map(|work| nearest(work_at, work)).collect();
        works.splice(1..1, small.iter().copied());
        works.sort_by_cached_key(|&at| work_at(at) as i64);
        works.dedup_by_key(|at| work_at(*at) as i64);

        let last = [works[works.len() - 1], lengths[lengths.len() - 1]];
        let point = |at: [f64; 2]| Point {
            symbols: self.symbols_at(at),
            measures: [work_at(at[0]) as i64, length_at(at[1]) as i64],
            forced: [last, [0.0, 0.0], [-1.0, 0.0]].contains(&at)
                || is_step(at)
                || at[1] == 0.0 && small.contains(&at[0]),
        };
        works.iter().flat_map(|&work| lengths.iter().map(move |&length| [work, length])).map(point).collect()
    }

    /// The symbols at a position of the work and one of the length, each on a path from the profile's minimum (-2)
    /// through `opt` (0) to its maximum (2). While the work's lies within -1 to 1, only its first symbol moves: that is
    /// mostly the batch, which callers vary most.
    fn symbols_at(&self, [work, length]: [f64; 2]) -> Vec<i64> {
        let mut values = Vec::with_capacity(self.graph.symbols.len());
        let mut first = true;
        for (symbol, source) in &self.graph.symbols {
            let range = symbol.range;
            let value = match source {
                Source::Dimension | Source::Element { .. } if range.min < range.max => {
                    let (position, part) = match self.lengths.contains(&symbol.id) {
                        true => (length, length.abs() / 2.0),
                        false => (work, work.abs() - if std::mem::take(&mut first) { 0.0 } else { 1.0 }),
                    };
                    let end = if position < 0.0 { range.min } else { range.max };
                    let (from, to) = (range.opt.max(1) as f64, end.max(1) as f64);
                    if part <= 0.0 { range.opt } else { (from * (to / from).powf(part.min(1.0))).round() as i64 }
                }
                Source::Formula(formula) => formula.eval(&values, &[]).map_or(range.opt, |value| value.int()),
                _ => range.opt,
            };
            values.push(value.max(range.min).min(range.max));
        }
        // No host knows a count before the call, so it is taken to keep its usual share of what is counted.
        let usual: Vec<i64> = self.graph.symbols.iter().map(|(symbol, _)| symbol.range.opt).collect();
        for (among, count) in &self.counts {
            let [now, usual] = [&values, &usual].map(|symbols| among.eval(symbols, &[]).max(1) as f64);
            let range = self.graph.symbols[count.index()].0.range;
            values[count.index()] = ((range.opt as f64 * now / usual).round() as i64).max(range.min).min(range.max);
        }
        values
    }
}

/// The position on a path whose measure is nearest to `wanted`, by ratio.
fn nearest(measure_at: impl Fn(f64) -> f64, wanted: f64) -> f64 {
    let (mut low, mut high) = (-2.0, 2.0);
    for _ in 0..20 {
        let middle = (low + high) / 2.0;
        *if measure_at(middle) < wanted { &mut low } else { &mut high } = middle;
    }
    if wanted / measure_at(low) < measure_at(high) / wanted { low } else { high }
}
