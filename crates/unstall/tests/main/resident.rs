//! A kernel that stays on the card, and small calls on pinned memory.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use unstall::testing::{Kind, calls};
use unstall::{Buffer, Call, Context, DType, Engine, Executor, Memory, Model, Profile, Tensor};

use crate::common::*;
use crate::models::{Builder, random};

fn perceptron() -> (Model, Profile) {
    let graph = (Builder::default().input("x", DType::F32, &["batch", "32"]).linear("x", "a", 32, 64))
        .node("Relu", &["a"], "b", &[])
        .linear("b", "y", 64, 32);
    (graph.output("y").model(), Profile::new().dim("batch", 1, 1, 200))
}

fn resident() -> Engine {
    load_with(perceptron(), options(GPU).resident(true))
}

fn call_once(context: &mut Context, call: &mut Call, x: &Buffer, tensor: &Tensor) -> Tensor {
    x.write_bytes(tensor.bytes()).unwrap();
    context.submit(call.set_shape("x", tensor.shape()).unwrap()).unwrap();
    call.wait().and_then(|()| call.read("y")).unwrap()
}

#[test]
fn only_a_chain_qualifies_and_its_resident_form_compiles() {
    let hopper = "sm_90".parse().unwrap();
    for ((model, profile), extra) in
        [(perceptron(), 1), (crate::decoders::decoder(crate::decoders::Cache::Concat, false), 0)]
    {
        let options = unstall::Options::new().profile(profile);
        let count = |resident| model.inspect(&options.clone().resident(resident), Some(&hopper)).unwrap();
        assert_eq!(count(true).text(unstall::Stage::Sources).matches("#define STAYS_ON_CARD\n").count(), extra);
        if extra > 0 && unstall::compiler(unstall::Device::Auto).is_ok() {
            assert_eq!(
                model.build(&options.clone().resident(true), &hopper),
                model.build(&options, &hopper).map(|n| n + 1)
            );
        }
    }
    on_gpu(|| {
        let decoder = crate::decoders::decoder(crate::decoders::Cache::Concat, false);
        let context = load_with(decoder, options(GPU).resident(true)).context().unwrap();
        assert_eq!(context.executor(), Executor::Graph);
        assert!(context.executor_reason().contains("kernels, the second from"), "{}", context.executor_reason());
    });
}

#[test]
fn calls_launch_nothing_and_give_the_same_bits() {
    on_gpu(|| {
        let (engine, mut launched) = (resident(), load(perceptron(), GPU).context().unwrap());
        let inputs: Vec<Tensor> =
            [1, 1, 3, 1, 200, 9, 1].iter().zip(0..).map(|(&n, seed)| random(&[n, 32], seed)).collect();
        let expected: Vec<Tensor> =
            inputs.iter().map(|x| launched.run([("x", x)]).unwrap().into_tensors().remove(0)).collect();
        let mut context = engine.context().unwrap();
        assert_eq!(context.executor(), Executor::Resident);
        let mut rigs = [Memory::Pinned, Memory::Mapped, Memory::Device].map(|memory| bound_call(&engine, memory));
        for (call, buffers) in &mut rigs {
            for (x, y) in inputs.iter().zip(&expected) {
                assert_eq!(call_once(&mut context, call, &buffers[0], x), *y);
            }
            // Long enough for the kernel to leave.
            std::thread::sleep(Duration::from_millis(80));
        }
        let ((call, buffers), before, start) = (&mut rigs[0], calls(Kind::Launch) + calls(Kind::Copy), Instant::now());
        (0..200)
            .for_each(|at| assert_eq!(call_once(&mut context, call, &buffers[0], &inputs[at % 2]), expected[at % 2]));
        let launches = calls(Kind::Launch) + calls(Kind::Copy) - before;
        assert!(launches <= 1 + start.elapsed().as_millis() as u64 / 60, "{launches}");
    });
}

#[test]
fn a_call_that_follows_in_flight_sees_its_result() {
    on_gpu(|| {
        let (engine, x) = (resident(), random(&[1, 32], 5));
        let (mut context, expected) = (engine.context().unwrap(), run(&engine, &run(&engine, &x)));
        let ((mut first, buffers), (mut second, _)) =
            (bound_call(&engine, Memory::Mapped), bound_call(&engine, Memory::Mapped));
        buffers[0].write_bytes(x.bytes()).unwrap();
        context.submit(first.set_shape("x", &[1, 32]).unwrap()).unwrap();
        context.submit(second.set_shape("x", &[1, 32]).unwrap().bind("x", &buffers[1]).unwrap()).unwrap();
        assert_eq!(second.wait().and_then(|()| second.read("y")).unwrap(), expected);
    });
}

#[test]
fn a_loop_that_never_rests_lets_others_wait_for_the_whole_card() {
    on_gpu(|| {
        let (engine, x, done) = (resident(), random(&[1, 32], 6), AtomicBool::new(false));
        let (expected, (mut call, buffers), mut context) =
            (run(&engine, &x), bound_call(&engine, Memory::Mapped), engine.context().unwrap());
        call_once(&mut context, &mut call, &buffers[0], &x);
        std::thread::scope(|scope| {
            scope.spawn(|| done.store(GPU.synchronize().is_ok(), Ordering::Relaxed));
            let start = Instant::now();
            while !done.load(Ordering::Relaxed) {
                assert_eq!(call_once(&mut context, &mut call, &buffers[0], &x), expected);
                assert!(start.elapsed() < Duration::from_secs(20));
            }
        });
    });
}

#[test]
fn pinned_memory_is_copied_only_when_it_is_large_or_other_code_has_its_address() {
    on_gpu(|| {
        let engine = load(perceptron(), GPU);
        let (mut context, (mut call, buffers)) = (engine.context().unwrap(), bound_call(&engine, Memory::Pinned));
        let mut copies = |rows| {
            let x = random(&[rows, 32], rows as u64);
            let (expected, before) = (run(&engine, &x), calls(Kind::Copy));
            assert_eq!(call_once(&mut context, &mut call, &buffers[0], &x), expected);
            calls(Kind::Copy) - before
        };
        assert_eq!([copies(2), copies(200), copies(1)], [0, 2, 0]);
        buffers[1].as_raw();
        assert_eq!(copies(1), 1);
    });
}
