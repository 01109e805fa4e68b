//! Each rewrite gives the steps that it should, and the same results as the graph that it came from.

mod build;

use build::*;
use unstall_ir::*;

const IMAGES: &[&[(&str, i64)]] = &[&[("n", 2), ("h", 5), ("w", 3)], &[("n", 1), ("h", 1), ("w", 1)]];
const TEXTS: &[&[(&str, i64)]] = &[&[("b", 2), ("s", 5)], &[("b", 1), ("s", 1)]];

fn image(g: &mut Graph, channels: i64) -> ValueId {
    let [n, h, w] = ["n", "h", "w"].map(|name| g.dimension(name, 1, 4, 9));
    g.input("image", DType::F32, vec![n, channels.into(), h, w])
}

fn text(g: &mut Graph, width: i64) -> ValueId {
    let [b, s] = ["b", "s"].map(|name| g.dimension(name, 1, 16, 40));
    g.input("text", DType::F32, vec![b, s, width.into()])
}

#[test]
fn an_encoder_layer_is_one_step_for_each_product_and_norm() {
    let g = &mut Graph::default();
    let x = text(g, 16);
    let (b, s) = (g[x].shape[0].clone(), g[x].shape[1].clone());
    let keep = g.input("keep", DType::F32, vec![b.clone(), s.clone()]);
    let mask = g.map(DType::F32, vec![b.clone(), 1.into(), s.clone(), s.clone()], |g, at| {
        let keep = g.at(keep, &[at[0].clone(), at[3].clone()]);
        keep.like(-0.5).binary(Binary::Less, &keep).select(&keep.like(0.0), &keep.like(f64::NEG_INFINITY))
    });
    let mut x = norm(g, NormKind::Standard { epsilon: 1e-5 }, x);
    for _ in 0..2 {
        let [q, k, v] = [[0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]].map(|order| {
            let projected = linear(g, x, 16);
            let heads = g.reshape(projected, vec![b.clone(), s.clone(), 2.into(), 8.into()]);
            g.transpose(heads, &order)
        });
        let [q, k] = [q, k].map(|side| apply(g, side, |x| &x * x.like(0.6)));
        let scores = matmul(g, q, k);
        let scores = binary(g, Binary::Add, scores, mask);
        let shares = norm(g, NormKind::Softmax, scores);
        let shares = apply(g, shares, |x| x.unary(Unary::IsNan).select(&x.like(0.0), &x));
        let mixed = matmul(g, shares, v);
        let mixed = g.transpose(mixed, &[0, 2, 1, 3]);
        let mixed = g.reshape(mixed, g[x].shape.clone());
        let y = linear(g, mixed, 16);
        let y = binary(g, Binary::Add, y, x);
        x = norm(g, NormKind::Standard { epsilon: 1e-5 }, y);
    }
    g.output("y", x);
    let steps = "map norm matmul attention matmul norm matmul attention matmul norm";
    let plan = check(g, TEXTS, steps, steps);
    let mask = &plan.graph[plan.graph.nodes[0].stores[0].value];
    assert_eq!((mask.dtype, mask.elements()), (DType::F32, b * s));
}

#[test]
fn shared_key_heads_are_not_repeated() {
    let g = &mut Graph::default();
    let x = text(g, 16);
    let (b, s) = (g[x].shape[0].clone(), g[x].shape[1].clone());
    let [q, k, v] = [1, 3, 3].map(|repeats: i64| {
        let projected = linear(g, x, 48 / repeats as usize);
        let projected = silu(g, projected);
        g.map(DType::F32, vec![b.clone(), 6.into(), s.clone(), 8.into()], |g, at| {
            g.at(projected, &[at[0].clone(), at[2].clone(), at[1].floor_div(repeats) * 8 + &at[3]])
        })
    });
    let k = g.transpose(k, &[0, 1, 3, 2]);
    let scores = matmul(g, q, k);
    let scores = g.map(DType::F32, g[scores].shape.clone(), |g, at| {
        let score = g.at(scores, at) + Expr::size(&at[1] * &at[3]).cast(DType::F32);
        Expr::flag(at[3].below(&at[2] + 1)).select(&score, &score.like(f64::NEG_INFINITY))
    });
    let shares = norm(g, NormKind::Softmax, scores);
    let y = matmul(g, shares, v);
    g.output("y", y);
    let plan = check(g, TEXTS, "matmul matmul matmul attention", "map matmul matmul matmul attention");
    assert_eq!(plan.graph.nodes.last().unwrap().shape[1..3], [2.into(), s * 3]);
}

#[test]
fn spelled_out_norms_are_recognised() {
    for centred in [true, false] {
        let g = &mut Graph::default();
        let mut x = text(g, 12);
        if centred {
            let centre = mean(g, x);
            x = binary(g, Binary::Sub, x, centre);
        }
        let squares = apply(g, x, |x| x.binary(Binary::Pow, &x.like(2.0)));
        let variance = mean(g, squares);
        let variance = apply(g, variance, |x| &x + x.like(1e-3));
        let deviation = apply(g, variance, |x| x.unary(Unary::Sqrt));
        let y = binary(g, Binary::Div, x, deviation);
        let scale = weights(g, &[12]);
        let y = binary(g, Binary::Mul, y, scale);
        g.output("y", y);
        check(g, TEXTS, "norm", "norm");
    }
}

