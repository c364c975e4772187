"""One TextArena game in each fork of `forking/server.py`.

Games draw from the global random generator, so two in one process could not be replayed.
"""

import difflib
import functools
import random
import sys
from collections.abc import Callable
from typing import Any

_MOST_PLAYERS = 15


class Game:
    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make

    def _begin(self, seed: int) -> None:
        random.seed(seed)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(seed % 2**32)
        self.env = self._make()

    def count(self, players: int | None) -> int:
        """Games do not declare how many may play, but each refuses a wrong number."""
        self._begin(0)
        refusal = None
        for number in [players] if players else range(1, _MOST_PLAYERS + 1):
            try:
                self.env.reset(num_players=number, seed=0)
            except Exception as error:
                refusal = refusal or error
            else:
                return number
        raise ValueError(refusal)

    def reset(self, players: int, seed: int) -> dict[str, Any]:
        self._begin(seed)
        self.env.reset(num_players=players, seed=seed)
        return self.turn()

    def step(self, action: str) -> dict[str, Any]:
        done, _ = self.env.step(action=action)
        if not done:
            return self.turn()
        rewards, details = self.env.close()
        if rewards is None:
            raise ValueError("the game ended without rewards")
        return {
            "rewards": [float(rewards[player]) for player in sorted(details)],
            "invalid": [bool(details[player].get("invalid_move")) for player in sorted(details)],
        }

    def turn(self) -> dict[str, Any]:
        player, seen = self.env.get_observation()
        if not isinstance(seen, str):  # A game with no wrappers gives its new messages.
            names = self.env.state.role_mapping
            seen = [f"[{names.get(who, f'Player {who}')}] {text}" for who, text, _ in seen]
        return {"player": player, "seen": seen}


def start(game: str, options: dict[str, Any]) -> Game:
    import textarena

    if game not in (known := textarena.envs.registration.ENV_REGISTRY):
        near = difflib.get_close_matches(game, known, n=1)
        sys.exit(f"there is no such game.{f' Did you mean {near[0]!r}?' if near else ''}")
    textarena.make(game, **options)  # Its imports are paid for once.
    return Game(functools.partial(textarena.make, game, **options))
