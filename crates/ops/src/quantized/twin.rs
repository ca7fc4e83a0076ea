//! A quantised operator as the twin of a float operator, which lends it arguments, shapes and an ONNX form.

use demitasse_kernels::int8::{self as kernels, Bytes};
use demitasse_proto::OperatorDef;
use demitasse_runtime::onnx::Form;
use demitasse_runtime::{
    ArgumentInfo, Arguments, Call, Error, Fact, Inference, Operator, Quantization, Registry, Result, Value, ensure,
    read_argument,
};
use demitasse_tensor::{DType, Dim, Tensor};

use super::bytes::{average_pool, max_pool, pools_bytes};
use super::table::{Entry, Kernel, TABLE};
use super::{Output, bytes, dequantize, fixed, linear, product, quantize, quantized, rounding, write};
use crate::nn::pool::Pool;
use crate::support::packed::Packed;

pub(super) struct Twin {
    pub entry: &'static Entry,
    pub float: Operator,
    pub output: Output,
    pub relu: bool,
    /// Whether the result is left as floats.
    gives_floats: bool,
    pub packed: Packed<product::PackedWeights>,
}

impl Entry {
    /// The operator's name, and that of its variant with a ReLU if there is one.
    fn names(&self) -> impl Iterator<Item = String> {
        ["", "Relu"].into_iter().take(1 + usize::from(self.has_relu)).map(|suffix| format!("Int8{}{suffix}", self.name))
    }
}

impl Arguments for Twin {
    const NAME: &'static str = "";

