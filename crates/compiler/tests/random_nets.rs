//! Compiled models and regions against the same nets run operator by operator, on random graphs that mix every fast form.

use demitasse_compiler::{Model, Options, find_regions};
use demitasse_ops::registry;
use demitasse_proto::{NetDef, OperatorDef};
use demitasse_runtime::{Net, Workspace};
use demitasse_tensor::{DType, Tensor};
use rand::prelude::*;

/// Builds a net, and runs each operator as it is added.
struct Builder {
    random: StdRng,
    workspace: Workspace,
    order: &'static str,
    init: Vec<OperatorDef>,
    predict: Vec<OperatorDef>,
    images: Vec<String>,
}

impl Builder {
    fn tensor(&mut self, shape: &[usize], low: f32) -> Tensor {
        let values: Vec<f32> = (0..shape.iter().product()).map(|_| self.random.random_range(low..1.0)).collect();
        Tensor::from_slice(shape, &values).unwrap()
    }

    fn weight(&mut self, shape: &[usize], low: f32) -> String {
        let (name, values) = (format!("w{}", self.init.len()), self.tensor(shape, low).to_vec::<f32>().unwrap());
        self.init
            .push(OperatorDef::new("GivenTensorFill", [""; 0], [&name]).with("shape", shape).with("values", values));
        self.workspace.run_operator_once(self.init.last().unwrap().clone()).unwrap();
        name
    }

    fn shape(&self, name: &str) -> Vec<usize> {
        self.workspace.fetch(name).unwrap().shape().to_vec()
    }

    fn axis(&self) -> usize {
        if self.order == "NCHW" { 1 } else { 3 }
    }

    fn add(
        &mut self,
        kind: &str,
        inputs: &[&String],
        outputs: usize,
        arguments: impl FnOnce(OperatorDef) -> OperatorDef,
    ) -> Vec<String> {
        let names: Vec<_> = (0..outputs).map(|output| format!("v{}_{output}", self.predict.len())).collect();
        self.predict.push(arguments(OperatorDef::new(kind, inputs.iter().copied(), &names)));
        self.workspace.run_operator_once(self.predict.last().unwrap().clone()).unwrap();
        names
    }

    /// Mostly a recent image, so that chains form.
    fn pick(&mut self, fits: impl Fn(&[usize]) -> bool) -> String {
        let fitting: Vec<_> = self.images.iter().filter(|name| fits(&self.shape(name))).cloned().collect();
        let recent = if self.random.random_bool(0.6) { 1 } else { 5 };
        fitting[fitting.len().saturating_sub(recent)..].choose(&mut self.random).unwrap().clone()
    }

    fn conv(&mut self, x: &String, channels: usize) -> Vec<String> {
        let (order, kernel) = (self.order, *[1, 3].choose(&mut self.random).unwrap());
        let (group, outputs) =
            *[(1, channels), (1, 6), (1, 17), (channels, channels)].choose(&mut self.random).unwrap();
        let transposed = self.random.random_bool(0.15) && group == 1;
        let mut shape = vec![if transposed { channels } else { outputs }, kernel, kernel];
        shape.insert(self.axis(), if transposed { outputs } else { channels / group });
        let (weights, bias) = (self.weight(&shape, -1.0), self.weight(&[outputs], -1.0));
        let inputs = &[x, &weights, &bias][..self.random.random_range(2..=3)];
        let y = self.add(if transposed { "ConvTranspose" } else { "Conv" }, inputs, 1, |op| {
            op.with("kernel", kernel).with("pad", kernel / 2).with("group", group).with("order", order)
        });
        self.add("Scale", &[&y[0]], 1, |op| {
            op.with("scale", 2.0 / ((kernel * kernel * channels / group) as f32).sqrt())
        })
    }

