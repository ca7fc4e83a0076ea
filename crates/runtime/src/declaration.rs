//! The declaration of an operator, and the builder that makes one.

use std::any::Any;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use demitasse_proto::OperatorDef;
use demitasse_tensor::{DType, Dim, Dims};

use crate::onnx::Form;
use crate::{
    ArgumentInfo, Arguments, Call, Error, Example, Gradient, GradientPorts, Inference, Port, Registry, Result,
    WorkspaceCall, ensure,
};

pub(crate) type Parsed = dyn Any + Send + Sync;
type Kernel = dyn Fn(&Parsed, &Call<'_>) -> Result<()> + Send + Sync;
type WorkspaceKernel = dyn Fn(&Parsed, &WorkspaceCall<'_>) -> Result<()> + Send + Sync;
type ShapeRule = dyn Fn(&Parsed, &mut Inference<'_>) -> Result<()> + Send + Sync;
type FlopsRule = dyn Fn(&Parsed, &Inference<'_>) -> Result<Dim> + Send + Sync;
type GradientRule = dyn Fn(&mut Gradient<'_>) -> Result<()> + Send + Sync;
type PortsRule = dyn Fn(&OperatorDef) -> Option<GradientPorts> + Send + Sync;
pub(crate) type OnnxRule = dyn Fn(&Parsed, &Form<'_>) -> Result<()> + Send + Sync;
type ExampleMaker = dyn Fn(Example) -> Example + Send + Sync;
type UpdateRule = dyn Fn(usize, usize) -> bool + Send + Sync;

/// The inputs or the outputs of an operator, written as in `"X, W, bias?"`, `"X..."` or `"X?..."`.
///
/// A name that ends in `?` is optional, and one that ends in `...` may repeat.
#[derive(Clone, Copy, Debug)]
pub struct Ports {
    /// The names, as declared.
    pub text: &'static str,
    /// The smallest number of ports allowed.
    pub least: usize,
    /// The largest number of ports allowed.
    pub most: usize,
}

impl Ports {
    fn new(text: &'static str) -> Self {
        let names = || text.split(',').filter(|name| !name.is_empty());
        let most = if text.contains("...") { usize::MAX } else { names().count() };
        Self { text, least: names().filter(|name| !name.contains('?')).count(), most }
    }

    /// The name at a position, unless it is one that repeats.
    pub fn name(&self, position: usize) -> Option<&'static str> {
        self.text.split(',').nth(position).map(|name| name.trim().trim_end_matches('?'))
    }

    fn check(&self, role: &str, found: &[String]) -> Result<()> {
        let Self { text, least, most } = *self;
        let count = found.len();
        ensure!((least..=most).contains(&count), "it has {count} {role}, {found:?}, but takes [{text}]");
        Ok(())
    }
}

/// One type of operator: its ports, arguments, kernel, shape function, gradient and forms.
#[derive(Clone)]
pub struct Declaration {
    /// The `type` by which nets name the operator.
    pub name: String,
    /// What the operator does, in a sentence or two.
    pub doc: &'static str,
    /// The names of the inputs.
    pub inputs: Ports,
    /// The names of the outputs.
    pub outputs: Ports,
    /// Whether the outputs follow from the inputs alone, with no other effect. Only then is it folded or dropped.
    pub is_pure: bool,
    /// Whether the first output always holds the first input's elements, in their order.
    pub only_reshapes: bool,
    /// The inputs that stay on the CPU when the operator is placed on another device.
    pub host_inputs: &'static [usize],
    /// The outputs that stay on the CPU.
    pub host_outputs: &'static [usize],
    /// Whether the operator's inputs may lie on any device, since it only copies them or does not read them.
    pub takes_any_device: bool,
    /// The inputs that only give a shape, and so may lie on any device.
    pub(crate) shape_inputs: Option<Range<usize>>,
    /// Whether each output element depends only on the input elements that are broadcast to its position.
    pub is_elementwise: bool,
    /// Whether the operator can run code or touch files, which a model from a stranger must not.
    pub needs_trust: bool,
    /// A flag among its arguments that makes it write a file.
    file_flag: Option<&'static str>,
    /// Whether the nets in its arguments read and write the blobs of its own workspace.
    pub has_inline_nets: bool,
    pub(crate) takes_any_arguments: bool,
    pub(crate) parse: fn(&OperatorDef) -> Result<Box<Parsed>>,
    describe: fn(&mut Vec<ArgumentInfo>),
    pub(crate) updates: Option<Arc<UpdateRule>>,
    pub(crate) kernel: Option<Arc<Kernel>>,
    pub(crate) workspace_kernel: Option<Arc<WorkspaceKernel>>,
    pub(crate) shape: Option<Arc<ShapeRule>>,
    pub(crate) flops: Option<Arc<FlopsRule>>,
    pub(crate) gradient: Option<Arc<GradientRule>>,
    pub(crate) gradient_ports: Option<Arc<PortsRule>>,
    pub(crate) onnx: Option<Arc<OnnxRule>>,
    /// A form for later operator sets, and the first of those.
    pub(crate) later_onnx: Option<(i64, Arc<OnnxRule>)>,
    pub(crate) onnx_stand_in: Option<fn(DType, i64) -> Option<DType>>,
    pub(crate) device: Option<Arc<OnnxRule>>,
    examples: Vec<Arc<ExampleMaker>>,
    roles: Vec<Arc<dyn Any + Send + Sync>>,
}

impl Declaration {
    /// The arguments that the operator reads.
    pub fn arguments(&self) -> Vec<ArgumentInfo> {
        let mut list = Vec::new();
        (self.describe)(&mut list);
        list
    }

    /// Small valid uses, which the sweep checks.
    pub fn examples(&self) -> impl Iterator<Item = Example> {
        self.examples.iter().map(|make| make(Example::new(&self.name, self.outputs.least)))
    }

    /// Whether the kernel can turn this input into this output without a second buffer.
    #[inline]
    pub fn updates(&self, input: usize, output: usize) -> bool {
        self.updates.as_ref().is_some_and(|rule| rule(input, output))
    }

    pub(crate) fn reads_only_shape(&self, input: usize) -> bool {
        self.shape_inputs.as_ref().is_some_and(|inputs| inputs.contains(&input))
    }

    /// Whether the operator works on blobs and their workspace, and not on values.
    pub fn needs_workspace(&self) -> bool {
        self.workspace_kernel.is_some()
    }

    /// Whether the arguments of `definition` make it write a file.
    pub fn writes_file(&self, definition: &OperatorDef) -> bool {
        self.file_flag.is_some_and(|flag| crate::read_argument(definition, flag, Some(false)).unwrap_or(true))
    }

    /// The role of this type, if it declares one.
    pub fn role<R: Any>(&self) -> Option<&R> {
        self.roles.iter().rev().find_map(|role| role.downcast_ref())
    }

    /// Whether the operator declares a gradient, or declares that none flows through it.
    pub fn has_gradient(&self) -> bool {
        self.gradient.is_some()
    }

    /// Whether the operator has a shape function.
    pub fn has_shape(&self) -> bool {
        self.shape.is_some()
    }

    /// Whether the operator has an ONNX form.
    pub fn has_onnx(&self) -> bool {
        self.onnx.is_some()
    }

    /// Whether the operator has a form that a GPU can run: its own, or its ONNX form.
    pub fn has_device_form(&self) -> bool {
        self.device.is_some() || self.has_onnx()
    }

    /// Checks the number of inputs and outputs, and that no argument is given two values.
    pub fn verify(&self, definition: &OperatorDef) -> Result<()> {
        self.inputs.check("inputs", &definition.input)?;
        self.outputs.check("outputs", &definition.output)?;
        for (index, argument) in definition.arg.iter().enumerate() {
            let conflicts =
                definition.arg[..index].iter().any(|other| other.name == argument.name && other != argument);
            ensure!(!conflicts, "the argument {:?} is given twice, with different values", argument.name());
        }
        Ok(())
    }
}

/// The builder of a declaration, for an operator with the arguments `A`. Dropping it registers the operator.
pub struct Declare<'r, A> {
    registry: &'r Registry,
    declaration: Declaration,
    aliases: Vec<String>,
    arguments: PhantomData<A>,
}

fn typed<A: Arguments>(arguments: &Parsed) -> &A {
    arguments.downcast_ref().expect("a declaration's rules and its parser share one type of arguments")
}

#[expect(clippy::return_self_not_must_use, reason = "dropping the builder is what registers the operator")]
impl<'r, A: Arguments> Declare<'r, A> {
    pub(crate) fn new(registry: &'r Registry, name: String, doc: &'static str) -> Self {
        let declaration = Declaration {
            name,
            doc,
            inputs: Ports::new("X"),
            outputs: Ports::new("Y"),
            is_pure: true,
            only_reshapes: false,
            has_inline_nets: false,
            needs_trust: false,
            file_flag: None,
            is_elementwise: false,
            host_inputs: &[],
            host_outputs: &[],
            takes_any_arguments: false,
            parse: |definition| Ok(Box::new(A::parse(definition)?)),
            describe: A::describe,
            updates: None,
            kernel: None,
            workspace_kernel: None,
            shape: None,
            flops: None,
            gradient: None,
            gradient_ports: None,
            onnx: None,
            later_onnx: None,
            onnx_stand_in: None,
            device: None,
            takes_any_device: false,
            shape_inputs: None,
            examples: Vec::new(),
            roles: Vec::new(),
        };
        Self { registry, declaration, aliases: Vec::new(), arguments: PhantomData }
    }

    /// The operator's name.
    pub fn name(&self) -> &str {
        &self.declaration.name
    }

    /// The registry, for a builder that also declares a gradient operator.
    pub fn registry(&self) -> &'r Registry {
        self.registry
    }

    /// Registers the operator under another name too.
    pub fn alias(mut self, name: impl Into<String>) -> Self {
        self.aliases.push(name.into());
        self
    }

    /// Names the inputs, as [`Ports`] describes. The default is one.
    pub fn inputs(mut self, names: &'static str) -> Self {
        self.declaration.inputs = Ports::new(names);
        self
    }

    /// Names the outputs, as [`Ports`] describes. The default is one.
    pub fn outputs(mut self, names: &'static str) -> Self {
        self.declaration.outputs = Ports::new(names);
        self
    }

    /// Lists the (input, output) pairs that the kernel handles with [`Call::update`] or [`Call::transform`].
    ///
    /// Any operator may be used in place; without this, the executor gives the output a second buffer.
    pub fn updates(self, pairs: &'static [(usize, usize)]) -> Self {
        self.updates_if(move |input, output| pairs.contains(&(input, output)))
    }

    /// [`Self::updates`], for any number of inputs.
    pub fn updates_if(mut self, rule: impl Fn(usize, usize) -> bool + Send + Sync + 'static) -> Self {
        self.declaration.updates = Some(Arc::new(rule));
        self
    }

    /// Declares that the operator changes at most the shape of its first input, so that a compiled model need not run it.
    pub fn only_reshapes(mut self) -> Self {
        self.declaration.only_reshapes = true;
        self.updates(&[(0, 0)])
    }

    /// Declares that the operator works element by element, so that a compiled model can run it in any layout.
    pub fn elementwise(mut self) -> Self {
        self.declaration.is_elementwise = true;
        self
    }

    /// Declares that the operator can run code or touch files. A loaded model may use it only if the caller trusts the model.
    pub fn needs_trust(mut self) -> Self {
        self.declaration.needs_trust = true;
        self
    }

    /// Lists the inputs that only give a shape, and so may lie on any device.
    pub fn shapes_only(mut self, inputs: Range<usize>) -> Self {
        self.declaration.shape_inputs = Some(inputs);
        self
    }

    /// Declares that the operator writes a file where this argument is true, and then needs trust.
    pub fn writes_file_if(mut self, flag: &'static str) -> Self {
        self.declaration.file_flag = Some(flag);
        self
    }

    /// Declares that the operator runs the nets in its arguments in its own workspace, so later operators may read what they write.
    pub fn inline_nets(mut self) -> Self {
        self.declaration.has_inline_nets = true;
        self
    }

    /// Declares that the operator's arguments belong to code that a user wrote, so none is reported as unknown.
    pub fn any_arguments(mut self) -> Self {
        self.declaration.takes_any_arguments = true;
        self
    }

    /// Marks the operator as random, or as having state or effects beyond its outputs.
    pub fn impure(mut self) -> Self {
        self.declaration.is_pure = false;
        self
    }

    /// Lists the inputs and outputs that stay on the CPU wherever the operator is placed, such as sizes.
    pub fn on_host(mut self, inputs: &'static [usize], outputs: &'static [usize]) -> Self {
        (self.declaration.host_inputs, self.declaration.host_outputs) = (inputs, outputs);
        self
    }

    /// Declares that the operator's inputs may lie on any device, since it only copies them or does not read them.
    pub fn any_device(mut self) -> Self {
        self.declaration.takes_any_device = true;
        self
    }

    /// Sets the kernel.
    pub fn run(mut self, kernel: impl Fn(&A, &Call<'_>) -> Result<()> + Send + Sync + 'static) -> Self {
        self.declaration.kernel = Some(Arc::new(move |arguments, call| kernel(typed(arguments), call)));
        self
    }

    /// Sets a kernel that runs with no blob locked, because it aliases blobs, waits, runs sub-nets or calls Python.
    pub fn run_in_workspace(
        mut self,
        kernel: impl Fn(&A, &WorkspaceCall<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.declaration.workspace_kernel = Some(Arc::new(move |arguments, call| kernel(typed(arguments), call)));
        self.impure()
    }

    /// Sets the shape function.
    pub fn shape(mut self, rule: impl Fn(&A, &mut Inference<'_>) -> Result<()> + Send + Sync + 'static) -> Self {
        self.declaration.shape = Some(Arc::new(move |arguments, inference| rule(typed(arguments), inference)));
        self
    }

    /// Sets a shape function that gives the first output the first input's type, and `rule` of its shape.
    pub fn shape_from(self, rule: impl Fn(&A, &[Dim]) -> Result<Dims> + Send + Sync + 'static) -> Self {
        self.shape(move |arguments, facts| facts.set(0, facts.dtype(0)?, rule(arguments, facts.dims(0)?)?))
    }

    /// Sets a shape function that gives output `n` the type and shape of input `inputs[n]`.
    pub fn shape_like(self, inputs: &'static [usize]) -> Self {
        self.shape(move |_, facts| {
            let count = facts.output_count();
            inputs.iter().take(count).enumerate().try_for_each(|(output, &input)| facts.set_like(output, input))
        })
    }

    /// Sets the count of floating-point operations, a multiply-add being two. It runs after the shape function.
    pub fn flops(mut self, rule: impl Fn(&A, &Inference<'_>) -> Result<Dim> + Send + Sync + 'static) -> Self {
        self.declaration.flops = Some(Arc::new(move |arguments, inference| rule(typed(arguments), inference)));
        self
    }

    /// Sets the rule that adds the operators which compute the gradient.
    pub fn gradient(mut self, rule: impl Fn(&mut Gradient<'_>) -> Result<()> + Send + Sync + 'static) -> Self {
        self.declaration.gradient = Some(Arc::new(rule));
        self
    }

    /// Makes the gradient one operator, whose name is this one with `Gradient` after it.
    pub fn gradient_operator(self, inputs: &'static [Port<'static>], outputs: &'static [Port<'static>]) -> Self {
        self.gradient(move |gradient| {
            // An alias for imported models shares the gradient operator of its twin.
            let kind = format!("{}Gradient", gradient.definition().kind().trim_start_matches("onnx::"));
            gradient.add(&kind, inputs, outputs).map(drop)
        })
        .gradient_ports(move |_| Some(GradientPorts::new(inputs.iter().copied(), outputs.iter().copied())))
    }

    /// [`Self::gradient_operator`], where its blobs depend on the arguments and on the number of forward inputs.
    ///
    /// `input_count` tells that number from a use of the gradient operator.
    pub fn varying_gradient_operator(
        self,
        ports: impl Fn(&A, usize) -> GradientPorts + Copy + Send + Sync + 'static,
        input_count: impl Fn(&OperatorDef) -> usize + Send + Sync + 'static,
    ) -> Self {
        let kind = format!("{}Gradient", self.name());
        self.gradient(move |gradient| {
            let GradientPorts { inputs, outputs } = ports(&gradient.arguments()?, gradient.input_count());
            gradient.add(&kind, &inputs, &outputs).map(drop)
        })
        .gradient_ports(move |gradient| Some(ports(&A::parse(gradient).ok()?, input_count(gradient))))
    }

    /// Says what a use of `<Name>Gradient` reads and writes, where [`Self::gradient`] adds that operator.
    ///
    /// A GPU can then compute a gradient that has no form by differentiating this operator's.
    pub fn gradient_ports(
        mut self,
        rule: impl Fn(&OperatorDef) -> Option<GradientPorts> + Send + Sync + 'static,
    ) -> Self {
        self.declaration.gradient_ports = Some(Arc::new(rule));
        self
    }

    /// Declares that no gradient flows through the operator, and that this is no error.
    pub fn no_gradient(self) -> Self {
        self.gradient(|_| Ok(()))
    }

    /// Sets the ONNX form.
    pub fn onnx(mut self, rule: impl Fn(&A, &Form<'_>) -> Result<()> + Send + Sync + 'static) -> Self {
        self.declaration.onnx = Some(Arc::new(move |arguments, form| rule(typed(arguments), form)));
        self
    }

    /// Sets the ONNX form for files of this operator set and later ones, which have a node of their own for it.
    pub fn onnx_since(
        mut self,
        opset: i64,
        rule: impl Fn(&A, &Form<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.declaration.later_onnx = Some((opset, Arc::new(move |arguments, form| rule(typed(arguments), form))));
        self
    }

    /// Gives, for a type and an operator set whose node lacks that type, the one that the form is written in instead.
    pub fn onnx_stand_in(mut self, rule: fn(DType, i64) -> Option<DType>) -> Self {
        self.declaration.onnx_stand_in = Some(rule);
        self
    }

    /// Sets a second form that only the GPU uses, for an operator whose ONNX form is slow there or absent.
    ///
    /// The form may use private nodes, which ONNX lacks. If it fails, the ONNX form is used.
    pub fn device(mut self, rule: impl Fn(&A, &Form<'_>) -> Result<()> + Send + Sync + 'static) -> Self {
        self.declaration.device = Some(Arc::new(move |arguments, form| rule(typed(arguments), form)));
        self
    }

    /// [`Self::device`] for its gradient operator, which has been declared with the same arguments.
    pub fn device_gradient(self, rule: impl Fn(&A, &Form<'_>) -> Result<()> + Send + Sync + 'static) -> Self {
        let gradient = self.registry.find(&format!("{}Gradient", self.name())).expect("the gradient is declared first");
        Self { registry: self.registry, declaration: (*gradient).clone(), aliases: Vec::new(), arguments: PhantomData }
            .device(rule);
        self
    }

    /// Makes the ONNX form one node of this type, with the same inputs and no attributes.
    pub fn onnx_as(self, kind: impl Into<String>) -> Self {
        let kind = kind.into();
        self.onnx(move |_, form| form.set(0, form.node(&kind, form.inputs())))
    }

    /// [`Self::onnx_as`], under its own name.
    pub fn onnx_same_name(self) -> Self {
        let kind = self.name().to_owned();
        self.onnx_as(kind)
    }

    /// Declares a role: something that a compiler may do with the operator. The `ops` crate defines the roles.
    pub fn role(mut self, role: impl Any + Send + Sync) -> Self {
        self.declaration.roles.push(Arc::new(role));
        self
    }

    /// Adds a small valid use. The sweep holds the shape function, the gradient and the ONNX form against the kernel
    /// on each, so give one for each path.
    pub fn example(mut self, make: impl Fn(Example) -> Example + Send + Sync + 'static) -> Self {
        self.declaration.examples.push(Arc::new(make));
        self
    }
}

impl<A> Drop for Declare<'_, A> {
    fn drop(&mut self) {
        for name in self.aliases.drain(..).chain([self.declaration.name.clone()]) {
            self.registry.insert(Declaration { name, ..self.declaration.clone() });
        }
    }
}

/// The error for a part that a declaration lacks.
pub(crate) fn lacks(declaration: &Declaration, part: &str) -> Error {
    Error::unsupported(format!("{} has no {part}", declaration.name))
}
