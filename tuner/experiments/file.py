"""A scenario file: TOML text in, an experiment out."""

import msgspec


class Experiment(msgspec.Struct, frozen=True, kw_only=True):
    title: str
    about: str


def parse_experiment(text: str) -> Experiment:
    raise NotImplementedError
