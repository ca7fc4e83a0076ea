//! Softmax over a tree of classes. Each node has a row of weights for each of its branches.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::ops::Range;

use demitasse_kernels::math::{axpy, dot, softmax};
use demitasse_proto::{Argument, HierarchyProto, Message, NodeProto, TreeProto};
use demitasse_runtime::Port::{In, InGrad, Out, OutGrad};
use demitasse_runtime::{Arguments, Call, Error, Example, FromArgument, Registry, Result, ensure};
use demitasse_tensor::{ByteString, DType, Dim, collect_vec, filled_vec};

use crate::nn::softmax::LEAST_PROBABILITY;
use crate::support::indices::Indices;
use crate::support::inputs::{expect_count, rows_and_width};
use crate::support::ordering::maximum;

/// The rows of a node, and which of its branches leads on.
type Turn = (Range<usize>, usize);

/// For each class, the turns from the root to it.
struct Paths(HashMap<i64, Vec<Turn>>);

impl FromArgument for Paths {
    const KIND: &'static str = "a serialized HierarchyProto";

    fn read(argument: &Argument) -> Option<Self> {
        let number = |value: Option<i32>| usize::try_from(value.unwrap_or(0)).ok();
        let paths = HierarchyProto::decode(argument.s.as_ref()?).ok()?.paths.into_iter().map(|path| {
            let turns = path.path_nodes.iter().map(|node| {
                let first = number(node.index)?;
                let count = number(node.length)?;
                let target = number(node.target)?;
                (target < count).then_some((first..first + count, target))
            });
            Some((path.word_id.unwrap_or(0).into(), turns.collect::<Option<_>>()?))
        });
        paths.collect::<Option<_>>().map(Self)
    }
}

struct Tree(NodeProto);

impl FromArgument for Tree {
    const KIND: &'static str = "a serialized TreeProto";

    fn read(argument: &Argument) -> Option<Self> {
        TreeProto::decode(argument.s.as_ref()?).ok()?.root_node.map(Self)
    }
}

/// The first three inputs: the examples, the weights and the bias.
struct Layer<'a> {
    x: &'a [f32],
    weights: &'a [f32],
    bias: &'a [f32],
    batch: usize,
    width: usize,
}

impl<'a> Layer<'a> {
    fn new(call: &Call<'a>) -> Result<Self> {
        let x = call.input::<f32>(0)?;
        let weights = call.input::<f32>(1)?.data;
        let bias = call.input::<f32>(2)?.data;
        let (batch, width) = if x.shape.len() > 1 { rows_and_width(call, 0)? } else { (1, x.len()) };
        expect_count(call, 1, bias.len() * width)?;
        Ok(Self { x: x.data, weights, bias, batch, width })
    }

    fn row(&self, row: usize) -> Range<usize> {
        row * self.width..(row + 1) * self.width
    }

    fn check(&self, rows: &Range<usize>) -> Result<()> {
        ensure!(rows.end <= self.bias.len(), "a node has the rows {rows:?}, but there are {}", self.bias.len());
        Ok(())
    }

    /// The logits of a node's branches for one example, and then their probabilities.
    fn decide(&self, example: usize, rows: Range<usize>) -> Result<Vec<f32>> {
        self.check(&rows)?;
        let mut values: Vec<_> =
            rows.map(|row| dot(&self.x[self.row(example)], &self.weights[self.row(row)]) + self.bias[row]).collect();
        let count = values.len();
        values.resize(2 * count, 0.0);
        let (logits, probabilities) = values.split_at_mut(count);
        softmax(logits, probabilities, count.max(1));
        Ok(values)
    }
}

fn surprise(probability: f32) -> f32 {
    -maximum(probability, LEAST_PROBABILITY).ln()
}

#[derive(Arguments)]
struct HSoftmax {
    hierarchy: Paths,
}

