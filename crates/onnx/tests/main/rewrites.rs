//! Models that are near a pattern which the rewrites look for, or that a lower precision must leave alone.

use unstall_ir::reference::testing::{compare_all, random_inputs};
use unstall_ir::{DType, Graph, reference};
use unstall_rewrite::{Options, plan};

use crate::check::*;
use crate::quantised::{steps, with_eight_bits};

/// The steps under fp16, with a `!` after each exact product, and a check that the results keep fp16's accuracy.
#[track_caller]
fn steps_in_fp16(graph: &Graph, sizes: &[(&str, i64)]) -> String {
    let plan = plan(graph.clone(), &Options { narrow: Some(DType::F16), ..Options::default() }).unwrap();
    let inputs = random_inputs(graph, sizes, 0);
    let [actual, expected] = [&plan.graph, graph].map(|graph| reference::run(graph, &inputs).unwrap());
    compare_all(&actual, &expected, 4e-3).unwrap_or_else(|why| panic!("{why}\n{}", plan.graph));
    let products = plan.graph.nodes.iter().filter(|node| node.op.matrices() > 0);
    products.map(|node| node.op.name().to_owned() + if node.exact { "!" } else { "" }).collect::<Vec<_>>().join(" ")
}

#[test]
fn attention_is_not_found_through_joined_or_padded_scores() {
    let cases = [
        ("b = MatMul q m; c = Concat a b axis=2; u = Concat v w axis=1", "matmul matmul matmul"),
        ("c = Pad a [0,0,0,0,0,2]; u = Pad v [0,0,0,0,2,0]", "matmul matmul"),
        ("c = Pad a [0,0,0,0,3,0]; u = Identity v", "matmul matmul"),
        ("c = Pad a [0,0,0,1,0,0]; u = Pad v [0,0,0,1,0,0]", "matmul matmul"),
        ("c = Slice a [0] [3] [1]; u = Identity v", "attention"),
    ];
    for (middle, steps) in cases {
        let inputs = "in q f32[2,s,4]; in k f32[2,4,s]; in m f32[2,4,t]; in v f32[2,s,4]; in w f32[2,t,4]";
        let model = format!("{inputs}; a = MatMul q k; {middle}; p = Softmax c; y = MatMul p u; out y");
        assert_eq!(steps_in_fp16(&lower(&model, "s=1:9 t=1:9"), &[("s", 5), ("t", 3)]), steps, "{middle}");
    }
}

#[test]
fn only_a_fully_masked_row_gives_zeros() {
    let inputs = "opset 23; in q f32[1,1,3,1]; in k f32[1,1,2,1]; in v f32[1,1,2,2]; in m bool[3,2]";
    let call = |v| format!("f32[1,1,3,1] 0 NaN 1 | f32[1,1,2,1] 1 2 | f32[1,1,2,2] {v} | bool[3,2] 1 1 1 1 0 0");
    let graph = lower(&format!("{inputs}; y = Attention q k v m; out y"), "");
    assert_eq!(steps_in_fp16(&graph, &[]), "attention");
    gives(&graph, &call("1 2 3 4"), "f32[1,1,3,2] 2 3 NaN NaN 0 0");

    let own = "t = Transpose k perm=[0,1,3,2]; s = MatMul q t; w = Softmax s; n = IsNaN w; p = Where n 0.0 w";
    let graph = lower(&format!("{inputs}; {own}; y = MatMul p v; out y"), "");
    assert_eq!(steps_in_fp16(&graph, &[]), "attention");
    gives(&graph, &call("1 NaN 1 4"), "f32[1,1,3,2] 1 NaN 0 NaN 1 NaN");
}

#[test]
fn a_size_of_one_or_none_may_come_before_a_product() {
    let graph = lower("in x f32[3,n,h,4]; const w f32[4,2]; y = MatMul x w; out y", "n=0:1 h=1:9");
    let plan = plan(graph.clone(), &Options::default()).unwrap();
    assert!(plan.graph.nodes.last().unwrap().op.operands().iter().all(|matrix| matrix.view().is_some()));
    for n in [0, 1] {
        run(&graph, &random_inputs(&graph, &[("n", n), ("h", 5)], 0)).unwrap();
    }
}

