//! Packs constant weights into the lines of `tiles.cuh`. The layout is the same for every tile and instruction set,
//! so all size classes share one copy.

use std::ops::Range;
use std::sync::Arc;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use rayon::prelude::*;
use unstall_ir::{DType, Dim, Node, Op, Operand, PackedMatrix, Tensor, ValueId, View};

use super::codes::Coding;
use super::epilogue::RUN;
use super::parts::{Parts, round_to_tf32};
use super::{CHUNK_BYTES, GROUP, LINE_BYTES, MOST};
use crate::Step;
use crate::emit::Emitter;
use crate::families::power_of_two;
use crate::launch::{Arg, Memory, Packed};

/// A last step is shared only to save this much, since it is then loaded in more pieces.
const LEAST_SAVED_BYTES: i64 = 24 << 10;
const GROUP_BYTES: i64 = GROUP * LINE_BYTES;

/// How the kernels find weights.
#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    Lines,
    /// They stay quantised: see `gemm_codes.cuh`.
    Records(Coding),
    /// `F32` weights as the model has them, in whole chunks along the depth or else along the columns.
    InPlace {
        along_depth: bool,
    },
}

/// A constant `[columns, taps.., channels]`, to be stored as `dtype`. Each tap's channels fill whole chunks.
#[derive(Clone)]
pub struct Weights {
    value: ValueId,
    tensor: Tensor,
    dtype: DType,
    offset: i64,
    pub columns: i64,
    column_stride: i64,
    /// The extent and stride of each axis of phases, which the columns count through too: see `phases.rs`.
    phases: Vec<(i64, i64)>,
    /// The extent and stride of each tap axis, then of the channels.
    depth_axes: Vec<(i64, i64)>,
    /// The last tap axis, if its taps take turns step by step: see `gemm_image.cuh`. Otherwise an axis of one.
    turns: (i64, i64),
    pub band: Option<Band>,
    /// For a `Gate`: how far apart the columns of a pair are. A run is the first columns of four pairs, then the second.
    apart: Option<i64>,
    /// More weights, whose columns count after these.
    partner: Option<Box<Weights>>,
    layout: Layout,
    /// Whether A reads as zeros past the depth, and anything times those is zero.
    may_share: bool,
    /// What records are made from.
    codes: Option<PackedMatrix>,
    pub parts: Option<Parts>,
}

/// Neighbouring groups of a grouped convolution, taken as one dense product whose other weights are zero.
#[derive(Clone, Copy, Debug)]
pub struct Band {
    groups: i64,
    /// Of one group.
    pub group_columns: i64,
    pub group_channels: i64,
}

impl Band {
    pub fn columns(self) -> i64 {
        self.groups * self.group_columns
    }

    /// Those of its band's channels that a column has weights for.
    fn channels_of(self, column: i64) -> Range<i64> {
        let first = column / self.group_columns % self.groups * self.group_channels;
        first..first + self.group_channels
    }
}

impl Weights {
    pub fn new(
        step: Step,
        dtype: DType,
        view: &View,
        columns: (&Dim, &Dim),
        depth_axes: &[(i64, i64)],
    ) -> Option<Self> {
        let tensor = step.plan.graph[view.value].constant.clone()?;
        let (offset, column_stride, columns) = (view.offset.as_const()?, columns.1.as_const()?, columns.0.as_const()?);
        let depth = depth_axes.iter().fold(1i64, |depth, axis| depth.saturating_mul(axis.0));
        let fits = [dtype, DType::F32].contains(&tensor.dtype()) && (1..MOST).contains(&depth.saturating_mul(columns));
        let depth_axes = depth_axes.to_vec();
        fits.then_some(Self {
            value: view.value,
            tensor,
            dtype,
            offset,
            columns,
            column_stride,
            phases: vec![],
            depth_axes,
            turns: (1, 0),
            band: None,
            apart: None,
            partner: None,
            layout: Layout::Lines,
            may_share: false,
            codes: None,
            parts: None,
        })
    }

