//! Operators run in place and on dirty outputs, and answer bad input with an error.

use demitasse_runtime::ensure;
use demitasse_tensor::{DType, Tensor};

use super::{run, seeded, sweep, tensors};

#[test]
fn running_in_place_or_again_changes_nothing() {
    sweep(|declaration, example| {
        if !declaration.is_pure {
            return Ok(());
        }
        let definition = &example.definition;
        let workspace = run(example, definition, &example.inputs)?;
        let wanted = tensors(&workspace, &definition.output);
        for (name, mut dirty) in
            definition.output.iter().zip(&wanted).filter_map(|(name, output)| Some((name, output.clone()?)))
        {
            dirty.as_mut_bytes().into_iter().for_each(|bytes| bytes.fill(0x55));
            workspace.feed(name, dirty)?;
        }
        workspace.run_operator_once(definition.clone())?;
        ensure!(tensors(&workspace, &definition.output) == wanted, "the result depends on what the outputs held");
        for (output, name) in
            (0..wanted.len()).flat_map(|output| definition.input.iter().map(move |name| (output, name)))
        {
            let mut in_place = definition.clone();
            in_place.output[output] = name.clone();
            let found = tensors(&run(example, &in_place, &example.inputs)?, &in_place.output);
            ensure!(
                wanted[output].is_none() || found == wanted,
                "writing output {output} over {name} changes the result"
            );
        }
        Ok(())
    });
}

#[test]
fn wrong_inputs_are_errors_and_not_panics() {
    sweep(|_, example| {
        for (position, input) in example.inputs.iter().enumerate() {
            let mut shapes = vec![vec![], vec![0], vec![1], [input.shape(), &[2]].concat()];
            for (axis, size) in (0..input.rank()).flat_map(|axis| [(axis, 0), (axis, input.shape()[axis] + 1)]) {
                shapes.push(input.shape().to_vec());
                shapes.last_mut().unwrap()[axis] = size;
            }
            let mut changes: Vec<_> = shapes.iter().map(|shape| Tensor::zeros(input.dtype(), shape).unwrap()).collect();
            changes.extend([DType::U8, DType::String].map(|dtype| Tensor::zeros(dtype, input.shape()).unwrap()));
            if input.dtype().is_integer() {
                // The large one is beyond any index here, and still cheap as the size of every axis.
                changes.extend([-7, 40].map(|value| {
                    Tensor::from_slice(input.shape(), &vec![value; input.len()]).unwrap().cast(input.dtype()).unwrap()
                }));
            }
            for change in changes {
                let mut inputs = example.inputs.clone();
                inputs[position] = change;
                let error =
                    run(example, &example.definition, &inputs).err().map(|error| error.to_string()).unwrap_or_default();
                ensure!(!error.contains("internal error"), "{error}");
            }
        }
        Ok(())
    });
}

#[test]
fn wrong_arguments_are_errors_and_not_panics() {
    sweep(|declaration, example| {
        // `to_file` would leave a log in the working directory.
        for name in declaration.arguments().iter().map(|argument| argument.name).filter(|&name| name != "to_file") {
            let given = example.definition.argument(name).map_or(0, |argument| argument.ints.len());
            for value in [i64::MIN, -7, 0, 40] {
                let list = vec![value; given.max(1)];
                for definition in [seeded(example).with(name, value), seeded(example).with(name, list)] {
                    let error = run(example, &definition, &example.inputs).err().map(|error| error.to_string());
                    let fault = error.filter(|error| error.contains("internal error"));
                    ensure!(fault.is_none(), "with {name}={value}: {}", fault.unwrap_or_default());
                }
            }
        }
        Ok(())
    });
}
