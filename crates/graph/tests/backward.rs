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

fn net(operators: impl IntoIterator<Item = OperatorDef>) -> NetDef {
    NetDef { op: operators.into_iter().collect(), ..NetDef::default() }
}

fn is_below(input: &str, limit: f32, output: &str) -> [OperatorDef; 2] {
    let constant = OperatorDef::new("ConstantFill", [input], ["limit"]).with("value", limit);
    [constant, OperatorDef::new("LT", [input, "limit"], [output])]
}

#[test]
fn the_gradient_of_an_if_is_that_of_the_branch_that_ran() {
    let choice = OperatorDef::new("If", ["is_small", "x"], ["y"])
        .with("then_net", net([OperatorDef::new("Mul", ["x", "x"], ["y"])]))
        .with("else_net", net([OperatorDef::new("Scale", ["x"], ["y"]).with("scale", 5.0)]));
    let operators = [&is_below("x", 4.0, "is_small")[..], &[choice]].concat();
    assert_eq!(slope(operators.clone(), 3.0), 6.0);
    assert_eq!(slope(operators, 7.0), 5.0);
}

#[test]
fn the_gradient_of_a_while_passes_through_each_pass() {
    let multiply = [OperatorDef::new("Copy", ["y"], ["old"]), OperatorDef::new("Mul", ["old", "x"], ["y"])];
    let body = OperatorDef::new("Do", ["x", "y", "scope"], ["y", "scope"])
        .with("net", net(multiply))
        .with("inner_blobs", ["x", "y"])
        .with("outer_blobs_idx", [0, 2])
        .with("copy_external_blobs", true);
    let mut operators = vec![
        OperatorDef::new("CreateScope", [""; 0], ["scope"]),
        OperatorDef::new("Scale", ["x"], ["y"]).with("scale", 1.0),
    ];
    operators.extend(is_below("y", 10.0, "goes_on"));
    operators.push(
        OperatorDef::new("While", ["goes_on", "x", "y", "scope"], ["y", "scope"])
            .with("cond_net", net(is_below("y", 10.0, "goes_on")))
            .with("loop_net", net([body])),
    );
    // The loop leaves the first power of x that reaches ten: the fourth of 2, and the first of 11.
    assert_eq!(slope(operators.clone(), 2.0), 32.0);
    assert_eq!(slope(operators, 11.0), 1.0);
}
