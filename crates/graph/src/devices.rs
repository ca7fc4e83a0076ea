//! Where blobs live, and the copies that bring them to the operators that read them.

use std::collections::{BTreeMap, HashSet};

use demitasse_proto::{DeviceOption, NetDef, OperatorDef, device_type};
use demitasse_runtime::{Error, Registry, Result, ensure};

/// A device, without the seed and the notes that a [`DeviceOption`] also carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DeviceKey {
    /// The CPU, whichever library computes on it.
    Cpu,
    /// An accelerator.
    Other {
        /// One of [`device_type`].
        kind: i32,
        /// Which one of that kind.
        index: i32,
    },
}

impl From<&DeviceOption> for DeviceKey {
    fn from(option: &DeviceOption) -> Self {
        match option.device_type.unwrap_or(device_type::PROTO_CPU) {
            device_type::PROTO_CPU | device_type::PROTO_MKLDNN | device_type::PROTO_IDEEP => Self::Cpu,
            kind => Self::Other { kind, index: option.cuda_gpu_id.unwrap_or(0) },
        }
    }
}

impl From<DeviceKey> for DeviceOption {
    fn from(device: DeviceKey) -> Self {
        match device {
            DeviceKey::Cpu => Self::default(),
            DeviceKey::Other { kind, index } => {
                Self { device_type: Some(kind), cuda_gpu_id: Some(index), ..Self::default() }
            }
        }
    }
}

impl std::fmt::Display for DeviceKey {
    /// As in the names of copies: `cpu` or `cuda_1`.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self::Other { kind, index } = *self else { return f.write_str("cpu") };
        let name = device_type::name(kind).unwrap_or("device").trim_start_matches("PROTO_");
        write!(f, "{}_{index}", name.to_lowercase())
    }
}

/// The device of each input and of each output of an operator.
pub fn blob_devices(registry: &Registry, operator: &OperatorDef) -> Result<[Vec<DeviceOption>; 2]> {
    let declaration = registry.get(operator.kind())?;
    Ok(devices_except(operator, &DeviceOption::default(), declaration.host_inputs, declaration.host_outputs))
}

fn devices_except(
    operator: &OperatorDef,
    inherited: &DeviceOption,
    host_inputs: &[usize],
    host_outputs: &[usize],
) -> [Vec<DeviceOption>; 2] {
    let own = operator.device_option.as_ref().unwrap_or(inherited);
    [(&operator.input, host_inputs), (&operator.output, host_outputs)].map(|(names, on_host)| {
        let device = |position| if on_host.contains(&position) { DeviceOption::default() } else { own.clone() };
        (0..names.len()).map(device).collect()
    })
}

/// Where blobs live after the nets seen so far, and which copies of them are up to date.
#[derive(Clone, Debug, Default)]
pub struct Placement {
    /// The device of each blob.
    pub devices: BTreeMap<String, DeviceOption>,
    /// For a blob and another device, the blob that holds its value there.
    pub copies: BTreeMap<String, BTreeMap<DeviceKey, String>>,
}

impl Placement {
    /// Puts a copy before each operator that reads a blob on another device. A copy serves until the blob is written.
    ///
    /// External inputs that have no device yet are on the CPU. An operator that updates a copy in place goes on
    /// writing the copy. The types in `placeholders` need not be registered, and keep all blobs on their own device.
    pub fn inject_copies(&mut self, registry: &Registry, mut net: NetDef, placeholders: &[String]) -> Result<NetDef> {
        for name in &net.external_input {
            self.devices.entry(name.clone()).or_default();
        }
        let inherited = net.device_option.clone().unwrap_or_default();
        let mut defined: HashSet<_> = net.external_input.iter().cloned().collect();
        for (position, mut operator) in std::mem::take(&mut net.op).into_iter().enumerate() {
            let is_placeholder = placeholders.iter().any(|kind| kind == operator.kind());
            let mut place = |operator: &mut OperatorDef| {
                let declaration = (!is_placeholder).then(|| registry.get(operator.kind())).transpose()?;
                let (inputs, outputs) = declaration.map_or((&[][..], &[][..]), |it| (it.host_inputs, it.host_outputs));
                let [inputs, outputs] = devices_except(operator, &inherited, inputs, outputs);
                let originals = operator.input.clone();
                for (name, wanted) in operator.input.iter_mut().zip(&inputs) {
                    if let Some((copy, copier)) = self.copy_to(name, wanted)? {
                        // A copy that an earlier net made is an input of this one.
                        if defined.insert(copy.clone()) && copier.is_none() {
                            net.external_input.push(copy.clone());
                        }
                        net.op.extend(copier);
                        *name = copy;
                    }
                }
                for (name, device) in operator.output.iter_mut().zip(outputs) {
                    let read_as = originals.iter().position(|input| input == name).map(|input| &operator.input[input]);
                    self.write(name, read_as, device, is_placeholder)?;
                    defined.insert(name.clone());
                }
                Ok(())
            };
            place(&mut operator).map_err(|error: Error| error.in_operator(Some(position), &operator))?;
            net.op.push(operator);
        }
        Ok(net)
    }

    /// The blob to read in place of `name` on a device, if that is not its own, and the operator to make it if needed.
    fn copy_to(&mut self, name: &str, wanted: &DeviceOption) -> Result<Option<(String, Option<OperatorDef>)>> {
        let unplaced = || Error::new(format!("{name:?} is neither an external input nor written earlier"));
        let home = self.devices.get(name).ok_or_else(unplaced)?;
        let from = DeviceKey::from(home);
        let to = DeviceKey::from(wanted);
        if from == to {
            return Ok(None);
        }
        let copies = self.copies.entry(name.into()).or_default();
        if let Some(copy) = copies.get(&to) {
            return Ok(Some((copy.clone(), None)));
        }
        let (kind, device) = match (from, to) {
            (DeviceKey::Cpu, _) => ("CopyCPUToGPU", wanted),
            (_, DeviceKey::Cpu) => ("CopyGPUToCPU", home),
            _ => ("Copy", wanted),
        };
        let copy = format!("{name}_{to}");
        let copier = OperatorDef {
            name: Some(String::new()),
            device_option: Some(device.clone()),
            ..OperatorDef::new(kind, [name], [&copy])
        };
        copies.insert(to, copy.clone());
        self.devices.insert(copy.clone(), wanted.clone());
        Ok(Some((copy, Some(copier))))
    }

    /// Notes a write to `name`, which is redirected if the operator `read_as` a copy of that same blob.
    fn write(
        &mut self,
        name: &mut String,
        read_as: Option<&String>,
        device: DeviceOption,
        may_move: bool,
    ) -> Result<()> {
        let home = self.devices.get(name).map(DeviceKey::from);
        let target = DeviceKey::from(&device);
        match (home.filter(|&home| home != target), read_as.filter(|&copy| copy != name)) {
            (None, _) => _ = self.copies.remove(name),
            (Some(_), Some(copy)) => name.clone_from(copy),
            (Some(home), None) => {
                ensure!(may_move, "it writes {name:?} on {target}, but that blob lives on {home}");
                let copy = format!("{name}_{target}");
                self.copies.insert(name.clone(), BTreeMap::from([(target, copy.clone())]));
                *name = copy;
            }
        }
        self.devices.insert(name.clone(), device);
        Ok(())
    }
}
