//! Small nets of the operators that need a workspace or one another: branches, loops, aliases, queues and datasets.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use demitasse_compiler::{Model, Options};
use demitasse_graph::Backward;
use demitasse_ops::registry;
use demitasse_proto::{Message, NetDef, OperatorDef};
use demitasse_runtime::interrupt::Interrupt;
use demitasse_runtime::{Result, Workspace, ensure};
use demitasse_tensor::Tensor;
use rand::Rng;
use rand::seq::IndexedMutRandom;

use crate::operators::{change_argument, change_tensor};
use crate::{Random, change_list, fuzz, pick, write_case};

/// `"Add x y -> z"`.
fn op(text: &str) -> OperatorDef {
    let (head, outputs) = text.split_once("->").unwrap();
    let mut words = head.split_whitespace();
    OperatorDef::new(words.next().unwrap(), words, outputs.split_whitespace())
}

fn net(op: impl Into<Vec<OperatorDef>>) -> NetDef {
    NetDef { op: op.into(), ..NetDef::default() }
}

fn names(text: &str) -> Vec<String> {
    text.split_whitespace().map(String::from).collect()
}

fn inputs() -> Vec<(&'static str, Tensor)> {
    let ramp = |shape: &[usize]| {
        Tensor::from_slice(shape, &(0..shape.iter().product()).map(|value| value as f32).collect::<Vec<_>>()).unwrap()
    };
    let count = Tensor::scalar(3_i64);
    let yes = count.cast(demitasse_tensor::DType::Bool).unwrap();
    let lengths = Tensor::vector(&[2, 0, 1]);
    vec![("x", ramp(&[3, 2, 2])), ("h", ramp(&[2, 2])), ("count", count), ("yes", yes), ("lengths", lengths)]
}

/// Each reads some of the [`inputs`], and writes `y`.
fn samples() -> Vec<NetDef> {
    let body = NetDef {
        external_input: names("pass go sum"),
        external_output: names("go next square"),
        ..net([op("Add sum h -> next"), op("Sqr next -> square")])
    };
    let recurrent = op("RecurrentNetwork x h -> y last steps")
        .with("step_net", net([op("Add x_t before -> sum"), op("Tanh sum -> after")]))
        .with("recurrent_states", names("states"))
        .with("initial_recurrent_state_ids", [1])
        .with("link_internal", names("before after x_t"))
        .with("link_external", names("states states x"))
        .with("link_offset", [0, 1, 0])
        .with("alias_src", names("states states"))
        .with("alias_dst", names("y last"))
        .with("alias_offset", [1, -1]);
    let scoped = op("Do x scope -> y scope").with("net", net([op("Sqr a -> b")]));
    let fields = |text| op(text).with("fields", names("a:lengths a:values"));
    vec![
        net([op("If yes x -> y").with("then_net", net([op("Relu x -> y")])).with("else_net", net([op("Sqr x -> y")]))]),
        net([op("While yes x -> y").with("loop_net", net([op("Sqr x -> y"), op("Not yes -> yes")]))]),
        net([op("ONNXWhile count yes h -> last y").with("body", body).with("has_trip_count", 1).with("has_cond", 1)]),
        net([op("CreateScope -> scope"), scoped.with("inner_blobs", names("a b")).with("outer_blobs_idx", [0, 1])]),
        net([recurrent]),
        net([
            op("UnsafeCoalesce x h -> x h all"),
            op("Alias all -> same"),
            op("Add same all -> all"),
            op("Sqr x -> y"),
        ]),
        net([
            op("CreateBlobsQueue -> queue").with("capacity", 2).with("num_blobs", 2),
            op("EnqueueBlobs queue x h -> x h"),
            op("CloseBlobsQueue queue ->"),
            op("SafeDequeueBlobs queue -> y other ended").with("num_records", 2),
            op("WeightedSampleDequeueBlobs queue -> a b ended"),
        ]),
        net([
            op("CreateRebatchingQueue -> queue").with("capacity", 4).with("num_blobs", 1),
            op("EnqueueRebatchingQueue queue x ->").with("enqueue_batch", 1),
            op("DequeueRebatchingQueue queue -> y").with("num_elements", 2),
        ]),
        net([
            fields("CreateTreeCursor -> cursor"),
            op("ComputeOffset cursor lengths x -> offsets"),
            op("SortAndShuffle cursor lengths x -> order").with("batch_size", 1).with("shuffle_size", 2),
            op("ReadRandomBatch cursor order offsets lengths x -> some rows").with("batch_size", 2),
            op("ResetCursor cursor ->"),
            op("ReadNextBatch cursor lengths x -> some rows").with("batch_size", 2),
            fields("PackRecords some rows -> records"),
            fields("UnPackRecords records -> some y"),
        ]),
        net([
            op("CreateTensorVector -> list"),
            op("CollectTensor list x -> list").with("num_to_collect", 2),
            op("ConcatTensorVector list -> y"),
        ]),
    ]
}

