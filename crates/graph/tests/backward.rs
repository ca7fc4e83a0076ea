use demitasse_graph::{Backward, PartialClone};
use demitasse_ops::registry;
use demitasse_proto::{NetDef, OperatorDef};
use demitasse_runtime::{Grad, Workspace};
use demitasse_tensor::Tensor;

/// Runs `operators` and their backward pass, and returns the slope of the last output along `x` at `point`.
fn slope(operators: Vec<OperatorDef>, point: f32) -> f32 {
    let loss = operators.last().unwrap().output[0].clone();
    let mut net = NetDef { op: operators, ..NetDef::default() };
    let gradients = Backward::of([loss]).append_to(&mut net, registry()).unwrap();
    let workspace = Workspace::new(registry());
    workspace.feed("x", Tensor::scalar(point)).unwrap();
    workspace.run_net_once(net).unwrap();
    let Grad::Dense(gradient) = &gradients["x"] else { panic!("the gradient should be dense") };
    workspace.fetch(gradient).unwrap().as_slice().unwrap()[0]
}

#[test]
fn an_operator_may_read_one_blob_twice() {
    assert_eq!(slope(vec![OperatorDef::new("Mul", ["x", "x"], ["y"])], 3.0), 6.0);
}

#[test]
fn a_gradient_that_is_passed_on_survives_an_update_in_place() {
    let scale = |input, output, factor: f32| OperatorDef::new("Scale", [input], [output]).with("scale", factor);
    let operators = vec![
        scale("x", "shortcut", 100.0),
        scale("x", "y", 2.0),
        scale("y", "y", 3.0),
        OperatorDef::new("Sum", ["y", "shortcut"], ["y"]),
        scale("y", "loss", 1.0),
    ];
    assert_eq!(slope(operators, 1.0), 106.0);
}

#[test]
fn long_and_wide_nets_need_no_deep_stack() {
    const COUNT: usize = 20_000;
    let name = |index| format!("y{index}");
    let mut operators = vec![OperatorDef::new("Copy", ["x"], [name(0)])];
    operators.extend((1..COUNT).map(|index| OperatorDef::new("Add", [name(index - 1), "x".into()], [name(index)])));
    let net = NetDef { op: operators.clone(), ..NetDef::default() };
    let part = PartialClone::new(&net, "part/", &[], &[name(COUNT - 1)]).unwrap();
    assert_eq!(part.apply(&net).unwrap().op.len(), COUNT);
    assert_eq!(slope(operators, 1.0), COUNT as f32);
}
