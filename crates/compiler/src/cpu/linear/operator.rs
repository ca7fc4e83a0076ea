//! The operator that stands for a fully connected layer with packed weights, and for those that were joined to it.

use std::sync::{Arc, LazyLock, OnceLock};

use demitasse_kernels::{self as kernels, Matrix, PackedMatrix, matmul_packed};
use demitasse_ops::roles::Epilogue;
use demitasse_proto::OperatorDef;
use demitasse_runtime::{Arguments, Call, Error, Fact, Inference, Operator, Registry, Result};
use demitasse_tensor::{DType, Dim, Extents, Tensor};

use crate::cpu::epilogue;
use crate::cpu::images::Pixels;

/// It is in a registry of its own, since no net can name it.
static REGISTRY: LazyLock<Registry> = LazyLock::new(|| {
    let registry = Registry::default();
    registry
        .declare::<Linear>("A fully connected layer with packed weights, and its epilogue.")
        .inputs("X, addend?")
        .run(|op, call| op.layer()?.run(call))
        .shape(|op, facts| op.layer()?.infer(facts))
        .flops(|op, facts| Ok(Dim::from(2 * op.layer()?.columns()) * facts.dims(0)?.volume()));
    registry
});

#[derive(Arguments)]
struct Linear {
    #[state]
    layer: OnceLock<Layer>,
}

impl Linear {
    fn layer(&self) -> Result<&Layer> {
        self.layer.get().ok_or_else(|| Error::new("a layer has no weights"))
    }
}

/// An input of an operator that follows a layer.
#[derive(Clone)]
pub(super) enum Operand {
    Previous,
    Addend,
    Constant(Tensor),
}

#[derive(Clone)]
pub(super) struct Follower {
    pub operator: Arc<Operator>,
    pub operands: Vec<Operand>,
}

#[derive(Clone)]
pub(crate) struct Layer {
    /// The operator of the net, which still says what shapes are right.
    product: Arc<Operator>,
    /// The types and shapes of its weights and its bias.
    parameters: Vec<Fact>,
    pub weights: Arc<PackedMatrix>,
    bias: Option<Vec<f32>>,
    followers: Vec<Follower>,
    /// The bias, and all that the followers do.
    pub epilogue: Epilogue,
}

impl Layer {
    pub(super) fn new(
        product: Arc<Operator>,
        weights: Arc<PackedMatrix>,
        fact: Fact,
        bias: Option<Tensor>,
    ) -> Result<Self> {
        let parameters = [fact].into_iter().chain(bias.as_ref().map(Fact::like)).collect();
        let bias = bias.map(|bias| bias.to_vec()).transpose()?;
        let epilogue = Epilogue { shift: bias.clone(), ..Epilogue::default() };
        Ok(Self { product, parameters, weights, bias, followers: Vec::new(), epilogue })
    }

    /// The layer that an operator stands for, if it is one.
    pub fn of(operator: &Operator) -> Option<&Self> {
        operator.arguments::<Linear>()?.layer.get()
    }

    pub fn columns(&self) -> usize {
        self.weights.shape()[1]
    }

    /// The operators of the net that it stands for.
    pub fn operators(&self) -> impl Iterator<Item = &Operator> {
        [&*self.product].into_iter().chain(self.followers.iter().map(|follower| &*follower.operator))
    }

    /// This layer and then an operator that does `next`, if one epilogue can do both.
    pub(super) fn followed_by(&self, follower: Follower, next: &Epilogue) -> Option<Self> {
        let mut joined = Self { epilogue: self.epilogue.then(next)?, ..self.clone() };
        joined.followers.push(follower);
        Some(joined)
    }

    pub(super) fn into_operator(self, inputs: Vec<String>) -> Result<Operator> {
        let outputs = self.operators().last().map(|last| last.definition().output.clone()).unwrap_or_default();
        let operator = Operator::new(&REGISTRY, OperatorDef::new(Linear::NAME, inputs, outputs), None)?;
        let operator = operator.replacing(self.product.clone());
        if let Some(arguments) = operator.arguments::<Linear>() {
            arguments.layer.get_or_init(|| self);
        }
        Ok(operator)
    }

    fn infer_product(&self, x: &Fact) -> Result<Fact> {
        Ok(self.product.infer(&Vec::from_iter([x].into_iter().chain(&self.parameters)))?.swap_remove(0))
    }

    fn infer(&self, facts: &mut Inference<'_>) -> Result<()> {
        let mut result = self.infer_product(facts.input(0)?)?;
        for Follower { operator, operands } in &self.followers {
            let input = |operand: &Operand| match operand {
                Operand::Previous => Ok(result.clone()),
                Operand::Addend => facts.input(1).cloned(),
                Operand::Constant(tensor) => Ok(Fact::like(tensor)),
            };
            let inputs = operands.iter().map(input).collect::<Result<Vec<_>>>()?;
            result = operator.infer(&Vec::from_iter(&inputs))?.swap_remove(0);
        }
        facts.set_fact(0, result)
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let x = call.input::<f32>(0)?;
        let result = self.infer_product(&Fact::new(DType::F32, x.shape))?;
        let dims = result.known_dims()?;
        let [depth, columns] = self.weights.shape();
        let left = Matrix::new(&x, x.len() / depth, depth);
        let addend = match call.optional_input::<f32>(1) {
            Ok(addend) if addend.as_ref().is_none_or(|addend| addend.shape.dims() == dims) => addend,
            _ => return self.run_apart(call, left, dims),
        };
        let addend = addend.map(|addend| Pixels { data: addend.data, stride: columns });
        matmul_packed(
            left,
            &self.weights,
            call.output(0, dims)?,
            columns,
            &epilogue::for_kernel(&self.epilogue, addend),
        );
        Ok(())
    }

    /// Runs the followers one by one, for an addend that is broadcast or that they refuse.
    fn run_apart(&self, call: &Call<'_>, left: Matrix<'_>, dims: &[Dim]) -> Result<()> {
        let output = call.output_value(0)?;
        let product = output.make_tensor();
        product.reset(DType::F32, dims.sizes().unwrap_or_default())?;
        let epilogue = kernels::Epilogue::with_bias(self.bias.as_deref());
        matmul_packed(left, &self.weights, product.as_mut_slice()?, self.columns(), &epilogue);
        for Follower { operator, operands } in &self.followers {
            let input = |operand: &Operand| match operand {
                Operand::Previous => Ok(output.clone()),
                Operand::Addend => call.value(1).cloned(),
                Operand::Constant(tensor) => Ok(tensor.clone().into()),
            };
            *output = operator.evaluate(operands.iter().map(input).collect::<Result<Vec<_>>>()?)?.swap_remove(0);
        }
        Ok(())
    }
}
