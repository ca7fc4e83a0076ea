//! Roles: what an operator's declaration tells the compiler, so that the compiler need not know any operator by name.
//!
//! [`DeclareRoles`] states them in a declaration, and [`Roles`] reads them from an operator.

mod epilogue;
mod primitive;

use demitasse_proto::OperatorDef;
use demitasse_runtime::{Arguments, Declaration, Declare, Fact, Operator, Result};
use demitasse_tensor::{Dim, Shape};

pub use self::epilogue::{Activation, Epilogue, Image};
pub use self::primitive::{Operands, Primitive, WeightMatrix};
use super::compose::{self, Decomposition, Fragment};
use super::rearranged::Rearranged;

type Rule<R> = Box<dyn Fn(&Operator) -> R + Send + Sync>;
type PrimitiveRule = dyn Fn(&Operator, Operands<'_>) -> Option<Primitive> + Send + Sync;
type EpilogueRule = dyn Fn(&Operator, &Image<'_>) -> Option<Epilogue> + Send + Sync;
type DecompositionRule = dyn Fn(&Operator, &[&Fact]) -> Option<Result<Fragment>> + Send + Sync;
type ExpectationRule = dyn Fn(&Operator, Option<&[Dim]>) -> Option<Fact> + Send + Sync;
type LinearRule = dyn Fn(&Operator, &[usize]) -> Option<WeightMatrix> + Send + Sync;
type PermutationRule = dyn Fn(&Operator, usize) -> Option<Shape> + Send + Sync;
type DefinitionRule = dyn Fn(&OperatorDef) -> bool + Send + Sync;

struct AsPrimitive(Box<PrimitiveRule>);
struct AsEpilogue(Box<EpilogueRule>);
struct Decomposes(Box<DecompositionRule>);
struct Expects(Box<ExpectationRule>);
struct IdentityIf(Rule<bool>);
struct WholeWorkspaceIf(Box<DefinitionRule>);
struct Weights(&'static [usize]);
struct AuxiliaryOutputs;
struct KeepsChannels;
struct Linear(Box<LinearRule>);
struct Convolves;
struct Permutes(Box<PermutationRule>);
struct Broadcasts;
struct Measures;
struct ReadsRearranged(usize);
struct Converts;
struct Branches;
struct SharesMemory;

/// An operator that is `first`, with the same inputs and arguments, followed by the unary operator `then`.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Fusion {
    pub first: &'static str,
    pub then: &'static str,
}

/// States roles in the declaration of an operator with the arguments `A`.
#[expect(clippy::return_self_not_must_use, reason = "dropping the builder is what registers the operator")]
pub trait DeclareRoles<A>: Sized {
    /// Says which of the CPU back end's steps it is, for inputs of known shapes.
    fn primitive(self, rule: impl Fn(&A, Operands<'_>) -> Option<Primitive> + Send + Sync + 'static) -> Self;

    /// Lets it join the epilogue of the convolution or matrix product that writes one of its inputs.
    fn epilogue(self, rule: impl Fn(&A, &Image<'_>) -> Option<Epilogue> + Send + Sync + 'static) -> Self;

    /// [`Self::epilogue`] for an operator that is only an activation.
    fn activation(self, rule: impl Fn(&A) -> Activation + Send + Sync + 'static) -> Self {
        self.epilogue(move |arguments, _| Some(Epilogue::activation(rule(arguments))))
    }

    /// Says when its first output is its first input unchanged, so that a model can leave it out.
    fn identity_if(self, rule: fn(&A) -> bool) -> Self;

    /// Says that it is a [`Fusion`]. A model splits it, and then fuses whatever it can.
    fn fusion_of(self, first: &'static str, then: &'static str) -> Self;

    /// Says how simpler operators compute it. That is also its ONNX form, and what a Caffe2 net gets in its place.
    fn decomposition(self, rule: Decomposition<A>) -> Self;

    /// Lists the inputs that are a layer's weights, and so never a model's data.
    fn weights(self, inputs: &'static [usize]) -> Self;

    /// Says that its outputs after the first are only kept for the gradient, and so are not a model's results.
    fn auxiliary_outputs(self) -> Self;

    /// Says that its output has the rank and the channels of its first input.
    fn keeps_channels(self) -> Self;

    /// Says that it multiplies rows of its first input by its second, and adds a bias if there is a third. The rule
    /// tells the matrix that weights of some shape are.
    fn linear(self, rule: impl Fn(&A, &[usize]) -> Option<WeightMatrix> + Send + Sync + 'static) -> Self;

    /// Says that its primitive is a convolution, whose plan depends on the size of the images.
    fn convolves(self) -> Self;

    /// Says that its output is its input with the axes in another order, which the rule gives for each rank.
    fn permutes(self, rule: fn(&A, usize) -> Option<Shape>) -> Self;

    /// Says that its output is its first input, broadcast.
    fn broadcasts(self) -> Self;

    /// Says that its shape function gives its output's values, from the shape of its input alone.
    fn measures(self) -> Self;

    /// Says that, with float32 and one output, its kernel takes a [`Rearranged`] for each of its first inputs.
    fn reads_rearranged(self, inputs: usize) -> Self;

    /// Says that its output holds the values of its input, in another type.
    fn converts(self) -> Self;

    /// Says what its first input must be like, given the shape of its second.
    fn expects(self, rule: impl Fn(&A, Option<&[Dim]>) -> Option<Fact> + Send + Sync + 'static) -> Self;

    /// Says that it runs its argument `then_net` if its first input holds, and otherwise `else_net`.
    fn branches(self) -> Self;

    /// Says that its outputs may share memory with its inputs or with each other.
    fn shares_memory(self) -> Self;

    /// Says when it reads or writes blobs that neither it nor the nets in its arguments name.
    fn whole_workspace_if(self, rule: fn(&A) -> bool) -> Self;
}

impl<A: Arguments> DeclareRoles<A> for Declare<'_, A> {
    fn primitive(self, rule: impl Fn(&A, Operands<'_>) -> Option<Primitive> + Send + Sync + 'static) -> Self {
        self.role(AsPrimitive(Box::new(move |operator, operands| rule(operator.arguments()?, operands))))
    }

    fn epilogue(self, rule: impl Fn(&A, &Image<'_>) -> Option<Epilogue> + Send + Sync + 'static) -> Self {
        self.role(AsEpilogue(Box::new(move |operator, image| rule(operator.arguments()?, image))))
    }

    fn identity_if(self, rule: fn(&A) -> bool) -> Self {
        self.role(IdentityIf(Box::new(move |operator| operator.arguments().is_some_and(rule))))
    }

    fn fusion_of(self, first: &'static str, then: &'static str) -> Self {
        self.role(Fusion { first, then })
    }

    fn decomposition(self, rule: Decomposition<A>) -> Self {
        let decompose = move |operator: &Operator, inputs: &[&Fact]| {
            let output_count = operator.definition().output.len();
            Some(compose::decompose(rule, operator.arguments()?, inputs, output_count))
        };
        self.role(Decomposes(Box::new(decompose))).onnx(move |arguments, form| compose::lower(rule, arguments, form))
    }

    fn weights(self, inputs: &'static [usize]) -> Self {
        self.role(Weights(inputs))
    }

    fn auxiliary_outputs(self) -> Self {
        self.role(AuxiliaryOutputs)
    }

    fn keeps_channels(self) -> Self {
        self.role(KeepsChannels)
    }

    fn linear(self, rule: impl Fn(&A, &[usize]) -> Option<WeightMatrix> + Send + Sync + 'static) -> Self {
        self.role(Linear(Box::new(move |operator, weights| rule(operator.arguments()?, weights))))
    }

    fn convolves(self) -> Self {
        self.role(Convolves)
    }

    fn permutes(self, rule: fn(&A, usize) -> Option<Shape>) -> Self {
        self.role(Permutes(Box::new(move |operator, rank| rule(operator.arguments()?, rank))))
    }

    fn broadcasts(self) -> Self {
        self.role(Broadcasts)
    }

    fn measures(self) -> Self {
        self.role(Measures)
    }

    fn reads_rearranged(self, inputs: usize) -> Self {
        self.role(ReadsRearranged(inputs))
    }

    fn converts(self) -> Self {
        self.role(Converts)
    }

    fn expects(self, rule: impl Fn(&A, Option<&[Dim]>) -> Option<Fact> + Send + Sync + 'static) -> Self {
        self.role(Expects(Box::new(move |operator, weights| rule(operator.arguments()?, weights))))
    }

    fn branches(self) -> Self {
        self.role(Branches)
    }

    fn shares_memory(self) -> Self {
        self.role(SharesMemory)
    }

    fn whole_workspace_if(self, rule: fn(&A) -> bool) -> Self {
        self.role(WholeWorkspaceIf(Box::new(move |definition| A::parse(definition).is_ok_and(|op| rule(&op)))))
    }
}

/// Reads the roles of an operator. Each method answers the one of [`DeclareRoles`] that it is named after.
#[allow(missing_docs)]
pub trait Roles {
    fn primitive(&self, operands: Operands<'_>) -> Option<Primitive>;
    fn epilogue(&self, image: &Image<'_>) -> Option<Epilogue>;
    fn is_identity(&self) -> bool;
    fn fusion(&self) -> Option<Fusion>;
    fn decomposition(&self, inputs: &[&Fact]) -> Option<Result<Fragment>>;
    fn is_weight(&self, input: usize) -> bool;
    fn has_auxiliary_outputs(&self) -> bool;
    fn keeps_channels(&self) -> bool;
    fn weight_matrix(&self, weights: &[usize]) -> Option<WeightMatrix>;
    fn convolves(&self) -> bool;
    fn permutation(&self, rank: usize) -> Option<Shape>;
    /// Whether its output holds the elements of its first input, each once.
    fn rearranges(&self) -> bool;
    fn broadcasts(&self) -> bool;
    /// The output, of this shape, of an operator that rearranges or broadcasts its first input.
    fn rearranged(&self, input: Rearranged, shape: &[usize]) -> Result<Rearranged>;
    fn measures(&self) -> bool;
    fn reads_rearranged(&self, input: usize) -> bool;
    fn converts(&self) -> bool;
    fn expected_input(&self, second_input: Option<&[Dim]>) -> Option<Fact>;
}

impl Roles for Operator {
    fn primitive(&self, operands: Operands<'_>) -> Option<Primitive> {
        self.declaration().role::<AsPrimitive>()?.0(self, operands)
    }

    fn epilogue(&self, image: &Image<'_>) -> Option<Epilogue> {
        self.declaration().role::<AsEpilogue>()?.0(self, image)
    }

    fn is_identity(&self) -> bool {
        self.declaration().role::<IdentityIf>().is_some_and(|rule| rule.0(self))
    }

    fn fusion(&self) -> Option<Fusion> {
        self.declaration().role().copied()
    }

    fn decomposition(&self, inputs: &[&Fact]) -> Option<Result<Fragment>> {
        self.declaration().role::<Decomposes>()?.0(self, inputs)
    }

    fn is_weight(&self, input: usize) -> bool {
        self.declaration().role::<Weights>().is_some_and(|weights| weights.0.contains(&input))
    }

    fn has_auxiliary_outputs(&self) -> bool {
        self.declaration().role::<AuxiliaryOutputs>().is_some()
    }

    fn keeps_channels(&self) -> bool {
        self.declaration().is_elementwise || self.is_identity() || self.declaration().role::<KeepsChannels>().is_some()
    }

    fn rearranges(&self) -> bool {
        self.declaration().only_reshapes || self.declaration().role::<Permutes>().is_some()
    }

    fn weight_matrix(&self, weights: &[usize]) -> Option<WeightMatrix> {
        self.declaration().role::<Linear>()?.0(self, weights)
    }

    fn convolves(&self) -> bool {
        self.declaration().role::<Convolves>().is_some()
    }

    fn permutation(&self, rank: usize) -> Option<Shape> {
        self.declaration().role::<Permutes>()?.0(self, rank)
    }

    fn broadcasts(&self) -> bool {
        self.declaration().role::<Broadcasts>().is_some()
    }

    fn rearranged(&self, input: Rearranged, shape: &[usize]) -> Result<Rearranged> {
        match self.permutation(shape.len()) {
            Some(order) => Ok(input.permuted(&order)),
            None if self.broadcasts() => Ok(input.broadcast(shape)),
            None => input.reshaped(shape),
        }
    }

    fn measures(&self) -> bool {
        self.declaration().role::<Measures>().is_some()
    }

    fn reads_rearranged(&self, input: usize) -> bool {
        self.declaration().role::<ReadsRearranged>().is_some_and(|inputs| input < inputs.0)
    }

    fn converts(&self) -> bool {
        self.declaration().role::<Converts>().is_some()
    }

    fn expected_input(&self, second_input: Option<&[Dim]>) -> Option<Fact> {
        self.declaration().role::<Expects>()?.0(self, second_input)
    }
}

/// The roles that say how an operator uses its workspace. They are read before its definition is parsed.
#[allow(missing_docs)]
pub trait WorkspaceRoles {
    fn branches(&self) -> bool;
    fn shares_memory(&self) -> bool;
    fn uses_whole_workspace(&self, definition: &OperatorDef) -> bool;
}

impl WorkspaceRoles for Declaration {
    fn branches(&self) -> bool {
        self.role::<Branches>().is_some()
    }

    fn shares_memory(&self) -> bool {
        self.role::<SharesMemory>().is_some()
    }

    fn uses_whole_workspace(&self, definition: &OperatorDef) -> bool {
        self.role::<WholeWorkspaceIf>().is_some_and(|rule| rule.0(definition))
    }
}
