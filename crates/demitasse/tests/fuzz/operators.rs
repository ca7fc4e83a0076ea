//! The operators and their gradients, on their examples with other shapes, types, arguments and indices.

use demitasse_ops::registry;
use demitasse_proto::{Argument, OperatorDef};
use demitasse_runtime::{Example, Fact, Grad, Operator, Result, Value, Workspace};
use demitasse_tensor::{DType, Tensor};
use rand::Rng;
use rand::seq::{IndexedMutRandom, IndexedRandom};

use crate::{Random, change_list, float, fuzz, integer, pick, write_case};

/// The examples that a model from a stranger could hold, but for those that may rightly run for ever.
pub fn examples() -> Vec<Example> {
    let declarations = registry().names().into_iter().map(|name| registry().get(&name).unwrap());
    let admitted = declarations.filter(|declaration| !declaration.needs_trust && !declaration.needs_workspace());
    admitted.flat_map(|declaration| declaration.examples().collect::<Vec<_>>()).collect()
}

#[derive(Clone)]
struct Case {
    definition: OperatorDef,
    inputs: Vec<Value>,
}

/// An example, and the operators of its gradient.
fn cases(example: &Example) -> Vec<Case> {
    let (workspace, forward, mut cases) = (Workspace::new(registry()), &example.definition, Vec::new());
    for ((name, input), &quantization) in forward.input.iter().zip(&example.inputs).zip(&example.quantizations) {
        workspace.create_blob(name).set(Value::new(input.clone(), quantization));
    }
    // Each output has the shape of its own gradient.
    let grads: Vec<_> = forward.output.iter().cloned().map(Grad::Dense).collect();
    let declaration = registry().get(forward.kind()).unwrap();
    let backward = (1..=grads.len()).find_map(|count| {
        declaration.differentiate(forward, &[&grads[..count], &vec![Grad::None; grads.len() - count]].concat()).ok()
    });
    for definition in [forward.clone()].into_iter().chain(backward.into_iter().flat_map(|(operators, _)| operators)) {
        let inputs = definition.input.iter().map(|name| Some(workspace.find_blob(name)?.read().clone())).collect();
        let (Some(inputs), Ok(_)) = (inputs, workspace.run_operator_once(definition.clone())) else { break };
        cases.push(Case { definition, inputs });
    }
    cases
}

pub fn change_tensor(random: &mut Random, tensor: &Tensor) -> Result<Tensor> {
    let (mut shape, mut dtype) = (tensor.shape().to_vec(), tensor.dtype());
    match random.random_range(0..6) {
        0 => {
            dtype = pick(random, &[DType::F32, DType::F64, DType::F16, DType::I32, DType::I64, DType::U8, DType::Bool])
        }
        1 | 2 => change_list(random, &mut shape, |random| random.random_range(0..6)),
        // An empty tensor has its other sizes for nothing.
        3 if shape.len() > 1 => {
            let axis = random.random_range(0..shape.len());
            shape[axis] = pick(random, &[1000, 1 << 40]);
            shape[(axis + random.random_range(1..tensor.rank())) % tensor.rank()] = 0;
        }
        _ if tensor.is_empty() => {}
        _ if dtype.is_float() => {
            let mut values = tensor.cast(DType::F32)?;
            values.as_mut_slice()?[random.random_range(0..tensor.len())] = float(random);
            return Ok(values.cast(dtype)?);
        }
        _ => {
            let mut values = tensor.cast(DType::I64)?;
            values.as_mut_slice()?[random.random_range(0..tensor.len())] = integer(random);
            return Ok(values.cast(dtype)?);
        }
    }
    let old = tensor.to_f64s().unwrap_or_default().into_iter().cycle().chain(std::iter::repeat(0.0));
    Ok(Tensor::from_slice(&shape, &old.take(shape.iter().product()).collect::<Vec<_>>())?.cast(dtype)?)
}

pub fn change_argument(random: &mut Random, definition: &mut OperatorDef) {
    let Some(info) = registry().get(definition.kind()).unwrap().arguments().choose(random).cloned() else { return };
    // This one would leave a log in the working directory.
    if info.name == "to_file" {
        return;
    }
    let mut argument = definition.argument(info.name).cloned().unwrap_or_else(|| match random.random_range(0..4) {
        0 => Argument::new(info.name, 0.5),
        1 => Argument::new(info.name, vec![1, 1]),
        _ => Argument::new(info.name, 1),
    });
    match &mut argument {
        Argument { i: Some(value), .. } => *value = integer(random),
        Argument { f: Some(value), .. } => *value = float(random),
        Argument { floats, .. } if !floats.is_empty() => change_list(random, floats, float),
        Argument { ints, .. } => change_list(random, ints, integer),
    }
    definition.arg.retain(|old| old.name != argument.name);
    definition.arg.push(argument);
}

impl Case {
    fn change(&mut self, random: &mut Random) -> Result<()> {
        match (random.random_range(0..12), self.inputs.choose_mut(random)) {
            (0, _) => change_list(random, &mut self.definition.output, |_| "other".into()),
            (1, _) => drop((self.definition.input.pop(), self.inputs.pop())),
            (2..7, Some(input)) => {
                if let Some((tensor, quantization)) = input.parts() {
                    *input = Value::new(change_tensor(random, tensor)?, quantization);
                }
            }
            _ => change_argument(random, &mut self.definition),
        }
        Ok(())
    }
}

#[test]
fn operators() {
    let cases: Vec<_> = examples().iter().flat_map(cases).collect();
    fuzz("operators", 10_000, |random, path| {
        let mut case = pick(random, &cases);
        (0..random.random_range(1..4)).try_for_each(|_| case.change(random))?;
        let inputs: Vec<_> = case.inputs.iter().map(|input| format!("# {:?}\n", input.parts())).collect();
        write_case(path, demitasse_proto::Message::to_text(&case.definition) + &inputs.concat());
        let operator = Operator::new(registry(), case.definition, None)?;
        let facts: Vec<_> = case.inputs.iter().map(Fact::from).collect();
        let inferred = operator.infer(&facts.iter().collect::<Vec<_>>());
        operator.evaluate(case.inputs).and(inferred).map(drop)
    });
}
