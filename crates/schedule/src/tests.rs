use std::collections::BTreeMap;

use unstall_ir::{DType, Dim, Expr, Graph, Op, Store, ValueId};
use unstall_rewrite::Plan;

use crate::order::Order;
use crate::{Cost, Item, Placement, Schedule, Task, at_bounds};

const COST: Cost = Cost { latency: 10.0, busy: 0.0, crossing: 1.0 };

/// A graph over `n`, with an input.
fn start() -> (Graph, Dim, ValueId) {
    let mut graph = Graph::default();
    let n = graph.dimension("n", 1, 100, 10_000);
    let x = graph.input("x", DType::F32, vec![n.clone(), 1.into()]);
    (graph, n, x)
}

/// Writes the sum of the first columns of `from` into some columns of `to`.
fn write(graph: &mut Graph, from: &[ValueId], to: ValueId, columns: std::ops::Range<i64>) {
    let shape = vec![graph[to].shape[0].clone(), (columns.end - columns.start).into()];
    let at = Dim::axes(&shape);
    let load = |&value: &ValueId| Expr::load(value, DType::F32, &at[0] * &graph[value].shape[1], None);
    let expr = from.iter().map(load).reduce(|a, b| a + b).unwrap();
    let offset = &at[0] * &graph[to].shape[1] + &at[1] + columns.start;
    graph.push(Op::Map, shape, vec![Store { value: to, offset, expr }]);
}

fn sum(graph: &mut Graph, from: &[ValueId], width: i64) -> ValueId {
    let to = graph.value(DType::F32, vec![graph[from[0]].shape[0].clone(), width.into()]);
    write(graph, from, to, 0..width);
    to
}

fn scheduled(graph: Graph) -> (Plan, Schedule) {
    let plan = Plan::new(graph, false).unwrap();
    let task = |step| Task { scratch: (step as i64 % 3 * 300).into(), ..Task::of_steps(&plan, step..step + 1) };
    let schedule = Schedule::new(&plan, (0..plan.graph.nodes.len()).map(task).collect());
    (plan, schedule)
}

/// A wide value, which sets the arena's size, then two paths that each write half of the output.
fn forked(second_half: std::ops::Range<i64>) -> Graph {
    let (mut graph, n, x) = start();
    let wide = sum(&mut graph, &[x], 64);
    let (stem, y) = (sum(&mut graph, &[wide], 1), graph.value(DType::F32, vec![n, 8.into()]));
    for half in [0..4, second_half] {
        let end = (0..3).fold(stem, |value, _| sum(&mut graph, &[value], 2));
        write(&mut graph, &[end], y, half);
    }
    graph.output("y", y);
    graph
}

#[test]
fn paths_that_write_different_parts_never_wait_for_each_other() {
    let last_waits_for = |second_half| {
        let (plan, chain) = scheduled(forked(second_half));
        let schedule = chain.branched(&plan, &[100], |_, _| COST);
        assert_eq!(schedule.lanes(), 2);
        schedule.after(9).to_vec()
    };
    assert_eq!(last_waits_for(4..8), [8]);
    assert_eq!(last_waits_for(3..8), [5, 8]);
}

#[test]
fn tasks_that_fill_the_device_stay_in_one_chain() {
    let (plan, chain) = scheduled(forked(4..8));
    assert_eq!(chain.branched(&plan, &[100], |_, _| Cost { busy: 1000.0, ..COST }).lanes(), 1);
}

#[test]
fn branches_may_double_only_a_small_arena() {
    let lanes = |width| {
        let (mut graph, _, x) = start();
        for name in ["y", "z"] {
            let end = (0..4).fold(x, |value, _| sum(&mut graph, &[value], width));
            graph.output(name, end);
        }
        let (plan, chain) = scheduled(graph);
        chain.branched(&plan, &[100], |_, _| COST).lanes()
    };
    assert_eq!([64, 256].map(lanes), [2, 1]);
}

#[test]
fn the_verifier_finds_what_is_unordered_shared_or_undeclared() {
    let (plan, chain) = scheduled(forked(4..8));
    let placed = |schedule: &Schedule| Placement::new(&plan, schedule, &at_bounds);
    let branched = chain.clone().branched(&plan, &[100], |_, _| COST);
    assert_eq!(branched.verify(&plan, &placed(&branched)), Ok(()));
    assert!(branched.verify(&plan, &placed(&chain)).unwrap_err().contains("share memory"));

    let loose = Schedule { order: Order::new(branched.order.lanes.clone(), &[]), ..chain.clone() };
    assert!(loose.verify(&plan, &placed(&loose)).unwrap_err().contains("conflict"));

    let mut silent = chain;
    silent.tasks[1].writes.clear();
    assert!(silent.verify(&plan, &placed(&silent)).unwrap_err().contains("without declaring"));
}

