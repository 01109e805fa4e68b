//! Resize and Upsample. A nearest neighbour depends on the rounding of its position. That is exact where sizes are
//! given; a given scale has been rounded already, and its positions are computed in `F32` as onnxruntime's are.

use unstall_ir::{Binary, Combine, DType, Dim, Expr, Op, Operand, Reduction, Unary, ValueId};

use super::{Operator, Outputs, op};
use crate::Result;
use crate::builder::{Context, Node, distinct_axes};
use crate::error::{bail, ensure};

const ATTRIBUTES: &str = "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside \
                          extrapolation_value keep_aspect_ratio_policy mode nearest_mode";

pub const OPERATORS: &[Operator] = &[
    op("Resize", 2..=4, ATTRIBUTES, |cx, node| resize(cx, node, node.opset < 11)),
    op("Upsample", 1..=2, "mode scales", |cx, node| resize(cx, node, true)),
];

/// The most loads of one output element in a single map. Above it, each axis is a reduction of its own.
const UNROLLED: i64 = 16;
/// A float position this near to half way is a tie, as it is to onnxruntime.
const TIE: f64 = 1e-6;

#[derive(Clone, Copy, PartialEq)]
enum Filter {
    Nearest(Rounding),
    Linear,
    /// With the coefficient `a`.
    Cubic(f32),
}

#[derive(Clone, Copy, PartialEq)]
enum Rounding {
    HalfDown,
    HalfUp,
    Floor,
    Ceil,
    /// Before opset 11: down when enlarging, and up when shrinking.
    ByScale,
}

#[derive(Clone, Copy, PartialEq)]
enum Coordinates {
    HalfPixel,
    HalfPixelSymmetric,
    PytorchHalfPixel,
    AlignCorners,
    Asymmetric,
    TfHalfPixel,
    Crop,
}

struct Method {
    filter: Filter,
    coordinates: Coordinates,
    antialias: bool,
    exclude_outside: bool,
}

/// An axis that is resampled.
struct Axis {
    axis: usize,
    from: Dim,
    to: Dim,
    scale: Expr,
    /// The scale as a ratio of sizes, if it is one.
    ratio: Option<[Dim; 2]>,
    /// The scale, if it is a whole number and the output is that many times the input.
    factor: Option<i64>,
    /// The region of `Coordinates::Crop`, as fractions of the input.
    region: (Expr, Expr),
}

fn float(dim: impl Into<Dim>) -> Expr {
    Expr::size(dim).cast(DType::F32)
}

fn number(value: f64) -> Expr {
    Expr::number(DType::F32, value)
}

impl Method {
    fn read(node: &Node, is_old: bool) -> Result<Self> {
        use Coordinates::*;
        use Rounding::*;
        let roundings =
            [("round_prefer_floor", HalfDown), ("round_prefer_ceil", HalfUp), ("floor", Floor), ("ceil", Ceil)];
        let nearest = Filter::Nearest(if is_old { ByScale } else { node.choice("nearest_mode", &roundings)? });
        let cubic = Filter::Cubic(node.float_or("cubic_coeff_a", -0.75)?);
        let filters =
            [("nearest", nearest), ("linear", Filter::Linear), ("bilinear", Filter::Linear), ("cubic", cubic)];
        let coordinates = [
            ("half_pixel", HalfPixel),
            ("half_pixel_symmetric", HalfPixelSymmetric),
            ("pytorch_half_pixel", PytorchHalfPixel),
            ("align_corners", AlignCorners),
            ("asymmetric", Asymmetric),
            ("tf_half_pixel_for_nn", TfHalfPixel),
            ("tf_crop_and_resize", Crop),
        ];
        let filter = node.choice("mode", &filters)?;
        Ok(Self {
            filter,
            coordinates: if is_old { Asymmetric } else { node.choice("coordinate_transformation_mode", &coordinates)? },
            antialias: filter != nearest && node.flag("antialias", false)?,
            exclude_outside: filter != nearest && node.flag("exclude_outside", false)?,
        })
    }

    /// How far the filter reaches to each side.
    fn support(&self) -> i64 {
        match self.filter {
            Filter::Nearest(_) => 0,
            Filter::Linear => 1,
            Filter::Cubic(_) => 2,
        }
    }

    /// The position in the input of the output's element `at`.
    fn source(&self, axis: &Axis, at: &Dim) -> Expr {
        let (x, half, scale) = (float(at), number(0.5), &axis.scale);
        let (last, steps) = (float(&axis.from - 1), float((&axis.to - 1).maximum(1)));
        let (centred, several) = ((&x + &half) / scale - &half, Expr::flag(Dim::from(1).below(&axis.to)));
        match self.coordinates {
            Coordinates::HalfPixel => centred,
            Coordinates::HalfPixelSymmetric => {
                let kept = float(&axis.to) / (scale * float(&axis.from));
                float(&axis.from) * half * (number(1.0) - kept) + centred
            }
            Coordinates::PytorchHalfPixel => several.select(&centred, &number(0.0)),
            Coordinates::AlignCorners => x * last / steps,
            Coordinates::Asymmetric => x / scale,
            Coordinates::TfHalfPixel => (x + half) / scale,
            Coordinates::Crop => {
                let (start, end) = &axis.region;
                several.select(&(start * &last + x * (end - start) * &last / steps), &(half * (start + end) * &last))
            }
        }
    }

