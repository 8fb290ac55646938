"""A gateway's settings as TOML."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from benchmarks.errors import BadInput
from benchmarks.files.document import read_text
from benchmarks.slo import with_units
from gateway.settings import FORMAT, Settings, check_format, digest_of
from tuner.validation import convert

_VARIABLE = re.compile(r"\$\{(\w+)\}")


def read_settings_file(path: Path) -> Settings:
    """They are not checked yet, since flags may add to them."""
    text = read_text(path)
    try:
        table = tomllib.loads(text)
        if "format" not in table:
            raise BadInput(f"format is missing. Begin the file with: format = {FORMAT}")
        check_format(table["format"])
        if isinstance(table.get("slo"), str):
            table["slo"] = [table["slo"]]
        table = _filled(table)
        for caller in _tables(table, "callers"):
            if isinstance(caller.get("key"), str) and caller["key"].strip():
                caller["key_sha256"] = digest_of(caller.pop("key").strip().encode())
        for upstream in _tables(table, "upstreams"):
            if isinstance(upstream.get("ca_file"), str):
                upstream["ca_pem"] = read_text(path.parent / upstream.pop("ca_file"))
        settings = convert(table, Settings)
        return replace(settings, slo=tuple(map(with_units, settings.slo)))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise BadInput(f"{path} is not valid TOML: {error}.") from None
    except BadInput as error:
        raise BadInput(f"{path}: {error}", field=error.field) from None


def _tables(table: dict[str, Any], key: str) -> list[dict[str, Any]]:
    found = table.get(key)
    return [each for each in found if isinstance(each, dict)] if isinstance(found, list) else []


def _filled(value: Any) -> Any:
    """${NAME} in any text stands for that variable, which keeps keys out of the file."""
    if isinstance(value, dict):
        return {key: _filled(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_filled(each) for each in value]
    return _VARIABLE.sub(_variable, value) if isinstance(value, str) else value


def _variable(match: re.Match[str]) -> str:
    if not os.environ.get(match[1]):
        raise BadInput(f"It uses the variable {match[1]}, which is not set. Set it, and start again.")
    return os.environ[match[1]]
