"""One task for each seed of a game, with a seat for each player."""

import asyncio
import functools
import json
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pydantic import Field

import rollpool as rp
from rollpool.adapters.forking.host import ForkingHost
from rollpool.adapters.sidecar import key_of
from rollpool.graders import spoken

_FORFEIT = -1.0


class Score(rp.State):
    """How a game stands. Seats are numbered from the main agent's."""

    to_move: int = 0
    rewards: list[float] | None = None
    invalid: bool = False

    def reward(self, seat: int) -> float:
        if self.rewards is not None:
            return self.rewards[seat]
        # Running into a limit must not be a way out of a lost game.
        return _FORFEIT if seat == self.to_move else 0.0


class Match(rp.Task):
    host: str  # The key of its ForkingHost.
    seed: int
    players: int
    player: int
    """The main agent's place in the game's own numbering."""

    async def play(self, episode: rp.Episode, score: Score) -> None:
        names, shown = _seat_names(self.players), [""] * self.players
        async with ForkingHost.find(self.host).open() as game:
            turn = await game.ask("reset", players=self.players, seed=self.seed)
            while "rewards" not in turn:
                score.to_move = seat = (turn["player"] - self.player) % self.players
                if isinstance(seen := turn["seen"], list):
                    unseen = "\n".join(seen)
                else:  # Most games repeat all that has happened, which the seat already has.
                    unseen, shown[seat] = seen.removeprefix(shown[seat]), seen
                player_seat = episode.seat(names[seat], system_prompt=self.system_prompt)
                reply = await player_seat.ask(unseen.strip("\n") or "It is your turn.")
                # Games take the first move that they find, and show the text to the other players.
                action = spoken(reply).strip()
                turn = await game.ask("step", action=action)
        score.rewards = turn["rewards"][self.player :] + turn["rewards"][: self.player]
        score.invalid = turn["invalid"][self.player]

    @rp.reward
    async def outcome(self, score: Score) -> float:
        return score.reward(0)

    @rp.metric
    async def finished(self, score: Score) -> float:
        return float(score.rewards is not None)

    @rp.metric
    async def invalid_move(self, score: Score) -> float:
        return float(score.invalid)


class Duel(Match):
    @rp.reward(seat="opponent")
    async def opponent_outcome(self, score: Score) -> float:
        return score.reward(1)


class TextArena(rp.Taskset[Match]):
    """A game by its TextArena id. Without an `opponent`, the agent plays against itself."""

    name = "textarena"

    game: str
    size: int = Field(default=100, gt=0)
    seed: int = Field(default=0, ge=0)
    players: int | None = Field(default=None, gt=0)
    opponent: rp.Agent | None = None
    options: dict[str, Any] = Field(default_factory=dict)
    python: str | None = None

    def load(self) -> Iterator[Match]:
        players, host = self._players(), self._host().key
        for seed in range(self.seed, self.seed + self.size):
            yield (Duel if players == 2 else Match)(
                id=seed,
                prompt=self.game,
                host=host,
                seed=seed,
                players=players,
                player=seed % players,
            )

    def toolsets(self) -> list[rp.Toolset]:
        return [self._host()]

    def seats(self, agent: rp.Agent) -> Mapping[str, rp.Agent]:
        players = self._players()
        if self.opponent is not None and players == 1:
            raise rp.UsageError(f"{self.game} is played alone, so it takes no opponent.")
        if self.opponent is not None and self.opponent.trainable and players > 2:
            raise rp.UsageError("an opponent can be trained only in a game for two.")
        trained = players == 2 and agent.trainable is not False
        other = self.opponent or agent.model_copy(update={"trainable": trained})
        return dict.fromkeys(_seat_names(players)[1:], other)

    def _host(self) -> ForkingHost:
        return _host(self.game, self.options, self.python)

    def _players(self) -> int:
        return _count_players(self.game, json.dumps(self.options), self.python, self.players)


def _host(game: str, options: dict[str, Any], python: str | None) -> ForkingHost:
    script = Path(__file__).with_name("host.py")
    settings = json.dumps(options, sort_keys=True)
    host = ForkingHost(f"TextArena's {game!r}", python, script, game=game, options=options)
    host.key = key_of(python, game, settings)  # Stored tasks have this one.
    return host


@functools.cache
def _count_players(game: str, options: str, python: str | None, players: int | None) -> int:
    async def ask() -> int:
        host = _host(game, json.loads(options), python)
        async with host.running(), host.open() as connection:
            return int(await connection.ask("count", players=players))

    with ThreadPoolExecutor(1) as thread:  # The caller's may be running a loop.
        try:
            return thread.submit(asyncio.run, ask()).result()
        except RuntimeError as error:
            why = str(error).strip().rpartition("ValueError: ")[2]
            raise rp.UsageError(f"TextArena's {game!r} cannot begin: {why}") from None


def _seat_names(players: int) -> list[str]:
    return ["main", "opponent", *(f"opponent_{n}" for n in range(2, players))][:players]
