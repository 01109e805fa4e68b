//! Nodes as a user names them: to keep them in their own precision, or to look at their results.

use std::collections::HashSet;

use super::order::{captured, describe, schedule};
use crate::error::bail;
use crate::file::each_node;
use crate::proto::NodeProto;
use crate::{LowerOptions, Model, Result};

/// A node of the main graph that depends on an input. Its texts are untrusted.
#[derive(Clone, Debug)]
pub struct Probe {
    /// By which `LowerOptions::kept` takes it.
    pub name: String,
    /// How a message names it.
    pub place: String,
    /// The names of the ports that would hold the tensors which it reads, and those which it writes.
    pub reads: Vec<String>,
    pub writes: Vec<String>,
}

pub(super) fn port_name(tensor: &str) -> String {
    format!("probe of {tensor}")
}

fn matches(pattern: &str, name: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inside = name.strip_prefix(first).and_then(|name| name.strip_suffix(last));
    inside.and_then(|name| middle.split('*').try_fold(name, |name, part| Some(name.split_once(part)?.1))).is_some()
}

pub(super) fn is_named(node: &NodeProto, pattern: &str) -> bool {
    let names = node.output.iter().map(String::as_str).chain([node.name()]);
    names.filter(|name| !name.is_empty()).any(|name| matches(pattern, name))
}

impl Model {
    /// Each after those that it reads.
    pub fn probes(&self) -> Result<Vec<Probe>> {
        let probe = |node: &NodeProto| {
            let name = Some(node.name()).filter(|name| !name.is_empty()).or(node.output.first().map(String::as_str));
            let [reads, writes] = [&node.input, &node.output].map(|all| all.iter().map(|own| port_name(own)).collect());
            Probe { name: name.unwrap_or_default().into(), place: describe(node), reads, writes }
        };
        Ok(self.varying()?.into_iter().map(probe).collect())
    }

    pub(super) fn varying(&self) -> Result<Vec<&NodeProto>> {
        let outputs: Vec<&str> = self.outputs().iter().map(|output| &output.name[..]).collect();
        let mut varies: HashSet<&str> = self.inputs().iter().map(|input| &input.name[..]).collect();
        let mut nodes = schedule(&self.graph().node, &outputs)?;
        nodes.retain(|&node| {
            let own = node.input.iter().map(String::as_str).chain(captured(node)).any(|name| varies.contains(name));
            varies.extend(node.output.iter().map(String::as_str).filter(|name| own && !name.is_empty()));
            own
        });
        Ok(nodes)
    }

    /// Whether one of `LowerOptions::kept` would name any node.
    pub fn has_node(&self, pattern: &str) -> bool {
        let mut found = false;
        for nodes in self.proto.functions.iter().map(|function| &function.node).chain([&self.graph().node]) {
            each_node(nodes, &mut |node| found |= is_named(node, pattern));
        }
        found
    }

    pub(super) fn check_kept(&self, options: &LowerOptions) -> Result<()> {
        for pattern in &options.kept {
            if !self.has_node(pattern) {
                bail!(
                    Profile,
                    "the model has no node {pattern:?} to keep in fp32; give a node's name or an output's, with * for any text"
                );
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_star_stands_for_any_text() {
        for (pattern, expected) in [("a/b/c", true), ("a/b", false), ("*", true), ("a*", true), ("*b", false)]
            .into_iter()
            .chain([("*/b/*", true), ("a*/*c", true), ("a/b*b/c", false), ("*c*b*", false)])
        {
            assert_eq!(super::matches(pattern, "a/b/c"), expected, "{pattern}");
        }
    }
}
