//! What the kernels need to know about a product's image and weights.

use std::sync::Arc;

use unstall_ir::DType;

use super::CHUNK_BYTES;
use super::product::{Axis, Product};
use crate::emit::{Emitter, Points, constants};
use crate::launch::{Arg, Memory, Packed};

constants! {
    struct Operands {
        element: DType,
        padded_columns: i64,
        /// The chunks between pixels.
        pitch: i64,
    }
}

constants! {
    /// See `gemm_image.cuh`.
    struct Image {
        axes: usize,
        taps: Vec<i64>,
        strides: Vec<i64>,
        dilations: Vec<i64>,
        stretched: bool,
        reused: bool,
        padded: bool,
        mends_groups: bool,
        channels: i64,
        all_channels: i64,
        tail_bytes: i64,
        interleaved: i64,
        shift_lines: i64,
        weight_steps: i64,
        band_columns: i64,
        group_columns: i64,
        group_channels: i64,
    }
}

/// The packed weights, and where the rows of A lie.
pub fn emit_operands(io: &mut Emitter, product: &Product) {
    let (element, padded_columns) = (product.element.dtype(), product.weights.padded_columns());
    product.weights.emit_address(io, "");
    io.size("image_offset", &product.offset);
    product.weights.emit_coding(io);
    io.constants(Operands { element, padded_columns, pitch: product.pitch / product.per_chunk() });
}

/// The image, and what lies outside it.
pub fn emit_address(io: &mut Emitter, product: &Product) {
    io.pointer("image", product.image);
    if let Some(padding) = &product.padding {
        let pack = Arc::new(|| (0..=u8::MAX).flat_map(|byte| [byte; CHUNK_BYTES as usize]).collect());
        let chunks = Memory::Packed(Packed { key: "repeated bytes".into(), bytes: 256 * CHUNK_BYTES as u64, pack });
        io.argument("const uint4*", "repeated_bytes", Arg::Address(chunks));
        io.operand("padding", padding, &Points::own(&[]), 1);
    }
}

/// What gathering A takes besides. A `reused` image is read through the L1 cache.
pub fn emit(io: &mut Emitter, product: &Product, shifts: i64, reused: bool) {
    let (weights, list) = (&product.weights, |of: fn(&Axis) -> i64| product.axes.iter().map(of).collect());
    io.constants(Image {
        axes: product.axes.len(),
        taps: list(|axis| axis.taps),
        strides: list(|axis| axis.stride),
        dilations: list(|axis| axis.dilation),
        stretched: product.transposed,
        reused,
        padded: product.padding.is_some(),
        mends_groups: product.element.dtype().is_float()
            && weights.band.is_some_and(|band| band.columns() > band.group_columns),
        channels: weights.chunks(),
        all_channels: product.channels / product.per_chunk(),
        tail_bytes: (product.channels * product.element.dtype().size() as i64 - 1) % CHUNK_BYTES + 1,
        interleaved: weights.interleaved(),
        shift_lines: product.axes.last().map_or(1, |axis| axis.dilation),
        weight_steps: weights.steps(),
        band_columns: weights.band.map_or(0, |band| band.columns()),
        group_columns: weights.band.map_or(0, |band| band.group_columns),
        group_channels: weights.band.map_or(0, |band| band.group_channels),
    });
    emit_address(io, product);

    let positions = product.positions(shifts);
    let (mut locate, mut extent) = (String::new(), String::new());
    for (d, axis) in product.axes.iter().enumerate().rev() {
        io.size(&format!("extent{d}"), &axis.input);
        io.size(&format!("pad{d}"), &axis.pad);
        let shifted = shifts > 1 && d + 1 == product.axes.len();
        io.divider(&format!("outputs{d}"), &if shifted { axis.positions() } else { axis.output.clone() }, &positions);
        if shifted {
            io.size("width", &axis.output);
            io.method(&format!(
                "    DEVICE int row_at(int position) const {{\n        \
                 const int x = outputs{d}.mod(position);\n        \
                 return x < width ? outputs{d}.div(position) * width + x : 0x7fffffff;\n    }}\n"
            ));
        }
        let corner = if product.transposed { "+".into() } else { format!("* {} -", axis.stride) };
        locate += &format!("        corner[{d}] = outputs{d}.mod(row) {corner} pad{d}, row = outputs{d}.div(row);\n");
        extent += &format!("axis == {d} ? extent{d} : ");
    }
    io.method(&format!(
        "    DEVICE int locate(int row, int (&corner)[AXES]) const {{\n{locate}        return row;\n    }}\n    \
         DEVICE u32 extent(int axis) const {{ return {extent}0; }}\n"
    ));
}
