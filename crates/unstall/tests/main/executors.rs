//! Graphs, plain launches, the caller's capture, threads and several profiles.

use std::sync::atomic::{AtomicBool, Ordering};

use unstall::testing::{Kind, calls};
use unstall::{Call, Device, Engine, ErrorKind, Executor, Memory, Precision, Profile, Stream, Tensor};

use crate::common::*;
use crate::models::{self, random};

fn random_inputs(engine: &Engine, count: usize) -> Vec<Tensor> {
    engine.random_sizes(5).take(count).zip(0..).map(|(sizes, seed)| random(&sizes[0].shape, seed)).collect()
}

fn run_all<'a>(engine: &Engine, inputs: impl Iterator<Item = &'a Tensor>) -> Vec<Tensor> {
    let mut context = engine.context().unwrap();
    inputs.map(|x| context.run([("x", x)]).unwrap().into_tensors().remove(0)).collect()
}

#[test]
fn every_executor_gives_the_same_bits_and_says_why_it_is_used() {
    on_gpu(|| {
        for model in [models::block, models::perceptron] {
            for (precision, tolerance) in [(Precision::Native, 2e-5), (Precision::Fp16, 2e-2)] {
                let base = || options(GPU).precision(precision);
                let (engine, cpu) = (load_with(model(), base()), load(model(), Device::Cpu));
                let inputs = random_inputs(&engine, 4);
                let expected = run_all(&engine, inputs.iter());
                for (gpu, cpu) in expected.iter().zip(run_all(&cpu, inputs.iter())) {
                    assert!(difference(&gpu.to_f64(), &cpu.to_f64()) <= tolerance);
                }
                for (options, executor, reason) in [
                    (base(), Executor::Graph, "graphs are on"),
                    (base().dependent_launch(false), Executor::Graph, "graphs are on"),
                    (base().old_driver(true), Executor::Graph, "graphs are on"),
                    (base().cuda_graph(false), Executor::Plain, "turned off"),
                    (base().break_graphs(), Executor::Plain, "building the CUDA graph failed"),
                ] {
                    let engine = load_with(model(), options);
                    let context = engine.context().unwrap();
                    assert_eq!(context.executor(), executor);
                    assert!(context.executor_reason().contains(reason), "{}", context.executor_reason());
                    assert!(run_all(&engine, inputs.iter().rev()).iter().rev().eq(&expected), "{reason}");
                }
            }
        }
    });
}

#[test]
fn a_call_is_one_launch_and_at_most_one_patch() {
    on_gpu(|| {
        let engine = load(models::block(), GPU);
        let (mut context, (mut call, _buffers)) = (engine.context().unwrap(), bound_call(&engine, Memory::Device));
        let other = engine.buffer("y", Memory::Device).unwrap();
        let mut patches = |call: &mut Call| {
            let before = [Kind::Launch, Kind::Patch].map(calls);
            context.submit(call).and_then(|()| call.wait()).unwrap();
            assert_eq!(calls(Kind::Launch), before[0] + 1);
            calls(Kind::Patch) - before[1]
        };
        for (seq, expected) in [(5, 1), (5, 0), (6, 1)] {
            assert_eq!(patches(call.set_shape("x", &[2, seq, 32]).unwrap()), expected);
        }
        assert_eq!(patches(call.bind("y", &other).unwrap()), 1);
        // Of a run of equal calls, every eighth is patched, whether or not they are bound again.
        assert_eq!((0..16).map(|_| patches(call.bind("y", &other).unwrap())).sum::<u64>(), 2);
        assert_eq!((0..16).map(|_| patches(&mut call)).sum::<u64>(), 2);
        let times = context.time_kernels(&mut call, 3).unwrap();
        assert!(
            times.len() > 1 && times.iter().any(|time| time.origins.iter().any(|origin| origin.contains("weights")))
        );
    });
}

#[test]
fn a_plan_of_one_kernel_is_patched_only_when_its_call_changes() {
    on_gpu(|| {
        let engine = load(models::perceptron(), GPU);
        let (mut context, (mut call, _buffers)) = (engine.context().unwrap(), bound_call(&engine, Memory::Device));
        for (batch, patches) in [(2, 1), (2, 0), (3, 1)].into_iter().chain([(3, 0); 16]) {
            let before = calls(Kind::Patch);
            context.submit(call.set_shape("x", &[batch, 120]).unwrap()).unwrap();
            call.wait().unwrap();
            assert_eq!(calls(Kind::Patch) - before, patches, "at a batch of {batch}");
        }
    });
}