    /// A layer on the last axis, which keeps the shape.
    fn fully_connected(&mut self, x: &String) -> Vec<String> {
        let (shape, flips) = (self.shape(x), self.random.random::<bool>());
        let (weights, bias) = (self.weight(&[shape[3], shape[3]], -1.0), self.weight(&shape[3..], -1.0));
        if self.random.random() {
            return self
                .add(if flips { "FC" } else { "FCTransposed" }, &[x, &weights, &bias], 1, |op| op.with("axis", 3));
        }
        let rows = self.add("Flatten", &[x], 1, |op| op.with("axis", 3));
        let product = self.add("MatMul", &[&rows[0], &weights], 1, |op| op.with("trans_b", flips));
        let biased = self.add("Add", &[&product[0], &bias], 1, |op| op);
        self.add("Reshape", &[&biased[0]], 2, |op| op.with("shape", shape))[..1].to_vec()
    }

    fn grow(&mut self) {
        let (x, order, axis) = (self.pick(|_| true), self.order, self.axis());
        let (shape, x) = (self.shape(&x), &x);
        let channels = shape[axis];
        let made = match self.random.random_range(0..25) {
            0..4 => self.conv(x, channels),
            4 => {
                let [scale, bias, mean, variance] = [-1.0, -1.0, -1.0, 0.5].map(|low| self.weight(&[channels], low));
                self.add("SpatialBN", &[x, &scale, &bias, &mean, &variance], 1, |op| {
                    op.with("is_test", 1).with("order", order)
                })
            }
            5 | 6 => {
                let kinds = ["Relu", "Clip", "LeakyRelu", "Tanh", "Dropout", "Copy", "Gelu", "Swish"];
                let kind = kinds.choose(&mut self.random).unwrap();
                self.add(kind, &[x], 1, |op| op.with("min", -0.5).with("max", 0.7).with("is_test", 1))
            }
            7 => {
                let (kind, factors) =
                    (["Add", "Sub", "Mul", "Div"].choose(&mut self.random).unwrap(), self.weight(&[channels], 0.5));
                self.add(kind, &[x, &factors], 1, |op| op.with("broadcast", 1).with("axis", axis))
            }
            8..11 => {
                let (kind, other) = (
                    ["Add", "Sum", "SumRelu", "Sub", "Max"].choose(&mut self.random).unwrap(),
                    self.pick(|other| other == shape),
                );
                self.add(kind, &[x, &other], 1, |op| op)
            }
            11..14 if channels < 40 => {
                let others: Vec<_> =
                    (0..self.random.random_range(0..3)).map(|_| self.pick(|other| other[axis] < 40)).collect();
                let parts: Vec<_> = others.iter().chain([x]).collect();
                self.add("Concat", &parts, 2, |op| op.with("axis", axis))[..1].to_vec()
            }
            14 | 15 if channels > 1 => {
                let first = self.random.random_range(1..channels);
                self.add("Split", &[x], 2, |op| op.with("axis", axis).with("split", [first, channels - first]))
            }
            16 if channels % 2 == 0 => {
                self.add("ChannelShuffle", &[x], 1, |op| op.with("group", 2).with("order", order))
            }
            16 if channels % 3 == 0 && axis == 1 => {
                let grouped = self
                    .add("Reshape", &[x], 2, |op| op.with("shape", [shape[0], 3, channels / 3, shape[2], shape[3]]));
                let swapped = self.add("Transpose", &[&grouped[0]], 1, |op| op.with("axes", [0, 2, 1, 3, 4]));
                self.add("Reshape", &[&swapped[0]], 2, |op| op.with("shape", shape))[..1].to_vec()
            }
            17 => {
                let spatial = if axis == 1 { [2, 3] } else { [1, 2] };
                let mean = match self.random.random() {
                    true => self.add("ReduceMean", &[x], 1, |op| op.with("axes", spatial)),
                    false => self.add("AveragePool", &[x], 1, |op| op.with("global_pooling", 1).with("order", order)),
                };
                let gate = self.add("Sigmoid", &[&mean[0]], 1, |op| op);
                self.add("Mul", &[&gate[0], x], 1, |op| op)
            }
            18 => {
                let [there, back] = if axis == 1 { ["NCHW2NHWC", "NHWC2NCHW"] } else { ["NHWC2NCHW", "NCHW2NHWC"] };
                let (turned, slopes) = (self.add(there, &[x], 1, |op| op), self.weight(&[channels], -1.0));
                let y = self.add("PRelu", &[&turned[0], &slopes], 1, |op| {
                    op.with("order", if axis == 1 { "NHWC" } else { "NCHW" })
                });
                self.add(back, &[&y[0]], 1, |op| op)
            }
            19 => {
                let kind = ["Sigmoid", "HardSigmoid", "Tanh"].choose(&mut self.random).unwrap();
                let gate = self.add(kind, &[x], 1, |op| op.with("alpha", 0.4));
                self.add("Mul", &[x, &gate[0]], 1, |op| op)
            }
            20 => self.fully_connected(x),
            21 => self.add("PadImage", &[x], 1, |op| op.with("pad", 0).with("order", order)),
            22 if channels < 40 => {
                // As in a DenseNet: each concatenation lists all the parts so far.
                let mut parts = self.conv(x, channels);
                (0..3).fold(parts.clone(), |joined, _| {
                    parts.extend(self.conv(&joined[0], self.shape(&joined[0])[axis]));
                    self.add("Concat", &parts.iter().collect::<Vec<_>>(), 2, |op| op.with("axis", axis))[..1].to_vec()
                })
            }
            _ => {
                let kind = ["MaxPool", "AveragePool"].choose(&mut self.random).unwrap();
                self.add(kind, &[x], 1, |op| op.with("kernel", 3).with("pad", 1).with("order", order))
            }
        };
        self.images.extend(made);
    }
}

