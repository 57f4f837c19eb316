"""Blocks that act one way in training, and another in evaluation."""

from collections.abc import Mapping

import ocannlc as oc


def may_train(training: bool | None) -> bool:
    if training not in (None, True, False):
        raise oc.InputError(f"training is True, False, or None to follow the program; found {training!r:.60}")
    return training is None or bool(training)


def by_mode(
    training: bool | None, evaluated: oc.Tensor, trained: oc.Tensor, updates: Mapping[oc.Tensor, oc.Tensor]
) -> oc.Tensor:
    """`trained` with its updates, or `evaluated` in a held-out evaluation. With None, also outside training steps."""
    if training:
        return oc.with_updates(oc.unless_evaluating(trained, evaluated), updates)
    in_steps = {state: oc.unless_training(state, oc.cast(value, state.dtype)) for state, value in updates.items()}
    return oc.with_updates(oc.unless_training(evaluated, trained), in_steps)
