//! A call that is submitted again as it is gives the result of a new one, whatever happens in between.

use unstall::{Buffer, Call, Context, DType, Engine, ErrorKind, Memory, Profile, Stream, Tensor};

use crate::common::*;
use crate::models::{self, Builder, random};

fn again(context: &mut Context, call: &mut Call) -> unstall::Result<Tensor> {
    context.submit(call).and_then(|()| call.wait()).and_then(|()| call.read("y"))
}

/// A call of a model from `x` to `y`, with its buffers and shape.
struct Caller {
    call: Call,
    buffers: Vec<Buffer>,
    shape: Vec<usize>,
}

fn wander(engine: &Engine, shapes: &[&[usize]], memory: Memory, seed: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let (mut oracle, mut contexts) = (engine.context().unwrap(), [(); 2].map(|()| engine.context().unwrap()));
    let caller = || {
        let (mut call, buffers) = bound_call(engine, memory);
        call.set_shape("x", shapes[0]).unwrap();
        Caller { call, buffers, shape: shapes[0].into() }
    };
    let (mut callers, mut who, mut on) = ([caller(), caller()], 0, 0);
    for step in 0..120 {
        let (Caller { call, buffers, shape }, context) = (&mut callers[who], &mut contexts[on]);
        let other = rng.choice(shapes).unwrap();
        match rng.u8(..20) {
            0 | 1 => who = 1 - who,
            2 | 3 => on = 1 - on,
            4 => *shape = call.set_shape("x", other).map(|_| other.to_vec()).unwrap(),
            5 => {
                let port = rng.usize(..2);
                buffers[port] = bound_call(engine, memory).1.remove(port);
                call.bind(["x", "y"][port], &buffers[port]).unwrap();
            }
            6 => _ = buffers[rng.usize(..2)].as_raw(),
            7 => context.reserve(engine.call().unwrap().set_shape("x", other).unwrap()).unwrap(),
            8 => context.set_stream(&Stream::new(engine.device()).unwrap()).unwrap(),
            9 => _ = context.run([("x", &random(other, step))]).unwrap(),
            10 => callers[who] = caller(),
            _ => {}
        }
        let Caller { call, buffers, shape } = &mut callers[who];
        let x = random(shape, step);
        buffers[0].write_bytes(x.bytes()).unwrap();
        let (y, expected) = (again(&mut contexts[on], call).unwrap(), oracle.run([("x", &x)]).unwrap().into_tensors());
        assert_eq!(y.shape(), expected[0].shape());
        assert!(difference(&y.to_f64(), &expected[0].to_f64()) <= 2e-5, "step {step} of seed {seed}, in {memory:?}");
    }
}

#[test]
fn calls_and_contexts_take_turns_in_any_order() {
    on_each_device(|device| {
        let (blocks, rows): (&[&[usize]], &[&[usize]]) =
            (&[&[1, 2, 32], &[2, 8, 32], &[4, 24, 32]], &[&[1, 120], &[3, 120], &[40, 120]]);
        for (engine, shapes) in [
            (load(models::block(), device), blocks),
            (load((models::block().0, Profile::new()), device), blocks),
            (load(models::perceptron(), device), rows),
            (load_with(models::perceptron(), options(device).resident(true)), rows),
        ] {
            MEMORIES.into_iter().zip(0..).for_each(|(memory, seed)| wander(&engine, shapes, memory, seed));
        }
    });
}

#[test]
fn it_follows_a_context_that_has_moved_to_a_wider_plan() {
    on_each_device(|device| {
        let engine = load((models::block().0, Profile::new()), device);
        let (mut context, (mut call, buffers)) = (engine.context().unwrap(), bound_call(&engine, Memory::Device));
        buffers[0].write_bytes(random(&[1, 2, 32], 0).bytes()).unwrap();
        let first = again(&mut context, call.set_shape("x", &[1, 2, 32]).unwrap()).unwrap();
        context.reserve(engine.call().unwrap().set_shape("x", &[1, 40_000, 32]).unwrap()).unwrap();
        assert!(difference(&again(&mut context, &mut call).unwrap().to_f64(), &first.to_f64()) <= 2e-5);
    });
}

#[test]
fn a_shape_input_in_memory_is_read_each_time() {
    on_each_device(|device| {
        let engine = load(models::arange(DType::I64), device);
        let (mut context, (mut call, _)) = (engine.context().unwrap(), bound_call(&engine, Memory::Device));
        let buffer = engine.buffer("n", Memory::Mapped).unwrap();
        call.bind("n", &buffer).unwrap();
        for n in [8, 64, 3] {
            buffer.write(&[n as i64]).unwrap();
            assert_eq!(again(&mut context, &mut call).unwrap().shape(), [n]);
        }
    });
}

#[test]
fn random_operators_draw_as_they_do_for_new_calls() {
    let model =
        Builder::default().input("x", DType::F32, &["64"]).node("RandomUniformLike", &["x"], "y", &[]).output("y");
    on_each_device(|device| {
        let engine = load_with((model.clone().model(), Profile::new()), options(device).seed(1));
        let ([mut one, mut other], mut call) =
            ([(); 2].map(|()| engine.context().unwrap()), bound_call(&engine, Memory::Device).0);
        for _ in 0..3 {
            let expected = again(&mut other, &mut bound_call(&engine, Memory::Device).0).unwrap();
            assert_eq!(again(&mut one, &mut call).unwrap(), expected);
        }
    });
}

#[test]
fn it_fails_and_is_refused_as_a_new_call_is() {
    on_each_device(|device| {
        let engine = load(models::lookup(), device);
        let (mut context, (mut call, buffers)) = (engine.context().unwrap(), bound_call(&engine, Memory::Mapped));
        call.set_shape("ids", &[1]).unwrap();
        for id in [1i64, 2, 9, 3, 0] {
            buffers[0].write(&[id]).unwrap();
            let y = again(&mut context, &mut call).map(|y| y.to_f64()).map_err(|error| error.kind());
            assert_eq!(y, if id < 4 { Ok(vec![10.0 + id as f64]) } else { Err(ErrorKind::Failed) });
        }
        let view = buffers[1].view::<f32>().unwrap();
        assert_error(context.submit(&mut call), ErrorKind::Busy, &["\"y\"", "host"]);
        drop(view);
        assert_eq!(again(&mut context, &mut call).unwrap().to_f64(), [10.0]);
    });
}