    /// `source` as a fraction, where it is a ratio of sizes.
    fn exact_source(&self, axis: &Axis, at: &Dim) -> Option<[Dim; 2]> {
        if self.coordinates == Coordinates::AlignCorners {
            return Some([at * (&axis.from - 1), &axis.to - 1]);
        }
        let [more, less] = axis.ratio.as_ref()?;
        let middle = (at * 2 + 1) * less;
        let top = match self.coordinates {
            Coordinates::HalfPixel => middle - more,
            Coordinates::HalfPixelSymmetric => middle - more + &axis.from * more - &axis.to * less,
            Coordinates::PytorchHalfPixel => (middle - more) * Dim::from(1).below(&axis.to),
            Coordinates::Asymmetric => return Some([at * less, more.clone()]),
            Coordinates::TfHalfPixel => middle,
            Coordinates::AlignCorners | Coordinates::Crop => return None,
        };
        Some([top, more * 2])
    }

    fn nearest(&self, axis: &Axis, at: &Dim, rounding: Rounding) -> Expr {
        // Enlarging by a whole factor mostly just repeats each element.
        let repeats = match rounding {
            Rounding::Floor | Rounding::ByScale => self.coordinates == Coordinates::Asymmetric,
            Rounding::HalfDown | Rounding::HalfUp => self.coordinates == Coordinates::HalfPixel,
            Rounding::Ceil => false,
        };
        if let Some(factor) = axis.factor.filter(|_| repeats) {
            return Expr::size(at.floor_div(factor));
        }
        if let Some([top, bottom]) = self.exact_source(axis, at) {
            let bottom = bottom.maximum(1);
            let position = match rounding {
                Rounding::HalfDown => (top * 2 + &bottom - 1).floor_div(bottom * 2),
                Rounding::HalfUp => (top * 2 + &bottom).floor_div(bottom * 2),
                Rounding::Floor | Rounding::ByScale => top.floor_div(bottom),
                Rounding::Ceil => top.ceil_div(bottom),
            };
            return Expr::size(position.minimum(&axis.from - 1).maximum(0));
        }
        let x = self.source(axis, at);
        let (floor, ceil) = (x.unary(Unary::Floor), x.unary(Unary::Ceil));
        axis.clamped(&match rounding {
            Rounding::HalfDown => (x - &floor).binary(Binary::LessOrEqual, &number(0.5 + TIE)).select(&floor, &ceil),
            Rounding::HalfUp => (x - &floor).binary(Binary::Less, &number(0.5 - TIE)).select(&floor, &ceil),
            Rounding::Floor => floor,
            Rounding::Ceil => ceil,
            Rounding::ByScale => axis.scale.binary(Binary::Less, &number(1.0)).select(&ceil, &floor),
        })
    }

    /// The index and the weight of tap `tap` of `2 * reach`, for the output's element `at`.
    fn tap(&self, axis: &Axis, at: &Dim, tap: &Dim, reach: &Dim) -> (Expr, Expr) {
        let (x, zero, one) = (self.source(axis, at), number(0.0), number(1.0));
        let (floor, shift) = (x.unary(Unary::Floor), tap + 1 - reach);
        let position = if shift.is(0) { floor.clone() } else { &floor + float(&shift) };
        let mut distance = (x - floor - float(&shift)).unary(Unary::Abs);
        if self.antialias {
            distance = distance * axis.scale.binary(Binary::Min, &one);
        }
        let d = &distance;
        let mut weight = match self.filter {
            Filter::Cubic(a) => {
                let a = f64::from(a);
                let near = (number(a + 2.0) * d - number(a + 3.0)) * d * d + &one;
                let far = ((number(a) * d - number(5.0 * a)) * d + number(8.0 * a)) * d - number(4.0 * a);
                d.binary(Binary::LessOrEqual, &one)
                    .select(&near, &d.binary(Binary::Less, &number(2.0)).select(&far, &zero))
            }
            _ => (one - d).binary(Binary::Max, &zero),
        };
        if self.exclude_outside {
            weight = axis.contains(&position).select(&weight, &zero);
        }
        (axis.clamped(&position), weight)
    }

