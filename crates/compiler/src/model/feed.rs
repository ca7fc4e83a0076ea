//! Sorts the tensors that a caller feeds by what they are to the model.

use std::collections::HashMap;
use std::sync::Arc;

use demitasse_ir::{Graph, ValueId};
use demitasse_runtime::{Error, Fact, Result, Sequence, Value, ensure, fail};
use demitasse_tensor::{Device, Tensor, sharing};

use super::{Compiled, Format, Model, Role, Weight};
use crate::program::{Program, Target};

/// The feeds of one call.
#[derive(Default)]
pub(super) struct Feeds<'a> {
    pub variables: HashMap<ValueId, Value>,
    pub weights: HashMap<ValueId, Tensor>,
    pub pinned: Vec<(&'a str, &'a Tensor)>,
}

impl Weight {
    fn to_value(&self) -> Result<Value> {
        match self {
            Self::Plain(value) => Ok(value.clone()),
            Self::Packed(unpack) => Ok(unpack()?.into()),
        }
    }
}

impl Compiled {
    pub fn new(graph: &Graph, weights: HashMap<ValueId, Value>, target: &Arc<Target>) -> Result<Self> {
        let mut graph = graph.clone();
        for (&source, value) in &weights {
            graph.facts[source] = Fact::from(value);
        }
        let mut weights: HashMap<_, _> =
            weights.into_iter().map(|(source, value)| (source, Weight::Plain(value))).collect();
        let program = Program::new(graph, target.clone(), &mut |source, packed| {
            weights.entry(source).and_modify(|weight| *weight = Weight::Packed(packed));
        })?;
        Ok(Self { weights, program })
    }

    /// The weights as they were given.
    pub fn plain_weights(&self) -> Result<HashMap<ValueId, Value>> {
        self.weights.iter().map(|(&source, weight)| Ok((source, weight.to_value()?))).collect()
    }

    fn holds(&self, weight: ValueId, tensor: &Tensor) -> bool {
        let value = self.weights.get(&weight).and_then(|weight| weight.to_value().ok());
        value.as_ref().and_then(Value::parts).is_some_and(|(held, _)| held == tensor)
    }
}

pub(super) fn inlined_error(name: &str) -> Error {
    Error::unsupported(format!("{name:?} cannot be fed, because its value in the ONNX file was built into the model"))
        .help("remove its initializer from the file, which makes it an ordinary input")
}

fn description(value: &Value) -> String {
    const MAX_LISTED: usize = 8;
    let Some(sequence) = value.as_object::<Sequence>() else { return value.to_string() };
    let listed: Vec<_> = sequence.tensors().iter().take(MAX_LISTED).map(Tensor::to_string).collect();
    let more = if sequence.length() > MAX_LISTED { " and more" } else { "" };
    format!("a sequence of {}{more}", listed.join(", "))
}

impl Model {
    pub(super) fn role(&self, name: &str) -> Result<Role> {
        self.roles.get(name).copied().ok_or_else(|| {
            let error = match self.graph.blob(name) {
                Some(_) => Error::new(format!(
                    "{name:?} is written by the net before it is read, so feeding it would do nothing"
                )),
                None => Error::new(format!("the model has no blob {name:?}")).suggest(name, self.roles.keys()),
            };
            let inputs: Vec<_> = self.inputs.iter().map(|input| &input.name).collect();
            error.note(format!("its inputs are {inputs:?}"))
        })
    }

    fn check_against_port(&self, name: &str, value: &Value) -> Result<()> {
        if let Some(port) = self.inputs.iter().find(|port| self.format == Format::Onnx && port.name == name) {
            ensure!(port.admits(value), "{name:?} is {}, but the model declares {port}", description(value));
        }
        Ok(())
    }

    /// Adds the sequences and the empty optionals of one call to its variables.
    pub(super) fn add_containers(&self, containers: &[(&str, Value)], feeds: &mut Feeds<'_>) -> Result<()> {
        for (name, value) in containers {
            self.check_against_port(name, value)?;
            match self.role(name)? {
                Role::Variable(source) => _ = feeds.variables.insert(source, value.clone()),
                Role::Unused => {}
                _ => fail!("{name:?} is {value}, but a tensor is wanted"),
            }
        }
        Ok(())
    }

    pub(super) fn sort_feeds<'a>(&self, feeds: &'a [(&str, Tensor)]) -> Result<Feeds<'a>> {
        let mut sorted = Feeds::default();
        for (name, tensor) in feeds {
            self.check_against_port(name, &tensor.clone().into())?;
            match self.role(name)? {
                Role::Variable(source) => _ = sorted.variables.insert(source, tensor.contiguous()?.into()),
                Role::Weight(source) => _ = sorted.weights.insert(source, tensor.to(Device::Cpu)?),
                Role::Inlined(source) => {
                    let tensor = tensor.to(Device::Cpu)?;
                    if !self.compiled.lock().holds(source, &tensor) {
                        return Err(inlined_error(name));
                    }
                }
                Role::Pinned => sorted.pinned.push((name, tensor)),
                Role::Unused => {}
            }
        }
        Ok(sorted)
    }

    /// A copy of the weight of that name as it is now, or `None` if the blob is no weight that can be fed.
    pub fn weight(&self, name: &str) -> Result<Option<Tensor>> {
        let Some(Role::Weight(source)) = self.roles.get(name) else { return Ok(None) };
        let value = self.compiled.lock().weights[source].to_value()?;
        Ok(Some(value.tensor(name)?.deep_copy()?))
    }

    /// Gives weights new values, as feeding them to a run does.
    pub fn set_weights(&self, weights: &[(&str, Tensor)]) -> Result<()> {
        let feeds = self.sort_feeds(weights)?;
        let mut compiled = self.compiled.lock();
        *compiled = self.with_weights(&compiled, &feeds.weights)?;
        Ok(())
    }

    /// What `current` becomes with these weights. It is compiled again only if one of them differs.
    pub(super) fn with_weights(
        &self,
        current: &Arc<Compiled>,
        fed: &HashMap<ValueId, Tensor>,
    ) -> Result<Arc<Compiled>> {
        let changed: Vec<_> = fed.iter().filter(|&(&source, tensor)| !current.holds(source, tensor)).collect();
        if changed.is_empty() {
            return Ok(current.clone());
        }
        let mut weights = current.plain_weights()?;
        for (&source, tensor) in changed {
            weights.insert(source, sharing::snapshot(tensor)?.into());
        }
        Ok(Arc::new(Compiled::new(&self.graph, weights, &self.target)?))
    }

    /// Gives each variable that was not fed the value that is remembered for it, and returns those variables.
    pub(super) fn complete(
        &self,
        values: &mut HashMap<ValueId, Value>,
        remembered: &HashMap<ValueId, Value>,
    ) -> Result<Vec<ValueId>> {
        let unfed: Vec<_> = self.variables.iter().copied().filter(|variable| !values.contains_key(variable)).collect();
        for variable in &unfed {
            let missing = || Error::new(format!("the input {:?} was not fed", self.graph.names[*variable]));
            let is_optional = self.graph.facts[*variable].is_optional();
            let value = remembered.get(variable).cloned().or(is_optional.then_some(Value::Empty));
            values.insert(*variable, value.ok_or_else(missing)?);
        }
        Ok(unfed)
    }
}
