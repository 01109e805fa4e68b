use super::*;
use crate::Graph;

#[test]
fn strided_layers_stay_flat() {
    let h = Graph::default().dimension("h", 8, 64, 160);
    let halve = |n: &Dim| (n - 1).floor_div(2) + 1;
    assert_eq!(halve(&halve(&halve(&h))), (&h + 7).floor_div(8));
}

#[test]
fn bounds_are_not_the_value_at_the_largest_input() {
    let n = Graph::default().dimension("n", 1, 8, 16);
    let padding = (-&n).modulo(4);
    assert_eq!((padding.min_value(), padding.max_value()), (0, 3));
    assert_eq!(n.minimum(i64::MAX), n);
    assert_eq!(n.maximum(i64::MIN), n);
}

#[test]
fn reshapes_cancel() {
    let mut graph = Graph::default();
    let (b, s, p) = (graph.dimension("b", 1, 2, 8), graph.dimension("s", 1, 4, 9), graph.dimension("p", 0, 4, 9));
    for length in [s.clone(), &s + &p, (&s + 1).floor_div(2), p.floor_div(2) + 1] {
        let heads = [b.clone(), length.clone(), 12.into(), 32.into()];
        let axes = Dim::axes(&heads);
        let merged = Dim::unflatten(&Dim::dense_offset(&heads), &[b.clone(), length.clone(), 384.into()]);
        assert_eq!(merged, [axes[0].clone(), axes[1].clone(), &axes[2] * 32 + &axes[3]], "{length}");

        let rows = Dim::dense_offset(&[&b * &length, 384.into()]);
        assert_eq!(Dim::flatten(&Dim::unflatten(&rows, &heads), &heads), rows, "{length}");
        assert_eq!((&b * &length * 384).floor_div(&length * 32), &b * 12);
    }
}

/// Builds a random expression both ways: simplified, and as plain values at each sample.
fn random(rng: &mut fastrand::Rng, depth: u32, leaves: &[(Dim, Vec<i64>)]) -> (Dim, Vec<i64>) {
    let samples = leaves[0].1.len();
    if depth == 0 || rng.u8(0..8) == 0 {
        let constant = rng.i64(-3..13);
        return if rng.u8(0..3) == 0 {
            (constant.into(), vec![constant; samples])
        } else {
            rng.choice(leaves).unwrap().clone()
        };
    }
    let ((a, x), (b, y), (c, z)) =
        (random(rng, depth - 1, leaves), random(rng, depth - 1, leaves), random(rng, depth - 1, leaves));
    let each = |f: &dyn Fn(i64, i64, i64) -> i64| (0..samples).map(|i| f(x[i], y[i], z[i])).collect::<Vec<_>>();
    let divides = !y.contains(&0);
    match rng.u8(0..12) {
        0 => (a - b, each(&|x, y, _| x - y)),
        1 | 2 => (a * b, each(&|x, y, _| x * y)),
        3 | 4 if divides => (a.floor_div(b), each(&|x, y, _| (x as f64 / y as f64).floor() as i64)),
        5 if divides => (a.modulo(b), each(&|x, y, _| (x % y + y) % y)),
        6 => (a.minimum(b), each(&|x, y, _| x.min(y))),
        7 => (a.maximum(b), each(&|x, y, _| x.max(y))),
        8 => (Dim::select(&a.below(&b), &c, &a), each(&|x, y, z| if x < y { z } else { x })),
        9 => (Dim::select(&a.equals(&b), &c, &b), each(&|x, y, z| if x == y { z } else { y })),
        _ => ((a + b).recombined(), each(&|x, y, _| x + y)),
    }
}

#[test]
fn simplifying_keeps_values_and_bounds() {
    let mut graph = Graph::default();
    let (m, n) = (graph.dimension("m", 1, 2, 6), graph.dimension("n", 0, 2, 9));
    let (i, j) = (Dim::axis(0, &m), Dim::axis(1, &(&m * (&n + 1))));
    for seed in 0..1500 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let points: Vec<[i64; 4]> = (0..24)
            .map(|_| {
                let (m, n) = (rng.i64(1..=6), rng.i64(0..=9));
                [m, n, rng.i64(0..m), rng.i64(0..m * (n + 1))]
            })
            .collect();
        let leaves: Vec<_> = [&m, &n, &i, &j]
            .iter()
            .enumerate()
            .map(|(k, &dim)| (dim.clone(), points.iter().map(|p| p[k]).collect()))
            .collect();
        let (dim, values) = random(rng, 3, &leaves);
        for (point, value) in points.iter().zip(values) {
            assert_eq!(dim.eval(&point[..2], &point[2..]), value, "seed {seed}: {dim} at {point:?}");
            assert!((dim.min_value()..=dim.max_value()).contains(&value), "seed {seed}: bounds of {dim}");
        }
    }
}

#[test]
fn rows_merge_over_an_extent_of_at_most_one() {
    let mut graph = Graph::default();
    let shape = [graph.dimension("b", 1, 2, 8), graph.dimension("s", 0, 1, 1)];
    let row = Dim::axis(0, &Dim::product(&shape));
    assert!(Dim::flatten(&Dim::unflatten(&row, &shape), &shape).affine(1).is_some());
}

#[test]
fn a_dense_offset_is_the_flattened_axes() {
    let mut graph = Graph::default();
    let [b, n] = ["b", "n"].map(|name| graph.dimension(name, 0, 4, 64));
    for shape in [vec![], vec![1.into(), &b + 1, 1.into(), n.floor_div(3) - &b, 7.into()], vec![n, 0.into(), b]] {
        assert_eq!(Dim::dense_offset(&shape), Dim::flatten(&Dim::axes(&shape), &shape));
    }
}