    /// The second matrix of a product, if it serves every batch. It stays quantised if the kernels can widen its codes
    /// to `dtype`. With `exact`, it is for kernels that use no tensor cores.
    pub fn of_matrix(step: Step, dtype: DType, [a, b]: [&Operand; 2], exact: bool) -> Option<Self> {
        let (view, last) = (b.view()?, b.shape.len() - 1);
        let depth_axis = (b.shape[last - 1].as_const()?, view.strides[last - 1].as_const()?);
        view.strides[..last - 1].iter().all(|stride| stride.is(0)).then_some(())?;
        let mut own = Self::new(step, dtype, &view, (&b.shape[last], &view.strides[last]), &[depth_axis])?;
        own.may_share = dtype.is_integer();
        if own.tensor.encoding().is_some() && (exact || dtype.is_narrow()) {
            let node = Node { op: Op::MatMul { a: a.clone(), b: b.clone() }, ..step.node().clone() };
            own.codes = PackedMatrix::of(&step.plan.graph, &node);
        }
        if let Some(coding) = own.codes.as_ref().and_then(|codes| Coding::of(codes, exact)) {
            own.layout = Layout::Records(coding);
        } else if exact {
            let axes = [depth_axis, (own.columns, own.column_stride)];
            let near = axes.iter().position(|&(extent, stride)| stride == 1 && extent % 4 == 0)?;
            (own.offset % 4 == 0 && axes[1 - near].1 % 4 == 0 && (0..MOST).contains(&axes[1 - near].1)).then_some(())?;
            own.layout = Layout::InPlace { along_depth: near == 0 };
        }
        Some(own)
    }

    pub fn layout(&self) -> Layout {
        self.layout
    }

    pub fn coding(&self) -> Option<Coding> {
        if let Layout::Records(coding) = self.layout { Some(coding) } else { None }
    }

    /// What `gemm_codes.cuh` needs.
    pub fn emit_coding(&self, io: &mut Emitter) {
        self.coding().into_iter().for_each(|coding| coding.emit(io));
        self.parts.into_iter().for_each(|parts| parts.emit(io));
    }

    /// `io.weights`, and what kernels without tensor cores need to find a column. Each name ends in `suffix`.
    pub fn emit_address(&self, io: &mut Emitter, suffix: &str) {
        io.size(&format!("tail_sharers{suffix}"), &self.tail_sharers().into());
        if self.layout != Layout::Lines {
            io.size(&format!("apart{suffix}"), &self.apart.unwrap_or(0).into());
        }
        let Layout::InPlace { along_depth } = self.layout else {
            return io.argument(
                "const uint4*",
                &format!("weights{suffix}"),
                Arg::Address(Memory::Packed(self.packed())),
            );
        };
        for (name, column) in [("weights", 0), ("partner", RUN as i64 / 2 * i64::from(self.apart.is_some()))] {
            let (of, column) = self.source_of(column);
            io.pointer(&format!("{name}{suffix}"), of.value);
            io.size(&format!("{name}_start{suffix}"), &(of.offset + column * self.column_stride).into());
        }
        let stride = if along_depth { self.column_stride } else { self.depth_axes[0].1 };
        io.size(&format!("stride{suffix}"), &stride.into());
    }

    /// With the columns of `partner` between its own, if the two lie alike in memory.
    pub fn beside(self, partner: Self) -> Option<Self> {
        let layout = |of: &Self| (of.tensor.dtype(), of.columns, of.column_stride, of.depth_axes.clone(), of.layout);
        let alike = layout(&self) == layout(&partner);
        let (apart, columns) = (Some(self.columns), 2 * self.columns);
        alike.then(|| Self { columns, apart, partner: Some(Box::new(partner)), ..self })
    }

    /// With each column beside the one so many further on, in groups of twice as many.
    pub fn paired(self, apart: i64) -> Self {
        Self { apart: Some(apart), ..self }
    }

    pub fn has_partner(&self) -> bool {
        self.partner.is_some()
    }

    /// The column that one of the model's becomes.
    fn place_of(&self, column: i64) -> i64 {
        let (Some(apart), half) = (self.apart, RUN as i64 / 2) else { return column };
        let pair = column / (2 * apart) * apart + column % apart;
        (pair / half * 2 + column / apart % 2) * half + pair % half
    }

    /// The weights that a column comes from, and which of theirs it is.
    fn source_of(&self, column: i64) -> (&Self, i64) {
        let (Some(apart), half) = (self.apart, RUN as i64 / 2) else { return (self, column) };
        let (pair, side) = (column / (2 * half) * half + column % half, column / half % 2);
        match &self.partner {
            Some(partner) => (if side == 0 { self } else { partner }, pair),
            None => (self, pair + (pair / apart + side) * apart),
        }
    }

    /// Divides the columns among groups, and joins the fewest of those that fill whole tiles and chunks.
    pub fn join_groups(&mut self, groups: i64) {
        let channels = &mut self.depth_axes.last_mut().expect("there are channels").0;
        let (group_columns, group_channels) = (self.columns / groups, *channels);
        let lanes = (CHUNK_BYTES / self.dtype.size() as i64).max(8);
        let whole = |count: &i64| count * group_columns % GROUP == 0 && count * group_channels % lanes == 0;
        let groups = (1..groups).find(whole).unwrap_or(groups);
        self.band = Some(Band { groups, group_columns, group_channels });
        *channels *= groups;
    }

