"""Which operators exist."""

from demitasse import _native

REGISTERED_OPERATORS = set(_native.operator_names())


def RefreshRegisteredOperators(trigger_lazy: bool = True) -> None:
    REGISTERED_OPERATORS.update(_native.operator_names())


def IsOperator(op_type: str) -> bool:
    return op_type in REGISTERED_OPERATORS


def IsOperatorWithEngine(op_type: str, engine: str) -> bool:
    """Each operator has one implementation, which also serves when another engine is asked for."""
    return engine in ("", "DEFAULT") and IsOperator(op_type)


def require_operator(op_type: str) -> None:
    if op_type not in REGISTERED_OPERATORS:
        import difflib

        if advice := dict(_native.operators_left_out()).get(op_type):
            raise AttributeError(f"{op_type} is left out of Demitasse: {advice}")
        nearest = difflib.get_close_matches(op_type, REGISTERED_OPERATORS)
        hint = f"; did you mean {' or '.join(nearest)}?" if nearest else ""
        raise AttributeError(f"{op_type} is not a registered operator{hint}")
