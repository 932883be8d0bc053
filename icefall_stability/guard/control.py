"""The loop of observing, deciding and acting."""

from __future__ import annotations

from typing import Any, Callable

from ..events import Event
from . import state as stored
from .policy.actions import Done
from .policy.decide import decide
from .policy.state import Setup, State
from .policy.watching import decide_watching
from .script import Script


class Control:
    """Holds the state, which only the policy changes."""

    def __init__(
        self,
        state: State,
        setup: Setup,
        script: Script,
        act: Callable[[Any, State], Any],
        tell: Callable[[Event], None],
    ) -> None:
        self.state = state
        self.setup = setup
        self._script = script
        self._act = act
        self.tell = tell
        self._decide = decide_watching if setup.config.watch_only else decide

    def settle(self, observation: Any) -> Done:
        """Decide and act until nothing is left to do. Each action may bring a new observation."""
        try:
            while True:
                self.state, actions, events = self._decide(observation, self.state, self.setup)
                for event in events:
                    self.tell(event)
                for action in actions:
                    if isinstance(action, Done):
                        return action
                    observation = self._act(action, self.state)
        finally:  # the script may save its params at any time
            self._script.params["stability"] = stored.dump(self.state)
