//! Any convolution without tensor cores: as a product over gathered windows or, if its groups are small, as a reduction.

mod filter;
mod plane;

pub(super) use filter::{Filter, outputs_last};
pub(super) use plane::{Axis, MAX_TAPS, Plane};
use unstall_ir::{Combine, Conv, Dim, Expr, Op, Operand, Reduction};

use super::product::{Product, widened};
use super::reduce;
use crate::emit::{Emitter, Points};
use crate::launch::Launch;
use crate::{Entry, Error, Family, Kind, Step, sole};

/// Groups with fewer outputs would leave most of a product's narrowest tile empty.
const FEWEST_COLUMNS: i64 = 8;

pub const FAMILY: Entry = Entry::of::<Convolution>();

#[derive(Debug)]
pub struct Convolution;

impl Family for Convolution {
    const NAME: &'static str = "convolution";
    const KIND: Kind = Kind::General;

    fn candidates(step: Step) -> Vec<Self> {
        sole(Self, matches!(step.node().op, Op::Conv(_)))
    }

    fn emit(&self, step: Step) -> Result<Vec<Launch>, Error> {
        let Op::Conv(conv) = &step.node().op else { unreachable!("it was a candidate") };
        Ok(vec![launch(step, conv)])
    }
}

fn launch(step: Step, conv: &Conv) -> Launch {
    let outputs = conv.filter.shape[0].floor_div(conv.groups);
    let summed = Conv { image: widened(step, &conv.image), ..conv.clone() };
    if conv.groups > 1 && outputs.max_value() < FEWEST_COLUMNS {
        direct(step, &summed, &outputs)
    } else {
        windows(step, &Conv { filter: widened(step, &conv.filter), ..summed }, &outputs).launch(step)
    }
}

fn all(conditions: impl IntoIterator<Item = Dim>) -> Expr {
    let flags = conditions.into_iter().map(Expr::flag);
    flags.reduce(|a, b| a.binary(unstall_ir::Binary::And, &b)).unwrap_or_else(|| Expr::flag(1.into()))
}

/// The image element that an output position and a tap meet at, or the padding.
fn source(conv: &Conv, image: &Dim, position: &[Dim], tap: &[Dim], channel: Dim) -> Expr {
    let (mut pixel, mut conditions) = (vec![], vec![]);
    for (axis, (at, tap)) in position.iter().zip(tap).enumerate() {
        let (shift, stride) = (tap * conv.dilations[axis] - &conv.pads[axis], conv.strides[axis]);
        if conv.transposed {
            conditions.push((at - &shift).modulo(stride).equals(0));
        }
        pixel.push(if conv.transposed { (at - shift).floor_div(stride) } else { at * stride + shift });
    }
    padded(conv, image, &pixel, channel, conditions)
}

fn padded(conv: &Conv, image: &Dim, pixel: &[Dim], channel: Dim, mut conditions: Vec<Dim>) -> Expr {
    for (at, extent) in pixel.iter().zip(&conv.image.shape[1..]) {
        conditions.extend([Dim::from(-1).below(at), at.below(extent)]);
    }
    let element = conv.image.expr.substitute(&[std::slice::from_ref(image), pixel, &[channel]].concat());
    let outside = conv.padding.as_ref().map_or(element.like(0.0), |padding| padding.expr.cast(element.dtype()));
    all(conditions).select(&element, &outside)
}

