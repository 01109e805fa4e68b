//! Removes the nodes and stores that no output, check or loop needs.

use unstall_ir::{Graph, Op};

use crate::analysis::{Uses, device_symbols, symbols_on_device};

pub fn prune(graph: &mut Graph) {
    // Dropping a store can leave the values that it read unneeded, so go on until nothing changes.
    loop {
        let (nodes, values) = needed(graph);
        let mut live = nodes.into_iter();
        graph.nodes.retain(|_| live.next().unwrap_or(true));
        let mut dropped = false;
        for node in &mut graph.nodes {
            dropped |= node.stores.extract_if(.., |store| !values[store.value.index()]).count() > 0;
        }
        if !dropped {
            return;
        }
    }
}

fn needed(graph: &Graph) -> (Vec<bool>, Vec<bool>) {
    let uses = Uses::without_readers(graph);
    let (mut nodes, mut values) = (vec![false; graph.nodes.len()], vec![false; graph.values.len()]);
    let always =
        |&position: &usize| matches!(graph.nodes[position].op, Op::Check { .. } | Op::LoopStart { .. } | Op::LoopEnd);
    let mut pending: Vec<usize> = (0..graph.nodes.len()).filter(always).collect();
    for port in &graph.outputs {
        values[port.value.index()] = true;
        pending.extend(&uses.writers[port.value.index()]);
        let flags = symbols_on_device(port.hidden.iter().cloned());
        pending.extend(flags.into_iter().flat_map(|symbol| &uses.setters[symbol.index()]));
    }
    while let Some(position) = pending.pop() {
        if std::mem::replace(&mut nodes[position], true) {
            continue;
        }
        let node = &graph.nodes[position];
        for value in node.reads() {
            if !std::mem::replace(&mut values[value.index()], true) {
                pending.extend(&uses.writers[value.index()]);
            }
        }
        let mut symbols = device_symbols(graph, node);
        if let Op::Check { message, .. } = &node.op {
            symbols.extend(symbols_on_device(message.sizes.iter().cloned()));
        }
        pending.extend(symbols.into_iter().flat_map(|symbol| &uses.setters[symbol.index()]));
    }
    (nodes, values)
}
