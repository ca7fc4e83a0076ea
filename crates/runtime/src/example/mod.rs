//! The examples that operators declare, which the sweeps run.

mod enlarge;

use demitasse_proto::{Argument, ArgumentValue, OperatorDef};
use demitasse_tensor::{DType, Element, Tensor};
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_xoshiro::Xoshiro256PlusPlus;

use crate::Quantization;

/// A small valid use of an operator. Its inputs are named `x0`, `x1` and so on, and its outputs `y0`, `y1`.
#[derive(Clone)]
pub struct Example {
    /// The operator's definition.
    pub definition: OperatorDef,
    /// The inputs, in order.
    pub inputs: Vec<Tensor>,
    /// For each input, its scale and zero point if it is quantised.
    pub quantizations: Vec<Option<Quantization>>,
    /// Whether the gradient is a true derivative here, and can be held against finite differences.
    pub is_differentiable: bool,
    /// The output that the gradient flows back from.
    pub gradient_output: usize,
    /// For each input, the range that its values were spread over, unless they were listed.
    ranges: Vec<Option<[f32; 2]>>,
}

impl Example {
    pub(crate) fn new(kind: &str, outputs: usize) -> Self {
        let example = Self {
            definition: OperatorDef::new(kind, [""; 0], [""; 0]),
            inputs: Vec::new(),
            quantizations: Vec::new(),
            is_differentiable: true,
            gradient_output: 0,
            ranges: Vec::new(),
        };
        example.outputs(outputs)
    }

    /// Sets the number of outputs. The default is the fewest allowed.
    #[must_use]
    pub fn outputs(mut self, count: usize) -> Self {
        self.definition.output = (0..count).map(|index| format!("y{index}")).collect();
        self
    }

    /// Sets an argument.
    #[must_use]
    pub fn with(mut self, name: &str, value: impl ArgumentValue) -> Self {
        self.definition.arg.push(Argument::new(name, value));
        self
    }

    /// Adds an input.
    #[must_use]
    pub fn tensor(mut self, tensor: Tensor) -> Self {
        self.definition.input.push(format!("x{}", self.inputs.len()));
        self.inputs.push(tensor);
        self.quantizations.push(None);
        self.ranges.push(None);
        self
    }

    /// Adds an input with these values.
    #[must_use]
    pub fn values<T: Element>(self, shape: &[usize], values: &[T]) -> Self {
        self.tensor(Tensor::from_slice(shape, values).expect("an example's values fill its shape"))
    }

    /// Adds a float32 input with values of both signs.
    #[must_use]
    pub fn floats(self, shape: &[usize]) -> Self {
        self.between(shape, -2.0, 2.0)
    }

    /// Adds a float32 input with values in a range.
    ///
    /// They are shuffled, evenly spaced and off the round numbers, so that finite differences meet no tie and no kink.
    #[must_use]
    pub fn between(self, shape: &[usize], low: f32, high: f32) -> Self {
        let position = self.inputs.len();
        let mut example = self.values(shape, &spread(shape.iter().product(), [low, high], position));
        example.ranges[position] = Some([low, high]);
        example
    }

    /// Converts the last input to another type.
    #[must_use]
    pub fn cast(mut self, dtype: DType) -> Self {
        if let Some(last) = self.inputs.last_mut() {
            *last = last.cast(dtype).expect("an example casts numbers");
        }
        self
    }

    /// Adds a quantised input of this integer type.
    #[must_use]
    pub fn quantized(self, shape: &[usize], dtype: DType, scale: f32, zero_point: i32) -> Self {
        let mut example = self.between(shape, 0.0, 255.0).cast(dtype);
        example.quantizations[example.inputs.len() - 1] = Some(Quantization { scale, zero_point });
        example
    }

    /// Checks the gradient of this output instead of the first.
    #[must_use]
    pub fn gradient_from(mut self, output: usize) -> Self {
        self.gradient_output = output;
        self
    }

    /// Leaves this example out of the gradient check.
    #[must_use]
    pub fn not_differentiable(mut self) -> Self {
        self.is_differentiable = false;
        self
    }
}

/// Evenly spaced values in a shuffled order. Inputs at different positions get different ones.
fn spread(count: usize, [low, high]: [f32; 2], position: usize) -> Vec<f32> {
    let phase = 0.23 + 0.14 * (position % 5) as f32;
    let mut values: Vec<_> = (0..count).map(|i| low + (high - low) * (i as f32 + phase) / count as f32).collect();
    values.shuffle(&mut Xoshiro256PlusPlus::seed_from_u64(position as u64));
    values
}
