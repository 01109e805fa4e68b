//! Times the stand-alone functions from call to completion, and prints one JSON record for each.
//!
//! `workloads/ops.py` runs this, and PyTorch on inputs of the same distributions.

use std::time::Instant;

use unstall::ops::{Ops, Padded, Padding};
use unstall::{Buffer, Element, Memory, Options, Result};

const LENGTHS: [usize; 3] = [1_000, 1_000_000, 16_000_000];
const BOXES: [usize; 3] = [1_000, 10_000, 50_000];
/// The elements in each row that `index` takes.
const WIDTH: usize = 4;

fn draw<T: Element>(ops: &Ops, len: usize, element: impl FnMut() -> T) -> Result<Buffer> {
    Buffer::from_slice(ops.device(), Memory::Device, &std::iter::repeat_with(element).take(len).collect::<Vec<_>>())
}

/// `function` takes the size of its result, which is the true count once that is known.
fn time(name: &str, len: usize, mut function: impl FnMut(Padding) -> Result<Padded>) -> Result<()> {
    let count = function(Padding::to(1))?.wait()?;
    let mut times = Vec::new();
    for _ in 0..51 {
        let start = Instant::now();
        function(Padding::to(count))?.wait()?;
        times.push(start.elapsed().as_secs_f64() * 1e6);
    }
    times.sort_by(f64::total_cmp);
    println!(r#"{{"function": "{name}", "n": {len}, "count": {count}, "p50_us": {:.1}}}"#, times[times.len() / 2]);
    Ok(())
}

fn main() -> Result<()> {
    let (mut ops, mut rng) = (Ops::new(&Options::new())?, fastrand::Rng::with_seed(0));
    eprintln!("on {}", ops.device());
    for len in LENGTHS {
        let (mask, data) = (draw(&ops, len, || rng.bool())?, draw(&ops, len, || rng.f32())?);
        let (repeats, rows) = (draw(&ops, len, || rng.i32(0..len as i32 / 2))?, len / WIDTH);
        time("nonzero", len, |padding| ops.nonzero(&mask, &[len], padding))?;
        time("masked_select", len, |padding| ops.masked_select(&data, &[len], &mask, &[len], padding))?;
        time("index", len, |padding| ops.index(&data, &[rows, WIDTH], &mask, &[rows], padding))?;
        time("unique", len, |padding| ops.unique(&repeats, len, padding))?;
        let wide = draw(&ops, len, || rng.i64(..))?;
        time("unique_f32", len, |padding| ops.unique(&data, len, padding))?;
        time("unique_i64", len, |padding| ops.unique(&wide, len, padding))?;
    }
    for len in BOXES {
        let corners = |_| {
            let (x, y) = (1000.0 * rng.f32(), 1000.0 * rng.f32());
            [x, y, x + 20.0 + 80.0 * rng.f32(), y + 20.0 + 80.0 * rng.f32()]
        };
        let boxes = Buffer::from_slice(ops.device(), Memory::Device, &(0..len).flat_map(corners).collect::<Vec<_>>())?;
        let scores = draw(&ops, len, || rng.f32())?;
        time("nms", len, |padding| ops.nms(&boxes, &scores, len, 0.5, padding))?;
    }
    Ok(())
}
