//! Operators that run other nets.

mod containers;
mod diagnostics;
mod scope;
pub(crate) mod subnet;

use demitasse_proto::NetDef;
use demitasse_runtime::{Arguments, Blob, Net, Registry, Result, WorkspaceCall, ensure, interrupt, truth};
use demitasse_tensor::{DType, Tensor};

use self::subnet::{LazyNet, enclosure, tensor};
use crate::support::roles::DeclareRoles;
use crate::support::rows;

#[derive(Arguments)]
struct If {
    then_net: NetDef,
    else_net: Option<NetDef>,
    #[state]
    bound: [LazyNet; 2],
}

fn holds(call: &WorkspaceCall<'_>) -> Result<bool> {
    truth(&tensor(call, 0)?, &call.definition.input[0])
}

impl If {
    fn run(&self, call: &WorkspaceCall<'_>) -> Result<()> {
        match (holds(call)?, &self.else_net) {
            (true, _) => self.bound[0].run(call.workspace, &self.then_net),
            (false, Some(net)) => self.bound[1].run(call.workspace, net),
            (false, None) => Ok(()),
        }
    }
}

#[derive(Arguments)]
struct While {
    loop_net: NetDef,
    cond_net: Option<NetDef>,
    #[state]
    bound: [LazyNet; 2],
}

impl While {
    fn run(&self, call: &WorkspaceCall<'_>) -> Result<()> {
        let interrupt = interrupt::current();
        loop {
            interrupt.check()?;
            self.cond_net.iter().try_for_each(|net| self.bound[0].run(call.workspace, net))?;
            if !holds(call)? {
                return Ok(());
            }
            self.bound[1].run(call.workspace, &self.loop_net)?;
        }
    }
}

#[derive(Arguments)]
struct ONNXWhile {
    body: NetDef,
    #[default(false)]
    has_trip_count: bool,
    #[default(false)]
    has_cond: bool,
    #[default(false)]
    disable_scopes: bool,
    #[default(-1)]
    num_loop_carried_deps: i64,
}

fn single_integer(tensor: &Tensor, name: &str) -> Result<i64> {
    ensure!(tensor.len() == 1, "{name:?} is {tensor}, but one value is wanted");
    Ok(tensor.cast(DType::I64)?.to_vec()?[0])
}

/// The values of all passes along the first axis, which is added unless each already has one of size one.
fn collected(passes: &[Tensor]) -> Result<Tensor> {
    match passes.first().map(Tensor::shape) {
        None => Ok(Tensor::vector::<i32>(&[])),
        Some([1, ..]) => rows::join(passes),
        Some(_) => rows::stack(passes),
    }
}

impl ONNXWhile {
    fn run(&self, call: &WorkspaceCall<'_>) -> Result<()> {
        let inputs = &self.body.external_input;
        let outputs = &self.body.external_output;
        let carried = usize::try_from(self.num_loop_carried_deps).unwrap_or(call.inputs.len() - 2);
        ensure!(
            call.inputs.len().min(inputs.len()) >= 2 + carried && outputs.len() > carried.max(call.outputs.len()),
            "the body takes {inputs:?} and gives {outputs:?}, but must take the pass, the condition and {carried} \
             carried values, and give the condition and a value for each output"
        );
        let inputs = &inputs[..2 + carried];
        let workspace =
            if self.disable_scopes { call.workspace.clone() } else { enclosure(call.workspace, &self.body, inputs).0 };
        let blobs: Vec<Blob> = inputs.iter().map(|name| workspace.create_blob(name)).collect();
        let net = Net::new(&workspace, self.body.clone())?;

        let names = &call.definition.input;
        let limit = if self.has_trip_count { single_integer(&tensor(call, 0)?, &names[0])? } else { i64::MAX };
        // The condition, and then the carried values.
        let mut values = (1..2 + carried).map(|input| tensor(call, input)).collect::<Result<Vec<_>>>()?;
        let mut scanned = vec![Vec::new(); outputs.len() - 1 - carried];
        for pass in 0..limit {
            interrupt::current().check()?;
            if self.has_cond && single_integer(&values[0], &outputs[0])? == 0 {
                break;
            }
            blobs
                .iter()
                .zip([Tensor::scalar(pass)].into_iter().chain(values))
                .for_each(|(blob, value)| blob.set(value));
            net.run()?;
            values = outputs.iter().map(|name| workspace.fetch(name)).collect::<Result<_>>()?;
            scanned.iter_mut().zip(values.split_off(1 + carried)).for_each(|(passes, value)| passes.push(value));
        }
        let scanned = scanned
            .iter()
            .zip(&outputs[1 + carried..])
            .map(|(passes, name)| collected(passes).map_err(|error| error.within(name)));
        let results = values.into_iter().skip(1).map(Ok).chain(scanned);
        call.outputs.iter().zip(results).try_for_each(|(blob, result)| blob.feed(result?))
    }
}

pub(crate) fn register(ops: &Registry) {
    ops.declare::<If>("Runs `then_net` if the condition holds, and otherwise `else_net`, in the same workspace.")
        .inputs("condition, read?...")
        .outputs("written?...")
        .inline_nets()
        .branches()
        .run_in_workspace(If::run);

    ops.declare::<While>("Runs `loop_net` for as long as the condition holds, and `cond_net` before each look at it.")
        .inputs("condition, read?...")
        .outputs("written?...")
        .inline_nets()
        .run_in_workspace(While::run);

    ops.declare::<ONNXWhile>(
        "ONNX's `Loop`: `body` turns the pass, the condition and the carried values into the next condition, the next \
         carried values, and values that are collected from all passes.",
    )
    .inputs("trip_count, condition, carried?...")
    .outputs("carried_and_collected?...")
    .whole_workspace_if(|op| op.disable_scopes)
    .run_in_workspace(ONNXWhile::run);

    ops.declare_as::<()>("onnx::Loop", "A loop of an ONNX model. The model's graph holds its body, and runs it.")
        .inputs("limit, condition, carried?...")
        .outputs("carried_and_scanned?...")
        .impure();

    containers::register(ops);
    diagnostics::register(ops);
    scope::register(ops);
}