#[test]
fn a_call_can_be_recorded_in_the_callers_capture() {
    on_gpu(|| {
        let engine = load(models::lookup(), GPU);
        let (mut context, stream) = (engine.context().unwrap(), Stream::new(GPU).unwrap());
        // SAFETY: `stream` outlives the context, and the graph is replayed while the call exists.
        context.set_stream(&unsafe { Stream::from_raw(GPU, stream.as_raw()) }.unwrap()).unwrap();
        for memory in [Memory::Device, Memory::Pinned] {
            let (mut call, buffers) = bound_call(&engine, memory);
            let graph = Captured::new(&stream, || context.submit(call.set_shape("ids", &[2]).unwrap()).unwrap());
            assert_eq!(buffers[1].to_tensor(&[2]).unwrap().to_f64(), [0.0; 2], "capturing runs nothing");
            for (ids, expected) in [([1i64, 3], Some([11.0, 13.0])), ([9, 0], None), ([2, 0], Some([12.0, 10.0]))] {
                buffers[0].write(&ids).unwrap();
                graph.replay();
                match expected {
                    Some(y) => assert_eq!(call.wait().and_then(|()| call.read("y")).unwrap().to_f64(), y),
                    None => assert_error(call.wait(), ErrorKind::Failed, &["9"]),
                }
            }
            context.submit(call.set_shape("ids", &[1]).unwrap()).unwrap();
            assert_eq!(call.wait().and_then(|()| call.read("y")).unwrap().to_f64(), [12.0]);
        }
        drop(context);
    });
}

#[test]
fn calls_run_on_the_default_stream() {
    on_gpu(|| {
        let (engine, x) = (load(models::block(), GPU), random(&[2, 3, 32], 0));
        let mut context = engine.context().unwrap();
        // SAFETY: the default stream always exists.
        context.set_stream(&unsafe { Stream::from_raw(GPU, std::ptr::null_mut()) }.unwrap()).unwrap();
        assert!(context.stream().as_raw().is_null());
        assert_eq!(context.run([("x", &x)]).unwrap().get("y").unwrap(), &run(&engine, &x));
    });
}

#[test]
fn eight_threads_give_the_single_threaded_bits_while_contexts_come_and_go() {
    on_each_device(|device| {
        let engine = load_with(models::block(), options(device).precision(Precision::Fp16));
        let inputs = random_inputs(&engine, 24);
        let expected = run_all(&engine, inputs.iter());
        let done = AtomicBool::new(false);
        let work = |thread: usize| {
            let mut context = engine.context().unwrap();
            assert_ne!(context.executor(), Executor::Plain);
            let mut order: Vec<usize> = (0..inputs.len()).collect();
            fastrand::Rng::with_seed(thread as u64).shuffle(&mut order);
            order.iter().all(|&i| context.run([("x", &inputs[i])]).unwrap().get("y").unwrap() == &expected[i])
        };
        std::thread::scope(|scope| {
            scope.spawn(|| {
                (0..200).take_while(|_| !done.load(Ordering::Relaxed)).for_each(|_| drop(engine.context().unwrap()))
            });
            let threads: Vec<_> = (0..8).map(|thread| scope.spawn(move || work(thread))).collect();
            let results: Vec<_> = threads.into_iter().map(|thread| thread.join()).collect();
            done.store(true, Ordering::Relaxed);
            assert!(results.into_iter().all(|same| same.unwrap()));
        });
    });
}

#[test]
fn making_a_context_or_dropping_a_call_frees_nothing_that_would_hold_up_other_threads() {
    on_gpu(|| {
        let engine = load(models::arange(unstall::DType::I64), GPU);
        let before = calls(Kind::Free);
        let _context = engine.context().unwrap();
        drop(engine.call().unwrap());
        assert_eq!(calls(Kind::Free), before);
    });
}

#[test]
fn profiles_share_weights_and_keep_their_own_ranges() {
    on_each_device(|device| {
        let (model, wide) = models::block();
        let narrow = Profile::new().dim("batch", 1, 1, 2).dim("seq", 1, 2, 4);
        let engine = Engine::new(&model, &options(device).profiles([wide, narrow])).unwrap();
        let second = engine.with_profile(1).unwrap();
        assert_eq!(engine.memory().weights, load(models::block(), device).memory().weights);
        assert!(second.memory().arena < engine.memory().arena);
        let x = random(&[1, 3, 32], 0);
        assert!(difference(&run(&second, &x).to_f64(), &run(&engine, &x).to_f64()) < 1e-5);
        let mut context = second.context().unwrap();
        assert_ne!(context.executor(), Executor::Plain);
        assert_error(context.run([("x", &random(&[1, 5, 32], 0))]), ErrorKind::Input, &["seq", "5"]);
        assert_error(context.submit(&mut engine.call().unwrap()), ErrorKind::Input, &["another engine or profile"]);
        assert_error(engine.with_profile(2), ErrorKind::Input, &["no profile 2"]);
    });
}
