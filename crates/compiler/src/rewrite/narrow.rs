//! An operator between casts from and to a 16-bit float takes that type itself.
//!
//! This is for a GPU, whose kernels compute in float32 and round once. The importer adds such casts for the CPU.

use demitasse_ir::{Graph, NodeId, Patch, ValueId};
use demitasse_ops::roles::Roles;
use demitasse_tensor::{DType, Tensor};

/// An input of the operator.
enum Operand {
    Value(ValueId),
    Constant(Tensor),
}

/// A float32 input as the narrow value that it was made of, and any other input as it is.
fn narrowed(graph: &Graph, input: ValueId, dtype: DType) -> Option<Operand> {
    let fact = &graph.facts[input];
    if fact.dtype? != DType::F32 {
        return Some(Operand::Value(input));
    }
    if let Some(constant) = &fact.value {
        let narrow = constant.cast(dtype).ok()?;
        return (narrow.cast(DType::F32).ok()? == *constant).then_some(Operand::Constant(narrow));
    }
    let source = graph.writer(input).filter(|cast| cast.operator.converts())?.inputs[0];
    (graph.facts[source].dtype == Some(dtype)).then_some(Operand::Value(source))
}

pub(super) fn rule(graph: &Graph, node: NodeId) -> Option<Patch> {
    if !graph[node].operator.converts() {
        return None;
    }
    let wide = graph[node].inputs[0];
    let dtype = graph.facts[graph[node].outputs[0]].dtype.filter(|dtype| dtype.is_narrow_float())?;
    let inner = graph.writer(wide).filter(|inner| inner.outputs[0] == wide && inner.blob_names.is_none())?;
    let declaration = inner.operator.declaration();
    let readers: usize = inner.outputs.iter().map(|&output| graph.reader_count(output)).sum();
    let has_float_input = inner.inputs.iter().any(|&input| graph.facts[input].dtype == Some(DType::F32));
    if readers > 1 || !has_float_input || !declaration.is_pure || !declaration.has_device_form() {
        return None;
    }

    let operands = inner.inputs.iter().map(|&input| narrowed(graph, input, dtype)).collect::<Option<Vec<_>>>()?;
    let value = |operand: &Operand| if let Operand::Value(value) = operand { Some(*value) } else { None };
    let values: Vec<_> = operands.iter().filter_map(value).collect();
    let mut is_narrow = false;
    let patch = Patch::replace_from(graph, values.first().and(Some(&values))?, |given| {
        let builder = given[0].builder;
        let mut given = given.iter().copied();
        let input = |operand| match operand {
            Operand::Value(_) => given.next(),
            Operand::Constant(constant) => Some(builder.constant(constant)),
        };
        let inputs: Vec<_> = operands.into_iter().filter_map(input).collect();
        let result = builder.emit_all(inner.operator.definition().clone(), &inputs, inner.outputs.len())[0];
        is_narrow = result.is(dtype);
        result
    });
    patch.filter(|_| is_narrow)
}

#[test]
fn an_operator_between_casts_becomes_narrow() {
    let case = super::testing::Case::new(&[2, 3]).number("half", 0.5).number("tenth", 0.1);
    let mut lines = ["h = Cast(x, to=12)", "a = Cast(h, to=1)", "b = Mul(a, half)", "y = Cast(b, to=12)", "return y"];
    case.check(rule, &lines, &["h = Cast(x, to=12)", "y = Mul(h, y_7)", "return y"]);
    lines[2] = "b = Mul(a, tenth)";
    case.check_unchanged(rule, &lines);
}