    /// Gives each phase of a transposed convolution its own columns, with the taps that reach it, last first.
    pub fn divide_taps(&mut self, strides: &[i64]) {
        for ((taps, apart), &stride) in self.depth_axes.iter_mut().zip(strides) {
            self.phases.push((stride, *apart));
            self.columns *= stride;
            self.offset += (*taps - stride) * *apart;
            (*taps, *apart) = (*taps / stride, -stride * *apart);
        }
    }

    /// From the first column's weights to this one's.
    fn column_offset(&self, column: i64) -> i64 {
        let own = self.phases.iter().fold(self.columns, |columns, phases| columns / phases.0);
        let digit = |(rest, at), &(extent, stride): &(i64, i64)| (rest / extent, at + rest % extent * stride);
        self.phases.iter().rfold((column / own, column % own * self.column_stride), digit).1
    }

    /// Whether tiles of this many columns each lie within one band.
    pub fn suit(&self, tile_columns: i64) -> bool {
        self.band.is_none_or(|band| band.columns() == self.columns || band.columns() % tile_columns == 0)
    }

    /// Interleaves the taps of the last axis, unless that adds too much padding.
    pub fn interleave(&mut self) {
        let mut new = self.clone();
        new.turns = new.depth_axes.remove(self.depth_axes.len() - 2);
        if 2 * new.steps() <= 3 * self.steps() {
            *self = new;
        }
    }

    pub fn interleaved(&self) -> i64 {
        self.turns.0
    }

    pub fn padded_columns(&self) -> i64 {
        (self.columns + GROUP - 1) / GROUP * GROUP
    }

    /// The chunks of one tap.
    pub fn chunks(&self) -> i64 {
        let channels = self.depth_axes.last().map_or(1, |axis| axis.0);
        (channels * self.dtype.size() as i64 + CHUNK_BYTES - 1) / CHUNK_BYTES
    }

    pub fn steps(&self) -> i64 {
        let taps: i64 = self.depth_axes.iter().rev().skip(1).map(|axis| axis.0).product();
        ((taps * self.chunks() * CHUNK_BYTES - 1) / (self.span() * LINE_BYTES) + 1) * self.turns.0
    }

    /// The lines of A that a step takes.
    pub fn span(&self) -> i64 {
        if self.coding().is_some() { self.dtype.size() as i64 / 2 } else { 1 }
    }

    /// Of one column, in one step.
    pub fn column_bytes(&self) -> i64 {
        self.coding().map_or(LINE_BYTES << u8::from(self.parts.is_some()), Coding::bytes)
    }

    /// The groups of columns whose last steps lie in each other's gaps: see `tail_shift` in `gemm_codes.cuh`.
    fn tail_sharers(&self) -> i64 {
        let line = LINE_BYTES / CHUNK_BYTES;
        let sharers = line / power_of_two((self.chunks() - 1) % line + 1);
        let saved = self.padded_columns() * (LINE_BYTES - LINE_BYTES / sharers);
        if self.may_share && saved >= LEAST_SAVED_BYTES { sharers } else { 1 }
    }

    /// Where a group's lines start in the last step.
    fn tail_start(&self, group: i64) -> i64 {
        let sharers = self.tail_sharers();
        group / sharers * GROUP_BYTES + group % sharers * 8 / sharers * LINE_BYTES
    }

    pub fn bytes(&self) -> i64 {
        let last = self.padded_columns() / GROUP - 1;
        self.steps() * self.padded_columns() * self.column_bytes() - (last * GROUP_BYTES - self.tail_start(last))
    }

    pub fn packed(&self) -> Packed {
        let Self { value, dtype, offset, columns, column_stride, phases, depth_axes, turns, band, .. } = self;
        let partner = (self.apart, self.partner.as_ref().map(|partner| (partner.value.0, partner.offset)));
        let kind = if self.coding().is_some() { "records" } else { self.parts.map_or("lines", |_| "parts") };
        let key = format!(
            "{kind} {} {dtype} {offset} {columns} {column_stride} {phases:?} {depth_axes:?} {turns:?} {band:?} {partner:?} {}",
            value.0,
            self.tail_sharers()
        );
        let weights = self.clone();
        let bytes = self.bytes() + if self.coding().is_some() { CHUNK_BYTES } else { 0 };
        Packed { key, bytes: bytes as u64, pack: Arc::new(move || weights.pack()) }
    }