    fn parse(definition: &OperatorDef) -> Result<Self> {
        let find = |entry: &'static Entry| Some((entry, entry.names().position(|name| name == definition.kind())? > 0));
        let (entry, relu) = TABLE.iter().find_map(find).ok_or_else(|| Error::new("it has no float twin"))?;
        let float = (entry.adapt)(OperatorDef { r#type: Some(entry.name.into()), ..definition.clone() })?;
        let output = Output::parse(&float)?;
        let gives_floats = read_argument(&float, "dequantize_output", Some(false))?;
        let float = Operator::new(crate::registry(), float, None)?;
        Ok(Self { entry, float, output, relu, gives_floats, packed: Packed::default() })
    }

    fn describe(list: &mut Vec<ArgumentInfo>) {
        Output::describe(list);
        list.push(ArgumentInfo::of::<bool>("dequantize_output", Some("false")));
    }
}

impl Twin {
    /// The result's quantisation, given that of a quantised input.
    fn quantization(&self, input: Quantization) -> Result<Quantization> {
        if !self.entry.keeps_quantization {
            return Ok(self.output.stated());
        }
        let wanted = self.output.or(input);
        ensure!(wanted == input, "an input has {input}, but the output is to have {wanted}; they must be the same");
        Ok(input)
    }

    /// The facts of the inputs that the float operator would be given.
    fn float_facts<'a>(&self, facts: impl Iterator<Item = &'a Fact>) -> Vec<Fact> {
        let convert = |(input, fact): (usize, &Fact)| {
            if input < self.entry.quantized_inputs {
                Fact { dtype: Some(DType::F32), dims: fact.dims.clone(), ..Fact::default() }
            } else {
                fact.clone()
            }
        };
        facts.enumerate().map(convert).collect()
    }

    fn infer<T>(&self, facts: &Inference<'_>, ask: fn(&Operator, &[&Fact]) -> Result<T>) -> Result<T> {
        let inputs = self.float_facts((0..facts.input_count()).filter_map(|input| facts.input(input).ok()));
        ask(&self.float, &inputs.iter().collect::<Vec<_>>())
    }

    fn shape(&self, facts: &mut Inference<'_>) -> Result<()> {
        let inherited = facts.input(0)?.quantization.map(|input| self.quantization(input)).transpose()?;
        let stated = (!self.entry.keeps_quantization).then(|| self.output.stated());
        let quantization = inherited.or(stated).filter(|_| !self.gives_floats);
        let dtype = Some(if self.gives_floats { DType::F32 } else { DType::U8 });
        // This much holds even if the shapes are not known yet.
        facts.set_fact(0, Fact { dtype, quantization, ..Fact::default() })?;
        let mut outputs = self.infer(facts, Operator::infer)?;
        outputs[0].dtype = dtype;
        outputs[0].quantization = quantization;
        outputs.into_iter().enumerate().try_for_each(|(output, fact)| facts.set_fact(output, fact))
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (x, input) = quantized::<u8>(call, 0)?;
        let output = self.quantization(input)?;
        let is_float = |input: usize| call.dtype(input).is_ok_and(|dtype| dtype == DType::F32);
        match self.entry.kernel {
            Kernel::OnUncentered => {
                let mut results = self.evaluate(call, |_| Ok(x.cast(DType::F32)?))?;
                let numbers = results[0].make_tensor();
                let Bytes { scale, zero_point, .. } = bytes(call, 0)?;
                numbers.as_mut_slice::<f32>()?.iter_mut().for_each(|y| *y = (*y - f32::from(zero_point)) * scale);
                self.deliver(call, results, output)
            }
            _ if self.gives_floats => self.run_on_floats(call, output),
            Kernel::Product if is_float(1) || is_float(2) => self.run_on_floats(call, output),
            Kernel::Sum if call.input_count() != 2 => self.run_on_floats(call, output),
            Kernel::Product => product::run(self, call),
            Kernel::Relu => write(call, x.shape(), output, |y| {
                let zero_point = super::zero_point(input)?;
                kernels::look_up(x.as_slice()?, y, &std::array::from_fn(|byte| zero_point.max(byte as u8)));
                Ok(())
            }),
            Kernel::Sum => write(call, x.shape(), output, |y| {
                let shape = x.shape();
                let other = quantized::<u8>(call, 1)?.0.shape();
                ensure!(shape == other, "the shapes {shape:?} and {other:?} differ");
                kernels::add(bytes(call, 0)?, bytes(call, 1)?, y, rounding(output, self.relu)?);
                Ok(())
            }),
            Kernel::OnBytes => {
                let results = self.evaluate(call, |position| {
                    let (integers, own) = quantized::<u8>(call, position)?;
                    ensure!(own == input, "{:?} has {own}, but {:?} has {input}", call.name(position), call.name(0));
                    Ok(integers.clone())
                })?;
                for (position, mut result) in results.into_iter().enumerate() {
                    let tensor = std::mem::take(result.make_tensor());
                    *call.output_value(position)? = Value::new(tensor, (position == 0).then_some(output));
                }
                Ok(())
            }
            Kernel::OnFloats if self.pool(call, x, output)? => Ok(()),
            Kernel::OnFloats => self.run_on_floats(call, output),
        }
    }

    /// Runs the float operator on the numbers that the inputs stand for. Those after the first may be floats already.
    fn run_on_floats(&self, call: &Call<'_>, output: Quantization) -> Result<()> {
        let results = self.evaluate(call, |position| match call.value(position)?.parts() {
            Some((numbers, None)) if numbers.dtype() == DType::F32 => Ok(numbers.clone()),
            Some((integers, Some(stated))) if integers.dtype() == DType::I32 => {
                let scale = Self::bias_scale(stated, |input| Ok(call.value(input)?.parts().and_then(|parts| parts.1)))?;
                let mut numbers = integers.cast(DType::F32)?;
                numbers.as_mut_slice::<f32>()?.iter_mut().for_each(|number| *number *= scale);
                Ok(numbers)
            }
            _ => {
                let mut numbers = Tensor::default();
                dequantize(call, position, &mut numbers).map(|()| numbers)
            }
        })?;
        self.deliver(call, results, output)
    }

    /// What an int32 bias counts in: the product of the first two inputs' scales if both have one, or else its own.
    fn bias_scale(stated: Quantization, of: impl Fn(usize) -> Result<Option<Quantization>>) -> Result<f32> {
        Ok(of(0)?.zip(of(1)?).map_or(stated.scale, |(input, weights)| input.scale * weights.scale))
    }

    /// Makes the float operator's first result the output.
    fn deliver(&self, call: &Call<'_>, mut results: Vec<Value>, output: Quantization) -> Result<()> {
        let numbers = results[0].make_tensor();
        if !self.gives_floats {
            return quantize(call, numbers, output, self.relu);
        }
        if self.relu {
            numbers.as_mut_slice::<f32>()?.iter_mut().for_each(|number| *number = number.max(0.0));
        }
        for (position, result) in results.into_iter().enumerate() {
            *call.output_value(position)? = result;
        }
        Ok(())
    }

    /// Pools the bytes themselves. Returns false if the operator is no pooling, or one that needs floats.
    fn pool(&self, call: &Call<'_>, x: &Tensor, output: Quantization) -> Result<bool> {
        let Some(pool) = self.float.arguments::<Pool>() else { return Ok(false) };
        let geometry = pool.geometry(x.shape())?;
        if !pools_bytes(pool, &geometry) {
            return Ok(false);
        }
        let x = bytes(call, 0)?;
        let rounding = rounding(output, self.relu)?;
        write(call, &geometry.output, output, |y| {
            if self.entry.keeps_quantization {
                max_pool(pool, &geometry, x.values, y, rounding.min)
            } else {
                average_pool(pool, &geometry, x, y, rounding)
            }
        })?;
        Ok(true)
    }

    /// Runs the float operator on what `convert` makes of each quantised input.
    fn evaluate(&self, call: &Call<'_>, convert: impl Fn(usize) -> Result<Tensor>) -> Result<Vec<Value>> {
        let input =
            |input| if input < self.entry.quantized_inputs { convert(input) } else { call.tensor(input).cloned() };
        self.float.evaluate((0..call.input_count()).map(input).collect::<Result<Vec<_>>>()?)
    }

    fn onnx(&self, form: &Form<'_>) -> Result<()> {
        let mut inputs = form.inputs();
        let output = self.quantization(fixed(form, 0)?)?;
        for (position, input) in inputs.iter_mut().enumerate().take(self.entry.quantized_inputs) {
            *input = match (self.entry.kernel, form.fact(position).dtype) {
                (_, Some(DType::F32)) => *input,
                (_, Some(DType::I32)) => {
                    let scale = Self::bias_scale(fixed(form, position)?, |input| Ok(form.fact(input).quantization))?;
                    input.combine("DequantizeLinear", form.constant(Tensor::scalar(scale)))
                }
                (Kernel::OnUncentered, _) => input.cast(DType::F32),
                _ => linear(form, "DequantizeLinear", *input, fixed(form, position)?)?,
            };
        }
        let facts = self.float_facts((0..form.input_count()).map(|input| form.fact(input)));
        let mut results = form.lower(&self.float, &inputs, &facts.iter().collect::<Vec<_>>())?;
        let result = match self.entry.kernel {
            Kernel::OnUncentered => {
                let Quantization { scale, zero_point } = fixed(form, 0)?;
                let [scale, zero_point] = [scale, zero_point as f32].map(|value| form.constant(Tensor::scalar(value)));
                results[0].combine("Sub", zero_point).combine("Mul", scale)
            }
            _ if self.relu => results[0].apply("Relu"),
            _ => results[0],
        };
        results[0] = if self.gives_floats { result } else { linear(form, "QuantizeLinear", result, output)? };
        results.into_iter().enumerate().try_for_each(|(output, result)| form.set(output, result))
    }
}

pub(super) fn register(ops: &Registry) {
    for entry in &TABLE {
        for name in entry.names() {
            ops.declare_as::<Twin>(name, entry.doc)
                .inputs(entry.inputs)
                .outputs(entry.outputs)
                .shape(Twin::shape)
                .flops(|op, facts| Ok(Dim::from(op.infer(facts, Operator::cost)?.flops)))
                .run(Twin::run)
                .onnx(Twin::onnx)
                .example(entry.example);
        }
    }
}
