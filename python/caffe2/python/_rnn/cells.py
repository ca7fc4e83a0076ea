"""The base of all cells, and the plain and LSTM cells."""

import inspect
from collections.abc import Sequence
from typing import Any, ClassVar, TypeAlias

from caffe2.python import brew, core, recurrent
from caffe2.python._core.blob import references
from caffe2.python._ignored import warn_ignored
from caffe2.python.model_helper import ModelHelper
from caffe2.python.modeling.initializers import Initializer

# Further inputs of a step, each with its size.
Extras: TypeAlias = Sequence[tuple[Any, int]] | None
EXTRA_INPUTS_ADVICE = "as in Caffe2, only the LSTM cells read them; concatenate them to the input instead"


def pinned(blob: Any) -> Any:
    """A blob whose name no later scope changes."""
    return None if blob is None else references(blob)[0]


def dense(model: Any, blob: Any, name: Any, dim_in: int, dim_out: int, **options: Any) -> Any:
    """A fully connected layer on the last axis of `[steps, batch, size]`."""
    return brew.fc(model, blob, name, dim_in, dim_out, axis=2, **options)


def _constant_parameter(model: Any, name: str, size: int, value: float) -> Any:
    return model.create_param(name, [size], Initializer("ConstantFill", value=value))


class RNNCell:
    """One step of a recurrent layer.

    A subclass names its states in `get_state_names_override` and computes their next values in `apply_override`.
    What does not depend on the states belongs in `prepare_input`, which runs once for all steps.
    """

    def __init__(self, name: str | None = None, forward_only: bool = False, initializer: Any = None) -> None:
        self.name = name
        self.forward_only = forward_only
        self.initializer = initializer
        self.recompute_blobs: list[Any] = []

    def scope(self, name: str) -> str:
        return name if self.name is None else f"{self.name}/{name}"

    def _initial_states(self, model: Any) -> list[Any]:
        if self.initializer is None:
            raise ValueError(f"a {type(self).__name__} without an initializer needs initial_states")
        with core.NameScope(self.name):
            return list(self.initializer.create_states(model))

    def apply_over_sequence(
        self,
        model: Any,
        inputs: Any,
        seq_lengths: Any = None,
        initial_states: Sequence[Any] | None = None,
        outputs_with_grads: Sequence[int] | None = None,
    ) -> tuple[Any, tuple[Any, ...]]:
        """Runs the cell over `[steps, batch, size]`. Gives its output, and each state at all steps and at the last."""
        firsts = self._initial_states(model) if initial_states is None else initial_states
        names = [f"{name}_prev" for name in self.get_state_names()]
        if len(firsts) != len(names):
            raise ValueError(f"there are {len(firsts)} initial states, but the cell has {len(names)} states")
        sequence, step = self.prepare_input(model, inputs), ModelHelper(self.name, model.init_params, param_model=model)
        input_t, timestep, *olds = step.net.AddScopedExternalInputs("input_t", "timestep", *names)
        news = self._apply(step, input_t, seq_lengths, olds, timestep, None)
        step.net.AddExternalOutput(*(new for new in news if new not in step.net.external_outputs))
        states = recurrent.recurrent_net(
            model.net,
            step.net,
            [(input_t, sequence)],
            list(zip(olds, firsts, strict=True)),
            dict(zip(olds, news, strict=True)),
            timestep,
            self.name,
            [2 * self.get_output_state_index()] if outputs_with_grads is None else outputs_with_grads,
            self.recompute_blobs,
            self.forward_only,
        )
        return self._prepare_output_sequence(model, states), states

    def apply(self, model: Any, input_t: Any, seq_lengths: Any, states: Any, timestep: Any) -> tuple[Any, Any]:
        """Adds a single step to `model`, and gives its output and the new states."""
        states = self._apply(model, self.prepare_input(model, input_t), seq_lengths, states, timestep, None)
        return self._prepare_output(model, states), states

    def _apply(
        self, model: Any, input_t: Any, seq_lengths: Any, states: Any, timestep: Any, extra_inputs: Extras = None
    ) -> Sequence[Any]:
        given = [pinned(input_t), pinned(seq_lengths), list(map(pinned, states)), pinned(timestep)]
        if "extra_inputs" in inspect.signature(self.apply_override).parameters:
            given.append(extra_inputs and [(pinned(blob), size) for blob, size in extra_inputs])
        with core.NameScope(self.name):
            return self.apply_override(model, *given)

    def apply_override(
        self, model: Any, input_t: Any, seq_lengths: Any, states: Any, timestep: Any, extra_inputs: Extras = None
    ) -> Sequence[Any]:
        """The next states, from the prepared input. It runs in the cell's name scope."""
        raise NotImplementedError(f"{type(self).__name__} must define apply_override")

    def prepare_input(self, model: Any, input_blob: Any) -> Any:
        return input_blob

    def get_state_names(self) -> Sequence[str]:
        return list(map(self.scope, self.get_state_names_override()))

    def get_state_names_override(self) -> Sequence[str]:
        raise NotImplementedError(f"{type(self).__name__} must define get_state_names_override")

    def get_output_state_index(self) -> int:
        """Which state is the cell's output."""
        return 0

    def get_output_dim(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define get_output_dim")

    def _prepare_output(self, model: Any, states: Sequence[Any]) -> Any:
        return states[self.get_output_state_index()]

    def _prepare_output_sequence(self, model: Any, state_outputs: Sequence[Any]) -> Any:
        return state_outputs[2 * self.get_output_state_index()]


class GatedCell(RNNCell):
    """A cell whose input is projected to a sum for each of its gates."""

    _gate_count: ClassVar[int] = 1
    _state_names: ClassVar[Sequence[str]] = ["hidden_t"]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        forget_bias: float,
        memory_optimization: bool,
        drop_states: bool = False,
        initializer: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(initializer=initializer or self._default_initializer(hidden_size), **kwargs)
        self.input_size, self.hidden_size, self.gates_size = input_size, hidden_size, self._gate_count * hidden_size
        self.forget_bias, self.drop_states = float(forget_bias), drop_states
        self.memory_optimization = memory_optimization

    def _default_initializer(self, hidden_size: int) -> Any:
        return None

    def prepare_input(self, model: Any, input_blob: Any) -> Any:
        return dense(model, input_blob, self.scope("i2h"), self.input_size, self.gates_size)

    def get_state_names_override(self) -> Sequence[str]:
        return self._state_names

    def get_output_dim(self) -> int:
        return self.hidden_size

    def _parameters(self, layer: str) -> dict[str, str]:
        return {"weights": self.scope(f"{layer}_w"), "biases": self.scope(f"{layer}_b")}

    def get_input_params(self) -> dict[str, str]:
        return self._parameters("i2h")

    def get_recurrent_params(self) -> dict[str, str]:
        return self._parameters("gates_t")

    def _unit(self, add: Any, inputs: Sequence[Any], seq_lengths: Any, timestep: Any, outputs: Sequence[str]) -> Any:
        """Adds an `LSTMUnit` or a `GRUUnit`, and gives the new states."""
        lengths = [] if seq_lengths is None else [seq_lengths]
        options = {"forget_bias": self.forget_bias, "drop_states": self.drop_states, "sequence_lengths": bool(lengths)}
        return tuple(core.output_to_list(add([*inputs, *lengths, timestep], list(outputs), **options)))


class BasicRNNCell(GatedCell):
    """`hidden = activation(W input + R hidden + b)`, where the activation is "tanh" or "relu"."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        forget_bias: float,
        memory_optimization: bool,
        drop_states: bool = False,
        initializer: Any = None,
        activation: str | None = None,
        **kwargs: Any,
    ) -> None:
        if activation not in ("tanh", "relu"):
            raise RuntimeError(f'the activation must be "tanh" or "relu", not {activation!r}')
        super().__init__(input_size, hidden_size, forget_bias, memory_optimization, drop_states, initializer, **kwargs)
        self.activation = activation

    def apply_override(
        self, model: Any, input_t: Any, seq_lengths: Any, states: Any, timestep: Any, extra_inputs: Extras = None
    ) -> Sequence[Any]:
        if extra_inputs:
            warn_ignored("BasicRNNCell", ["extra_inputs"], EXTRA_INPUTS_ADVICE)
        net, (old,) = model.net, states
        sums = net.Sum([dense(model, old, "gates_t", self.hidden_size, self.hidden_size), input_t], "gates_t")
        activate = getattr(net, self.activation.capitalize())
        if seq_lengths is None:
            return [activate(sums, "hidden_t")]
        running = net.Cast(net.GT([seq_lengths, timestep], "is_running"), "running", to="float")
        running = net.StopGradient(net.ExpandDims(running, running, dims=[1]), running)
        if self.drop_states:
            return [net.Mul([activate(sums, "candidate"), running], "hidden_t")]
        ended = net.StopGradient(net.Sub([net.ConstantFill(running, "ones", value=1.0), running], "ended"), "ended")
        parts = [net.Mul([activate(sums, "candidate"), running], "renewed"), net.Mul([old, ended], "carried")]
        return [net.Sum(parts, "hidden_t")]


class LSTMInitializer:
    """Initial states that are trained, from zero."""

    def __init__(self, hidden_size: int) -> None:
        self.hidden_size = hidden_size

    def create_states(self, model: Any) -> list[Any]:
        return [
            _constant_parameter(model, f"initial_{kind}_state", self.hidden_size, 0.0) for kind in ("hidden", "cell")
        ]


class LSTMCell(GatedCell):
    """Long short-term memory. Its states are the hidden one and the cell."""

    _gate_count = 4
    _state_names = ("hidden_t", "cell_t")
    _output_names: ClassVar[Sequence[str]] = ("hidden_state", "cell_state")
    _is_normalized: ClassVar[bool] = False

    def _default_initializer(self, hidden_size: int) -> Any:
        return LSTMInitializer(hidden_size)

    def _gates(self, model: Any, input_t: Any, context: Any, size: int) -> Any:
        return model.net.Sum([dense(model, context, "gates_t", size, self.gates_size), input_t], "gates_t")

    def apply_override(
        self, model: Any, input_t: Any, seq_lengths: Any, states: Any, timestep: Any, extra_inputs: Extras = None
    ) -> Sequence[Any]:
        blobs, sizes = zip((states[0], self.hidden_size), *extra_inputs or [], strict=True)
        context = brew.concat(model, list(blobs), "gates_concatenated_input_t", axis=2) if extra_inputs else states[0]
        gates = self._gates(model, input_t, context, sum(sizes))
        if self.memory_optimization:
            self.recompute_blobs = [gates]
        if self._is_normalized:
            gates = brew.layer_norm(model, gates, "gates_t_norm", self.gates_size, axis=-1)[0]
        news: Sequence[Any] = self._unit(
            model.net.LSTMUnit, [*states, gates], seq_lengths, timestep, self._output_names
        )
        model.net.AddExternalOutput(*news)
        return news


class LayerNormLSTMCell(LSTMCell):
    """An LSTM whose gates' sums are normalised."""

    _output_names = LSTMCell._state_names
    _is_normalized = True


class MILSTMCell(LSTMCell):
    """Multiplicative integration: the sums are `(alpha x + beta1) h + beta2 x + b` of the projected input and state."""

    _output_names = ("hidden_t_intermediate", "cell_t")

    def _gates(self, model: Any, input_t: Any, context: Any, size: int) -> Any:
        def affine(name: str, **initial: float) -> Any:
            parameters = [_constant_parameter(model, key, self.gates_size, value) for key, value in initial.items()]
            return model.net.ElementwiseLinear([input_t, *parameters], name, axis=2)

        projected = dense(model, context, "prev_t", size, self.gates_size)
        product = model.net.Mul([affine("factor", alpha=1.0, beta1=1.0), projected], "product")
        return model.net.Sum([product, affine("term", beta2=1.0, b=0.0)], "gates_t")

    def get_recurrent_params(self) -> dict[str, str]:
        return self._parameters("prev_t")


class LayerNormMILSTMCell(MILSTMCell):
    """A `MILSTMCell` whose gates' sums are normalised."""

    _is_normalized = True