impl Builder {
    /// A net, and its input.
    fn random_net(seed: u64) -> (Self, Tensor) {
        let order = if seed.is_multiple_of(4) { "NHWC" } else { "NCHW" };
        let mut net = Self {
            random: StdRng::seed_from_u64(seed),
            workspace: Workspace::new(registry()),
            order,
            init: vec![],
            predict: vec![],
            images: vec!["data".into()],
        };
        // Only large images are run in strips.
        let (channels, height, width) = if seed.is_multiple_of(41) { (17, 61, 64) } else { (4, 3, 5) };
        let shape = if order == "NCHW" { [2, channels, height, width] } else { [2, height, width, channels] };
        let data = net.tensor(&shape, -1.0);
        net.workspace.feed("data", data.clone()).unwrap();
        (0..24).for_each(|_| net.grow());
        (net, data)
    }

    /// Makes some operators overwrite blobs that are no longer read, as nets that save memory do.
    fn reuse_blobs(&mut self) {
        for position in 0..self.predict.len() {
            let (earlier, later) = self.predict.split_at_mut(position);
            let is_free = |name: &&String| !later[1..].iter().any(|operator| operator.input.contains(name));
            let free = earlier.iter().map(|operator| &operator.output[0]).filter(is_free).choose(&mut self.random);
            let Some(new) = free.filter(|_| self.random.random_bool(0.3)) else { continue };
            let old = later[0].output[0].clone();
            let names = later.iter_mut().flat_map(|operator| operator.input.iter_mut().chain(&mut operator.output));
            names.filter(|name| **name == old).for_each(|name| name.clone_from(new));
        }
    }
}

#[track_caller]
fn assert_close(found: &Tensor, wanted: &Tensor, context: &str) {
    assert_eq!(found.shape(), wanted.shape(), "{context}");
    let found = found.to_f64s().unwrap();
    let wanted = wanted.to_f64s().unwrap();
    let largest = wanted.iter().fold(1.0, |largest, value| value.abs().max(largest));
    assert!(found.iter().zip(&wanted).all(|(a, b)| (a - b).abs() <= 1e-4 * largest), "{context}");
}