    /// One element, from every combination of taps along `axes`.
    fn unrolled(&self, load: &dyn Fn(Vec<Expr>) -> Expr, axes: &[Axis], at: &[Dim], index: Vec<Expr>) -> Expr {
        let Some((axis, inner)) = axes.split_first() else { return load(index) };
        let with = |own: Expr| {
            let mut index = index.clone();
            index[axis.axis] = own;
            self.unrolled(load, inner, at, index)
        };
        if let Filter::Nearest(rounding) = self.filter {
            return with(self.nearest(axis, &at[axis.axis], rounding));
        }
        let terms = (0..2 * self.support()).map(|tap| {
            let (own, weight) = self.tap(axis, &at[axis.axis], &tap.into(), &self.support().into());
            let element = with(own);
            weight.cast(element.dtype()) * element
        });
        terms.reduce(|sum, term| sum + term).expect("there are at least two taps")
    }

    /// Resamples one axis of a float by a reduction over the taps.
    fn reduced(&self, cx: &mut Context, x: ValueId, axis: &Axis) -> Result<ValueId> {
        let mut reach = Dim::from(self.support());
        if self.antialias {
            // With any output at all, the scale is at least one over the input's size.
            let wider =
                (float(&reach) / axis.scale.binary(Binary::Min, &number(1.0))).unary(Unary::Ceil).cast(DType::I64);
            let most = Expr::size((&axis.from + 1) * &reach);
            reach = cx.size(&wider.binary(Binary::Max, &Expr::size(0)).binary(Binary::Min, &most))?;
        }
        let (dtype, mut shape, sum) = (cx.dtype(x).computed(), cx.shape(x), Reduction::Combine(Combine::Sum));
        shape[axis.axis] = axis.to.clone();
        let weights = Operand::new(vec![axis.to.clone(), &reach * 2], |at| self.tap(axis, &at[0], &at[1], &reach).1);
        let totals = cx.compute(DType::F32, vec![axis.to.clone()], Op::Reduce { kind: sum, input: weights });
        let input = Operand::new([&shape[..], &[&reach * 2]].concat(), |at| {
            let mut index: Vec<Expr> = at[..shape.len()].iter().map(Expr::size).collect();
            let (own, weight) = self.tap(axis, &at[axis.axis], &at[shape.len()], &reach);
            index[axis.axis] = own;
            cx.gather(x, index) * (weight / cx.at(totals, &at[axis.axis..=axis.axis])).cast(dtype)
        });
        Ok(cx.compute(dtype, shape, Op::Reduce { kind: sum, input }))
    }
}

impl Axis {
    /// A whole float as an index, which is in range even for NaN.
    fn clamped(&self, position: &Expr) -> Expr {
        position.cast(DType::I64).binary(Binary::Min, &Expr::size(&self.from - 1)).binary(Binary::Max, &Expr::size(0))
    }

    fn contains(&self, position: &Expr) -> Expr {
        let low = number(0.0).binary(Binary::LessOrEqual, position);
        low.binary(Binary::And, &position.binary(Binary::LessOrEqual, &float(&self.from - 1)))
    }
}

/// An `Axis`'s `to`, `scale` and `ratio`.
type Target = (Dim, Expr, Option<[Dim; 2]>);

/// The target of each of the axes, whose old sizes are `from`.
fn targets(cx: &mut Context, node: &Node, is_old: bool, from: &[Dim]) -> Result<Vec<Target>> {
    let mut ratio = None;
    let present = |input: usize| node.optional(input).filter(|&value| !cx[value].elements().is(0));
    let (scales, sizes) = (present(if is_old { 1 } else { 2 }), present(3));
    let (rounding, scales): (Expr, Vec<Expr>) = match (scales, sizes, node.floats("scales")?) {
        (Some(scales), None, None) => (number(0.0), cx.numbers(scales)?.iter().map(|x| x.cast(DType::F32)).collect()),
        (None, None, Some(scales)) => (number(0.0), scales.iter().map(|&scale| number(scale.into())).collect()),
        (None, Some(sizes), None) => {
            let sizes = cx.sizes(sizes)?;
            ensure!(sizes.len() == from.len(), "it has {} sizes for {} axes", sizes.len(), from.len());
            let scale = |(to, from): (&Dim, &Dim)| match to.floor_div(from).as_const() {
                Some(factor) if factor > 0 && from * factor == *to => float(factor),
                _ => float(to) / float(from),
            };
            let scales: Vec<Expr> = sizes.iter().zip(from).map(scale).collect();
            let policies = [("stretch", None), ("not_larger", Some(Binary::Min)), ("not_smaller", Some(Binary::Max))];
            let ratios = sizes.iter().zip(from).map(|(to, from)| [to.clone(), from.clone()]);
            let Some(pick) = node.choice("keep_aspect_ratio_policy", &policies)? else {
                return Ok(ratios.zip(scales).map(|(ratio, scale)| (ratio[0].clone(), scale, Some(ratio))).collect());
            };
            ratio = ratios.reduce(|a, b| {
                let keeps = (&a[0] * &b[1]).below(&b[0] * &a[1]).equals(i64::from(pick == Binary::Min));
                [0, 1].map(|part| Dim::select(&keeps, &a[part], &b[part]))
            });
            let common = scales.into_iter().reduce(|a, b| a.binary(pick, &b));
            (number(0.5), common.map_or(vec![], |scale| vec![scale; from.len()]))
        }
        _ => bail!(Invalid, "it needs either scales or sizes"),
    };
    ensure!(scales.len() == from.len(), "it has {} scales for {} axes", scales.len(), from.len());
    let target = |(scale, from): (Expr, &Dim)| {
        ensure!(scale.as_const().is_none_or(|scale| scale.float() > 0.0), "the scale {scale} is not above zero");
        let exact = if rounding.is(0.0) { float(from) * &scale } else { float(from) * &scale + &rounding };
        Ok((if scale.is(1.0) { from.clone() } else { cx.size(&exact.cast(DType::I64))? }, scale, ratio.clone()))
    };
    scales.into_iter().zip(from).map(target).collect()
}