/// Each group is one product. A transposed convolution has one for each position between its strides too, over the
/// taps that reach that position.
fn windows(step: Step, conv: &Conv, outputs: &Dim) -> Product {
    let (shape, last) = (&step.node().shape, step.node().shape.len() - 1);
    let phased = conv.transposed && conv.dilations.iter().all(|&dilation| dilation == 1);
    let periods: Vec<Dim> = conv.strides.iter().map(|&stride| if phased { stride } else { 1 }.into()).collect();
    let coarse = |extents: &[Dim]| extents.iter().zip(&periods).map(|(n, by)| n.ceil_div(by)).collect::<Vec<_>>();
    let (taps, channels) = (&conv.filter.shape[1..last], &conv.filter.shape[last]);
    let batch = [vec![conv.groups.into()], periods.clone()].concat();
    let rows = [vec![shape[0].clone()], coarse(&shape[1..last])].concat();
    let depth = [coarse(taps), vec![channels.clone()]].concat();
    let [batches, height, length] = [&batch, &rows, &depth].map(Dim::product);
    let fine = |coarse: &[Dim], phases: &[Dim]| -> Vec<Dim> {
        coarse.iter().zip(&periods).zip(phases).map(|((at, period), phase)| at * period + phase).collect()
    };
    let shifted = |phases: &[Dim]| -> Vec<Dim> { phases.iter().zip(&conv.pads).map(|(at, pad)| at + pad).collect() };
    let tap_of = |phases: &[Dim], k: &[Dim]| {
        let first: Vec<Dim> = shifted(phases).iter().zip(&periods).map(|(at, period)| at.modulo(period)).collect();
        let tap = fine(k, &first);
        let inside: Vec<Dim> = tap.iter().zip(taps).map(|(tap, taps)| tap.below(taps)).collect();
        (tap, inside)
    };

    let a = Operand::new(vec![batches.clone(), height.clone(), length.clone()], |axes| {
        let [group, row, k] = [(0, &batch), (1, &rows), (2, &depth)].map(|(i, shape)| Dim::unflatten(&axes[i], shape));
        let channel = &group[0] * channels + &k[last - 1];
        if !phased {
            return source(conv, &row[0], &row[1..], &k, channel);
        }
        let reach = shifted(&group[1..]);
        let pixel: Vec<Dim> = (0..last - 1).map(|i| &row[i + 1] + reach[i].floor_div(&periods[i]) - &k[i]).collect();
        padded(conv, &row[0], &pixel, channel, tap_of(&group[1..], &k).1)
    });
    let b = Operand::new(vec![batches.clone(), length, outputs.clone()], |axes| {
        let (group, k) = (Dim::unflatten(&axes[0], &batch), Dim::unflatten(&axes[1], &depth));
        let (tap, inside) = tap_of(&group[1..], &k);
        let index = [vec![&group[0] * outputs + &axes[2]], tap, vec![k[last - 1].clone()]].concat();
        let weight = conv.filter.expr.substitute(&index);
        if phased { all(inside).select(&weight, &weight.like(0.0)) } else { weight }
    });
    let result = vec![batches, height, outputs.clone()];
    let axes = Dim::axes(&result);
    let (group, row) = (Dim::unflatten(&axes[0], &batch), Dim::unflatten(&axes[1], &rows));
    let position = fine(&row[1..], &group[1..]);
    let inside = position.iter().zip(&shape[1..]).map(|(at, extent)| at.below(extent));
    let exists = if phased { inside.fold(Dim::from(1), |all, one| all.minimum(one)) } else { 1.into() };
    let index = [vec![row[0].clone()], position, vec![&group[0] * outputs + &axes[2]]].concat();
    Product { entry: "conv", a, b, points: Points { shape: result, index }, exists }
}

/// Each thread sums the windows of a few neighbouring output channels.
fn direct(step: Step, conv: &Conv, outputs: &Dim) -> Launch {
    let (shape, last) = (&step.node().shape, step.node().shape.len() - 1);
    let mut io = Emitter::new(step);
    let stored = conv.image.view().or_else(|| conv.filter.view()).map(|view| step.plan.graph[view.value].dtype);
    let packed = stored.and_then(|dtype| outputs_last(step, &mut io, &conv.filter, dtype));
    let filter =
        widened(step, &packed.map_or(conv.filter.clone(), |expr| Operand { expr, ..conv.filter.clone() })).expr;
    let input = Operand::new([shape, &conv.filter.shape[1..]].concat(), |axes| {
        let channel = axes[last].floor_div(outputs) * &conv.filter.shape[last] + &axes[2 * last];
        source(conv, &axes[0], &axes[1..last], &axes[last + 1..], channel) * filter.substitute(&axes[last..])
    });
    reduce::launch(step, io, "conv", Reduction::Combine(Combine::Sum), &input)
}