#[test]
fn a_split_and_a_concatenation_copy_nothing() {
    let g = &mut Graph::default();
    let x = image(g, 3);
    let x = conv(g, x, 16, 3, 1);
    let x = silu(g, x);
    let (low, high) = (channels(g, x, 0, 8), channels(g, x, 8, 8));
    let y = conv(g, high, 8, 3, 1);
    let y = binary(g, Binary::Add, y, high);
    let all = concat(g, &[low, high, y]);
    let z = conv(g, all, 8, 1, 0);
    g.output("z", z);
    check(g, IMAGES, "conv conv matmul", "map conv conv matmul");
}

#[test]
fn nested_concatenations_are_written_by_their_products() {
    let g = &mut Graph::default();
    let x = image(g, 8);
    let [a, b, c] = [8, 16, 24].map(|columns| conv(g, x, columns, 3, 1));
    let inner = concat(g, &[a, b]);
    let inner = apply(g, inner, |x| x.unary(Unary::Sigmoid));
    let y = concat(g, &[c, inner]);
    g.output("y", y);
    check(g, IMAGES, "conv conv conv", "map conv conv conv");
}

#[test]
fn a_group_norm_reads_and_writes_channels_last() {
    let g = &mut Graph::default();
    let x = image(g, 8);
    let x = conv(g, x, 16, 3, 1);
    let shape = g[x].shape.clone();
    let groups = g.reshape(x, vec![shape[0].clone(), 4.into(), &shape[2] * &shape[3] * 4]);
    let normed = norm(g, NormKind::Standard { epsilon: 1e-1 }, groups);
    let normed = g.reshape(normed, shape);
    let scale = weights(g, &[16, 1, 1]);
    let y = binary(g, Binary::Mul, normed, scale);
    let y = silu(g, y);
    let y = conv(g, y, 8, 3, 1);
    g.output("y", y);
    let plan = check(g, IMAGES, "conv norm conv", "map conv norm conv");
    assert_eq!(format!("{:?}", plan.graph.nodes[2].shape[3]), "4", "{}", plan.graph);
}

#[test]
fn zero_padding_moves_into_a_convolution() {
    for (fill, steps) in [(0.0, "conv"), (1.0, "map conv")] {
        let g = &mut Graph::default();
        let x = image(g, 8);
        let mut shape = g[x].shape.clone();
        (shape[2], shape[3]) = (&shape[2] + 2, &shape[3] + 3);
        let padded = g.map(DType::F32, shape, |g, at| {
            let (row, column) = (&at[2] - 2, &at[3] - 1);
            let inside = row.below(0).equals(0) * column.below(0).equals(0) * column.below(&g[x].shape[3]);
            let element = g.at(x, &[at[0].clone(), at[1].clone(), row, column]);
            Expr::flag(inside).select(&element, &element.like(fill))
        });
        let y = conv(g, padded, 8, 3, 0);
        g.output("y", y);
        check(g, IMAGES, steps, "map conv");
    }
}

#[test]
fn nearest_upsampling_moves_into_a_convolution() {
    for (factors, taps, pad, moves) in [([2, 2], 3, 1, true), ([1, 2], 5, 3, true), ([3, 3], 3, 1, false)] {
        let g = &mut Graph::default();
        let x = image(g, 8);
        let mut shape = g[x].shape.clone();
        (shape[2], shape[3]) = (&shape[2] * factors[0], &shape[3] * factors[1]);
        let large = g.map(DType::F32, shape, |g, at| {
            g.at(x, &[at[0].clone(), at[1].clone(), at[2].floor_div(factors[0]), at[3].floor_div(factors[1])])
        });
        let y = conv(g, large, 16, taps, pad);
        g.output("y", y);
        let plan = check(g, IMAGES, "map conv", "map conv");
        assert!(matches!(&plan.graph.nodes[1].op, Op::Conv(conv) if conv.transposed == moves), "{}", plan.graph);
    }
}

#[test]
fn upsampling_moves_only_if_nothing_is_cut_off() {
    for is_guarded in [true, false] {
        let g = &mut Graph::default();
        let x = image(g, 8);
        let (shape, half) = (g[x].shape.clone(), g[x].shape[2].ceil_div(2));
        if is_guarded {
            g.require(shape[2].equals(&half * 2), "{} is not {}", vec![shape[2].clone(), &half * 2]);
        }
        let small = g.map(DType::F32, [&shape[..2], &[half], &shape[3..]].concat(), |g, at| g.at(x, at));
        let small = conv(g, small, 8, 3, 1);
        let large =
            g.map(DType::F32, shape, |g, at| g.at(small, &[&at[..2], &[at[2].floor_div(2)], &at[3..]].concat()));
        let y = conv(g, large, 8, 3, 1);
        g.output("y", y);
        let sizes = [("n", 2), ("h", 5 + i64::from(is_guarded)), ("w", 3)];
        check(g, &[&sizes], "conv map conv", if is_guarded { "map conv conv" } else { "map conv map conv" });
    }
}

