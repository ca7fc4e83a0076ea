//! Loads a model and runs it from two threads at once, with no Python involved.
//!
//!     cargo run --release --example run_model -- FOLDER
//!
//! The inputs are filled with ones, and a free size is 1 for the batch and 224 otherwise.

use demitasse::{Error, Port, Result, Tensor};

fn ones(port: &Port) -> Result<Tensor> {
    let shape = port.shape.as_ref().ok_or_else(|| Error::new(format!("the net does not tell the shape of {port}")))?;
    let shape: Vec<_> =
        shape.iter().enumerate().map(|(axis, size)| size.unwrap_or(if axis == 0 { 1 } else { 224 })).collect();
    Ok(Tensor::from_slice(&shape, &vec![1f32; shape.iter().product()])?)
}

fn main() -> Result<()> {
    let folder = std::env::args_os().nth(1).ok_or_else(|| Error::new("name the folder that holds the model"))?;
    let model = demitasse::load(folder)?;
    let inputs = model.inputs().iter().map(|port| Ok((port.name.as_str(), ones(port)?))).collect::<Result<Vec<_>>>()?;

    let (first, second) = std::thread::scope(|scope| {
        let other = scope.spawn(|| model.run(inputs.clone()));
        (model.run(inputs.clone()), other.join().expect("a run does not panic"))
    });
    for (name, tensor) in first?.into_iter().chain(second?) {
        let largest = tensor.to_f64s()?.into_iter().enumerate().max_by(|a, b| a.1.total_cmp(&b.1));
        let (position, value) = largest.unwrap_or_default();
        println!("{name}: {tensor}, whose largest value is {value:.4}, at {position}");
    }
    Ok(())
}