/// The axes that change.
fn resampled_axes(cx: &mut Context, node: &Node, is_old: bool, method: &Method) -> Result<Vec<Axis>> {
    let old = cx.shape(node.input(0)?);
    let listed = node.ints("axes")?.map_or(Ok((0..old.len()).collect()), |axes| distinct_axes(axes, old.len()))?;
    let from: Vec<Dim> = listed.iter().map(|&axis| old[axis].clone()).collect();
    let mut region = [vec![number(0.0); from.len()], vec![number(1.0); from.len()]].concat();
    if method.coordinates == Coordinates::Crop {
        region = cx.elements(node.input(1)?)?.iter().map(|x| x.cast(DType::F32)).collect();
        ensure!(region.len() == 2 * from.len(), "its roi has {} entries for {} axes", region.len(), from.len());
    }
    let mut axes = Vec::new();
    for (place, (to, scale, ratio)) in targets(cx, node, is_old, &from)?.into_iter().enumerate() {
        let region = (region[place].clone(), region[from.len() + place].clone());
        let from = from[place].clone();
        if !(scale.is(1.0) && to == from && region.0.is(0.0) && region.1.is(1.0)) {
            let holds = to.equals(0).maximum(Dim::from(0).below(&from));
            cx.require(holds, "an empty axis cannot be resized to {}", vec![to.clone()])?;
            let whole = scale.as_const().map(|scale| scale.float()).filter(|scale| scale.fract() == 0.0);
            let factor = whole.map(|whole| whole as i64).filter(|&factor| cx.tidy(&(&from * factor)) == cx.tidy(&to));
            axes.push(Axis { axis: listed[place], from, to, scale, ratio, factor, region });
        }
    }
    Ok(axes)
}

fn resize(cx: &mut Context, node: &Node, is_old: bool) -> Outputs {
    let (x, method) = (node.input(0)?, Method::read(node, is_old)?);
    let axes = resampled_axes(cx, node, is_old, &method)?;
    if axes.is_empty() {
        return Ok(vec![x]);
    }
    let (dtype, mut shape) = (cx.dtype(x), cx.shape(x));
    axes.iter().for_each(|axis| shape[axis.axis] = axis.to.clone());
    cx.check_shape(&shape)?;
    let rounds = method.support() > 0 && !dtype.is_float();
    let mut source = if rounds { cx.cast(x, if dtype.size() < 4 { DType::F32 } else { DType::F64 }) } else { x };
    let loads = (2 * method.support()).saturating_pow(axes.len() as u32);
    let is_unrolled = loads <= UNROLLED && !method.antialias && !method.exclude_outside;
    if !is_unrolled {
        source = axes.iter().try_fold(source, |x, axis| method.reduced(cx, x, axis))?;
    }
    let outside = Expr::number(dtype, node.float_or("extrapolation_value", 0.0)?.into());
    Ok(vec![cx.map(dtype, shape, |cx, at| {
        let (load, left) = (|index| cx.gather(source, index), if is_unrolled { &axes[..] } else { &[] });
        let mut element = method.unrolled(&load, left, at, at.iter().map(Expr::size).collect());
        if let Some((low, high)) = dtype.limits().filter(|_| rounds) {
            let (low, high) = (element.like(low as f64), element.like(high as f64));
            element = element.unary(Unary::Round).binary(Binary::Max, &low).binary(Binary::Min, &high).cast(dtype);
        }
        let cropped = axes.iter().filter(|_| method.coordinates == Coordinates::Crop);
        cropped.fold(element, |element, axis| {
            axis.contains(&method.source(axis, &at[axis.axis])).select(&element, &outside)
        })
    })])
}