impl HSoftmax {
    /// Each turn of each example's path.
    fn turns(&self, call: &Call<'_>, batch: usize) -> Result<Vec<(usize, &Turn)>> {
        expect_count(call, 3, batch)?;
        let mut turns = Vec::new();
        for (example, label) in call.integers(3)?.iter().enumerate() {
            let path =
                self.hierarchy.0.get(label).ok_or_else(|| Error::new(format!("the hierarchy has no class {label}")))?;
            turns.extend(path.iter().map(|turn| (example, turn)));
        }
        Ok(turns)
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let layer = Layer::new(call)?;
        let mut saved = Vec::new();
        let losses = call.output::<f32>(0, [layer.batch])?;
        losses.fill(0.0);
        for (example, (rows, target)) in self.turns(call, layer.batch)? {
            let values = layer.decide(example, rows.clone())?;
            losses[example] += surprise(values[rows.len() + target]);
            saved.extend(values);
        }
        call.output_vector(1, &saved)
    }

    fn run_backward(&self, call: &Call<'_>) -> Result<()> {
        let layer = Layer::new(call)?;
        let turns = self.turns(call, layer.batch)?;
        expect_count(call, 4, turns.iter().map(|(_, (rows, _))| 2 * rows.len()).sum())?;
        expect_count(call, 5, layer.batch)?;
        let zeros = |index| call.output::<f32>(index, call.shape(index)?).map(|y| (y.fill(0.0), y).1);
        let [dx, dweights, dbias] = [zeros(0)?, zeros(1)?, zeros(2)?];
        let dy = call.input::<f32>(5)?;
        let mut saved = call.input::<f32>(4)?.data;
        for (example, (rows, target)) in turns {
            layer.check(rows)?;
            for (branch, (row, probability)) in rows.clone().zip(&saved[rows.len()..]).enumerate() {
                let slope = dy[example] * (probability - f32::from(branch == *target));
                axpy(slope, &layer.weights[layer.row(row)], &mut dx[layer.row(example)]);
                axpy(slope, &layer.x[layer.row(example)], &mut dweights[layer.row(row)]);
                dbias[row] += slope;
            }
            saved = &saved[2 * rows.len()..];
        }
        Ok(())
    }
}

#[derive(Arguments)]
struct HSoftmaxSearch {
    tree: Tree,
    #[default(0.01)]
    beam: f32,
    #[name("topN")]
    #[default(5)]
    count: usize,
}

impl HSoftmaxSearch {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let layer = Layer::new(call)?;
        let shape = [layer.batch, self.count];
        let mut places = call.output::<ByteString>(0, shape)?.iter_mut().zip(call.output::<f32>(1, shape)?);
        for example in 0..layer.batch {
            let mut open = vec![(&self.tree.0, 0.0)];
            let mut found = Vec::new();
            while let Some((node, score)) = open.pop() {
                let first = node.offset.unwrap_or(0) as u32 as usize;
                let count = node.children.len() + node.word_ids.len();
                let values = layer.decide(example, first..first + count)?;
                for (branch, cost) in
                    values[count..].iter().copied().map(surprise).enumerate().filter(|entry| entry.1 < self.beam)
                {
                    let child = node.children.get(branch);
                    let word = || node.word_ids[branch - node.children.len()].to_string();
                    found.push((child.map_or_else(word, |child| child.name.clone().unwrap_or_default()), score + cost));
                    open.extend(child.map(|child| (child, score + cost)));
                }
            }
            found.sort_by(|a, b| a.1.total_cmp(&b.1));
            found.resize_with(self.count, Default::default);
            found
                .into_iter()
                .zip(&mut places)
                .for_each(|(entry, (name, score))| (*name, *score) = (entry.0.into(), entry.1));
        }
        Ok(())
    }
}

#[derive(Arguments)]
struct HuffmanTreeHierarchy {
    num_classes: usize,
}

/// Gives each node its first row, parents before their children, and returns the next free one.
fn number_rows(node: &mut NodeProto, first: i32) -> i32 {
    node.offset = Some(first);
    let next = first + (node.children.len() + node.word_ids.len()) as i32;
    node.children.iter_mut().fold(next, |next, child| number_rows(child, next))
}

