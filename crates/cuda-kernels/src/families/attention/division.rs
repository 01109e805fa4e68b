//! The list of work of `attention.cuh`: how the kernels without a pipeline divide keys among warps and blocks.

use std::fmt::{self, Display, Formatter};

use unstall_ir::Dim;

use super::{MOST_ITEMS, Problem, ceil_div, round_up};
use crate::emit::{Code, Emitter, constants};
use crate::families::gemm::Stream;
use crate::launch::Launch;

/// One block merges all the splits of a tile.
const MOST_SPLITS: i64 = 32;

constants! {
    struct Constants {
        groups: i64,
        cluster_blocks: i64,
        /// Whether splits meet in global memory, and the `Scratch` that says where.
        scratch: bool,
        scratch_space: Code,
        /// The columns that a thread stores at once.
        piece: usize,
        shared_bytes: i64,
    }
}

/// How a kernel divides the work: see `attention.cuh`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Division {
    pub queries: i64,
    pub groups: i64,
    /// The keys that one group takes at a time.
    pub keys: i64,
    pub split: Split,
}

/// Whether several blocks share the keys of a tile of queries, and where their results meet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Split {
    None,
    /// The blocks of a cluster of this many, at those sizes where the card has room for that.
    Cluster(i64),
    /// As many as the card has room for, each with at least this many keys.
    Scratch(i64),
}

impl Display for Division {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}x{}", self.queries, self.keys, self.groups)?;
        match self.split {
            Split::None => Ok(()),
            Split::Cluster(blocks) => write!(f, " split by {blocks}"),
            Split::Scratch(_) => write!(f, " split in scratch"),
        }
    }
}

impl Problem<'_> {
    /// About how many clusters the card holds at one block a multiprocessor. Large ones leave some unused.
    fn clusters(&self, blocks: i64) -> i64 {
        self.multiprocessors() * if blocks > 2 { 10 } else { 11 } / (11 * blocks)
    }

    /// The ways to split the keys that suit the class, each with its typical number of blocks, the fewest first.
    /// A block gets at least `least` keys, and a multiprocessor at most one block.
    pub(super) fn splits(&self, tile_queries: i64, least: i64) -> Vec<(Split, i64)> {
        let (tiles, keys) = (self.step.typical(&self.tiles(tile_queries)), self.step.typical(self.keys()));
        let most = (self.multiprocessors() / tiles).min(ceil_div(keys, least)).min(MOST_SPLITS);
        let mut splits = vec![(Split::None, 1)];
        if self.step.target.wgmma {
            let fits = |&blocks: &i64| blocks <= most && tiles <= self.clusters(blocks);
            splits.extend([2, 4, 8].into_iter().filter(fits).map(|blocks| (Split::Cluster(blocks), blocks)));
        }
        if most > 2 && (!self.step.target.wgmma || most > 4 && Stream::room_beside(self.step).is_some()) {
            splits.push((Split::Scratch(least), most));
        }
        splits
    }

    /// The blocks that share a tile's keys at the class's sizes, which need not be those that it was divided for.
    pub(super) fn sharing(&self, division: Division) -> i64 {
        let (tiles, keys) = (self.step.typical(&self.tiles(division.queries)), self.step.typical(self.keys()));
        match division.split {
            Split::Cluster(blocks) if tiles <= self.clusters(blocks) && keys > division.keys * division.groups => {
                blocks
            }
            Split::Scratch(least) => (self.multiprocessors() / tiles).min(ceil_div(keys, least)).clamp(1, MOST_SPLITS),
            _ => 1,
        }
    }

    /// The size of a `Partial`.
    pub(super) fn partial_bytes(&self) -> i64 {
        4 * (round_up(self.value_depth, 8) + 8)
    }

    /// Adds what `attention.cuh` needs. `tile_bytes` is the shared memory that the kernel's own tiles take.
    pub(super) fn finish(
        &self,
        mut emitter: Emitter,
        (file, entry): (&str, &'static str),
        division: Division,
        threads: i64,
        tile_bytes: i64,
    ) -> Launch {
        let (keys, tiles) = (self.keys(), self.tiles(division.queries));
        let shared_bytes = tile_bytes.max(division.groups * division.queries * self.partial_bytes());
        let keys_for = |splits: &Dim| keys.ceil_div(splits).ceil_div(division.keys).maximum(1) * division.keys;
        let (splits, split_keys, cluster, scratch_bytes) = match division.split {
            Split::None => (1.into(), keys.clone(), 1, 0),
            Split::Cluster(blocks) => {
                let pays = tiles
                    .below(self.clusters(blocks) + 1)
                    .minimum(Dim::from(division.keys * division.groups).below(keys));
                let splits = Dim::select(&pays, &blocks.into(), &1.into());
                (splits.clone(), keys_for(&splits), blocks, 0)
            }
            Split::Scratch(least) => {
                // Keys are split only as far as there are multiprocessors, which bounds the scratch space.
                let room = Dim::from(self.multiprocessors()).floor_div(tiles.maximum(1));
                let split_keys = keys_for(&room.minimum(keys.ceil_div(least)).minimum(MOST_SPLITS).maximum(1));
                let bytes = self.multiprocessors() * division.queries * self.partial_bytes();
                emitter.scratch(bytes);
                emitter.counters();
                (keys.ceil_div(&split_keys).maximum(1), split_keys, 1, bytes)
            }
        };
        // Wide pieces make wide stores; narrow ones give more threads a share, and take fewer registers to merge.
        let parts = cluster * division.groups;
        let piece = match division.queries * self.value_depth / (cluster * threads) {
            _ if parts > 8 => 2,
            8.. if scratch_bytes == 0 || division.queries > 16 => 8,
            _ => 4,
        };
        let (groups, scratch) = (division.groups, scratch_bytes > 0);
        let scratch_space = Code(if scratch { "Scratch{(Partial*)scratch, counters}" } else { "Scratch{}" }.into());
        emitter.constants(Constants { groups, cluster_blocks: cluster, scratch, scratch_space, piece, shared_bytes });
        self.emit_rows(&mut emitter, division.queries, division.keys, piece);
        let items = &tiles * &splits;
        emitter.size("items", &items);
        emitter.size("splits", &splits);
        emitter.size("split_keys", &split_keys);
        emitter.divider("by_splits", &splits, &MOST_ITEMS.into());

        // Idle blocks take the places that would spread the working ones evenly over the card.
        let needed = round_up(self.step.typical(&items).min(1 << 20), self.multiprocessors()) / cluster * cluster;
        let launch = Launch {
            shared_bytes: shared_bytes as u32,
            max_blocks: round_up(needed.min(items.max_value()).max(1), cluster) as u32,
            cluster: if cluster > 1 { cluster as u32 } else { 0 },
            ..emitter.finish(file, entry, threads as u32)
        };
        Stream::spread(self.step, launch, true)
    }
}