#[test]
fn angles_and_what_is_computed_from_integers_stay_exact() {
    let cases = [
        // Rotary embeddings, far along.
        ("i = Add n 4000; p = Cast i to=1; t = MatMul p w; c = Cos t; q = MatMul x w; h = Mul q c", "matmul! matmul"),
        ("a = MatMul x w; b = Relu a; c = MatMul b w; d = Mul c 300.0; h = Sin d", "matmul! matmul!"),
        ("a = MatMul x w; d = Mul a 3000.0; h = Mod d 1.0 fmod=1", "matmul!"),
        ("a = MatMul x w; d = Mul a 300.0; s = Sin d; h = Add a s", "matmul!"),
        // Beyond fp16's range.
        (
            "i = Mul n 100000; p = Cast i to=1; a = MatMul p w; b = Relu a; c = MatMul b w; h = Tanh c",
            "matmul! matmul!",
        ),
        // An embedding, a mask, pixels, a small angle and a vocoder's activation are ordinary.
        ("const table f32[20,8]; i = Slice n [0] [1] [1]; h = Gather table i", ""),
        ("a = MatMul x w; p = Cast n to=1; h = Mul a p", "matmul"),
        ("i = Abs n; u = Cast i to=2; p = Cast u to=1; h = MatMul p w", "matmul"),
        ("a = MatMul x w; b = Sigmoid a; c = Mul b 6.28; h = Sin c", "matmul"),
        ("const k f32[8]; a = MatMul x w; b = Mul a k; s = Sin b; r = Mul s s; d = Div r k; h = Add a d", "matmul"),
    ];
    for (nodes, steps) in cases {
        let model = format!("in x f32[s,8]; in n i64[s,8]; const w f32[8,8]; {nodes}; y = MatMul h w; out y");
        assert_eq!(steps_in_fp16(&lower(&model, "s=1:9"), &[]), format!("{steps} matmul").trim(), "{nodes}");
    }
}

#[test]
fn a_large_scatter_becomes_runs_of_its_updates() {
    let cases = [
        (
            "d f32[n,3]; in u f32[e,3]; in i u8[e,1]",
            "s = Shape u; j = Expand k s; y = ScatterElements d j u reduction=add",
        ),
        (
            "d f32[3,n]; in u f32[3,e]; in i u8[1,e]",
            "s = Shape u; j = Expand k s; y = ScatterElements d j u axis=1 reduction=max",
        ),
        ("d i32[2,n,3]; in u i32[2,e,2]; in i u8[2,e,2]", "y = ScatterElements d k u axis=1 reduction=mul"),
        ("d f32[n,n,2]; in u f32[e,2]; in i u8[e,2]", "y = ScatterND d k u reduction=min"),
        ("d f32[n]; in u f32[e]; in i u8[e]", "y = ScatterElements d k u reduction=mean"),
    ];
    for (inputs, nodes) in cases {
        let graph = lower(&format!("in {inputs}; w = Cast i to=7; k = Sub w 5; {nodes}; out y"), "n=5:20 e=0:2000");
        let plan = plan(graph.clone(), &Options { many_threads: true, ..Options::default() }).unwrap();
        let count = |name| plan.graph.nodes.iter().filter(|node| node.op.name() == name).count();
        assert_eq!([count("sort"), count("scatter")], [1, 0], "{}", plan.graph);
        for sizes in [[("n", 5), ("e", 0)], [("n", 5), ("e", 40)], [("n", 17), ("e", 9)]] {
            let inputs = random_inputs(&graph, &sizes, 0);
            let [actual, expected] = [&plan.graph, &graph].map(|graph| reference::run(graph, &inputs).unwrap());
            compare_all(&actual, &expected, 1e-5).unwrap_or_else(|why| panic!("{why}\n{}", plan.graph));
        }
    }
}

#[test]
fn a_node_that_is_kept_by_name_does_not_overflow() {
    let model = "in x f32[n,8]; const w f32[8,8]; a = MatMul x w; big = Mul a 1000000.0; big2 = MatMul big w
                 c = Tanh big2; y = MatMul c w; out y";
    let lowered = |kept: &str| {
        let options = unstall_onnx::LowerOptions { kept: [kept.into()].into(), ..Default::default() };
        unstall_onnx::Model::from_bytes(crate::build::bytes(model))?.lower(&crate::build::profile("n=1:9"), &options)
    };
    assert_eq!(steps_in_fp16(&lowered("big*").unwrap(), &[]), "matmul matmul! matmul");
    refused(lowered("large*"), &["Profile", "no node \"large*\""]);
}

#[test]
fn fp8_is_for_the_products_that_gain_from_it() {
    let model = "in x f32[n,64]; const g f32[64]; const w f32[64,1536]; const u f32[1536,1536]; const v f32[1536,8]
                 h = LayerNormalization x g; a = MatMul h w; b = Relu a; c = MatMul b u; y = MatMul c v; out y";
    let options = Options { narrow: Some(DType::F16), fp8: true, ..with_eight_bits() };
    let many = lower(model, "n=1:8192");
    let planned = plan(many.clone(), &options).unwrap();
    let by_rows = "reduce>f32 map>f8e4m3fn matmul:f8e4m3fn>f16";
    assert_eq!(steps(&planned), format!("norm>f16 {by_rows} {by_rows} matmul:f16>f32"));
    let few = plan(lower(model, "n=1:64"), &options).unwrap().products();
    let e4m3 = Some(DType::Code(unstall_ir::Code::F8E4M3Fn));
    assert_eq!(
        few.iter().map(|product| (product.dtype, product.codes)).collect::<Vec<_>>(),
        [None, e4m3, None].map(|codes| (DType::F16, codes))
    );
    let inputs = random_inputs(&many, &[("n", 1)], 0);
    let [actual, expected] = [&planned.graph, &many].map(|graph| reference::run(graph, &inputs).unwrap());
    compare_all(&actual, &expected, 0.1).unwrap();
}
