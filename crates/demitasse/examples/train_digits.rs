//! Trains a small network on handwritten digits, saves it, loads it again and tests it, with no Python involved.
//!
//!     cargo run --release --example train_digits -- digits.csv.gz [FOLDER]
//!
//! The file is scikit-learn's copy of the UCI optical digits (Alpaydin and Kaynak), in `sklearn/datasets/data`.
//! Each line has 64 pixels from 0 to 16, and then the digit. It may be plain or compressed.

use std::error::Error;
use std::io::Read;

use demitasse::Tensor;
use demitasse::training::{Gradient, Net, Workspace};

type Result<T> = std::result::Result<T, Box<dyn Error>>;
type Digit = (Vec<f32>, i32);

const PIXELS: usize = 64;
const EPOCHS: usize = 30;
const BATCH: usize = 32;

fn read_digits(path: &str) -> Result<Vec<Digit>> {
    let (bytes, mut text) = (std::fs::read(path)?, String::new());
    match bytes[..] {
        [0x1f, 0x8b, ..] => flate2::read::GzDecoder::new(&bytes[..]).read_to_string(&mut text)?,
        _ => bytes.as_slice().read_to_string(&mut text)?,
    };
    let parse = |(index, line): (usize, &str)| -> Result<Digit> {
        match line.split(',').map(|field| field.trim().parse().ok()).collect::<Option<Vec<f32>>>().as_deref() {
            Some([pixels @ .., label]) if pixels.len() == PIXELS => {
                Ok((pixels.iter().map(|pixel| pixel / 16.0).collect(), *label as i32))
            }
            _ => Err(format!("line {} is not {} numbers with commas between them", index + 1, PIXELS + 1).into()),
        }
    };
    text.lines().enumerate().map(parse).collect()
}

fn tensors(digits: &[Digit]) -> Result<(Tensor, Tensor)> {
    let pixels: Vec<_> = digits.iter().flat_map(|(pixels, _)| pixels).copied().collect();
    let labels: Vec<_> = digits.iter().map(|(_, label)| *label).collect();
    Ok((Tensor::from_slice(&[digits.len(), PIXELS], &pixels)?, Tensor::vector(&labels)))
}

/// The net that sets the parameters, and the one that takes a step of Adam on a batch.
fn build() -> Result<(Net, Net)> {
    let (mut init, mut train) = (Net::new("init"), Net::new("digits"));
    for (seed, (layer, inputs, outputs)) in (1..).zip([("hidden", PIXELS as i64, 128), ("logits", 128, 10)]) {
        init.add("XavierFill", &[], &[&format!("{layer}_w")]).with("shape", [outputs, inputs]).seed(seed);
        init.add("ConstantFill", &[], &[&format!("{layer}_b")]).with("shape", [outputs]);
    }
    train.add("FC", &["data", "hidden_w", "hidden_b"], &["hidden"]);
    train.add("Relu", &["hidden"], &["active"]);
    train.add("FC", &["active", "logits_w", "logits_b"], &["logits"]);
    train.add("SoftmaxWithLoss", &["logits", "label"], &["probabilities", "loss"]);
    let gradients = train.differentiate(&["loss"])?;

    init.add("GivenTensorInt64Fill", &[], &["step"]).with("shape", [1]).with("values", [0]);
    train.add("LearningRate", &["step"], &["rate"]).with("base_lr", -0.01).with("policy", "exp").with("gamma", 0.998);
    for parameter in ["hidden_w", "hidden_b", "logits_w", "logits_b"] {
        let Gradient::Dense(gradient) = &gradients[parameter] else { unreachable!("FC has dense gradients") };
        let (moment, squares) = (&format!("{parameter}_moment"), &format!("{parameter}_squares"));
        init.add("ConstantFill", &[parameter], &[moment]);
        init.add("ConstantFill", &[parameter], &[squares]);
        train.add("Adam", &[parameter, moment, squares, gradient, "rate", "step"], &[parameter, moment, squares]);
    }
    train.add("Iter", &["step"], &["step"]);
    Ok((init, train))
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let path = arguments.next().ok_or("name the file that holds the digits")?;
    let folder = arguments.next().unwrap_or_else(|| "digits_model".into());
    let (mut training, mut held_out) = (Vec::new(), Vec::new());
    for (index, digit) in read_digits(&path).map_err(|error| format!("{path}: {error}"))?.into_iter().enumerate() {
        if index % 5 == 0 { &mut held_out } else { &mut training }.push(digit);
    }

    let ((init, train), workspace) = (build()?, Workspace::new());
    let feed = |digits: &[Digit]| -> Result<()> {
        let (data, labels) = tensors(digits)?;
        Ok(workspace.feed("data", data).and_then(|()| workspace.feed("label", labels))?)
    };
    workspace.bind(&init)?.run()?;
    feed(&training)?;
    let step = workspace.bind(&train)?;
    for epoch in 1..=EPOCHS {
        let mut total = 0.0;
        for batch in training.chunks(BATCH) {
            feed(batch)?;
            step.run()?;
            total += workspace.fetch("loss")?.as_slice::<f32>()?[0] * batch.len() as f32;
        }
        println!("epoch {epoch:2}: loss {:.4}", total / training.len() as f32);
        // Moves the borders between the batches.
        training.rotate_left(epoch.min(held_out.len() / 2));
    }
    workspace.save(&folder, &train, &["data"], &["logits"])?;

    let outputs = demitasse::load(&folder)?.run([("data", tensors(&held_out)?.0)])?;
    let is_right = |(logits, (_, label)): &(&[f32], &Digit)| {
        (0..).zip(*logits).max_by(|a, b| a.1.total_cmp(b.1)).is_some_and(|(best, _)| best == *label)
    };
    let right = outputs["logits"].as_slice::<f32>()?.chunks(10).zip(&held_out).filter(is_right).count();
    println!("saved in {folder}; held-out accuracy {:.1}%", 100.0 * right as f32 / held_out.len() as f32);
    Ok(())
}