impl HuffmanTreeHierarchy {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let classes = self.num_classes;
        ensure!((2..1 << 30).contains(&classes), "num_classes is {classes}, but a tree needs two or more");
        let mut nodes = filled_vec(classes - 1, NodeProto::default())?;
        let mut counts = filled_vec(classes, 0usize)?;
        Indices::below(call, 0, classes)?.iter().for_each(|label| counts[label] += 1);
        // A number below `classes` is a class, and any other is an inner node.
        let mut rarest = BinaryHeap::from(collect_vec(counts.into_iter().zip(0..classes).map(Reverse))?);
        for parent in 0..nodes.len() {
            let mut node = NodeProto::default();
            let mut total = 0;
            for Reverse((count, number)) in [rarest.pop(), rarest.pop()].into_iter().flatten() {
                total += count;
                match number.checked_sub(classes) {
                    Some(inner) => node.children.push(std::mem::take(&mut nodes[inner])),
                    None => node.word_ids.push(number as i32),
                }
            }
            rarest.push(Reverse((total, classes + parent)));
            nodes[parent] = node;
        }
        let mut root = nodes.pop().unwrap_or_default();
        number_rows(&mut root, 0);
        call.output::<ByteString>(0, [1usize])?[0] =
            TreeProto { root_node: Some(root), ..TreeProto::default() }.encode();
        Ok(())
    }
}

/// An example of a layer with five rows, and a message in the text format as one argument.
fn example<M: Message>(example: Example, name: &str, text: &str) -> Example {
    let message = M::from_text(text).expect("an example is well formed").encode();
    example.floats(&[2, 3]).floats(&[5, 3]).floats(&[5]).with(name, demitasse_proto::string_from_bytes(&message))
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<HSoftmax>(
        "For each example, the negative log-probability of the path through the tree to its class.",
    )
    .inputs("X, W, b, labels")
    .outputs("loss, saved")
    .run(HSoftmax::run)
    .shape(|_, facts| {
        facts.set(1, DType::F32, [Dim::UNKNOWN])?;
        facts.set(0, DType::F32, [demitasse_tensor::Extents::volume(facts.dims(3)?)])
    })
    .gradient_operator(&[In(0), In(1), In(2), In(3), Out(1), OutGrad(0)], &[InGrad(0), InGrad(1), InGrad(2)])
    .example(|e| {
        let paths = "paths { word_id: 0 path_nodes { length: 2 target: 1 } } \
                         paths { word_id: 1 path_nodes { length: 2 } path_nodes { index: 2 length: 3 target: 2 } }";
        example::<HierarchyProto>(e, "hierarchy", paths).values(&[2], &[1, 0])
    });
    ops.declare_as::<HSoftmax>(
        "HSoftmaxGradient",
        "The gradient of `HSoftmax`. A fourth output, Caffe2's scratch space, is not written.",
    )
    .inputs("X, W, b, labels, saved, dloss")
    .outputs("dX, dW, db, scratch?")
    .run(HSoftmax::run_backward)
    .shape_like(&[0, 1, 2]);

    ops.declare::<HSoftmaxSearch>(
        "The likeliest nodes and classes, among those that no turn costs more than `beam` to reach.",
    )
    .inputs("X, W, b")
    .outputs("names, scores")
    .run(HSoftmaxSearch::run)
    .shape(|op, facts| {
        let shape = [Dim::UNKNOWN, op.count.into()];
        facts.set(0, DType::String, shape).and(facts.set(1, DType::F32, shape))
    })
    .no_gradient()
    .example(|e| {
        let tree = "root_node { name: 'root' offset: 0 word_ids: 0 children { name: 'rest' offset: 2 word_ids: 1 word_ids: 2 word_ids: 3 } }";
        example::<TreeProto>(e, "tree", tree).with("beam", 3.0)
    });

    ops.declare::<HuffmanTreeHierarchy>("A serialized `TreeProto` in which frequent labels lie near the root.")
        .inputs("labels")
        .run(HuffmanTreeHierarchy::run)
        .shape(|_, facts| facts.set(0, DType::String, [1usize]))
        .no_gradient()
        .example(|e| e.values(&[4], &[2i64, 0, 2, 1]).with("num_classes", 3));
}
