//! Copies of a net, or of a part of it, with blobs renamed.

use std::collections::{HashMap, HashSet};

use demitasse_proto::{NetDef, OperatorDef, string_from_bytes, string_to_bytes};
use demitasse_runtime::{Error, Result, fail};

use crate::ssa::{self, Versioned};

/// New names of blobs, by their old ones. Blobs that are not listed keep theirs.
pub type Renames = HashMap<String, String>;

fn rename_all(names: &mut [String], renames: &Renames) {
    for name in names {
        if let Some(new) = renames.get(name) {
            name.clone_from(new);
        }
    }
}

/// Renames blobs throughout a net, and in the nets that its operators hold.
pub fn rename_blobs(net: &mut NetDef, renames: &Renames) {
    rename_all(&mut net.external_input, renames);
    rename_all(&mut net.external_output, renames);
    net.op.iter_mut().for_each(|operator| rename_in_operator(operator, renames));
}

fn rename_in_operator(operator: &mut OperatorDef, renames: &Renames) {
    for names in [&mut operator.input, &mut operator.output, &mut operator.control_input] {
        rename_all(names, renames);
    }
    // The net in a `Do` has a workspace, and so names, of its own.
    if operator.kind() == "Do" {
        return;
    }
    let links_by_name = operator.kind().starts_with("RecurrentNetwork");
    for argument in &mut operator.arg {
        argument.n.iter_mut().for_each(|net| rename_blobs(net, renames));
        if links_by_name {
            let is_timestep = argument.name() == "timestep";
            for name in argument.strings.iter_mut().chain(argument.s.as_mut().filter(|_| is_timestep)) {
                if let Some(new) = renames.get(&string_from_bytes(name)) {
                    *name = string_to_bytes(new).into_owned();
                }
            }
        }
    }
}

/// A copy of the operators at `positions`, with blobs renamed.
///
/// With `update_external_blobs`, its external inputs become the blobs that it reads before writing them, and its
/// external outputs those that it writes without reading them afterwards.
pub fn clone_net(net: &NetDef, positions: &[usize], renames: &Renames, update_external_blobs: bool) -> Result<NetDef> {
    let operator = |&position: &usize| {
        let missing = || Error::new(format!("there is no operator {position} among the net's {}", net.op.len()));
        net.op.get(position).cloned().ok_or_else(missing)
    };
    let mut clone = NetDef { op: positions.iter().map(operator).collect::<Result<_>>()?, ..header(net) };
    rename_blobs(&mut clone, renames);
    if update_external_blobs {
        clone.external_input = ssa::free_inputs(&clone.op).into_iter().map(Into::into).collect();
        clone.external_output = ssa::unread_outputs(&clone.op).into_iter().map(Into::into).collect();
    }
    Ok(clone)
}

/// A copy of a net without its operators, since those can hold all of a model's weights.
fn header(net: &NetDef) -> NetDef {
    NetDef {
        name: net.name.clone(),
        op: Vec::new(),
        r#type: net.r#type.clone(),
        num_workers: net.num_workers,
        device_option: net.device_option.clone(),
        arg: net.arg.clone(),
        external_input: net.external_input.clone(),
        external_output: net.external_output.clone(),
        partition_info: net.partition_info.clone(),
        unknown: net.unknown.clone(),
    }
}

/// The part of a net that computes some blobs from others, and the names that a copy of it takes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct PartialClone {
    pub positions: Vec<usize>,
    pub renames: Renames,
    pub external_inputs: Vec<String>,
    pub external_outputs: Vec<String>,
}

impl PartialClone {
    /// Finds the operators between the last values of `inputs` and of `outputs`.
    ///
    /// Each input is paired with its new name. What the part computes gets `prefix`, and what else it reads, such as
    /// weights, keeps its name and so is shared.
    pub fn new(net: &NetDef, prefix: &str, inputs: &[(String, String)], outputs: &[String]) -> Result<Self> {
        let mut versions = net.external_input.iter().map(|name| (name.as_str(), 0)).collect();
        let assignments = ssa::assignments(&net.op, &mut versions);
        let last = |name: &String| -> Result<Versioned> {
            let found = versions.get_key_value(name.as_str()).map(|(&name, &version)| (name, version));
            found.ok_or_else(|| Error::new(format!("the net has no blob {name:?}")).suggest(name, versions.keys()))
        };
        let given = inputs.iter().map(|(old, _)| last(old)).collect::<Result<Vec<_>>>()?;
        let needed =
            ssa::operators_between(&assignments, &given, &outputs.iter().map(last).collect::<Result<Vec<_>>>()?);
        if let Some(&position) = needed.intersection(&ssa::operators_between(&assignments, &[], &given)).next() {
            fail!("the outputs need operator {position} ({}), which also leads to an input", net.op[position].kind());
        }

        let free = ssa::free_inputs(needed.iter().map(|&position| &net.op[position]));
        let shared: HashSet<_> = free.iter().collect();
        let computed = versions.keys().filter(|name| !shared.contains(name));
        let mut renames: Renames = computed.map(|name| (name.to_string(), format!("{prefix}{name}"))).collect();
        renames.extend(inputs.iter().cloned());

        let unbound = free.iter().filter(|&&name| !renames.contains_key(name)).map(|&name| name.to_owned());
        let external_inputs = inputs.iter().map(|(_, new)| new.clone()).chain(unbound).collect();
        let mut external_outputs = outputs.to_vec();
        rename_all(&mut external_outputs, &renames);
        Ok(Self { positions: needed.into_iter().collect(), renames, external_inputs, external_outputs })
    }

    /// Makes the copy.
    pub fn apply(self, net: &NetDef) -> Result<NetDef> {
        let clone = clone_net(net, &self.positions, &self.renames, false)?;
        Ok(NetDef { external_input: self.external_inputs, external_output: self.external_outputs, ..clone })
    }
}
