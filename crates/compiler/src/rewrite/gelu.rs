//! `x * (1 + erf(x / √2)) / 2`, with the halving in any place, is one GELU.

use std::f64::consts::{FRAC_1_SQRT_2, SQRT_2};

use demitasse_ir::{Graph, NodeId, Patch, Pattern};
use demitasse_ops::{Erf, Gelu};
use demitasse_runtime::Arguments;

pub(super) fn rule(graph: &Graph, node: NodeId) -> Option<Patch> {
    let x = Pattern::value("x");
    let sum = (&x / SQRT_2).or(&x * FRAC_1_SQRT_2).op::<Erf>() + 1.0;
    let gelu = (&x * &sum * 0.5).or(&x * 0.5 * &sum).or(&x * (&sum * 0.5));
    let found = gelu.find(graph, node)?;
    Patch::replace(graph, [found["x"]], |[x]| x.apply(Gelu::NAME))
}

#[test]
fn each_way_of_spelling_gelu_becomes_one_operator() {
    let case = super::testing::Case::new(&[2, 3]).number("root", std::f32::consts::SQRT_2);
    let case = case.number("one", 1.0).number("half", 0.5);
    let sum = ["a = Div(x, root)", "b = Erf(a)", "sum = Add(b, one)"];
    for product in [
        ["c = Mul(x, sum)", "y = Mul(c, half)", "return y"],
        ["c = Mul(half, x)", "y = Mul(sum, c)", "return y"],
        ["c = Mul(sum, half)", "y = Mul(x, c)", "return y"],
    ] {
        case.check(rule, &[sum, product].concat(), &["y = Gelu(x)", "return y"]);
    }
    case.check_unchanged(rule, &[sum, ["c = Mul(x, sum)", "y = Mul(c, root)", "return y"]].concat());
}