#[test]
fn an_excitation_scales_the_weights_of_a_large_image() {
    let g = &mut Graph::default();
    let [n, h, w] = [("n", 2), ("h", 9), ("w", 9)].map(|(name, usual)| g.dimension(name, 1, usual, 9));
    let x = g.input("image", DType::F32, vec![n.clone(), 8.into(), h.clone(), w.clone()]);
    let x = conv(g, x, 16, 3, 1);
    let flat = g.reshape(x, vec![n, 16.into(), h * w]);
    let means = mean(g, flat);
    let y = g.map(DType::F32, g[x].shape.clone(), |g, at| {
        g.at(x, at) * g.at(means, &[at[0].clone(), at[1].clone(), 0.into()]).unary(Unary::Sigmoid)
    });
    let y = conv(g, y, 8, 1, 0);
    g.output("y", y);
    let plan = check(g, IMAGES, "conv reduce map matmul", "map conv reduce map matmul");
    assert_eq!(plan.graph[plan.graph.nodes[3].stores[0].value].elements().max_value(), 9 * 8 * 16);
}

#[test]
fn a_large_filter_of_few_outputs_sums_its_taps_last() {
    for pad in [2, 4] {
        let g = &mut Graph::default();
        let x = image(g, 32);
        let y = conv(g, x, 2, 5, pad);
        g.output("y", y);
        check(g, IMAGES, "conv", "map matmul reduce");
    }
}

#[test]
fn odd_depths_get_a_pitch_and_the_tail_stays_wide() {
    let g = &mut Graph::default();
    let x = text(g, 5);
    let hidden = linear(g, x, 11);
    let y = linear(g, hidden, 3);
    let y = norm(g, NormKind::Rms { epsilon: 1e-2 }, y);
    g.output("y", y);
    g.output("hidden", hidden);
    g.output("x", x);
    let plan = check(g, TEXTS, "matmul matmul norm map", "map matmul matmul norm map");
    assert_eq!(plan.graph[plan.graph.nodes[2].stores[0].value].dtype, DType::F32);
}

#[test]
fn a_long_chain_is_cut_into_steps_of_bounded_size() {
    let g = &mut Graph::default();
    let mut x = text(g, 2);
    for _ in 0..200 {
        x = apply(g, x, |x| x.unary(Unary::Sin));
    }
    g.output("y", x);
    check(g, TEXTS, "map map", "map map");
}

#[test]
fn independent_maps_of_one_shape_share_a_step() {
    let g = &mut Graph::default();
    let x = text(g, 4);
    let y = g.input("y", DType::F32, g[x].shape.clone());
    let (sine, cosine) = (apply(g, x, |x| x.unary(Unary::Sin)), apply(g, y, |y| y.unary(Unary::Cos)));
    g.output("sine", sine);
    g.output("cosine", cosine);
    check(g, TEXTS, "map", "map");
}

#[test]
fn rotary_embeddings_follow_their_products_in_pairs() {
    // Halves of 4 are too short for the kernels.
    for (half, steps) in [(8, "map matmul map matmul map"), (4, "map matmul matmul map")] {
        let g = &mut Graph::default();
        let x = text(g, 16);
        let (b, s) = (g[x].shape[0].clone(), g[x].shape[1].clone());
        let angles = g.input("angles", DType::F32, vec![s.clone(), (2 * half).into()]);
        for y in [(); 2].map(|()| linear(g, x, 6 * half as usize)) {
            let turned = g.map(DType::F32, vec![b.clone(), 3.into(), s.clone(), (2 * half).into()], |g, at| {
                let own = |shift: i64| g.at(y, &[at[0].clone(), at[2].clone(), &at[1] * (2 * half) + &at[3] + shift]);
                let other = Expr::flag(at[3].below(half)).select(&own(half).unary(Unary::Neg), &own(-half));
                own(0) + other * g.at(angles, &at[2..])
            });
            g.output(&format!("y{}", g.outputs.len()), turned);
        }
        check(g, TEXTS, "matmul matmul map", steps);
    }
}

#[test]
fn the_angles_of_positions_are_one_map() {
    let g = &mut Graph::default();
    let positions = text(g, 1);
    let positions = g.transpose(positions, &[0, 2, 1]);
    let batch = g[positions].shape[0].clone();
    let frequencies = g.constant(Tensor::from_f32(vec![3], &[1.0, 0.1, 0.01]));
    let frequencies = g.map(DType::F32, vec![batch, 3.into(), 1.into()], |g, at| g.at(frequencies, &at[1..2]));
    let angles = matmul(g, frequencies, positions);
    let cosines = apply(g, angles, |x| x.unary(Unary::Cos));
    g.output("cosines", cosines);
    check(g, TEXTS, "map", "map");
}