#[test]
fn memory_follows_the_capacity() {
    let (plan, chain) = scheduled(forked(4..8));
    let arena = |n| Placement::new(&plan, &chain, &|bytes| bytes.eval(&[n], &[]) as u64).arena_bytes;
    assert_eq!([arena(64), arena(6400), arena(1 << 30)], [64 * 65 * 4, 6400 * 65 * 4, 2_560_000 + 40_192]);
}

#[test]
fn loops_nest_and_name_what_they_carry() {
    let (mut graph, _, x) = start();
    let state = sum(&mut graph, &[x], 1);
    [0, 1].iter().for_each(|_| graph.push(Op::LoopStart { more: 1.into() }, vec![], vec![]));
    let next = sum(&mut graph, &[state], 1);
    graph.push(Op::LoopEnd, vec![], vec![]);
    write(&mut graph, &[next], state, 0..1);
    graph.push(Op::LoopEnd, vec![], vec![]);
    let (_, schedule) = scheduled(graph);
    let [Item::Task(0), Item::Loop(outer)] = &schedule.items[..] else { panic!("{:?}", schedule.items) };
    let [Item::Loop(inner), Item::Task(5)] = &outer.body[..] else { panic!("{outer:?}") };
    assert_eq!((outer.tasks(), inner.tasks()), (1..=6, 2..=4));
    assert_eq!((&outer.carried, &inner.carried), (&[state].into(), &[state, next].into()));
}

/// Runs the tasks in a random order that the edges allow. Each must find in memory what it would in one chain.
fn replay(schedule: &Schedule, placement: &Placement, rng: &mut fastrand::Rng) {
    let (mut done, mut intact) = (vec![false; schedule.tasks.len()], BTreeMap::<ValueId, bool>::new());
    loop {
        let ready = |&task: &usize| !done[task] && schedule.after(task).iter().all(|&other| done[other]);
        let Some(task) = rng.choice((0..done.len()).filter(ready).collect::<Vec<_>>()) else { break };
        for value in schedule.tasks[task].values() {
            let Some(own) = placement.values.get(&value) else { continue };
            if schedule.tasks[task].writes.contains(&crate::Resource::Value(value)) {
                let overlaps = |other: &std::ops::Range<u64>| own.start < other.end && other.start < own.end;
                intact.iter_mut().for_each(|(other, intact)| *intact &= !overlaps(&placement.values[other]));
                intact.insert(value, true);
            }
        }
        let placed = |value: &ValueId| placement.values.contains_key(value);
        assert!(schedule.tasks[task].values().filter(placed).all(|value| intact[&value]), "task {task}");
        done[task] = true;
    }
    assert!(done.iter().all(|&done| done));
}

#[test]
fn random_schedules_keep_every_value_until_its_last_reader() {
    let mut branched = 0;
    for seed in 0..100 {
        let (mut rng, (mut graph, _, x)) = (fastrand::Rng::with_seed(seed), start());
        let wide = sum(&mut graph, &[x], 200);
        let (mut values, mut open) = (vec![sum(&mut graph, &[wide], 1)], false);
        for _ in 0..30 {
            if rng.u8(..20) == 0 {
                open = !open;
                graph.push(if open { Op::LoopStart { more: 1.into() } } else { Op::LoopEnd }, vec![], vec![]);
            }
            let recent = &values[values.len().saturating_sub(6)..];
            let from: Vec<ValueId> = (0..rng.usize(1..3)).map(|_| recent[rng.usize(..recent.len())]).collect();
            values.push(sum(&mut graph, &from, rng.i64(1..9)));
        }
        open.then(|| graph.push(Op::LoopEnd, vec![], vec![]));
        let (plan, chain) = scheduled(graph);
        let schedule = chain.branched(&plan, &[100], |_, _| COST);
        let placement = Placement::new(&plan, &schedule, &at_bounds);
        assert_eq!(schedule.verify(&plan, &placement), Ok(()), "seed {seed}");
        assert!(schedule.loops().iter().flat_map(|region| region.tasks()).all(|task| schedule.lane(task) == 0));
        (0..5).for_each(|_| replay(&schedule, &placement, &mut rng));
        branched += usize::from(schedule.lanes() > 1);
    }
    assert!(branched > 80, "{branched}");
}