#[test]
fn compiled_regions_leave_every_blob_as_plain_runs_do() {
    let mut deferred = 0;
    for seed in 1..120 {
        let (mut net, data) = Builder::random_net(seed);
        net.reuse_blobs();
        let both = [Workspace::with_compiler(registry(), find_regions), Workspace::new(registry())];
        let run_operator =
            |operator: OperatorDef| both.iter().for_each(|side| side.run_operator_once(operator.clone()).unwrap());
        net.init.iter().cloned().for_each(run_operator);
        both.iter().for_each(|side| side.feed("data", data.clone()).unwrap());
        let definition = NetDef { op: net.predict.clone(), ..NetDef::default() };
        let nets = both.each_ref().map(|side| Net::new(side, definition.clone()).unwrap());
        let mut sources: Vec<_> = net.init.iter().map(|fill| fill.output[0].clone()).collect();
        sources.extend(vec!["data".into(); 3]);

        for action in 0..40 {
            let blob = both[1].blob_names().choose(&mut net.random).unwrap().clone();
            let source = sources.choose(&mut net.random).unwrap();
            let shrink = |name: &str| OperatorDef::new("Scale", [name], [name]).with("scale", 0.9);
            let is_float = action > 0 && both[1].fetch(&blob).unwrap().dtype() == DType::F32;
            match if action == 0 { 0 } else { net.random.random_range(0..20) } {
                0..6 => nets.iter().for_each(|net| net.run().unwrap()),
                6 | 7 => {
                    let fresh = net.tensor(both[1].fetch(source).unwrap().shape(), 0.5);
                    both.iter().for_each(|side| side.feed(source, fresh.clone()).unwrap());
                }
                8 => run_operator(shrink(source)),
                9 | 10 if is_float => run_operator(shrink(&blob)),
                11 => run_operator(OperatorDef::new("Alias", [source], [format!("alias {action}")])),
                12 if seed % 3 == 0 => run_operator(OperatorDef::new("Alias", [&blob], [format!("alias {action}")])),
                _ => {
                    deferred += usize::from(both[0].blob(&blob).unwrap().try_read().is_none());
                    let [found, wanted] = both.each_ref().map(|side| side.fetch(&blob).unwrap());
                    assert_close(&found, &wanted, &format!("seed {seed}, action {action}, {blob}"));
                }
            }
        }
        for blob in both[1].blob_names() {
            let [found, wanted] = both.each_ref().map(|side| side.fetch(&blob).unwrap());
            assert_close(&found, &wanted, &format!("seed {seed}, {blob}"));
        }
    }
    assert!(deferred > 100, "only {deferred} deferred blobs were read");
}

#[test]
fn compiled_models_agree_with_plain_runs() {
    let mut chains = 0;
    for seed in 0..400 {
        let (mut net, data) = Builder::random_net(seed);
        let outputs: Vec<_> = (0..3).map(|_| net.pick(|_| true)).collect();
        let options = Options { outputs: Some(outputs.clone()), threads: 2, ..Options::default() };
        let predict = NetDef { op: net.predict, ..NetDef::default() };
        let model = Model::from_nets(&mut net.init.into_iter().map(Ok), Vec::new(), predict, &options).unwrap();
        // The first run leaves other values in the buffers.
        let mut steps = Vec::new();
        model.run(&[("data", Tensor::zeros(data.dtype(), data.shape()).unwrap())], Some(&mut steps)).unwrap();
        let windows = |kind: &str| kind.matches("Conv").count() + kind.matches("Pool").count();
        chains += steps.iter().filter(|step| windows(&step.kind) > 1).count();
        for (name, found) in outputs.iter().zip(model.run(&[("data", data)], None).unwrap()) {
            assert_close(&found, &net.workspace.fetch(name).unwrap(), &format!("seed {seed}, {name}"));
        }
    }
    assert!(chains > 0, "no net was run in strips");
}
