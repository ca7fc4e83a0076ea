"""Beam search as a recurrent net, whose step the caller writes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from caffe2.python import core
from caffe2.python.model_helper import ModelHelper
from caffe2.python.models.seq2seq._vocabulary import GO_ID


class _LinkConfig(NamedTuple):
    """A blob of the step net that is `window` steps of a state's history, from `offset` after the current step."""

    blob: Any
    offset: int
    window: int


class _StateConfig(NamedTuple):
    """A state of the decoder: its first value, where the step reads it, and where the step writes it."""

    initial_value: Any
    state_prev_link: _LinkConfig
    state_link: _LinkConfig


class BeamSearchForwardOnly:
    """Keeps the `beam_size` best hypotheses of one sentence at each step.

    Add the decoder's step to `get_step_model()`, with the hypotheses as its batch, and then call `apply`. A hypothesis
    goes on after its end token, and `post_eos_penalty` is added to its score when it does.
    """

    LinkConfig = _LinkConfig
    StateConfig = _StateConfig

    def __init__(
        self,
        beam_size: int,
        model: Any,
        eos_token_id: int,
        go_token_id: int = GO_ID,
        post_eos_penalty: float | None = None,
    ) -> None:
        self.beam_size = beam_size
        self.model = model
        self.eos_token_id = eos_token_id
        self.go_token_id = go_token_id
        self.post_eos_penalty = post_eos_penalty
        self.step_model = ModelHelper("beam_search_step", model.init_params, param_model=model)
        step = self.step_model.net
        self.timestep, self._old_tokens = step.AddScopedExternalInputs("timestep", "beam/old_tokens")
        self._previous_tokens = self._reshape(step.Cast(self._old_tokens, "beam/old_ids", to="int32"), [1, beam_size])

    def get_step_model(self) -> ModelHelper:
        return self.step_model

    def get_previous_tokens(self) -> Any:
        """The last token of each hypothesis, as int32 `[1, beam_size]`."""
        return self._previous_tokens

    def get_timestep(self) -> Any:
        return self.timestep

    def _reshape(self, blob: Any, shape: Sequence[int]) -> Any:
        step = self.step_model.net
        return step.Reshape(blob, [step.NextScopedBlob("beam/reshaped"), "beam/old_shape"], shape=shape)[0]

    def _as_state(self, blob: Any) -> Any:
        """A value for each hypothesis in the form of a state: floats `[1, beam_size, size]`."""
        step = self.step_model.net
        return self._reshape(step.Cast(blob, step.NextScopedBlob("beam/floats"), to="float"), [1, self.beam_size, -1])

    def _inherit(self, blob: Any, parents: Any) -> Any:
        """Gives each new hypothesis the value of the one that it continues."""
        step = self.step_model.net
        rows = self._reshape(blob, [self.beam_size, -1])
        return self._as_state(step.Gather([rows, parents], step.NextScopedBlob("beam/inherited")))

    def _choose(self, log_probs: Any, old_scores: Any, word_rewards: Any, words: Any) -> tuple[Any, Any, Any]:
        """The scores, last tokens and parents of the best continuations. Only each parent's likeliest words compete."""
        step = self.step_model.net
        likeliest = self._reshape(log_probs, [self.beam_size, -1])
        gains, tokens = step.TopK(likeliest, ["beam/gains", "beam/columns"], k=self.beam_size)
        if words is not None:
            tokens = step.Gather([words, tokens], "beam/candidates")
        scores = step.Add([gains, self._reshape(old_scores, [self.beam_size, 1])], "beam/candidate_scores")
        if word_rewards is not None:
            scores = step.Add([scores, step.Gather([word_rewards, tokens], "beam/rewards")], "beam/rewarded_scores")
        best_scores, best = step.TopK(self._reshape(scores, [-1]), ["beam/scores", "beam/best"], k=self.beam_size)
        width = self.model.param_init_net.Const([self.beam_size], "beam/width", dtype="int64")
        best_tokens = step.Gather([self._reshape(tokens, [-1]), best], "beam/tokens")
        return best_scores, best_tokens, step.Div([best, width], "beam/parents")

    def _penalties(self, tokens: Any) -> Any:
        """What continuing each hypothesis costs in the next step."""
        step = self.step_model.net
        fill = self.model.param_init_net.ConstantFill
        shape = [1, self.beam_size, 1]
        end = fill([], "beam/end", shape=shape, value=float(self.eos_token_id))
        penalty = fill([], "beam/penalty", shape=shape, value=float(self.post_eos_penalty or 0))
        free = fill([], "beam/free", shape=shape, value=0.0)
        return step.Where([step.EQ([tokens, end], "beam/has_ended"), penalty, free], "beam/penalties")

    def apply(
        self,
        inputs: Any,
        length: Any,
        log_probs: Any,
        attentions: Any,
        state_configs: Sequence[_StateConfig],
        data_dependencies: Sequence[Any],
        word_rewards: Any = None,
        possible_translation_tokens: Any = None,
        go_token_id: Any = None,
    ) -> tuple[Any, Any, Any, Any]:
        """Adds the search to the model, for as many steps as the blob `length` says.

        `log_probs` and `attentions` are blobs of the step with a row for each hypothesis. The former has a column for
        each word, or for each of `possible_translation_tokens`, and the latter for each of `inputs`.

        Gives the hypotheses' tokens, their parents among those of the step before, their scores and their attention.
        Each is `[length + 1, beam_size, size]`, and starts with the state before the first step.
        """
        net, init, step = self.model.net, self.model.param_init_net, self.step_model.net
        old = {name: step.AddScopedExternalInputs(f"beam/old_{name}")[0] for name in ("scores", "penalties")}
        carried = step.Add([old["scores"], old["penalties"]], "beam/carried_scores")
        scores, tokens, parents = self._choose(log_probs, carried, word_rewards, possible_translation_tokens)
        tokens = self._as_state(tokens)

        zero = init.ConstantFill([], "beam/zero", shape=[1], value=0.0)
        if go_token_id is None:
            go = init.ConstantFill([], "beam/go", shape=[1], value=float(self.go_token_id))
        else:
            go = net.Cast(go_token_id, "beam/go", to="float")
        no_attention = net.ConstantFill(
            net.FlattenToVec(inputs, "beam/inputs"), "beam/no_attention", value=0.0, dtype=1
        )
        # All hypotheses start out the same, so only the first may be continued.
        only_first = [0.0] + [-math.inf] * (self.beam_size - 1)
        first_penalties = init.GivenTensorFill([], "beam/only_first", shape=[1, self.beam_size, 1], values=only_first)

        def state(first: Any, before: Any, after: Any) -> _StateConfig:
            return _StateConfig(first, _LinkConfig(before, 0, 1), _LinkConfig(after, 1, 1))

        states = [
            state(go, self._old_tokens, tokens),
            state(zero, core.ScopedBlobReference("beam/old_parents"), self._as_state(parents)),
            state(zero, old["scores"], self._as_state(scores)),
            state(no_attention, core.ScopedBlobReference("beam/old_attention"), self._inherit(attentions, parents)),
            state(first_penalties, old["penalties"], self._penalties(tokens)),
        ]
        for config in state_configs:
            inherited = self._inherit(config.state_link.blob, parents)
            states.append(config._replace(state_link=config.state_link._replace(blob=inherited)))

        outputs = [
            "beam/all_tokens",
            "beam/all_parents",
            "output_score_beam_list",
            "output_attention_weights_beam_list",
        ]
        all_tokens, all_parents, all_scores, all_attention = self._loop(length, states, data_dependencies, outputs)
        return (
            net.Cast(all_tokens, "output_token_beam_list", to="int32"),
            net.Cast(all_parents, "output_prev_index_beam_list", to="int32"),
            all_scores,
            all_attention,
        )

    def _loop(
        self, length: Any, states: Sequence[_StateConfig], dependencies: Sequence[Any], outputs: Sequence[str]
    ) -> Sequence[Any]:
        """Adds the loop over the step net. `outputs` names the whole histories of the first states."""
        net, step = self.model.net, self.step_model.net.Proto()
        histories = [f"{state.state_prev_link.blob}_states" for state in states]
        links = [link for state in states for link in (state.state_prev_link, state.state_link)]
        own = {str(self.timestep), *(str(link.blob) for link in links), *(name for op in step.op for name in op.output)}
        outer = dict.fromkeys([*map(str, dependencies), *(name for op in step.op for name in op.input)])
        # The first input of a RecurrentNetwork sets the number of steps and the batch.
        clock = net.ConstantFill(length, "beam/clock", input_as_shape=True, extra_shape=[self.beam_size, 1], value=0.0)
        firsts = [state.initial_value for state in states]
        results = net.RecurrentNetwork(
            [clock, *firsts, *(core.BlobReference(name) for name in outer if name not in own)],
            [*outputs, "beam/step_workspaces"],
            step_net=step,
            timestep=str(self.timestep),
            recurrent_states=histories,
            initial_recurrent_state_ids=list(range(1, len(states) + 1)),
            link_internal=[str(link.blob) for link in links],
            link_external=[history for history in histories for _ in range(2)],
            link_offset=[link.offset for link in links],
            link_window=[link.window for link in links],
            alias_src=histories[: len(outputs)],
            alias_dst=[core.ScopedName(name) for name in outputs],
            alias_offset=[0] * len(outputs),
        )
        return list(results[:-1])