fn change(random: &mut Random, net: &mut NetDef) {
    let blobs: Vec<_> = net.op.iter().flat_map(|op| op.input.iter().chain(&op.output)).cloned().collect();
    let name = |random: &mut Random| pick(random, &[&blobs[..], &names("x h count")].concat());
    let copies = net.op.clone();
    let Some(operator) = net.op.choose_mut(random) else { return };
    match random.random_range(0..8) {
        0 => change_list(random, &mut operator.input, name),
        1 => change_list(random, &mut operator.output, name),
        2 => change_list(random, &mut net.op, |random| pick(random, &copies)),
        3..6 => match operator.arg.choose_mut(random) {
            Some(argument) if !argument.strings.is_empty() => {
                let known = argument.strings.clone();
                change_list(random, &mut argument.strings, |random| pick(random, &known));
            }
            Some(argument) => argument.n.iter_mut().for_each(|inner| change(random, inner)),
            None => {}
        },
        _ => change_argument(random, operator),
    }
}

/// A loop may rightly go on for ever and a queue wait, so each run is cut short.
fn briefly<T>(work: impl FnOnce() -> T) -> T {
    let (start, steps) = (Instant::now(), AtomicUsize::new(0));
    let check = move || {
        ensure!(steps.fetch_add(1, Relaxed) < 200 && start.elapsed() < Duration::from_millis(20), "the time is up");
        Ok(())
    };
    Interrupt::new(check).govern(work)
}

fn run(net: &NetDef, inputs: &[(&str, Tensor)]) -> Result<()> {
    let workspace = Workspace::new(registry());
    inputs.iter().try_for_each(|(name, tensor)| workspace.feed(name, tensor.deep_copy()?))?;
    workspace.run_net_once(net.clone())
}

fn run_with_gradient(net: &NetDef, inputs: &[(&str, Tensor)]) -> Result<()> {
    let mut net = net.clone();
    Backward::of(["y"]).append_to(&mut net, registry())?;
    run(&net, inputs)
}

fn run_as_model(net: &NetDef, inputs: &[(&str, Tensor)]) -> Result<()> {
    let net = NetDef { external_input: inputs.iter().map(|(name, _)| name.to_string()).collect(), ..net.clone() };
    let options = Options { outputs: Some(names("y")), ..Options::default() };
    Model::from_nets(&mut std::iter::empty(), Vec::new(), net, &options)?.run(inputs, None).map(drop)
}

#[test]
fn nets() {
    let samples = samples();
    samples.iter().for_each(|sample| run(sample, &inputs()).unwrap());
    fuzz("nets", 1000, |random, path| {
        let (mut net, mut inputs) = (pick(random, &samples), inputs());
        (0..random.random_range(0..3)).for_each(|_| change(random, &mut net));
        if let Some((_, input)) = inputs.choose_mut(random) {
            *input = change_tensor(random, input)?;
        }
        write_case(path, format!("{}# {inputs:?}", net.to_text()));
        let route = pick(random, &[run, run_with_gradient, run_as_model]);
        briefly(|| route(&net, &inputs))
    });
}
