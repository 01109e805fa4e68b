//! Latency as an SVG: call by call, and against the size of the inputs.

use std::fmt::Write;

pub struct Point {
    pub elements: usize,
    pub microseconds: f64,
    /// Whether this was the first call at its shape.
    pub first: bool,
}

const WIDTH: f64 = 400.0;
const HEIGHT: f64 = 260.0;
const FIRST: &str = "#d55e00";
const LATER: &str = "#0072b2";

/// Maps `0..=most` onto `0..=1`, with round ticks.
struct Scale {
    step: f64,
    ticks: u32,
}

impl Scale {
    fn new(values: impl Iterator<Item = f64>) -> Self {
        let most = values.fold(1.0, f64::max);
        let unit = 10f64.powf((most / 5.0).log10().floor()).max(1.0);
        let step = [1.0, 2.0, 5.0].into_iter().map(|n| n * unit).find(|step| most / step <= 5.0).unwrap_or(10.0 * unit);
        Self { step, ticks: (most / step).ceil() as u32 }
    }

    fn place(&self, value: f64) -> f64 {
        value / (self.step * f64::from(self.ticks))
    }

    fn ticks(&self) -> impl Iterator<Item = (f64, f64)> + '_ {
        (0..=self.ticks).map(|i| f64::from(i) * self.step).map(|value| (value, self.place(value)))
    }
}

fn panel(svg: &mut String, left: f64, title: &str, points: &[Point], x: impl Fn(usize) -> f64) -> std::fmt::Result {
    let (across, up) = (Scale::new((0..points.len()).map(&x)), Scale::new(points.iter().map(|p| p.microseconds)));
    writeln!(svg, r#"<g transform="translate({left} 40)">"#)?;
    for (value, at) in up.ticks() {
        let y = HEIGHT * (1.0 - at);
        writeln!(svg, r##"<path d="M0 {y:.1}h{WIDTH}" stroke="#ddd"/>"##)?;
        writeln!(svg, r#"<text x="-6" y="{:.1}" text-anchor="end">{value}</text>"#, y + 4.0)?;
    }
    for (value, at) in across.ticks() {
        writeln!(svg, r#"<text x="{:.1}" y="{}" text-anchor="middle">{value}</text>"#, WIDTH * at, HEIGHT + 18.0)?;
    }
    writeln!(svg, r#"<text x="{}" y="{}" text-anchor="middle">{title}</text>"#, WIDTH / 2.0, HEIGHT + 38.0)?;
    // First calls come first, and are drawn on top.
    for (index, point) in points.iter().enumerate().rev() {
        let (cx, cy) = (WIDTH * across.place(x(index)), HEIGHT * (1.0 - up.place(point.microseconds)));
        let colour = if point.first { FIRST } else { LATER };
        writeln!(svg, r#"<circle cx="{cx:.1}" cy="{cy:.1}" r="2" fill="{colour}"/>"#)?;
    }
    writeln!(svg, "</g>")
}

pub fn svg(title: &str, points: &[Point]) -> Result<String, std::fmt::Error> {
    let title = title.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    let mut svg = format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 1000 350" font-family="sans-serif" font-size="12">
<rect width="1000" height="350" fill="white"/>
<text x="70" y="22">Microseconds: <tspan fill="{FIRST}">the first call at a shape</tspan>, <tspan fill="{LATER}">later calls</tspan></text>
<text x="960" y="22" text-anchor="end">{title}</text>
"#
    );
    panel(&mut svg, 70.0, "call", points, |index| index as f64)?;
    panel(&mut svg, 560.0, "input elements", points, |index| points[index].elements as f64)?;
    Ok(svg + "</svg>\n")
}