    fn pack(&self) -> Vec<u8> {
        if let Some(coding) = self.coding() {
            let partner = self.partner.iter().flat_map(|partner| &partner.codes);
            let matrices: Vec<_> = self.codes.iter().chain(partner).collect();
            return coding.pack(&matrices, |column| self.place_of(column as i64) as usize);
        }
        if let Some(parts) = self.parts {
            return parts.pack(&self.pack_with::<f32, f32>(|from, to| to.copy_from_slice(from)));
        }
        match (self.tensor.dtype(), self.dtype) {
            (DType::F32, DType::F16) => self.pack_with::<f32, f16>(|from, to| to.convert_from_f32_slice(from)),
            (DType::F32, DType::BF16) => self.pack_with::<f32, bf16>(|from, to| to.convert_from_f32_slice(from)),
            (DType::F32, _) => self.pack_with::<f32, f32>(|from, to| {
                to.iter_mut().zip(from).for_each(|(to, &from)| *to = round_to_tf32(from));
            }),
            (own, _) if own.size() == 1 => {
                self.share_tail(self.pack_with::<u8, u8>(|from, to| to.copy_from_slice(from)))
            }
            _ => self.pack_with::<u16, u16>(|from, to| to.copy_from_slice(from)),
        }
    }

    /// Lays the groups of the last step over each other. Their gaps are zeros until then.
    fn share_tail(&self, mut packed: Vec<u8>) -> Vec<u8> {
        let whole = ((self.steps() - 1) * self.padded_columns() * LINE_BYTES) as usize;
        let tail = packed.split_off(whole);
        packed.resize(self.bytes() as usize, 0);
        for (group, lines) in (0..).zip(tail.chunks(GROUP_BYTES as usize)) {
            packed[whole + self.tail_start(group) as usize..].iter_mut().zip(lines).for_each(|(to, own)| *to |= own);
        }
        packed
    }

    /// Where each position along the padded depth lies in the tensor, for column 0, and its channel.
    fn depth_offsets(&self) -> Vec<Option<(i64, i64)>> {
        let per_tap = self.chunks() * CHUNK_BYTES / self.dtype.size() as i64;
        let (per_line, (turns, turn_stride)) = (LINE_BYTES / self.dtype.size() as i64, self.turns);
        let offset = |position: i64| {
            let step = position / per_line;
            let mut offset = self.offset + step % turns * turn_stride;
            let mut rest = step / turns * per_line + position % per_line;
            let channel = rest % per_tap;
            for (axis, &(extent, stride)) in self.depth_axes.iter().rev().enumerate() {
                let padded = if axis == 0 { per_tap } else { extent };
                offset += Some(rest % padded).filter(|&at| at < extent)? * stride;
                rest /= padded;
            }
            (rest == 0).then_some((offset, channel))
        };
        (0..self.steps() * per_line).map(offset).collect()
    }

    /// Goes a group of lines at a time, so that any strides stay within the processor's cache.
    fn pack_with<From: bytemuck::Pod, To: bytemuck::Pod>(
        &self,
        convert: impl Fn(&[From], &mut [To]) + Sync,
    ) -> Vec<u8> {
        let (per_line, per_chunk) = (LINE_BYTES as usize / size_of::<To>(), CHUNK_BYTES as usize / size_of::<To>());
        let size = size_of::<From>();
        let channel_stride = self.depth_axes.last().map_or(0, |axis| axis.1);
        let (offsets, group_bytes) = (self.depth_offsets(), GROUP_BYTES as usize);
        let step_bytes = (self.columns as usize).div_ceil(GROUP as usize) * group_bytes;
        let mut packed = vec![0; offsets.len() / per_line * step_bytes];
        packed.par_chunks_mut(step_bytes.max(1)).zip(offsets.par_chunks(per_line)).for_each(|(step, offsets)| {
            let mut gathered = vec![From::zeroed(); GROUP as usize * per_line];
            let mut converted = vec![To::zeroed(); gathered.len()];
            for (group, first) in step.chunks_mut(group_bytes).zip((0..).step_by(GROUP as usize)) {
                gathered.fill(From::zeroed());
                for column in first..self.columns.min(first + GROUP) {
                    let line = line_of((column - first) as usize);
                    let (to, swizzle) = (&mut gathered[line * per_line..][..per_line], line % 8 * per_chunk);
                    let own = self.band.map_or(0..i64::MAX, |band| band.channels_of(column));
                    let (weights, column) = self.source_of(column);
                    let source = &weights.tensor.bytes()[..];
                    let start = weights.offset - self.offset + self.column_offset(column) - own.start * channel_stride;
                    for (position, offset) in offsets.iter().enumerate() {
                        if let Some((offset, _)) = offset.filter(|(_, channel)| own.contains(channel)) {
                            let at = (offset + start) as usize * size;
                            to[position ^ swizzle] = bytemuck::pod_read_unaligned(&source[at..at + size]);
                        }
                    }
                }
                convert(&gathered, &mut converted);
                group.copy_from_slice(bytemuck::cast_slice(&converted));
            }
        });
        packed
    }
}

/// The line of a group that holds a column: see `gemm_epilogue.cuh`.
fn line_of(column: usize) -> usize {
    column & 1 | (column & 6) << 2 | (column & 24) >> 2
}
